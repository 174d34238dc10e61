"""Events inside the loop: finding where conditions cross zero, and jumping there."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.plan import Placed, Trigger
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.step_control import TIME_ROUNDING
from neuralode.solvers.integrate.system import Stretch, System, Velocity, carried
from neuralode.solvers.interface import VectorField
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer, lift

SAMPLES = 10  # points of each step at which conditions are looked at
BISECTIONS = 60
MOST_EDGES = 2 * SAMPLES  # of conditions' domains in one step, lest noise make them endless
NO_EVENT = -1
# A condition that is made of these alone has no edge to its domain, so none is looked for.
_TOTAL = frozenset(
    {"add", "subtract", "negative", "multiply", "absolute", "maximum", "minimum", "sin", "cos"}
    | {"tanh", "cast", "constant", "broadcast", "reshape", "transpose", "slice", "reduce"}
)


class Firing(NamedTuple):
    event: Tracer  # the crossing of a switch counts as an event that is listed last
    place: Tracer  # which of a timed event's times; the lead of a crossing
    number: Tracer  # how often the event has fired before


class Jump(NamedTuple):
    u: Tracer  # the state afterwards
    t: Tracer
    before: Tracer


class Arrival(NamedTuple):
    """How the solve has reached a firing."""

    stretch: Stretch
    u: Tracer
    defect: Tracer | None


class RootState(NamedTuple):
    """What is known of the conditions, with an element for each."""

    side: Tracer  # the sign that it has, or is heading for; 0 if there is no telling yet; or NaN
    armed: Tracer  # whether it has been seen strictly on that side
    crossed: Tracer  # whether it waits to fire
    fuzz: Tracer  # values this small count as zero, just after a crossing
    last: Tracer  # the time of its last crossing
    returned: Tracer  # whether it made that unarmed, and has not been armed since

    def has_changed_side(self, values: Tracer) -> Tracer:
        return (self.side * values < 0) | (self.armed & (values == 0))


class Bracket(NamedTuple):
    """Two times, with the conditions at each. If `found`, a crossing lies between them."""

    low: Tracer
    high: Tracer
    below: Tracer
    above: Tracer
    root_state: RootState  # as of `low`
    found: Tracer
    turn: Tracer

    @property
    def middle(self) -> Tracer:
        return self.low + 0.5 * (self.high - self.low)

    def past_edge(self) -> "Bracket":
        """An empty bracket at `high`, where a condition has turned NaN or has ceased to be."""
        seen, values = self.root_state, self.above
        anew = (values != values) | (seen.side != seen.side)
        side = tnp.where(anew, tnp.where(values == values, tnp.sign(values), np.nan), seen.side)
        seen = seen._replace(side=side, armed=tnp.where(anew, abs(values) > 0, seen.armed))
        return self._replace(low=self.high, below=values, root_state=seen, found=lift(False))


class Agenda(NamedTuple):
    """The events' part of the loop's state."""

    root_state: RootState | None
    scheduled: Tracer | None  # the next entry of the schedule
    counts: list[Tracer]


def jump(system: System, trigger: Trigger, u: Tracer, t: Tracer, firing: Firing) -> Jump:
    """Fire an event at the time `t`."""
    if trigger.affect is None:
        return Jump(u, t, u)
    theta = system.inputs.theta
    values = [] if trigger.values is None else [row(theta[trigger.values], firing.place)]
    new = system.call(trigger.affect, u, t, *values)
    if system.constrained:
        f = system.field_near(stop_gradient(t), 1)
        new = system.dae(f).restored(new, t, system.inputs.tolerance)
    return Jump(new, t, u)


def moving_jump(
    system: System,
    trigger: Trigger,
    u: Tracer,
    t: Tracer,
    firing: Firing,
    before: Stretch,
    after: Callable[[Tracer], Stretch],
    defect: Tracer | None,
) -> Jump:
    """`jump`, with the derivatives that come from the event's time. It ends the stretch `before`,
    and the new state gives the one `after`.

    `u` is the state at the constant time `t`, and so is the result, unless the solve ends here.
    """
    t = stop_gradient(t)
    velocity = system.velocity_at(t, -1, before, defect)
    if (placed := trigger.condition) is not None:
        shift = shift_of_root(system, lambda own, *at: own.call(placed, *at), velocity, u, t)
    elif trigger.times is not None:
        time = row(system.inputs.theta[trigger.times], firing.place)
        shift = time - stop_gradient(time)
    fired = jump(system, trigger, carried(velocity, u, t, shift), t + shift, firing)
    ends = trigger.ends(firing.number)
    if ends is True:
        return fired
    onward = carried(system.velocity_at(t, 1, after(fired.u)), fired.u, fired.t, -shift)
    return fired._replace(u=onward if ends is False else tnp.where(ends, fired.u, onward))


def echoed(system: System, before: Stretch, after: Stretch, u: Tracer, t: Tracer) -> Jump:
    """The state just past an echo at the constant time `t`, with the derivatives that come from
    that time. Where the past jumps, so does f, and a longer lag puts that off."""
    lag = row(system.lags, before.recall.lag)
    shift = system.during(before).window.seen.shift + (lag - stop_gradient(lag))
    there = carried(system.velocity_at(t, -1, before), u, t, shift)
    return Jump(carried(system.velocity_at(t, 1, after), there, t + shift, -shift), t + shift, u)


def shift_of_root(
    system: System, level: Callable[..., Tracer], velocity: Velocity, u: Tracer, t: Tracer
) -> Tracer:
    """Zero, with the derivatives of the time at which `level(system, u, t)` has its present value.

    Each chord iteration makes one more order right.
    """
    frozen, fixed = system.frozen(), stop_gradient(u)
    condition = VectorField(lambda u, t: level(frozen, u, t))
    rate = stop_gradient(condition.jvp(fixed, t, stop_gradient(velocity(fixed, t)), 1.0))
    # Where the condition only grazes zero the derivative is unbounded, but the value stays zero.
    rate = tnp.where(abs(rate) > 0, rate.astype(np.float64), float(np.finfo(u.dtype).tiny))

    def correction(value: Tracer) -> Tracer:
        return (stop_gradient(value) - value) / rate

    shift = correction(level(system, u, t))
    return shift + correction(level(system, carried(velocity, u, t, shift), t + shift))


def _may_turn_nan(condition: Placed) -> bool:
    graph = condition.function.graph
    return graph is None or any(op.primitive.name not in _TOTAL for op in graph.ops)


class Events:
    """Finds the firings of a system's events."""

    def __init__(self, system: System) -> None:
        self.system = system.frozen()
        self.triggers, self.schedule = system.plan.triggers, self.system.inputs.schedule
        self.watched = [k for k, trigger in enumerate(self.triggers) if trigger.condition]
        self.directions = np.array([float(self.triggers[k].direction) for k in self.watched])
        self.has_edges = any(_may_turn_nan(x.condition) for x in self.triggers if x.condition)

    def start(self, stretch: Stretch, u: Tracer, t: Tracer, dt: Tracer) -> Agenda:
        scheduled = root_state = None
        if self.schedule is not None:
            scheduled = counter(tnp.sum(self.schedule.times < t))
        if self.watched:
            zeros = lift(np.zeros(len(self.watched)), weak=False)
            blank = RootState(zeros, zeros > 0, zeros > 0, zeros, zeros - np.inf, zeros > 0)
            root_state = self._reoriented(blank, stretch, u, t, dt)
        return Agenda(root_state, scheduled, [counter() for _ in self.triggers])

    def due(self, agenda: Agenda, t: Tracer) -> Firing:
        """The first in the list of the events that fire at `t`, or `NO_EVENT`."""
        event, place, number = counter(len(self.triggers)), counter(), counter()
        if self.schedule is not None and agenda.scheduled is not None:
            time, timed, place = (row(x, agenda.scheduled) for x in self.schedule)
            event = tnp.where(time <= t, timed, event)
        if agenda.root_state is not None:
            for k, crossed in zip(self.watched, agenda.root_state.crossed):
                event = tnp.where(crossed, tnp.minimum(event, k), event)
        for k, count in enumerate(agenda.counts):
            number = tnp.where(event == k, count, number)
        return Firing(tnp.where(event < len(self.triggers), event, NO_EVENT), place, number)

    def after(
        self,
        agenda: Agenda,
        firing: Firing,
        stretch: Stretch,
        u: Tracer,
        t: Tracer,
        dt: Tracer,
        before: Arrival,
    ) -> Agenda:
        """The agenda once `firing` has left the state at `u`."""
        root_state, scheduled = agenda.root_state, agenda.scheduled
        fired = firing.event == np.array(self.watched, np.int32)
        if scheduled is not None:
            scheduled = (
                tnp.where(tnp.any(fired), scheduled, scheduled + 1) if root_state else scheduled + 1
            )
        if root_state is not None:
            root_state = root_state._replace(crossed=root_state.crossed & ~fired)
            root_state = self._after_firing(root_state, stretch, u, t, dt, before)
        counts = [count + counter(firing.event == k) for k, count in enumerate(agenda.counts)]
        return Agenda(root_state, scheduled, counts)

    def _after_firing(
        self, old: RootState, stretch: Stretch, u: Tracer, t: Tracer, dt: Tracer, before: Arrival
    ) -> RootState:
        return self._reoriented(old, stretch, u, t, dt)

    def _seen(self, root_state: RootState, values: Tracer) -> Tracer:
        """The conditions, as a search takes them."""
        return values

    def _may_not_return(self, root_state: RootState) -> Tracer:
        """Whether a crossing would be endless, if the condition has not been seen to leave."""
        return root_state.last > -np.inf

    def _heading(
        self, stretch: Stretch, u: Tracer, t: Tracer, dt: Tracer, defect: Tracer | None = None
    ) -> Tracer:
        """A number with the sign of each condition's rate."""
        t0, t1 = self.system.inputs.t0, self.system.inputs.t1
        reach = float(np.finfo(u.dtype).eps) ** 0.25 * tnp.minimum(dt, t1 - t0)
        move = weak(reach) * self.system.during(stretch).velocity_at(t, 1, None, defect)(u, t)
        ahead = self._values(u + move, tnp.minimum(t + reach, t1))
        return ahead - self._values(u - move, tnp.maximum(t - reach, t0))

    def _values(self, u: Tracer, t: Tracer) -> Tracer:
        conditions = [trigger.condition for trigger in self.triggers if trigger.condition]
        return tnp.stack([self.system.call(c, u, t) for c in conditions]).astype(np.float64)

    def _reoriented(
        self, root_state: RootState, stretch: Stretch, u: Tracer, t: Tracer, dt: Tracer
    ) -> RootState:
        """Find each condition's side. One that stands at zero takes the side that it heads for, or
        under noise has none until the next step shows it."""
        u, t, dt = stop_gradient((u, t, dt))
        values, heading = self._values(u, t), self._heading(stretch, u, t, dt)
        clear = abs(values) > root_state.fuzz
        side = tnp.sign(tnp.where(~clear & (abs(heading) > 0), heading, values))
        side = tnp.where(clear, side, 0.0) if self.system.plan.noise else side
        return root_state._replace(side=tnp.where(values == values, side, np.nan), armed=clear)

    def _crossings(self, root_state: RootState, values: Tracer) -> Tracer:
        return root_state.has_changed_side(values) & (root_state.side * self.directions <= 0)

    def is_beyond(self, root_state: RootState, u: Tracer, t: Tracer) -> Tracer:
        """Whether any would have crossed, on the way to this point."""
        return tnp.any(self._crossings(root_state, self._seen(root_state, self._values(u, t))))

    def search(
        self, root_state: RootState, piece: DenseOutput, end: Tracer
    ) -> tuple[RootState, Tracer, Tracer]:
        """The state at the first crossing in a step or else at its `end`, that time, a status.

        A crossing may hide between a sample and the edge of a condition's domain, beyond which it
        is NaN. So an edge is bisected like a crossing, and the search goes on from there.
        """
        piece = stop_gradient(piece)

        def look(time: Tracer, bracket: Bracket) -> Bracket:
            seen = bracket.root_state
            values = self._seen(seen, self._values(piece.at(time), time))
            found = self._crossings(seen, values)
            if self.has_edges:
                found = found | ((values == values) != (seen.side == seen.side))
            found = tnp.any(found)
            side = tnp.where(abs(values) > 0, tnp.sign(values), seen.side)
            passed = seen._replace(side=side, armed=seen.armed | (abs(values) > 0))
            return choose(
                found,
                bracket._replace(high=time, above=values, found=found, turn=bracket.turn + 1),
                bracket._replace(low=time, below=values, root_state=passed, turn=bracket.turn + 1),
            )

        def sample(bracket: Bracket) -> Bracket:
            time = piece.t + (end - piece.t) * ((bracket.turn + 1).astype(np.float64) / SAMPLES)
            return look(tnp.where(bracket.turn == SAMPLES - 1, end, time), bracket)

        def sampled(bracket: Bracket) -> Bracket:
            return while_loop(lambda b: ~b.found & (b.turn < SAMPLES), sample, bracket)

        def is_wide(b: Bracket) -> Tracer:
            return b.found & (b.turn < BISECTIONS) & (b.low < b.middle) & (b.middle < b.high)

        def bisected(bracket: Bracket) -> Bracket:
            return while_loop(
                is_wide, lambda b: look(b.middle, b), bracket._replace(turn=counter())
            )

        def narrow(scan: _Scan) -> _Scan:
            wide, b = scan.bracket, bisected(scan.bracket)
            lost = self._is_lost(b, self._values(piece.at(wide.low), wide.low))
            lost = lost | (scan.edges >= MOST_EDGES)
            crossed = tnp.any(self._crossings(b.root_state, b.above))
            # The sample that lay beyond the edge is looked at again, unless the search is over.
            beyond = b.past_edge()._replace(turn=wide.turn - 1)
            over = crossed | lost
            return _Scan(sampled(choose(over, b, beyond)), scan.edges + 1, over, lost & ~crossed)

        zeros, no = tnp.zeros_like(root_state.side), lift(False)
        first = sampled(Bracket(piece.t, end, zeros, zeros, root_state, no, counter()))
        if not self.has_edges:
            return self._concluded(bisected(first), end)
        scan = while_loop(
            lambda s: s.bracket.found & ~s.over, narrow, _Scan(first, counter(), no, no)
        )
        root_state, time, code = self._concluded(scan.bracket, end)
        return root_state, time, status.unless_ended(code, scan.lost, status.LOST_CONDITION)

    def _is_lost(self, bracket: Bracket, earlier: Tracer) -> Tracer:
        """Whether a condition turns NaN on its way to zero, which it may or may not reach."""
        nearing = (abs(bracket.below) < abs(earlier)) & (bracket.below * earlier > 0)
        wanted = bracket.root_state.side * self.directions <= 0
        return tnp.any(nearing & wanted & (bracket.above != bracket.above))

    def _concluded(self, bracket: Bracket, end: Tracer) -> tuple[RootState, Tracer, Tracer]:
        seen, time = bracket.root_state, tnp.where(bracket.found, bracket.high, end)
        crossed = bracket.found & self._crossings(seen, bracket.above)
        # It came back without having been seen to leave, or sooner than time can resolve.
        again = (~seen.armed & self._may_not_return(seen)) | (
            time - seen.last <= 16 * TIME_ROUNDING * abs(time)
        )
        code = tnp.where(tnp.any(crossed & again), counter(status.ENDLESS_EVENT), status.SUCCESS)
        fuzz = tnp.where(crossed, 4 * (abs(bracket.below) + abs(bracket.above)), 0.0)
        last = tnp.where(crossed, time, seen.last)
        return seen._replace(crossed=crossed, fuzz=fuzz, last=last), time, code


class _Scan(NamedTuple):
    """How far the search of a step has come."""

    bracket: Bracket
    edges: Tracer
    over: Tracer
    lost: Tracer
