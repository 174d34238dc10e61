"""Analysing a pattern: the structure that costs least.

A cost is that of one factorisation and `SOLVES` substitutions, in nanoseconds of one core, fitted
to timings of the compiled routines.
"""

from typing import TYPE_CHECKING

import numpy as np

from neuralode.linalg.band_lu import MAX_UNROLLED, Bandwidth
from neuralode.linalg.coloured import MAX_STORED, BandedStructure, DenseStructure, band_of
from neuralode.linalg.interface import Structure
from neuralode.linalg.sparse import SparseStructure
from neuralode.linalg.sparse_lu.routines import Pivots

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SOLVES = 8
# How many times cheaper sparse factors must be. They take longer to compile, and on a GPU each
# member of an ensemble needs more memory for them.
MARGIN, MARGIN_IN_ENSEMBLE = 2.0, 3.0
LEAST_SAVING = 4e4
FULLEST = 0.25  # the part of a matrix that may be filled for it to count as sparse


def _dense_cost(size: int) -> float:
    return 0.05 * size**3 + (7 + 1.5 * SOLVES) * size**2


def _band_cost(band: Bandwidth) -> float:
    window = (band.below + 1) * band.width
    if window <= MAX_UNROLLED:
        return band.size * (10 + window + SOLVES * (6 + band.width))
    return band.size * (60 + 1.5 * window + SOLVES * (50 + band.width))


def _sparse_cost(size: int, entries: int, stored: int, updates: int) -> float:
    return 60 * size + 3 * stored + 0.15 * updates + SOLVES * (0.6 * stored + 2 * entries)


def _narrowest_order(pattern: "csr_array", shape: tuple[int, ...]) -> np.ndarray:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    def stored(order: np.ndarray) -> int:
        band = band_of(pattern, order)
        return band.width + band.below

    natural = np.arange(pattern.shape[0])
    found = reverse_cuthill_mckee((pattern + pattern.T).tocsr(), symmetric_mode=True)
    interleaved = natural.reshape(shape).T.ravel()
    return min(natural, interleaved, found.astype(int), found[::-1].astype(int), key=stored)


def _sparse_within(pattern: "csr_array", budget: float) -> Pivots | None:
    size, entries = pattern.shape[0], pattern.nnz
    if _sparse_cost(size, entries, entries, 0) > budget or entries > FULLEST * size**2:
        return None
    pivots = Pivots(pattern)
    cost = _sparse_cost(size, entries, pivots.nodes.stored, pivots.nodes.updates)
    return pivots if cost <= budget else None


def analyse(pattern: "csr_array", shape: tuple[int, ...], member: bool = False) -> Structure:
    """For a state of this shape, perhaps in an ensemble.

    Sparse factors take their pivots from the `pattern`, so it should leave out a diagonal entry
    that is always zero.
    """
    from scipy.sparse import identity

    size = pattern.shape[0]
    whole = pattern + identity(size, bool, "csr")
    band = band_of(whole, order := _narrowest_order(whole, shape))
    stored = min(band.width + band.below, size)

    def pivoting() -> Structure:
        return BandedStructure(whole, order) if stored < size else DenseStructure(size)

    cost = _band_cost(band) if stored < size else _dense_cost(size)
    budget = min(cost / (MARGIN_IN_ENSEMBLE if member else MARGIN), cost - LEAST_SAVING)
    fits = size * stored <= MAX_STORED
    if pivots := _sparse_within(pattern, budget if fits else np.inf):
        return SparseStructure(pattern, pivots, pivoting if fits else None)
    return pivoting()
