"""The discrete adjoint: the exact derivative of the accepted steps, found by taping each again."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from neuralode.adjoints.base import Sensealg
from neuralode.adjoints.checkpoints import Checkpoints
from neuralode.adjoints.sweep import Back, Sweep
from neuralode.autodiff.tape import Tape
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.loop import Entry, Outcome
from neuralode.solvers.integrate.system import System
from neuralode.solvers.sensitivity.tangent_control import Attempt
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer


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
        if self.checkpoints is None:
            return _Stored(system, active)
        return _Checkpointed(system, active, int(self.checkpoints))


class _Discrete(Sweep):
    def cross(
        self, entry: Entry, back: Back, primals: Any, slope_bar: Any, kept: Any
    ) -> tuple[Any, Tracer]:
        """The cotangents of a step's `primals`, its state and perhaps its slope, and the save."""
        h = weak(entry.end - entry.t)
        end_bar, piece_bar, save = self._gathered(entry, h, back)

        def step(tape: Tape, system: System, primals: Any) -> Any:
            u, slope = primals
            stored = iter(kept)
            options = {"keep": lambda x: tape.remember(x, next(stored))} if kept else {}
            f = system.field(entry.stop, **options)
            step = self.solver.step(f, u, f(u, entry.t) if slope is None else slope, entry.t, h)
            piece = None if piece_bar is None else [u, *self.solver.dense(f, u, step, entry.t, h)]
            return step.u, step.slope, piece

        return self.pull(step, primals, (end_bar, slope_bar, piece_bar)), save

    def _gathered(self, entry: Entry, h: Tracer, back: Back) -> tuple[Tracer, Any, Tracer]:
        """The cotangents of the step's end and of its interpolant's terms, and the next save."""
        if self.seeds.rows is None and entry.cut is None:
            return back.lam, None, back.save
        piece = DenseOutput(entry.t, h, back.lam, [])

        def spread(terms: list[Tracer], seed: Tracer, time: Tracer) -> list[Tracer]:
            s, total = piece.position(time), []
            for term in terms:
                total.append(term + seed)
                seed = s * seed
            return total

        def take(state: Any) -> Any:
            terms, k = state[0], state[1] - 1
            return spread(terms, row(self.seeds.rows, k), row(self.inputs.saves, k)), k

        lam, save = back.lam, back.save
        terms = [np.zeros_like(lam)] * (self.solver.degree + 1)
        if entry.cut is not None:
            short = entry.cut < entry.end
            terms = spread(terms, np.where(short, lam, 0.0), entry.cut)
            lam = np.where(short, 0.0, lam)
        if self.seeds.rows is not None:
            terms, save = while_loop(lambda s: self.has_save(s[1], entry.t), take, (terms, save))
        return lam, terms, save


class _Stored(_Discrete):
    """Its own state is the cotangent of the slope that one step hands to the next."""

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        super().__init__(system, active)
        self.stages = self.new_stack([self.inputs.u0] * (self.solver.kept + 2))

    def step(self, number: Tracer, entry: Entry, attempt: Attempt) -> None:
        super().step(number, entry, attempt)
        self.stages.write([attempt.u, attempt.slope, *attempt.kept], number)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        super().jump(number, entry, u)
        self.stages.write([u] * len(self.stages.refs), number)

    def begin(self, outcome: Outcome, lam: Tracer) -> Any:
        return np.zeros_like(lam)

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        u, slope, *kept = self.stages.read(number)
        (lam, slope_bar), save = self.cross(entry, back, (u, slope), back.own, kept)
        crossed = Back(lam, save, slope_bar)
        if entry.fresh is None:
            return crossed
        return cond(entry.fresh, lambda: self._settled(crossed, u, entry), lambda: crossed)

    def _settled(self, back: Back, u: Tracer, entry: Any) -> Back:
        """Pass the slope's cotangent through the evaluation of `f` that made it."""
        more = self.pull(lambda _, system, u: system.field(entry.stop)(u, entry.t), u, back.own)
        return Back(back.lam + more, back.save, np.zeros_like(more))

    def before_jump(self, number: Tracer, back: Back) -> tuple[Tracer, Back]:
        return self.stages.refs[0].read(number), back

    def finish(self, back: Back) -> tuple[Tracer, Any, Any]:
        if not self.system.restarts:
            t0 = self.inputs.t0
            back = self._settled(back, self.inputs.u0, Entry(t0, t0, None, None, None, None))
        return self.succeeded(back.lam)


class _Checkpointed(_Discrete):
    """Its own state is the number of checkpoints in use, and the state before the entry."""

    def __init__(self, system: System, active: Sequence[bool], count: int) -> None:
        super().__init__(system, active)
        self.count = count

    def begin(self, outcome: Outcome, lam: Tracer) -> Any:
        self.checkpoints = Checkpoints(self.system, self.entries, self.count)
        return self.checkpoints.start()

    def prepare(self, number: Tracer, back: Back) -> Back:
        return back._replace(own=self.checkpoints.recall(number, back.own[0]))

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        (lam, _), save = self.cross(entry, back, (back.own[1], None), None, ())
        return Back(lam, save, back.own)

    def before_jump(self, number: Tracer, back: Back) -> tuple[Tracer, Back]:
        return back.own[1], back

    def finish(self, back: Back) -> tuple[Tracer, Any, Any]:
        return self.succeeded(back.lam)
