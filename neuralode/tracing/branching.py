"""Python `if`s on traced values: the function runs once for each outcome, and results merge."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from neuralode.errors import NeedsValues, TraceError
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.decisions import Explorer, explorers
from neuralode.tracing.ir import Graph, Type, Value
from neuralode.tracing.packing import Layout, is_numeric, pack, unpack
from neuralode.tracing.tracer import Tracer, lift

MAX_PATHS = 128


class Traced(NamedTuple):
    """A user's function as a graph, which takes `captured` and then the packed arguments."""

    graph: Graph
    captured: list[Value]
    result: Layout


def trace_function(
    function: Callable[..., trees.Tree],
    layout: Layout,
    types: Sequence[Type],
    hoist: bool = False,
    examples: Sequence[Value] = (),
) -> Traced:
    """Record `function(*arguments)`, where `layout` and `types` describe the tuple of arguments.

    A function that only wraps the user's must `adapt` theirs itself. If that is compared with
    plain Python, it is at the `examples` of the arguments.
    """
    function = adapt(function)
    with Explorer(hoist) as trace:
        inputs = [trace.new_input(t) for t in types]
        trace.origins.update(zip(inputs, examples))
        values, result = pack(_explore(trace, lambda: function(*unpack(layout, inputs))))
        return Traced(*trace.finish(values), result)


def _explore(trace: Explorer, run: Callable[[], trees.Tree]) -> trees.Tree:
    paths = 0

    def follow(script: list[bool]) -> trees.Tree:
        nonlocal paths
        paths += 1
        trace.restart(script)
        try:
            # Copied now, since the next run may overwrite a buffer that this one returned.
            values, layout = pack(run())
        except TraceError:
            raise
        except Exception as error:
            if not trace.decisions:
                raise
            raise NeedsValues(
                f"One outcome of a Python `if` on a traced value raises {error!r}.",
                "Check the values outside the traced function.",
                trace.decision_line,
            ) from error
        result, decisions = unpack(layout, values), trace.decisions
        if len(decisions) < len(script):
            raise NeedsValues(
                "A function with a Python `if` on a traced value took another way when run again.",
                "Keep counters and random numbers out of its control flow, or use np.where.",
                trace.decision_line,
            )
        for position in reversed(range(len(script), len(decisions))):
            if paths >= MAX_PATHS:
                raise NeedsValues(
                    f"Python `if`s on traced values give more than {MAX_PATHS} paths.",
                    "Use np.where, np.minimum or np.maximum.",
                    trace.decision_line,
                )
            other = follow([answer for _, answer in decisions[:position]] + [False])
            result = _merge(Tracer(decisions[position][0]), result, other, trace.decision_line)
        return result

    return follow([])


def _is_sequence(tree: trees.Tree) -> TypeGuard[list[object] | tuple[object, ...]]:
    return type(tree) in (list, tuple)


def _merge(condition: Tracer, chosen: trees.Tree, other: trees.Tree, line: str) -> trees.Tree:
    def merge(a: trees.Tree, b: trees.Tree) -> trees.Tree:
        if _is_sequence(a) and _is_sequence(b):
            return type(a)([merge(*pair) for pair in zip(a, b, strict=True)])
        if is_numeric(a) or is_numeric(b):  # one branch may give a list, and the other an array
            if lift(a).shape != lift(b).shape:
                raise ValueError
            return np.where(condition, lift(a), lift(b))
        structure = trees.flatten(a)[1]
        if trees.paths(structure) != trees.paths(trees.flatten(b)[1]):
            raise ValueError
        if (structure is None or a is None or b is None) and a != b:
            raise ValueError
        return a if structure is None else trees.map_leaves(merge, a, b)

    try:
        return merge(chosen, other)
    except (ValueError, TypeError):
        raise NeedsValues(
            "The outcomes of a Python `if` on a traced value return different shapes.",
            "Return the same shapes from every branch.",
            line,
        ) from None


def path_condition() -> Tracer | bool:
    """Whether the outcomes assumed so far on this run really hold."""
    holds: Tracer | bool = True
    for trace in explorers():
        for condition, answer in trace.decisions:
            holds = holds & (Tracer(condition) if answer else ~Tracer(condition))
    return holds
