"""The loop of `Auto`: the one loop, run with either method in turn.

Steps are taken in *legs*, between which a power iteration finds the fastest rate of `f`. So a step
costs what it does with that method alone. The *load* is a leg's mean step, over the longest at
which the explicit method is stable.

An explicit step that is short for accuracy's sake may owe that to stiffness too, so the stiff
method is given a trial, the sooner the higher the load. Each futile trial puts the next off.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.state import LoopState
from neuralode.solvers.integrate.step_control import smallest_step
from neuralode.solvers.interface import Proposal, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.norms import all_finite, scattered
from neuralode.solvers.sensitivity.stability import MATTERS_FROM, Fastest, Stability
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Operand, Tracer, lift

if TYPE_CHECKING:
    from neuralode.solvers.integrate.loop import Integrator

# Turns. They are the same at any load, since the members of an ensemble wait for one another.
EXPLICIT_LEG = 30
ONE_STEP_LEG, MULTISTEP_LEG = 6, 32  # a multistep method needs time to raise its order
POOR_LEGS = 2  # in a row, after which the stiff method is given up
PATIENCE = 4.0  # explicit steps at full load before a trial, times the price of a stiff step
PUTTING_OFF = 4.0
MOST_ITERATIONS = 3


class _Between(NamedTuple):
    """The solve between two legs."""

    state: LoopState
    fastest: Fastest
    load: Tracer
    evidence: Tracer  # against the method in use
    patience: Tracer  # how much of it the explicit method is allowed


class Alternation:
    def __init__(self, whole: "Integrator") -> None:
        self.explicit, self.implicit = whole.of_method(0), whole.of_method(1)
        self.system, stiff = self.explicit.system.frozen(), self.implicit.solver
        assert isinstance(stiff, ImplicitSolver)
        u0 = self.system.inputs.u0
        self.stability = Stability(self.explicit.solver.stability, scattered(u0, 0))
        # The least that a stiff step costs in explicit ones, with its share of a Jacobian.
        tangents = stiff.structure_for(u0).count / self.explicit.solver.evaluations
        self.price = 2 + tangents if stiff.one_step else 1 + tangents / 20

    def run(self, state: LoopState) -> LoopState:
        fastest = self.stability.start()
        zero, is_running = fastest.rate, self.explicit.is_running
        start = _Between(state, fastest, zero, zero, zero + PATIENCE * self.price)

        def both(at: _Between) -> _Between:
            at = while_loop(
                lambda x: is_running(x.state) & (x.evidence < x.patience), self._explicit_leg, at
            )
            at = at._replace(state=self._unstalled(at.state))
            return cond(is_running(at.state), lambda: self._stiff_phase(at), lambda: at)

        return while_loop(lambda at: is_running(at.state), both, start).state

    def _explicit_leg(self, at: _Between) -> _Between:
        at = self._leg(self.explicit, at, EXPLICIT_LEG)
        return at._replace(evidence=at.evidence + EXPLICIT_LEG * tnp.minimum(at.load, 1.0) ** 3)

    def _unstalled(self, state: LoopState) -> LoopState:
        """Stiffness may set in so abruptly that the explicit steps fail before their leg ends."""
        stalled = (state.status == status.DT_TOO_SMALL) | (state.status == status.UNSTABLE)
        code = tnp.where(stalled & all_finite(stop_gradient(state.u)), status.SUCCESS, state.status)
        return state._replace(status=code)

    def _stiff_phase(self, at: _Between) -> _Between:
        before, zero, method = at.state, tnp.zeros_like(at.load), self.implicit.solver
        turns = ONE_STEP_LEG if method.one_step else MULTISTEP_LEG

        def leg(at: _Between) -> _Between:
            at = self._leg(self.implicit, at, turns)
            pays = (at.load > self.price) | (self._to_kink(at) > turns * self.price)
            return at._replace(
                evidence=tnp.where(pays, 0.0, at.evidence + 1),
                patience=tnp.where(pays, PATIENCE * self.price, at.patience),
            )

        state = self._handed_to(self.implicit, before, at.fastest, np.inf)
        at = while_loop(
            lambda x: self.implicit.is_running(x.state) & (x.evidence < POOR_LEGS),
            leg,
            _Between(state, at.fastest, at.load, zero, PUTTING_OFF * at.patience),
        )
        # The outcome counts every attempt as an explicit one.
        dearer = method.evaluations - self.explicit.solver.evaluations
        state = at.state.counted(dearer * (at.state.attempts - before.attempts))
        longest = self.stability.longest_step(at.fastest)

        def ended() -> LoopState:
            tangent = before.tangent
            if tangent and state.tangent:
                tangent = tangent._replace(is_steep=state.tangent.is_steep)
            assert before.proposal and state.proposal
            proposal = before.proposal._replace(dt=state.proposal.dt)
            return state._replace(
                solver_state=before.solver_state, proposal=proposal, tangent=tangent
            )

        state = cond(
            self.implicit.is_running(state),
            lambda: self._handed_to(self.explicit, state, at.fastest, longest),
            ended,
        )
        return at._replace(state=state, evidence=zero)

    def _to_kink(self, at: _Between) -> Tracer:
        """The explicit steps to the end of an attempt that met a kink. The probe then takes a new
        tangent, and the short steps in which its fast modes die out say nothing of the method."""
        if (tangent := at.state.tangent) is None:
            return tnp.zeros_like(at.load)
        ahead = stop_gradient(tangent.kink_before - at.state.t).astype(at.load.dtype)
        return ahead / self.stability.longest_step(at.fastest)

    def _handed_to(
        self, loop: "Integrator", state: LoopState, fastest: Fastest, longest: Operand
    ) -> LoopState:
        """The state with which the method of `loop` starts, as it would after a stop."""
        assert state.proposal
        u, t, dt = state.u, stop_gradient(state.t), stop_gradient(state.proposal.dt)
        dt = tnp.maximum(tnp.minimum(dt, longest), 100 * smallest_step(t, dt))
        if loop.solver.one_step:
            own, state = loop.system.solver_state(state.stretch, u, t), state.counted(1)
        else:  # its first step restarts it, so only the shapes matter
            own = loop.solver.init(VectorField(lambda u, t: u), u, u, t)
        tangent = state.tangent
        if loop.tangent_control and tangent:
            tangent = loop.tangent_control.taken_over(tangent, own, fastest, dt)
        proposal = Proposal(dt, loop.controller.init(dt))
        return state._replace(
            solver_state=own, proposal=proposal, tangent=tangent, fresh=lift(True)
        )

    def _leg(self, loop: "Integrator", at: _Between, turns: int) -> _Between:
        before, last = at.state, at.state.turns + turns
        state = loop.run_while(lambda s: loop.is_running(s) & (s.turns < last), before)
        u, t, stretch, since = stop_gradient((state.u, state.t, state.stretch, before.t))
        steps = tnp.maximum(state.naccept - before.naccept, 1).astype(u.dtype)
        scale = (t - since).astype(u.dtype) / (steps * self.stability.bound)
        f = self.system.field(stretch)

        def is_in_doubt(estimate: tuple[Tracer, Fastest]) -> Tracer:
            count, fastest = estimate
            matters = fastest.changing & (scale * fastest.rate > MATTERS_FROM)
            return loop.is_running(state) & ((count == 0) | (matters & (count < most)))

        most = MOST_ITERATIONS if loop is self.explicit else 1
        _, fastest = while_loop(
            is_in_doubt,
            lambda x: (x[0] + 1, self.stability.iterate(x[1], f, u, t)),
            (counter(), at.fastest),
        )
        return at._replace(state=state, fastest=fastest, load=scale * fastest.rate)
