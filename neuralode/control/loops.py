"""`scan` and `while_loop`, whose bodies are compiled once however often they run."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from neuralode.autodiff.loops import Scan, WhileLoop, moving_inputs
from neuralode.autodiff.tape import Tape, is_on_a_tape
from neuralode.control import bodies
from neuralode.control.bodies import Launch, as_tracers, for_python
from neuralode.control.branches import as_flag
from neuralode.errors import NeedsValues
from neuralode.tracing import trees
from neuralode.tracing.branching import Traced, path_condition
from neuralode.tracing.ir import BOOL, Type, Value
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.primitives.custom import Runner
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current, interpret, stage_closed
from neuralode.tracing.trees import Tree
from neuralode.work import count_eager_turn

_Step = Callable[[Tree, Tree], tuple[Tree, Tree]]
_PAIR = trees.flatten((0, 0))[1]
_ROWS = "A list is a tree, so make one array of it. Let f capture what every turn shares."


def _widened(carry: Tree, new: Tree) -> tuple[Tree, Tree]:
    remedy = "It must keep its structure and shapes: start with zeros like what the body returns."
    return bodies.widened(carry, new, "The carry", remedy)


def _trace_step(step: _Step, carry: Tree, x: Tree, f: object) -> tuple[Tree, Traced]:
    """The first carry in the dtypes that the loop leads to, and the step, which keeps those."""
    while True:
        traced = bodies.trace_body(step, (carry, x), f)
        wider = _widened(carry, trees.leaves_like(_PAIR, bodies.blank_result(traced))[0])[0]
        if bodies.kinds(wider) == bodies.kinds(carry):
            break
        carry = wider

    def conformed(result: Tree) -> Tree:
        new, y = trees.leaves_like(_PAIR, result)
        return _widened(bodies.blanks(carry), new)[1], y

    traced = bodies.with_result(traced, conformed)
    if (watched := _as_watched(carry, x, traced)) is not None:
        traced = bodies.with_result(bodies.trace_body(step, (watched, x), f), conformed)
    return carry, traced


def _as_watched(carry: Tree, x: Tree, traced: Traced) -> Tree:
    """The carry with what gains a derivative in later turns on a tape, or `None` if nothing does.

    A solve has to know beforehand whether its times have derivatives.
    """
    tape, (values, layout), fixed = current(), pack(carry), len(traced.captured)
    while tape is not ROOT and not isinstance(tape, Tape):
        tape = tape.parent
    if not isinstance(tape, Tape) or not any(op.primitive.multiple for op in traced.graph.ops):
        return None
    active = tuple(map(is_on_a_tape, [*traced.captured, *values, *pack(x)[0]]))
    moving = moving_inputs(traced.graph, active, fixed, len(values))
    if moving == active:
        return None
    return unpack(layout, [tape.watch_value(v) if m else v for v, m in zip(values, moving[fixed:])])


def _length(xs: Tree, length: object) -> int:
    rows = bodies.common_length(bodies.named_leaves(xs, "xs"), _ROWS)
    if type(length) is Tracer:
        if length.known() is None:
            raise NeedsValues(
                "The length of a scan is traced, but fixes the shape of its results.",
                "Use while_loop, or let the function capture the length.",
            )
        length = length.known().item()
    if length is None:
        if rows is None:
            raise ValueError("scan needs arrays in xs, or length=, to know how many turns to take.")
        return rows
    if not isinstance(length, Integral) or length < 0:
        raise ValueError(f"length must be an integer that is not negative, not {length!r}.")
    if rows not in (None, length):
        raise ValueError(f"length is {length}, but xs has {rows} rows. Leave length out.")
    return int(length)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Tree,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Repeat `carry, y = f(carry, x)` for each row `x` of `xs`: the last carry and the stacked `y`.

    The carry starts as `init`, and keeps its structure and shapes. All of these are trees. Without
    `xs`, give a `length`. With `reverse` the last row comes first, and each `y` stays in the place
    of its `x`. `f` is compiled once, whatever the number of rows.
    """
    bodies.require_function("scan's f", f)
    first, rows = as_tracers((init, bodies.as_rows(xs)))
    count = _length(rows, length)

    def step(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        result = bodies.adapted(f)(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                "scan's f must return a pair, (carry, y). With nothing to stack, return "
                "(carry, None)."
            )
        return result[0], result[1]

    def trace() -> Launch:
        carry, traced = _trace_step(step, first, bodies.first_rows(rows), f)
        values, fixed = pack(carry)[0], traced.captured
        args = [Tracer(x) for x in (*fixed, *values, *pack(rows)[0])]

        def launch(runner: Runner) -> Tree:
            rule = Scan(traced.graph, len(fixed), len(values), runner, count, bool(reverse))
            return unpack(traced.result, [x.value for x in rule(*args)])

        return launch

    def loop() -> Tree:
        if not count:
            raise ValueError("A scan of no rows takes the shapes of its results from tracing f.")
        carry, ys, order = first, [], -1 if reverse else 1
        for k in range(count)[::order]:
            count_eager_turn()
            new, y = step(*for_python((carry, bodies.rows_at(rows, k))))
            carry = _widened(carry, new)[1]
            ys.append(as_tracers(y))
        return carry, bodies.stacked(ys[::order], "y")

    last, ys = trees.leaves_like(_PAIR, bodies.compiled_or_looped((init, xs), trace, loop))
    return last, ys


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Tree) -> Any:
    """Replace the carry, a tree that starts as `init`, by `body(carry)` while `cond(carry)` holds.

    The carry keeps its structure and shapes. Derivatives are those of the turns that were taken,
    however many: reverse mode stores the carry of each.
    """
    bodies.require_function("while_loop's cond", cond)
    bodies.require_function("while_loop's body", body)
    first = as_tracers(init)

    def test(carry: Tree) -> Tracer:
        result = bodies.adapted(cond)(carry)
        flag = as_flag(result, "The result of while_loop's cond")
        if (dtype := lift(result).dtype) != BOOL:
            raise TypeError(
                f"while_loop's cond must return a boolean, not {dtype}. Compare it, and write "
                "`not` for `~`, which makes an integer of a test of Python's own numbers."
            )
        return flag

    def trace() -> Launch:
        carry, step = _trace_step(lambda c, _: (bodies.adapted(body)(c), None), first, None, body)
        tested = bodies.trace_body(test, [carry], cond)
        fixed, (values, layout) = [*step.captured, *tested.captured], pack(carry)
        cut = len(step.captured)

        def turn(*args: Value) -> list[Value]:
            new = interpret(step.graph, [*args[:cut], *args[len(fixed) + 1 :]])
            return [*interpret(tested.graph, [*args[cut : len(fixed)], *new]), *new]

        types = [Type(x.shape, x.dtype) for x in (*fixed, *values)]
        graph = stage_closed(turn, [*types[: len(fixed)], Type((), BOOL), *types[len(fixed) :]])

        def launch(runner: Runner) -> Tree:
            # Both outcomes of a Python `if` are computed, and on the wrong one it might not end.
            flag = Tracer(*interpret(tested.graph, [*tested.captured, *values])) & path_condition()
            rule = WhileLoop(graph, len(fixed), 1 + len(values), runner)
            results = rule(*map(Tracer, fixed), flag, *map(Tracer, values))
            return unpack(layout, [x.value for x in results[1:]])

        return launch

    def loop() -> Tree:
        carry = first
        while test(for_python(carry)):
            count_eager_turn()
            carry = _widened(carry, bodies.adapted(body)(for_python(carry)))[1]
        return carry

    return bodies.compiled_or_looped(init, trace, loop)
