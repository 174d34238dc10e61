"""The dense and the banded structure, which can be compiled.

Both store a matrix A by colours: row c of its entries is the sum of the columns of colour c, which
is what one tangent yields. No row of A has two entries of one colour.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neuralode.autodiff.sparsity import colour_columns
from neuralode.linalg import dense_lu, lapack
from neuralode.linalg.band_lu import BandFactors, Bandwidth
from neuralode.linalg.interface import Product, Structure
from neuralode.linalg.matrices.routines import Getrf
from neuralode.tracing import tnp
from neuralode.tracing.ir import Constant
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.tracer import Tracer, lift

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_STORED = 2**26  # numbers in the factors of one matrix
UNROLLED_COLOURS = 4  # beyond these, the tangents of a Jacobian are a loop


class _Coloured(Structure):
    colours: np.ndarray  # of each column

    def assemble(self, push: Product, pull: Product) -> Tracer:
        colours = self.colours.astype(np.int32)
        if self.count <= UNROLLED_COLOURS:
            return tnp.stack([push(colours == colour) for colour in range(self.count)])
        each = np.arange(self.count, dtype=np.int32)
        return control.map_rows(lambda colour: (push(colours == colour), None), each)[0]

    def compress(self, matrix: "csr_array") -> np.ndarray:
        entries, compressed = matrix.tocoo(), np.zeros((self.count, self.size))
        compressed[self.colours[entries.col], entries.row] = entries.data
        return compressed

    def spread_along_rows(self, x: Tracer) -> Tracer:
        return x

    def collect_rows(self, entries: Tracer) -> Tracer:
        return entries.sum(axis=0)


class DenseStructure(_Coloured):
    """Any matrix of `size` rows. Each column has its own colour, so A is stored transposed."""

    def __init__(self, size: int) -> None:
        _require_room(size, size, "No narrow band was found in it")
        self.size, self.colours, self.count = size, np.arange(size), size

    def spread(self, x: Tracer) -> Tracer:
        return x[:, None]

    def collect(self, entries: Tracer) -> Tracer:
        return entries.sum(axis=1)

    def factor(self, entries: Tracer) -> Sequence[Tracer]:
        return Getrf()(entries.T)[:2]

    def substitute(self, factors: Sequence[Tracer], b: Tracer, transposed: bool) -> Tracer:
        return dense_lu.solve(dense_lu.Factors(factors[0], factors[1], lift(1.0)), b, transposed)

    def factor_on_host(self, entries: np.ndarray) -> Sequence[np.ndarray]:
        return lapack.factor_dense(entries.T)[:2]

    def substitute_on_host(
        self, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
    ) -> np.ndarray:
        return lapack.substitute_dense(factors[0], factors[1], b, transposed)

    @property
    def transposed(self) -> Structure:
        return self

    def __repr__(self) -> str:
        return f"dense {self.size}"


class BandedStructure(_Coloured):
    """Matrices of a sparse `pattern`, which is a band when rows and columns are put in `order`."""

    def __init__(self, pattern: "csr_array", order: np.ndarray) -> None:
        self.pattern, self.order, self.rank = pattern, order, np.argsort(order)
        self.size, self.band = len(order), band_of(pattern, order)
        below, width = self.band.below, self.band.width
        _require_room(self.size, width + below, f"Its narrowest band has {width:,} diagonals")
        self.colours = colour_columns(pattern, order)
        self.count = int(self.colours.max()) + 1
        i, j = pattern.nonzero()
        self.columns = np.tile(np.arange(self.size, dtype=np.int32), (self.count, 1))
        self.columns[self.colours[j], i] = j
        # Where each place of the band's table is in the compressed matrix, or a zero after it.
        places = np.full((self.size + 1, width), self.columns.size, np.int32)
        places[self.rank[i], self.rank[j] - self.rank[i] + below] = self.colours[j] * self.size + i
        self.places = places.ravel()
        self._name = f"{self.band} {Constant(np.concatenate([order, self.places]))}"

    def spread(self, x: Tracer) -> Tracer:
        return gather_rows(x, self.columns)

    def collect(self, entries: Tracer) -> Tracer:
        return Tracer(arrays.scatter_add(entries.value, self.columns, self.size))

    def factor(self, entries: Tracer) -> Sequence[Tracer]:
        padded = tnp.concatenate([entries.reshape(-1), np.zeros(1, entries.dtype)])
        return self.band.factor(gather_rows(padded, self.places))

    def substitute(self, factors: Sequence[Tracer], b: Tracer, transposed: bool) -> Tracer:
        x = self.band.substitute(BandFactors(*factors), gather_rows(b, self.order), transposed)
        return gather_rows(x, self.rank)

    def factor_on_host(self, entries: np.ndarray) -> Sequence[np.ndarray]:
        padded = np.concatenate([entries.reshape(-1), np.zeros(1, entries.dtype)])
        return lapack.factor_band(self.band, padded[self.places])

    def substitute_on_host(
        self, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
    ) -> np.ndarray:
        return lapack.substitute_band(self.band, factors, b[self.order], transposed)[self.rank]

    @cached_property
    def transposed(self) -> Structure:
        return BandedStructure(self.pattern.T.tocsr(), self.order)

    def __repr__(self) -> str:
        return self._name


def _require_room(size: int, width: int, finding: str) -> None:
    if size * width > MAX_STORED:
        raise ValueError(
            f"The Jacobian of {size:,} unknowns is too large to factor. {finding}, so its factors "
            f"would hold {size * width:,} numbers, and the limit is {MAX_STORED:,}. Use a coarser "
            "grid or an explicit solver. docs/stiff.md says what hides a band."
        )


def band_of(pattern: "csr_array", order: np.ndarray) -> Bandwidth:
    rank, (i, j) = np.argsort(order), pattern.nonzero()
    offsets = rank[j] - rank[i]
    return Bandwidth(len(order), max(1, -int(offsets.min())), max(1, int(offsets.max())))
