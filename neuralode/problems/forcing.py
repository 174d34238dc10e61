"""Measured forcing as a function of time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuralode.arguments import refusing_unknown
from neuralode.errors import TraceError
from neuralode.problems.values import Settled, as_times, is_known, is_watched, numbers, settled
from neuralode.tracing import tnp
from neuralode.tracing.ir import Var
from neuralode.tracing.numpy_api.arithmetic import seam
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current

KINDS = ("constant", "linear", "cubic")
_REDUCTIONS = 6  # each squares a coupling that starts at 1/2, so that 2**-64 is left
_COUNTED = 32  # for so few pieces, one comparison of all is less code than a search, and as fast
_listening = threading.local()


class Knots(NamedTuple):
    """The times of an `Interpolated`, and whether what was asked of it jumps there."""

    times: Tracer
    jumps: bool

    def kinks(self) -> Settled:
        """The times at which steps should end."""
        if self.jumps and is_watched(self.times):
            raise TraceError(
                "The times of a piecewise constant function, or of a derivative, are being "
                "differentiated, in code whose switches cannot be held.",
                'Use kind="linear", or a TimedEvent that switches a component of the state.',
            )
        return settled(self.times, moving=not self.jumps)


@contextmanager
def noting_kinks(t: Tracer, found: list[Knots] | None) -> Iterator[None]:
    """Append to `found` the knots of each `Interpolated` that is called with the time `t`."""
    outer = getattr(_listening, "for_", None)
    _listening.for_ = None if found is None else (lift(t).value, found)
    try:
        yield
    finally:
        _listening.for_ = outer


@refusing_unknown({"method": "kind", "x": "times", "y": "values"})
class Interpolated:
    """A function of time through `values`, whose first axis goes with the increasing `times`.

    `kind` is "constant" (each value holds until the next time), "linear" or "cubic" (a natural
    spline). Outside the times it keeps its first or last value. In a right-hand side, steps
    end on its kinks without being asked. The times and the values may be traced.
    """

    def __init__(self, times: object, values: object, kind: str = "linear") -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
        self.kind, self.times = kind, as_times(times, "times")
        given = values if type(values) is Tracer else lift(numbers(values, "values").known())
        self.values = given.__copy__() if given.real_dtype.kind == "f" else given * 1.0
        self._check()
        if self.times.known() is None and len(self.times) > 1:  # too late to raise
            is_unsorted = tnp.any(self.times[1:] < self.times[:-1])
            self.values = _weakly(tnp.where(is_unsorted, np.nan, self.values), self.values)
        self._bending = _second_derivatives(self.times, self.values) if kind == "cubic" else None

    def _check(self) -> None:
        least = 1 if self.kind == "constant" else 2
        if self.times.ndim != 1 or len(self.times) < least:
            raise ValueError(
                f"times must list at least {least}, not have shape {self.times.shape}."
            )
        if self.values.shape[:1] != self.times.shape:
            raise ValueError(
                f"values needs a row for each of the {len(self.times)} times, but has shape "
                f"{self.values.shape}."
            )
        times, values = settled(self.times), self.values.known()
        if is_known(times) and not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
            raise ValueError(
                "times must be finite and strictly increasing. Sort the rows first, and keep one "
                "for each time."
            )
        if self.values.is_constant and not (abs(values) < np.inf).all():
            raise ValueError("values holds NaN or infinity. Drop those rows first.")

    def __call__(self, t: object) -> Any:
        time = lift(t)
        self._announce(time, jumps=self.kind == "constant")
        value = self._at(as_times(time, "t"))
        return value if type(t) is Tracer else export(value)

    def derivative(self, t: object) -> Any:
        """The slope at `t`: at a kink that of the next piece, and at the last time of the last.

        It is zero outside the times, and everywhere for the kind "constant".
        """
        time = lift(t)
        self._announce(time, jumps=self.kind != "constant")
        slope = self._slope_at(as_times(time, "t"))
        return slope if type(t) is Tracer else export(slope)

    def kinks(self) -> Settled:
        """The times at which steps should end."""
        return Knots(self.times, self.kind == "constant").kinks()

    def _at(self, t: Tracer) -> Tracer:
        if self.kind == "constant":
            return self._row(self.values, self._piece(t))
        index = self._piece(seam(t))
        s, width = self._within(index, t)
        s = tnp.where(seam(s) < 0, 0.0, tnp.where(seam(s) > 1, 1.0, s))
        line = (1 - s) * self._row(self.values, index) + s * self._row(self.values, index + 1)
        if self._bending is None:
            return line
        before, after = (self._row(self._bending, i) for i in (index, index + 1))
        return line - width * width / 6 * s * (1 - s) * ((2 - s) * before + (1 + s) * after)

    def _slope_at(self, t: Tracer) -> Tracer:
        if self.kind == "constant":
            return tnp.zeros_like(self._row(self.values, counter(np.zeros(t.shape))))
        index = self._piece(t if self._bending is None else seam(t))
        s, width = self._within(index, t)
        slope = (self._row(self.values, index + 1) - self._row(self.values, index)) / width
        if self._bending is not None:
            before, after = (self._row(self._bending, i) for i in (index, index + 1))
            bend = (3 * s * s - 1) * after - (3 * (1 - s) * (1 - s) - 1) * before
            slope = slope + width / 6 * bend
        is_outside = (t < self.times[0]) | (t > self.times[-1])
        return tnp.where(is_outside.reshape(s.shape), 0.0, slope)

    def _piece(self, t: Tracer) -> Tracer:
        """The number of the piece that holds `t`, or of the nearest."""
        last = len(self.times) - (1 if self.kind == "constant" else 2)
        if not t.shape and 2 < last <= _COUNTED:
            return counter((self.times[1 : last + 1] <= t).sum())
        index = counter(np.zeros(t.shape))
        for power in reversed(range(last.bit_length())):  # a binary search, unrolled
            further = tnp.minimum(index + 2**power, last)
            index = tnp.where(row(self.times, further) <= t, further, index)
        return index

    def _within(self, index: Tracer, t: Tracer) -> tuple[Tracer, Tracer]:
        """How far through a piece `t` is, from 0 to 1, and the piece's width."""
        start = row(self.times, index)
        width = row(self.times, index + 1) - start
        return _against((t - start) / width, self.values), _against(width, self.values)

    def _row(self, table: Tracer, index: Tracer) -> Tracer:
        return _weakly(row(table, index), self.values)

    def _announce(self, t: Tracer, jumps: bool) -> None:
        listener = getattr(_listening, "for_", None)
        if listener is None or t.shape or t.is_complex:
            return
        time, found = listener
        if t.value is not time and not (t.is_constant and type(time) is not Var and t == time):
            return
        if type(self.times.value) is Var and self.times.value.trace is current():
            raise TraceError(
                "The times of an Interpolated are computed inside the right-hand side, so they "
                "cannot become stops.",
                "Make the Interpolated outside it, or pass the times as a leaf of p, unchanged.",
            )
        if not any(x.times.value is self.times.value and x.jumps >= jumps for x in found):
            found.append(Knots(self.times, jumps))


