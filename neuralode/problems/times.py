"""From the user's times to the sorted, increasing ones of the loop.

The same NumPy code serves times that are known, on the host, and times that are being staged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat, overload

import numpy as np

from neuralode.errors import NeedsValues, TraceError
from neuralode.problems.values import Settled, as_times, is_known, is_watched, settled
from neuralode.solvers.integrate.system import Schedule
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import for_loop, report, while_loop
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.stacks import Stack, counter
from neuralode.tracing.tracer import Operand, Tracer, lift

MAX_SPACED_TIMES = 10**8
END = np.array([np.inf])  # closes each sorted list of times


class _Argsort(Rule):
    """A stable Shell sort, for keys without NaN."""

    key = "argsort"

    def primal(self, keys: Tracer) -> list[Tracer]:
        count = len(keys)
        slots = Stack((keys[0], counter()), count)
        slots.refs[0].write(keys)
        slots.refs[1].write(np.arange(count))

        def insert(i: Tracer, gap: Tracer) -> Tracer:
            key, index = slots.read(i)

            def is_misplaced(j: Tracer) -> Tracer:
                other, its_index = slots.read(j - gap)
                return (j >= gap) & ((other > key) | ((other == key) & (its_index > index)))

            def move(j: Tracer) -> Tracer:
                slots.write(slots.read(j - gap), j)
                return j - gap

            slots.write((key, index), while_loop(is_misplaced, move, i))
            return gap

        def sweep(gap: Tracer) -> Tracer:
            gap = gap // 3 + 1
            return for_loop(gap, count, insert, gap)

        while_loop(lambda gap: gap > 1, sweep, counter(count))
        return [slots.refs[1].read()]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]) -> list[None]:
        return [None]


def argsort(keys: Settled) -> Settled:
    if is_known(keys) or len(keys) < 2:
        return np.argsort(keys if is_known(keys) else np.zeros(len(keys)), kind="stable")
    return _Argsort()(keys)[0]


def take(x: Settled, index: Settled) -> Settled:
    return x[index] if is_known(index) else lift(x, weak=False)[index]


def require(holds: Settled | np.bool_, complain: Callable[..., None], *values: Operand) -> None:
    """Call `complain(*values)` unless the condition holds: now, or when compiled code returns."""
    if not is_known(holds):
        report(~holds, complain, *values)
    elif not holds:
        complain(*values)


@dataclass(frozen=True)
class InvalidValue:
    """Raises a `ValueError`. It can stand in a graph."""

    text: str

    def __call__(self, *values: SupportsFloat) -> None:
        raise ValueError(self.text.format(*[float(x) for x in values]))


class Saves(NamedTuple):
    given: Tracer  # as the user's rows have them, with their derivatives
    sorted: Settled
    rank: Settled | None  # the place of each row among the sorted ones; None if that is its own


class TimeSpan:
    """A span. `t0` and `t1` are mirrored by `sign`, which is `None` if time runs forward."""

    t0: Settled
    t1: Settled

    def __init__(self, tspan: Sequence[object], moving: bool) -> None:
        self.given = [as_times(t, "tspan") for t in tspan]
        if any(t.shape for t in self.given):
            raise ValueError("tspan must be a pair of numbers. For many spans use EnsembleProblem.")
        self.single = any(map(_is_single, tspan))
        start, end = (settled(t, moving) for t in self.given)
        self.start, self.end = start, end
        finite = (np.abs(start) < np.inf) & (np.abs(end) < np.inf)
        require(finite, InvalidValue("tspan must be finite, but is ({}, {})."), start, end)
        forward = end >= start
        self.sign = None if is_known(forward) and forward else np.where(forward, 1.0, -1.0)
        self.t0, self.t1 = self.mirrored(start), self.mirrored(end)
        if not is_known(finite):  # the complaint comes later, so the loop must end
            self.t0, self.t1 = np.where(finite, self.t0, 0.0), np.where(finite, self.t1, 0.0)

    @overload
    def mirrored(self, t: Tracer) -> Tracer: ...

    @overload
    def mirrored(self, t: Settled) -> Settled: ...

    def mirrored(self, t: Settled) -> Settled:
        return t if self.sign is None else self.sign * t

    def _snapped(self, times: Settled, single: bool = False) -> Settled:
        """Mirrored times. Those outside the span by rounding alone move to its ends, NaN to inf."""
        t0, t1, times = self.t0, self.t1, self.mirrored(times)
        slack = np.maximum(np.abs(t0), np.abs(t1)) * (2.4e-7 if single or self.single else 1e-12)
        inside = np.minimum(np.maximum(times, t0), t1)
        return np.where(
            times == times, np.where(np.abs(times - inside) <= slack, inside, times), np.inf
        )

    def saves(self, saveat: object, padded: bool, moving: bool = False) -> Saves:
        given = as_times(saveat, "saveat")
        if given.ndim > 1:
            raise ValueError(f"saveat must be a list of times, but has shape {given.shape}.")
        if not given.ndim:
            given = self._spaced(given)
        raw = settled(given, moving)
        times = self._snapped(raw, _is_single(saveat))
        if not given.size:
            return Saves(given, END, None)
        inside = (times >= self.t0) & (times <= self.t1)
        inside = inside | (raw != raw) if padded else inside
        if not (is_known(inside) and inside.all()):
            text = "saveat holds {}, which is outside the span ({}, {}). Widen tspan, or drop it."
            outlier = np.max(np.where(inside, -np.inf, raw))
            require(np.all(inside), InvalidValue(text), outlier, self.start, self.end)
        if is_known(times) and (times[1:] >= times[:-1]).all():
            return Saves(given, np.concatenate([times, END]), None)
        order = argsort(times)
        return Saves(given, np.concatenate([take(times, order), END]), argsort(order))

    def _spaced(self, spacing: Tracer) -> Tracer:
        step = settled(spacing)
        if not (is_known(step) and is_known(self.t0) and is_known(self.t1)):
            raise NeedsValues(
                "With saveat as a spacing, the number of rows depends on traced values.",
                "Give saveat as an array of times.",
            )
        if not 0 < abs(step) < np.inf:
            raise ValueError(f"saveat as a spacing must be finite and not zero, but is {step}.")
        intervals = (self.t1 - self.t0) / abs(step)
        if intervals > MAX_SPACED_TIMES:
            raise ValueError(
                f"saveat={step} asks for {intervals:.3g} rows, and the limit is "
                f"{MAX_SPACED_TIMES:,}. Use a wider spacing."
            )
        count = int(np.ceil(intervals * (1 - 4e-7 if self.single else 1 - 1e-9)))
        start, end = self.given
        inner = start + self.mirrored(abs(spacing)) * np.arange(float(count))
        return tnp.concatenate([inner, end[None]])

    def stops(self, lists: Sequence[Settled]) -> Settled | None:
        """The sorted union of lists of times, or `None` if they are empty."""
        lists = [self._snapped(x) for x in lists if x.size]
        if not lists:
            return None
        times = np.concatenate(lists)
        return np.concatenate([take(times, argsort(times)), END])

    def schedule(self, timed: dict[int, Settled]) -> Schedule | None:
        """From the times of each timed event, by its number."""
        if not timed:
            return None
        times = np.concatenate([*[self._snapped(x) for x in timed.values()], END])
        events = np.concatenate([*[np.full(len(x), k) for k, x in timed.items()], [0]])
        places = np.concatenate([*[np.arange(len(x)) for x in timed.values()], [0]])
        order = argsort(times)
        columns = times, events.astype(np.int32), places.astype(np.int32)
        return Schedule(*[lift(take(x, order), weak=False) for x in columns])


def _is_single(x: object) -> bool:
    return bool(getattr(x, "dtype", None) == np.float32)


def stop_times(tstops: object) -> Settled:
    times = as_times(tstops, "tstops")
    if is_watched(times):
        raise TraceError(
            "tstops is being differentiated, but a stop only places a step, and the jump in f "
            "that it marks has no derivative.",
            "Use a TimedEvent that switches a component of the state, or stop_gradient.",
        )
    if times.ndim > 1:
        raise ValueError(f"tstops must be a list of times, but has shape {times.shape}.")
    return settled(times).reshape(-1)
