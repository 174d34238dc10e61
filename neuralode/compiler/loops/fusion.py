"""Merging loops of one shape, and dropping the buffers that then never leave a loop."""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property
from math import prod

from neuralode.compiler.loops.elements import Buffer, Load, Scalar
from neuralode.compiler.loops.ir import (
    Assign,
    Block,
    Call,
    Loop,
    Map,
    Program,
    Statement,
    buffers_used,
    reads,
    statements,
)
from neuralode.compiler.loops.teams import Team

LOOK_BACK = 24
MAX_STORES = 24
LEAST_TRANSPOSED = 512  # elements


class Footprint:
    """A statement with what it reads and writes: signatures by buffer, and scalars."""

    def __init__(self, statement: Statement, nested: bool = False) -> None:
        self.statement = statement
        nested = nested or isinstance(statement, Map)
        parts = list(statements([statement])) if nested else [statement]
        self.reads = self._index(x for part in parts for x in reads(part))
        self.writes = self._index(x for part in parts for x in part.targets())

    @staticmethod
    def _index(nodes: Iterable[Load | Scalar]) -> dict[object, set[object]]:
        found: dict[object, set[object]] = defaultdict(set)
        for node in nodes:
            if isinstance(node, Load):
                found[node.buffer].add(node.signature)
            else:
                found[node].add(None)
        return dict(found)

    @cached_property
    def is_regular(self) -> bool:
        return isinstance(self.statement, Loop) and _is_regular(self.statement)

    def clashes(self, other: "Footprint") -> set[object]:
        return (self.writes.keys() & (other.reads.keys() | other.writes.keys())) | (
            self.reads.keys() & other.writes.keys()
        )

    def include(self, other: "Footprint") -> None:
        for own, more in ((self.reads, other.reads), (self.writes, other.writes)):
            for key, signatures in more.items():
                own[key] = own.get(key, set()) | signatures

    def accesses(self, key: object) -> set[object]:
        return self.reads.get(key, set()) | self.writes.get(key, set())


def _can_merge(first: Footprint, second: Footprint, team: Team) -> bool:
    a, b = first.statement, second.statement
    if not (isinstance(a, Loop) and isinstance(b, Loop)) or a.ordered or b.ordered:
        return False
    if b.reduction or (a.reduction and not team.cooperates):
        return False
    if all(n == 1 for n in a.shape + b.shape):
        return True
    if a.shape != b.shape or len(a.stores) + len(b.stores) > MAX_STORES:
        return False
    if team.kind == "vector" and first.is_regular != second.is_regular:
        return False  # one odd access would cost the whole loop its vectors
    if team.kind == "vector" and (_is_transposing(a) or _is_transposing(b)):
        return False
    if a.row_of_lanes is not b.row_of_lanes:
        return False
    return all(len(first.accesses(k) | second.accesses(k)) == 1 for k in first.clashes(second))


def _is_regular(loop: Loop) -> bool:
    """Whether some axis is contiguous or constant in every access."""
    loads = [x for x in (*reads(loop), *loop.targets()) if isinstance(x, Load)]
    return any(
        n > 1 and all(dict(x.strides).get(axis, 0) in (0, 1) for x in loads)
        for axis, n in enumerate(loop.shape)
    ) and all(isinstance(index, Scalar) for x in loads for index in x.children)


def _is_transposing(loop: Loop) -> bool:
    """Whether it is a large copy that the CPU does in vectors only if it stands alone."""
    is_copy = len(loop.stores) == 1 and isinstance(loop.stores[0].value, Load)
    return is_copy and prod(loop.shape) >= LEAST_TRANSPOSED and not _is_regular(loop)


def fuse_block(block: Block, team: Team) -> None:
    done: list[Footprint] = []
    for statement in block:
        for inner in statement.blocks():
            fuse_block(inner, getattr(statement, "team", team))
        done.append(Footprint(statement))
        if isinstance(statement, Loop):
            _merge_last(done, team)
    block[:] = [footprint.statement for footprint in done]


def _merge_last(done: list[Footprint], team: Team) -> None:
    """Join the last loop to an earlier one, if either can move past all between them."""
    last = done[-1]
    for position in range(len(done) - 2, max(len(done) - 2 - LOOK_BACK, -1), -1):
        earlier, between = done[position], done[position + 1 : -1]
        if not isinstance(earlier.statement, (Loop, Assign, Call)):
            return
        if not _can_merge(earlier, last, team):
            continue
        assert isinstance(earlier.statement, Loop)
        assert isinstance(last.statement, Loop)
        merged = Loop(last.statement.shape, earlier.statement.stores + last.statement.stores)
        if not any(last.clashes(other) for other in between):
            done[position:] = [Footprint(merged), *between]
            return
        if not any(earlier.clashes(other) for other in between):
            done[position:] = [*between, Footprint(merged)]
            return


def drop_local_buffers(block: Block, keep: Container[Buffer] = ()) -> None:
    """`keep` holds buffers that are used outside the block."""
    users: dict[Buffer, list[Statement]] = defaultdict(list)
    for statement in statements(block):
        for buffer in set(buffers_used(statement)):
            if buffer not in keep:
                users[buffer].append(statement)
    for buffer, (loop, *others) in users.items():
        if buffer.space == "frame" and not others and isinstance(loop, Loop) and not loop.ordered:
            stores = [store for store in loop.stores if store.target.buffer is buffer]
            plain = len(stores) == 1 and not stores[0].add and not stores[0].masked
            if plain and len(Footprint(loop).accesses(buffer)) == 1:
                buffer.space = "none"


def fuse(program: Program) -> None:
    """Merge loops throughout `program`."""
    for function in [*program.functions, program.main]:
        fuse_block(function.body, function.team)
        drop_local_buffers(function.body)
