"""The steps of a stiff method toward a time that has a derivative.

A short step after a long one has the long one's error, over its own length, in its slope. Any
stop or firing just before such a time would make that step, and spoil the velocity there. So steps
shrink by degrees as they near it, and each damps the error that the last left in the fast modes.
"""

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.state import LoopState
from neuralode.solvers.integrate.system import System, nudge
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer

SHARE = 0.75  # of the time that is left: the most that a step takes, unless it arrives
CLOSE = 1e-6  # of the time since the start: from there a step may arrive


def approaching(system: System, state: LoopState, dt: Tracer, moving: bool) -> Tracer:
    """The next step, in place of `dt`. With `moving`, events and switches have derivatives."""
    t, t0 = stop_gradient((state.t, system.inputs.t0))
    if moving:  # a root may lie anywhere, so no last step is a sliver
        left = stop_gradient(system.target(state.stretch)) - t
        dt = tnp.where(left <= dt, dt, _within(left, dt))
    for time in stop_gradient(_moving_times(system, state, moving)):
        left = time - t
        is_close = left <= CLOSE * (time - t0) + 8 * nudge(t)
        dt = tnp.where(is_close & (left <= dt), dt, _within(left, dt))
    return dt


def _within(left: Tracer, dt: Tracer) -> Tracer:
    return tnp.minimum(dt, (SHARE * left).astype(dt.dtype))


def _moving_times(system: System, state: LoopState, moving: bool) -> list[Tracer]:
    """The next of each kind that is known beforehand."""
    plan, schedule, stretch, times = system.plan, system.inputs.schedule, state.stretch, []
    if plan.keeps_defects:  # a save lies inside a step, which only a restart can make short
        times.append(system.target(stretch) if plan.saves_move else system.inputs.t1)
    if plan.schedule_moves and schedule and state.agenda and state.agenda.scheduled is not None:
        times.append(row(schedule.times, state.agenda.scheduled))
    if moving and stretch.until is not None and system.switches.times_move:
        times.append(stretch.until)
    return times
