"""A solve as one operation, which joins the loop to its derivatives and to the compiler."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from neuralode.adjoints.base import FiniteDiffVJP, Sensealg
from neuralode.adjoints.sweep import Gradient, Sweep
from neuralode.autodiff.forward import is_float
from neuralode.autodiff.tape import pushed
from neuralode.errors import TraceError
from neuralode.problems.failures import GradientFailure, JumpUnderNoise, UnheldJump
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Log, Outcome, Recorder
from neuralode.solvers.integrate.loop import Doubts, Integrator
from neuralode.solvers.integrate.plan import Plan
from neuralode.solvers.integrate.system import System
from neuralode.solvers.sensitivity.tangent_control import TangentControl
from neuralode.solvers.switches.sentry import Sighting
from neuralode.tracing import tnp, trees
from neuralode.tracing.primitives.control import report
from neuralode.tracing.primitives.custom import Rule, Runner
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current


class SolveSpec(NamedTuple):
    """All that fixes the code of a solve, beside the types of its inputs."""

    plan: Plan
    structure: trees.TreeDef  # of the `Inputs`
    sensealg: Sensealg
    throw: bool

    def system(self, args: Sequence[Tracer]) -> System:
        return System.of_solve(self.plan, trees.unflatten(self.structure, args))

    def outcome(self, results: Sequence[Tracer | None]) -> Outcome:
        """The outcome whose leaves are `results`."""
        plan, supply = self.plan, iter(results)
        size = len(Log._fields)
        at_saves = plan.keeps_modes, plan.keeps_defects, bool(plan.noise)
        optional = plan.notes_sizes, plan.counts_crossings, *at_saves
        always = [True] * (len(Outcome._fields) - len(optional) - 2)
        has_rows = len(results) > len(always) + sum(optional) + size * len(plan.triggers)
        main = [next(supply) if has else None for has in (has_rows, *always, *optional)]
        return Outcome._make([*main, [Log._make(islice(supply, size)) for _ in plan.triggers]])


_Result = TypeVar("_Result", Outcome, Gradient)
_Residuals = tuple[Sweep, Outcome, Doubts]


def _noted(outcome: _Result) -> _Result:
    """`outcome`, once whoever follows NaNs has been told of a failure."""
    if (provenance := current().provenance) is not None and status.failed(outcome.status):
        provenance.failed()
    return outcome


def report_new_path(system: System, outcome: Outcome) -> None:
    if (guard := system.plan.rhs.function.guard) is not None:
        point = system.guarded(outcome.u, outcome.t)
        report(outcome.status == status.NEW_PATH, guard.missed, *point)


def _report_jump(sensealg: Sensealg, system: System, jumped: Sighting | None) -> None:
    if jumped is not None:
        is_opaque = isinstance(sensealg.autojacvec, FiniteDiffVJP)
        handler = JumpUnderNoise() if system.plan.noise else UnheldJump(is_opaque)
        report(jumped.t == jumped.t, handler, system.inputs.users_time(jumped.t), jumped.by_state)


def _require_fixed_firings(plan: Plan, active: Sequence[bool]) -> None:
    """A Brownian path has no slope, so under noise nothing has a derivative in a firing's time."""
    for trigger in plan.triggers:
        if trigger.times is None or active[trigger.times]:
            what = "an Event's firing" if trigger.times is None else "a TimedEvent"
            raise ValueError(
                f"A path of an SDEProblem has no derivative in the time of {what}, since noise has "
                "no slope. Put a smooth rate in f in place of the event, or fire at fixed times."
            )


class SolveRule(Rule):
    """Compiled by `runner`, or without one run eagerly."""

    name = "solve"

    def __init__(self, spec: SolveSpec, runner: Runner | None) -> None:
        self.spec, self.key = spec, (spec,)
        self.runner, self.eager = runner, runner is None
        if not spec.sensealg.reverses:
            self.forward = self.backward = None  # type: ignore[assignment]

    def primal(self, *args: Tracer) -> list[Tracer]:
        system, plan, control = self.spec.system(args), self.spec.plan, None
        # At the edge of stability an error in a fast mode never dies out, and spoils the velocity.
        has_edge = plan.controls_tangents and plan.solver.stability < np.inf
        if has_edge and (plan.end_moves or plan.saves_move):
            in_state = [True] + [False] * len(system.inputs.theta)
            control = TangentControl(system, in_state, sleeps=True)
        return trees.leaves(_noted(Integrator(system, tangent_control=control).run()))

    def _for_derivative(self, args: Sequence[Tracer], active: Sequence[bool]) -> System:
        plan = self.spec.plan
        moves = any(x.times is not None and active[1 + x.times] for x in plan.triggers)
        plan = plan._replace(flattens_roots=plan.controls_tangents, schedule_moves=moves)
        return self.spec._replace(plan=plan).system(args)

    def _differentiated(
        self, system: System, active: Sequence[bool], recorder: Recorder | None
    ) -> tuple[Outcome, Doubts]:
        count = 1 + len(system.inputs.theta)
        if any(active[count:]):
            raise TraceError(
                "A time or a tolerance of a solve inside another traced function is being "
                "differentiated.",
                "Rescale time, so that the span is constant and its length a parameter.",
            )
        if system.plan.noise:
            _require_fixed_firings(system.plan, active[1:])
        tangent_control = None
        if system.plan.controls_tangents:
            tangent_control = TangentControl(system, active[:count], sleeps=recorder is not None)
        loop = Integrator(system, recorder, tangent_control, moving=True)
        return _noted(loop.run()), loop.doubts

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Residuals]:
        system = self._for_derivative(args, active)
        sweep = self.spec.sensealg.sweep(system, active[1 : 1 + len(system.inputs.theta)])
        outcome, doubts = self._differentiated(system, active, sweep)
        return trees.leaves(outcome), (sweep, outcome, doubts)

    def backward(
        self, active: Sequence[bool], residuals: _Residuals, cotangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        sweep, outcome, (jumped, is_steep) = residuals
        report_new_path(sweep.system, outcome)
        _report_jump(self.spec.sensealg, sweep.system, jumped)
        gradient = _noted(sweep.run(outcome, self.spec.outcome(cotangents), self.spec.throw))
        handler = GradientFailure(repr(self.spec.sensealg))
        time = sweep.inputs.users_time(gradient.t)
        if self.spec.throw or sweep.can_fail:
            report(status.failed(gradient.status), handler, gradient.status, time)
        found = [gradient.u0, *gradient.theta]
        if is_steep is not None:
            found = [x if x is None else tnp.where(is_steep, np.nan, x) for x in found]
        return found + [None] * (len(active) - len(found))

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        active = [t is not None for t in tangents]

        def run(*args: Tracer) -> list[Tracer]:
            system = self._for_derivative(args, active)
            outcome, (jumped, is_steep) = self._differentiated(system, active, None)
            report_new_path(system, outcome)
            _report_jump(self.spec.sensealg, system, jumped)
            return [lift(False) if is_steep is None else is_steep, *trees.leaves(outcome)]

        (is_steep, *results), (_, *slopes) = pushed(run, args, tangents)
        slopes = [x if x is None else tnp.where(is_steep, np.nan, x) for x in slopes]
        return [
            tnp.where(x == x, 0.0 if slope is None else slope, x) if is_float(x.value) else None
            for x, slope in zip(results, slopes)
        ]
