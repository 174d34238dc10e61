"""Square linear systems: general, triangular, and positive definite with Cholesky's factor."""

from collections.abc import Sequence

import numpy as np

from neuralode.linalg.matrices import routines
from neuralode.linalg.matrices.common import (
    MatrixRule,
    Seeds,
    complex_columns,
    complex_matrix,
    for_each_matrix,
    guarded,
    hermitian,
    real_columns,
    real_matrix,
    square,
    unless_constant,
    unless_failed,
    unless_zero,
)
from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import make_complex, where
from neuralode.tracing.primitives import control
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import ArrayLike, Tracer, implements, lift

SINGULAR = (
    "Singular matrix. Add a small multiple of the identity to it, or use np.linalg.lstsq for the "
    "shortest solution."
)
INDEFINITE = (
    "Matrix is not positive definite. If only rounding makes it so, add a small multiple of the "
    "identity to it."
)


class LinearSolve(MatrixRule):
    """(a, b) → the columns x with `a @ x = b` or `a.T @ x = b`, and whether `a` is singular.

    Its `form` is "full", or the triangle, "lower" or "upper", outside which `a` stays zero.
    """

    name = "linalg.solve"

    def __init__(self, form: str = "full", transposed: bool = False) -> None:
        self.key = self.form, self.transposed = form, transposed

    def primal(self, *args: Tracer) -> list[Tracer]:
        a, b = args
        if self.form != "full":
            substitute = routines.Trsm(lower=(self.form == "lower") != self.transposed)
            return [*substitute(a.T if self.transposed else a, b), (a.diagonal() == 0).any()]
        packed, order, _ = routines.Getrf()(a)
        return [routines.substitute(packed, order, b, self.transposed), _has_lost_pivot(packed)]

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Sequence[Tracer]
    ) -> Seeds:
        (a, _, x, _), seed = residuals, cotangents[0]
        adjoint = unless_zero(seed, LinearSolve(self.form, not self.transposed)(a, seed)[0])
        outer = ("ik", "jk", "ji" if self.transposed else "ij")
        return [-guarded(adjoint, x, outer) if active[0] else None, adjoint]

    def tangent(self, args: Sequence[Tracer], tangents: Seeds) -> Seeds:
        (a, b), (da, change) = args, tangents
        if da is not None:
            shift = guarded(da, self(a, b)[0], ("ji" if self.transposed else "ij", "jk", "ik"))
            change = -shift if change is None else change - shift
        return [None if change is None else unless_zero(change, self(a, change)[0]), None]


def _has_lost_pivot(packed: Tracer) -> Tracer:
    """Whether a pivot is no more than the rounding in what was subtracted from it.

    Where NumPy finds a zero, a fused multiply-add or another order of sums may leave that much.
    """
    index = np.arange(len(packed))
    subtracted = where(index[:, None] < index, abs(packed * packed.T), 0).sum(0)
    eps, pivots = float(np.finfo(packed.dtype).eps), abs(packed.diagonal())
    noise = 8 * eps * subtracted
    is_lost = ((pivots <= noise) & (noise < np.inf)).any()
    if len(packed) < 3:
        return is_lost
    # What was subtracted may be rounding itself. That costs more to follow, so only for a suspect.
    shares = pivots / where(index[:, None] <= index, abs(packed), 0).max(0)

    def is_inherited() -> Tracer:
        error = eps * _amplification(packed, (-shares).argmax())
        return (error >= 0.5) & (error < np.inf)

    return control.cond(~is_lost & (shares.min() < eps**0.5), is_inherited, lambda: is_lost)


def _amplification(packed: Tracer, k: Tracer) -> Tracer:
    """The relative error of pivot `k`, if each product in L U has an independent one of 1.

    To first order a change E in the matrix changes that pivot by the share (L⁻¹ E U⁻¹)[k, k].
    """
    index = np.arange(len(packed))
    unit = (index == k).astype(packed.dtype)[:, None]
    (row,) = routines.Trsm(lower=False, unit=True)(packed.T, unit)
    (column,) = routines.Trsm(lower=False)(packed, unit)
    left = row * where(index[:, None] > index, packed, index[:, None] == index)
    right = where(index[:, None] <= index, packed, 0) * column.T
    return tnp.sqrt(((left * left).sum(0) * (right * right).sum(1)).sum())


