"""Telling a minimum from a stall on a kink, and finding the way down along the kink.

On a kink, such as `relu`'s, the gradient of either side points across it, and every step along that
climbs the other side. The shortest vector in the convex hull of the gradients from all sides
descends on all of them, and it vanishes only at a minimum (Wolfe, 1975).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.training.objective import NEGLIGIBLE, Evaluation

STALLED = (
    "The fit has stalled on a kink of the loss, and may not be at a minimum. Smooth the kink, as "
    "softplus does relu's, or go on with Adam."
)
_NEAREST, _FARTHEST = 1e-12, 1e-3  # where a kink is looked for, relative to the largest entry
_MOST_SIDES = 40
_RESOLVED = 1e-7  # rounding decides the direction of a shorter mean of unit vectors

Probe = Callable[[np.ndarray], Evaluation | None]
Blocked = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Finding(NamedTuple):
    """With neither, there is no kink, or else the point is a minimum on one."""

    lower: Evaluation | None = None
    undecided: bool = False


def look_past_kink(probe: Probe, blocked: Blocked, point: Evaluation) -> Finding:
    """Examine a `point` at which an optimiser has stopped.

    `probe` evaluates within the bounds, and `blocked` is as that of `Parameters`.
    """
    size = float(abs(point.x).max()) or 1.0
    free = ~blocked(point.x, -point.grad)
    slope = _length(point.grad * free)
    if slope * max(size, 1) <= NEGLIGIBLE * abs(point.value):
        return Finding()
    radius = _distance_to_kink(probe, point, point.grad * free / -slope, size)
    if radius is None:
        return Finding()
    sides, enough = [point.grad], point.value - NEGLIGIBLE * abs(point.value)
    while len(sides) <= _MOST_SIDES and radius < max(size, 1) / NEGLIGIBLE:
        try:
            direction = _down_on_all([side * free for side in sides])
        except (RuntimeError, np.linalg.LinAlgError):  # SciPy's, for nearly dependent gradients
            break
        if direction is None:
            return Finding()
        if (outward := blocked(point.x, direction)).any():
            free = free & ~outward
            continue
        slope = max(float(side @ direction) for side in sides)
        if -slope * max(size, 1) <= NEGLIGIBLE * abs(point.value):
            return Finding()
        other = probe(point.x + radius * direction)
        if other is None:
            break
        if other.value < enough:
            return Finding(_lowest_along(probe, point, radius * direction, other))
        if float(other.grad @ direction) < slope / 2:
            radius *= 8
        else:
            sides.append(other.grad)
    return Finding(undecided=True)


def _length(vector: np.ndarray) -> float:
    largest = float(abs(vector).max())  # so that the squares cannot underflow
    return largest and largest * math.sqrt((vector / largest) @ (vector / largest))


def _distance_to_kink(
    probe: Probe, point: Evaluation, downhill: np.ndarray, size: float
) -> float | None:
    """How soon the slope turns, if it does so by a jump and not in proportion to the distance."""

    def rise(radius: float) -> float:
        other = probe(point.x + radius * downhill)
        return math.nan if other is None else float((other.grad - point.grad) @ downhill)

    radius, half = _NEAREST * size, -float(point.grad @ downhill) / 2
    while (near := rise(radius)) < half:
        radius *= 30
        if radius > _FARTHEST * size:
            return None
    return radius if near >= half and rise(30 * radius) < 10 * near else None


def _down_on_all(gradients: list[np.ndarray]) -> np.ndarray | None:
    """A unit vector along which all descend, or `None` if there is none."""
    from scipy.optimize import nnls

    lengths = list(map(_length, gradients))
    if not all(lengths):
        return None
    units = np.stack([to_host(g) / length for g, length in zip(gradients, lengths)], axis=1)
    # Scaled to add up to one, these weights give the point of the hull that is nearest to zero.
    system = np.vstack([np.linalg.qr(units, mode="r"), np.ones(len(gradients))])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(gradients))[0]
    nearest = units @ weights / weights.sum()
    if (length := _length(nearest)) < _RESOLVED:
        return None
    return to_device(nearest / -length) if is_device_array(gradients[0]) else nearest / -length


def _lowest_along(
    probe: Probe, point: Evaluation, step: np.ndarray, best: Evaluation
) -> Evaluation:
    """Lengthen the `step` to `best` while that helps."""
    for doublings in range(1, 60):
        other = probe(point.x + 2.0**doublings * step)
        if other is None or other.value >= best.value:
            break
        best = other
    return best
