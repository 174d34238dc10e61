"""The rows of a tree shared out in chunks over an executor, with their derivatives.

A *task* is a function of real arrays, run on chunks of their rows. The derivatives of a task are
tasks again, so any order of differentiation is shared out in the same way. Workers keep nothing
between tasks, and so any of them may be lost.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.forward import Mask, is_float, mask_of, present, spread
from neuralode.autodiff.tape import Tape
from neuralode.parallel.executors import dumps, loads, map_on
from neuralode.parallel.rows import R, over_rows
from neuralode.tracing import tnp, trees
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import Graph, Type, Value
from neuralode.tracing.packing import Layout, pack, unpack
from neuralode.tracing.primitives.custom import Rule, Runner
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret
from neuralode.tracing.trees import T

# Fixed, so that gradients are summed in the same order whatever the number of workers.
MOST_CHUNKS = 64

Arrays = Sequence[Tracer]
Seeds = Sequence[Tracer | None]  # tangents or cotangents
_Function = Callable[[Arrays], tuple[Arrays, Layout | None]]  # gives results, and a note on them


class _Task(NamedTuple):
    function: _Function
    split: Mask  # the arguments that are cut into chunks; the others are shared
    summed: Mask | None = None  # the results that are summed over the chunks, not joined


class _Distributed(Rule):
    """A task, run on chunks of `size` rows."""

    eager = True

    def __init__(self, task: _Task, size: int, executor: Executor) -> None:
        self.task, self.size, self.executor, self.key = task, size, executor, object()

    def primal(self, *args: Tracer) -> list[Tracer]:
        function, split, summed = self.task
        chunks = (
            [x[start : start + self.size] if own else x for x, own in zip(args, split)]
            for start in range(0, len(args[split.index(True)]), self.size)
        )
        results, notes = zip(*map_on(self.executor, function, chunks))
        self.note = notes[0]
        self.summed = summed or (False,) * len(results[0])
        return [
            sum(parts[1:], parts[0]) if is_summed else tnp.concatenate(parts)
            for parts, is_summed in zip(zip(*results), self.summed)
        ]

    def forward(self, active: Mask, *args: Tracer) -> tuple[list[Tracer], Arrays]:
        return self(*args), args

    def backward(self, active: Mask, args: Arrays, cotangents: Seeds) -> Seeds:
        function, split, _ = self.task
        task = _Task(
            partial(_pulled, function, active, mask_of(cotangents)),
            (*split, *[not s for s, c in zip(self.summed, cotangents) if c is not None]),
            tuple(not own for own, wanted in zip(split, active) if wanted),
        )
        found = _Distributed(task, self.size, self.executor)(*args, *present(cotangents))
        return spread(active, found)

    def tangent(self, args: Arrays, tangents: Seeds) -> Seeds:
        function, split, summed = self.task
        active = mask_of(tangents)
        task = _Task(
            partial(_pushed, function, active),
            (*split, *[own for own, moves in zip(split, active) if moves]),
            summed,
        )
        found = _Distributed(task, self.size, self.executor)(*args, *present(tangents))
        return [x if is_float(x.value) else None for x in found]


def _recorded(
    function: _Function, active: Mask, args: Arrays, reverse: bool
) -> tuple[Tape, list[Tracer], list[Tracer]]:
    with Tape(reverse) as tape:
        inputs = [tape.watch(x) if wanted else x for x, wanted in zip(args, active)]
        results = function(inputs)[0]
    return tape, [x for x, wanted in zip(inputs, active) if wanted], list(results)


def _pulled(function: _Function, active: Mask, seeded: Mask, args: Arrays) -> tuple[Arrays, None]:
    tape, inputs, results = _recorded(function, active, args, reverse=True)
    return tape.pull(results, spread(seeded, args[len(active) :]), inputs), None


def _pushed(function: _Function, active: Mask, args: Arrays) -> tuple[Arrays, None]:
    tape, inputs, results = _recorded(function, active, args, reverse=False)
    return tape.push(inputs, list(args[len(active) :]), results), None


def _rows(payload: bytes, shared: int, layout: Layout, args: Arrays) -> tuple[Arrays, Layout]:
    """The task that maps a pickled function over rows. Its note is the layout of the results."""
    values = [x.value for x in args]
    function, runner = loads(payload, values[:shared])
    results, layout = pack(over_rows(function, unpack(layout, values[shared:]), runner))
    return list(map(Tracer, results)), layout


def _replay(graph: Graph, captured: list[Value], layout: Layout, row: trees.Tree) -> trees.Tree:
    return unpack(layout, interpret(graph, [*captured, *pack(row)[0]]))


def spread_rows(
    function: Callable[[T], R],
    rows: T,
    runner: Runner | None,
    executor: Executor,
) -> R:
    """`over_rows`, on the executor's workers. It cannot be staged."""
    mapped, layout = pack(rows)
    each: Callable[[T], object] = function
    if runner is not None:  # traced here, where the user's globals have their present values
        types = [Type(x.shape[1:], x.dtype) for x in mapped]
        each = partial(_replay, *trace_function(function, pack((rows,))[1], types, hoist=True))
    payload, shared = dumps((each, runner))
    count = mapped[0].shape[0]
    size = -(-count // MOST_CHUNKS)
    # The last row fills up the last chunk, so that one program serves them all.
    padded = np.minimum(np.arange(count + -count % size), count - 1)
    split = (False,) * len(shared) + (True,) * len(mapped)
    rule = _Distributed(_Task(partial(_rows, payload, len(shared), layout), split), size, executor)
    results = rule(*map(Tracer, shared), *[Tracer(x)[padded] for x in mapped])
    return unpack(rule.note, [x[:count].value for x in results])
