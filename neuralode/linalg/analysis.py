"""Analysing a pattern: the structure that costs least, in rough nanoseconds of one core."""

from typing import TYPE_CHECKING

import numpy as np

from neuralode.linalg.coloured import MAX_STORED, BandedStructure, DenseStructure, band_of
from neuralode.linalg.interface import Structure
from neuralode.linalg.sparse import SparseStructure

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DENSE_COST = 1.5  # times the cube of the rows; an update in a band's window costs 1
EAGER_STEP, EAGER_TANGENT = 8e6, 2e5
SPARSE_UPDATE, SPARSE_ENTRY = 0.4, 150.0  # the second for each entry of L, substitutions included
# How many times cheaper an eager step must be. Its derivatives pay Python's price several times
# over, nothing around it compiles, and an ensemble's members no longer run side by side.
MARGIN, MARGIN_IN_ENSEMBLE = 4.0, 64.0
FULLEST = 0.1  # the part of a matrix that may be filled for it to count as sparse


def _narrowest_order(pattern: "csr_array", shape: tuple[int, ...]) -> np.ndarray:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    def stored(order: np.ndarray) -> int:
        band = band_of(pattern, order)
        return band.width + band.below

    natural = np.arange(pattern.shape[0])
    found = reverse_cuthill_mckee((pattern + pattern.T).tocsr(), symmetric_mode=True)
    interleaved = natural.reshape(shape).T.ravel()
    return min(natural, interleaved, found.astype(int), found[::-1].astype(int), key=stored)


def _sparse_within(pattern: "csr_array", budget: float) -> SparseStructure | None:
    size = pattern.shape[0]
    least = EAGER_STEP + SPARSE_ENTRY * pattern.nnz / 2
    if least > budget or pattern.nnz > FULLEST * size**2:
        return None
    order, lengths = elimination_order(pattern)
    cost = EAGER_STEP + SPARSE_UPDATE * (lengths @ lengths) + SPARSE_ENTRY * lengths.sum()
    if cost > budget:
        return None
    sparse = SparseStructure(pattern, order)
    return sparse if cost + EAGER_TANGENT * sparse.count <= budget else None


def analyse(pattern: "csr_array", shape: tuple[int, ...], member: bool = False) -> Structure:
    """For a `pattern` that has its diagonal, and a state of this shape, perhaps in an ensemble."""
    size, order = pattern.shape[0], _narrowest_order(pattern, shape)
    band = band_of(pattern, order)
    stored = min(band.width + band.below, size)
    cost = size * (band.below + 1) * band.width if stored < size else DENSE_COST * size**3
    budget = cost / (MARGIN_IN_ENSEMBLE if member else MARGIN)
    sparse = _sparse_within(pattern, budget if size * stored <= MAX_STORED else np.inf)
    return sparse or (BandedStructure(pattern, order) if stored < size else DenseStructure(size))
