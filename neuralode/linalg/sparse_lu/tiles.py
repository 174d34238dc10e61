"""The sparse factors in array operations, for the GPU.

The panels cut the matrix into square tiles, which are padded with zeros. Each tile of the factors,
and each piece of a solution, is a *task*: a start, less a sum of products of earlier results. The
tasks of one level of the elimination tree are independent, and go in batches of one fixed shape.
So one loop runs them all, and only its tables depend on the pattern.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from neuralode.linalg.sparse_lu.supernodes import Supernodes, offsets, ranges
from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import CHUNK, PANEL
from neuralode.tracing.primitives.control import cond, for_loop
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer, lift

NONE = -1  # the index of a zero
LATENCY = 2**17  # the multiply-adds that a GPU could do while it waits for one turn of a loop
BATCHES, TERMS = (4, 16, 64, 256, 1024), (2, 8, 32)


def picked(x: Tracer, index: np.ndarray | Tracer) -> Tracer:
    """`x[index]` for a vector, and zero where the index is `NONE`."""
    at = lift(index.astype(np.int32), weak=False)
    return tnp.where(at != NONE, gather_rows(x, tnp.maximum(at, 0)), 0.0)


def _product(x: Tracer, y: Tracer, labels: str) -> Tracer:
    left, right, result = labels.split()
    return Tracer(arrays.contract(x.value, y.value, (left, right, result)))


class _Batches:
    """Tasks in the order of their `stages`. Term k of the sums belongs to the task `owners[k]`."""

    def __init__(self, stages: np.ndarray, owners: np.ndarray, work: int) -> None:
        counts = np.bincount(owners, minlength=len(stages))
        order = np.lexsort((-counts, stages))
        place = ranges(np.bincount(stages))[1]  # within its stage

        def turns(size: int, terms: int) -> np.ndarray:
            return -(-counts[order][place % size == 0] // terms)

        def cost(shape: tuple[int, int]) -> int:
            each, size = turns(*shape), shape[0] * work
            return int(each.sum() * (LATENCY + size * shape[1]) + len(each) * (LATENCY + 4 * size))

        size, terms = min(product(BATCHES, TERMS), key=cost)
        self.starts = offsets(turns(size, terms)).astype(np.int32)
        self.count, self.size = len(self.starts) - 1, size
        # Where each task's result is. That of `NONE` is in a last batch, which stays zero.
        self.places = np.full(len(stages) + 1, self.count * size)
        self.places[order] = (np.cumsum(place % size == 0) - 1) * size + place % size
        self.tasks = np.full((self.count, size), NONE)
        self.tasks.flat[self.places[:-1]] = np.arange(len(stages))
        batch, slot = np.divmod(self.places[owners], size)
        number = np.empty_like(owners)
        number[np.argsort(owners, kind="stable")] = ranges(counts)[1]
        self._terms = np.full((max(self.starts[-1], 1), size, terms), NONE)
        self._terms[self.starts[batch] + number // terms, slot, number % terms] = range(len(owners))

    def by_turn(self, operands: np.ndarray) -> np.ndarray:
        """A table of one operand of each term."""
        return np.append(operands, NONE)[self._terms]

    def results_by_turn(self, tasks: np.ndarray) -> np.ndarray:
        return self.places[self.by_turn(tasks)].astype(np.int32)

    def run(
        self,
        like: Tracer,
        start: Callable[[Tracer], Tracer],
        terms: Callable[[Tracer, Tracer], Tracer],
        finish: Callable[[Tracer, Tracer, Callable[[], Tracer]], Tracer],
    ) -> Tracer:
        """All results, each `like` that: finish(batch, start(batch) - Σ terms(turn, results)).

        Results are read only inside an inner loop or a branch, where no copy of them is made.
        """
        done = Ref.new((self.count + 1, self.size, *like.shape), like.dtype)

        def results() -> Tracer:
            return done.read().reshape(-1, *like.shape)

        def advance(batch: Tracer, _: None) -> None:
            first, last = row(self.starts, batch), row(self.starts, batch + 1)
            rest = for_loop(first, last, lambda turn, x: x - terms(turn, results()), start(batch))
            done.write(finish(batch, rest, results), batch)

        for_loop(0, self.count, advance)
        return results()


def _inverted(blocks: Tracer, least: float, stand_in: float) -> Tracer:
    """Gauss-Jordan with row exchanges, on each of a batch."""
    index = np.arange(PANEL, dtype=np.int32)

    def eliminate(k: Tracer, wide: Tracer) -> Tracer:
        column, kth = row(wide.transpose(2, 0, 1), k), row(wide.transpose(1, 0, 2), k)
        is_best = index == tnp.where(index >= k, abs(column), -1.0).argmax(axis=1)[:, None]
        chosen = tnp.where(is_best[..., None], wide, 0.0).sum(axis=1)
        pivot = row(chosen.T, k)
        scaled = (chosen / tnp.where(abs(pivot) < least, stand_in, pivot)[:, None])[:, None]
        ratios = tnp.where(is_best, row(kth.T, k)[:, None], column)[..., None]
        rest = tnp.where(is_best[..., None], kth[:, None], wide) - ratios * scaled
        return tnp.where(index[:, None] == k, scaled, rest)

    identity = tnp.broadcast_to(lift(np.eye(PANEL, dtype=blocks.dtype)), blocks.shape)
    return for_loop(0, PANEL, eliminate, tnp.concatenate([blocks, identity], 2))[..., PANEL:]


class Tiles:
    """They are numbered: each panel's D⁻¹, then those of L, then the same ones of Uᵀ.

    One of the latter two kinds lies in the columns of the panel `inner`, and the rows of `outer`.
    """

    def __init__(self, nodes: Supernodes) -> None:
        self.panels = panels = nodes.panels
        self.count, self.stored = len(panels.node), nodes.stored
        self.panel_of, self.slot_of = ranges(panels.width)  # each pivot
        # Each row of each panel, from its first pivot on.
        inside = nodes.starts[panels.node + 1] - panels.start
        panel, k = ranges(inside + nodes.heights[panels.node])
        beyond = np.maximum(nodes.rows_at[panels.node[panel]] + k - inside[panel], 0)
        rows = np.append(nodes.rows, 0)[beyond]
        rows = np.where(k < inside[panel], panels.start[panel] + k, rows)
        width, is_below = panels.width[panel], self.panel_of[rows] != panel
        self._keys = np.unique((panel * self.count + self.panel_of[rows])[is_below])
        self.inner, self.outer = np.divmod(self._keys, self.count)
        self.lower, self.upper = self.count + np.arange(2 * len(self._keys)).reshape(2, -1)
        # Where each element of each tile is stored. A last tile is zero.
        self.places = np.full((self.count + 2 * len(self._keys) + 1, PANEL, PANEL), NONE, np.int32)
        pivots, first = np.arange(PANEL), panels.bottom[panel] - width - panels.top[panel]

        def stored(start: np.ndarray, i: np.ndarray) -> np.ndarray:
            at = start[panel] + i // CHUNK * CHUNK * width + i % CHUNK
            return np.where(pivots < width[:, None], at[:, None] + CHUNK * pivots, NONE)

        tile, slot = self._numbered(self.panel_of[rows], panel), self.slot_of[rows]
        self.places[tile, slot] = stored(panels.lower_at, first + k)
        mirrored = tile[is_below] + len(self._keys)
        self.places[mirrored, slot[is_below]] = stored(panels.upper_at, k - width)[is_below]
        levels = [0] * self.count
        for inner, outer in zip(self.inner.tolist(), self.outer.tolist()):
            levels[outer] = max(levels[outer], levels[inner] + 1)
        self.levels = np.array(levels)

    def _numbered(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The tiles that lie in the rows and columns of these panels."""
        keys = np.minimum(rows, columns) * self.count + np.maximum(rows, columns)
        lower = self.count + np.searchsorted(self._keys, keys)
        return np.where(rows == columns, rows, lower + len(self._keys) * (rows < columns))

    def factor(
        self, entries: Tracer, rows: np.ndarray, columns: np.ndarray, least: float, stand_in: float
    ) -> Tracer:
        """The factors of the matrix with `entries` in these places."""
        # Each two tiles of one panel make a term.
        lengths = np.bincount(self.inner, minlength=self.count)
        a, b = ranges(lengths[self.inner])
        b = b + offsets(lengths)[self.inner[a]]
        flipped = self.outer[a] < self.outer[b]
        lefts = np.where(flipped, self.upper[b], self.lower[a])
        rights = np.where(flipped, self.lower[a], self.upper[b])
        stages = np.concatenate([2 * self.levels, *[2 * self.levels[self.inner] + 1] * 2])
        batches = _Batches(stages, self._numbered(self.outer[a], self.outer[b]), PANEL**3)
        lefts, rights = batches.results_by_turn(lefts), batches.results_by_turn(rights)
        inverses = np.concatenate([np.full(self.count + len(self.inner), NONE), self.inner, [NONE]])
        is_upper = inverses[batches.tasks] != NONE
        inverses = batches.places[inverses[batches.tasks]].astype(np.int32)

        down, across = self.panel_of[rows], self.panel_of[columns]
        i, j = np.where(down < across, [columns, rows], [rows, columns])
        given = np.full(self.places.shape, NONE, np.int32)
        given[self._numbered(down, across), self.slot_of[i], self.slot_of[j]] = range(len(rows))
        tasks = (batches.tasks % len(given)).astype(np.int32)

        def terms(turn: Tracer, done: Tracer) -> Tracer:
            x, y = (gather_rows(done, row(table, turn)) for table in (lefts, rights))
            return _product(x, y, "ntik ntjk nij")

        def finish(batch: Tracer, rest: Tracer, done: Callable[[], Tracer]) -> Tracer:
            def divided() -> Tracer:
                own = _product(rest, gather_rows(done(), row(inverses, batch)), "nik njk nij")
                return tnp.where(row(is_upper, batch)[:, None, None], own, rest)

            is_diagonal = row(batches.tasks[:, 0] < self.count, batch)
            return cond(is_diagonal, lambda: _inverted(rest, least, stand_in), divided)

        def start(batch: Tracer) -> Tracer:
            return picked(entries, gather_rows(lift(given), row(tasks, batch)))

        done = batches.run(lift(np.zeros((PANEL, PANEL), entries.dtype)), start, terms, finish)
        tile, element = np.nonzero(self.places.reshape(-1, PANEL**2) != NONE)
        sources = np.full(self.stored, batches.places[NONE] * PANEL**2, np.int32)
        sources[self.places[self.places != NONE]] = batches.places[tile] * PANEL**2 + element
        return gather_rows(done.reshape(-1), sources)

    def substitute(self, factors: Tracer, b: Tracer, transposed: bool) -> Tracer:
        """`x` with L U x = b, or with the transpose of that."""
        tiles = picked(factors, self.places)
        slots = np.arange(PANEL)
        pieces = self.panels.start[:, None] + slots
        x = picked(b, np.where(slots < self.panels.width[:, None], pieces, NONE))
        first, second = (self.upper, self.lower) if transposed else (self.lower, self.upper)
        x = self._sweep(tiles, x, first, upward=True, divides=not transposed)
        x = self._sweep(tiles, x, second, upward=False, divides=transposed)
        return gather_rows(x.reshape(-1), (self.panel_of * PANEL + self.slot_of).astype(np.int32))

    def _sweep(
        self, tiles: Tracer, b: Tracer, used: np.ndarray, upward: bool, divides: bool
    ) -> Tracer:
        """Up the tree with the tiles that are `used`, or down it with their transposes."""
        owners, sources = (self.outer, self.inner) if upward else (self.inner, self.outer)
        batches = _Batches(self.levels if upward else self.levels.max() - self.levels, owners, 256)
        lefts = (batches.by_turn(used) % len(tiles)).astype(np.int32)
        rights, axes = batches.results_by_turn(sources), "ik" if upward else "ki"
        tasks = np.maximum(batches.tasks, 0).astype(np.int32)

        def terms(turn: Tracer, done: Tracer) -> Tracer:
            x, y = gather_rows(tiles, row(lefts, turn)), gather_rows(done, row(rights, turn))
            return _product(x, y, f"nt{axes} ntk ni")

        def finish(batch: Tracer, rest: Tracer, _: object) -> Tracer:
            if not divides:
                return rest
            return _product(gather_rows(tiles, row(tasks, batch)), rest, f"n{axes} nk ni")

        done = batches.run(b[0], lambda batch: gather_rows(b, row(tasks, batch)), terms, finish)
        return gather_rows(done, batches.places[:-1].astype(np.int32))
