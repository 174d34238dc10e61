"""From a loop program to the sources of its kernels, and the graph that launches them."""

from bisect import bisect_left
from collections.abc import Iterable

from neuralode.compiler.kernels import grouping, writing
from neuralode.compiler.kernels.shapes import Abilities
from neuralode.compiler.kernels.steps import (
    Action,
    Argument,
    Conditional,
    DenseCall,
    Fourier,
    Launch,
    Node,
)
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.elements import Buffer, Expr, Load
from neuralode.compiler.loops.ir import Block, Statement
from neuralode.compiler.loops.memory import Memory, Needs, allocate

Span = tuple[str, int, int]  # a space, and a range in it


def plan(program: ir.Program, gpu: Abilities) -> tuple[list[str], list[Node], Memory]:
    grouping.into_kernels(program.main)
    main = allocate(program)[program.main.team]
    planner = _Planner(gpu)
    nodes = planner.nodes(program.main.body)[0]
    return list(planner.sources), nodes, Memory(main, planner.member)


def _argument(buffer: Buffer) -> Argument:
    return buffer.space, buffer.offset


def _spans(accesses: Iterable[Expr]) -> set[Span]:
    buffers = {x.buffer for x in accesses if isinstance(x, Load) and x.buffer.is_passed}
    return {(x.space, x.offset, x.offset + (1 if x.space == "io" else x.nbytes)) for x in buffers}


class _Planner:
    def __init__(self, gpu: Abilities) -> None:
        self.gpu, self.member = gpu, Needs()
        self.sources: dict[str, int] = {}

    def nodes(self, block: Block) -> tuple[list[Node], set[Span], set[Span]]:
        """The nodes of a block, and all that they read and write."""
        actions, reads, writes = [], [], []
        for statement in block:
            read, written = _spans(ir.reads(statement)), _spans(statement.targets())
            actions.append(self._action(statement, read, written))
            reads.append(read)
            writes.append(written)
        nodes = list(map(Node, actions, _dependences(reads, writes)))
        return nodes, set().union(*reads), set().union(*writes)

    def _action(self, statement: Statement, read: set[Span], written: set[Span]) -> Action:
        if isinstance(statement, (ir.While, ir.If)):
            bodies: list[list[Node]] = []
            for block in statement.blocks():
                nodes, inner_read, inner_written = self.nodes(block)
                bodies.append(nodes)
                read |= inner_read
                written |= inner_written
            assert isinstance(statement.flag, Load)
            flag, repeats = _argument(statement.flag.buffer), isinstance(statement, ir.While)
            return Conditional(flag, repeats, bodies[0], [] if repeats else bodies[1])
        if isinstance(statement, ir.Transform):
            written.add(("library", 0, 1))  # a plan has one work area
            source, target = (_argument(x.buffer) for x in (statement.source, statement.written[0]))
            form = list(statement.lengths), statement.inverse, statement.real, statement.batch
            return Fourier(source, target, *form, statement.source.dtype.name)
        if isinstance(statement, ir.LapackCall):
            written.add(("library", 0, 1))
            arrays, dtype = (
                [_argument(x.buffer) for x in statement.arrays],
                statement.arrays[0].dtype,
            )
            return DenseCall(statement.name, dtype.name, statement.numbers, arrays)
        assert isinstance(statement, (grouping.Kernel, ir.Routine))
        text = writing.write(statement, self.gpu)
        arguments = [_argument(x) if isinstance(x, Buffer) else ("number", x) for x in text.takes]
        has_scratch = bool(text.scratch.frame or text.scratch.heap)
        if has_scratch:
            written.add(("scratch", 0, 1))
            self.member.frame = max(self.member.frame, text.scratch.frame)
            self.member.heap = max(self.member.heap, text.scratch.heap)
        number = self.sources.setdefault(text.source, len(self.sources))
        return Launch(number, text.blocks, text.threads, text.fast, arguments, has_scratch)


def _dependences(reads: list[set[Span]], writes: list[set[Span]]) -> list[list[int]]:
    """For each node, the earlier ones that it conflicts with, less those that others imply."""
    spans = set().union(*reads, *writes)
    edges = sorted({(space, at) for space, *ends in spans for at in ends})

    def bits(own: set[Span]) -> int:
        total = 0
        for space, *ends in own:
            start, stop = (bisect_left(edges, (space, at)) for at in ends)
            total |= (1 << stop) - (1 << start)
        return total

    read, written = list(map(bits, reads)), list(map(bits, writes))
    result: list[list[int]] = []
    ancestors: list[int] = []
    for k in range(len(read)):
        after, known = [], 0
        for j in reversed(range(k)):
            if not known >> j & 1 and (written[j] & (read[k] | written[k]) or read[j] & written[k]):
                after.append(j)
                known |= ancestors[j] | 1 << j
        result.append(after)
        ancestors.append(known)
    return result
