"""Loops, branches, calls and maps. Each runs at once on values, and is recorded while staging."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from neuralode.tracing import tnp, trees
from neuralode.tracing.branching import path_condition
from neuralode.tracing.decisions import Explorer
from neuralode.tracing.ir import BOOL, Graph, Primitive, Type, Value, type_of
from neuralode.tracing.packing import Layout, Slot, pack, unpack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Operand, Tracer, implements, lift
from neuralode.tracing.traces import Stage, bind, concrete, current, interpret, on_host, stage
from neuralode.work import count_eager_turn

Tree = trees.Tree
T = TypeVar("T")
Stacked = TypeVar("Stacked")
Summed = TypeVar("Summed")
Reports = list[tuple[Callable[..., None], int]]  # the handler of each, and its count of values


def _accepts(graph: Graph, types: Sequence[Type]) -> list[Type]:
    if list(types) != graph.input_types:
        raise TypeError(f"A graph that takes {graph.input_types} was given {list(types)}.")
    return graph.output_types


def _while_type(*types: Type, body: Graph) -> list[Type]:
    state = _accepts(body, types)
    if state != list(types[-len(state) :]) or state[0] != Type((), BOOL):
        raise TypeError(f"A loop turns {list(types[-len(state) :])} into {state}.")
    return state


def _while(*args: Value, body: Graph) -> list[Value]:
    count = len(body.outputs)
    fixed, state = args[:-count], list(args[-count:])
    while concrete(state[0]):
        count_eager_turn()
        state = interpret(body, [*fixed, *state])
    return state


def _cond_type(flag: Type, *types: Type, then: Graph, otherwise: Graph) -> list[Type]:
    count = len(then.inputs)
    if _accepts(then, types[:count]) != _accepts(otherwise, types[count:]):
        raise TypeError(f"Branches return {then.output_types} and {otherwise.output_types}.")
    return then.output_types


def _cond(flag: Value, *args: Value, then: Graph, otherwise: Graph) -> list[Value]:
    count = len(then.inputs)
    return interpret(then, args[:count]) if concrete(flag) else interpret(otherwise, args[count:])


def _map_type(*types: Type, body: Graph, shared: int, summed: int) -> list[Type]:
    rows = [Type(t.shape[1:], t.dtype) for t in types[shared:]]
    results = _accepts(body, [*types[:shared], *rows])
    members, split = types[shared].shape[0], len(results) - summed
    return [Type((members, *t.shape), t.dtype) for t in results[:split]] + results[split:]


def _map(*args: Value, body: Graph, shared: int, summed: int) -> list[Value]:
    results = [
        interpret(body, [*args[:shared], *[Tracer(x)[i].value for x in args[shared:]]])
        for i in range(args[shared].shape[0])
    ]
    return _combine(results, summed)


def _combine(results: list[list[Value]], summed: int) -> list[Value]:
    stacks = [tnp.stack([Tracer(x) for x in column]) for column in zip(*results)]
    split = len(stacks) - summed
    return [(x if k < split else x.sum(axis=0)).value for k, x in enumerate(stacks)]


def _report(failed: Value, *values: Value, handler: Callable[..., None]) -> list[Value]:
    flags = on_host(failed)
    if flags.any():
        first = np.unravel_index(flags.argmax(), flags.shape)  # () unless it came out of a map
        found: list[Any] = [concrete(value) for value in values]
        handler(*[x[first] if first else x for x in found])
    return []


def _structural(
    name: str, infer: Callable[..., list[Type]], evaluate: Callable[..., list[Value]]
) -> Primitive:
    return Primitive(name, infer, evaluate, multiple=True, structural=True)


# while(*fixed, flag, *state) repeats `body`, which returns the next flag and state.
WHILE = _structural("while", _while_type, _while)
# cond(flag, *arguments of then, *arguments of otherwise)
COND = _structural("cond", _cond_type, _cond)
CALL = _structural(
    "call", lambda *types, graph: _accepts(graph, types), lambda *a, graph: interpret(graph, a)
)
# map(*shared, *mapped) applies `body` to each row, stacking results and adding the last `summed`.
MAP = _structural("map", _map_type, _map)
REPORT = _structural("report", lambda *types, handler: [], _report)


def _conform(tree: Tree, layout: Layout, like: Sequence[Value], what: str) -> list[Value]:
    """The values of `tree`, weak ones cast, or an error that names the leaf that differs."""
    values: list[Value] = []
    for position, leaf in enumerate(trees.leaves_like(layout.structure, tree)):
        if type(layout.slots[position]) is not Slot:
            continue
        tracer = lift(leaf)
        for part in tracer.parts:
            expected = type_of(like[len(values)])
            values.append(arrays.cast(part, expected.dtype) if tracer.weak else part)
            if type_of(values[-1]) != expected:
                path = trees.paths(layout.structure)[position]
                raise TypeError(f"{what}{path} changes from {expected} to {type_of(part)}.")
    return values


def _flag(condition: Operand) -> Value:
    return arrays.reshape(arrays.cast(lift(condition).value, BOOL), ())


def while_loop(condition: Callable[[T], Operand], body: Callable[[T], T], state: T) -> T:
    """Replace `state` by `body(state)` while `condition(state)` holds.

    Each leaf keeps its first shape, dtype and weakness.
    """
    initial, layout = pack(state)

    def advance(_: Value, *values: Value) -> list[Value]:
        new = _conform(body(unpack(layout, values)), layout, initial, "The loop's state")
        return [_flag(condition(unpack(layout, new))), *new]

    values = [_flag(condition(unpack(layout, initial))), *initial]
    if current().staging:
        graph, captured = stage(advance, [type_of(x) for x in values])
        values = bind(WHILE, *captured, *values, body=graph)
    else:
        while concrete(values[0]):
            count_eager_turn()
            values = advance(*values)
    return unpack(layout, values[1:])


def for_loop(
    start: Operand,
    stop: Operand,
    body: Callable[[Tracer, T], T],
    state: T = None,  # type: ignore[assignment]
) -> T:
    """Replace `state` by `body(i, state)` for each `i` in `range(start, stop)`."""
    return while_loop(
        lambda s: s[0] < stop,
        lambda s: (s[0] + 1, body(s[0], s[1])),
        (lift(start).astype(np.int32), state),
    )[1]


def cond(condition: Operand, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`then()` or `otherwise()`, whose results must agree in structure, shapes and dtypes."""
    flag = _flag(condition)
    if concrete(flag) is not None:
        values, layout = pack(then() if concrete(flag) else otherwise())
        return unpack(layout, values)
    packed: list[Any] = []

    def first() -> list[Value]:
        packed.extend(pack(then()))
        return packed[0]

    yes, for_yes = stage(first, [])
    like, layout = packed
    no, for_no = stage(lambda: _conform(otherwise(), layout, like, "The branches' result"), [])
    return unpack(layout, bind(COND, flag, *for_yes, *for_no, then=yes, otherwise=no))


