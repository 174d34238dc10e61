"""Which thresholds share the surface that a solve has reached, and the derivative of that time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.events import Jump, shift_of_root
from neuralode.solvers.integrate.system import Stretch, System, carried
from neuralode.solvers.norms import scattered
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer

NO_LEAD = -1


class Surface(NamedTuple):
    """It is that of one element of the modes, the *lead*."""

    lead: Tracer
    is_crossed: Tracer  # whether there is any, rather than the end of a slide
    rises: Tracer  # whether that level passes upward
    arrives: Tracer  # whether the flow carries it across; if not, the time has no derivative
    shares: Tracer  # for each element, whether it would cross together with the lead
    delay: Tracer  # of the crossing, if all that the level is made from changed by its own size
    distance: Tracer  # in time, from the surface


def rates(system: System, modes: Tracer, u: Tracer, t: Tracer, slope: Tracer) -> Tracer:
    """How fast the levels change while the state does at `slope`."""
    with Tape(reverse=False) as tape:
        point = tape.watch([u, t])
        levels = system.read(modes, point[0], point[1]).levels
    return tape.push(point, [slope, 1.0], levels)


def probed(system: System, modes: Tracer, u: Tracer, t: Tracer, h: Tracer | None) -> Tracer:
    """The change in the levels along a pseudo-random direction. Without `h`, the time stays."""
    rhs, theta = system.plan.rhs, system.inputs.theta
    varied = [k for k, moves in enumerate(system.switches.varied, rhs.start) if moves]
    varied = [k for k in varied if theta[k].dtype.kind == "f" and theta[k].size]
    sizes: Sequence[Tracer] = [
        abs(u) + system.inputs.tolerance.atol,
        tnp.zeros_like(t) if h is None else abs(t) + h,
        *[tnp.where(theta[k] == 0, 1.0, abs(theta[k])) for k in varied],
    ]
    with Tape(reverse=False) as tape:
        point = tape.watch([u, t, *[theta[k] for k in varied]])
        watched = dict(enumerate(theta)) | dict(zip(varied, point[2:]))
        levels = system.with_theta(list(watched.values())).read(modes, point[0], point[1]).levels
    return tape.push(point, [x * scattered(x, k) for k, x in enumerate(sizes)], levels)


def surface_at(
    system: System, modes: Tracer, seen: Tracer, u: Tracer, t: Tracer, slope: Tracer, h: Tracer
) -> Surface:
    """One of those on which the sides that are `seen` differ from the `modes`.

    Two levels have one surface if any small change delays their crossings alike.
    """
    levels, (least, most) = system.read(modes, u, t).levels, system.switches.regions(modes)
    speeds, rises = rates(system, modes, u, t, slope), levels - most > least - levels
    delays, changed = probed(system, modes, u, t, h) / speeds, abs(seen - modes) > 0
    arrives = changed & tnp.where(rises, speeds > 0, speeds < 0) & (abs(delays) < np.inf)
    lead = counter((counter(changed) + counter(arrives)).argmax())
    delay, edge = row(delays, lead), tnp.where(rises, most, least)
    alike = abs(delays - delay) <= float(np.finfo(u.dtype).eps) ** 0.5 * abs(delay)
    return Surface(
        *(lead, row(changed, lead), row(rises, lead), row(arrives, lead)),
        shares=alike | (speeds == 0) | ~row(arrives, lead),
        delay=abs(delay),
        distance=abs(row((levels - edge) / speeds, lead)),
    )


def restored(system: System, stretch: Stretch, u: Tracer, t: Tracer) -> Tracer:
    """`u`, on the algebraic equations that hold after a crossing."""
    if not system.constrained:
        return u
    f = system.field_near(stop_gradient(t), 1, stretch)
    return system.dae(f).restored(u, t, system.inputs.tolerance)


def crossed(
    system: System,
    before: Stretch,
    after: Stretch,
    lead: Tracer,
    u: Tracer,
    t: Tracer,
    defect: Tracer | None,
) -> Jump:
    """The state just past a crossing at the constant time `t`, with the derivatives that come from
    that time: those of the saltation matrix, and of the next order."""

    def level(system: System, u: Tracer, t: Tracer) -> Tracer:
        return row(system.during(before).read(before.modes, u, t).levels, lead)

    velocity = system.velocity_at(t, -1, before, defect)
    shift = tnp.where(lead == NO_LEAD, 0.0, shift_of_root(system, level, velocity, u, t))
    there = restored(system, after, carried(velocity, u, t, shift), t + shift)
    return Jump(carried(system.velocity_at(t, 1, after), there, t + shift, -shift), t + shift, u)
