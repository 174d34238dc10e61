"""Noticing that a solve which is being differentiated has crossed a jump in `f`.

If the time of the crossing depends on what is differentiated, the derivative has a term that no
step sees. A step that crosses a threshold is bisected down to it, to tell a jump from a kink.
"""

from collections.abc import Callable, Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.gauges import Gauge, gauge_of
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.system import System
from neuralode.solvers.integrate.thresholds import Reading
from neuralode.solvers.interface import VectorField
from neuralode.tracing import tnp
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer, lift

LOOKS = 8  # crossings of one threshold, after which it counts as a kink
BISECTIONS = 30
FLANK = 2.0**-16  # of the step: beside the threshold, f changes smoothly over this much
STEEPER = 4.0  # a jump is this many times the change over both flanks
HARMLESS = 100.0  # relative tolerances, up to which a jump hardly changes the derivative

_Point = tuple[Tracer, Tracer]  # a state and a time
_Bracket = tuple[Tracer, Tracer, Tracer]
_Read = Callable[[Tracer, Tracer], object]  # the gauge's readings at a point


class Watch(NamedTuple):
    """What the sentry carries from step to step."""

    looks: Tracer  # for each threshold
    found: Tracer  # the time of the first jump, or NaN

    def wanted(self) -> Tracer:
        return (self.looks < LOOKS) & (self.found != self.found)


class _Chord(NamedTuple):
    """The straight line across a step."""

    u: Tracer
    t: Tracer
    du: Tracer
    dt: Tracer

    def at(self, s: Tracer) -> tuple[Tracer, Tracer]:
        return self.u + weak(s) * self.du, self.t + s * self.dt

    def beside(self, s: Tracer, side: int) -> tuple[Tracer, Tracer]:
        """A little way on from `s`, and far enough for rounding to show it."""
        u, t = self.at(s + side * FLANK)
        return u + side * 16 * float(np.finfo(u.dtype).eps) * abs(u) * tnp.sign(self.du), t


class _Search(NamedTuple):
    """The part of a step that has yet to be looked at."""

    watch: Watch
    start: tuple[Tracer, Tracer]
    wanted: Tracer  # the thresholds that are still of interest
    whole: Tracer  # whether it is all of the step


class _Views(NamedTuple):
    """Functions of a state and a time in a search."""

    f: VectorField
    read: _Read
    crossed: Callable[[Tracer, Tracer], Tracer]  # the wanted thresholds that lie behind that point


def sentries(system: System, active: Sequence[bool]) -> list["Sentry"]:
    """Those that a solve needs when it is differentiated in the `active` elements of theta."""
    rhs, schedule = system.plan.rhs, system.inputs.schedule
    own = active[rhs.start : rhs.stop]
    # A stop gives no derivative to a switch that a parameter places, so that is looked for across
    # stops, unless the stop is that of a timed event whose time has a derivative.
    apart = system.inputs.stops is not None
    gauge = gauge_of(rhs.function, own, [True] if apart else [True, False])
    found = [Sentry(system, gauge)] if gauge else []
    if apart and (gauge := gauge_of(rhs.function, own, [False])):
        moving = [x.times is not None and active[x.times] for x in system.plan.triggers]
        barriers: Tracer = lift(np.array([np.nan]))
        if schedule is not None and any(moving):
            barriers = tnp.where(lift(np.array(moving))[schedule.events], schedule.times, np.nan)
        found.append(Sentry(system, gauge, stop_gradient(barriers)))
    return found


