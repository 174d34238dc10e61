"""A problem as the loop sees it: a `Plan`, which fixes the program, and the `Inputs` to run it on.

Time only increases here. A solve that may run backward is *mirrored*: its times are multiplied
by `sign`, which is undone whenever one of the user's functions is called.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from neuralode.autodiff.activations import activations_of
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.algebraic import DAE
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.keeping import Kept, Memo
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.solvers.interface import Solver, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver, mass_of
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import current
from neuralode.tracing.trees import Tree

Velocity = Callable[[Tracer, Tracer], Tracer]  # du/dt, from u and t


class UserFunction(Protocol):
    """One of the user's functions, with everything else that it reads made explicit in `theta`."""

    @property
    def timed(self) -> bool: ...

    @property
    def switches(self) -> tuple[int, ...]:
        """The places in its theta of values known to do nothing but place a jump in the result."""

    @property
    def thresholds(self) -> tuple[int, ...] | None:
        """The places in its graph at which the result may jump; `None` if only a tape can tell."""

    @property
    def graph(self) -> Graph | None:
        """Of (*theta, u, t), without the `t` unless it is `timed`; `None` if it runs eagerly."""

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer: ...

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
        self.restarts = inputs.stops is not None or bool(plan.triggers)
        self.has_roots = any(trigger.condition for trigger in plan.triggers)
        self.mass = mass_of(plan.solver)
        self.constrained = self.mass is not None and self.mass.is_singular
        graph = plan.rhs.function.graph
        found = activations_of(graph) if graph is not None and current().staging else None
        self.activations = found if found and found.types else None

    def blank_kept(self, u: Tracer) -> Kept:
        """Arrays like those that a step from `u` keeps."""
        types = self.activations.types if self.activations else []
        inner = [Tracer(arrays.full(x.shape, 0, x.dtype)) for x in types]
        return Kept([u] * self.solver.kept, inner * self.solver.staged)

    def with_theta(self, theta: Sequence[Tracer]) -> "System":
        return System(self.plan, self.inputs._replace(theta=list(theta)))

    def call(self, placed: Placed, u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        theta = self.inputs.theta[placed.start : placed.stop]
        return placed.function(theta, u, self.inputs.users_time(t), *extra)

    def first_stop(self) -> Tracer | None:
        """The index of the first stop after the start."""
        stops = self.inputs.stops
        return None if stops is None else counter(tnp.sum(stops <= self.inputs.t0))

    def solver_state(self, stop: Tracer | None, u: Tracer, t: Tracer) -> Tree:
        """The method's state, if it starts at this point."""
        f = self.field(stop)
        return self.solver.init(f, u, f(u, t), t)

    def restarted(self, stop: Tracer | None, u: Tracer, t: Tracer, state: Tree) -> Tree:
        """The method's state after a stop or a firing, given the one before."""
        f = self.field(stop)
        return self.solver.restart(f, u, f(u, t), t, state)

    def resumed(
        self, fresh: Tracer | None, stop: Tracer | None, u: Tracer, t: Tracer, state: Tree
    ) -> Tree:
        """The state that a step starts with, from the one that was carried to it.

        A one-step method has been restarted on the spot. Any other is restarted here, by its next
        step, so that the state which a step records is all that derivatives need of its past.
        """
        if fresh is None or self.solver.one_step:
            return state
        return cond(fresh, lambda: self.restarted(stop, u, t, state), lambda: state)

    def target(self, stop: Tracer | None) -> Tracer:
        """The end of the stretch before the stop of this index."""
        t1, stops = self.inputs.t1, self.inputs.stops
        return t1 if stops is None or stop is None else tnp.minimum(row(stops, stop), t1)

    def field(self, stop: Tracer | None, memo: Memo | None = None) -> VectorField:
        """The right-hand side on the stretch before the stop of this index."""
        return self.field_between(*self.bounds(stop), memo)

    def bounds(self, stop: Tracer | None) -> tuple[Tracer, Tracer]:
        """The first and last times at which `f` is called on that stretch."""
        low, high, stops = self.inputs.t0, self.inputs.t1, self.inputs.stops
        if stops is not None and stop is not None and self.plan.rhs.function.timed:
            before, after = row(stops, stop - 1), row(stops, stop)
            length = tnp.minimum(after, high) - tnp.where(stop > 0, tnp.maximum(before, low), low)
            low = tnp.where((stop > 0) & (before >= low), before + self._inset(before, length), low)
            high = tnp.where(after <= high, after - self._inset(after, length), high)
        return low, high

    def field_between(self, low: Tracer, high: Tracer, memo: Memo | None = None) -> VectorField:
        """The right-hand side, never called outside these times."""
        rhs, sign = self.plan.rhs, self.inputs.sign

        def slope(u: Tracer, t: Tracer, through: Memo | None = None) -> Tracer:
            if rhs.function.timed:
                t = t + stop_gradient(tnp.minimum(tnp.maximum(t, low), high) - t)
            if through is None or self.activations is None:
                du = self.call(rhs, u, t)
            else:
                time = [self.inputs.users_time(t)] * rhs.function.timed
                du = through.call(
                    self.activations, [*self.inputs.theta[rhs.start : rhs.stop], u, *time]
                )
            return du if sign is None else weak(sign) * du

        if memo is None:
            return VectorField(slope, rhs.function.timed)
        return VectorField(slope, rhs.function.timed, memo.keep, partial(slope, through=memo))

    def field_near(self, t: Tracer, side: int) -> VectorField:
        """The right-hand side just before (-1) or after (1) the constant `t`, inside the span."""
        t0, t1 = self.inputs.t0, self.inputs.t1
        near = t + side * self._inset(t, t1 - t0)
        near = tnp.minimum(tnp.maximum(near, t0 + nudge(t0)), t1 - nudge(t1))
        near = tnp.where(near >= t0, near, t0)
        return self.field_between(near, near)

    def velocity_at(self, t: Tracer, side: int) -> Velocity:
        """du/dt, from `field_near`."""
        f = self.field_near(t, side)
        return f if self.mass is None else self.dae(f).velocity

    def dae(self, f: VectorField) -> DAE:
        """M u' = f, for a system that has a mass matrix."""
        solver = self.solver
        if not isinstance(solver, ImplicitSolver) or solver.mass is None:
            raise TypeError(f"{solver!r} has no mass matrix.")
        return DAE(solver.structure_for(self.inputs.u0), solver.mass, f)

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
