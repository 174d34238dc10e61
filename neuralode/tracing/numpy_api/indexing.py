"""Reading and assigning through an index."""

from math import prod
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neuralode.tracing.adapting.failures import raise_where
from neuralode.tracing.branching import path_condition
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import BOOL, INT64, Shape, Value
from neuralode.tracing.numpy_api.arithmetic import astype, padded_parts, where
from neuralode.tracing.numpy_api.foreign import require_values
from neuralode.tracing.numpy_api.shapes import (
    along,
    broadcast_to,
    hollow,
    moveaxis,
    on_axis,
    transpose,
)
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.elementwise import CHECKED
from neuralode.tracing.tracer import ArrayLike, Index, Operand, Tracer, implements, lift
from neuralode.tracing.traces import bind

_Rows: TypeAlias = Tracer | np.ndarray  # integers or booleans
_Item: TypeAlias = int | slice | EllipsisType | _Rows | None  # one part of an index

_BASIC = (int, slice, type(None), type(Ellipsis))


def constant_integers(x: ArrayLike, what: str) -> np.ndarray:
    """Integers that decide a shape, and so must be known now."""
    return np.asarray(to_host(require_values(lift(x), what)))


def _item(item: Any) -> _Item:
    """One part of an index: basic, a NumPy array, or a tracer whose values are unknown."""
    if type(item) in _BASIC:
        return item
    if isinstance(item, np.integer):
        return int(item)
    x = lift(item)
    if x.dtype.kind not in "bi":
        if not x.size:
            return np.zeros(x.shape, INT64)
        raise IndexError(f"An index must be of integers or booleans, not {x.dtype}.")
    if (contents := x.known()) is None:
        return x
    contents = np.asarray(to_host(contents))
    return int(contents) if not x.shape and x.dtype != BOOL else contents


def _items(index: Index) -> list[_Item]:
    return [_item(item) for item in index] if type(index) is tuple else [_item(index)]


def _is_basic(items: list[_Item]) -> bool:
    return all(type(item) in _BASIC for item in items)


def _basic(shape: Shape, items: list[_Item]) -> tuple[arrays.Window, Shape, Shape]:
    """The window of a basic index, the block's shape, and the result's."""
    result = hollow(shape)[tuple(items)].shape
    items = [item for item in items if item is not None]
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    steps = [item for item in items if isinstance(item, (int, slice))]
    steps[at:at] = [slice(None)] * (len(shape) - len(steps))
    window, block = [], []
    for item, n in zip(steps, shape):
        span = range(n)[item] if isinstance(item, slice) else range(item % n, item % n + 1)
        window.append((span.start if span else 0, span.step if len(span) > 1 else 1))
        block.append(len(span))
    return tuple(window), tuple(block), result


def _basic_view(x: Tracer, items: list[_Item], scalar_too: bool = False) -> Tracer:
    window, block, shape = _basic(x.shape, items)

    def read(v: Value) -> Value:
        return arrays.reshape(arrays.block(v, window, block), shape)

    if not (shape or scalar_too):
        return x.map_parts(read)
    return x.make_view(read, lambda v, new: arrays.update(v, window, arrays.reshape(new, block)))


def _in_range(index: _Item, extent: int) -> _Rows:
    """A non-negative index. One that is out of range raises, now or when the program runs."""
    if type(index) is not Tracer:
        index = np.asarray(index)
        if index.size and not -extent <= index.min() <= index.max() < extent:
            worst = index.flat[np.abs(index + 0.5).argmax()]
            raise IndexError(f"The index {worst} is out of range for an axis of size {extent}.")
        return np.where(index < 0, index + extent, index)
    if not extent:
        raise IndexError("An empty axis cannot be indexed.")
    index = where(index < 0, index + extent, index)
    ok = (index >= 0) & (index < extent)
    raise_where(lambda: ~ok.all(), IndexError, "An index is out of range.")
    return _checked(index, ok).clip(0, extent - 1)


def _checked(integers: Tracer, ok: Tracer) -> Tracer:
    """The `integers`, whose use fails a program in which this path is taken and is not `ok`."""
    return Tracer(bind(CHECKED, integers.value, (ok | ~lift(path_condition())).value))


def require_within(x: Tracer, low: float, high: float) -> Tracer:
    """`x`, a point at which a table is read. Outside the table it raises, now or when it runs."""
    message = f"A table is read outside its range, from {low} to {high}."
    raise_where(lambda: ((x < low) | (x > high)).any(), ValueError, message)
    slack = 4 * float(np.finfo(x.dtype).eps) * max(abs(low), abs(high))  # a stage's time is rounded
    is_outside = (x < low - slack) | (x > high + slack)
    if is_outside.known() is not None:
        if is_outside.any():
            raise ValueError(message)
        return x
    return x + astype(
        _checked(astype(is_outside, INT64), ~is_outside), x.dtype if not x.weak else float
    )


