"""Noticing that a solve which is being differentiated has crossed a jump in `f`.

If the time of the crossing depends on what is differentiated, the derivative has a term that no
step sees. A step that crosses a threshold is bisected down to it, to tell a jump from a kink.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.base import Array, Field
from neuralode.solvers.dense import weak
from neuralode.solvers.storage import counter
from neuralode.solvers.system import System
from neuralode.solvers.thresholds import moved_by, sides_graph
from neuralode.tracing import control
from neuralode.tracing.tracer import Tracer, lift

LOOKS = 8  # crossings of one threshold, after which it counts as a kink
BISECTIONS = 30
FLANK = 2.0**-16  # of the step: beside the threshold, f changes smoothly over this much
STEEPER = 4.0  # a jump is this many times the change over both flanks
HARMLESS = 100.0  # relative tolerances, up to which a jump hardly changes the derivative


class Watch(NamedTuple):
    """What the sentry carries from step to step."""

    looks: Array  # for each threshold
    found: Array  # the time of the first jump, or NaN


class _Chord(NamedTuple):
    """The straight line across a step."""

    u: Array
    t: Array
    du: Array
    dt: Array

    def at(self, s: Array) -> tuple[Array, Array]:
        return self.u + weak(s) * self.du, self.t + s * self.dt

    def beside(self, s: Array, side: int) -> tuple[Array, Array]:
        """A little way on from `s`, and far enough for rounding to show it."""
        u, t = self.at(s + side * FLANK)
        return u + side * 16 * float(np.finfo(u.dtype).eps) * abs(u) * np.sign(self.du), t


class Sentry:
    """Watches the thresholds at these `places` among the operations of `f`."""

    def __init__(self, system: System, places: tuple[int, ...], on_state: bool) -> None:
        self.system, self.count = System(system.plan, stop_gradient(system.inputs)), len(places)
        rhs: Any = system.plan.rhs
        graph = sides_graph(rhs.function.graph, places)

        def sides(theta: Sequence[Array], u: Array, t: Array) -> list[Array]:
            args = [*theta, u, t] if rhs.function.timed else [*theta, u]
            return list(map(Tracer, control.call(graph, *[x.value for x in args])))

        self.sides = rhs._replace(function=sides)
        # A stop gives a moving switch no derivative, so that is looked for across stops too. A
        # timed event does give it one.
        self.across_stops = not on_state and system.inputs.schedule is None

    @staticmethod
    def of(system: System, active: Sequence[bool]) -> "Sentry | None":
        """That of a solve differentiated in the `active` elements of theta, if it needs one."""
        rhs: Any = system.plan.rhs
        if not rhs.function.thresholds:
            return None
        graph, state = rhs.function.graph, rhs.stop - rhs.start
        parameters = [k for k in range(state) if active[rhs.start + k]]
        moved = set(moved_by(graph, (*parameters, state))).intersection(rhs.function.thresholds)
        on_state = not moved.isdisjoint(moved_by(graph, (state,)))
        return Sentry(system, tuple(sorted(moved)), on_state) if moved else None

    def start(self) -> Watch:
        return Watch(counter(np.zeros(self.count)), lift(np.nan).astype(np.float64))

    def review(self, watch: Watch, stop: Any, start: Any, end: Any, accepted: Array) -> Watch:
        """After an attempt from `start` to `end`, each a state and a time."""
        watch, start, end = stop_gradient((watch, start, end))
        low, high = self.system.bounds(None if self.across_stops else stop)
        wanted = (watch.looks < LOOKS) & (watch.found != watch.found)

        def sides(u: Array, t: Array) -> Any:
            return self.system.call(self.sides, u, np.minimum(np.maximum(t, low), high))

        def compare() -> Watch:
            first = sides(*start)

            def crossed(u: Array, t: Array) -> Array:
                return wanted & np.stack([np.any(a != b) for a, b in zip(first, sides(u, t))])

            f = self.system.field_between(low, high)
            return control.cond(
                np.any(crossed(*end)),
                lambda: self._look(watch, f, crossed, start, end),
                lambda: watch,
            )

        return control.cond(accepted & np.any(wanted), compare, lambda: watch)

    def _look(self, watch: Watch, f: Field, crossed: Any, start: Any, end: Any) -> Watch:
        chord = _Chord(start[0], start[1], end[0] - start[0], end[1] - start[1])

        def halve(_: Array, bracket: Any) -> Any:
            low, high, which = bracket
            middle = 0.5 * (low + high)
            now = crossed(*chord.at(middle))
            past = np.any(now)
            return (
                np.where(past, low, middle),
                np.where(past, middle, high),
                np.where(past, now, which),
            )

        zero = lift(0.0).astype(np.float64)
        low, high, which = control.for_loop(0, BISECTIONS, halve, (zero, zero + 1, crossed(*end)))
        # Rounding may leave the chord's own end short of the threshold.
        past = tuple(np.where(high == 1, x, y) for x, y in zip(end, chord.at(high)))
        jumps = self._jumps(f, chord.beside(low, -1), chord.at(low), past, chord.beside(high, 1))
        # A state that has stood exactly on a threshold leaves it at a time that something else
        # decides. Only an event or a fixed step is likely to end on one in passing.
        plain = self.system.plan.adaptive and not self.system.has_roots
        leaves = (low == 0) & (plain | (chord.t == self.system.inputs.t0))
        leaves = leaves & ~np.any(crossed(chord.u, past[1]))
        found = np.where(jumps & ~leaves, past[1], watch.found)
        return Watch(watch.looks + counter(which & ~leaves), found)

    def _jumps(self, f: Field, *points: Any) -> Array:
        """Whether `f` jumps between the middle two of four points."""
        earlier, before, after, later = (f(*point) for point in points)
        inputs, jump = self.system.inputs, abs(after - before)
        harmless = np.maximum(HARMLESS * inputs.tolerance.rtol, 1e3 * np.finfo(jump.dtype).eps)
        smooth = STEEPER * (abs(before - earlier) + abs(later - after))
        stands_out = jump > smooth + np.minimum(harmless, 0.01) * (abs(before) + abs(after))
        shows = jump * weak(inputs.t1 - inputs.t0) > inputs.tolerance.allowed(abs(points[1][0]))
        return np.any(stands_out & shows)
