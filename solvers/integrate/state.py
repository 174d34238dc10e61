"""What the loop carries from turn to turn.

Whatever a problem does not use (stops, events, switches, step control) is `None`, and adds nothing
to the program.
"""

from typing import NamedTuple

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.events import Agenda, RootState
from neuralode.solvers.integrate.plan import Inputs
from neuralode.solvers.integrate.system import Stretch
from neuralode.solvers.interface import Proposal
from neuralode.solvers.noise.brownian import Walk
from neuralode.solvers.norms import Tolerance
from neuralode.solvers.sensitivity.tangent_control import TangentState
from neuralode.solvers.sensitivity.tightening import Spurt
from neuralode.solvers.switches.crossing import Vigil
from neuralode.solvers.switches.sentry import Sighting
from neuralode.solvers.switches.timed import Horizon
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.trees import Tree


class Cut(NamedTuple):
    """Where the search for events and switches ends a step."""

    t: Tracer
    u: Tracer
    root_state: RootState | None
    vigil: Vigil | None
    status: Tracer

    @property
    def is_due(self) -> Tracer:
        """Whether a firing or a crossing follows."""
        fires = tnp.any(self.root_state.crossed) if self.root_state else lift(False)
        return fires | self.vigil.is_due if self.vigil else fires


class LoopState(NamedTuple):
    t: Tracer
    u: Tracer
    solver_state: Tree
    status: Tracer
    naccept: Tracer
    turns: Tracer  # attempts and firings
    save: Tracer  # the next save time
    proposal: Proposal | None
    stretch: Stretch
    fresh: Tracer | None
    more_evaluations: Tracer | None  # those of restarts and of interpolants
    agenda: Agenda | None
    tangent: TangentState | None
    horizon: Horizon | None
    vigil: Vigil | None
    crossings: Tracer | None  # those that have entries
    jumped: Sighting | None  # the sentry's first
    owed: Tracer | None  # to `u`, by rounding
    peak: Tracer | None  # the largest size of each component so far
    walk: Walk | None  # along the Brownian path
    spurt: Spurt | None
    defect: Tracer | None  # at the end of the last step, if a firing or a stop was there

    @property
    def number(self) -> Tracer:
        """That of the next entry."""
        steps = self.naccept if self.crossings is None else self.naccept + self.crossings
        return sum(self.agenda.counts, steps) if self.agenda else steps

    @property
    def attempts(self) -> Tracer:
        return self.turns - sum(self.agenda.counts) if self.agenda else self.turns

    def dt(self, inputs: Inputs) -> Tracer:
        """The length of the next step, unless a stop or a switch comes first."""
        dt = stop_gradient(self.proposal.dt) if self.proposal else inputs.dt
        if dt is None:
            raise ValueError("Fixed steps need dt.")
        return dt if inputs.dtmax is None else tnp.minimum(dt, inputs.dtmax)

    def tolerance(self, inputs: Inputs) -> Tolerance:
        return self.spurt.tightened(inputs.tolerance) if self.spurt else inputs.tolerance

    def counted(self, evaluations: Operand) -> "LoopState":
        so_far = self.more_evaluations
        return self._replace(more_evaluations=None if so_far is None else so_far + evaluations)
