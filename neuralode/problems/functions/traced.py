"""The user's functions as graphs, traced afresh for each solve."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from neuralode.compiler.graph.vectorising import vectorised
from neuralode.compiler.modes import Untraceable
from neuralode.errors import NeedsValues, Unrepeatable, defined_at
from neuralode.problems.forcing import Knots, noting_kinks
from neuralode.problems.functions.bundling import bundled
from neuralode.problems.functions.purity import NO_MEMORY, Impure, Snapshot, has_memory
from neuralode.problems.kinds.delayed import Delayed
from neuralode.problems.kinds.stochastic import diffusion
from neuralode.problems.tree_states import StateTree, shown
from neuralode.problems.values import from_real, in_precision, to_real
from neuralode.solvers.integrate.plan import Culprit, Guard, UserFunction
from neuralode.solvers.switches.finding import find_switches
from neuralode.solvers.switches.holding import Switches, applied
from neuralode.tracing import memory, paths, tnp, trees
from neuralode.tracing.adapting.functions import Calls, adapt
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.adapting.stores import forkable_lock
from neuralode.tracing.branching import Traced, trace_function
from neuralode.tracing.ir import FLOAT64, Graph, Op, Type, Value, Var
from neuralode.tracing.packing import Layout, Slot
from neuralode.tracing.paths import Missed, paths_of, trace_paths
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.failing import Failure, absorbing_failures, without_failures
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, interpret, numbers_may_change

# Threads may share a model, whose buffers hold tracers while it is traced.
_one_at_a_time = forkable_lock()


class FunctionSpec(NamedTuple):
    """One of the user's functions, with what it is given and what it must return."""

    name: str
    function: Callable[..., object]
    p: trees.Tree
    u: Tracer  # a state
    scalar: bool = False  # whether it returns a real number rather than a state
    extra: tuple[Tracer, ...] = ()
    by_columns: bool = False  # whether a gradient costs a solve for each element of theta
    writes: dict[bool, set[str]] | None = None  # the leaves of p that it wrote, traced and plain
    tree: StateTree | None = None  # for which the state stands
    noise: str = ""  # the kind that drives the equation, if this is its f or its g
    delayed: Delayed | None = None  # if this is a delay equation's f, whose `extra` is the past
    slots: tuple[Tracer, ...] = ()  # these stand for that `extra` at the end of its theta

    def result(self, returned: object) -> Tracer:
        """What the function returned, as a real array in the state's precision."""
        if returned is None:
            self._refuse(TypeError, "returned None. Return the result: u is not read back.")
        if self.name != "g":
            return self._like_state(returned)
        return diffusion(self.noise, self.u.shape, self.tree, self._like_state, returned)

    def _like_state(self, returned: object) -> Tracer:
        if self.tree is not None and not self.scalar:
            return self.tree.packed(returned, self.u.dtype, self._unlike_the_state)
        x, shape = lift(returned), () if self.scalar else self.u.shape
        shape += x.shape[-1:] if (self.name, self.noise) == ("g", "general") else ()
        if self.scalar and x.dtype == bool:
            text = "must return a number that crosses zero, not a boolean: write a - b for a > b."
            self._refuse(TypeError, text)
        if x.shape != shape:
            if x.size != 1 or Type(shape, x.real_dtype).size != 1:
                self._refuse(ValueError, self._wrong_shape(x))
            x = x.reshape(shape)
        x, is_complex = in_precision(x, self.u.real_dtype), self.u.is_complex and not self.scalar
        if x.is_complex and not is_complex:
            remedy = "Take the real part." if self.scalar else "Make u0 complex."
            self._refuse(TypeError, f"returned complex values. {remedy}")
        if is_complex and not x.is_complex:
            x = Tracer(x.value, arrays.full(shape, 0, x.dtype))
        return to_real(x)

    def call(
        self, function: Callable[..., object], p: trees.Tree, u: Tracer, t: Tracer, *extra: Tracer
    ) -> Tracer:
        """Call `function` on tracers of its own, which it may overwrite."""
        p, extra = trees.map_leaves(lambda x: x.__copy__() if type(x) is Tracer else x, (p, extra))
        time = Tracer(t.value, weak=True)
        return self.apply(function, self.state(u), p, time, *extra)

    def state(self, u: Tracer) -> trees.Tree:
        """What the function is given for the loop's `u`."""
        return shown(from_real(u, self.u.is_complex), self.tree)

    def apply(self, function: Callable[..., object], *args: Any) -> Tracer:
        """The checked result of `function(*args)`."""
        before = Snapshot(args[1])
        try:
            returned = function(*self._in_users_order(*args))
        except (TypeError, ValueError, AttributeError) as error:
            if self.p is None and "NoneType" in str(error):
                error.add_note(
                    "p is None. Pass it: ODEProblem(f, u0, tspan, p), or solve(..., p=p)."
                )
            if self.delayed and "not callable" in str(error):
                error.add_note("past is no function: past[i] is the state lags[i] earlier.")
            raise
        self._check_writes(before.written(args[1]), trees.leaves(args[0])[0])
        return self.result(returned)

    def _in_users_order(self, u: trees.Tree, p: trees.Tree, t: Any, *extra: Any) -> tuple[Any, ...]:
        if self.delayed is None:
            return u, p, t, *extra
        history = self._replace(name="history", function=self.delayed.problem.history)
        return u, self.delayed.past(extra[0], p, t, history.result), p, t

    def _check_writes(self, written: set[str], u: object) -> None:
        """Each call has a copy of `p`. It may serve as scratch, but keeps nothing."""
        if self.name != "affect" and self.writes is not None:
            written = written ^ self.writes.setdefault(type(u) is Tracer, written)
        if written:
            cause = f"assigns to {', '.join(sorted(written))}, but p is fixed during a solve."
            if self.name != "affect" and current().staging:  # p alone may decide whether it does
                raise Unrepeatable(f"{self.name} {cause}", NO_MEMORY)
            self._refuse(Impure, f"{cause} {NO_MEMORY}")

    def _unlike_the_state(self, text: str) -> Exception:
        return ValueError(f"What {self.name} returns {text}{defined_at(self.function)}")

    def _wrong_shape(self, x: Tracer) -> str:
        if self.scalar:
            return f"must return one number, but returned shape {x.shape}. Make an Event for each."
        remedy = "Return one value for each component of u0."
        if x.size == self.u.size:
            remedy = "End it with .reshape(u.shape)."
        return (
            f"must return the state's shape, {self.u.shape}, but returned shape {x.shape}. {remedy}"
        )

    def _refuse(self, kind: type[Exception], text: str) -> NoReturn:
        raise kind(f"{self.name} {text}{defined_at(self.function)}")


