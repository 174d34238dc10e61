"""Profile likelihood: how far one parameter can move before refitting the others stops helping."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from neuralode.errors import user_stacklevel
from neuralode.inference.least_squares import LeastSquaresResult, first_iterate
from neuralode.inference.residuals import Residuals
from neuralode.inference.trust_region import TrustRegion
from neuralode.plotting import plot_profile
from neuralode.problems.failures import SolverError
from neuralode.tracing import trees
from neuralode.training.objective import NotFinite
from neuralode.training.results import short_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STRIDE = 0.3  # the rise that a step aims at; see `_Point`
MOST_STEPS = 40
# A side is open if it goes this far, or has levelled off by the first. Each is a multiple of the
# parameter's size, or a factor if it is constrained.
FAR = np.array([1e2, 1e6])
FTOL, PRECISION = 1e-9, 1e-4


@dataclass(frozen=True)
class Profile:
    """The least sum of squares, `sse`, at each of the `values` of the parameter `name`.

    The `interval` is where that stays within the `threshold`.
    """

    name: str
    level: float
    interval: tuple[float, float]
    threshold: float
    values: np.ndarray = field(repr=False)
    sse: np.ndarray = field(repr=False)

    def plot(self, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """The sum of squares against the parameter, with the threshold and the interval."""
        return plot_profile(self, ax, **style)


class _Held:
    """Residuals as a function of all the free variables but one."""

    def __init__(self, problem: Residuals, place: int, value: float) -> None:
        self.problem, self.place, self.value = problem, place, value
        self.parameters = copy(problem.parameters)
        if (bounds := self.parameters.bounds) is not None:
            self.parameters.bounds = np.delete(bounds[0], place), np.delete(bounds[1], place)

    def whole(self, others: np.ndarray) -> np.ndarray:
        return np.insert(others, self.place, self.value)

    def values(self, others: np.ndarray) -> np.ndarray:
        return self.problem.values(self.whole(others))

    def jacobian(self, others: np.ndarray) -> np.ndarray:
        return np.delete(self.problem.jacobian(self.whole(others)), self.place, axis=1)


class _Point(NamedTuple):
    x: np.ndarray
    sse: float
    rise: float  # the root of the gain in SSE over the threshold's, which is nearly linear in x


class _Walk:
    """The refits on both sides of a minimum."""

    def __init__(self, problem: Residuals, best: _Point, place: int, threshold: float) -> None:
        self.problem, self.best, self.place, self.threshold = problem, best, place, threshold
        self.points, self.trouble = [best], ""

    def refit(self, value: float, near: _Point, before: _Point) -> _Point | None:
        """From where the line through two earlier points leads, or failing that from the last."""
        k, starts = self.place, [near.x]
        if before is not near:
            ahead = (near.x - before.x) * (value - near.x[k]) / (near.x[k] - before.x[k])
            starts.insert(0, self.problem.parameters.clip(near.x + ahead))
        held = _Held(self.problem, k, value)
        for start in starts:
            try:
                end = first_iterate(cast(Residuals, held), np.delete(start, k))
            except (SolverError, NotFinite) as error:
                self.trouble = str(error)
                continue
            if len(end.x):
                search = TrustRegion(cast(Residuals, held), end, 200, FTOL)
                search.run()
                end = search.best
            gain = max(end.squares - self.best.sse, 0) / (self.threshold - self.best.sse)
            self.points.append(_Point(held.whole(end.x), end.squares, gain**0.5))
            return self.points[-1]
        return None

    def limit(self, step: float, bound: float, far: np.ndarray) -> tuple[float, bool]:
        """Where the side that `step` points to ends, and whether that is where the model fails."""
        k, origin = self.place, self.best.x[self.place]
        before = inside = self.best
        shortest, may_grow = PRECISION * abs(step), True
        for _ in range(MOST_STEPS):
            is_level = abs(inside.rise - before.rise) < 0.01 * (1 - inside.rise) and may_grow
            if inside.x[k] == bound or abs(inside.x[k] - origin) > far[0 if is_level else 1]:
                return bound, False
            value = (min if step > 0 else max)(inside.x[k] + step, bound)
            point = self.refit(value, inside, before)
            if point is None:
                step, may_grow = step / 2, False
                if abs(step) < shortest:
                    break
            elif point.rise >= 1:
                return self._crossing(inside, point), False
            else:
                growth = STRIDE / max(point.rise - inside.rise, STRIDE / 4)
                step *= max(growth, 0.5) if may_grow else 0.5
                before, inside = inside, point
                if abs(step) < shortest:
                    break
        return inside.x[k], True

    def _crossing(self, inside: _Point, outside: _Point) -> float:
        from scipy.optimize import brentq

        k, known = self.place, {x.x[self.place]: x for x in (inside, outside)}

        def excess(value: float) -> float:
            point = known.get(value) or self.refit(value, inside, outside)
            if point is None:
                raise SolverError(f"A refit failed inside the profile. {self.trouble}")
            return 0.0 if abs(point.rise - 1) < PRECISION / 10 else point.rise - 1

        span = abs(outside.x[k] - inside.x[k])
        return float(brentq(excess, inside.x[k], outside.x[k], xtol=PRECISION * span))


def profile_likelihood(
    residuals: Callable[[Any], trees.Tree],
    fit: LeastSquaresResult,
    name: str,
    *,
    level: float = 0.95,
) -> Profile:
    """A confidence interval for one parameter of a fit that need not be linear in it.

    It is where the refitted sum of squares stays within SSE (1 + F / (m - n)), F being the `level`
    quantile of F(1, m - n). An open side is infinite, or ends at the parameter's bound.

    Args:
        residuals: The function that was fitted.
        name: One of `fit.names`.
    """
    from scipy.stats import f as fisher

    if not isinstance(fit, LeastSquaresResult):
        raise TypeError(f"fit must be the result of least_squares, not {type(fit).__name__}.")
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    problem, end = fit._problem, fit._end
    parameters, (m, n) = problem.parameters, end.jacobian.shape
    place = _place(name, fit)
    if m <= n or not end.squares:
        raise ValueError("The fit is exact, so it says nothing of the noise. Fit fewer parameters.")
    if residuals != problem.function:
        problem = Residuals(residuals, parameters, problem.compile)
        found = problem.values(end.x)
        if not np.isclose(found @ found, end.squares, rtol=1e-3, atol=0):
            raise ValueError(
                f"These are not the residuals that were fitted: their sum of squares at the fit is "
                f"{found @ found:.6g}, not {end.squares:.6g}."
            )
    threshold = end.squares * (1 + fisher.ppf(level, 1, m - n) / (m - n))
    segment = next(s for s in parameters.segments if place < s.spans[-1].stop)
    value = segment.constraint.value if segment.constraint else np.asarray
    size = 1.0 if segment.constraint else abs(end.x[place]) or 1.0
    error = fit._linearised.stderr(np.eye(n)[[place]])[0]
    half = error * np.sqrt((threshold / end.squares - 1) * (m - n))
    is_scaled = np.isfinite(half) and not segment.constraint
    step = STRIDE * (half if is_scaled else min(half, size))
    far = np.log(FAR) if segment.constraint else FAR * max(size, step)
    bounds = [side[place] for side in parameters.bounds] if parameters.bounds else [-np.inf, np.inf]

    walk, limits = _Walk(problem, _Point(end.x, end.squares, 0.0), place, threshold), []
    for sign, bound in zip((-1, 1), bounds):
        limit, is_blocked = walk.limit(sign * step, bound, far)
        limits.append(float(value(np.array(limit))))
        if is_blocked:
            warnings.warn(
                f"The profile of {name} could not be followed past {limits[-1]:.6g}, where its "
                f"interval is cut off. {walk.trouble}",
                stacklevel=user_stacklevel(),
            )
    points = sorted(walk.points, key=lambda point: point.x[place])
    values, sse = value(np.array([x.x[place] for x in points])), np.array([x.sse for x in points])
    if end.squares - sse.min() > 0.01 * (threshold - end.squares):
        warnings.warn(
            f"The fit was not the minimum, so this interval is too wide: at {name} = "
            f"{values[sse.argmin()]:.6g} the sum of squares is lower. Fit again from there.",
            stacklevel=user_stacklevel(),
        )
    return Profile(name, float(level), (limits[0], limits[1]), float(threshold), values, sse)


def _place(name: str, fit: LeastSquaresResult) -> int:
    fitted = [short_name(x) for x in fit._problem.parameters.names()]
    if name in fitted:
        return fitted.index(name)
    if name in fit.names:
        raise ValueError(f"{name} was frozen in this fit, so it has no profile.")
    near = get_close_matches(str(name), fitted, 8, 0) if len(fitted) > 8 else fitted
    raise ValueError(f"The fit has no parameter {name!r}. It has {', '.join(map(repr, near))}.")
