"""A function of each row of a tree, in this process: compiled, the rows fill lanes and threads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from neuralode.autodiff.tape import Tape
from neuralode.parallel.vectorising import can_vectorise, vectorised
from neuralode.tracing.ir import Graph, Type, Value
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.primitives.custom import Rule, Runner
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current, stage
from neuralode.tracing.trees import T

R = TypeVar("R")
_Residuals = tuple[Tape, list[Tracer], list[Tracer]]


class _Mapped(Rule):
    """A map that is compiled whole, even where nothing around it is being staged."""

    def __init__(self, body: Graph, shared: int, runner: Runner) -> None:
        self.body, self.shared, self.key, self.runner = body, shared, (body, shared), runner

    def primal(self, *args: Tracer) -> list[Tracer]:
        values = [x.value for x in args]
        shared, mapped = values[: self.shared], values[self.shared :]
        return list(map(Tracer, control.bind_map(self.body, shared, mapped, 0)))

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Residuals]:
        with Tape() as tape:
            inputs = [tape.watch(x) if wanted else x for x, wanted in zip(args, active)]
            results = self.primal(*inputs)
        return tape.values(results), (tape, inputs, results)

    def backward(
        self, active: Sequence[bool], residuals: _Residuals, cotangents: Sequence[Tracer | None]
    ) -> list[Tracer]:
        tape, inputs, results = residuals
        return tape.pull(results, cotangents, inputs)


def over_rows(function: Callable[[T], R], rows: T, runner: Runner | None) -> R:
    """The stacked results of `function` on each row of a tree, compiled if there is a `runner`."""
    if runner is None or current().staging:
        return control.map_rows(lambda row: (function(row), None), rows)[0]
    mapped, layout = pack(rows)
    layouts = []

    def body(*values: Value) -> list[Value]:
        results, result_layout = pack(function(unpack(layout, values)))
        layouts.append(result_layout)
        return results

    graph, captured = stage(body, [Type(x.shape[1:], x.dtype) for x in mapped], hoist=True)
    return unpack(layouts[0], _compiled(graph, captured, mapped, runner))


def map_graph(
    body: Graph, shared: Sequence[Value], mapped: Sequence[Value], runner: Runner
) -> list[Value]:
    """The stacked results of `body`, which takes the `shared` values and a row of the others."""
    if not mapped[0].shape[0]:
        return [arrays.full((0, *t.shape), 0, t.dtype) for t in body.output_types]
    if can_vectorise(body):
        return vectorised(body, shared, mapped)
    if current().staging:
        return control.bind_map(body, shared, mapped, 0)
    return _compiled(body, shared, mapped, runner)


def _compiled(
    body: Graph, shared: Sequence[Value], mapped: Sequence[Value], runner: Runner
) -> list[Value]:
    return [x.value for x in _Mapped(body, len(shared), runner)(*map(Tracer, [*shared, *mapped]))]
