"""The precision in which operands combine."""

from collections.abc import Sequence

import numpy as np

from neuralode.tracing.ir import DTYPES, FLOAT64
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import ArrayLike, Tracer, lift


def common_dtype(operands: Sequence[Tracer], inexact: bool = False) -> tuple[np.dtype, bool]:
    """The real dtype that `operands` combine in, and whether the result is weak.

    The highest kind wins (float, integer, boolean). Within it the widest dtype wins, counting
    weak operands only if there are no others.
    """
    best = max(operands, key=_rank) if len(operands) > 1 else operands[0]
    if inexact and best.real_dtype.kind != "f":
        return FLOAT64, True
    return best.real_dtype, best.weak


_RANKS: dict[tuple[np.dtype, bool], tuple[int, bool, int]] = {
    (dtype, weak): ("bif".index(dtype.kind), not weak, dtype.itemsize)
    for dtype in DTYPES
    for weak in (False, True)
}


def _rank(x: Tracer) -> tuple[int, bool, int]:
    return _RANKS[x.parts[0].dtype, x.weak]


def promote(*operands: ArrayLike, inexact: bool = False) -> list[Tracer]:
    """`operands` as tracers of one precision. Real ones stay real beside complex ones."""
    tracers = [lift(x) for x in operands]
    dtype, weak = common_dtype(tracers, inexact)
    return [Tracer(*[arrays.cast(part, dtype) for part in x.parts], weak=weak) for x in tracers]
