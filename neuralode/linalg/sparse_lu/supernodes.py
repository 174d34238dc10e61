"""The symbolic factorisation: where the factors of a sparse matrix have entries.

The pattern is made symmetric. A *supernode* is a run of pivots whose columns of L, and rows of U,
share one pattern. Its *front* is the dense matrix of its pivots and the rows below them. Its
pivots are cut into *panels*, and rows are exchanged only within one of those:

    [D  B]   [D  0] [I  U]
    [L  C] = [L  I] [0  S],    U = D⁻¹ B,  S = C - L U

A panel stores D⁻¹ and L in one place, and Uᵀ in another, both as [row // CHUNK, pivot, row % CHUNK]
by the rows of the front. Zeros before the first pivot and after the last row fill the chunks.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neuralode.tracing.primitives.composites import CHUNK, PANEL

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A supernode joins its parent if it then holds no more zeros than it costs to keep it apart:
# so many for itself, for each of its rows, and for each element that it passes to its parent.
NODE_PRICE, ROW_PRICE, UPDATE_PRICE = 24, 2.0, 0.03


def ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair (k, i) with i < counts[k]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - offsets(counts)[owners]


def offsets(counts: np.ndarray) -> np.ndarray:
    """Where each of consecutive runs starts, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def _elimination_tree(links: "csr_array") -> tuple[list[list[int]], list[int]]:
    """The children of each column, and its number of rows below the diagonal."""
    from scipy.sparse import triu

    upper = triu(links, 1, "csr")
    starts, later = upper.indptr.tolist(), upper.indices.tolist()
    children: list[list[int]] = [[] for _ in starts[1:]]
    heights: list[int] = []
    waiting: dict[int, set[int]] = {}
    for j, own in enumerate(children):
        own.sort(key=heights.__getitem__, reverse=True)
        rows = waiting.pop(own[0]) if own else set()
        rows.update(later[starts[j] : starts[j + 1]], *map(waiting.pop, own[1:]))
        rows.discard(j)
        heights.append(len(rows))
        if rows:
            waiting[j] = rows
            children[min(rows)].append(j)
    return children, heights


def _amalgamated(children: list[list[int]], heights: list[int]) -> list[list[int]]:
    """The columns of each supernode, in an order that keeps every subtree together."""
    columns = [[j] for j in range(len(heights))]
    below: list[list[int]] = [[] for _ in heights]
    padding = [0] * len(heights)
    for j, own in enumerate(children):
        for child in own:
            height = heights[child]
            zeros = len(columns[child]) * (len(columns[j]) + heights[j] - height)
            price = NODE_PRICE + height * (ROW_PRICE + UPDATE_PRICE * height)
            if not zeros or zeros + padding[child] <= price:
                padding[j] += zeros + padding[child]
                columns[child] += columns[j]
                columns[j] = columns[child]
                below[j] += below[child]
            else:
                below[j].append(child)
    pending, found = [j for j, height in enumerate(heights) if not height], []
    while pending:
        found.append(columns[j := pending.pop()])
        pending += below[j]
    return found[::-1]


class Panels(NamedTuple):
    node: np.ndarray
    start: np.ndarray  # the number of the first pivot
    width: np.ndarray
    top: np.ndarray  # the rows of the front at which D's chunks start and end
    bottom: np.ndarray
    lower_at: np.ndarray  # among the factors; these two end with where the last panel does
    upper_at: np.ndarray


