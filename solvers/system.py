"""A problem as the loop sees it: a `Plan`, which fixes the program, and the `Inputs` to run it on.

Time only increases here. A solve that may run backward is *mirrored*: its times are multiplied
by `sign`, which is undone whenever one of the user's functions is called.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.base import Array, Field, Solver
from neuralode.solvers.dense import weak
from neuralode.solvers.stepsize import TIME_ROUNDING, Tolerance
from neuralode.solvers.storage import row


class Function(Protocol):
    """One of the user's functions, with everything else that it reads made explicit in `theta`."""

    @property
    def timed(self) -> bool: ...

    @property
    def switches(self) -> tuple[int, ...]:
        """The places in its theta of values known to do nothing but place a jump in the result."""

    @property
    def thresholds(self) -> tuple[int, ...] | None:
        """The places in its graph at which the result may jump; `None` if only a tape can tell."""

    def __call__(self, theta: Sequence[Array], u: Array, t: Array, *extra: Array) -> Array: ...

    def __hash__(self) -> int: ...


class Placed(NamedTuple):
    """A function, and its part of `Inputs.theta`."""

    function: Function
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

    times: Array
    events: Array
    places: Array


class Inputs(NamedTuple):
    """Lists of times are sorted and end with infinity. Only `u0` and `theta` have derivatives."""

    u0: Array
    theta: list[Array]
    t0: Array
    t1: Array
    saves: Array
    stops: Array | None
    schedule: Schedule | None
    sign: Array | None
    tolerance: Tolerance
    dt: Array | None
    dtmax: Array | None
    maxiters: Array

    def users_time(self, t: Array) -> Array:
        """The solver's clock always runs forward, so for a backward span it is mirrored."""
        return t if self.sign is None else self.sign * t


def nudge(t: Any) -> Any:
    """How far from a jump in `f` its value on either side is taken."""
    return TIME_ROUNDING * abs(t) + 1e-290


def carried(velocity: Callable[..., Array], u: Array, t: Array, shift: Array) -> Array:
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

    def with_theta(self, theta: Sequence[Array]) -> "System":
        return System(self.plan, self.inputs._replace(theta=list(theta)))

    def call(self, placed: Placed, u: Array, t: Array, *extra: Array) -> Array:
        theta = self.inputs.theta[placed.start : placed.stop]
        return placed.function(theta, u, self.inputs.users_time(t), *extra)

    def target(self, stop: Array | None) -> Array:
        """The end of the stretch before the stop of this index."""
        t1, stops = self.inputs.t1, self.inputs.stops
        return t1 if stops is None else np.minimum(row(stops, stop), t1)

    def field(self, stop: Array | None, **options: Any) -> Field:
        """The right-hand side on the stretch before the stop of this index."""
        return self.field_between(*self.bounds(stop), **options)

    def bounds(self, stop: Array | None) -> tuple[Array, Array]:
        """The first and last times at which `f` is called on that stretch."""
        low, high, stops = self.inputs.t0, self.inputs.t1, self.inputs.stops
        if stops is not None and stop is not None and self.plan.rhs.function.timed:
            before, after = row(stops, stop - 1), row(stops, stop)
            length = np.minimum(after, high) - np.where(stop > 0, np.maximum(before, low), low)
            low = np.where((stop > 0) & (before >= low), before + self._inset(before, length), low)
            high = np.where(after <= high, after - self._inset(after, length), high)
        return low, high

    def field_between(self, low: Array, high: Array, **options: Any) -> Field:
        """The right-hand side, never called outside these times."""
        rhs, sign = self.plan.rhs, self.inputs.sign

        def slope(u: Array, t: Array) -> Array:
            if rhs.function.timed:
                t = t + stop_gradient(np.minimum(np.maximum(t, low), high) - t)
            du = self.call(rhs, u, t)
            return du if sign is None else weak(sign) * du

        return Field(slope, rhs.function.timed, **options)

    def field_near(self, t: Array, side: int) -> Field:
        """The right-hand side just before (-1) or after (1) the constant `t`, inside the span."""
        t0, t1 = self.inputs.t0, self.inputs.t1
        near = t + side * self._inset(t, t1 - t0)
        near = np.minimum(np.maximum(near, t0 + nudge(t0)), t1 - nudge(t1))
        near = np.where(near >= t0, near, t0)
        return self.field_between(near, near)

    def velocity_at(self, t: Array, side: int) -> Callable[[Array, Array], Array]:
        """du/dt, from `field_near`."""
        return partial(self.solver.velocity, self.field_near(t, side))

    def _inset(self, t: Array, length: Array) -> Array:
        """`nudge`, or more where `f` may compare the time with a parameter in single precision."""
        if self.inputs.u0.dtype == np.float64:
            return nudge(t)
        return np.maximum(nudge(t), np.minimum(2.4e-7 * abs(t), 1e-4 * length))
