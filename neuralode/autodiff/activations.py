"""The values inside a graph that are cheaper to store than to compute again for a derivative."""

from collections import Counter
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple

from neuralode.tracing import numpy_api  # noqa: F401 (it defines tanh and exp)
from neuralode.tracing.ir import Graph, Op, Primitive, Type, Var
from neuralode.tracing.primitives.elementwise import COSTLY, PARTIALS, define

LEAST_TERMS = 96  # in each sum of a large array: with fewer, memory is slower than arithmetic
LEAST_WORK = 2**21
LEAST_TRANSFORM = 2**14
FEWEST_TERMS, FEWEST_ELEMENTS = 8, 6  # of a small array
SMALL_BYTES = 2**17  # of all the small arrays of a graph together


class Stored(IntEnum):
    """Which activations a program stores. It computes the others again."""

    NONE = 0
    LARGE = 1  # those of large sums, products and transforms
    ALL = 2  # also those of small networks


def _stored(name: str, kind: Stored) -> Primitive:
    """Of (x, stored), where `stored` is the function `name` of x. Derivatives go to x."""
    slope = PARTIALS.get(name, (1,))[0]
    partial = (lambda out, x, _: slope(out, x)) if callable(slope) else slope
    name = f"stored_{name}_{kind.name.lower()}"
    return define(name, partial, None, host=lambda x, y: y, device=lambda xp, x, y: y)


# The derivatives of these need their results alone. The compiler takes the second operand of each,
# or else applies the primitive that it stands for to the first.
_BY_RESULT = ("value", "tanh", "exp")
_STORED = {(x, kind): _stored(x, kind) for x in _BY_RESULT for kind in (Stored.LARGE, Stored.ALL)}
STANDS_FOR = {stored: (Primitive.registry.get(x), kind) for (x, kind), stored in _STORED.items()}


class Activations(NamedTuple):
    types: list[Type]
    recording: Graph  # returns them after its own results
    replaying: Graph  # takes them after its own inputs


def _multiplications(op: Op) -> int:
    """Those of a sum or a product, and otherwise none."""
    name, shapes = op.primitive.name, [x.shape for x in op.args]
    if name == "contract":
        labels = op.params["labels"]
        return prod(dict(zip(labels[0] + labels[1], shapes[0] + shapes[1])).values())
    if name == "convolve":
        return prod(op.params["stencil"].y[:-1]) * prod(op.params["stencil"].w)
    return prod(shapes[0]) if name == "reduce" and op.params["kind"] == "sum" else 0


def _is_large(op: Op) -> bool:
    size = op.outs[0].type.size
    if op.primitive.name == "fft":
        return size >= LEAST_TRANSFORM
    return _multiplications(op) >= max(LEAST_WORK, LEAST_TERMS * size)


def _is_dear(op: Op) -> bool:
    size = op.outs[0].type.size
    is_long = op.primitive.name in COSTLY or _multiplications(op) >= FEWEST_TERMS * size
    return is_long and size >= FEWEST_ELEMENTS


def _results(graph: Graph, is_worth_it: Callable[[Op], bool]) -> list[Var]:
    """Those of the chosen operations, as late as derivatives allow."""
    operands = [x for op in graph.ops for x in op.args] + graph.outputs
    uses = Counter(x for x in operands if type(x) is Var)
    kept: dict[Var, bool] = {}  # whether a later value could take its place
    for op in graph.ops:
        if len(op.outs) != 1 or op.outs[0].dtype.kind != "f":
            continue
        continues = op.primitive.name in ("add", "subtract", *_BY_RESULT) and [
            x for x in op.args if type(x) is Var and kept.get(x) and uses[x] == 1
        ]
        if is_worth_it(op) or (continues and continues[0].type == op.outs[0].type):
            for x in continues or ():
                kept.pop(x, None)
            kept[op.outs[0]] = op.primitive.name not in _BY_RESULT
    return list(kept)


@lru_cache(maxsize=256)
def activations_of(graph: Graph) -> Activations:
    """Its large ones, or else its small ones if they stay in the cache."""
    kind, results = Stored.LARGE, _results(graph, _is_large)
    if not results:
        kind, results = Stored.ALL, _results(graph, _is_dear)
        if sum(x.type.size * x.dtype.itemsize for x in results) > SMALL_BYTES:
            results = []
    kept = {x: Var(None, x.type) for x in results}  # each with the input that will stand for it
    ops = []
    for op in graph.ops:
        if op.outs and (out := op.outs[0]) in kept:
            name = op.primitive.name
            if name in _BY_RESULT:
                operand = op.args[0]
            else:
                name, operand = "value", Var(None, out.type)
                ops.append(Op(op.primitive, op.args, op.params, [operand]))
            op = Op(_STORED[name, kind], [operand, kept[out]], {}, [out])
        ops.append(op)
    return Activations(
        [x.type for x in kept],
        Graph(graph.inputs, graph.ops, [*graph.outputs, *kept]),
        Graph([*graph.inputs, *kept.values()], ops, graph.outputs),
    )
