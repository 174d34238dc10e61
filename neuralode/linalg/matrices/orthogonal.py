"""The QR factorisation, and least squares. Where the rank is deficient, derivatives are NaN."""

from collections.abc import Sequence

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.matrices import routines
from neuralode.linalg.matrices.common import (
    MatrixRule,
    Seeds,
    complex_columns,
    for_each_matrix,
    matrices,
    real_columns,
    real_matrix,
    undefined,
    unless_constant,
    unless_zero,
)
from neuralode.linalg.matrices.symmetric import eigenpairs
from neuralode.linalg.matrices.systems import LinearSolve
from neuralode.tracing import tnp
from neuralode.tracing.ir import FLOAT64, INT32
from neuralode.tracing.numpy_api.arithmetic import make_complex, where
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.numpy_api.reductions import squared_size
from neuralode.tracing.numpy_api.shapes import broadcast_to
from neuralode.tracing.primitives import arrays
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import ArrayLike, Operand, Tracer, lift, unsupported

_EPS = float(np.finfo(float).eps)
_QR_RESULT: type = type(np.linalg.qr(np.eye(0)))  # a named tuple with no public name


def _zeros(like: Tracer, *shape: int) -> Tracer:
    return Tracer(arrays.full(shape, 0, like.dtype), weak=like.weak)


def _is_dependent(r: Tracer, rows: int) -> Tracer:
    """Whether some column lies among those before it, to rounding."""
    noise = 8 * rows**0.5 * float(np.finfo(r.dtype).eps) * abs(r).max(0)
    return (abs(r.diagonal()) <= noise).any()


class _Householder(MatrixRule):
    """A matrix that is not wide → Q of its own shape, the square R, and `more` columns of Q.

    Those last get their derivatives from `_completed`.
    """

    name = "linalg.qr"

    def __init__(self, more: int = 0) -> None:
        self.key = self.more = more

    def primal(self, *args: Tracer) -> list[Tracer]:
        n = args[0].shape[1]
        q, r = routines.Geqrf(n + self.more)(*args)
        return [q[:, :n], r, q[:, n:]] if self.more else [q, r]

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Seeds
    ) -> Seeds:
        q, r = residuals[1:3]
        of_q, of_r = (tnp.zeros_like(x) if c is None else c for x, c in zip((q, r), cotangents))
        index, inner = np.arange(len(r)), r @ of_r.T - of_q.T @ q
        mirrored = where(index[:, None] >= index, inner, inner.T)
        result = LinearSolve("upper")(r, (of_q + q @ mirrored).T)[0].T
        seeds = tnp.concatenate([of_q, of_r])
        return [unless_zero(seeds, result) + undefined(_is_dependent(r, len(q)), seeds).sum()]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> Seeds:
        (q, r, *more), seed = self(*args), tangents[0]
        divided = LinearSolve("upper", transposed=True)(r, seed.T)[0].T
        divided = divided + undefined(_is_dependent(r, len(q)), seed).sum()
        index, inner = np.arange(len(r)), q.T @ divided
        upper = where(index[:, None] < index, inner + inner.T, 0)
        upper = where(index[:, None] == index, inner, upper)
        found = [unless_zero(seed, divided - q @ upper), unless_zero(seed, upper @ r)]
        return [*found, *[None] * len(more)]


class _WithDerivativesOf(MatrixRule):
    """(x, formula) → x, with the derivatives of a formula that equals it where it is finite."""

    name = "linalg.qr"

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [args[0]]

    def backward(self, active: Sequence[bool], residuals: object, cotangents: Seeds) -> Seeds:
        return [None, cotangents[0]]

    def tangent(self, args: Sequence[Tracer], tangents: Seeds) -> Seeds:
        return [tangents[1]]


def _completed(a: Tracer) -> list[Tracer]:
    """The square Q of a tall matrix, and the square R.

    As a product of n reflections, Q - I has rank n. So its first n columns fix the others.
    """
    m, n = a.shape
    q, r, rest = _Householder(m - n)(a)
    if not q.is_constant:
        moved = q - np.eye(m, n)
        weights, is_singular = LinearSolve(transposed=True)(moved[:n], q[n:].T)
        formula = (moved @ weights) * where(is_singular, np.nan, 1)
        (rest,) = _WithDerivativesOf()(stop_gradient(rest), formula)
    return [tnp.concatenate([q, rest], 1), r]


