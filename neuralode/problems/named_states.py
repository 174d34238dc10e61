"""A named tuple as `u0` is one array, like any tuple that stacks, unless `f` reads its fields."""

from typing import Any, TypeVar

from neuralode.problems.definitions import EnsembleProblem, ODEProblem
from neuralode.problems.tree_states import structure_of
from neuralode.problems.values import as_state
from neuralode.tracing import trees
from neuralode.tracing.adapting.functions import adapt
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack
from neuralode.tracing.tracer import Tracer, lift

P = TypeVar("P", ODEProblem, EnsembleProblem)


def _without_names(x: Any) -> Any:
    return tuple(map(_without_names, x)) if isinstance(x, (list, tuple)) else x


def _is_named_but_stacks(state: trees.Tree) -> bool:
    return structure_of(state) is not None and structure_of(_without_names(state)) is None


def _reads_fields(problem: ODEProblem, p: trees.Tree) -> bool:
    """Whether `f` fails for want of an attribute when the state is an array."""
    values, layout = pack((as_state(_without_names(problem.u0), "u0"), lift(0.0)))

    def slope(u: Tracer, t: Tracer) -> None:
        adapt(problem.f)(u, p, t)

    try:
        with silenced():
            trace_function(slope, layout, list(map(type_of, values)))
    except Exception as error:  # any other will come again in the solve
        return isinstance(error, AttributeError)
    return False


def with_settled_names(problem: P) -> P:
    """`problem`, with plain tuples for the named ones that are to be arrays."""
    if isinstance(problem, ODEProblem):
        if not _is_named_but_stacks(problem.u0) or _reads_fields(problem, problem.p):
            return problem
        return problem.remake(u0=_without_names(problem.u0))
    shared = problem.problem
    if _is_named_but_stacks(shared.u0):
        p = shared.p
        if problem.p is not None:
            own = trees.map_leaves(lambda x: lift(x)[0], problem.p)
            p = p | own if isinstance(p, dict) and isinstance(own, dict) else own
        if not _reads_fields(shared, p):
            shared = shared.remake(u0=_without_names(shared.u0))
    is_array = structure_of(shared.u0) is None and _is_named_but_stacks(problem.u0)
    return problem.remake(problem=shared, u0=_without_names(problem.u0) if is_array else problem.u0)
