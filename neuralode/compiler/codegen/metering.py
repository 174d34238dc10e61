"""What generated code pays to its meter, through which it can be stopped.

On the CPU, each turn of a `while`, each member of a map and each large loop pays for itself.
Smaller statements are paid for by the turn or member around them. On a GPU, a `while` or a loop
over members reports its work so far once in many turns, since that takes a trip to memory.
"""

from math import prod

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.elements import REDUCED
from neuralode.compiler.loops.teams import GRID_THREADS, Team

LARGE, LOOP_TASKS = 200_000, 16
MANY_POINTS = 2**15  # however cheap, these are not worth fetching from the caches of other cores
GPU_OPERATION = 8  # one GPU thread is about this much slower than the CPU
GPU_WAIT = 64  # the operations that a thread could do while its team meets at a barrier
REPORTED_WORK, MOST_UNREPORTED_TURNS = 2**23, 256
_PRICED = (ir.Loop, ir.LineTransform, ir.LapackCall)


def is_large(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Loop) and _points(statement) >= MANY_POINTS:
        return True
    return isinstance(statement, _PRICED) and statement.work >= LARGE


def _points(loop: ir.Loop) -> int:
    """Those of the largest array that it reads or writes."""
    if loop.reduction is None:
        return prod(loop.shape)
    extents = [*enumerate(loop.shape), *enumerate(loop.reduction.extents, REDUCED)]
    read = (prod(n for k, n in extents if x.stride(k)) for x in loop.reduction.body.loads())
    return max(prod(loop.shape), *read, 1)


def is_metered(program: ir.Program) -> bool:
    """Whether a CPU program needs a meter, and with it the threads of pool.c."""
    return any(isinstance(s, (ir.While, ir.Map)) or is_large(s) for _, s in program.walk())


class Prices:
    """The work in blocks, less that of the statements that pay for themselves."""

    def __init__(self) -> None:
        self._functions: dict[ir.Function, int] = {}

    def of(self, block: ir.Block) -> int:
        return 1 + sum(map(self._of_statement, block))

    def _of_statement(self, s: ir.Statement) -> int:
        if isinstance(s, _PRICED):
            return 0 if is_large(s) else s.work
        if isinstance(s, ir.Assign):
            return s.value.weight * (prod(s.value.reduction.extents) if s.value.reduction else 1)
        if isinstance(s, ir.If):
            return max(self.of(s.then), self.of(s.otherwise))
        if isinstance(s, ir.Call):
            if s.function not in self._functions:
                self._functions[s.function] = self.of(s.function.body)
            return self._functions[s.function]
        return 0


class GpuPrices(Prices):
    """The work of one thread of a team, with one turn of each loop inside."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self.team = team

    def _of_statement(self, s: ir.Statement) -> int:
        if isinstance(s, ir.Loop):
            threads = GRID_THREADS if self.team.kind == "grid" else self.team.threads
            share = s.work if s.ordered else s.work // threads
            return GPU_OPERATION * (share + GPU_WAIT * self.team.cooperates)
        if isinstance(s, ir.Map):
            return GpuPrices(s.team).of(s.body)
        if isinstance(s, (ir.While, ir.Serial)):
            return self.of(s.body)
        return super()._of_statement(s)


def is_spent(team: Team, body: ir.Block, turns: str, lanes: str) -> str:
    """CUDA that counts a turn in the variable `turns`, and tells whether to leave the loop."""
    price = GpuPrices(team).of(body)
    period = min(1 << (REPORTED_WORK // 2 // price).bit_length(), MOST_UNREPORTED_TURNS)
    kind = "_in_group" if team.is_group else f"_in_{team.kind}" * team.cooperates
    arguments = ["status", f"(i64){turns} * {price}", *[lanes] * team.is_group]
    return f"++{turns} % {period} == 0 && is_spent{kind}({', '.join(arguments)})"
