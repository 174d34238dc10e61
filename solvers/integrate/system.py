"""A problem as the loop sees it: a `Plan`, which fixes the program, and the `Inputs` to run it on.

Time only increases here. A solve that may run backward is *mirrored*: its times are multiplied
by `sign`, which is undone whenever one of the user's functions is called.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.step_control import TIME_ROUNDING, Tolerance
from neuralode.solvers.interface import Solver, VectorField
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer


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
    terminal: bool = False
    times: int | None = None
    values: int | None = None


class Plan(NamedTuple):
    solver: Solver
    rhs: Placed
    triggers: tuple[Trigger, ...]
    adaptive: bool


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


def nudge(t: Any) -> Any:
    """How far from a jump in `f` its value on either side is taken."""
    return TIME_ROUNDING * abs(t) + 1e-290


def carried(velocity: Callable[..., Tracer], u: Tracer, t: Tracer, shift: Tracer) -> Tracer:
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

    def with_theta(self, theta: Sequence[Tracer]) -> "System":
        return System(self.plan, self.inputs._replace(theta=list(theta)))

    def call(self, placed: Placed, u: Tracer, t: Tracer, *extra: Tracer) -> Tracer:
        theta = self.inputs.theta[placed.start : placed.stop]
        return placed.function(theta, u, self.inputs.users_time(t), *extra)

    def target(self, stop: Tracer | None) -> Tracer:
        """The end of the stretch before the stop of this index."""
        t1, stops = self.inputs.t1, self.inputs.stops
        return t1 if stops is None else np.minimum(row(stops, stop), t1)

    def field(self, stop: Tracer | None, **options: Any) -> VectorField:
        """The right-hand side on the stretch before the stop of this index."""
        return self.field_between(*self.bounds(stop), **options)

    def bounds(self, stop: Tracer | None) -> tuple[Tracer, Tracer]:
        """The first and last times at which `f` is called on that stretch."""
        low, high, stops = self.inputs.t0, self.inputs.t1, self.inputs.stops
        if stops is not None and stop is not None and self.plan.rhs.function.timed:
            before, after = row(stops, stop - 1), row(stops, stop)
            length = np.minimum(after, high) - np.where(stop > 0, np.maximum(before, low), low)
            low = np.where((stop > 0) & (before >= low), before + self._inset(before, length), low)
            high = np.where(after <= high, after - self._inset(after, length), high)
        return low, high

    def field_between(self, low: Tracer, high: Tracer, **options: Any) -> VectorField:
        """The right-hand side, never called outside these times."""
        rhs, sign = self.plan.rhs, self.inputs.sign

        def slope(u: Tracer, t: Tracer) -> Tracer:
            if rhs.function.timed:
                t = t + stop_gradient(np.minimum(np.maximum(t, low), high) - t)
            du = self.call(rhs, u, t)
            return du if sign is None else weak(sign) * du

        return VectorField(slope, rhs.function.timed, **options)

    def field_near(self, t: Tracer, side: int) -> VectorField:
        """The right-hand side just before (-1) or after (1) the constant `t`, inside the span."""
        t0, t1 = self.inputs.t0, self.inputs.t1
        near = t + side * self._inset(t, t1 - t0)
        near = np.minimum(np.maximum(near, t0 + nudge(t0)), t1 - nudge(t1))
        near = np.where(near >= t0, near, t0)
        return self.field_between(near, near)

    def velocity_at(self, t: Tracer, side: int) -> Callable[[Tracer, Tracer], Tracer]:
        """du/dt, from `field_near`."""
        return partial(self.solver.velocity, self.field_near(t, side))

    def anchored_start(self, shift: Tracer | float) -> Tracer:
        """u0, with derivatives that keep to the algebraic equations at `t0 + shift`."""
        u0, t0 = self.inputs.u0, self.inputs.t0
        if not self.solver.has_mass_matrix:
            return u0
        return self.solver.anchored(self.field_near(t0, 1), u0, t0 + shift)

    def _inset(self, t: Tracer, length: Tracer) -> Tracer:
        """`nudge`, or more where `f` may compare the time with a parameter in single precision."""
        if self.inputs.u0.dtype == np.float64:
            return nudge(t)
        return np.maximum(nudge(t), np.minimum(2.4e-7 * abs(t), 1e-4 * length))
