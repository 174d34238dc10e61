"""A solve as one operation, which joins the loop to its derivatives and to the compiler."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from neuralode.adjoints.base import Sensealg
from neuralode.adjoints.sweep import Gradient, Sweep
from neuralode.autodiff.forward import is_float
from neuralode.autodiff.tape import pushed
from neuralode.errors import TraceError
from neuralode.problems.failures import GradientFailure
from neuralode.problems.times import InvalidValue
from neuralode.solvers import status
from neuralode.solvers.integrate.loop import Integrator, Log, Outcome, Recorder
from neuralode.solvers.integrate.sentry import Watch, sentries
from neuralode.solvers.integrate.system import Inputs, Plan, System
from neuralode.solvers.sensitivity.tangent_control import TangentControl
from neuralode.tracing import tnp, trees
from neuralode.tracing.primitives.control import report
from neuralode.tracing.primitives.custom import Rule, Runner
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current

_JUMPED = InvalidValue(
    "f jumps at t = {:.6g}, where the state or a parameter crosses a threshold, and the "
    "derivative would miss the shift of that time. Make the switch an Event or a TimedEvent that "
    "changes a component of the state (docs/solving.md), smooth it with sigmoid, or wrap what is "
    "compared in stop_gradient if the time does not depend on what is differentiated."
)


class SolveSpec(NamedTuple):
    """All that fixes the code of a solve, beside the types of its inputs."""

    plan: Plan
    structure: trees.TreeDef  # of the `Inputs`
    sensealg: Sensealg
    throw: bool

    def system(self, args: Sequence[Tracer]) -> System:
        return System(self.plan, trees.unflatten(self.structure, args))

    def outcome(self, results: Sequence[Tracer | None]) -> Outcome:
        """The outcome whose leaves are `results`."""
        fields, size = len(Outcome._fields) - 1, len(Log._fields)
        count, absent = size * len(self.plan.triggers), [None] * (not self.plan.notes_sizes)
        main = [None, *results[: len(results) - count], *absent][-fields:]
        logs = results[len(results) - count :]
        return Outcome._make(
            [*main, [Log._make(logs[k : k + size]) for k in range(0, count, size)]]
        )


_Result = TypeVar("_Result", Outcome, Gradient)
_Residuals = tuple[Sweep, Outcome, list[Watch]]


def _noted(outcome: _Result) -> _Result:
    """`outcome`, once whoever follows NaNs has been told of a failure."""
    if (provenance := current().provenance) is not None and status.failed(outcome.status):
        provenance.failed()
    return outcome


def _refuse_jump(inputs: Inputs, watches: Sequence[Watch]) -> None:
    for watch in watches:
        time = inputs.users_time(watch.found)
        report(time == time, _JUMPED, time)


class SolveRule(Rule):
    """Compiled by `runner`, or without one run eagerly."""

    name = "solve"

    def __init__(self, spec: SolveSpec, runner: Runner | None) -> None:
        self.spec, self.key = spec, (spec,)
        self.runner, self.eager = runner, runner is None
        if not spec.sensealg.reverses:
            self.forward = self.backward = None  # type: ignore[assignment]

    def primal(self, *args: Tracer) -> list[Tracer]:
        return trees.leaves(_noted(Integrator(self.spec.system(args)).run()))

    def _differentiated(
        self, system: System, active: Sequence[bool], recorder: Recorder | None
    ) -> tuple[Outcome, list[Watch]]:
        count = 1 + len(system.inputs.theta)
        if any(active[count:]):
            raise TraceError(
                "A time or a tolerance of a solve inside another traced function is being "
                "differentiated.",
                "Rescale time, so that the span is constant and its length a parameter.",
            )
        rhs = system.plan.rhs
        if any(active[1 + rhs.start + k] for k in rhs.function.switches):
            raise TraceError(
                "A value that is being differentiated does nothing in f but decide where it "
                "switches, as in `t < t_on`, so its derivative would come out as zero.",
                "Make the switch an Event or a TimedEvent that changes a component of the state, "
                "smooth it with sigmoid, or wrap the value in stop_gradient.",
            )
        tangent_control = None
        if system.plan.adaptive and system.solver.error_order is not None:
            tangent_control = TangentControl(system, active[:count], sleeps=recorder is not None)
        loop = Integrator(
            system, recorder, tangent_control, True, sentries(system, active[1:count])
        )
        return _noted(loop.run()), loop.watches

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Residuals]:
        system = self.spec.system(args)
        sweep = self.spec.sensealg.sweep(system, active[1 : 1 + len(system.inputs.theta)])
        outcome, watches = self._differentiated(system, active, sweep)
        return trees.leaves(outcome), (sweep, outcome, watches)

    def backward(
        self, active: Sequence[bool], residuals: _Residuals, cotangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        sweep, outcome, watches = residuals
        _refuse_jump(sweep.inputs, watches)
        gradient = _noted(sweep.run(outcome, self.spec.outcome(cotangents), self.spec.throw))
        handler = GradientFailure(repr(self.spec.sensealg))
        time = sweep.inputs.users_time(gradient.t)
        if self.spec.throw or sweep.can_fail:
            report(status.failed(gradient.status), handler, gradient.status, time)
        found = [gradient.u0, *gradient.theta]
        return found + [None] * (len(active) - len(found))

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        active = [t is not None for t in tangents]

        def run(*args: Tracer) -> list[Tracer]:
            system = self.spec.system(args)
            outcome, watches = self._differentiated(system, active, None)
            _refuse_jump(system.inputs, watches)
            return trees.leaves(outcome)

        results, slopes = pushed(run, args, tangents)
        return [
            tnp.where(x == x, 0.0 if slope is None else slope, x) if is_float(x.value) else None
            for x, slope in zip(results, slopes)
        ]
