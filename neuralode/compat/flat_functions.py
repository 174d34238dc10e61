"""A user's function as another framework calls it: from a list of real arrays to another.

It is traced once, and its derivatives and batched forms are all made from that graph. So they
agree with its value on what it captured and on the random numbers that it drew.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from neuralode.autodiff.forward import Mask, filled, is_float, spread
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import fresh
from neuralode.compiler.jit import checked_trace
from neuralode.compiler.modes import Backend, built_or_eager
from neuralode.compiler.runtime.running import CPU, device_of
from neuralode.errors import NeedsValues, NewPath, TraceError, defined_at
from neuralode.tracing import devices, trees
from neuralode.tracing.adapting.draws import Draw, Draws
from neuralode.tracing.adapting.functions import adapt, releasing
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.states import FEW, State
from neuralode.tracing.ir import Graph, Type, Value, type_of
from neuralode.tracing.packing import Layout, Slot, as_array, on_device, pack, unpack
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives.control import map_rows
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret, stage

R = TypeVar("R")
OnValues = Callable[..., list[Value]]


class Closure:
    """A graph with the arrays that it captures, which are uploaded once for each device."""

    def __init__(self, graph: Graph, captured: list[Value]) -> None:
        self.graph, self._backend = graph, Backend(strict=False)
        self.captured, self._uploaded = captured, dict[int, tuple[list[Value], object]]()

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        if (device := device_of(values)) == CPU:
            return self._backend(self.graph, [*self.captured, *values])
        if device not in self._uploaded:
            self._uploaded[device] = (
                list(map(devices.to_device, self.captured)),
                devices.allocator(),
            )
        return self._backend(self.graph, [*self._uploaded[device][0], *values])


def _on_a_tape(f: Callable[..., object], watched: Mask) -> Callable[..., object]:
    """A solve records the derivatives in its times only if it sees that a tape has them."""

    @functools.wraps(f, updated=())
    def taped(*args: object, **kwargs: object) -> object:
        values, layout = pack((args, kwargs), keeps=(bool, int))
        with Tape(reverse=False) as tape:
            args, kwargs = unpack(layout, _watch(tape, values, watched))
            result = fresh(adapt(f)(*args, **kwargs))
        return tape.values(result)

    return taped if any(watched) else f


def _watch(tape: Tape, values: Sequence[Value], active: Mask) -> list[Value]:
    return [tape.watch_value(x) if a else x for x, a in zip(values, active)]


def _or_zeros(values: Sequence[Value], found: Sequence[Value | None]) -> list[Value]:
    return [x for x in filled(values, found) if x is not None]


class TracedCall:
    """`f` for one kind of arguments. Its inputs are their values, and then its `draws`."""

    is_eager = False

    def __init__(
        self, f: Callable[..., object], layout: Layout, examples: list[Value], watched: Mask
    ) -> None:
        self._given = _on_a_tape(f, watched), examples, layout
        self.trace()
        self._given = self._given[0], [_ones(type_of(x)) for x in examples], layout

    def trace(self) -> None:
        with Draws() as draws:
            self.graph, self._captured, self.result = checked_trace(*self._given, draws)
        drawn = draws.fresh(self._captured)
        self._places, self.draws = [place for place, _ in drawn], [draw for _, draw in drawn]
        self.output_types = self.graph.output_types

    def __call__(self, *values: Value) -> list[Value]:
        captured, count = list(self._captured), len(values) - len(self.draws)
        for place, numbers in zip(self._places, values[count:]):
            if place is not None:
                captured[place] = numbers
        return interpret(self.graph, [*captured, *values[:count]])


class EagerCall:
    """The same for an `f` that needs its values. Its results are known once it has run."""

    is_eager, graph = True, None
    draws: Sequence[Draw] = ()
    result: Layout
    output_types: list[Type]

    def __init__(self, f: Callable[..., object], layout: Layout) -> None:
        self._f, self._layout = f, layout

    def __call__(self, *values: Value) -> list[Value]:
        args, kwargs = unpack(self._layout, values)
        before = State(Reach(self._f, args, kwargs), FEW)
        results, layout = pack(adapt(self._f)(*args, **kwargs))
        found = layout, list(map(type_of, results))
        if not hasattr(self, "result"):
            self.result, self.output_types = found
        elif before.drawn():
            raise TraceError(
                "The function runs eagerly and has to be called again, but draws random numbers.",
                "Pass the numbers as an argument.",
                defined_at(self._f).strip(),
            )
        elif found != (self.result, self.output_types):
            raise TraceError(
                "The shapes of the function's results depend on the values of its arguments.",
                "Return fixed shapes. A size must arrive as a Python int: under jax.jit, name it "
                "in static_argnums.",
                defined_at(self._f).strip(),
            )
        return results


class Linearity(NamedTuple):
    """Of a function that is linear in its inputs from `start` on."""

    start: int
    # From the inputs before those and the results' cotangents, to the cotangents of the rest.
    transposed: Callable[[], "FlatFunction"]


class FlatFunction:
    """`apply` takes arrays of these `types` in any trace, and calling this runs it.

    `watching(active)` is the same function, ready for derivatives in the `active` inputs.
    """

    def __init__(
        self,
        call: TracedCall | EagerCall,
        apply: OnValues,
        types: Sequence[Type],
        output_types: Callable[[], list[Type]],
        watching: Callable[[Mask], "FlatFunction"],
        linear: Linearity | None = None,
    ) -> None:
        self.call, self.apply, self.types, self.linear = call, apply, list(types), linear
        self._output_types, self.watching = output_types, watching
        self._made: dict[Hashable, Any] = {}
        self._staged: tuple[Graph | None, Closure] | None = None

    @property
    def output_types(self) -> list[Type]:
        return self._output_types()

    def once(self, make: Callable[..., R], *details: Hashable) -> R:
        """`make(self, *details)`, kept for as long as this function is."""
        if (key := (make, details)) not in self._made:
            self._made[key] = make(self, *details)
        return self._made[key]

    def staged(self) -> Closure:
        if self._staged is None or self._staged[0] is not self.call.graph:
            self._staged = self.call.graph, Closure(*stage(self.apply, self.types))
        return self._staged[1]

    @again_after_new_paths
    def __call__(self, values: Sequence[Value]) -> list[Value]:
        """New arrays, on the GPU if any of the `values` is there."""
        if isinstance(self.call, EagerCall):
            with releasing():
                results = self.apply(*values)
            return exported(results, on_device(values))
        try:
            return self.staged()(values)
        except NewPath:
            self.call.trace()
            raise

    def __repr__(self) -> str:
        return f"FlatFunction({self.types})"

    def recorded(
        self, values: Sequence[Value], active: Mask
    ) -> tuple[list[Value], Callable[[Sequence[Value]], list[Value]]]:
        """The results, and the map from the cotangents of the real ones to the `active` inputs'."""
        with Tape() as tape:
            inputs = _watch(tape, values, active)
            results = self.apply(*inputs)
        wanted, floats = list(compress(inputs, active)), list(filter(is_float, results))

        def pull(cotangents: Sequence[Value]) -> list[Value]:
            return _or_zeros(wanted, tape.pull_values(floats, cotangents, wanted))

        return list(map(tape.below, results)), pull

    def pullback(self, active: Mask) -> "FlatFunction":
        """From the inputs and the cotangents of the floating results, to the `active` inputs'."""
        return self.once(_pullback, active)

    def pushforward(self, active: Mask) -> "FlatFunction":
        """From the inputs and the tangents of the `active` ones, to the floating results'."""
        return self.once(_pushforward, active)

    def batched(self, mapped: Mask, size: int) -> "FlatFunction":
        """With a first axis of members on all results, and on the `mapped` inputs."""
        return self.once(_batched, mapped, size)


