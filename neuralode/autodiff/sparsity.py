"""Which entries of a graph's Jacobian can be nonzero, and how few tangents reveal them all.

The analysis errs only toward too many entries. It follows each member of a map apart, each turn of
a loop whose turns can be counted, and a rule by the derivative that it defines.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from neuralode.autodiff import forward
from neuralode.autodiff.dependence_rules import (
    NOTHING,
    Facts,
    constant,
    contents,
    dependence,
    filling,
    members_of,
    pooled_whole,
    where,
)
from neuralode.autodiff.dependences import MAX_ENTRIES, Links, Nodes, TooDense
from neuralode.autodiff.loops import Scan, WhileLoop
from neuralode.errors import TraceError
from neuralode.tracing.ir import GROWING, Graph, Op, Shape, Type, Var, type_of
from neuralode.tracing.primitives import control, refs
from neuralode.tracing.primitives.composites import CONVOLVE, EXPANSIONS
from neuralode.tracing.primitives.custom import CUSTOM, Rule, primal_graph
from neuralode.tracing.traces import stage_closed

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Past any of these, a loop's turns are merged as if their number had no limit.
FEW_TURNS, TURNS_PER_UNKNOWN = 64, 2
FEW_LINKS, LINKS_PER_UNKNOWN = 2**20, 128
MOST_UNROLLED = 2**19  # operations, in all loops together


def jacobian_pattern(
    graph: Graph, position: int, known: Mapping[int, np.ndarray]
) -> "csr_array | None":
    """That of the graph's first result in one input, as booleans, or `None` if it is dense.

    `known` gives other inputs by their position: the contents of integer and boolean ones, and
    for floating ones where they are not zero.
    """
    unknowns = graph.inputs[position].type
    links = Links(unknowns.size)
    inputs = [constant(known[k]) if k in known else NOTHING for k in range(len(graph.inputs))]
    leaves = np.arange(1, unknowns.size + 1, dtype=np.int32)
    inputs[position] = Facts(leaves.reshape(*unknowns.shape, 1))
    try:
        with np.errstate(all="ignore"):
            found = _Analysis(links).through(graph, inputs)[0].nodes
        return links.pattern(np.ravel(_or_empty(found, graph.output_types[0].shape)))
    except TooDense:
        return None


def colour_columns(pattern: "csr_array", order: np.ndarray) -> np.ndarray:
    """A colour for each column, given greedily in `order`, so that no row has one twice."""
    conflicts = (pattern.T @ pattern).tocsr()
    starts, others = conflicts.indptr.tolist(), conflicts.indices.tolist()
    colours = [-1] * pattern.shape[1]
    for j in order.tolist():
        taken = {colours[k] for k in others[starts[j] : starts[j + 1]]}
        colours[j] = next(c for c in range(len(taken) + 1) if c not in taken)
    return np.array(colours)


def long_rows(pattern: "csr_array") -> np.ndarray:
    """The rows that cost less as a cotangent each than the colours that they would add."""
    lengths = np.diff(pattern.indptr)
    longest = np.argsort(-lengths, kind="stable")
    return np.sort(longest[: np.argmin(np.arange(len(lengths)) + lengths[longest])])


class _Source(NamedTuple):
    analysis: "_Analysis"
    nodes: np.ndarray


# What the elements of a value depend on, as a `Rule` sees it: `None` if on nothing.
Dependence: TypeAlias = _Source | None


def propagate(graph: Graph, inputs: Sequence[Dependence], known: Sequence[Any]) -> list[Dependence]:
    """Those of a graph's results. `known` is as for `jacobian_pattern`, with `None` for gaps."""
    analysis = next((x.analysis for x in inputs if x), None)
    if analysis is None:
        return [None] * len(graph.outputs)
    given = [
        Facts(x.nodes) if x else NOTHING if array is None else constant(array)
        for x, array in zip(inputs, known)
    ]
    return analysis.sources(analysis.through(graph, given))


def within_groups(source: Dependence, groups: np.ndarray) -> Dependence:
    """Each element depends on all that any element with its number in `groups` does."""
    if source is None:
        return None
    links, shape = source.analysis.links, source.nodes.shape
    nodes = links.fresh((groups.max() + 1, shape[-1]))[groups].reshape(shape)
    links.link(nodes, source.nodes)
    return source._replace(nodes=nodes)


def _or_empty(nodes: Nodes, shape: Shape, members: int = 1) -> np.ndarray:
    return np.broadcast_to(np.int32(0) if nodes is None else nodes, (*shape, members))


def _each(facts: Facts, change: Any) -> Facts:
    return Facts(*[x if x is None else change(x) for x in facts])


