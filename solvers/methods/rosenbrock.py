"""Rosenbrock methods: the tableau, and the stepper that runs any of them.

A step solves linear systems with one matrix, so it has no iteration that could fail to converge,
and is as differentiable as an explicit one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import Factored
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import compressed
from neuralode.solvers.interface import FSALSolver, Step, VectorField
from neuralode.solvers.methods.explicit import Row, combine
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

FADED = 0.01  # of the stiffness at the start of a step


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


class Rosenbrock(ImplicitSolver[Tracer], FSALSolver):
    """A subclass sets `tableau`, and nothing else."""

    tableau: RosenbrockTableau
    gives_change = True

    def __init_subclass__(cls) -> None:
        tableau = cls.tableau
        cls.order, cls.error_order = tableau.order, tableau.error_order
        cls.degree, cls.kept = len(tableau.dense) + 1, len(tableau.b)
        cls.evaluations = len(tableau.b) + (not tableau.ends_on_a_stage)

    def step(self, f: VectorField, u: Tracer, state: Tracer, t: Tracer, h: Tracer) -> Step[Tracer]:
        tableau, structure = self.tableau, self.structure_for(u)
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

        k.append(stage(state.reshape(-1), tableau.d[0]))
        for a, c, coupling, d in zip(tableau.a, tableau.c, tableau.coupling, tableau.d[1:]):
            slope = f(moved(a), t + c * h)
            k.append(stage(slope.reshape(-1) + self.mass_times(rate * combine(coupling, k)), d))
        change = combine(tableau.b, k).reshape(u.shape)
        u1 = u + change
        slope = slope if tableau.ends_on_a_stage else f(u1, t + h)
        # A stiff component may land well after a step that is far too long to interpolate. The
        # interpolant's defect halfway, damped by the same matrix, measures its error there.
        exponents = np.arange(1, self.degree + 1)
        middle = f(moved(0.5**exponents @ tableau.powers), t + 0.5 * h).reshape(-1)
        speed = rate * combine(exponents * 0.5 ** (exponents - 1) @ tableau.powers, k)
        at_end, halfway = combine(tableau.e, k), system.solve(middle - self.mass_times(speed))
        error = tnp.where(abs(halfway) > abs(at_end), halfway, at_end)
        # That damping is false where the stiffness has faded within the step, and is then undone.
        end, e = stop_gradient((u1, error))
        response = f.jvp(end, t + h, e.reshape(u.shape)).reshape(-1)
        image = self.mass_times(e) * (rate / tableau.gamma) - response
        left = abs(stop_gradient(system.solve(stop_gradient(image)) / e))
        tiny = float(np.finfo(u.dtype).tiny)
        error = error / tnp.where(left < FADED, tnp.maximum(left, tiny), 1.0)
        candidates = [x.reshape(u.shape) for x in (at_end, halfway)]
        return Step(u1, slope, error.reshape(u.shape), k, change, candidates=candidates)

    def dense(
        self, f: VectorField, u: Tracer, step: Step[Tracer], t: Tracer, h: Tracer
    ) -> list[Tracer]:
        return [combine(weights, step.stages).reshape(u.shape) for weights in self.tableau.powers]
