"""Multiple shooting: a long trajectory as short segments, solved as one ensemble."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt

from neuralode.inference.experiments import Experiment, host_array
from neuralode.nn.layers import checked_size
from neuralode.problems.definitions import EnsembleProblem, ODEProblem, TimedEvent
from neuralode.problems.named_states import with_settled_names
from neuralode.problems.solution import Solution
from neuralode.problems.solve import solve
from neuralode.problems.tree_states import structure_of
from neuralode.tracing import tnp, trees
from neuralode.tracing.packing import as_array, export, on_device
from neuralode.tracing.tracer import lift


class Shooting:
    """The segments of a trajectory. Each ends at the time where the next one starts.

    `starts` holds their first states as the data give them. Pass other `starts` to the methods in
    order to fit them too, which removes the bias from their noise.
    """

    def __init__(
        self,
        problem: ODEProblem,
        data: Experiment,
        knots: np.ndarray,
        continuity: float,
        options: dict[str, Any],
    ) -> None:
        self._problem, self._data = problem, data
        rows = np.arange(len(data.times))
        self._saveat = data.times[  # a shorter segment repeats its last time
            np.minimum(knots[:-1, None] + np.arange(np.diff(knots).max() + 1), knots[1:, None])
        ]
        segment = np.searchsorted(knots[1:-1], rows, side="right")
        self._places = segment * self._saveat.shape[1] + rows - knots[segment]
        u0 = host_array(problem.u0, "u0")
        self.starts = _filled(data, u0)[knots[:-1]].astype(u0.dtype)
        given = options.get("events") or ()
        events = list(given) if isinstance(given, (list, tuple)) else [given]
        for k, event in enumerate(events):
            if isinstance(event, TimedEvent):
                events[k] = _once(event, data.times[knots[:-1]])
                if np.any(events[k].times == data.times[0]):  # the first row is what it leaves
                    self.starts[0] = u0
        self._options: dict[str, Any] = options | {"events": events}
        self._gpu = on_device(lift(problem.u0).parts)
        sigma = np.where(np.isnan(data.measured), 0, data.sigma).sum(axis=0)
        count = np.sum(~np.isnan(data.measured), axis=0)
        self._weights = continuity * np.where(count, count / np.where(count, sigma, 1), 1)

    def solve(self, p: trees.Tree, starts: npt.ArrayLike | None = None) -> Solution:
        """The segments, as the members of an ensemble."""
        starts = self.starts if starts is None else starts
        if np.shape(starts) != self.starts.shape:
            raise ValueError(f"starts needs shape {self.starts.shape}, not {np.shape(starts)}.")
        starts = as_array(lift(starts, weak=False), self._gpu)
        ensemble = EnsembleProblem(self._problem, u0=starts, tspan=self._saveat[:, [0, -1]])
        return solve(ensemble, p=p, saveat=self._saveat, **self._options)

    def residuals(self, p: trees.Tree, starts: npt.ArrayLike | None = None) -> np.ndarray:
        """The misfit of each measurement, then `continuity` times each jump between segments."""
        u = lift(self.solve(p, starts).u, weak=False)
        misfit = self._data.residuals(u.reshape(-1, *u.shape[2:])[self._places])
        jumps = (u[:-1, -1] - u[1:, 0]) * lift(self._weights)
        joined = tnp.concatenate([lift(misfit, weak=False), jumps.reshape(-1)])
        return as_array(joined, on_device(u.parts))

    def loss(self, p: trees.Tree, starts: npt.ArrayLike | None = None) -> Any:
        """The mean square of the `residuals`."""
        return np.mean(abs(self.residuals(p, starts)) ** 2)


def _once(event: TimedEvent, starts: np.ndarray) -> TimedEvent:
    """The event for each segment. Where two meet, only the one that ends there fires it."""
    given = host_array(event.times, "An event's times")
    times = np.tile(given.ravel(), (len(starts), 1))
    times[1:][times[1:] == starts[1:, None]] = np.nan
    if event.values is None:
        return replace(event, times=times)
    values: Any = lift(event.values, weak=False)
    values = np.broadcast_to(values, (len(starts), *(1,) * (not given.ndim), *values.shape))
    return replace(event, times=times, values=export(values, on_device(values.parts)))


def _filled(data: Experiment, u0: np.ndarray) -> np.ndarray:
    """The states with their gaps interpolated. What was never measured stays at `u0`."""
    columns = data.measured.reshape(len(data.times), -1).T
    filled = [
        np.interp(data.times, data.times[seen], column[seen]) if seen.any() else first + 0 * seen
        for column, seen, first in zip(columns, ~np.isnan(columns), u0.ravel())
    ]
    return np.transpose(filled).reshape(data.measured.shape)


def multiple_shoot(
    problem: ODEProblem,
    times: npt.ArrayLike,
    data: npt.ArrayLike,
    segments: int,
    *,
    continuity: float = 1.0,
    sigma: npt.ArrayLike = 1.0,
    **options: object,
) -> Shooting:
    """Split a fit into `segments` short solves, over which a poor model cannot stray far.

    Args:
        times: Increasing. They replace the problem's span.
        data: The state at each time, with NaN for what was not measured.
        continuity: The weight of a jump between segments, against 1 for a measurement.
        sigma: The size of the noise, as for an `Experiment`.
        options: For `solve`, such as `solver`, `rtol` or `sensealg`.
    """
    if not isinstance(problem, ODEProblem):
        raise TypeError(f"multiple_shoot needs an ODEProblem, not {type(problem).__name__}.")
    problem = with_settled_names(problem)
    if structure_of(problem.u0) is not None:
        raise TypeError(
            "multiple_shoot needs u0 to be one array, like each row of data, not a tree. "
            "flatten(u0) makes one, and the way back."
        )
    measured = Experiment(times, data, sigma=sigma)
    if measured.times.ndim != 1 or not np.all(np.diff(measured.times) > 0):
        raise ValueError("times must be a strictly increasing list. Sort the rows first.")
    if measured.measured.shape[1:] != np.shape(problem.u0):
        raise ValueError(
            f"data needs a state of shape {np.shape(problem.u0)} in each row, but has shape "
            f"{measured.measured.shape}. Give NaN for the components that were not measured."
        )
    last = len(measured.times) - 1
    if checked_size("segments", segments) > last:
        raise ValueError(f"{last + 1} times make at most {last} segments, not {segments}.")
    if not (isinstance(continuity, Real) and 0 <= float(continuity) < np.inf):
        raise ValueError(f"continuity must be a number of at least 0, not {continuity!r}.")
    for name in options.keys() & {"p", "u0", "saveat"}:
        raise TypeError(f"multiple_shoot() has no argument {name!r}: each segment has its own.")
    knots = np.arange(segments + 1) * last // segments
    return Shooting(problem, measured, knots, float(continuity), options)
