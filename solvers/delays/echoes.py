"""Following the lags through the past, and the *breaks* in it: times at which u is not smooth.

One lag after a break, f is not smooth: that is its *echo*, on which a step ends. An echo is a break
in its turn, one order smoother, until the method cannot tell.
"""

from math import comb
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.delays.past import WIDTH, Piece, Pieces, Recall, Seen, Window, each
from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Operand, Tracer

MOST_ECHOES = 1000  # of one break, beyond which the smoother ones are left to error control
KINK_DEPTH = 2  # echoes of a stop or a switch; two also carry every second derivative of a jump
REACH = 2.0  # of its own length: how far the last piece is extended, for a lag within the step
SHORTEST_LAG = 16  # times the slack


class _Break(NamedTuple):
    t: Tracer
    piece: Tracer  # the first after it
    depth: Tracer  # how many echoes in a row are still to be followed


def _depth(order: int, lags: int) -> int:
    affordable = [k for k in range(order + 1) if comb(lags + k, k) <= MOST_ECHOES]
    return max(KINK_DEPTH, *affordable)


class Past:
    """That of one solve, which writes it as it goes."""

    def __init__(
        self, u0: Tracer, span: tuple[Tracer, Tracer], lags: Tracer, order: int, degree: int
    ) -> None:
        t0, t1 = stop_gradient(span)
        self.degree, self.depth = degree, _depth(order, len(lags))
        self.slack = 2 * TIME_ROUNDING * tnp.maximum(abs(t0), abs(t1))  # within it, times are one
        self.lags = stop_gradient(self.resolved(lags))
        zero, none = tnp.zeros_like(t0), counter(np.zeros(len(lags)))
        self.pieces = Pieces(Piece.constant(u0, degree, zero))
        self.times, self.breaks = Stack((t0, zero)), Stack(_Break(t0, counter(), counter()))
        self.times.write((t0, zero), 0)
        self.breaks.write(_Break(t0, counter(), counter(self.depth)), 0)
        blank = Recall(none, none, none, counter(1), counter(1), t0, t0, counter(), counter())
        self.first = self.advanced(blank, t0)

    def resolved(self, lags: Tracer) -> Tracer:
        """The lags, none too short for the time to tell it from zero."""
        return lags + stop_gradient(tnp.maximum(SHORTEST_LAG * self.slack - lags, 0.0))

    def window(self, recall: Recall, seen: Seen) -> Window:
        numbers = recall.seen
        times = stop_gradient(each(len(numbers), lambda k: self.times.read(row(numbers, k))))
        starts, lengths = (x.reshape(-1, WIDTH) for x in times)
        return Window(starts, tnp.where(lengths > 0, 1 / lengths, 0.0), seen)

    def has_room(self, recall: Recall) -> Tracer:
        """If not, the program will run again with more."""
        return self.times.holds(tnp.maximum(recall.pieces, recall.breaks))

    def is_due(self, recall: Recall, t: Tracer) -> Tracer:
        return recall.echo <= t + self.slack

    def stepped(self, recall: Recall, dense: DenseOutput, end: Tracer) -> Recall:
        """After a step that is followed up to `end`."""
        self.pieces.stack.write(Piece.of_step(dense), recall.pieces)
        self.times.write(stop_gradient((dense.t, dense.h)), recall.pieces)
        return self.advanced(recall._replace(pieces=recall.pieces + 1), end)

    def jumped(self, recall: Recall, u: Tracer, t: Tracer) -> Recall:
        """After an entry that leaves `u`, at a time `t` that may have derivatives."""
        fixed = stop_gradient(t)
        self.pieces.stack.write(Piece.constant(u, self.degree, t - fixed), recall.pieces)
        self.times.write((fixed, tnp.zeros_like(fixed)), recall.pieces)
        return recall._replace(pieces=recall.pieces + 1)

    def broken(self, recall: Recall, t: Tracer, depth: Tracer | int) -> Recall:
        """With a break at `t`, before the next piece, unless its `depth` is zero."""
        self.breaks.write(_Break(stop_gradient(t), recall.pieces, counter(depth)), recall.breaks)
        return recall._replace(breaks=recall.breaks + counter(depth > 0))

    def passed(self, recall: Recall, t: Tracer) -> Recall:
        """After the echo that is due. Echoes that coincide leave one break."""
        depth = self.breaks.read(row(recall.echoed, recall.lag)).depth - 1
        latest = stop_gradient(self.breaks.read(recall.breaks - 1))
        is_known = (latest.t + self.slack >= t) & (latest.depth >= depth)
        echoed = recall.echoed + counter(np.arange(len(self.lags)) == recall.lag)
        return self.broken(recall._replace(echoed=echoed), t, tnp.where(is_known, 0, depth))

    def advanced(self, recall: Recall, t: Tracer) -> Recall:
        """With each lag on the piece that it reads just after `t`."""
        t = stop_gradient(t)

        def start(piece: Tracer) -> Tracer:
            return stop_gradient(self.times.refs[0].read(piece))

        def advance(k: Operand) -> tuple[Tracer, ...]:
            lag, echoed = row(self.lags, k), row(recall.echoed, k)
            coming = stop_gradient(self.breaks.read(tnp.minimum(echoed, recall.breaks - 1)))
            is_closed = echoed < recall.breaks
            last = tnp.maximum(tnp.where(is_closed, coming.piece, recall.pieces) - 1, 0)
            passed = self.breaks.refs[1].read(tnp.maximum(echoed - 1, 0))
            first = while_loop(
                lambda i: (i < last) & (start(tnp.minimum(i + 1, last)) + lag <= t + self.slack),
                lambda i: i + 1,
                tnp.minimum(tnp.maximum(row(recall.first, k), passed), last),
            )
            begun, length = stop_gradient(self.times.read(tnp.minimum(first + WIDTH, last)))
            end = tnp.where(is_closed, coming.t, begun + (1 + REACH) * length)
            echo = tnp.where(is_closed, coming.t + lag, np.inf)
            source = tnp.minimum(coming.piece, recall.pieces - 1)
            return first, last, tnp.where(first + WIDTH <= last, begun, end) + lag, echo, source

        first, last, ends, echoes, sources = each(len(self.lags), advance)
        lag = counter((-echoes).argmax())
        return recall._replace(
            first=first, last=last, until=ends.min(), echo=row(echoes, lag), lag=lag,
            source=row(sources, lag),
        )  # fmt: skip
