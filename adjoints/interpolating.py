"""The continuous adjoint over the forward interpolant, the parameters' integral beside λ."""

from collections.abc import Sequence
from dataclasses import dataclass

from neuralode.adjoints.continuous import (
    BackwardStep,
    ContinuousAdjoint,
    Interpolant,
    OverInterpolant,
)
from neuralode.adjoints.gauss import GaussSweep
from neuralode.adjoints.sweep import Back, Sweep
from neuralode.solvers.integrate.entries import Entry
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Step, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.norms import Tolerance
from neuralode.tracing.tracer import Tracer


@dataclass(frozen=True)
class InterpolatingAdjoint(ContinuousAdjoint, name="interpolating"):
    """The solver integrates λ and the parameters' gradient as one state.

    An implicit solver would then factor a matrix with a row for each parameter, so with one this
    is `GaussAdjoint`.
    """

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        # The gradient's part of `y` is reset at each step, which a method's history would miss.
        augments = system.solver.one_step and not isinstance(system.solver, ImplicitSolver)
        return (_Augmented if augments else GaussSweep)(system, active)


class _Augmented(OverInterpolant):
    """`y` is λ, then what the step adds to the gradient."""

    def _lam(self, y: Tracer) -> Tracer:
        return y[: self.inputs.u0.size].reshape(self.inputs.u0.shape)

    def start_of_step(self, back: Back) -> Tracer:
        return self.joined([back.lam, *self.parameter_zeros()])

    def end_of_step(self, back: Back, y: Tracer) -> Back:
        return back._replace(lam=self._lam(y))

    def field(self, entry: Entry, piece: Interpolant) -> VectorField:
        return VectorField(
            lambda y, back: self.joined(
                self.products(entry, piece.at(-back), -back, self._lam(y))[1:]
            )
        )

    def level(self, tolerance: Tolerance, y: Tracer, step: Step) -> Tracer:
        return tolerance.level(self._lam(step.estimate), self._lam(y), self._lam(step.u))

    def commit(self, entry: Entry, piece: Interpolant, taken: BackwardStep) -> None:
        self.add_to_sinks(taken.step.u[self.inputs.u0.size :])
