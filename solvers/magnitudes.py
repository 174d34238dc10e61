"""Noticing components of the state that are too small for `atol` to control their error."""

import numpy as np

from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

RESOLVED = 100.0  # multiples of atol, below which a step may be wrong by a percent
CLEAR = 1e5  # multiples of atol, from which a component is of another order than the small ones
FEW = 8  # components, up to which each is taken for a quantity of its own
NOISE = 1e3  # roundings of the largest component, which may be all there is to a small one


def unresolved(within: Tolerance, u0: Tracer, size: Tracer, counts: Tracer) -> Tracer:
    """The largest `size` that is lost in atol, among the components that count; or else zero.

    In a larger state, neither the tails of a field nor a few of its nodes count.
    """
    largest = tnp.max(size)
    given = abs(u0) > 16 * float(np.finfo(np.float64).eps) * largest
    real = given | (size > NOISE * float(np.finfo(size.dtype).eps) * largest)
    small = size < RESOLVED * within.atol
    lost = counts & real & small
    found = tnp.max(tnp.where(lost, size, 0.0))
    if size.size <= FEW:
        return found
    apart = tnp.all(small | (size > CLEAR * within.atol))
    notable = tnp.any(lost & given) | (FEW * tnp.sum(lost) >= size.size)
    return tnp.where(apart & notable, found, 0.0)


def lingering(within: Tolerance, u0: Tracer, slope: Tracer, span: Tracer) -> Tracer:
    """`unresolved` for seeds, which grow from next to nothing and magnify their early errors."""
    reach = abs(u0) + abs(slope) * span.astype(u0.dtype)
    return unresolved(within, u0, reach, (u0 != 0) & (slope != 0))
