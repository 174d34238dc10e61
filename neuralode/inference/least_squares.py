"""`least_squares`, and its result with standard errors."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from neuralode.arguments import refusing_unknown
from neuralode.autodiff.jacobians import jacobian
from neuralode.errors import user_stacklevel
from neuralode.inference.residuals import Residuals, as_vector
from neuralode.inference.trust_region import BLOCKED, Iterate, TrustRegion
from neuralode.inference.uncertainty import IdentifiabilityWarning, Linearised
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import to_device, to_host
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import Tracer
from neuralode.training.objective import Evaluation, NotFinite
from neuralode.training.parameters import Parameters, entry_names, inexact_leaf
from neuralode.training.results import FitResult, TrainState, named_leaves, table
from neuralode.training.train import _check_arguments, _is_true
from neuralode.work import measured

DEFAULT_MAXITERS = 200
FTOL = 1e-11

_alone = ContextVar("alone", default=True)


@contextmanager
def quietly() -> Iterator[None]:
    """For fits that are one among many: they give no warnings, and Ctrl-C stops them all."""
    token = _alone.set(False)
    try:
        yield
    finally:
        _alone.reset(token)


@dataclass
class LeastSquaresResult(FitResult):
    """A fit, with the uncertainty that follows if the residuals are independent and alike."""

    _problem: Residuals = field(repr=False)
    _end: Iterate = field(repr=False)
    _maxiters: int = field(repr=False)

    @cached_property
    def _linearised(self) -> Linearised:
        return Linearised(self._end.jacobian, self._end.squares, self._problem.eps)

    def _placed(self, array: np.ndarray) -> np.ndarray:
        return to_device(array) if self._problem.parameters.gpu else array.copy()

    @property
    def residuals(self) -> np.ndarray:
        """The residuals at the minimum, as one vector."""
        return self._placed(self._end.residuals)

    @property
    def aic(self) -> float:
        """Akaike's criterion, m ln(SSE / m) + 2n, for m residuals and n fitted numbers."""
        m, n = self._end.jacobian.shape
        return float(m * np.log(self.minimum / m) + 2 * n) if self.minimum else -np.inf

    @property
    def aicc(self) -> float:
        """`aic` + 2n (n + 1) / (m - n - 1), which corrects it for few residuals."""
        m, n = self._end.jacobian.shape
        return self.aic + 2 * n * (n + 1) / (m - n - 1) if m > n + 1 else np.inf

    @property
    def bic(self) -> float:
        """Schwarz's criterion, m ln(SSE / m) + n ln m."""
        m, n = self._end.jacobian.shape
        return float(self.aic + n * (np.log(m) - 2))

    @property
    def names(self) -> list[str]:
        """Such as "D" or "net.w[0, 1]": one for each row of `covariance` and `correlation`."""
        return [x for _, name, y in named_leaves(self.minimizer) for x in entry_names(name, y)]

    @property
    def correlation(self) -> np.ndarray:
        """That of the estimates: zero with a frozen one, and NaN with an undetermined one."""
        return self._placed(self._linearised.correlation(self._own_gradients()))

    def __str__(self) -> str:
        gradients, (m, n) = self._own_gradients(), self._end.jacobian.shape
        errors = zip(self._linearised.stderr(gradients), map(np.any, gradients))
        rows = table(self.minimizer, [f"{x:.3g}" if moves else "frozen" for x, moves in errors])
        return (
            f"{rows}\n\nSSE {self.minimum:.6g} from {m} residuals and {n} fitted numbers\n"
            f"AIC {self.aic:.2f}, AICc {self.aicc:.2f}, BIC {self.bic:.2f}\n{self._ending()}"
        )

    @cached_property
    def covariance(self) -> np.ndarray:
        """SSE / (m - n) (JᵀJ)⁻¹ in `flatten` order: zero if frozen, infinite if undetermined."""
        return self._placed(self._linearised.covariance(self._own_gradients()))

    @cached_property
    def stderr(self) -> Any:
        """The standard errors, as a tree like the parameters."""
        return self._like(self.minimizer, self._linearised.stderr(self._own_gradients()))

    def stderr_of(self, g: Callable[[Any], trees.Tree]) -> Any:
        """The standard errors of `g(p)`, to first order. Infinite where the data cannot tell."""
        parameters = self._problem.parameters

        def of_vector(x: Tracer) -> tuple[Tracer, trees.Tree]:
            value = adapt(g)(parameters.tree(x))
            return as_vector(trees.map_leaves(inexact_leaf, value)), value

        gradients, value = jacobian(of_vector, has_aux=True)(self._placed(self._end.x))
        return self._like(value, self._linearised.stderr(to_host(gradients)))

    def _own_gradients(self) -> np.ndarray:
        """Those of the parameters, frozen ones included, in the free variables."""
        parameters = self._problem.parameters
        slopes, spans = (
            _slopes(parameters, self._end.x),
            {s.leaf: s.spans for s in parameters.segments},
        )
        blocks = []
        for index, leaf in enumerate(map(inexact_leaf, trees.leaves(self.minimizer))):
            if index in spans:
                blocks += [np.diag(slopes)[span] for span in spans[index]]
            elif leaf is not None:
                blocks.append(np.zeros((leaf.size * len(leaf.parts), len(slopes))))
        return np.concatenate(blocks)

    def _like(self, tree: trees.Tree, vector: np.ndarray) -> trees.Tree:
        used = 0

        def next_leaf(leaf: object) -> Tracer | None:
            nonlocal used
            like = inexact_leaf(leaf)
            if like is None:
                return None
            start, used = used, used + like.size * len(like.parts)
            parts = vector[start:used].astype(like.real_dtype).reshape(len(like.parts), *like.shape)
            return Tracer(*parts)

        return export(trees.map_leaves(next_leaf, tree), self._problem.parameters.gpu)