def _factors(a: Tracer, complete: bool) -> tuple[Tracer, Tracer]:
    *batch, m, n = a.shape
    if not (m and n):
        k = m if complete else 0
        return _zeros(a, *batch, m, k) + np.eye(m, k), _zeros(a, *batch, k, n)
    if complete and m > n:
        q, r = for_each_matrix(_completed, a)
        return q, tnp.concatenate([r, _zeros(a, *batch, m - n, n)], -2)
    q, r = for_each_matrix(_Householder(), a[..., :m])
    return q, tnp.concatenate([r, q.mT @ a[..., m:]], -1) if n > m else r


@unless_constant(np.linalg.qr)
def _qr(a: ArrayLike, mode: str = "reduced") -> Tracer | tuple[Tracer, Tracer]:
    a = matrices(a)
    if a.is_complex or mode == "raw":
        return on_constants(np.linalg.qr, (a, mode), {}, 'qr of complex numbers or in mode "raw"')
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'mode is "reduced", "complete" or "r", not {mode!r}.')
    q, r = _factors(a, mode == "complete")
    return r if mode == "r" else _QR_RESULT(q, r)


@unless_constant("scipy.linalg.qr")
def _scipy_qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Tracer, ...]:
    a = matrices(a)
    if a.is_complex or mode == "raw" or pivoting:
        what = 'qr of complex numbers, with pivoting or in mode "raw"'
        return on_constants("scipy.linalg.qr", (a,), {"mode": mode, "pivoting": pivoting}, what)
    if mode not in ("full", "economic", "r"):
        raise ValueError(f'mode is "full", "economic" or "r", not {mode!r}.')
    q, r = _factors(a, mode == "full")
    if mode != "r":
        return q, r
    *batch, m, n = a.shape
    return (tnp.concatenate([r, _zeros(a, *batch, m - r.shape[-2], n)], -2),)


class _PseudoInverse(MatrixRule):
    """(a, b, cutoff) → a⁺ b, or a⁺ᵀ b if `transposed`, and the rank of `a`, which is not wide.

    Singular values up to `cutoff` times the largest count as zero. Below full rank the result jumps
    with almost any change of `a`, so only `b` then has a derivative.
    """

    name = "linalg.lstsq"

    def __init__(self, transposed: bool) -> None:
        self.key = self.transposed = transposed

    def primal(self, *args: Tracer) -> list[Tracer]:
        a, b, cutoff = args
        u, s, vt = routines.Gesdd()(a)
        is_dropped = s <= cutoff * s[0]
        into, back = (vt, u) if self.transposed else (u.T, vt.T)
        x = back @ where(is_dropped[:, None], 0, into @ b / s[:, None])
        return [x, (~is_dropped).sum().astype(INT32)]

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Sequence[Tracer]
    ) -> Seeds:
        (a, b, cutoff, x, rank), seed = residuals, cotangents[0]
        adjoint = unless_zero(seed, _PseudoInverse(not self.transposed)(a, seed, cutoff)[0])
        if not active[0]:
            return [None, adjoint, None]
        # Either way the loss changes as ⟨short, d(a⁺) long⟩, given a⁺ long and a⁺ᵀ short.
        long, of_long, of_short = (seed, adjoint, x) if self.transposed else (b, x, adjoint)
        again = _PseudoInverse(False)(a, of_short, cutoff)[0]
        result = (long - a @ of_long) @ again.T - of_short @ of_long.T
        return [unless_zero(seed, result) + undefined(rank < a.shape[1], seed).sum(), adjoint, None]

    def tangent(self, args: Sequence[Tracer], tangents: Seeds) -> Seeds:
        (a, b, cutoff), (da, db, _) = args, tangents
        result = None if db is None else unless_zero(db, self(a, db, cutoff)[0])
        if da is None:
            return [result, None]
        (x, rank), other = self(*args), _PseudoInverse(not self.transposed)
        # d(a⁺) = -a⁺ da a⁺ + a⁺ a⁺ᵀ daᵀ (I - a a⁺)
        if self.transposed:
            moved = da @ other(a, x, cutoff)[0]
            change = moved - self(a, a.T @ moved + da.T @ x, cutoff)[0]
        else:
            change = self(a, other(a, da.T @ (b - a @ x), cutoff)[0] - da @ x, cutoff)[0]
        change = unless_zero(da, change) + undefined(rank < a.shape[1], da).sum()
        return [change if result is None else result + change, None]


