"""The discrete adjoint: the exact derivative of the accepted steps, found by taping each again."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from neuralode.adjoints.base import Sensealg
from neuralode.adjoints.checkpoints import Checkpoints, EntryStart
from neuralode.adjoints.sweep import Back, Gradient, Sweep
from neuralode.autodiff.tape import Tape
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.entries import Entry, Outcome, by_method
from neuralode.solvers.integrate.events import Firing
from neuralode.solvers.integrate.keeping import Kept, Replaying
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Pass, VectorField
from neuralode.solvers.sensitivity.tangent_control import Attempt
from neuralode.solvers.summation import compensated
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.trees import Tree, map_leaves


@dataclass(frozen=True)
class DiscreteAdjoint(Sensealg, name="discrete"):
    """The derivative of the accepted steps, and the default.

    It stores every step's stages. With `checkpoints` it stores that many states instead, and
    computes the steps between them again.
    """

    checkpoints: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        count = self.checkpoints
        if count is not None and (not isinstance(count, Integral) or count < 1):
            raise ValueError(f"checkpoints must be a positive integer or None, not {count!r}.")

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        alternates = bool(system.solver.methods)
        if self.checkpoints is None:
            return (_StoredInTurn if alternates else _Stored)(system, active)
        kind = _CheckpointedInTurn if alternates else _Checkpointed
        return kind(system, active, int(self.checkpoints))


class StepStart(NamedTuple):
    u: Tracer
    state: Tree  # the method's; None where it is to be made again from `u`


class _Discrete(Sweep):
    def run(self, outcome: Outcome, seeds: Outcome, throw: bool) -> Gradient:
        u0 = self.inputs.u0
        self.owed = Ref.new(u0.shape, u0.dtype) if self.system.plan.compensated else None
        self.method = self.system.method_at_work(Pass.AGAIN)
        return super().run(outcome, seeds, throw)

    def join(self, whole: "_Discrete") -> None:
        """Get ready to reverse the entries of one method, within the sweep of `Auto`."""
        self.seeds, self.sinks, self.owed = whole.seeds, whole.sinks, whole.owed
        self.past_bar = whole.past_bar
        self.method = self.system.method_at_work(Pass.AGAIN)

    def cross(
        self,
        entry: Entry,
        back: Back,
        start: StepStart,
        state_bar: Tree,
        kept: Kept | None = None,
    ) -> tuple[StepStart, Tracer]:
        """The cotangent of a step's `start`, and the next save."""
        h, method = weak(entry.end - entry.t), self.method.as_chosen(entry.choice)
        end_bar, piece_bar, save = self._gathered(entry, h, back)

        def step(tape: Tape, system: System, start: StepStart) -> Tree:
            u, state = start
            f = system.field(entry.stretch, None if kept is None else Replaying(tape, kept))
            if state is None:
                state = self.solver.init(f, u, f(u, entry.t), entry.t)
            step = method.step(f, u, state, entry.t, h)
            piece = None if piece_bar is None else [u, *method.dense(f, u, step, entry.t, h)]
            return step.change_from(u) if self.owed else step.u, step.state, piece

        bar = self.pull(step, start, (end_bar, state_bar, piece_bar))
        if self.owed:
            lam, owed = compensated(end_bar, bar.u, self.owed.read())
            self.owed.write(owed)
            bar = bar._replace(u=lam)
        return bar, save

    def cross_with_state(
        self,
        entry: Entry,
        back: Back,
        start: StepStart,
        state_bar: Tree,
        kept: Kept | None = None,
    ) -> Back:
        """Cross a step and any restart before it. `own` is the cotangent of the method's state."""
        state = self.system.resumed(entry.fresh, entry.stretch, start.u, entry.t, start.state)
        bar, save = self.cross(entry, back, StepStart(start.u, state), state_bar, kept)

        def restart(_: Tape, system: System, start: StepStart) -> Tree:
            return system.restarted(entry.stretch, start.u, entry.t, start.state)

        def restarted() -> StepStart:
            more = self.pull(restart, start, bar.state)
            return StepStart(bar.u + more.u, more.state)

        lam, own = bar if entry.fresh is None else cond(entry.fresh, restarted, lambda: bar)
        return Back(lam, save, own)

    def through_init(self, lam: Tracer, state_bar: Tree) -> Tracer:
        """The cotangent of u0, with that of the method's first state taken in."""

        def init(_: Tape, system: System, u: Tracer) -> Tree:
            return system.solver_state(system.first_stretch(), u, self.inputs.t0)

        return lam + self.pull(init, self.inputs.u0, state_bar)

    def blank_state(self) -> Tree:
        """A tree of the structure, shapes and dtypes of the method's state."""
        u0, t0 = self.inputs.u0, self.inputs.t0
        return self.solver.init(VectorField(lambda u, t: u), u0, u0, t0)

    def _gathered(
        self, entry: Entry, h: Tracer, back: Back
    ) -> tuple[Tracer, list[Tracer] | None, Tracer]:
        """The cotangents of the step's end and of its interpolant's terms, and the next save."""
        recalled = self.piece_bar(entry)
        if self.seeds.rows is None and entry.cut is None and recalled is None:
            return back.lam, None, back.save
        piece = DenseOutput(entry.t, h, back.lam, [])

        def spread(terms: list[Tracer], seed: Tracer, time: Tracer) -> list[Tracer]:
            s, total = piece.position(time), []
            for term in terms:
                total.append(term + seed)
                seed = s * seed
            return total

        lam, save = back.lam, back.save
        count = self.solver.degree + 1
        terms = list(recalled.terms)[:count] if recalled else [tnp.zeros_like(lam)] * count
        if entry.cut is not None:
            short = entry.cut < entry.end
            terms = spread(terms, tnp.where(short, lam, 0.0), entry.cut)
            lam = tnp.where(short, 0.0, lam)
        if (rows := self.seeds.rows) is None:
            return lam, terms, save

        def take(state: tuple[list[Tracer], Tracer]) -> tuple[list[Tracer], Tracer]:
            terms, k = state[0], state[1] - 1
            return spread(terms, row(rows, k), row(self.inputs.saves, k)), k

        terms, save = while_loop(lambda s: self.has_save(s[1], entry.t), take, (terms, save))
        return lam, terms, save


