"""A `Solution` in the form of `solve_ivp`'s result."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.integrate import OdeSolution, OdeSolver
from scipy.optimize import OptimizeResult

from neuralode.compat.ragged import Ragged
from neuralode.compat.scipy_style import contents, factorisations
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.dense_solutions import DenseSolution
from neuralode.problems.solution import Solution
from neuralode.problems.times import InvalidValue
from neuralode.problems.values import as_times
from neuralode.solvers import status
from neuralode.solvers.interface import Solver
from neuralode.tracing import tnp
from neuralode.tracing.packing import export, on_device
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current

if TYPE_CHECKING:
    from neuralode.compat.ivp import IvpCall

# Programs compare `message` with these, so they are SciPy's to the letter.
FINISHED = "The solver successfully reached the end of the integration interval."
TERMINATED = "A termination event occurred."
_PAST_THE_END = InvalidValue(
    "sol is asked for t = {}, but the solve ended at {}. Where it is differentiated or compiled, "
    "it does not extrapolate."
)


class Firings(NamedTuple):
    """What is known of an event's before the solve."""

    terminal: int  # the one that ends the solve, or 0
    at_start: bool | None  # whether SciPy counts one there; `None` if that is not known


class ContinuousSolution(OdeSolution):
    """The result's `sol`. Without `steps`, the state is always `y0`."""

    def __init__(self, steps: DenseSolution | None, span: Sequence[Tracer], y0: Tracer) -> None:
        self._steps, self._span, self._y0 = steps, span, y0

    def __call__(self, t: object) -> Any:
        times, steps = as_times(t, "t"), self._steps
        if times.ndim > 1:
            raise ValueError(f"`t` must be a number or a list, but has shape {times.shape}.")
        flat = times.reshape(-1)
        rows: Any
        if steps is None:
            rows = export(self._y0 + np.zeros((times.size, 1)), on_device(self._y0.parts))
        elif steps.is_plain and times.is_constant:
            rows = steps.steps.extended(np.asarray(contents(flat)))
        else:
            t0, end = self._span
            beyond = np.sign(end - t0) * (flat - end) > 1e-12 * abs(end)
            report(beyond.any(), _PAST_THE_END, flat[beyond.argmax()], end)
            rows = steps.at(flat)
        return rows.T if times.ndim else rows[0]

    @cached_property
    def ts(self) -> np.ndarray:
        if self._steps is None:
            return np.array([contents(t) for t in self._span])
        steps = self._steps.steps
        return np.asarray(steps.span.mirrored(np.unique(steps.times[0])))

    t_min = property(lambda self: self.ts.min())
    t_max = property(lambda self: self.ts.max())
    ascending = property(lambda self: bool(self.ts[-1] >= self.ts[0]))
    n_segments = property(lambda self: len(self.ts) - 1)
    interpolants = property(lambda self: [self] * self.n_segments)


def _result(call: "IvpCall", gpu: bool, sol: ContinuousSolution, **fields: Any) -> OptimizeResult:
    if call.events is None:
        fields |= {"t_events": None, "y_events": None}
    fields = export(fields, gpu)
    if call.t_eval is not None and type(fields["t"]) is not Ragged and not len(fields["t"]):
        fields |= {"t": [], "y": []}
    return OptimizeResult(
        fields, sol=sol if call.dense_output else None, success=fields["status"] >= 0
    )


def standing_result(
    call: "IvpCall", span: Sequence[Tracer], y0: Tracer, times: Tracer | None, fired: Any
) -> OptimizeResult:
    """Of a call that takes no step. If an event ends it, it is the last of those that `fired`."""
    t = tnp.stack(span) if times is None else times
    if times is not None and fired:
        t = times[: int(np.sum(times[:1] == span[0]))]
    flags = [bool(fired and k < len(fired) and fired[k]) for k in range(len(call.listed_events))]
    return _result(
        *(call, on_device(y0.parts), ContinuousSolution(None, span, y0)),
        t=t,
        y=y0[:, None] + np.zeros(len(t)),
        t_events=[span[0][None] if x else np.zeros(0) for x in flags],
        y_events=[y0[None] if x else np.zeros(0) for x in flags],
        nfev=0,
        njev=0,
        nlu=0,
        status=int(bool(fired)),
        message=TERMINATED if fired else FINISHED,
    )


