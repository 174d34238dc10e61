"""Roots of zero in `f`, as when a tank is empty, while a solve is differentiated.

Their slope is infinite, and times the zero tangent of an empty tank makes a derivative NaN. So
that slope is taken as zero, which is right if the state passes through zero or has no tangent
there. The control of tangents finds any other case, and the derivative is then NaN after all.
"""

from functools import lru_cache

import numpy as np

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
def flat_at_zero(graph: Graph, below: bool = False) -> Graph | None:
    """`graph` with no slope at the zeros of its roots, and perhaps zero `below`; `None` if it has
    no root."""

    def apply(op: Op, operands: list[Value]) -> list[Value]:
        if _is_root(op):
            x, *exponent = map(Tracer, operands)
            least = float(np.finfo(x.dtype).tiny) ** (2 / 3)  # a second derivative overflows below
            stays = not below or op.primitive.name == "cbrt"
            is_steep = (abs(x) if stays else x) < least
            for n in exponent:
                is_steep = is_steep & (n > 0) & (n < 1)
            edge = stop_gradient(x if stays else tnp.maximum(x, 0.0))
            operands = [tnp.where(is_steep, edge, x).value, *operands[1:]]
        return rebind(op, operands)

    if not any(map(_is_root, graph.ops)):
        return None
    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)
