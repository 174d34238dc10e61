"""Eigenvalues and eigenvectors of symmetric matrices.

Within a repeated eigenvalue the vectors are arbitrary, and have no derivative. Setting that to zero
would be wrong even for a smooth loss such as V f(w) Vᵀ, so it is NaN wherever it is needed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.matrices import routines
from neuralode.linalg.matrices.common import (
    MatrixRule,
    Seeds,
    for_each_matrix,
    guarded,
    hermitian,
    real_matrix,
    square,
    undefined,
    unless_constant,
    unless_zero,
)
from neuralode.linalg.matrices.systems import cholesky, solve_triangular
from neuralode.tracing import tnp
from neuralode.tracing.adapting import signs
from neuralode.tracing.numpy_api.arithmetic import where
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import ArrayLike, Tracer

_EIGH_RESULT: type = type(np.linalg.eigh(np.eye(0)))  # a named tuple with no public name


def _rounding(x: Tracer) -> float:
    """The relative error that a factorisation of this size leaves."""
    return 8 * len(x) ** 0.5 * float(np.finfo(x.dtype).eps)


def _shares(w: Tracer) -> Tracer:
    """Row i averages over the eigenvalues that tie with w[i], as `np.max` shares a tie."""
    ties = (~(abs(w - w[:, None]) > _rounding(w) * abs(w).max())).astype(w.dtype)
    return ties / ties.sum(1, keepdims=True)


def _over_gaps(x: Tracer, w: Tracer) -> tuple[Tracer, Tracer]:
    """x[i, j] / (w[j] - w[i]), with zero at the pairs that are too close; and those pairs.

    A quotient needs more digits of a gap than a tie does.
    """
    least = max(_rounding(w), float(np.finfo(w.dtype).eps) ** 0.75)
    gaps, index = w - w[:, None], np.arange(len(w))
    is_close = abs(gaps) <= least * abs(w).max()
    return where(is_close, 0, x / where(is_close, 1, gaps)), is_close & (index[:, None] != index)


class _Eigenpairs(MatrixRule):
    """A matrix that stays symmetric → its ascending eigenvalues, and eigenvectors of any signs."""

    name = "linalg.eigh"

    def primal(self, *args: Tracer) -> list[Tracer]:
        return routines.Syevd()(*args)

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Seeds
    ) -> Seeds:
        (_, w, v), (of_values, of_vectors) = residuals, cotangents
        of_values = tnp.zeros_like(w) if of_values is None else of_values
        if of_vectors is None:
            return [unless_zero(of_values, v * (of_values @ _shares(w)) @ v.T)]
        inner, is_close = _over_gaps(v.T @ of_vectors, w)
        inner = where(np.eye(len(w), dtype=bool), of_values, inner)
        seeds = tnp.concatenate([of_values[None], of_vectors])
        return [unless_zero(seeds, v @ inner @ v.T) + undefined(is_close.any(0), seeds).sum()]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> Seeds:
        (w, v), seed = self(*args), tangents[0]
        inner = v.T @ guarded(seed, v, ("ij", "jk", "ik"))
        slopes = inner.diagonal()
        turns, is_close = _over_gaps(inner, w)
        # The vectors of a repeated eigenvalue may stay put, unless the change splits it.
        noise = _rounding(w) * abs(inner).max()
        for split in (inner, slopes - slopes[:, None]):
            split = split - stop_gradient(where(abs(split) <= noise, split, 0))
            turns = turns + undefined(is_close, split)
        return [unless_zero(seed, _shares(w) @ slopes), unless_zero(seed, v @ turns)]


def eigenpairs(a: Tracer) -> list[Tracer]:
    """Of real symmetric matrices."""
    if not a.shape[-1]:
        return [a.sum(-1), a]
    return for_each_matrix(_Eigenpairs(), a)


def _eigenvalues(a: Tracer) -> Tracer:
    """Of Hermitian matrices. The real form of a complex one has each twice."""
    if not a.is_complex:
        return eigenpairs(a)[0]
    twice = eigenpairs(real_matrix(a))[0]
    return (twice[..., ::2] + twice[..., 1::2]) / 2


def _with_fixed_signs(vectors: Tracer) -> Tracer:
    signs.note_eigenvectors()
    return where(signs.is_reversed(stop_gradient(vectors)), -vectors, vectors)


def _reads_lower(UPLO: str) -> bool:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f'UPLO is "L" or "U", not {UPLO!r}.')
    return UPLO.upper() == "L"


@unless_constant(np.linalg.eigvalsh)
def _eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tracer:
    return _eigenvalues(hermitian(square(a), _reads_lower(UPLO)))


@unless_constant(np.linalg.eigh)
def _eigh(a: ArrayLike, UPLO: str = "L") -> tuple[Tracer, Tracer]:
    a = square(a)
    if a.is_complex:
        return on_constants(np.linalg.eigh, (a, UPLO), {}, "A complex matrix's eigenvectors")
    w, v = eigenpairs(hermitian(a, _reads_lower(UPLO)))
    return _EIGH_RESULT(w, _with_fixed_signs(v))


@unless_constant("scipy.linalg.eigh")
def _scipy_eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    driver: str | None = None,
    **others: object,
) -> Tracer | tuple[Tracer, Tracer]:
    given = promote(square(a), *[] if b is None else [square(b)])
    others = {k: x for k, x in others.items() if x is not None and (k, x) != ("type", 1)}
    if others or (not eigvals_only and any(x.is_complex for x in given)):
        what = f"scipy.linalg.eigh with {'=, '.join(others)}=" if others else ""
        options = {"lower": lower, "eigvals_only": eigvals_only, "subset_by_index": subset_by_index}
        return on_constants(
            "scipy.linalg.eigh", given, options | others, what or "A complex matrix's eigenvectors"
        )
    matrix = hermitian(given[0], lower)
    n = matrix.shape[-1]
    first, last = (0, n - 1) if subset_by_index is None else map(int, subset_by_index)
    if subset_by_index is not None and not 0 <= first <= last < n:
        raise ValueError(f"subset_by_index must ascend within [0, {n - 1}], not {subset_by_index}.")
    if b is not None:  # with b = L Lᵀ, these are the eigenvalues of L⁻¹ a L⁻ᵀ
        factor = cholesky(hermitian(given[1], lower))
        half = solve_triangular(factor, matrix, lower=True).mT.conj()
        matrix = hermitian(solve_triangular(factor, half, lower=True), lower=True)
    if eigvals_only:
        return _eigenvalues(matrix)[..., first : last + 1]
    w, v = (x[..., first : last + 1] for x in eigenpairs(matrix))
    return w, _with_fixed_signs(v if b is None else solve_triangular(factor, v, "T", lower=True))


@unless_constant("scipy.linalg.eigvalsh")
def _scipy_eigvalsh(a: ArrayLike, b: ArrayLike | None = None, **options: Any) -> object:
    return _scipy_eigh(a, b, eigvals_only=True, **options)
