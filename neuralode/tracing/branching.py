"""Python `if`s on traced values: the function runs once for each outcome, and results merge."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.errors import NeedsValues, TraceError
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.ir import Graph, Type, Value
from neuralode.tracing.packing import Layout, is_numeric, pack, unpack
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import Stage, current

MAX_PATHS = 128


class Traced(NamedTuple):
    """A user's function as a graph, which takes `captured` and then the packed arguments."""

    graph: Graph
    captured: list[Value]
    result: Layout


def trace_function(
    function: Callable[..., Any], layout: Layout, types: Sequence[Type], hoist: bool = False
) -> Traced:
    """Record `function(*arguments)`, where `layout` and `types` describe the tuple of arguments.

    A function that only wraps the user's must `adapt` theirs itself.
    """
    function = adapt(function)
    with Stage(hoist) as trace:
        inputs = [trace.new_input(t) for t in types]
        values, result = pack(_explore(trace, lambda: function(*unpack(layout, inputs))))
        return Traced(*trace.finish(values), result)


def _explore(trace: Stage, run: Callable[[], trees.Tree]) -> trees.Tree:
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


def _merge(condition: Tracer, chosen: trees.Tree, other: trees.Tree, line: str) -> trees.Tree:
    def merge_leaf(a: Any, b: Any) -> Any:
        if is_numeric(a) and lift(a).shape == lift(b).shape:
            return np.where(condition, a, b)
        if not is_numeric(a) and a == b:
            return a
        raise ValueError

    try:
        return trees.map_leaves(merge_leaf, chosen, other)
    except (ValueError, TypeError):
        raise NeedsValues(
            "The outcomes of a Python `if` on a traced value return different shapes.",
            "Return the same shapes from every branch.",
            line,
        ) from None


def path_condition() -> Any:
    """Whether the outcomes assumed so far on this run really hold."""
    holds: Any = True
    trace = current()
    while trace.active:
        for condition, answer in trace.decisions if isinstance(trace, Stage) else ():
            holds = holds & (Tracer(condition) if answer else ~Tracer(condition))
        trace = trace.parent
    return holds
