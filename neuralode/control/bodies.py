"""Tracing the body of a loop, a branch or a map, and choosing between that and calling it."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import numpy as np

from neuralode.compiler.modes import Backend, built_or_eager
from neuralode.errors import NeedsValues, TraceError, Unrepeatable, defined_at
from neuralode.problems.values import any_on_gpu
from neuralode.tracing import memory, trees
from neuralode.tracing.adapting.draws import NO_NOISE
from neuralode.tracing.adapting.functions import Calls, adapt
from neuralode.tracing.adapting.rehearsal import silenced, solved
from neuralode.tracing.adapting.sessions import Level, current_session
from neuralode.tracing.branching import Traced, trace_function
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.ir import Graph, Value, Var, type_of
from neuralode.tracing.packing import Slot, export, is_numeric, on_device, pack, unpack
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.custom import Runner
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current, interpret, numbers_may_change, stage_closed
from neuralode.tracing.trees import T, Tree

Launch = Callable[[Runner], Tree]  # runs what has been traced
UNTRACED = object()
_THROUGH_RESULTS = "Return it instead: as part of the carry, or as a result."


def require_function(name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{name} must be a function, but is a {type(f).__name__}.")


def as_tracers(tree: T) -> T:
    """The tree as new tracers. Inside traced code a float64 array is a constant, and so weak."""

    def convert(leaf: object) -> object:
        if not is_numeric(leaf):
            return leaf
        x = lift(leaf, weak=False).__copy__()
        if x.real_dtype.kind != "f":  # a weak one would follow Python's rules, as in ~True
            x.weak = False
        elif type(leaf) is not Tracer and current() is not ROOT and x.real_dtype == np.float64:
            x.weak = True
        return x

    return trees.map_leaves(convert, tree)


def as_rows(tree: T) -> T:
    """What a loop or a map goes along: a `Series` or a `range` is an array there."""
    bare = trees.without_labels(tree)
    return trees.map_leaves(lambda x: np.array(x, int) if type(x) is range else x, bare)


def _on_tracers(function: Callable[[Tracer], object], tree: T) -> T:
    return trees.map_leaves(lambda x: function(x) if type(x) is Tracer else x, tree)


def copies(tree: T) -> T:
    """The tree with tracers that a body may overwrite."""
    return _on_tracers(lambda x: x.as_python() if x.is_python else x.__copy__(), tree)


def blanks(tree: T, axes: int = 0) -> T:
    """Zeros like each tracer, less its first `axes`."""
    return _on_tracers(
        lambda x: x.map_parts(lambda v: arrays.full(v.shape[axes:], 0, v.dtype)), tree
    )


def rows_at(tree: T, index: int) -> T:
    return _on_tracers(lambda x: x[index].__copy__(), tree)


def first_rows(tree: T) -> T:
    """Examples of what a body is given, even if there are no rows."""
    return _on_tracers(lambda x: rows_at(x, 0) if len(x) else blanks(x, 1), tree)


def common_length(named: Sequence[tuple[str, object]], remedy: str) -> int | None:
    """That of the first axis of the arrays among these leaves, if there are any."""
    shapes = {name: x.shape for name, x in named if type(x) is Tracer}
    for name in (name for name, shape in shapes.items() if not shape):
        raise ValueError(f"{name} is a single number, which has no axis to go along. {remedy}")
    if len({shape[0] for shape in shapes.values()}) > 1:
        listed = ", ".join(f"{name} has {shape[0]}" for name, shape in shapes.items())
        raise ValueError(f"The arrays must have equally many rows, but {listed}. {remedy}")
    return next((shape[0] for shape in shapes.values()), None)


def named_leaves(tree: Tree, name: str) -> list[tuple[str, object]]:
    leaves, structure = trees.flatten(tree)
    return list(zip(trees.paths(structure, name), leaves))


def widened(tree: T, other: Tree, what: str, remedy: str) -> tuple[T, T]:
    """Both trees in the structure of the first, each leaf in a dtype that holds either's."""
    leaves, structure = trees.flatten(tree)
    try:
        others = trees.leaves_like(structure, other)
    except ValueError:
        one, two = trees.describe(structure), trees.describe(trees.flatten(other)[1])
        raise TypeError(f"{what} is {one} and then {two}. {remedy}") from None
    pairs = []
    for name, a, b in zip(trees.paths(structure, what), leaves, others):
        if type(a) is Tracer and (is_numeric(b) or isinstance(b, (list, tuple))):
            pair = promote(a, lift(as_tracers(b)))
            if pair[0].shape != pair[1].shape:
                raise TypeError(f"{name} has shape {a.shape} and then {pair[1].shape}. {remedy}")
            pairs.append([_as_complex(x) if any(y.is_complex for y in pair) else x for x in pair])
        elif type(a) is Tracer or is_numeric(b) or a != b:
            raise TypeError(f"{name} is {a!r} and then {b!r}. {remedy}")
        else:
            pairs.append([a, b])
    first, second = (trees.unflatten(structure, [pair[k] for pair in pairs]) for k in (0, 1))
    return first, second


def _as_complex(x: Tracer) -> Tracer:
    return x if x.is_complex else Tracer(x.value, arrays.full(x.shape, 0, x.dtype), weak=x.weak)


def kinds(tree: Tree) -> object:
    """Equal for trees that differ in their numbers alone."""
    values, layout = pack(tree)
    return [x for x in layout.slots if type(x) is Slot], list(map(type_of, values))


def blank_result(traced: Traced) -> Tree:
    """A tree like the result, of zeros."""
    types = traced.graph.output_types
    return unpack(traced.result, [arrays.full(t.shape, 0, t.dtype) for t in types])


