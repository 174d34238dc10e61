"""A problem as the loop sees it: a `Plan`, which fixes the program, and the `Inputs` to run it on.

Time only increases here. A solve that may run backward is *mirrored*: its times are multiplied
by `sign`, which is undone whenever one of the user's functions is called.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from neuralode.autodiff.activations import activations_of
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.algebraic import DAE
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.keeping import Kept, Memo, Replaying
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.solvers.interface import Opened, Pass, Solver, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver, mass_of
from neuralode.solvers.norms import Tolerance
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
from neuralode.tracing.ir import Graph
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current
from neuralode.tracing.trees import Tree

Velocity = Callable[[Tracer, Tracer], Tracer]  # du/dt, from u and t
# The number, from 1, of the first operation in f that fails at (theta, u, t), or 0.
Culprit = Callable[[Sequence[Tracer], Tracer, Tracer], Tracer]


class Guard(NamedTuple):
    """Of a function that was traced only along the paths that it had taken."""

    graph: Graph  # whether (*theta, u, t) lie on one of them
    missed: Callable[..., None]  # is given those that do not


class UserFunction(Protocol):
    """One of the user's functions, with everything else that it reads made explicit in `theta`."""

    @property
    def timed(self) -> bool: ...

    @property
    def switches(self) -> Switches | None:
        """Its thresholds that are held. Their graph takes the first elements of its theta."""

    @property
    def hides_jumps(self) -> bool:
        """Whether it may have others, which cannot be."""

    @property
    def on_jump(self) -> Callable[[], None] | None:
        """If it runs eagerly: what to call on meeting one of those, to start again with it held."""

    @property
    def guard(self) -> Guard | None: ...

    @property
    def graph(self) -> Graph | None:
        """Of (*theta, u, t), without the `t` unless it is `timed`; `None` if it runs eagerly."""

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer: ...

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        """Its value, by another form of its `graph`, which holds any switches in these `modes`."""

    def __hash__(self) -> int: ...


class Placed(NamedTuple):
    """A function, and its part of `Inputs.theta`."""

    function: UserFunction
    start: int
    stop: int


class Trigger(NamedTuple):
    """An event. It has a `condition`, or else `times`, which like `values` is a place in theta."""

    affect: Placed | None
    capacity: int  # how many firings are logged
    limited: bool = False  # whether a firing beyond those is a failure
    condition: Placed | None = None
    direction: int = 0
    terminal: int = 0  # the firing that ends the solve, counted from 1; 0 if none does
    times: int | None = None
    values: int | None = None

    def ends(self, earlier: Tracer) -> Tracer | bool:
        """Whether the firing after so many `earlier` ones ends the solve."""
        return earlier == self.terminal - 1 if self.terminal > 1 else bool(self.terminal)


class Plan(NamedTuple):
    solver: Solver
    rhs: Placed
    triggers: tuple[Trigger, ...]
    adaptive: bool
    compensated: bool  # whether the steps' changes are summed with their rounding made good
    notes_sizes: bool  # whether it looks for components that are lost in atol
    controls_tangents: bool  # whether derivatives have a say in the steps
    flattens_roots: bool = False  # see roots.py
    extends_roots: bool = False
    keeps_modes: bool = False  # for derivatives in times, since on a surface the slope is not f
    culprit: Culprit | None = None  # None: nothing in f can fail
    names_stiffness: bool = False  # whether a stall is examined for it

    @property
    def has_crossings(self) -> bool:
        """Whether crossing a switch may change the state or a derivative, and so is a firing."""
        switches, mass = self.rhs.function.switches, mass_of(self.solver)
        constrained = mass is not None and mass.is_singular
        return bool(switches and (switches.on_state or switches.times_move or constrained))


class Schedule(NamedTuple):
    """The firings of all timed events in order, each with its event and its place in that."""

    times: Tracer
    events: Tracer
    places: Tracer


