"""SciPy's interpolants of one variable over constant data, called at a traced point."""

from collections.abc import Callable
from functools import reduce
from math import factorial
from typing import Any

import numpy as np

from neuralode.tracing.numpy_api.arithmetic import inexact, seam, where
from neuralode.tracing.numpy_api.indexing import gather_rows, require_within
from neuralode.tracing.numpy_api.ordering import searchsorted
from neuralode.tracing.numpy_api.shapes import moveaxis
from neuralode.tracing.tracer import Tracer, implements, unsupported


def _against(x: Tracer, values: Tracer) -> Tracer:
    """`x`, which has a number for each point, shaped to meet the `values` at those points."""
    return x.reshape(x.shape + (1,) * (values.ndim - x.ndim))


def _is_continuous(breaks: np.ndarray, coefficients: np.ndarray) -> bool:
    widths = np.diff(breaks).reshape(-1, *[1] * (coefficients.ndim - 2))
    ends, starts = reduce(lambda total, row: total * widths + row, coefficients), coefficients[-1]
    return bool((abs(ends[:-1] - starts[1:]) <= 1e-10 * abs(ends).max()).all())


def _polynomial(breaks: np.ndarray, coefficients: np.ndarray, x: Tracer) -> Tracer:
    """Each piece is in powers of the distance from its first break, the highest first."""
    sign = 1 if breaks[-1] >= breaks[0] else -1
    tested = seam(sign * x) if _is_continuous(breaks, coefficients) else sign * x
    piece = searchsorted(sign * breaks[1:-1], tested, "right")
    result = gather_rows(coefficients[0], piece)
    distance = _against(x - gather_rows(breaks, piece), result)
    for row in coefficients[1:]:
        result = result * distance + gather_rows(row, piece)
    return result


def _spline(
    at: Callable[[np.ndarray, int], np.ndarray], knots: np.ndarray, degree: int, x: Tracer, nu: int
) -> Tracer:
    """The `nu`th derivative of the spline whose derivatives `at` gives, points first."""
    breaks = np.unique(knots)
    rows = [at(breaks[:-1], k) / factorial(k - nu) for k in range(degree, nu - 1, -1)]
    return _polynomial(breaks, np.array(rows or [0 * at(breaks[:-1], 0)]), x)


def _beyond(
    inside: Callable[[Tracer], Tracer], x: Tracer, ends: np.ndarray, extrapolate: object
) -> Tracer:
    low, high = sorted(ends)
    if extrapolate == "periodic":
        return inside(low + (x - low) % (high - low))
    result = inside(x)
    return (
        result if extrapolate else where(_against((x < low) | (x > high), result), np.nan, result)
    )


def _in_place_of(axis: int, result: Tracer, x: Tracer) -> Tracer:
    """The points' axes, moved to where the data had its own."""
    return moveaxis(result, range(x.ndim), range(axis, axis + x.ndim)).copy()


@implements("scipy.interpolate.PPoly")
def _piecewise_polynomial(self: Any, x: Tracer, nu: int = 0, extrapolate: object = None) -> Tracer:
    curve, mode = self.derivative(nu), self.extrapolate if extrapolate is None else extrapolate
    result = _beyond(lambda x: _polynomial(curve.x, curve.c, x), inexact(x), curve.x[[0, -1]], mode)
    return _in_place_of(self.axis, result, x)


@implements("scipy.interpolate.BSpline")
def _b_spline(self: Any, x: Tracer, nu: int = 0, extrapolate: object = None) -> Tracer:
    knots = self.t[self.k : len(self.t) - self.k]

    def inside(x: Tracer) -> Tracer:
        return _spline(lambda x, k: np.moveaxis(self(x, k), self.axis, 0), knots, self.k, x, nu)

    mode = self.extrapolate if extrapolate is None else extrapolate
    return _in_place_of(self.axis, _beyond(inside, inexact(x), knots[[0, -1]], mode), x)


@implements("scipy.interpolate.UnivariateSpline")
def _smoothing_spline(self: Any, x: Tracer, nu: int = 0) -> Tracer:
    knots, x = self.get_knots(), inexact(x)
    low, high, degree = knots[0], knots[-1], len(self.get_coeffs()) - len(knots) + 1
    if self.ext == 2:
        x = require_within(x, low, high)
    result = _spline(self, knots, degree, x.clip(low, high) if self.ext == 3 else x, nu)
    return where((x < low) | (x > high), 0, result) if self.ext == 1 else result


@implements("scipy.interpolate.interp1d")
def _interp1d(self: Any, x: Tracer) -> Tracer:
    kind, x = getattr(self, "_kind", None), inexact(x)  # SciPy has no public name for it
    knots, values = np.asarray(self.x, float), np.moveaxis(self.y, self.axis, 0) * 1.0
    if self.bounds_error:
        x = require_within(x, knots[0], knots[-1])
    if kind == "linear":
        widths = np.diff(knots).reshape(-1, *[1] * (values.ndim - 1))
        slopes = np.diff(values, axis=0) / np.where(widths == 0, np.inf, widths)
        result = _polynomial(knots, np.array([slopes, values[:-1]]), x)
    elif kind in ("nearest", "nearest-up"):
        side = "left" if kind == "nearest" else "right"
        result = gather_rows(values, searchsorted(knots[1:] / 2 + knots[:-1] / 2, x, side))
    elif kind == "previous":
        result = gather_rows(values, searchsorted(knots[1:], x, "right"))
    elif kind == "next":
        result = gather_rows(values, searchsorted(knots[:-1], x, "left"))
    elif kind == "spline" and not np.isnan(knots).any():
        result = _b_spline(self._spline, x).reshape(x.shape + values.shape[1:])
        result = where(_against(x >= knots[-1], result) & (self._spline.k == 0), values[-1], result)
    else:
        unsupported("This kind of scipy.interpolate.interp1d")
    fill = self.fill_value
    if isinstance(fill, str):  # it extrapolates, where there is a value to hold
        if kind in ("previous", "next"):
            is_bare = x < knots[0] if kind == "previous" else x > knots[-1]
            result = where(_against(is_bare, result), np.nan, result)
    elif not self.bounds_error:
        below, above = fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill)
        result = where(_against(x < knots[0], result), below, result)
        result = where(_against(x > knots[-1], result), above, result)
    return _in_place_of(self.axis % self.y.ndim, result, x)
