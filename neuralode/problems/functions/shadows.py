"""An eager `f` with switches. It is also traced, since only a graph can be held on one branch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from neuralode.problems.functions.traced import (
    FunctionSpec,
    Prepared,
    name_of,
    require_no_memory,
    trace_either_way,
)
from neuralode.solvers.integrate.plan import Culprit, Guard, UserFunction
from neuralode.solvers.switches.holding import Switches, applied, reading_graph
from neuralode.tracing import memory, tnp
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.ir import Graph
from neuralode.tracing.paths import paths_of
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, running_in


class Shadowed(NamedTuple):
    """Its theta is the graph's, and from `cut` on the function's."""

    shadow: UserFunction
    cut: int
    function: UserFunction
    timed: bool = True
    graph: None = None
    on_jump: None = None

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


class Paced(Shadowed):
    """For an `f` with too many paths. Those that are known give the times of its switches, and it
    gives the values itself: no step calls it beyond such a time."""

    @property
    def switches(self) -> Switches | None:
        return self.shadow.switches and self.shadow.switches.only_timed()

    @property
    def hides_jumps(self) -> bool:
        return True

    @property
    def guard(self) -> None:
        return None

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        return self(args[:-2], *args[-2:])


class Unheld(NamedTuple):
    """What is known of an eager `f` that gets no graph."""

    hides_jumps: bool = True
    on_jump: Callable[[], None] | None = None


def shadowed(eager: Prepared, spec: FunctionSpec, t0: Tracer) -> Prepared | Unheld:
    """`eager` with its switches held, if it has any that can be, and need to be."""
    with suppress(Exception), silenced():
        traced = _unnoticed(spec, t0, checks=False).function
        paths = None if traced.guard is None else paths_of(name_of(spec))
        if traced.switches is None and paths is None:
            return Unheld(traced.hides_jumps)
        # The tests of an iteration change often and to no effect, and each new path restarts the
        # solve. So they are held only for a pulse, or once a derivative has met a jump.
        if paths is not None and not (traced.switches and traced.switches.timed):
            if paths.is_full or traced.switches is None:
                return Unheld()
            if not paths.jumps:
                return Unheld(True, paths.note_jump)
        found, kind = (
            _unnoticed(spec, t0, checks=True),
            Paced if paths and paths.is_full else Shadowed,
        )
        culprit = found.culprit and partial(_of_shadow, found.culprit, len(found.theta))
        both = kind(found.function, len(found.theta), eager.function)
        return Prepared(
            both, found.theta + eager.theta, [], None, found.lines, culprit, found.failures
        )
    return Unheld()


def _of_shadow(culprit: Culprit, cut: int, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> Tracer:
    return culprit(theta[:cut], u, t)


def _unnoticed(spec: FunctionSpec, t0: Tracer, checks: bool) -> Prepared:
    """The function traced, with whatever that changed put back."""
    found = trace_either_way(spec, t0, checks)
    assert found.tracing is not None
    try:
        require_no_memory([found] * checks)
    finally:
        memory.undo(found.tracing.calls.changes)
    return found
