"""What the continuous adjoints share: integrating λ' = -(∂f/∂u)ᵀ λ backward, adaptively.

Backward steps end on each save time, and are never longer than the forward steps that they lie in.
So whatever those resolved, the integral for the parameters resolves too. They end on each forward
step's start as well, unless the solution is smooth there and a save time follows closely.
The backward clock, `back`, is minus the time. With a mass matrix, see `multipliers.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from neuralode.adjoints.base import Sensealg
from neuralode.adjoints.multipliers import Multiplier, as_cotangents, cotangent_of, multiplier_of
from neuralode.adjoints.sweep import Back, Sweep
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.entries import Entry, Outcome
from neuralode.solvers.integrate.events import Firing
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.step_control import aim, controller_of, unless_stalled
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Proposal, Solver, Step, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.norms import Tolerance
from neuralode.solvers.sensitivity.tangent_control import LOOSENESS
from neuralode.solvers.summation import compensated
from neuralode.tracing import tnp
from neuralode.tracing.ir import Var
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import Trace, current
from neuralode.tracing.trees import Tree


@dataclass(frozen=True)
class ContinuousAdjoint(Sensealg):
    def check(self, solver: Solver) -> None:
        if backward_method(solver).chooses:
            raise ValueError(
                f"{type(self).__name__} cannot run {solver!r} backward, since that makes a choice "
                "for each step. Use DiscreteAdjoint() or ForwardSensitivity()."
            )


def backward_method(solver: Solver) -> Solver:
    if not isinstance(solver, ImplicitSolver):
        return solver
    method, mass = solver.transposed(), solver.mass
    return method if mass is None else method.with_mass_matrix(mass.matrix.T, mass.matrix.shape[0])


class Interpolant(Protocol):
    def at(self, time: Tracer) -> Tracer:
        """The forward solution."""


class March(NamedTuple):
    """The state of the backward integration, beside λ."""

    t: Tracer
    solver_state: Tree
    stale: Tracer  # whether the method must start again
    proposal: Proposal
    largest: Tracer  # cotangent so far
    turns: Tracer
    status: Tracer
    extra: Any = None  # a subclass's
    owed: Tracer | None = None  # to `y`, by rounding
    multiplier: Multiplier | None = None  # with a mass matrix, what is integrated


class BackwardStep(NamedTuple):
    """An accepted backward step."""

    f: VectorField
    y: Tracer
    step: Step
    back: Tracer
    h: Tracer


Piece = TypeVar("Piece")  # what is recorded of a forward step


class Marching(Sweep, Generic[Piece]):
    """A subclass says what is integrated, `y`, and how a step of it adds to the gradient."""

    can_fail = True

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        super().__init__(system, active)
        self.backward_solver = backward_method(self.solver)
        self.controller = controller_of(self.backward_solver)

    def start_of_step(self, back: Back) -> Tracer:
        """`y` from the state of the reverse loop."""
        return back.lam

    def end_of_step(self, back: Back, y: Tracer) -> Back:
        """The inverse of `start_of_step`."""
        return back._replace(lam=y)

    def field(self, entry: Entry, piece: Piece) -> VectorField:
        """dy/d(back) within a forward step."""
        raise NotImplementedError

    def commit(self, entry: Entry, piece: Piece, taken: BackwardStep) -> None:
        """Add an accepted step's part of the parameters' gradient to the sinks."""
        raise NotImplementedError

    def level(self, tolerance: Tolerance, y: Tracer, step: Step) -> Tracer:
        return tolerance.level(step.estimate, y, step.u)

    def recall(self, number: Tracer) -> Piece:
        """What was recorded of a step."""
        raise NotImplementedError

    def state_at(self, piece: Piece, t: Tracer) -> Tracer:
        """The forward solution, which only a mass matrix calls for."""
        raise ValueError(
            f"{type(self).__name__} does not support a mass_matrix. Use GaussAdjoint() instead."
        )

    def arrive_at_save(self, back: Back) -> Back:
        return back

    def start_extra(self, outcome: Outcome) -> Tree:
        return None

    def begin(self, outcome: Outcome, lam: Tracer) -> March:
        zero = tnp.zeros_like(tnp.sum(lam))
        t, dt = stop_gradient(outcome.t), zero + np.inf
        march = March(
            *(t, None, lift(True), Proposal(dt, self.controller.init(dt))),
            *(zero, counter(), counter(), self.start_extra(outcome)),
        )
        if self.system.mass is not None:
            march = march._replace(multiplier=Multiplier(tnp.zeros_like(lam), zero))
        # The state is stale, so only its shapes matter.
        y = tnp.zeros_like(self.start_of_step(Back(lam, counter(), march)))
        blank = self.backward_solver.init(VectorField(lambda y, _: y), y, y, t)
        return march._replace(solver_state=blank, owed=y if self.system.plan.compensated else None)

    def reverse_step(self, number: Tracer, entry: Entry, back: Back) -> Back:
        piece, overlap = self.recall(number), self._longest_overlap(number, entry)
        back = while_loop(
            lambda back: (back.own.t > entry.t) & (back.own.status == status.SUCCESS),
            lambda back: self._take_saves(self._attempt(entry, piece, overlap, back)),
            back,
        )
        if entry.fresh is None:
            return back
        return back._replace(own=back.own._replace(stale=back.own.stale | entry.fresh))

    def _longest_overlap(self, number: Tracer, entry: Entry) -> Tracer | None:
        """The longest step that may run on into the forward step before, to reach a save time."""
        if not self.may_overlap():
            return None
        before = self.entries.read(tnp.maximum(number - 1, 0))
        length = tnp.minimum(entry.t - before.t, entry.end - entry.t)
        return length if entry.fresh is None else tnp.where(entry.fresh, 0.0, length)

    def may_overlap(self) -> bool:
        return self.seeds.rows is not None and self.system.rows > 1

    def _take_saves(self, back: Back) -> Back:
        if (rows := self.seeds.rows) is None:
            return back

        def take(back: Back) -> Back:
            back = self.arrive_at_save(back._replace(save=back.save - 1))
            lam = back.lam + row(rows, back.save)
            return Back(lam, back.save, back.own._replace(stale=lift(True)))

        return while_loop(lambda back: self.has_save(back.save, back.own.t), take, back)

    def _attempt(self, entry: Entry, piece: Piece, overlap: Tracer | None, back: Back) -> Back:
        march: March = back.own
        target, clock = entry.t, -stop_gradient(march.t)
        if self.seeds.rows is not None:
            saved = row(self.inputs.saves, back.save - 1)
            reach = entry.t if overlap is None else tnp.minimum(entry.t, march.t - overlap)
            target = tnp.where(self.has_save(back.save, reach), saved, target)
        end, h, arrives = aim(clock, stop_gradient(march.proposal.dt), -target)
        f, solver, mass = self.field(entry, piece), self.backward_solver, self.system.mass
        if mass is not None:
            back = cond(
                march.stale, lambda: self._with_multiplier(entry, piece, back), lambda: back
            )
            march = back.own
        multiplier = march.multiplier
        y = self.start_of_step(back) if multiplier is None else multiplier.lam
        state = cond(
            march.stale, lambda: solver.init(f, y, f(y, clock), clock), lambda: march.solver_state
        )
        step = solver.step(f, y, state, clock, h)
        largest = tnp.maximum(march.largest, tnp.max(abs(stop_gradient(back.lam))))
        judged = y, step
        if mass is not None and multiplier is not None and step.error is not None:
            share = stop_gradient(h / (entry.end - entry.t))
            judged = as_cotangents(mass, multiplier, step, largest, share)
        march, accepted = self._judge(march._replace(largest=largest), *judged, h, arrives)
        idle = self.is_idle(march)
        moves = accepted & ~idle
        taken = BackwardStep(f, y, step, clock, h)
        cond(moves, lambda: self.commit(entry, piece, taken), lambda: None)
        code = status.unless_ended(
            march.status, march.turns >= self.inputs.maxiters, status.MAX_ITERS
        )
        march = march._replace(
            t=tnp.where(idle, target, tnp.where(accepted, -end, march.t)),
            solver_state=choose(moves, step.state, state),
            # After a kink, the algebraic part of λ has to be found again.
            stale=idle | ~accepted if self.system.constrained else idle,
            proposal=march.proposal._replace(dt=tnp.where(idle, np.inf, march.proposal.dt)),
            turns=march.turns + counter(~(accepted & arrives)),
            status=tnp.where(idle, status.SUCCESS, code),
        )
        total = step.u
        if march.owed is not None:
            total, owed = compensated(y, step.change_from(y), march.owed)
            march = march._replace(owed=tnp.where(moves, owed, march.owed))
        y = tnp.where(moves, total, y)
        if mass is None or multiplier is None:
            return self.end_of_step(back._replace(own=march), y)
        march = march._replace(multiplier=multiplier.moved_to(y))
        return back._replace(lam=cotangent_of(mass, y), own=march)

    def _with_multiplier(self, entry: Entry, piece: Piece, back: Back) -> Back:
        """Find λ again, for a cotangent that has changed, and may weigh algebraic unknowns."""
        t, slope = stop_gradient(back.own.t), self.field(entry, piece)
        u, dae = self.state_at(piece, t), self.system.dae(self.system.field(entry.stretch))
        lam, seed = multiplier_of(dae, u, t, back.lam, lambda x: slope(x, -t))
        if seed is not None and self.moving_parameters():
            self.pull(lambda _, system, __: system.field(entry.stretch)(u, t), None, seed)
        march = back.own._replace(multiplier=back.own.multiplier.moved_to(lam))
        return back._replace(lam=cotangent_of(dae.mass, lam), own=march)

    def is_idle(self, march: March) -> Tracer:
        """Between a failure and the last row that counts there is nothing to integrate."""
        return status.failed(self.outcome.status) & (march.largest == 0)

    def _judge(
        self, march: March, y: Tracer, step: Step, h: Tracer, arrives: Tracer
    ) -> tuple[March, Tracer]:
        if not self.system.plan.adaptive or self.backward_solver.error_order is None:
            return march, lift(True)
        # A cotangent that is not finite passes through, as it does in any other operation.
        hopeless = ~(march.largest < np.inf)
        rtol, atol = self.inputs.tolerance
        rtol = tnp.where(rtol > 0, rtol, tnp.max(atol))
        # λ has no scale but its own, and is held to the tolerance of any other derivative.
        floor = LOOSENESS * rtol * march.largest + float(np.finfo(y.dtype).tiny)
        level = tnp.where(hopeless, -np.inf, self.level(Tolerance(rtol, floor), y, step))
        proposal = self.controller.propose(march.proposal, step, h, level, arrives)
        accepted = level <= 0
        code = tnp.where(
            accepted, march.status, unless_stalled(march.status, proposal.dt, march.t, level)
        )
        return march._replace(proposal=proposal, status=code), accepted

    def finish(self, back: Back) -> tuple[Tracer, Tracer, Tracer]:
        return back.lam, back.own.status, back.own.t

    def moving_parameters(self) -> list[int]:
        """The places in theta of the parameters of `f` that need a gradient."""
        rhs = self.system.plan.rhs
        return [k for k in range(rhs.start, rhs.stop) if self.active[k]]

    def products(self, entry: Entry, u: Tracer, t: Tracer, lam: Tracer) -> list[Tracer]:
        """f, λᵀ ∂f/∂u, and λᵀ ∂f/∂θ for each moving parameter."""
        places, found = self.moving_parameters(), []

        def slope(tape: Tape, system: System, primals: list[Tracer]) -> Tracer:
            theta = list(system.inputs.theta)
            for k, x in zip(places, primals[1:]):
                theta[k] = x
            du = system.with_theta(theta).field(entry.stretch)(primals[0], t)
            found.append(tape.values(du))
            return du

        primals = [u, *[self.inputs.theta[k] for k in places]]
        pulled = self.pull(slope, primals, lam, into_theta=False)
        return found + pulled

    def joined(self, parts: Sequence[Tracer]) -> Tracer:
        return tnp.concatenate([x.reshape(-1).astype(self.inputs.u0.dtype) for x in parts])

    def parameter_zeros(self) -> list[Tracer]:
        return [tnp.zeros_like(self.inputs.theta[k]) for k in self.moving_parameters()]

    def add_to_sinks(self, flat: Tracer) -> None:
        """Add the parameters' cotangents that `joined` put in one vector."""
        start = 0
        for k in self.moving_parameters():
            x, sink = self.inputs.theta[k], self.sinks[k]
            sink.add(flat[start : start + x.size].reshape(x.shape))
            start += x.size


