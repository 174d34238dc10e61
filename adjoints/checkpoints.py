"""Recalling the states of a solve in reverse order from a fixed number of stored ones.

The times of the steps are known, so the placing is Griewank's binomial one, which repeats the
fewest steps: s checkpoints reverse C(s + r, s) steps with none computed more than r times.
"""

from typing import NamedTuple

import numpy as np

from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.entries import Entry, by_method, replayed
from neuralode.solvers.integrate.events import NO_EVENT
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Pass
from neuralode.solvers.stiff.defects import defect_at
from neuralode.solvers.summation import compensated
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, for_loop, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.trees import Tree


def stride(states: Tracer, slots: Tracer) -> Tracer:
    """How far to go before storing, to recall `states` states with `slots`, counting the first."""
    length, s = states.astype(np.float64), slots.astype(np.float64)

    def reach(r: Tracer, fewer: Tracer) -> Tracer:
        return tnp.rint(fewer * (s + r) / r)

    # `fewer` is C(s + r - 1, s): the most that one repetition fewer could reverse.
    one = lift(1.0).astype(np.float64)
    r, fewer = while_loop(lambda x: reach(*x) < length, lambda x: (x[0] + 1, reach(*x)), (one, one))
    beyond = tnp.rint(fewer * s / (s + r - 1))
    return counter(tnp.maximum(tnp.minimum(fewer, length - beyond), 1.0))


class EntryStart(NamedTuple):
    """What an entry starts from."""

    u: Tracer
    state: Tree  # the method's; None where it is to be made again from `u`
    defect: Tracer | None  # if it is a firing


_Replay = tuple[EntryStart, Tracer | None]  # and what rounding owes to its `u`


class Checkpoints:
    """A stack of entry numbers, each with the point before that entry. The first holds u0."""

    def __init__(self, system: System, entries: Stack[Entry], count: int) -> None:
        self.system, self.entries, self.count = system, entries, count
        self.systems = [system.of_method(k) for k in range(len(system.solver.methods))] or [system]
        self.methods = [own.method_at_work(Pass.AGAIN) for own in self.systems]
        last = self.systems[-1]  # of the methods of `Auto`, only the stiff one may have a history
        u0, t0, one_step = system.inputs.u0, system.inputs.t0, last.solver.one_step
        state = None if one_step else last.solver_state(system.first_stretch(), u0, t0)
        has_defects = system.has_defects and system.has_firings
        self.first = EntryStart(u0, state, tnp.zeros_like(u0) if has_defects else None)
        self.slots = Stack((counter(), self.first), count)

    def start(self) -> tuple[Tracer, EntryStart]:
        self.slots.write((counter(), self.first), counter())
        return counter(), self.first

    def recall(self, wanted: Tracer, top: Tracer) -> tuple[Tracer, EntryStart]:
        """The new top of the stack, and the point before the entry `wanted`."""
        top = tnp.where(self.slots.refs[0].read(top) > wanted, top - 1, top)

        def advance(state: tuple[Tracer, Tracer, EntryStart]) -> tuple[Tracer, Tracer, EntryStart]:
            top, at, point = state
            has_room = top + 1 < self.count
            further = tnp.where(has_room, at + stride(wanted - at + 1, self.count - top), wanted)
            owed = tnp.zeros_like(point.u) if self.system.plan.compensated else None
            point, _ = for_loop(at, further, lambda k, s: self._replay(k, *s), (point, owed))
            cond(has_room, lambda: self.slots.write((further, point), top + 1), lambda: None)
            return top + counter(has_room), further, point

        top, _, point = while_loop(lambda s: s[1] < wanted, advance, (top, *self.slots.read(top)))
        return top, point

    def _replay(self, number: Tracer, point: EntryStart, owed: Tracer | None) -> _Replay:
        entry = self.entries.read(number)
        firing = entry.firing
        if firing is None:
            return self._step(number, entry, point, owed)
        return cond(
            firing.event == NO_EVENT,
            lambda: self._step(number, entry, point, owed),
            lambda: (point._replace(u=replayed(self.system, entry, point.u)), owed),
        )

    def _step(
        self, number: Tracer, entry: Entry, point: EntryStart, owed: Tracer | None
    ) -> _Replay:
        if len(self.systems) == 1:
            return self._step_with(0, number, entry, point, owed)
        return by_method(entry, lambda place: self._step_with(place, number, entry, point, owed))

    def _step_with(
        self, place: int, number: Tracer, entry: Entry, point: EntryStart, owed: Tracer | None
    ) -> _Replay:
        system, solver = self.systems[place], self.methods[place].as_chosen(entry.choice)
        u, t, h = point.u, entry.t, weak(entry.end - entry.t)
        f, cut = system.field(entry.stretch), entry.cut
        if solver.one_step:
            state = solver.init(f, u, f(u, t), t)
        else:
            state = system.resumed(entry.fresh, entry.stretch, u, t, point.state)
        step = solver.step(f, u, state, t, h)
        end = step.u
        if owed is not None:
            end, owed = compensated(u, step.change_from(u), owed)

        def piece() -> DenseOutput:
            return DenseOutput(t, h, u, solver.dense(f, u, step, t, h))

        if cut is not None:
            end = cond(cut < entry.end, lambda: piece().at(cut), lambda: end)
        defect = point.defect
        if defect is not None and (coming := self.entries.read(number + 1).firing):
            time = entry.end if cut is None else cut
            defect = cond(
                coming.event == NO_EVENT,
                lambda: tnp.zeros_like(u),
                lambda: defect_at(system, entry.stretch, piece(), end, time).value,
            )
        return EntryStart(end, point.state if solver.one_step else step.state, defect), owed
