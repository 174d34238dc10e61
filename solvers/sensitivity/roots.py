"""Roots of zero in `f`, as when a tank is empty, under an adjoint.

Their slope is infinite, and times the zero tangent of an empty tank makes a cotangent NaN. So an
adjoint takes that slope as zero, which is right if the state passes through zero or has no tangent
there. The control of tangents finds any other case, and the gradient is then NaN after all.
"""

from functools import lru_cache

from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret, rebind, stage_closed


def _is_root(op: Op) -> bool:
    if op.primitive.name != "power":
        return op.primitive.name in ("sqrt", "cbrt")
    return type(op.args[1]) is Var or 0 < float(op.args[1]) < 1


@lru_cache(maxsize=256)
def flat_at_zero(graph: Graph) -> Graph | None:
    """`graph` with no slope at the zeros of its roots; `None` if it has no root."""

    def apply(op: Op, operands: list[Value]) -> list[Value]:
        if _is_root(op):
            x, *exponent = map(Tracer, operands)
            is_steep = (x == 0) & (exponent[0] > 0) & (exponent[0] < 1) if exponent else x == 0
            operands = [tnp.where(is_steep, stop_gradient(x), x).value, *operands[1:]]
        return rebind(op, operands)

    if not any(map(_is_root, graph.ops)):
        return None
    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)