class Inputs(NamedTuple):
    """Lists of times are sorted and end with infinity. Only `u0` and `theta` have derivatives."""

    u0: Tracer
    theta: list[Tracer]
    t0: Tracer
    t1: Tracer
    saves: Tracer
    stops: Tracer | None
    schedule: Schedule | None
    sign: Tracer | None
    tolerance: Tolerance
    dt: Tracer | None
    dtmax: Tracer | None
    maxiters: Tracer

    def users_time(self, t: Tracer) -> Tracer:
        """The solver's clock always runs forward, so for a backward span it is mirrored."""
        return t if self.sign is None else self.sign * t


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
    derivative in a time: an end of the span, a save time or an event's.
    """
    half = weak(0.5 * shift)
    return u + weak(shift) * velocity(u + half * velocity(u, t), t + half)


class System:
    """A plan with its inputs."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self.inputs, self.solver = plan, inputs, plan.solver
        self.rows = len(inputs.saves) - 1
        self.mass = mass_of(plan.solver)
        self.constrained = self.mass is not None and self.mass.is_singular
        graph, switches = plan.rhs.function.graph, plan.rhs.function.switches
        self.has_switches = switches is not None
        on_state = switches is not None and switches.on_state > 0
        self.restarts = inputs.stops is not None or bool(plan.triggers) or self.has_switches
        self.restarts |= plan.solver.place is not None  # where one method takes over from another
        self.cuts_steps = on_state or any(trigger.condition for trigger in plan.triggers)
        self.slides = on_state and self.mass is None
        self.has_firings = bool(plan.triggers) or plan.has_crossings
        graph = graph if switches is None else field_graph(switches, self.slides)
        flat = flat_at_zero(graph, plan.extends_roots) if graph and plan.flattens_roots else None
        self.graph, self.has_flat_roots = flat or graph, flat is not None  # of f on a stretch
        found = activations_of(self.graph) if self.graph and current().staging else None
        self.activations = found if found and found.types else None

    @property
    def switches(self) -> Switches:
        assert self.plan.rhs.function.switches is not None
        return self.plan.rhs.function.switches

    def frozen(self) -> "System":
        """The same, without derivatives."""
        return System(self.plan, stop_gradient(self.inputs))

    def blank_kept(self, u: Tracer) -> Kept:
        """Arrays like those that a step from `u` keeps."""
        types = self.activations.types if self.activations else []
        inner = [Tracer(arrays.full(x.shape, 0, x.dtype)) for x in types]
        return Kept([u] * self.solver.kept, inner * self.solver.staged)

    def of_method(self, place: int) -> "System":
        """The same, with one of the methods of `Auto`."""
        return System(self.plan._replace(solver=self.solver.methods[place]), self.inputs)

    def with_theta(self, theta: Sequence[Tracer]) -> "System":
        return System(self.plan, self.inputs._replace(theta=list(theta)))

    def call(self, placed: Placed, u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        theta = self.inputs.theta[placed.start : placed.stop]
        return placed.function(theta, u, self.inputs.users_time(t), *extra)

    def arguments(self, u: Tracer, t: Tracer) -> list[Tracer]:
        """Those of the graph of the switches."""
        start = self.plan.rhs.start
        theta = self.inputs.theta[start : start + len(self.switches.varied)]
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
        if not self.has_switches:
            return Stretch(stop)
        modes = self.switches.first_modes(stop_gradient(self.arguments(inputs.u0, inputs.t0)))
        never = tnp.zeros_like(inputs.t0) + np.inf
        slide = Slide(modes, counter(-1)) if self.slides else None
        return Stretch(stop, modes, slide, *(-never, never) * bool(self.switches.timed))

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
        return cond(fresh, lambda: self.restarted(stretch, u, t, state), lambda: state)

    def target(self, stretch: Stretch) -> Tracer:
        """The end of a stretch. A timed switch that just precedes a stop waits for it."""
        end, stops = self.inputs.t1, self.inputs.stops
        if stops is not None and stretch.stop is not None:
            end = tnp.minimum(row(stops, stretch.stop), end)
        if stretch.until is None:
            return end
        return tnp.where(stretch.until < end - nudge(end), stretch.until, end)

    def field(self, stretch: Stretch, memo: Memo | None = None) -> VectorField:
        """The right-hand side on a stretch."""
        f = self._field_between(*self.bounds(stretch), stretch, memo)
        f.opened = partial(self._opened, stretch)  # type: ignore[method-assign]
        f.replays = isinstance(memo, Replaying)
        return f

    def _opened(self, stretch: Stretch) -> Opened:
        stretch = stop_gradient(stretch)
        return self.inputs.theta, lambda theta: self.with_theta(theta).field(stretch)

    def method_at_work(self, role: Pass) -> Solver:
        return self.solver.at_work(self.inputs.u0, self.inputs.tolerance, role)

    def bounds(self, stretch: Stretch) -> tuple[Tracer, Tracer]:
        """The first and last times at which `f` is called on a stretch."""
        low, high, stops, stop = self.inputs.t0, self.inputs.t1, self.inputs.stops, stretch.stop
        before, after = stretch.since, stretch.until
        if stops is not None and stop is not None and self.plan.rhs.function.timed:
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
        rhs, sign = self.plan.rhs, self.inputs.sign
        modes = []
        if stretch is not None and self.has_switches:
            modes = stop_gradient([stretch.modes, *(stretch.slide or ())])

        def slope(u: Tracer, t: Tracer, through: Memo | None = None) -> Tracer:
            if rhs.function.timed:
                t = t + stop_gradient(tnp.minimum(tnp.maximum(t, low), high) - t)
            args = [*self.inputs.theta[rhs.start : rhs.stop], u]
            time = [self.inputs.users_time(t)] * (rhs.function.timed or bool(modes))
            if through is not None and self.activations is not None:
                du = through.call(self.activations, [*args, *time, *modes])
            elif stretch is not None and self.graph is not None:
                du = rhs.function.held(self.graph, [*args, *time], *modes)
            else:
                du = self.call(rhs, u, t)
            return du if sign is None else weak(sign) * du

        if memo is None:
            return VectorField(slope, rhs.function.timed)
        return VectorField(slope, rhs.function.timed, memo.keep, partial(slope, through=memo))

    def field_near(self, t: Tracer, side: int, stretch: Stretch | None = None) -> VectorField:
        """The right-hand side just before (-1) or after (1) the constant `t`, inside the span."""
        t0, t1 = self.inputs.t0, self.inputs.t1
        near = t + side * self._inset(t, t1 - t0)
        if stretch is not None and stretch.since is not None and side > 0:
            near = tnp.maximum(near, stretch.since + nudge(t))
        near = tnp.minimum(tnp.maximum(near, t0 + nudge(t0)), t1 - nudge(t1))
        near = tnp.where(near >= t0, near, t0)
        return self._field_between(near, near, stretch)

    def velocity_at(self, t: Tracer, side: int, stretch: Stretch | None = None) -> Velocity:
        """du/dt, from `field_near`."""
        f = self.field_near(t, side, stretch)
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
