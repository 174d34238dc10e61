"""Events under a stiff method, where a condition near zero may be on either side by mistake.

After a firing, fast modes and algebraic equations undo the error of the interpolated state. That
move may cross a zero, either way, and must neither fire an event again nor lose one.
"""

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.events import Arrival, Bracket, Events, RootState
from neuralode.solvers.integrate.system import Stretch
from neuralode.solvers.stiff.defects import setbacks
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

MARGIN = 4.0  # on the change in a condition that the state's error can make
UNCHANGED = 1e-6  # of a heading


class StiffEvents(Events):
    def _after_firing(
        self, old: RootState, stretch: Stretch, u: Tracer, t: Tracer, dt: Tracer, before: Arrival
    ) -> RootState:
        u, t, dt, before = stop_gradient((u, t, dt, before))
        values, earlier = self._values(u, t), self._values(before.u, t)
        moves = setbacks(self.system, before, t)
        blur = MARGIN * sum(abs(self._values(before.u + x, t) - earlier) for x in moves)
        blur = tnp.where(blur < np.inf, blur, 0.0)
        # The affect may have made the defect void, so there is no telling where the two disagree.
        raw, mended = (self._heading(stretch, u, t, dt, x) for x in (None, before.defect))
        heading = tnp.where(raw * mended > 0, tnp.sign(raw), 0.0)
        # One that has just crossed, and that the affect has turned, takes the side that it heads
        # for. One that the affect has left alone keeps its own.
        is_own, is_near = old.last == t, abs(values) <= old.fuzz + blur
        turn = abs(raw - self._heading(before.stretch, before.u, t, dt))
        is_turned = is_own & (turn > UNCHANGED * abs(raw))
        stays = (abs(values - earlier) <= blur) & (old.side == old.side) & ~is_turned
        takes_heading = (is_own & is_near) | (values == 0)
        side = tnp.where(stays, old.side, tnp.where(takes_heading, heading, tnp.sign(values)))
        may_leave = is_own | ~old.armed | (old.side * heading >= 0)
        is_blurred = tnp.where(stays, is_near & may_leave, takes_heading)
        return old._replace(
            side=tnp.where(values == values, side, np.nan),
            armed=~is_blurred & (values == values),
            fuzz=tnp.where(is_blurred, old.fuzz + blur, 0.0),
        )

    def _seen(self, root_state: RootState, values: Tracer) -> Tracer:
        return tnp.where(~root_state.armed & (abs(values) <= root_state.fuzz), 0.0, values)

    def _may_not_return(self, root_state: RootState) -> Tracer:
        """A fast unknown can overshoot and return within the tolerance, but not twice in a row."""
        return root_state.returned

    def _concluded(self, bracket: Bracket, end: Tracer) -> tuple[RootState, Tracer, Tracer]:
        (new, time, code), old = super()._concluded(bracket, end), bracket.root_state
        is_beyond = old.has_changed_side(bracket.above)
        new = new._replace(
            side=tnp.where(bracket.found & is_beyond, -old.side, old.side),
            fuzz=tnp.where(new.crossed | old.armed, new.fuzz, old.fuzz),
            returned=~old.armed & (old.returned | new.crossed),
        )
        return new, time, code
