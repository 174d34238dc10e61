"""A plan with its inputs: the right-hand side on each stretch of a solve, and where that ends."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.activations import activations_of
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.delays.echoes import Past
from neuralode.solvers.delays.past import Recall, Seen, Window
from neuralode.solvers.integrate.algebraic import DAE
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.keeping import Kept, Memo, Replaying, afresh
from neuralode.solvers.integrate.plan import Inputs, Placed, Plan
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.solvers.interface import Opened, Pass, Solver, Step, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver, mass_of
from neuralode.solvers.noise.brownian import BrownianPath
from neuralode.solvers.noise.diffusion import Diffusion
from neuralode.solvers.sensitivity.roots import flat_at_zero
from neuralode.solvers.switches.holding import (
    Reading,
    Switches,
    applied,
    field_graph,
    pressure_graph,
    reading_graph,
)
from neuralode.tracing import tnp
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current
from neuralode.tracing.trees import Tree

Velocity = Callable[[Tracer, Tracer], Tracer]  # du/dt, from u and t


class Slide(NamedTuple):
    """The surface along which a solution slides, if it does. Its own modes are those below it."""

    above: Tracer  # the modes on the other side
    lead: Tracer  # the element whose level stays the same, or -1


class Stretch(NamedTuple):
    """A part of the solve on which `f` is smooth. What a problem does not use is `None`."""

    stop: Tracer | None  # the index of the next stop
    modes: Any = None  # of the switches
    slide: Slide | None = None
    since: Any = None  # the last timed switch
    until: Any = None  # the next one, or infinity if none is in sight
    recall: Any = None  # a `Recall`, which changes with each step

    def packed(self) -> Tracer:
        """The modes of one that may slide, as a vector."""
        assert self.slide is not None
        return tnp.concatenate([self.modes, self.slide.above, self.slide.lead[None] * 1.0])

    @staticmethod
    def unpacked(x: Tracer) -> "Stretch":
        modes, above = x[:-1].reshape(2, -1)
        return Stretch(None, modes, Slide(above, counter(x[-1])))

    def map_modes(self, change: Callable[[Tracer], Tracer]) -> "Stretch":
        slide = self.slide and self.slide._replace(above=change(self.slide.above))
        return self._replace(modes=change(self.modes), slide=slide)


def nudge(t: Tracer) -> Tracer:
    """How far from a jump in `f` its value on either side is taken."""
    return TIME_ROUNDING * abs(t) + 1e-290


def carried(velocity: Velocity, u: Tracer, t: Tracer, shift: Tracer | float) -> Tracer:
    """`u` at `t + shift`, for a `shift` whose value is zero but whose derivatives are not.

    Steps are taken at constant times, and this midpoint rule supplies every first and second
    derivative in a time: an end of the span, a save time or an event's. A third would be wrong, so
    a term that adds nothing to the others makes it infinite, and the solve then raises.
    """
    if isinstance(shift, Tracer):
        shift = shift + (shift - stop_gradient(shift)) ** 2.5
    half = weak(0.5 * shift)
    return u + weak(shift) * velocity(u + half * velocity(u, t), t + half)


class PastView(NamedTuple):
    """A delay equation's past, and the way in which one system reads it."""

    past: Past
    read: Callable[[Recall], Seen]  # a tape may watch what it gives
    window: Window | None = None  # that of the stretch in hand

    def frozen(self) -> "PastView":
        return PastView(
            self.past, lambda at: stop_gradient(self.read(at)), stop_gradient(self.window)
        )


