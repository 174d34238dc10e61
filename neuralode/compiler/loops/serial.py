"""Handing loops of scalar work to one thread of a GPU team, which then needs no barriers."""

from itertools import count
from math import prod

from neuralode.compiler.loops.elements import Buffer, Load, Scalar
from neuralode.compiler.loops.ir import (
    Assign,
    Block,
    Call,
    Loop,
    Map,
    Program,
    Serial,
    Store,
    While,
    statements,
)
from neuralode.compiler.loops.teams import Team

MAX_POINTS = 4


def _is_scalar_work(loop: While) -> bool:
    inside = list(statements(loop.body))
    reductions = [e.reduction for s in inside for e in s.expressions() if e.reduction]
    sizes = [prod(s.shape) for s in inside if isinstance(s, Loop)]
    return (
        not any(isinstance(s, (Call, Map)) for s in inside)
        and bool(sizes)
        and max(sizes + [prod(r.extents) for r in reductions]) <= MAX_POINTS
    )


def _alone(loop: While, team: Team, numbers: "count[int]") -> Block:
    """The loop on the first thread, and then its scalars passed to the others through memory."""
    assignments = [s for s in statements(loop.body) if isinstance(s, Assign)]
    local = {s.target for s in assignments if s.new}
    changed: list[Scalar] = list(
        dict.fromkeys(s.target for s in assignments if s.target not in local)
    )
    slots = [Load(Buffer(f"c{next(numbers)}", x.dtype, 1, "frame", team), 0, ()) for x in changed]
    publish = Loop((), [Store(slot, x) for slot, x in zip(slots, changed)])
    return [
        Serial([loop, publish]),
        *(Assign(x, slot, new=False) for slot, x in zip(slots, changed)),
    ]


def _rewrite(block: Block, team: Team, numbers: "count[int]") -> None:
    rewritten: Block = []
    for statement in block:
        if team.cooperates and isinstance(statement, While) and _is_scalar_work(statement):
            rewritten += _alone(statement, team, numbers)
            continue
        for inner in statement.blocks():
            _rewrite(inner, getattr(statement, "team", team), numbers)
        rewritten.append(statement)
    block[:] = rewritten


def isolate_scalar_loops(program: Program) -> None:
    numbers = count()
    for function in [*program.functions, program.main]:
        _rewrite(function.body, function.team, numbers)
