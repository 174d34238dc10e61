"""Proving that a model which is given more times predicts the same at the first ones.

A variable of the short graph is *kept* if it is the leading block of its twin in the long graph.
Anything that mixes times, such as a mean over them, loses that.
"""

import numpy as np

from neuralode.problems.solve_rule import SolveRule
from neuralode.tracing import trees
from neuralode.tracing.branching import Traced
from neuralode.tracing.ir import Op, Shape, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import REPORT
from neuralode.tracing.tracer import Tracer


def leading(shape: Shape) -> tuple[slice, ...]:
    """The index of the block of this shape at the origin."""
    return tuple(map(slice, shape))


def is_same(x: Value, y: Value) -> bool:
    if isinstance(x, (np.ndarray, np.generic)) and isinstance(y, (np.ndarray, np.generic)):
        return (x.shape, x.dtype, x.tobytes()) == (y.shape, y.dtype, y.tobytes())
    return x is y


def _fits(x: Value, y: Value) -> bool:
    """An axis of one element may not grow, since it broadcasts and its twin does not."""
    extents = zip(x.shape, y.shape)
    return len(x.shape) == len(y.shape) and all(m == n or 1 < m < n for m, n in extents)


def _grown(x: Value, y: Value) -> set[int]:
    return {axis for axis, (m, n) in enumerate(zip(x.shape, y.shape)) if m != n}


def _starts(x: Value, y: Value) -> bool:
    return _fits(x, y) and is_same(x, y[leading(x.shape)] if type(y) is np.ndarray else y)


def _keeps(op: Op, twin: Op) -> bool:
    """Whether the results are kept if the operands are."""
    primitive, grown = op.primitive, list(map(_grown, op.args, twin.args))
    if op.params == twin.params and not any(grown):
        return True
    if op.params | {"shape": ()} != twin.params | {"shape": ()}:
        return False
    if primitive is arrays.RESHAPE:
        pairs = (op.args[0], op.outs[0]), (twin.args[0], twin.outs[0])
        shapes = [[[n for n in x.shape if n != 1] for x in pair] for pair in pairs]
        return all(a == b for a, b in shapes) or grown[0] | _grown(*op.outs, *twin.outs) == {0}
    if primitive is arrays.REDUCE:
        return grown[0].isdisjoint(op.params["axes"])
    if primitive is arrays.CONTRACT:
        *operands, result = op.params["labels"]
        return all(labels[k] in result for labels, axes in zip(operands, grown) for k in axes)
    if primitive is arrays.PLACE:  # what a piece gains must lie outside the short result
        return all(
            window[k][0] + window[k][1] * x.shape[k] >= op.outs[0].shape[k]
            for x, window, axes in zip(op.args, op.params["windows"], grown)
            for k in axes
        )
    moves = arrays.BROADCAST, arrays.TRANSPOSE, arrays.SLICE, arrays.GATHER
    return primitive.elementwise or primitive in moves


def is_extended(short: Traced, long: Traced) -> bool:
    """Whether the results of `short` are the leading blocks of those of `long`."""
    one, other = short.graph, long.graph
    if (len(one.inputs), len(one.ops)) != (len(other.inputs), len(other.ops)):
        return False
    given = dict(zip([*one.inputs, *other.inputs], [*short.captured, *long.captured]))
    kept = {x: y for x, y in zip(one.inputs, other.inputs) if _starts(given[x], given[y])}

    def is_kept(x: Value, y: Value) -> bool:
        return kept.get(x) is y if type(x) is Var else is_same(x, y)

    def of_solve(rule: SolveRule, op: Op, twin: Op) -> list[Var]:
        """Later save times change neither the steps nor the earlier rows."""
        place = trees.unflatten(rule.spec.structure, range(len(op.args))).saves
        pairs = list(zip(op.args, twin.args))
        first, second = (given.get(x) if type(x) is Var else x for x in pairs.pop(place))
        if not (type(first) is type(second) is np.ndarray and _starts(first[:-1], second[:-1])):
            return []
        if op.params != twin.params or not all(
            is_kept(x, y) and x.shape == y.shape for x, y in pairs
        ):
            return []
        outcome = rule.spec.outcome(list(map(Tracer, op.outs)))
        counted = trees.leaves((outcome.saved, outcome.modes))
        return [x for x in op.outs if not any(x is y.value for y in counted)]

    for op, twin in zip(one.ops, other.ops):
        if op.primitive is not twin.primitive or len(op.args) != len(twin.args):
            return False
        if op.primitive is REPORT and not is_kept(op.args[0], twin.args[0]):
            return False
        if all(map(is_kept, op.args, twin.args)) and _keeps(op, twin):
            results = op.outs
        else:
            rule = op.params.get("rule")
            results = of_solve(rule, op, twin) if type(rule) is SolveRule else []
        kept.update((x, y) for x, y in zip(op.outs, twin.outs) if x in results and _fits(x, y))
    return short.result == long.result and all(map(is_kept, one.outputs, other.outputs))
