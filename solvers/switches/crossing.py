"""Switches that the state moves. A step is cut where its interpolant first crosses one."""

from typing import NamedTuple

import numpy as np

from neuralode.solvers import status
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.selecting import choose
from neuralode.solvers.integrate.system import Slide, Stretch, System, nudge
from neuralode.solvers.norms import is_jump
from neuralode.solvers.switches import sliding
from neuralode.solvers.switches.holding import Reading
from neuralode.solvers.switches.searching import Search
from neuralode.solvers.switches.surfaces import NO_LEAD, Surface, rates, surface_at
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Tracer, lift

FIRST_STRIDE = 2.0**-3  # of the first step
ROUNDINGS = 64  # within which two crossings are one
# A threshold is released once so many steps have been cut, one after another, for a kink of it.
PATIENCE = 32
AUDIT = 16  # steps, after which it is held again until it next proves to be a kink
MANY = 64  # elements, whose jumps count as kinks in a solve with no derivative
ECHOES = 256  # crossings of the same surfaces, over which their pace is judged


class Pace(NamedTuple):
    """A run of crossings, with no whole step between them."""

    step: Tracer  # the number of the last step that was cut
    leads: Tracer  # the last two
    echoes: Tracer  # how often in a row the lead has been one of those
    since: Tracer


class Vigil(NamedTuple):
    """What is known of these thresholds, from step to step."""

    is_due: Tracer  # whether the last step was cut
    seen: Tracer  # the sides there
    stride: Tracer
    surface: Tracer  # the elements along whose surface it slides
    kinks: Tracer  # how often each threshold has proved to be one; -inf once it has jumped
    pace: Pace


class Crossing(NamedTuple):
    stretch: Stretch
    vigil: Vigil | None
    lead: Tracer  # `NO_LEAD` if the time is to have no derivative
    status: Tracer


