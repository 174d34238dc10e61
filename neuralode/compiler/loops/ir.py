"""The loop program: what a graph becomes once layout and fusion are settled, before any text.

An array is an expression over numbered axes. A loop's own axes count from 0; the axes that a
reduction sums over count from `REDUCED`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import INT32, Shape
from neuralode.tracing.primitives.elementwise import COSTLY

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


class Statement:
    def expressions(self) -> Sequence[Expr]:
        """What the statement itself evaluates."""
        return ()

    def targets(self) -> Sequence[Load | Scalar]:
        """What the statement itself changes."""
        return ()

    def declared(self) -> Sequence[Scalar]:
        """The scalars that it brings into being."""
        return ()

    def blocks(self) -> Sequence[list["Statement"]]:
        return ()


Block = list[Statement]


@dataclass(eq=False)
class Assign(Statement):
    """Declare a scalar, or, if not `new`, change it in the active lanes."""

    target: Scalar
    value: Expr
    new: bool = True

    def expressions(self) -> Sequence[Expr]:
        return (self.value,)

    def targets(self) -> Sequence[Load | Scalar]:
        return (self.target,)

    def declared(self) -> Sequence[Scalar]:
        return [self.target] * self.new


@dataclass(eq=False)
class Store:
    target: Load
    value: Expr
    add: bool = False
    masked: bool = False  # inactive SIMD lanes must keep what they have


@dataclass(eq=False)
class Loop(Statement):
    """Stores at every point of `shape`, in any order unless `ordered`."""

    shape: Shape
    stores: list[Store]
    ordered: bool = False

    @property
    def reduction(self) -> Reduce | None:
        return next((s.value.reduction for s in self.stores if s.value.reduction), None)

    @property
    def row_of_lanes(self) -> Scalar | None:
        """The index by which each SIMD lane stores all of this in a row of its own, if it does."""
        row, *others = {s.target.children if s.masked else () for s in self.stores}
        if others or len(row) != 1 or not all(s.target.buffer.varying for s in self.stores):
            return None
        return row[0] if isinstance(row[0], Scalar) and row[0].varying else None

    @property
    def work(self) -> int:
        """A rough count of operations."""
        reduction = self.reduction
        terms = prod(reduction.extents) // reduction.parts if reduction else 0
        costs = (
            24 if not isinstance(node, Apply) or node.name in COSTLY else 1
            for store in self.stores
            for node in store.value.walk()
            if isinstance(node, (Apply, SegmentSum))
        )
        return prod(self.shape) * (terms + sum(costs) + len(self.stores))

    def expressions(self) -> Sequence[Expr]:
        return [x for store in self.stores for x in (store.value, *store.target.children)]

    def targets(self) -> Sequence[Load | Scalar]:
        return [store.target for store in self.stores]


@dataclass(eq=False)
class While(Statement):
    """SIMD lanes that count down to zero all go at the `pace` of the one with the most turns left.

    That is a pair: the count of each lane, and a scalar for the count of the active ones. They take
    no more turns for it, and what they read by the count lies in whole vectors.
    """

    flag: Expr
    body: Block
    pace: tuple[Scalar, Scalar] | None = None

    def expressions(self) -> Sequence[Expr]:
        return (self.flag, self.pace[0]) if self.pace else (self.flag,)

    def declared(self) -> Sequence[Scalar]:
        return self.pace[1:] if self.pace else ()

    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@dataclass(eq=False)
class If(Statement):
    flag: Expr
    then: Block
    otherwise: Block

    def expressions(self) -> Sequence[Expr]:
        return (self.flag,)

    def blocks(self) -> Sequence[Block]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Function:
    """Scalar `results` are returned; array results are among the `parameters`."""

    name: str
    team: Team
    parameters: list[Buffer | Scalar] = field(default_factory=list)
    results: list[Expr] = field(default_factory=list)
    body: Block = field(default_factory=list)


@dataclass(eq=False)
class Call(Statement):
    """An array is passed as the `Load` of its first element. Those in `written` may change."""

    function: Function
    args: list[Expr]
    written: list[Load]
    results: list[Scalar]

    def expressions(self) -> Sequence[Expr]:
        return self.args

    def targets(self) -> Sequence[Load | Scalar]:
        return [*self.written, *self.results]

    def declared(self) -> Sequence[Scalar]:
        return self.results


@dataclass(eq=False)
class Map(Statement):
    """Teams of another kind run `body` for each `member`.

    Worker w takes members w, w + workers, ... in order, so that sums over a worker's members do
    not depend on how many threads there are. A GPU block runs `prologue` once, before any member.
    """

    team: Team
    members: int
    workers: int
    member: Scalar
    worker: Scalar
    prologue: Block
    body: Block
    queue: Load | None = None  # a count from zero, by which a free warp finds its next workers

    def targets(self) -> Sequence[Load | Scalar]:
        return [self.queue] if self.queue else []

    def declared(self) -> Sequence[Scalar]:
        return self.member, self.worker

    def blocks(self) -> Sequence[Block]:
        return self.prologue, self.body


@dataclass(eq=False)
class Serial(Statement):
    """What the first thread of a GPU team does alone."""

    body: Block

    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@dataclass(eq=False)
class Routine(Statement):
    """A kernel of routines.h, on whole `arrays`."""

    name: str
    arrays: list[Load]
    written: list[Load]
    numbers: list[int]
    threads: int

    def expressions(self) -> Sequence[Expr]:
        return self.arrays

    def targets(self) -> Sequence[Load | Scalar]:
        return self.written


@dataclass(eq=False)
class Transform(Statement):
    """The primitive `fft`, by a library, into the first of `written`."""

    source: Load
    written: list[Load]
    lengths: Shape
    inverse: bool
    real: bool
    batch: int

    def expressions(self) -> Sequence[Expr]:
        return (self.source,)

    def targets(self) -> Sequence[Load | Scalar]:
        return self.written


@dataclass(eq=False)
class LineTransform(Statement):
    """The primitive `fft` along one axis, on the CPU. It may work in place.

    The axes of both arrays are those of `lines`, then the transformed one, then a number's parts.
    """

    source: Load
    target: Load
    lines: Shape
    length: int
    inverse: bool
    real: bool

    @property
    def work(self) -> int:
        return prod(self.lines) * self.length * self.length.bit_length() * (2 if self.real else 4)

    def expressions(self) -> Sequence[Expr]:
        return (self.source,)

    def targets(self) -> Sequence[Load | Scalar]:
        return (self.target,)


@dataclass(eq=False)
class LapackCall(Statement):
    """A routine of cpu/lapack.h or kernels/dense.py, which may change any of its whole `arrays`."""

    name: str
    arrays: list[Load]
    numbers: list[int]
    work: int

    def expressions(self) -> Sequence[Expr]:
        return self.arrays

    def targets(self) -> Sequence[Load | Scalar]:
        return self.arrays


class Barrier(Statement):
    """The team waits until all its threads have got here and can see each other's stores."""


