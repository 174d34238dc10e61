"""A graph of plain array operations applied to many rows at once, by giving each one more axis.

Unlike a map, this leaves the operations in sight of a solve's switches and sparsity, and makes one
matrix product of many small ones.
"""

from collections.abc import Callable, Sequence
from string import ascii_letters

import numpy as np

from neuralode.tracing.ir import Graph, Op, Primitive, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import rebind


class _Operands:
    """Those of one operation, some of which have a first axis of `count` members."""

    def __init__(self, op: Op, values: list[Value], count: int) -> None:
        self.op, self.values, self.count = op, values, count
        self.batched = [len(x.shape) > len(y.shape) for x, y in zip(values, op.args)]
        self.shape = (count, *op.outs[0].shape)

    def applied(self, *values: Value, **changed: object) -> Value:
        return rebind(self.op, values or self.values, **changed)[0]

    def aligned(self) -> list[Value]:
        """So that they broadcast against the result."""
        return [
            arrays.reshape(x, (self.count, *[1] * (len(self.shape) - len(x.shape)), *x.shape[1:]))
            if batched
            else x
            for x, batched in zip(self.values, self.batched)
        ]

    def full(self, k: int) -> Value:
        return arrays.broadcast(self.values[k], (self.count, *self.op.args[k].shape))

    def shifted(self, name: str) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in self.op.params[name])

    def members_last(self) -> Value:
        """The result of an operation on the first axes of its first operand."""
        x, index = self.values
        result = self.applied(arrays.transpose(x, [*range(1, len(x.shape)), 0]), index)
        return arrays.transpose(result, [len(self.shape) - 1, *range(len(self.shape) - 1)])

    def flat_index(self, rows: int) -> Value:
        """Into the `rows` rows of each member, laid end to end."""
        index = self.values[1]
        starts = rows * np.arange(self.count).reshape(-1, *[1] * (len(index.shape) - 1))
        return (Tracer(index) + Tracer(starts)).value


def _place(x: _Operands) -> Value:
    windows = tuple(((0, 1), *window) for window in x.op.params["windows"])
    return x.applied(*map(x.full, range(len(x.values))), shape=x.shape, windows=windows)


def _contract(x: _Operands) -> Value:
    labels = x.op.params["labels"]
    new = next(letter for letter in ascii_letters if letter not in "".join(labels))
    return x.applied(labels=tuple(new * b + own for b, own in zip([*x.batched, True], labels)))


def _gather(x: _Operands) -> Value:
    if not all(x.batched):
        return x.members_last() if x.batched[0] else x.applied()
    rows, *rest = x.op.args[0].shape
    return x.applied(arrays.reshape(x.values[0], (x.count * rows, *rest)), x.flat_index(rows))


def _scatter_add(x: _Operands) -> Value:
    if not x.batched[1]:
        return x.members_last()
    rows = x.op.params["rows"]
    return arrays.reshape(x.applied(x.full(0), x.flat_index(rows), rows=x.count * rows), x.shape)


_RULES: dict[Primitive, Callable[[_Operands], Value]] = {
    arrays.BROADCAST: lambda x: x.applied(*x.aligned(), shape=x.shape),
    arrays.RESHAPE: lambda x: x.applied(shape=x.shape),
    arrays.TRANSPOSE: lambda x: x.applied(axes=(0, *x.shifted("axes"))),
    arrays.SLICE: lambda x: x.applied(window=((0, 1), *x.op.params["window"]), shape=x.shape),
    arrays.REDUCE: lambda x: x.applied(axes=x.shifted("axes")),
    arrays.PLACE: _place,
    arrays.CONTRACT: _contract,
    arrays.GATHER: _gather,
    arrays.SCATTER_ADD: _scatter_add,
}


def can_vectorise(graph: Graph) -> bool:
    return all(op.primitive.elementwise or op.primitive in _RULES for op in graph.ops)


def vectorised(graph: Graph, shared: Sequence[Value], mapped: Sequence[Value]) -> list[Value]:
    """The stacked results of `graph`, which takes the `shared` values and a row of the others."""
    values, count = dict(zip(graph.inputs, [*shared, *mapped], strict=True)), mapped[0].shape[0]

    def look_up(operands: Sequence[Value]) -> list[Value]:
        return [values[x] if type(x) is Var else x for x in operands]

    with np.errstate(all="ignore"):  # both outcomes of a Python `if` are computed
        for op in graph.ops:
            x = _Operands(op, look_up(op.args), count)
            if any(x.batched) and op.primitive in _RULES:
                values[op.outs[0]] = _RULES[op.primitive](x)
            else:
                values[op.outs[0]] = x.applied(*x.aligned())
    results = zip(look_up(graph.outputs), graph.outputs)
    return [arrays.broadcast(x, (count, *own.shape)) for x, own in results]
