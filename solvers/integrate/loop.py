"""The loop that every solve runs: each turn attempts a step or fires an event.

Whatever a problem does not use (stops, events, the probe) is `None` in the state, and adds nothing
to the program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.events import (
    NO_EVENT,
    Agenda,
    Events,
    Firing,
    Jump,
    jump,
    moving_jump,
    switch,
)
from neuralode.solvers.integrate.sentry import Sentry, Watch
from neuralode.solvers.integrate.step_control import Controller, aim, all_finite, first_step
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Step, VectorField
from neuralode.solvers.sensitivity.tangent_control import Attempt, TangentControl, TangentState
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Tracer, lift


class Entry(NamedTuple):
    """An accepted step or a firing. Entries are numbered in the order in which they happen."""

    t: Tracer
    end: Tracer
    cut: Tracer | None  # where an event cut the step short, else `end`
    stop: Tracer | None
    fresh: Tracer | None  # whether the step's first slope is not the last of the step before
    firing: Firing | None


class Recorder:
    """Keeps what a later pass needs. An entry's number is used again if its step is rejected."""

    wants_pieces = False

    def step(self, number: Tracer, entry: Entry, attempt: Attempt) -> None:
        """Note an attempt."""

    def piece(self, number: Tracer, piece: DenseOutput) -> None:
        """Note the interpolant of an accepted step."""

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        """Note a firing, and the state before it."""


class Log(NamedTuple):
    """The firings of one event, padded with NaN."""

    times: Any
    states: Any
    fired: Any


class Outcome(NamedTuple):
    rows: Any  # the state at each save time; None if there are none
    u: Any
    t: Any
    status: Any
    saved: Any
    naccept: Any
    nreject: Any
    nf: Any
    logs: list[Log]


class LoopState(NamedTuple):
    t: Tracer
    u: Tracer
    slope: Tracer
    status: Tracer
    naccept: Tracer
    turns: Tracer  # attempts and firings
    save: Tracer  # the next save time
    controller: Any
    stop: Any  # the next stop
    fresh: Any
    more_evaluations: Any  # those of restarts and of interpolants
    agenda: Any
    reading: Any
    watches: list[Watch]


class _Arrival(NamedTuple):
    """What interpolating in an accepted step changes."""

    save: Tracer
    t: Any = None
    u: Any = None
    lookout: Any = None
    status: Any = None


def blank_entry(system: System) -> Entry:
    """An entry with the fields that this system uses."""
    t, zero = system.inputs.t0, counter()
    return Entry(
        t,
        t,
        t if system.has_roots else None,
        None if system.inputs.stops is None else zero,
        lift(True) if system.restarts else None,
        Firing(zero + NO_EVENT, zero, zero) if system.plan.triggers else None,
    )


