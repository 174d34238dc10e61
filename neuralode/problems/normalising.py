"""Checking what `solve` is given, and putting it in the one form that all later code sees."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from neuralode.adjoints.base import Sensealg, chosen
from neuralode.adjoints.discrete import DiscreteAdjoint
from neuralode.errors import TraceError
from neuralode.problems.definitions import (
    DDEProblem,
    Event,
    ODEProblem,
    Problem,
    SDEProblem,
    TimedEvent,
)
from neuralode.problems.kinds.delayed import Delayed, first_state
from neuralode.problems.kinds.stochastic import Seed, Stochastic
from neuralode.problems.times import (
    EventTimes,
    InvalidValue,
    Saves,
    TimeSpan,
    is_single,
    require,
    stop_times,
)
from neuralode.problems.tree_states import StateTree, as_vector_or_array
from neuralode.problems.values import (
    Settled,
    any_on_gpu,
    as_parameters,
    as_times,
    in_precision,
    is_known,
    is_watched,
    numbers,
    settled,
)
from neuralode.solvers.integrate.step_control import can_adapt
from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.tsit5 import Tsit5
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import trees
from neuralode.tracing.ir import FLOAT32, FLOAT64
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current

DEFAULT_TOLERANCES: dict[np.dtype, tuple[float, float]] = {
    FLOAT64: (1e-6, 1e-8),
    FLOAT32: (1e-4, 1e-6),
}
_OUR_SOLVERS = {"RK45": "DP5", "dopri5": "DP5", "RK23": "BS3", "bosh3": "BS3", "DOP853": "Vern7"}
_OUR_SOLVERS |= {"Radau": "Rodas5P", "BDF": "BDF", "LSODA": "Auto"}


class Options(NamedTuple):
    """The arguments of `solve`. Those of type `object` wait for `normalise`."""

    solver: Solver
    adaptive: bool
    maxiters: int
    events: tuple[Event | TimedEvent, ...]
    sensealg: Sensealg
    throw: bool
    resolves_kinks: bool
    initialises: bool
    saveat: object
    tstops: object
    rtol: object
    atol: object
    dt: object
    dtmax: object
    seed: Seed | None = None
    picks_method: bool = False  # whether `solver` only stands in, until g has been looked at


class NormalisedTimedEvent(NamedTuple):
    affect: Callable[..., object]
    times: Tracer  # a vector, which holds NaN if the event has no times
    values: Tracer | None  # a row for each time
    single: bool  # whether the times were given in single precision


class NormalisedProblem(NamedTuple):
    """One initial value problem with its options, checked and in the state's precision."""

    f: Callable[..., object]
    u0: Tracer
    p: trees.Tree
    span: TimeSpan
    events: tuple[Event | NormalisedTimedEvent, ...]
    tstops: Settled
    solver: Solver
    sensealg: Sensealg
    adaptive: bool
    dt: Tracer | None
    dtmax: Tracer | None
    tolerance: Tolerance
    default_atol: bool
    maxiters: int
    throw: bool
    resolves_kinks: bool
    initialises: bool  # whether a DAE's algebraic unknowns are solved for at the start
    tree: StateTree | None  # if `u0` is the vector that stands for one
    member: bool  # of an ensemble
    fixed_shapes: bool  # whether the shapes of the results must be known before it is solved
    # Those of "tspan" and "saveat" that have derivatives although they do not show it, being rows
    # of an ensemble's.
    moving: Sequence[str]
    given_on_gpu: bool  # whether p or any of the times is a CuPy array
    # These two may need values that `jit` hides. They are read once the mode is settled, so that a
    # solve which takes its `jit` back to eager execution is not refused first.
    mass_matrix: object
    saveat: object
    stochastic: Stochastic | None = None
    delayed: Delayed | None = None

    def saves(self) -> Saves | None:
        if self.saveat is None:
            return None
        return self.span.saves(self.saveat, self.member, "saveat" in self.moving)