class _Selection(NamedTuple):
    """An advanced index, as a choice among the rows of a table."""

    view: Tracer  # the array under the index's slices, with the indexed axes first
    table_shape: Shape  # `view` with those axes merged
    rows: _Rows  # in range
    position: int  # where the axes of `rows` stand in the result

    def table(self) -> Tracer:
        return self.view.map_parts(lambda v: arrays.reshape(v, self.table_shape))

    def result_axes(self) -> range:
        return range(self.position, self.position + self.rows.ndim)

    def as_rows(self, new: Tracer) -> Tracer:
        """`new`, which broadcasts to the result, with a row for each of `rows`."""
        rest, at = self.table_shape[1:], self.position
        new = _fitted(new, (*rest[:at], *self.rows.shape, *rest[at:]))
        return moveaxis(new, self.result_axes(), range(self.rows.ndim)).reshape(
            self.rows.size, *rest
        )

    def replace(self, table: Tracer) -> None:
        self.view.rebind(table.reshape(self.view.shape).parts)


def _without_masks(x: Tracer, items: list[_Item]) -> tuple[Tracer, list[_Item]]:
    """Replace each mask by the integers that it selects. A scalar mask adds an axis to `x`."""
    masks = {
        k: constant_integers(i, "Indexing with a mask")
        for k, i in enumerate(items)
        if isinstance(i, _Rows) and i.dtype == BOOL
    }
    blank = [
        masks[k] if k in masks else hollow(i.shape).astype(int) if isinstance(i, _Rows) else i
        for k, i in enumerate(items)
    ]
    hollow(tuple(n or 1 for n in x.shape) if not masks else x.shape)[tuple(blank)]  # validates
    if any(not mask.ndim for mask in masks.values()):
        if len(items) > 1:
            raise IndexError("A scalar boolean can be an index only on its own.")
        return _basic_view(x, [None]), [np.flatnonzero(masks[0])]
    return x, [
        i for k, item in enumerate(items) for i in (masks[k].nonzero() if k in masks else [item])
    ]


def _select(x: Tracer, items: list[_Item]) -> _Selection:
    x, items = _without_masks(x, items)
    chosen = [k for k, i in enumerate(items) if type(i) is int or type(i) not in _BASIC]
    sliced = _basic_view(x, [slice(None) if k in chosen else i for k, i in enumerate(items)])
    dots = next((k for k, i in enumerate(items) if i is Ellipsis), len(items))
    axes = [k if k < dots else k + sliced.ndim - len(items) for k in chosen]
    view = transpose(sliced, axes + [k for k in range(sliced.ndim) if k not in axes])
    rows = _in_range(items[chosen[0]], view.shape[0])
    for k, extent in zip(chosen[1:], view.shape[1:]):
        rows = rows * extent + _in_range(items[k], extent)
    table_shape = (prod(view.shape[: len(axes)]), *view.shape[len(axes) :])
    together = chosen[-1] - chosen[0] == len(chosen) - 1
    return _Selection(view, table_shape, rows, axes[0] if together else 0)


def _as_slice(rows: _Rows) -> slice | None:
    """The slice that constant, non-negative `rows` amount to, if they do."""
    if type(rows) is Tracer:
        return None
    flat = rows.ravel()
    if flat.size < 2:
        return slice(int(flat[0]), int(flat[0]) + 1) if flat.size else slice(0, 0)
    step, stop = int(flat[1] - flat[0]), int(flat[-1] + flat[1] - flat[0])
    if step == 0 or (np.diff(flat) != step).any():
        return None
    return slice(int(flat[0]), stop if stop >= 0 else None, step)


def gather_rows(x: ArrayLike, rows: _Rows) -> Tracer:
    """`x[rows]` for integers that are known to be in range."""
    x = lift(x)
    if (span := _as_slice(rows)) is not None:
        return x[span].copy().reshape(rows.shape + x.shape[1:])
    index = lift(rows).value
    return x.map_parts(lambda v: arrays.gather(v, index))


def _with_rows(table: Tracer, rows: _Rows, new: Tracer) -> Tracer:
    """`table` with `rows` replaced. Where they repeat, the last one stays."""
    count, spread = table.shape[0], (-1, *(1,) * (table.ndim - 1))
    if (span := _as_slice(rows)) is not None:
        table = table.copy()
        _basic_view(table, [span]).rebind(new.parts)
        return table
    sources: _Rows
    if type(rows) is not Tracer:
        sources = np.full(count, -1)
        np.maximum.at(sources, rows.ravel(), np.arange(rows.size))
    elif rows.size == 1:
        return where(np.arange(count).reshape(spread) == rows.reshape(()), new, table)
    else:
        hits = np.arange(count)[:, None] == rows.reshape(-1)
        sources = where(hits, np.arange(rows.size), -1).max(axis=1)
    return where((sources >= 0).reshape(spread), gather_rows(new, np.maximum(sources, 0)), table)


