"""Choosing steps: the first one, the PI controller, and landing on a stop.

All of this runs in the state's precision, with one logarithm and one exponential for each step.
"""

from math import log

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import rough, status
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.interface import Proposal, Solver, Step, StepController, VectorField
from neuralode.solvers.norms import Tolerance, rms
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer

SAFETY, MOST_SHRINKING, MOST_GROWTH = 0.9, 0.2, 10.0
INTEGRAL_GAIN, MEMORY_GAIN = 0.85, 0.2  # each over the order of the estimate, as in DOPRI5
LONGEST_MEMORY = -log(1e-4)
TIME_ROUNDING = 4 * float(np.finfo(np.float64).eps)


def smallest_step(t: Tracer, like: Tracer) -> Tracer:
    """Below this, a step is lost in the rounding of `t`."""
    return TIME_ROUNDING * abs(t.astype(like.dtype)) + float(np.finfo(like.dtype).tiny)


def growth(exponent: Tracer) -> Tracer:
    """The factor on the step, within its bounds. NaN shrinks it as far as is allowed."""
    factor = SAFETY * rough.exp(exponent)
    return tnp.where(factor > MOST_SHRINKING, tnp.minimum(factor, MOST_GROWTH), MOST_SHRINKING)


class PIController:
    """For a method of `order` whose estimate has `error_order`.

    It recalls the size of the last accepted level, negated after a rejection.
    """

    def __init__(self, order: int, error_order: int) -> None:
        self.order, self.error_order = order, error_order

    def first_step(
        self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, span: Tracer, within: Tolerance
    ) -> Tracer:
        """The estimate of Hairer, Nørsett and Wanner (II.4), from one Euler step in the span."""
        u, slope, length = stop_gradient((u, slope, span.astype(u.dtype)))
        allowed = within.allowed(abs(u))
        size, speed = rms(u / allowed), rms(slope / allowed)
        trial = tnp.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6 * length)
        trial = tnp.minimum(tnp.where(trial > 0, trial, 1e-6 * length), length)
        bending = rms((stop_gradient(f(u + trial * slope, t + trial)) - slope) / allowed) / trial
        estimate = tnp.exp(tnp.log(0.01 / tnp.maximum(speed, bending)) / (self.order + 1))
        dt = tnp.where(estimate > 0, tnp.minimum(100 * trial, estimate), trial)
        return tnp.maximum(dt, 100 * smallest_step(t, dt))

    def init(self, dt: Tracer) -> Tracer:
        return tnp.zeros_like(dt)

    def level(self, within: Tolerance, u: Tracer, step: Step) -> Tracer:
        return within.level(step.estimate, u, step.u)

    def propose(
        self, last: Proposal[Tracer], step: Step, h: Tracer, level: Tracer, cut_short: Tracer
    ) -> Proposal[Tracer]:
        accepted, memory = level <= 0, abs(last.memory)
        exponent = tnp.where(accepted, INTEGRAL_GAIN * level + MEMORY_GAIN * memory, level)
        factor = growth(exponent * (-1 / (self.error_order + 1)))
        dt = h * tnp.where(last.memory < 0, tnp.minimum(factor, 1.0), factor)
        # A step that a stop cut short says little about how long the next may be.
        dt = tnp.where(accepted & cut_short, tnp.maximum(dt, last.dt), dt)
        return Proposal(dt, tnp.where(accepted, tnp.minimum(-level, LONGEST_MEMORY), -memory))


def can_adapt(solver: Solver) -> bool:
    return solver.controller is not None or solver.error_order is not None


def controller_of(solver: Solver) -> StepController:
    return solver.controller or PIController(solver.order, solver.error_order or 0)


def unless_stalled(code: Tracer, dt: Tracer, t: Tracer, level: Tracer) -> Tracer:
    """The status, given that a step of `dt` from `t` is to follow an attempt of that `level`."""
    cause = tnp.where(level == level, counter(status.DT_TOO_SMALL), counter(status.UNSTABLE))
    return status.unless_ended(code, dt <= smallest_step(t, dt), cause)


def aim(t: Tracer, dt: Tracer, target: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """Where a step of `dt` toward `target` ends, its length, and whether it arrives."""
    dt = dt.astype(np.float64)
    arrives = target - t <= dt * (1 + 1e-7)  # rounding must not leave a sliver of a step
    end = stop_gradient(tnp.where(arrives, target, t + dt))
    return end, weak(end - t), arrives