def _solved(form: str, a: Tracer, b: Tracer) -> Tracer:
    """For operands of one precision. A complex triangle must have a real diagonal."""
    n = a.shape[-1]
    if not b.ndim or b.shape[-min(2, b.ndim)] != n:
        raise ValueError(f"A system of shape {a.shape} cannot have a right side of {b.shape}.")
    if b.ndim == 1:
        return _solved(form, a, b[:, None])[..., 0]
    if a.is_complex:
        return complex_columns(_solved(form, real_matrix(a), real_columns(b)))
    if b.is_complex:
        return make_complex(_solved(form, a, b.real), _solved(form, a, b.imag))
    if 0 in b.shape[-2:]:
        return a @ b
    x, is_singular = for_each_matrix(LinearSolve(form), a, b)
    return unless_failed(is_singular, x, SINGULAR)


@implements(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Tracer:
    return _solved("full", *promote(square(a), b))


@implements(np.linalg.inv)
def inv(a: ArrayLike) -> Tracer:
    a = square(a)
    return solve(a, lift(np.eye(a.shape[-1], dtype=a.real_dtype)))


@unless_constant("scipy.linalg.solve_triangular")
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans is 0, 1, 2, "N", "T" or "C", not {trans!r}.')
    a, b = promote(square(a), b)
    if trans not in (0, "N"):
        a, lower = a.mT.conj() if trans in (2, "C") else a.mT, not lower
    index = np.arange(a.shape[-1])
    is_diagonal = index[:, None] == index
    a = where(index[:, None] >= index if lower else index[:, None] <= index, a, 0)
    form = "lower" if lower else "upper"
    if unit_diagonal or not a.is_complex:
        return _solved(form, where(is_diagonal, 1, a) if unit_diagonal else a, b)
    # With a real diagonal, the real form of a triangle is a triangle.
    pivots = where(is_diagonal, a, 0).sum(-2, keepdims=True)
    phases = where(pivots == 0, 1, pivots.conj() / abs(pivots))
    x = _solved(form, where(is_diagonal, abs(pivots), a * phases), b)
    return x * (phases[..., 0, :] if b.ndim == 1 else phases.mT)


def _lower_half(x: Tracer) -> Tracer:
    """The lower triangle, with half of the diagonal."""
    index = np.arange(len(x))
    return where(index[:, None] > index, x, where(index[:, None] == index, x / 2, 0))


class _Cholesky(MatrixRule):
    """A matrix that stays symmetric → its lower factor L, and whether it has none."""

    name = "linalg.cholesky"

    def primal(self, *args: Tracer) -> list[Tracer]:
        (factor,) = routines.Potrf()(*args)
        return [factor, ~(factor.diagonal() > 0).all() & tnp.isfinite(args[0]).all()]

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Sequence[Tracer]
    ) -> Seeds:
        factor, seed, divide = residuals[1], cotangents[0], LinearSolve("lower", transposed=True)
        inner = _lower_half(guarded(seed, factor, ("kj", "ki", "ij")))
        return [unless_zero(seed, divide(factor, divide(factor, inner)[0].T)[0].T)]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> Seeds:
        factor, seed, divide = self(*args)[0], tangents[0], LinearSolve("lower")
        inner = divide(factor, divide(factor, seed)[0].T)[0]
        return [unless_zero(seed, factor @ _lower_half(inner)), None]


@unless_constant(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tracer:
    a = hermitian(square(a), lower=not upper)
    if not a.shape[-1]:
        return a
    factor, failed = for_each_matrix(_Cholesky(), real_matrix(a) if a.is_complex else a)
    factor = unless_failed(failed, factor, INDEFINITE)
    factor = complex_matrix(factor) if a.is_complex else factor
    return factor.mT.conj() if upper else factor


@unless_constant("scipy.linalg.cholesky")
def _scipy_cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tracer:
    return cholesky(a, upper=not lower)


@unless_constant("scipy.linalg.cho_factor")
def _cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tracer, bool]:
    factor = cholesky(a, upper=not lower)
    index = np.arange(factor.shape[-1])
    return where(index[:, None] >= index if lower else index[:, None] <= index, factor, a), lower


@unless_constant("scipy.linalg.cho_solve")
def _cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (factor, lower), x = c_and_lower, lift(b)
    if x.ndim == 1:
        return _cho_solve(c_and_lower, x[:, None])[..., 0]
    for trans in "NC" if lower else "CN":
        x = solve_triangular(factor, x, trans, bool(lower))
    return x
