"""Rewriting a graph before it is lowered: expanding, inlining and dropping dead results."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.activations import Stored
from neuralode.compiler.graph.pruning import prune
from neuralode.compiler.graph.vectorising import vectorised
from neuralode.tracing.ir import Graph, Op, Value, Var, type_of
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.primitives.custom import CUSTOM, primal_graph
from neuralode.tracing.primitives.refs import REF_ADD, Ref
from neuralode.tracing.primitives.reports import bind_reporting
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, has_effect, interpret, rebind, stage_closed

INLINED_OPERATIONS = 40
LONG_PROGRAM = 1000  # operations outside any loop, far more than those around a solve
FEW_ROWS, LONG_TABLE = 8, 16  # a shorter table is added whole, in vectors or registers
_VIEWS = ("broadcast", "constant", "reshape", "slice", "transpose")  # these cost nothing to repeat


def _is_small(graph: Graph) -> bool:
    """Whether a call costs more than the copies of its body would."""
    return len(graph.ops) <= INLINED_OPERATIONS and not any(
        op.primitive.multiple or op.primitive.name in ("contract", "convolve", "fft")
        for op in graph.ops
    )


@lru_cache(maxsize=256)
def simplify(graph: Graph, serial: bool = False) -> Graph:
    """`graph` without custom operations or small calls. With `serial`, maps become loops."""
    staged = stage_closed(lambda *args: _rewrite(graph, args, serial), graph.input_types)
    return _without_dead_rows(staged)


def _rewrite(graph: Graph, args: Sequence[Value], serial: bool) -> list[Value]:
    return interpret(graph, args, partial(_rewrite_operation, serial=serial))


def _rewrite_operation(op: Op, args: list[Value], serial: bool) -> list[Value]:
    primitive, params = op.primitive, op.params
    if primitive is CUSTOM:
        return _rewrite(primal_graph(params["rule"], tuple(map(type_of, args))), args, serial)
    if primitive.name in ("stop_gradient", "seam"):
        return args
    if primitive is REF_ADD and len(args) == 2 and _added_by_rows(*args):
        return []
    if primitive is control.MAP:
        body, shared = _hoisted(simplify(params["body"], True), args[: params["shared"]])
        apply = _map_as_loop if serial else control.bind_map
        return apply(body, shared, args[params["shared"] :], params["summed"])
    if primitive is control.CALL:
        callee = simplify(params["graph"], True)
        if _is_small(callee) or any(inner.primitive is control.REPORT for inner in callee.ops):
            return _rewrite(callee, args, serial)
    params = {k: simplify(v, True) if isinstance(v, Graph) else v for k, v in params.items()}
    if primitive in (control.WHILE, control.COND):
        return bind_reporting(primitive, args, params)
    result = bind(primitive, *args, **params)
    return result if primitive.multiple else [result]


def _added_by_rows(ref: Value, term: Value) -> bool:
    """Add a `term` that is zero but for a few rows to those rows alone, if it is one.

    The cotangent of one entry of a table would otherwise cost as much as the table.
    """
    op = term.op if type(term) is Var else None
    if op is None or op.primitive is not arrays.SCATTER_ADD:
        return False
    updates, index = map(Tracer, op.args)
    if index.size > FEW_ROWS or len(Tracer(term)) < LONG_TABLE * index.size:
        return False
    for k in np.ndindex(index.shape):
        Ref(ref).add(updates[k], index[k])
    return True


def _hoisted(body: Graph, shared: list[Value]) -> tuple[Graph, list[Value]]:
    """A map's body and shared operands, once what all members would compute alike is done.

    A GPU member would otherwise hold a copy of its own, in scarce shared memory.
    """
    known, computed, rest = dict(zip(body.inputs, shared)), [], []
    for op in body.ops:
        name, primitive = op.primitive.name, op.primitive
        pure = not (primitive.structural or primitive.multiple or name == "checked")
        if pure and all(x in known for x in op.args if type(x) is Var):
            operands = [known[x] if type(x) is Var else x for x in op.args]
            known[op.outs[0]] = bind(primitive, *operands, **op.params)
            if name not in _VIEWS:
                computed.append(op.outs[0])
                continue
        rest.append(op)
    body = _without_dead_rows(Graph(body.inputs, rest, body.outputs))
    used = {x for op in body.ops for x in op.args if type(x) is Var}
    used.update(x for x in body.outputs if type(x) is Var)
    passed = [x for x in computed if x in used]
    return Graph(passed + body.inputs, body.ops, body.outputs), [known[x] for x in passed] + shared


def _map_as_loop(body: Graph, shared: list[Value], mapped: list[Value], summed: int) -> list[Value]:
    """For a simplified `body`. Rewriting that again could leave new reports inside the loop."""
    body, reports = control.without_reports(body)
    members, split = mapped[0].shape[0], len(body.outputs) - summed
    stacked = [Ref.new((members, *t.shape), t.dtype) for t in body.output_types[:split]]
    totals = [Ref.new(t.shape, t.dtype) for t in body.output_types[split:]]

    def one_member(member: Tracer, _: Any) -> None:
        index = member.astype(np.int64).value
        results = interpret(body, [*shared, *[arrays.gather(x, index) for x in mapped]])
        for ref, result in zip(stacked, results):
            ref.write(Tracer(result), member)
        for ref, result in zip(totals, results[split:]):
            ref.add(Tracer(result))

    control.for_loop(0, members, one_member)
    return control.reported(reports, [ref.read().value for ref in stacked + totals])


def with_maps_as_loops(graph: Graph, chosen: Callable[[Graph, int], bool]) -> Graph:
    """A simplified `graph` with a loop for each map that is `chosen` by its body and members."""

    def is_chosen(op: Op) -> bool:
        return op.primitive is control.MAP and chosen(op.params["body"], op.args[-1].shape[0])

    def apply(op: Op, args: list[Value]) -> list[Value]:
        if not is_chosen(op):
            return rebind(op, args)
        shared = op.params["shared"]
        return _map_as_loop(op.params["body"], args[:shared], args[shared:], op.params["summed"])

    if not any(map(is_chosen, graph.ops)):
        return graph
    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)


def _without_dead_rows(graph: Graph) -> Graph:
    """`graph` with each map computing only the results that are used."""
    live = {value for value in graph.outputs if type(value) is Var}
    ops = []
    for op in reversed(graph.ops):
        if not has_effect(op) and live.isdisjoint(op.outs):
            continue
        if op.primitive is control.MAP and not live.issuperset(op.outs):
            used, body = [out in live for out in op.outs], op.params["body"]
            kept = [value for value, needed in zip(body.outputs, used) if needed]
            params = op.params | {
                "body": _without_dead_rows(Graph(body.inputs, body.ops, kept)),
                "summed": sum(used[len(used) - op.params["summed"] :]),
            }
            op = Op(op.primitive, op.args, params, [out for out in op.outs if out in live])
        ops.append(op)
        live.update(arg for arg in op.args if type(arg) is Var)
    return Graph(graph.inputs, ops[::-1], graph.outputs)


class Lowerable(NamedTuple):
    """A graph that gives whether any report fired, what each was given, then its own results."""

    graph: Graph
    reports: list[tuple[Any, int]]  # each one's handler, and how many values it is given

    @property
    def reported(self) -> int:
        return sum(count for _, count in self.reports)


def prepare(graph: Graph, stored: Stored = Stored.ALL) -> Lowerable:
    body, reports = control.without_reports(prune(simplify(graph), stored))

    def flagged(*args: Value) -> list[Value]:
        short, given, _ = vectorised(body, list(args), LONG_PROGRAM)
        results, failed, position = interpret(short, given), Tracer(np.False_), 0
        for _, count in reports:
            failed, position = failed | Tracer(results[position]).any(), position + count
        return [failed.astype(np.int32).value, *results]

    return Lowerable(stage_closed(flagged, body.input_types), reports)
