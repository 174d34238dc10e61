"""From the user's times to the sorted, increasing ones of the loop.

The same NumPy code serves times that are known, on the host, and times that are being staged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat, overload

import numpy as np

from neuralode.errors import NeedsValues, TraceError
from neuralode.problems.values import Settled, as_times, is_known, is_watched, numbers, settled
from neuralode.solvers.integrate.plan import Schedule
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import for_loop, report, while_loop
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Operand, Tracer, lift

MAX_SPACED_TIMES = 10**8
END = np.array([np.inf])  # closes each sorted list of times
EPSILON, SINGLE_EPSILON = (float(np.finfo(x).eps) for x in (np.float64, np.float32))
SUMMED_FOR_AN_END = 1000  # terms, whose rounding an end of the span is allowed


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


def rank_in(ordered: Settled, times: Settled, inclusive: bool) -> Settled:
    """How many of the `ordered` times, which end with infinity, are below each of `times`."""
    if is_known(ordered) and is_known(times):
        return np.searchsorted(ordered[:-1], times, "right" if inclusive else "left")
    count = counter(np.zeros(times.shape))
    for power in reversed(range((len(ordered) - 1).bit_length())):  # a binary search, unrolled
        further = tnp.minimum(count + 2**power, len(ordered) - 1)
        last = row(ordered, further - 1)
        count = tnp.where(last <= times if inclusive else last < times, further, count)
    return count


def _at(times: Settled, index: Settled) -> Settled:
    """`times[index]`, with the index clamped."""
    if is_known(times) and is_known(index):
        return times.take(index, mode="clip")
    return row(times, index)


def rounding(size: Settled, elapsed: Settled, terms: int, single: bool) -> Settled:
    """By how much rounding alone may part two times of this `size`, each a sum of `terms`.

    A clock that starts far from zero has few digits to spare, so beyond the last of them this
    stays a negligible part of the time `elapsed`.
    """
    if single:
        least, most, part = SINGLE_EPSILON / 2, 2 * SINGLE_EPSILON, 1e-4
    else:
        least, most, part = 2 * EPSILON, min((16 + terms / 4) * EPSILON, 1e-12), 1e-9
    return np.maximum(least * size, np.minimum(most * size, part * elapsed))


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


class EventTimes(NamedTuple):
    times: Settled
    single: bool  # whether they were given in single precision


class TimeSpan:
    """A span, with the times of each `timed` event by its number.

    `t0` and `t1` are mirrored by `sign`, which is `None` if time runs forward. Times that differ by
    rounding alone, as 3 * 0.3 and 0.9 do, are made one instant wherever their order matters.
    """

    t0: Settled
    t1: Settled
    _firings: list[Settled] | None = None

    def __init__(self, tspan: Sequence[object], moving: bool, timed: dict[int, EventTimes]) -> None:
        self.given = [as_times(t, "tspan") for t in tspan]
        if any(t.shape for t in self.given):
            raise ValueError("tspan must be a pair of numbers. For many spans use EnsembleProblem.")
        self.single = any(map(is_single, tspan))
        start, end = (settled(t, moving) for t in self.given)
        self.start, self.end = start, end
        finite = (np.abs(start) < np.inf) & (np.abs(end) < np.inf)
        require(finite, InvalidValue("tspan must be finite, but is ({}, {})."), start, end)
        forward = end >= start
        self.sign = None if is_known(forward) and forward else np.where(forward, 1.0, -1.0)
        self.t0, self.t1 = self.mirrored(start), self.mirrored(end)
        if not is_known(finite):  # the complaint comes later, so the loop must end
            self.t0, self.t1 = np.where(finite, self.t0, 0.0), np.where(finite, self.t1, 0.0)
        self._single_firings = any(x.single for x in timed.values())
        if timed:
            self._firings = self._in_order(timed)

    def require_forward(self, kind: str) -> None:
        text = f"This {kind} cannot be solved backward in time, but tspan is ({{}}, {{}})."
        require(self.end >= self.start, InvalidValue(text), self.start, self.end)

    @overload
    def mirrored(self, t: Tracer) -> Tracer: ...

    @overload
    def mirrored(self, t: Settled) -> Settled: ...

    def mirrored(self, t: Settled) -> Settled:
        return t if self.sign is None else self.sign * t

    def _slack(self, terms: int, single: bool) -> Settled:
        """How far from an end of the span a time may be by rounding alone."""
        size = np.maximum(np.abs(self.t0), np.abs(self.t1))
        return rounding(size, self.t1 - self.t0, terms + SUMMED_FOR_AN_END, single or self.single)

    def _snapped(self, times: Settled, single: bool = False) -> Settled:
        """Mirrored times. Those outside the span by rounding alone move to its ends, NaN to inf."""
        t0, t1, times = self.t0, self.t1, self.mirrored(times)
        slack = self._slack(times.size, single)
        inside = np.minimum(np.maximum(times, t0), t1)
        return np.where(
            times == times, np.where(np.abs(times - inside) <= slack, inside, times), np.inf
        )

    def _latest_tie(self, times: Settled, firings: Settled, single: bool) -> Settled:
        """Each time, or the last of the ordered `firings` that follows it by rounding alone."""
        inside = np.minimum(np.maximum(times, self.t0), self.t1)
        size, terms = np.maximum(np.abs(inside), np.abs(self.t0)), max(len(times), len(firings))
        slack = rounding(size, inside - self.t0, terms, single or self._single_firings)
        reach = np.minimum(inside + slack, self.t1)
        latest = _at(firings, rank_in(firings, reach, inclusive=True) - 1)
        return np.where((times == inside) & (times < latest) & (latest <= reach), latest, times)

    def _after_firings(self, ordered: Settled, single: bool) -> Settled:
        """The `ordered` save times, with those that just miss a firing moved onto it.

        A list that also holds the firing's own time means the instant before, and is left.
        """
        if self._firings is None:
            return ordered
        tied = self._latest_tie(ordered, self._firings[0], single)
        is_listed = _at(ordered, rank_in(ordered, tied, inclusive=False)) == tied
        return np.where(is_listed, ordered, tied)

    def saves(
        self, saveat: object, padded: bool, moving: bool = False, name: str = "saveat"
    ) -> Saves:
        given = as_times(saveat, name)
        if given.ndim > 1:
            raise ValueError(f"{name} must be a list of times, but has shape {given.shape}.")
        single = is_single(saveat)
        if not given.ndim:
            given = self._spaced(given, single)
        raw = settled(given, moving)
        times = self._snapped(raw, single)
        if not given.size:
            return Saves(given, END, None)
        inside = (times >= self.t0) & (times <= self.t1)
        inside = inside | (raw != raw) if padded else inside
        if not (is_known(inside) and inside.all()):
            text = name + " holds {}, which is outside the span ({}, {}). Widen tspan, or drop it."
            outlier = np.max(np.where(inside, -np.inf, raw))
            require(np.all(inside), InvalidValue(text), outlier, self.start, self.end)
        rank = None
        if not (is_known(times) and (times[1:] >= times[:-1]).all()):
            order = argsort(times)
            times, rank = take(times, order), argsort(order)
        return Saves(given, self._after_firings(np.concatenate([times, END]), single), rank)

    def _spaced(self, spacing: Tracer, single: bool) -> Tracer:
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
        sliver = max(
            intervals * (4e-7 if self.single else 1e-9),
            min(float(self._slack(0, single) / abs(step)), 0.5, intervals / 2),
        )
        count = int(np.ceil(intervals - sliver))
        start, end = self.given
        inner = start + self.mirrored(abs(spacing)) * np.arange(float(count))
        return tnp.concatenate([inner, end[None]])

    def stops(self, lists: Sequence[Settled]) -> Settled | None:
        """The sorted union of lists of times and the firings', or `None` if there are none."""
        lists = [self._snapped(x) for x in lists if x.size]
        if self._firings is not None:
            if not lists:
                return self._firings[0]
            lists.append(self._firings[0][:-1])
        if not lists:
            return None
        times = np.concatenate(lists)
        return np.concatenate([take(times, argsort(times)), END])

    def _in_order(self, timed: dict[int, EventTimes]) -> list[Settled]:
        """The columns of the `Schedule`."""
        times: Settled = np.concatenate([*[self._snapped(*x) for x in timed.values()], END])
        events = np.concatenate([*[np.full(len(x.times), k) for k, x in timed.items()], [0]])
        places = np.concatenate([*[np.arange(len(x.times)) for x in timed.values()], [0]])
        if len(times) > 2:  # so that ties fire in the order listed
            times = self._latest_tie(times, take(times, argsort(times)), single=False)
        order = argsort(times)
        return [take(x, order) for x in (times, events.astype(np.int32), places.astype(np.int32))]

    def schedule(self) -> Schedule | None:
        return Schedule(*[lift(x, weak=False) for x in self._firings]) if self._firings else None


def is_single(times: object) -> bool:
    listed = numbers(times, "A time") if isinstance(times, (list, tuple)) else times
    return bool(getattr(listed, "dtype", None) == np.float32)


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
