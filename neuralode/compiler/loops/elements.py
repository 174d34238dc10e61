"""The expressions of a loop program: an array is a formula for one element, over numbered axes.

A loop's own axes count from 0; the axes that a reduction sums over count from `REDUCED`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import INT32, Shape

REDUCED = 100
POSITION, MEMBER = 200, 201  # the axes of a `SegmentSum`
Strides = tuple[tuple[int, int], ...]  # (axis, stride), sorted, without zeros
AxisMap = dict[int, tuple[int, int | None, int]]  # old axis: (start, new axis, step)


@dataclass(eq=False)
class Buffer:
    """Memory. Its `space` is where it lives:

    "frame": scratch of a function, at `offset`; "fast": the same in GPU shared memory;
    "heap": a stack, `size` elements a row; "io": argument number `offset` of the program;
    "parameter": a pointer given to a function; "local": an array of one GPU thread;
    "none": nowhere, as it never leaves one loop.
    """

    name: str
    dtype: np.dtype
    size: int
    space: str
    team: Team
    varying: bool = False  # it has a copy for each SIMD lane
    offset: int = 0
    aligned: bool = True  # to 16 bytes; of a parameter, in every call
    always_in: str = ""  # the space that a parameter points to in its calls, or "several"
    from_io: bool = False  # whether a parameter points to an argument of the program
    row: int = 0  # the length of a stack's rows, if some call has a parameter read one of them

    @property
    def is_unpadded(self) -> bool:
        """Whether a vector may not be read past its end."""
        return self.space == "io" or self.from_io

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize * (self.team.lanes if self.varying else 1)

    @property
    def is_passed(self) -> bool:
        """Whether each kernel that uses it takes its address as an argument."""
        return self.team.kind == "kernels" and self.space != "none"


class Expr:
    """An element of an array, as a function of the axes."""

    dtype: np.dtype
    children: tuple["Expr", ...] = ()
    varying = False
    weight = 1  # the number of nodes
    reduction: "Reduce | None" = None  # there is at most one

    def _adopt(self, children: Sequence["Expr"]) -> None:
        self.children = tuple(children)
        for child in children:
            self.varying |= child.varying
            self.weight += child.weight
            self.reduction = self.reduction or child.reduction

    def walk(self) -> Iterator["Expr"]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += node.children

    def loads(self) -> list["Load"]:
        return [node for node in self.walk() if isinstance(node, Load)]

    def reindexed(self, mapping: AxisMap) -> "Expr":
        """The expression with each old axis replaced by `start + step * new axis`."""
        return self


class Number(Expr):
    def __init__(self, value: np.generic) -> None:
        self.value, self.dtype = value, value.dtype


class Scalar(Expr):
    """A variable of the generated code. In a GPU team, every thread has its own equal copy."""

    def __init__(self, name: str, dtype: np.dtype, varying: bool) -> None:
        self.name, self.dtype, self.varying = name, dtype, varying


CAPACITY = Scalar("capacity", INT32, False)  # the rows that every stack has room for


def _remap(offset: int, strides: Strides, mapping: AxisMap) -> tuple[int, Strides]:
    merged: dict[int, int] = {}
    for axis, stride in strides:
        start, new, step = mapping.get(axis, (0, axis, 1))
        offset += start * stride
        if new is not None:
            merged[new] = merged.get(new, 0) + step * stride
    return offset, tuple(sorted((axis, s) for axis, s in merged.items() if s))


class Coordinate(Expr):
    """An integer that is affine in the axes."""

    dtype = INT32

    def __init__(self, offset: int, strides: Strides) -> None:
        self.offset, self.strides = offset, strides

    def reindexed(self, mapping: AxisMap) -> Expr:
        return Coordinate(*_remap(self.offset, self.strides, mapping))


class Load(Expr):
    """An element of a buffer. Each of `children` is an index, which counts `scales` elements.

    `room` is the axis, if any, along which a store may run on to the end of a SIMD vector.
    """

    def __init__(
        self,
        buffer: Buffer,
        offset: int,
        strides: Strides,
        indices: Sequence[Expr] = (),
        scales: Sequence[int] = (),
        room: int | None = None,
    ) -> None:
        self.buffer, self.offset, self.strides, self.room = buffer, offset, strides, room
        self.scales, self.dtype, self.varying = tuple(scales), buffer.dtype, buffer.varying
        self._adopt(indices)

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two loads that reach the same element at every point of a loop."""
        return self.buffer, self.offset, self.strides, self.children, self.scales

    @property
    def axes(self) -> set[int]:
        """Those along which it moves, by its own strides or through its indices."""
        return {axis for load in self.loads() for axis, _ in load.strides}

    def stride(self, axis: int) -> int:
        return dict(self.strides).get(axis, 0)

    def reindexed(self, mapping: AxisMap) -> "Load":
        indices = [index.reindexed(mapping) for index in self.children]
        return Load(self.buffer, *_remap(self.offset, self.strides, mapping), indices, self.scales)

    def indexed_by(self, *indices: Expr) -> "Load":
        """The same, with these indices in place of its own."""
        return Load(self.buffer, self.offset, self.strides, indices, self.scales, self.room)

    def rows(self, indices: Sequence[Expr], ndim: int) -> "Load":
        """The part of an array of `ndim` axes that these leading indices pick."""
        count, strides = len(indices), dict(self.strides)
        mapping: AxisMap = {k: (0, k - count if k >= count else None, 1) for k in range(ndim)}
        part = self.reindexed(mapping)
        offset, dynamic = part.offset, list(zip(part.children, part.scales))
        for axis, index in enumerate(indices):
            if isinstance(index, Number):
                offset += int(index.value.item()) * strides.get(axis, 0)
            elif axis in strides:
                dynamic.append((index, strides[axis]))
        room = self.room - count if self.room is not None and self.room >= count else None
        indices, scales = [index for index, _ in dynamic], [scale for _, scale in dynamic]
        return Load(self.buffer, offset, part.strides, indices, scales, room)


