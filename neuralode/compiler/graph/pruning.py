"""Dropping what nothing needs, across calls, branches and loops: results, operands and refs."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.activations import STANDS_FOR
from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import control, refs
from neuralode.tracing.traces import has_effect

Mask = tuple[bool, ...]


class _Pruned(NamedTuple):
    graph: Graph  # it has all the inputs still
    used: Mask  # of those
    read: Mask  # the refs among them whose contents it needs


@lru_cache(maxsize=256)
def has_activations(graph: Graph) -> bool:
    return any(
        op.primitive in STANDS_FOR or any(map(has_activations, op.subgraphs())) for op in graph.ops
    )


def prune(graph: Graph, recompute: bool) -> Graph:
    """Each activation becomes the stored value, or with `recompute` the one computed again."""
    wanted, unread = (True,) * len(graph.outputs), (False,) * len(graph.inputs)
    return _pruned(graph, wanted, unread, recompute).graph


@lru_cache(maxsize=1024)
def _pruned(graph: Graph, wanted: Mask, unread: Mask, recompute: bool) -> _Pruned:
    """Nothing reads the refs among the inputs that are marked `unread`."""
    silent = set(compress(graph.inputs, unread))
    while True:
        ops, outputs = _substituted(graph, silent, recompute)
        outputs = list(compress(outputs, wanted))
        live = {x for x in outputs if type(x) is Var}
        read, kept = set(live), []
        for op in reversed(ops):
            if found := _needed(op, live, read, silent, recompute):
                kept.append(found)
                live.update(x for x in found.args if type(x) is Var)
        made = {op.outs[0] for op in kept if op.primitive is refs.NEW_REF}
        if made <= read | silent:
            used, needed = (tuple(x in own for x in graph.inputs) for own in (live, read))
            return _Pruned(Graph(graph.inputs, kept[::-1], outputs), used, needed)
        silent |= made - read


def _substituted(graph: Graph, silent: set[Var], recompute: bool) -> tuple[list[Op], list[Value]]:
    same: dict[Var, Value] = {}

    def look_up(values: Sequence[Value]) -> list[Value]:
        return [same.get(x, x) if type(x) is Var else x for x in values]

    ops = []
    for op in graph.ops:
        args = look_up(op.args)
        if recompute and (original := STANDS_FOR.get(op.primitive)):
            ops.append(Op(original, args[:1], {}, op.outs))
        elif op.primitive in STANDS_FOR:
            same[op.outs[0]] = args[not recompute]
        elif op.primitive is refs.REF_HOLDS and args[0] in silent:
            same[op.outs[0]] = np.True_
        elif op.primitive not in (refs.REF_WRITE, refs.REF_ADD) or args[0] not in silent:
            ops.append(Op(op.primitive, args, op.params, op.outs))
    return ops, look_up(graph.outputs)


def _needed(op: Op, live: set[Var], read: set[Var], silent: set[Var], recompute: bool) -> Op | None:
    """What is left of `op`, if anything. The refs that it reads are added to `read`."""
    if live.isdisjoint(op.outs) and not has_effect(op):
        return None
    if op.primitive is refs.REF_READ:
        read.update(x for x in op.args[:1] if type(x) is Var)
    if not any(op.subgraphs()):
        return op
    whole = op.primitive in (control.WHILE, control.MAP)
    wanted = tuple(whole or out in live for out in op.outs)
    start = int(op.primitive is control.COND)
    args, params = list(op.args[:start]), dict(op.params)
    for name, inner in op.params.items():
        if isinstance(inner, Graph):
            own = op.args[start : (start := start + len(inner.inputs))]
            unread = tuple(type(x) is Var and x in silent for x in own)
            graph, used, needed = _pruned(inner, wanted, unread, recompute)
            read.update(x for x in compress(own, needed) if type(x) is Var)
            optional = {control.WHILE: len(own) - len(op.outs), control.MAP: 0}.get(op.primitive)
            stays = [x or (optional is not None and k >= optional) for k, x in enumerate(used)]
            params[name] = Graph(list(compress(graph.inputs, stays)), graph.ops, graph.outputs)
            args += compress(own, stays)
    return Op(op.primitive, args, params, list(compress(op.outs, wanted)))
