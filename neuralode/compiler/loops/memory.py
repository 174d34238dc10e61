"""Giving every buffer an address. Buffers whose lifetimes do not overlap share memory."""

from bisect import bisect
from dataclasses import astuple, dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from neuralode.compiler.loops.elements import Buffer, Load
from neuralode.compiler.loops.ir import (
    Block,
    Call,
    Function,
    Map,
    Program,
    While,
    buffers_used,
    statements,
)
from neuralode.compiler.loops.teams import Team, round_up

ALIGNMENT = 64
BANK_BYTES = 128  # shared memory's banks repeat after this
# Kernels that share memory cannot overlap, so their smaller buffers have addresses of their own.
UNSHARED_BYTES, UNSHARED_TOTAL = 2**21, 2**28
MARGIN = 256  # a vector may be read from the last element of any buffer


@dataclass
class Needs:
    """The bytes that one team needs: scratch, a row of all its stacks, and shared memory."""

    frame: int = 0
    heap: int = 0
    fast: int = 0


class Memory(NamedTuple):
    main: Needs
    member: Needs  # of the teams that run members of a map in one GPU block or on one CPU thread


class _Gaps:
    """The free stretches of memory, in order. The last has no end."""

    def __init__(self, base: int) -> None:
        self._gaps = [(base, 2**63)]

    def take(self, size: int) -> int:
        k, (start, end) = next((k, x) for k, x in enumerate(self._gaps) if x[1] - x[0] >= size)
        self._gaps[k : k + 1] = [(start + size, end)] * (start + size < end)
        return start

    def release(self, start: int, end: int) -> None:
        gaps = self._gaps
        k = bisect(gaps, (start, end))
        if gaps[k][0] == end:
            end = gaps.pop(k)[1]
        if k and gaps[k - 1][1] == start:
            start = gaps.pop(k := k - 1)[0]
        gaps.insert(k, (start, end))


class _Scope:
    """The body of a function or a map, with the first and last use of each of its own buffers."""

    def __init__(self, team: Team, body: Block) -> None:
        self.team, self.body = team, body
        self.spans: dict[Buffer, list[int]] = {}
        self._clock = 0
        self._visit(body)

    def _visit(self, block: Block) -> None:
        for statement in block:
            self._clock += 1
            start = self._clock
            for buffer in buffers_used(statement):
                if buffer.team == self.team and buffer.space in ("frame", "heap"):
                    self.spans.setdefault(buffer, [start, start])[1] = start
            for inner in statement.blocks():
                self._visit(inner)
            if isinstance(statement, (While, Map)):  # what a loop uses from before must outlast it
                for span in self.spans.values():
                    if span[0] <= start <= span[1] or (
                        isinstance(statement, Map) and span[0] > start
                    ):
                        span[:] = min(span[0], start), self._clock

    def callees(self) -> list[Function]:
        return [s.function for s in statements(self.body, into_maps=False) if isinstance(s, Call)]

    def pack(self, space: str, base: int) -> int:
        """Place the buffers of `space` from `base` on, first fit; return where they end."""
        alignment = 16 if self.team.kind == "block" else ALIGNMENT
        apart = set()
        if self.team.kind == "kernels":
            limit = base + UNSHARED_TOTAL
            for buffer in sorted(self.spans, key=lambda x: x.nbytes):
                if buffer.space == space and buffer.nbytes <= min(UNSHARED_BYTES, limit - base):
                    buffer.offset, base = base, base + round_up(buffer.nbytes, alignment)
                    apart.add(buffer)
        top, gaps = base, _Gaps(base)
        live: list[tuple[int, int, int]] = []  # a heap of last use, start and end
        for buffer, (first, last) in sorted(self.spans.items(), key=lambda item: item[1][0]):
            if buffer.space != space or buffer in apart:
                continue
            while live and live[0][0] < first:
                gaps.release(*heappop(live)[1:])
            size, buffer.offset = round_up(buffer.nbytes, alignment), base
            if size:
                buffer.offset = gaps.take(size)
                heappush(live, (last, buffer.offset, buffer.offset + size))
            top = max(top, buffer.offset + size)
        return top


