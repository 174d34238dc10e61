"""Kahan's compensated summation, for the many short steps whose changes rounding would eat."""

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer


def compensated(u: Tracer, change: Tracer, owed: Tracer) -> tuple[Tracer, Tracer]:
    """`u + change` with what earlier sums `owed`, and what this one owes."""
    # More than a rounding of `u` can be owed only to a value that a jump has since replaced.
    change = change + tnp.where(abs(owed) <= float(np.finfo(u.dtype).eps) * abs(u), owed, 0.0)
    total = u + change
    return total, change - (total - u)
