"""Products of constant SciPy sparse matrices with traced arrays."""

from typing import Protocol, TypeGuard

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.ir import Shape
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import HANDLERS, Tracer, lift

MAX_DIAGONALS = 16
MAX_PADDING = 4  # how many stored numbers a regular layout may spend on each nonzero


class SparseMatrix(Protocol):
    """What is used of a sparse matrix of SciPy's or CuPy's. Its arrays are those of CSR form."""

    shape: Shape
    ndim: int
    nnz: int
    dtype: np.dtype
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    T: "SparseMatrix"

    def diagonal(self, offset: int, /) -> np.ndarray: ...
    def sum_duplicates(self) -> None: ...
    def tocsr(self, copy: bool) -> "SparseMatrix": ...


def is_sparse(x: object) -> TypeGuard[SparseMatrix]:
    return type(x) is not Tracer and hasattr(x, "tocsr")


def _weighted(weights: np.ndarray, x: Tracer) -> Tracer:
    """Each row of `x` times its weight. Padding contributes nothing, even against NaN."""
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - weights.ndim))
    return weights * (x if weights.all() else tnp.where(weights != 0, x, 0))


def _by_diagonals(matrix: SparseMatrix, offsets: np.ndarray, x: Tracer) -> Tracer:
    terms, windows = [], []
    for offset in offsets.tolist():
        weights, first = matrix.diagonal(offset), max(offset, 0)
        terms.append(_weighted(weights, x[first : first + len(weights)]))
        windows.append(((max(-offset, 0), 1), *arrays.whole(x.ndim - 1)))
    shape = (matrix.shape[0], *x.shape[1:])
    columns = zip(*[term.parts for term in terms])
    return Tracer(*[arrays.place(c, windows, shape, "add") for c in columns], weak=terms[0].weak)


def _by_padded_rows(matrix: SparseMatrix, rows: np.ndarray, width: int, x: Tracer) -> Tracer:
    slots = np.arange(matrix.nnz) - matrix.indptr[rows]
    columns = np.zeros((width, matrix.shape[0]), np.int64)
    weights = np.zeros(columns.shape, matrix.dtype)
    columns[slots, rows], weights[slots, rows] = matrix.indices, matrix.data
    return _weighted(weights, gather_rows(x, columns)).sum(axis=0)


def sparse_product(matrix: SparseMatrix, x: Tracer) -> Tracer:
    """`matrix @ x`, by diagonals if there are few, else by rows."""
    if matrix.ndim != 2 or x.ndim not in (1, 2) or x.shape[0] != matrix.shape[1]:
        raise ValueError(f"Arrays of shapes {matrix.shape} and {x.shape} cannot be multiplied.")
    matrix = matrix.get() if hasattr(matrix, "get") and not isinstance(matrix, dict) else matrix
    matrix = matrix.tocsr(copy=True)
    matrix.sum_duplicates()
    count, lengths = matrix.shape[0], np.diff(matrix.indptr)
    if not matrix.nnz:
        return HANDLERS[np.zeros_like](x, shape=(count, *x.shape[1:]))
    rows = np.repeat(np.arange(count), lengths)
    offsets, budget = np.unique(matrix.indices - rows), MAX_PADDING * matrix.nnz
    if len(offsets) <= MAX_DIAGONALS and len(offsets) * count <= budget:
        return _by_diagonals(matrix, offsets, x)
    if lengths.max() * count <= budget:
        return _by_padded_rows(matrix, rows, lengths.max(), x)
    terms, index = _weighted(matrix.data, gather_rows(x, matrix.indices)), lift(rows).value
    return terms.map_parts(lambda v: arrays.scatter_add(v, index, count))