class Lookout:
    """Watches a system that has no derivatives, for a solve that has them if it is `moving`."""

    def __init__(self, system: System, moving: bool) -> None:
        self.system, self.switches, self.moving = system, system.switches, moving
        self.epsilon = float(np.finfo(system.inputs.u0.dtype).eps)
        sizes, self.count = self.switches.sizes, len(self.switches.places)
        self.ends = lift(np.cumsum(sizes), weak=False)

    def _spread(self, flags: Tracer) -> Tracer:
        """From a flag for each threshold to one for each element."""
        sizes = self.switches.sizes
        return tnp.concatenate([tnp.broadcast_to(flags[k], (n,)) for k, n in enumerate(sizes)])

    def _owner(self, element: Tracer) -> Tracer:
        return counter(tnp.sum(self.ends <= element))

    def start(self, stretch: Stretch, dt: Tracer) -> Vigil:
        no, t0 = lift(False), self.system.inputs.t0
        pace = Pace(counter(), counter(np.full(2, NO_LEAD)), counter(), t0)
        stride, kinks = FIRST_STRIDE * dt.astype(np.float64), lift(np.zeros(self.count), weak=False)
        return Vigil(no, stretch.modes, stride, stretch.modes > np.inf, kinks, pace)

    def search(
        self, stretch: Stretch, vigil: Vigil, piece: DenseOutput, end: Tracer
    ) -> tuple[Vigil, Tracer]:
        """The time of the first crossing in a step or of the end of a slide, or else its `end`."""
        system, cut, modes = self.system.during(stretch), self.switches.cut, stretch.modes
        is_free = self._is_sliding(stretch) & vigil.surface
        least, most = (x[cut:] for x in self.switches.regions(tnp.where(is_free, np.nan, modes)))
        loosest, zeros = np.full(2, -ROUNDINGS * self.epsilon), np.zeros(2)

        def read(t: Tracer) -> Reading:
            u = piece.at(t)
            sides, levels = (x[cut:] for x in system.read(modes, u, t))
            grips = sliding.grips(system, stretch, u, t)
            return Reading(tnp.concatenate([sides, zeros]), tnp.concatenate([levels, grips]))

        regions = tnp.concatenate([least, loosest]), tnp.concatenate([most, zeros + np.inf])
        search = Search(read, piece.t, tnp.concatenate([modes[cut:], zeros]), regions)
        exit = search.sampled(end, vigil.stride, piece.h)
        _, high, found, stride = search.narrowed(exit, self.epsilon)
        seen = tnp.concatenate([modes[:cut], search.sides_at(high)[:-2]])
        return vigil._replace(is_due=found, seen=seen, stride=stride), high.t

    def is_beyond(self, stretch: Stretch, vigil: Vigil, u: Tracer, t: Tracer) -> Tracer:
        """Whether any more would have been crossed, from the end of the search to this point."""
        modes, sides = stretch.modes, self.system.during(stretch).read(stretch.modes, u, t).sides
        has_moved = abs(sides - tnp.where(vigil.is_due, vigil.seen, modes)) > 0
        return tnp.any(self._is_watched(stretch, vigil) & has_moved)

    def _is_watched(self, stretch: Stretch, vigil: Vigil) -> Tracer:
        """The held elements that the state moves, but for those along which it slides."""
        modes, is_free = stretch.modes, self._is_sliding(stretch) & vigil.surface
        return (np.arange(len(modes)) >= self.switches.cut) & (modes == modes) & ~is_free

    def slack(self, t: Tracer, h: Tracer) -> Tracer:
        """An event that follows a crossing by this much is at the same place."""
        return ROUNDINGS * self.epsilon * h + 4 * nudge(t)

    @staticmethod
    def _is_sliding(stretch: Stretch) -> Tracer:
        return lift(False) if stretch.slide is None else stretch.slide.lead != NO_LEAD

    def after_step(
        self, stretch: Stretch, vigil: Vigil, steps: Tracer, u: Tracer, t: Tracer
    ) -> tuple[Stretch, Tracer]:
        """The stretch that follows a whole step, and a status."""
        code, slide = counter(status.SUCCESS), stretch.slide
        if self.switches.is_nested and slide is not None:
            is_lost = sliding.strays(self.system, stretch, vigil.surface, u, t)
            code = tnp.where(is_lost, status.CHATTERING + self._owner(slide.lead), code)

        def held(modes: Tracer) -> Tracer:
            sides = self.system.during(stretch).read(modes, u, t).sides
            return tnp.where(modes == modes, modes, sides)

        is_due = (steps % AUDIT == 0) & tnp.any(vigil.kinks >= PATIENCE)
        return cond(is_due, lambda: stretch.map_modes(held), lambda: stretch), code

    def cross(
        self,
        stretch: Stretch,
        vigil: Vigil,
        steps: Tracer,
        u: Tracer,
        t: Tracer,
        dt: Tracer,
        defect: Tracer | None,
    ) -> Crossing:
        """Pass the surface on which a step was cut, or begin to slide along it, or leave it."""
        system, modes = self.system.during(stretch), stretch.modes
        span = system.inputs.t1 - system.inputs.t0
        h = tnp.minimum(dt.astype(np.float64), span)
        slope = system.velocity_at(t, -1, stretch, defect)(u, t)
        surface = surface_at(system, modes, vigil.seen, u, t, slope, h)
        reach = ROUNDINGS * self.epsilon * (surface.delay + h) + 2 * surface.distance
        reach = tnp.where(surface.arrives, tnp.minimum(reach, 1e-3 * h), 0.0)
        # Read on both sides, since a threshold that stands exactly on the surface has a third.
        behind, ahead = (
            system.read(modes, u + weak(x) * slope, t + x).sides for x in (-reach, reach)
        )
        straddles = (behind != ahead) & surface.shares & self._is_watched(stretch, vigil)
        changed = (abs(vigil.seen - modes) > 0) & surface.shares
        behind = tnp.where(straddles, behind, np.nan)
        ahead = tnp.where(straddles, ahead, tnp.where(changed, vigil.seen, np.nan))
        earlier, later = (sliding.settled(system, stretch, u, u, t, x) for x in (behind, ahead))
        beyond = system.velocity_at(t, 1, later, defect)(u, t)
        jumps = is_jump(slope, beyond, u, span, system.inputs.tolerance)
        # At rest on a kink, both the jump and the speed of the level are rounding errors.
        is_real = surface.arrives & (jumps | (self.epsilon**0.5 * surface.delay < span))

        def turns_back(velocity: Tracer) -> Tracer:
            speed = row(rates(system, modes, u, t, velocity), surface.lead)
            return tnp.where(surface.rises, speed < 0, speed > 0)

        sticks = is_real & turns_back(beyond)
        if defect is not None:  # it is void if the switch has turned its fast mode off
            sticks = sticks & turns_back(system.velocity_at(t, 1, later)(u, t))
        pace, is_endless = self._paced(vigil.pace, surface, steps, t)
        is_lost = (sticks & self._is_sliding(stretch)) | is_endless
        if stretch.slide is None:
            is_lost = is_lost | sticks
        else:
            below, above = choose(surface.rises, (earlier, later), (later, earlier))
            along = below._replace(slide=Slide(above.modes, surface.lead))
            sticks = sticks & ~is_lost
            fits = cond(
                sticks, lambda: sliding.has_jacobian(system, along, u, t, h), lambda: lift(True)
            )
            is_lost, later = is_lost | ~fits, choose(sticks & fits, along, later)
            later = sliding.onward(system, later, u, t)
        kinks, code = self._judged(vigil, surface, steps, jumps, is_lost)
        is_released = self._spread(kinks >= PATIENCE)
        vigil = Vigil(
            *(lift(False), vigil.seen, vigil.stride),
            tnp.where(sticks, straddles | changed, vigil.surface),
            *(kinks, pace),
        )
        # From a start on the surface, the derivative is that on the side for which it leaves.
        has_shift = is_real & (sticks | (t - system.inputs.t0 > reach))
        return Crossing(
            later.map_modes(lambda modes: tnp.where(is_released, np.nan, modes)),
            *(vigil, tnp.where(has_shift, surface.lead, NO_LEAD), code),
        )

    def _paced(self, pace: Pace, surface: Surface, steps: Tracer, t: Tracer) -> tuple[Pace, Tracer]:
        """The pace, and whether at that it would never reach the end."""
        inputs = self.system.inputs
        echoes = tnp.where(
            (steps <= pace.step + 1) & tnp.any(pace.leads == surface.lead), pace.echoes + 1, 0
        )
        is_judged = echoes == ECHOES
        is_endless = is_judged & ((t - pace.since) * inputs.maxiters < ECHOES * (inputs.t1 - t))
        echoes = tnp.where(is_judged, 0, echoes)
        leads = tnp.stack([surface.lead, pace.leads[0]])
        return Pace(steps, leads, echoes, tnp.where(echoes == 0, t, pace.since)), is_endless

    def _judged(
        self, vigil: Vigil, surface: Surface, steps: Tracer, jumps: Tracer, is_lost: Tracer
    ) -> tuple[Tracer, Tracer]:
        """How often each threshold has now proved to be a kink, and a status."""
        owner, code = self._owner(surface.lead), counter(status.SUCCESS)
        before = row(vigil.kinks, owner)
        if not self.moving:  # error control finds the value sooner than a cut for each element
            jumps = jumps & ~row(np.array(self.switches.sizes) > MANY, owner)
        count = tnp.where(jumps, -np.inf, before + (steps <= vigil.pace.step + 1))
        if self.moving:
            code = tnp.where(jumps & (before >= PATIENCE), status.LATE_JUMP, code)
        if self.moving or self.system.plan.adaptive:
            code = tnp.where(is_lost, status.CHATTERING + owner, code)
        else:  # fixed steps can chatter their way through
            count = tnp.where(is_lost, np.inf, count)
        return tnp.where(
            surface.is_crossed & (np.arange(self.count) == owner), count, vigil.kinks
        ), code
