"""Ranking models: fits by AIC and held-out error, and named formulas against a learned term."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from neuralode.errors import user_stacklevel
from neuralode.inference.formulas import Term, samples
from neuralode.inference.least_squares import LeastSquaresResult, least_squares, quietly
from neuralode.inference.residuals import on_host
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt


@dataclass(frozen=True)
class Score:
    """A fit among others. Errors are root mean squares of residuals."""

    name: str
    parameters: int
    error: float
    delta_aic: float | None  # above the lowest
    held_out: float | None
    fit: LeastSquaresResult = field(repr=False)


class Ranking:
    """Scores, the best first, by place or by name. It prints as a table."""

    def __init__(self, scores: list[Score]) -> None:
        self._scores = scores

    def __len__(self) -> int:
        return len(self._scores)

    def __iter__(self) -> Iterator[Score]:
        return iter(self._scores)

    def __getitem__(self, key: int | str) -> Score:
        return {s.name: s for s in self}[key] if isinstance(key, str) else self._scores[key]

    def __repr__(self) -> str:
        forms = {"parameters": "d", "error": ".4g", "delta_aic": ".1f", "held_out": ".4g"}
        forms = {name: form for name, form in forms.items() if getattr(self[0], name) is not None}
        width = max(len(str(score.name)) for score in self)
        lines = [" " * width + "".join(f"{name:>12}" for name in forms)]
        for score in self:
            cells = (f"{getattr(score, name):>12{form}}" for name, form in forms.items())
            lines.append(f"{score.name!s:{width}}" + "".join(cells))
        return "\n".join(lines)


def _rms(residuals: trees.Tree) -> float:
    return float(np.sqrt(np.mean(on_host(residuals) ** 2)))


def _score(name: str, fit: LeastSquaresResult) -> Score:
    return Score(name, len(fit._end.x), _rms(fit.residuals), None, None, fit)


def compare_fits(
    fits: Mapping[str, LeastSquaresResult],
    held_out: Mapping[str, Callable[[Any], trees.Tree]] | None = None,
) -> Ranking:
    """Rank least-squares fits to the same data by AIC.

    Fits may differ in the `sigma` of their experiments. Other signs of unlike data draw a warning.

    `held_out` gives, under the same names, functions from the parameters to the residuals on data
    that the fits have not seen.
    """
    given = list(fits.values()) if isinstance(fits, Mapping) else []
    if not given or not all(isinstance(fit, LeastSquaresResult) for fit in given):
        raise TypeError("compare_fits takes a dict from names to results of least_squares.")
    counts = {name: len(fit.residuals) for name, fit in fits.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"AIC compares fits to the same data, but the numbers of residuals are {counts}."
        )
    if held_out is not None and not (isinstance(held_out, Mapping) and set(held_out) == set(fits)):
        raise ValueError(f"held_out must be a dict with a function for each of {list(fits)}.")
    units = _units(fits)
    aic = {name: fit.aic + 2 * counts[name] * np.log(units[name]) for name, fit in fits.items()}
    ranked = sorted(fits, key=aic.__getitem__)
    _warn_of_other_units(fits, units, ranked)
    return Ranking(
        [
            replace(
                _score(name, fits[name]),
                delta_aic=0.0 if aic[name] == aic[ranked[0]] else float(aic[name] - aic[ranked[0]]),
                held_out=None if held_out is None else _rms(held_out[name](fits[name].minimizer)),
            )
            for name in ranked
        ]
    )


def _warn(finding: str) -> None:
    warnings.warn(
        f"{finding}, so their AICs cannot be compared. Fit every model to the same measurements, "
        "in the same units and with the same sigma.",
        stacklevel=user_stacklevel(),
    )


def _units(fits: Mapping[str, LeastSquaresResult]) -> dict[str, float]:
    """The geometric mean of each fit's sigma, or 1 for all if that is unknown or makes no odds.

    Dividing by sigma changes the likelihood of the data by this factor for each residual.
    """
    same = dict.fromkeys(fits, 1.0)
    known = {name: w for name, fit in fits.items() if (w := fit._problem.weighing) is not None}
    for (first, a), (second, b) in pairwise(known.items()):
        if a.measured.shape != b.measured.shape or not np.allclose(a.measured, b.measured, 1e-6, 0):
            _warn(f"{first!r} and {second!r} were fitted to different measurements")
            return same
    for (first, a), (second, b) in pairwise(known.items()):
        if not np.array_equal(a.sigma, b.sigma):
            if len(known) == len(fits) and len(a.sigma) == len(fits[first].residuals):
                return {name: float(np.exp(np.mean(np.log(w.sigma)))) for name, w in known.items()}
            _warn(f"{first!r} and {second!r} weigh their measurements by different sigmas")
            return same
    return same


def _warn_of_other_units(
    fits: Mapping[str, LeastSquaresResult], units: dict[str, float], ranked: list[str]
) -> None:
    """Look for a factor that the residual functions brought in themselves.

    Fits to the same data share its noise, so their residuals differ by a misfit, not by a factor.
    """
    for first, second in combinations(ranked, 2):
        a, b = (fits[name]._end.residuals * units[name] for name in (first, second))
        freedom = min(fits[name]._linearised.dof for name in (first, second))
        if freedom < 3 or not a @ a:
            continue
        factor = abs(a @ b) / (a @ a)
        unshared = max(b @ b - factor**2 * (a @ a), 0)
        error = np.sqrt(unshared / freedom / (a @ a))
        if unshared < 0.2 * (b @ b) and abs(factor - 1) > max(6 * error, 0.05):
            return _warn(
                f"The residuals of {second!r} are nearly {factor:.3g} times those of {first!r}. "
                "They seem to be in other units"
            )


def rank_candidates(
    candidates: Mapping[str, tuple[Callable[[np.ndarray, Any], npt.ArrayLike], trees.Tree]],
    x: npt.ArrayLike,
    y: npt.ArrayLike | Term,
    *,
    sigma: npt.ArrayLike | None = None,
    constraints: trees.Tree = None,
) -> Ranking:
    """Fit each named formula to a learned term, and rank them by the error that is left.

    Args:
        candidates: For each name `(f, p0)`: a function `f(x, p)` and its starting parameters.
        x: The points that the data reached, such as the states of the fitted solution.
        y: The learned term: its values there, or a function of `x`.
        sigma: The unit of the errors, such as the width of a band at each point. By default the
            root mean square of `y`.
        constraints: As for `least_squares`, for every candidate.
    """
    pairs = list(candidates.values()) if isinstance(candidates, Mapping) else []
    if not pairs or not all(isinstance(c, tuple) and len(c) == 2 and callable(c[0]) for c in pairs):
        raise TypeError("candidates is a dict from names to pairs (f, p0), with f(x, p).")
    points, target, unit = samples(x, y, sigma)

    def residuals(name: str, p: trees.Tree) -> np.ndarray:
        values = adapt(candidates[name][0])(points, p)
        if np.shape(values) not in (target.shape, ()):
            raise ValueError(
                f"{name} gives shape {np.shape(values)}, but y has shape {target.shape}."
            )
        return (values - target) / unit

    def fit(name: str) -> LeastSquaresResult:  # too little work to repay compiling
        p0 = candidates[name][1]
        return least_squares(partial(residuals, name), p0, constraints=constraints, compile=False)

    with quietly():
        scores = [_score(name, fit(name)) for name in candidates]
    return Ranking(sorted(scores, key=lambda score: score.error))
