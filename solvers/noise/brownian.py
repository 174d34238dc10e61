"""The Brownian path of a solve, as a pure function of its key and the time.

The span is cut into *cells* of length dt, and each has its own draw. A step that a stop cuts short
takes its share from a Brownian bridge, so stops leave the path at the cells' ends as it was.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.tracing import tnp
from neuralode.tracing.ir import Shape
from neuralode.tracing.primitives.control import cond, for_loop
from neuralode.tracing.primitives.random import Key
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift

HALVINGS = 12  # of a cell, below which the bridge is a straight line
NEAR = 1e-7  # of a cell: a time this close to its end is on it


class BrownianPath(NamedTuple):
    key: Key
    t0: Tracer
    t1: Tracer
    dt: Tracer
    shape: Shape
    dtype: np.dtype
    is_split: bool  # whether a step may end inside a cell

    @property
    def zeros(self) -> Tracer:
        return lift(np.zeros(self.shape, self.dtype), weak=False)

    def _cell(self, t: Tracer) -> Tracer:
        """The number, as a float, of the cell in which a step from `t` lies."""
        slack = NEAR * self.dt + TIME_ROUNDING * tnp.maximum(abs(self.t0), abs(self.t1))
        return tnp.floor((t - self.t0 + slack) * (1 / self.dt))

    def rest_of_cell(self, t: Tracer) -> Tracer:
        return self.t0 + (self._cell(t) + 1) * self.dt - t

    def _draw(self, key: Key, number: Tracer) -> Tracer:
        return key.normal(number, prod(self.shape), self.dtype).reshape(self.shape)

    def increment(self, t: Tracer, h: Tracer) -> Tracer:
        """W(t + h) - W(t), for a step within one cell."""
        cell = self._cell(t)
        whole = self._draw(self.key, counter(cell))
        if not self.is_split:
            return tnp.sqrt(h.astype(self.dtype)) * whole
        start = self.t0 + cell * self.dt
        length = tnp.minimum(self.dt, self.t1 - start)
        low, high = (self._bridge(cell, whole, (x - start) / length) for x in (t, t + h))
        return tnp.sqrt(length.astype(self.dtype)) * (high - low)

    def _bridge(self, cell: Tracer, whole: Tracer, s: Tracer) -> Tracer:
        """At `s`, a standard path from 0 to 1 that rises by `whole`: Lévy's sum of tents."""

        def tents() -> Tracer:
            key = self.key.at(counter(cell), -1)

            def add(_: Tracer, state: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
                total, count = state
                place = tnp.floor(s * count)
                height = (0.5 - abs(s * count - place - 0.5)) / tnp.sqrt(count)
                return total + weak(height) * self._draw(key, counter(count + place)), 2 * count

            return for_loop(0, HALVINGS, add, (weak(s) * whole, lift(1.0, weak=False)))[0]

        is_inside = (s > 2 * NEAR) & (s < 1 - 2 * NEAR)
        return cond(is_inside, tents, lambda: weak(tnp.rint(s)) * whole)


class Walk(NamedTuple):
    """The path as far as a solve has followed it. Within a step that is a straight line."""

    value: Tracer
    owed: Tracer | None  # to the next increment, since an event cut the last step on that line

    @staticmethod
    def start(path: BrownianPath, is_cut: bool) -> "Walk":
        return Walk(path.zeros, path.zeros if is_cut else None)

    def after(self, path: BrownianPath, t: Tracer, h: Tracer, dw: Tracer, cut: Tracer) -> "Walk":
        """Once a step of `h` from `t`, with the increment `dw`, has been followed up to `cut`."""
        if (owed := self.owed) is None:
            return Walk(self.value + dw, None)
        followed = weak((cut - t) / h) * dw
        return Walk(
            self.value + followed,
            cond(
                cut - t < h,
                lambda: owed + path.increment(t, cut - t) - followed,
                lambda: tnp.zeros_like(owed),
            ),
        )
