"""Noticing a jump in an `f` whose thresholds cannot be held, while a solve is differentiated.

If the time of the jump depends on what is differentiated, the derivative has a term that no step
sees. Across a step, the change in a continuous `f` halves with the distance, and a jump stays.
"""

from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.norms import is_jump, scattered
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift

HALVINGS = 20
STAYS = 0.9  # of the change, if it is a jump. That of a square root falls to 0.71.
UNEVEN = 0.55  # of the change, in one half: with less, the first halving is the last


class Sighting(NamedTuple):
    t: Tracer  # NaN if there is no jump
    by_state: Tracer  # whether the state crossed a threshold, rather than the time


class _End(NamedTuple):
    s: Tracer  # the part of the way across the step
    slope: Tracer


class _Halved(NamedTuple):
    low: _End
    high: _End
    turns: Tracer
    share: Tracer  # of the last change, which this half has


def look_for_jump(
    system: System, stretch: Stretch, start: tuple[Tracer, Tracer], end: tuple[Tracer, Tracer]
) -> Sighting:
    """Where `f` jumps on the straight line between two pairs of a state and a time."""
    system, (u, t), (u1, t1) = system.frozen(), stop_gradient(start), stop_gradient(end)
    f, inputs = system.field(stretch), system.inputs
    allowed = inputs.tolerance.allowed(abs(u))

    def slope(u: Tracer, t: Tracer) -> Tracer:
        if (noise := f.noise) is None or system.plan.noise is None:
            return f(u, t)
        typical = weak((inputs.t1 - inputs.t0) ** -0.5)
        g = system.call(system.plan.noise.g, u, t)  # at a stop too, which may follow a fitted time
        return f(u, t) + noise.form.applied(g, typical * scattered(noise.path.zeros, 0))

    def at(s: Tracer) -> _End:
        return _End(s, slope(u + weak(s) * (u1 - u), t + s * (t1 - t)))

    def change(a: _End, b: _End) -> Tracer:
        return tnp.max(abs(b.slope - a.slope) / allowed).astype(t.dtype)

    def stands_out(x: _Halved) -> Tracer:
        return is_jump(x.low.slope, x.high.slope, u, inputs.t1 - inputs.t0, inputs.tolerance)

    def halve(x: _Halved) -> _Halved:
        middle = at(0.5 * (x.low.s + x.high.s))
        early, late = change(x.low, middle), change(middle, x.high)
        low, high = choose(early > late, (x.low, middle), (middle, x.high))
        return _Halved(low, high, x.turns + 1, tnp.maximum(early, late) / change(x.low, x.high))

    zero = tnp.zeros_like(t)
    found = while_loop(
        lambda x: (x.turns < HALVINGS) & (x.share > UNEVEN) & stands_out(x),
        halve,
        _Halved(at(zero), at(zero + 1), counter(), zero + 1),
    )
    jumps = (found.turns == HALVINGS) & (found.share > STAYS) & stands_out(found)
    time = t + found.high.s * (t1 - t)

    def sighted() -> Sighting:
        later = _End(found.high.s, slope(u + weak(found.low.s) * (u1 - u), time))
        by_state = change(found.low, later) < change(later, found.high)
        # A state that starts on a threshold leaves it at a time that something else decides.
        counts = (found.low.s > 0) | (~by_state & (t > inputs.t0))
        return Sighting(tnp.where(counts, time, np.nan), by_state)

    return cond(jumps, sighted, lambda: Sighting(t + np.nan, lift(False)))
