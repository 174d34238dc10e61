"""Primitives that move or combine elements, each with a function that applies it to values."""

from collections.abc import Sequence
from math import prod

import numpy as np

from neuralode.tracing.devices import on_one_device
from neuralode.tracing.ir import Concrete, Primitive, Shape, Type, Value
from neuralode.tracing.primitives.assignments import Window as Window
from neuralode.tracing.primitives.assignments import as_slices as as_slices
from neuralode.tracing.primitives.assignments import whole as whole
from neuralode.tracing.primitives.elementwise import CAST
from neuralode.tracing.traces import bind, is_uniform


def _require(condition: bool, name: str, *facts: object) -> None:
    if not condition:
        raise TypeError(f"{name} is not defined for {', '.join(map(repr, facts))}.")


def _fits(window: Window, block: Shape, shape: Shape) -> bool:
    return len(window) == len(block) == len(shape) and all(
        n == 0 or (0 <= start < extent and 0 <= start + step * (n - 1) < extent)
        for (start, step), n, extent in zip(window, block, shape)
    )


def _plain(array: Concrete) -> Concrete:
    return array[()] if type(array) is np.ndarray and not array.shape else array


def _broadcast_type(x: Type, shape: Shape) -> Type:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"An array of shape {x.shape} cannot be broadcast to {shape}.")
    return Type(shape, x.dtype)


def _reshape_type(x: Type, shape: Shape) -> Type:
    if x.size != prod(shape):
        raise ValueError(f"An array of shape {x.shape} cannot be reshaped to {shape}.")
    return Type(shape, x.dtype)


def _transpose_type(x: Type, axes: Shape) -> Type:
    _require(sorted(axes) == list(range(len(x.shape))), "transpose", x, axes)
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


def _slice_type(x: Type, window: Window, shape: Shape) -> Type:
    _require(_fits(window, shape, x.shape), "slice", x, window, shape)
    return Type(shape, x.dtype)


def _place_type(*pieces: Type, shape: Shape, windows: tuple[Window, ...], mode: str) -> Type:
    for piece, window in zip(pieces, windows, strict=True):
        fits = _fits(window, piece.shape, shape) and piece.dtype == pieces[0].dtype
        _require(fits, "place", piece, window, shape)
    return Type(shape, pieces[0].dtype)


def _place(*pieces: Concrete, shape: Shape, windows: tuple[Window, ...], mode: str) -> Concrete:
    xp, pieces = on_one_device(pieces)
    result = xp.zeros(shape, pieces[0].dtype)
    for piece, window in zip(pieces, windows):
        if mode == "add":
            result[as_slices(window, piece.shape)] += piece
        else:
            result[as_slices(window, piece.shape)] = piece
    return _plain(result)


def _gather(x: np.ndarray, index: np.ndarray) -> Concrete:
    _, (x, index) = on_one_device((x, index))
    return _plain(x[index])


def _scatter_add(updates: Concrete, index: Concrete, rows: int) -> np.ndarray:
    xp, (updates, index) = on_one_device((updates, index))
    result = xp.zeros((rows, *updates.shape[index.ndim :]), updates.dtype)
    xp.add.at(result, index, updates)
    return result


def _reduce_type(x: Type, axes: Shape, kind: str) -> Type:
    _require(x.dtype.kind in "fi", f"reduce {kind}", x)
    return Type(tuple(n for axis, n in enumerate(x.shape) if axis not in axes), x.dtype)


def _reduce(x: np.ndarray, axes: Shape, kind: str) -> Concrete:
    return x.sum(axes, dtype=x.dtype) if kind == "sum" else getattr(x, kind)(axes)


def _contract_type(x: Type, y: Type, labels: tuple[str, str, str], guard: bool) -> Type:
    extents = dict(zip(labels[0], x.shape, strict=True))
    agree = all(extents.setdefault(k, n) == n for k, n in zip(labels[1], y.shape, strict=True))
    _require(agree and x.dtype == y.dtype, "contract", x, y, labels)
    return Type(tuple(extents[label] for label in labels[2]), x.dtype)


def _contract(x: np.ndarray, y: np.ndarray, labels: tuple[str, str, str], guard: bool) -> Concrete:
    xp, (x, y) = on_one_device((x, y))
    left, right, out = labels
    batch = [k for k in left if k in right and k in out]
    summed = [k for k in left if k not in out]
    rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]
    extents = dict(zip(left + right, x.shape + y.shape))

    def grouped(array: np.ndarray, names: str, *groups: list[str]) -> np.ndarray:
        order = [names.index(k) for group in groups for k in group]
        return array.transpose(order).reshape([prod(extents[k] for k in g) for g in groups])

    a, b = grouped(x, left, batch, rows, summed), grouped(y, right, batch, summed, columns)
    if guard and not xp.isfinite(b).all():
        product = xp.zeros((*a.shape[:2], b.shape[2]), a.dtype)
        with np.errstate(invalid="ignore"):
            for k in range(a.shape[2]):
                product += xp.where(a[:, :, k, None] == 0, 0, a[:, :, k, None] * b[:, None, k])
    else:
        product = xp.matmul(a, b)
    names = batch + rows + columns
    product = product.reshape([extents[k] for k in names])
    return _plain(product.transpose([names.index(k) for k in out]))


