"""Step control for derivatives: the *probe* of docs/sensitivity.md.

The derivative of a step is only as good as the step is for the linearised problem, about which
the state's error estimate can say nothing: at an equilibrium it is zero, and steps grow without
bound. So a solve that is being differentiated pushes one tangent, in a fixed pseudo-random
direction, through its steps, and holds that tangent's error to a looser tolerance.

This control sleeps while the state asks for shorter steps than it does. It wakes when they outgrow
what it has vouched for, when the state or a component of it is at rest, at each restart, and at a
kink in `f`, where a derivative needs far shorter steps than the state does. Asleep or awake, it
keeps the steps stable for every mode. With a multistep method or a lag it never sleeps, since the
tangent of the history must keep up with the steps.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import reduce
from math import log
from typing import NamedTuple, TypeVar

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import finite_part
from neuralode.solvers import rough
from neuralode.solvers.delays.past import Piece, Pieces, Recall, Seen
from neuralode.solvers.integrate.keeping import Kept, Replaying
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.step_control import growth
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.interface import Solver, Step
from neuralode.solvers.norms import all_finite, level_of, rms, scattered
from neuralode.solvers.sensitivity.stability import Fastest, Stability
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.trees import Tree, map_leaves

T = TypeVar("T")

LOOSENESS = 10.0
OUTGROWN = 2.0  # asleep, it wakes at this multiple of the step that it last proposed
AS_STRICT = 1.25  # it sleeps unless the state asks for more than this multiple of its proposal
AT_REST = log(1e-7)  # the level at which the state's estimate says nothing
KINK = log(30.0)  # a rise in roughness, from one step to the next, that betrays a kink
AUDIBLE = log(1e-3)  # below this level, in steps that the tangent limits, a rise may be rounding
RELENTING = 0.7
OVERDUE = 100.0  # a stiff method that takes over must be free to show how long its steps can be
NEGLIGIBLE = 1e-13  # of the time elapsed: it never asks for less, even at a singularity
NEGLIGIBLE_IN_A_DAE = 1e-7  # at a kink an algebraic tangent jumps, and shorter steps only round


class TangentState(NamedTuple):
    """What this control carries from step to step."""

    tangent: Tracer
    wakes_at: Tracer  # the step from which it looks again; zero while it is awake
    # Steps up to this pass anyway. A tangent that has slept is out of date, which excites fast
    # modes that the true one lacks; they die out while this shrinks from the state's own step.
    excused: Tracer
    roughness: Tracer  # the level of the last step, had it been of unit length
    kink_before: Tracer  # the end of the last attempt that met a kink
    fastest: Fastest | None  # None for a method that is stable at any step
    history: Tree = None  # the tangent of the method's state, unless that follows from `tangent`
    is_steep: Tracer | None = None  # whether it has rested on a root of zero; see roots.py


class Attempt(NamedTuple):
    """A step, as recorders and the control of the tangent see it."""

    turn: Tracer
    stretch: Stretch
    fresh: Tracer | None
    t: Tracer
    h: Tracer
    u: Tracer
    state: Tree  # the method's, as it was carried to this step
    kept: Kept
    method: Solver  # as it was for this step


def _size(x: Tracer) -> Tracer:
    return tnp.where(x > 0, x, 1.0)


class TangentControl:
    """For a solve differentiated in the `active` ones of u0 and theta."""

    def __init__(self, system: System, active: Sequence[bool], sleeps: bool) -> None:
        self.system = system.frozen()
        self.seeds_state, self.sleeps = active[0], sleeps and system.solver.one_step
        self.sleeps &= system.past is None
        self.pieces: Pieces | None = None  # the tangents of a delay equation's
        self.noise, bound = scattered(self.system.inputs.u0, 0), system.solver.stability
        self.stability = Stability(bound, self.noise) if bound < np.inf else None
        self.directions = [
            _size(abs(x)) * scattered(x, k + 1) if moves and x.size else None
            for k, (x, moves) in enumerate(zip(self.system.inputs.theta, active[1:]))
        ]

    def of_method(self, place: int) -> "TangentControl":
        """That for one of the methods of `Auto`, once this has started."""
        own = copy(self)
        own.system = self.system.of_method(place)
        own.sleeps = self.sleeps and own.system.solver.one_step
        own.stability = self.stability if place == 0 else None
        return own

    def taken_over(
        self, carry: TangentState, state: Tree, fastest: Fastest, dt: Tracer
    ) -> TangentState:
        """The other method's `carry`, for this one to restart with a `state` and a step of `dt`."""
        one_step = self.system.solver.one_step
        overdue = OVERDUE * (carry.excused if one_step else dt)
        return self.woken(carry)._replace(
            excused=dt if self.stability else overdue,
            roughness=tnp.zeros_like(dt) + np.inf,
            kink_before=tnp.zeros_like(carry.kink_before) - np.inf,
            fastest=fastest if self.stability else None,
            history=None if one_step else map_leaves(tnp.zeros_like, state),
        )

    def start(self, u: Tracer, t: Tracer, dt: Tracer) -> TangentState:
        self.first_step = dt
        fastest = self.stability.start() if self.stability else None
        zero = tnp.zeros_like(dt)
        idle = TangentState(tnp.zeros_like(u), zero, zero, zero + np.inf, stop_gradient(t), fastest)
        idle = idle._replace(is_steep=lift(False) if self.system.has_flat_roots else None)
        carry = self.disturbed(idle, u) if self.seeds_state else idle
        if past := self.system.past:
            self.blank_piece = Piece.constant(carry.tangent, past.degree, tnp.zeros_like(t))
            self.pieces = Pieces(self.blank_piece)
        if self.system.solver.one_step:
            return carry

        def first_state(system: System, u: Tracer) -> Tree:
            return system.solver_state(system.first_stretch(), u, system.inputs.t0)

        return carry._replace(history=self._along(carry.tangent, first_state, stop_gradient(u)))

    def skip_piece(self, number: Tracer) -> None:
        """Fill the row of an entry that is no step. Such a piece has no length to be read over."""
        if self.pieces:
            self.pieces.stack.write(self.blank_piece, number)

    def disturbed(self, carry: TangentState, u: Tracer) -> TangentState:
        """The state after a jump in the state, which may depend on anything."""
        kick = _size(rms(stop_gradient(u))) * self.noise
        excused = tnp.zeros_like(carry.excused)  # the fast modes that this excites are real
        return self.woken(carry._replace(tangent=carry.tangent + kick, excused=excused))

    def fired(
        self,
        carry: TangentState,
        stretch: Stretch,
        t: Tracer,
        states: tuple[Tracer, Tracer],
        affect: Callable[[System, Tracer], Tracer] = lambda _, u: u,
    ) -> TangentState:
        """The state after a firing or a crossing. What is left at rest on zero is not disturbed,
        since a root there would take that for a true tangent."""
        before, after = stop_gradient(states)
        kicked = self.disturbed(carry, after)
        if carry.is_steep is None:
            return kicked
        own = self._along(carry.tangent, affect, before)
        is_empty = (after == 0) & (self.system.field(stretch)(after, t) == 0)
        return kicked._replace(tangent=tnp.where(is_empty, own, kicked.tangent))

    def woken(self, carry: TangentState) -> TangentState:
        return carry._replace(wakes_at=tnp.zeros_like(carry.wakes_at))

    def review(
        self,
        carry: TangentState,
        attempt: Attempt,
        step: Step,
        level: Tracer,
        accepted: Tracer,
        wish: Tracer,
    ) -> tuple[TangentState, Tracer, Tracer]:
        """The new state, whether the step stands, and the next, given the state's `wish`."""
        carry, attempt = stop_gradient((carry, attempt))
        h, silent = attempt.h.astype(wish.dtype), level < AT_REST
        if self.stability and carry.fastest:
            f = self.system.field(attempt.stretch)
            fastest = self.stability.update(
                carry.fastest, f, attempt.u, attempt.t, attempt.turn, wish
            )
            longest = tnp.maximum(self.stability.longest_step(fastest), self._negligible(attempt))
            if self.sleeps:  # a moving state's error is tiny too where stability cuts its steps
                silent = cond(
                    silent & (longest < wish), lambda: self._is_still(attempt), lambda: silent
                )
            carry, wish = carry._replace(fastest=fastest), tnp.minimum(wish, longest)
        if not self.sleeps:
            return self._look_if(accepted, carry, attempt, accepted, wish)
        roughness = level - ((self.system.solver.error_order or 0) + 1) * rough.log(h)
        meets_kink = (roughness > carry.roughness + KINK) & (level > AT_REST)  # not mere rounding
        kink_before = tnp.where(meets_kink, attempt.t + attempt.h, carry.kink_before)
        kinked = accepted & (attempt.t < kink_before)
        f = self.system.field(attempt.stretch)
        at_end = self.system.solver.slope(f, step.u, step.state, attempt.t + attempt.h)
        resting = tnp.any((at_end == 0) & (self._slope(attempt) == 0)) | silent
        due = kinked | (accepted & ((h >= carry.wakes_at) | resting))
        faces = kinked
        if not self.stability:  # each new tangent excites the fast modes, which must then die out
            is_new = meets_kink & (attempt.t >= carry.kink_before)
            faces = is_new & ((carry.wakes_at > 0) | (level > AUDIBLE))
        carry = cond(faces, lambda: self._facing_kink(carry, attempt), lambda: carry)
        carry, stands, wish = self._look_if(due, carry, attempt, accepted, wish)
        # Cut short for the tangent's sake, a step has an error of mere rounding, which looks rough.
        roughness = tnp.where(stands, roughness, tnp.where(accepted, np.inf, carry.roughness))
        return carry._replace(roughness=roughness, kink_before=kink_before), stands, wish

    def _facing_kink(self, carry: TangentState, attempt: Attempt) -> TangentState:
        """The slope is a tangent that is up to date, and sure to cross the kink."""
        slope = self._slope(attempt)
        tangent = slope * (_size(rms(attempt.u)) / _size(rms(slope)))
        return carry._replace(tangent=tangent, excused=tnp.zeros_like(carry.excused))

    def _look_if(
        self, due: Tracer, carry: TangentState, attempt: Attempt, accepted: Tracer, wish: Tracer
    ) -> tuple[TangentState, Tracer, Tracer]:
        h = attempt.h.astype(wish.dtype)
        return cond(
            due,
            lambda: self._look(carry, attempt, h, wish),
            lambda: (
                carry._replace(excused=tnp.where(accepted, h, carry.excused)),
                accepted,
                wish,
            ),
        )

    def _slope(self, attempt: Attempt) -> Tracer:
        f = self.system.field(attempt.stretch)
        return self.system.solver.slope(f, attempt.u, attempt.state, attempt.t)

    def _is_still(self, attempt: Attempt) -> Tracer:
        """Whether the step changes no component by more than its tolerance."""
        allowed = self.system.inputs.tolerance.allowed(abs(attempt.u))
        return tnp.all(abs(attempt.h * self._slope(attempt)) <= allowed)

    def _negligible(self, attempt: Attempt) -> Tracer:
        elapsed = (attempt.t - self.system.inputs.t0).astype(attempt.u.dtype)
        part = NEGLIGIBLE_IN_A_DAE if self.system.constrained else NEGLIGIBLE
        return part * (elapsed + self.first_step)

    def _look(
        self, carry: TangentState, attempt: Attempt, h: Tracer, wish: Tracer
    ) -> tuple[TangentState, Tracer, Tracer]:
        if self.system.constrained and self.system.solver.one_step:
            carry = carry._replace(tangent=self._consistent(carry.tangent, attempt))
        u, order, tangent, error, history = self._push(carry, attempt)
        rtol, atol = self.system.inputs.tolerance
        rtol = tnp.maximum(rtol, 0.4 * float(np.finfo(h.dtype).eps) ** (2 / 3))
        size = tnp.maximum(abs(tangent), rms(tangent))
        # Stiffness costs a one-step method the order by which its estimate overstates its error.
        looseness = 1.0 if self.system.solver.one_step and not self.stability else LOOSENESS
        level = level_of(rough.divide(error, looseness * (atol + rtol * size)) + 0 * tangent)
        usable = level < np.inf
        level = tnp.where(usable, level, -np.inf)
        least = tnp.maximum(carry.excused, self._negligible(attempt))
        stands = (level <= 0) | (h <= 1.01 * least)
        proposal = tnp.maximum(h * growth(level * (-1 / (order + 1))), least)
        asleep = (level <= 0) & (wish < AS_STRICT * proposal)
        carry = carry._replace(
            tangent=tnp.where(stands & usable, tangent, carry.tangent),
            history=choose(stands & usable, history, carry.history),
            wakes_at=tnp.where(asleep, OUTGROWN * proposal, 0.0),
            excused=tnp.where(stands, RELENTING * carry.excused, carry.excused),
        )
        if carry.is_steep is not None:
            is_steep = stands & usable & self._is_steep(attempt, u, tangent)
            carry = carry._replace(is_steep=carry.is_steep | is_steep)
        # A step that passed with room to spare, such as one cut short by a stop, limits nothing.
        return carry, stands, tnp.where(level < AT_REST, wish, tnp.minimum(wish, proposal))

    def _consistent(self, tangent: Tracer, attempt: Attempt) -> Tracer:
        """Off the algebraic equations, it would show an error that no shorter step reduces."""
        dae = self.system.dae(self.system.field(attempt.stretch))
        moved = self._along(
            tangent, lambda system, u: system.field(attempt.stretch)(u, attempt.t), attempt.u
        )
        matrix, _ = dae.linearised(attempt.u, attempt.t)
        return tangent - matrix.solve(dae.mass.algebraic(moved.reshape(-1))).reshape(tangent.shape)

    def _is_steep(self, attempt: Attempt, u: Tracer, tangent: Tracer) -> Tracer:
        """Whether the true derivative of `f` along the `tangent` is infinite at the step's end."""
        # A state that has just underflowed to zero may have a tangent that has not.
        tangent = tnp.where(abs(tangent) > float(np.finfo(u.dtype).tiny) ** 0.5, tangent, 0.0)

        def true_slope(system: System, u: Tracer) -> Tracer:
            system = System(system.plan._replace(flattens_roots=False), system.inputs, system.view)
            return system.field(attempt.stretch)(u, attempt.t + attempt.h)

        return ~all_finite(self._along(tangent, true_slope, u))

    def _along(self, tangent: Tracer, function: Callable[[System, Tracer], T], u: Tracer) -> T:
        """The derivative of `function` at `u`, along `tangent` and the parameters' directions."""
        with Tape(reverse=False) as tape:
            u, system = self._watched(tape, u)
            result = function(system, u)
        return tape.push([u, *system.inputs.theta], [tangent, *self.directions], result)

    def _watched(self, tape: Tape, u: Tracer) -> tuple[Tracer, System]:
        u = tape.watch(u)
        theta = [
            x if direction is None else tape.watch(x)
            for x, direction in zip(self.system.inputs.theta, self.directions)
        ]
        return u, self.system.with_theta(theta)

    def _push(
        self, carry: TangentState, attempt: Attempt
    ) -> tuple[Tracer, Tracer | int, Tracer, Tracer, Tree]:
        """The step's end and `error_order`; the tangents of the end, the error and the history."""
        one_step, read = self.system.solver.one_step, list[tuple[Recall, Seen]]()
        with Tape(reverse=False) as tape:
            u, system = self._watched(tape, attempt.u)
            system = system.watching_past(tape, read)
            f = system.field(attempt.stretch, Replaying(tape, attempt.kept))
            history = None if one_step else tape.watch(attempt.state)
            if one_step:
                anew = system.solver.init(f, u, f(u, attempt.t), attempt.t)
                state = map_leaves(tape.remember, anew, attempt.state)
            else:
                state = system.resumed(attempt.fresh, attempt.stretch, u, attempt.t, history)
            method, t, h = attempt.method, attempt.t, attempt.h
            step = method.step(f, u, state, t, h)
            step, dense = system.checked(method, attempt.stretch, f, u, step, t, h)
            piece = Piece.of_step(dense) if dense else None
        order: Tracer | int = system.solver.error_order or 0
        if step.error_order is not None:
            order = step.error_order.astype(u.dtype)
        tangents = [self.pieces.read(recall) for recall, _ in read if self.pieces]
        tangent, errors, history, piece = tape.push(
            [u, history, [seen for _, seen in read], *system.inputs.theta],
            [carry.tangent, carry.history, stop_gradient(tangents), *self.directions],
            (step.u, [step.estimate, *step.candidates], None if one_step else step.state, piece),
        )
        if self.pieces and piece:
            piece = piece._replace(terms=finite_part(piece.terms))
            self.pieces.stack.write(piece, attempt.stretch.recall.pieces)
        return tape.values(step.u), order, tangent, reduce(tnp.maximum, map(abs, errors)), history
