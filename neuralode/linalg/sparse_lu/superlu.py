"""Sparse LU through SciPy's SuperLU, for eager solves on the host. It may exchange any rows."""

from typing import TYPE_CHECKING

import numpy as np

from neuralode.linalg.sparse_lu.ordering import by_columns

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The diagonal is the pivot unless it is smaller than this part of the best, which keeps the fill
# to what the order was chosen for.
PIVOT_THRESHOLD = 0.01


class SparseLU:
    """The factors of a matrix, in double precision. If it is singular, solutions are NaN."""

    def __init__(self, matrix: "csr_array") -> None:
        from scipy.sparse import diags
        from scipy.sparse.linalg import splu

        matrix = matrix.astype(np.float64)
        # Rows of equal weight keep an equation's units, or a dense row, from deciding the pivots.
        self.sizes = np.ravel(abs(matrix).sum(axis=1))
        self.factors = None
        if np.all((self.sizes > 0) & (self.sizes < np.inf)):
            try:
                self.factors = splu(
                    by_columns(diags(1 / self.sizes) @ matrix),
                    permc_spec="NATURAL",
                    diag_pivot_thresh=PIVOT_THRESHOLD,
                    options={"SymmetricMode": True},
                )
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """`x` with A x = b, or Aᵀ x = b, in the precision of `b`."""
        factors, sizes, wide = self.factors, self.sizes, b.astype(np.float64)
        if factors is None:
            return b * np.nan
        x = factors.solve(wide, "T") / sizes if transposed else factors.solve(wide / sizes, "N")
        return x.astype(b.dtype)
