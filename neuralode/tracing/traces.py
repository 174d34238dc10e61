"""Traces, which decide what applying a primitive means: run it, or record it in a graph."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeGuard

import numpy as np

from neuralode.errors import NeedsValues, TraceError, user_line
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Concrete, Constant, Graph, Op, Primitive, Type, Value, Var, type_of
from neuralode.tracing.primitives.assignments import with_reads_forwarded, with_runs_merged
from neuralode.tracing.repeats import without_repeat

MAX_OPERATIONS = 200_000
MAX_DECISIONS = 48
LOOP_REMEDY = (
    "Use neuralode.while_loop, or give the loop a fixed length; or, in a right-hand side, pass "
    'sensealg=DiscreteAdjoint(autojacvec="tape").'
)


class Trace:
    """The root trace, which evaluates at once. Traces nest; the innermost sees every operation."""

    staging = False  # whether this trace or one around it has no values, only types
    answers_integers = False
    is_body = (
        False  # whether it stages a user's loop, branch or map, which tapes outside will enter
    )
    provenance: Any = None  # the `Provenance` around it, if NaNs are being followed
    parent: "Trace"

    def __init__(self) -> None:
        self.snapshots: dict[int, tuple[Any, Any]] = {}
        self.active = False

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        for arg in args:
            if type(arg) is Var:
                raise escaped()
        return primitive.evaluate(*args, **params)

    def decide(self, condition: Var) -> bool:
        """The truth of a scalar boolean of this trace."""
        raise escaped()

    def integer(self, question: Var) -> int:
        """The contents of a scalar integer of this trace, which is being staged."""
        raise NeedsValues(
            "A traced value is needed as a Python integer.",
            "Index an array with x.astype(int), or choose with np.where.",
        )

    def __enter__(self) -> Self:
        self.parent, self.active, self.thread = current(), True, threading.get_ident()
        self.staging = type(self).staging or self.parent.staging
        self.provenance = None if self.staging else self.parent.provenance
        _state.trace = self
        return self

    def __exit__(self, *exception: object) -> None:
        _state.trace, self.active = self.parent, False


ROOT = Trace()


class _CurrentTrace(threading.local):
    trace: Trace = ROOT


_state = _CurrentTrace()


def current() -> Trace:
    """The innermost trace of this thread."""
    return _state.trace


@contextmanager
def running_in(trace: Trace) -> Iterator[None]:
    """Make `trace`, which encloses the current one, current for a while."""
    saved, _state.trace = _state.trace, trace
    try:
        yield
    finally:
        _state.trace = saved


def bind_in(
    trace: Trace, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]
) -> Any:
    """`bind` as seen from an enclosing trace."""
    saved, _state.trace = _state.trace, trace
    try:
        return trace.process(primitive, args, params)
    finally:
        _state.trace = saved


def bind(primitive: Primitive, *args: Value, **params: object) -> Any:
    """Apply `primitive` in the current trace."""
    trace = _state.trace
    if primitive.structural and not trace.staging:
        return primitive.evaluate(*args, **params)
    return trace.process(primitive, args, params)


def escaped() -> TraceError:
    """The error for a traced array that outlived its trace."""
    return TraceError(
        "A traced array was used after the function that made it had returned.",
        "Return it from that function instead of keeping it in a global, a list or an attribute.",
    )


def concrete(value: Value) -> Concrete | None:
    """The array behind `value`, or `None` if it is being staged."""
    found: Value | None = value
    while type(found) is Var:
        if found.trace.active and found.trace.thread != threading.get_ident():
            raise TraceError(
                "A traced array was handed to another thread, where no derivative can follow it.",
                "Solve in a plain loop, or solve an EnsembleProblem with executor=.",
            )
        found = found.value
    return found


def on_host(value: Value) -> np.ndarray:
    """The array behind a `value` that is not being staged, as NumPy's."""
    return np.asarray(to_host(concrete(value)))


def is_uniform(value: Value) -> TypeGuard[Concrete]:
    """Whether `value` is a host constant that repeats one stored number."""
    return isinstance(value, np.generic) or (
        type(value) is np.ndarray and value.size > 0 and not any(value.strides)
    )