CONSTANT = Primitive(
    "constant", lambda data: Type(data.array.shape, data.array.dtype), lambda data: data.array
)
BROADCAST = Primitive(
    "broadcast", _broadcast_type, lambda x, shape: on_one_device((x,))[0].broadcast_to(x, shape)
)
RESHAPE = Primitive("reshape", _reshape_type, lambda x, shape: _plain(x.reshape(shape)))
TRANSPOSE = Primitive("transpose", _transpose_type, lambda x, axes: x.transpose(axes))
SLICE = Primitive("slice", _slice_type, lambda x, window, shape: x[as_slices(window, shape)])
PLACE = Primitive("place", _place_type, _place)
GATHER = Primitive("gather", lambda x, index: Type(index.shape + x.shape[1:], x.dtype), _gather)
SCATTER_ADD = Primitive(
    "scatter_add",
    lambda updates, index, rows: Type((rows, *updates.shape[len(index.shape) :]), updates.dtype),
    _scatter_add,
)
REDUCE = Primitive("reduce", _reduce_type, _reduce)
CONTRACT = Primitive("contract", _contract_type, _contract)


def full(shape: Shape, number: float | np.generic, dtype: np.dtype) -> Concrete:
    """A constant array that stores one number."""
    scalar = dtype.type(number)
    return np.broadcast_to(scalar, shape) if shape else scalar


def cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    return full(x.shape, x.flat[0], dtype) if is_uniform(x) else bind(CAST, x, dtype=dtype)


def broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else bind(BROADCAST, x, shape=shape)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else bind(RESHAPE, x, shape=shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    axes = tuple(axes)
    return x if axes == tuple(range(len(x.shape))) else bind(TRANSPOSE, x, axes=axes)


def block(x: Value, window: Window, shape: Shape) -> Value:
    """The strided block of `shape` at `window`."""
    if shape == x.shape and window == whole(len(shape)):
        return x
    return bind(SLICE, x, window=window, shape=shape)


def place(pieces: Sequence[Value], windows: Sequence[Window], shape: Shape, mode: str) -> Value:
    """Zeros of `shape`, with each piece put at its window.

    Where pieces overlap, mode "add" sums them and mode "set" keeps the last. Mode "tile" promises
    that they cover the result without overlapping.
    """
    return bind(PLACE, *pieces, shape=shape, windows=tuple(windows), mode=mode)


def update(x: Value, window: Window, piece: Value) -> Value:
    """`x` with the block at `window` replaced."""
    everything = whole(len(x.shape))
    if piece.shape == x.shape and window == everything:
        return piece
    return place([x, piece], [everything, window], x.shape, "set")


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    first, start, windows = pieces[0].shape, 0, []
    for piece in pieces:
        windows.append(tuple((start if k == axis else 0, 1) for k in range(len(first))))
        start += piece.shape[axis]
    return place(pieces, windows, (*first[:axis], start, *first[axis + 1 :]), "tile")


def gather(x: Value, index: Value) -> Value:
    """`x[index]` for an integer array whose entries the caller has put in range."""
    return bind(GATHER, x, index)


def scatter_add(updates: Value, index: Value, rows: int) -> Value:
    """The transpose of `gather` from an array of `rows` rows."""
    return bind(SCATTER_ADD, updates, index, rows=rows)


def reduce(x: Value, axes: Sequence[int], kind: str = "sum") -> Value:
    """The "sum", "max" or "min" over `axes`."""
    return bind(REDUCE, x, axes=tuple(sorted(axes)), kind=kind) if axes else x


def contract(x: Value, y: Value, labels: tuple[str, str, str], guard: bool = False) -> Value:
    """An einsum in which each label stands in two or three of the terms, once in each.

    With `guard`, zeros of `x` contribute zero whatever `y` holds.
    """
    return bind(CONTRACT, x, y, labels=labels, guard=guard)


def unbroadcast(x: Value, shape: Shape) -> Value:
    """The transpose of `broadcast` from `shape`."""
    extra = len(x.shape) - len(shape)
    axes = [k for k, n in enumerate(x.shape) if k < extra or shape[k - extra] != n]
    return reshape(reduce(x, axes), shape)