class Apply(Expr):
    """An elementwise primitive; "reserve": a stack row, noted if the stack is too short; or
    "listed": that of the other operands, at most a vector of them, which the first one numbers."""

    def __init__(self, name: str, args: Sequence[Expr], dtype: np.dtype) -> None:
        self.name, self.dtype = name, dtype
        self._adopt(args)

    def reindexed(self, mapping: AxisMap) -> Expr:
        return Apply(
            self.name, _map_once(self.children, lambda x: x.reindexed(mapping)), self.dtype
        )


def _map_once(items: Sequence[Expr], function: Callable[[Expr], Expr]) -> list[Expr]:
    done = {item: function(item) for item in dict.fromkeys(items)}
    return [done[item] for item in items]


class Reduce(Expr):
    """The "add", "maximum" or "minimum" of `body` over the axes from `REDUCED` on.

    With `parts`, the terms are dealt out among that many results, numbered by `part`.
    """

    def __init__(
        self, kind: str, extents: Shape, body: Expr, parts: int = 1, part: Expr | None = None
    ) -> None:
        self.kind, self.extents, self.body, self.dtype = kind, extents, body, body.dtype
        self.parts, self.part = parts, part
        self._adopt([body] if part is None else [body, part])
        self.reduction = self

    @property
    def unguarded(self) -> "Reduce | None":
        """This sum without its guard, if it has one. They differ only where that one is NaN."""
        if self.kind != "add" or not isinstance(self.body, Apply) or self.body.name != "scale":
            return None
        product = Apply("multiply", self.body.children, self.dtype)
        return Reduce("add", self.extents, product, self.parts, self.part)

    def reindexed(self, mapping: AxisMap) -> Expr:
        part = self.part and self.part.reindexed(mapping)
        return Reduce(self.kind, self.extents, self.body.reindexed(mapping), self.parts, part)


class SegmentSum(Expr):
    """The sum of `term`, with its axis `MEMBER` at `order[k]` for k in range(first, last, step).

    `order` runs along the axis `POSITION`.
    """

    def __init__(self, first: Expr, last: Expr, step: int, order: Expr, term: Expr) -> None:
        self.step, self.dtype = step, term.dtype
        self._adopt([first, last, order, term])

    def reindexed(self, mapping: AxisMap) -> Expr:
        first, last, order, term = (x.reindexed(mapping) for x in self.children)
        return SegmentSum(first, last, self.step, order, term)


def runs_along(expr: Expr, axis: int) -> bool:
    """Whether every array in `expr` that changes along `axis` is contiguous along it."""
    return all(dict(x.strides).get(axis, 0) in (0, 1) for x in expr.walk() if isinstance(x, Load))