class Stage(Trace):
    """Records operations on types alone. What they use from outside is `captured` as an input.

    With `hoist`, numbers are captured too, so that the graph stays the same when they change.
    """

    staging = True

    def __init__(self, hoist: bool = False) -> None:
        super().__init__()
        self.hoist = hoist
        self.inputs: list[Var] = []
        self.ops: list[Op] = []
        self.captured: list[Value] = []
        self._captured_as: dict[Hashable, Var] = {}
        self.origins: dict[Var, Value] = {}  # what each captured value is; examples of the inputs
        self._known: dict[Hashable, Var | list[Var]] = {}
        self._numbers_seen = 0
        self.repeats: list[tuple[list[Value], list[Value]]] = []  # results that are found twice
        # Set by `branching`: answers to Python `if`s, and those met on this run.
        self.script: list[bool] | None = None
        self.decisions: list[tuple[Var, bool]] = []
        self.decision_line = ""

    def new_input(self, type: Type) -> Var:
        self.inputs.append(Var(self, type))
        return self.inputs[-1]

    def restart(self, script: list[bool]) -> None:
        """Prepare to run the traced function again, along another path."""
        self.script, self.decisions, self._numbers_seen = script, [], 0

    def decide(self, condition: Var) -> bool:
        if not self.active:
            raise escaped()
        if self.script is None:
            raise NeedsValues(
                "A Python `if`, `while`, `and` or `or` depends on a traced value.",
                "Use np.where, np.minimum or np.maximum.",
            )
        for earlier, answer in self.decisions:
            if earlier is condition:
                return answer
        position = len(self.decisions)
        if position >= MAX_DECISIONS:
            raise NeedsValues(
                f"More than {MAX_DECISIONS} tests of traced values follow one another, as in a "
                "`while` loop whose length depends on the data.",
                LOOP_REMEDY,
            )
        answer = self.script[position] if position < len(self.script) else True
        self.decisions.append((condition, answer))
        self.decision_line = user_line()
        return answer

    def lift(self, value: Value) -> Value:
        """`value` as a variable or a literal of this graph."""
        if type(value) is Var:
            if value.trace is self:
                return value
            if not value.trace.active:
                raise escaped()
        elif is_uniform(value):
            number = value if isinstance(value, np.generic) else value.flat[0]
            if self.hoist and number.dtype.kind != "b":
                self._numbers_seen += 1
                number = self.capture((self._numbers_seen, number.dtype, number.tobytes()), number)
            if not value.shape:
                return number
            return self._record(Primitive.registry["broadcast"], [number], {"shape": value.shape})
        return self.capture(id(value), value)

    def capture(self, key: Hashable, value: Value) -> Var:
        """The input through which the graph takes `value`, one for each `key`."""
        if key not in self._captured_as:
            self._captured_as[key] = Var(self, type_of(value))
            self.origins[self._captured_as[key]] = value
            self.captured.append(value)
        return self._captured_as[key]

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        if not (primitive.structural or primitive.multiple or Var in map(type, args)):
            return _fold(primitive, args, params)
        return self._record(primitive, [self.lift(arg) for arg in args], params)

    def _record(self, primitive: Primitive, args: list[Value], params: dict[str, Any]) -> Any:
        types = [type_of(arg) for arg in args]
        key = None
        if not (primitive.structural and (not args or any(t.ref for t in types))):
            operands = [x if type(x) is Var else (x.dtype, x.tobytes()) for x in args]
            key = (primitive, *operands, *params.values())
            if key in self._known:
                return self._known[key]
        inferred = primitive.infer(*types, **params)
        outs = [Var(self, t) for t in (inferred if primitive.multiple else [inferred])]
        op = Op(primitive, args, params, list(outs))
        for out in outs:
            out.op = op
        self.ops.append(op)
        if len(self.ops) > MAX_OPERATIONS:
            raise NeedsValues(
                f"The traced program has more than {MAX_OPERATIONS:,} operations.",
                "Replace Python loops over elements with whole-array operations.",
            )
        result = outs if primitive.multiple else outs[0]
        if key is not None and not any(out.type.ref for out in outs):
            self._known[key] = result
        return result

    def finish(self, outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """The graph, less its dead code, and the captured values that it takes first."""
        ops, outputs = self.ops, [self.lift(value) for value in outputs]
        for first, again in self.repeats:
            ops, outputs = without_repeat(ops, outputs, first, again)
        ops, live = without_dead_code(with_reads_forwarded(ops), outputs)
        if len(merged := with_runs_merged(ops, outputs)) < len(ops):
            ops, live = without_dead_code(merged, outputs)
        used = [pair for pair in zip(self._captured_as.values(), self.captured) if pair[0] in live]
        graph = Graph([var for var, _ in used] + self.inputs, ops, outputs)
        return graph, [value for _, value in used]


def numbers_may_change() -> bool:
    """Whether the program will be used again after tracing afresh, which is not so under jit."""
    trace = current()
    while trace.staging and not getattr(trace, "hoist", False):
        trace = trace.parent
    return trace.staging or not current().staging


def without_dead_code(ops: Sequence[Op], outputs: Sequence[Value]) -> tuple[list[Op], set[Var]]:
    """The operations that matter, and the variables that they or the `outputs` use."""
    live = {value for value in outputs if type(value) is Var}
    kept = []
    for op in reversed(ops):
        if has_effect(op) or not live.isdisjoint(op.outs):
            kept.append(op)
            live.update([arg for arg in op.args if type(arg) is Var])
    return kept[::-1], live


def has_effect(op: Op) -> bool:
    """Whether `op` matters even if its results are unused."""
    if not op.primitive.structural:
        return False
    if op.primitive.name in ("ref_write", "ref_add", "report"):
        return True
    return op.primitive.multiple and any(type_of(arg).ref for arg in op.args)


def _fold(primitive: Primitive, args: Sequence[Value], params: dict[str, object]) -> Value:
    with np.errstate(all="ignore"):
        uniform = [arg for arg in args if is_uniform(arg)]
        if primitive.elementwise and len(uniform) == len(args):
            shape = np.broadcast_shapes(*(arg.shape for arg in args))
            number = primitive.evaluate(*(arg.flat[0] for arg in uniform), **params)
            return np.broadcast_to(number, shape) if shape else number
        return primitive.evaluate(*args, **params)


def rebind(op: Op, operands: Sequence[Value], **changed: object) -> list[Value]:
    """The results of `op` on other operands, and perhaps with some parameters `changed`."""
    result = bind(op.primitive, *operands, **(op.params | changed))
    return result if op.primitive.multiple else [result]


def interpret(
    graph: Graph,
    args: Sequence[Value],
    apply: Callable[[Op, list[Value]], Sequence[Value]] = rebind,
) -> list[Value]:
    """Apply the operations of `graph` in the current trace. A pass gives an `apply` of its own."""
    values = dict(zip(graph.inputs, args, strict=True))
    for op in graph.ops:
        operands = [values[x] if type(x) is Var else x for x in op.args]
        values.update(zip(op.outs, apply(op, operands)))
    return [values[x] if type(x) is Var else x for x in graph.outputs]


def stage(
    function: Callable[..., Sequence[Value]], types: Sequence[Type], hoist: bool = False
) -> tuple[Graph, list[Value]]:
    """Record `function`, from values to a list of values. See `Stage.finish` for the result."""
    with Stage(hoist) as trace:
        return trace.finish(function(*[trace.new_input(t) for t in types]))


def stage_closed(function: Callable[..., Sequence[Value]], types: Sequence[Type]) -> Graph:
    """Record a `function` that captures nothing traced, with its constant arrays built in."""
    with Stage() as trace:
        graph, captured = trace.finish(function(*[trace.new_input(t) for t in types]))
    if not captured:
        return graph
    if any(type(value) is Var for value in captured):
        raise TraceError(
            "A function with its own derivative rule captures a traced value.",
            "Pass that value as an argument.",
        )
    constant = Primitive.registry["constant"]
    count = len(captured)
    ops = [
        Op(constant, [], {"data": Constant(value)}, [var])
        for var, value in zip(graph.inputs, captured)
    ]
    return Graph(graph.inputs[count:], ops + graph.ops, graph.outputs)


def innermost_stage() -> Stage | None:
    """That on which the running code is being recorded, if any."""
    trace = current()
    while trace.staging and not isinstance(trace, Stage):
        trace = trace.parent
    return trace if isinstance(trace, Stage) else None