@dataclass(eq=False)
class Program:
    """`constants` are arguments after the inputs; the outputs' buffers come after them."""

    main: Function
    functions: list[Function]  # callees before their callers
    constants: list[np.ndarray]
    stacks: dict[int, Load]  # outputs that are stacks, by position

    def walk(self) -> Iterator[tuple[Team, Statement]]:
        """Every statement with the team that runs it, callers before callees."""
        for function in [self.main, *reversed(self.functions)]:
            for statement in statements(function.body, into_maps=False):
                yield function.team, statement
                if isinstance(statement, Map):
                    inside = statements(statement.prologue + statement.body)
                    yield from ((statement.team, inner) for inner in inside)

    @property
    def maps(self) -> list[Map]:
        return [statement for _, statement in self.walk() if isinstance(statement, Map)]


def statements(block: Block, into_maps: bool = True) -> Iterator[Statement]:
    """Every statement of a block, nested ones included."""
    for statement in block:
        yield statement
        if into_maps or not isinstance(statement, Map):
            for inner in statement.blocks():
                yield from statements(inner, into_maps)


def reads(statement: Statement) -> list[Load | Scalar]:
    """The loads and scalars in what a statement itself evaluates."""
    nodes = (node for expression in statement.expressions() for node in expression.walk())
    return [node for node in nodes if isinstance(node, (Load, Scalar))]


def buffers_used(statement: Statement) -> list[Buffer]:
    return [x.buffer for x in (*reads(statement), *statement.targets()) if isinstance(x, Load)]