def _pullback(function: FlatFunction, active: Mask) -> FlatFunction:
    count = len(function.types)
    return FlatFunction(
        function.call,
        lambda *values: function.recorded(values[:count], active)[1](values[count:]),
        [*function.types, *filter(is_float, function.output_types)],
        lambda: list(compress(function.types, active)),
        lambda more: function.watching(more[:count]).pullback(active),
        Linearity(count, lambda: function.pushforward(active)),
    )


def _pushforward(function: FlatFunction, active: Mask) -> FlatFunction:
    count = len(function.types)

    def apply(*values: Value) -> list[Value]:
        with Tape(reverse=False) as tape:
            inputs = _watch(tape, values[:count], active)
            floats = list(filter(is_float, function.apply(*inputs)))
        return _or_zeros(floats, tape.push_values(inputs, spread(active, values[count:]), floats))

    return FlatFunction(
        function.call,
        apply,
        [*function.types, *compress(function.types, active)],
        lambda: list(filter(is_float, function.output_types)),
        lambda more: function.watching(more[:count]).pushforward(active),
        Linearity(count, lambda: function.pullback(active)),
    )


def _batched(function: FlatFunction, mapped: Mask, size: int) -> FlatFunction:
    def apply(*values: Value) -> list[Value]:
        def member(rows: list[Tracer]) -> tuple[list[Tracer], None]:
            pairs = zip(values, spread(mapped, rows))
            inputs = [x if row is None else row.value for x, row in pairs]
            return list(map(Tracer, function.apply(*inputs))), None

        return [x.value for x in map_rows(member, list(map(Tracer, compress(values, mapped))))[0]]

    def stacked(type: Type) -> Type:
        return type._replace(shape=(size, *type.shape))

    def transposed(linear: Linearity) -> FlatFunction:
        """Provided that every linear input is mapped."""
        seeds = (True,) * len(function.output_types)
        return linear.transposed().batched(mapped[: linear.start] + seeds, size)

    linear = function.linear
    return FlatFunction(
        function.call,
        apply,
        [stacked(type) if m else type for type, m in zip(function.types, mapped)],
        lambda: list(map(stacked, function.output_types)),
        lambda more: function.watching(more).batched(mapped, size),
        linear and Linearity(linear.start, functools.partial(transposed, linear)),
    )