class Integrator:
    """One solve. With `moving`, forward mode through it finds the derivatives of events' times."""

    def __init__(
        self,
        system: System,
        recorder: Recorder | None = None,
        probe: TangentControl | None = None,
        moving: bool = False,
        sentries: Sequence[Sentry] = (),
    ) -> None:
        self.system, self.solver, self.inputs = system, system.solver, system.inputs
        self.recorder, self.probe, self.sentries = recorder or Recorder(), probe, sentries
        self.events = Events(system) if system.plan.triggers else None
        self.jump = moving_jump if moving else jump
        u0, t0 = self.inputs.u0, self.inputs.t0
        self.rows = Stack(u0, system.rows, np.nan) if system.rows else None
        self.logs = [Stack((t0, u0), max(x.capacity, 1), np.nan) for x in system.plan.triggers]

    def run(self) -> Outcome:
        state = while_loop(self._is_running, self._turn, self._start())
        self.watches = state.watches
        unfinished = self._has_more(state)
        code = status.unless_ended(state.status, unfinished, status.MAX_ITERS)
        t = stop_gradient(state.t)
        saved = self._save(state.save, lambda time: time <= t, lambda _: state.u)
        counts = state.agenda.counts if self.events else []
        attempts = state.turns - sum(counts)
        nf = attempts * self.solver.evaluations + 1 + (self.inputs.dt is None)
        return Outcome(
            self.rows.read() if self.rows else None,
            np.where(status.failed(code), np.nan, state.u),
            state.t,
            code,
            saved,
            state.naccept,
            attempts - state.naccept,
            nf if state.more_evaluations is None else nf + state.more_evaluations,
            [Log._make([*log.read(), count]) for log, count in zip(self.logs, counts)],
        )

    def _start(self) -> LoopState:
        u, t, stops = self.inputs.u0, self.inputs.t0, self.inputs.stops
        stop = None if stops is None else counter(np.sum(stops <= t))
        f = self.system.field(stop)
        slope, dt = f(u, t), self.inputs.dt
        if dt is None:
            span = self.system.target(stop) - t
            dt = first_step(f, u, slope, t, span, self.inputs.tolerance, self.solver.order)
        controller = Controller.starting(dt.astype(u.dtype))
        code = status.unless_ended(counter(), ~all_finite(u), status.BAD_STATE)
        code = status.unless_ended(code, ~all_finite(slope), status.BAD_SLOPE)
        code = self._constrained(code, f, u, t)
        restarts = self.system.restarts
        return LoopState(
            *(t, u, slope, code, counter(), counter(), counter()),
            controller if self.system.plan.adaptive else None,
            stop,
            lift(True) if restarts else None,
            counter() if restarts or self.solver.dense_evaluations else None,
            self.events.start(u, t, dt) if self.events else None,
            self.probe.start(u, t, controller.dt) if self.probe else None,
            [sentry.start() for sentry in self.sentries],
        )

    def _constrained(self, code: Tracer, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        if not self.solver.has_mass_matrix:
            return code
        consistent = self.solver.consistent(f, u, t, self.inputs.tolerance.allowed(abs(u)))
        return status.unless_ended(code, ~consistent, status.INCONSISTENT)

    def _is_due(self, state: LoopState) -> Tracer:
        return self.events.due(state.agenda, state.t).event != NO_EVENT if self.events else False

    def _has_more(self, state: LoopState) -> Tracer:
        more = state.t < self.inputs.t1
        return more | self._is_due(state) if self.events else more

    def _is_running(self, state: LoopState) -> Tracer:
        allowed = (state.status == status.SUCCESS) & (state.turns < self.inputs.maxiters)
        return allowed & self._has_more(state)

    def _turn(self, state: LoopState) -> LoopState:
        state = state._replace(t=stop_gradient(state.t), turns=state.turns + 1)
        if not self.events:
            return self._attempt(state)
        firing = self.events.due(state.agenda, state.t)
        return cond(
            firing.event == NO_EVENT,
            lambda: self._attempt(state),
            lambda: self._fire(state, firing),
        )

    def _number(self, state: LoopState) -> Tracer:
        return sum(state.agenda.counts, state.naccept) if self.events else state.naccept

    def _dt(self, state: LoopState) -> Tracer:
        dt: Tracer = (
            self.inputs.dt if state.controller is None else stop_gradient(state.controller.dt)
        )
        return dt if self.inputs.dtmax is None else np.minimum(dt, self.inputs.dtmax)

    def _attempt(self, state: LoopState) -> LoopState:
        kept: list[Tracer] = []

        def keep(x: Tracer) -> Tracer:
            kept.append(x)
            return x

        end, h, arrives = aim(state.t, self._dt(state), self.system.target(state.stop))
        f = self.system.field(state.stop, keep=keep)
        step = self.solver.step(f, state.u, state.slope, state.t, h)
        attempt = Attempt(state.turns, state.stop, state.t, h, state.u, state.slope, kept)
        new, accepted = self._judge(state, attempt, step, end, arrives)
        new, t, u = self._interpolate(new, f, step, h, end, accepted)
        watches = [
            sentry.review(watch, state.stop, (state.u, state.t), (u, t), accepted)
            for sentry, watch in zip(self.sentries, state.watches)
        ]
        entry = blank_entry(self.system)._replace(
            t=state.t, end=end, cut=t if self.system.has_roots else None
        )
        entry = entry._replace(stop=state.stop, fresh=state.fresh)
        self.recorder.step(self._number(state), entry, attempt)
        new = new._replace(
            t=np.where(accepted, t, state.t),
            u=np.where(accepted, u, state.u),
            slope=np.where(accepted, step.slope, state.slope),
            naccept=state.naccept + counter(accepted),
            fresh=None if state.fresh is None else state.fresh & ~accepted,
            watches=watches,
        )
        return new if state.stop is None else self._pass_stops(new)

    def _judge(
        self, state: LoopState, attempt: Attempt, step: Step, end: Tracer, arrives: Tracer
    ) -> tuple[LoopState, Tracer]:
        """The state with its next step chosen, and whether this one is accepted."""
        if state.controller is None:
            accepted = all_finite(step.u)
            code = status.unless_ended(state.status, ~accepted, status.UNSTABLE)
            code = status.unless_ended(code, end <= state.t, status.DT_TOO_SMALL)
            return state._replace(status=code), accepted
        level = self.inputs.tolerance.level(step.error, state.u, step.u)
        controller = state.controller.after(attempt.h, level, arrives, self.solver.error_order)
        accepted = level <= 0
        reading: TangentState | None = None
        if self.probe:
            reading, accepted, dt = self.probe.review(
                state.reading, attempt, step, level, controller.dt
            )
            controller = controller._replace(dt=dt)
        code = np.where(
            accepted & arrives, state.status, controller.check(state.status, end, level)
        )
        return state._replace(status=code, controller=controller, reading=reading), accepted

    def _interpolate(
        self, state: LoopState, f: VectorField, step: Step, h: Tracer, end: Tracer, accepted: Tracer
    ) -> tuple[LoopState, Tracer, Tracer]:
        """Save inside an accepted step and look for events: the state, and where the step ends."""
        roots, always = self.system.has_roots, self.recorder.wants_pieces
        if not (roots or always or self.rows):
            return state, end, step.u
        needed = accepted
        if not (roots or always):
            needed = accepted & (row(self.inputs.saves, state.save) < end)
        plain = _Arrival(state.save)
        if roots:
            plain = _Arrival(state.save, end, step.u, state.agenda.lookout, state.status)

        def interpolate() -> _Arrival:
            piece = DenseOutput(
                state.t, h, state.u, self.solver.dense(f, state.u, step, state.t, h)
            )
            self.recorder.piece(self._number(state), piece)
            arrival = self._search(plain, piece) if roots else plain
            cut = arrival.t if roots else end
            return arrival._replace(save=self._save(state.save, lambda t: t < cut, piece.at))

        arrival = cond(needed, interpolate, lambda: plain)
        state = state._replace(save=arrival.save)
        if self.solver.dense_evaluations:
            more = self.solver.dense_evaluations * counter(needed)
            state = state._replace(more_evaluations=state.more_evaluations + more)
        if not roots:
            return state, end, step.u
        agenda: Agenda = state.agenda._replace(lookout=arrival.lookout)
        return state._replace(agenda=agenda, status=arrival.status), arrival.t, arrival.u

    def _search(self, plain: _Arrival, piece: DenseOutput) -> _Arrival:
        events: Any = self.events
        lookout, t, code = events.search(plain.lookout, piece, plain.t)
        t = stop_gradient(t)
        u = np.where(t < plain.t, piece.at(t), plain.u)
        return _Arrival(plain.save, t, u, lookout, status.unless_ended(plain.status, True, code))

    def _save(self, save: Tracer, is_due: Any, state_at: Any) -> Tracer:
        """Fill the rows from `save` on while their times are due, and return the next."""
        rows, saves = self.rows, self.inputs.saves
        if rows is None:
            return save

        def write(k: Tracer) -> Tracer:
            rows.write(state_at(row(saves, k)), k)
            return k + 1

        return while_loop(lambda k: is_due(row(saves, k)), write, save)

    def _pass_stops(self, state: LoopState) -> LoopState:
        def is_behind(stop: Tracer) -> Tracer:
            return row(self.inputs.stops, stop) <= state.t

        def passed() -> LoopState:
            stop = while_loop(is_behind, lambda k: k + 1, state.stop)
            return self._restarted(state._replace(stop=stop))

        return cond(is_behind(state.stop) & (state.t < self.inputs.t1), passed, lambda: state)

    def _restarted(self, state: LoopState) -> LoopState:
        f, code = self.system.field(state.stop), state.status
        if self.solver.has_mass_matrix:  # a firing that is due will restore the constraints
            code = np.where(self._is_due(state), code, self._constrained(code, f, state.u, state.t))
        return state._replace(
            slope=f(state.u, state.t),
            status=code,
            fresh=lift(True),
            more_evaluations=state.more_evaluations + 1,
            reading=self.probe.woken(state.reading) if self.probe else None,
        )

    def _fire(self, state: LoopState, firing: Firing) -> LoopState:
        triggers, t = self.system.plan.triggers, state.t
        entry = blank_entry(self.system)._replace(t=t, end=t, stop=state.stop, firing=firing)
        self.recorder.jump(self._number(state), entry, state.u)

        def fire(k: int) -> tuple[Jump, Tracer]:
            trigger, code = triggers[k], state.status
            fired = self.jump(self.system, trigger, state.u, t, firing.place)
            has_room = firing.number < trigger.capacity
            entry = (fired.t, fired.before)
            cond(has_room, lambda: self.logs[k].write(entry, firing.number), lambda: None)
            code = status.unless_ended(code, ~all_finite(fired.u), status.UNSTABLE)
            if trigger.limited:
                code = status.unless_ended(code, ~has_room, status.TOO_MANY_FIRINGS)
            return fired, status.unless_ended(code, trigger.terminal, status.TERMINATED)

        fired, code = switch(firing.event, fire, len(triggers))
        events: Any = self.events
        state = state._replace(
            t=np.where(code == status.TERMINATED, fired.t, t),
            u=fired.u,
            status=code,
            agenda=events.after(state.agenda, firing, fired.u, t, self._dt(state)),
            reading=self.probe.disturbed(state.reading, fired.u) if self.probe else None,
        )
        return self._restarted(state)
