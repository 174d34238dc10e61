"""Turning the many like operations of a Python loop back into a few on whole arrays.

Operations of equal depth in a graph cannot depend on one another. Where many of them are alike they
become one, with a first axis of members. So `for i in range(n): du[i] = ...` gives a graph whose
size does not grow with `n`, and its derivatives and their code are small too.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from math import prod
from string import ascii_letters
from typing import NamedTuple, TypeVar

import numpy as np

from neuralode.compiler.graph.spans import Span, positions, stacked
from neuralode.compiler.graph.sums import LONG_SUM, RUNNING_SUM, with_long_sums
from neuralode.tracing.ir import Graph, Op, Primitive, Value, Var, type_of
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.elementwise import CHECKED
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import Stage, bind, rebind

SHORTEST_GRAPH = 200  # operations; a shorter one compiles quickly as it is
WORTHWHILE = 0.75  # the most that may be left of a graph, to justify changing its order
FEWEST, PLENTY = 16, 64  # members: for scalars, and for arrays of any size up to the largest
LARGEST = 4096  # elements of one member
MOST_KINDS = 8  # into which one operand may split a group

T = TypeVar("T")


class Vectorised(NamedTuple):
    graph: Graph
    captured: list[Value]  # its first inputs
    origins: Sequence[int]  # for each operation, the place of one that it stands for


def vectorised(graph: Graph, captured: list[Value], shortest: int = SHORTEST_GRAPH) -> Vectorised:
    """The same function of the inputs after those `captured`. Long sums may round differently."""
    if len(graph.ops) >= shortest:
        first: dict[Hashable, int] = {}
        labels = tuple(first.setdefault(_contents(x), k) for k, x in enumerate(captured))
        if found := _vectorised(graph, labels):
            (new, constants, origins), kept = found
            return Vectorised(new, constants + [captured[k] for k in kept], origins)
    return Vectorised(graph, captured, range(len(graph.ops)))


def _contents(x: Value) -> Hashable:
    """Each turn of a loop may have captured a copy of one number or table."""
    is_small = isinstance(x, np.generic | np.ndarray) and x.size <= LARGEST
    return (type_of(x), np.asarray(x).tobytes()) if is_small else id(x)


@lru_cache(maxsize=16)
def _vectorised(graph: Graph, labels: tuple[int, ...]) -> tuple[Vectorised, list[int]] | None:
    """Equal captured inputs have equal `labels`. Those that are still needed are listed too."""
    moves: dict[Var, int] = {}
    ops = with_long_sums(graph.ops, graph.outputs, _is_worthwhile)
    levels, most = _levels(ops, graph.inputs[len(labels) :], moves), WORTHWHILE * _work(graph.ops)
    if sum(map(_least_work, levels)) > most:
        return None
    places = {op.outs[0]: k for k, op in enumerate(graph.ops) if op.outs}
    origins: dict[Var, int] = {}
    with Stage() as trace:
        inputs = list(map(trace.new_input, graph.input_types))
        spans = [Span(x, 0, label) for x, label in zip_longest(inputs, labels)]
        writer = _Vectoriser(dict(zip(graph.inputs, spans)), moves)
        for level in levels:
            for group in writer.groups(level):
                done = len(trace.ops)
                writer.write(group)
                place = places.get(group[0].outs[0], 0) if group[0].outs else 0
                origins.update((x, place) for op in trace.ops[done:] for x in op.outs)
        new, constants = trace.finish(list(map(writer.value, graph.outputs)))
    if _work(new.ops) > most:
        return None
    found = [origins.get(op.outs[0], 0) if op.outs else 0 for op in new.ops]
    used = set(_variables([*(x for op in new.ops for x in op.args), *new.outputs]))
    kept = [k for k in range(len(labels)) if inputs[k] in used]
    taken = [*new.inputs[: len(constants)], *(inputs[k] for k in kept), *inputs[len(labels) :]]
    return Vectorised(Graph(taken, new.ops, new.outputs), constants, found), kept


def _work(ops: Iterable[Op]) -> int:
    """Roughly, the statements that they need."""
    return sum(max(len(op.args) // 2, 1) for op in ops if _view_offset(op) is None)


def _least_work(level: list[Op]) -> int:
    """A quick bound on what could be left of a level."""
    computed = (op for op in level if op.outs and _view_offset(op) is None)
    kinds = _classes(computed, lambda op: (op.primitive, op.outs[0].type))
    return sum(len(kind) if len(kind) < FEWEST else 1 for kind in kinds)


def _is_worthwhile(members: int, size: int) -> bool:
    """Stacking costs a copy, which a few arrays that fuse as they are would not repay."""
    return 0 < size <= LARGEST and members >= max(FEWEST, min(size, PLENTY))


def _variables(values: Iterable[Value]) -> list[Var]:
    return [x for x in values if type(x) is Var]


def _levels(ops: Sequence[Op], arguments: list[Var], moves: dict[Var, int]) -> list[list[Op]]:
    """The operations by depth. `moves` gets a bit for each argument that a value depends on."""
    moves.update((x, 1 << k) for k, x in enumerate(arguments))
    depths: dict[Var, int] = {}
    levels: dict[int, list[Op]] = defaultdict(list)
    latest = 0  # what uses refs must stay in order
    for op in ops:
        depth = bits = 0
        for x in _variables(op.args):
            depth, bits = max(depth, depths.get(x, 0)), bits | moves.get(x, 0)
        if op.primitive.structural:
            latest = depth = max(depth, latest) + 1
        elif _view_offset(op) is None:
            depth += 1
        levels[depth].append(op)
        for x in op.outs:
            depths[x], moves[x] = depth, bits
    return [levels[depth] for depth in sorted(levels)]


def _view_offset(op: Op) -> int | None:
    """Where the result starts, if it is small and consecutive elements of the operand."""
    if op.primitive not in (arrays.RESHAPE, arrays.BROADCAST, arrays.SLICE):
        return None
    size, shape = op.outs[0].type.size, op.args[0].shape
    if not 0 < size <= LARGEST:
        return None
    if op.primitive is not arrays.SLICE:
        return 0 if size == prod(shape) else None
    offset, stride, length = 0, 1, 1
    for (start, step), n, extent in reversed([*zip(op.params["window"], op.outs[0].shape, shape)]):
        if n > 1 and step * stride != length:
            return None
        offset, stride, length = offset + start * stride, stride * extent, length * n
    return offset


def _classes(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


class _Vectoriser:
    """Writes groups of operations in the current stage, and knows where each old value now lies."""

    def __init__(self, inputs: dict[Var, Span], moves: dict[Var, int]) -> None:
        self.spans, self.moves = inputs, moves

    def span(self, x: Value) -> Span:
        return self.spans[x] if type(x) is Var else Span(x)

    def value(self, x: Value) -> Value:
        return self.span(x).value(x.shape)

    def groups(self, level: list[Op]) -> Iterator[list[Op]]:
        """Once those of a level are written, its views follow, which need no operation."""
        offsets = list(map(_view_offset, level))
        for alike in _classes((op for op, k in zip(level, offsets) if k is None), self._likeness):
            if alike[0].primitive is LONG_SUM:
                yield alike
                continue
            for group in self._refined(alike):
                is_many = len(group) >= FEWEST and _is_worthwhile(len(group), self._size(group))
                yield from [group] if is_many else ([op] for op in group)
        for op, offset in zip(level, offsets):
            if offset is not None:
                self.spans[op.outs[0]] = self.span(op.args[0]).moved(offset)

    def _likeness(self, op: Op) -> Hashable:
        """Equal for operations that can be one. What the time alone moves stays apart from what
        the state does, so that switches keep their kind, and from what can be computed once."""
        primitive = op.primitive
        if primitive is LONG_SUM:
            return op.outs[0].type, self.moves[op.outs[0]]
        if not (primitive.elementwise or primitive in _RULES or primitive is arrays.SLICE):
            return op
        if primitive is arrays.PLACE and len(op.args) >= FEWEST:
            return op
        operands = [(type_of(x), self.moves.get(x, 0) if type(x) is Var else 0) for x in op.args]
        params = list(op.params.values())
        if primitive is arrays.SLICE:
            params = [op.outs[0].shape]
        elif primitive is arrays.GATHER:
            params = [self.span(op.args[0]).identity]
        return primitive, *operands, *params

    def _refined(self, group: list[Op]) -> list[list[Op]]:
        """Apart, the statements of a loop read slices and scalars. Together, they would gather."""
        for k in range(len(group[0].args) if len(group) > FEWEST else 0):
            for key in (lambda x: x.identity, lambda x: x.source):
                kinds = _classes(group, lambda op: key(self.span(op.args[k])))  # noqa: B023
                large = [kind for kind in kinds if len(kind) >= FEWEST]
                if len(kinds) == 1:
                    break
                if len(large) <= MOST_KINDS and 2 * sum(map(len, large)) >= len(group):
                    rest = [op for kind in kinds if len(kind) < FEWEST for op in kind]
                    parts = [part for kind in large for part in self._refined(kind)]
                    return parts + [rest] * bool(rest)
        return [group]

    def _is_shared(self, column: Iterable[Value]) -> bool:
        return len({self.span(x).identity for x in column}) == 1

    def _size(self, group: list[Op]) -> int:
        """Of the largest array that each member has of its own, or zero if one is empty."""
        sizes = [group[0].outs[0].type.size]
        if group[0].primitive is not arrays.SLICE:
            columns = zip(*(op.args for op in group))
            sizes += [prod(column[0].shape) for column in columns if not self._is_shared(column)]
        return min(sizes) and max(sizes)

    def write(self, group: list[Op]) -> None:
        first = group[0]
        if first.primitive is RUNNING_SUM:
            result = self._running_sum(first)
        elif first.primitive is LONG_SUM:
            result = self._sums(group)
        elif first.primitive is arrays.SLICE and len(group) > 1:
            result = self._slices(group)
        elif len(group) > 1:
            result = self._together(group)
        elif first.primitive is arrays.PLACE and self._has_few_sources(first):
            result = self._placed(first)
        else:
            results = rebind(first, list(map(self.value, first.args)))
            self.spans.update(zip(first.outs, map(Span, results)))
            return
        size = first.outs[0].type.size
        for k, out in enumerate(x for op in group for x in op.outs):
            self.spans[out] = Span(result, k * size if prod(result.shape) > size else 0)

    def _together(self, group: list[Op]) -> Value:
        """The results stacked, or the one result of members that are all the same."""
        first, columns = group[0], list(zip(*(op.args for op in group)))
        shared = list(map(self._is_shared, columns))
        operands = [
            self.value(column[0]) if same else stacked([*map(self.span, column)], column[0].shape)
            for column, same in zip(columns, shared)
        ]
        if all(shared):
            return rebind(first, operands)[0]
        return _RULES.get(first.primitive, _elementwise)(first, operands, shared, len(group))

    def _elements(self, x: Value, chosen: Iterable[int]) -> list[Span]:
        return list(map(self.span(x).moved, chosen))

    def _slices(self, group: list[Op]) -> Value:
        shape, elements = group[0].outs[0].shape, []
        for op in group:
            x = op.args[0]
            elements += self._elements(x, positions(op.params["window"], shape, x.shape))
        return arrays.reshape(stacked(elements, ()), (len(group), *shape))

    def _has_few_sources(self, op: Op) -> bool:
        """Whether the many pieces of a `place` come from much fewer arrays."""
        count, size = len(op.args), op.outs[0].type.size
        if not _is_worthwhile(count, -(-size // count)):
            return False
        return 2 * len({self.span(x).source for x in op.args}) <= count

    def _placed(self, op: Op) -> Value:
        out, targets, elements = op.outs[0], [], []
        for x, window in zip(op.args, op.params["windows"]):
            targets += positions(window, x.shape, out.shape)
            elements += self._elements(x, range(prod(x.shape)))
        if op.params["mode"] == "add":
            return arrays.scatter_add(
                stacked(elements, ()), np.array(targets, np.int32), out.type.size
            )
        last, zero = dict(zip(targets, elements)), Span(out.dtype.type(0))
        return stacked([last.get(k, zero) for k in range(out.type.size)], ())

    def _running_sum(self, op: Op) -> Value:
        rows = _signed(list(map(self.span, op.args)), op.params["signs"], op.outs[0])
        return lift(np.cumsum(Tracer(rows), axis=0))[1:].value

    def _sums(self, group: list[Op]) -> Value:
        out, count = group[0].outs[0], len(group)
        terms = [
            (self.span(x), sign, k)
            for k, op in enumerate(group)
            for x, sign in zip(op.args, op.params["signs"])
        ]
        is_table = count > 1 and len({len(op.args) for op in group}) == 1
        if not is_table:  # their order is free, and that in which they lie needs no gather
            sources = _classes(terms, lambda term: term[0].source)
            terms = [x for own in sources for x in sorted(own, key=lambda term: term[0].offset)]
        spans, signs, owners = zip(*terms)
        rows = _signed(spans, signs, out)
        if count > 1 and not is_table:
            return arrays.scatter_add(rows, np.array(owners, np.int32), count)
        return arrays.reduce(arrays.reshape(rows, (count, len(terms) // count, *out.shape)), [1])


def _signed(terms: Sequence[Span], signs: Sequence[int], like: Var) -> Value:
    rows = stacked(terms, like.shape)
    if min(signs) > 0:
        return rows
    factors = np.array(signs, like.dtype).reshape(-1, *(1,) * len(like.shape))
    return bind(Primitive.registry["multiply"], rows, factors)


# A rule applies an operation to `count` members. An operand that is not `shared` has their rows.
_Rule = Callable[[Op, list[Value], list[bool], int], Value]


def _aligned(rows: Value, ndim: int) -> Value:
    """`rows`, each of which now has `ndim` axes."""
    count, *shape = rows.shape
    return arrays.reshape(rows, (count, *(1,) * (ndim - len(shape)), *shape))


def _for_each(operands: list[Value], shared: list[bool], count: int) -> list[Value]:
    return [arrays.broadcast(x, (count, *x.shape)) if s else x for x, s in zip(operands, shared)]


def _elementwise(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    if op.primitive is CHECKED:  # whose result has the shape of its first operand
        operands, shared = _for_each(operands, shared, count), [False] * len(shared)
    ndim = max(len(x.shape) for x in op.args)
    return rebind(op, [x if s else _aligned(x, ndim) for x, s in zip(operands, shared)])[0]


def _broadcast(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    shape = op.outs[0].shape
    return arrays.broadcast(_aligned(operands[0], len(shape)), (count, *shape))


def _transpose(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    return arrays.transpose(operands[0], [0, *(k + 1 for k in op.params["axes"])])


def _reduce(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    return arrays.reduce(operands[0], [k + 1 for k in op.params["axes"]], op.params["kind"])


def _place(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    windows = [((0, 1), *window) for window in op.params["windows"]]
    pieces = _for_each(operands, shared, count)
    return arrays.place(pieces, windows, (count, *op.outs[0].shape), op.params["mode"])


def _contract(op: Op, operands: list[Value], shared: list[bool], count: int) -> Value:
    labels = op.params["labels"]
    member = next(k for k in ascii_letters if k not in "".join(labels))
    labels = tuple(own if s else member + own for own, s in zip(labels, [*shared, False]))
    return rebind(op, operands, labels=labels)[0]


_RULES: dict[Primitive, _Rule] = {
    arrays.BROADCAST: _broadcast,
    arrays.TRANSPOSE: _transpose,
    arrays.REDUCE: _reduce,
    arrays.PLACE: _place,
    arrays.CONTRACT: _contract,
    arrays.GATHER: lambda op, operands, shared, count: arrays.gather(*operands),
}
