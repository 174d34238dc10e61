"""Telling whether it is stiffness that has stalled an explicit method."""

from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.state import LoopState
from neuralode.solvers.integrate.system import System
from neuralode.solvers.norms import rms, scattered
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, for_loop
from neuralode.tracing.tracer import Tracer, lift

ITERATIONS = 24  # the second half of them are averaged, since an oscillator's gains alternate
# Parts of the longest stable step. From the higher, stability is what limits a step. From the
# lower, a damped mode still spoils its accuracy, which shows if the solution hardly moves in it.
SPOILING, LIMITING = 0.05, 0.7
DAMPED, SLOW = 0.08, 0.01
UNEXCITED = 4.0  # steps that stay this far beyond the stable ones are not held by that mode


class _Mode(NamedTuple):
    direction: Tracer
    log_rate: Tracer
    ratios: list[Tracer]  # of the last four iterates' products with a fixed vector


def _real_part(first: Tracer, second: Tracer, third: Tracer) -> Tracer:
    """That of the eigenvalue. Ratios that have not settled follow a pair's recurrence."""
    trace = second * (third - first) / (second - first)
    return tnp.where(abs(second - first) < 0.1 * abs(second), third, trace / 2)


def marked_if_stiff(system: System, state: LoopState, code: Tracer) -> Tracer:
    """`code`, marked if it was the fastest mode of `f` that held the last steps short.

    The power iteration takes differences of `f`, which add far less to a program than its tangent.
    """
    if not system.plan.names_stiffness:
        return code
    system = system.frozen()
    u, t, stretch, dt = stop_gradient((state.u, state.t, state.stretch, state.dt(system.inputs)))

    def is_stiff() -> Tracer:
        f, allowed = system.field(stretch), system.inputs.tolerance.allowed(abs(u))
        slope, h = f(u, t), dt.astype(u.dtype)
        units = tnp.maximum(allowed, float(np.finfo(u.dtype).eps) ** 0.5 * abs(u))

        def iterate(count: Tracer, last: _Mode) -> _Mode:
            image = (f(u + units * last.direction, t) - slope) * h / units
            gain = rms(image)
            share = tnp.where(2 * count < ITERATIONS, 0.0, tnp.log(gain) * (2 / ITERATIONS))
            ratio = tnp.sum(noise * image) / tnp.sum(noise * last.direction)
            return _Mode(image / gain, last.log_rate + share, [*last.ratios[1:], ratio])

        zero, noise = Tracer(u.dtype.type(0)), scattered(u, 0)
        mode = for_loop(0, ITERATIONS, iterate, _Mode(noise, zero, [zero] * 3))
        rate = tnp.exp(mode.log_rate)
        load, damping = rate / system.solver.stability, -_real_part(*mode.ratios) / rate
        is_slow = tnp.all(abs(h * slope) < SLOW * abs(u) + 10 * allowed)
        spoils = (load > SPOILING) & (damping > DAMPED) & is_slow
        limits = (load > LIMITING) & (damping > -0.5)
        return (spoils | limits) & ((load < UNEXCITED) | (code != status.MAX_ITERS))

    stalled = (code == status.MAX_ITERS) | (code == status.DT_TOO_SMALL)
    return tnp.where(cond(stalled, is_stiff, lambda: lift(False)), code + status.STIFF, code)
