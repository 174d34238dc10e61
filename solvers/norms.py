"""Measuring an error against the tolerances.

An error's *level* is the logarithm of its norm, so a step is accepted at a level of 0 or less.
"""

from typing import NamedTuple

from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer


class Tolerance(NamedTuple):
    rtol: Tracer
    atol: Tracer

    def allowed(self, size: Tracer) -> Tracer:
        return self.atol + self.rtol * size

    def level(self, error: Tracer, u0: Tracer, u1: Tracer) -> Tracer:
        """The level of a step's error. It is NaN if `u1` is not finite."""
        error, u0, u1 = stop_gradient((error, u0, u1))
        return level_of(error / self.allowed(tnp.maximum(abs(u0), abs(u1))) + 0 * u1)


def level_of(ratio: Tracer) -> Tracer:
    return 0.5 * tnp.log(tnp.mean(ratio * ratio))


def rms(x: Tracer) -> Tracer:
    return tnp.sqrt(tnp.mean(x * x))


def all_finite(x: Tracer) -> Tracer:
    return tnp.sum(0 * x) == 0
