"""Switches that the time alone moves. The next is found beforehand, and a step ends on it."""

from typing import NamedTuple

import numpy as np

from neuralode.solvers.integrate.system import Stretch, System, nudge
from neuralode.solvers.switches.holding import Reading
from neuralode.solvers.switches.searching import Search
from neuralode.solvers.switches.sliding import settled
from neuralode.solvers.switches.surfaces import NO_LEAD, probed, surface_at
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer

STEPS_AHEAD = 4
FIRST_STRIDE = 2.0**-10  # of the first step
RESOLUTION = 2.0**-80  # near zero, neighbouring floats are too close to wait for


class Horizon(NamedTuple):
    """How far ahead the timed thresholds have been read."""

    t: Tracer
    sides: Tracer  # there
    stride: Tracer


class Timetable:
    """Looks ahead in a system that has no derivatives."""

    def __init__(self, system: System) -> None:
        self.system, self.switches = system, system.switches

    def start(self, stretch: Stretch, dt: Tracer, moving: bool) -> tuple[Stretch, Horizon]:
        """A switch that a parameter puts on the very start is crossed there, if its time is
        `moving`, so that it has the derivative of a delay."""
        system, modes, cut = self.system, stretch.modes, self.switches.cut
        u, t = system.inputs.u0, system.inputs.t0
        horizon = Horizon(t, modes[:cut], FIRST_STRIDE * dt.astype(np.float64))
        if not moving:
            return stretch, horizon
        before = system.read(modes, u, t - nudge(t)).sides
        has_passed = (before != modes) & (np.arange(len(modes)) < cut)
        has_passed = has_passed & (probed(system, modes, u, t, None) != 0)
        earlier = settled(system, stretch, u, u, t, tnp.where(has_passed, before, np.nan))
        return earlier._replace(until=tnp.where(tnp.any(has_passed), t, np.inf)), horizon

    def look_ahead(
        self, stretch: Stretch, horizon: Horizon, t: Tracer, dt: Tracer
    ) -> tuple[Stretch, Horizon]:
        """Find the next switch, if a step of `dt` could reach it."""
        system, cut, t1 = self.system, self.switches.cut, self.system.inputs.t1
        reach = dt.astype(np.float64)

        def read(time: Tracer) -> Reading:
            return system.read(stretch.modes, system.inputs.u0, time, self.switches.timed)

        def look() -> tuple[Tracer, Horizon]:
            least, most = self.switches.regions(stretch.modes)
            search = Search(read, horizon.t, stretch.modes[:cut], (least[:cut], most[:cut]))
            if self.switches.is_affine:
                exit = search.straight(t1, horizon.stride)
            else:
                end = tnp.minimum(t + STEPS_AHEAD * reach, t1)
                exit = search.sampled(end, horizon.stride, (t1 - system.inputs.t0) / 64)
            low, high, found, stride = search.narrowed(exit, RESOLUTION)
            until = tnp.where(tnp.any(search.is_outside(high)), low.t, high.t)
            return tnp.where(found, until, np.inf), Horizon(high.t, search.sides_at(high), stride)

        wanted = (stretch.until == np.inf) & (horizon.t < tnp.minimum(t + 1.01 * reach, t1))
        until, horizon = cond(wanted, look, lambda: (stretch.until, horizon))
        return stretch._replace(until=until), horizon

    def is_due(self, stretch: Stretch, t: Tracer) -> Tracer:
        return (t + nudge(t) >= stretch.until) & (t < self.system.inputs.t1)

    def cross(
        self, stretch: Stretch, horizon: Horizon, u: Tracer, t: Tracer, dt: Tracer, moving: bool
    ) -> tuple[Stretch, Tracer]:
        """The next stretch, and the lead. If the time is `moving`, surfaces are crossed in turn."""
        modes = stretch.modes
        seen = tnp.concatenate([horizon.sides, modes[self.switches.cut :]])
        group, lead = abs(seen - modes) > 0, counter(NO_LEAD)
        if moving:
            surface = surface_at(self.system, modes, seen, u, horizon.t, tnp.zeros_like(u), dt)
            group, lead = group & surface.shares, tnp.where(surface.arrives, surface.lead, lead)
        forced = tnp.where(group, seen, np.nan)
        later = stretch._replace(since=horizon.t, until=tnp.zeros_like(t) + np.inf)
        return settled(self.system, later, u, u, tnp.maximum(horizon.t, t), forced), lead
