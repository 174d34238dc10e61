"""The loop that every solve runs: each turn attempts a step or fires an event.

Whatever a problem does not use (stops, events, step control) is `None` in the state, and adds
nothing to the program.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
    RootState,
    jump,
    moving_jump,
)
from neuralode.solvers.integrate.keeping import Recording
from neuralode.solvers.integrate.selecting import choose, switch
from neuralode.solvers.integrate.sentry import Sentry, Watch
from neuralode.solvers.integrate.step_control import aim, controller_of, unless_stalled
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Proposal, Step, VectorField
from neuralode.solvers.magnitudes import lingering, unresolved
from neuralode.solvers.norms import all_finite
from neuralode.solvers.sensitivity.tangent_control import Attempt, TangentControl, TangentState
from neuralode.solvers.summation import compensated
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.trees import Tree

_OfTime = Callable[[Tracer], Tracer]


class Entry(NamedTuple):
    """An accepted step or a firing. Entries are numbered in the order in which they happen."""

    t: Tracer
    end: Tracer
    cut: Tracer | None  # where an event cut the step short, else `end`
    stop: Tracer | None
    fresh: Tracer | None  # whether the method restarts for this step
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

    times: Tracer
    states: Tracer
    fired: Any  # how many; `None` in a `Solution`


class Outcome(NamedTuple):
    rows: Tracer | None  # the state at each save time; None if there are none
    u: Tracer
    t: Tracer
    status: Tracer
    saved: Tracer
    naccept: Tracer
    nreject: Tracer
    nf: Tracer
    unresolved: Tracer | None  # the size of a component that is lost in atol, or zero
    logs: list[Log]


class LoopState(NamedTuple):
    t: Tracer
    u: Tracer
    solver_state: Tree
    status: Tracer
    naccept: Tracer
    turns: Tracer  # attempts and firings
    save: Tracer  # the next save time
    proposal: Proposal | None
    stop: Tracer | None  # the next stop
    fresh: Tracer | None
    more_evaluations: Tracer | None  # those of restarts and of interpolants
    agenda: Agenda | None
    tangent: TangentState | None
    watches: list[Watch]
    owed: Tracer | None  # to `u`, by rounding
    peak: Tracer | None  # the largest size of each component so far


class _Cut(NamedTuple):
    """Where the search for events ends a step."""

    t: Tracer
    u: Tracer
    root_state: RootState
    status: Tracer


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


def _counted(state: LoopState, evaluations: Operand) -> LoopState:
    so_far = state.more_evaluations
    return state._replace(more_evaluations=None if so_far is None else so_far + evaluations)


class Integrator:
    """One solve. With `moving`, forward mode through it finds the derivatives of events' times."""

    def __init__(
        self,
        system: System,
        recorder: Recorder | None = None,
        tangent_control: TangentControl | None = None,
        moving: bool = False,
        sentries: Sequence[Sentry] = (),
    ) -> None:
        self.system, self.solver, self.inputs = system, system.solver, system.inputs
        self.recorder, self.tangent_control, self.sentries = (
            recorder or Recorder(),
            tangent_control,
            sentries,
        )
        self.controller = controller_of(self.solver)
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
        counts = state.agenda.counts if state.agenda else []
        attempts = state.turns - sum(counts)
        nf = attempts * self.solver.evaluations + 1 + (self.inputs.dt is None)
        return Outcome(
            self.rows.read() if self.rows else None,
            tnp.where(status.failed(code), np.nan, state.u),
            state.t,
            code,
            saved,
            state.naccept,
            attempts - state.naccept,
            nf if state.more_evaluations is None else nf + state.more_evaluations,
            self._unresolved(state, code),
            [Log._make([*log.read(), count]) for log, count in zip(self.logs, counts)],
        )

    def _unresolved(self, state: LoopState, code: Tracer) -> Tracer | None:
        if state.peak is None:
            return None
        u0, u, within = stop_gradient((self.inputs.u0, state.u, self.inputs.tolerance))
        found = unresolved(within, u0, tnp.maximum(state.peak, abs(u)), u != u0)
        return tnp.where(status.failed(code), 0.0, tnp.maximum(found, self._seed))

    def _start(self) -> LoopState:
        u, t, stop = self.inputs.u0, self.inputs.t0, self.system.first_stop()
        f = self.system.field(stop)
        slope, dt = f(u, t), self.inputs.dt
        if dt is None:
            span = self.system.target(stop) - t
            dt = self.controller.first_step(f, u, slope, t, span, self.inputs.tolerance)
        first = dt.astype(u.dtype)
        proposal = Proposal(first, self.controller.init(first))
        code = status.unless_ended(counter(), ~all_finite(u), status.BAD_STATE)
        code = status.unless_ended(code, ~all_finite(slope), status.BAD_SLOPE)
        code = self._constrained(code, f, u, t)
        restarts, plan = self.system.restarts, self.system.plan
        if plan.notes_sizes:
            start = self.inputs.tolerance, u, slope, self.inputs.t1 - t
            self._seed = lingering(*stop_gradient(start))
        return LoopState(
            *(t, u, self.solver.init(f, u, slope, t), code, counter(), counter(), counter()),
            proposal if plan.adaptive else None,
            stop,
            lift(self.solver.one_step) if restarts else None,
            counter() if restarts or self.solver.dense_evaluations else None,
            self.events.start(u, t, dt) if self.events else None,
            self.tangent_control.start(u, t, first) if self.tangent_control else None,
            [sentry.start() for sentry in self.sentries],
            tnp.zeros_like(u) if plan.compensated else None,
            tnp.zeros_like(u) if plan.notes_sizes else None,
        )

    def _constrained(self, code: Tracer, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        if not self.system.constrained:
            return code
        consistent = self.system.dae(f).is_consistent(u, t, self.inputs.tolerance)
        return status.unless_ended(code, ~consistent, status.INCONSISTENT)

    def _is_due(self, state: LoopState) -> Operand:
        if not (self.events and state.agenda):
            return False
        return self.events.due(state.agenda, state.t).event != NO_EVENT

    def _has_more(self, state: LoopState) -> Tracer:
        more = state.t < self.inputs.t1
        return more | self._is_due(state) if self.events else more

    def _is_running(self, state: LoopState) -> Tracer:
        allowed = (state.status == status.SUCCESS) & (state.turns < self.inputs.maxiters)
        return allowed & self._has_more(state)

    def _turn(self, state: LoopState) -> LoopState:
        state = state._replace(t=stop_gradient(state.t), turns=state.turns + 1)
        if state.peak is not None:
            state = state._replace(peak=tnp.maximum(state.peak, abs(stop_gradient(state.u))))
        events, agenda = self.events, state.agenda
        if not (events and agenda):
            return self._attempt(state)
        firing = events.due(agenda, state.t)
        return cond(
            firing.event == NO_EVENT,
            lambda: self._attempt(state),
            lambda: self._fire(state, events, agenda, firing),
        )

    def _number(self, state: LoopState) -> Tracer:
        return sum(state.agenda.counts, state.naccept) if state.agenda else state.naccept

    def _dt(self, state: LoopState) -> Tracer:
        dt = stop_gradient(state.proposal.dt) if state.proposal else self.inputs.dt
        if dt is None:
            raise ValueError("Fixed steps need dt.")
        return dt if self.inputs.dtmax is None else tnp.minimum(dt, self.inputs.dtmax)

    def _attempt(self, state: LoopState) -> LoopState:
        memo = Recording()
        end, h, arrives = aim(state.t, self._dt(state), self.system.target(state.stop))
        f = self.system.field(state.stop, memo)
        carried = state.solver_state
        resumed = self.system.resumed(state.fresh, state.stop, state.u, state.t, carried)
        if state.fresh is not None and not self.solver.one_step:
            state = _counted(state, counter(state.fresh))
        step = self.solver.step(f, state.u, resumed, state.t, h)
        attempt = Attempt(
            state.turns, state.stop, state.fresh, state.t, h, state.u, carried, memo.kept
        )
        new, accepted = self._judge(state, attempt, step, end, arrives)
        if state.owed is not None:
            total, owed = compensated(state.u, step.change_from(state.u), state.owed)
            step = replace(step, u=total)
            new = new._replace(owed=tnp.where(accepted, owed, state.owed))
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
            t=tnp.where(accepted, t, state.t),
            u=tnp.where(accepted, u, state.u),
            solver_state=choose(accepted, step.state, carried),
            naccept=state.naccept + counter(accepted),
            fresh=None if state.fresh is None else state.fresh & ~accepted,
            watches=watches,
        )
        if self.inputs.stops is None or state.stop is None:
            return new
        return self._pass_stops(new, self.inputs.stops, state.stop)

    def _judge(
        self, state: LoopState, attempt: Attempt, step: Step, end: Tracer, arrives: Tracer
    ) -> tuple[LoopState, Tracer]:
        """The state with its next step chosen, and whether this one is accepted."""
        if state.proposal is None:
            accepted = all_finite(step.u)
            code = status.unless_ended(state.status, ~accepted, status.UNSTABLE)
            code = status.unless_ended(code, end <= state.t, status.DT_TOO_SMALL)
            return state._replace(status=code), accepted
        level = self.controller.level(self.inputs.tolerance, state.u, step)
        proposal = self.controller.propose(state.proposal, step, attempt.h, level, arrives)
        accepted, tangent = level <= 0, state.tangent
        if self.tangent_control and tangent:
            tangent, accepted, dt = self.tangent_control.review(
                tangent, attempt, step, level, proposal.dt
            )
            proposal = proposal._replace(dt=dt)
        code = tnp.where(
            accepted & arrives, state.status, unless_stalled(state.status, proposal.dt, end, level)
        )
        return state._replace(status=code, proposal=proposal, tangent=tangent), accepted

    def _interpolate(
        self, state: LoopState, f: VectorField, step: Step, h: Tracer, end: Tracer, accepted: Tracer
    ) -> tuple[LoopState, Tracer, Tracer]:
        """Save inside an accepted step and look for events: the state, and where the step ends."""
        events, agenda, always = self.events, state.agenda, self.recorder.wants_pieces
        whole = None
        if agenda and agenda.root_state:
            whole = _Cut(end, step.u, agenda.root_state, state.status)
        if not (whole or always or self.rows):
            return state, end, step.u
        needed = accepted
        if not (whole or always):
            needed = accepted & (row(self.inputs.saves, state.save) < end)

        def interpolate() -> tuple[Tracer, _Cut | None]:
            piece = DenseOutput(
                state.t, h, state.u, self.solver.dense(f, state.u, step, state.t, h)
            )
            self.recorder.piece(self._number(state), piece)
            cut = self._search(events, whole, piece) if events and whole else None
            return self._save(state.save, lambda t: t < (cut.t if cut else end), piece.at), cut

        save, cut = cond(needed, interpolate, lambda: (state.save, whole))
        state = state._replace(save=save)
        if self.solver.dense_evaluations:
            state = _counted(state, self.solver.dense_evaluations * counter(needed))
        if not (agenda and cut):
            return state, end, step.u
        agenda = agenda._replace(root_state=cut.root_state)
        return state._replace(agenda=agenda, status=cut.status), cut.t, cut.u

    def _search(self, events: Events, whole: _Cut, piece: DenseOutput) -> _Cut:
        root_state, t, code = events.search(whole.root_state, piece, whole.t)
        t = stop_gradient(t)
        u = tnp.where(t < whole.t, piece.at(t), whole.u)
        return _Cut(t, u, root_state, status.unless_ended(whole.status, True, code))

    def _save(self, save: Tracer, is_due: _OfTime, state_at: _OfTime) -> Tracer:
        """Fill the rows from `save` on while their times are due, and return the next."""
        rows, saves = self.rows, self.inputs.saves
        if rows is None:
            return save

        def write(k: Tracer) -> Tracer:
            rows.write(state_at(row(saves, k)), k)
            return k + 1

        return while_loop(lambda k: is_due(row(saves, k)), write, save)

    def _pass_stops(self, state: LoopState, stops: Tracer, first: Tracer) -> LoopState:
        def is_behind(stop: Tracer) -> Tracer:
            return row(stops, stop) <= state.t

        def passed() -> LoopState:
            stop = while_loop(is_behind, lambda k: k + 1, first)
            return self._restarted(state._replace(stop=stop))

        return cond(is_behind(first) & (state.t < self.inputs.t1), passed, lambda: state)

    def _restarted(self, state: LoopState) -> LoopState:
        code = state.status
        if self.system.constrained:  # a firing that is due will restore the constraints
            f = self.system.field(state.stop)
            code = tnp.where(
                self._is_due(state), code, self._constrained(code, f, state.u, state.t)
            )
        if self.solver.one_step:  # any other method is restarted by `System.resumed`
            anew = self.system.solver_state(state.stop, state.u, state.t)
            state = _counted(state._replace(solver_state=anew), 1)
        if self.tangent_control and state.tangent:
            state = state._replace(tangent=self.tangent_control.woken(state.tangent))
        return state._replace(status=code, fresh=lift(True))

    def _fire(self, state: LoopState, events: Events, agenda: Agenda, firing: Firing) -> LoopState:
        triggers, t = self.system.plan.triggers, state.t
        entry = blank_entry(self.system)._replace(t=t, end=t, stop=state.stop, firing=firing)
        self.recorder.jump(self._number(state), entry, state.u)

        def fire(k: int) -> tuple[Jump, Tracer]:
            trigger, code = triggers[k], state.status
            fired = self.jump(self.system, trigger, state.u, t, firing)
            has_room = firing.number < trigger.capacity
            entry = (fired.t, fired.before)
            cond(has_room, lambda: self.logs[k].write(entry, firing.number), lambda: None)
            code = status.unless_ended(code, ~all_finite(fired.u), status.UNSTABLE)
            if trigger.limited:
                code = status.unless_ended(code, ~has_room, status.TOO_MANY_FIRINGS)
            return fired, status.unless_ended(code, trigger.ends(firing.number), status.TERMINATED)

        fired, code = switch(firing.event, fire, len(triggers))
        state = state._replace(
            t=tnp.where(code == status.TERMINATED, fired.t, t),
            u=fired.u,
            status=code,
            agenda=events.after(agenda, firing, fired.u, t, self._dt(state)),
        )
        if self.tangent_control and state.tangent:
            state = state._replace(tangent=self.tangent_control.disturbed(state.tangent, fired.u))
        return self._restarted(state)
