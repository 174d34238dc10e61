"""What M u' = f implies beside the steps: the velocity, and the algebraic equations P f = 0.

Both are solved with M + P ∂f/∂u, which is regular exactly if the index is at most 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.base import Array, Field
from neuralode.solvers.linear import Factored, finite_part, jacobian
from neuralode.solvers.mass import compressed
from neuralode.solvers.stepsize import Tolerance
from neuralode.solvers.storage import counter
from neuralode.solvers.structures import Structure
from neuralode.tracing.control import while_loop
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, interpret, stage

NEWTON_TURNS = 100


def _without_derivatives(function: Callable[[], Array]) -> Array:
    """The result of a `function` that may loop, which a tape cannot follow while staging."""
    if not current().staging:
        return stop_gradient(function())
    graph, captured = stage(lambda: [function().value], [])
    return Tracer(interpret(graph, [stop_gradient(Tracer(x)).value for x in captured])[0])


class Algebra(NamedTuple):
    structure: Structure
    mass: Any
    f: Field

    def _linearised(self, u: Array, t: Array) -> tuple[Factored, Any]:
        entries, drift = jacobian(self.structure, self.f, u, t)
        matrix = self.mass.algebraic_rows(self.structure, entries)
        matrix = matrix + compressed(self.mass, self.structure)
        return Factored(self.structure, matrix), drift

    def velocity(self, u: Array, t: Array) -> Array:
        """u', from the differential equations and the time derivative of the algebraic ones."""
        (system, drift), slope = self._linearised(u, t), self.f(u, t).reshape(-1)
        b = slope - self.mass.algebraic(slope if drift is None else slope + drift)
        return system.solve(b).reshape(u.shape)

    def correction(self, u: Array, t: Array) -> Array:
        """What Newton's method takes from `u` to meet the algebraic equations, leaving M u."""
        residual = self.mass.algebraic(self.f(u, t).reshape(-1))
        return self._linearised(u, t)[0].solve(residual).reshape(u.shape)

    def anchored(self, u: Array, t: Array) -> Array:
        """`u`, with the derivatives of the solution near it. The second turn is for Hessians."""
        for _ in range(2):
            correction = finite_part(self.correction(u, t))
            u = u - (correction - stop_gradient(correction))
        return u

    def restored(self, u: Array, t: Array, tolerance: Tolerance) -> Array:
        """The solution near `u`. If Newton's method finds none, the result is not consistent."""

        def turn(state: Any) -> Any:
            count, x, _ = state
            correction = finite_part(self.correction(x, t))
            return count + 1, x - correction, np.any(abs(correction) > tolerance.allowed(abs(x)))

        def solve() -> Array:
            start = counter(), u, lift(True)
            return while_loop(lambda s: s[2] & (s[0] < NEWTON_TURNS), turn, start)[1]

        return self.anchored(_without_derivatives(solve) + (u - stop_gradient(u)), t)
