"""A search for a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5).

Within bounds, the path bends along each bound that it meets.
"""

import math
from typing import NamedTuple

import numpy as np

from neuralode.training.allowance import TooCostly
from neuralode.training.objective import Evaluation, Objective

SUFFICIENT_DECREASE = 1e-4
CURVATURE = 0.9
_MOST_TRIALS = 25
_ROUNDING = 2.0**-52


class _Trial(NamedTuple):
    step: float
    value: float = math.inf
    slope: float = math.nan
    point: Evaluation | None = None  # None: the loss failed here, or was given up
    too_costly: bool = False


def wolfe_search(
    objective: Objective, start: Evaluation, direction: np.ndarray
) -> Evaluation | None:
    """A point along `direction`, trying the whole step first; `None` if none is lower.

    Where noise, a kink, failures or cost leave no Wolfe point, the lowest one found will do.
    """
    slope = float(start.grad @ direction)
    # `low` is the lowest acceptable trial. Once there is a `high`, a Wolfe point lies between.
    low, high, step = _Trial(0.0, start.value, slope, start), None, 1.0
    objective.allowance.held_back = False
    for _ in range(_MOST_TRIALS if slope < 0 else 0):
        trial, predicted = _evaluate(objective, start, direction, step, slope, low.point)
        if trial.value > start.value + SUFFICIENT_DECREASE * predicted or trial.value >= low.value:
            high = trial
        elif abs(trial.slope) <= -CURVATURE * slope:
            return trial.point
        else:
            if trial.slope * (trial.step - low.step) >= 0:
                high = low
            low = trial
        if high is None:
            step *= 4
            continue
        width = abs(high.step - low.step)
        if width < 0.01 * low.step or width * -slope < _ROUNDING * abs(start.value):
            break
        step = low.step + _fraction(low, high) * (high.step - low.step)
    if objective.allowance.held_back and not low.step:
        return wolfe_search(objective, start, direction)
    return low.point if low.step else None


def _evaluate(
    objective: Objective,
    start: Evaluation,
    direction: np.ndarray,
    step: float,
    slope: float,
    beside: Evaluation | None,
) -> tuple[_Trial, float]:
    """The trial at `step`, and the change in the loss that the starting gradient predicts."""
    x = objective.parameters.clip(start.x + step * direction)
    bounded = objective.parameters.bounds is not None
    predicted = float(start.grad @ (x - start.x)) if bounded else step * slope
    try:
        point = objective.trial(x, beside)
    except TooCostly:
        return _Trial(step, too_costly=True), predicted
    if point is None:
        return _Trial(step), predicted
    slope = float(point.grad @ objective.feasible(x, direction))
    return _Trial(step, point.value, slope, point), predicted


def _fraction(low: _Trial, high: _Trial) -> float:
    """How far from `low` to `high` the cubic through both has its minimum, kept off the ends."""
    if high.point is None:
        return 0.1 if high.too_costly else 0.2
    width = high.step - low.step
    first, last, rise = low.slope * width, high.slope * width, high.value - low.value
    square, cube = 3 * rise - 2 * first - last, first + last - 2 * rise
    discriminant = square * square - 3 * cube * first
    if not math.isfinite(discriminant):
        return 0.1
    if discriminant < 0 or (denominator := square + math.sqrt(discriminant)) <= 0:
        return 0.5
    return min(max(-first / denominator, 0.1), 0.9)
