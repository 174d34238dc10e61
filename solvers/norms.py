"""Measuring an error against the tolerances.

An error's *level* is the logarithm of its norm, so a step is accepted at a level of 0 or less.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import rough
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

HARMLESS = 100.0  # relative tolerances, up to which a jump in f hardly changes a derivative


class Tolerance(NamedTuple):
    rtol: Tracer
    atol: Tracer

    def allowed(self, size: Tracer) -> Tracer:
        return self.atol + self.rtol * size

    def level(self, error: Tracer, u0: Tracer, u1: Tracer) -> Tracer:
        """The level of a step's error. It is NaN if `u1` is not finite."""
        error, u0, u1 = stop_gradient((error, u0, u1))
        return level_of(rough.divide(error, self.allowed(tnp.maximum(abs(u0), abs(u1)))) + 0 * u1)


def level_of(ratio: Tracer) -> Tracer:
    return 0.5 * rough.log(_mean_square(ratio))


def rms(x: Tracer) -> Tracer:
    return tnp.sqrt(_mean_square(x))


def _mean_square(x: Tracer) -> Tracer:
    return tnp.sum(x * x) * (1 / max(x.size, 1))


def all_finite(x: Tracer) -> Tracer:
    return tnp.sum(0 * x) == 0


def is_jump(before: Tracer, after: Tracer, u: Tracer, span: Tracer, within: Tolerance) -> Tracer:
    """Whether two slopes at the state `u` differ by enough to matter over the `span`."""
    jump = abs(after - before)
    harmless = tnp.maximum(HARMLESS * within.rtol, 1e3 * np.finfo(jump.dtype).eps)
    stands_out = jump > tnp.minimum(harmless, 0.01) * (abs(before) + abs(after))
    return tnp.any(stands_out & (jump * span.astype(u.dtype) > within.allowed(abs(u))))


def scattered(like: Tracer, seed: int) -> Tracer:
    """Fixed numbers of size 0.5 to 1.5 and mixed sign."""
    side = isqrt(like.size) + 1
    rows, columns = np.random.default_rng(seed).uniform(size=(2, side)).astype(like.dtype)
    # A traced zero keeps the table from being computed now and stored whole in the program.
    zero = 0 * (like.reshape(-1)[0] > 0).astype(like.dtype)
    table = ((zero + rows)[:, None] + columns).reshape(-1)[: like.size].reshape(like.shape)
    spread = 2 * (table - tnp.floor(table)) - 1
    return spread + tnp.copysign(0.5, spread)
