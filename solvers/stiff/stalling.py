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

ITERATIONS = 16
# Parts of the longest stable step. A mode that only decays is past following at the lower, but an
# oscillation may still be followed up to the higher.
DECAYING, ANY_MODE = 0.3, 0.7
ALIGNED = 0.9  # the cosine between a real mode and its image
UNEXCITED = 4.0  # steps that stay this far beyond the stable ones are not held by that mode


class _Mode(NamedTuple):
    direction: Tracer
    gain: Tracer
    rate: Tracer  # from two gains, since for an oscillator one depends on the state's units
    cosine: Tracer


def marked_if_stiff(system: System, state: LoopState, code: Tracer) -> Tracer:
    """`code`, marked if the last steps were near the longest that the fastest mode allows.

    The power iteration takes differences of `f`, which add far less to a program than its tangent.
    """
    if not system.plan.names_stiffness:
        return code
    system = system.frozen()
    u, t, stretch, dt = stop_gradient((state.u, state.t, state.stretch, state.dt(system.inputs)))

    def is_stiff() -> Tracer:
        f, least = system.field(stretch), float(np.finfo(u.dtype).eps) ** 0.5 * abs(u)
        slope, units = f(u, t), tnp.maximum(system.inputs.tolerance.allowed(abs(u)), least)

        def iterate(_: Tracer, last: _Mode) -> _Mode:
            image = (f(u + units * last.direction, t) - slope) * dt.astype(u.dtype) / units
            gain = rms(image)
            cosine = tnp.mean(image * last.direction) / gain
            return _Mode(image / gain, gain, tnp.sqrt(gain * last.gain), cosine)

        zero = Tracer(u.dtype.type(0))
        mode = for_loop(0, ITERATIONS, iterate, _Mode(scattered(u, 0), zero, zero, zero))
        load = mode.rate / system.solver.stability
        limits = load > tnp.where(mode.cosine < -ALIGNED, DECAYING, ANY_MODE)
        return limits & (mode.cosine < ALIGNED) & ((load < UNEXCITED) | (code != status.MAX_ITERS))

    stalled = (code == status.MAX_ITERS) | (code == status.DT_TOO_SMALL)
    return tnp.where(cond(stalled, is_stiff, lambda: lift(False)), code + status.STIFF, code)
