"""Lowering for separate kernels: calls are inlined, and large operations have their own forms."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from neuralode.compiler.kernels import dense, shapes
from neuralode.compiler.kernels import rows as row_loops
from neuralode.compiler.loops import ir, pairs
from neuralode.compiler.loops.arrays import Array, clamp, dense_strides, integer, moved, view
from neuralode.compiler.loops.elements import (
    MEMBER,
    POSITION,
    Apply,
    Buffer,
    Coordinate,
    Expr,
    Load,
    Reduce,
    SegmentSum,
)
from neuralode.compiler.loops.lowering import Builder, Shared
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import INT32, INT64, Graph, Shape, Type, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import FFT, DenseRoutine

RECOMPUTED_SIZE = 2**18  # a smaller array stays in the cache
RECOMPUTED_WEIGHT = 2000
SEGMENT_TERMS = 32  # for each thread, on average
SORTED_RUN = 256


class KernelBuilder(pairs.PairBuilder):
    parent: "KernelBuilder | None" = None
    few_terms = 8  # a longer sum costs a kernel of its own

    def __init__(self, team: Team, block: ir.Block, shared: Shared) -> None:
        super().__init__(team, block, shared)
        self.fixed: set[Buffer] = set()  # made in this block, and never changed again
        self.sorted: dict[object, tuple[Load, Load]] = {}

    def nested(self, block: ir.Block, team: Team | None = None) -> Builder:
        if team is not None:
            return Builder(team, block, self.shared)
        inner = KernelBuilder(self.team, block, self.shared)
        inner.parent = self
        return inner

    def io(self, position: int, type: Type) -> Load:
        load, outermost = super().io(position, type), self
        while outermost.parent is not None:
            outermost = outermost.parent
        self.fixed.discard(load.buffer)
        outermost.fixed.add(load.buffer)
        return load

    def new_buffer(self, dtype: np.dtype, size: int, space: str, varying: bool) -> Buffer:
        self.fixed.add(buffer := super().new_buffer(dtype, size, space, varying))
        return buffer

    def _variable(self, type: Type, first: Array | None = None) -> Array:
        return self._changing(super()._variable(type, first))

    def _new_ref(self, depth: int, type: Type, fill: float) -> Array:
        return self._changing(super()._new_ref(depth, type, fill))

    def _changing(self, x: Array) -> Array:
        if isinstance(x.expr, Load):
            self.fixed.discard(x.expr.buffer)
        return x

    @staticmethod
    def _load(x: Array) -> Load:
        assert isinstance(x.expr, Load)
        return x.expr

    def is_recomputed(self, x: Array) -> bool:
        if x.size < RECOMPUTED_SIZE or x.expr.reduction or x.expr.weight >= RECOMPUTED_WEIGHT:
            return False
        return pairs.is_cheaper_than_its_table(x) and not _has_segment(x.expr)

    def shared_by(self, x: Array, var: Var, graph: Graph) -> Array:
        """Slices that share out a large array, such as its real and imaginary parts, compute it."""
        if x.size < RECOMPUTED_SIZE or x.expr.reduction or _has_segment(x.expr):
            return self.stored(x)
        readers = [op for op in graph.ops if any(arg is var for arg in op.args)]
        only_slices = all(op.primitive is arrays.SLICE for op in readers)
        if not only_slices or any(out is var for out in graph.outputs):
            return self.stored(x)
        return x if sum(op.outs[0].type.size for op in readers) <= x.size else self.stored(x)

    def _is_pinned(self, x: Array) -> bool:
        return self.is_free(x)

    def _call(
        self, args: list[Array], graph: Graph, places: Sequence[Load | None] = ()
    ) -> list[Array]:
        """A product is stored at the border, so that its kernel is the same in every call."""
        refs = {self._load(x).buffer for x, t in zip(args, graph.input_types) if t.ref}

        def reads_a_ref(x: Array) -> bool:
            return any(isinstance(n, Load) and n.buffer in refs for n in x.expr.walk())

        results = self.run(graph, [self.stored(x) for x in args])
        return [self.copied(x) if x.expr.reduction or reads_a_ref(x) else x for x in results]

    def _map(self, args: list[Array], body: Graph, shared: int, summed: int) -> list[Array]:
        """Each map is a kernel, with functions of its own."""
        outer, self.shared = self.shared, replace(self.shared, functions={})
        results = super()._map(args, body, shared, summed)
        self.shared = outer
        return results

    def _rows(self, args: list[Array], **params: Any) -> list[Array]:
        ready = [self.copied(x) if x.expr.reduction or _has_segment(x.expr) else x for x in args]
        return row_loops.lower(self, ready, **params)

    def _lapack(self, args: list[Array], routine: DenseRoutine) -> list[Array]:
        return dense.lower(self, routine, args)

    def _parts(self, kind: str, extents: Shape, body: Expr, shape: Shape) -> int:
        return shapes.parts(Reduce(kind, extents, body), shape)

    def tests_bounds(self, source: Array) -> bool:
        """Where one test serves a wide load."""
        return source.shape[-1] * source.expr.dtype.itemsize % 16 == 0

    def is_tiled(self, reduction: Reduce, shape: Shape) -> bool:
        return shapes.product(reduction, shape) is not None

    def _dense(self, x: Array) -> Load:
        whole = isinstance(x.expr, Load) and not (x.expr.offset or x.expr.children)
        if whole and x.expr.strides == view(x.expr.buffer, dense_strides(x.shape)).strides:  # type: ignore[attr-defined]
            return self._load(x)
        return self._load(self.copied(x))

    def fft(self, x: Array, lengths: Shape, inverse: bool, real: bool) -> Array:
        type = FFT.infer(Type(x.shape, x.expr.dtype), lengths=lengths, inverse=inverse, real=real)
        batch = type.size // prod(type.shape[-len(lengths) - (not (real and inverse)) :])
        source = self._load(self.copied(x)) if real and inverse else self._dense(x)
        target, written = self.allocate(type.shape, type.dtype, False), []
        if real and inverse:  # cuFFT overwrites a half spectrum, and needs its edges symmetric
            sizes, written = [*(1, 1, *lengths)[-3:]], [source]
            threads = 2 * batch * sizes[0] * sizes[1]
            self.block.append(ir.Routine("symmetrise", [source], written, [batch, *sizes], threads))
        self.block.append(ir.Transform(source, [target, *written], lengths, inverse, real, batch))
        return self.array(target, type.shape)

    def scatter_add(self, updates: Array, index: Array, rows: int) -> Array:
        """Each row sums the segment of the sorted index that names it."""
        if index.size <= 1 or rows * updates.size <= shapes.SMALL_WORK // 2:
            return super().scatter_add(updates, index, rows)
        rest = updates.shape[len(index.shape) :]
        updates = self.reshape(updates, (index.size, *rest))
        if updates.expr.reduction or _has_segment(updates.expr):
            updates = self.copied(updates)
        order, starts = self._segments(self.reshape(index, (index.size,)), rows)
        parts = max(1, index.size // rows // SEGMENT_TERMS)
        row = ((1, 1),) if rows > 1 else ()
        first, last = (Load(starts.buffer, k, row) for k in (0, 1))
        if parts > 1:
            first = Apply("add", [first, Coordinate(0, ((0, 1),))], INT32)  # type: ignore[assignment]
        term = moved(updates, [MEMBER, *range(2, 2 + len(rest))])
        sums = Array(SegmentSum(first, last, parts, order, term), (parts, rows, *rest))
        if parts > 1:
            return self.reduce(self.copied(sums), (0,), "sum")
        return self.array(moved(sums, [None, *range(1 + len(rest))]), (rows, *rest))

    def _segments(self, index: Array, rows: int) -> tuple[Load, Load]:
        """The stable order of `index`, and where each row starts in it. Sorted outside every loop
        in which it stays the same."""
        load, owner = self._in_memory(index), self
        while load.buffer not in owner.fixed and owner.parent is not None:
            owner = owner.parent
        if load.buffer not in owner.fixed or load.children:
            return self._sort(Array(load, index.shape), rows)
        key = load.signature, index.size, rows
        if key not in owner.sorted:
            owner.sorted[key] = owner._sort(Array(load, index.shape), rows)
        return owner.sorted[key]

    def _sort(self, index: Array, rows: int) -> tuple[Load, Load]:
        n = index.size
        inside = self._load(self.copied(Array(clamp(index.expr, integer(rows - 1)), (n,))))
        keys, spare = (self.allocate((n,), INT64, False) for _ in range(2))
        self.block.append(ir.Routine("sort_runs", [inside, keys], [keys], [n], n))
        width = SORTED_RUN
        while width < n:
            self.block.append(ir.Routine("merge_runs", [keys, spare], [spare], [n, width], n))
            keys, spare, width = spare, keys, 2 * width
        order, starts = (self.allocate((size,), INT32, False) for size in (n, rows + 1))
        found = [order, starts]
        self.block.append(
            ir.Routine("segments", [keys, *found], found, [n, rows], max(n, rows + 1))
        )
        return Load(order.buffer, 0, ((POSITION, 1),)), starts


def _has_segment(expr: Expr) -> bool:
    return any(isinstance(node, SegmentSum) for node in expr.walk())