def _pack(scopes: list[tuple[Function | None, _Scope]], space: str) -> int:
    """Callers come first in `scopes`; each function's frame lies beyond those of its callers."""
    bases: dict[Function | None, int] = {}
    top = 0
    for function, scope in scopes:
        end = scope.pack(space, bases.get(function, 0))
        for callee in scope.callees():
            bases[callee] = max(bases.get(callee, 0), end)
        top = max(top, end)
    return top


def _allocate(scopes: list[tuple[Function | None, _Scope]], fast_bytes: int) -> Needs:
    needs = Needs()
    buffers = [(buffer, scope) for _, scope in scopes for buffer in scope.spans]
    for buffer, _ in buffers:
        if buffer.space == "heap":
            # An odd number of words keeps the rows of equal stacks in different sets of the cache.
            buffer.offset, needs.heap = needs.heap, needs.heap + (round_up(buffer.nbytes, 8) | 8)
    candidates = [b for b, scope in buffers if scope.team.kind == "block" and b.space == "frame"]
    limit = fast_bytes
    while candidates:  # the largest buffers leave shared memory until the rest fit
        for buffer in candidates:
            buffer.space = "fast" if buffer.nbytes <= limit else "frame"
        needs.fast = _pack(scopes, "fast")
        if needs.fast <= fast_bytes:
            break
        limit = max(b.nbytes for b in candidates if b.space == "fast") * 3 // 4
    for buffer, scope in buffers:
        if scope.team.kind == "thread" and buffer.space == "frame" and buffer.nbytes <= 8192:
            buffer.space = "local"
    needs.frame = round_up(_pack(scopes, "frame"), ALIGNMENT)
    needs.frame += MARGIN if needs.frame else 0
    return needs


def allocate(program: Program, fast_bytes: int = 0) -> dict[Team, Needs]:
    """Set the space and offset of every buffer, using at most `fast_bytes` of shared memory."""
    scopes: list[tuple[Function | None, _Scope]] = [
        (None, _Scope(program.main.team, program.main.body))
    ]
    # Members follow one another like the turns of a loop, which the prologue's copies outlast.
    scopes += [(None, _Scope(m.team, [*m.prologue, While(m.member, m.body)])) for m in program.maps]
    scopes += [(f, _Scope(f.team, f.body)) for f in reversed(program.functions)]
    needs = {}
    for team in dict.fromkeys(scope.team for _, scope in scopes):
        own = [pair for pair in scopes if pair[1].team == team]
        needs[team] = _allocate(own, fast_bytes // team.per_block - BANK_BYTES)
        if team.is_group:  # the groups of a warp then start in different banks
            needs[team].fast += (4 * team.threads - needs[team].fast) % BANK_BYTES
    _describe_parameters(program)
    return needs


def in_total(needs: dict[Team, Needs]) -> Memory:
    """What the host must supply. Maps run one after another, so their teams share memory."""
    (main,) = (own for team, own in needs.items() if not team.member)
    members = [
        [n * team.per_block for n in astuple(own)] for team, own in needs.items() if team.member
    ]
    return Memory(main, Needs(*map(max, zip(*members))))


def _describe_parameters(program: Program) -> None:
    """Note what the calls point each parameter to, so that its loads can be the quickest."""
    seen: set[Buffer] = set()
    for call in (s for _, s in program.walk() if isinstance(s, Call)):
        for arg, parameter in zip(call.args, call.function.parameters):
            if isinstance(arg, Load) and isinstance(parameter, Buffer):
                source = arg.buffer
                space = source.always_in or source.space
                same = parameter not in seen or parameter.always_in == space
                parameter.always_in = space if same else "several"
                steps = (n * source.dtype.itemsize for n in (arg.offset, *arg.scales))
                placed = source.aligned and source.space not in ("io", "heap")
                parameter.aligned &= placed and all(step % 16 == 0 for step in steps)
                if source.space == "heap" and arg.scales and arg not in call.written:
                    parameter.row = arg.scales[0]
                seen.add(parameter)
