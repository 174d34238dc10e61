"""A problem as the loop sees it: a `Plan`, which fixes the program, and the `Inputs` to run it on.

Time only increases here. A solve that may run backward is *mirrored*: its times are multiplied
by `sign`, which is undone whenever one of the user's functions is called.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.implicit import mass_of
from neuralode.solvers.noise.diffusion import NoiseForm
from neuralode.solvers.norms import Tolerance
from neuralode.solvers.switches.holding import (
    Switches,
)
from neuralode.tracing.ir import Graph
from neuralode.tracing.primitives.random import Key
from neuralode.tracing.tracer import Tracer

# The number, from 1, of the first operation in f that fails at (theta, u, t), or 0.
Culprit = Callable[[Sequence[Tracer], Tracer, Tracer], Tracer]


class Guard(NamedTuple):
    """Of a function that was traced only along the paths that it had taken."""

    graph: Graph  # whether (*theta, u, t) lie on one of them
    missed: Callable[..., None]  # is given those that do not


class UserFunction(Protocol):
    """One of the user's functions, with everything else that it reads made explicit in `theta`."""

    @property
    def timed(self) -> bool: ...

    @property
    def switches(self) -> Switches | None:
        """Its thresholds that are held. Their graph takes the first elements of its theta."""

    @property
    def hides_jumps(self) -> bool:
        """Whether it may have others, which cannot be."""

    @property
    def on_jump(self) -> Callable[[], None] | None:
        """If it runs eagerly: what to call on meeting one of those, to start again with it held."""

    @property
    def guard(self) -> Guard | None: ...

    @property
    def graph(self) -> Graph | None:
        """Of (*theta, u, t), without the `t` unless it is `timed`; `None` if it runs eagerly."""

    def __call__(self, theta: Sequence[Tracer], u: Tracer, t: Tracer, *extra: Tracer) -> Tracer: ...

    def held(self, graph: Graph, args: Sequence[Tracer], *modes: Tracer) -> Tracer:
        """Its value, by another form of its `graph`, which holds any switches in these `modes`."""

    def __hash__(self) -> int: ...


class Placed(NamedTuple):
    """A function, and its part of `Inputs.theta`."""

    function: UserFunction
    start: int
    stop: int


class Trigger(NamedTuple):
    """An event. It has a `condition`, or else `times`, which like `values` is a place in theta."""

    affect: Placed | None
    capacity: int  # how many firings are logged
    limited: bool = False  # whether a firing beyond those is a failure
    condition: Placed | None = None
    direction: int = 0
    terminal: int = 0  # the firing that ends the solve, counted from 1; 0 if none does
    times: int | None = None
    values: int | None = None

    def ends(self, earlier: Tracer) -> Tracer | bool:
        """Whether the firing after so many `earlier` ones ends the solve."""
        return earlier == self.terminal - 1 if self.terminal > 1 else bool(self.terminal)


class Noise(NamedTuple):
    g: Placed
    form: NoiseForm


class Delays(NamedTuple):
    """Places in theta."""

    lags: int
    slots: tuple[int, ...]  # those of f that stand for the past, and are filled at each call


class Plan(NamedTuple):
    solver: Solver
    rhs: Placed
    triggers: tuple[Trigger, ...]
    adaptive: bool
    compensated: bool  # whether the steps' changes are summed with their rounding made good
    notes_sizes: bool  # whether it looks for components that are lost in atol
    controls_tangents: bool  # whether derivatives have a say in the steps
    flattens_roots: bool = False  # see roots.py
    extends_roots: bool = False
    keeps_modes: bool = False  # for derivatives in times, since on a surface the slope is not f
    keeps_defects: bool = False  # for those too, since a stiff solution's velocity is not f
    start_moves: bool = False  # whether the first time has a derivative
    end_moves: bool = False  # likewise, the last
    saves_move: bool = False  # the save times
    schedule_moves: bool = False  # and those of any timed event
    culprit: Culprit | None = None  # None: nothing in f can fail
    names_stiffness: bool = False  # whether a stall is examined for it
    noise: Noise | None = None
    delays: Delays | None = None

    @property
    def terms(self) -> list[UserFunction]:
        """f, and any g."""
        return [self.rhs.function, *([self.noise.g.function] if self.noise else [])]

    @property
    def is_timed(self) -> bool:
        return any(x.timed for x in self.terms)

    @property
    def hides_jumps(self) -> bool:
        return any(x.hides_jumps for x in self.terms)

    @property
    def counts_crossings(self) -> bool:
        """Whether there are entries beside steps and events. Echoes count as crossings."""
        return self.has_crossings or self.delays is not None

    @property
    def has_crossings(self) -> bool:
        """Whether crossing a switch may change the state or a derivative, and so is a firing."""
        switches, mass = self.rhs.function.switches, mass_of(self.solver)
        constrained = mass is not None and mass.is_singular
        return bool(switches and (switches.on_state or switches.times_move or constrained))


class Schedule(NamedTuple):
    """The firings of all timed events in order, each with its event and its place in that."""

    times: Tracer
    events: Tracer
    places: Tracer


class Inputs(NamedTuple):
    """Lists of times are sorted and end with infinity. Only `u0` and `theta` have derivatives."""

    u0: Tracer
    theta: list[Tracer]
    t0: Tracer
    t1: Tracer
    saves: Tracer
    stops: Tracer | None
    schedule: Schedule | None
    sign: Tracer | None
    tolerance: Tolerance
    dt: Tracer | None
    dtmax: Tracer | None
    maxiters: Tracer
    key: Key | None = None  # of the Brownian path

    def users_time(self, t: Tracer) -> Tracer:
        """The solver's clock always runs forward, so for a backward span it is mirrored."""
        return t if self.sign is None else self.sign * t
