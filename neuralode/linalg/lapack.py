"""The factorisations through LAPACK, for eager solves, with factors laid out as compiled ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.linalg.band_lu import Bandwidth


def _routine(name: str, like: np.ndarray) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, (like,))


def factor_dense(matrix: np.ndarray) -> list[np.ndarray]:
    packed, pivots, _ = _routine("getrf", matrix)(matrix)
    order, sign = list(range(len(matrix))), 1
    for k, pivot in enumerate(pivots.tolist()):
        if pivot != k:
            order[k], order[pivot], sign = order[pivot], order[k], -sign
    return [packed, np.array(order), packed.dtype.type(sign)]


def substitute_dense(
    packed: np.ndarray, order: np.ndarray, b: np.ndarray, transposed: bool
) -> np.ndarray:
    solve, unmoved = _routine("getrs", b), np.arange(len(b), dtype=np.int32)
    if transposed:
        return solve(packed, unmoved, b, trans=1)[0][np.argsort(order)]
    return solve(packed, unmoved, b[order])[0]


def _diagonals(band: Bandwidth, first: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Where LAPACK keeps the columns from i + `first` on of each row i, and which exist."""
    offsets = first + np.arange(band.width)
    columns = np.arange(band.size)[:, None] + offsets
    inside = (columns >= 0) & (columns < band.size)
    rows = np.broadcast_to(band.width - 1 - offsets, inside.shape)
    return (rows[inside], columns[inside]), inside


def factor_band(band: Bandwidth, table: np.ndarray) -> list[np.ndarray]:
    stored = np.zeros((band.width + band.below, band.size), table.dtype)
    places, inside = _diagonals(band, -band.below)
    stored[places] = table.reshape(-1, band.width)[:-1][inside]
    stored, pivots, _ = _routine("gbtrf", table)(stored, band.below, band.above)
    places, inside = _diagonals(band, 0)
    upper = np.zeros(inside.shape, table.dtype)
    upper[inside] = stored[places]
    upper[:, 0] = 1 / upper[:, 0]
    moves = (pivots - np.arange(band.size)).astype(np.int32)
    return [upper.ravel(), stored[band.width :].T.ravel(), moves]


def substitute_band(
    band: Bandwidth, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
) -> np.ndarray:
    upper, lower, moves = factors
    stored = np.zeros((band.width + band.below, band.size), b.dtype)
    places, inside = _diagonals(band, 0)
    stored[places] = upper.reshape(inside.shape)[inside]
    stored[band.width - 1] = 1 / stored[band.width - 1]
    stored[band.width :] = lower.reshape(band.size, -1).T
    pivots = moves + np.arange(band.size)
    return _routine("gbtrs", b)(stored, band.below, band.above, b, pivots, trans=int(transposed))[0]
