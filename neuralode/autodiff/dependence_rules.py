"""What each element of a primitive's result depends on, and what is known of its contents."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.dependences import MAX_ENTRIES, Links, Nodes
from neuralode.tracing.ir import Op, Shape
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import FFT
from neuralode.tracing.primitives.elementwise import CHECKED, SELECT, STOP_GRADIENT

_MOVES = (arrays.BROADCAST, arrays.RESHAPE, arrays.TRANSPOSE, arrays.SLICE)


class Facts(NamedTuple):
    """Of one value. Both have the last axis of `Nodes`."""

    nodes: Nodes = None
    known: np.ndarray | None = None  # the contents; or if those are floating, which are not zero


NOTHING = Facts()


def constant(array: np.ndarray | np.generic) -> Facts:
    return Facts(None, np.asarray(array != 0 if array.dtype.kind == "f" else array)[..., None])


def filling(x: np.ndarray, shape: Shape) -> np.ndarray:
    return x if x.shape[:-1] == shape else np.broadcast_to(x, (*shape, x.shape[-1]))


def members_of(facts: Sequence[Facts]) -> int:
    return max((x.shape[-1] for pair in facts for x in pair if x is not None), default=1)


def pooled_whole(links: Links, facts: Sequence[Facts]) -> Nodes:
    """All that any element of these values depends on, for each member."""
    present = [x.nodes for x in facts if x.nodes is not None]
    pools = [links.pooled(x, tuple(range(x.ndim - 1))).reshape(-1) for x in present]
    return reduce(links.union, pools, None)


def where(mask: np.ndarray | None, nodes: Nodes, wanted: bool) -> Nodes:
    """The `nodes` at which a `mask` may be as is `wanted`."""
    return nodes if mask is None or nodes is None else nodes * (mask == wanted)


def contents(op: Op, args: Sequence[Facts]) -> np.ndarray | None:
    primitive, known = op.primitive, [x.known for x in args if x.known is not None]
    if primitive is arrays.CONSTANT:
        return constant(op.params["data"].array).known
    if primitive in (CHECKED, STOP_GRADIENT):
        return args[0].known
    if len(known) < len(args):
        return None
    if primitive in _MOVES:
        return _moved(op, known[0])
    if primitive is arrays.GATHER:
        return _taken(*known)
    if primitive is arrays.PLACE and op.params["mode"] != "add":
        return _placed(None, op, known)
    if primitive.elementwise and all(x.dtype.kind != "f" for x in (*op.args, *op.outs)):
        return np.asarray(primitive.evaluate(*known, **op.params))
    return None


def dependence(links: Links, op: Op, args: Sequence[Facts]) -> Nodes:
    """It may still have to be broadcast to the shape of the result."""
    primitive, first = op.primitive, args[0].nodes
    if primitive is STOP_GRADIENT:
        return None
    if primitive is SELECT:
        mask = args[0].known
        return links.union(where(mask, args[1].nodes, True), where(mask, args[2].nodes, False))
    if primitive.elementwise:
        return reduce(links.union, [x.nodes for x in args])
    if primitive is arrays.PLACE:
        return _placed(links, op, [x.nodes for x in args])
    if primitive is arrays.CONTRACT:
        return links.union(*[_product(links, op, k, args[k].nodes, args[1 - k]) for k in (0, 1)])
    if first is None:
        return pooled_whole(links, args)
    if primitive in _MOVES:
        return _moved(op, first)
    if primitive is arrays.REDUCE:
        return links.pooled(first, op.params["axes"]).squeeze(op.params["axes"])
    if primitive is arrays.GATHER:
        index = args[1].known
        return links.pooled(first, (0,))[0] if index is None else _taken(first, index)
    if primitive is arrays.SCATTER_ADD:
        return _scattered(links, op, first, args)
    if primitive is FFT:
        return _transformed(links, op, first)
    return pooled_whole(links, args)


def _moved(op: Op, x: np.ndarray) -> np.ndarray:
    shape = op.outs[0].shape
    if op.primitive is arrays.SLICE:
        return x[arrays.as_slices(op.params["window"], shape)]
    if op.primitive is arrays.TRANSPOSE:
        return x.transpose(*op.params["axes"], len(shape))
    return x.reshape(*shape, x.shape[-1]) if op.primitive is arrays.RESHAPE else filling(x, shape)


def _taken(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    index, members = np.minimum(np.maximum(index, 0), len(table) - 1), index.shape[-1]
    if members == 1:
        return table[index[..., 0]]
    table = np.moveaxis(np.broadcast_to(table, (*table.shape[:-1], members)), -1, 1)
    return np.moveaxis(table[index, np.arange(members)], index.ndim - 1, -1)


def _scattered(links: Links, op: Op, updates: np.ndarray, args: Sequence[Facts]) -> np.ndarray:
    if (index := args[1].known) is None:
        axes = tuple(range(len(op.args[1].shape)))
        return links.pooled(updates, axes).squeeze(axes)
    members = members_of(args)
    result = np.zeros((*op.outs[0].shape, members), np.int32)
    places = _taken(np.arange(result.size).reshape(result.shape), index)
    touched, which = np.unique(places, return_inverse=True)
    result.flat[touched] = new = links.fresh(touched.shape)
    links.link(new[which].reshape(places.shape), updates)
    return result


def _placed(links: Links | None, op: Op, pieces: Sequence[Nodes]) -> np.ndarray:
    present = [x for x in pieces if x is not None]
    members = max(x.shape[-1] for x in present)
    result = np.zeros((*op.outs[0].shape, members), present[0].dtype)
    for piece, value, window in zip(pieces, op.args, op.params["windows"]):
        at = arrays.as_slices(window, value.shape)
        if links and op.params["mode"] == "add":
            piece = links.union(result[at], piece)
        result[at] = 0 if piece is None else piece
    return result


def _transformed(links: Links, op: Op, x: np.ndarray) -> np.ndarray:
    has_parts = op.params["inverse"] or not op.params["real"]
    leading = x.ndim - 1 - len(op.params["lengths"]) - has_parts
    pools = links.pooled(x, tuple(range(leading, x.ndim - 1)))
    return pools.reshape(*x.shape[:leading], *[1] * (len(op.outs[0].shape) - leading), -1)


def _product(links: Links, op: Op, position: int, x: Nodes, factor: Facts) -> Nodes:
    """Through one operand of a product, given the other `factor`."""
    if x is None:
        return None
    mine, other, out = (op.params["labels"][k] for k in (position, 1 - position, 2))
    extents = dict(zip(mine + other, op.args[position].shape + op.args[1 - position].shape))
    kept, summed = [k for k in mine if k in out], [k for k in mine if k not in out]
    new, support = [k for k in out if k not in mine], factor.known

    def table(array: np.ndarray, labels: str, *groups: list[str]) -> np.ndarray:
        grouped = array.transpose(*[labels.index(k) for g in groups for k in g], len(labels))
        return grouped.reshape(*[prod(extents[k] for k in g) for g in groups], array.shape[-1])

    def as_result(nodes: np.ndarray, lengths: list[int]) -> np.ndarray:
        nodes = nodes.reshape(*[extents[k] for k in kept], *lengths, x.shape[-1])
        return nodes.transpose(*map((kept + new).index, out), len(out))

    if support is not None and not set(kept) & set(other):
        is_used, terms = table(support, other, new, summed).max(-1), table(x, mine, kept, summed)
        i, j = np.nonzero(is_used)
        if len(i) < is_used.size and len(i) * len(terms) * x.shape[-1] <= MAX_ENTRIES:
            result = links.fresh((len(terms), len(is_used), x.shape[-1]))
            links.link(result[:, i], terms[:, j])
            return as_result(result, [extents[k] for k in new])
    return as_result(links.pooled(x, tuple(map(mine.index, summed))), [1] * len(new))
