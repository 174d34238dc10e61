"""Many small arrays of theta as one, since a solve has code and an accumulator for each."""

from collections import defaultdict
from functools import lru_cache

from neuralode.problems.values import is_watched
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph, Op, Type, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer

FEWEST, LARGEST = 32, 256  # arrays in a bundle, and elements in each

_Bundles = tuple[tuple[int, ...], ...]


def bundled(graph: Graph, theta: list[Tracer]) -> tuple[Graph, list[Tracer]]:
    """The graph of (*theta, ...), which now starts by undoing the bundles, and its new theta.

    Constants stay apart, since their contents tell of kinks and of sparsity.
    """
    alike = defaultdict(list)
    for k, x in enumerate(theta):
        if x.dtype.kind == "f" and 0 < x.size <= LARGEST and not x.is_constant:
            alike[x.dtype, is_watched(x)].append(k)
    bundles = tuple(tuple(own) for own in alike.values() if len(own) >= FEWEST)
    if not bundles:
        return graph, theta
    taken = {k for own in bundles for k in own}
    joined = [tnp.concatenate([theta[k].reshape(-1) for k in own]) for own in bundles]
    return _unbundling(graph, bundles), joined + [x for k, x in enumerate(theta) if k not in taken]


@lru_cache(maxsize=64)
def _unbundling(graph: Graph, bundles: _Bundles) -> Graph:
    inputs, ops = [], []
    for own in bundles:
        leaves, start = [graph.inputs[k] for k in own], 0
        inputs.append(Var(None, Type((sum(x.type.size for x in leaves),), leaves[0].dtype)))
        for x in leaves:
            flat = Var(None, Type((x.type.size,), x.dtype))
            window = {"window": ((start, 1),), "shape": flat.shape}
            ops.append(Op(arrays.SLICE, inputs[-1:], window, [flat]))
            ops.append(Op(arrays.RESHAPE, [flat], {"shape": x.shape}, [x]))
            start += x.type.size
    taken = {k for own in bundles for k in own}
    inputs += [x for k, x in enumerate(graph.inputs) if k not in taken]
    return Graph(inputs, ops + graph.ops, graph.outputs)
