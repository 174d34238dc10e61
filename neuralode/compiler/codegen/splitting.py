"""Cutting long runs of statements into parts, since a C compiler's time grows faster than a function.

Each part becomes a C function. The variables that cross from one to another lie in a struct.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.ir import Block, Buffer, Scalar

LONG_RUN, PART = 500, 100  # statements

Variable = Buffer | Scalar


class Part(NamedTuple):
    block: Block
    taken: list[Variable]
    given: list[Scalar]


class Run(NamedTuple):
    parts: list[Part]
    taken: list[Variable]  # from the function around it
    given: list[Scalar]  # to that

    @property
    def crossing(self) -> list[Variable]:
        return [*self.taken, *(x for part in self.parts for x in part.given)]


def free_variables(block: Block) -> list[Variable]:
    """The scalars and pointer parameters that `block` uses but does not declare."""
    used: dict[Variable, None] = {}
    declared: set[Scalar] = {ir.CAPACITY}
    for statement in ir.statements(block):
        declared.update(x for x in statement.targets() if isinstance(x, Scalar))
        if isinstance(statement, ir.Map):
            declared.update((statement.member, statement.worker))
        for x in (*ir.reads(statement), *statement.targets()):
            if isinstance(x, Scalar) or x.buffer.space == "parameter":
                used[x if isinstance(x, Scalar) else x.buffer] = None
    return [x for x in used if x not in declared]


def _mentions(statements: Iterable[ir.Statement]) -> Counter[Scalar]:
    found = (x for s in statements for x in (*ir.reads(s), *s.targets()))
    return Counter(x for x in found if isinstance(x, Scalar))


def _can_move(statement: ir.Statement) -> bool:
    return statement.new if isinstance(statement, ir.Assign) else not statement.blocks()


class Splitter:
    def __init__(self, program: ir.Program) -> None:
        self._program, self._everywhere = program, Counter[Scalar]()

    def split(self, block: Block) -> Iterator[ir.Statement | Run]:
        for can_move, group in groupby(block, _can_move):
            run = list(group)
            if can_move and len(run) >= LONG_RUN:
                blocks = [run[k : k + PART] for k in range(0, len(run), PART)]
                yield Run([Part(x, *self._border(x)) for x in blocks], *self._border(run))
            else:
                yield from run

    def _border(self, block: Block) -> tuple[list[Variable], list[Scalar]]:
        if not self._everywhere:
            self._everywhere = _mentions(s for _, s in self._program.walk())
            results = (x for function in self._program.functions for x in function.results)
            self._everywhere.update(x for x in results if isinstance(x, Scalar))
        inside = _mentions(block)
        declared = (x for statement in block for x in statement.declared())
        return free_variables(block), [x for x in declared if self._everywhere[x] > inside[x]]
