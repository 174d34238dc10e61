"""What M u' = f implies beside the steps: the velocity, and the algebraic equations P f = 0.

Both are solved with M + P ∂f/∂u, which is regular exactly if the index is at most 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.structures import Structure
from neuralode.linalg.systems import Factored, finite_part
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import Mass, compressed
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, interpret, stage

NEWTON_TURNS = 100


def _without_derivatives(function: Callable[[], Tracer]) -> Tracer:
    """The result of a `function` that may loop, which a tape cannot follow while staging."""
    if not current().staging:
        return stop_gradient(function())
    graph, captured = stage(lambda: [function().value], [])
    return Tracer(interpret(graph, [stop_gradient(Tracer(x)).value for x in captured])[0])


class DAE(NamedTuple):
    structure: Structure
    mass: Mass
    f: VectorField

    def _linearised(self, u: Tracer, t: Tracer) -> tuple[Factored, Tracer | None]:
        entries, drift = jacobian(self.structure, self.f, u, t)
        matrix = self.mass.algebraic_rows(self.structure, entries)
        matrix = matrix + compressed(self.mass, self.structure)
        return Factored(self.structure, matrix), drift

    def velocity(self, u: Tracer, t: Tracer) -> Tracer:
        """u', from the differential equations and the time derivative of the algebraic ones."""
        (system, drift), slope = self._linearised(u, t), self.f(u, t).reshape(-1)
        b = slope - self.mass.algebraic(slope if drift is None else slope + drift)
        return system.solve(b).reshape(u.shape)

    def correction(self, u: Tracer, t: Tracer) -> Tracer:
        """What Newton's method takes from `u` to meet the algebraic equations, leaving M u."""
        residual = self.mass.algebraic(self.f(u, t).reshape(-1))
        return self._linearised(u, t)[0].solve(residual).reshape(u.shape)

    def is_consistent(self, u: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        """Whether `u` meets the algebraic equations."""
        allowed = tolerance.allowed(abs(u))
        return tnp.all(abs(self.correction(u, t)) <= allowed)

    def anchored(self, u: Tracer, t: Tracer) -> Tracer:
        """`u`, with the derivatives of the solution near it. The second turn is for Hessians."""
        for _ in range(2):
            correction = finite_part(self.correction(u, t))
            u = u - (correction - stop_gradient(correction))
        return u

    def restored(self, u: Tracer, t: Tracer, tolerance: Tolerance) -> Tracer:
        """The solution near `u`. If Newton's method finds none, the result is not consistent."""

        def turn(state: Any) -> Any:
            count, x, _ = state
            correction = finite_part(self.correction(x, t))
            return count + 1, x - correction, np.any(abs(correction) > tolerance.allowed(abs(x)))

        def solve() -> Tracer:
            start = counter(), u, lift(True)
            return while_loop(lambda s: s[2] & (s[0] < NEWTON_TURNS), turn, start)[1]

        return self.anchored(_without_derivatives(solve) + (u - stop_gradient(u)), t)
