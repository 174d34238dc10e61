"""Lowering for the CPU, where large operations have forms of their own."""

from collections.abc import Sequence
from functools import reduce
from math import prod

from neuralode.compiler.codegen import metering, vector_maths
from neuralode.compiler.codegen.vectors import NATIVE
from neuralode.compiler.cpu import lapack, products, sparse_lu
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, moved, through_window, view
from neuralode.compiler.loops.elements import (
    REDUCED,
    Apply,
    Coordinate,
    Expr,
    Load,
    Number,
    Reduce,
    Scalar,
)
from neuralode.compiler.loops.fusion import LEAST_TRANSPOSED
from neuralode.compiler.loops.lowering import Builder
from neuralode.compiler.loops.pairs import PairBuilder, is_cheaper_than_its_table
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Graph, Shape, Type, type_of
from neuralode.tracing.primitives.arrays import GATHER, Window
from neuralode.tracing.primitives.composites import FFT, DenseRoutine, SparseRoutine

SHORTEST_ROW = 4
FEW_VECTORS, FEWEST_USES = 12, 6
RECOMPUTED_SIZE = 2**14  # a smaller array stays in the cache
RECOMPUTED_WEIGHT = 1000
APART = 16  # elements between two that are not to share a cache line
CHEAP = {*NATIVE} - {*vector_maths.NAMES}


