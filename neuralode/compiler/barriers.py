"""Placing barriers, in GPU teams, only between statements that could otherwise race."""

from typing import Any, NamedTuple

from neuralode.compiler.loops import (
    Barrier,
    Block,
    Buffer,
    Call,
    If,
    Load,
    Loop,
    Map,
    Program,
    Statement,
    While,
    reads,
)
from neuralode.compiler.teams import Team


class _Access(NamedTuple):
    buffer: Buffer
    writes: bool
    owner: Any  # equal for accesses in which each element is touched by the same one thread


def _overlap(a: Buffer, b: Buffer) -> bool:
    if a is b:
        return True
    same_memory = a.space == b.space and a.space in ("frame", "fast") and a.team == b.team
    return same_memory and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes


def _accesses(statement: Statement) -> set[_Access]:
    def access(load: Load, writes: bool) -> _Access:
        owner: Any = None
        if isinstance(statement, Loop):
            axes = [axis for axis, n in enumerate(statement.shape) if n > 1]
            if not axes and not statement.reduction:
                owner = "the first thread"
            elif not statement.ordered and not load.children:
                # Loops that reduce deal their points out differently.
                exclusive = [axis for axis, _ in load.strides] == axes and not statement.reduction
                owner = (statement.shape, load.signature) if exclusive else None
        return _Access(load.buffer, writes, owner)

    found = {access(x, False) for x in reads(statement) if isinstance(x, Load)}
    found |= {access(x, True) for x in statement.targets() if isinstance(x, Load)}
    return {entry for entry in found if entry.buffer.space != "none"}


def _race(pending: set[_Access], new: set[_Access]) -> bool:
    return any(
        (a.writes or b.writes)
        and _overlap(a.buffer, b.buffer)
        and not (a.owner and a.owner == b.owner)
        for a in pending
        for b in new
    )


def _place(block: Block, team: Team, pending: set[_Access], flush: bool = False) -> set[_Access]:
    """Add barriers to `block`, entered with `pending` accesses; return those pending after it."""
    placed: Block = []

    def wait() -> set[_Access]:
        placed.append(Barrier())
        return set()

    for statement in block:
        new = _accesses(statement)
        if isinstance(statement, (While, Map)):  # every turn starts with nothing pending
            pending = wait() if pending else pending
            _place(statement.body, getattr(statement, "team", team), set(), flush=True)
            placed.append(statement)
            pending = wait() if isinstance(statement, Map) else pending
            continue
        if _race(pending, new):
            pending = wait()
        placed.append(statement)
        if isinstance(statement, If):
            pending = _place(statement.then, team, pending) | _place(
                statement.otherwise, team, pending
            )
        elif not isinstance(statement, Call):  # a function ends with nothing of its own pending
            pending = pending | new
        elif any(isinstance(inner, Barrier) for inner in statement.function.body):
            pending = set()
    if flush and pending:
        pending = wait()
    if team.cooperates:
        block[:] = placed
    return pending


def place_barriers(program: Program) -> None:
    """Add the barriers of a program whose buffers have their addresses."""
    for function in program.functions:
        _place(function.body, function.team, set(), flush=True)
    _place(program.main.body, program.main.team, set())
