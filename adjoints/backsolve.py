"""The continuous adjoint with the state rebuilt backward, so that no step's state is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuralode.adjoints.continuous import BackwardStep, ContinuousAdjoint, Marching
from neuralode.adjoints.sweep import Back, Gradient, Sweep
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Entry, Outcome, replayed
from neuralode.solvers.integrate.events import Firing
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Solver, Step, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import Stack, row
from neuralode.tracing.tracer import Tracer, lift

DRIFT_IN_TOLERANCES = 1000.0
DRIFT_OF_STATE = 0.01  # no more than this is allowed, however loose the tolerances


@dataclass(frozen=True)
class BacksolveAdjoint(ContinuousAdjoint, name="backsolve"):
    """The state is integrated backward beside λ, and reset at save times and events.

    That is unstable for a system that forgets its past, so it raises where the state has drifted.
    """

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        return _Backsolve(system, active)

    def check(self, solver: Solver) -> None:
        if isinstance(solver, ImplicitSolver):
            name = type(solver).__name__
            raise ValueError(
                f"BacksolveAdjoint is unstable for the stiff problems that {name}() is for: run "
                "backward, their fast decay is fast growth. Use the default, or GaussAdjoint()."
            )
        if not solver.one_step:
            raise ValueError(
                f"BacksolveAdjoint changes what it integrates between steps, which would not reach "
                f"the history that {solver!r} keeps. Use GaussAdjoint() instead."
            )


class _Rebuilt(NamedTuple):
    u: Tracer
    size: Tracer  # of the state where it was last reset
    firings: Tracer  # that are still to be reversed


class _Backsolve(Marching[None]):
    """`y` is the state, λ, and what the step adds to the gradient."""

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        # A state that starts on a root of zero may be rebuilt to just below it.
        super().__init__(System(system.plan._replace(extends_roots=True), system.inputs), active)
        if system.has_firings:
            self.firings, self.before = Ref.new((), np.int32), Stack(self.inputs.u0)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        super().jump(number, entry, u)
        self.before.write(u, self.firings.read())
        self.firings.write(self.firings.read() + 1)

    def is_whole(self, count: Tracer) -> Tracer:
        whole = super().is_whole(count)
        return whole & self.before.holds(self.firings.read()) if self.system.has_firings else whole

    def run(self, outcome: Outcome, seeds: Outcome, throw: bool) -> Gradient:
        if seeds.rows is None and outcome.rows is not None:  # they still serve to reset the state
            seeds = seeds._replace(rows=tnp.zeros_like(outcome.rows))
        return super().run(outcome, seeds, throw)

    def start_extra(self, outcome: Outcome) -> _Rebuilt:
        u = outcome.u
        if outcome.logs:  # a terminal event leaves it at a time that moves, but a firing comes next
            u = tnp.where(outcome.status == status.TERMINATED, np.nan, u)
        return _Rebuilt(u, _size(u), outcome.firings)

    def _part(self, y: Tracer, k: int) -> Tracer:
        u0 = self.inputs.u0
        return y[k * u0.size : (k + 1) * u0.size].reshape(u0.shape)

    def start_of_step(self, back: Back) -> Tracer:
        return self.joined([back.own.extra.u, back.lam, *self.parameter_zeros()])

    def end_of_step(self, back: Back, y: Tracer) -> Back:
        extra = back.own.extra._replace(u=self._part(y, 0))
        return Back(self._part(y, 1), back.save, back.own._replace(extra=extra))

    def recall(self, number: Tracer) -> None:
        """Nothing was recorded."""

    def field(self, entry: Entry, piece: None) -> VectorField:
        def slope(y: Tracer, back: Tracer) -> Tracer:
            du, *pulled = self.products(entry, self._part(y, 0), -back, self._part(y, 1))
            return self.joined([-du, *pulled])

        return VectorField(slope)

    def level(self, tolerance: Tolerance, y: Tracer, step: Step) -> Tracer:
        state, lam = (
            within.level(*[self._part(x, k) for x in (step.estimate, y, step.u)])
            for k, within in enumerate((self.inputs.tolerance, tolerance))
        )
        return tnp.maximum(state, lam)

    def commit(self, entry: Entry, piece: None, taken: BackwardStep) -> None:
        self.add_to_sinks(taken.step.u[2 * self.inputs.u0.size :])

    def _reset(self, back: Back, expected: Tracer, u: Tracer) -> Back:
        """Go on from `u`, having compared the rebuilt state with the `expected` one."""
        march, (rtol, atol) = back.own, self.inputs.tolerance
        size = tnp.maximum(march.extra.size, _size(expected))
        allowed = DRIFT_OF_STATE * size + 10 * atol
        if self.system.plan.adaptive:
            allowed = tnp.minimum(allowed, DRIFT_IN_TOLERANCES * (atol + rtol * size))
        is_close = tnp.all(abs(march.extra.u - expected) <= allowed)
        # Nothing has been rebuilt yet just after a terminal event, or while a failed solve idles.
        rebuilt = (size == size) & ~self.is_idle(march)
        code = status.unless_ended(march.status, ~is_close & rebuilt, status.DRIFTED)
        extra = march.extra._replace(u=u, size=_size(u))
        return back._replace(own=march._replace(status=code, extra=extra, stale=lift(True)))

    def arrive_at_save(self, back: Back) -> Back:
        if self.outcome.rows is None:
            return back
        saved = row(self.outcome.rows, back.save)
        return self._reset(back, saved, saved)

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        entry, extra = self.entries.read(number), back.own.extra
        u = self.before.read(extra.firings - 1)
        back = back._replace(own=back.own._replace(extra=extra._replace(firings=extra.firings - 1)))
        return u, self._reset(back, replayed(self.system, entry, u), u)

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        u0, stalled = self.inputs.u0, back.own.status != status.SUCCESS
        lam, code, t = super().finish(self._reset(back, u0, u0))
        drifted = stalled & (code != status.MAX_ITERS)  # it blew up on the way
        return lam, tnp.where(drifted, status.DRIFTED, code), t


def _size(u: Tracer) -> Tracer:
    return tnp.max(abs(stop_gradient(u)))
