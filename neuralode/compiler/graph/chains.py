"""Finding a chain of operations that treat each row of large arrays by itself.

The *rows* are the leading axes that those arrays share, given by their lengths.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from neuralode.tracing.ir import Op, Shape, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.traces import bind

MAX_ROW_SIZE = 64


def has_rows(shape: Shape, rows: Shape) -> bool:
    return shape[: len(rows)] == rows


def _is_row_wise(op: Op, rows: Shape) -> bool:
    """Whether `op` treats each row by itself, or sums over the rows."""
    if op.primitive.multiple or op.primitive.structural or op.primitive.name == "checked":
        return False
    out, depth = op.outs[0].shape, len(rows)
    shapes = [arg.shape for arg in op.args]
    long = [shape for shape in (*shapes, out) if has_rows(shape, rows)]
    short = [shape for shape in (*shapes, out) if not has_rows(shape, rows)]
    if not long or any(not 0 < prod(s[depth:]) <= MAX_ROW_SIZE for s in long):
        return False
    if any(max(s, default=0) > MAX_ROW_SIZE for s in short):
        return False
    name, params = op.primitive.name, op.params
    if op.primitive.elementwise or name == "broadcast":
        leading = (shape[: max(len(shape) - len(out) + depth, 0)] for shape in short)
        return all(len(shape) == len(out) for shape in long) and all(prod(s) == 1 for s in leading)
    if name in ("reshape", "transpose"):
        return not short and all(params.get("axes", range(depth))[k] == k for k in range(depth))
    if name == "reduce":
        summed = sum(axis < depth for axis in params["axes"])
        over_rows = summed == depth and params["kind"] == "sum" and short == [out]
        return has_rows(shapes[0], rows) and (not summed or over_rows)
    if name == "contract":
        terms = list(zip(params["labels"], (*shapes, out)))
        names = {labels[:depth] for labels, shape in terms if has_rows(shape, rows)}
        others = {k for labels, shape in terms if not has_rows(shape, rows) for k in labels}
        return len(names) == 1 and others.isdisjoint(*names)
    if name not in ("slice", "place") or short:
        return False
    return all(
        w[:depth] == arrays.whole(depth) for w in params.get("windows") or [params["window"]]
    )


class RowChain(NamedTuple):
    """Row-wise `ops`, with what must come before them and after them."""

    rows: Shape
    before: list[Op]
    ops: list[Op]
    after: list[Op]

    @property
    def products(self) -> list[Op]:
        return [op for op in self.ops if op.primitive is arrays.CONTRACT]

    def inputs(self) -> tuple[list[Var], list[Var]]:
        """Those that all rows share, and those that have rows."""
        made = {out for op in self.ops for out in op.outs}
        used = (x for op in self.ops for x in op.args if type(x) is Var and x not in made)
        return self._apart(list(dict.fromkeys(used)))

    def outputs(self, returned: Sequence[Value]) -> tuple[list[Var], list[Var]]:
        """Those that are sums over the rows, and those that have rows."""
        operands = (*returned, *(x for op in self.after for x in op.args))
        wanted = {x for x in operands if type(x) is Var}
        return self._apart([out for op in self.ops for out in op.outs if out in wanted])

    def _apart(self, variables: list[Var]) -> tuple[list[Var], list[Var]]:
        long = [x for x in variables if has_rows(x.shape, self.rows)]
        return [x for x in variables if x not in long], long

    def apply(self, values: dict[Var, Value], rows: Shape) -> None:
        """Apply the operations to other `rows`."""
        for op in self.ops:
            params = op.params
            if "shape" in params and has_rows(params["shape"], self.rows):
                params = params | {"shape": (*rows, *params["shape"][len(rows) :])}
            operands = [values[x] if type(x) is Var else x for x in op.args]
            values[op.outs[0]] = bind(op.primitive, *operands, **params)


def _gathers_rows(op: Op, rows: Shape) -> bool:
    """Whether `op` takes for each row one of a table that all of them share."""
    if op.primitive is not arrays.GATHER:
        return False
    table, index = (arg.shape for arg in op.args)
    return index == rows and not has_rows(table, rows) and 0 < prod(table[1:]) <= MAX_ROW_SIZE


def first_chain(ops: Sequence[Op], rows: Shape, gathers: bool = False) -> RowChain | None:
    """The first chain that is worth keeping in fast memory: one with two products or more."""
    chain = RowChain(rows, [], [], [])
    in_chain: set[Var] = set()
    late: set[Var] = set()  # known only once every row is done
    effects_are_late = False
    for op in ops:
        args = {x for x in op.args if type(x) is Var}
        ordered = op.primitive.structural
        if args.isdisjoint(late) and (
            _is_row_wise(op, rows) or (gathers and _gathers_rows(op, rows))
        ):
            chain.ops.append(op)
            (in_chain if has_rows(op.outs[0].shape, rows) else late).update(op.outs)
        elif (
            args.isdisjoint(late)
            and args.isdisjoint(in_chain)
            and not (ordered and effects_are_late)
        ):
            chain.before.append(op)
        else:
            chain.after.append(op)
            late.update(op.outs)
            effects_are_late |= ordered
    return chain if len(chain.products) >= 2 and chain.inputs()[1] else None
