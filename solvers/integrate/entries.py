"""What a solve leaves for a later pass: an entry for each accepted step and each firing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.events import NO_EVENT, Firing, Jump, echoed, moving_jump
from neuralode.solvers.integrate.selecting import switch
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.interface import Pass
from neuralode.solvers.sensitivity.tangent_control import Attempt
from neuralode.solvers.switches.surfaces import crossed
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.trees import T


class Entry(NamedTuple):
    """An accepted step or a firing. Entries are numbered in the order in which they happen."""

    t: Tracer
    end: Tracer
    cut: Tracer | None  # where an event or a switch cut the step short, else `end`
    stretch: Stretch
    fresh: Tracer | None  # whether the method restarts for this step
    firing: Firing | None
    after: Stretch | None  # the stretch that follows a firing, if switches or lags may change it
    choice: Tracer | None = None  # the method's, if it makes one; 0 where `Auto` was not stiff

    @property
    def stop(self) -> Stretch:
        """Another name for `stretch`."""
        return self.stretch


def blank_entry(system: System, stretch: Stretch) -> Entry:
    """An entry with the fields that this system uses."""
    t, zero, solver = system.inputs.t0, counter(), system.solver
    return Entry(
        *(t, t, t if system.cuts_steps else None, stretch),
        lift(True) if system.restarts else None,
        Firing(zero + NO_EVENT, zero, zero) if system.has_firings else None,
        stretch if system.has_firings and (system.has_switches or system.past) else None,
        counter(solver.place or 0) if solver.chooses or solver.place is not None else None,
    )


def by_method(entry: Entry, branch: Callable[[int], T]) -> T:
    """`branch` of the place of the method that `Auto` had in use for an entry."""
    assert entry.choice is not None
    return cond(entry.choice == 0, lambda: branch(0), lambda: branch(1))


def kinds_of_firing(system: System) -> int:
    return len(system.plan.triggers) + system.plan.has_crossings + bool(system.past)


def fired_again(
    system: System, entry: Entry, kind: int, u: Tracer, defect: Tracer | None = None
) -> Jump:
    """A firing that has been recorded, and is of this `kind`."""
    firing, after = entry.firing, entry.after or entry.stretch
    assert firing is not None
    if system.past and kind == kinds_of_firing(system) - 1:
        return echoed(system, entry.stretch, after, u, entry.t)
    if kind == len(system.plan.triggers):
        return crossed(system, entry.stretch, after, firing.place, u, entry.t, defect)
    trigger = system.plan.triggers[kind]
    return moving_jump(system, trigger, u, entry.t, firing, entry.stretch, lambda _: after, defect)


def replayed(system: System, entry: Entry, u: Tracer) -> Tracer:
    """The state after a firing that has been recorded."""
    assert entry.firing is not None
    count = kinds_of_firing(system)
    return switch(entry.firing.event, lambda k: fired_again(system, entry, k, u).u, count)


class Recorder:
    """Keeps what a later pass needs. An entry's number is used again if its step is rejected."""

    wants_pieces = False
    role = Pass.ONCE  # of the loop that it records

    def of_method(self, place: int) -> "Recorder":
        """That for the entries of one of the methods of `Auto`."""
        return self

    def step(self, number: Tracer, entry: Entry, attempt: Attempt) -> None:
        """Note an attempt."""

    def piece(self, number: Tracer, piece: DenseOutput) -> None:
        """Note the interpolant of an accepted step."""

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        """Note a firing, and the state before it."""

    def defect(self, number: Tracer, defect: Tracer) -> None:
        """Note the defect before a firing."""


class Log(NamedTuple):
    """The firings of one event, padded with NaN."""

    times: Tracer
    states: Tracer
    fired: Any  # how many; `None` in a `Solution`


class Outcome(NamedTuple):
    rows: Tracer | None  # the state at each save time; None if there are none
    u: Tracer
    t: Tracer
    status: Tracer
    saved: Tracer
    naccept: Tracer
    nreject: Tracer
    nf: Tracer
    unresolved: Tracer | None  # the size of a component that is lost in atol, or zero
    crossings: Tracer | None  # of switches, as far as they have entries
    modes: Tracer | None  # `Stretch.packed` at each save time, and then at the end
    defects: Tracer | None  # likewise
    path: Tracer | None  # W at each save time, in at least one row
    logs: list[Log]

    @property
    def firings(self) -> Tracer:
        crossings = counter() if self.crossings is None else self.crossings
        return sum([log.fired for log in self.logs], crossings)
