"""The cotangents of a map's results, where each member can find its own from its own results.

That is so for a sum of squares, say. The pullback then need not wait for a first run of the map.
"""

from collections.abc import Sequence

from neuralode.tracing.ir import Graph, Op, Type, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.traces import rebind, stage


def row_seeds(
    ops: Sequence[Op], results: Sequence[Value], seeds: Sequence[Value]
) -> tuple[Graph, list[Value], list[Value]]:
    """A graph of one member's seeds; the values that it takes first; and the arrays of which it
    takes a row next. It takes the member's results last. `ops` are those of the enclosing graph."""
    moved = set(map(id, results))
    for op in ops:
        if not moved.isdisjoint(map(id, op.args)):
            moved.update(map(id, op.outs))
    needed, found = set(map(id, seeds)), list[Op]()
    for op in reversed(ops):
        if not needed.isdisjoint(map(id, op.outs)) and not moved.isdisjoint(map(id, op.args)):
            found.insert(0, op)
            needed.update(map(id, op.args))
    if not all(_keeps_rows_apart(op, moved, results[0].shape[0]) for op in found):
        moved, found = set(), []  # members are coupled, so the seeds are simply given
    read = [*seeds, *[x for op in found for x in op.args if _has_rows(x, op)]]
    given = list({id(x): x for x in read if id(x) not in moved}.values())

    def of_member(*values: Value) -> list[Value]:
        rows = dict(zip(map(id, results), values[len(given) :])) | dict(zip(map(id, given), values))
        for op in found:
            rows[id(op.outs[0])] = _on_a_row(op, rows)
        return [rows[id(x)] for x in seeds]

    return *stage(of_member, [Type(x.shape[1:], x.dtype) for x in (*given, *results)]), given


def _on_a_row(op: Op, rows: dict[int, Value]) -> Value:
    shape = op.outs[0].shape
    if op.primitive is arrays.RESHAPE:
        return arrays.reshape(rows[id(op.args[0])], shape[1:])

    def operand(x: Value) -> Value:
        if _has_rows(x, op):
            return rows[id(x)]
        return arrays.reshape(x, x.shape[1:]) if len(x.shape) == len(shape) else x

    return rebind(op, list(map(operand, op.args)))[0]


def _has_rows(x: Value, op: Op) -> bool:
    out = op.outs[0].shape
    is_aligned = op.primitive is arrays.RESHAPE or len(x.shape) == len(out)
    return type(x) is Var and is_aligned and x.shape[:1] == out[:1]


def _keeps_rows_apart(op: Op, moved: set[int], count: int) -> bool:
    is_plain = op.primitive.elementwise or op.primitive is arrays.RESHAPE
    if not is_plain or op.outs[0].shape[:1] != (count,):
        return False
    return all(_has_rows(x, op) for x in op.args if id(x) in moved)
