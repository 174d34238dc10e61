"""Tightening the tolerances while a stiff solve that is being differentiated moves in a spurt.

A parameter shifts a spurt, such as a relaxation oscillator's jump, by many times its length. The
derivative of steps at fixed times then holds their local errors, multiplied by that ratio. No
estimate shows it, since in the spurt the derivative itself is as much larger.
"""

from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.norms import Tolerance, rms
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

HARMLESS = 100.0  # the ratio up to which nothing is done
TIGHTEST = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 1e-11}  # rtol
MOST_CHANGE = 2.0  # of the tolerances from step to step, which then causes no rejection


class Spurt(NamedTuple):
    """Rates are changes relative to the state, in unit time."""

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
        sizes = within.allowed(tnp.maximum(abs(u0), abs(u1)))
        rate = within.rtol * rms((u1 - u0) / sizes) / h.astype(u0.dtype)
        ratio = rate * tnp.minimum(elapsed.astype(u0.dtype), 1 / self.slowest)
        wanted = tnp.maximum(HARMLESS / ratio, TIGHTEST[u0.dtype] / within.rtol)
        wanted = tnp.where(wanted < 1, wanted, 1.0)
        factor = tnp.minimum(
            tnp.maximum(wanted, self.factor / MOST_CHANGE), self.factor * MOST_CHANGE
        )
        return Spurt(tnp.minimum(self.slowest, rate), factor)