def check_options(
    *,
    solver: object,
    adaptive: object,
    maxiters: object,
    events: object,
    sensealg: object,
    throw: object,
    kinks: object,
    initialize: object,
    saveat: object,
    tstops: object,
    rtol: object,
    atol: object,
    dt: object,
    dtmax: object,
) -> Options:
    """The options, with those checked that are the same for any problem."""
    method = _solver(Tsit5 if solver is None else solver)
    adapts = bool(adaptive) and can_adapt(method)
    if method.chooses and not adapts:
        raise ValueError(
            f"{method!r} chooses how to step from its errors, so it cannot take fixed steps. Limit "
            "them with dtmax, or use Rodas5P() with adaptive=False."
        )
    if not adapts and dt is None:
        who = "adaptive=False" if can_adapt(method) else f"{method!r}"
        raise ValueError(f"{who} takes fixed steps, so it needs dt.")
    if not isinstance(maxiters, Real) or not float(maxiters) >= 1:
        raise ValueError(f"maxiters must be a number of at least 1, not {maxiters!r}.")
    listed = events if isinstance(events, (list, tuple)) else () if events is None else (events,)
    if not all(isinstance(event, (Event, TimedEvent)) for event in listed):
        raise TypeError("events must hold Event(condition, ...) and TimedEvent(times, ...).")
    if not isinstance(kinks, str) or kinks not in ("resolve", "ignore"):
        raise ValueError(f'kinks must be "resolve" or "ignore", not {kinks!r}.')
    sensealg = DiscreteAdjoint if sensealg is None else sensealg
    return Options(
        solver=method,
        adaptive=adapts,
        maxiters=int(min(float(maxiters), 2**31 - 2)),
        events=tuple(listed),
        sensealg=chosen(sensealg, Sensealg.by_name, Sensealg, "sensealg"),
        throw=bool(throw),
        resolves_kinks=kinks == "resolve",
        initialises=bool(initialize),
        saveat=saveat,
        tstops=() if tstops is None else tstops,
        rtol=rtol,
        atol=atol,
        dt=dt,
        dtmax=dtmax,
    )


def normalise(
    problem: Problem, options: Options, member: bool = False, moving: Sequence[str] = ()
) -> NormalisedProblem:
    if isinstance(problem, DDEProblem):
        u0, tree = as_vector_or_array(first_state(problem), "history")
    else:
        u0, tree = as_vector_or_array(problem.u0)
    mass_matrix = problem.mass_matrix if isinstance(problem, ODEProblem) else None
    if tree is not None and options.atol is not None:
        options = options._replace(atol=tree.spread(options.atol, "atol"))
    if options.initialises and mass_matrix is None:
        raise ValueError(
            "initialize=True solves the algebraic equations of a singular mass_matrix, but the "
            "problem has none. For a state at rest, use steady_state."
        )
    if u0.is_constant and not member and not (abs(u0.known()) < np.inf).all():
        raise ValueError("u0 holds NaN or infinity. Start from finite values.")
    p, tstops = as_parameters(problem.p, u0.real_dtype), stop_times(options.tstops)
    events = [_timed(x, u0.real_dtype) if isinstance(x, TimedEvent) else x for x in options.events]
    timed = {
        k: EventTimes(settled(x.times, moving=True), x.single)
        for k, x in enumerate(events)
        if isinstance(x, NormalisedTimedEvent)
    }
    span = TimeSpan(problem.tspan, "tspan" in moving, timed)
    stochastic = delayed = None
    if isinstance(problem, SDEProblem) and options.seed:
        stochastic = Stochastic.of(problem, options.seed, options.picks_method, tree)
    elif isinstance(problem, DDEProblem):
        delayed = Delayed.of(problem, p, span.start, u0, tree)
    if stochastic or delayed:
        span.require_forward(type(problem).__name__)
        _check_sensealg(options.sensealg, type(problem).__name__)
    dt, dtmax = options.dt, options.dtmax
    unlimited = dtmax is None or (isinstance(dtmax, float) and dtmax == np.inf)
    return NormalisedProblem(
        *(problem.f, u0, p, span, tuple(events), tstops, options.solver, options.sensealg),
        adaptive=options.adaptive,
        dt=None if dt is None else lift(positive_option(abs(as_times(dt, "dt")), "dt"), weak=False),
        dtmax=None if unlimited else lift(positive_option(dtmax, "dtmax"), weak=False),
        tolerance=_tolerance(options, u0),
        default_atol=options.atol is None,
        maxiters=options.maxiters,
        throw=options.throw,
        resolves_kinks=options.resolves_kinks,
        initialises=options.initialises,
        tree=tree,
        member=member,
        fixed_shapes=member or current().staging,
        moving=moving,
        given_on_gpu=any_on_gpu((p, span.given, options.saveat, options.tstops)),
        mass_matrix=mass_matrix,
        saveat=options.saveat,
        stochastic=stochastic,
        delayed=delayed,
    )


