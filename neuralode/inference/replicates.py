"""Many fits of one model, by bootstrap or from several starts, and the bands that they span."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from neuralode.arguments import refusing_unknown
from neuralode.errors import user_stacklevel
from neuralode.inference.least_squares import (
    LeastSquaresResult,
    first_iterate,
    quietly,
    result_of,
)
from neuralode.inference.trust_region import TrustRegion
from neuralode.nn.layers import Seed, checked_size
from neuralode.parallel.executors import map_on
from neuralode.problems.failures import SolverError
from neuralode.tracing import trees
from neuralode.tracing.devices import any_on_device, to_device, to_host
from neuralode.tracing.trees import T
from neuralode.training.constraints import Frozen
from neuralode.training.objective import NotFinite
from neuralode.training.parameters import Parameters
from neuralode.training.results import FitResult

# A replicate that gains less than this part of its sum of squares in a step is within a few
# hundredths of a standard error of its minimum.
_REPLICATE_FTOL = 1e-5


class Band(NamedTuple):
    """Pointwise limits, in the form that the plots take as `band=`."""

    lower: np.ndarray
    upper: np.ndarray


class Replicates:
    """A list of fits. `failures` holds the message of each further one that could not be made."""

    def __init__(self, fits: Sequence[FitResult], failures: Sequence[str] = ()) -> None:
        self._fits, self.failures = list(fits), list(failures)

    def __len__(self) -> int:
        return len(self._fits)

    def __iter__(self) -> Iterator[FitResult]:
        return iter(self._fits)

    def __getitem__(self, index: int) -> FitResult:
        return self._fits[index]

    def __repr__(self) -> str:
        return f"Replicates({len(self)} fits, {len(self.failures)} failed)"

    @property
    def minimizers(self) -> list[Any]:
        """The parameters of each fit."""
        return [fit.minimizer for fit in self]

    @property
    def best(self) -> FitResult:
        """The fit with the lowest minimum."""
        return min(self, key=lambda fit: fit.minimum)

    def within(self, fraction: float) -> "Replicates":
        """The fits whose minimum exceeds the lowest by at most this `fraction` of it."""
        if not fraction >= 0:
            raise ValueError(f"fraction must be at least 0, such as 0.1, not {fraction!r}.")
        lowest = self.best.minimum
        kept = [fit for fit in self if fit.minimum - lowest <= fraction * abs(lowest)]
        return Replicates(kept, self.failures)

    def band(self, g: Callable[[Any], npt.ArrayLike], level: float = 0.9) -> Band:
        """At each entry of the array `g(p)`, the central `level` of its values over the fits.

        A `level` of 1 gives their whole range.
        """
        if not 0 < level <= 1:
            raise ValueError(f"level is a fraction, such as 0.9, not {level!r}.")
        if len(self) < 2:
            raise ValueError("A band needs at least two fits, and should have dozens.")
        found = [g(p) for p in self.minimizers]
        values = np.array([trees.map_leaves(to_host, value) for value in found])
        if values.dtype.kind not in "fiu":
            raise TypeError(f"A band needs a real array, but g returned {found[0]!r}.")
        # The k-th of n values has k / (n + 1) of their distribution below it. NumPy's default
        # would make a 90% band from 40 fits one of 86%.
        widest = (len(self) - 1) / (len(self) + 1)
        if widest + 1e-9 < level < 1:
            warnings.warn(
                f"{len(self)} fits span only a {widest:.0%} band. One of {100 * level:g}% needs "
                f"at least {np.ceil(2 / (1 - level) - 1 - 1e-6):.0f}.",
                stacklevel=user_stacklevel(),
            )
        sides = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")
        return Band(*(map(to_device, sides) if any_on_device(trees.leaves(found)) else sides))


def _attempt(fit: Callable[[T], FitResult], item: T) -> FitResult | str:
    try:
        with quietly():
            result = fit(item)
    except (SolverError, NotFinite) as error:
        return str(error)
    if not isinstance(result, FitResult):
        raise TypeError(f"fit must return what least_squares or sciml_train does, not {result!r}.")
    if result.message == "Interrupted.":
        raise KeyboardInterrupt
    return result


def _replicates(
    fit: Callable[[T], FitResult], items: list[T], executor: Executor | None
) -> Replicates:
    results = map_on(executor, partial(_attempt, fit), items)
    failures = [result for result in results if isinstance(result, str)]
    if failures:
        message = f"{len(failures)} of {len(results)} fits failed at their start. {failures[0]}"
        if len(failures) == len(results):
            raise ValueError(message)
        warnings.warn(message, stacklevel=user_stacklevel())
    return Replicates([result for result in results if not isinstance(result, str)], failures)


@refusing_unknown({"pool": "executor"})
def restarts(
    fit: Callable[[T], FitResult], starts: Iterable[T], *, executor: Executor | None = None
) -> Replicates:
    """`fit(start)` for each of the `starts`, which may be seeds or parameters.

    `fit` calls `least_squares` or `sciml_train`. Its program is compiled once in each process.
    """
    if not callable(fit) or not isinstance(starts, Iterable) or not (starts := list(starts)):
        raise TypeError(
            "restarts takes a function from a start to a fit, and one or more starts, as in "
            "restarts(lambda seed: least_squares(residuals, net.init(seed)), range(10))."
        )
    return _replicates(fit, starts, executor)


@refusing_unknown({"n": "replicates", "n_resamples": "replicates", "rng": "seed"})
def bootstrap(
    fit: LeastSquaresResult,
    replicates: int = 200,
    *,
    starts: Iterable[trees.Tree] | None = None,
    block: int = 1,
    seed: Seed = 0,
    maxiters: int | None = None,
    executor: Executor | None = None,
) -> Replicates:
    """Fit again to data made from the fitted model and its own residuals, with random signs.

    Each residual stays at its own point, so the noise may differ between points and experiments.

    Args:
        fit: A result of `least_squares`, whose bounds, constraints and compiled code are reused.
        starts: Parameters from which the replicates start, in turn; by default the fit's `p0`.
            Give a network many, or its band will be too narrow. A replicate that ends worse
            than the fit itself does on its data starts again from the fit.
        block: How many consecutive residuals share a sign, for errors that come in runs.
        maxiters: For each replicate. By default that of the fit.
    """
    if not isinstance(fit, LeastSquaresResult):
        raise TypeError(
            f"bootstrap needs a result of least_squares, not a {type(fit).__name__}. After "
            "sciml_train, call least_squares(residuals, fit.minimizer)."
        )
    count, block = checked_size("replicates", replicates), checked_size("block", block)
    limit = fit._maxiters if maxiters is None else checked_size("maxiters", maxiters)
    residuals = fit._end.residuals
    if not fit._linearised.dof or block >= len(residuals):
        raise ValueError(
            f"{len(residuals)} residuals are too few to tell the noise, with {len(fit._end.x)} "
            f"parameters and block={block}."
        )
    # A fit bends toward its data, which leaves the residuals smaller than the noise.
    noise = residuals / np.sqrt(np.maximum(1 - fit._linearised.leverage, 1e-4))
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (count, -(-len(noise) // block)))
    offsets = signs.repeat(block, axis=1)[:, : len(noise)] * noise - residuals
    parameters = fit._problem.parameters
    origins = [parameters.start] if starts is None else _vectors(parameters, islice(starts, count))
    items = [(offset, origins[k % len(origins)]) for k, offset in enumerate(offsets)]
    return _replicates(partial(_refit, fit, limit), items, executor)


def _vectors(parameters: Parameters, starts: Iterable[trees.Tree]) -> list[np.ndarray]:
    """Other starts as vectors of the same free variables."""
    fitted = {segment.leaf: segment.constraint for segment in parameters.segments}
    leaves, structure = trees.flatten(parameters.tree(parameters.start))
    constraints = trees.unflatten(structure, [fitted.get(k, Frozen()) for k in range(len(leaves))])
    others = [Parameters(start, None, constraints) for start in starts]
    if not others or any(other.names() != parameters.names() for other in others):
        raise ValueError("starts must list one or more trees with the shapes of the fit's p0.")
    lower, upper = parameters.bounds or (-np.inf, np.inf)
    if any(np.any((other.start < lower) | (other.start > upper)) for other in others):
        raise ValueError("Each of the starts must lie within the bounds of the fit.")
    return [other.start for other in others]


def _refit(
    fit: LeastSquaresResult, maxiters: int, item: tuple[np.ndarray, np.ndarray]
) -> LeastSquaresResult:
    offset, x = item
    _check_unchanged(fit)
    search, from_fit = (
        TrustRegion(fit._problem, start, maxiters, _REPLICATE_FTOL, offset)
        for start in (first_iterate(fit._problem, x), fit._end)
    )
    ending = search.run(past_kinks=False)  # it stops short of the minimum by design
    # One that stalls would widen the band with curves that the data rule out.
    if search.best.squares > from_fit.best.squares:
        search, ending = from_fit, from_fit.run(past_kinks=False)
    return result_of(search, *ending)


def _check_unchanged(fit: LeastSquaresResult) -> None:
    """Workers trace the function anew, and eager code reruns it, with what it captures now."""
    x, residuals, jacobian, _ = fit._end
    drift = np.linalg.norm(fit._problem.values(x) - residuals)
    # Another processor rounds differently, and so may take other steps.
    rounding = 100 * fit._problem.eps * np.linalg.norm(jacobian * x)
    if not drift <= 0.05 * np.linalg.norm(residuals) + rounding:
        raise ValueError(
            "The residuals are no longer those that were fitted: the data, or something else that "
            "the function captures, have changed. Fit again before the bootstrap."
        )
