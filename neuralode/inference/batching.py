"""One compiled model for many experiments.

The model is traced for each with its own set-up and times, so that it means what it does in plain
Python. Where the graphs differ in their numbers alone, one of them is mapped over those numbers.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np

from neuralode.control.bodies import UNTRACED, trace_once, traced_or_called
from neuralode.inference.padding import is_extended, is_same, leading
from neuralode.tracing import memory, tnp
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.branching import Traced
from neuralode.tracing.ir import Graph, Op, Shape, Value, Var
from neuralode.tracing.packing import unpack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import bind_map
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current, interpret, rebind
from neuralode.tracing.trees import Tree

Predict = Callable[[int, np.ndarray], Tracer]  # of an experiment's number, and times
FREE_ROWS, MOST_PADDING = 1024, 8  # beyond so many rows, padding multiplies them by at most this


class Predictions(NamedTuple):
    """All of them in one vector, and for each experiment an array of the places of its own."""

    vector: Tracer
    places: list[np.ndarray]


class _Remembers(Exception):
    """The model stores something, which may be traced and meant for the next experiment."""


class _Tracings:
    def __init__(self, predict: Predict) -> None:
        self.predict = predict
        self.views: dict[Hashable, Value] = {}

    def of(self, number: int, times: np.ndarray, checks: bool) -> Traced:
        def trace(start: Callable[[], None]) -> Traced:
            return trace_once(lambda: self.predict(number, times), (), start, hoist=True)

        traced, calls = memory.watched(trace, checks)
        if calls.changes:
            memory.undo(calls.changes)
            raise _Remembers
        return self._without_views(traced)

    def _without_views(self, traced: Traced) -> Traced:
        """With `p[k]` taken outside the graph, which is then the same for each `k`."""
        graph = traced.graph
        known, ops = dict(zip(graph.inputs, traced.captured)), []
        for op in graph.ops:
            source = op.args[0] if op.primitive in (arrays.SLICE, arrays.RESHAPE) else None
            if type(source) is Var and type(value := known.get(source)) is Var:
                key = value, op.primitive, *op.params.values()
                if key not in self.views:
                    self.views[key] = rebind(op, [value])[0]
                known[op.outs[0]] = self.views[key]
            else:
                ops.append(op)
        operands = [x for op in ops for x in op.args] + graph.outputs
        used = list(dict.fromkeys(x for x in operands if type(x) is Var and x in known))
        inputs = {x: Var(None, x.type) for x in used}
        ops = [
            Op(op.primitive, [_renamed(x, inputs) for x in op.args], op.params, op.outs)
            for op in ops
        ]
        outputs = [_renamed(x, inputs) for x in graph.outputs]
        return Traced(
            Graph([*inputs.values()], ops, outputs), [known[x] for x in used], traced.result
        )

    def padded(self, number: int, times: np.ndarray, rows: int, own: Traced) -> Traced:
        """With the last time repeated up to so many `rows`, if that provably changes nothing."""
        with suppress(Exception), silenced():  # the model need not be defined there
            long = self.of(number, np.pad(times, (0, rows - len(times)), "edge"), checks=False)
            if is_extended(own, long):
                return long
        return own


def _renamed(x: Value, names: dict[Var, Var]) -> Value:
    return names.get(x, x) if type(x) is Var else x


def _traced(predict: Predict, times: Sequence[np.ndarray]) -> list[tuple[Traced, Shape]]:
    """For each experiment a graph, and the shape of the block of its result that counts."""
    tracings, found = _Tracings(predict), []
    lengths = {len(x) for x in times if x.ndim == 1}
    for number, own in enumerate(times):
        traced = tracings.of(number, own, checks=True)
        shape = traced.graph.output_types[0].shape
        most = max(FREE_ROWS, MOST_PADDING * len(own))
        if own.ndim == 1 and (rows := max(n for n in lengths if n <= most)) > len(own):
            traced = tracings.padded(number, own, rows, traced)
        found.append((traced, shape))
    return found


def _mapped(group: Sequence[Traced]) -> Tracer:
    """The stacked results of equal graphs."""
    graph, columns = group[0].graph, list(zip(*[x.captured for x in group]))
    is_shared = [all(is_same(x, column[0]) for x in column) for column in columns]
    if all(is_shared):
        result = unpack(group[0].result, interpret(graph, group[0].captured))
        return tnp.broadcast_to(result, (len(group), *result.shape))
    order = sorted(range(len(columns)), key=lambda k: not is_shared[k])
    shared = [columns[k][0] for k in order if is_shared[k]]
    own = [tnp.stack([Tracer(x) for x in columns[k]]).value for k in order if not is_shared[k]]
    body = Graph([graph.inputs[k] for k in order], graph.ops, graph.outputs)
    return unpack(group[0].result, bind_map(body, shared, own, 0))


def _joined(blocks: Sequence[Tracer], owners: Sequence[dict[int, Shape]]) -> Predictions:
    """Each block has a row for each of its owners, of which a leading part of some shape counts."""
    places, start = {}, 0
    for block, shapes in zip(blocks, owners):
        rows = start + np.arange(block.size).reshape(block.shape)
        places.update({k: row[leading(shape)] for row, (k, shape) in zip(rows, shapes.items())})
        start += block.size
    vector = tnp.concatenate([block.reshape(-1) for block in blocks])
    return Predictions(vector, [places[k] for k in sorted(places)])


def predictions(predict: Predict, p: Tree, times: Sequence[np.ndarray]) -> Predictions:
    """`predict` of each experiment at `p`. In compiled code, those of one form share a program."""

    def alone(number: int) -> Tracer:
        return predict(number, times[number]).__copy__()[None]

    def in_turn() -> Predictions:
        blocks = list(map(alone, range(len(times))))
        return _joined(blocks, [{k: block.shape[1:]} for k, block in enumerate(blocks)])

    def in_groups() -> Tree:
        traced: list[tuple[Traced, Shape]] = []
        if current().staging and len(times) > 1:
            with suppress(Exception):  # any that is the model's own comes again when it is called
                traced = _traced(predict, times)
        groups: dict[Hashable, dict[int, Shape]] = {}
        for number, ((graph, _, layout), shape) in enumerate(traced):
            groups.setdefault((graph, layout), {})[number] = shape
        if len(groups) == len(traced):
            return UNTRACED
        blocks = [
            _mapped([traced[k][0] for k in group]) if len(group) > 1 else alone(*group)
            for group in groups.values()
        ]
        return _joined(blocks, list(groups.values()))

    return cast(Predictions, traced_or_called(p, in_groups, in_turn))