class System:
    """A plan with its inputs."""

    def __init__(self, plan: Plan, inputs: Inputs, view: PastView | None = None) -> None:
        self.plan, self.inputs, self.solver, self.view = plan, inputs, plan.solver, view
        self.rows = len(inputs.saves) - 1
        self.mass = mass_of(plan.solver)
        self.constrained = self.mass is not None and self.mass.is_singular
        graph, switches = plan.rhs.function.graph, plan.rhs.function.switches
        self.has_switches = switches is not None
        on_state = switches is not None and switches.on_state > 0
        self.has_firings = bool(plan.triggers) or plan.counts_crossings
        self.restarts = inputs.stops is not None or self.has_firings or self.has_switches
        self.restarts |= plan.solver.place is not None  # where one method takes over from another
        self.cuts_steps = on_state or any(trigger.condition for trigger in plan.triggers)
        self.is_stiff = isinstance(plan.solver, ImplicitSolver) or plan.solver.place is not None
        self.has_defects = self.is_stiff and (self.has_firings or plan.keeps_defects)
        self.slides = on_state and self.mass is None and plan.delays is None
        graph = graph if switches is None else field_graph(switches, self.slides)
        flat = flat_at_zero(graph, plan.extends_roots) if graph and plan.flattens_roots else None
        self.graph, self.has_flat_roots = flat or graph, flat is not None  # of f on a stretch
        found = activations_of(self.graph) if self.graph and current().staging else None
        self.activations = found if found and found.types else None

    @staticmethod
    def of_solve(plan: Plan, inputs: Inputs) -> "System":
        """That which the loop runs. It has room for a past, if it needs one."""
        if plan.delays is None:
            return System(plan, inputs)
        span, lags, solver = (inputs.t0, inputs.t1), inputs.theta[plan.delays.lags], plan.solver
        past = Past(inputs.u0, span, lags, solver.order, solver.degree)
        return System(plan, inputs, PastView(past, past.pieces.read))

    @property
    def past(self) -> Past | None:
        return self.view.past if self.view else None

    @property
    def lags(self) -> Tracer:
        assert self.plan.delays is not None and self.past is not None
        return self.past.resolved(self.inputs.theta[self.plan.delays.lags])

    @property
    def window(self) -> Window:
        assert self.view is not None and self.view.window is not None
        return self.view.window

    def during(self, stretch: Stretch | None) -> "System":
        """The same, with the past that f reads on a stretch."""
        if (view := self.view) is None or stretch is None:
            return self
        window = view.past.window(stretch.recall, view.read(stretch.recall))
        return self._viewing(view._replace(window=window))

    def watching_past(self, tape: Tape, watched: list[tuple[Recall, Seen]]) -> "System":
        """The same, with whatever it reads of the past put on the `tape`, and listed."""
        if (view := self.view) is None:
            return self

        def read(recall: Recall) -> Seen:
            watched.append((recall, tape.watch(view.read(recall))))
            return watched[-1][1]

        return self._viewing(PastView(view.past, read))

    def _viewing(self, view: PastView) -> "System":
        other = copy(self)
        other.view = view
        return other

    def theta_of(self, placed: Placed, t: Tracer) -> list[Tracer]:
        """What a function reads at the time `t`, beside the state."""
        theta = self.inputs.theta[placed.start : placed.stop]
        if placed is self.plan.rhs and self.plan.delays and self.view and self.view.window:
            past = self.window.at(t, self.lags)
            for k in self.plan.delays.slots:
                theta[k - placed.start] = past
        return theta

    @property
    def path(self) -> BrownianPath:
        (u0, _, t0, t1, *_), key, dt = self.inputs, self.inputs.key, self.inputs.dt
        assert self.plan.noise is not None and key is not None and dt is not None
        dt = dt if self.inputs.dtmax is None else tnp.minimum(dt, self.inputs.dtmax)
        return BrownianPath(key, t0, t1, dt, self.plan.noise.form.shape, u0.dtype, self.restarts)

    @property
    def switches(self) -> Switches:
        assert self.plan.rhs.function.switches is not None
        return self.plan.rhs.function.switches

    def frozen(self) -> "System":
        """The same, without derivatives."""
        return System(self.plan, stop_gradient(self.inputs), self.view and self.view.frozen())

    def blank_kept(self, u: Tracer) -> Kept:
        """Arrays like those that a step from `u` keeps."""
        types = self.activations.types if self.activations else []
        inner = [Tracer(arrays.full(x.shape, 0, x.dtype)) for x in types]
        return Kept([u] * self.solver.kept, inner * self.solver.staged)

    def of_method(self, place: int) -> "System":
        """The same, with one of the methods of `Auto`."""
        return System(self.plan._replace(solver=self.solver.methods[place]), self.inputs, self.view)

    def with_theta(self, theta: Sequence[Tracer]) -> "System":
        return System(self.plan, self.inputs._replace(theta=list(theta)), self.view)

    def call(self, placed: Placed, u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        return placed.function(self.theta_of(placed, t), u, self.inputs.users_time(t), *extra)

    def arguments(self, u: Tracer, t: Tracer) -> list[Tracer]:
        """Those of the graph of the switches."""
        theta = self.theta_of(self.plan.rhs, t)[: len(self.switches.varied)]
        return [*theta, u, self.inputs.users_time(t)]

    def read(self, modes: Tracer, u: Tracer, t: Tracer, count: int | None = None) -> Reading:
        """The sides and levels of the first `count` thresholds, or of all."""
        graph = reading_graph(self.switches, count)
        return Reading(*applied(graph, *self.arguments(u, t), modes))

    def pressures(self, stretch: Stretch, u: Tracer, t: Tracer) -> list[Tracer]:
        """How fast the sides below and above a slide would move its level."""
        graph = pressure_graph(self.switches)
        found = applied(graph, *self.arguments(u, t), stretch.modes, *stretch.slide or ())
        return list(map(self.inputs.users_time, found))

    def guarded(self, u: Tracer, t: Tracer) -> list[Tracer]:
        """The arguments of the guard."""
        guard, start = self.plan.rhs.function.guard, self.plan.rhs.start
        assert guard is not None
        theta = self.inputs.theta[start : start + len(guard.graph.inputs) - 2]
        return stop_gradient([*theta, u, self.inputs.users_time(t)])

    def first_stretch(self) -> Stretch:
        inputs = self.inputs
        stop = None if inputs.stops is None else counter(tnp.sum(inputs.stops <= inputs.t0))
        first = Stretch(stop, recall=self.past and self.past.first)
        if not self.has_switches:
            return first
        start = self.during(first).arguments(inputs.u0, inputs.t0)
        modes = self.switches.first_modes(stop_gradient(start))
        never = tnp.zeros_like(inputs.t0) + np.inf
        slide = Slide(modes, counter(-1)) if self.slides else None
        first = first._replace(modes=modes, slide=slide)
        return first._replace(since=-never, until=never) if self.switches.timed else first

    def solver_state(self, stretch: Stretch, u: Tracer, t: Tracer) -> Tree:
        """The method's state, if it starts at this point."""
        f = self.field(stretch)
        return self.solver.init(f, u, f(u, t), t)

    def restarted(self, stretch: Stretch, u: Tracer, t: Tracer, state: Tree) -> Tree:
        """The method's state after a stop or a firing, given the one before."""
        f = self.field(stretch)
        return self.solver.restart(f, u, f(u, t), t, state)

    def resumed(
        self, fresh: Tracer | None, stretch: Stretch, u: Tracer, t: Tracer, state: Tree
    ) -> Tree:
        """The state that a step starts with, from the one that was carried to it.

        A one-step method has been restarted on the spot. Any other is restarted here, by its next
        step, so that the state which a step records is all that derivatives need of its past.
        """
        if fresh is None or self.solver.one_step:
            return state
        f = self.field(stretch)  # outside the branch, since a tape cannot follow a ref into one
        return cond(fresh, lambda: self.solver.restart(f, u, f(u, t), t, state), lambda: state)

    def checked(
        self,
        method: Solver,
        stretch: Stretch,
        f: VectorField,
        u: Tracer,
        step: Step,
        t: Tracer,
        h: Tracer,
    ) -> tuple[Step, DenseOutput | None]:
        """The step, and its piece if there is a past. A lag within the step has read an extension
        of the piece before, and what that missed counts as an error."""
        if self.past is None:
            return step, None
        piece = DenseOutput(t, h, u, method.dense(f, u, step, t, h)).padded(self.past.degree)
        if (error := step.error) is None:
            return step, piece
        missed = self.during(stretch).window.overshoot(piece, self.lags)
        return replace(step, error=error + missed.sum(axis=0)), piece

    def target(self, stretch: Stretch) -> Tracer:
        """The end of a stretch. A switch or an echo that just precedes a stop waits for it."""
        end, stops = self.inputs.t1, self.inputs.stops
        if stops is not None and stretch.stop is not None:
            end = tnp.minimum(row(stops, stretch.stop), end)
        for until in (stretch.until, stretch.recall and stretch.recall.until):
            end = end if until is None else tnp.where(until < end - nudge(end), until, end)
        return end

    def field(self, stretch: Stretch, memo: Memo | None = None) -> VectorField:
        """The right-hand side on a stretch."""
        f = self._field_between(*self.bounds(stretch), stretch, memo)
        f.opened = partial(self._opened, stretch)  # type: ignore[method-assign]
        f.replays = isinstance(memo, Replaying)
        if self.has_firings or self.plan.start_moves:
            f.span = self.inputs.t1 - self.inputs.t0
        return f

    def _opened(self, stretch: Stretch) -> Opened:
        stretch = stop_gradient(stretch)
        if (view := self.view) is None:
            return self.inputs.theta, lambda theta: self.with_theta(theta).field(stretch)

        def field_of(arrays: Sequence[Tracer]) -> VectorField:
            own = self._viewing(PastView(view.past, lambda _: Seen(*arrays[-2:])))
            return own.with_theta(arrays[:-2]).field(stretch)

        return [*self.inputs.theta, *view.read(stretch.recall)], field_of

    def method_at_work(self, role: Pass) -> Solver:
        return self.solver.at_work(self.inputs.u0, self.inputs.tolerance, role)

    def bounds(self, stretch: Stretch) -> tuple[Tracer, Tracer]:
        """The first and last times at which `f` is called on a stretch."""
        low, high, stops, stop = self.inputs.t0, self.inputs.t1, self.inputs.stops, stretch.stop
        before, after = stretch.since, stretch.until
        if stops is not None and stop is not None and self.plan.is_timed:
            last, coming = tnp.where(stop > 0, row(stops, stop - 1), -np.inf), row(stops, stop)
            before = last if before is None else tnp.maximum(before, last)
            after = coming if after is None else tnp.minimum(after, coming)
        if before is not None:
            length = tnp.minimum(after, high) - tnp.maximum(before, low)
            low = tnp.where(before >= low, before + self._inset(before, length), low)
            high = tnp.where(after <= high, after - self._inset(after, length), high)
        return low, high

    def _field_between(
        self, low: Tracer, high: Tracer, stretch: Stretch | None, memo: Memo | None = None
    ) -> VectorField:
        """The right-hand side, never called outside these times. With no stretch, none is held."""
        rhs, sign, own = self.plan.rhs, self.inputs.sign, self.during(stretch)
        modes = []
        if stretch is not None and self.has_switches:
            modes = stop_gradient([stretch.modes, *(stretch.slide or ())])

        def inside(t: Tracer) -> Tracer:
            return t + stop_gradient(tnp.minimum(tnp.maximum(t, low), high) - t)

        def slope(u: Tracer, t: Tracer, through: Memo | None = None) -> Tracer:
            t = inside(t) if rhs.function.timed else t
            args = [*own.theta_of(rhs, t), u]
            time = [self.inputs.users_time(t)] * (rhs.function.timed or bool(modes))
            if stretch is not None and self.activations is not None:
                du = (through.call if through else afresh)(self.activations, [*args, *time, *modes])
            elif stretch is not None and self.graph is not None:
                du = rhs.function.held(self.graph, [*args, *time], *modes)
            else:
                du = rhs.function(args[:-1], u, self.inputs.users_time(t))
            return du if sign is None else weak(sign) * du

        timed = rhs.function.timed or self.past is not None
        if memo is None:
            f = VectorField(slope, timed)
        else:
            f = VectorField(slope, timed, memo.keep, partial(slope, through=memo))
        if noise := self.plan.noise:
            f.noise = Diffusion(
                lambda u, t: self.call(noise.g, u, inside(t)), noise.form, self.path
            )
        return f

    def field_near(self, t: Tracer, side: int, stretch: Stretch | None = None) -> VectorField:
        """The right-hand side just before (-1) or after (1) the constant `t`, inside the span."""
        t0, t1 = self.inputs.t0, self.inputs.t1
        near = t + side * self._inset(t, t1 - t0)
        if stretch is not None and stretch.since is not None and side > 0:
            near = tnp.maximum(near, stretch.since + nudge(t))
        near = tnp.minimum(tnp.maximum(near, t0 + nudge(t0)), t1 - nudge(t1))
        near = tnp.where(near >= t0, near, t0)
        return self._field_between(near, near, stretch)

    def velocity_at(
        self, t: Tracer, side: int, stretch: Stretch | None = None, defect: Tracer | None = None
    ) -> Velocity:
        """du/dt, from `field_near` and the `defect` of defects.py."""
        f = near = self.field_near(t, side, stretch)
        if defect is not None:
            f = VectorField(lambda u, t: near(u, t) + defect, near.timed)
        return f if self.mass is None else self.dae(f).velocity

    def dae(self, f: VectorField) -> DAE:
        """M u' = f, for a system that has a mass matrix."""
        solver = self.solver
        if not isinstance(solver, ImplicitSolver) or solver.mass is None:
            raise TypeError(f"{solver!r} has no mass matrix.")
        return DAE(solver.structure_for(self.inputs.u0), solver.mass, f)

    def consistent_start(self) -> Tracer:
        """u0, with its algebraic unknowns solved for."""
        u0, t0 = self.inputs.u0, self.inputs.t0
        if not self.constrained:
            return u0
        return self.dae(self.field_near(t0, 1)).found_from(u0, t0, self.inputs.tolerance)

    def anchored_start(self, shift: Tracer | float) -> Tracer:
        """u0, with derivatives that keep to the algebraic equations at `t0 + shift`."""
        u0, t0 = self.inputs.u0, self.inputs.t0
        if not self.constrained:
            return u0
        return self.dae(self.field_near(t0, 1)).anchored(u0, t0 + shift)

    def _inset(self, t: Tracer, length: Tracer) -> Tracer:
        """`nudge`, or more where `f` may compare the time with a parameter in single precision."""
        if self.inputs.u0.dtype == np.float64:
            return nudge(t)
        return tnp.maximum(nudge(t), tnp.minimum(2.4e-7 * abs(t), 1e-4 * length))