def exported(values: Sequence[Value], gpu: bool) -> list[Value]:
    """What eager code has found, as arrays of their own."""
    return [as_array(Tracer(x), gpu) for x in values]


def _ones(type: Type) -> Value:
    return np.broadcast_to(np.ones((), type.dtype), type.shape)


class Packed(NamedTuple):
    """The arguments of a call, as a framework's real arrays."""

    arrays: list[Any]
    layout: Layout
    types: tuple[Type, ...]
    watched: Mask
    examples: Callable[[], list[Value] | None]


def _key(layout: Layout, types: tuple[Type, ...], watched: Mask) -> Hashable:
    key = layout, tuple(map(type, layout.slots)), types, watched
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            "An argument is neither numeric nor hashable. Pass arrays, numbers or trees of "
            "them, and let the function capture the rest."
        ) from None
    return key


class Specialisations:
    """The flat forms of a function, one for each kind of arguments."""

    def __init__(self, f: Callable[..., object]) -> None:
        self._f = f
        self._traced: dict[Hashable, FlatFunction | None] = {}  # None: it runs eagerly
        self._needs_integers: set[Hashable] = set()

    def for_call(
        self, arguments: trees.Tree, packed: Callable[[trees.Tree, tuple[type, ...]], Packed]
    ) -> tuple[FlatFunction, Packed]:
        """Integers are inputs, so that a count does not compile anew, unless `f` needs their
        values, as for a shape. `packed` leaves the leaves of the given types in the layout."""
        given = packed(arguments, (bool,))
        if any(x.dtype.kind == "i" and not x.shape for x in given.types):
            if (key := _key(*given[1:4])) not in self._needs_integers:
                with suppress(Exception):  # any other obstacle is met again below
                    return self.get(*given[1:], strict=True), given
                self._needs_integers.add(key)
            plain = trees.map_leaves(
                lambda x: int(x) if isinstance(x, np.integer) else x, arguments
            )
            given = packed(plain, (bool, int))
        return self.get(*given[1:]), given

    def get(
        self,
        layout: Layout,
        types: tuple[Type, ...],
        watched: Mask,
        examples: Callable[[], list[Value] | None] = lambda: None,
        strict: bool = False,
    ) -> FlatFunction:
        """The graph is checked against plain Python at the `examples`, or else at ones."""
        key = _key(layout, types, watched)

        def flat(call: TracedCall | EagerCall) -> FlatFunction:
            def watching(active: Mask) -> FlatFunction:
                more = tuple(a or w for a, w in zip(active, watched))
                if call.is_eager or more == watched:
                    return found
                if (retraced := self.get(layout, types, more)).call.is_eager:
                    raise NeedsValues("The function can be compiled, but not its derivative.")
                return retraced

            drawn = [type_of(draw.first) for draw in call.draws]
            found = FlatFunction(call, call, [*types, *drawn], lambda: call.output_types, watching)
            return found

        def traced() -> FlatFunction | None:
            return flat(TracedCall(self._f, layout, examples() or list(map(_ones, types)), watched))

        if key not in self._traced:
            self._traced[key] = built_or_eager(traced, None, strict)
        return self._traced[key] or flat(EagerCall(self._f, layout))


def unpacked_parts(layout: Layout, parts: Sequence[object], join: Callable[..., object]) -> object:
    """The tree over a framework's real arrays, which `join` makes complex ones of."""
    supply = iter(parts)
    leaves = [
        slot
        if type(slot) is not Slot
        else next(supply)
        if slot.parts == 1
        else join(next(supply), next(supply))
        for slot in layout.slots
    ]
    return trees.unflatten(layout.structure, leaves)
