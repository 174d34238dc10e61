"""Cutting the program of a gradient in two, so that PyTorch's backward pass repeats no solve.

The first half returns the results and the *residuals*: all that it has left for the second. A stack
has no fixed length, so it crosses as an array with room to spare, and the number of its rows.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from neuralode.autodiff.activations import Stored
from neuralode.autodiff.forward import Mask, is_float
from neuralode.compat.flat_functions import Closure, EagerCall, FlatFunction, exported
from neuralode.compiler.graph.passes import simplify
from neuralode.compiler.graph.pruning import prune
from neuralode.errors import NewPath
from neuralode.tracing import tnp
from neuralode.tracing.adapting.functions import releasing
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.ir import GROWING, Graph, Op, Type, Value, Var, type_of
from neuralode.tracing.packing import on_device
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.primitives.refs import REF_HOLDS, Ref
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret, on_host, stage, stage_closed

Pull = Callable[[Sequence[Value]], list[Value]]  # from the results' cotangents to the inputs'

FEWEST_ROWS, MOST_FIRST_ROWS = 32, 1024
SMALL = 2**11  # elements
CHEAP_BYTES, MOST_BYTES = 2**17, 2**28  # of the stacks: not worth sparing, and not worth keeping


class _Inseparable(Exception):
    """The results need the cotangents, or the length of a stack is not known in time."""


def _variables(ops: Sequence[Op], outputs: Sequence[Value] = ()) -> dict[Var, None]:
    used = [*(x for op in ops for x in op.args), *outputs]
    return dict.fromkeys(x for x in used if type(x) is Var)


def _pure_sources(ops: Sequence[Op], wanted: Sequence[Value]) -> list[Op]:
    """Those of `ops` from which the `wanted` values come."""
    needed, found = _variables((), wanted), []
    for op in reversed(ops):
        if any(x in needed for x in op.outs):
            if op.primitive.structural:
                raise _Inseparable
            found.append(op)
            needed |= _variables([op])
    return found[::-1]


class _Halves:
    """Of a graph from (*inputs, *cotangents) to (*results, *gradients)."""

    def __init__(self, whole: Closure, cotangents: int, results: int) -> None:
        graph = prune(simplify(whole.graph), Stored.LARGE)
        count, ops = len(graph.inputs) - cotangents, graph.ops
        inputs, seeds = graph.inputs[:count], graph.inputs[count:]
        is_seeded = [any(x in seeds for x in _variables([op])) for op in ops]
        cut = is_seeded.index(True) if any(is_seeded) else len(ops)
        early = {*inputs, *(x for op in ops[:cut] for x in op.outs)}
        crossing = [x for x in _variables(ops[cut:], graph.outputs[results:]) if x in early]
        lengths = {op.args[0]: op.args[1] for op in ops if op.primitive is REF_HOLDS}
        self.others = [x for x in crossing if x not in inputs and GROWING not in x.shape]
        self.stacks = [x for x in crossing if GROWING in x.shape]
        if not lengths.keys() >= set(self.stacks):
            raise _Inseparable
        counts = list(dict.fromkeys(lengths[x] for x in self.stacks))
        self.count_of = [counts.index(lengths[x]) for x in self.stacks]
        first = ops[:cut] + _pure_sources(ops[cut:], counts)
        outputs = [*graph.outputs[:results], *counts]
        if not {*inputs, *(x for op in first for x in op.outs)} >= set(_variables(first, outputs)):
            raise _Inseparable
        self.first = Graph(inputs, first, [*outputs, *self.others, *self.stacks])
        given = [*inputs, *self.others, *self.stacks, *seeds]
        self.second = Graph(given, ops[cut:], graph.outputs[results:])
        self.captured, self.results, self.counts = whole.captured, results, len(counts)
        self.row_bytes = sum(int(np.prod(x.shape[1:])) * x.dtype.itemsize for x in self.stacks)


class _Bundle:
    """Many residuals are small, and to pass an array costs more than to copy one of those."""

    def __init__(self, types: Sequence[Type]) -> None:
        groups: dict[object, list[int]] = {}
        for k, type in enumerate(types):
            groups.setdefault(type.dtype if 0 < type.size <= SMALL else k, []).append(k)
        self.types, self.groups = types, list(groups.values())

    def joined(self, values: Sequence[Value]) -> list[Value]:
        rows = [[Tracer(values[k]).ravel() for k in group] for group in self.groups]
        return [tnp.concatenate(own).value for own in rows]

    def parted(self, joined: Sequence[Value]) -> list[Value]:
        found = {}
        for group, whole in zip(self.groups, map(Tracer, joined)):
            ends = np.cumsum([self.types[k].size for k in group]).tolist()
            for k, start, end in zip(group, [0, *ends], ends):
                found[k] = whole[start:end].reshape(self.types[k].shape).value
        return [found[k] for k in range(len(found))]


class _Programs:
    """The two halves, with room for so many `rows` of each stack."""

    def __init__(self, halves: _Halves, rows: int) -> None:
        self.halves, self.rows = halves, rows
        types = [Type(x.shape, x.dtype) for x in halves.others]
        self.bundle = _Bundle(types + [Type((rows, *x.shape[1:]), x.dtype) for x in halves.stacks])
        self.forward = Closure(stage_closed(self._first, halves.first.input_types), halves.captured)

    @cached_property
    def backward(self) -> Closure:
        halves = self.halves
        inputs, crossing = halves.first.input_types, len(halves.others) + len(halves.stacks)
        types = [*inputs, *self.forward.graph.output_types[halves.results :]]
        types += halves.second.input_types[len(inputs) + crossing :]
        return Closure(stage_closed(self._second, types), halves.captured)

    def _copy(self, counts: Sequence[Value], copy_row: Callable[[int, Tracer], None]) -> None:
        for group, count in enumerate(counts):
            places = [k for k, own in enumerate(self.halves.count_of) if own == group]

            def turn(i: Tracer, _: None, places: list[int] = places) -> None:
                for k in places:
                    copy_row(k, i)

            for_loop(0, np.minimum(Tracer(count), self.rows), turn)

    def _first(self, *inputs: Value) -> list[Value]:
        halves, found = self.halves, interpret(self.halves.first, inputs)
        cut = len(found) - len(halves.stacks)
        stacks = list(map(Ref, found[cut:]))
        copies = [Ref.new((self.rows, *x.shape[1:]), x.dtype) for x in stacks]
        counts = found[halves.results :][: halves.counts]
        self._copy(counts, lambda k, i: copies[k].write(stacks[k].read(i), i))
        kept = halves.results + halves.counts
        others = [Ref(x).read().value if type_of(x).ref else x for x in found[kept:cut]]
        return found[:kept] + self.bundle.joined(others + [x.read().value for x in copies])

    def _second(self, *values: Value) -> list[Value]:
        halves, supply = self.halves, iter(values)
        sizes = len(halves.first.inputs), halves.counts, len(self.bundle.groups)
        inputs, counts, joined = ([next(supply) for _ in range(n)] for n in sizes)
        others = self.bundle.parted(joined)
        copies = others[len(halves.others) :]
        stacks = [Ref.new(x.shape, x.dtype) for x in halves.stacks]
        self._copy(counts, lambda k, i: stacks[k].write(row(Tracer(copies[k]), i), i))
        others = [_restored(x.type, value) for x, value in zip(halves.others, others)]
        return interpret(halves.second, [*inputs, *others, *[x.handle for x in stacks], *supply])


def _restored(type: Type, value: Value) -> Value:
    if not type.ref:
        return value
    ref = Ref.new(type.shape, type.dtype)
    ref.write(Tracer(value))
    return ref.handle


class SplitGradient:
    """Runs a function so that its gradient in the `active` inputs can follow."""

    def __init__(self, function: FlatFunction, active: Mask) -> None:
        self._function, self._active = function, active
        self._programs: _Programs | None = None
        self._graph: Graph | None = None  # of the user's function, from which those were made

    def _whole(self, *values: Value) -> list[Value]:
        count = len(self._function.types)
        results, pull = self._function.recorded(values[:count], self._active)
        return results + pull(values[count:])

    def _current(self) -> _Programs | None:
        function = self._function
        if function.call.graph is not self._graph:
            seeds = list(filter(is_float, function.output_types))
            whole = Closure(*stage(self._whole, [*function.types, *seeds]))
            self._graph, self._programs = function.call.graph, None
            with suppress(_Inseparable):
                halves = _Halves(whole, len(seeds), len(function.output_types))
                rows = min(CHEAP_BYTES // max(halves.row_bytes, 1), MOST_FIRST_ROWS)
                self._make_room(halves, max(rows, FEWEST_ROWS))
        return self._programs

    def _make_room(self, halves: _Halves, rows: int) -> None:
        self._programs = _Programs(halves, rows) if rows * halves.row_bytes <= MOST_BYTES else None

    @again_after_new_paths
    def __call__(self, values: Sequence[Value]) -> tuple[list[Value], Pull | None]:
        """The results, and unless the gradient has to start afresh, the rest of it."""
        if isinstance(call := self._function.call, EagerCall):
            gpu = on_device(values)
            with releasing():
                results, pull = self._function.recorded(values, self._active)
            return exported(results, gpu), lambda seeds: exported(pull(seeds), gpu)
        while (programs := self._current()) is not None:
            try:
                found = programs.forward(values)
            except NewPath:
                call.trace()
                raise
            halves = programs.halves
            residuals = found[halves.results :]
            most = max((int(on_host(x)) for x in residuals[: halves.counts]), default=0)
            if most <= programs.rows:
                break
            self._make_room(halves, 1 << (3 * most).bit_length())
        else:
            return self._function(values), None
        # On a GPU, all that a program returns is one allocation, which the results would keep.
        results = [x.copy() if is_device_array(x) else x for x in found[: halves.results]]
        return results, lambda seeds: programs.backward([*values, *residuals, *seeds])