class Supernodes:
    """Those of the symmetric pattern `links`, in an `order` that differs little from `proposed`."""

    def __init__(self, links: "csr_array", proposed: np.ndarray) -> None:
        children, heights = _elimination_tree(links[proposed][:, proposed])
        columns = _amalgamated(children, heights)
        self.links, self.order = links, proposed[np.concatenate(columns)]
        self.widths = np.array([len(own) for own in columns])
        self.heights = np.array([heights[own[-1]] for own in columns])  # rows below the pivots
        self.starts, self.rows_at = offsets(self.widths), offsets(self.heights)
        self.node_of = ranges(self.widths)[0]  # each pivot
        self.pads = -self.widths % CHUNK
        self.sides = self.pads + self.widths + self.heights + -self.heights % CHUNK  # of the fronts

    @cached_property
    def panels(self) -> Panels:
        """The first of a supernode is its narrow one."""
        node, k = ranges(-(-self.widths // PANEL))
        first = (self.widths[node] - 1) % PANEL + 1
        width = np.where(k, PANEL, first)
        bottom = self.pads[node] + first + k * PANEL
        top, side = np.where(k, bottom - PANEL, 0), self.sides[node]
        lower_at = offsets(width * (side - top))
        upper_at = lower_at[-1] + offsets(width * (side - bottom))
        return Panels(node, offsets(width)[:-1], width, top, bottom, lower_at, upper_at)

    @property
    def stored(self) -> int:
        """The numbers in the factors."""
        return int(self.panels.upper_at[-1])

    @property
    def updates(self) -> int:
        """The multiply-adds of a factorisation."""
        panels = self.panels
        return int(panels.width @ (self.sides[panels.node] - panels.bottom) ** 2)

    @cached_property
    def rows(self) -> np.ndarray:
        """Those below the pivots of each supernode in turn, ascending."""
        links = self.links[self.order][:, self.order]
        at, ends = links.indptr[self.starts].tolist(), self.starts[1:].tolist()
        inherited: list[list[np.ndarray]] = [[] for _ in ends]
        found = []
        for node, end in enumerate(ends):
            rows = np.concatenate([links.indices[at[node] : at[node + 1]], *inherited[node]])
            found.append(rows := np.unique(rows[rows >= end]))
            if len(rows):
                inherited[self.node_of[rows[0]]].append(rows)
        return np.concatenate(found).astype(int)

    def in_front(self, node: np.ndarray, row: np.ndarray) -> np.ndarray:
        """Where each row is in the front of a supernode that has it."""
        size = len(self.order)
        keys = ranges(self.heights)[0] * size + self.rows
        below = np.searchsorted(keys, node * size + row) - self.rows_at[node] + self.widths[node]
        return self.pads[node] + np.where(self.node_of[row] == node, row - self.starts[node], below)

    def table(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, int]:
        """What `sparse_lu.h` reads, for entries in these places, and the room for its fronts."""
        count, is_root = len(self.widths), self.heights == 0
        parents = np.where(is_root, -1, self.node_of[np.append(self.rows, 0)[self.rows_at[:-1]]])
        fronts_at, child, sibling, room = _stacked(parents.tolist(), (self.sides**2).tolist())
        nodes = self.node_of[np.minimum(rows, columns)]
        places = self.in_front(nodes, rows) * self.sides[nodes] + self.in_front(nodes, columns)
        entries = np.argsort(nodes, kind="stable")
        first = np.searchsorted(self.panels.node, np.arange(count + 1))
        own = [self.starts[:-1], self.widths, self.heights, self.sides, self.rows_at[:-1]]
        own += [fronts_at, child, sibling, np.bincount(nodes, minlength=count)]
        # A last record says where the factors of the last supernode end.
        fields = [np.append(x, 0) for x in own]
        fields += [self.panels.lower_at[first], self.panels.upper_at[first]]
        in_parent = self.in_front(parents[ranges(self.heights)[0]], self.rows)
        parts = np.transpose(fields).ravel(), self.rows, in_parent, entries, places[entries]
        return np.concatenate([[count, len(self.rows)], *parts]), room


def _stacked(
    parents: list[int], sizes: list[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Where each front lies, its last child and the sibling before it, and the room for all.

    A front is on the other of two stacks from those of its children, so that none is ever moved.
    """
    count = len(parents)
    stack, child, sibling = [0] * count, [-1] * (count + 1), [-1] * count
    for node in reversed(range(count)):
        stack[node] = 1 - stack[parents[node]] if parents[node] >= 0 else 0
    places, tops, rooms = [], [0, 0], [0, 0]
    before: dict[int, int] = {}  # the top of a stack before each front's first child
    for node, (parent, own) in enumerate(zip(parents, stack)):
        places.append(tops[own])
        rooms[own] = max(rooms[own], tops[own] + sizes[node])
        tops[1 - own] = before.pop(node, tops[1 - own])
        if parent >= 0:
            before.setdefault(parent, tops[own])
            tops[own] += sizes[node]
        sibling[node], child[parent] = child[parent], node
    return places + rooms[0] * np.array(stack), np.array(child[:-1]), np.array(sibling), sum(rooms)
