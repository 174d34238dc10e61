"""The values inside a graph that are cheaper to store than to compute again for a derivative."""

from collections import Counter
from functools import lru_cache
from math import prod
from typing import NamedTuple

from neuralode.tracing import numpy_api  # noqa: F401 (it defines tanh and exp)
from neuralode.tracing.ir import Graph, Op, Primitive, Type, Var
from neuralode.tracing.primitives.elementwise import PARTIALS, define

LEAST_TERMS = 96  # in each sum: with fewer, memory is slower than arithmetic
LEAST_WORK = 2**21
LEAST_TRANSFORM = 2**14


def _stored(name: str) -> Primitive:
    """Of (x, stored), where `stored` is the function `name` of x. Derivatives go to x."""
    slope = PARTIALS.get(name, (1,))[0]
    partial = (lambda out, x, _: slope(out, x)) if callable(slope) else slope
    return define(f"stored_{name}", partial, None, host=lambda x, y: y, device=lambda xp, x, y: y)


# The derivatives of these need their results alone. The compiler takes the second operand of each,
# or if memory is short applies the primitive that it stands for to the first.
_STORED = {name: _stored(name) for name in ("value", "tanh", "exp")}
STANDS_FOR = {stored: Primitive.registry.get(name) for name, stored in _STORED.items()}


class Activations(NamedTuple):
    types: list[Type]
    recording: Graph  # returns them after its own results
    replaying: Graph  # takes them after its own inputs


def _is_costly(op: Op) -> bool:
    name, shapes = op.primitive.name, [x.shape for x in (*op.args, *op.outs)]
    if not op.outs or op.outs[0].dtype.kind != "f":
        return False
    if name == "fft":
        return prod(shapes[-1]) >= LEAST_TRANSFORM
    if name == "contract":
        labels = op.params["labels"]
        work = prod(dict(zip(labels[0] + labels[1], shapes[0] + shapes[1])).values())
    elif name == "reduce" and op.params["kind"] == "sum":
        work = prod(shapes[0])
    elif name == "convolve":
        work = prod(op.params["stencil"].y[:-1]) * prod(op.params["stencil"].w)
    else:
        return False
    return work >= max(LEAST_WORK, LEAST_TERMS * prod(shapes[-1]))


@lru_cache(maxsize=256)
def activations_of(graph: Graph) -> Activations:
    """The results of its large sums, products and transforms, as late as derivatives allow."""
    operands = [x for op in graph.ops for x in op.args] + graph.outputs
    uses = Counter(x for x in operands if type(x) is Var)
    kept: dict[Var, Var] = {}  # each with the input that will stand for it
    for op in graph.ops:
        continues = op.primitive.name in ("add", "subtract", *_STORED) and [
            x for x in op.args if type(x) is Var and x in kept and uses[x] == 1
        ]
        if _is_costly(op) or (continues and continues[0].type == op.outs[0].type):
            for x in continues or ():
                del kept[x]
            kept[op.outs[0]] = Var(None, op.outs[0].type)
    ops = []
    for op in graph.ops:
        if op.outs and (out := op.outs[0]) in kept:
            name, operand = op.primitive.name, op.args[0]
            if name not in _STORED:
                name, operand = "value", Var(None, out.type)
                ops.append(Op(op.primitive, op.args, op.params, [operand]))
            op = Op(_STORED[name], [operand, kept[out]], {}, [out])
        ops.append(op)
    return Activations(
        [x.type for x in kept],
        Graph(graph.inputs, graph.ops, [*graph.outputs, *kept]),
        Graph([*graph.inputs, *kept.values()], ops, graph.outputs),
    )
