"""Replacing composite operations by simpler ones, where no tuned form would pay."""

from collections.abc import Callable
from functools import lru_cache

from neuralode.tracing.ir import Graph, Op, Value
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.primitives.composites import EXPANSIONS
from neuralode.tracing.traces import interpret, rebind, stage_closed


def nothing(op: Op) -> bool:
    return False


@lru_cache(maxsize=256)
def _has_composites(graph: Graph) -> bool:
    return any(
        op.primitive in EXPANSIONS or any(map(_has_composites, op.subgraphs())) for op in graph.ops
    )


@lru_cache(maxsize=256)
def expand(
    graph: Graph, stays_whole: Callable[[Op], bool] = nothing, in_maps: bool = False
) -> Graph:
    """`graph` with expansions in place of composite operations.

    In a map none stays whole, unless `in_maps`.
    """
    if not _has_composites(graph):
        return graph

    def apply(op: Op, operands: list[Value]) -> list[Value]:
        if op.primitive in EXPANSIONS and not stays_whole(op):
            result = EXPANSIONS[op.primitive](*operands, **op.params)
            return result if op.primitive.multiple else [result]
        inner = nothing if op.primitive is control.MAP and not in_maps else stays_whole
        graphs = {k: expand(v, inner, in_maps) for k, v in op.params.items() if type(v) is Graph}
        return rebind(op, operands, **graphs)

    expanded = stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)
    return _without_round_trips(expanded)


def _without_round_trips(graph: Graph) -> Graph:
    """A transform's complex numbers are interleaved, which its expansion at once undoes."""
    placed: dict[object, Value] = {}

    def apply(op: Op, operands: list[Value]) -> list[Value]:
        if op.primitive is arrays.PLACE and op.params["mode"] == "tile":
            for piece, window in zip(operands, op.params["windows"]):
                placed[op.outs[0], window, piece.shape] = piece
        elif op.primitive is arrays.SLICE:
            key = op.args[0], op.params["window"], op.params["shape"]
            if key in placed:
                return [placed[key]]
        return rebind(op, operands)

    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)
