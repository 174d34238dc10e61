"""`solve_ivp`: SciPy's arguments as those of `solve`."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from neuralode.compat.effects import Surroundings
from neuralode.compat.scipy_style import (
    NEAREST,
    WithArgs,
    as_p,
    as_sensealg,
    call_past_a_nan,
    contents,
    in_double,
    is_transformed,
    one_rtol,
    ours_or_scipys,
    solved_at,
)
from neuralode.compiler.modes import check_compile_option
from neuralode.errors import user_stacklevel
from neuralode.problems.definitions import Event, ODEProblem
from neuralode.problems.failures import may_warn
from neuralode.problems.solution import Solution
from neuralode.problems.times import InvalidValue
from neuralode.problems.values import as_times
from neuralode.solvers.interface import Solver
from neuralode.tracing.packing import export, on_device
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, holds_arrays, lift

Function = Callable[..., object]

FAR = 1e100  # the end of an infinite span
FIRST_OF_ENDLESS = 1e-6  # the first step on one, since the usual estimate may scale with the span
MOST_STEPS, MOST_OF_ENDLESS = 2**31, 10**6
_OUR_OPTIONS = "compile", "maxiters", "sensealg"
_ZERO_AT_START = InvalidValue(
    "A terminal event's function is zero at the start. SciPy counts that as a firing, which "
    "compiled code around solve_ivp cannot. Give the event a direction that leaves it out."
)


class IvpCall(NamedTuple):
    """The arguments of `solve_ivp`, as they were given."""

    fun: Function
    t_span: Any
    y0: object
    method: object
    t_eval: object
    dense_output: bool
    events: Function | Sequence[Function] | None
    vectorized: bool
    args: Iterable[object] | None

    @property
    def listed_events(self) -> Sequence[Function]:
        return (
            () if self.events is None else [self.events] if callable(self.events) else self.events
        )


def solve_ivp(
    fun: Function,
    t_span: Sequence[float],
    y0: ArrayLike,
    method: str | type | Solver = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: Function | Sequence[Function] | None = None,
    vectorized: bool = False,
    args: Iterable[object] | None = None,
    **options: Any,
) -> Any:
    """`scipy.integrate.solve_ivp`, compiled, and differentiable in `y0`, `args` and the times.

    `method` may also be one of our solvers, and `options` may hold `sensealg`, `maxiters` and
    `compile`, as for `solve`, or the default adjoint's `autojacvec`. A call that cannot be compiled
    is answered by SciPy, with a warning.
    """
    import scipy.integrate

    from neuralode.compat.checking import check_ivp

    ours = {name: options.pop(name) for name in _OUR_OPTIONS if name in options}
    if "autojacvec" in options and "sensealg" in ours:
        raise ValueError("Pass autojacvec to the sensealg, as in GaussAdjoint(autojacvec=...).")
    ours |= as_sensealg(options.pop("autojacvec", None))
    check_compile_option(compile := ours.pop("compile", "auto"))
    method = method() if isinstance(method, type) and issubclass(method, Solver) else method
    name = next((x for x in NEAREST if method is getattr(scipy.integrate, x)), method)
    call = IvpCall(fun, t_span, y0, name, t_eval, dense_output, events, vectorized, args)
    check_ivp(call, options)
    is_ours_alone = bool(ours) or compile != "auto" or isinstance(method, Solver)
    return ours_or_scipys(
        lambda around: _solve(call, options, around, compile=bool(around) or compile, **ours),
        None if is_ours_alone else lambda: scipy.integrate.solve_ivp(*call, **options),
        (t_span, y0, t_eval, args),
        (fun, events, args),
    )


def _solver(method: object, options: dict[str, object]) -> Solver:
    if isinstance(method, Solver):
        return method
    if not isinstance(method, str):
        raise ValueError(f"Only SciPy can run {method!r}. Use one of {', '.join(NEAREST)}.")
    if method == "LSODA" and options.get("min_step"):
        raise ValueError("Our solvers have no min_step. Leave it out.")
    return NEAREST[method]()


def _solve(call: IvpCall, options: dict[str, Any], around: Surroundings | None, **ours: Any) -> Any:
    from neuralode.compat.results import Firings, ivp_result, standing_result

    solver, args = _solver(call.method, options), () if call.args is None else tuple(call.args)
    t0, t1 = (as_times(t if holds_arrays([t]) else float(t), "t_span") for t in call.t_span)
    times = None if call.t_eval is None else as_times(call.t_eval, "t_eval")
    y0, end, first_step = in_double(call.y0), contents(t1), options.get("first_step")
    is_endless = end is not None and bool(np.isinf(end))
    if not y0.size and not call.listed_events:
        return standing_result(call, (t0, t1), y0, times, None)
    if is_endless:
        t1 = as_times(FAR if end == np.inf else -FAR, "t_span")
        first_step = FIRST_OF_ENDLESS * (1 + abs(t0)) if first_step is None else first_step
    f = WithArgs(call.fun, args, takes_columns=call.vectorized, surroundings=around)
    problem = ODEProblem(f, y0, (t0, t1), as_p(args))
    events = [_event(WithArgs(g, args, surroundings=around)) for g in call.listed_events]
    at_start = [_fires_at_start(problem, event) for event in events]
    for k, (event, fires) in enumerate(zip(events, at_start)):
        if fires is True and event.terminal == 1:
            return standing_result(call, (t0, t0), y0, times, [*at_start[:k], True])
        if fires is True and event.terminal:
            events[k] = Event(
                event.condition, direction=event.direction, terminal=event.terminal - 1
            )
    if t0.is_constant and t1.is_constant and contents(t0) == contents(t1):
        return standing_result(call, (t0, t1), y0, times, None)
    ours.setdefault("maxiters", MOST_OF_ENDLESS if is_endless else MOST_STEPS)
    ours |= {"rtol": one_rtol(options.get("rtol", 1e-3)), "atol": options.get("atol", 1e-6)}
    ours |= {"dt": first_step, "dtmax": options.get("max_step"), "events": events}
    solution = solved_at(problem, solver, times, **ours)

    def every_step() -> Solution:
        return solution if times is None else solved_at(problem, solver, None, **ours)

    if around:
        call_past_a_nan(problem, solution, every_step)
    dense = every_step() if call.dense_output else solution
    firings = [Firings(int(x.terminal), fires) for x, fires in zip(events, at_start)]
    result = ivp_result(call, problem, solver, times, solution, dense, firings, is_endless)
    if is_transformed((call.t_span, call.y0, call.t_eval, args)) and may_warn():
        report(result.status < 0, _warn_of_failure, solution.t_final)
    return result


def _warn_of_failure(t: SupportsFloat) -> None:
    """What leaves a transform is seldom the whole result, so nobody may see its `status`."""
    warnings.warn(
        f"solve_ivp failed at t = {float(t):.9g}. Its y ends there, or is NaN from there on, and "
        "a derivative of that end means nothing. The solution may blow up, or fun be undefined: "
        "call it with plain arrays, and read the result's message.",
        RuntimeWarning,
        stacklevel=user_stacklevel(),
    )


def _event(g: WithArgs) -> Event:
    direction, terminal = getattr(g.func, "direction", 0), getattr(g.func, "terminal", None)
    return Event(g, direction=int(np.sign(direction)), terminal=int(terminal or 0))


def _fires_at_start(problem: ODEProblem, event: Event) -> bool | None:
    """To SciPy, a condition that leaves zero crosses it. `None` if that depends on staged values.

    The way in which it leaves is that of a short step of Heun's method.
    """
    (t0, t1), y0, p = problem.tspan, problem.u0, problem.p

    def at(function: Function, y: Tracer, t: Tracer) -> Tracer:
        y, t = export((y.copy(), Tracer(t.value, weak=True)), on_device(y.parts))
        return lift(function(y, p, t), weak=False)

    fires = (at(event.condition, y0, t0) == 0).all()
    if event.direction and contents(fires) != np.False_:
        slope = at(problem.f, y0, t0)
        size, speed = np.max(abs(y0)), np.max(abs(slope))
        scale = np.where((size > 0) & (speed > 0), size / np.maximum(speed, 1e-300), 1.0)
        h = 1e-4 * np.sign(t1 - t0) * np.minimum(scale, abs(t1 - t0))
        y = y0 + h / 2 * (slope + at(problem.f, y0 + h * slope, t0 + h))
        fires = fires & (event.direction * at(event.condition, y, t0 + h) > 0).all()
    if (known := contents(fires)) is not None:
        return bool(known)
    if not event.terminal:
        return None
    report(fires, _ZERO_AT_START)
    return False
