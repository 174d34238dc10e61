"""What happens between steps, and restarts the method: a stop, a firing, a crossing, an echo."""

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.delays.echoes import KINK_DEPTH, Past
from neuralode.solvers.delays.past import Recall
from neuralode.solvers.integrate.entries import Recorder, blank_entry
from neuralode.solvers.integrate.events import (
    NO_EVENT,
    Agenda,
    Arrival,
    Events,
    Firing,
    Jump,
    echoed,
    jump,
    moving_jump,
)
from neuralode.solvers.integrate.selecting import choose, switch
from neuralode.solvers.integrate.state import LoopState
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import all_finite
from neuralode.solvers.sensitivity.tangent_control import TangentControl
from neuralode.solvers.stiff.events import StiffEvents
from neuralode.solvers.switches.crossing import Crossing, Lookout
from neuralode.solvers.switches.sliding import settled
from neuralode.solvers.switches.surfaces import NO_LEAD, crossed, restored
from neuralode.solvers.switches.timed import Timetable
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Operand, Tracer, lift


class Restarts:
    """Those of one solve. With `moving`, they have the derivatives that come from their times."""

    def __init__(
        self,
        system: System,
        recorder: Recorder,
        tangent_control: TangentControl | None,
        moving: bool,
    ) -> None:
        self.system, self.solver, self.inputs = system, system.solver, system.inputs
        self.recorder, self.tangent_control, self.moving = recorder, tangent_control, moving
        kind = StiffEvents if system.is_stiff else Events
        self.events = kind(system) if system.plan.triggers else None
        switches, first = system.plan.rhs.function.switches, (self.inputs.t0, self.inputs.u0)
        self.timetable = Timetable(system.frozen()) if switches and switches.timed else None
        self.lookout = Lookout(system.frozen(), moving) if switches and switches.on_state else None
        self.logs = [Stack(first, max(x.capacity, 1), np.nan) for x in system.plan.triggers]

    def constrained(self, code: Tracer, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        if not self.system.constrained:
            return code
        consistent = self.system.dae(f).is_consistent(u, t, self.inputs.tolerance)
        return status.unless_ended(code, ~consistent, status.INCONSISTENT)

    def is_due(self, state: LoopState) -> Operand:
        if not (self.events and state.agenda):
            return False
        return self.events.due(state.agenda, state.t).event != NO_EVENT

    def pass_stops(self, state: LoopState, stops: Tracer, first: Tracer) -> LoopState:
        def is_behind(stop: Tracer) -> Tracer:
            return row(stops, stop) <= state.t

        def passed() -> LoopState:
            stop = while_loop(is_behind, lambda k: k + 1, first)
            stretch = state.stretch._replace(stop=stop)
            if self.system.past:  # a firing that is due will leave a break of its own
                stretch = self._broken(
                    stretch, state.t, tnp.where(self.is_due(state), 0, KINK_DEPTH)
                )
            return self._restarted(state._replace(stretch=stretch))

        return cond(is_behind(first) & (state.t < self.inputs.t1), passed, lambda: state)

    def _broken(
        self, stretch: Stretch, t: Tracer, depth: Tracer | int | None, jump: Jump | None = None
    ) -> Stretch:
        """With a break in the past, if there is one, and the piece of any entry that made it."""
        if (past := self.system.past) is None:
            return stretch
        recall = past.broken(stretch.recall, t, past.depth if depth is None else depth)
        return self._recalling(stretch, recall, t, jump)

    def _recalling(self, stretch: Stretch, recall: Recall, t: Tracer, jump: Jump | None) -> Stretch:
        past = self.system.past
        assert past is not None
        if jump is not None:
            if self.tangent_control:
                self.tangent_control.skip_piece(recall.pieces)
            recall = past.jumped(recall, jump.u, jump.t)
        return stretch._replace(recall=past.advanced(recall, t))

    def _restarted(self, state: LoopState) -> LoopState:
        code = state.status
        if self.system.constrained:  # a firing that is due will restore the constraints
            f = self.system.field(state.stretch)
            code = tnp.where(self.is_due(state), code, self.constrained(code, f, state.u, state.t))
        if self.solver.one_step:  # any other method is restarted by `System.resumed`
            anew = self.system.solver_state(state.stretch, state.u, state.t)
            state = state._replace(solver_state=anew).counted(1)
        if self.tangent_control and state.tangent:
            state = state._replace(tangent=self.tangent_control.woken(state.tangent))
        spurt = state.spurt.restarted() if state.spurt else None
        return state._replace(status=code, fresh=lift(True), spurt=spurt)

    def fire(self, state: LoopState, events: Events, agenda: Agenda, firing: Firing) -> LoopState:
        system, triggers, t = self.system, self.system.plan.triggers, state.t

        def after(u: Tracer) -> Stretch:
            if not system.has_switches:
                return state.stretch
            return settled(system.frozen(), state.stretch, *stop_gradient((state.u, u)), t, None)

        def fire(k: int) -> tuple[Jump, Tracer]:
            trigger, code = triggers[k], state.status
            if self.moving:
                fired = moving_jump(
                    system, trigger, state.u, t, firing, state.stretch, after, state.defect
                )
            else:
                fired = jump(system, trigger, state.u, t, firing)
            has_room = firing.number < trigger.capacity
            entry = (fired.t, fired.before)
            cond(has_room, lambda: self.logs[k].write(entry, firing.number), lambda: None)
            code = status.unless_ended(code, ~all_finite(fired.u), status.UNSTABLE)
            if trigger.limited:
                code = status.unless_ended(code, ~has_room, status.TOO_MANY_FIRINGS)
            return fired, status.unless_ended(code, trigger.ends(firing.number), status.TERMINATED)

        fired, code = switch(firing.event, fire, len(triggers))
        self._record(state, firing, stretch := self._broken(after(fired.u), t, None, fired))

        def affect(own: System, u: Tracer) -> Tracer:
            return switch(
                firing.event, lambda k: jump(own, triggers[k], u, t, firing).u, len(triggers)
            )

        if (control := self.tangent_control) and state.tangent:
            tangent = control.fired(state.tangent, stretch, t, (state.u, fired.u), affect)
            state = state._replace(tangent=tangent)
        before = Arrival(state.stretch, state.u, state.defect)
        state = state._replace(
            stretch=stretch,
            t=tnp.where(code == status.TERMINATED, fired.t, t),
            u=fired.u,
            status=code,
            agenda=events.after(agenda, firing, stretch, fired.u, t, state.dt(self.inputs), before),
        )
        return self._restarted(state)

    def _record(self, state: LoopState, firing: Firing, after: Stretch) -> None:
        entry = blank_entry(self.system, state.stretch)
        entry = entry._replace(t=state.t, end=state.t, firing=firing, after=entry.after and after)
        self.recorder.jump(state.number, entry, state.u)
        if state.defect is not None:
            self.recorder.defect(state.number, state.defect)

    def cross(self, state: LoopState) -> LoopState:
        system, (u, t, dt) = self.system, stop_gradient((state.u, state.t, state.dt(self.inputs)))

        def on_state() -> Crossing:
            assert self.lookout and state.vigil
            return self.lookout.cross(
                state.stretch, state.vigil, state.naccept, u, t, dt, state.defect
            )

        def timed() -> Crossing:
            assert self.timetable and state.horizon
            moves = self.moving and system.switches.times_move
            stretch, lead = self.timetable.cross(state.stretch, state.horizon, u, t, dt, moves)
            return Crossing(stretch, state.vigil, lead, counter(status.SUCCESS))

        if state.vigil and state.horizon:
            stretch, vigil, lead, code = cond(state.vigil.is_due, on_state, timed)
        else:
            stretch, vigil, lead, code = on_state() if state.vigil else timed()
        new = state._replace(stretch=stretch, vigil=vigil, status=code)
        if system.plan.has_crossings and (self.moving or system.constrained):
            if self.moving:
                beyond = crossed(system, state.stretch, stretch, lead, state.u, t, state.defect)
            else:
                beyond = Jump(restored(system, stretch, state.u, t), t, state.u)
            stretch = self._broken(stretch, t, KINK_DEPTH, beyond)
            new = new._replace(u=beyond.u, crossings=self._crossed(state, 0, lead, stretch))
            if system.constrained:
                # Only what the new equations change may throw a level, not the interpolant's error.
                frozen = system.frozen()
                old, now = (
                    restored(frozen, stop_gradient(x), u, t) for x in (state.stretch, new.stretch)
                )
                stretch = settled(frozen, stretch, old, now, t, None)
        else:
            stretch = self._broken(stretch, t, KINK_DEPTH)
        if self.tangent_control and state.tangent:
            kicked = self.tangent_control.fired(state.tangent, stretch, t, (u, new.u))
            new = new._replace(tangent=choose(lead == NO_LEAD, state.tangent, kicked))
        return self._restarted(new._replace(stretch=stretch))

    def _crossed(self, state: LoopState, kind: int, lead: Tracer, after: Stretch) -> Tracer:
        """Record an entry whose `kind` is counted from after the events; give their new count."""
        assert state.crossings is not None
        event = counter(len(self.system.plan.triggers) + kind)
        self._record(state, Firing(event, lead, state.crossings), after)
        return state.crossings + 1

    def echo(self, state: LoopState, past: Past) -> LoopState:
        """Pass the echo that is due. Only a derivative needs an entry for it."""
        system, before, (u, t) = self.system, state.stretch, stop_gradient((state.u, state.t))
        stretch = self._recalling(before, past.passed(before.recall, t), t, None)
        if system.has_switches:
            stretch = settled(system.frozen(), stretch, u, u, t, None, before)
        if self.moving:
            beyond = echoed(system, before, stretch, state.u, t)
            stretch = self._recalling(stretch, stretch.recall, t, beyond)
            crossings = self._crossed(state, system.plan.has_crossings, counter(), stretch)
            state = state._replace(u=beyond.u, crossings=crossings)
        return self._restarted(state._replace(stretch=stretch))
