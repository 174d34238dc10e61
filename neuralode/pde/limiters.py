"""Limiters, which keep advection from making new peaks and troughs."""

import numpy as np

from neuralode.pde.quantities import Quantity


def _minmod(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The one nearer to zero, or zero if their signs differ."""
    return np.maximum(np.minimum(a, b), 0) + np.minimum(np.maximum(a, b), 0)


def limited_rise(
    limiter: str, rise: np.ndarray, behind: np.ndarray, ahead: np.ndarray, slack: Quantity
) -> np.ndarray:
    """How far a face lies above the cell upstream of it, where a parabola would give `rise`.

    `behind` and `ahead` are the steps into that cell and out of it. `slack` is the inverse of the
    cell's Péclet number: diffusion damps that much of the step ahead, which needs no limiting.
    From a `slack` of one nothing is limited, so that the result is smooth in the parameters.
    """
    if limiter == "upwind":
        return np.zeros_like(rise)
    if limiter == "minmod":
        return _minmod(behind, ahead) / 2
    if limiter != "koren":
        raise ValueError(f'limiter is "koren", "minmod" or "upwind", not {limiter!r}.')
    ends = -slack * ahead, slack * ahead + _minmod(behind, ahead)
    limited = np.minimum(np.maximum(rise, np.minimum(*ends)), np.maximum(*ends))
    return rise + (limited - rise) * np.clip(2 - 2 * slack, 0, 1)
