"""`SolverError`, and what to tell the user about each way of failing or of being in doubt."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, SupportsFloat, SupportsInt

import numpy as np

from neuralode.autodiff.alarms import arm, order_of_derivative
from neuralode.autodiff.transforms import stop_gradient
from neuralode.errors import user_stacklevel
from neuralode.problems.times import require
from neuralode.problems.values import settled
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Outcome
from neuralode.solvers.integrate.plan import Plan
from neuralode.solvers.integrate.system import System
from neuralode.solvers.sensitivity.tightening import own_rate, velocity_rtol
from neuralode.solvers.stiff.defects import stiffness
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

MANY_SINGLE_STEPS = 2**13  # whose roundings can add up to 5e-4 of a float32 state
MOST_ROUNDING, MOST_ERROR = 0.01, 1e-3  # in a stiff solve, once multiplied by its stiffness
OUTRUNS = 10.0

_nested = ContextVar("nested", default=False)


class SolverError(RuntimeError):
    """A solve failed. `retcode` says how and `t` when, and `solution` holds what was reached."""

    def __init__(
        self, message: str, retcode: str | None = None, t: float | None = None, solution: Any = None
    ) -> None:
        super().__init__(message)
        self.retcode, self.t, self.solution = retcode, t, solution


_ADVICE = {
    status.DT_TOO_SMALL: "The step fell below what the time can resolve. The solution may blow up "
    "here, or a small component may have gone negative within atol: then lower that. If f jumps "
    "here, add the time to tstops. Far from t = 0, times are coarse: count them from the start, "
    "or use Rodas5P(), which needs the fewest short steps.",
    status.UNSTABLE: "The state or f became NaN or infinite. Check that the state stays where f is "
    "defined, and with fixed steps try a smaller dt. find_nan names the operation.",
    status.BAD_STATE: "u0 holds NaN or infinity.",
    status.BAD_SLOPE: "f returned NaN or infinity at the start, f(u0, p, t0). Check p, and look "
    "inside f with compile=False or find_nan. In float32, SI units may pass its range.",
    status.INCONSISTENT: "The state does not satisfy the algebraic equations of the singular "
    "mass_matrix, or they do not determine it (the index is above 1), or their slope is infinite "
    "there, as that of a root is at zero. initialize=True solves them at the start, "
    "from a u0 that is near enough; where they jump, add "
    "TimedEvent(times, lambda u, p, t: u), which solves them again.",
    status.ENDLESS_EVENT: "An event fires endlessly: its firings come closer together than time "
    "can resolve, as when a bouncing ball comes to rest. End the solve before that, with a "
    "terminal event, or let the affect move the state clear of the condition.",
    status.TOO_MANY_FIRINGS: "An event fired more often than its max_firings. Raise that.",
    status.LOST_CONDITION: "An event's condition became NaN on its way to zero, so there is no "
    "telling whether it fires. Write it so that it is defined on both sides of its zero, as "
    "u - level is, with no root or logarithm.",
    status.DRIFTED: "The state that was rebuilt backward has drifted from the forward one, so the "
    "gradient would be wrong. Use DiscreteAdjoint() or InterpolatingAdjoint(), or save more often. "
    "If the equation is reversible, a tighter rtol and atol may do.",
    status.LATE_JUMP: "A switch in f that had long been a mere kink has begun to jump, so the "
    "derivative may have missed some of its jumps. Write the kink with np.maximum or np.minimum, "
    "and the jump as a comparison of its own.",
    status.CHATTERING: "The solution chatters: f switches back and forth without end. It can slide "
    "along one switching surface, but not along two at once, nor spiral onto one, nor with lags, "
    "a mass_matrix or a coupling that a stiff method's sparse Jacobian lacks. Smooth the switch, "
    "as with np.tanh(x / width), or give it hysteresis with events.",
    status.MAX_ITERS: "It took maxiters steps. Raise maxiters, or loosen the tolerances.",
}
_STIFF = (
    "A fast mode of f holds the steps this short, so the problem looks stiff: use Rodas5P(), or "
    "BDF() if it is large, or Auto(), which changes method as the stiffness comes and goes."
)


def _advice(code: int) -> str:
    return _STIFF if code >= status.STIFF else _ADVICE[int(status.cause(np.array(code)))]


def advice_for(code: int, steps: int, progress: float, has_events: bool) -> str:
    """For a solve that has covered this part, `progress`, of its span."""
    if status.cause(np.array(code)) != status.MAX_ITERS:
        return _advice(code)
    text = f"It reached maxiters after {steps:,} steps and {progress:.2%} of the span."
    if code >= status.STIFF:
        return f"{text} {_STIFF}"
    if has_events:
        text += " Firings count too, so an event may be firing endlessly."
    return text + " If it is only long, raise maxiters or loosen the tolerances."


@dataclass(frozen=True)
class GradientFailure:
    """Raises for a failure that only differentiating met."""

    sensealg: str

    def __call__(self, code: SupportsInt, t: SupportsFloat) -> None:
        retcode = status.RETCODES[int(status.cause(np.array(int(code))))]
        raise SolverError(
            f"Differentiating with {self.sensealg} failed at t = {float(t):.12g} ({retcode}). "
            + _advice(int(code)),
            retcode,
            float(t),
        )


@contextmanager
def inside_a_solve() -> Iterator[None]:
    """While one of a solve's functions is traced, which will stand in its loop."""
    token = _nested.set(True)
    try:
        yield
    finally:
        _nested.reset(token)


