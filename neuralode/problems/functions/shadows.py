"""An eager `f` with switches. It is also traced, since only a graph can be held on one branch."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from neuralode.problems.functions.traced import (
    FunctionSpec,
    Prepared,
    require_no_memory,
    trace_either_way,
)
from neuralode.solvers.integrate.system import Guard, UserFunction
from neuralode.solvers.switches.holding import Switches, applied, reading_graph
from neuralode.tracing import memory, tnp
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.ir import Graph
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current, running_in


class Shadowed(NamedTuple):
    """Its theta is the graph's, and from `cut` on the function's."""

    shadow: UserFunction
    cut: int
    function: UserFunction
    timed: bool = True
    graph: None = None

    @property
    def switches(self) -> Switches | None:
        return self.shadow.switches

    @property
    def hides_jumps(self) -> bool:
        return self.shadow.hides_jumps

    @property
    def guard(self) -> Guard | None:
        return self.shadow.guard

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        return self.function(theta[self.cut :], u, t)

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        """The user's own code runs too wherever it takes the held branch, for what it prints."""
        assert self.switches is not None
        with running_in(ROOT):
            *theta, u, t, own = (Tracer(x.known()) for x in (*args, modes[0]))
            sides = applied(reading_graph(self.switches, None), *theta[: self.cut], u, t, own)[0]
            if not tnp.any(abs(sides - own) > 0):
                self(theta, u, t)
        return applied(graph, *args[: self.cut], *args[-2:], *modes)[0]


def shadow_of(spec: FunctionSpec, t0: Tracer) -> tuple[Prepared | None, bool]:
    """The traced function, if it has switches to hold; and else whether it may jump unseen."""
    with suppress(Exception), silenced():
        traced = _unnoticed(spec, t0, checks=False).function
        # Each new path restarts the solve, which is worth it for a derivative or a pulse.
        is_wanted = current() is not ROOT or traced.guard is None
        if traced.switches is None or not (is_wanted or traced.switches.timed):
            return None, traced.hides_jumps or traced.guard is not None
        return _unnoticed(spec, t0, checks=True), False
    return None, True


def _unnoticed(spec: FunctionSpec, t0: Tracer, checks: bool) -> Prepared:
    """The function traced, with whatever that changed put back."""
    found = trace_either_way(spec, t0, checks)
    assert found.tracing is not None
    try:
        require_no_memory([found] * checks)
    finally:
        memory.undo(found.tracing.calls.changes)
    return found
