"""Sparse LU factorisation through SuperLU, which only an eager solve can call.

SciPy factors on the host, as it does inside CuPy's `splu`. CuPy substitutes on the GPU.
"""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neuralode.tracing.devices import is_device_array, to_device

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import SuperLU

# The diagonal is the pivot unless it is smaller than this part of the best, which keeps the fill
# to what the order was chosen for.
PIVOT_THRESHOLD = 0.01


def _splu(matrix: "csr_array", ordering: str) -> "SuperLU":
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import splu

    matrix = matrix.tocsc()
    indices = matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)
    return splu(
        csc_array((matrix.data, *indices), matrix.shape),
        permc_spec=ordering,
        diag_pivot_thresh=PIVOT_THRESHOLD,
        options={"SymmetricMode": True},
    )


def elimination_order(pattern: "csr_array") -> tuple[np.ndarray, np.ndarray]:
    """An order of the unknowns that causes little fill, and the length of each column of L."""
    from scipy.sparse import diags

    links = (pattern + pattern.T).tocsr().astype(float)
    degrees = np.diff(links.indptr)
    # Minimum degree takes quadratic time over an unknown that meets most others: those go last.
    is_hub = degrees > 10 * np.sqrt(len(degrees))
    hubs, rest = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    lengths = np.arange(len(hubs), 0, -1.0)
    if not len(rest):
        return hubs, lengths
    dominant = (diags(degrees + 1.0) - links).tocsr()
    trial = _splu(dominant[rest][:, rest], "MMD_AT_PLUS_A")
    order = np.concatenate([rest[np.argsort(trial.perm_c)], hubs])
    return order, np.concatenate([np.diff(trial.L.indptr) + len(hubs), lengths])


class SparseLU:
    """The factors of a matrix, in double precision. If it is singular, solutions are NaN."""

    def __init__(self, matrix: "csr_array") -> None:
        from scipy.sparse import diags

        matrix = matrix.astype(np.float64)
        # Rows of equal weight keep an equation's units, or a dense row, from deciding the pivots.
        self.sizes = np.ravel(abs(matrix).sum(axis=1))
        self.on_host = None
        if np.all((self.sizes > 0) & (self.sizes < np.inf)):
            try:
                self.on_host = _splu(diags(1 / self.sizes) @ matrix, "NATURAL")
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise

    @cached_property
    def on_device(self) -> tuple["SuperLU", np.ndarray]:
        from cupyx.scipy.sparse import linalg

        return linalg.SuperLU(self.on_host), to_device(self.sizes)

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """`x` with A x = b, or Aᵀ x = b, on the device and in the precision of `b`."""
        if self.on_host is None:
            return b * np.nan
        factors, sizes = self.on_device if is_device_array(b) else (self.on_host, self.sizes)
        wide = b.astype(np.float64)
        x = factors.solve(wide, "T") / sizes if transposed else factors.solve(wide / sizes, "N")
        return x.astype(b.dtype)
