"""The user's functions called as they are, at every evaluation of an eager solve."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from neuralode.adjoints.differences import Differenced
from neuralode.errors import TraceError, defined_at, raising_line, user_stacklevel
from neuralode.problems.forcing import Knots, noting_kinks
from neuralode.problems.functions.purity import Impure, Monitor
from neuralode.problems.functions.shadows import shadowed
from neuralode.problems.functions.traced import FunctionSpec, Prepare, Prepared
from neuralode.problems.values import to_real
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt, ranges
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.adapting.samples import Change
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Graph, Primitive, Value, Var
from neuralode.tracing.packing import on_device
from neuralode.tracing.primitives.failing import Failure, absorbing_failures
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, Trace, bind_in, current

R = TypeVar("R")


class Captures(TraceError):
    """A function uses traced values that are not among its arguments. `solve` starts again."""

    def __init__(self, name: str, found: Sequence[Var]) -> None:
        super().__init__(
            f"{name} captures a traced value, on a branch that the forward solve never took.",
            "Pass that value in p.",
        )
        self.name, self.found = name, found


class _Substituting(Trace):
    """Replaces the traced values that a function captures by the arguments that stand for them."""

    def __init__(self, stand_ins: dict[Var, Value]) -> None:
        super().__init__()
        self.stand_ins = stand_ins
        self.unknown: dict[Var, None] = {}

    def replace(self, value: Value) -> Value:
        if type(value) is not Var:
            return value
        if value in self.stand_ins:
            return self.stand_ins[value]
        trace = self.parent
        while trace is not ROOT and trace is not value.trace:
            trace = trace.parent
        if trace is not ROOT:
            return value
        self.unknown[value] = None
        return Tracer(value).known()

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        return bind_in(self.parent, primitive, [self.replace(x) for x in args], params)


class PythonFunction:
    """Its theta is the real parts of the traced arrays in `p`, then the `captured` values."""

    timed = True
    switches = guard = graph = None
    on_jump: Callable[[], None] | None = None

    def __init__(self, spec: FunctionSpec, captured: Sequence[Var], differences: bool) -> None:
        self.spec, self.captured = spec._replace(writes={}), list(captured)
        self.differences = differences
        self.failures: list[Failure] = []  # each that it has met, once
        self.latest = 0  # the number, from 1, of the first that its last call met
        self.leaves, self.structure = trees.flatten(spec.p)
        self.traced = [type(x) is Tracer and not x.is_constant for x in self.leaves]
        parts = [part for x, traced in zip(self.leaves, self.traced) if traced for part in x.parts]
        self.theta = [Tracer(value) for value in (*parts, *captured)]
        self.may_capture = current() is not ROOT
        arrays = [x for x in (spec.u, *self.leaves) if type(x) is Tracer]
        self.takes_numpy = not on_device([part for x in arrays for part in x.parts])
        self.provenance = current().provenance
        if self.provenance is not None and not differences:
            self.takes_numpy = False  # operations on plain arrays would go unseen
        self.hides_jumps = self.provenance is None  # a search for NaNs must see only the solve
        self.monitor = Monitor(spec.name, spec.function, spec.p)
        # An affect is called once for each firing, unless a gradient calls it again.
        self.monitor.allows_noise = spec.name == "affect" and not self.may_capture

    @cached_property
    def adapted(self) -> Callable[..., object]:
        return adapt(self.spec.function)

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        args = self._arguments(theta, u, t, *extra)
        if all(x.is_constant for x in args):
            return self.evaluate(*args)
        if not self.differences:
            try:
                return self.evaluate(*args)
            except Exception as error:
                if self.may_capture or isinstance(error, Impure):
                    raise
                # Nobody asked for a derivative: an implicit solver only wants its Jacobian.
                self.differences = True
        return Differenced(self.evaluate, u.dtype)(*args)[0]

    def _arguments(self, theta: Sequence[Tracer], *given: Tracer) -> list[Tracer]:
        """In the order of `evaluate`, where any slots come last."""
        return [*theta[: len(self.theta)], *given, *theta[len(self.theta) :]]

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        raise TypeError("An eager function has no switches.")

    def culprit(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> Tracer:
        if self.failures:
            self.evaluate(*self._arguments(theta, u, t))
        return lift(self.latest)

    def evaluate(self, *args: Tracer) -> Tracer:
        with absorbing_failures() as met:
            result = self._watched(args)
        if met and met[0] not in self.failures:
            self.failures.append(met[0])
        self.latest = self.failures.index(met[0]) + 1 if met else 0
        return result

    def _watched(self, args: Sequence[Tracer]) -> Tracer:
        if self.provenance is None:
            return self.monitor(self._substituted, *args)
        with self.provenance.during(None, [x.value for x in args[len(self.theta) :]]):
            return self._substituted(args)

    def _substituted(self, args: Sequence[Tracer]) -> Tracer:
        if not self.may_capture:
            return self._evaluate(args)
        count = len(self.theta)
        stand_ins = [x.value for x in args[count - len(self.captured) : count]]
        with _Substituting(dict(zip(self.captured, stand_ins))) as trace:
            result = self._evaluate(args).map_parts(trace.replace)
        if trace.unknown:
            raise Captures(self.spec.name, list(trace.unknown))
        return result

    def _evaluate(self, args: Sequence[Tracer]) -> Tracer:
        supply = iter(args)
        leaves = [
            Tracer(*[next(supply).value for _ in x.parts], weak=x.weak) if traced else x
            for x, traced in zip(self.leaves, self.traced)
        ]
        p, rest = trees.unflatten(self.structure, leaves), args[len(self.theta) :]
        if self.takes_numpy and all(x.is_constant for x in args):
            try:
                return self._on_numpy(p, *rest)
            except Exception:
                # What it captures may be traced or on the GPU, and then it needs tracers.
                if not (self.may_capture or "cupy" in sys.modules):
                    raise
            result = self.spec.call(self.adapted, p, *rest)
            self.takes_numpy = False
            return result
        return self.spec.call(self.adapted, p, *rest)

    def _on_numpy(self, p: trees.Tree, u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        state, p, extra = trees.map_leaves(
            lambda x: np.array(to_host(x.known()))[()] if type(x) is Tracer else x,
            (self.spec.state(u), p, extra),
        )
        try:
            return self.spec.apply(self.spec.function, state, p, float(t), *extra)
        except np.linalg.LinAlgError as error:  # it rejects the step, as it does on tracers
            Failure(type(error), f"{error}.\n  {raising_line(error)}")()
        return lift(np.full(() if self.spec.scalar else u.shape, np.nan, u.dtype), weak=False)


def _doubt_range(function: PythonFunction, args: list[Tracer], result: Tracer) -> None:
    def evaluate(change: Change) -> np.ndarray:
        def changed(x: Any) -> Any:
            is_fixed_float = type(x) is Tracer and x.is_constant and x.dtype.kind == "f"
            return Tracer(change(x.known()), weak=x.weak) if is_fixed_float else x

        spec = function.spec._replace(p=trees.map_leaves(changed, function.spec.p))
        other = PythonFunction(spec, function.captured, function.differences)
        with silenced():
            return np.asarray(to_host(other.evaluate(*map(changed, args)).known()))

    if ranges.spoils_result(np.asarray(to_host(result.known())), evaluate):
        text = ranges.SPOILS_RESULT + defined_at(function.spec.function)
        warnings.warn(text, RuntimeWarning, user_stacklevel())


def _prepare(function: PythonFunction, t0: Tracer) -> Prepared:
    """The function, called once so that its mistakes and its kinks come to light."""
    spec = function.spec
    args = [Tracer(x.known()) for x in (*function.theta, to_real(spec.u), t0, *spec.extra)]
    kinks: list[Knots] = []
    with noting_kinks(args[len(function.theta) + 1], kinks), ranges.noting_range() as met:
        result = function.evaluate(*args)
    if met and result.dtype == np.float32:
        _doubt_range(function, args, result)
    theta, kinks = [*function.theta, *spec.slots], [] if spec.name == "g" else kinks
    return Prepared(function, theta, kinks, None, (), function.culprit, function.failures)


class _Wrapping:
    """Prepares the functions of one solve, and of its members, for as long as it lives."""

    def __init__(self, captured: dict[str, list[Var]], differences: bool) -> None:
        self.captured, self.differences = captured, differences
        self.monitors: dict[int, list[Monitor]] = {}  # by the id of the user's function
        self.has_ended = False

    def __reduce__(self) -> tuple[object, ...]:
        return _Wrapping, (self.captured, self.differences)

    def __call__(self, spec: FunctionSpec, t0: Tracer) -> Prepared:
        function = PythonFunction(spec, self.captured.get(spec.name, []), self.differences)
        if self.has_ended and id(spec.function) in self.monitors:
            function.monitor = self.monitors[id(spec.function)][0]
        else:
            self.monitors.setdefault(id(spec.function), []).append(function.monitor)
        prepared = _prepare(function, t0)
        if spec.name != "f" or self.differences or function.provenance:  # f gets no further tracer
            return prepared
        if isinstance(found := shadowed(prepared, spec, t0), Prepared):
            return found
        function.hides_jumps, function.on_jump = found
        return prepared

    def end(self) -> None:
        self.has_ended = True
        for first, *others in self.monitors.values():
            first.freeze(others)


def finding_captures(attempt: Callable[[Prepare], R], differences: bool) -> R:
    """Call `attempt` until every traced value that its functions capture is an argument."""
    captured: dict[str, list[Var]] = {}
    while True:
        wrapping = _Wrapping(captured, differences)
        try:
            result = attempt(wrapping)
        except Captures as captures:
            captured.setdefault(captures.name, []).extend(captures.found)
        else:
            wrapping.end()
            return result