def _check_sensealg(sensealg: Sensealg, kind: str) -> None:
    if sensealg.reverses and not isinstance(sensealg, DiscreteAdjoint):
        raise ValueError(
            f"{type(sensealg).__name__} solves the adjoint of an ordinary equation, and not that "
            f"of this {kind}. Use DiscreteAdjoint(), the default, or ForwardSensitivity()."
        )


def _timed(event: TimedEvent, dtype: np.dtype) -> NormalisedTimedEvent:
    times = as_times(event.times, "An event's times")
    values = None if event.values is None else numbers(event.values, "An event's values")
    if times.ndim > 1:
        raise ValueError(f"An event's times must be a list, but have shape {times.shape}.")
    if values is not None:
        values = values if values.ndim and times.ndim else values[None]
        if len(values) != times.size or values.is_complex:
            raise ValueError(
                f"An event needs a real value for each of its {times.size} times, but values "
                f"is {values.dtype} of shape {values.shape}. For each member of an ensemble to "
                "have its own values, give the times a first axis of members too."
            )
        values = in_precision(values, dtype)
        if not times.size:
            values = lift(np.zeros((1, *values.shape[1:]), dtype), weak=False)
    times = times.reshape(-1) if times.size else as_times([np.nan], "")
    return NormalisedTimedEvent(event.affect, times, values, is_single(event.times))


def _tolerance(options: Options, u0: Tracer) -> Tolerance:
    dtype, limits = u0.real_dtype, np.finfo(u0.real_dtype)
    usual_rtol, usual_atol = DEFAULT_TOLERANCES[dtype]
    rtol = positive_option(usual_rtol if options.rtol is None else options.rtol, "rtol", zero=True)
    atol = positive_option(
        usual_atol if options.atol is None else options.atol, "atol", True, u0.shape
    )
    if is_known(rtol) and is_known(atol) and options.adaptive and rtol < limits.eps:
        _check_reachable(float(rtol), atol, dtype)
    atol = np.maximum(atol, float(limits.tiny))  # so that 0 / 0 never arises
    return Tolerance(lift(rtol.astype(dtype), weak=False), lift(atol.astype(dtype), weak=False))


def _solver(solver: object) -> Solver:
    if isinstance(solver, type) and issubclass(solver, Solver):
        solver = solver()
    if not isinstance(solver, Solver):
        ours = _OUR_SOLVERS.get(solver, "Tsit5") if isinstance(solver, str) else "Tsit5"
        raise TypeError(f"solver must be a method such as neuralode.{ours}(), not {solver!r}.")
    return solver


def _check_reachable(rtol: float, atol: np.ndarray, dtype: np.dtype) -> None:
    """Only an `rtol` of zero, with `atol` in charge, may be below the precision."""
    if rtol > 0 or not np.all(atol > 0):
        remedy = "Raise it, or make u0 float64." if dtype == np.float32 else "Raise it."
        raise ValueError(
            f"rtol={rtol:g} is below the precision of {dtype}, {np.finfo(dtype).eps:.2g}. {remedy}"
        )


def positive_option(
    x: object, name: str, zero: bool = False, shape: tuple[int, ...] = ()
) -> Settled:
    """A finite, positive option, which broadcasts to `shape`."""
    if type(x) is float and 0 < x < np.inf:
        return np.array(x)
    given = as_times(x, name)
    if is_watched(given):
        raise TraceError(f"{name} has no derivative.", "Pass stop_gradient of it.")
    if given.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(given.shape[::-1], shape[::-1])
    ):
        wanted = f"a number or of the state's shape, {shape}" if shape else "a number"
        raise ValueError(f"{name} must be {wanted}, but has shape {given.shape}.")
    value = settled(given)
    fine = (value < np.inf) & ((value >= 0) if zero else (value > 0))
    text = f"{name} must be finite and {'not negative' if zero else 'positive'}, but holds {{}}."
    require(np.all(fine), InvalidValue(text), np.max(np.where(fine, -np.inf, value)))
    return value
