"""The reverse pass that all adjoints share: back through the entries of a solve, one by one.

It handles firings and the outputs' cotangents. A subclass records what it needs of each step, and
carries the state's cotangent, `lam`, across it. Times are constants throughout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.solvers import status
from neuralode.solvers.delays.past import Piece, Pieces, Recall, Seen
from neuralode.solvers.integrate.entries import (
    Entry,
    Outcome,
    Recorder,
    blank_entry,
    fired_again,
    kinds_of_firing,
)
from neuralode.solvers.integrate.events import NO_EVENT, Firing
from neuralode.solvers.integrate.selecting import switch
from neuralode.solvers.integrate.system import System
from neuralode.solvers.sensitivity.tangent_control import Attempt
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, for_loop, while_loop
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.trees import T, Tree

BATCH = 512  # entries whose parts of the gradient are added up before they join the total


class Back(NamedTuple):
    """The state of the reverse loop."""

    lam: Tracer
    save: Tracer  # the rows from here on have been taken in
    own: Any  # the subclass's part


class Gradient(NamedTuple):
    u0: Tracer
    theta: list[Tracer | None]
    status: Tracer
    t: Tracer


class Sweep(Recorder):
    can_fail = False
    stores_defects = True

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        self.system, self.solver, self.inputs = system, system.solver, system.inputs
        self.active = active
        self.entries = Stack(blank_entry(system, system.first_stretch()))
        self.stacks: list[Stack] = [self.entries]
        stores = system.has_defects and system.has_firings and self.stores_defects
        self.defects = self.new_stack(self.inputs.u0) if stores else None
        self.past_bar: Pieces | None = None  # the cotangents of a delay equation's pieces
        if past := system.past:
            u0, t0 = map(tnp.zeros_like, (self.inputs.u0, self.inputs.t0))
            self.blank_piece = Piece.constant(u0, past.degree, t0)
            self.past_bar = Pieces(self.blank_piece)

    def new_stack(self, template: T) -> Stack[T]:
        """A stack with a row for each entry."""
        self.stacks.append(Stack(template))
        return self.stacks[-1]

    def step(self, number: Tracer, entry: Entry, attempt: Attempt) -> None:
        self._note(number, entry)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        self._note(number, entry)

    def defect(self, number: Tracer, defect: Tracer) -> None:
        if self.defects:
            self.defects.write(defect, number)

    def _note(self, number: Tracer, entry: Entry) -> None:
        self.entries.write(entry, number)
        if self.past_bar:
            self.past_bar.stack.write(self.blank_piece, number + 1)

    def piece_bar(self, entry: Entry) -> Piece | None:
        """The cotangent that later entries have left on this one's piece of the past."""
        return self.past_bar.stack.read(entry.stretch.recall.pieces) if self.past_bar else None

    def begin(self, outcome: Outcome, lam: Tracer) -> Tree:
        """The subclass's part of the state at the end of the solve."""
        raise NotImplementedError

    def prepare(self, number: Tracer, back: Back) -> Back:
        """Get ready to reverse an entry of either kind."""
        return back

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        """Cross a step, taking in the rows that were saved in it."""
        raise NotImplementedError

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        """The state just before a firing."""
        raise NotImplementedError

    def defect_before(self, number: Tracer, back: Back) -> Tracer | None:
        return self.defects.read(number) if self.defects else None

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        """The cotangent of u0, the status of the reverse pass, and the time of a failure."""
        raise NotImplementedError

    def pull(
        self,
        function: Callable[[Tape, System, T], Tree],
        primals: T,
        cotangents: Tree,
        into_theta: bool = True,
    ) -> T:
        """The cotangents of `primals` in `function(tape, system, primals)`.

        Those of theta are added to `self.sinks`, and those of the past to `self.past_bar`.
        """
        sinks = self.sinks if into_theta else [None] * len(self.sinks)
        read: list[tuple[Recall, Seen]] = []
        with Tape() as tape:
            theta = [tape.watch(x) if ref else x for x, ref in zip(self.inputs.theta, sinks)]
            watched = tape.watch(primals)
            results = function(
                tape, self.system.with_theta(theta).watching_past(tape, read), watched
            )
        into = [(x, ref) for x, ref in zip(theta, sinks) if ref]
        bars, found = tape.pull(results, cotangents, ([x for _, x in read], watched), into)
        for (recall, _), bar in zip(read, bars):
            assert self.past_bar is not None
            self.past_bar.add(recall, bar)
        return found

    def has_save(self, save: Tracer, since: Tracer) -> Tracer:
        """Whether the row before `save` has a cotangent, and was saved at `since` or later."""
        if self.seeds.rows is None:
            return lift(False)
        return (save > 0) & (row(self.inputs.saves, save - 1) >= since)

    def run(self, outcome: Outcome, seeds: Outcome, throw: bool) -> Gradient:
        """The gradient, from the cotangents of the outcome, which are `None` where zero.

        It is NaN if a result that was never reached has a cotangent. With `throw`, the status then
        tells why: the refined steps of this solve may fail where those of the value did not.
        """
        self.outcome, self.seeds = outcome, seeds
        self.sinks: list[Any] = [
            Ref.new(x.shape, x.dtype) if moves else None
            for x, moves in zip(self.inputs.theta, self.active)
        ]
        # Over very many entries, each adds too little to a running total to survive rounding.
        batched = [ref for ref in self.sinks if ref] if self.system.plan.compensated else []
        totals = [Ref.new(ref.shape, ref.dtype) for ref in batched]

        def bank() -> None:
            for total, sink in zip(totals, batched):
                total.add(sink.read())
                sink.write(0.0)

        def reverse(number: Tracer, back: Back) -> tuple[Tracer, Back]:
            if totals:
                cond(number % BATCH == BATCH - 1, bank, lambda: None)
            return number, self._reverse(number, back)

        count = outcome.naccept + outcome.firings
        whole = self.is_whole(count)
        count = tnp.where(whole, count, 0)
        lam, save = self._at_the_end()
        back = Back(lam, save, self.begin(outcome, lam))
        _, back = while_loop(lambda s: s[0] > 0, lambda s: reverse(s[0] - 1, s[1]), (count, back))
        for total, sink in zip(totals, batched):
            sink.add(total.read())
        lam, code, t = self.finish(back)
        if self.past_bar:
            lam = lam + self.past_bar.stack.read(0).terms[0]
        missing = self._uses_missing_results()
        lacking = missing & status.failed(outcome.status) & throw
        poison = tnp.where(missing, np.nan, 0.0)
        return Gradient(
            lam + poison,
            [ref.read() + poison if ref else None for ref in self.sinks],
            tnp.where(lacking, outcome.status, tnp.where(whole, code, status.SUCCESS)),
            tnp.where(lacking, outcome.t, t),
        )

    def is_whole(self, count: Tracer) -> Tracer:
        """Whether the stacks held everything. If not, the program will run again with more room."""
        return tnp.all(tnp.stack([stack.holds(count) for stack in self.stacks]))

    def _at_the_end(self) -> tuple[Tracer, Tracer]:
        """The cotangent of the last state, which rows at that time hold too, and the rows left."""
        outcome, seeds = self.outcome, self.seeds
        lam = tnp.zeros_like(self.inputs.u0)
        if seeds.u is not None:
            lam = tnp.where(status.failed(outcome.status), 0.0, seeds.u)
        if (rows := seeds.rows) is None:
            return lam, outcome.saved
        return while_loop(
            lambda s: self.has_save(s[1], outcome.t),
            lambda s: (s[0] + row(rows, s[1] - 1), s[1] - 1),
            (lam, outcome.saved),
        )

    def _uses_missing_results(self) -> Tracer:
        """Whether a result that was never reached has a cotangent, so that the gradient is NaN."""
        outcome, seeds, used = self.outcome, self.seeds, lift(False)
        if seeds.u is not None:
            used = status.failed(outcome.status) & tnp.any(seeds.u != 0)
        if (rows := seeds.rows) is None:
            return used
        return for_loop(
            outcome.saved, self.system.rows, lambda k, s: s | tnp.any(row(rows, k) != 0), used
        )

    def _reverse(self, number: Tracer, back: Back) -> Back:
        entry: Entry = self.entries.read(number)
        back = self.prepare(number, back)
        firing = entry.firing
        if firing is None:
            return self.reverse_step(number, entry, back)
        return cond(
            firing.event == NO_EVENT,
            lambda: self.reverse_step(number, entry, back),
            lambda: self._reverse_jump(number, entry, firing, back),
        )

    def _reverse_jump(self, number: Tracer, entry: Entry, firing: Firing, back: Back) -> Back:
        triggers, defect = self.system.plan.triggers, self.defect_before(number, back)
        u, back = self.before_jump(number, firing, back)

        def reverse(k: int) -> Tracer:
            lam, (time, state) = back.lam, of_the_log(k) if k < len(triggers) else (None, None)
            if bar := self.piece_bar(entry):
                lam, time = lam + bar.terms[0], bar.shift if time is None else time + bar.shift
            seeds = lam, time, state
            return self.pull(
                lambda _, system, u: fired_again(system, entry, k, u, defect), u, seeds
            )

        def of_the_log(k: int) -> tuple[Tracer | None, Tracer | None]:
            trigger, log = triggers[k], self.seeds.logs[k]
            logged = firing.number < trigger.capacity
            time, state = (
                None if x is None else tnp.where(logged, row(x, firing.number), 0.0)
                for x in log[:2]
            )
            if trigger.terminal and self.seeds.t is not None:
                final = tnp.where(trigger.ends(firing.number), self.seeds.t, 0.0)
                time = final if time is None else time + final
            return time, state

        return back._replace(lam=switch(firing.event, reverse, kinds_of_firing(self.system)))

    def succeeded(self, lam: Tracer) -> tuple[Tracer, Tracer, Tracer]:
        return lam, counter(status.SUCCESS), self.inputs.t0