class Sentry:
    """Watches the thresholds of a gauge, and looks across the stops that are not `barriers`."""

    def __init__(self, system: System, gauge: Gauge, barriers: Tracer | None = None) -> None:
        self.system = System(system.plan, stop_gradient(system.inputs))
        self.gauge, self.barriers = gauge, barriers
        self.placed = system.plan.rhs._replace(function=gauge)  # type: ignore[arg-type]

    def start(self) -> Watch:
        return Watch(counter(np.zeros(self.gauge.count)), lift(np.nan).astype(np.float64))

    def review(
        self, watch: Watch, stop: Tracer | None, start: _Point, end: _Point, accepted: Tracer
    ) -> Watch:
        """After an attempt from `start` to `end`, each a state and a time."""
        watch, start, end = stop_gradient((watch, start, end))
        low, high = self._bounds(stop)

        def read(u: Tracer, t: Tracer) -> object:
            return self.system.call(self.placed, u, tnp.minimum(tnp.maximum(t, low), high))

        def search(rest: _Search) -> _Search:
            first = read(*rest.start)

            def crossed(u: Tracer, t: Tracer) -> Tracer:
                return rest.wanted & self.gauge.flags(_differ, first, read(u, t))

            ahead, f = crossed(*end), self.system.field_between(low, high)
            return control.cond(
                tnp.any(ahead),
                lambda: self._look(rest, end, ahead, _Views(f, read, crossed)),
                lambda: rest._replace(wanted=ahead),
            )

        whole = _Search(watch, start, accepted & watch.wanted(), lift(True))
        return control.while_loop(lambda rest: tnp.any(rest.wanted), search, whole).watch

    def _bounds(self, stop: Tracer | None) -> tuple[Tracer, Tracer]:
        """The first and last times at which to look on the stretch before this stop."""
        inputs, (low, high) = self.system.inputs, self.system.bounds(stop)
        if self.barriers is None or inputs.stops is None or stop is None:
            return low, high
        before, after = (tnp.any(self.barriers == row(inputs.stops, k)) for k in (stop - 1, stop))
        return tnp.where(before, low, inputs.t0), tnp.where(after, high, inputs.t1)

    def _look(self, rest: _Search, end: _Point, ahead: Tracer, views: _Views) -> _Search:
        """Judge the first crossing of the thresholds `ahead`, and go on from just past it."""
        (u, t), (f, read, crossed) = rest.start, views
        chord = _Chord(u, t, end[0] - u, end[1] - t)
        low, high, which = _bisect(lambda s: crossed(*chord.at(s)), ahead)
        before = chord.at(low)
        # Rounding may leave the chord's own end short of the threshold.
        past = choose(high == 1, end, chord.at(high))
        jumps = self._jumps(f, chord.beside(low, -1), before, past, chord.beside(high, 1))
        if self.system.plan.rhs.function.timed:
            jumps = control.cond(
                jumps,
                lambda: tnp.any(which & ~self._thrown(read, before, past, chord.dt)),
                lambda: lift(False),
            )
        # A state that has stood exactly on a threshold leaves it at a time that something else
        # decides. Only an event or a fixed step is likely to end on one in passing.
        plain = self.system.plan.adaptive and not self.system.has_roots
        leaves = rest.whole & (low == 0) & (plain | (t == self.system.inputs.t0))
        leaves = leaves & ~tnp.any(crossed(u, past[1]))
        found = tnp.where(jumps & ~leaves, past[1], rest.watch.found)
        watch = Watch(rest.watch.looks + counter(which & ~leaves), found)
        return _Search(watch, past, rest.wanted & watch.wanted() & ~(which & leaves), lift(False))

    def _thrown(self, read: _Read, before: _Point, past: _Point, dt: Tracer) -> Tracer:
        """The thresholds that are crossed only because a step in time throws their operands over.

        No small change moves the time of such a crossing.
        """
        (u, early), late = before, past[1]
        # Wide enough that the rounding of a smooth operand does not pass for a step.
        flank = FLANK * dt + sqrt(np.finfo(u.dtype).eps) * abs(late)
        times = (early - flank, early, late, late + flank)

        def thrown(beyond: Reading, *passing: Reading) -> Tracer:
            steps = _excess(*[x.level for x in passing]) > 0
            return tnp.all(steps | (passing[1].side == beyond.side))

        return self.gauge.flags(thrown, read(*past), *[read(u, t) for t in times])

    def _jumps(self, f: VectorField, *points: _Point) -> Tracer:
        """Whether `f` jumps between the middle two of four points."""
        earlier, before, after, later = (f(*point) for point in points)
        inputs, jump = self.system.inputs, abs(after - before)
        harmless = tnp.maximum(HARMLESS * inputs.tolerance.rtol, 1e3 * np.finfo(jump.dtype).eps)
        least = tnp.minimum(harmless, 0.01) * (abs(before) + abs(after))
        stands_out = _excess(earlier, before, after, later) > least
        shows = jump * weak(inputs.t1 - inputs.t0) > inputs.tolerance.allowed(abs(points[1][0]))
        return tnp.any(stands_out & shows)


def _differ(a: Reading, b: Reading) -> Tracer:
    return tnp.any(a.side != b.side)


def _excess(earlier: Tracer, before: Tracer, after: Tracer, later: Tracer) -> Tracer:
    """By how much the change between the middle two of four values is more than a smooth one."""
    return abs(after - before) - STEEPER * (abs(before - earlier) + abs(later - after))


def _bisect(crossed: Callable[[Tracer], Tracer], at_end: Tracer) -> _Bracket:
    """A narrow bracket in [0, 1] around a first crossing, and the thresholds crossed in it."""

    def halve(_: Tracer, bracket: _Bracket) -> _Bracket:
        low, high, which = bracket
        middle = 0.5 * (low + high)
        now = crossed(middle)
        past = tnp.any(now)
        return (
            tnp.where(past, low, middle),
            tnp.where(past, middle, high),
            tnp.where(past, now, which),
        )

    zero = lift(0.0).astype(np.float64)
    return control.for_loop(0, BISECTIONS, halve, (zero, zero + 1, at_end))
