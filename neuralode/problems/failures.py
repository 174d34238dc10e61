"""`SolverError`, and what to tell the user about each way of failing."""

from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat, SupportsInt

from neuralode.solvers import status

STIFF_FROM = 10_000  # steps that the whole span would take, from which an explicit method crawls


class SolverError(RuntimeError):
    """A solve failed. `retcode` says how and `t` when, and `solution` holds what was reached."""

    def __init__(
        self, message: str, retcode: str | None = None, t: float | None = None, solution: Any = None
    ) -> None:
        super().__init__(message)
        self.retcode, self.t, self.solution = retcode, t, solution


_ADVICE = {
    status.DT_TOO_SMALL: "The step fell below what the time can resolve. The solution may blow up "
    "here. If f jumps here, add the time to tstops.",
    status.UNSTABLE: "The state or f became NaN or infinite. Check that the state stays where f is "
    "defined, and with fixed steps try a smaller dt. find_nan names the operation.",
    status.BAD_STATE: "u0 holds NaN or infinity.",
    status.BAD_SLOPE: "f returned NaN or infinity at the start, f(u0, p, t0). Check p, and look "
    "inside f with compile=False or find_nan.",
    status.INCONSISTENT: "The state does not satisfy the algebraic equations of the singular "
    "mass_matrix, or they do not determine it (the index is above 1). Solve them for a consistent "
    "u0; where they jump, add TimedEvent(times, lambda u, p, t: u), which solves them again.",
    status.ENDLESS_EVENT: "An event fires endlessly: its firings come closer together than time "
    "can resolve, as when a bouncing ball comes to rest. End the solve before that, with a "
    "terminal event, or let the affect move the state clear of the condition.",
    status.TOO_MANY_FIRINGS: "An event fired more often than its max_firings. Raise that.",
    status.LOST_CONDITION: "An event's condition became NaN on its way to zero, so there is no "
    "telling whether it fires. Write it so that it is defined on both sides of its zero, as "
    "u - level is, with no root or logarithm.",
    status.DRIFTED: "The state that was rebuilt backward has drifted from the forward one, so the "
    "gradient would be wrong. Use DiscreteAdjoint() or InterpolatingAdjoint(), or save more often.",
    status.MAX_ITERS: "It took maxiters steps. Raise maxiters, or loosen the tolerances.",
}


class Circumstances(NamedTuple):
    """What is known of a solve beforehand that bears on the advice."""

    explicit_adaptive: bool
    has_events: bool

    def advice(self, code: int, steps: int, progress: float) -> str:
        """`progress` is the part of the span that was covered."""
        if code == status.DT_TOO_SMALL and self.explicit_adaptive:
            return _ADVICE[code] + " If the problem is stiff, use Rodas5P()."
        if code != status.MAX_ITERS:
            return _ADVICE[code]
        text = f"It reached maxiters after {steps:,} steps and {progress:.2%} of the span."
        if self.explicit_adaptive and steps >= STIFF_FROM * progress:
            text += " With steps this short the problem looks stiff: use Rodas5P()."
        elif self.explicit_adaptive:
            text += " If the problem is stiff, use Rodas5P()."
        if self.has_events:
            text += " Firings count too, so an event may be firing endlessly."
        return text + " If it is only long, raise maxiters or loosen the tolerances."


@dataclass(frozen=True)
class GradientFailure:
    """Raises for a failure that only differentiating met."""

    sensealg: str

    def __call__(self, code: SupportsInt, t: SupportsFloat) -> None:
        retcode = status.RETCODES[int(code)]
        raise SolverError(
            f"Differentiating with {self.sensealg} failed at t = {float(t):.9g} ({retcode}). "
            + _ADVICE[int(code)],
            retcode,
            float(t),
        )
