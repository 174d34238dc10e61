"""Replacing convolutions and transforms by simpler operations, where no tuned form would pay."""

from collections.abc import Callable
from functools import lru_cache

from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.primitives.composites import EXPANSIONS
from neuralode.tracing.traces import bind, stage_closed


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

    def expanded(*args: Value) -> list[Value]:
        values = dict(zip(graph.inputs, args))
        for op in graph.ops:
            operands = [values[x] if type(x) is Var else x for x in op.args]
            inner = nothing if op.primitive is control.MAP and not in_maps else stays_whole
            params = {
                k: expand(v, inner, in_maps) if type(v) is Graph else v
                for k, v in op.params.items()
            }
            if op.primitive in EXPANSIONS and not stays_whole(op):
                result = EXPANSIONS[op.primitive](*operands, **params)
            else:
                result = bind(op.primitive, *operands, **params)
            values.update(zip(op.outs, result if op.primitive.multiple else [result]))
        return [values[x] if type(x) is Var else x for x in graph.outputs]

    return _without_round_trips(stage_closed(expanded, graph.input_types))


def _without_round_trips(graph: Graph) -> Graph:
    """A transform's complex numbers are interleaved, which its expansion at once undoes."""

    def shortened(*args: Value) -> list[Value]:
        values, placed = dict(zip(graph.inputs, args)), {}
        for op in graph.ops:
            operands = [values[x] if type(x) is Var else x for x in op.args]
            result = None
            if op.primitive is arrays.SLICE:
                result = placed.get((op.args[0], op.params["window"], op.params["shape"]))
            if result is None:
                result = bind(op.primitive, *operands, **op.params)
            if op.primitive is arrays.PLACE and op.params["mode"] == "tile":
                for piece, window in zip(operands, op.params["windows"]):
                    placed[op.outs[0], window, piece.shape] = piece
            values.update(zip(op.outs, result if op.primitive.multiple else [result]))
        return [values[x] if type(x) is Var else x for x in graph.outputs]

    return stage_closed(shortened, graph.input_types)
