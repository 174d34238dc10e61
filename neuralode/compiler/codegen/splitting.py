"""Cutting long runs of statements into parts, since a long function compiles slowly for its size.

Each part becomes a C function. The variables that cross from one to another lie in a struct.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.elements import CAPACITY, Buffer, Scalar
from neuralode.compiler.loops.ir import Block

LONG_RUN, PART = 400, 64  # statements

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
    declared: set[Variable] = {CAPACITY}
    for statement in ir.statements(block):
        declared.update(x for x in statement.targets() if isinstance(x, Scalar))
        declared.update(statement.declared())
        used.update(dict.fromkeys(_mentioned(statement)))
    return [x for x in used if x not in declared]


def _mentioned(statement: ir.Statement) -> list[Variable]:
    found = (*ir.reads(statement), *statement.targets())
    own = (x if isinstance(x, Scalar) else x.buffer for x in found)
    return [x for x in own if isinstance(x, Scalar) or x.space == "parameter"]


def _can_move(statement: ir.Statement) -> bool:
    return statement.new if isinstance(statement, ir.Assign) else not statement.blocks()


class Splitter:
    def __init__(self, program: ir.Program) -> None:
        self._program = program

    def split(self, block: Block) -> Iterator[ir.Statement | Run]:
        for can_move, group in groupby(block, _can_move):
            run = list(group)
            if can_move and len(run) >= LONG_RUN:
                blocks = [run[k : k + PART] for k in range(0, len(run), PART)]
                yield Run([Part(x, *self._border(x)) for x in blocks], *self._border(run))
            else:
                yield from run

    @cached_property
    def _variables(self) -> dict[ir.Statement, list[Variable]]:
        return {statement: _mentioned(statement) for _, statement in self._program.walk()}

    @cached_property
    def _mentions(self) -> Counter[object]:
        results = (function.results for function in self._program.functions)
        return Counter(chain(*self._variables.values(), *results))

    def _border(self, block: Block) -> tuple[list[Variable], list[Scalar]]:
        """What enters a block of plain statements, and what leaves it."""
        inside = Counter(x for statement in block for x in self._variables[statement])
        declared = dict.fromkeys(x for statement in block for x in statement.declared())
        taken = [x for x in inside if x not in declared and x is not CAPACITY]
        return taken, [x for x in declared if self._mentions[x] > inside[x]]
