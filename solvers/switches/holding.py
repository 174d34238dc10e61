"""`f` with its thresholds held, so that it is smooth throughout a step.

The modes of all thresholds lie in one vector, those of the timed ones first. Where a mode is NaN
the threshold is *released*, and takes the side that its level gives it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.switches.kinds import Kind, kind_of, shape_of_sides
from neuralode.tracing import tnp
from neuralode.tracing.ir import FLOAT64, INT32, Graph, Op, Primitive, Type, Value
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import interpret, rebind, stage_closed

# Of a function's own result and of that of the user's rule for it, which cannot be held.
IN_PLACE_OF_RULE = Primitive("in_place_of_rule", lambda x, _: x, lambda x, _: x, elementwise=True)
_TINY = float(np.finfo(np.float32).tiny)
# A branch that is held past its threshold may leave its domain, and is then kept at the edge.
_DOMAINS = {
    "sqrt": (0.0, np.inf),
    "power": (0.0, np.inf),
    "log": (_TINY, np.inf),
    "log2": (_TINY, np.inf),
    "log10": (_TINY, np.inf),
    "arcsin": (-1.0, 1.0),
    "arccos": (-1.0, 1.0),
    "arccosh": (1.0, np.inf),
}

_Pick = Callable[[int, Tracer, Tracer, Tracer], Tracer]  # from a number, mode, side and level


class Reading(NamedTuple):
    sides: Tracer
    levels: Tracer


class Switches(NamedTuple):
    """The thresholds of a graph of (*theta, u), with a last input for t if it reads that."""

    graph: Graph
    places: tuple[int, ...]  # among its operations
    timed: int  # how many the time alone moves
    varied: tuple[bool, ...]  # the elements of theta that may have a derivative
    is_affine: bool  # whether the timed levels are straight lines
    times_move: bool  # whether they depend on what is varied
    is_nested: bool  # whether the level of one that is not timed depends on another's mode
    origins: tuple[int, ...]  # their places in the graph as it was traced

    @property
    def ops(self) -> list[Op]:
        return [self.graph.ops[k] for k in self.places]

    @property
    def sizes(self) -> list[int]:
        return [prod(shape_of_sides(op)) for op in self.ops]

    @property
    def cut(self) -> int:
        """Where the timed modes end."""
        return sum(self.sizes[: self.timed])

    @property
    def on_state(self) -> int:
        """How many thresholds are not timed."""
        return len(self.places) - self.timed

    def only_timed(self) -> "Switches":
        return self._replace(places=self.places[: self.timed], is_nested=False)

    def split(self, modes: Tracer) -> list[Tracer]:
        ends = np.cumsum(self.sizes).tolist()
        shapes = map(shape_of_sides, self.ops)
        return [modes[a:b].reshape(shape) for a, b, shape in zip([0, *ends], ends, shapes)]

    def regions(self, modes: Tracer) -> tuple[Tracer, Tracer]:
        """The least and the greatest levels at which the modes hold."""
        found = [_kind(op).region(x) for op, x in zip(self.ops, self.split(modes))]
        low, high = (_joined([lift(x) for x in column]) for column in zip(*found))
        return tnp.where(modes == modes, low, -np.inf), tnp.where(modes == modes, high, np.inf)

    def walk(
        self,
        args: Sequence[Tracer],
        modes: Tracer,
        pick: _Pick | None = None,
        is_past: Tracer | None = None,
    ) -> tuple[Tracer, list[Reading]]:
        """The value at `args`, (*theta, u, t), and a reading of each threshold.

        `pick` may change a mode on the way. Its choice then stands for the side that was read.
        """
        numbers, own = {op: k for k, op in enumerate(self.ops)}, self.split(modes)
        readings: dict[int, Reading] = {}

        def apply(op: Op, operands: list[Value]) -> list[Value]:
            x = list(map(Tracer, operands))
            if op.primitive is IN_PLACE_OF_RULE:
                return [x[0].value if is_past is None else tnp.where(is_past, *x).value]
            if is_past is not None and op.primitive.name in _DOMAINS:
                return rebind(op, [_within_domain(op, is_past, *x).value, *operands[1:]])
            if (k := numbers.get(op)) is None:
                return rebind(op, operands)
            kind, mode = _kind(op), own[k]
            level = tnp.broadcast_to(kind.level(op, mode, *x), mode.shape)
            side = kind.side(op, stop_gradient(level)).astype(FLOAT64)
            if pick is not None:
                mode = pick(k, mode, side, level)
            readings[k] = Reading(side if pick is None else mode, level)
            if k >= self.timed:
                mode = tnp.where(mode == mode, mode, side)
            precision = level.dtype if op.outs[0].dtype.kind == "f" else FLOAT64
            result = kind.held(op, mode.astype(precision), *x)
            return [tnp.broadcast_to(result, op.outs[0].shape).value]

        inputs = [x.value for x in args[: len(self.graph.inputs)]]
        value = interpret(self.graph, inputs, apply)[0]
        return Tracer(value), [readings[k] for k in range(len(own))]

    def read(self, args: Sequence[Tracer], modes: Tracer, count: int | None = None) -> Reading:
        """That of the first `count` thresholds, or of all."""
        return Reading._make(map(_joined, zip(*self.walk(args, modes)[1][:count])))

    def value(self, args: Sequence[Tracer], modes: Tracer) -> Tracer:
        names = {op.primitive.name for op in self.graph.ops}
        if names.isdisjoint((*_DOMAINS, IN_PLACE_OF_RULE.name)):
            return self.walk(args, modes)[0]
        is_past = tnp.any(abs(self.read(args, modes).sides - modes) > 0)
        return self.walk(args, modes, is_past=is_past)[0]

    def settled(
        self,
        before: Sequence[Tracer],
        after: Sequence[Tracer],
        modes: Tracer,
        forced: Tracer,
    ) -> tuple[Tracer, Tracer]:
        """The modes once those that are `forced` (not NaN) have changed, and the arguments have.

        A threshold whose level that throws takes its side anew. The second result marks those.
        """
        old, given = self.walk(before, modes)[1], self.split(forced)

        def pick(k: int, mode: Tracer, side: Tracer, level: Tracer) -> Tracer:
            kept = tnp.where(given[k] == given[k], given[k], mode)
            return tnp.where((level != old[k].levels) & (mode == mode), side, kept)

        new = self.walk(after, modes, pick)[1]
        thrown = _joined([a.levels != b.levels for a, b in zip(old, new)]) > 0
        return _joined([x.sides for x in new]), thrown

    def first_modes(self, args: Sequence[Tracer]) -> Tracer:
        none = lift(np.full(sum(self.sizes), np.nan), weak=False)
        return _joined([x.sides for x in self.walk(args, none, lambda *given: given[2])[1]])

    def pressures(
        self, args: Sequence[Tracer], below: Tracer, above: Tracer, lead: Tracer
    ) -> tuple[list[Tracer], list[Tracer]]:
        """`f` on each side of the surface of `lead`, and how fast each moves its level."""
        slopes, (*theta, u, t) = [self.value(args, x) for x in (below, above)], args
        with Tape(reverse=False) as tape:
            point = tape.watch([u, t])
            level = row(self.read([*theta, *point], below).levels, lead)
        return slopes, [tape.push(point, [x, 1.0], level) for x in slopes]

    def sliding_value(
        self, args: Sequence[Tracer], below: Tracer, above: Tracer, lead: Tracer
    ) -> Tracer:
        """Filippov's mixture of the two sides, which keeps to the surface; unless `lead` is -1."""
        (first, second), (up, down) = self.pressures(args, below, above, lead)
        slides = (lead >= 0) & (up != down)
        share = (up / tnp.where(slides, up - down, 1.0)).astype(first.dtype)
        return tnp.where(slides, first + share * (second - first), first)


