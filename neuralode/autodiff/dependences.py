"""Sets of the elements of an input, as the nodes of a graph whose links stand for unions.

Node 0 is the empty set, and node k + 1 holds element k alone. Any other holds all that it reaches.
So moving an array's elements only moves numbers, and a loop is a cycle of links.
"""

from math import prod
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from neuralode.tracing.ir import Shape

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A node for each element of a value, and along one more axis for each member of the maps around
# it, unless all are alike. `None` if every set is empty.
Nodes: TypeAlias = np.ndarray | None

MAX_ENTRIES = 2**25  # beyond this the Jacobian counts as dense
ENTRIES_PER_NODE = 16  # that are allowed beside those


class TooDense(Exception):
    """The analysis gives up."""


def _compact(x: np.ndarray) -> np.ndarray:
    """`x` without what broadcasting repeats."""
    return x if all(x.strides) else x[tuple(slice(None if s else 1) for s in x.strides)]


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Those that begin at `starts`, end to end."""
    if (total := lengths.sum()) > MAX_ENTRIES:
        raise TooDense
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(total)


def _distinct(x: np.ndarray) -> np.ndarray:
    x = np.sort(x, kind="stable")  # which merges the runs that are in order
    return x[np.concatenate([[True], x[1:] != x[:-1]])] if len(x) else x


class Links:
    """The sets of one analysis, over an input of `size` elements."""

    def __init__(self, size: int) -> None:
        self.size, self.count = size, size + 1
        self.made = 0  # links
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []

    def fresh(self, shape: Shape) -> np.ndarray:
        """Sets that are empty until they are linked to others."""
        first, self.count = self.count, self.count + prod(shape)
        if self.count > 4 * MAX_ENTRIES:
            raise TooDense
        return np.arange(first, self.count, dtype=np.int32).reshape(shape)

    def link(self, fresh: np.ndarray, others: Nodes) -> None:
        """Make `fresh` sets include `others`, which broadcast against them."""
        if others is not None:
            if fresh.shape != others.shape:
                fresh, others = np.broadcast_arrays(fresh, others)
            self._pairs.append((fresh.ravel(), others.ravel()))
            self.made += fresh.size

    def union(self, x: Nodes, y: Nodes) -> Nodes:
        """Of each pair. An axis along which both are repeated may be left with one element."""
        if x is None or y is None or x is y:
            return y if x is None else x
        x, y = _compact(x), _compact(y)
        low, result = np.minimum(x, y), np.maximum(x, y)
        differ = (low != result) & (low != 0)
        if count := np.count_nonzero(differ):
            new = self.fresh((int(count),))
            self.link(new, low[differ])
            self.link(new, result[differ])
            result[differ] = new
        return result

    def pooled(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        """The union along `axes`, which are kept, with one element."""
        shape, x = [1 if k in axes else n for k, n in enumerate(x.shape)], _compact(x)
        result = x.max(axes, keepdims=True, initial=0)
        mixed = ((x != result) & (x != 0)).any(axes, keepdims=True)
        if count := np.count_nonzero(mixed):
            result[mixed] = self.fresh((int(count),))
            chosen = np.broadcast_to(mixed, x.shape)
            self.link(np.broadcast_to(result, x.shape)[chosen], x[chosen])
        return np.broadcast_to(result, shape)

    def pattern(self, nodes: np.ndarray) -> "csr_array":
        """A boolean row for each of the `nodes`, with the elements of its set."""
        from scipy.sparse import csr_array

        graph, names = self._acyclic(nodes)
        sets = _Sets(graph.shape[0], names[1 : self.size + 1])
        users, waiting = graph.T.tocsr(), np.diff(graph.indptr)
        level, counts = np.flatnonzero(waiting == 0), np.diff(users.indptr)
        lengths = waiting.copy()
        while True:
            touched = users.indices[_ranges(users.indptr[level], counts[level])]
            np.subtract.at(waiting, touched, waiting.dtype.type(1))
            level = _distinct(touched[waiting[touched] == 0])
            if not len(level):
                break
            parts = graph.indices[_ranges(graph.indptr[level], lengths[level])]
            sets.unite(level, lengths[level], parts)
        columns, lengths = sets.elements(names[nodes])
        starts = np.concatenate([[0], lengths.cumsum()])
        return csr_array((np.ones(len(columns), bool), columns, starts), (len(nodes), self.size))

    def _acyclic(self, roots: np.ndarray) -> tuple["csr_array", np.ndarray]:
        """The links that `roots` reach, with each cycle as one node; and what each node became."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, connected_components

        def matrix(i: np.ndarray, j: np.ndarray, size: int) -> csr_array:
            return csr_array((np.ones(len(i), bool), (i, j)), (size, size))

        top = self.count
        i, j = map(np.concatenate, zip((np.full_like(roots, top), roots), *self._pairs))
        graph, is_reached = matrix(i, j, top + 1), np.zeros(top + 1, bool)
        is_reached[breadth_first_order(graph, top, return_predecessors=False)[1:]] = True
        count, names = connected_components(graph, connection="strong")
        kept = is_reached[i] & (j != 0) & (names[i] != names[j])
        return matrix(names[i[kept]], names[j[kept]], count), names


class _Sets:
    """The elements of `count` sets, end to end. At first only the `leaves` have one each."""

    def __init__(self, count: int, leaves: np.ndarray) -> None:
        self.used = len(leaves)
        self.stored = np.arange(self.used, dtype=np.int32)
        self.starts, self.lengths = np.zeros((2, count), np.int64)
        self.starts[leaves], self.lengths[leaves] = self.stored, 1

    def elements(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.lengths[nodes]
        return self.stored[_ranges(self.starts[nodes], lengths)], lengths

    def unite(self, nodes: np.ndarray, counts: np.ndarray, parts: np.ndarray) -> None:
        """Each of the `nodes` is the union of its count of the `parts`."""
        elements, lengths = self.elements(parts)
        bounds = np.arange(len(nodes) + 1, dtype=np.int64) << 32  # an element's owner is above it
        pairs = _distinct(np.repeat(np.repeat(bounds[:-1], counts), lengths) + elements)
        elements, lengths = pairs.astype(np.int32), np.diff(np.searchsorted(pairs, bounds))
        end = self.used + len(elements)
        if end > MAX_ENTRIES + ENTRIES_PER_NODE * len(self.starts):
            raise TooDense
        if end > len(self.stored):
            self.stored = np.concatenate([self.stored[: self.used], np.empty(end, np.int32)])
        self.stored[self.used : end] = elements
        self.starts[nodes], self.lengths[nodes] = self.used + lengths.cumsum() - lengths, lengths
        self.used = end
