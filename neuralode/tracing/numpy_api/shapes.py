"""Functions that change an array's shape or the order of its axes. Most return views."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from neuralode.tracing.ir import Shape
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import (
    HANDLERS,
    ArrayLike,
    Axis,
    Index,
    Tracer,
    ViewBase,
    implements,
    lift,
    unsupported,
)
from neuralode.tracing.traces import ROOT, running_in

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

HANDLERS[np.shape] = lambda a: a.shape
HANDLERS[np.ndim] = lambda a: a.ndim
HANDLERS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
HANDLERS["@itemsize"] = lambda a: a.dtype.itemsize
HANDLERS["@nbytes"] = lambda a: a.dtype.itemsize * a.size


def as_shape(shape: Any) -> Shape:
    """An integer or a sequence of them, as a tuple."""
    try:
        return tuple([n.__index__() for n in shape])
    except TypeError:
        return (shape.__index__(),)


def hollow(shape: Shape) -> np.ndarray:
    """An array without storage, for NumPy to work out shapes and to word errors on."""
    return np.ndarray(shape, bool, b"\0", 0, (0,) * len(shape))


def along(axis: int, index: ArrayLike | slice) -> Index:
    """The index that applies `index` to one axis."""
    return (*(slice(None),) * axis, index)


def _layout(x: ViewBase) -> np.ndarray:
    """An array with the strides that `x` would have in NumPy."""
    if (view := getattr(x, "shared", None)) is None:
        return np.empty(x.shape, bool)
    with running_in(ROOT):
        return view.mimic(_layout(view.base))


def _reshaped(x: Tracer, shape: Shape, shares: bool) -> Tracer:
    if not (shares and shape and x.shape):
        return x.map_parts(lambda v: arrays.reshape(v, shape))
    return x.make_view(lambda v: arrays.reshape(v, shape), lambda v, w: arrays.reshape(w, v.shape))


def _is_fortran(order: str) -> bool:
    if order not in ("C", "F"):
        unsupported(f"order={order!r}")
    return order == "F"


@implements(np.reshape)
def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C") -> Tracer:
    x = lift(a)
    new = hollow(x.shape).reshape(as_shape(shape)).shape
    if _is_fortran(order):
        return reshape(x.T, new[::-1]).T
    if x.shared is None or not x.size:
        return _reshaped(x, new, shares=True)
    layout = _layout(x)  # NumPy copies where the strides cannot express the new shape
    return _reshaped(x, new, np.may_share_memory(layout.reshape(new), layout))


@implements(".reshape")
def _reshape_method(x: Tracer, *shape: Any, order: str = "C") -> Tracer:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ravel, ".ravel")
def ravel(a: ArrayLike, order: str = "C") -> Tracer:
    x = lift(a).T if _is_fortran(order) else lift(a)
    return _reshaped(x, (x.size,), x.shared is None or _layout(x).flags.c_contiguous)


@implements("@flat")
def _flat(x: Tracer) -> Tracer:
    return _reshaped(x, (x.size,), shares=True)


@implements(".flatten")
def _flatten(x: Tracer, order: str = "C") -> Tracer:
    return ravel(x, order).copy()


@implements(np.copy, ".copy")
def _copy(a: Tracer, order: str = "C") -> Tracer:
    return a.__copy__()


@implements(np.transpose, "@T")
def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Tracer:
    x = lift(a)
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(tuple(axes), x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"The axes {axes} do not match an array of shape {x.shape}.")
    inverse = sorted(range(x.ndim), key=order.__getitem__)
    return x.make_view(
        lambda v: arrays.transpose(v, order), lambda _, w: arrays.transpose(w, inverse)
    )


@implements(".transpose")
def _transpose_method(x: Tracer, *axes: Any) -> Tracer:
    return transpose(x, as_shape(axes[0] if len(axes) == 1 else axes) if axes else None)


@implements(np.swapaxes, ".swapaxes")
def _swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose, "@mT")
def _matrix_transpose(x: Tracer) -> Tracer:
    return _swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Tracer:
    x = lift(a)
    sources, targets = (normalize_axis_tuple(axes, x.ndim) for axes in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return transpose(x, order)


@implements(np.expand_dims)
def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Tracer:
    x = lift(a)
    return _reshaped(x, np.expand_dims(hollow(x.shape), axis).shape, shares=True)


@implements(np.squeeze, ".squeeze")
def _squeeze(a: Tracer, axis: int | Shape | None = None) -> Tracer:
    return _reshaped(a, hollow(a.shape).squeeze(axis).shape, shares=True)


def at_least(function: Callable[[np.ndarray], np.ndarray], x: ArrayLike) -> Tracer:
    """One array through `np.atleast_1d` or its kin."""
    x = lift(x)
    return _reshaped(x, function(hollow(x.shape)).shape, shares=True)


def _define_at_least(function: Callable[[np.ndarray], np.ndarray]) -> None:
    @implements(function)
    def handler(*operands: ArrayLike) -> Tracer | tuple[Tracer, ...]:
        results = tuple(at_least(function, x) for x in operands)
        return results[0] if len(results) == 1 else results


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _define_at_least(_function)


def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Tracer:
    """A new array, unlike NumPy's."""
    x = lift(array)
    new = np.broadcast_to(hollow(x.shape), as_shape(shape)).shape
    return x.map_parts(lambda v: arrays.broadcast(v, new))


@implements(np.broadcast_to)
def _broadcast_view(array: ArrayLike, shape: ShapeLike) -> Tracer:
    x, new = lift(array), as_shape(shape)
    if not x.shape:
        return broadcast_to(x, new)
    return x.make_view(
        lambda v: broadcast_to(Tracer(v), new).value, None, lambda v: np.broadcast_to(v, new)
    )


@implements(np.broadcast_arrays)
def broadcast_arrays(*operands: ArrayLike) -> tuple[Tracer, ...]:
    tracers = [lift(x) for x in operands]
    shape = np.broadcast_shapes(*[x.shape for x in tracers])
    return tuple(_broadcast_view(x, shape) for x in tracers)


@implements(np.flip)
def flip(m: Tracer, axis: Axis = None) -> Tracer:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


HANDLERS[np.flipud] = lambda m: flip(m, 0)
HANDLERS[np.fliplr] = lambda m: flip(m, 1)


def on_axis(a: ArrayLike, axis: int | None) -> tuple[Tracer, int]:
    """An array and a non-negative axis of it, where `None` means that it is flattened."""
    x = lift(a)
    return (ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


@implements(".item")
def _item(x: Tracer) -> Tracer | complex:
    scalar = reshape(x, ())
    return scalar.known().item() if scalar.is_constant else scalar.as_python()


@implements(".tolist")
def _tolist(x: Tracer) -> ArrayLike:
    if x.is_constant:
        return x.known().tolist()
    return [_tolist(row) for row in x] if x.shape else x.as_python()
