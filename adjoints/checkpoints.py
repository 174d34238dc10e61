"""Recalling the states of a solve in reverse order from a fixed number of stored ones.

The times of the steps are known, so the placing is Griewank's binomial one, which repeats the
fewest steps: s checkpoints reverse C(s + r, s) steps with none computed more than r times.
"""

from typing import Any

import numpy as np

from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.events import NO_EVENT, replayed
from neuralode.solvers.integrate.loop import Entry
from neuralode.solvers.integrate.system import System
from neuralode.tracing.primitives.control import cond, for_loop, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter
from neuralode.tracing.tracer import Tracer, lift


def stride(states: Tracer, slots: Tracer) -> Tracer:
    """How far to go before storing, to recall `states` states with `slots`, counting the first."""
    length, s = states.astype(np.float64), slots.astype(np.float64)

    def reach(r: Tracer, fewer: Tracer) -> Tracer:
        return np.rint(fewer * (s + r) / r)

    # `fewer` is C(s + r - 1, s): the most that one repetition fewer could reverse.
    one = lift(1.0).astype(np.float64)
    r, fewer = while_loop(lambda x: reach(*x) < length, lambda x: (x[0] + 1, reach(*x)), (one, one))
    beyond = np.rint(fewer * s / (s + r - 1))
    return counter(np.maximum(np.minimum(fewer, length - beyond), 1.0))


class Checkpoints:
    """A stack of entry numbers, each with the state before that entry. The first holds u0."""

    def __init__(self, system: System, entries: Stack, count: int) -> None:
        self.system, self.entries, self.count = system, entries, count
        self.slots = Stack((counter(), system.inputs.u0), count)

    def start(self) -> tuple[Tracer, Tracer]:
        u0 = self.system.inputs.u0
        self.slots.write((counter(), u0), counter())
        return counter(), u0

    def recall(self, wanted: Tracer, top: Tracer) -> tuple[Tracer, Tracer]:
        """The new top of the stack, and the state before the entry `wanted`."""
        top = np.where(self.slots.refs[0].read(top) > wanted, top - 1, top)

        def advance(state: Any) -> Any:
            top, at, u = state
            has_room = top + 1 < self.count
            further = np.where(has_room, at + stride(wanted - at + 1, self.count - top), wanted)
            u = for_loop(at, further, self._replay, u)
            cond(has_room, lambda: self.slots.write((further, u), top + 1), lambda: None)
            return top + counter(has_room), further, u

        top, _, u = while_loop(lambda s: s[1] < wanted, advance, (top, *self.slots.read(top)))
        return top, u

    def _replay(self, number: Tracer, u: Tracer) -> Tracer:
        entry: Entry = self.entries.read(number)
        firing = entry.firing
        if firing is None:
            return self._step(entry, u)
        return cond(
            firing.event == NO_EVENT,
            lambda: self._step(entry, u),
            lambda: replayed(self.system, firing, u, entry.t),
        )

    def _step(self, entry: Entry, u: Tracer) -> Tracer:
        solver, t, h = self.system.solver, entry.t, weak(entry.end - entry.t)
        f = self.system.field(entry.stop)
        step = solver.step(f, u, f(u, t), t, h)
        if entry.cut is None:
            return step.u
        return cond(
            entry.cut < entry.end,
            lambda: DenseOutput(t, h, u, solver.dense(f, u, step, t, h)).at(entry.cut),
            lambda: step.u,
        )