class GraphFunction(NamedTuple):
    """A graph of (*theta, u, t, *extra), without the `t` unless it is `timed`."""

    graph: Graph
    timed: bool
    switches: Switches | None = None
    hides_jumps: bool = False
    guard: Guard | None = None
    on_jump: None = None

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        args = [*theta, u, t, *extra] if self.timed else [*theta, u, *extra]
        return applied(self.graph, *args)[0]

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        return applied(graph, *args, *modes)[0]


@dataclass(frozen=True)
class _Culprit:
    """A graph like a `GraphFunction`'s, which says of each operation whether it fails."""

    graph: Graph
    timed: bool

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> Tracer:
        flags, found = applied(self.graph, *theta, u, *[t] * self.timed), lift(0)
        for number in range(len(flags), 0, -1):
            found = tnp.where(tnp.any(flags[number - 1]), number, found)
        return found


class Prepared(NamedTuple):
    function: UserFunction
    theta: list[Tracer]
    kinks: list[Knots]  # of each Interpolated that it calls with t, unless its switches are held
    tracing: "Tracing | None" = None
    lines: tuple[str, ...] = ()  # of its switches
    culprit: Culprit | None = None
    failures: Sequence[Failure] = ()  # in the order of the culprit's numbers


Prepare = Callable[
    [FunctionSpec, Tracer], Prepared
]  # traces or wraps a function, given the first time


class Tracing(NamedTuple):
    """How a function was traced, and what it did meanwhile."""

    spec: FunctionSpec
    again: memory.Retrace
    calls: Calls
    key: Hashable  # its code and its graph


def prepare_traced(spec: FunctionSpec, t0: Tracer, records: bool = False) -> Prepared:
    """`trace`, with its errors marked as those that an eager solve may not meet."""
    try:
        with _one_at_a_time:
            if not (records and spec.name == "f"):
                return trace(spec, t0)
            found = trace_either_way(spec, t0)
        if found.function.guard is not None and paths_of(name_of(spec)).is_full:
            raise NeedsValues(
                f"f takes more than {paths.MOST_PATHS} paths, so it is recorded at every "
                "evaluation. Its switches in time are still found, and those in the state are not.",
                "Index an array instead of a list, use np.where, or give loops a fixed length.",
            )
        return found
    except Impure:
        raise
    except Exception as error:
        raise Untraceable(error) from error