def is_inside_a_solve() -> bool:
    return _nested.get()


def may_warn() -> bool:
    """A solve inside another is also run at trial states, where doubts mean nothing."""
    return not is_inside_a_solve()


@dataclass(frozen=True)
class BadDerivative:
    """Raises, or without `throw` warns. Like the two that follow, it can stand in a graph."""

    throw: bool

    def __call__(self) -> None:
        text = (
            "A derivative through a solve is NaN or infinite, although the value is finite. The "
            "usual cause is a root, a power or a logarithm of zero, in f or in the loss: write "
            "np.sqrt(x + 1e-12), or start away from zero. print(neuralode.find_nan(loss, p)) names "
            "the operation and the line. A third derivative in a time fails in this way too, as "
            "may float32 with very large or small numbers."
        )
        if self.throw:
            raise SolverError(text, status.RETCODES[status.UNSTABLE])
        warnings.warn(text, stacklevel=user_stacklevel())


@dataclass(frozen=True)
class UnheldJump:
    """Raises where the derivative is known to be wrong, and warns where it may be."""

    is_opaque: bool

    def __call__(self, t: SupportsFloat, by_state: SupportsInt) -> None:
        text = (
            f"f jumps at t = {float(t):.2g}, by a switch that cannot be held: it is in code that "
            "cannot be traced, in a scan or a while_loop, or in a table far larger than the state. "
            "If that time depends on what is differentiated, the derivative misses its share. "
            "Choose with `if` or np.where in plain NumPy outside such loops, use an Event, or "
            "smooth the jump. A fixed time can go in tstops."
        )
        if int(by_state) and not self.is_opaque:
            raise ValueError(text)
        warnings.warn(text, stacklevel=user_stacklevel())


@dataclass(frozen=True)
class JumpUnderNoise:
    """Like `UnheldJump`, for a stochastic equation."""

    def __call__(self, t: SupportsFloat, by_state: SupportsInt) -> None:
        start, remedy = (
            f"f or g jumps at t = {float(t):.2g}",
            "Smooth it, as with np.tanh(x / width).",
        )
        if int(by_state):
            raise ValueError(
                f"{start}, where the state crosses a threshold. A noisy path does that without "
                f"end, and a derivative along the path would miss the jump's share. {remedy}"
            )
        text = f"{start}. If that time is being fitted, the derivative misses its share. {remedy}"
        warnings.warn(text, stacklevel=user_stacklevel())