class CpuBuilder(PairBuilder):
    def nested(self, block: ir.Block, team: Team | None = None) -> Builder:
        return CpuBuilder(team or self.team, block, self.shared)

    def is_recomputed(self, x: Array) -> bool:
        if self.team.kind != "vector" or x.size < RECOMPUTED_SIZE or x.expr.reduction:
            return False
        if x.expr.weight > RECOMPUTED_WEIGHT:
            return False
        nodes = list(x.expr.walk())
        plain = all(isinstance(i, Scalar) for n in nodes if isinstance(n, Load) for i in n.children)
        names = {n.name for n in nodes if isinstance(n, Apply)}
        table_bytes = 0 if "divide" in names else 8  # beside a load, dividing again is too slow
        return plain and names <= CHEAP and is_cheaper_than_its_table(x, table_bytes)

    def writes_out_sums(self, shape: Shape) -> bool:
        return self.team.kind == "vector" and prod(shape) >= RECOMPUTED_SIZE

    def contract(self, x: Array, y: Array, labels: tuple[str, str, str], guard: bool) -> Array:
        """A sum that is written out joins other loops, which a strided factor would leave without
        vectors. So that factor is copied first."""
        extents = dict(zip(labels[0] + labels[1], x.shape + y.shape))
        shape = tuple(extents[label] for label in labels[2])
        if self.writes_out_sums(shape) and prod(extents.values()) <= self.few_terms * prod(shape):
            along = labels[2][self.team.layout(shape)[2] or 0]
            x, y = (
                self._contiguous(z, names.index(along))
                if along in names and self.few_terms * z.size <= prod(shape)
                else z
                for z, names in zip((x, y), labels)
            )
        elif self.team.kind == "vector" and len(shape) == len(x.shape) == len(y.shape) == 2:
            x, y = (self._across(z, names, labels[2], extents) for z, names in zip((x, y), labels))
        return super().contract(x, y, labels, guard)

    def _across(self, x: Array, names: str, result: str, extents: dict[str, int]) -> Array:
        """A factor of a matrix product, transposed if its vectors would run along a short sum.

        Adding up the lanes of each result would then cost about as much as its terms.
        """
        lanes, along = self.team.lanes, self.team.layout(tuple(extents[k] for k in result))[2]
        if along is None or len(extents) != 3 or result[along] not in names:
            return x
        axis, uses = names.index(result[along]), extents[result[1 - along]]
        is_short = FEW_VECTORS * lanes >= x.shape[1 - axis] and x.shape[axis] >= lanes
        if not is_short or uses < FEWEST_USES or names[1 - axis] in result:
            return x
        x = self.stored(x)
        if not isinstance(x.expr, Load) or x.expr.stride(axis) == 1:
            return x
        turned = self.transpose(x, (1 - axis, axis))
        table = self.allocate(turned.shape, x.expr.dtype, False, leading=1)
        self.store(table, turned)
        return self.transpose(Array(table, turned.shape), (1 - axis, axis))

    def _contiguous(self, x: Array, axis: int) -> Array:
        strided = isinstance(x.expr, Load) and x.expr.stride(axis) not in (0, 1)
        return self.copied(x) if strided and self.team.layout(x.shape)[2] == axis else x

    def _in_memory(self, x: Array) -> Load:
        return super()._in_memory(x if self.is_free(x) else self.copied(x))

    def elementwise(self, name: str, args: Sequence[Array], result: Type) -> Array:
        return super().elementwise(name, [self._unless_gathered(x) for x in args], result)

    def place(self, *pieces: Array, shape: Shape, windows: Sequence[Window], mode: str) -> Array:
        """A short vector of scalars is put together in a register. Read whole from memory, it would
        have to wait until each of them had reached the cache."""
        n = prod(shape)
        is_short = self.team.kind == "vector" and 1 < n <= self.team.lanes and n in shape
        if not is_short or mode == "set" or any(x.size != 1 for x in pieces):
            return super().place(*pieces, shape=shape, windows=windows, mode=mode)
        axis, dtype = shape.index(n), pieces[0].expr.dtype
        terms: list[list[Expr]] = [[] for _ in range(n)]
        for x, window in zip(pieces, windows):
            terms[window[axis][0]].append(x.expr)
        items = [
            reduce(
                lambda a, b: self.scalar(Apply("add", [a, b], dtype)),
                own or [Number(dtype.type(0))],
            )
            for own in terms
        ]
        return self.copied(
            Array(Apply("listed", [Coordinate(0, ((axis, 1),)), *items], dtype), shape)
        )

    def _moves_rows(self, count: int, row: Shape) -> bool:
        """Whether a gather or scatter is large enough to be done a vector of each row at a time."""
        large = count > 1 and count * prod(row) >= LEAST_TRANSPOSED
        return self.team.kind == "vector" and large and max(row, default=0) >= SHORTEST_ROW

    def gather(self, x: Array, index: Array) -> Array:
        if not x.size or not self._moves_rows(index.size, x.shape[1:]):
            return super().gather(x, index)
        return super().gather(self._table(x, index.size), index)

    def _unless_gathered(self, x: Array) -> Array:
        """Gathered rows are stored before any arithmetic, which would then have no vectors."""
        if not isinstance(x.expr, Load) or self.is_free(x) or not x.shape:
            return x
        if not self._moves_rows(x.shape[0], x.shape[1:]):
            return x
        along = self.team.layout(x.shape)[2]
        return x if along is None or x.expr.stride(along) == 1 else self.copied(x)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """A large sum is computed in the layout that suits its vectors, and rearranged after."""
        regroups = [n for n in x.shape if n > 1] != [n for n in shape if n > 1]
        if regroups and x.expr.reduction and x.size >= LEAST_TRANSPOSED:
            x = self.stored(x)
        return super().reshape(x, shape)

    def reduce(self, x: Array, axes: Shape, kind: str) -> Array:
        return super().reduce(self._unless_gathered(x), axes, kind)

    def ends_in_one_loop(self, x: Array) -> bool:
        total = x.expr.reduction
        return self.team.kind == "vector" and bool(total and products.is_large(total, x.shape))

    def _reduced(self, kind: str, extents: Shape, body: Expr, shape: Shape) -> Array:
        """A long reduction to one number is done in parts, by the threads that made its terms."""
        parts, whole = metering.LOOP_TASKS, super()._reduced
        is_long = prod(shape) == 1 and prod(extents) >= metering.MANY_POINTS
        is_plain = all(isinstance(i, Scalar) for x in body.loads() for i in x.children)
        axes = [k for k, n in enumerate(extents) if n >= parts]
        if not (is_long and is_plain and axes) or self.team.kind != "vector" or self.team.member:
            return whole(kind, extents, body, shape)
        k = min(axes, key=lambda k: k == self.team.layout(extents)[2])
        axis, (length, rest) = REDUCED + k, divmod(extents[k], parts)
        moves = [(axis, 0, length), *((REDUCED + j, REDUCED + j, 1) for j in range(len(extents)))]
        part = Reduce(kind, (*extents[:k], length, *extents[k + 1 :]), through_window(body, moves))
        sums = view(self.new_buffer(body.dtype, parts * APART, "frame", False), [APART])
        self.store(sums, Array(part, (parts,)))
        total = whole(kind, (parts,), moved(Array(sums, (parts,)), [REDUCED]), shape)
        if not rest:
            return total
        last = body.reindexed({axis: (parts * length, axis if rest > 1 else None, 1)})
        others = whole(kind, (*extents[:k], rest, *extents[k + 1 :]), last, shape)
        return self.array(Apply(kind, [total.expr, others.expr], body.dtype), shape)

    def _table(self, x: Array, taken: int) -> Array:
        """`x` with contiguous rows, if enough of them are `taken` to pay for a copy."""
        x = self.stored(x)
        if not isinstance(x.expr, Load) or x.expr.stride(0) != 1 or 2 * taken < x.shape[0]:
            return x
        table = self.allocate(x.shape, x.expr.dtype, False, leading=1)
        self.store(table, x)
        return Array(table, x.shape)

    def _map(self, args: list[Array], body: Graph, shared: int, summed: int) -> list[Array]:
        """A table that every member gathers from is laid out once for all."""
        args, members = list(args), args[shared].shape[0]
        for op in body.ops:
            if op.primitive is GATHER and self._moves_rows(
                taken := type_of(op.args[1]).size, op.args[0].shape[1:]
            ):
                for k, var in enumerate(body.inputs[:shared]):
                    if var is op.args[0]:
                        args[k] = self._table(args[k], members * taken)
        return super()._map(args, body, shared, summed)

    def scatter_add(self, updates: Array, index: Array, rows: int) -> Array:
        shape, dtype = (rows, *updates.shape[len(index.shape) :]), updates.expr.dtype
        if not rows or not self._moves_rows(index.size, shape[1:]):
            return super().scatter_add(updates, index, rows)
        updates, table = self.stored(updates), self.allocate(shape, dtype, False, leading=1)
        self.store(table, Array(Number(dtype.type(0)), shape))
        store = ir.Store(self._indexed(table, shape, index), updates.expr, add=True)
        self.block.append(ir.Loop(updates.shape, [store], ordered=True))
        return self.copied(Array(table, shape))

    def _lapack(self, args: list[Array], routine: DenseRoutine | SparseRoutine) -> list[Array]:
        if self.team.kind == "lanes":  # the members' matrices are interleaved
            return self._call(args, routine.graph(*[Type(x.shape, x.expr.dtype) for x in args]))
        if isinstance(routine, SparseRoutine):
            return sparse_lu.lower(self, routine, args)
        return lapack.lower(self, routine, args)

    def fft(self, x: Array, lengths: Shape, inverse: bool, real: bool) -> Array:
        """A pass along each axis, in place but for the first and the one that changes the shape."""
        type = FFT.infer(Type(x.shape, x.expr.dtype), lengths=lengths, inverse=inverse, real=real)
        ndim = len(x.shape) - (inverse or not real)
        axes = range(ndim - len(lengths), ndim)
        source = self._in_memory(x)
        if any(index.varying for index in source.children):
            source = self._in_memory(self.copied(x))
        x, owned = Array(source, x.shape), False
        for axis in axes if inverse else reversed(axes):
            halves = real and axis == ndim - 1
            shape, y = type.shape if halves else x.shape, x
            if halves or not owned:
                y, owned = Array(self.allocate(shape, type.dtype, source.varying), shape), True
            order = [*range(axis), ndim - 1, *range(axis, ndim - 1), ndim]
            given, result = (moved(z, order[: len(z.shape)]) for z in (x, y))
            assert isinstance(given, Load)
            assert isinstance(result, Load)
            lines = shape[:axis] + shape[axis + 1 : ndim]
            n = lengths[axis - ndim]
            self.block.append(ir.LineTransform(given, result, lines, n, inverse, halves))
            x = y
        return x
