"""Gathering statements into as few kernels as their dependences allow."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from neuralode.compiler.kernels import shapes
from neuralode.compiler.kernels.rows import RowLoop
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.elements import CAPACITY, Buffer, Expr, Load, Scalar
from neuralode.compiler.loops.fusion import Footprint, drop_local_buffers, fuse_block
from neuralode.compiler.loops.ir import Assign, Block, Loop, Statement
from neuralode.compiler.loops.teams import Team

MAX_STORES, MAX_REDUCTIONS, MAX_SMALL = 16, 4, 400
MAX_SMALL_TERMS = 64  # in a small kernel, one thread may have to fetch them all in turn
LOOK_BACK = 32


@dataclass(eq=False)
class Kernel(Statement):
    """One launch. Its `kind` is "small" (one block runs the body in order), "points",
    "reduction" or "product" (loops, side by side), "rows" or "map".

    Scalars pass between kernels through memory: `prologue` reads them and `epilogue` writes them.
    """

    kind: str
    body: Block
    prologue: Block = field(default_factory=list)
    epilogue: Block = field(default_factory=list)

    def inside(self) -> list[Statement]:
        return list(ir.statements(self.prologue + self.body + self.epilogue))

    def expressions(self) -> list[Expr]:
        return [x for statement in self.inside() for x in statement.expressions()]

    def targets(self) -> list[Load | Scalar]:
        return [x for statement in self.inside() for x in statement.targets()]


def _is_small(statement: Statement) -> bool:
    if isinstance(statement, Loop):
        is_long_sum = statement.reduction is not None and (
            statement.reduction.parts > 1 or prod(statement.reduction.extents) > MAX_SMALL_TERMS
        )
        return statement.ordered or (statement.work <= shapes.SMALL_WORK and not is_long_sum)
    if isinstance(statement, (ir.While, ir.If)):
        return all(_is_small(inner) for block in statement.blocks() for inner in block)
    return isinstance(statement, Assign)


def _kind(statement: Statement) -> str:
    if _is_small(statement):
        return "small"
    if not isinstance(statement, Loop):
        return {ir.Map: "map", RowLoop: "rows"}.get(type(statement), "")
    if statement.reduction is None:
        return "points"
    return "product" if shapes.product(statement.reduction, statement.shape) else "reduction"


class _Group:
    def __init__(self, statement: Statement, kind: str, footprint: Footprint) -> None:
        self.kind, self.body, self.footprint = kind, [statement], footprint

    def take(self, new: Statement, kind: str, footprint: Footprint) -> bool:
        """Add `new`, which follows this group and may depend on it, if one kernel can do both."""
        first, clashes = self.body[0], self.footprint.clashes(footprint)
        if kind == self.kind == "small" and len(self.body) < MAX_SMALL:
            self.body.append(new)
        elif not (isinstance(first, Loop) and isinstance(new, Loop)) or self.kind == "small":
            return False
        elif kind == self.kind == "reduction" and not clashes and self._sums_alike(new):
            self.body.append(new)
        elif not new.reduction and not new.ordered and self._continues(new, footprint, clashes):
            first.stores += new.stores
        else:
            return False
        self.footprint.include(footprint)
        return True

    def _sums_alike(self, new: Loop) -> bool:
        def form(loop: Statement) -> object:
            assert isinstance(loop, Loop) and loop.reduction is not None
            own = loop.reduction
            return own.extents, own.parts, shapes.split(own, loop.shape)[1:]

        return len(self.body) < MAX_REDUCTIONS and form(new) == form(self.body[0])

    def _continues(self, new: Loop, footprint: Footprint, clashes: set[object]) -> bool:
        """Whether each thread can go on to do `new` at the points that it has."""
        first, own = self.body[0], self.footprint
        assert isinstance(first, Loop)
        if len(self.body) > 1 or first.shape != new.shape:
            return False
        # A product's kernel is slow to compile, so it takes in only what every call of f has.
        if self.kind != "points" and (not clashes or len(_large_reads(new)) > 1):
            return False
        fits = len(first.stores) + len(new.stores) <= MAX_STORES
        return fits and all(len(own.accesses(k) | footprint.accesses(k)) == 1 for k in clashes)


def _large_reads(loop: Loop) -> set[Buffer]:
    loads = [x for x in ir.reads(loop) if isinstance(x, Load)]
    return {x.buffer for x in loads if shapes.footprint(x, loop.shape) == prod(loop.shape)}


def _grouped(block: Block, team: Team) -> Block:
    groups: list[_Group] = []
    for statement in block:
        kind, footprint = _kind(statement), Footprint(statement, nested=True)
        # It may move up as far as the last group that it depends on.
        first = len(groups)
        while first > 0 and (kind == "small" or len(groups) - first < LOOK_BACK):
            first -= 1
            if groups[first].footprint.clashes(footprint):
                break
        if not any(group.take(statement, kind, footprint) for group in groups[first:]):
            groups.append(_Group(statement, kind, footprint))
    result: Block = []
    for group in groups:
        if group.kind in ("small", "map"):
            fuse_block(group.body, Team("block") if group.kind == "small" else team)
        for inner in () if group.kind else group.body[0].blocks():
            inner[:] = _grouped(inner, team)
        result.append(Kernel(group.kind, group.body) if group.kind else group.body[0])
    return result


def _through_memory(block: Block, team: Team) -> None:
    """Give a buffer to each scalar that one kernel leaves for another, or for a branch."""
    kernels = [s for s in ir.statements(block) if isinstance(s, Kernel)]
    taken: dict[Kernel, list[Scalar]] = {}
    for kernel in kernels:
        declared = {x for s in kernel.inside() for x in s.declared()} | {CAPACITY}
        used = [x for x in (*ir.reads(kernel), *kernel.targets()) if isinstance(x, Scalar)]
        taken[kernel] = [x for x in dict.fromkeys(used) if x not in declared]
    branches = [s for s in ir.statements(block) if isinstance(s, (ir.While, ir.If))]
    wanted = Counter([x for own in taken.values() for x in own] + [s.flag for s in branches])
    slots = {
        x: Load(Buffer(f"b{x.name}", x.dtype, 1, "frame", team), 0, ())
        for x in wanted
        if isinstance(x, Scalar)
    }
    for kernel in kernels:
        changed = [x for x in dict.fromkeys(kernel.targets()) if isinstance(x, Scalar)]
        stores = [ir.Store(slots[x], x) for x in changed if x in slots]
        kernel.prologue = [Assign(x, slots[x]) for x in taken[kernel]]
        kernel.epilogue = [Loop((), stores)] if stores else []
    for branch in branches:
        assert isinstance(branch.flag, Scalar)
        branch.flag = slots[branch.flag]


def _with_named_flags(block: Block) -> Block:
    result: Block = []
    for statement in block:
        for inner in statement.blocks() if isinstance(statement, (ir.While, ir.If)) else ():
            inner[:] = _with_named_flags(inner)
        if isinstance(statement, ir.If) and not isinstance(statement.flag, Scalar):
            flag = Scalar(f"s{id(statement)}", statement.flag.dtype, False)
            result.append(Assign(flag, statement.flag))
            statement.flag = flag
        result.append(statement)
    return result


def into_kernels(main: ir.Function) -> None:
    """Leave in the body only kernels, library calls, and the loops and branches around them."""
    main.body = _grouped(_with_named_flags(main.body), main.team)
    _through_memory(main.body, main.team)
    kernels = [s for s in ir.statements(main.body) if isinstance(s, Kernel)]
    others = [s for s in ir.statements(main.body) if not isinstance(s, Kernel)]
    flat = [s for kernel in kernels for s in kernel.prologue + kernel.body + kernel.epilogue]
    drop_local_buffers(flat, keep={x for s in others for x in ir.buffers_used(s)})
