"""What a method owes the loop: a state of its own, a step, an interpolant, perhaps step control."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.solvers.norms import Tolerance
from neuralode.tracing.tracer import Operand, Tracer

if TYPE_CHECKING:
    from neuralode.solvers.noise.diffusion import Diffusion

# Each is a tree of real arrays, whose structure, shapes and dtypes never change during a solve.
State = TypeVar("State")  # a method's
Recalled = TypeVar("Recalled")  # a step controller's

Keep = Callable[[Tracer], Tracer]
# The arrays that a field reads beside `u` and `t`, and the field that reads others in their place.
Opened = tuple[Sequence[Tracer], Callable[[Sequence[Tracer]], "VectorField"]]


class Pass(Enum):
    """What becomes of the steps of a loop."""

    ONCE = "they are taken once"
    FIRST = "they will be taken again from checkpoints, and must then come out the same"
    AGAIN = "they have been taken before"


class VectorField:
    """The right-hand side as a solver sees it: `f(u, t)`, on a real array and a float64 time.

    It is not `timed` if it is known to ignore `t`.
    """

    noise: "Diffusion | None" = None  # of a stochastic equation, whose drift this is
    replays = False  # whether `keep` gives back what the step kept before, whatever it is given
    span: Tracer | None = None  # of the solve, if a time that has a derivative may shift its steps

    def __init__(
        self,
        function: Callable[[Tracer, Tracer], Tracer],
        timed: bool = True,
        keep: Keep | None = None,
        stage: Callable[[Tracer, Tracer], Tracer] | None = None,
    ) -> None:
        self._function, self.timed, self._keep = function, timed, keep
        # `stage(u, t)` is `f(u, t)`, whose costly inner values derivatives need not recompute.
        self.stage = stage or function

    def __call__(self, u: Tracer, t: Tracer) -> Tracer:
        return self._function(u, t)

    def opened(self) -> Opened:
        """For an eager rule that calls `f`, which must take all that is traced as an argument."""
        return (), lambda _: self

    def keep(self, x: Tracer) -> Tracer:
        """`x`, of the shape of `u`, marked as an array that derivatives should not recompute."""
        return x if self._keep is None else self._keep(x)

    def jvp(self, u: Tracer, t: Tracer, du: Operand | None, dt: Operand | None = None) -> Tracer:
        """The derivative of `f(u, t)` in the direction `(du, dt)`."""
        with Tape(reverse=False) as tape:
            inputs = [x if d is None else tape.watch(x) for x, d in ((u, du), (t, dt))]
            slope = self(*inputs)
        return tape.push(inputs, [du, dt], slope)


@dataclass(frozen=True)
class Step(Generic[State]):
    """The result of one attempt."""

    u: Tracer
    state: State  # with which the next step starts, if this one is accepted
    error: Tracer | None = None  # the local error estimate, of the shape of `u`
    stages: Sequence[Tracer] = ()  # whatever `dense` needs
    change: Tracer | None = None  # what was added to the start to make `u`, before rounding
    evaluations: Tracer | None = None  # of f, if the method's `evaluations` cannot foretell them
    error_order: Tracer | None = None  # if it varies
    # Those among which `error` chose. For a derivative, another of them may be the largest.
    candidates: Sequence[Tracer] = ()

    def change_from(self, start: Tracer) -> Tracer:
        return self.u - start if self.change is None else self.change

    @property
    def estimate(self) -> Tracer:
        """`error`, for code that runs only if the method has an `error_order`."""
        if self.error is None:
            raise TypeError("A method with an error_order must return an error from each step.")
        return self.error


class Proposal(NamedTuple, Generic[Recalled]):
    """The length of the next attempt, in the precision of `u`, and what its controller recalls."""

    dt: Tracer
    memory: Recalled


class StepController(Protocol[Recalled]):
    """Judges attempts and proposes the next. Nothing that it computes is differentiated.

    The loop may take a shorter step than is proposed: for a stop, `dtmax` or a derivative's sake.
    """

    def first_step(
        self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, span: Tracer, within: Tolerance
    ) -> Tracer:
        """The first step, unless the user gives `dt`. It is counted as one evaluation of `f`."""

    def init(self, dt: Tracer) -> Recalled:
        """The memory before a first attempt of `dt`."""

    def level(self, within: Tolerance, u: Tracer, step: Step) -> Tracer:
        """At most 0 to accept the step from `u`, and NaN if its result is not finite."""

    def propose(
        self, last: Proposal[Recalled], step: Step, h: Tracer, level: Tracer, cut_short: Tracer
    ) -> Proposal[Recalled]:
        """After an attempt of `h`, which was `cut_short` if it ended on a stop."""


class Solver(Generic[State]):
    """A method. The loop carries its state from each accepted step to the next, unopened.

    Its methods are pure, and written in NumPy over tracers. Adjoints differentiate them
    mechanically, state included, so they may use calls, maps and rules but no bare loop or branch.
    Time only increases. `t` is float64; `h` is a weak float64, which takes the precision of the
    array that it multiplies. The repr, which shows its attributes, identifies the method in
    compiled programs.
    """

    order: int
    error_order: int | None = None  # the estimate shrinks as h ** (error_order + 1), if it has one
    degree: int  # how many coefficients `dense` returns
    evaluations: int  # of f in a step
    dense_evaluations = 0
    kept = 0  # how often `step` calls `f.keep`
    staged = 0  # how often it calls `f.stage`
    stability = float("inf")  # the largest h |λ| at which a decaying mode is not amplified
    # With none of its own it gets a PI controller, or fixed steps if it has no error estimate.
    controller: StepController | None = None
    # Whether the state only saves work, and `init` would give it again at the end of any step.
    one_step = False
    gives_change = False  # whether its steps have a `change`, which can be summed with care
    chooses = False  # whether it makes a choice for each step, such as its order
    methods: Sequence["Solver"] = ()  # those that take its steps in turn, if it is `Auto`
    place: int | None = None  # among those

    def at_work(self, u: Tracer, within: Tolerance, role: Pass) -> Self:
        """The method for one loop over steps: perhaps a copy with refs, which only save it work."""
        return self

    def held_to(self, within: Tolerance) -> Self:
        """The method at work, under other tolerances than it was given."""
        return self

    def choose(self, state: State, memory: Any) -> Tracer:
        """Its choice for the next step, an int32 above 0, given its controller's `memory`.

        The loop records it, so that a step that is taken again is the same step.
        """
        raise NotImplementedError

    def as_chosen(self, choice: Tracer | None) -> Self:
        """The method for one step."""
        return self

    def init(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer) -> State:
        """The state at the start of a solve, where `slope` is `f(u, t)`."""
        raise NotImplementedError

    def restart(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, state: State) -> State:
        """The state after a stop or a firing, where `u` or `f` may have jumped.

        Override it to keep a part of the last step's `state` that outlives a jump.
        """
        return self.init(f, u, slope, t)

    def step(self, f: VectorField, u: Tracer, state: State, t: Tracer, h: Tracer) -> Step[State]:
        """Advance by `h` from `u`. If the step is rejected, the next gets the same `state`."""
        raise NotImplementedError

    def dense(
        self, f: VectorField, u: Tracer, step: Step[State], t: Tracer, h: Tracer
    ) -> list[Tracer]:
        """The coefficients c of the interpolant u + c[0] s + c[1] s² + ... at time t + s h."""
        raise NotImplementedError

    def slope(self, f: VectorField, u: Tracer, state: State, t: Tracer) -> Tracer:
        """`f(u, t)`, which a method may be able to read from its state there."""
        return f(u, t)

    def __repr__(self) -> str:
        settings = [(name, x) for name, x in sorted(vars(self).items()) if x is not None]
        if not settings:
            return f"{type(self).__name__}()"
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in settings)})"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)


class FSALSolver(Solver[Tracer]):
    """A one-step method whose state is `f(u, t)`: its first stage is the same as the last."""

    one_step = True

    def init(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer) -> Tracer:
        return slope

    def slope(self, f: VectorField, u: Tracer, state: Tracer, t: Tracer) -> Tracer:
        return state
