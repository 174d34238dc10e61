"""What implicit methods share: a mass matrix, and the structure of their Jacobian."""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np

from neuralode.autodiff.sparsity import jacobian_pattern
from neuralode.linalg.analysis import analyse
from neuralode.linalg.coloured import DenseStructure
from neuralode.linalg.interface import Structure
from neuralode.solvers.integrate.mass import Mass
from neuralode.solvers.interface import Solver, State
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Constant, Graph, Shape
from neuralode.tracing.tracer import Tracer

ALWAYS_DENSE = 6  # unknowns, up to which no band is looked for
MOSTLY_ZERO = 0.25  # the zeros of a constant matrix count if at most this part of it is filled


class ImplicitSolver(Solver[State]):
    """A method for M u' = f that solves linear systems of the pattern of M and ∂f/∂u.

    A solve fits a copy of it to the problem before the first step.
    """

    mass: Mass | None = None  # None: the identity
    structure: Structure | None = None  # None: dense

    def with_mass_matrix(self, matrix: object, size: int) -> Self:
        """This method for `matrix @ u' = f`, where the flattened `u` has `size` elements."""
        return self._with(_analysed(Mass(matrix, size)), self.structure)

    def for_problem(
        self, graph: Graph | None, theta: Sequence[Tracer], u: Tracer, member: bool = False
    ) -> Self:
        """This method, fitted to the `graph` of one right-hand side, perhaps an ensemble's."""
        mixes_rows = self.mass is not None and self.mass.projector.ndim == 2
        if graph is None or mixes_rows:
            return self._with(self.mass, DenseStructure(u.size))
        return self._with(self.mass, jacobian_structure(graph, theta, u.shape, self.mass, member))

    def transposed(self) -> Self:
        """This method for the adjoint equation, whose Jacobian is the transpose."""
        return self._with(self.mass, self.structure and self.structure.transposed)

    def structure_for(self, u: Tracer) -> Structure:
        return self.structure or DenseStructure(u.size)

    def mass_times(self, x: Tracer) -> Tracer:
        return x if self.mass is None else self.mass.times(x)

    def _with(self, mass: Mass | None, structure: Structure | None) -> Self:
        changed = copy(self)
        changed.mass, changed.structure = mass, structure
        return changed


def mass_of(solver: Solver) -> Mass | None:
    return solver.mass if isinstance(solver, ImplicitSolver) else None


def jacobian_structure(
    graph: Graph, theta: Sequence[Tracer], shape: Shape, mass: Mass | None, member: bool
) -> Structure:
    """That for the Jacobian of `graph` in its input after theta, and for `mass` or the identity."""
    if (size := int(np.prod(shape))) <= ALWAYS_DENSE:
        return DenseStructure(size)
    return _structure_of(graph, tuple(map(_known, theta)), shape, mass, member)


def known_contents(theta: Sequence[Tracer]) -> dict[int, np.ndarray]:
    """What `jacobian_pattern` may assume of theta."""
    return {k: x.array for k, x in enumerate(map(_known, theta)) if x is not None}


def _known(x: Tracer) -> Constant | None:
    """What a constant that `f` reads says about the pattern: indices, masks, a matrix's zeros."""
    if not x.is_constant or (x.dtype.kind == "f" and x.ndim != 2):
        return None
    if x.dtype.kind != "f":
        return Constant(x.known())
    support = to_host(x.known() != 0)
    return Constant(support) if 0 < support.sum() <= MOSTLY_ZERO * x.size else None


@lru_cache(maxsize=32)
def _structure_of(
    graph: Graph, known: tuple[Constant | None, ...], shape: Shape, mass: Mass | None, member: bool
) -> Structure:
    from scipy.sparse import identity

    size = int(np.prod(shape))
    contents = {k: x.array for k, x in enumerate(known) if x is not None}
    pattern = jacobian_pattern(graph, len(known), contents)
    if pattern is None:
        return DenseStructure(size)
    if mass is None:
        return analyse(pattern + identity(size, bool, "csr"), shape, member)
    return analyse(pattern + (mass.matrix != 0), shape, member).failsafe


@lru_cache(maxsize=32)
def _analysed(mass: Mass) -> Mass:
    """The first matrix equal to this one, whose projector is already known."""
    return mass
