"""Several sets of measurements, each with its own set-up, times and gaps, as one misfit."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from neuralode.inference.batching import Predictions, predictions
from neuralode.tracing import tnp, trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import to_host
from neuralode.tracing.packing import as_array, on_device
from neuralode.tracing.tracer import Tracer, lift

R = TypeVar("R")
_weighed: ContextVar["list[Experiment] | None"] = ContextVar("weighed", default=None)


def host_array(values: npt.ArrayLike, name: str) -> np.ndarray:
    """A floating or complex copy of data on the host, in which NaN marks a gap."""
    array = np.array(trees.map_leaves(to_host, values))
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be numbers, with NaN for a gap, but has dtype {array.dtype}.")
    if np.ma.isMaskedArray(values):
        array = np.where(np.ma.getmaskarray(values), np.nan, array)
    if np.isinf(array).any():
        raise ValueError(f"{name} holds infinity. Mark a gap with NaN.")
    return array if array.dtype.kind in "fc" else array.astype(float)


class Experiment:
    """What was `measured` at some `times`, time first, with NaN for each gap.

    `setup` is whatever the model needs to know of this experiment, such as its geometry. `sigma`
    is the size of its noise, a number or an array: it weighs experiments against each other.
    """

    def __init__(
        self,
        times: npt.ArrayLike,
        measured: npt.ArrayLike,
        setup: Any = None,
        *,
        sigma: npt.ArrayLike = 1.0,
    ) -> None:
        self.times, self.measured = host_array(times, "times"), host_array(measured, "measured")
        self.setup, shape = setup, self.measured.shape
        if not self.times.ndim or shape[: self.times.ndim] != self.times.shape:
            raise ValueError(
                f"measured needs a row for each time, but has shape {shape}, and times "
                f"{self.times.shape}."
            )
        present = ~np.isnan(self.measured)
        if not present.any():
            raise ValueError("measured holds nothing but gaps.")
        if present[np.isnan(self.times)].any():
            raise ValueError("A measurement has NaN for its time. Drop that row.")
        try:
            self.sigma = np.broadcast_to(host_array(sigma, "sigma"), shape)
        except ValueError as error:
            raise ValueError(
                f"sigma does not suit measurements of shape {shape}. {error}"
            ) from None
        if not np.all(self.sigma[present] > 0):
            raise ValueError("sigma must be positive wherever there is a measurement.")
        if self.times.ndim == 1:  # empty rows of a table; an ensemble's padding stays
            kept = ~np.isnan(self.times)
            self.times, self.measured = self.times[kept], self.measured[kept]
            self.sigma = self.sigma[kept]

    def residuals(self, predicted: npt.ArrayLike) -> np.ndarray:
        """(predicted - measured) / sigma as a vector, without the gaps."""
        model = lift(predicted, weak=False)
        places = np.arange(model.size).reshape(model.shape)
        return _residuals([self], Predictions(model.reshape(-1), [places]))


def _residuals(experiments: Sequence[Experiment], predicted: Predictions) -> np.ndarray:
    rows = []
    for e, places in zip(experiments, predicted.places):
        if places.shape != e.measured.shape:
            raise ValueError(
                f"The model predicts shape {places.shape}, but what was measured has shape "
                f"{e.measured.shape}."
            )
        present = ~np.isnan(e.measured)
        rows.append((places[present], e.measured[present], e.sigma[present]))
    if (weighed := _weighed.get()) is not None:
        weighed += experiments
    places, measured, sigma = map(np.concatenate, zip(*rows))
    model = lift(predicted.vector, weak=False)
    return as_array((model[places] - lift(measured)) / lift(sigma), on_device(model.parts))


class Weighing(NamedTuple):
    """The real numbers that were measured, in rising order, and the sigma of each."""

    measured: np.ndarray
    sigma: np.ndarray


def weighing(call: Callable[[], R]) -> tuple[R, Weighing | None]:
    """The result of `call`, and what it weighed if it took the residuals of any `Experiment`."""
    token = _weighed.set(weighed := list[Experiment]())
    try:
        result = call()
    finally:
        _weighed.reset(token)
    # Tracing runs a function once for each path, and again to check it.
    distinct = {(e.measured.tobytes(), e.sigma.tobytes()): e for e in weighed}
    pairs = [
        (part[present], e.sigma[present])
        for e in distinct.values()
        for present in [~np.isnan(e.measured)]
        for part in (e.measured.real, e.measured.imag)[: 1 + np.iscomplexobj(e.measured)]
    ]
    if not pairs:
        return result, None
    measured, sigma = (np.concatenate(column, dtype=float) for column in zip(*pairs))
    order = np.lexsort((sigma, measured))
    return result, Weighing(measured[order], sigma[order])


def misfit(
    model: Callable[[Any, Any, np.ndarray], npt.ArrayLike], experiments: object
) -> Callable[[trees.Tree], np.ndarray]:
    """The function from `p` to one vector of residuals, over one `Experiment` or a list or dict.

    `model(p, setup, times)` predicts what an experiment measured. It is compiled once for all the
    experiments that differ in numbers alone, those of their times included.
    """
    listed = trees.leaves(experiments)
    if not callable(model) or not listed or not all(isinstance(e, Experiment) for e in listed):
        raise TypeError(
            "misfit takes a function model(p, setup, times), and one or more "
            "Experiment(times, measured, setup)."
        )

    def residuals(p: trees.Tree) -> np.ndarray:
        def predict(number: int, times: np.ndarray) -> Tracer:
            return lift(adapt(model)(p, listed[number].setup, times), weak=False)

        predicted = predictions(predict, p, [e.times for e in listed])
        if all(type(e).residuals is Experiment.residuals for e in listed):
            return _residuals(listed, predicted)
        vector = lift(predicted.vector, weak=False)
        parts = [
            e.residuals(as_array(vector[k], on_device(vector.parts)))
            for e, k in zip(listed, predicted.places)
        ]
        joined = tnp.concatenate([lift(part, weak=False) for part in parts])
        return as_array(joined, on_device(joined.parts))

    return residuals
