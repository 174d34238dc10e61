"""From the user's times to the sorted, increasing ones of the loop.

The same NumPy code serves times that are known, on the host, and times that are being staged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neuralode.errors import NeedsValues, TraceError
from neuralode.problems.values import as_times, is_known, is_watched, settled
from neuralode.solvers.integrate.system import Schedule
from neuralode.tracing.primitives.control import for_loop, report, while_loop
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.stacks import Stack, counter
from neuralode.tracing.tracer import Tracer, lift

MAX_SPACED_TIMES = 10**8
_END = np.array([np.inf])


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

    def tangent(self, args: Any, tangents: Any) -> list[None]:
        return [None]


def argsort(keys: Any) -> Any:
    if is_known(keys) or len(keys) < 2:
        return np.argsort(keys if is_known(keys) else np.zeros(len(keys)), kind="stable")
    return _Argsort()(keys)[0]


def take(x: Any, index: Any) -> Any:
    return x[index] if is_known(index) else lift(x, weak=False)[index]


def require(holds: Any, complain: Any, *values: Any) -> None:
    """Call `complain(*values)` unless the condition holds: now, or when compiled code returns."""
    if not is_known(holds):
        report(~holds, complain, *values)
    elif not holds:
        complain(*values)


@dataclass(frozen=True)
class Complaint:
    """Raises a `ValueError`. It can stand in a graph."""

    text: str

    def __call__(self, *values: Any) -> None:
        raise ValueError(self.text.format(*[float(x) for x in values]))


class Saves(NamedTuple):
    given: Any  # as the user's rows have them, with their derivatives
    sorted: Any
    rank: Any  # the place of each row among the sorted ones; None if that is its own


class Clock:
    """A span. `t0` and `t1` are mirrored by `sign`, which is `None` if time runs forward."""

    def __init__(self, tspan: Any, moving: bool) -> None:
        self.given = [as_times(t, "tspan") for t in tspan]
        if any(t.shape for t in self.given):
            raise ValueError("tspan must be a pair of numbers. For many spans use EnsembleProblem.")
        self.single = any(map(_is_single, tspan))
        self.start, self.end = start, end = [settled(t, moving) for t in self.given]
        finite = (abs(start) < np.inf) & (abs(end) < np.inf)
        require(finite, Complaint("tspan must be finite, but is ({}, {})."), start, end)
        forward = end >= start
        self.sign = None if is_known(forward) and forward else np.where(forward, 1.0, -1.0)
        self.t0, self.t1 = self.mirrored(start), self.mirrored(end)
        if not is_known(finite):  # the complaint comes later, so the loop must end
            self.t0, self.t1 = np.where(finite, self.t0, 0.0), np.where(finite, self.t1, 0.0)

    def mirrored(self, t: Any) -> Any:
        return t if self.sign is None else self.sign * t

    def _snapped(self, times: Any, single: bool = False) -> Any:
        """Mirrored times. Those outside the span by rounding alone move to its ends, NaN to inf."""
        t0, t1, times = self.t0, self.t1, self.mirrored(times)
        slack = np.maximum(abs(t0), abs(t1)) * (2.4e-7 if single or self.single else 1e-12)
        inside = np.minimum(np.maximum(times, t0), t1)
        return np.where(
            times == times, np.where(abs(times - inside) <= slack, inside, times), np.inf
        )

    def saves(self, saveat: Any, padded: bool, moving: bool = False) -> Saves:
        given = as_times(saveat, "saveat")
        if given.ndim > 1:
            raise ValueError(f"saveat must be a list of times, but has shape {given.shape}.")
        if not given.ndim:
            given = self._spaced(given)
        raw = settled(given, moving)
        times = self._snapped(raw, _is_single(saveat))
        if not given.size:
            return Saves(given, _END, None)
        inside = (times >= self.t0) & (times <= self.t1)
        inside = inside | (raw != raw) if padded else inside
        if not (is_known(inside) and inside.all()):
            text = "saveat holds {}, which is outside the span ({}, {}). Widen tspan, or drop it."
            outlier = np.max(np.where(inside, -np.inf, raw))
            require(np.all(inside), Complaint(text), outlier, self.start, self.end)
        if is_known(times) and (times[1:] >= times[:-1]).all():
            return Saves(given, np.concatenate([times, _END]), None)
        order = argsort(times)
        return Saves(given, np.concatenate([take(times, order), _END]), argsort(order))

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
        return np.concatenate([inner, end[None]])

    def stops(self, lists: Sequence[Any]) -> Any:
        """The sorted union of lists of times, or `None` if they are empty."""
        lists = [self._snapped(x) for x in lists if x.size]
        if not lists:
            return None
        times = np.concatenate(lists)
        return np.concatenate([take(times, argsort(times)), _END])

    def schedule(self, timed: dict[int, Any]) -> Schedule | None:
        """From the times of each timed event, by its number."""
        if not timed:
            return None
        times = np.concatenate([*[self._snapped(x) for x in timed.values()], _END])
        events = np.concatenate([*[np.full(len(x), k) for k, x in timed.items()], [0]])
        places = np.concatenate([*[np.arange(len(x)) for x in timed.values()], [0]])
        order = argsort(times)
        return Schedule(
            take(times, order), *[take(x.astype(np.int32), order) for x in (events, places)]
        )


def _is_single(x: Any) -> bool:
    return bool(getattr(x, "dtype", None) == np.float32)


def stop_times(tstops: Any) -> Any:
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