def with_result(traced: Traced, change: Callable[[Tree], Tree]) -> Traced:
    """The same function, followed by a `change` of its result."""
    result = blank_result(traced)
    if kinds(changed := change(result)) == kinds(result):
        return traced._replace(result=pack(changed)[1])

    def both(*args: Value) -> list[Value]:
        return pack(change(unpack(traced.result, interpret(traced.graph, args))))[0]

    return Traced(stage_closed(both, traced.graph.input_types), traced.captured, pack(changed)[1])


@lru_cache(maxsize=4096)
def _passed(key: Hashable) -> set[str]:
    """The checks that some code and its graph have passed."""
    return set()


def trace_once(
    call: Callable[..., Tree], examples: Sequence[Tree], start: Callable[[], None], hoist: bool
) -> Traced:
    """The graph of `call(*examples)`, with `start` called before each path."""
    values, layout = pack(tuple(examples))

    def path(*args: Tree) -> Tree:
        current().is_body = True
        start()
        return call(*args)

    try:
        return trace_function(path, layout, list(map(type_of, values)), hoist, values)
    except Unrepeatable as error:
        if error.remedy != NO_NOISE:
            raise
        cause = "The function draws random numbers, which a compiled body cannot do afresh."
        raise Unrepeatable(cause, "Draw them all first, and pass them in.", error.line) from None


def trace_body(call: Callable[..., Tree], examples: Sequence[Tree], f: object) -> Traced:
    """The graph of `call(*examples)`, which adapts and calls the user's `f`, if it means what that
    does however often it runs."""
    trace = partial(trace_once, call, examples, hoist=numbers_may_change())
    traced, calls = memory.watched(trace, checks=False)
    if not (passed := _passed((frozenset(calls.code), traced.graph.fingerprint))):
        memory.undo(calls.changes)
        with silenced():
            traced, calls = memory.watched(trace, checks=True)
        passed.add("values")
    cause = ""
    if _writes_for_later(traced.graph, calls):
        cause = "The function stores a result in an array that it captures."
    elif memory.remembers([(trace, calls)]) is not False:
        cause = "The function changes what it reads next time, such as a global or an attribute."
    if cause:
        memory.undo(calls.changes)
        raise Unrepeatable(cause, _THROUGH_RESULTS, defined_at(f).strip() if callable(f) else "")
    for state, _ in reversed(calls.changes):
        state.restore_tracers()  # scratch buffers, which now hold this trace's variables
    return traced


def _staged(value: Value) -> Value:
    """`value` below any tapes of the body's own."""
    return _staged(value.value) if type(value) is Var and value.value is not None else value


def _writes_for_later(graph: Graph, calls: Calls) -> bool:
    """Whether a buffer is left with contents that the body never reads, and so is no scratch."""
    own = [x for x in map(_staged, calls.written) if type(x) is Var]
    stages = {x.trace for x in own if not x.trace.active}
    operands = [x for stage in stages for op in stage.ops for x in op.args] + graph.outputs
    read = {x for x in operands if type(x) is Var}
    return any(x.trace in stages and x not in read for x in own)


def traced_or_called(given: Tree, run: Callable[[], Tree], call: Callable[[], Tree]) -> Tree:
    """The result of `run`, or if that is `UNTRACED` of `call`.

    Like a solve, `run` is not repeated when the function around it is checked against plain Python.
    """
    result = solved(given, run)
    return call() if result is UNTRACED else result


def compiled_or_looped(given: Tree, trace: Callable[[], Launch], loop: Callable[[], Tree]) -> Tree:
    """The result of what `trace` prepares; or if that fails, with a warning that of the `loop`."""

    def build() -> Launch:
        try:
            return trace()
        except TraceError as error:
            if current().staging or isinstance(error, NeedsValues):
                raise
            raise NeedsValues(error.cause, error.remedy, error.line) from error

    def delivered(result: Tree) -> Tree:
        return export(result, on_device(pack(result)[0]) or any_on_gpu(given))

    @again_after_new_paths
    def run() -> Tree:
        if current().provenance is not None:
            return UNTRACED
        launch = built_or_eager(build, lambda _: UNTRACED, strict=current().staging)
        return delivered(launch(Backend(strict=False)))

    return traced_or_called(given, run, lambda: delivered(loop()))


def adapted(f: Callable[..., Tree]) -> Callable[..., Tree]:
    """`f` for tracers. If it is called rather than traced, what it stores reaches its caller."""

    def call(*args: Tree, **options: Tree) -> Tree:
        caller = current_session()
        if caller is None or caller.trace is not current() or caller.level is Level.THOROUGH:
            return adapt(f)(*args, **options)
        undone, result = caller.undone, adapt(f)(*args, **options)
        if caller.undone > undone:  # the caller will try again, with arrays that are tracers
            raise TraceError("A traced value is stored in a plain array.", _THROUGH_RESULTS)
        return result

    return call


def for_python(tree: T) -> T:
    """Copies of tracers, as a body that runs eagerly gets them: plain arrays where that can be."""

    def plain(x: Tracer) -> object:
        if current() is not ROOT or is_device_array(x.parts[0]):
            return x.__copy__()
        return x.known().item() if x.weak and not x.shape else export(x)

    return _on_tracers(plain, tree)


def stacked(results: Sequence[T], what: str) -> T:
    """One tree with a row for each of the `results`."""
    remedy = "Return the same structure and shapes every time."
    like = as_tracers(results[0])
    rows = [widened(like, result, what, remedy)[1] for result in results]
    return trees.map_leaves(lambda *x: np.stack(x) if type(x[0]) is Tracer else x[0], *rows)
