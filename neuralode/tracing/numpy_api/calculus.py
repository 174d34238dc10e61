"""Differences, quadrature, interpolation, convolution and polynomials."""

from math import isqrt

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import inexact, seam, where
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.numpy_api.joining import concatenate, pad
from neuralode.tracing.numpy_api.ordering import searchsorted
from neuralode.tracing.numpy_api.reductions import axes_of
from neuralode.tracing.numpy_api.shapes import along, at_least, broadcast_to, moveaxis, on_axis
from neuralode.tracing.tracer import ArrayLike, Axis, Operand, Tracer, implements, lift

MAX_UNROLLED_TAPS = 32
MAX_WINDOWS = 2**16  # elements in a table of all windows


@implements(np.diff)
def _diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tracer:
    x, k = on_axis(a, axis)
    if n < 0:
        raise ValueError(f"The order of a difference cannot be {n}.")
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:k], 1, *x.shape[k + 1 :])
        pieces = [lift(y) for y in (prepend, x, append) if y is not None]
        x = concatenate([y if y.shape else broadcast_to(y, edge) for y in pieces], k)
    for _ in range(n):
        later, earlier = x[along(k, slice(1, None))], x[along(k, slice(-1))]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _slopes(y: Tracer, spacing: Tracer, edge_order: int) -> Tracer:
    """The derivative along the first axis, from the parabola through each three points."""
    if len(y) <= edge_order:
        raise ValueError(f"np.gradient needs at least {edge_order + 1} points along each axis.")
    if spacing.shape not in ((), (len(y),)):
        raise ValueError(f"Coordinates of shape {spacing.shape} do not fit {len(y)} points.")
    if spacing.shape:
        h = _diff(spacing).reshape(-1, *(1,) * (y.ndim - 1))
        secants = _diff(y, axis=0) / h
        curvature = _diff(secants, axis=0) / (h[1:] + h[:-1])
        inner, first, last = secants[:-1] + curvature * h[:-1], h[:1], h[-1:]
    else:
        secants = _diff(y, axis=0) / spacing
        curvature = _diff(secants, axis=0) / (2 * spacing)
        inner, first, last = (y[2:] - y[:-2]) / (2 * spacing), spacing, spacing
    left, right = secants[:1], secants[-1:]
    if edge_order == 2:
        left, right = left - curvature[:1] * first, right + curvature[-1:] * last
    return concatenate([left, inner, right])


@implements(np.gradient)
def _gradient(
    f: ArrayLike, *spacings: ArrayLike, axis: Axis = None, edge_order: int = 1
) -> Tracer | tuple[Tracer, ...]:
    y = inexact(f)
    axes = axes_of(y, axis)
    if len(spacings) <= 1:
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError("np.gradient takes one spacing or one for each axis, and order 1 or 2.")
    results = tuple(
        moveaxis(_slopes(moveaxis(y, k, 0), lift(h), edge_order), 0, k)
        for k, h in zip(axes, spacings)
    )
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def _trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: Operand = 1.0, axis: int = -1
) -> Tracer:
    heights = moveaxis(y, axis, -1)
    if x is not None:
        dx = _diff(x if lift(x).ndim == 1 else moveaxis(x, axis, -1))
    return (lift(dx) * (heights[..., 1:] + heights[..., :-1])).sum(-1) / 2


@implements(np.interp)
def _interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
) -> Tracer:
    at, knots, values = inexact(x), inexact(xp), inexact(fp)
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError(f"np.interp needs equal vectors, not {knots.shape} and {values.shape}.")
    result, is_continuous = values[0], knots.is_constant and bool((_diff(knots) > 0).all())
    if knots.size > 1:
        piece = searchsorted(knots[1:-1], seam(at) if is_continuous else at, "right")
        start, width = gather_rows(knots, piece), gather_rows(_diff(knots), piece)
        share = where(width == 0, 1, (at - start) / width)
        result = gather_rows(values, piece) + share * gather_rows(_diff(values), piece)
    first, last = (seam(at) if is_continuous and end is None else at for end in (left, right))
    result = where(first < knots[0], values[0] if left is None else left, result)
    return where(last > knots[-1], values[-1] if right is None else right, result)


def _windows(signal: Tracer, width: int, count: int) -> Tracer:
    return gather_rows(signal, np.add.outer(np.arange(width), np.arange(count)))


def _slide(signal: Tracer, taps: Tracer) -> Tracer:
    """The product of `taps` with each window of the signal."""
    count = signal.size - taps.size + 1
    if taps.size <= MAX_UNROLLED_TAPS:
        terms = [taps[k] * signal[k : k + count] for k in range(taps.size)]
        return sum(terms[1:], terms[0])
    if taps.size * count <= MAX_WINDOWS or 8 * count < taps.size:
        return taps @ _windows(signal, taps.size, count)
    # Each run of taps slides over the whole signal, which makes one matrix product.
    width = isqrt(taps.size)
    runs, left = divmod(taps.size, width)
    used, length = runs * width, count + (runs - 1) * width
    sums = taps[:used].reshape(runs, width) @ _windows(signal, width, length)
    aligned = pad(sums.reshape(-1), (0, used)).reshape(runs, length + width)
    total = tnp.ones_like(taps[:runs]) @ aligned[:, :count]  # unlike `sum`, it keeps the dtype
    return total + _slide(signal[used:], taps[used:]) if left else total


@implements(np.convolve)
def _convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Tracer:
    taps, signal = sorted((at_least(np.atleast_1d, x) for x in (v, a)), key=len)
    n = taps.size
    margins = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}
    if mode not in margins or signal.ndim > 1 or taps.ndim > 1 or not n:
        raise ValueError(f"A convolution takes two vectors and a mode among {list(margins)}.")
    return _slide(pad(signal, margins[mode]), taps[::-1])


@implements(np.correlate)
def _correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Tracer:
    x, y = lift(a), lift(v).conj()
    return _convolve(x, y[::-1], mode) if x.size >= y.size else _convolve(y, x[::-1], mode)[::-1]


@implements(np.polyval)
def _polyval(p: ArrayLike, x: ArrayLike) -> Tracer:
    at = lift(x)
    result = tnp.zeros_like(at)
    for coefficient in lift(p):
        result = result * at + coefficient
    return result