def _slopes(parameters: Parameters, x: np.ndarray) -> np.ndarray:
    """The derivative of each parameter in its free variable."""
    slopes = np.ones(len(x))
    for _, _, (span, *_), constraint in parameters.segments:
        if constraint is not None:
            slopes[span] = constraint.slope(x[span])
    return slopes


@refusing_unknown({"x0": "p0", "fun": "residuals", "max_nfev": "maxiters", "cb": "callback"})
def least_squares(
    residuals: Callable[[Any], trees.Tree],
    p0: trees.Tree,
    *,
    bounds: Sequence[trees.Tree] | None = None,
    constraints: trees.Tree = None,
    maxiters: int | None = None,
    callback: Callable[[TrainState, float], object] | None = None,
    compile: bool | str = "auto",
) -> LeastSquaresResult:
    """Minimise the sum of squares of `residuals(p)`, an array or a tree of arrays.

    An iteration costs a solve for each parameter, so this suits up to some hundreds of them.

    Args:
        p0: The starting parameters, on the device where the work is to run.
        bounds, constraints, compile: As for `sciml_train`.
        maxiters: The most updates, by default 200.
        callback: Called as `callback(state, value)` after each update; `True` stops.
    """
    _check_arguments(residuals, callback, False, maxiters=maxiters)
    maxiters = DEFAULT_MAXITERS if maxiters is None else int(maxiters)
    parameters = Parameters(p0, bounds, constraints)
    if parameters.bounds is not None:
        for k in np.flatnonzero(np.equal(*parameters.bounds))[:1]:
            raise ValueError(
                f"The bounds of {parameters.names()[k]} are equal. To hold a parameter fixed, "
                "mark it Frozen() in constraints=."
            )

    def report(point: Iterate, iteration: int) -> bool:
        gradient = 2 * point.jacobian.T @ point.residuals
        state = TrainState(parameters, Evaluation(point.x, point.squares, gradient, ()), iteration)
        return callback is not None and _is_true(callback(state, point.squares))

    problem = Residuals(residuals, parameters, compile)
    callback = callback and problem.program.heeding(callback, residuals)
    search = TrustRegion(
        problem, first_iterate(problem, parameters.start), maxiters, FTOL, 0.0, report
    )
    try:
        fit = result_of(search, *search.run())
    except KeyboardInterrupt:
        if not _alone.get():
            raise
        return result_of(search, False, "Interrupted.")
    if _alone.get():
        _diagnose(fit)
    return fit


def first_iterate(problem: Residuals, x: np.ndarray) -> Iterate:
    """The residuals and Jacobian at a start, where they must be finite."""
    values, work = measured(lambda: problem.values(x))
    for k in np.flatnonzero(~np.isfinite(values))[:1]:
        raise NotFinite(
            f"Residual {k} of {len(values)} is {values[k]} at p0. If the data have gaps, leave "
            "them out, as misfit() does; otherwise start elsewhere."
        )
    slopes = problem.jacobian(x)
    for k in np.flatnonzero(~np.isfinite(slopes).all(axis=0))[:1]:
        raise NotFinite(
            f"The derivative in {problem.parameters.names()[k]} is not finite at p0. Look for a "
            "logarithm, a root or a division at zero; or start elsewhere."
        )
    return Iterate(x, values, slopes, work)


def result_of(search: TrustRegion, converged: bool, message: str) -> LeastSquaresResult:
    """The result of a search that has ended."""
    problem, end = search.residuals, search.best
    return LeastSquaresResult(
        minimizer=problem.parameters.tree(end.x),
        minimum=end.squares,
        history=np.array(search.history),
        iterations=len(search.history) - 1,
        converged=converged,
        message=message,
        _problem=problem,
        _end=end,
        _maxiters=search.maxiters,
    )


def _diagnose(fit: LeastSquaresResult) -> None:
    if fit.message.startswith(BLOCKED):
        warnings.warn(f"The fit ended early. {fit.message}", stacklevel=user_stacklevel())
    parameters, sizes = fit._problem.parameters, abs(fit._end.x)
    for _, _, spans, constraint in parameters.segments:
        if constraint is not None:  # a logarithm or a logit, of which one unit is much
            sizes[spans[0]] = 1.0
    if complaint := fit._linearised.complaint(parameters.names(), sizes):
        warnings.warn(complaint, IdentifiabilityWarning, stacklevel=user_stacklevel())
