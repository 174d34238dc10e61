"""Reading the thresholds of `f` at a point: from its graph, or by running it on a tape."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.errors import TraceError, user_line
from neuralode.solvers.integrate.system import UserFunction
from neuralode.solvers.integrate.thresholds import Reading, is_threshold, moved_by, reading
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph, Op, Primitive, Value, Var
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import interpret, on_host, stage_closed

PLACES = 1024  # for the thresholds of an eager f, beyond which they share

Name = tuple[str, int]  # of a threshold in an eager f: its line, and how many came before it there
Test = Callable[..., Tracer]  # of a threshold's readings at several points


class Gauge(Protocol):
    """Reads `count` thresholds."""

    count: int

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> object:
        """Their readings at a point."""

    def flags(self, test: Test, *points: Any) -> Tracer:
        """For each threshold, the `test` of its readings at these points."""


def gauge_of(function: Any, active: Sequence[bool], on_state: Collection[bool]) -> Gauge | None:
    """For the thresholds that the state or the `active` elements of theta move; `None` if none.

    `on_state` holds `True` to take those that depend on the state, and `False` to take the others.
    """
    if function.thresholds is None:
        return _TapeGauge(function, active, on_state) if any(active) or any(on_state) else None
    if not function.thresholds:
        return None
    graph, state = function.graph, len(active)
    moved = moved_by(graph, (*[k for k in range(state) if active[k]], state))
    by_state = set(moved_by(graph, (state,)))
    places = [k for k in moved if k in function.thresholds and (k in by_state) in on_state]
    return _GraphGauge(function, tuple(places)) if places else None


class _GraphGauge:
    def __init__(self, function: Any, places: tuple[int, ...]) -> None:
        self.reader = function._replace(graph=_readings_graph(function.graph, places))
        self.count = len(places)

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> list[Reading]:
        found = self.reader.outputs(theta, u, t)
        return list(map(Reading, found[::2], found[1::2]))

    def flags(self, test: Test, *points: list[Reading]) -> Tracer:
        return tnp.stack(list(map(test, *points)))


@lru_cache(maxsize=64)
def _readings_graph(graph: Graph, places: tuple[int, ...]) -> Graph:
    """From the graph's inputs to the side and the level of each threshold."""
    ops = [graph.ops[k] for k in places]
    exposed = Graph(graph.inputs, graph.ops, [x for op in ops for x in (*op.outs, *op.args)])

    def read(*inputs: Value) -> list[Value]:
        supply = map(Tracer, interpret(exposed, inputs))
        found = [reading(op, *[next(supply) for _ in range(1 + len(op.args))]) for op in ops]
        return [x.value for pair in found for x in pair]

    return stage_closed(read, graph.input_types)


class _TapeGauge:
    """An eager `f` may take another way at each point, so only what all of them meet is tested."""

    count = PLACES

    def __init__(
        self, function: UserFunction, active: Sequence[bool], on_state: Collection[bool]
    ) -> None:
        self.function, self.active, self.on_state = function, active, on_state
        self.places: dict[Name, int] = {}
        self._latest: tuple[list[bytes] | None, dict[Name, Reading]] = None, {}

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> dict[Name, Reading]:
        # A step starts where the last one ended, and theta is the same throughout a solve.
        point = [on_host(x.value).tobytes() for x in (u, t)]
        if point != self._latest[0]:
            self._latest = point, self._run(theta, u, t)
        return self._latest[1]

    def _run(self, theta: Sequence[Tracer], u: Tracer, t: Tracer) -> dict[Name, Reading]:
        # If no tape can follow f, whoever asks for its derivative is told so.
        with _Witness(self.on_state) as witness, suppress(TraceError):
            u = witness.watch(u)
            witness.from_state.add(u.value)
            self.function([witness.watch(x) if a else x for x, a in zip(theta, self.active)], u, t)
        return witness.readings

    def flags(self, test: Test, *points: dict[Name, Reading]) -> Tracer:
        found = np.zeros(self.count, bool)
        for name in points[0]:
            readings = [point[name] for point in points if name in point]
            if len(readings) == len(points) and len({x.side.shape for x in readings}) == 1:
                place = self.places.setdefault(name, len(self.places) % self.count)
                found[place] |= test(*readings)
        return lift(found)


class _Witness(Tape):
    """A tape that reads each threshold which it meets."""

    def __init__(self, on_state: Collection[bool]) -> None:
        super().__init__(reverse=False)
        self.on_state = on_state
        self.from_state: set[object] = set()
        self.readings: dict[Name, Reading] = {}
        self._met: Counter[str] = Counter()

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        result = super().process(primitive, args, params)
        if sources := list(filter(self.owns, args)):
            op = Op(primitive, args, params, result if primitive.multiple else [result])
            on_state = not self.from_state.isdisjoint(sources)
            for out in filter(self.owns, op.outs):
                out.op = op
                if on_state:
                    self.from_state.add(out)
            if on_state in self.on_state and is_threshold(op):
                self._keep(reading(op, *map(on_host, (result, *args))))
        return result

    def notice(self, operand: Var, outcome: Any) -> None:
        if (operand in self.from_state) in self.on_state:
            self._keep(Reading(on_host(outcome), on_host(operand).sum()))

    def _keep(self, found: Reading) -> None:
        line = user_line()
        self.readings[line, self._met[line]] = found
        self._met[line] += 1