@dataclass(frozen=True)
class _LostInAtol:
    def __call__(self, size: SupportsFloat) -> None:
        # Only the order is given, so that a fit does not warn anew at each of its points.
        order = round(math.log10(float(size)))
        warnings.warn(
            f"A component of the state stays near 1e{order}, for a time or throughout. That is too "
            "small for the default atol to control its error, so the solution may be far off. Pass "
            f"atol=1e{order - 6} or less, or rescale the state. Any atol that you pass is trusted.",
            stacklevel=user_stacklevel(),
        )


@dataclass(frozen=True)
class _LostInRounding:
    def __call__(self) -> None:
        warnings.warn(
            f"This solve took over {MANY_SINGLE_STEPS:,} steps in float32. Each rounds the state, "
            "so a component that changes slowly may be off by more than the tolerance. Make u0 "
            "float64.",
            stacklevel=user_stacklevel(),
        )


@dataclass(frozen=True)
class _LostInStiffness:
    is_second: bool

    def __call__(self) -> None:
        which, what, remedy = "A", "rounding", "Make u0 float64."
        if self.is_second:
            which, what = "A second", "the solve's error"
            remedy = "Tighten rtol and atol until it settles, or take differences of the gradient."
        warnings.warn(
            f"{which} derivative in a time, such as an event's, a switch's or a save's, may be far "
            f"off: this problem is stiff, and its fastest rate multiplies {what}. {remedy}",
            stacklevel=user_stacklevel(),
        )


@np.errstate(all="ignore")
def _stiffness_faced(system: System, u: Tracer, t: Tracer) -> Tracer:
    """An explicit method is not known to face a fast mode, so it must outrun the state."""
    found = stiffness(system, u, t)
    if system.is_stiff:
        return found
    system, (u, t) = system.frozen(), stop_gradient((u, t))
    own = own_rate(system.inputs.tolerance, abs(u), system.field_near(t, 1)(u, t))
    return tnp.where(
        found > OUTRUNS * (own * (system.inputs.t1 - system.inputs.t0) + 1), found, 0.0
    )


def doubt_stiff_times(system: System, outcome: Outcome) -> None:
    """Warn, for a solve in which some time has a derivative."""
    order, (u0, _, t0, *_) = order_of_derivative(), system.inputs
    has_tolerance = system.is_stiff or system.plan.adaptive
    # Fixed explicit steps can follow so fast a mode only if they are many.
    in_single = order > 0 and u0.dtype == np.float32 and (has_tolerance or system.plan.compensated)
    is_second = order > 1 and has_tolerance
    if not (in_single or is_second) or system.graph is None or not may_warn():
        return
    ends = (u0, t0), (outcome.u, outcome.t)
    most = tnp.maximum(*(_stiffness_faced(system, u, t) for u, t in ends))
    if in_single:
        rounding = most * float(np.finfo(np.float32).eps)
        require(settled(rounding <= MOST_ROUNDING), _LostInStiffness(False))
    if is_second:
        rtol = tnp.max(system.inputs.tolerance.rtol)
        error = most * (rtol if system.is_stiff else velocity_rtol(rtol, most, u0))
        require(settled(error <= MOST_ERROR), _LostInStiffness(True))


def guard_derivatives(throw: bool) -> None:
    """Have each transform around a solve complain of a derivative that is not finite."""
    if may_warn():
        arm(BadDerivative(throw), overrules=throw)


def voice_doubts(plan: Plan, outcome: Outcome, default_atol: bool) -> None:
    """Warn of what may have spoilt a solve that succeeded."""
    if default_atol and outcome.unresolved is not None:
        size = settled(outcome.unresolved)
        require(size == 0, _LostInAtol(), size)
    if outcome.u.dtype == np.float32 and not plan.compensated and may_warn():
        steps, code = settled(outcome.naccept), settled(outcome.status)
        require((steps <= MANY_SINGLE_STEPS) | (code > status.TERMINATED), _LostInRounding())
