"""Dropping what nothing needs, across calls, branches and loops: results, operands and refs."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.activations import STANDS_FOR, Stored
from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import control, refs
from neuralode.tracing.traces import has_effect

Mask = tuple[bool, ...]
_Call = tuple[Graph, Mask]  # a function, and the results that are wanted of it


class _Pruned(NamedTuple):
    graph: Graph  # it has all the inputs still
    used: Mask  # of those
    read: Mask  # the refs among them whose contents it needs
    calls: set[_Call]


class _Policy(NamedTuple):
    stored: Stored
    shared: frozenset[_Call]  # those of the functions that are called for different results


class _Uses(NamedTuple):
    """What the operations after some point of a graph need."""

    live: set[Var]
    read: set[Var]  # refs
    silent: set[Var]  # the refs that nothing reads at all
    calls: set[_Call]


@lru_cache(maxsize=256)
def activations_in(graph: Graph) -> frozenset[Stored]:
    """The kinds that it has."""
    own = frozenset(STANDS_FOR[op.primitive][1] for op in graph.ops if op.primitive in STANDS_FOR)
    return own.union(*(activations_in(inner) for op in graph.ops for inner in op.subgraphs()))


def prune(graph: Graph, stored: Stored) -> Graph:
    """Each activation becomes the stored value, if its kind is `stored`, or is computed again.

    All calls of a function get the results that any of them needs, so that it is compiled once.
    """
    wanted, unread = (True,) * len(graph.outputs), (False,) * len(graph.inputs)
    found = _pruned(graph, wanted, unread, _Policy(stored, frozenset()))
    forms = Counter(function for function, _ in found.calls)
    shared = frozenset(call for call in found.calls if forms[call[0]] > 1)
    return _pruned(graph, wanted, unread, _Policy(stored, shared)).graph


@lru_cache(maxsize=1024)
def _pruned(graph: Graph, wanted: Mask, unread: Mask, policy: _Policy) -> _Pruned:
    """Nothing reads the refs among the inputs that are marked `unread`."""
    silent = set(compress(graph.inputs, unread))
    while True:
        ops, outputs = _substituted(graph, silent, policy.stored)
        outputs = list(compress(outputs, wanted))
        live = {x for x in outputs if type(x) is Var}
        uses, kept = _Uses(live, set(live), silent, set()), []
        for op in reversed(ops):
            if found := _needed(op, uses, policy):
                kept.append(found)
                live.update(x for x in found.args if type(x) is Var)
        made = {op.outs[0] for op in kept if op.primitive is refs.NEW_REF}
        if made <= uses.read | silent:
            used, needed = (tuple(x in own for x in graph.inputs) for own in (live, uses.read))
            return _Pruned(Graph(graph.inputs, kept[::-1], outputs), used, needed, uses.calls)
        silent |= made - uses.read


def _substituted(graph: Graph, silent: set[Var], stored: Stored) -> tuple[list[Op], list[Value]]:
    same: dict[Var, Value] = {}

    def look_up(values: Sequence[Value]) -> list[Value]:
        return [same.get(x, x) if type(x) is Var else x for x in values]

    ops = []
    for op in graph.ops:
        args = look_up(op.args)
        if op.primitive in STANDS_FOR:
            original, kind = STANDS_FOR[op.primitive]
            if original and kind > stored:
                ops.append(Op(original, args[:1], {}, op.outs))
            else:
                same[op.outs[0]] = args[kind <= stored]
        elif op.primitive is refs.REF_HOLDS and args[0] in silent:
            same[op.outs[0]] = np.True_
        elif op.primitive not in (refs.REF_WRITE, refs.REF_ADD) or args[0] not in silent:
            ops.append(Op(op.primitive, args, op.params, op.outs))
    return ops, look_up(graph.outputs)


def _needed(op: Op, uses: _Uses, policy: _Policy) -> Op | None:
    """What is left of `op`, if anything. The refs that it reads and its calls join the `uses`."""
    live, read, silent, calls = uses
    if live.isdisjoint(op.outs) and not has_effect(op):
        return None
    if op.primitive is refs.REF_READ:
        read.update(x for x in op.args[:1] if type(x) is Var)
    if not any(op.subgraphs()):
        return op
    whole = op.primitive in (control.WHILE, control.MAP)
    wanted = tuple(whole or out in live for out in op.outs)
    if op.primitive is control.CALL:
        others = [mask for function, mask in policy.shared if function == op.params["graph"]]
        wanted = tuple(map(any, zip(wanted, *others)))
        calls.add((op.params["graph"], wanted))
    start = int(op.primitive is control.COND)
    args, params = list(op.args[:start]), dict(op.params)
    for name, inner in op.params.items():
        if isinstance(inner, Graph):
            own = op.args[start : (start := start + len(inner.inputs))]
            unread = tuple(type(x) is Var and x in silent for x in own)
            graph, used, needed, nested = _pruned(inner, wanted, unread, policy)
            calls |= nested
            read.update(x for x in compress(own, needed) if type(x) is Var)
            optional = {control.WHILE: len(own) - len(op.outs), control.MAP: 0}.get(op.primitive)
            stays = [x or (optional is not None and k >= optional) for k, x in enumerate(used)]
            params[name] = Graph(list(compress(graph.inputs, stays)), graph.ops, graph.outputs)
            args += compress(own, stays)
    return Op(op.primitive, args, params, list(compress(op.outs, wanted)))
