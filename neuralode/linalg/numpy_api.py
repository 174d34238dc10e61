"""Norms, linear systems and determinants."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from neuralode.linalg import dense_lu
from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import inexact, make_complex
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.numpy_api.joining import concatenate
from neuralode.tracing.numpy_api.reductions import axes_of, keeping, root, squared_size
from neuralode.tracing.numpy_api.shapes import broadcast_to
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import map_rows
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.promotion import promote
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


def _guarded(seed: Tracer, other: Tracer, labels: tuple[str, str, str]) -> Tracer:
    return Tracer(arrays.contract(seed.value, other.value, labels, guard=True))


def _unless_zero(seed: Tracer, result: Tracer) -> Tracer:
    """A zero seed contributes exactly zero, even through a singular matrix."""
    return tnp.where((seed != 0).any(), result, 0)


class _LinearSolve(Rule):
    """`a @ x = b` for real matrices, differentiated implicitly."""

    key, name = "solve", "linalg.solve"

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [dense_lu.solve(dense_lu.factor(args[0]), args[1])]

    def forward(
        self, active: Sequence[bool], a: Tracer, b: Tracer
    ) -> tuple[list[Tracer], tuple[Tracer, Tracer]]:
        (x,) = self(a, b)
        return [x], (a, x)

    def backward(
        self, active: Sequence[bool], residuals: tuple[Tracer, Tracer], cotangents: Sequence[Tracer]
    ) -> list[Tracer | None]:
        a, x = residuals
        adjoint = _unless_zero(cotangents[0], self(a.T, cotangents[0])[0])
        return [-_guarded(adjoint, x, ("ik", "jk", "ij")) if active[0] else None, adjoint]

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        (a, b), (da, change) = args, tangents
        if da is not None:
            shift = _guarded(da, self(a, b)[0], ("ij", "jk", "ik"))
            change = -shift if change is None else change - shift
        if change is None:
            return [None]
        return [_unless_zero(change, self(a, change)[0])]


class _Determinant(Rule):
    """The determinant of a real matrix, or with `key="log"` the log of its size; then its sign."""

    name = "a determinant"

    def __init__(self, key: str) -> None:
        self.key = key

    def primal(self, *args: Tracer) -> list[Tracer]:
        packed, _, parity = dense_lu.factor(args[0])
        pivots = packed.diagonal()
        value = tnp.log(abs(pivots)).sum() if self.key == "log" else parity * pivots.prod()
        return [value, parity * tnp.sign(pivots).prod()]

    def _gradient(self, a: Tracer) -> Tracer:
        return _inv(a).T if self.key == "log" else self(a)[0] * _inv(a).T

    def forward(self, active: Sequence[bool], a: Tracer) -> tuple[list[Tracer], Tracer]:
        return self(a), a

    def backward(
        self, active: Sequence[bool], a: Tracer, cotangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        seed = cotangents[0]
        return [None if seed is None else _unless_zero(seed, seed * self._gradient(a))]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer | None]:
        return [_guarded(tangents[0], self._gradient(args[0]), ("ij", "ij", "")), None]


def _square(a: ArrayLike) -> Tracer:
    a = inexact(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"Expected square matrices, but got the shape {a.shape}.")
    return a


def _for_each_matrix(rule: Callable[..., list[Tracer]], *stacks: Tracer) -> list[Tracer]:
    batch = np.broadcast_shapes(*[x.shape[:-2] for x in stacks])
    if batch:
        rows = [broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in stacks]
        results = map_rows(lambda row: (rule(*row), None), rows)[0]
        results = [x.reshape(batch + x.shape[1:]) for x in results]
    else:
        results = rule(*stacks)
    return [Tracer(x.value, weak=stacks[0].weak) for x in results]


@implements(np.linalg.solve)
def _solve(a: ArrayLike, b: ArrayLike) -> Tracer:
    a, b = promote(_square(a), b)
    n = a.shape[-1]
    if not b.ndim or b.shape[-min(2, b.ndim)] != n:
        raise ValueError(f"A system of shape {a.shape} cannot have a right side of {b.shape}.")
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if a.is_complex:
        real = concatenate([concatenate(r, -1) for r in ([a.real, -a.imag], [a.imag, a.real])], -2)
        x = _solve(real, concatenate([b.real, b.imag], -2))
        return make_complex(x[..., :n, :], x[..., n:, :])
    if b.is_complex:
        return make_complex(_solve(a, b.real), _solve(a, b.imag))
    return _for_each_matrix(_LinearSolve(), a, b)[0]


@implements(np.linalg.inv)
def _inv(a: ArrayLike) -> Tracer:
    a = _square(a)
    return _solve(a, lift(np.eye(a.shape[-1], dtype=a.real_dtype)))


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
    a = _square(a)
    if a.shape[-1] <= 3:
        return _by_cofactors(a)
    if a.is_complex:
        return on_constants(np.linalg.det, (a,), {}, "A complex determinant beyond 3 by 3")
    return _for_each_matrix(_Determinant("value"), a)[0]


@implements(np.linalg.slogdet)
def _slogdet(a: ArrayLike) -> tuple[Tracer, Tracer]:
    a = _square(a)
    if a.is_complex:
        return on_constants(np.linalg.slogdet, (a,), {}, "numpy.linalg.slogdet of complex numbers")
    size, sign = _for_each_matrix(_Determinant("log"), a)
    return np.linalg.slogdet(np.eye(1))._replace(sign=sign, logabsdet=size)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Tracer, n: int) -> Tracer:
    if n < 0:
        return _matrix_power(_inv(a), -n)
    if n < 2:
        return a.copy() if n else 0 * a + np.eye(_square(a).shape[-1], dtype=int)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half