class _Analysis:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.members = 1  # of the maps around the present operation
        self.unrolled = 0  # operations
        self.opened: list[Rule] = []  # whose derivatives are being followed

    def sources(self, facts: Sequence[Facts]) -> list[Dependence]:
        return [None if x.nodes is None else _Source(self, x.nodes) for x in facts]

    def through(self, graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        found = dict(zip(graph.inputs, inputs, strict=True))

        def look_up(values: Sequence[Any]) -> list[Facts]:
            return [found.get(x, NOTHING) if type(x) is Var else constant(x) for x in values]

        for op in graph.ops:
            for out, (nodes, known) in zip(op.outs, self._results(op, look_up(op.args))):
                if out.type.ref:
                    found[out] = Facts(nodes)
                elif nodes is not None and out.dtype.kind == "f" and out.type.size:
                    found[out] = Facts(filling(nodes, out.shape))
                elif known is not None and out.type.size:
                    found[out] = Facts(None, filling(known, out.shape))
        return look_up(graph.outputs)

    def _results(self, op: Op, args: list[Facts]) -> list[Facts]:
        primitive, params = op.primitive, op.params
        if primitive is refs.NEW_REF:
            shape = tuple(1 if n == GROWING else n for n in op.outs[0].shape)
            return [self._variable(Type(shape, op.outs[0].dtype))]
        if self.members > 1 and any(x.type.size * members_of(args) > MAX_ENTRIES for x in op.outs):
            raise TooDense
        if all(x.nodes is None for x in args):
            return [] if primitive.multiple else [Facts(None, contents(op, args))]
        if primitive in (refs.REF_READ, refs.REF_WRITE, refs.REF_ADD):
            return self._ref(op, args)
        if primitive is control.CALL:
            return self.through(params["graph"], args)
        if primitive is control.COND:
            return self._cond(args, **params)
        if primitive is control.MAP:
            return self._map(args, op.args[-1].shape[0], **params)
        if primitive is control.WHILE:
            return self._loop(params["body"], args, len(args) - len(op.outs), len(op.outs))
        if primitive is CUSTOM:
            return self._rule(params["rule"], op, args)
        if primitive is CONVOLVE:
            expansion = partial(EXPANSIONS[primitive], **params)
            graph = stage_closed(lambda *x: [expansion(*x)], list(map(type_of, op.args)))
            return self.through(graph, args)
        if primitive.multiple:
            return self._everywhere(op, args)
        return [Facts(dependence(self.links, op, args))] if op.outs[0].dtype.kind == "f" else []

    def _everywhere(self, op: Op, args: list[Facts]) -> list[Facts]:
        return [Facts(pooled_whole(self.links, args))] * len(op.outs) if op.outs else []

    def _variable(self, type: Type) -> Facts:
        """It holds all that is ever assigned to it."""
        is_float = type.dtype.kind == "f"
        return Facts(self.links.fresh((*type.shape, self.members))) if is_float else NOTHING

    def _assign(self, variable: Facts, value: Facts) -> None:
        if variable.nodes is not None:
            self.links.link(variable.nodes, value.nodes)

    def _ref(self, op: Op, args: list[Facts]) -> list[Facts]:
        """Any row may be meant."""
        if op.primitive is not refs.REF_READ:
            self._assign(*args[:2])
            return []
        axes = tuple(range(len(args) - 1))
        return [_each(args[0], lambda x: self.links.pooled(x, axes).squeeze(axes))]

    def _cond(self, args: list[Facts], then: Graph, otherwise: Graph) -> list[Facts]:
        flag, split = args[0].known, 1 + len(then.inputs)
        pairs = zip(self.through(then, args[1:split]), self.through(otherwise, args[split:]))
        return [
            Facts(self.links.union(where(flag, yes.nodes, True), where(flag, no.nodes, False)))
            for yes, no in pairs
        ]

    def _map(
        self, args: list[Facts], count: int, body: Graph, shared: int, summed: int
    ) -> list[Facts]:
        outer = self.members
        if not count:
            return []

        def inward(x: np.ndarray) -> np.ndarray:
            if prod(x.shape[:-1]) * outer > MAX_ENTRIES:
                raise TooDense
            x = np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], outer)), 0, -1)
            return x.reshape(*x.shape[:-2], outer * count)

        def repeated(x: np.ndarray) -> np.ndarray:
            return x if x.shape[-1] == 1 else inward(np.broadcast_to(x, (count, *x.shape)))

        def outward(x: np.ndarray) -> np.ndarray:
            if x.shape[-1] == 1:
                return x[None]
            return np.moveaxis(x.reshape(*x.shape[:-1], outer, count), -1, 0)

        self.members = outer * count
        given = [_each(x, repeated if k < shared else inward) for k, x in enumerate(args)]
        results = [_each(Facts(x.nodes), outward) for x in self.through(body, given)]
        self.members, split = outer, len(results) - summed
        return results[:split] + list(map(self._any_row, results[split:]))

    def _any_row(self, rows: Facts) -> Facts:
        return _each(Facts(rows.nodes), lambda x: self.links.pooled(x, (0,))[0])

    def _loop(
        self, body: Graph, args: list[Facts], fixed: int, carried: int, turns: range | None = None
    ) -> list[Facts]:
        """A scan has its `turns`. Any other loop goes on while its first carry is true."""
        parts = args[:fixed], args[fixed : fixed + carried], args[fixed + carried :]
        return self._turn_by_turn(body, *parts, turns) or self._merged(body, *parts)

    def _turn_by_turn(
        self,
        body: Graph,
        fixed: list[Facts],
        carry: list[Facts],
        rows: list[Facts],
        turns: range | None,
    ) -> list[Facts] | None:
        """`None` if the turns cannot be counted, or are too many."""
        links = self.links
        most = min(
            FEW_TURNS + TURNS_PER_UNKNOWN * links.size,
            (MOST_UNROLLED - self.unrolled) // (len(body.ops) + 1),
        )
        if turns is not None and len(turns) > most:
            return None
        most_links, stacked = links.made + FEW_LINKS + LINKS_PER_UNKNOWN * links.size, {}
        for turn in range(most) if turns is None else turns:
            if turns is None:
                if (flag := carry[0].known) is None or flag.any() != flag.all():
                    return None
                if not flag.any():
                    return carry
            if links.made > most_links:
                return None
            self.unrolled += len(body.ops) + 1
            own = [_each(x, lambda x, turn=turn: x[turn]) for x in rows]
            results = self.through(body, [*fixed, *carry, *own])
            carry, stacked[turn] = results[: len(carry)], results[len(carry) :]
        if turns is None:
            return None
        columns = zip(*[stacked[turn] for turn in sorted(stacked)])
        return carry + list(map(_stacked, columns, body.output_types[len(carry) :]))

    def _merged(
        self, body: Graph, fixed: list[Facts], first: list[Facts], rows: list[Facts]
    ) -> list[Facts]:
        carry = list(map(self._variable, body.output_types[: len(first)]))
        results = self.through(body, [*fixed, *carry, *map(self._any_row, rows)])
        for variable, start, result in zip(carry, first, results):
            self._assign(variable, start)
            self._assign(variable, result)
        return carry + [Facts(x.nodes) for x in results[len(carry) :]]

    def _rule(self, rule: Rule, op: Op, args: list[Facts]) -> list[Facts]:
        types = tuple(map(type_of, op.args))
        if isinstance(rule, Scan):
            turns = range(rule.length)[:: -1 if rule.reverse else 1]
            return self._loop(rule.body, args, rule.fixed, rule.carried, turns)
        if isinstance(rule, WhileLoop):
            return self._loop(rule.body, args, rule.fixed, rule.carried)
        if rule.dependence:
            known = [None if x is None or x.shape[-1] > 1 else x[..., 0] for _, x in args]
            found = zip(rule.dependence(self.sources(args), known), op.outs)
            return [Facts(x.nodes.reshape(*out.shape, -1)) if x else NOTHING for x, out in found]
        if rule.name == "linalg.solve":  # each column of the right side is solved for alone
            matrix, columns = pooled_whole(self.links, args[:1]), self._any_row(args[1]).nodes
            return [Facts(self.links.union(matrix, columns))]
        if rule.tangent is None and rule.push is None:
            return self.through(primal_graph(rule, types), args)
        active = tuple(x.nodes is not None for x in args)
        if rule in self.opened or (graph := _derivative(rule, types, active)) is None:
            return self._everywhere(op, args)
        values = [Facts(None, x.known) for x in args]
        given = forward.interleave(values, [x if a else None for x, a in zip(args, active)])
        self.opened.append(rule)
        results = iter(self.through(graph, given))
        self.opened.pop()
        return [next(results) if forward.is_float(out) else NOTHING for out in op.outs]


def _stacked(rows: Sequence[Facts], type: Type) -> Facts:
    members = members_of(rows)
    return Facts(np.stack([_or_empty(x.nodes, type.shape, members) for x in rows]))


@lru_cache(maxsize=64)
def _derivative(rule: Rule, types: tuple[Type, ...], active: forward.Mask) -> Graph | None:
    """From the arguments, each `active` one followed by its tangent, to the results' tangents.

    A user's rule may reach further than the function itself does. A whole solve is not opened.
    """
    if rule.runner is not None or rule.iterates:
        return None

    def tangents(*mixed: Any) -> list[Any]:
        args, given = forward.separate(active, mixed)
        results, found = forward.push_operation(CUSTOM, args, given, {"rule": rule})
        return forward.present(forward.filled(results, found))

    mixed = forward.interleave(types, [t if a else None for t, a in zip(types, active)])
    try:
        return stage_closed(tangents, mixed)
    except TraceError:  # the solve will report it, if it needs that derivative
        return None
