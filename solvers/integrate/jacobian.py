"""The Jacobian of a vector field, in the storage of a structure."""

from collections.abc import Sequence
from typing import Any

from neuralode.autodiff.tape import Tape
from neuralode.linalg.factored import finite_part
from neuralode.linalg.interface import Structure
from neuralode.solvers.interface import VectorField
from neuralode.tracing.ir import Graph, Primitive, Value
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.refs import NEW_REF
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import (
    Trace,
    bind_in,
    current,
    interpret,
    stage,
)


def _can_be_taped(graph: Graph) -> bool:
    """The reverse sweep of a loop has refs and bare loops, which only forward mode can follow."""
    return not any(op.primitive in (NEW_REF, control.WHILE) for op in graph.ops)


class _Inlining(Trace):
    """Opens up calls, so that a tape's tangents share one evaluation of the function."""

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        if primitive is control.CALL and _can_be_taped(params["graph"]):
            return interpret(params["graph"], args)
        return bind_in(self.parent, primitive, args, params)


def jacobian(
    structure: Structure, f: VectorField, u: Tracer, t: Tracer
) -> tuple[Tracer, Tracer | None]:
    """∂f/∂u, compressed, and ∂f/∂t as a vector, or `None` if `f` ignores the time."""
    if current().staging:  # as a function of its own, which keeps the step quick to compile
        graph, captured = stage(lambda: [x.value for x in _derivatives(structure, f, u, t)], [])
        entries, *drift = map(Tracer, control.call(graph, *captured))
    else:
        entries, *drift = _derivatives(structure, f, u, t)
    return entries, drift[0] if drift else None


def _derivatives(structure: Structure, f: VectorField, u: Tracer, t: Tracer) -> list[Tracer]:
    with Tape(reverse=False) as tape, _Inlining():
        state, time = tape.watch(u), tape.watch(t) if f.timed else t
        slope = f(state, time)

    def seed(chosen: Operand) -> Tracer:
        return lift(chosen).astype(u.dtype).reshape(u.shape)

    entries = structure.assemble(
        lambda columns: tape.push(state, seed(columns), slope).reshape(-1),
        lambda rows: tape.pull(slope, seed(rows), state).reshape(-1),
    )
    drift = [tape.push(time, 1.0, slope).reshape(-1)] if f.timed else []
    # An infinite slope, as of √u at 0, would freeze the state unnoticed. Zero only costs steps.
    return list(map(finite_part, [entries, *drift]))
