"""The past of a delay equation: a polynomial *piece* for each entry, read through a *window*.

Piece 0 is the first state, and entry n leaves piece n + 1; that of a firing has no length. A step
sees `WIDTH` pieces for each lag, as plain arrays. So it stays a pure function, which any method can
take and any tape can follow, and it is kept short enough to need no more of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.solvers.integrate.dense_output import DenseOutput
from neuralode.tracing import tnp, trees
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.primitives.stacks import Stack, row
from neuralode.tracing.tracer import Operand, Tracer
from neuralode.tracing.trees import T

WIDTH = 3
UNROLLED = 12  # turns, beyond which a loop compiles faster


def each(count: int, function: Callable[[Operand], T]) -> T:
    """The stacked results of `function`, which may use refs, on the numbers below `count`."""
    if count <= UNROLLED:
        return trees.map_leaves(lambda *rows: tnp.stack(rows), *map(function, range(count)))
    rows = Stack(first := function(0), count)
    rows.write(first, 0)
    for_loop(1, count, lambda k, _: rows.write(function(k), k), None)
    return rows.read()


class Piece(NamedTuple):
    """The part of a piece that has derivatives."""

    terms: Tracer  # of the polynomial, lowest first
    shift: Tracer  # zero, with the derivatives of a firing's time

    @staticmethod
    def of_step(dense: DenseOutput) -> "Piece":
        return Piece(tnp.stack([dense.u, *dense.coefficients]), tnp.zeros_like(dense.t))

    @staticmethod
    def constant(u: Tracer, degree: int, shift: Tracer) -> "Piece":
        return Piece(tnp.stack([u, *[tnp.zeros_like(u)] * degree]), shift)


class Recall(NamedTuple):
    """Where the lags stand in the past. The first three have an element for each lag."""

    echoed: Tracer  # how many breaks it has passed
    first: Tracer  # the piece that it has reached
    last: Tracer  # the last piece before its next break
    pieces: Tracer  # how many there are
    breaks: Tracer
    until: Tracer  # where a step must end
    echo: Tracer  # the time of the next one
    lag: Tracer  # whose echo that is
    source: Tracer  # the piece of the break that it repeats

    @property
    def seen(self) -> Tracer:
        """The numbers of the pieces in the window, lag by lag."""
        rows = self.first[:, None] + np.arange(WIDTH, dtype=np.int32)
        return tnp.minimum(rows, self.last[:, None]).reshape(-1)


class Seen(NamedTuple):
    """What a step or an echo reads of the pieces."""

    terms: Tracer  # a row for each piece in the window
    shift: Tracer  # that of the next echo's source


class Pieces:
    """A stack of pieces, or of their tangents or cotangents."""

    def __init__(self, first: Piece) -> None:
        self.stack = Stack(first)
        self.stack.write(first, 0)

    def read(self, recall: Recall) -> Seen:
        (terms, shifts), seen = self.stack.refs, recall.seen
        return Seen(each(len(seen), lambda k: terms.read(row(seen, k))), shifts.read(recall.source))

    def add(self, recall: Recall, bar: Seen) -> None:
        """The transpose of `read`."""
        (terms, shifts), seen = self.stack.refs, recall.seen
        for_loop(0, len(seen), lambda k, _: terms.add(row(bar.terms, k), row(seen, k)), None)
        shifts.add(bar.shift, recall.source)


class Window(NamedTuple):
    starts: Tracer  # (lags, WIDTH)
    rates: Tracer  # one over each piece's length, or zero
    seen: Seen

    def at(self, t: Tracer, lags: Tracer) -> Tracer:
        """u(t - lag) for each lag. Beyond the window, its outer pieces are extended."""
        terms, elapsed = self.seen.terms, t - (self.starts + lags[:, None])
        count = tnp.sum(elapsed[:, 1:] >= 0, axis=1)
        is_chosen = count[:, None] == np.arange(WIDTH)
        s = tnp.where(is_chosen, elapsed * self.rates, 0.0).astype(terms.dtype)
        powers = [is_chosen.astype(terms.dtype), s]
        while len(powers) < terms.shape[1]:
            powers.append(powers[-1] * s)
        weights = tnp.stack(powers, axis=-1).reshape(len(lags), -1, 1)
        total = (weights * terms.reshape(*weights.shape[:2], -1)).sum(axis=1)
        return total.reshape(len(lags), *terms.shape[2:])

    def overshoot(self, own: DenseOutput, lags: Tracer) -> Tracer:
        """How far the past that a step longer than a lag assumed is from the step's `own` piece."""
        column = (-1,) + (1,) * own.u.ndim
        s = tnp.maximum(1 - lags / own.h, 0.0).astype(own.u.dtype).reshape(column)
        missed = self.at(own.t + own.h, lags) - own.at_position(s)
        return tnp.where(s > 0, missed, 0.0)