class _Stored(_Discrete):
    """Its own state is the cotangent of the method's, which one step hands to the next."""

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        super().__init__(system, active)
        u0, self.blank = self.inputs.u0, self.blank_state()
        self.stages = self.new_stack((StepStart(u0, self.blank), system.blank_kept(u0)))

    def step(self, number: Tracer, entry: Entry, attempt: Attempt) -> None:
        super().step(number, entry, attempt)
        self.stages.write((StepStart(attempt.u, attempt.state), attempt.kept), number)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        super().jump(number, entry, u)
        self.stages.write((StepStart(u, self.blank), self.system.blank_kept(u)), number)

    def begin(self, outcome: Outcome, lam: Tracer) -> Tree:
        return map_leaves(tnp.zeros_like, self.blank)

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        start, kept = self.stages.read(number)
        return self.cross_with_state(entry, back, start, back.own, kept)

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        return self.stages.refs[0].read(number), back

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        if self.system.restarts and self.solver.one_step:  # its first step counts as a restart
            return self.succeeded(back.lam)
        return self.succeeded(self.through_init(back.lam, back.own))


class _Recalled(NamedTuple):
    top: Tracer  # of the stack of checkpoints
    start: EntryStart  # of the entry
    state_bar: Tree


class _Checkpointed(_Discrete):
    """The state of a one-step method is made again for each step, and so has no cotangent."""

    role, stores_defects = Pass.FIRST, False

    def __init__(self, system: System, active: Sequence[bool], count: int) -> None:
        super().__init__(system, active)
        self.count = count

    def begin(self, outcome: Outcome, lam: Tracer) -> _Recalled:
        self.checkpoints = Checkpoints(self.system, self.entries, self.count)
        top, start = self.checkpoints.start()
        return _Recalled(top, start, map_leaves(tnp.zeros_like, start.state))

    def prepare(self, number: Tracer, back: Back) -> Back:
        top, start = self.checkpoints.recall(number, back.own.top)
        return back._replace(own=_Recalled(top, start, back.own.state_bar))

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        own: _Recalled = back.own
        if self.solver.one_step:
            bar, save = self.cross(entry, back, StepStart(own.start.u, None), None)
            return Back(bar.u, save, own)
        start = StepStart(own.start.u, own.start.state)
        crossed = self.cross_with_state(entry, back, start, own.state_bar)
        return crossed._replace(own=own._replace(state_bar=crossed.own))

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        return back.own.start.u, back

    def defect_before(self, number: Tracer, back: Back) -> Tracer | None:
        own: _Recalled = back.own
        return own.start.defect

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        if self.solver.one_step:
            return self.succeeded(back.lam)
        return self.succeeded(self.through_init(back.lam, back.own.state_bar))


class _StoredInTurn(_Discrete):
    """For `Auto`. Its own state is that of a `_Stored` for each method."""

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        super().__init__(system, active)
        self.parts = [_Stored(system.of_method(place), active) for place in range(2)]
        for part in self.parts:
            part.entries, part.defects, part.past_bar = self.entries, self.defects, self.past_bar
            self.stacks.append(part.stages)

    def of_method(self, place: int) -> _Stored:
        return self.parts[place]

    def begin(self, outcome: Outcome, lam: Tracer) -> Tree:
        for part in self.parts:
            part.join(self)
        return [part.begin(outcome, lam) for part in self.parts]

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        def cross(place: int) -> Back:
            own = list(back.own)
            crossed = self.parts[place].reverse_step(number, entry, back._replace(own=own[place]))
            own[place] = crossed.own
            return crossed._replace(own=own)

        return by_method(entry, cross)

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        entry = self.entries.read(number)
        return by_method(entry, lambda k: self.parts[k].before_jump(number, firing, back)[0]), back

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        return self.parts[0].finish(back._replace(own=back.own[0]))


class _CheckpointedInTurn(_Checkpointed):
    """For `Auto`."""

    def begin(self, outcome: Outcome, lam: Tracer) -> _Recalled:
        systems = map(self.system.of_method, range(2))
        self.parts = [_Checkpointed(system, self.active, self.count) for system in systems]
        for part in self.parts:
            part.join(self)
        return super().begin(outcome, lam)

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        return by_method(entry, lambda k: self.parts[k].reverse_step(number, entry, back))
