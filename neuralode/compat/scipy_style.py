"""What `solve_ivp` and `odeint` share: SciPy's conventions, and leaving a call to SciPy itself."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

from neuralode.adjoints.discrete import DiscreteAdjoint
from neuralode.compat.effects import Surroundings, WritesToState, read_only
from neuralode.errors import CompileError, EagerWarning, NoCompiler, TraceError, user_stacklevel
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.solution import Solution
from neuralode.problems.solve import solve
from neuralode.problems.values import Settled, any_on_gpu, in_precision, numbers
from neuralode.solvers import status
from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.auto import Auto
from neuralode.solvers.methods.bdf import BDF
from neuralode.solvers.methods.classical import BS3, DP5
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.solvers.methods.rosenbrock import Rosenbrock
from neuralode.solvers.methods.vern7 import Vern7
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.rehearsal import silenced, solved
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import FLOAT64
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current

R = TypeVar("R")

NEAREST: dict[str, Callable[[], Solver]] = {
    "RK23": BS3,
    "RK45": DP5,
    "DOP853": Vern7,
    "Radau": Rodas5P,
    "BDF": BDF,
    "LSODA": Auto,
}
LEAST_RTOL = 100 * float(np.finfo(np.float64).eps)
FEWEST_ROWS, MOST_PADDED = 64, 2**18  # rows and elements
# The ways of failing that SciPy's solvers have too. It would go on past any other, or raise.
SHARED_FAILURES = status.MAX_ITERS, status.DT_TOO_SMALL, status.UNSTABLE, status.BAD_SLOPE


def _has_tracers(tree: trees.Tree) -> bool:
    return Tracer in map(type, trees.leaves(tree))


def is_transformed(given: trees.Tree) -> bool:
    """Whether a call with these arguments is inside a derivative, `jit` or the like."""
    return current() is not ROOT or _has_tracers(given)


def as_sensealg(autojacvec: Any) -> dict[str, object]:
    """The option of `solve` that this one, which messages advise, stands for."""
    return {} if autojacvec is None else {"sensealg": DiscreteAdjoint(autojacvec=autojacvec)}


def as_p(args: Sequence[object]) -> list[object]:
    """Only the traced ones go through `p`. The rest reach the function as the user's objects."""
    return [x if _has_tracers(x) else None for x in args]


class WithArgs:
    """`func(t, y, *args)` or `func(y, t, *args)`, as a function of (u, p, t).

    It refuses to write to `y`, and to change any `surroundings` while it is traced.
    """

    def __init__(
        self,
        func: Callable[..., object],
        args: Sequence[object],
        time_first: bool = True,
        takes_columns: bool = False,
        surroundings: Surroundings | None = None,
    ) -> None:
        self.func, self.args = func, args  # `func` is where messages look for the user's line
        self.time_first, self.takes_columns = time_first, takes_columns
        self.surroundings = surroundings

    def __reduce__(self) -> tuple[object, ...]:
        return WithArgs, (self.func, self.args, self.time_first, self.takes_columns)

    def __call__(self, u: Any, p: Sequence[object], t: object) -> Any:
        around = self.surroundings if current().staging else None
        watch = around.unchanged(self.func, id(self)) if around and around.session.is_open else None
        with watch or nullcontext(), read_only(u, self.func):
            return self.unchecked(u, p, t)

    def unchecked(self, u: Any, p: Sequence[object], t: object) -> Any:
        args = [own if traced is None else traced for own, traced in zip(self.args, p)]
        y = u[:, None] if self.takes_columns else u
        result = adapt(self.func)(*((t, y) if self.time_first else (y, t)), *args)
        return lift(result).reshape(-1) if self.takes_columns else result


def in_double(y0: object) -> Tracer:
    return in_precision(numbers(y0, "y0"), FLOAT64)


def contents(x: object) -> np.ndarray | None:
    """On the host and without derivatives, or `None` while `x` is being staged."""
    known = lift(x).known()
    return None if known is None else np.asarray(to_host(known))


def one_rtol(rtol: object) -> Settled:
    """The loop has one for all components, and the smallest meets them all."""
    known = contents(rtol)
    return np.maximum(np.min(lift(rtol) if known is None else known), LEAST_RTOL)


def solved_at(
    problem: ODEProblem, solver: Solver, times: Tracer | None, **options: Any
) -> Solution:
    """The solution at `times`, and perhaps at copies of the last.

    The number of rows is part of a program, and rounding it up lets one serve many calls.
    """
    if times is not None and len(times) and not current().staging:
        rows = max(FEWEST_ROWS, 4 ** int(np.ceil(np.log2(len(times)) / 2)))
        if rows * problem.u0.size <= MOST_PADDED:
            times = times[np.minimum(np.arange(rows), len(times) - 1)]
    solution = solve(problem, solver, saveat=times, throw=False, **options)
    code = contents(solution._status)
    if code is not None and status.failed(code) and code not in SHARED_FAILURES:
        raise solution.error()
    return solution


def call_past_a_nan(problem: ODEProblem, solution: Solution, dense: Callable[[], Solution]) -> None:
    """Let `f` raise on plain numbers where compiled code has met a NaN, as `math.sqrt` does.

    Only then is SciPy worth asking: at a NaN it fails as we do, slowly, or never returns.
    `dense` gives the same solution with every step.
    """
    if int(solution._status) not in (status.UNSTABLE, status.BAD_SLOPE):
        return
    reached = dense()
    t, rows = float(reached.t_final), reached.u[reached.valid]
    y = rows[-1] if len(rows) else np.asarray(contents(problem.u0))
    span = float(problem.tspan[1] - problem.tspan[0])
    steps = np.sign(span) * max(abs(t), min(abs(span), 1)) * np.logspace(-15, -3, 7)
    with np.errstate(all="ignore"), silenced():
        slope = np.asarray(problem.f(y.copy(), problem.p, t)).reshape(y.shape)
        for h in steps if np.isfinite(slope).all() else ():
            problem.f(y + h * slope, problem.p, t + float(h))


def ours_or_scipys(
    ours: Callable[[Surroundings | None], R],
    scipys: Callable[[], R] | None,
    given: trees.Tree,
    functions: object,
) -> R:
    """Our answer, or with a warning SciPy's own to a call that does not compile.

    That is far quicker than our eager steps, and whatever it raises is what the caller expects. It
    has no derivatives and no GPU, so there the usual rules of `solve` hold. If `ours` is given the
    surroundings of the `functions` and their arguments, it must compile or raise.
    """

    def run() -> R:
        if scipys is None or is_transformed(given) or any_on_gpu(given):
            return ours(None)
        surroundings = Surroundings(functions)
        try:
            with surroundings.session:
                return ours(surroundings)
        except Exception as error:
            if isinstance(error, (CompileError, MemoryError)) and type(error) is not NoCompiler:
                raise
            reason = _reason(error)
        surroundings.restore()
        result = scipys()
        text = f"This call cannot be compiled, so SciPy's own solver has answered it. {reason}"
        warnings.warn(text, EagerWarning, stacklevel=user_stacklevel())
        return result

    return solved(given, run)


def _reason(error: Exception) -> str:
    """Without a remedy that may name options of `solve`."""
    if isinstance(error, TraceError) and not isinstance(error, WritesToState):
        return f"{error.cause}\n  {error.line}".strip()
    return str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"


def factorisations(solver: Solver, solution: Solution) -> tuple[int, int]:
    """Jacobians and factors. A Rosenbrock method makes one at each attempt; others count none."""
    attempts = solution.stats.naccept + solution.stats.nreject
    return (attempts, attempts) if isinstance(solver, Rosenbrock) else (0, 0)
