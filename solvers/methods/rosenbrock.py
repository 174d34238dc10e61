"""Rosenbrock methods: the tableau, and the stepper that runs any of them.

A step solves linear systems with one matrix, so it has no iteration that could fail to converge,
and is as differentiable as an explicit one.
"""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.sparsity import jacobian_pattern
from neuralode.linalg.choosing import best_structure
from neuralode.linalg.structures import Structure
from neuralode.linalg.systems import Factored
from neuralode.solvers.integrate.algebraic import Algebra
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import Mass, compressed
from neuralode.solvers.integrate.step_control import Tolerance
from neuralode.solvers.interface import Solver, Step, VectorField
from neuralode.solvers.methods.explicit import Row, combine
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Constant, Graph, Shape
from neuralode.tracing.tracer import Tracer

ALWAYS_DENSE = 6  # unknowns, up to which no band is looked for
MOSTLY_ZERO = 0.25  # the zeros of a constant matrix count if at most this part of it is filled


class RosenbrockTableau(NamedTuple):
    """The coefficients of a method for M u' = f, with J = ∂f/∂u and T = ∂f/∂t at its start.

    W      = M / (gamma h) - J
    W k[0] = f(u, t) + h d[0] T
    W k[i] = f(u + Σ a[i-1][j] k[j], t + c[i-1] h) + M Σ coupling[i-1][j] k[j] / h + h d[i] T
    u1     = u + Σ b[j] k[j]
    err    = Σ e[j] k[j]
    u(s)   = u + s (u1 - u) + s (1 - s) Σ k[j] (dense[0][j] + dense[1][j] s + ...)
    """

    order: int
    error_order: int
    gamma: float
    c: Row
    d: Row
    a: Sequence[Row]
    coupling: Sequence[Row]
    b: Row
    e: Row
    dense: Sequence[Row]

    @property
    def ends_on_a_stage(self) -> bool:
        """Whether the last stage evaluates f at the end of the step."""
        return [*self.a[-1], 0] == list(self.b) and self.c[-1] == 1

    @property
    def powers(self) -> np.ndarray:
        """The weights of the stages in the interpolant's terms in s, s², ..."""
        dense = np.array(self.dense)
        return np.vstack([self.b, -dense]) + np.pad(dense, ((0, 1), (0, 0)))


class Rosenbrock(Solver):
    """A subclass sets `tableau`, and nothing else."""

    tableau: RosenbrockTableau
    implicit = True
    mass: Mass | None = None
    structure: Structure | None = None  # None: dense

    def __init_subclass__(cls) -> None:
        tableau = cls.tableau
        cls.order, cls.error_order = tableau.order, tableau.error_order
        cls.degree, cls.kept = len(tableau.dense) + 1, len(tableau.b)
        cls.evaluations = len(tableau.b) + (not tableau.ends_on_a_stage)

    def step(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, h: Tracer) -> Step:
        tableau, structure = self.tableau, self._structure(u)
        entries, drift = jacobian(structure, f, u, t)
        rate = 1 / h
        matrix = compressed(self.mass, structure) * (rate / tableau.gamma).astype(u.dtype)
        system = Factored(structure, matrix - entries)
        k: list[Tracer] = []

        def keep(x: Tracer) -> Tracer:
            return f.keep(x.reshape(u.shape)).reshape(-1)

        def moved(weights: Row) -> Tracer:
            return u + combine(weights, k).reshape(u.shape)

        def stage(b: Tracer, d: float) -> Tracer:
            return system.solve(b if drift is None or not d else b + d * h * drift, keep=keep)

        k.append(stage(slope.reshape(-1), tableau.d[0]))
        for a, c, coupling, d in zip(tableau.a, tableau.c, tableau.coupling, tableau.d[1:]):
            slope = f(moved(a), t + c * h)
            k.append(stage(slope.reshape(-1) + self._mass_times(rate * combine(coupling, k)), d))
        u1 = moved(tableau.b)
        slope = slope if tableau.ends_on_a_stage else f(u1, t + h)
        # A stiff component may land well after a step that is far too long to interpolate. The
        # interpolant's defect halfway, damped by the same matrix, measures its error there.
        exponents = np.arange(1, self.degree + 1)
        middle = f(moved(0.5**exponents @ tableau.powers), t + 0.5 * h).reshape(-1)
        speed = rate * combine(exponents * 0.5 ** (exponents - 1) @ tableau.powers, k)
        at_end, halfway = combine(tableau.e, k), system.solve(middle - self._mass_times(speed))
        error = np.where(abs(halfway) > abs(at_end), halfway, at_end)
        return Step(u1, slope, error.reshape(u.shape), k)

    def dense(self, f: VectorField, u: Tracer, step: Step, t: Tracer, h: Tracer) -> list[Tracer]:
        return [combine(weights, step.stages).reshape(u.shape) for weights in self.tableau.powers]

    def _algebra(self, f: VectorField, u: Tracer) -> Algebra:
        return Algebra(self._structure(u), self.mass, f)

    @property
    def _is_constrained(self) -> bool:
        return self.mass is not None and self.mass.is_singular

    def velocity(self, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        return f(u, t) if self.mass is None else self._algebra(f, u).velocity(u, t)

    def consistent(self, f: VectorField, u: Tracer, t: Tracer, allowed: Tracer) -> Any:
        if not self._is_constrained:
            return np.True_
        return np.all(abs(self._algebra(f, u).correction(u, t)) <= allowed)

    def anchored(self, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        return self._algebra(f, u).anchored(u, t) if self._is_constrained else u

    def restored(self, f: VectorField, u: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        return self._algebra(f, u).restored(u, t, tolerance) if self._is_constrained else u

    def _mass_times(self, x: Tracer) -> Tracer:
        return x if self.mass is None else self.mass.times(x)

    def _structure(self, u: Tracer) -> Structure:
        return self.structure or Structure(u.size)

    def _with(self, **changes: Any) -> "Rosenbrock":
        changed = copy(self)
        vars(changed).update(changes)
        return changed

    def with_mass_matrix(self, matrix: Any, size: int) -> Solver:
        return self._with(mass=_analysed(Mass(matrix, size)), has_mass_matrix=True)

    def for_problem(
        self, function: Any, theta: Sequence[Tracer], u: Tracer, member: bool = False
    ) -> Solver:
        graph = getattr(function, "graph", None)
        mixes_rows = self.mass is not None and self.mass.projector.ndim == 2
        if graph is None or u.size <= ALWAYS_DENSE or mixes_rows:
            return self._with(structure=Structure(u.size))
        known = tuple(map(_known, theta))
        structure = _structure_of(graph, known, u.shape, self.mass, member)
        return self._with(structure=structure, eager=structure.eager)

    def transposed(self) -> Solver:
        return self._with(structure=self.structure and self.structure.transposed)

    def __repr__(self) -> str:
        details = [repr(x) for x in (self.structure, self.mass) if x is not None]
        return f"{type(self).__name__}({', '.join(details)})"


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
        return Structure(size)
    pattern = pattern + identity(size, bool, "csr")
    return best_structure(pattern if mass is None else pattern + (mass.matrix != 0), shape, member)


@lru_cache(maxsize=32)
def _analysed(mass: Mass) -> Mass:
    """The first matrix equal to this one, whose projector is already known."""
    return mass
