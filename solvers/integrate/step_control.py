"""Choosing steps: the error norm, the first step and the PI controller.

An error's *level* is the logarithm of its norm, so a step is accepted at a level of 0 or less.
All of this runs in the state's precision, with one logarithm and one exponential for each step.
"""

from math import log
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.interface import VectorField
from neuralode.tracing.tracer import Tracer

SAFETY, MOST_SHRINKING, MOST_GROWTH = 0.9, 0.2, 10.0
INTEGRAL_GAIN, MEMORY_GAIN = 0.85, 0.2  # each over the order of the estimate, as in DOPRI5
LONGEST_MEMORY = -log(1e-4)
TIME_ROUNDING = 4 * float(np.finfo(np.float64).eps)


class Tolerance(NamedTuple):
    rtol: Tracer
    atol: Tracer

    def allowed(self, size: Tracer) -> Tracer:
        return self.atol + self.rtol * size

    def level(self, error: Tracer, u0: Tracer, u1: Tracer) -> Tracer:
        """The level of a step's error. It is NaN if `u1` is not finite."""
        error, u0, u1 = stop_gradient((error, u0, u1))
        return level_of(error / self.allowed(np.maximum(abs(u0), abs(u1))) + 0 * u1)


def level_of(ratio: Tracer) -> Tracer:
    return 0.5 * np.log(np.mean(ratio * ratio))


def rms(x: Tracer) -> Tracer:
    return np.sqrt(np.mean(x * x))


def all_finite(x: Tracer) -> Tracer:
    return np.sum(0 * x) == 0


def first_step(
    f: VectorField,
    u: Tracer,
    slope: Tracer,
    t: Tracer,
    span: Tracer,
    tolerance: Tolerance,
    order: int,
) -> Tracer:
    """The estimate of Hairer, Nørsett and Wanner (II.4), from one Euler step inside the span."""
    u, slope, length = stop_gradient((u, slope, span.astype(u.dtype)))
    allowed = tolerance.allowed(abs(u))
    size, speed = rms(u / allowed), rms(slope / allowed)
    trial = np.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6 * length)
    trial = np.minimum(np.where(trial > 0, trial, 1e-6 * length), length)
    bending = rms((stop_gradient(f(u + trial * slope, t + trial)) - slope) / allowed) / trial
    estimate = np.exp(np.log(0.01 / np.maximum(speed, bending)) / (order + 1))
    dt = np.where(estimate > 0, np.minimum(100 * trial, estimate), trial)
    return np.maximum(dt, 100 * smallest_step(t, dt))


def smallest_step(t: Tracer, like: Tracer) -> Tracer:
    """Below this, a step is lost in the rounding of `t`."""
    return TIME_ROUNDING * abs(t.astype(like.dtype)) + float(np.finfo(like.dtype).tiny)


def growth(exponent: Tracer) -> Tracer:
    """The factor on the step, within its bounds. NaN shrinks it as far as is allowed."""
    factor = SAFETY * np.exp(exponent)
    return np.where(factor > MOST_SHRINKING, np.minimum(factor, MOST_GROWTH), MOST_SHRINKING)


class Controller(NamedTuple):
    """The next step to try, and the size of the last accepted level, negated after a rejection."""

    dt: Tracer
    memory: Tracer

    @staticmethod
    def starting(dt: Tracer) -> "Controller":
        return Controller(dt, np.zeros_like(dt))

    def after(self, h: Tracer, level: Tracer, cut_short: Any, order: int) -> "Controller":
        """The controller after an attempt of `h`, whose error estimate has `order`."""
        accepted, memory = level <= 0, abs(self.memory)
        exponent = np.where(accepted, INTEGRAL_GAIN * level + MEMORY_GAIN * memory, level)
        factor = growth(exponent * (-1 / (order + 1)))
        dt = h * np.where(self.memory < 0, np.minimum(factor, 1.0), factor)
        # A step that a stop cut short says little about how long the next may be.
        dt = np.where(accepted & cut_short, np.maximum(dt, self.dt), dt)
        return Controller(dt, np.where(accepted, np.minimum(-level, LONGEST_MEMORY), -memory))

    def check(self, code: Tracer, t: Tracer, level: Tracer) -> Tracer:
        """The status, given that the next step starts at `t`."""
        cause = np.where(level == level, status.DT_TOO_SMALL, status.UNSTABLE)
        return status.unless_ended(code, self.dt <= smallest_step(t, self.dt), cause)


def aim(t: Tracer, dt: Tracer, target: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """Where a step of `dt` toward `target` ends, its length, and whether it arrives."""
    dt = dt.astype(np.float64)
    arrives = target - t <= dt * (1 + 1e-7)  # rounding must not leave a sliver of a step
    end = stop_gradient(np.where(arrives, target, t + dt))
    return end, weak(end - t), arrives