def call(graph: Graph, *args: Value) -> list[Value]:
    """Apply `graph` to values. However often it is called, it is compiled once."""
    return bind(CALL, *args, graph=graph)


def map_rows(function: Callable[..., tuple[Stacked, Summed]], rows: Tree) -> tuple[Stacked, Summed]:
    """Apply `function` to each row of a tree, independently and perhaps in parallel.

    It returns two trees: the first is stacked over the rows, and the second summed.
    """
    mapped, layout = pack(rows)
    found: list[Any] = []

    def body(*values: Value) -> list[Value]:
        stacked, summed = function(unpack(layout, values))
        flat, result = pack((stacked, summed))
        found[:] = result, len(pack(summed)[0])
        return flat

    if not current().staging:
        members = range(mapped[0].shape[0])
        results = [body(*[Tracer(x)[i].value for x in mapped]) for i in members]
        return unpack(found[0], _combine(results, found[1]))
    graph, captured = stage(body, [Type(x.shape[1:], x.dtype) for x in mapped])
    return unpack(found[0], bind_map(graph, captured, mapped, found[1]))


def bind_map(
    body: Graph, shared: Sequence[Value], mapped: Sequence[Value], summed: int
) -> list[Value]:
    """Apply `MAP`, moving the reports of `body` outside it."""
    body, reports = without_reports(body)
    results = bind(MAP, *shared, *mapped, body=body, shared=len(shared), summed=summed)
    return reported(reports, results)


def reported(reports: Reports, results: list[Value]) -> list[Value]:
    """Make the `reports` of the first results, and return the rest."""
    for handler, count in reports:
        bind(REPORT, *results[:count], handler=handler)
        results = results[count:]
    return results


def without_reports(graph: Graph) -> tuple[Graph, Reports]:
    """A graph that returns what its reports were given, first; and those reports."""
    reports = [op for op in graph.ops if op.primitive is REPORT]
    if not reports:
        return graph, []
    ops = [op for op in graph.ops if op.primitive is not REPORT]
    outputs = [value for op in reports for value in op.args] + graph.outputs
    return Graph(graph.inputs, ops, outputs), [(r.params["handler"], len(r.args)) for r in reports]


@implements("report")  # for NumPy's functions, which this module imports
def report(failed: Operand, handler: Callable[..., None], *values: Operand) -> None:
    """Call `handler` with the arrays behind `values` if the scalar `failed` is true.

    Compiled code does so when it returns. In a map or a loop, the first row or turn that fails is
    the one handled.
    """
    stage = current()
    while stage.staging and not isinstance(stage, Stage):
        stage = stage.parent
    if isinstance(stage, Explorer):  # it also computes the outcomes of an `if` that do not happen
        failed = Tracer(_flag(failed)) & path_condition()
    bind(REPORT, _flag(failed), *[lift(value).value for value in values], handler=handler)
