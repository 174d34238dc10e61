"""Placing barriers, in GPU teams, only between statements that could otherwise race."""

from typing import Any, NamedTuple

from neuralode.compiler.loops.elements import Buffer, Load
from neuralode.compiler.loops.fusion import Footprint
from neuralode.compiler.loops.ir import (
    Assign,
    Barrier,
    Block,
    Call,
    If,
    Loop,
    Map,
    Program,
    Serial,
    Statement,
    While,
    reads,
    statements,
)
from neuralode.compiler.loops.teams import ROW_PADDING, Team

MAX_REORDERED = 200
FIRST_THREAD = "the first thread"


class _Access(NamedTuple):
    buffer: Buffer
    writes: bool
    owner: Any  # equal for accesses in which each element is touched by the same one thread


def _share_memory(a: Buffer, b: Buffer) -> bool:
    same_memory = a.space == b.space and a.space in ("frame", "fast") and a.team == b.team
    return same_memory and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes


def _owner(loop: Loop, load: Load, team: Team) -> Any:
    strides, axes = dict(load.strides), [axis for axis, n in enumerate(loop.shape) if n > 1]
    if loop.ordered or (not axes and not loop.reduction):
        return FIRST_THREAD
    if load.children:
        return None
    if team.has_a_row_each(loop.shape):
        pitch = team.threads + ROW_PADDING
        own_row = strides.pop(0, 0) == 1 and all(
            n % pitch == 0 for n in (load.offset, *strides.values())
        )
        return ("its row", load.buffer) if own_row else None
    # Loops that reduce deal their points out differently.
    return (loop.shape, load.signature) if list(strides) == axes and not loop.reduction else None


def _accesses(statement: Statement, team: Team) -> set[_Access]:
    if isinstance(statement, Serial):
        inside = (a for inner in statements(statement.body) for a in _accesses(inner, team))
        return {access._replace(owner=FIRST_THREAD) for access in inside}
    if isinstance(statement, Map):
        inside = (
            a
            for inner in statements([statement])
            if inner is not statement
            for a in _accesses(inner, statement.team)
        )
        queue = {_Access(x.buffer, True, None) for x in [statement.queue] if x}
        return queue | {a._replace(owner=None) for a in inside if not a.buffer.team.member}
    loads = [(x, False) for x in reads(statement)] + [(x, True) for x in statement.targets()]
    return {
        _Access(
            x.buffer, writes, _owner(statement, x, team) if isinstance(statement, Loop) else None
        )
        for x, writes in loads
        if isinstance(x, Load) and x.buffer.space != "none"
    }


def _race(pending: set[_Access], new: set[_Access], placed: bool = True) -> bool:
    """Whether two threads might touch one element. Once `placed`, buffers may overlap."""
    return any(
        (a.writes or b.writes)
        and (a.buffer is b.buffer or (placed and _share_memory(a.buffer, b.buffer)))
        and not (a.owner and a.owner == b.owner)
        for a in pending
        for b in new
    )


def _order(block: Block, team: Team) -> None:
    """Move each statement to the first phase, between two barriers, that it could run in."""
    ranked: list[tuple[float, Statement]] = []
    run: list[tuple[int, Footprint, set[_Access]]] = []
    floor = 0
    for statement in block:
        for inner in statement.blocks():
            _order(inner, getattr(statement, "team", team))
        if not isinstance(statement, (Loop, Assign, Map)) or len(run) > MAX_REORDERED:
            floor, run = 2 + max([floor, *(phase for phase, _, _ in run)]), []
            ranked.append((floor - 1, statement))
            continue
        footprint, accesses = Footprint(statement), _accesses(statement, team)
        earlier = (
            n + (isinstance(other.statement, Map) or _race(a, accesses, False))
            for n, other, a in run
            if other.clashes(footprint)
        )
        run.append((max(earlier, default=floor), footprint, accesses))
        # A barrier follows a map, so it goes last in its phase.
        ranked.append((run[-1][0] + 0.5 * isinstance(statement, Map), statement))
    if team.cooperates:
        block[:] = [statement for _, statement in sorted(ranked, key=lambda pair: pair[0])]


def order_by_phase(program: Program) -> None:
    """Bring independent loops together, so that they share barriers. Addresses come after this."""
    for function in [*program.functions, program.main]:
        _order(function.body, function.team)


def _place(block: Block, team: Team, pending: set[_Access], flush: bool = False) -> set[_Access]:
    """Add barriers to `block`, entered with `pending` accesses; return those pending after it."""
    placed: Block = []

    def wait() -> set[_Access]:
        placed.append(Barrier())
        return set()

    for statement in block:
        new = _accesses(statement, team)
        if isinstance(statement, (While, Map)):  # every turn starts with nothing pending
            must_wait = _race(pending, new) if isinstance(statement, Map) else pending
            pending = wait() if must_wait else pending
            for inner in statement.blocks():
                _place(inner, getattr(statement, "team", team), set(), flush=True)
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
