"""Noticing a result or a derivative that an overflow or an underflow in float32 spoils.

Most of those are harmless, as in a sigmoid, so each check asks whether the result depends on them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from neuralode.tracing.adapting.samples import Change, Sample, jitter
from neuralode.tracing.ir import FLOAT32, Concrete, Var

_REMEDY = "Use float64, or units in which the numbers are nearer to one."
SPOILS_RESULT = (
    "A number in this function passes the range of float32, about 1e-38 to 3e38, and that changes "
    f"its result. {_REMEDY}"
)
SPOILS_DERIVATIVE = (
    "The slope of a quotient or a power in this function passes the range of float32, about 1e-38 "
    f"to 3e38, so a derivative through it would be wrong. {_REMEDY}"
)
# A sigmoid or a bell curve is below these when it, or its slope, leaves the range.
SATURATED, FLAT = 1e-19, 1e-12
NUDGE = 0.01
_SINGLE = np.finfo(np.float32)
_STEEP_IN = {"divide": 1, "power": 0}  # the slope in this operand is about the result over it


@contextmanager
def noting_range() -> Iterator[set[str]]:
    """Collect NumPy's overflows and underflows, and drop its other complaints."""
    met: set[str] = set()
    with np.errstate(all="ignore", over="call", under="call", call=lambda kind, _: met.add(kind)):
        yield met


@np.errstate(all="ignore")
def spoils_result(single: np.ndarray, evaluate: Callable[[Change], np.ndarray]) -> bool:
    """Whether float64 inputs give a result further from `single` than rounding explains."""
    size = 100 * float(_SINGLE.eps)
    # Noise shows a cancellation, and the move each way an input that lies on a threshold.
    moves = [jitter(size)] * 2 + [lambda x: x * (1 + size), lambda x: x * (1 - size)]
    try:
        double = evaluate(lambda x: x.astype(np.promote_types(x.dtype, np.float64)))
        spread = np.max([abs(evaluate(move) - single) for move in moves], axis=0)
    except Exception:  # it may need its inputs as they were
        return False
    is_apart = abs(single - double) > 10 * spread + 1e-3 * abs(double) + SATURATED
    return bool(np.any(np.isfinite(double) & (is_apart | ~np.isfinite(single))))


@np.errstate(all="ignore")
def spoils_derivative(sample: Sample, evaluate: Callable[[Sample], np.ndarray]) -> bool:
    """Whether the result depends on a quotient or a power whose slope float32 cannot hold."""
    nudged: dict[Var, Concrete] = {}
    for var in sample:
        if var.op is None or var.op.primitive.name not in _STEEP_IN or var.dtype != FLOAT32:
            continue
        value, operand = sample[var], var.op.args[_STEEP_IN[var.op.primitive.name]]
        slope = abs(np.divide(value, sample[operand], dtype=np.float64))
        is_lost = (slope > 0) & (slope < np.inf) & ((slope < _SINGLE.tiny) | (slope > _SINGLE.max))
        if type(operand) is Var and is_lost.any():
            nudged[var] = np.where(is_lost, np.multiply(value, 1 + NUDGE), value)[()]
    if not nudged:
        return False
    result = evaluate(sample)
    change = abs(evaluate(sample.altered(nudged)) - result)
    return bool(np.any(change > NUDGE * (0.01 * abs(result) + FLAT)))
