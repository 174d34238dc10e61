"""Finding the first time at which a level leaves its region."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.solvers.switches.holding import Reading
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.tracer import Tracer, lift

FINEST = 2.0**-30  # of the interval: a stride below this is not refined at once
BENT = 1 / 20  # of the change across four samples: a cubic through them then cannot turn


class Glance(NamedTuple):
    t: Tracer
    sides: Tracer
    levels: Tracer


class Exit(NamedTuple):
    """If `found`, a level leaves its region between these two. Otherwise `high` is the end."""

    low: Glance
    high: Glance
    found: Tracer
    stride: Tracer  # between samples, for the next search


class Search:
    """Of the levels that `read` gives, from the time `start` on. The `modes` hold in `regions`."""

    def __init__(
        self,
        read: Callable[[Tracer], Reading],
        start: Tracer,
        modes: Tracer,
        regions: tuple[Tracer, Tracer],
    ) -> None:
        self.read, self.modes = read, modes
        self.first = self.sample(start)
        # Rounding may start a level just outside. It is let back in, but not further out.
        self.least = tnp.where(self.first.levels < regions[0], self.first.levels, regions[0])
        self.most = tnp.where(self.first.levels > regions[1], self.first.levels, regions[1])

    def sample(self, t: Tracer) -> Glance:
        return Glance(t, *self.read(t))

    def is_outside(self, x: Glance) -> Tracer:
        return (x.levels < self.least) | (x.levels > self.most)

    def has_left(self, x: Glance) -> Tracer:
        """It may also come to rest on the edge of a region that does not include its edge."""
        on_edge = (x.levels == self.least) | (x.levels == self.most)
        has_moved = (x.levels != self.first.levels) & (abs(x.sides - self.modes) > 0)
        return self.is_outside(x) | (on_edge & has_moved)

    def straight(self, end: Tracer, stride: Tracer) -> Exit:
        """For levels that cannot leave and return."""
        last = self.sample(end)
        return Exit(self.first, last, tnp.any(self.has_left(last)), stride)

    def sampled(self, end: Tracer, stride: Tracer, longest: Tracer) -> Exit:
        """Samples lie so close that a level is nearly straight wherever it nears an edge."""
        finest = FINEST * (end - self.first.t) + 16 * TIME_ROUNDING * abs(end)

        def advance(state: tuple[Exit, Tracer]) -> tuple[Exit, Tracer]:
            (_, a, _, stride), least = state
            stride = tnp.maximum(tnp.minimum(stride, longest), least)
            d = self.sample(tnp.minimum(a.t + stride, end))
            b, c = (self.sample(a.t + k / 3 * (d.t - a.t)) for k in (1, 2))
            is_bent = self._is_bent(a.levels, b.levels, c.levels, d.levels)
            onward = Exit(c, d, tnp.any(self.has_left(d)), 2 * stride)
            for low, high in ((b, c), (a, b)):
                found = tnp.any(self.has_left(high))
                onward = choose(found, Exit(low, high, found, stride), onward)
            again = Exit(a, a, lift(False), 0.5 * (d.t - a.t))
            # A level that is all rounding is bent at any stride, which therefore has to grow.
            is_stuck = is_bent & (stride <= least)
            least = tnp.where(is_stuck, 4 * least, tnp.maximum(0.5 * least, finest))
            return choose(is_bent & ~is_stuck, again, onward), least

        start = Exit(self.first, self.first, lift(False), stride)
        return while_loop(lambda s: ~s[0].found & (s[0].high.t < end), advance, (start, finest))[0]

    def _is_bent(self, a: Tracer, b: Tracer, c: Tracer, d: Tracer) -> Tracer:
        rooms = [abs(tnp.minimum(x - self.least, self.most - x)) for x in (a, b, c, d)]
        bend = tnp.maximum(abs(b - a - (d - a) / 3), abs(c - d + (d - a) / 3))
        return tnp.any(bend > BENT * tnp.maximum(abs(d - a), reduce(tnp.minimum, rooms)))

    def narrowed(self, exit: Exit, resolution: float) -> Exit:
        """The exit within that part of its width, or between neighbouring floats."""
        return cond(exit.found, lambda: self._narrow(exit, resolution), lambda: exit)

    def _narrow(self, exit: Exit, resolution: float) -> Exit:
        """By the Illinois method. Each guess keeps further from the ends, so that both close in,
        and so that it ends in bisection where rounding has made the levels flat."""
        narrowest = resolution * (exit.high.t - exit.low.t)
        passes = self.is_outside(exit.high)  # these are followed to just beyond the edge

        def is_wide(b: _Narrowing) -> Tracer:
            return (b.high.t - b.low.t > narrowest) & (b.low.t < b.middle) & (b.middle < b.high.t)

        def has_left(x: Glance) -> Tracer:
            return tnp.where(passes, self.is_outside(x), self.has_left(x))

        def narrow(b: _Narrowing) -> _Narrowing:
            edge = tnp.where(b.high.levels > b.low.levels, self.most, self.least)
            near, far = abs(b.low.levels - edge), b.weight * abs(b.high.levels - edge)
            share = tnp.min(tnp.where(has_left(b.high), near / (near + far), 1.0))
            guess = b.low.t + share * (b.high.t - b.low.t)
            margin = b.caution * tnp.maximum(narrowest, TIME_ROUNDING / 4 * abs(guess))
            guess = tnp.minimum(tnp.maximum(guess, b.low.t + margin), b.high.t - margin)
            x = self.sample(tnp.where(b.high.t - b.low.t > 3 * margin, guess, b.middle))
            left = tnp.any(has_left(x))
            weight = tnp.where(left, 2 * b.weight, 0.5 * b.weight)
            return _Narrowing(
                *(choose(left, b.low, x), choose(left, x, b.high), left),
                tnp.where((left == b.left) & (b.caution > 1), weight, 1.0),
                4 * b.caution,
            )

        one = lift(1.0).astype(np.float64)
        found = while_loop(is_wide, narrow, _Narrowing(exit.low, exit.high, lift(False), one, one))
        return exit._replace(low=found.low, high=found.high)

    def sides_at(self, x: Glance) -> Tracer:
        """The modes, with the new sides of those that have left, or that others have displaced."""
        is_displaced = (x.levels == self.first.levels) & (self.least == self.most)
        return tnp.where(self.has_left(x) | is_displaced, x.sides, self.modes)


class _Narrowing(NamedTuple):
    low: Glance
    high: Glance
    left: Tracer  # whether the last guess became `high`
    weight: Tracer  # of the levels at `high`
    caution: Tracer

    @property
    def middle(self) -> Tracer:
        return self.low.t + 0.5 * (self.high.t - self.low.t)
