"""The loop that every solve runs: a turn attempts a step, fires an event or crosses a switch."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import rough, status
from neuralode.solvers.integrate.blaming import blamed
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.entries import Log, Outcome, Recorder, blank_entry
from neuralode.solvers.integrate.events import NO_EVENT
from neuralode.solvers.integrate.keeping import Recording
from neuralode.solvers.integrate.restarts import Restarts
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.state import Cut, LoopState
from neuralode.solvers.integrate.step_control import aim, controller_of, unless_stalled
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.interface import Proposal, Step, StepController, VectorField
from neuralode.solvers.magnitudes import lingering, unresolved
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.noise.brownian import Walk
from neuralode.solvers.norms import all_finite
from neuralode.solvers.sensitivity.tangent_control import Attempt, TangentControl
from neuralode.solvers.sensitivity.tightening import Spurt, for_velocity
from neuralode.solvers.stiff.alternating import Alternation
from neuralode.solvers.stiff.approach import (
    NEAR,
    backed_off,
    comes_near,
    holds_a_time,
    without_a_sliver,
)
from neuralode.solvers.stiff.defects import Defect, defect_at
from neuralode.solvers.stiff.stalling import marked_if_stiff
from neuralode.solvers.summation import compensated
from neuralode.solvers.switches.crossing import Lookout, Vigil
from neuralode.solvers.switches.holding import applied
from neuralode.solvers.switches.sentry import Sighting, look_for_jump
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Tracer, lift

_OfTime = Callable[[Tracer], Tracer]


class Doubts(NamedTuple):
    """What may have spoilt a derivative, where that was looked for."""

    jumped: Sighting | None
    is_steep: Tracer | None


class Integrator:
    """One solve. With `moving`, forward mode through it finds the derivatives of events' times."""

    def __init__(
        self,
        system: System,
        recorder: Recorder | None = None,
        tangent_control: TangentControl | None = None,
        moving: bool = False,
    ) -> None:
        self.system, self.inputs = system, system.inputs
        self.recorder, self.tangent_control = recorder or Recorder(), tangent_control
        self.solver = system.method_at_work(self.recorder.role)
        self.moving, self.degree = moving, system.solver.degree
        self.restarts = restarts = Restarts(system, self.recorder, tangent_control, moving)
        self.events, self.timetable, self.lookout = (
            restarts.events,
            restarts.timetable,
            restarts.lookout,
        )
        self.rows = Stack(self.inputs.u0, system.rows, np.nan) if system.rows else None
        self.path = system.path if system.plan.noise else None
        self.path_rows = self.path and Stack(self.path.zeros, max(system.rows, 1), np.nan)

    @property
    def controller(self) -> StepController:
        return controller_of(self.solver)

    @property
    def approaches(self) -> bool:
        """Whether it may take a step again, as it nears a time that has a derivative."""
        plan, is_stiff = self.system.plan, isinstance(self.solver, ImplicitSolver)
        has_such_times = plan.keeps_defects or (self.moving and self.system.has_defects)
        return has_such_times and is_stiff and plan.adaptive

    @property
    def needs_velocity(self) -> bool:
        """Whether a time after the start has a derivative."""
        system, plan = self.system, self.system.plan
        switches_move = system.has_switches and system.switches.times_move
        restarts_move = system.cuts_steps or plan.schedule_moves or switches_move
        return plan.end_moves or plan.saves_move or (self.moving and restarts_move)

    def of_method(self, place: int) -> "Integrator":
        """The loop of one of the methods of `Auto`, which fills the same rows and logs."""
        own, restarts, control = copy(self), copy(self.restarts), self.tangent_control
        own.system = restarts.system = self.system.of_method(place)
        own.solver = restarts.solver = own.system.method_at_work(self.recorder.role)
        own.recorder = restarts.recorder = self.recorder.of_method(place)
        own.tangent_control = restarts.tangent_control = control and control.of_method(place)
        own.restarts = restarts
        return own

    def run_while(self, goes_on: Callable[[LoopState], Tracer], state: LoopState) -> LoopState:
        return while_loop(goes_on, lambda s: self._guarded(self._turn(s)), state)

    def run(self) -> Outcome:
        state, self.modes, self.defects = self._guarded(self._start()), None, None
        if self.system.plan.keeps_defects:
            self.defects = Stack(state.u, self.system.rows + 1)
        if self.system.plan.keeps_modes:
            self.modes = Stack(state.stretch.packed(), self.system.rows + 1)
        if self.system.solver.methods:
            state = Alternation(self).run(state)
        else:
            state = self.run_while(self.is_running, state)
        if self.modes:
            self.modes.write(stop_gradient(state.stretch.packed()), self.system.rows)
        if self.defects and state.defect is not None:
            self.defects.write(state.defect, self.system.rows)
        self.doubts = Doubts(state.jumped, state.tangent.is_steep if state.tangent else None)
        unfinished = self._has_more(state)
        code = status.unless_ended(state.status, unfinished, status.MAX_ITERS)
        t = stop_gradient(state.t)
        saved = self._save(state, lambda time: time <= t)
        counts = state.agenda.counts if state.agenda else []
        attempts = state.attempts
        nf = attempts * self.solver.evaluations + 1 + (self.inputs.dt is None)
        return Outcome(
            self.rows.read() if self.rows else None,
            tnp.where(status.failed(code) & (code != status.NEW_PATH), np.nan, state.u),
            state.t,
            marked_if_stiff(self.system, state, blamed(self.system, state, code)),
            saved,
            state.naccept,
            attempts - state.naccept,
            nf if state.more_evaluations is None else nf + state.more_evaluations,
            self._unresolved(state, code),
            state.crossings,
            self.modes.read() if self.modes else None,
            self.defects.read() if self.defects else None,
            self.path_rows.read() if self.path_rows else None,
            [Log._make([*log.read(), count]) for log, count in zip(self.restarts.logs, counts)],
        )

    def _unresolved(self, state: LoopState, code: Tracer) -> Tracer | None:
        if state.peak is None:
            return None
        u0, u, within = stop_gradient((self.inputs.u0, state.u, self.inputs.tolerance))
        found = unresolved(within, u0, tnp.maximum(state.peak, abs(u)), u != u0)
        return tnp.where(status.failed(code), 0.0, tnp.maximum(found, self._seed))

    def _start(self) -> LoopState:
        u, t, stretch = self.inputs.u0, self.inputs.t0, self.system.first_stretch()
        f = self.system.field(stretch)
        slope, dt = f(u, t), self.inputs.dt
        if dt is None:
            span = self.system.target(stretch) - t
            dt = self.controller.first_step(f, u, slope, t, span, self.inputs.tolerance)
        first = dt.astype(u.dtype)
        proposal = Proposal(first, self.controller.init(first))
        code = status.unless_ended(counter(), ~all_finite(u), status.BAD_STATE)
        code = status.unless_ended(code, ~all_finite(slope), status.BAD_SLOPE)
        code = self.restarts.constrained(code, f, u, t)
        restarts, plan, horizon = self.system.restarts, self.system.plan, None
        if self.timetable:
            moves = self.moving and self.system.switches.times_move
            stretch, horizon = self.timetable.start(stretch, first, moves)
        if plan.notes_sizes:
            start = self.inputs.tolerance, u, slope, self.inputs.t1 - t
            self._seed = lingering(*stop_gradient(start))
        is_stiff = isinstance(self.system.solver, ImplicitSolver)
        return LoopState(
            *(t, u, self.solver.init(f, u, slope, t), code, counter(), counter(), counter()),
            proposal if plan.adaptive else None,
            stretch,
            lift(self.solver.one_step) if restarts else None,
            counter() if restarts or self.solver.dense_evaluations or self.solver.chooses else None,
            self.events.start(stretch, u, t, dt) if self.events else None,
            self.tangent_control.start(u, t, first) if self.tangent_control else None,
            horizon,
            self.lookout.start(stretch, first) if self.lookout else None,
            counter() if plan.counts_crossings else None,
            Sighting(t + np.nan, lift(False)) if self.moving and plan.hides_jumps else None,
            tnp.zeros_like(u) if plan.compensated else None,
            tnp.zeros_like(u) if plan.notes_sizes else None,
            Walk.start(self.path, self.system.cuts_steps) if self.path else None,
            Spurt.start(first) if self.tangent_control and is_stiff else None,
            tnp.zeros_like(u) if self.system.has_defects else None,
        )

    def _guarded(self, state: LoopState) -> LoopState:
        """Stop where `f` takes a path that its graph lacks. That outranks any other failure."""
        if (guard := self.system.plan.rhs.function.guard) is None:
            return state
        low, high = self.system.bounds(state.stretch)
        t = tnp.minimum(tnp.maximum(state.t, low), high)
        is_new = ~applied(guard.graph, *self.system.guarded(state.u, t))[0] & all_finite(state.u)
        code = tnp.where(is_new, status.NEW_PATH, state.status)
        return state._replace(status=code, t=tnp.where(is_new, t, state.t))

    def _has_more(self, state: LoopState) -> Tracer:
        more = state.t < self.inputs.t1
        return more | self.restarts.is_due(state) if self.events else more

    def is_running(self, state: LoopState) -> Tracer:
        allowed = (state.status == status.SUCCESS) & (state.turns < self.inputs.maxiters)
        if past := self.system.past:
            allowed = allowed & past.has_room(state.stretch.recall)
        return allowed & self._has_more(state)

    def _turn(self, state: LoopState) -> LoopState:
        state = state._replace(t=stop_gradient(state.t))
        if state.peak is not None:
            state = state._replace(peak=tnp.maximum(state.peak, abs(stop_gradient(state.u))))
        if (past := self.system.past) is None:
            return self._cross_or_advance(state)
        is_due = past.is_due(state.stretch.recall, state.t) & (state.t < self.inputs.t1)
        if state.vigil:  # it has already seen the sides, with the past as it is
            is_due = is_due & ~state.vigil.is_due
        return cond(
            is_due, lambda: self.restarts.echo(state, past), lambda: self._cross_or_advance(state)
        )

    def _cross_or_advance(self, state: LoopState) -> LoopState:
        if not self.system.has_switches:
            return self._advance(state)
        is_due = state.vigil.is_due if state.vigil else lift(False)
        if self.timetable and state.horizon:
            stretch, horizon = self.timetable.look_ahead(
                state.stretch, state.horizon, state.t, state.dt(self.inputs)
            )
            state = state._replace(stretch=stretch, horizon=horizon)
            is_due = is_due | self.timetable.is_due(stretch, state.t)
        return cond(is_due, lambda: self.restarts.cross(state), lambda: self._advance(state))

    def _advance(self, state: LoopState) -> LoopState:
        events, agenda, state = self.events, state.agenda, state._replace(turns=state.turns + 1)
        if not (events and agenda):
            return self._attempt(state)
        firing = events.due(agenda, state.t)
        return cond(
            firing.event == NO_EVENT,
            lambda: self._attempt(state),
            lambda: self.restarts.fire(state, events, agenda, firing),
        )

    def _attempt(self, state: LoopState) -> LoopState:
        memo, number = Recording(), state.number  # known early, it lets f write to the stacks
        dt = self.path.rest_of_cell(state.t) if self.path else state.dt(self.inputs)
        target = self.system.target(state.stretch)
        if self.approaches:
            dt = without_a_sliver(dt, stop_gradient(target) - state.t)
        end, h, arrives = aim(state.t, dt, target)
        f = self.system.field(state.stretch, memo)
        if f.noise and state.walk:
            f.noise = f.noise._replace(owed=state.walk.owed)
        carried = state.solver_state
        resumed = self.system.resumed(state.fresh, state.stretch, state.u, state.t, carried)
        if state.fresh is not None and not self.solver.one_step:
            state = state.counted(counter(state.fresh))
        choice = None
        if self.solver.chooses and state.proposal:
            choice = self.solver.choose(resumed, state.proposal.memory)
        method = self.solver.as_chosen(choice)
        if state.spurt:
            method = method.held_to(state.tolerance(self.inputs))
        step = method.step(f, state.u, resumed, state.t, h)
        if step.evaluations is not None:
            state = state.counted(step.evaluations)
        step, piece = self.system.checked(method, state.stretch, f, state.u, step, state.t, h)
        attempt = Attempt(
            state.turns, state.stretch, state.fresh, state.t, h, state.u, carried, memo.kept, method
        )
        new, accepted = self._judge(state, attempt, step, end, arrives)
        if state.owed is not None:
            total, owed = compensated(state.u, step.change_from(state.u), state.owed)
            step = replace(step, u=total)
            new = new._replace(owed=tnp.where(accepted, owed, state.owed))
        new, (t, u), again = self._interpolate(new, f, step, attempt, end, accepted, arrives, piece)
        if self.approaches:
            back = backed_off(state, t)._replace(more_evaluations=new.more_evaluations)
            new, accepted = cond(again, lambda: back, lambda: new), accepted & ~again
        if self.path and (walk := state.walk):
            new = new._replace(walk=walk.after(self.path, state.t, h, step.stages[0], t))
        if (past := self.system.past) and piece:
            own, before = piece, state.stretch.recall
            recall = cond(accepted, lambda: past.stepped(before, own, t), lambda: before)
            new = new._replace(stretch=new.stretch._replace(recall=recall))
        entry = blank_entry(self.system, state.stretch)._replace(
            t=state.t, end=end, cut=t if self.system.cuts_steps else None, fresh=state.fresh
        )
        entry = entry if choice is None else entry._replace(choice=choice)
        self.recorder.step(number, entry, attempt)
        new = new._replace(
            t=tnp.where(accepted, t, state.t),
            u=tnp.where(accepted, u, state.u),
            solver_state=choose(accepted, step.state, carried),
            naccept=state.naccept + counter(accepted),
            fresh=None if state.fresh is None else state.fresh & ~accepted,
            jumped=self._watched(state, u, t, accepted),
        )
        if self.lookout and new.vigil:
            new = self._reviewed(new, self.lookout, new.vigil, accepted)
        if self.inputs.stops is None or state.stretch.stop is None:
            return new
        return self.restarts.pass_stops(new, self.inputs.stops, state.stretch.stop)

    def _watched(self, state: LoopState, u: Tracer, t: Tracer, accepted: Tracer) -> Sighting | None:
        if (jumped := state.jumped) is None:
            return None
        look = partial(look_for_jump, self.system, state.stretch, (state.u, state.t), (u, t))
        found = cond(accepted & (jumped.t != jumped.t), look, lambda: jumped)
        if (on_jump := self.system.plan.rhs.function.on_jump) and found.t == found.t:
            on_jump()
        return found

    def _reviewed(
        self, state: LoopState, lookout: Lookout, vigil: Vigil, accepted: Tracer
    ) -> LoopState:
        u, t = stop_gradient((state.u, state.t))
        stretch, code = cond(
            accepted & ~vigil.is_due,
            lambda: lookout.after_step(state.stretch, vigil, state.naccept, u, t),
            lambda: (state.stretch, counter(status.SUCCESS)),
        )
        return state._replace(stretch=stretch, status=status.unless_ended(state.status, True, code))

    def _judge(
        self, state: LoopState, attempt: Attempt, step: Step, end: Tracer, arrives: Tracer
    ) -> tuple[LoopState, Tracer]:
        """The state with its next step chosen, and whether this one is accepted."""
        if state.proposal is None:
            accepted = all_finite(step.u)
            code = status.unless_ended(state.status, ~accepted, status.UNSTABLE)
            code = status.unless_ended(code, end <= state.t, status.DT_TOO_SMALL)
            return state._replace(status=code), accepted
        controller, within = controller_of(attempt.method), state.tolerance(self.inputs)
        level = plain = controller.level(within, state.u, step)
        if (gain := self._gain(state, attempt.h, end)) is not None:
            factor = for_velocity(within, self.inputs, (state.u, step.u), (state.t, end), gain)
            level = plain - rough.log(factor)
        proposal = controller.propose(state.proposal, step, attempt.h, level, arrives)
        accepted, tangent = level <= 0, state.tangent
        if self.tangent_control and tangent:
            # At the tightened level, rounding would pass for kinks.
            tangent, accepted, dt = self.tangent_control.review(
                tangent, attempt, step, plain, accepted, proposal.dt
            )
            proposal = proposal._replace(dt=dt)
        if spurt := state.spurt:
            elapsed = end - self.inputs.t0
            later = spurt.after(self.inputs.tolerance, state.u, step.u, attempt.h, elapsed)
            state = state._replace(spurt=choose(accepted, later, spurt))
        code = tnp.where(
            accepted & arrives, state.status, unless_stalled(state.status, proposal.dt, end, level)
        )
        return state._replace(status=code, proposal=proposal, tangent=tangent), accepted

    def _gain(self, state: LoopState, h: Tracer, end: Tracer) -> Tracer | None:
        """The rate by which a derivative in a time multiplies this step's error.

        An explicit method takes it from `f`, and a stiff one from the slope of its interpolant.
        """
        if self.approaches:
            return holds_a_time(self.restarts, state, end).astype(state.u.dtype) / h
        fastest = state.tangent and state.tangent.fastest
        return fastest.rate if fastest and self.needs_velocity else None

    def _interpolate(
        self,
        state: LoopState,
        f: VectorField,
        step: Step,
        attempt: Attempt,
        end: Tracer,
        accepted: Tracer,
        arrives: Tracer,
        known: DenseOutput | None,
    ) -> tuple[LoopState, tuple[Tracer, Tracer], Tracer]:
        """Save inside an accepted step and search it: the state, where the step ends, and whether
        it must be taken again."""
        agenda, always, whole = state.agenda, self.recorder.wants_pieces, None
        if self.system.cuts_steps:
            root_state = agenda.root_state if agenda else None
            whole = Cut(end, step.u, root_state, state.vigil, state.status)
        if not (whole or always or self.rows or self.system.has_defects):
            return state, (end, step.u), lift(False)
        needed = accepted
        if not (whole or always):
            needed = row(self.inputs.saves, state.save) < end
            if self.system.has_defects:
                needed = needed | (self.system.target(state.stretch) <= end + NEAR * attempt.h)
            needed = accepted & needed

        def interpolate() -> tuple[Tracer, Cut | None, Defect | None]:
            t, h = state.t, attempt.h
            piece = known or DenseOutput(
                t, h, state.u, attempt.method.dense(f, state.u, step, t, h)
            )
            self.recorder.piece(state.number, piece.padded(self.degree))
            cut = self._search(state.stretch, whole, piece) if whole else None
            path = state.walk and DenseOutput(t, h, state.walk.value, [step.stages[0]])
            last = cut or Cut(end, step.u, None, None, state.status)
            defect = None if state.defect is None else self._defect(state, piece, last, arrives)

            def is_due(time: Tracer) -> Tracer:  # a step that is taken again saves nothing
                return (time < last.t) & ~defect.is_large if defect else time < last.t

            return self._save(state, is_due, piece, path), cut, defect

        as_before = None if state.defect is None else Defect(state.defect, lift(False))
        save, cut, defect = cond(needed, interpolate, lambda: (state.save, whole, as_before))
        again = defect.is_large if defect else lift(False)
        state = state._replace(save=save, defect=defect.value if defect else None)
        if self.solver.dense_evaluations:
            state = state.counted(self.solver.dense_evaluations * counter(needed | bool(known)))
        if not cut:
            return state, (end, step.u), again
        agenda = agenda._replace(root_state=cut.root_state) if agenda else None
        state = state._replace(agenda=agenda, vigil=cut.vigil, status=cut.status)
        return state, (cut.t, cut.u), again

    def _defect(self, state: LoopState, piece: DenseOutput, cut: Cut, arrives: Tracer) -> Defect:
        """That at a step's end: zero unless a restart follows, and large only if that matters."""
        stops, none = arrives | cut.is_due, Defect(tnp.zeros_like(cut.u), lift(False))
        is_near = comes_near(self.restarts, state, piece, cut) if self.approaches else lift(False)
        at_end = partial(defect_at, self.system, state.stretch, piece, cut.u, cut.t)
        found = cond(stops | is_near, at_end, lambda: none)
        return Defect(tnp.where(stops, found.value, 0.0), is_near & found.is_large)

    def _search(self, stretch: Stretch, whole: Cut, piece: DenseOutput) -> Cut:
        (t, _, root_state, vigil, code), last = whole, whole.t
        if self.lookout and vigil:
            vigil, t = self.lookout.search(stretch, vigil, stop_gradient(piece), t)
            last = tnp.minimum(t + self.lookout.slack(t, piece.h), last)
        if self.events and root_state:
            root_state, time, found = self.events.search(root_state, piece, last)
            code, fires = status.unless_ended(code, True, found), tnp.any(root_state.crossed)
            # An event on a switching surface comes first: its affect may turn the state back.
            t = tnp.where(fires | (time < t), time, t) if vigil else time
            vigil = vigil._replace(is_due=vigil.is_due & ~fires) if vigil else None
        t = stop_gradient(t)
        return Cut(t, tnp.where(t < whole.t, piece.at(t), whole.u), root_state, vigil, code)

    def _save(
        self,
        state: LoopState,
        is_due: _OfTime,
        piece: DenseOutput | None = None,
        path: DenseOutput | None = None,
    ) -> Tracer:
        """Fill the next rows while their times are due, and return the one after.

        They lie on the `piece`, or without one at the state itself.
        """
        rows, saves, save = self.rows, self.inputs.saves, state.save
        if rows is None:
            return save

        def write(k: Tracer) -> Tracer:
            t = row(saves, k)
            rows.write(u := piece.at(t) if piece else state.u, k)
            if self.defects and state.defect is not None:
                own = piece and defect_at(self.system, state.stretch, piece, u, t)
                self.defects.write(own.value if own else state.defect, k)
            if self.modes:
                self.modes.write(stop_gradient(state.stretch.packed()), k)
            if self.path_rows and state.walk:
                self.path_rows.write(path.at(t) if path else state.walk.value, k)
            return k + 1

        return while_loop(lambda k: is_due(row(saves, k)), write, save)
