"""Which entries of a graph's Jacobian can be nonzero, and how few tangents reveal them all.

A *dependence* is a boolean CSR matrix with a row for each element of a value and a column for
each element of the input, or `None` if there is none. It errs only toward too many entries.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from neuralode.tracing.ir import Graph, Op, Shape, Var, type_of
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import EXPANSIONS
from neuralode.tracing.primitives.control import CALL
from neuralode.tracing.primitives.custom import CUSTOM
from neuralode.tracing.primitives.elementwise import STOP_GRADIENT
from neuralode.tracing.traces import stage_closed

Dependence = Any
MAX_ENTRIES = 2**25  # of one dependence; beyond this the Jacobian counts as dense
_MOVES = (arrays.BROADCAST, arrays.RESHAPE, arrays.TRANSPOSE, arrays.SLICE)


class _TooDense(Exception):
    """The analysis gives up."""


def jacobian_pattern(graph: Graph, position: int, known: Mapping[int, np.ndarray]) -> Dependence:
    """The dependence of the graph's first result on one input, or `None` if it is dense.

    `known` gives other inputs by their position: the contents of integer and boolean ones, and
    for floating ones where they are not zero.
    """
    size = graph.inputs[position].type.size
    seeds = [_pairs(np.arange(size), np.arange(size), (size, size))]
    inputs = [None] * position + seeds + [None] * (len(graph.inputs) - position - 1)
    try:
        found = propagate(graph, inputs, [known.get(k) for k in range(len(inputs))])[0]
    except _TooDense:
        return None
    return _pairs([], [], (graph.output_types[0].size, size)) if found is None else found


def colour_columns(pattern: Dependence, order: np.ndarray) -> np.ndarray:
    """A colour for each column, given greedily in `order`, so that no row has one twice."""
    conflicts = (pattern.T @ pattern).tocsr()
    starts, others = conflicts.indptr.tolist(), conflicts.indices.tolist()
    colours = [-1] * pattern.shape[1]
    for j in order.tolist():
        taken = {colours[k] for k in others[starts[j] : starts[j + 1]]}
        colours[j] = next(c for c in range(len(taken) + 1) if c not in taken)
    return np.array(colours)


def long_rows(pattern: Dependence) -> np.ndarray:
    """The rows that cost less as a cotangent each than the colours that they would add."""
    lengths = np.diff(pattern.indptr)
    longest = np.argsort(-lengths, kind="stable")
    return np.sort(longest[: np.argmin(np.arange(len(lengths)) + lengths[longest])])


def _pairs(rows: Any, columns: Any, shape: tuple[int, int]) -> Dependence:
    from scipy.sparse import csr_array

    rows, columns = (np.ravel(x).astype(np.int64) for x in np.broadcast_arrays(rows, columns))
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _numbered(shape: Shape) -> np.ndarray:
    return np.arange(prod(shape)).reshape(shape)


def _carried(source: Dependence, targets: Any, origins: Any, size: int) -> Dependence:
    """That of a value of `size` elements, whose `targets` depend on the `origins` in `source`."""
    if source is None:
        return None
    links = _pairs(targets, origins, (size, source.shape[0]))
    if np.diff(source.indptr)[links.indices].sum() > MAX_ENTRIES:
        raise _TooDense
    return links @ source


def _union(terms: Sequence[Dependence]) -> Dependence:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _everywhere(source: Dependence, size: int) -> Dependence:
    """Each of `size` elements depends on all of `source`."""
    pooled = None if source is None else _carried(source, 0, np.arange(source.shape[0]), 1)
    return _carried(pooled, np.arange(size), 0, size)


def within_groups(source: Dependence, groups: np.ndarray) -> Dependence:
    """Each element depends on all that any element with its number in `groups` does."""
    elements = np.arange(len(groups))
    return _carried(_carried(source, groups, elements, len(groups)), elements, groups, len(groups))


def propagate(graph: Graph, inputs: Sequence[Dependence], given: Sequence[Any]) -> list[Any]:
    found, contents = dict(zip(graph.inputs, inputs)), dict(zip(graph.inputs, given))
    for op in graph.ops:
        sources = [found.get(x) if type(x) is Var else None for x in op.args]
        known = [contents.get(x) if type(x) is Var else _summary(x) for x in op.args]
        if any(out.type.ref for out in op.outs):
            raise _TooDense
        if op.primitive is STOP_GRADIENT or all(source is None for source in sources):
            contents.update(zip(op.outs, [_contents(op, known)]))
        elif op.primitive is CALL:
            found.update(zip(op.outs, propagate(op.params["graph"], sources, known)))
        elif op.primitive in EXPANSIONS:
            expansion = partial(EXPANSIONS[op.primitive], **op.params)
            inner = stage_closed(lambda *x, f=expansion: [f(*x)], list(map(type_of, op.args)))
            found.update(zip(op.outs, propagate(inner, sources, known)))
        elif op.primitive is CUSTOM and op.params["rule"].dependence:
            found.update(zip(op.outs, op.params["rule"].dependence(sources, known)))
        elif op.primitive.multiple:
            for out in op.outs:
                found[out] = _union([_everywhere(x, out.type.size) for x in sources])
        elif op.outs[0].dtype.kind == "f":
            found[op.outs[0]] = _through(op, sources, known)
    return [found.get(x) if type(x) is Var else None for x in graph.outputs]


def _summary(array: Any) -> Any:
    return array != 0 if array.dtype.kind == "f" else array


def _contents(op: Op, known: list[Any]) -> Any:
    """What is known of the result of an operation that does not depend on the input."""
    if op.primitive is arrays.CONSTANT:
        return _summary(op.params["data"].array)
    if op.primitive in _MOVES and known[0] is not None:
        return op.primitive.evaluate(known[0], **op.params)
    return None


def _through(op: Op, sources: list[Dependence], known: list[Any]) -> Dependence:
    primitive, shape, size = op.primitive, op.outs[0].shape, op.outs[0].type.size
    if primitive.elementwise:
        return _elementwise(op, sources, known)
    if primitive is arrays.PLACE:
        return _place(op, sources)
    if primitive is arrays.CONTRACT:
        return _union([_contract(op, k, sources[k], known[1 - k]) for k in (0, 1)])
    targets, origins = _numbered(shape), _numbered(op.args[0].shape)
    if primitive in _MOVES:
        origins = primitive.evaluate(origins, **op.params)
    elif primitive is arrays.REDUCE:
        targets = np.expand_dims(targets, op.params["axes"])
    elif primitive is arrays.GATHER and known[1] is not None:
        origins = origins.take(known[1], axis=0, mode="clip")
    elif primitive is arrays.SCATTER_ADD and known[1] is not None:
        targets = targets.take(known[1], axis=0, mode="clip")
    else:
        return _union([_everywhere(x, size) for x in sources])
    return _carried(sources[0], targets, origins, size)


def _elementwise(op: Op, sources: list[Dependence], known: list[Any]) -> Dependence:
    shape, size = op.outs[0].shape, op.outs[0].type.size
    mask = known[0] if op.primitive.name == "select" else None
    terms = []
    for k, (x, source) in enumerate(zip(op.args, sources)):
        if source is not None and (x.shape != shape or mask is not None):
            used = np.broadcast_to(True if mask is None else mask == (k == 1), shape)
            origins = np.broadcast_to(_numbered(x.shape), shape)
            source = _carried(source, _numbered(shape)[used], origins[used], size)
        terms.append(source)
    return _union(terms)


def _place(op: Op, sources: list[Dependence]) -> Dependence:
    from scipy.sparse import vstack

    numbers = _numbered(op.outs[0].shape)
    pieces = [
        np.ravel(numbers[arrays.as_slices(window, x.shape)])
        for x, window in zip(op.args, op.params["windows"])
    ]
    last = np.zeros(numbers.size, int)
    for k, targets in enumerate(pieces):
        last[targets] = k
    active = [k for k, source in enumerate(sources) if source is not None]
    targets = np.concatenate([pieces[k] for k in active])
    stays = np.concatenate([(last[pieces[k]] == k) | (op.params["mode"] != "set") for k in active])
    stacked = vstack([sources[k] for k in active], format="csr")
    return _carried(stacked, targets[stays], np.flatnonzero(stays), numbers.size)


def _contract(op: Op, position: int, source: Dependence, support: Any) -> Dependence:
    """Through one factor of a product, whose other factor is zero outside `support`, if given."""
    if source is None:
        return None
    mine, other, out = (op.params["labels"][k] for k in (position, 1 - position, 2))
    extents = dict(zip(mine + other, op.args[position].shape + op.args[1 - position].shape))

    def table(labels: str, rows: list[str], columns: list[str]) -> np.ndarray:
        numbers = _numbered(tuple(extents[k] for k in labels))
        grouped = numbers.transpose([labels.index(k) for k in rows + columns])
        return grouped.reshape([prod(extents[k] for k in group) for group in (rows, columns)])

    kept, summed = [k for k in mine if k in out], [k for k in mine if k not in out]
    new = [k for k in out if k not in mine]
    origins, targets = table(mine, kept, summed), table(out, kept, new)
    if support is not None and not set(kept) & set(other):
        i, j = np.nonzero(np.ravel(support)[table(other, new, summed)])
        if len(i) * len(targets) <= MAX_ENTRIES:
            return _carried(source, targets[:, i], origins[:, j], targets.size)
    groups = np.arange(len(origins))[:, None]
    pooled = _carried(source, groups, origins, len(origins))
    return _carried(pooled, targets, groups, targets.size)
