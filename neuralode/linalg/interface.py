"""The interface of a linear solver: what is known of a sparsity pattern before any values are.

    structure = analyse(pattern, shape)        # analysis.py, once for a problem
    matrix = Factored(structure, entries)      # factored.py, once for a matrix
    x = matrix.solve(b)
    y = matrix.solve(c, transposed=True)

A matrix is *compressed*: its `entries` are laid out as its structure says, in the way in which
tangents yield them most cheaply.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from neuralode.tracing.tracer import Operand, Tracer

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Product = Callable[[Operand], Tracer]  # of a matrix with a vector of booleans


class Structure(ABC):
    """How the matrices of one pattern are stored and factored. The repr identifies it."""

    size: int  # rows
    count: int  # products that `assemble` takes

    @abstractmethod
    def assemble(self, push: Product, pull: Product) -> Tracer:
        """The entries of A, from the products A x and Aᵀ x."""

    @abstractmethod
    def compress(self, matrix: "csr_array") -> np.ndarray:
        """The entries of a SciPy sparse matrix that lies within the pattern."""

    @abstractmethod
    def spread(self, x: Tracer) -> Tracer:
        """For each entry, the element of `x` at its column."""

    @abstractmethod
    def collect(self, entries: Tracer) -> Tracer:
        """The sum of each column."""

    @abstractmethod
    def spread_along_rows(self, x: Tracer) -> Tracer:
        """For each entry, the element of `x` at its row."""

    @abstractmethod
    def collect_rows(self, entries: Tracer) -> Tracer:
        """The sum of each row."""

    @abstractmethod
    def factor(self, entries: Tracer) -> Sequence[Tracer]:
        """The factors, in code that can be compiled."""

    @abstractmethod
    def substitute(self, factors: Sequence[Tracer], b: Tracer, transposed: bool) -> Tracer:
        """`x` with A x = b, or Aᵀ x = b, in code that can be compiled."""

    @abstractmethod
    def factor_on_host(self, entries: np.ndarray) -> Sequence[np.ndarray]:
        """`factor` through a library, with factors of the same shapes."""

    @abstractmethod
    def substitute_on_host(
        self, factors: Sequence[np.ndarray], b: np.ndarray, transposed: bool
    ) -> np.ndarray:
        """`substitute` through a library."""

    def for_gpu(self, factors: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Factors from either device, as `substitute` reads them on the GPU."""
        return factors

    @property
    @abstractmethod
    def transposed(self) -> "Structure":
        """That of the transposed pattern."""

    @property
    def failsafe(self) -> "Structure":
        """One with the same entries, for matrices whose diagonal no shorter step can strengthen."""
        return self

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and repr(self) == repr(other)
