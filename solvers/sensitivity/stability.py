"""Keeping an explicit method stable for every mode while a solve is being differentiated.

Step control holds only the modes that the state excites inside the stability region. A uniform
state in a diffusion problem excites none, so its steps may amplify them all, and with them any
derivative. A power iteration on ∂f/∂u tracks the fastest rate, and so the longest stable step.
"""

from typing import NamedTuple

import numpy as np

from neuralode.solvers import rough
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import rms
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.tracer import Tracer

PERIOD = 8  # turns of the loop between updates, unless the estimate matters and is still changing
MATTERS_FROM = 0.3  # of the longest stable step
CHANGING = 0.005
MARGIN = 0.96  # the iteration approaches the rate from below


class Fastest(NamedTuple):
    """The fastest mode, as far as it is known."""

    direction: Tracer
    rate: Tracer
    changing: Tracer


class Stability:
    """For a method that is stable while h |λ| < `bound`. `noise` holds some of every mode."""

    def __init__(self, bound: float, noise: Tracer) -> None:
        self.bound, self.noise = bound, noise

    def start(self) -> Fastest:
        zero = tnp.zeros_like(rms(self.noise))
        return Fastest(self.noise, zero, zero == 0)

    def longest_step(self, fastest: Fastest) -> Tracer:
        return rough.divide(MARGIN * self.bound, fastest.rate)

    def update(
        self, fastest: Fastest, f: VectorField, u: Tracer, t: Tracer, turn: Tracer, dt: Tracer
    ) -> Fastest:
        """The estimate at a state from which a step of `dt` is wanted."""
        matters = dt * fastest.rate > MATTERS_FROM * self.bound
        due = (turn % PERIOD == 1) | (matters & fastest.changing)
        return cond(due, lambda: self.iterate(fastest, f, u, t), lambda: fastest)

    def iterate(self, fastest: Fastest, f: VectorField, u: Tracer, t: Tracer) -> Fastest:
        # Two products, since for an oscillator one alone depends on the units of the state.
        once = f.jvp(u, t, fastest.direction)
        twice = f.jvp(u, t, once / rms(once))
        rate = tnp.sqrt(rms(once) * rms(twice) / rms(fastest.direction))
        usable = (rate > 0) & (rate < np.inf)
        rate = tnp.where(usable, rate, 0.0)
        # A mode that is slow now may be the fastest later, so none is allowed to die out.
        direction = tnp.where(usable, twice / rms(twice) + 1e-3 * self.noise, self.noise)
        return Fastest(direction, rate, abs(rate - fastest.rate) > CHANGING * rate)
