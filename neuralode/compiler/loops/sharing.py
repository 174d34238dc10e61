"""Writing a loop once, as a function, where a long program has many that differ only in operands.

Each turn of a Python loop leaves the same few loops, and the C compiler's time goes by their text.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import count

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.elements import (
    Apply,
    Buffer,
    Coordinate,
    Expr,
    Load,
    Number,
    Reduce,
    Scalar,
)
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import Team

LONG_BLOCK = 128  # loops; in a shorter one, no call is worth its nanoseconds
FEWEST_COPIES = 4


class _LoopPattern:
    """A loop taken apart: its `form`, and the `arrays` and `scalars` that fill it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.arrays: dict[Buffer, tuple[int, int]] = {}  # each one's number and first offset
        self.scalars: list[Expr] = []
        self._numbers: dict[Expr, int] = {}
        self._nodes: list[tuple[object, ...]] = []
        stores = [(self._add(x.target), self._add(x.value), x.add, x.masked) for x in loop.stores]
        self.form = loop.shape, loop.ordered, *stores, *self._nodes

    def _add(self, x: Expr) -> int:
        if x not in self._numbers:
            children = tuple(map(self._add, x.children))
            self._numbers[x] = len(self._nodes)
            self._nodes.append((type(x), x.dtype, x.varying, children, self._details(x)))
        return self._numbers[x]

    def _details(self, x: Expr) -> Hashable:
        if isinstance(x, Load):
            number, first = self.arrays.setdefault(x.buffer, (len(self.arrays), x.offset))
            kind = x.buffer.space == "none", x.buffer.is_unpadded
            return number, kind, x.offset - first, x.strides, x.scales, x.room
        if isinstance(x, Apply):
            return x.name
        if isinstance(x, Reduce):
            return x.kind, x.extents, x.parts
        if isinstance(x, Coordinate):
            return x.offset, x.strides
        if isinstance(x, Number) and x.dtype.kind != "f":
            return x.value.item()
        if isinstance(x, Number | Scalar):
            self.scalars.append(x)
            return None
        return x  # equal to nothing else


def _is_one_number(column: Sequence[Expr]) -> bool:
    numbers = [x.value.tobytes() for x in column if isinstance(x, Number)]
    return len(numbers) == len(column) and len(set(numbers)) == 1


def _function(name: str, team: Team, model: _LoopPattern, passed: list[int]) -> ir.Function:
    """The `model`'s loop, on parameters for its arrays and for the scalars that are `passed`."""
    buffers = {
        x: Buffer(f"b{k}", x.dtype, 0, "parameter", x.team, x.varying, from_io=x.is_unpadded)
        for k, x in enumerate(model.arrays)
        if x.space != "none"
    }
    chosen = [model.scalars[k] for k in passed]
    scalars = [Scalar(f"s{k}", x.dtype, x.varying) for k, x in enumerate(chosen)]
    done: dict[Expr, Expr] = dict(zip(chosen, scalars))

    def load(x: Load) -> Load:
        indices = list(map(rebuilt, x.children))
        if x.buffer not in buffers:
            own = Buffer(
                f"own_{x.buffer.name}", x.dtype, 0, "none", x.buffer.team, x.buffer.varying
            )
            buffers[x.buffer] = own
        offset = x.offset - model.arrays[x.buffer][1]
        return Load(buffers[x.buffer], offset, x.strides, indices, x.scales, x.room)

    def rebuilt(x: Expr) -> Expr:
        if x in done:
            return done[x]
        if isinstance(x, Load):
            done[x] = load(x)
        elif isinstance(x, Apply):
            done[x] = Apply(x.name, list(map(rebuilt, x.children)), x.dtype)
        elif isinstance(x, Reduce):
            done[x] = Reduce(x.kind, x.extents, rebuilt(x.body), x.parts, x.part)
        return done.get(x, x)

    parameters: list[Buffer | Scalar] = [*buffers.values(), *scalars]
    loop = model.loop
    stores = [ir.Store(load(x.target), rebuilt(x.value), x.add, x.masked) for x in loop.stores]
    return ir.Function(name, team, parameters, [], [Loop(loop.shape, stores, loop.ordered)])


def _call(function: ir.Function, pattern: _LoopPattern, passed: list[int]) -> ir.Call:
    arrays = [Load(x, first, ()) for x, (_, first) in pattern.arrays.items() if x.space != "none"]
    targets = {store.target.buffer for store in pattern.loop.stores}
    args = [*arrays, *(pattern.scalars[k] for k in passed)]
    return ir.Call(function, args, [x for x in arrays if x.buffer in targets], [])


def _long_blocks(block: ir.Block, team: Team) -> Iterator[tuple[ir.Block, Team]]:
    if sum(isinstance(statement, Loop) for statement in block) >= LONG_BLOCK:
        yield block, team
    for statement in block:
        for inner in statement.blocks():
            yield from _long_blocks(inner, getattr(statement, "team", team))


def share_loops(program: ir.Program) -> None:
    """For the CPU, once loops are fused and before buffers have addresses."""
    copies: dict[Hashable, list[tuple[ir.Block, int, Team, _LoopPattern]]] = defaultdict(list)
    for function in [*program.functions, program.main]:
        for block, team in _long_blocks(function.body, function.team):
            for position, loop in enumerate(block):
                if isinstance(loop, Loop) and max(loop.shape, default=1) > 1:
                    pattern = _LoopPattern(loop)
                    if all(x.space != "heap" for x in pattern.arrays):  # whose indices are wider
                        copies[team, pattern.form].append((block, position, team, pattern))
    names = (f"shared{k}" for k in count())
    for alike in copies.values():
        if len(alike) >= FEWEST_COPIES:
            columns = zip(*(pattern.scalars for *_, pattern in alike))
            passed = [k for k, column in enumerate(columns) if not _is_one_number(column)]
            function = _function(next(names), *alike[0][2:], passed)
            program.functions.insert(0, function)
            for block, position, _, pattern in alike:
                block[position] = _call(function, pattern, passed)
