"""One problem, made ready for the loop and solved."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.compiler.modes import Mode
from neuralode.parallel.rows import over_rows
from neuralode.problems import rule
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.events import Event, TimedEvent
from neuralode.problems.options import Options
from neuralode.problems.planning import plan_solve
from neuralode.problems.solution import Rows, Solution
from neuralode.problems.times import Clock, Saves, stop_times, take
from neuralode.problems.traced import Prepare, Role
from neuralode.problems.values import (
    as_parameters,
    as_state,
    as_times,
    from_real,
    in_precision,
    is_watched,
    numbers,
    settled,
    to_real,
)
from neuralode.solvers import status
from neuralode.solvers.integrate.loop import Log, Outcome
from neuralode.solvers.integrate.system import Inputs, Placed, System, Trigger, carried
from neuralode.tracing import trees
from neuralode.tracing.devices import to_device
from neuralode.tracing.packing import on_device
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current

FIRST_CAPACITY = 16  # firings that there is room for when the user sets no limit; then more


def _on_gpu(tree: trees.Tree) -> bool:
    leaves = trees.leaves(tree)
    return on_device([v for x in leaves for v in (x.parts if type(x) is Tracer else [x])])


class Job:
    """A problem whose functions have been traced or wrapped.

    `moving` names those of "tspan" and "saveat" that have derivatives although they do not show
    it, being rows of an ensemble's. A `member` has results of fixed shapes.
    """

    def __init__(
        self,
        problem: ODEProblem,
        options: Options,
        mode: Mode,
        prepare: Prepare,
        member: bool = False,
        moving: Sequence[str] = (),
    ) -> None:
        self.options, self.backend, self._prepare = options, mode.backend, prepare
        self.member, self.fixed_shapes, self.moving = member, member or current().staging, moving
        self.u0, self.clock = as_state(problem.u0), Clock(problem.tspan, "tspan" in moving)
        if self.u0.is_constant and not member and not (abs(self.u0.known()) < np.inf).all():
            raise ValueError("u0 holds NaN or infinity. Start from finite values.")
        self.p = as_parameters(problem.p, self.u0.real_dtype)
        self.theta: list[Tracer] = []
        self.stops, self.timed = [stop_times(options.tstops)], {}  # type: ignore[var-annotated]
        f = Role("f", problem.f, self.p, self.u0)
        rhs = self._place(f)
        triggers = tuple(map(self._trigger, range(len(options.events)), options.events))
        self.plan = plan_solve(
            options.solver,
            options.sensealg,
            options.adaptive,
            problem.mass_matrix,
            f,
            rhs,
            self.theta,
            triggers,
            member,
            compiled=self.backend is not None,
        )
        mode.announce()
        self.on_gpu = _on_gpu((self.u0, self.theta))
        if not self.on_gpu and _on_gpu((self.p, self.clock.given, options.saveat, options.tstops)):
            # These reach the loop from the host or not at all, so the state takes the work there.
            self.u0, self.on_gpu = self.u0 * lift(to_device(np.ones((), self.u0.real_dtype))), True
        self.inputs = self._inputs()

    def _place(self, role: Role) -> Placed:
        role = role._replace(by_columns=not self.options.sensealg.reverses)
        function, theta, kinks = self._prepare(role, self.clock.given[0])
        start = len(self.theta)
        self.theta += theta
        self.stops += [forcing.kinks() for forcing in kinks]
        return Placed(function, start, len(self.theta))

    def _add(self, x: Tracer) -> int:
        self.theta.append(x)
        return len(self.theta) - 1

    def _trigger(self, number: int, event: Event | TimedEvent) -> Trigger:
        affect = Role("affect", event.affect, self.p, self.u0)  # type: ignore[arg-type]
        if isinstance(event, TimedEvent):
            return self._timed_trigger(number, event, affect)
        capacity = event.max_firings or (0 if self.fixed_shapes else FIRST_CAPACITY)
        return Trigger(
            affect=self._place(affect) if event.affect else None,
            capacity=int(event.max_firings or 1 if event.terminal else capacity),
            limited=event.max_firings is not None,
            condition=self._place(Role("condition", event.condition, self.p, self.u0, scalar=True)),
            direction=int(event.direction),
            terminal=bool(event.terminal),
        )

    def _timed_trigger(self, number: int, event: TimedEvent, affect: Role) -> Trigger:
        times = as_times(event.times, "An event's times")
        values = None if event.values is None else numbers(event.values, "An event's values")
        if times.ndim > 1:
            raise ValueError(f"An event's times must be a list, but have shape {times.shape}.")
        if values is not None:
            values = values if values.ndim and times.ndim else values[None]
            if len(values) != times.size or values.is_complex:
                raise ValueError(
                    f"An event needs a real value for each of its {times.size} times, but values "
                    f"is {values.dtype} of shape {values.shape}. For each member of an ensemble to "
                    "have its own values, give the times a first axis of members too."
                )
            values = in_precision(values, self.u0.real_dtype)
            values = values if times.size else np.zeros((1, *values.shape[1:]), values.dtype)
            affect = affect._replace(extra=(lift(values[0], weak=False),))
        times = times.reshape(-1) if times.size else as_times([np.nan], "")
        self.timed[number] = settled(times, moving=True)
        self.stops.append(self.timed[number])
        return Trigger(
            affect=self._place(affect),
            capacity=len(times),
            times=self._add(self.clock.mirrored(times)),
            values=None if values is None else self._add(lift(values, weak=False)),
        )

    def _inputs(self) -> Inputs:
        clock, (dt, dtmax) = self.clock, self.options.steps()
        inputs = Inputs(
            *(to_real(self.u0), self.theta, clock.t0, clock.t1),
            saves=np.array([np.inf]),
            stops=clock.stops(self.stops),
            schedule=clock.schedule(self.timed),
            sign=clock.sign,
            tolerance=self.options.tolerance(self.u0),
            dt=dt,
            dtmax=dtmax,
            maxiters=self.options.maxiters,
        )
        leaves, structure = rule.flatten(inputs)
        inputs = trees.unflatten(structure, leaves)
        return inputs._replace(u0=self._start(System(self.plan, inputs)))

    def _start(self, system: System) -> Tracer:
        """u0, with the derivatives that come from the first time and from algebraic equations."""
        u0, t0, given = system.inputs.u0, system.inputs.t0, self.clock.given[0]
        moves = is_watched(given) or "tspan" in self.moving
        shift = self._shift(given, self.clock.start) if moves else 0.0
        if current() is not ROOT:
            u0 = system.anchored_start(shift)
        return carried(system.velocity_at(t0, 1), u0, t0 + shift, -shift) if moves else u0

    def _shift(self, time: Tracer, value: Any) -> Tracer:
        """Zero, with the derivatives of a time."""
        return self.clock.mirrored(np.where(value == value, time - value, 0.0))

    def program(self, inputs: Inputs) -> tuple[rule.SolveSpec, list[Tracer]]:
        args, structure = rule.flatten(inputs)
        return rule.SolveSpec(self.plan, structure, self.options.sensealg, self.options.throw), args

    def make_room(self, outcome: Outcome) -> bool:
        """Enlarge the logs that overflowed, and say whether any did."""
        if self.fixed_shapes:
            return False
        triggers = list(self.plan.triggers)
        for k, log in enumerate(outcome.logs):
            while not triggers[k].limited and triggers[k].capacity < int(log.fired):
                triggers[k] = triggers[k]._replace(capacity=16 * triggers[k].capacity)
        enlarged = tuple(triggers) != self.plan.triggers
        self.plan = self.plan._replace(triggers=tuple(triggers))
        return enlarged

    def solve(self, saveat: Any, padded: bool = False) -> Solution:
        """The solution, with rows only if there is a `saveat`."""
        saves = None
        if saveat is not None:
            saves = self.clock.saves(saveat, padded or self.member, "saveat" in self.moving)
        inputs = self.inputs if saves is None else self.inputs._replace(saves=saves.sorted)
        while True:
            program, args = self.program(inputs)
            outcome = program.outcome(rule.SolveRule(program, self.backend)(*args))
            if not self.make_room(outcome):
                return self.solution(outcome, saves and self._rows(outcome, saves))

    def _rows(self, outcome: Outcome, saves: Saves) -> Rows:
        u, times = outcome.rows, saves.sorted[:-1]
        if u is None:
            u = lift(np.zeros((0, *outcome.u.shape), outcome.u.dtype), weak=False)
        if saves.rank is not None:
            u, times = take(u, saves.rank), take(times, saves.rank)
        if len(u) and (is_watched(saves.given) or "saveat" in self.moving):
            shifts = self._shift(saves.given, settled(saves.given, moving=True))
            u = over_rows(lambda row: self._moved(*row), (u, times, shifts), self.backend)
        t = Tracer(saves.given.value, weak=True)
        return Rows(t, from_real(u, self.u0.is_complex, 1), saves.rank, outcome.saved)

    def _moved(self, u: Tracer, t: Tracer, shift: Tracer) -> Tracer:
        return carried(System(self.plan, self.inputs).velocity_at(t, -1), u, t, shift)

    def solution(self, outcome: Outcome, rows: Rows | None) -> Solution:
        u, t, clock = outcome.u, outcome.t, self.clock
        if is_watched(clock.given[1]) or "tspan" in self.moving:
            shift = self._shift(clock.given[1], clock.end)
            ended = outcome.status == status.SUCCESS
            u = np.where(ended, self._moved(u, self.inputs.t1, shift), u)
            t = np.where(ended, t + shift, t)
        return Solution(
            Tracer(clock.mirrored(t).value, weak=True),
            from_real(u, self.u0.is_complex),
            clock.start,
            clock.end,
            outcome.status,
            (outcome.naccept, outcome.nreject, outcome.nf),
            rows,
            list(map(self._log, outcome.logs, self.plan.triggers)),
            "yes" if self.backend and self.backend.compiled else "no",
        )

    def _log(self, log: Log, trigger: Trigger) -> Log | None:
        if not trigger.capacity:
            return None
        times, states = self.clock.mirrored(log.times), from_real(log.states, self.u0.is_complex, 1)
        kept = slice(None if self.fixed_shapes else int(log.fired))
        return Log(Tracer(times[kept].value, weak=True), states[kept], None)
