"""Reading a row by a traced index, and stacks of trees."""

from collections.abc import Sequence
from typing import Generic

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.ir import GROWING
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.tracer import ArrayLike, Operand, Tracer, lift
from neuralode.tracing.trees import T


def row(array: ArrayLike, index: Operand) -> Tracer:
    """`array[index]`, with the index clamped, since idle SIMD lanes read too."""
    array = lift(array, weak=False)
    at = tnp.minimum(tnp.maximum(lift(index), 0), len(array) - 1)
    return array.map_parts(lambda part: arrays.gather(part, at.value))


def counter(start: Operand = 0) -> Tracer:
    """An int32, which keeps the state of a loop small."""
    return lift(start).astype(np.int32)


class Stack(Generic[T]):
    """Rows of trees like `template`: as many as are written, or `rows` of them."""

    def __init__(self, template: T, rows: int = GROWING, fill: float = 0) -> None:
        values, self._layout = pack(template)
        self.refs: Sequence[Ref] = [Ref.new((rows, *x.shape), x.dtype, fill) for x in values]

    def write(self, tree: T, index: Operand) -> None:
        for ref, value in zip(self.refs, pack(tree)[0], strict=True):
            ref.write(Tracer(value), index)

    def read(self, *index: Operand) -> T:
        """One row, or with no index all of them."""
        return unpack(self._layout, [ref.read(*index).value for ref in self.refs])

    def holds(self, rows: Operand) -> Tracer:
        """Whether all the rows fitted. If not, the program will run again with more room."""
        fits = lift(True)
        for ref in self.refs:
            fits = fits & ref.holds(rows)
        return fits
