"""The structure of a large pattern that is no narrow band: a list of its entries."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neuralode.autodiff.sparsity import colour_columns, long_rows
from neuralode.linalg.interface import Product, Structure
from neuralode.linalg.superlu import SparseLU
from neuralode.tracing import tnp
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Constant
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Entries stand in for their factors, of which each thread keeps only the latest: a tape would
# otherwise hold those of every step.
_latest = threading.local()


class SparseStructure(Structure):
    """Matrices of a sparse `pattern`, whose unknowns are eliminated in `order`.

    Tangents yield the entries, but for those of long rows: such a row would need a colour for each
    of its columns, and one cotangent yields it whole.
    """

    eager = True

    def __init__(self, pattern: "csr_array", order: np.ndarray) -> None:
        self.pattern, self.order, self.rank = pattern, order, np.argsort(order)
        self.size, self.long = len(order), long_rows(pattern)
        natural = np.arange(self.size)
        self.colours = colour_columns(pattern[np.setdiff1d(natural, self.long)], natural)
        i, j = pattern.nonzero()
        # Entries are listed by the tangent or the cotangent that yields them.
        colours = int(self.colours.max()) + 1
        sources = np.where(np.isin(i, self.long), colours + np.searchsorted(self.long, i), -1)
        sources = np.where(sources < 0, self.colours[j], sources)
        listed = np.argsort(sources, kind="stable")
        self.rows, self.columns = i[listed].astype(np.int32), j[listed].astype(np.int32)
        self.count = colours + len(self.long)
        self.starts = np.searchsorted(sources[listed], np.arange(self.count + 1))
        self._name = f"sparse {Constant(np.concatenate([order, self.rows, self.columns]))}"

    def assemble(self, push: Product, pull: Product) -> Tracer:
        colours, parts = self.count - len(self.long), []
        for k in range(self.count):
            own = slice(self.starts[k], self.starts[k + 1])
            if k < colours:
                parts.append(gather_rows(push(self.colours == k), self.rows[own]))
            else:
                row = pull(np.arange(self.size) == self.long[k - colours])
                parts.append(gather_rows(row, self.columns[own]))
        return tnp.concatenate(parts)

    def compress(self, matrix: "csr_array") -> np.ndarray:
        return np.asarray(matrix.tocsr()[self.rows, self.columns]).ravel()

    def spread(self, x: Tracer) -> Tracer:
        return gather_rows(x, self.columns)

    def collect(self, entries: Tracer) -> Tracer:
        return Tracer(arrays.scatter_add(entries.value, self.columns, self.size))

    def spread_along_rows(self, x: Tracer) -> Tracer:
        return gather_rows(x, self.rows)

    def collect_rows(self, entries: Tracer) -> Tracer:
        return Tracer(arrays.scatter_add(entries.value, self.rows, self.size))

    def factor_on_host(self, entries: np.ndarray) -> Sequence[np.ndarray]:
        return [entries]

    def substitute_on_host(
        self, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
    ) -> np.ndarray:
        return self._factors(factors[0]).solve(b[self.order], transposed)[self.rank]

    def _factors(self, entries: np.ndarray) -> SparseLU:
        from scipy.sparse import csr_array

        structure, known, factors = getattr(_latest, "factors", (None, None, None))
        if (
            factors is None
            or structure is not self
            or not (known is entries or np.array_equal(to_host(known), to_host(entries)))
        ):
            places = self.rank[self.rows], self.rank[self.columns]
            factors = SparseLU(csr_array((to_host(entries), places), self.pattern.shape))
        _latest.factors = self, entries, factors
        return factors

    @cached_property
    def transposed(self) -> Structure:
        return SparseStructure(self.pattern.T.tocsr(), self.order)

    def __repr__(self) -> str:
        return self._name
