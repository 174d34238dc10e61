"""A named tuple as `u0` is one array, like any tuple that stacks, unless its fields are read."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from neuralode.problems.definitions import (
    DDEProblem,
    EnsembleProblem,
    Event,
    ODEProblem,
    Problem,
    SDEProblem,
    TimedEvent,
)
from neuralode.problems.tree_states import structure_of
from neuralode.problems.values import as_state, numbers
from neuralode.tracing import trees
from neuralode.tracing.adapting.functions import adapt
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack
from neuralode.tracing.tracer import Tracer, lift

P = TypeVar("P", ODEProblem, SDEProblem, DDEProblem, Problem, EnsembleProblem)
_Events = Sequence[Event | TimedEvent]


def _without_names(x: Any) -> Any:
    return tuple(map(_without_names, x)) if isinstance(x, (list, tuple)) else x


def _is_named_but_stacks(state: trees.Tree) -> bool:
    return structure_of(state) is not None and structure_of(_without_names(state)) is None


def _reads_fields(problem: Problem, p: trees.Tree, events: _Events) -> bool:
    """Whether `f` or an event does. A delay equation is taken to."""
    if isinstance(problem, DDEProblem):
        return True
    calls: list[tuple[Any, ...]] = [(problem.f,)]
    for event in events:
        if isinstance(event, Event):
            calls += [(event.condition,), (event.affect,)]
        elif event.values is None:
            calls.append((event.affect,))
        else:
            axes = numbers(event.times, "An event's times").ndim
            row = numbers(event.values, "An event's values").shape[axes:]
            calls.append((event.affect, lift(np.ones(row))))
    return any(f and _misses_a_name(f, problem.u0, p, *more) for f, *more in calls)


def _misses_a_name(f: Callable[..., object], u0: trees.Tree, p: trees.Tree, *more: object) -> bool:
    """Whether `f` fails for want of an attribute when the state is an array."""
    values, layout = pack((as_state(_without_names(u0), "u0"), lift(0.0)))

    def slope(u: Tracer, t: Tracer) -> None:
        adapt(f)(u, p, t, *more)

    try:
        with silenced():
            trace_function(slope, layout, list(map(type_of, values)))
    except Exception as error:  # any other will come again in the solve
        return isinstance(error, AttributeError)
    return False


def with_settled_names(problem: P, events: _Events = ()) -> P:
    """`problem`, with plain tuples for the named ones that are to be arrays."""
    if not isinstance(problem, EnsembleProblem):
        if not _is_named_but_stacks(problem.u0) or _reads_fields(problem, problem.p, events):
            return problem
        return problem.remake(u0=_without_names(problem.u0))
    shared = problem.problem
    if _is_named_but_stacks(shared.u0):
        p = shared.p
        if problem.p is not None:
            own = trees.map_leaves(lambda x: lift(x)[0], problem.p)
            p = p | own if isinstance(p, dict) and isinstance(own, dict) else own
        if not _reads_fields(shared, p, events):
            shared = shared.remake(u0=_without_names(shared.u0))
    is_array = structure_of(shared.u0) is None and _is_named_but_stacks(problem.u0)
    return problem.remake(problem=shared, u0=_without_names(problem.u0) if is_array else problem.u0)
