"""`odeint`: the arguments of SciPy's wrapper of ODEPACK as those of `solve`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat, SupportsInt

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
    factorisations,
    in_double,
    one_rtol,
    ours_or_scipys,
    solved_at,
)
from neuralode.errors import user_stacklevel
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.solution import Solution, needs_saveat
from neuralode.problems.times import InvalidValue, require
from neuralode.problems.values import as_times, settled
from neuralode.solvers import status
from neuralode.solvers.interface import Solver
from neuralode.tracing import trees
from neuralode.tracing.packing import export, on_device
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, holds_arrays, lift
from neuralode.tracing.traces import current

Function = Callable[..., object]

TOLERANCE = 1.49012e-8
STEPS_FOR_EACH_TIME, FEWEST_STEPS = 500, 10**6
# Programs compare the message with these, so they are SciPy's to the letter.
SUCCEEDED = "Integration successful."
IDLE = "Nothing was done; the integration time was 0."
_UNSORTED = InvalidValue("The values in t must be monotonically increasing or decreasing.")


def odeint(
    func: Function,
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple[object, ...] = (),
    Dfun: Function | None = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    tcrit: ArrayLike | None = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
    *,
    autojacvec: object = None,
) -> Any:
    """`scipy.integrate.odeint`, compiled, and differentiable in `y0`, `args` and `t`.

    A failure warns, and leaves NaN in the rows that were not reached. A call that cannot be
    compiled is answered by SciPy, with a warning. `autojacvec` is that of `DiscreteAdjoint`.
    """
    given = dict(locals())
    sensealg = as_sensealg(given.pop("autojacvec"))

    def ours(around: Surroundings | None) -> object:
        start, times = _checked(y0, t, args)
        if hmin:
            raise ValueError("Our solvers have no hmin. Leave it out.")
        f, p = WithArgs(func, args, bool(tfirst), surroundings=around), as_p(args)
        if Dfun is not None and len(times) and not holds_arrays(trees.leaves((y0, t, args))):
            found = WithArgs(Dfun, args, bool(tfirst)).unchecked(export(start), p, float(times[0]))
            _check_jacobian(found, len(start), 0 if col_deriv else 1)
        if len(times) < 2 or not start.size:
            y = export(start + np.zeros((len(times), 1)), on_device(start.parts))
            return (y, _idle_counts(max(len(times) - 1, 0))) if full_output else y
        intervals = len(times) - 1
        options = {
            "rtol": one_rtol(_tolerance(rtol, "rtol", start)),
            "atol": _tolerance(atol, "atol", start),
            "dt": h0 or None,
            "dtmax": hmax or None,
            "tstops": None if tcrit is None else as_times(tcrit, "tcrit").reshape(-1),
            "maxiters": mxstep * intervals or max(STEPS_FOR_EACH_TIME * intervals, FEWEST_STEPS),
            "compile": bool(around) or "auto",
            **sensealg,
        }
        problem, solver = ODEProblem(f, start, (times[0], times[-1]), p), NEAREST["LSODA"]()
        solution = solved_at(problem, solver, times, **options)
        every_step = partial(solved_at, problem, solver, None, **options)
        if around:
            call_past_a_nan(problem, solution, every_step)
        code, y = lift(solution._status), solution.u[: len(times)]
        report(status.failed(code) | bool(printmessg), _warn, code, solution.t_final)
        if not full_output:
            return y
        return y, _counts(every_step(), solver, times)

    def scipys() -> object:
        from scipy.integrate import odeint

        return odeint(**given)

    return ours_or_scipys(ours, None if sensealg else scipys, (y0, t, args), (func, Dfun, args))


def _checked(y0: object, t: object, args: object) -> tuple[Tracer, Tracer]:
    start, times = in_double(y0), as_times(t, "t")
    if start.is_complex:
        raise TypeError("odeint takes no complex y0. Use solve_ivp.")
    if start.ndim > 1 or times.ndim != 1:
        raise ValueError(f"y0 and t must be lists, but have shapes {start.shape}, {times.shape}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (x,), not a {type(args).__name__}.")
    if len(times) > 2:
        gaps = np.diff(settled(times, moving=True))
        require(np.all(gaps >= 0) | np.all(gaps <= 0), _UNSORTED)
    return start.reshape(-1), times


def _tolerance(x: object, name: str, y0: Tracer) -> object:
    if x is not None and lift(x).shape not in ((), y0.shape):
        raise ValueError(f"{name} must be a number, or one for each of y0's {len(y0)} components.")
    return TOLERANCE if x is None else x


def _check_jacobian(found: object, size: int, axis: int) -> None:
    """It is not needed, but one that is neither a matrix nor its bands raises, as in SciPy."""
    matrix = np.atleast_2d(np.asarray(found, float))
    if matrix.ndim > 2 or size not in (matrix.shape[axis], matrix.size):
        raise RuntimeError(f"Dfun returned shape {matrix.shape}, but y0 has {size} components.")


def _message(code: int, t: float) -> str:
    if not status.failed(np.array(code)):
        return SUCCEEDED
    if code == status.MAX_ITERS:
        return f"Excess work done on this call: it stopped at t = {t:.9g}. Raise mxstep."
    return f"The solve failed at t = {t:.9g}, where the solution may blow up or func be undefined."


def _warn(code: SupportsInt, t: SupportsFloat) -> None:
    from scipy.integrate import ODEintWarning

    warnings.warn(_message(int(code), float(t)), ODEintWarning, stacklevel=user_stacklevel())


def _idle_counts(size: int) -> dict[str, object]:
    return {
        **{name: np.zeros(size) for name in ("hu", "tcur", "tolsf", "tsw")},
        **{name: np.zeros(size, np.int32) for name in ("nst", "nfe", "nje", "nqu", "mused")},
        **{"imxer": -1, "lenrw": 0, "leniw": 0, "message": IDLE},
    }


def _counts(solution: Solution, solver: Solver, times: Tracer) -> dict[str, object]:
    """The `infodict`. Evaluations are counted in all, and shared out evenly among the steps."""
    if current().staging:
        raise needs_saveat()
    steps, wanted = solution._steps.steps, np.asarray(contents(times))[1:]
    ends, counts = np.unique(steps.times[0]), _idle_counts(len(wanted))
    if len(ends) > 1 or not solution.success:
        counts["message"] = _message(int(solution._status), steps.span.mirrored(ends[-1]))
    if len(ends) == 1:
        return counts
    taken = np.clip(np.searchsorted(ends, steps.span.mirrored(wanted)), 0, len(ends) - 1)
    share = taken / (len(ends) - 1)
    return counts | {
        "hu": steps.span.mirrored(np.diff(ends, prepend=ends[0])[taken]),
        "tcur": steps.span.mirrored(ends[taken]),
        "nst": taken.astype(np.int32),
        "nfe": np.rint(share * solution.stats.nf).astype(np.int32),
        "nje": np.rint(share * factorisations(solver, solution)[0]).astype(np.int32),
    }
