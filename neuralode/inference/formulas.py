"""A learned term as a short sum of terms from a library."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
import numpy.typing as npt

from neuralode.errors import user_stacklevel
from neuralode.inference.experiments import host_array
from neuralode.nn.layers import checked_size

Term = Callable[[np.ndarray], np.ndarray | float]
Library = Mapping[str, Term]

_MOST_SUBSETS = 5000  # of one size that are all tried


@dataclass(frozen=True)
class Formula:
    """A sum of terms, which prints as such. Calling it evaluates it, in a right-hand side too.

    `error` is its root-mean-square distance from the learned term, relative to that term's size.
    """

    coefficients: Mapping[str, float]
    error: float
    _library: Library = field(repr=False)

    def __call__(self, x: Any) -> Any:
        return sum(c * self._library[name](x) for name, c in self.coefficients.items())

    def __str__(self) -> str:
        terms = (f"{c:.4g}" + f" {name}" * (name != "1") for name, c in self.coefficients.items())
        return " + ".join(terms).replace("+ -", "- ") or "0"


def _monomial(factors: tuple[int, ...], variables: int | None, x: np.ndarray) -> np.ndarray:
    if variables is not None and np.shape(x)[-1:] != (variables,):
        raise ValueError(f"x needs {variables} variables on its last axis, not {np.shape(x)}.")
    columns = [x] if variables is None else [x[..., k] for k in range(variables)]
    product = np.ones_like(columns[0])
    for k in factors:
        product = product * columns[k]
    return product


def polynomials(names: str | Sequence[str], degree: int) -> dict[str, Term]:
    """A library of the monomials up to `degree`, such as "1", "x" and "x^2 y".

    A list names the variables along the last axis of `x`. A single string names `x` itself.
    """
    variables, names = (None, [names]) if isinstance(names, str) else (len(names), names)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Each variable needs a name of its own, but they are {names}.")
    library: dict[str, Term] = {}
    for order in range(checked_size("degree", degree) + 1):
        for factors in combinations_with_replacement(range(len(names)), order):
            powers = (names[k] + f"^{n}" * (n > 1) for k, n in Counter(factors).items())
            library[" ".join(powers) or "1"] = partial(_monomial, factors, variables)
    return library


def samples(
    x: Any, y: npt.ArrayLike | Term, sigma: npt.ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points, a term's values there and their unit, on the host and less the rows with NaN."""
    y, x = host_array(y(x) if callable(y) else y, "y"), host_array(x, "x")
    if not (x.ndim and y.ndim and len(x) == len(y)) or "c" in (x.dtype.kind, y.dtype.kind):
        raise ValueError(
            f"x and y need a real row for each point, but are {x.dtype}{list(x.shape)} and "
            f"{y.dtype}{list(y.shape)}."
        )
    kept = ~np.any([np.isnan(a).any(axis=tuple(range(1, a.ndim))) for a in (x, y)], axis=0)
    if not kept.any():
        raise ValueError("No point is left once the rows with NaN are dropped.")
    if sigma is None:
        sigma = np.sqrt(np.mean(y[kept] ** 2)) or 1.0
    sigma = np.broadcast_to(host_array(sigma, "sigma"), y.shape)[kept]
    if not np.all(sigma > 0):
        raise ValueError("sigma must be positive at every point.")
    return x[kept], y[kept], sigma


def sparse_regression(
    library: Library,
    x: npt.ArrayLike,
    y: npt.ArrayLike | Term,
    *,
    tolerance: float = 0.05,
    sigma: npt.ArrayLike | None = None,
) -> Any:
    """The formula with the fewest terms that comes within `tolerance` of a learned term.

    Args:
        library: Functions of `x` by name, such as `polynomials(["x", "y"], 3)`.
        x: The points that the data reached, a row for each.
        y: The learned term: its values there, or a function of `x`. With a column for each
            equation, the result is a list of formulas.
        tolerance: The relative error to accept: a little above that of the learned term itself.
        sigma: How uncertain `y` is at each point. Only its proportions matter.
    """
    if not (isinstance(library, Mapping) and library and all(map(callable, library.values()))):
        raise TypeError('library is a dict from names to functions of x: {"sin x": np.sin}.')
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance is a fraction, such as 0.05, not {tolerance!r}.")
    x, y, sigma = samples(x, y, sigma)
    if y.ndim > 2:
        raise ValueError(f"y needs shape (points,) or (points, equations), not {y.shape}.")
    terms = np.stack([_column(name, term, x) for name, term in library.items()], axis=1)
    formulas = [
        _sparsest(library, terms / unit[:, None], values / unit, tolerance)
        for values, unit in zip(np.atleast_2d(y.T), np.atleast_2d(sigma.T))
    ]
    return formulas if y.ndim == 2 else formulas[0]


def _column(name: str, term: Term, x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = np.asarray(term(x), float)
    if values.shape not in ((), (len(x),), (len(x), 1)) or not np.isfinite(values).all():
        raise ValueError(
            f"The term {name!r} must give one finite number at each of the {len(x)} points. It "
            f"gives shape {values.shape}, of which {np.sum(~np.isfinite(values))} are not finite."
        )
    return np.broadcast_to(values.ravel(), len(x))


def _sparsest(library: Library, terms: np.ndarray, y: np.ndarray, tolerance: float) -> Formula:
    if not y.any():
        return Formula({}, 0.0, {})
    lengths = np.linalg.norm(terms, axis=0)
    units = np.append(np.where(lengths > 0, lengths, 1.0), np.linalg.norm(y))
    # The triangle has the same least-squares problems as the points, in far fewer rows.
    reduced = np.asarray(np.linalg.qr(np.column_stack([terms, y]) / units, mode="r"))

    def fitted(subset: Sequence[int]) -> tuple[float, np.ndarray]:
        columns = reduced[:, list(subset)]
        weights = np.linalg.lstsq(columns, reduced[:, -1])[0]
        return float(np.linalg.norm(columns @ weights - reduced[:, -1])), weights

    floor = fitted(range(len(library)))[0]
    if floor > tolerance:
        warnings.warn(
            f"The whole library misses the term by {floor:.2g}, more than tolerance={tolerance}. "
            "Add terms to it, or raise the tolerance.",
            stacklevel=user_stacklevel(),
        )
        tolerance = float(np.hypot(floor, tolerance))
    for subset in _best_subsets(lambda subset: fitted(subset)[0], len(library)):
        error, weights = fitted(subset)
        if error <= tolerance:
            break
    if len(subset) >= len(y):
        raise ValueError(f"Any {len(subset)} terms fit {len(y)} points. Give more points.")
    names = list(library)
    found = {names[k]: float(w * units[-1] / units[k]) for k, w in zip(subset, weights)}
    return Formula(found, error, {name: library[name] for name in found})


def _best_subsets(error: Callable[[Sequence[int]], float], count: int) -> Iterator[list[int]]:
    """The best subset of each size: of all while they are few, then by adding and exchanging."""
    best: list[int] = []

    def extended(subset: Sequence[int]) -> list[int]:
        return min((sorted([*subset, k]) for k in range(count) if k not in subset), key=error)

    for size in range(1, count + 1):
        if comb(count, size) <= _MOST_SUBSETS:
            best = list(min(combinations(range(count), size), key=error))
        else:
            rival, best = extended(best), []
            while not best or error(rival) < error(best):
                best = rival
                rival = min(map(extended, combinations(best, size - 1)), key=error)
        yield best
