"""Lowering for the CPU, where large operations have forms of their own."""

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, moved
from neuralode.compiler.loops.ir import Load
from neuralode.compiler.loops.lowering import Builder
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Shape, Type
from neuralode.tracing.primitives.composites import FFT


class CpuBuilder(Builder):
    def nested(self, block: ir.Block, team: Team | None = None) -> Builder:
        return CpuBuilder(team or self.team, block, self.shared)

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
