"""A pair of methods, one of which is in use at a time. `stiff/alternating.py` runs them."""

from copy import copy
from typing import Self, TypeVar

from neuralode.linalg.interface import Structure
from neuralode.solvers.integrate.mass import Mass
from neuralode.solvers.integrate.step_control import can_adapt
from neuralode.solvers.interface import Pass, Solver, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.solvers.methods.tsit5 import Tsit5
from neuralode.solvers.norms import Tolerance
from neuralode.tracing.tracer import Tracer

_Method = TypeVar("_Method", bound=Solver)
_NONSTIFF, _STIFF = Tsit5(), Rodas5P()


def _instance(given: _Method | type[_Method]) -> _Method:
    return given() if isinstance(given, type) and issubclass(given, Solver) else given


class Auto(ImplicitSolver[Tracer]):
    """Changes method, both ways, as the problem turns stiff or ceases to be.

    It starts with `nonstiff`. With a mass matrix it is `stiff` throughout.
    """

    place = 0
    chooses = one_step = True

    def __init__(
        self,
        nonstiff: Solver | type[Solver] = _NONSTIFF,
        stiff: ImplicitSolver | type[ImplicitSolver] = _STIFF,
    ) -> None:
        self.nonstiff, self.stiff = first, second = _instance(nonstiff), _instance(stiff)
        is_explicit = isinstance(first, Solver) and not isinstance(first, ImplicitSolver)
        if not (is_explicit and first.one_step and first.error_order and first.stability < 1e9):
            raise TypeError(
                "nonstiff must be an explicit Runge-Kutta method with an error estimate, such as "
                f"Tsit5() or Vern7(), not {first!r}."
            )
        if not isinstance(second, ImplicitSolver) or second.methods or not can_adapt(second):
            raise TypeError(
                f"stiff must be an implicit method, such as Rodas5P() or BDF(), not {second!r}."
            )
        self.degree = max(first.degree, second.degree)
        self.gives_change = first.gives_change and second.gives_change
        self.stability = first.stability
        # A continuous adjoint runs back with the stiff method.
        self.order, self.error_order = second.order, second.error_order
        self.controller = second.controller

    @property
    def methods(self) -> tuple[Solver, ...]:  # type: ignore[override]
        first, second = copy(self.nonstiff), copy(self.stiff)
        first.place, second.place = 0, 1
        return first, second

    def at_work(self, u: Tracer, within: Tolerance, role: Pass) -> Solver:  # type: ignore[override]
        return self.methods[0].at_work(u, within, role)

    def init(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer) -> Tracer:
        raise TypeError("Auto() solves an ODEProblem, and cannot step inside another method.")

    def with_mass_matrix(self, matrix: object, size: int) -> ImplicitSolver:  # type: ignore[override]
        return self.stiff.with_mass_matrix(matrix, size)

    def transposed(self) -> ImplicitSolver:  # type: ignore[override]
        return self.stiff.transposed()

    def _with(self, mass: Mass | None, structure: Structure | None) -> Self:
        changed = super()._with(mass, structure)
        changed.stiff = self.stiff._with(mass, structure)
        return changed

    def __repr__(self) -> str:
        return f"Auto(nonstiff={self.nonstiff!r}, stiff={self.stiff!r})"