@lru_cache(maxsize=4096)
def _passed(key: Hashable) -> set[str]:
    """The checks that some code and graphs have passed, and that later solves are spared."""
    return set()


def require_no_memory(prepared: Sequence[Prepared]) -> None:
    """Refuse the traced functions of one solve if what one changes is read by one."""
    tracings = [x.tracing for x in prepared if x.tracing is not None]
    if not any(x.calls.changes for x in tracings):
        return
    if "memory" not in (passed := _passed(tuple(x.key for x in tracings))):
        with _one_at_a_time:
            verdict = memory.remembers([(x.again, x.calls) for x in tracings])
        if verdict is not False:
            memory.undo([change for x in tracings for change in x.calls.changes])
            error = has_memory("f", next(x.spec.function for x in tracings if x.calls.changes))
            cause = "A traced value is kept in a global or an attribute, and read by a later call."
            raise error if verdict else Untraceable(Unrepeatable(cause, NO_MEMORY))
        passed.add("memory")


def trace_either_way(spec: FunctionSpec, t0: Tracer, checks: bool = True) -> Prepared:
    """With all its paths if those can be explored, and else with those that it has taken."""
    with _one_at_a_time:
        with suppress(NeedsValues):
            return trace(spec, t0, checks)
        return trace(spec, t0, checks, name_of(spec))


def name_of(spec: FunctionSpec) -> str:
    """That under which its paths are kept, the same in every process."""
    return f"{defined_at(spec.function) or type(spec.function)} {spec.u.shape}"


