"""Measured forcing as a function of time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
_listening = threading.local()


@contextmanager
def noting_kinks(t: Tracer, found: list["Interpolated"] | None) -> Iterator[None]:
    """Append to `found` each `Interpolated` that is called with the time `t`."""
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
    end on its kinks without being asked.
    """

    def __init__(self, times: object, values: object, kind: str = "linear") -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
        self.kind, self.times = kind, as_times(times, "times")
        given = values if type(values) is Tracer else lift(numbers(values, "values").known())
        self.values = given.__copy__() if given.real_dtype.kind == "f" else given * 1.0
        self._check()
        self._bending = self._second_derivatives() if kind == "cubic" else None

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
            raise ValueError("times must be finite and strictly increasing. Sort the rows first.")
        if self.values.is_constant and not (abs(values) < np.inf).all():
            raise ValueError("values holds NaN or infinity. Drop those rows first.")

    def _second_derivatives(self) -> Tracer:
        from scipy.interpolate import CubicSpline

        if not self.times.is_constant:
            raise TraceError("A cubic spline needs constant times.", 'Use kind="linear".')
        times = settled(self.times)
        if self.values.is_constant:
            return lift(CubicSpline(times, settled(self.values), bc_type="natural")(times, 2))
        # They are linear in the values.
        matrix = CubicSpline(times, np.eye(len(times)), bc_type="natural")(times, 2)
        return (matrix @ self.values.reshape(len(times), -1)).reshape(self.values.shape)

    def __call__(self, t: object) -> Any:
        time = lift(t)
        self._announce(time)
        value = self._at(as_times(time, "t"))
        return value if type(t) is Tracer else export(value)

    def _at(self, t: Tracer) -> Tracer:
        last = len(self.times) - (1 if self.kind == "constant" else 2)
        index, tested = counter(np.zeros(t.shape)), t if self.kind == "constant" else seam(t)
        for power in reversed(range(last.bit_length())):  # a binary search, unrolled
            further = tnp.minimum(index + 2**power, last)
            index = tnp.where(row(self.times, further) <= tested, further, index)
        left = _weakly(row(self.values, index), self.values)
        if self.kind == "constant":
            return left
        start = row(self.times, index)
        width = row(self.times, index + 1) - start
        s = (t - start) / width
        s = tnp.where(seam(s) < 0, 0.0, tnp.where(seam(s) > 1, 1.0, s))
        s, width = (
            Tracer(x.value, weak=True).reshape(t.shape + (1,) * (self.values.ndim - 1))
            for x in (s, width)
        )
        line = (1 - s) * left + s * _weakly(row(self.values, index + 1), self.values)
        if self._bending is None:
            return line
        before, after = (_weakly(row(self._bending, i), self.values) for i in (index, index + 1))
        return line - width * width / 6 * s * (1 - s) * ((2 - s) * before + (1 + s) * after)

    def _announce(self, t: Tracer) -> None:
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
        if not any(other.times.value is self.times.value for other in found):
            found.append(self)

    def kinks(self) -> Settled:
        """The times at which steps should end."""
        if self.kind == "constant" and is_watched(self.times):
            raise TraceError(
                "The times of a piecewise constant function are being differentiated, in code "
                "whose switches cannot be held.",
                'Use kind="linear", or a TimedEvent that switches a component of the state.',
            )
        return settled(self.times, moving=self.kind != "constant")


def _weakly(x: Tracer, like: Tracer) -> Tracer:
    """Measured values take the precision of the state that they meet."""
    return Tracer(*x.parts, weak=like.weak)
