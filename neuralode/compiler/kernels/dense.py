"""Lowering a dense routine to calls of cuSOLVER or cuBLAS, with the loops before and after them.

The libraries want matrices by columns, and overwrite them. `runtime/cusolver.py` makes the calls.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, ArrayBuilder, dense_strides, integer, view
from neuralode.compiler.loops.elements import Apply, Coordinate, Expr, Load, Number
from neuralode.tracing.ir import BOOL, INT32, INT64
from neuralode.tracing.primitives.composites import DenseRoutine


def lower(builder: ArrayBuilder, routine: DenseRoutine, args: Sequence[Array]) -> list[Array]:
    """The results that `linalg/matrices/routines.py` describes."""
    calls = _Calls(builder, args[0].expr.dtype)
    results: list[Array] = getattr(calls, routine.name)(*args, **vars(routine))
    return [builder.array(*x) for x in results]


def _load(x: Array) -> Load:
    assert isinstance(x.expr, Load)
    return x.expr


class _Calls:
    def __init__(self, builder: ArrayBuilder, dtype: np.dtype) -> None:
        self.builder, self.dtype = builder, dtype

    def getrf(self, a: Array) -> list[Array]:
        """cuSOLVER takes a pivot of NaN for zero, so what is not finite is looked for first."""
        a = self.builder.stored(a)
        n, packed, is_finite = a.shape[0], self._by_columns(a), self._is_finite(a)
        pivots, order, sign = self._new(n, dtype=INT32), self._new(n, dtype=INT64), self._new()
        self._call("getrf", [packed, pivots], [n])
        arrays = [_load(x) for x in (pivots, order, sign)]
        self.builder.block.append(ir.Routine("permutation", arrays, arrays[1:], [n], n))
        return [self._where(is_finite, packed, np.nan), order, sign]

    def trsm(self, a: Array, b: Array, lower: bool, unit: bool) -> list[Array]:
        # Whichever way the triangle lies, it is copied without transposing.
        flipped = isinstance(a.expr, Load) and a.expr.stride(0) != 1
        triangle = self._by_columns(self.builder.transpose(a, (1, 0)) if flipped else a)
        x = self._by_columns(b)
        self._call("trsm", [triangle, x], [*b.shape, lower != flipped, unit, flipped])
        return [x]

    def potrf(self, a: Array) -> list[Array]:
        factor = self._by_columns(a)
        info = self._call("potrf", [factor], a.shape[:1])
        return [self._where(self._is_zero(info), self._triangle(factor, lower=True), np.nan)]

    def geqrf(self, a: Array, columns: int) -> list[Array]:
        (m, n), q = a.shape, self._by_columns(a, columns)
        weights = self._new(n)
        self._call("geqrf", [q, weights], [m, n])
        r = self.builder.copied(self._triangle(Array(q.expr, (n, n)), lower=False))
        self._call("orgqr", [q, weights], [m, columns, n])
        return [q, r]

    def syevd(self, a: Array) -> list[Array]:
        return self._iterated("syevd", a, self._new(a.shape[0]))[::-1]

    def gesdd(self, a: Array) -> list[Array]:
        m, n = a.shape
        return self._iterated("gesvd", a, self._new(m, n), self._new(n), self._new(n, n))[1:]

    def _iterated(self, name: str, a: Array, *results: Array) -> list[Array]:
        """What is left of `a`, and the `results`. A matrix that is not finite, on which an
        iteration may never end, is replaced by zeros and gives NaN."""
        a = self.builder.stored(a)
        is_finite = self._is_finite(a)
        arrays = [self._by_columns(self._where(is_finite, a, 0)), *results]
        has_converged = self._is_zero(self._call(name, arrays, a.shape))
        is_sound = self.builder.scalar(Apply("logical_and", [is_finite, has_converged], BOOL))
        return [self._where(is_sound, x, np.nan) for x in arrays]

    def _call(self, name: str, arrays: Sequence[Array], numbers: Sequence[int]) -> Array:
        """Returns the place of LAPACK's `info`."""
        info = self._new(dtype=INT32)
        loads = [_load(x) for x in (*arrays, info)]
        self.builder.block.append(ir.LapackCall(name, loads, list(map(int, numbers)), 0))
        return info

    def _new(self, *shape: int, dtype: np.dtype | None = None) -> Array:
        own = self.dtype if dtype is None else dtype
        buffer = self.builder.new_buffer(own, prod(shape), "frame", False)
        return Array(view(buffer, dense_strides(shape[::-1])[::-1]), shape)

    def _by_columns(self, x: Array, columns: int = 0) -> Array:
        place = self._new(x.shape[0], columns or x.shape[1])
        # Neighbouring threads write neighbouring addresses.
        target, source = (self.builder.transpose(y, (1, 0)) for y in (place, x))
        self.builder.store(_load(target), source)
        return place

    def _is_finite(self, a: Array) -> Expr:
        zeros = Array(Apply("subtract", [a.expr, a.expr], self.dtype), a.shape)
        return self._is_zero(self.builder.reduce(zeros, (0, 1), "sum"))

    def _is_zero(self, x: Array) -> Expr:
        operands = [self.builder.scalar(x.expr), integer(0, x.expr.dtype)]
        return self.builder.scalar(Apply("equal", operands, BOOL))

    def _where(self, test: Expr, x: Array, otherwise: float) -> Array:
        choices = [test, x.expr, Number(self.dtype.type(otherwise))]
        return Array(Apply("select", choices, self.dtype), x.shape)

    def _triangle(self, x: Array, lower: bool) -> Array:
        row, column = (Coordinate(0, ((axis, 1),)) for axis in range(2))
        return self._where(
            Apply("less_equal", [column, row] if lower else [row, column], BOOL), x, 0
        )
