"""The structure of a large pattern that is no narrow band: a list of its entries."""

import threading
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neuralode.autodiff.sparsity import colour_columns, long_rows
from neuralode.linalg.coloured import UNROLLED_COLOURS
from neuralode.linalg.factored import Factored
from neuralode.linalg.interface import Product, Structure
from neuralode.linalg.sparse_lu.groups import EntryGroups
from neuralode.linalg.sparse_lu.routines import Elimination, Pivots, SparseFactor, SparseSubstitute
from neuralode.linalg.sparse_lu.superlu import SparseLU
from neuralode.linalg.sparse_lu.tiles import picked
from neuralode.tracing import tnp
from neuralode.tracing.devices import is_device_array, to_device
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import control
from neuralode.tracing.tracer import Tracer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# In an eager solve, entries stand in for their factors, of which each thread keeps only the
# latest: a tape would otherwise hold those of every step.
_latest = threading.local()


def _is_finite(x: Tracer) -> Tracer:
    return tnp.all(tnp.isfinite(x))


def _products(product: Product, labels: np.ndarray) -> Tracer:
    """One after another, those with the unknowns of each label from 0 on."""
    labels, count = labels.astype(np.int32), int(labels.max()) + 1
    if count <= UNROLLED_COLOURS:
        return tnp.concatenate([product(labels == k) for k in range(count)])
    each = np.arange(count, dtype=np.int32)
    return control.map_rows(lambda k: (product(labels == k), None), each)[0].reshape(-1)


class SparseStructure(Structure):
    """Matrices of a sparse `pattern`.

    Tangents yield the entries, but for those of long rows: such a row would need a colour for each
    of its columns, and one cotangent yields it whole.

    Compiled code keeps to an order of pivots that was chosen without values, and gives NaN where
    that fails. The `failsafe` form then turns to its `reserve`: the band or the dense structure,
    which may exchange any rows. `pivoting` makes that, unless it would be too large.
    """

    reserve: Structure | None = None

    def __init__(
        self,
        pattern: "csr_array",
        pivots: Pivots | None = None,
        pivoting: Callable[[], Structure] | None = None,
    ) -> None:
        self.pattern, self.size, self._pivoting = pattern, pattern.shape[0], pivoting
        natural, long = np.arange(self.size), long_rows(pattern)
        self.colours = colour_columns(pattern[np.setdiff1d(natural, long)], natural)
        self.long = np.full(self.size, -1)  # the number of each long row
        self.long[long] = np.arange(len(long))
        self.count = int(self.colours.max()) + 1 + len(long)
        # Entries are listed by the tangent or the cotangent that yields them.
        i, j = pattern.nonzero()
        is_pulled = self.long[i] >= 0
        sources = np.where(is_pulled, self.long[i] * self.size + j, self.colours[j] * self.size + i)
        listed = np.lexsort((sources, is_pulled))
        self.rows, self.columns = i[listed].astype(np.int32), j[listed].astype(np.int32)
        self.pushed, self.pulled = np.split(sources[listed].astype(np.int32), [sum(~is_pulled)])
        self.plan = Elimination(pivots or Pivots(pattern), self.rows, self.columns)

    def assemble(self, push: Product, pull: Product) -> Tracer:
        entries = gather_rows(_products(push, self.colours), self.pushed)
        if not len(self.pulled):
            return entries
        return tnp.concatenate([entries, gather_rows(_products(pull, self.long), self.pulled)])

    def compress(self, matrix: "csr_array") -> np.ndarray:
        return np.asarray(matrix.tocsr()[self.rows, self.columns]).ravel()

    @cached_property
    def _groups(self) -> tuple[EntryGroups, EntryGroups]:
        return EntryGroups(self.rows, self.size), EntryGroups(self.columns, self.size)

    def spread(self, x: Tracer) -> Tracer:
        return gather_rows(x, self.columns)

    def collect(self, entries: Tracer) -> Tracer:
        return self._groups[1].sums(entries)

    def spread_along_rows(self, x: Tracer) -> Tracer:
        return gather_rows(x, self.rows)

    def collect_rows(self, entries: Tracer) -> Tracer:
        return self._groups[0].sums(entries)

    def factor(self, entries: Tracer) -> Sequence[Tracer]:
        return [SparseFactor(self.plan)(entries), *([entries] if self.reserve else [])]

    def substitute(self, factors: Sequence[Tracer], b: Tracer, transposed: bool) -> Tracer:
        from scipy.sparse import csr_array

        x, reserve = SparseSubstitute(self.plan, transposed)(b, factors[0]), self.reserve
        if reserve is None:
            return x
        entries, numbers = factors[1], np.arange(len(self.rows)) + 1.0
        places = reserve.compress(
            csr_array((numbers, (self.rows, self.columns)), self.pattern.shape)
        )

        def again() -> Tracer:
            return reserve.substitute(reserve.factor(picked(entries, places - 1)), b, transposed)

        def unless_hopeless() -> Tracer:
            return control.cond(_is_finite(entries) & _is_finite(b), again, lambda: x)

        return control.cond(_is_finite(x), lambda: x, unless_hopeless)

    def factor_on_host(self, entries: np.ndarray) -> Sequence[np.ndarray]:
        """The entries, then NaN in place of the scales, then memory that is never touched."""
        stand_in = np.zeros(self.plan.stored, entries.dtype)
        stand_in[: len(entries)], stand_in[len(entries) : self.plan.head] = entries, np.nan
        return [stand_in, *([entries] if self.reserve else [])]

    def substitute_on_host(
        self, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
    ) -> np.ndarray:
        given, found = self.plan.orders[:: -1 if transposed else 1]
        x = np.empty_like(b)
        x[found] = self._factors(factors[0][: len(self.rows)]).solve(b[given], transposed)
        return x

    def for_gpu(self, factors: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The matrix of a linear problem may be on the host while its state is not."""
        stand_in, count = factors[0], len(self.rows)
        if is_device_array(stand_in) or not np.isnan(stand_in[count]):
            return factors
        known, made = getattr(_latest, "on_gpu", (None, []))
        if known is not stand_in:
            made = [x.known() for x in Factored(self, Tracer(to_device(stand_in[:count]))).factors]
            _latest.on_gpu = stand_in, made
        return made

    def _factors(self, entries: np.ndarray) -> SparseLU:
        from scipy.sparse import csr_array

        structure, known, factors = getattr(_latest, "factors", (None, entries, None))
        if factors is None or structure is not self or not np.array_equal(known, entries):
            factors = SparseLU(csr_array((entries, self.plan.places), self.pattern.shape))
        _latest.factors = self, entries, factors
        return factors

    @cached_property
    def transposed(self) -> Structure:
        own = self._pivoting
        other = SparseStructure(self.pattern.T.tocsr(), None, own and (lambda: own().transposed))
        return other.failsafe if self.reserve else other

    @cached_property
    def failsafe(self) -> Structure:
        if self.reserve or self._pivoting is None:
            return self
        safe = copy(self)
        safe.reserve = self._pivoting()
        vars(safe).pop("transposed", None)
        return safe

    def __repr__(self) -> str:
        return f"sparse {self.plan} {self.reserve}"
