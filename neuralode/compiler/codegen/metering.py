"""What CPU code pays to its meter, through which it can be stopped.

Each turn of a `while`, each member of a map and each large loop pays for itself. Smaller statements
are paid for by the turn or member around them.
"""

from math import prod

from neuralode.compiler.loops import ir

LARGE = 200_000


def is_large(statement: ir.Statement) -> bool:
    return isinstance(statement, (ir.Loop, ir.LineTransform)) and statement.work >= LARGE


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
        if isinstance(s, (ir.Loop, ir.LineTransform)):
            return work if (work := s.work) < LARGE else 0
        if isinstance(s, ir.Assign):
            return s.value.weight * (prod(s.value.reduction.extents) if s.value.reduction else 1)
        if isinstance(s, ir.If):
            return max(self.of(s.then), self.of(s.otherwise))
        if isinstance(s, ir.Call):
            if s.function not in self._functions:
                self._functions[s.function] = self.of(s.function.body)
            return self._functions[s.function]
        return 0
