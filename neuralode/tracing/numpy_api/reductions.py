"""Reductions and running totals."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from neuralode.tracing import tnp
from neuralode.tracing.ir import BOOL, INT32, INT64, Shape
from neuralode.tracing.numpy_api import arithmetic
from neuralode.tracing.numpy_api.arithmetic import astype, inexact
from neuralode.tracing.numpy_api.creation import diagonal
from neuralode.tracing.numpy_api.joining import concatenate
from neuralode.tracing.numpy_api.shapes import along, broadcast_to, moveaxis, on_axis
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Axis, Operand, Tracer, implements, lift


def axes_of(x: Tracer, axis: Axis) -> Shape:
    """The axes that an `axis` argument names."""
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def keeping(result: Tracer, x: Tracer, axes: Shape, keepdims: bool) -> Tracer:
    """A reduction of `x`, with the reduced axes back in place if `keepdims`."""
    if not keepdims:
        return result
    kept = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    return result.map_parts(lambda v: arrays.reshape(v, kept))


def merged_last(x: Tracer, axes: Shape) -> Tracer:
    """`x` with `axes` merged into one, the last."""
    moved = moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).copy()
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[k] for k in axes))


def _reduce(kind: str, x: Tracer, axis: Axis, keepdims: bool) -> Tracer:
    axes = axes_of(x, axis)
    return keeping(x.map_parts(lambda v: arrays.reduce(v, axes, kind)), x, axes, keepdims)


def _countable(a: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    x = lift(a)
    if dtype is not None:
        return astype(x, dtype)
    return astype(x, INT64) if x.real_dtype == BOOL else x


def _masked(x: Tracer, mask: ArrayLike, neutral: ArrayLike) -> Tracer:
    return x if mask is True else arithmetic.where(mask, x, neutral)


@implements(np.sum, ".sum")
def _sum(
    a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False,
    initial: Operand | None = None, where: ArrayLike = True,
) -> Tracer:  # fmt: skip
    total = _reduce("sum", _masked(_countable(a, dtype), where, 0), axis, keepdims)
    return total if initial is None else total + initial


@implements(np.prod, ".prod")
def _prod(
    a: ArrayLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tracer:
    x = _countable(a, dtype)
    axes = axes_of(x, axis)
    factors = merged_last(x, axes)
    if not factors.shape[-1]:
        factors = HANDLERS[np.ones_like](factors, shape=(*factors.shape[:-1], 1))
    while (n := factors.shape[-1]) > 1:  # by halves, so that the derivative never divides
        half = n // 2
        products = factors[..., :half] * factors[..., half : 2 * half]
        factors = concatenate([products, factors[..., 2 * half :]], -1)
    return keeping(factors[..., 0].copy(), x, axes, keepdims)


def _extreme(kind: str, pairwise: Callable[[Operand, Operand], Tracer]) -> Callable[..., Tracer]:
    def handler(
        a: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: ArrayLike = True,
    ) -> Tracer:
        x = lift(a)
        if x.is_complex:
            return pairwise(x, x)  # which refuses
        if x.dtype == BOOL:
            return (_any if kind == "max" else _all)(x, axis, keepdims=keepdims, where=where)
        empty = not all(x.shape[k] for k in axes_of(x, axis))
        if initial is None and (empty or where is not True):
            raise ValueError(f"The {kind} of what may be no elements needs `initial`.")
        if empty:
            return _reduce("sum", x, axis, keepdims) + initial
        result = _reduce(kind, _masked(x, where, initial), axis, keepdims)
        return result if initial is None else pairwise(result, initial)

    return handler


_max = implements(np.max, np.amax, ".max")(_extreme("max", tnp.maximum))
_min = implements(np.min, np.amin, ".min")(_extreme("min", tnp.minimum))


@implements(np.ptp)
def _ptp(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return _max(a, axis, keepdims=keepdims) - _min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return _sum(astype(a, BOOL), axis, keepdims=keepdims)


@implements(np.any, ".any")
def _any(
    a: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Tracer:
    return _sum(_masked(astype(a, BOOL), where, False), axis, INT32, keepdims=keepdims) != 0


@implements(np.all, ".all")
def _all(
    a: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike = True
) -> Tracer:
    return ~_any(~astype(a, BOOL), axis, keepdims=keepdims, where=where)


def _count(x: Tracer, axis: Axis, keepdims: bool, mask: ArrayLike) -> Tracer | int:
    if mask is True:
        return math.prod(x.shape[k] for k in axes_of(x, axis))
    return _sum(broadcast_to(mask, x.shape), axis, keepdims=keepdims)


@implements(np.mean, ".mean")
def _mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Tracer:
    x = inexact(_countable(a, dtype))
    return _sum(x, axis, keepdims=keepdims, where=where) / _count(x, axis, keepdims, where)


def squared_size(x: Tracer) -> Tracer:
    """|x|², without the root that has no derivative at zero."""
    return x.real * x.real + x.imag * x.imag if x.is_complex else x * x


def root(squares: Tracer, power: float = 2) -> Tracer:
    """The root of a sum of powers, with the derivative zero where it is zero."""
    plain = HANDLERS[np.sqrt](squares) if power == 2 else squares ** (1 / power)
    return arithmetic.where(squares == 0, 0, plain)


@implements(np.var, ".var")
def _var(
    a: ArrayLike,
    axis: Axis = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Tracer:
    x = inexact(a)
    squares = squared_size(x - _mean(x, axis, keepdims=True, where=where))
    total = _sum(squares, axis, keepdims=keepdims, where=where)
    return total / (_count(x, axis, keepdims, where) - ddof)


@implements(np.std, ".std")
def _std(
    a: ArrayLike,
    axis: Axis = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Tracer:
    return root(_var(a, axis, ddof=ddof, keepdims=keepdims, where=where))


@implements(np.average)
def _average(
    a: ArrayLike,
    axis: int | None = None,
    weights: ArrayLike | None = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    x, w = lift(a), lift(weights)
    if w.shape != x.shape:
        if axis is None or w.shape != (x.shape[axis],):
            raise ValueError(f"Weights of shape {w.shape} do not fit {x.shape} on axis {axis}.")
        w = moveaxis(w.reshape(-1, *(1,) * (x.ndim - 1)), 0, axis)
    return _sum(x * w, axis, keepdims=keepdims) / _sum(w, axis, keepdims=keepdims)


def _skipping_nan(handler: Callable[..., Tracer]) -> Callable[..., Tracer]:
    return lambda a, axis=None, *, keepdims=False: handler(a, axis, keepdims=keepdims, where=a == a)


def _extreme_skipping_nan(handler: Callable[..., Tracer], worst: float) -> Callable[..., Tracer]:
    def skipping(a: Tracer, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
        found = handler(a, axis, keepdims=keepdims, where=a == a, initial=worst)
        return arithmetic.where(_any(a == a, axis, keepdims=keepdims), found, math.nan)

    return skipping


HANDLERS[np.nansum], HANDLERS[np.nanmean] = _skipping_nan(_sum), _skipping_nan(_mean)
HANDLERS[np.nanmax] = _extreme_skipping_nan(_max, -math.inf)
HANDLERS[np.nanmin] = _extreme_skipping_nan(_min, math.inf)


@implements(np.nanvar)
def _nanvar(a: Tracer, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tracer:
    return _var(a, axis, ddof=ddof, keepdims=keepdims, where=a == a)


@implements(np.nanstd)
def _nanstd(a: Tracer, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tracer:
    return root(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _position_of(extreme: Callable[..., Tracer]) -> Callable[..., Tracer]:
    def handler(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
        x, k = on_axis(a, axis)
        x = moveaxis(_countable(x), k, -1)
        hits = (x == extreme(x, -1, keepdims=True)) | (x != x)
        first = _min(arithmetic.where(hits, np.arange(x.shape[-1]), x.shape[-1] - 1), -1)
        return keeping(first, lift(a), axes_of(lift(a), axis), keepdims)

    return handler


implements(np.argmax, ".argmax")(_position_of(_max))
implements(np.argmin, ".argmin")(_position_of(_min))


@implements(np.trace, ".trace")
def _trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return _sum(diagonal(a, offset, axis1, axis2), -1)


def _running(ufunc: np.ufunc, default_axis: int | None) -> Callable[..., Tracer]:
    def handler(
        a: ArrayLike, axis: int | None = default_axis, dtype: DTypeLike | None = None
    ) -> Tracer:
        x, k = on_axis(_countable(a, dtype).copy(), axis)
        reach = 1
        while reach < x.shape[k]:  # each element so far combines `reach` of them
            longer = ufunc(x[along(k, slice(-reach))], x[along(k, slice(reach, None))])
            x, reach = concatenate([x[along(k, slice(reach))], longer], k), 2 * reach
        return x

    return handler


implements(np.cumsum, ".cumsum")(_running(np.add, None))
implements(np.cumprod, ".cumprod")(_running(np.multiply, None))


def _over_first_axis(handler: Callable[..., Tracer]) -> Callable[..., Tracer]:
    def reduce(
        array: ArrayLike, axis: Axis = 0, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tracer:
        return handler(array if dtype is None else astype(array, dtype), axis, keepdims=keepdims)

    return reduce


for _ufunc, _handler in {
    np.add: _sum,
    np.multiply: _prod,
    np.maximum: _max,
    np.minimum: _min,
}.items():
    HANDLERS[_ufunc.reduce] = _over_first_axis(_handler)
    HANDLERS[_ufunc.accumulate] = _running(_ufunc, 0)
HANDLERS[np.logical_or.reduce] = _over_first_axis(_any)
HANDLERS[np.logical_and.reduce] = _over_first_axis(_all)
