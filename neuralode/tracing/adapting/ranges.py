"""Noticing a finite result that an overflow or an underflow in float32 has spoilt.

Most of those are harmless, as in a sigmoid, so the function is tried again in float64.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from neuralode.tracing.adapting.samples import Change, jitter

OUT_OF_RANGE = (
    "A number in this function passes the range of float32, about 1e-38 to 3e38, and that changes "
    "its result. Use float64, or units in which the numbers are nearer to one."
)
SATURATED = 1e-19  # a sigmoid or a bell curve that leaves the range loses less than this


@contextmanager
def noting_range() -> Iterator[set[str]]:
    """Collect NumPy's overflows and underflows, and drop its other complaints."""
    met: set[str] = set()
    with np.errstate(all="ignore", over="call", under="call", call=lambda kind, _: met.add(kind)):
        yield met


def _widened(x: np.ndarray, then: Change = np.asarray) -> np.ndarray:
    return then(x.astype(np.promote_types(x.dtype, np.float64)))


@np.errstate(all="ignore")
def is_spoilt(single: np.ndarray, evaluate: Callable[[Change], np.ndarray]) -> bool:
    """Whether float64 inputs give a result further from `single` than rounding explains."""
    size = 100 * float(np.finfo(np.float32).eps)
    # Noise shows a cancellation, and the move each way an input that lies on a threshold.
    moves = [jitter(size)] * 2 + [lambda x: x * (1 + size), lambda x: x * (1 - size)]
    try:
        double = evaluate(_widened)
        moved = [evaluate(partial(_widened, then=move)) for move in moves]
    except Exception:  # it may need its inputs as they were
        return False
    spread = np.max(abs(np.array(moved) - double), axis=0)
    allowed = 10 * spread + 1e-3 * abs(double) + SATURATED
    return bool(np.any(np.isfinite(single) & (abs(single - double) > allowed)))