class _TwoPieces(NamedTuple):
    """The interpolants of step `number`, which begins at `start`, and of the step before."""

    pieces: Stack[DenseOutput]
    number: Tracer
    start: Tracer

    def at(self, time: Tracer) -> Tracer:
        earlier = (time < self.start) & (self.number > 0)
        return self.pieces.read(self.number - counter(earlier)).at(time)


class _Remembering:
    """Gives stages at one time the same staged state, so that `f` is evaluated once for them."""

    def __init__(self, piece: Interpolant) -> None:
        self.piece, self.states = piece, dict[tuple[Trace, Var], Tracer]()

    def at(self, time: Tracer) -> Tracer:
        if type(time.value) is not Var:
            return self.piece.at(time)
        if (key := (current(), time.value)) not in self.states:
            self.states[key] = self.piece.at(time)
        return self.states[key]


class OverInterpolant(Marching[Interpolant]):
    """Integrates λ alone, reading the state from the forward solve's interpolant."""

    wants_pieces = True

    def __init__(self, system: System, active: Sequence[bool]) -> None:
        super().__init__(system, active)
        u0, t0 = self.inputs.u0, self.inputs.t0
        self.pieces = self.new_stack(DenseOutput(t0, t0, u0, [u0] * self.solver.degree))

    def piece(self, number: Tracer, piece: DenseOutput) -> None:
        self.pieces.write(piece, number)

    def jump(self, number: Tracer, entry: Entry, u: Tracer) -> None:
        super().jump(number, entry, u)
        self.pieces.write(DenseOutput(entry.t, entry.t, u, [u] * self.solver.degree), number)

    def recall(self, number: Tracer) -> Interpolant:
        piece = self.pieces.read(number)
        both = _TwoPieces(self.pieces, number, piece.t)
        return _Remembering(both if self.may_overlap() else piece)

    def state_at(self, piece: Interpolant, t: Tracer) -> Tracer:
        return piece.at(t)

    def before_jump(self, number: Tracer, firing: Firing, back: Back) -> tuple[Tracer, Back]:
        own = back.own._replace(stale=lift(True))
        return self.pieces.read(number).u, back._replace(own=own)

    def field(self, entry: Entry, piece: Interpolant) -> VectorField:
        def slope(lam: Tracer, back: Tracer) -> Tracer:
            def f(_: Tape, system: System, u: Tracer) -> Tracer:
                return system.field(entry.stretch)(u, -back)

            return self.pull(f, piece.at(-back), lam, into_theta=False)

        return VectorField(slope)

    def interpolant(self, taken: BackwardStep) -> DenseOutput:
        """That of λ, in the backward clock."""
        f, lam, step, back, h = taken
        return DenseOutput(back, h, lam, self.backward_solver.dense(f, lam, step, back, h))
