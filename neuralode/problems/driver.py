"""Running the loop on a planned problem, and turning its outcome into a `Solution`."""

from typing import Any

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.compiler.modes import Mode
from neuralode.parallel.rows import over_rows
from neuralode.problems.failures import doubt_stiff_times, voice_doubts
from neuralode.problems.functions.traced import Prepare
from neuralode.problems.normalising import NormalisedProblem
from neuralode.problems.planning import plan_solve
from neuralode.problems.solution import Rows, Solution
from neuralode.problems.solve_rule import SolveRule, SolveSpec, report_new_path
from neuralode.problems.times import Saves, take
from neuralode.problems.tree_states import shown
from neuralode.problems.values import (
    Settled,
    any_on_gpu,
    from_real,
    is_watched,
    settled,
)
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Log, Outcome
from neuralode.solvers.integrate.plan import Inputs, Trigger
from neuralode.solvers.integrate.system import Stretch, System, carried
from neuralode.tracing import tnp, trees
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current


def _kept_for_velocity(outcome: Outcome, rows: Any) -> tuple[Tracer | None, Tracer | None]:
    modes, defects = (x if x is None else x[rows] for x in (outcome.modes, outcome.defects))
    return stop_gradient((modes, defects))


class Driver:
    """A problem that is ready to be solved, for any save times.

    The loop holds times constant, so the derivatives in the span and in save times are added here.
    """

    def __init__(self, problem: NormalisedProblem, mode: Mode, prepare: Prepare) -> None:
        self.problem, self.span, self.backend = problem, problem.span, mode.backend
        self.plan, inputs, self.f = plan_solve(problem, prepare)
        end_moves = is_watched(self.span.given[1]) or "tspan" in problem.moving
        start_moves = is_watched(self.span.given[0]) or "tspan" in problem.moving
        self.plan = self.plan._replace(start_moves=start_moves, end_moves=end_moves)
        mode.announce()
        self.on_gpu = any_on_gpu((inputs.u0, inputs.theta))
        if problem.initialises:
            inputs = inputs._replace(u0=System(self.plan, inputs).consistent_start())
        self.u0 = self.outward(inputs.u0)
        self.inputs = inputs._replace(u0=self._start(System(self.plan, inputs)))

    def outward(self, u: Tracer, axis: int = 0) -> Any:
        """The loop's state, or with `axis=1` rows of them, as the user sees it."""
        return shown(from_real(u, self.problem.u0.is_complex, axis), self.problem.tree)

    def _start(self, system: System) -> Tracer:
        """u0, with the derivatives that come from the first time and from algebraic equations."""
        u0, t0, given = system.inputs.u0, system.inputs.t0, self.span.given[0]
        moves = self.plan.start_moves
        shift = self._shift(given, self.span.start) if moves else 0.0
        if current() is not ROOT:
            u0 = system.anchored_start(shift)
        return carried(system.velocity_at(t0, 1), u0, t0 + shift, -shift) if moves else u0

    def _shift(self, time: Tracer, value: Settled) -> Tracer:
        """Zero, with the derivatives of a time."""
        if self.plan.noise or self.plan.delays:
            raise ValueError(
                "With noise or lags, tspan and saveat have no derivatives. Pass stop_gradient of "
                "them, or rescale time so that they are constant and the scale is a parameter."
            )
        return self.span.mirrored(tnp.where(value == value, time - value, 0.0))

    def operands(self, inputs: Inputs) -> tuple[SolveSpec, list[Tracer]]:
        """What fixes the code, and the arguments: u0, then theta, then the constants."""
        args, structure = trees.flatten(inputs)
        return SolveSpec(self.plan, structure, self.problem.sensealg, self.problem.throw), args

    def make_room(self, outcome: Outcome) -> bool:
        """Enlarge the logs that overflowed, and say whether any did."""
        if self.problem.fixed_shapes:
            return False
        triggers = list(self.plan.triggers)
        for k, log in enumerate(outcome.logs):
            while not triggers[k].limited and triggers[k].capacity < int(log.fired):
                triggers[k] = triggers[k]._replace(capacity=16 * triggers[k].capacity)
        enlarged = tuple(triggers) != self.plan.triggers
        self.plan = self.plan._replace(triggers=tuple(triggers))
        return enlarged

    def solve(self, saves: Saves | None) -> Solution:
        """The solution, with rows only if there are `saves`."""
        inputs = self.inputs
        if saves is not None:
            inputs = inputs._replace(saves=lift(saves.sorted, weak=False))
        saves_move = bool(saves and self._moves(saves))
        if self.plan.end_moves or saves_move:
            system = System(self.plan, inputs)
            self.plan = self.plan._replace(
                keeps_modes=system.slides, keeps_defects=system.is_stiff, saves_move=saves_move
            )
        while True:
            spec, args = self.operands(inputs)
            outcome = spec.outcome(SolveRule(spec, self.backend)(*args))
            if not self.make_room(outcome):
                return self.solution(outcome, self._rows(outcome, saves) if saves else None)

    def _rows(self, outcome: Outcome, saves: Saves) -> Rows:
        u, times = outcome.rows, saves.sorted[:-1]
        if u is None:
            u = lift(np.zeros((0, *outcome.u.shape), outcome.u.dtype), weak=False)
        if saves.rank is not None:
            u, times = u[saves.rank], take(times, saves.rank)
        if len(u) and self._moves(saves):
            shifts = self._shift(saves.given, settled(saves.given, moving=True))
            order = slice(-1) if saves.rank is None else saves.rank
            rows = u, lift(times, weak=False), shifts, *_kept_for_velocity(outcome, order)
            u = over_rows(lambda row: self._moved(*row), rows, self.backend)
        t = Tracer(saves.given.value, weak=True)
        return Rows(t, self.outward(u, 1), saves.rank, outcome.saved)

    def _moved(
        self, u: Tracer, t: Tracer, shift: Tracer, modes: Tracer | None, defect: Tracer | None
    ) -> Tracer:
        stretch = None if modes is None else Stretch.unpacked(modes)
        velocity = System(self.plan, self.inputs).velocity_at(t, -1, stretch, defect)
        return carried(velocity, u, t, shift)

    def _moves(self, saves: Saves) -> bool:
        return is_watched(saves.given) or "saveat" in self.problem.moving

    def _has_moving_times(self, system: System) -> bool:
        plan = self.plan
        times = [self.inputs.theta[x.times] for x in plan.triggers if x.times is not None]
        return (
            plan.start_moves
            or plan.end_moves
            or plan.saves_move
            or system.cuts_steps
            or any(is_watched(x) or (self.problem.member and not x.is_constant) for x in times)
        )

    def solution(self, outcome: Outcome, rows: Rows | None) -> Solution:
        report_new_path(system := System(self.plan, self.inputs), outcome)
        if self.plan.delays is None and self._has_moving_times(system):
            doubt_stiff_times(system, outcome)
        voice_doubts(self.plan, outcome, self.problem.default_atol)
        u, t, span = outcome.u, outcome.t, self.span
        if self.plan.end_moves:
            shift = self._shift(span.given[1], span.end)
            ended = outcome.status == status.SUCCESS
            moved = self._moved(u, self.inputs.t1, shift, *_kept_for_velocity(outcome, -1))
            u = tnp.where(ended, moved, u)
            t = tnp.where(ended, t + shift, t)
        return Solution(
            Tracer(span.mirrored(t).value, weak=True),
            self.outward(u),
            span.start,
            span.end,
            outcome.status,
            (outcome.naccept, outcome.nreject, outcome.nf),
            rows,
            list(map(self._log, outcome.logs, self.plan.triggers)),
            "yes" if self.backend and self.backend.compiled else "no",
            _switch_lines="\n".join(self.f.lines),
            _failures="\n\n".join(x.text for x in self.f.failures if self.plan.culprit),
            _path=self._path(outcome.path, rows),
        )

    def _path(self, path: Tracer | None, rows: Rows | None) -> Any:
        """W in the user's rows, of which there are none without `saveat`."""
        if path is None or self.problem.stochastic is None:
            return None
        path = path[: len(rows.t) if rows else 0]
        path = path if rows is None or rows.rank is None else path[rows.rank]
        tree = self.problem.tree if self.problem.stochastic.noise == "diagonal" else None
        return shown(stop_gradient(path), tree)

    def _log(self, log: Log, trigger: Trigger) -> Log | None:
        if not trigger.capacity:
            return None
        kept = slice(None if self.problem.fixed_shapes else int(log.fired))
        times = Tracer(self.span.mirrored(log.times)[kept].value, weak=True)
        return Log(times, self.outward(log.states[kept], 1), None)
