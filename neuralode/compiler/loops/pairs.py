"""Lowering sums over all pairs, so that the table of pairs is never stored."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from neuralode.compiler.loops.arrays import Array
from neuralode.compiler.loops.elements import REDUCED, Apply, Expr, Number
from neuralode.compiler.loops.lowering import Builder
from neuralode.compiler.loops.teams import SHORT
from neuralode.tracing.ir import Shape, Type

RECOMPUTED_GAIN = 16  # how much larger a table must be than anything that it is computed from
LEAST_SIDE = 64


def is_cheaper_than_its_table(x: Array, table_bytes: int = 8) -> bool:
    """Whether `x` reads only much smaller arrays or, if it is of pairs, also up to `table_bytes`
    for each pair, such as a mask."""
    tables, sides = {}, set()
    for load in x.expr.loads():
        lengths = {k: x.shape[k] for k in load.axes if k < len(x.shape)}
        long = frozenset(k for k, n in lengths.items() if n >= LEAST_SIDE)
        if RECOMPUTED_GAIN * prod(lengths.values()) > x.size:
            tables[load.signature] = load.dtype.itemsize
        elif long:
            sides.add(long)
    of_pairs = any(a.isdisjoint(b) for a in sides for b in sides)
    return sum(tables.values()) <= table_bytes * of_pairs


class PairBuilder(Builder):
    """What the tuned back ends share. Each says which arrays it would rather compute again."""

    few_terms = SHORT

    def is_recomputed(self, x: Array) -> bool:
        raise NotImplementedError

    def writes_out_sums(self, shape: Shape) -> bool:
        """Whether a few terms at each point of `shape` are added without a loop."""
        return True

    def stored(self, x: Array) -> Array:
        return x if self.is_recomputed(x) else super().stored(x)

    def reused(self, x: Array, times: int) -> Array:
        return self.stored(x) if times <= SHORT else super().stored(x)

    def _reduced(self, kind: str, extents: Shape, body: Expr, shape: Shape) -> Array:
        """A sum that is written out, such as a squared distance, can be a term of another."""
        if not 1 < prod(extents) <= self.few_terms or not self.writes_out_sums(shape):
            return super()._reduced(kind, extents, body, shape)
        terms = [
            body.reindexed({REDUCED + k: (i, None, 1) for k, i in enumerate(index)})
            for index in np.ndindex(extents)
        ]
        return self.array(reduce(lambda a, b: Apply(kind, [a, b], body.dtype), terms), shape)

    def elementwise(self, name: str, args: Sequence[Array], result: Type) -> Array:
        """Half-integer powers, as in forces between pairs, are products with a square root."""
        exponent = args[-1].expr
        halves = 2 * float(exponent.value.item()) if isinstance(exponent, Number) else 0
        if name != "power" or abs(halves) not in (1, 3, 5, 7) or result.size < 2:
            return super().elementwise(name, args, result)
        base = self.broadcast(self._without_reduction(args[0]), result.shape).expr
        if halves < 0:
            power = Apply(f"inverse_root{-halves:.0f}", [base], result.dtype)
        else:
            power = Apply("sqrt", [base], result.dtype)
            for _ in range(int(halves) // 2):
                power = Apply("multiply", [base, power], result.dtype)
            power = Apply("absolute", [power], result.dtype)  # for -0
        return self.array(power, result.shape)
