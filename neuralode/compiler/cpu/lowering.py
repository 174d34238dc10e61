"""Lowering for the CPU, where large operations have forms of their own."""

from math import prod

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, moved
from neuralode.compiler.loops.fusion import LEAST_TRANSPOSED
from neuralode.compiler.loops.ir import Load, Number
from neuralode.compiler.loops.lowering import Builder
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Shape, Type
from neuralode.tracing.primitives.composites import FFT

SHORTEST_ROW = 4


class CpuBuilder(Builder):
    def nested(self, block: ir.Block, team: Team | None = None) -> Builder:
        return CpuBuilder(team or self.team, block, self.shared)

    def _moves_rows(self, index: Array, row: Shape) -> bool:
        """Whether a gather or scatter is large enough to be done a vector of each row at a time."""
        large = index.size > 1 and index.size * prod(row) >= LEAST_TRANSPOSED
        return self.team.kind == "vector" and large and max(row, default=0) >= SHORTEST_ROW

    def gather(self, x: Array, index: Array) -> Array:
        if not x.size or not self._moves_rows(index, x.shape[1:]) or index.size < x.shape[0] // 2:
            return super().gather(x, index)
        table = self._in_memory(x)
        if table.stride(0) == 1:
            table, columns = self.allocate(x.shape, table.dtype, False, leading=1), table
            self.store(table, Array(columns, x.shape))
        return self.copied(super().gather(Array(table, x.shape), index))

    def scatter_add(self, updates: Array, index: Array, rows: int) -> Array:
        shape, dtype = (rows, *updates.shape[len(index.shape) :]), updates.expr.dtype
        if not rows or not self._moves_rows(index, shape[1:]):
            return super().scatter_add(updates, index, rows)
        updates, table = self.stored(updates), self.allocate(shape, dtype, False, leading=1)
        self.store(table, Array(Number(dtype.type(0)), shape))
        store = ir.Store(self._indexed(table, shape, index), updates.expr, add=True)
        self.block.append(ir.Loop(updates.shape, [store], ordered=True))
        return self.copied(Array(table, shape))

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
