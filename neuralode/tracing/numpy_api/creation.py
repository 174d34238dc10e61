"""Functions that make arrays from a model, from end points or from diagonals."""

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing.ir import Value
from neuralode.tracing.numpy_api.arithmetic import astype, is_python_type, where
from neuralode.tracing.numpy_api.shapes import (
    ShapeLike,
    as_shape,
    broadcast_arrays,
    broadcast_to,
    moveaxis,
    ravel,
)
from neuralode.tracing.primitives import arrays
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Operand, Tracer, implements, lift


@implements(np.full_like)
def _full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
) -> Tracer:
    model = lift(a)
    filled = astype(fill_value, model.dtype if dtype is None else dtype)
    filled.weak = model.weak if dtype is None else is_python_type(dtype)
    return broadcast_to(filled, model.shape if shape is None else as_shape(shape))


@implements(np.zeros_like, np.empty_like)
def _zeros_like(
    a: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Tracer:
    return _full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def _ones_like(
    a: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike | None = None
) -> Tracer:
    return _full_like(a, 1, dtype, shape=shape)


@implements(np.result_type)
def _result_type(*operands: Tracer | DTypeLike) -> np.dtype:
    return np.result_type(*[x.dtype if type(x) is Tracer else x for x in operands])


@implements(np.linspace)
def _linspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, retstep: bool = False,
    dtype: DTypeLike | None = None, axis: int = 0,
) -> Tracer | tuple[Tracer, Tracer]:  # fmt: skip
    first, last = broadcast_arrays(*promote(start, stop, inexact=True))
    intervals = num - 1 if endpoint else num
    counts = np.arange(num).reshape(-1, *(1,) * first.ndim)
    step = (last - first) / max(intervals, 1)
    points = first + counts * step
    if endpoint and num > 1:
        points = where(counts == intervals, last, points)
    points = moveaxis(points if dtype is None else astype(points, dtype), 0, axis)
    return (points, step) if retstep else points


@implements(np.logspace)
def _logspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, base: Operand = 10.0
) -> Tracer:
    return HANDLERS[np.power](base, _linspace(start, stop, num, endpoint))


@implements(np.meshgrid)
def _meshgrid(*xi: ArrayLike, sparse: bool = False, indexing: str = "xy") -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing is "xy" or "ij", not {indexing!r}.')
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    lines = [
        ravel(x).copy().reshape([-1 if k == axis else 1 for k in range(len(xi))])
        for x, axis in zip(xi, axes)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


def _diagonal_span(rows: int, columns: int, offset: int) -> slice:
    """Where a diagonal lies in a flattened matrix."""
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    return slice(start, start + length * (columns + 1), columns + 1)


@implements(np.diagonal, ".diagonal")
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    def read(v: Value) -> Value:
        x = moveaxis(Tracer(v), (axis1, axis2), (-2, -1)).copy()
        *batch, rows, columns = x.shape
        return x.reshape(*batch, rows * columns)[..., _diagonal_span(rows, columns, offset)].value

    return lift(a).make_view(read, None, lambda array: array.diagonal(offset, axis1, axis2))


@implements(np.diag)
def _diag(v: Tracer, k: int = 0) -> Tracer:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"np.diag takes a vector or a matrix, not the shape {v.shape}.")
    n = v.size + abs(k)
    window = ((_diagonal_span(n, n, k).start, n + 1),)
    return v.map_parts(lambda x: arrays.place([x], [window], (n * n,), "add")).reshape(n, n)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tracer, val: ArrayLike) -> None:
    if a.ndim == 2 and not lift(val).shape:  # a mask fuses with its neighbours; a scatter cannot
        corner = a[:1, :1].copy()
        corner[...] = val
        a[...] = where(np.eye(*a.shape, dtype=bool), corner, a)
    else:
        a[(np.arange(min(a.shape)),) * a.ndim] = val


def _below(m: Tracer, k: int) -> np.ndarray:
    return np.tri(m.shape[-2], m.shape[-1], k, bool)


def _kept(m: Tracer, mask: np.ndarray) -> Tracer:
    return where(mask, m, _zeros_like(m, shape=()))


HANDLERS[np.tril] = lambda m, k=0: _kept(m, _below(m, k))
HANDLERS[np.triu] = lambda m, k=0: _kept(m, ~_below(m, k - 1))
