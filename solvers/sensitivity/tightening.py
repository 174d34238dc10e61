"""Tightening the tolerances where a derivative multiplies the state's error."""

from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.plan import Inputs
from neuralode.solvers.integrate.step_control import smallest_step
from neuralode.solvers.norms import Tolerance, rms
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

HARMLESS = 100.0  # the ratio of two rates up to which nothing is done
TIGHTEST = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 1e-11}  # rtol
MOST_CHANGE = 2.0  # of the tolerances from step to step, which then causes no rejection
ROOM = 1e3  # a step this near to the rounding of its time is not made shorter still

_Ends = tuple[Tracer, Tracer]


def own_rate(within: Tolerance, size: Tracer, velocity: Tracer) -> Tracer:
    """The change in unit time, relative to the state."""
    return within.rtol * rms(velocity / within.allowed(size))


def _factor(wanted: Tracer, within: Tolerance, u: Tracer) -> Tracer:
    wanted = tnp.maximum(wanted, TIGHTEST[u.dtype] / within.rtol)
    return tnp.where(wanted < 1, wanted, 1.0)


def for_velocity(within: Tolerance, inputs: Inputs, u: _Ends, t: _Ends, gain: Tracer) -> Tracer:
    """The factor on them for a step whose error, times `gain`, is that of a velocity."""
    within, (u0, u1), (t0, t1), gain = stop_gradient((within, u, t, gain))
    h, span = (stop_gradient(x).astype(u0.dtype) for x in (t1 - t0, inputs.t1 - inputs.t0))
    rate = own_rate(within, tnp.maximum(abs(u0), abs(u1)), u1 - u0) / h + 1 / span
    has_room = h > ROOM * smallest_step(t1, h)
    return tnp.where(has_room, _factor(HARMLESS * rate / gain, within, u0), 1.0)


def velocity_rtol(rtol: Tracer, stiffness: Tracer, u: Tracer) -> Tracer:
    """That which `for_velocity` keeps to: the solve's own, until it can tighten no further."""
    return tnp.maximum(rtol, tnp.minimum(rtol, TIGHTEST[u.dtype]) * stiffness / HARMLESS)


class Spurt(NamedTuple):
    """A parameter shifts a spurt, such as a relaxation oscillator's jump, by many times its length.

    The derivative of stiff steps at fixed times then holds their local errors, multiplied by that
    ratio. No estimate shows it, since in the spurt the derivative itself is as much larger.
    """

    slowest: Tracer  # since the last restart, whose own transient no parameter shifts
    factor: Tracer  # on the tolerances

    @classmethod
    def start(cls, dt: Tracer) -> "Spurt":
        zero = tnp.zeros_like(dt)
        return cls(zero + np.inf, zero + 1)

    def restarted(self) -> "Spurt":
        return self._replace(slowest=tnp.zeros_like(self.slowest) + np.inf)

    def tightened(self, within: Tolerance) -> Tolerance:
        return Tolerance(within.rtol * self.factor, within.atol * self.factor)

    def after(
        self, within: Tolerance, u0: Tracer, u1: Tracer, h: Tracer, elapsed: Tracer
    ) -> "Spurt":
        """Given an accepted step, and the tolerances that were asked for."""
        within, u0, u1, h, elapsed = stop_gradient((within, u0, u1, h, elapsed))
        rate = own_rate(within, tnp.maximum(abs(u0), abs(u1)), u1 - u0) / h.astype(u0.dtype)
        ratio = rate * tnp.minimum(elapsed.astype(u0.dtype), 1 / self.slowest)
        wanted = _factor(HARMLESS / ratio, within, u0)
        factor = tnp.minimum(
            tnp.maximum(wanted, self.factor / MOST_CHANGE), self.factor * MOST_CHANGE
        )
        return Spurt(tnp.minimum(self.slowest, rate), factor)
