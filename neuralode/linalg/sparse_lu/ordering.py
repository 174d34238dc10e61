"""Choosing the pivots of a sparse matrix, and their order, from its pattern alone."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array


def by_columns(matrix: "csr_array") -> "csc_array":
    """`matrix` as SuperLU takes it."""
    from scipy.sparse import csc_array

    matrix = matrix.tocsc()
    indices = matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)
    return csc_array((matrix.data, *indices), matrix.shape)


def matched_rows(pattern: "csr_array") -> np.ndarray:
    """For each column a row of its own that has an entry there, on the diagonal where it can be."""
    from scipy.sparse import diags
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching, structural_rank

    diagonal, size = pattern.diagonal(), pattern.shape[0]
    if diagonal.all():
        return np.arange(size)
    weights = by_columns(2.0 * pattern - diags(1.0 * diagonal)).T
    if structural_rank(weights) < size:  # singular, whatever the values
        return np.arange(size)
    return min_weight_full_bipartite_matching(weights)[1].astype(int)


def minimum_degree(links: "csr_array") -> np.ndarray:
    """An order of the unknowns of a symmetric pattern that causes little fill."""
    from scipy.sparse import diags
    from scipy.sparse.linalg import spilu

    degrees = np.diff(links.indptr)
    # Minimum degree takes quadratic time over an unknown that meets most others: those go last.
    is_hub = degrees > 10 * np.sqrt(len(degrees))
    hubs, rest = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    if not len(rest):
        return hubs
    # SciPy gives SuperLU's order only with factors. Those that drop everything cost least.
    dominant = (diags(4.0 * degrees + 4) - links.astype(float)).tocsr()
    trial = spilu(
        by_columns(dominant[rest][:, rest]),
        drop_tol=1.0,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        options={"SymmetricMode": True},
    )
    return np.concatenate([rest[np.argsort(trial.perm_c)], hubs])
