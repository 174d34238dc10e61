"""What M u' = f implies beside the steps: the velocity, and the algebraic equations P f = 0.

Both are solved with M + P ∂f/∂u, which is regular exactly if the index is at most 1.
"""

from typing import NamedTuple

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import Factored
from neuralode.linalg.interface import Structure
from neuralode.linalg.newton import Correction, damped, newton, with_root_derivatives
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import Mass, compressed
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

NEWTON_ITERATIONS = 100


class DAE(NamedTuple):
    structure: Structure
    mass: Mass
    f: VectorField

    def linearised(self, u: Tracer, t: Tracer) -> tuple[Factored, Tracer | None]:
        """M + P ∂f/∂u, and ∂f/∂t."""
        entries, drift = jacobian(self.structure, self.f, u, t)
        matrix = self.mass.algebraic_rows(self.structure, entries)
        matrix = matrix + compressed(self.mass, self.structure)
        return Factored(self.structure, matrix), drift

    def velocity(self, u: Tracer, t: Tracer) -> Tracer:
        """u', from the differential equations and the time derivative of the algebraic ones."""
        (system, drift), slope = self.linearised(u, t), self.f(u, t).reshape(-1)
        b = slope - self.mass.algebraic(slope if drift is None else slope + drift)
        return system.solve(b).reshape(u.shape)

    def correction(self, u: Tracer, t: Tracer) -> Tracer:
        """What Newton's method takes from `u` to meet the algebraic equations, leaving M u."""
        return self._chord(u, t)(u)

    def _chord(self, u: Tracer, t: Tracer) -> Correction:
        solve = self.linearised(u, t)[0].solve
        return lambda x: solve(self.mass.algebraic(self.f(x, t).reshape(-1))).reshape(u.shape)

    def is_consistent(self, u: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        """Whether `u` meets the algebraic equations."""
        allowed = tolerance.allowed(abs(u))
        return tnp.all(abs(self.correction(u, t)) <= allowed)

    def anchored(self, u: Tracer, t: Tracer) -> Tracer:
        """`u`, with the derivatives of the solution near it."""
        return with_root_derivatives(lambda x: self.correction(x, t), u)

    def found_from(self, guess: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        """Like `restored`, but damped, and still to be `anchored`."""

        def correction(x: Tracer) -> Tracer:
            return damped(self._chord(x, t), x, tolerance.allowed)

        found = newton(correction, guess, tolerance.allowed, NEWTON_ITERATIONS)
        return found.x + (guess - stop_gradient(guess))

    def restored(self, u: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        """The solution near `u`. If Newton's method finds none, the result is not consistent."""
        found = newton(lambda x: self.correction(x, t), u, tolerance.allowed, NEWTON_ITERATIONS)
        return self.anchored(found.x + (u - stop_gradient(u)), t)
