"""The steps of a stiff method toward a time that has a derivative.

A step leaves an error in the fast modes, which they shed at their own rate. Just after its end the
velocity is then far off, and so is a derivative in a time there. Such a step is taken again,
shorter. Each of those that follow damps what the last left, until the defect is small.
"""

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.restarts import Restarts
from neuralode.solvers.integrate.state import Cut, LoopState
from neuralode.solvers.integrate.system import nudge
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer, lift

NEAR = 0.05  # of a step: so far beyond its end, its error is felt
SHARE = 0.75  # of a step that is taken again
CLOSE = 1e-6  # of the time since the start: no shorter step is taken again


def without_a_sliver(dt: Tracer, left: Tracer) -> Tracer:
    """The next step. The slope of a short last one would be its start's error over its length."""
    return tnp.where(left <= dt, dt, tnp.minimum(dt, (SHARE * left).astype(dt.dtype)))


def backed_off(state: LoopState, end: Tracer) -> LoopState:
    """The state from which a step to `end` is taken again."""
    assert state.proposal
    dt = (SHARE * (end - state.t)).astype(state.proposal.dt.dtype)
    # A stiff method's error falls more slowly than its order says, which would pass for a kink.
    tangent = state.tangent and state.tangent._replace(roughness=tnp.zeros_like(dt) + np.inf)
    return state._replace(proposal=state.proposal._replace(dt=dt), tangent=tangent)


def comes_near(restarts: Restarts, state: LoopState, piece: DenseOutput, cut: Cut) -> Tracer:
    """Whether a step ends at such a time or just before it, and is long enough to be shortened."""
    inputs, piece = stop_gradient((restarts.inputs, piece))
    ahead = tnp.minimum(cut.t + NEAR * piece.h, inputs.t1)
    is_near = _has_known_time(restarts, state, ahead)
    if restarts.system.plan.saves_move:  # they lie inside steps, which only a restart makes short
        restarts_soon = cut.is_due | (restarts.system.target(state.stretch) <= ahead)
        is_near = is_near | (restarts_soon & (row(inputs.saves, state.save) <= ahead))
    if restarts.moving:
        u = piece.at(ahead)
        # An affect may bring any condition close to its zero, so every firing counts.
        if (events := restarts.events) and (roots := cut.root_state):
            is_near = is_near | tnp.any(roots.crossed) | events.is_beyond(roots, u, ahead)
        if restarts.lookout and cut.vigil:
            is_near = is_near | restarts.lookout.is_beyond(state.stretch, cut.vigil, u, ahead)
    return is_near & (cut.t - state.t > CLOSE * (cut.t - inputs.t0) + 8 * nudge(cut.t))


def holds_a_time(restarts: Restarts, state: LoopState, end: Tracer) -> Tracer:
    """Whether a step to `end` reaches such a time that is known beforehand."""
    found = _has_known_time(restarts, state, end)
    if restarts.system.plan.saves_move:
        return found | (row(restarts.inputs.saves, state.save) <= end)
    return found


def _has_known_time(restarts: Restarts, state: LoopState, ahead: Tracer) -> Tracer:
    system, stretch, agenda = restarts.system, state.stretch, state.agenda
    plan, inputs = system.plan, system.inputs
    found = inputs.t1 <= ahead if plan.keeps_defects else lift(False)
    doses_count = plan.schedule_moves or (restarts.moving and system.cuts_steps)
    if doses_count and inputs.schedule and agenda and agenda.scheduled is not None:
        found = found | (row(inputs.schedule.times, agenda.scheduled) <= ahead)
    if restarts.moving and stretch.until is not None and system.switches.times_move:
        found = found | (stretch.until <= ahead)
    return found
