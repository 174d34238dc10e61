"""The options of a solve, checked."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from neuralode.adjoints.base import Sensealg, chosen
from neuralode.adjoints.discrete import DiscreteAdjoint
from neuralode.compiler.modes import check_compile_option
from neuralode.errors import TraceError
from neuralode.problems.events import Event, TimedEvent
from neuralode.problems.times import Complaint, require
from neuralode.problems.values import as_times, is_known, is_watched, settled
from neuralode.solvers.integrate.step_control import can_adapt
from neuralode.solvers.interface import Solver
from neuralode.solvers.norms import Tolerance
from neuralode.tracing.ir import FLOAT32, FLOAT64
from neuralode.tracing.tracer import Tracer

DEFAULT_TOLERANCES: dict[np.dtype, tuple[Any, Any]] = {FLOAT64: (1e-6, 1e-8), FLOAT32: (1e-4, 1e-6)}
_OUR_SOLVERS = {"RK45": "DP5", "dopri5": "DP5", "RK23": "BS3", "bosh3": "BS3", "DOP853": "Vern7"}
_OUR_SOLVERS |= dict.fromkeys(("Radau", "BDF", "LSODA"), "Rodas5P")


class Options(NamedTuple):
    solver: Solver
    saveat: Any
    rtol: Any
    atol: Any
    dt: Any
    adaptive: bool
    dtmax: Any
    tstops: Any
    maxiters: Any
    events: tuple[Event | TimedEvent, ...]
    sensealg: Sensealg
    compile: Any
    throw: bool
    executor: Any = None

    def checked(self) -> "Options":
        solver = _solver(self.solver)
        adaptive = bool(self.adaptive) and can_adapt(solver)
        if not adaptive and self.dt is None:
            who = "adaptive=False" if can_adapt(solver) else f"{solver!r}"
            raise ValueError(f"{who} takes fixed steps, so it needs dt.")
        check_compile_option(self.compile)
        if not isinstance(self.maxiters, Real) or not self.maxiters >= 1:  # type: ignore[operator]
            raise ValueError(f"maxiters must be a number of at least 1, not {self.maxiters!r}.")
        events = self.events if isinstance(self.events, (list, tuple)) else (self.events,)
        events = () if self.events is None else events
        if not all(isinstance(event, (Event, TimedEvent)) for event in events):
            raise TypeError("events must hold Event(condition, ...) and TimedEvent(times, ...).")
        sensealg = DiscreteAdjoint if self.sensealg is None else self.sensealg
        return self._replace(
            solver=solver,
            adaptive=adaptive,
            maxiters=np.int32(min(float(self.maxiters), 2**31 - 2)),
            tstops=() if self.tstops is None else self.tstops,
            events=tuple(events),
            sensealg=chosen(sensealg, Sensealg.by_name, Sensealg, "sensealg"),
        )

    def tolerance(self, u0: Tracer) -> Tolerance:
        dtype = u0.real_dtype
        rtol, atol = DEFAULT_TOLERANCES[dtype]
        rtol = rtol if self.rtol is None else _number(self.rtol, "rtol", zero=True)
        atol = atol if self.atol is None else _number(self.atol, "atol", zero=True, shape=u0.shape)
        limits = np.finfo(dtype)
        if is_known(rtol) and is_known(atol) and self.adaptive and rtol < limits.eps:
            _check_reachable(rtol, atol, dtype)
        atol = np.maximum(atol, float(limits.tiny))  # so that 0 / 0 never arises
        return Tolerance(
            dtype.type(rtol) if is_known(rtol) else rtol.astype(dtype), atol.astype(dtype)
        )

    def steps(self) -> tuple[Any, Any]:
        """`dt` and `dtmax`, as positive lengths or `None`."""
        dtmax = self.dtmax
        if isinstance(dtmax, float) and dtmax == np.inf:
            dtmax = None
        return (
            None if self.dt is None else _number(abs(as_times(self.dt, "dt")), "dt"),
            None if dtmax is None else _number(dtmax, "dtmax"),
        )


def _solver(solver: Any) -> Solver:
    if isinstance(solver, type) and issubclass(solver, Solver):
        solver = solver()
    if not isinstance(solver, Solver):
        ours = _OUR_SOLVERS.get(solver, "Tsit5") if isinstance(solver, str) else "Tsit5"
        raise TypeError(f"solver must be a method such as neuralode.{ours}(), not {solver!r}.")
    return solver


def _check_reachable(rtol: float, atol: Any, dtype: np.dtype) -> None:
    """Only an `rtol` of zero, with `atol` in charge, may be below the precision."""
    if rtol > 0 or not np.all(atol > 0):
        remedy = "Raise it, or make u0 float64." if dtype == np.float32 else "Raise it."
        raise ValueError(
            f"rtol={rtol:g} is below the precision of {dtype}, {np.finfo(dtype).eps:.2g}. {remedy}"
        )


def _number(x: Any, name: str, zero: bool = False, shape: tuple[int, ...] = ()) -> Any:
    """A finite, positive option, which broadcasts to `shape`."""
    if type(x) is float and 0 < x < np.inf:
        return np.float64(x)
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
    require(np.all(fine), Complaint(text), np.max(np.where(fine, -np.inf, value)))
    return value