def trace(
    spec: FunctionSpec, t0: Tracer | None = None, checks: bool = True, recorded: str = ""
) -> Prepared:
    """The function as a graph, and everything else that it reads. It may be `recorded` by name."""
    if recorded and (spec.noise or spec.delayed):
        raise NeedsValues(
            "With noise or lags, the tape's paths are not compiled.",
            "Choose with np.where and give loops a fixed length, or pass compile=False.",
        )
    function, u, spec = adapt(spec.function), spec.u, spec._replace(writes={})
    types = [Type((2, *u.shape) if u.is_complex else u.shape, u.real_dtype), Type((), FLOAT64)]
    types += [Type(x.shape, x.dtype) for x in spec.extra]
    layout = Layout((tuple, None, (None,) * len(types), None), (Slot(1, False),) * len(types))

    def again(
        start: Callable[[], None], kinks: list[Knots], examples: Sequence[Tracer] = ()
    ) -> Traced:
        def wrapped(u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
            start()
            with noting_kinks(t, None if spec.name == "f" else kinks), absorbing_failures():
                return spec.call(function, spec.p, u, t, *extra)

        values = [x.value for x in examples]
        given = wrapped, layout, types, numbers_may_change(), values
        if not recorded or t0 is None:
            return trace_function(*given)
        return trace_paths(*given, paths_of(recorded), [to_real(u).value, t0.value])

    kinks: list[Knots] = []
    (graph, captured, _), calls = memory.watched(partial(again, kinks=kinks), checks=False)
    key = frozenset(calls.code), graph.fingerprint
    if checks and t0 is not None and "values" not in _passed(key):
        memory.undo(calls.changes)  # so that it counts and logs as one tracing does
        kinks, examples = [], (to_real(u), t0, *spec.extra)
        checked = partial(again, kinks=kinks, examples=examples)
        with silenced():
            (graph, captured, _), calls = memory.watched(checked, checks=True)
        key = frozenset(calls.code), graph.fingerprint
        _passed(key).add("values")
    for state, _ in reversed(calls.changes):
        state.restore_tracers()  # buffers that a loss made, which now hold this trace's variables
    graph, failures = without_failures(graph)
    as_traced, (graph, captured, origins) = graph, vectorised(graph, captured)
    if recorded:
        theta, places = list(map(Tracer, captured)), list(range(len(graph.ops)))
        guard = Guard(_output(graph, 1), Missed(recorded, paths_of(recorded).version))
        body = GraphFunction(graph, True, guard=guard)
    else:
        before, body, places = _split(graph, len(captured), spec.by_columns)
        with np.errstate(all="ignore"):
            whole, theta = bundled(body.graph, list(map(Tracer, interpret(before, captured))))
        places = [0] * (len(whole.ops) - len(places)) + places
        body = body._replace(graph=_with_slots(whole, len(theta), len(spec.slots)))
        theta += spec.slots
    whole = body.graph
    culprit: Culprit | None = None
    if failures:
        cut = len(whole.outputs) - len(failures)
        culprit = _Culprit(Graph(whole.inputs, whole.ops, whole.outputs[cut:]), body.timed)
        whole = Graph(whole.inputs, whole.ops, whole.outputs[:cut])
    if recorded or failures:
        body = body._replace(graph=_output(whole, 0))
    tracing = Tracing(spec, partial(again, kinks=[]), calls, key)
    if spec.name not in ("f", "g"):
        return Prepared(body, theta, kinks, tracing)
    switches, hides_jumps = find_switches(whole, theta, len(spec.slots))
    if spec.name == "g":
        hides_jumps |= bool(switches and (switches.on_state or switches.times_move))
        return Prepared(body._replace(hides_jumps=hides_jumps), theta, [], tracing)
    if spec.noise and switches and switches.on_state:  # a noisy path crosses without end
        switches, hides_jumps = switches.only_timed() if switches.timed else None, True
    body = body._replace(switches=switches, hides_jumps=hides_jumps)
    chosen = (
        [as_traced.ops[origins[places[k]]].outs[0] for k in switches.origins] if switches else []
    )
    lines = tuple(x.trace.lines.get(x, "") for x in chosen)
    return Prepared(body, theta, [], tracing, lines, culprit, failures)


@lru_cache(maxsize=256)
def _with_slots(graph: Graph, theta: int, slots: int) -> Graph:
    """With its last inputs moved to the end of theta."""
    inputs, cut = graph.inputs, len(graph.inputs) - slots
    moved = [*inputs[:theta], *inputs[cut:], *inputs[theta:cut]]
    return Graph(moved, graph.ops, graph.outputs) if slots else graph


def _output(graph: Graph, which: int) -> Graph:
    return Graph(graph.inputs, graph.ops, [graph.outputs[which]])


@lru_cache(maxsize=256)
def _split(graph: Graph, captured: int, by_columns: bool) -> tuple[Graph, GraphFunction, list[int]]:
    before, rest, places = split_off_constant(graph, captured, by_columns)
    t = graph.inputs[captured + 1]
    timed = any(x is t for op in rest.ops for x in op.args) or any(x is t for x in rest.outputs)
    inputs = [x for x in rest.inputs if timed or x is not t]
    return before, GraphFunction(Graph(inputs, rest.ops, rest.outputs), timed), places


def split_off_constant(
    graph: Graph, captured: int, by_columns: bool = False
) -> tuple[Graph, Graph, list[int]]:
    """What depends on the `captured` inputs alone, and so runs once; the rest; and its places."""
    fixed = set(graph.inputs[:captured])
    before, body, places = [], [], []
    for place, op in enumerate(graph.ops):
        if _can_run_once(op, fixed) and not (by_columns and _outgrows_an_operand(op)):
            before.append(op)
            fixed.update(op.outs)
        else:
            body.append(op)
            places.append(place)
    operands: list[Value] = [x for op in body for x in op.args] + graph.outputs
    used = dict.fromkeys(x for x in operands if type(x) is Var)
    theta = [x for x in used if x in fixed]
    rest = Graph([*theta, *graph.inputs[captured:]], body, graph.outputs)
    return Graph(graph.inputs[:captured], before, list(theta)), rest, places


def _outgrows_an_operand(op: Op) -> bool:
    return any(op.outs[0].type.size > x.type.size for x in op.args if type(x) is Var)


def _can_run_once(op: Op, fixed: set[Var]) -> bool:
    variables = [x for x in op.args if type(x) is Var]
    if not variables or not fixed.issuperset(variables) or op.primitive.structural:
        return False
    # A broadcast is cheaper to repeat than to store, and so is its derivative.
    enlarges = op.outs[0].type.size > max(x.type.size for x in variables)
    spreads = op.primitive is arrays.BROADCAST or op.primitive.elementwise
    return not (spreads and enlarges)
