"""A constant mass matrix, and the algebraic equations that it implies if it is singular."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from neuralode.errors import TraceError
from neuralode.linalg.interface import Structure
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Constant
from neuralode.tracing.numpy_api.scipy_objects.sparse import is_sparse, sparse_product
from neuralode.tracing.tracer import Tracer, lift

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SINGULAR = 1e-12  # a pivot or a singular value below this is zero, once rows have unit size
MAX_ANALYSED = 4096  # rows, for finding algebraic equations that are not rows of zeros


def _as_sparse(matrix: Any, size: int) -> "csr_array":
    from scipy.sparse import csr_array, issparse

    if callable(matrix):
        raise TypeError(
            "mass_matrix must be a constant matrix, not a function. Divide f by the part that "
            "varies, or use np.linalg.solve inside f."
        )
    if is_sparse(matrix):
        given: Any = matrix
        matrix = given if issparse(given) else given.get()  # CuPy's
    elif lift(matrix).is_constant:
        matrix = np.asarray(to_host(lift(matrix).known()))
    else:
        raise TraceError(
            "mass_matrix must be constant, but is traced.",
            "Divide f by the part that varies, or use np.linalg.solve inside f.",
        )
    if matrix.shape != (size, size) or matrix.dtype.kind == "c":
        raise ValueError(
            f"mass_matrix must be real, of shape ({size}, {size}) for the flattened state, but is "
            f"{matrix.dtype} of shape {matrix.shape}. A diagonal one is np.diag(values)."
        )
    matrix = csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        raise ValueError("mass_matrix holds NaN or infinity.")
    return matrix


def _is_regular(matrix: "csr_array") -> bool:
    from scipy.sparse.linalg import splu

    try:
        return bool(abs(splu(matrix.tocsc()).U.diagonal()).min() > SINGULAR)
    except RuntimeError:
        return False


class Mass:
    """The matrix M of M u' = f. It is a part of the compiled program."""

    def __init__(self, matrix: object, size: int) -> None:
        self.matrix = _as_sparse(matrix, size)
        parts = self.matrix.indptr, self.matrix.indices, self.matrix.data
        self._name = repr(Constant(np.concatenate(parts)))

    @cached_property
    def projector(self) -> np.ndarray:
        """P with P M = 0, so that P f = 0 are the algebraic equations.

        If they are just the rows of zeros in M, it is the diagonal of P.
        """
        from scipy.linalg import null_space
        from scipy.sparse import diags

        sizes = abs(self.matrix).max(axis=1).toarray().ravel()
        empty = sizes == 0
        sizes[empty] = 1
        scaled = diags(1 / sizes) @ self.matrix
        if _is_regular(scaled + diags(1.0 * empty)):
            return 1.0 * empty
        if len(sizes) > MAX_ANALYSED:
            raise ValueError(
                f"In a singular mass_matrix of more than {MAX_ANALYSED:,} rows, equation i must "
                "be algebraic where unknown i is, with zeros in row i and column i."
            )
        basis = null_space(scaled.T.toarray(), SINGULAR)
        if basis.shape[1] == empty.sum():
            return 1.0 * empty
        return sizes[:, None] * (basis @ basis.T) / sizes

    @property
    def is_singular(self) -> bool:
        return bool(self.projector.any())

    @cached_property
    def transposed(self) -> "Mass":
        return Mass(self.matrix.T, self.matrix.shape[0])

    @cached_property
    def magnitudes(self) -> "Mass":
        return Mass(abs(self.matrix), self.matrix.shape[0])

    def times(self, x: Tracer) -> Tracer:
        return sparse_product(self.matrix, x)

    def algebraic(self, x: Tracer, transposed: bool = False) -> Tracer:
        """P x or Pᵀ x, for each vector along the last axis."""
        if self.projector.ndim == 1:
            return x * self.projector
        return x @ (self.projector if transposed else self.projector.T)

    def algebraic_rows(self, structure: Structure, entries: Tracer) -> Tracer:
        """P A, for a compressed A. A projector that mixes rows needs the dense structure."""
        if self.projector.ndim == 1:
            return entries * structure.spread_along_rows(lift(self.projector))
        return self.algebraic(entries)

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mass) and self._name == other._name


@lru_cache(maxsize=8)
def compressed(mass: Mass | None, structure: Structure) -> np.ndarray:
    """The mass matrix, or without one the identity, as `structure` stores it."""
    from scipy.sparse import identity

    return structure.compress(identity(structure.size) if mass is None else mass.matrix)