def _singular_values(a: Tracer) -> Tracer:
    """As the eigenvalues of [[0, R], [Rᵀ, 0]], which have derivatives and keep their digits."""
    r = _factors(a if a.shape[-2] >= a.shape[-1] else a.mT, complete=False)[1]
    rows = [tnp.concatenate(x, -1) for x in ([tnp.zeros_like(r), r], [r.mT, tnp.zeros_like(r)])]
    return abs(eigenpairs(tnp.concatenate(rows, -2))[0][..., : r.shape[-1]])


def _least_squares(a: Tracer, b: Tracer, cutoff: Operand) -> list[Tracer]:
    """The solution, rank and singular values for columns `b`. As in NumPy, in double precision."""
    m, n = a.shape[-2:]
    if a.is_complex:
        x, rank, s = _least_squares(real_matrix(a), real_columns(b), cutoff)
        return [complex_columns(x), rank // 2, (s[..., ::2] + s[..., 1::2]) / 2]
    if b.is_complex:
        x, rank, s = _least_squares(a, tnp.concatenate([b.real, b.imag], -1), cutoff)
        return [make_complex(x[..., : b.shape[-1]], x[..., b.shape[-1] :]), rank, s]
    if not (m and n and b.shape[-1]):
        unsupported("lstsq of an empty system")
    double, limit = a.astype(FLOAT64), stop_gradient(lift(cutoff)).astype(FLOAT64).reshape(1, 1)

    def solve(a: Tracer, b: Tracer, limit: Tracer) -> list[Tracer]:
        return _PseudoInverse(transposed=m < n)(a.T if m < n else a, b, limit[0, 0])

    x, rank = for_each_matrix(solve, double, b.astype(FLOAT64), limit)
    s = broadcast_to(_singular_values(double), (*rank.shape, min(m, n)))
    x, s = (Tracer(arrays.cast(y.value, a.dtype), weak=a.weak) for y in (x, s))
    return [x, rank, s]


def _fitted(a: Tracer, b: Tracer, cutoff: Operand | None, least: float) -> tuple[Tracer, ...]:
    """What `lstsq` returns, with an axis of residuals for a vector `b` too."""
    m, n = a.shape[-2:]
    if not b.ndim or b.shape[-min(2, b.ndim)] != m:
        raise np.linalg.LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}.")
    columns = b[:, None] if b.ndim == 1 else b
    if cutoff is None:
        cutoff = max(least, _EPS * max(m, n))
    cutoff = stop_gradient(lift(cutoff))
    x, rank, s = _least_squares(a, columns, where(cutoff < 0, _EPS / 2, cutoff))
    squares = squared_size(columns - a @ x).sum(-2)
    # There are none below full rank. Compiled code cannot change a shape, and says so with NaN.
    if m <= n or (not rank.ndim and rank.known() is not None and rank < n):
        squares = squares[..., :0]
    return x[..., 0] if b.ndim == 1 else x, where(rank[..., None] < n, np.nan, squares), rank, s


@unless_constant(np.linalg.lstsq)
def _lstsq(a: ArrayLike, b: ArrayLike, rcond: Operand | None = None) -> tuple[Tracer, ...]:
    a, b = promote(matrices(a), b)
    if max(a.ndim, b.ndim) > 2:
        raise np.linalg.LinAlgError(
            f"numpy.linalg.lstsq takes one system, not the shapes {a.shape} and {b.shape}. "
            "scipy.linalg.lstsq takes a batch."
        )
    return _fitted(a, b, rcond, 0.0)


@unless_constant("scipy.linalg.lstsq")
def _scipy_lstsq(
    a: ArrayLike,
    b: ArrayLike,
    cond: Operand | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Tracer | None, ...]:
    if lapack_driver not in (None, "gelsd", "gelss", "gelsy"):
        raise ValueError(f'lapack_driver is "gelsd", "gelss" or "gelsy", not {lapack_driver!r}.')
    a, b = promote(matrices(a), b)
    x, squares, rank, s = _fitted(a, b, cond, float(np.finfo(a.real_dtype).eps))
    if lapack_driver == "gelsy":
        return x, squares[..., :0], rank.astype(int), None
    return x, squares[..., 0] if b.ndim == 1 and squares.size else squares, rank.astype(int), s
