"""The loop program: what a graph becomes once layout and fusion are settled, before any text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from neuralode.compiler.loops.elements import Apply, Buffer, Expr, Load, Reduce, Scalar, SegmentSum
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Shape
from neuralode.tracing.primitives.elementwise import COSTLY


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
