"""Functions that join, split, repeat and pad arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from neuralode.tracing.ir import Value
from neuralode.tracing.numpy_api.arithmetic import across_parts, astype
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.numpy_api.indexing import constant_integers, take
from neuralode.tracing.numpy_api.shapes import (
    ShapeLike,
    along,
    as_shape,
    at_least,
    broadcast_to,
    hollow,
    moveaxis,
    on_axis,
    ravel,
)
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import (
    HANDLERS,
    ArrayLike,
    Axis,
    Tracer,
    implements,
    lift,
    unsupported,
)

MAX_SLICED_WINDOW = 8


@implements(np.concatenate)
def concatenate(
    pieces: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Tracer:
    tracers = [ravel(x) if axis is None else lift(x) for x in pieces]
    if not all(x.shape for x in tracers):
        raise ValueError("Scalars cannot be concatenated. Put them in lists, or use np.hstack.")
    k = normalize_axis_index(axis or 0, tracers[0].ndim)
    if len({(x.ndim, x.shape[:k], x.shape[k + 1 :]) for x in tracers}) > 1:
        shapes = ", ".join(str(x.shape) for x in tracers)
        raise ValueError(f"Arrays of shapes {shapes} cannot be joined along axis {k}.")

    def join(*values: Value) -> Value:
        return arrays.concatenate([v for v in values if v.shape[k]] or values[:1], k)

    joined = across_parts(join, *tracers)
    return joined if dtype is None else astype(joined, dtype)


@implements(np.stack)
def stack(pieces: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> Tracer:
    tracers = [lift(x) for x in pieces]
    shape = tracers[0].shape
    if any(x.shape != shape for x in tracers):
        shapes = ", ".join(str(x.shape) for x in tracers)
        raise ValueError(f"Arrays of shapes {shapes} cannot be stacked: the shapes must be equal.")
    k = normalize_axis_index(axis, len(shape) + 1)
    row = (*shape[:k], 1, *shape[k:])
    rows = [x.map_parts(lambda v: arrays.reshape(v, row)) for x in tracers]
    return concatenate(rows, k, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Sequence[ArrayLike]) -> Tracer:
    pieces = [at_least(np.atleast_1d, x) for x in tup]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1)


@implements(np.column_stack)
def _column_stack(tup: Sequence[ArrayLike]) -> Tracer:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)


HANDLERS[np.vstack] = lambda tup: concatenate([at_least(np.atleast_2d, x) for x in tup], 0)
HANDLERS[np.dstack] = lambda tup: concatenate([at_least(np.atleast_3d, x) for x in tup], 2)
HANDLERS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


@implements(np.block)
def _block(blocks: ArrayLike) -> Tracer:
    def depth(x: ArrayLike) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def rank(x: ArrayLike) -> int:
        return max(map(rank, x)) if isinstance(x, list) else lift(x).ndim

    def joined(x: ArrayLike) -> Tracer:
        if isinstance(x, list):
            return concatenate([joined(item) for item in x], -depth(x))
        x = lift(x)
        return x.reshape((1,) * (ndim - x.ndim) + x.shape)

    ndim = max(depth(blocks), rank(blocks))
    return joined(blocks)


@implements(np.array_split)
def _array_split(
    ary: ArrayLike, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Tracer]:
    x, k = on_axis(ary, axis)
    cuts = constant_integers(indices_or_sections, "Splitting")
    if not cuts.ndim:
        cuts = np.cumsum([len(run) for run in np.array_split(range(x.shape[k]), int(cuts))])[:-1]
    return [x[along(k, slice(*ends))] for ends in pairwise([0, *cuts.tolist(), None])]


@implements(np.split)
def _split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    extent = lift(ary).shape[axis]
    if not np.ndim(indices_or_sections) and extent % indices_or_sections:
        raise ValueError(f"{extent} elements do not split into {indices_or_sections} equal parts.")
    return _array_split(ary, indices_or_sections, axis)


HANDLERS[np.hsplit] = lambda ary, sections: _split(ary, sections, min(1, ary.ndim - 1))
HANDLERS[np.vsplit] = lambda ary, sections: _split(ary, sections, 0)


@implements(np.roll)
def roll(a: ArrayLike, shift: ArrayLike, axis: Axis = None) -> Tracer:
    x = lift(a).copy()
    if axis is None:
        return roll(ravel(x), shift, 0).reshape(x.shape)
    for step, k in np.broadcast(constant_integers(shift, "np.roll"), axis):
        k = normalize_axis_index(k, x.ndim)
        cut = int(-step % max(x.shape[k], 1))
        x = concatenate([x[along(k, slice(cut, None))], x[along(k, slice(cut))]], k)
    return x


@implements(np.tile)
def _tile(A: ArrayLike, reps: ShapeLike) -> Tracer:
    x, counts = lift(A), as_shape(reps)
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, shape))
    spaced = x.reshape([m for n in shape for m in (1, n)])
    return broadcast_to(spaced, sum(pairs, ())).reshape([count * n for count, n in pairs])


@implements(np.repeat, ".repeat")
def _repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Tracer:
    x, k = on_axis(a, axis)
    counts = constant_integers(repeats, "np.repeat")
    if counts.ndim:
        return take(x, np.repeat(np.arange(x.shape[k]), counts), k)
    before, n, after = x.shape[:k], x.shape[k], x.shape[k + 1 :]
    spread = broadcast_to(x.reshape(*before, n, 1, *after), (*before, n, int(counts), *after))
    return spread.reshape(*before, n * int(counts), *after)


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(
    x: ArrayLike,
    window_shape: Any,
    axis: Any = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Tracer:
    x = lift(x)
    if writeable:
        unsupported("sliding_window_view with writeable=True")

    def mimic(array: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(array, window_shape, axis)

    shape = mimic(hollow(x.shape)).shape
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)

    def read(v: Value) -> Value:
        windows = Tracer(v)
        for k, width in zip(axes, shape[x.ndim :]):
            windows = _windows(windows, k, width)
        return windows.value

    return x.make_view(read, None, mimic)


def _windows(x: Tracer, axis: int, width: int) -> Tracer:
    """Slices need no table of indices, but the program grows with their number."""
    count = x.shape[axis] - width + 1
    if 0 < width <= MAX_SLICED_WINDOW:
        return stack([x[along(axis, slice(k, k + count))] for k in range(width)], -1)
    return moveaxis(take(x, np.arange(count)[:, None] + np.arange(width), axis), axis + 1, -1)


@implements(np.delete)
def _delete(arr: ArrayLike, obj: ArrayLike | slice, axis: int | None = None) -> Tracer:
    x, k = on_axis(arr, axis)
    chosen = obj if isinstance(obj, slice) else constant_integers(obj, "np.delete")
    return take(x, np.delete(np.arange(x.shape[k]), chosen), k)


@implements(np.insert)
def _insert(arr: ArrayLike, obj: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tracer:
    x, k = on_axis(arr, axis)
    at = constant_integers(obj, "np.insert")
    if x.ndim > 1 or at.ndim:
        options = {"axis": axis}
        return on_constants(np.insert, (arr, obj, values), options, "numpy.insert at many places")
    return concatenate([x[: int(at)], ravel(values), x[int(at) :]], k)


def _pad_constant(x: Tracer, axis: int, widths: Sequence[int], fills: Tracer) -> Tracer:
    def side(k: int) -> Tracer:
        return broadcast_to(fills[k], (*x.shape[:axis], widths[k], *x.shape[axis + 1 :]))

    padded = concatenate([side(0), x, side(1)], axis)
    return padded if x.dtype.kind in "fc" else astype(padded, x.dtype)


def _pad_copies(x: Tracer, axis: int, widths: Sequence[int], mode: Any) -> Tracer:
    sources = np.pad(np.arange(x.shape[axis]), widths, mode)
    before, after = sources[: widths[0]], sources[len(sources) - widths[1] :]
    return concatenate([take(x, before, axis), x, take(x, after, axis)], axis)


@implements(np.pad)
def pad(
    array: ArrayLike,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Tracer:
    x = lift(array).copy()
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        return on_constants(np.pad, (x, pad_width, mode), {}, f"numpy.pad with mode={mode!r}")
    widths = np.broadcast_to(constant_integers(pad_width, "np.pad"), (x.ndim, 2)).tolist()
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"np.pad cannot take the negative widths {pad_width}.")
    fills = broadcast_to(constant_values, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        if any(pair) and mode == "constant":
            x = _pad_constant(x, axis, pair, fills[axis])
        elif any(pair):
            x = _pad_copies(x, axis, pair, mode)
    return x
