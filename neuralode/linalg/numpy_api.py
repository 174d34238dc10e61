"""Norms, determinants and powers. The rest of `np.linalg` is in `matrices/`."""

import math
from collections.abc import Sequence

import numpy as np

from neuralode.linalg.matrices import routines
from neuralode.linalg.matrices.common import for_each_matrix, guarded, square, unless_zero
from neuralode.linalg.matrices.systems import LinearSolve, inv
from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import inexact
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.numpy_api.reductions import axes_of, keeping, root, squared_size
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.tracer import ArrayLike, Axis, Tracer, implements, lift


def _vector_norm(x: Tracer, order: float, axis: int) -> Tracer:
    if order in (math.inf, -math.inf):
        return abs(x).max(axis) if order > 0 else abs(x).min(axis)
    if order == 0:
        return tnp.where(x != 0, 1, np.zeros_like(x.real)).sum(axis)
    return abs(x).sum(axis) if order == 1 else root((abs(x) ** order).sum(axis), order)


@implements(np.linalg.norm)
def _norm(
    x: ArrayLike, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> Tracer:
    x = inexact(x)
    axes = axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = root(squared_size(x).sum(axes))
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _vector_norm(x, ord, axes[0])
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        result = sums.max(axes) if ord > 0 else sums.min(axes)
    else:
        what = f"numpy.linalg.norm with ord={ord!r} over {len(axes)} axes"
        return on_constants(np.linalg.norm, (x, ord, axis, keepdims), {}, what)
    return keeping(result, x, axes, keepdims)


class _Determinant(Rule):
    """The determinant of a real matrix, or with `key="log"` the log of its size; then its sign."""

    name = "a determinant"

    def __init__(self, key: str) -> None:
        self.key = key

    def primal(self, *args: Tracer) -> list[Tracer]:
        packed, _, parity = routines.Getrf()(*args)
        pivots = packed.diagonal()
        value = tnp.log(abs(pivots)).sum() if self.key == "log" else parity * pivots.prod()
        return [value, parity * tnp.sign(pivots).prod()]

    def _gradient(self, a: Tracer) -> Tracer:
        inverse = LinearSolve(transposed=True)(a, lift(np.eye(len(a), dtype=a.dtype)))[0]
        return inverse if self.key == "log" else self(a)[0] * inverse

    def forward(self, active: Sequence[bool], a: Tracer) -> tuple[list[Tracer], Tracer]:
        return self(a), a

    def backward(
        self, active: Sequence[bool], a: Tracer, cotangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        seed = cotangents[0]
        return [None if seed is None else unless_zero(seed, seed * self._gradient(a))]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer | None]:
        return [guarded(tangents[0], self._gradient(args[0]), ("ij", "ij", "")), None]


def _by_cofactors(a: Tracer) -> Tracer:
    """A small determinant as a polynomial, whose derivative exists for singular matrices too."""
    n = a.shape[-1]
    if n == 1:
        return a[..., 0, 0].copy()
    minors = [np.delete(a[..., 1:, :], k, -1) for k in range(n)]
    terms = [(-1) ** k * a[..., 0, k] * _by_cofactors(lift(m)) for k, m in enumerate(minors)]
    return sum(terms[1:], terms[0])


@implements(np.linalg.det)
def _det(a: ArrayLike) -> Tracer:
    a = square(a)
    if a.shape[-1] <= 3:
        return _by_cofactors(a)
    if a.is_complex:
        return on_constants(np.linalg.det, (a,), {}, "A complex determinant beyond 3 by 3")
    return for_each_matrix(_Determinant("value"), a)[0]


@implements(np.linalg.slogdet)
def _slogdet(a: ArrayLike) -> tuple[Tracer, Tracer]:
    a = square(a)
    if a.is_complex:
        return on_constants(np.linalg.slogdet, (a,), {}, "numpy.linalg.slogdet of complex numbers")
    size, sign = for_each_matrix(_Determinant("log"), a)
    return np.linalg.slogdet(np.eye(1))._replace(sign=sign, logabsdet=size)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Tracer, n: int) -> Tracer:
    if n < 0:
        return _matrix_power(inv(a), -n)
    if n < 2:
        return a.copy() if n else 0 * a + np.eye(square(a).shape[-1], dtype=int)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half