def _second_derivatives(times: Tracer, values: Tracer) -> Tracer:
    """Those of the natural spline at its knots, by parallel cyclic reduction.

    Its equations are diagonally dominant, so a fixed number of whole-array steps solves them.
    No array is filled with one number, which would keep all this inside a right-hand side.
    """
    widths = times[1:] - times[:-1]
    slopes = (values[1:] - values[:-1]) / _against(widths, values)
    spans, inner = widths[:-1] + widths[1:], np.arange(len(times) - 2)
    # below * x[i - reach] + x[i] + above * x[i + reach] = given
    given = 3 * (slopes[1:] - slopes[:-1]) / _against(spans, values)
    below = tnp.where(inner > 0, widths[:-1] / (2 * spans), 0.0)
    above = tnp.where(inner < len(inner) - 1, widths[1:] / (2 * spans), 0.0)
    for reach in [2**k for k in range(_REDUCTIONS) if 2**k < len(inner)]:
        # What wraps round an end meets a coefficient of zero.
        earlier, later = (partial(_rolled, shift=shift) for shift in (reach, -reach))
        scale = 1 / (1 - below * earlier(above) - above * later(below))
        given = _against(scale, values) * (
            given
            - _against(below, values) * earlier(given)
            - _against(above, values) * later(given)
        )
        below, above = -scale * below * earlier(below), -scale * above * later(above)
    end = 0 * slopes[:1]
    return tnp.concatenate([end, given, end])


def _rolled(x: Tracer, shift: int) -> Tracer:
    return tnp.concatenate([x[-shift:], x[:-shift]])


def _against(x: Tracer, values: Tracer) -> Tracer:
    """`x`, which is made of times, ready to multiply rows of `values` in their precision."""
    return Tracer(x.value, weak=True).reshape(x.shape + (1,) * (values.ndim - 1))


def _weakly(x: Tracer, like: Tracer) -> Tracer:
    """Measured values take the precision of the state that they meet."""
    return Tracer(*x.parts, weak=like.weak)