def ivp_result(
    call: "IvpCall",
    problem: ODEProblem,
    solver: Solver,
    times: Tracer | None,
    solution: Solution,
    dense: Solution,
    firings: Sequence[Firings],
    is_endless: bool,
) -> OptimizeResult:
    """`solution` has rows at any `times`, and `dense` every step if those were asked for."""
    fields = _staged if current().staging else _known
    has_steps = contents(dense.stats.naccept) != 0
    span = problem.tspan[0], lift(dense.t_final)
    njev, nlu = factorisations(solver, solution)
    return _result(
        call,
        on_device(lift(solution.u_final).parts),
        ContinuousSolution(dense._steps if has_steps else None, span, problem.u0),
        **fields(problem, times, solution, firings),
        nfev=solution.stats.nf,
        njev=njev,
        nlu=nlu,
        **_ending(solution, is_endless),
    )


def _ending(solution: Solution, is_endless: bool) -> dict[str, object]:
    code = contents(solution._status)
    if code is None:
        code = solution._status
        failed = status.failed(code) | (is_endless & (code == status.SUCCESS))
        return {"status": tnp.where(failed, -1, code), "message": "In compiled code, read status."}
    if code == status.TERMINATED:
        return {"status": 1, "message": TERMINATED}
    if code == status.SUCCESS and not is_endless:
        return {"status": 0, "message": FINISHED}
    if code == status.SUCCESS:
        return {"status": -1, "message": "The span is infinite, and no terminal event ended it."}
    if code == status.MAX_ITERS:
        steps = solution.stats.naccept + solution.stats.nreject
        return {"status": -1, "message": f"No end after {steps:,} steps. Pass a larger maxiters."}
    return {"status": -1, "message": OdeSolver.TOO_SMALL_STEP}


def _known(
    problem: ODEProblem, times: Tracer | None, solution: Solution, firings: Sequence[Firings]
) -> dict[str, object]:
    """The rows that were reached, and the firings."""
    t0, y0 = problem.tspan[0], problem.u0
    t, u = lift(solution.t, weak=False), lift(solution.u, weak=False)
    kept = np.flatnonzero(np.asarray(contents(solution.valid)))
    if times is not None:
        kept = kept[: len(times)]
    elif len(kept):  # a firing has two rows
        kept = kept[np.r_[True, np.diff(np.asarray(contents(t))[kept]) != 0]]
    else:
        t, u, kept = t0[None], y0[None], np.zeros(1, int)

    def listed(first: Tracer, later: object, event: Firings) -> Tracer | np.ndarray:
        found = lift(later, weak=False)
        found = tnp.concatenate([first[None], found]) if event.at_start else found
        return found if len(found) else np.zeros(0)

    return {
        "t": t[kept],
        "y": u[kept].T,
        "t_events": list(map(partial(listed, t0), solution.event_times, firings)),
        "y_events": list(map(partial(listed, y0), solution.event_states, firings)),
    }


def _not_fired() -> None:
    raise IndexError("A firing is read from t_events or y_events, but the event fired less often.")


def _staged(
    problem: ODEProblem, times: Tracer | None, solution: Solution, firings: Sequence[Firings]
) -> dict[str, object]:
    """The same while the solve is being compiled, as far as their shapes are fixed."""
    if times is None:
        t_ends, y_ends = (
            {0: problem.tspan[0], -1: solution.t_final},
            {0: problem.u0, -1: solution.u_final},
        )
    else:
        t_ends, y_ends = {}, {}
    t, y = Ragged("t", t_ends.get), Ragged("y", y_ends.get, 2, 1)
    if times is not None and not any(event.terminal for event in firings):
        t, y = solution.t, solution.u.T

    def firing(field: str, event: int, k: int) -> Tracer | None:
        log, (count, at_start) = solution._logs[event], firings[event]
        if log is None or at_start is not False or not (0 <= k < count or k == -count == -1):
            return None
        report(np.isnan(log.times[k]), _not_fired)
        return getattr(log, field)[k]

    events = range(len(firings))
    return {
        "t": t,
        "y": y,
        "t_events": [Ragged("t_events", partial(firing, "times", k)) for k in events],
        "y_events": [Ragged("y_events", partial(firing, "states", k), 2) for k in events],
    }
