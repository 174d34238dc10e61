"""Starting, keeping up and ending a slide along one switching surface."""

import numpy as np

from neuralode.linalg.coloured import DenseStructure
from neuralode.linalg.factored import Factored
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import compressed
from neuralode.solvers.integrate.system import Slide, Stretch, System
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.norms import rms, scattered
from neuralode.solvers.switches.surfaces import NO_LEAD
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer, lift


def grips(system: System, stretch: Stretch, u: Tracer, t: Tracer) -> Tracer:
    """The shares with which the sides below and above press toward the surface. Ones if it is not
    sliding; a slide ends where one turns negative."""
    ones = lift(np.ones(2), weak=False)
    if stretch.slide is None:
        return ones

    def shares() -> Tracer:
        up, down = system.pressures(stretch, u, t)
        total = abs(up) + abs(down)
        return tnp.stack([up, -down]) / tnp.where(total > 0, total, 1.0)

    return cond(stretch.slide.lead == NO_LEAD, lambda: ones, shares)


def onward(system: System, stretch: Stretch, u: Tracer, t: Tracer) -> Stretch:
    """The stretch, off the surface if a side lets it go."""
    if stretch.slide is None:
        return stretch
    below, above = grips(system, stretch, u, t)
    modes = tnp.where((above < 0) & (below >= 0), stretch.slide.above, stretch.modes)
    return _unless(stretch._replace(modes=modes), (below < 0) | (above < 0))


def _unless(stretch: Stretch, ends: Tracer) -> Stretch:
    assert stretch.slide is not None
    above, lead = stretch.slide
    lead = tnp.where(ends, NO_LEAD, lead)
    return stretch._replace(slide=Slide(tnp.where(lead == NO_LEAD, stretch.modes, above), lead))


def settled(
    system: System,
    stretch: Stretch,
    before: Tracer,
    u: Tracer,
    t: Tracer,
    forced: Tracer | None,
    earlier: Stretch | None = None,
) -> Stretch:
    """The stretch once the `forced` modes have changed, and the state has from `before` to `u`.
    At an echo the past has changed too, from that of an `earlier` stretch."""
    forced = stretch.modes + np.nan if forced is None else forced
    system = system.during(stretch)
    points = system.during(earlier).arguments(before, t), system.arguments(u, t)
    modes, thrown = system.switches.settled(*points, stretch.modes, forced)
    if stretch.slide is None:
        return stretch._replace(modes=modes)
    above, lead = stretch.slide
    alike = tnp.where(above == stretch.modes, forced, np.nan)
    slide = Slide(system.switches.settled(*points, above, alike)[0], lead)
    moved = _unless(stretch._replace(modes=modes, slide=slide), row(thrown, lead))
    return onward(system, moved, u, t)


def strays(system: System, stretch: Stretch, surface: Tracer, u: Tracer, t: Tracer) -> Tracer:
    """Whether a threshold off the `surface` is crossed on its upper side alone. None is sought."""
    slide = stretch.slide
    assert slide is not None

    def is_crossed(modes: Tracer) -> Tracer:
        return abs(system.read(modes, u, t).sides - modes) > 0

    return cond(
        slide.lead == NO_LEAD,
        lambda: lift(False),
        lambda: tnp.any(is_crossed(slide.above) & ~is_crossed(stretch.modes) & ~surface),
    )


def has_jacobian(system: System, stretch: Stretch, u: Tracer, t: Tracer, h: Tracer) -> Tracer:
    """Whether the method's pattern of ∂f/∂u holds the coupling that this slide adds."""
    solver = system.solver
    if not isinstance(solver, ImplicitSolver) or type(solver.structure_for(u)) is DenseStructure:
        return lift(True)
    structure, f, rate = solver.structure_for(u), system.field(stretch), weak(1 / h)
    probe = scattered(u, 0)
    matrix = compressed(None, structure) * rate.astype(u.dtype) - jacobian(structure, f, u, t)[0]
    found = Factored(structure, matrix).solve((rate * probe - f.jvp(u, t, probe)).reshape(-1))
    return rms(found - probe.reshape(-1)) <= float(np.finfo(u.dtype).eps) ** 0.4