def _kind(op: Op) -> Kind:
    kind = kind_of(op)
    assert kind is not None
    return kind


def _joined(parts: Sequence[Tracer]) -> Tracer:
    return tnp.concatenate([x.reshape(-1).astype(FLOAT64) for x in parts])


def _within_domain(op: Op, is_past: Tracer, x: Tracer, *exponent: Tracer) -> Tracer:
    for n in exponent:
        is_past = is_past & (n != tnp.rint(n))
    low, high = _DOMAINS[op.primitive.name]
    x = tnp.where(is_past & (x < low), low, x)
    return x if high == np.inf else tnp.where(is_past & (x > high), high, x)


def applied(graph: Graph, *args: Tracer) -> list[Tracer]:
    return list(map(Tracer, control.call(graph, *[x.value for x in args])))


def _staged(switches: Switches, function: Callable[..., Sequence[Tracer]], slides: bool) -> Graph:
    """A graph of (*theta, u, t, modes), and if it `slides` of the modes above and of the lead."""
    count, modes = len(switches.varied) + 1, Type((sum(switches.sizes),), FLOAT64)
    types = [*switches.graph.input_types[:count], Type((), FLOAT64), modes]

    def on_values(*values: Value) -> list[Value]:
        given = list(map(Tracer, values))
        return [x.value for x in function(given[: count + 1], *given[count + 1 :])]

    return stage_closed(on_values, types + [modes, Type((), INT32)] * slides)


@lru_cache(maxsize=64)
def field_graph(switches: Switches, slides: bool) -> Graph:
    function = switches.sliding_value if slides else switches.value
    return _staged(switches, lambda *args: [function(*args)], slides)


@lru_cache(maxsize=64)
def reading_graph(switches: Switches, count: int | None) -> Graph:
    return _staged(switches, lambda args, modes: switches.read(args, modes, count), False)


@lru_cache(maxsize=64)
def pressure_graph(switches: Switches) -> Graph:
    return _staged(switches, lambda *args: switches.pressures(*args)[1], True)
