"""`custom_vjp`: a function with the user's own reverse rule, from which forward mode follows."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuralode.autodiff.forward import Mask, is_float
from neuralode.autodiff.rules import Derivative
from neuralode.autodiff.tape import Tape, seeded
from neuralode.errors import NeedsValues, TraceError
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.states import MANY, State
from neuralode.tracing.branching import Traced, trace_function
from neuralode.tracing.ir import FLOAT32, FLOAT64, Type, Value, Var, type_of
from neuralode.tracing.packing import Layout, export, on_device, pack, unpack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current, escaped, interpret, running_in
from neuralode.tracing.trees import Tree

Function = Callable[..., Tree]

# A rule usually calls its own function, whose rule would be traced in turn, without end.
MAX_STAGED_ORDER = 2
_serial_numbers = itertools.count()


def _tracers(values: Sequence[Value]) -> list[Tracer]:
    return [Tracer(value) for value in values]


def _values(tracers: Sequence[Tracer]) -> list[Value]:
    return [x.value for x in tracers]


def _zeros(types: Sequence[Value | Type | Tracer]) -> list[Tracer]:
    return [Tracer(arrays.full(t.shape, 0, t.dtype)) for t in types]


def _captures_error() -> TraceError:
    return TraceError(
        "A custom_vjp function, or its rule, captures a value that is being differentiated.",
        "Pass that value as an argument, and return its cotangent from the backward rule.",
    )


def _pair(result: object) -> tuple[Tree, Tree]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError("The forward rule of a custom_vjp must return a pair: (value, residuals).")
    return result[0], result[1]


def _matched(arguments: tuple[Tree, ...], cotangents: object) -> list[Derivative]:
    """What a backward rule returned, as a value or `None` for each value of the arguments."""
    if not isinstance(cotangents, (tuple, list)) or len(cotangents) != len(arguments):
        raise TypeError(
            "The backward rule of a custom_vjp must return a tuple with a cotangent for each "
            f"argument, here {len(arguments)}."
        )
    return seeded(arguments, cotangents)[1]


class _UsersRule(Rule):
    """What the eager and the staged rule share: forward mode, as the transpose of `backward`."""

    name = "a custom_vjp function"

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        active = tuple(t is not None for t in tangents)
        results, residuals = self.forward(active, *args)
        with Tape() as tape:
            seeds = tape.watch(_zeros(results))
            pulled = self.backward(active, residuals, seeds)
        return [*tape.pull(pulled, list(tangents), seeds)]


class _EagerRule(_UsersRule):
    """Calls the user's functions with plain arrays, unless a derivative has to follow them."""

    eager = True

    def __init__(self, functions: Sequence[Function], layout: Layout, like: list[Value]) -> None:
        self.key = next(_serial_numbers)
        self.function, self.forward_rule, self.backward_rule = functions
        self.layout, self.like = layout, _values(_zeros(like))
        self.gpu = on_device(like)
        dtypes = [x.dtype for x in pack(_strong_leaves(unpack(layout, like)))[0]]
        self.single = FLOAT32 in dtypes and FLOAT64 not in dtypes
        self.state = State(Reach())
        self.result: Any = None  # the layout and the types of the result, once it is known

    def _call(self, function: Function, *arguments: Tree) -> Tree:
        values, layout = pack(arguments)
        if Var in map(type, values):
            return function(*unpack(layout, values))
        with running_in(ROOT):
            try:
                if self.gpu:  # tracers let device arrays mix with the function's host constants
                    try:
                        return function(*unpack(layout, values))
                    except TraceError:
                        pass
                return function(*export(unpack(layout, values), self.gpu))
            except TraceError as error:
                if error.cause == escaped().cause:
                    raise _captures_error() from None
                raise

    def _results(self, output: Tree, args: Sequence[Tracer]) -> list[Tracer]:
        values, layout = pack(output)
        if Var in map(type, values) and all(x.is_constant for x in args):
            raise _captures_error()
        results = _tracers(values)
        if self.single:
            results = [x.astype(FLOAT32) if is_float(x) else x for x in results]
        self.result = layout, [type_of(x.value) for x in results]
        return results

    def primal(self, *args: Tracer) -> list[Tracer]:
        return self._results(self._call(self.function, *unpack(self.layout, _values(args))), args)

    def forward(
        self, active: Mask | None, *args: Tracer
    ) -> tuple[list[Tracer], tuple[Layout, list[Value]]]:
        output, kept = _pair(self._call(self.forward_rule, *unpack(self.layout, _values(args))))
        values, layout = pack(kept)
        return self._results(output, args), (layout, values)

    def backward(
        self,
        active: Mask | None,
        residuals: tuple[Layout, list[Value]],
        cotangents: Sequence[Tracer | None],
    ) -> list[Tracer | None]:
        layout, types = self.result
        seeds = [zero if x is None else x for x, zero in zip(cotangents, _zeros(types))]
        with self.state.reinstated():
            found = self._call(
                self.backward_rule, unpack(*residuals), unpack(layout, _values(seeds))
            )
        matched = _matched(unpack(self.layout, self.like), found)
        return [x if x is None else Tracer(x) for x in matched]

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        try:
            return super().tangent(args, tangents)
        except TraceError:
            return self._tangent_by_rows(args, tangents)

    def _tangent_by_rows(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        """For a backward rule that cannot be traced: one call for each element of the result."""
        results, residuals = self.forward(None, *args)

        def element(position: int, index: int) -> Tracer:
            seeds, x = _zeros(results), results[position]
            seeds[position] = lift(np.arange(x.size).reshape(x.shape) == index).astype(x.dtype)
            pairs = zip(self.backward(None, residuals, seeds), tangents)
            terms = [(row * t).sum() for row, t in pairs if row is not None and t is not None]
            return lift(sum(terms)).astype(x.dtype)

        return [
            lift([element(k, i) for i in range(x.size)]).reshape(x.shape) if is_float(x) else None
            for k, x in enumerate(results)
        ]


def _strong_leaves(tree: Tree) -> list[Tracer]:
    return [x for x in trees.leaves(tree) if type(x) is Tracer and not x.weak]


class _StagedRule(_UsersRule):
    """The user's functions as graphs. Its arguments are theirs, then what each graph captures."""

    may_jump = True

    def __init__(self, count: int, traced: Sequence[Traced]) -> None:
        self.count = count
        self.graphs = [t.graph for t in traced]
        self.cuts = list(itertools.accumulate([len(t.captured) for t in traced], initial=count))
        self.key = (count, *self.graphs)

    def _run(self, which: int, args: Sequence[Tracer], inputs: Sequence[Tracer]) -> list[Tracer]:
        captured = args[self.cuts[which] : self.cuts[which + 1]]
        return _tracers(interpret(self.graphs[which], _values([*captured, *inputs])))

    def primal(self, *args: Tracer) -> list[Tracer]:
        return self._run(0, args, args[: self.count])

    def forward(self, active: Mask, *args: Tracer) -> tuple[list[Tracer], Tree]:
        if any(active[self.count :]):
            raise _captures_error()
        if len(self.graphs) == 1:
            raise NeedsValues(
                f"A custom_vjp is compiled for derivatives up to order {MAX_STAGED_ORDER}.",
                "Take higher derivatives outside jit.",
            )
        both, split = self._run(1, args, args[: self.count]), len(self.graphs[0].outputs)
        return both[:split], (args, both[split:])

    def backward(
        self,
        active: Mask,
        residuals: tuple[Sequence[Tracer], list[Tracer]],
        cotangents: Sequence[Tracer | None],
    ) -> list[Tracer | None]:
        args, kept = residuals
        zeros = _zeros(self.graphs[0].output_types)
        seeds = [zero if x is None else x for x, zero in zip(cotangents, zeros)]
        return [*self._run(2, args, [*seeds, *kept]), *[None] * (len(args) - self.count)]


def _trace_rules(
    functions: Sequence[Function], layout: Layout, types: list[Type], primal: Traced
) -> list[Traced]:
    _, forward_rule, backward_rule = functions
    result_types = primal.graph.output_types

    def forward(*arguments: Tree) -> Tree:
        output, kept = _pair(forward_rule(*arguments))
        values = pack(output)[0]
        if [x.shape for x in values] != [t.shape for t in result_types]:
            raise TypeError("A custom_vjp's forward rule must return what the function returns.")
        cast = [Tracer(x).astype(t.dtype).value for x, t in zip(values, result_types)]
        return unpack(primal.result, cast), kept

    def backward(output: Tree, kept: Tree) -> list[Tracer]:
        zeros = _values(_zeros(types))
        matched = _matched(unpack(layout, zeros), backward_rule(kept, output))
        return _tracers([zero if x is None else x for x, zero in zip(matched, zeros)])

    there = trace_function(forward, layout, types, hoist=True)
    return [there, trace_function(backward, there.result, there.graph.output_types, hoist=True)]


class custom_vjp:
    """Give `function` its own reverse rule, with `defvjp`.

    The function and its rules may be untraceable, such as calls into SciPy: they then get plain
    arrays, and whatever calls them runs eagerly. The arguments at `nondiff_argnums` may be
    anything but traced arrays, and are passed first to the backward rule.
    """

    def __init__(self, function: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, function)
        self._function, self._static = function, sorted(nondiff_argnums)
        self._rules: tuple[Function, ...] = ()
        self._tracing: dict[int, int] = {}  # for each thread, how many of our rules it is inside

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` gives `(value, residuals)`, and `bwd(residuals, cotangent)` a tuple with
        a cotangent, or `None` for zero, for each argument."""
        self._rules = fwd, bwd

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if current() is ROOT and Tracer not in map(type, trees.leaves((args, kwargs))):
            return self._function(*args, **kwargs)
        if not self._rules:
            raise TypeError("This custom_vjp function has no rules yet. Call its defvjp(fwd, bwd).")
        if kwargs:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"A custom_vjp cannot take the keyword-only {list(bound.kwargs)}.")
            args = bound.args
        functions = self._with_static(args)
        values, layout = pack(tuple(x for k, x in enumerate(args) if k not in self._static))
        if current().staging:
            return self._staged(functions, values, layout)
        rule = _EagerRule(functions, layout, values)
        results = rule(*_tracers(values))
        rule.state = State(Reach(self._rules[1]), MANY)  # the backward rule means what it does now
        return unpack(rule.result[0], _values(results))

    def _with_static(self, args: Sequence[object]) -> list[Function]:
        """The function and both rules, without the arguments at `nondiff_argnums`."""

        def merged(function: Function, *dynamic: object) -> Tree:
            supply = iter(dynamic)
            return function(*[x if k in self._static else next(supply) for k, x in enumerate(args)])

        function, fwd, bwd = map(adapt, (self._function, *self._rules))
        static = [args[k] for k in self._static]
        return [
            functools.partial(merged, function),
            functools.partial(merged, fwd),
            lambda *rest: bwd(*static, *rest),
        ]

    def _staged(self, functions: list[Function], values: list[Value], layout: Layout) -> Tree:
        types, thread = [type_of(x) for x in values], threading.get_ident()
        depth = self._tracing.get(thread, 0)
        self._tracing[thread] = depth + 1
        try:
            traced = [trace_function(functions[0], layout, types, hoist=True)]
            if depth < MAX_STAGED_ORDER:
                traced += _trace_rules(functions, layout, types, traced[0])
        except NeedsValues:
            raise
        except Exception as error:  # if it is the user's mistake, the eager run will show it
            raise NeedsValues(
                getattr(error, "cause", None) or f"Tracing a custom_vjp raised {error!r}.",
                "A custom_vjp that cannot be traced runs eagerly, as does what calls it.",
                getattr(error, "line", None),
            ) from error
        finally:
            self._tracing[thread] = depth
        captured = [value for t in traced for value in t.captured]
        results = _StagedRule(len(values), traced)(*_tracers([*values, *captured]))
        return unpack(traced[0].result, _values(results))