def _traced_row(selection: _Selection) -> Tracer:
    """An index of traced scalars gives a view, as one of integers does."""
    view, shape, rows, _ = selection
    index = lift(rows).value

    def write(v: Value, new: Value) -> Value:
        table = _with_rows(Tracer(arrays.reshape(v, shape)), rows, Tracer(new))
        return arrays.reshape(table.value, v.shape)

    corner = (0,) * (view.ndim - len(shape) + 1)
    return view.make_view(
        lambda v: arrays.gather(arrays.reshape(v, shape), index), write, lambda v: v[corner]
    )


@implements("getitem")
def _getitem(x: Tracer, index: Index) -> Tracer:
    if type(index) is int and x.ndim == 1 and 0 <= index < x.shape[0]:  # the commonest by far
        return x.map_parts(lambda v: arrays.reshape(arrays.block(v, ((index, 1),), (1,)), ()))
    items = _items(index)
    if _is_basic(items):  # with an ellipsis, even one element is a view
        return _basic_view(x, items, scalar_too=bool(x.shape) and any(i is ... for i in items))
    selection = _select(x, items)
    rows = selection.rows
    if not rows.ndim and len(selection.table_shape) > 1:
        return _traced_row(selection)
    gathered = gather_rows(selection.table(), rows)
    return moveaxis(gathered, range(rows.ndim), selection.result_axes()).copy()


def _fitted(new: Tracer, shape: Shape) -> Tracer:
    if new.shape == shape:
        return new
    while new.ndim > len(shape) and new.shape[0] == 1:
        new = new.reshape(new.shape[1:])
    try:
        return broadcast_to(new, shape)
    except ValueError:
        raise ValueError(f"An array of shape {new.shape} does not fit in one of {shape}.") from None


def _storable(x: Tracer, new: ArrayLike) -> Tracer:
    """`new` in the dtype of `x`, which may first adopt its precision."""
    new = lift(new)
    if new.is_complex and not x.is_complex:
        raise TypeError("A real array cannot store complex values. Make it with dtype=complex.")
    if new.real_dtype.kind == "f":
        if x.real_dtype.kind != "f" and not new.is_constant:
            raise TypeError(
                f"An array of {x.dtype} would round the values stored in it. "
                "Make it with dtype=float."
            )
        if x.real_dtype.kind == "f" and not new.weak:
            x.adopt(new.real_dtype)
    dtype = x.real_dtype
    parts = [arrays.cast(part, dtype) for part in padded_parts(new, len(x.parts))]
    return Tracer(*parts, weak=x.weak)


def _traced_mask(items: list[_Item]) -> Tracer | None:
    """The index, if it is one mask whose values are unknown."""
    only = items[0] if len(items) == 1 else None
    return only if type(only) is Tracer and only.dtype == BOOL else None


@implements("setitem")
def _setitem(x: Tracer, index: Index, new: ArrayLike) -> None:
    items, new = _items(index), _storable(x, new)
    mask = _traced_mask(items)
    if _is_basic(items):
        window, block, shape = _basic(x.shape, items)
        pieces = [arrays.reshape(part, block) for part in _fitted(new, shape).parts]
        x.rebind(tuple([arrays.update(v, window, piece) for v, piece in zip(x.parts, pieces)]))
    elif mask is not None and (new.size == 1 or new.ndim <= x.ndim - mask.ndim):
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"A mask of shape {mask.shape} does not fit an array of {x.shape}.")
        new = _fitted(new, x.shape[mask.ndim :])
        x.rebind(where(mask.reshape(mask.shape + (1,) * new.ndim), new, x).parts)
    else:
        selection = _select(x, items)
        selection.replace(_with_rows(selection.table(), selection.rows, selection.as_rows(new)))


@implements(np.take, ".take")
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise"
) -> Tracer:
    x, k = on_axis(a, axis)
    index = astype(indices, INT64)
    if mode != "raise":
        index = {"wrap": index % x.shape[k], "clip": index.clip(0, x.shape[k] - 1)}[mode]
    return x[along(k, index)].copy()


@implements(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tracer:
    x, k = on_axis(arr, axis)
    grid = np.indices(x.shape, sparse=True)
    return x[(*grid[:k], indices, *grid[k + 1 :])]


@implements(".fill")
def _fill(x: Tracer, value: ArrayLike) -> None:
    x[...] = value


@implements(np.copyto)
def _copyto(dst: Tracer | np.ndarray, src: Operand, *, where: Operand = True) -> None:
    dst[...] = src if where is True else np.where(where, src, dst)
