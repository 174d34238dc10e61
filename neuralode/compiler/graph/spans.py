"""Small values that lie inside larger arrays, and stacking many of them in few operations."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.tracing.ir import Shape, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.arrays import Window

MOST_SLICES = 4  # beyond which a gather takes the rows


class Span(NamedTuple):
    """Consecutive elements of the flattened `array`."""

    array: Value
    offset: int = 0
    label: int | None = None  # the same for arrays that are known to be equal

    @property
    def source(self) -> Hashable:
        """Equal for spans of one array, or of equal ones."""
        if self.label is not None:
            return (self.label,)
        return self.array.tobytes() if isinstance(self.array, np.generic) else id(self.array)

    @property
    def identity(self) -> Hashable:
        return self.source, self.offset

    def moved(self, offset: int) -> "Span":
        return Span(self.array, self.offset + offset, self.label)

    def value(self, shape: Shape) -> Value:
        array, size = self.array, prod(shape)
        if prod(array.shape) != size:
            ends = np.unravel_index([self.offset, self.offset + size - 1], array.shape)
            extents = tuple(int(last - first + 1) for first, last in ends)
            if prod(extents) == size and min(extents) > 0:
                array = arrays.block(array, tuple((int(first), 1) for first, _ in ends), extents)
            else:
                array = arrays.block(_table(array, ()), ((self.offset, 1),), (size,))
        return arrays.reshape(array, shape)


def positions(window: Window, block: Shape, shape: Shape) -> list[int]:
    """Those of a block's elements in a flattened array of `shape`."""
    found = [0]
    for (start, step), count, extent in zip(window, block, shape):
        found = [x * extent + start + step * k for x in found for k in range(count)]
    return found


def stacked(spans: Sequence[Span], shape: Shape) -> Value:
    """An array with a row of `shape` for each span."""
    size = prod(shape)
    if any(x.offset % size or prod(x.array.shape) % size for x in spans):
        elements = [x.moved(k) for x in spans for k in range(size)]
        return arrays.reshape(stacked(elements, ()), (len(spans), *shape))
    members: dict[Var | None, list[int]] = {}
    for k, span in enumerate(spans):
        members.setdefault(span.array if type(span.array) is Var else None, []).append(k)
    parts = [
        _constants([spans[k] for k in own], shape)
        if array is None
        else _rows(_table(array, shape), [spans[k].offset // size for k in own])
        for array, own in members.items()
    ]
    order = np.argsort([k for own in members.values() for k in own])
    return _rows(arrays.concatenate(parts, 0), order.tolist())


def _constants(spans: Sequence[Span], shape: Shape) -> Value:
    rows = [np.asarray(x.array).flat[x.offset : x.offset + prod(shape)] for x in spans]
    return np.concatenate(rows).reshape(len(spans), *shape)


def _table(array: Value, row: Shape) -> Value:
    return arrays.reshape(array, (prod(array.shape) // prod(row), *row))


def _rows(table: Value, rows: list[int]) -> Value:
    """`table[rows]`, by slices if a few will do."""
    runs: list[tuple[int, int, int]] = []  # the first row, the step and the count
    start = 0
    while start < len(rows):
        if len(runs) == MOST_SLICES:
            return arrays.gather(table, np.array(rows, np.int32))
        end = start + 1
        step = rows[end] - rows[start] if end < len(rows) else 1
        while end < len(rows) and rows[end] - rows[end - 1] == step:
            end += 1
        if end - start == 2 and step != 1:  # the second may well begin a longer run
            end, step = start + 1, 1
        runs.append((rows[start], step, end - start))
        start = end
    row, parts = table.shape[1:], []
    for first, step, count in runs:
        window = ((first, step or 1), *arrays.whole(len(row)))
        part = arrays.block(table, window, (count if step else 1, *row))
        parts.append(arrays.broadcast(part, (count, *row)))
    return arrays.concatenate(parts, 0)
