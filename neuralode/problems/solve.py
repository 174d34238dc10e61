"""`solve`: it has its input checked, a mode chosen, and the solution handed over."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from neuralode.adjoints.base import FiniteDiffVJP, Sensealg, TapeVJP, VectorizedVJP
from neuralode.arguments import refusing_unknown
from neuralode.compiler.modes import Mode, check_compile_option, in_best_mode
from neuralode.errors import EagerRequested
from neuralode.problems.definitions import EnsembleProblem, Event, Problem, SDEProblem, TimedEvent
from neuralode.problems.dense_solutions import DenseSolution, Steps, keep_steps
from neuralode.problems.driver import Driver
from neuralode.problems.ensembles import Members, solve_members, warn_of_misreadings
from neuralode.problems.failures import SolverError, guard_derivatives
from neuralode.problems.functions.eager import finding_captures
from neuralode.problems.functions.traced import Prepare, prepare_traced
from neuralode.problems.kinds.stochastic import as_seed
from neuralode.problems.named_states import with_settled_names
from neuralode.problems.normalising import NormalisedProblem, Options, check_options, normalise
from neuralode.problems.solution import Solution, SolveFailure
from neuralode.problems.values import Settled
from neuralode.solvers import status
from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.stochastic import EulerMaruyama, StochasticSolver
from neuralode.tracing import trees
from neuralode.tracing.adapting.failures import is_awaited
from neuralode.tracing.adapting.rehearsal import solved
from neuralode.tracing.packing import export, on_device, pack
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current

_OTHER_NAMES = {
    "reltol": "rtol",
    "abstol": "atol",
    "t_eval": "saveat",
    "ts": "saveat",
    "dense_output": "saveat=None",
    "max_step": "dtmax",
    "first_step": "dt",
    "dt0": "dt",
    "step_size": "dt",
    "args": "p",
    "params": "p",
    "y0": "u0",
    "method": "solver",
    "alg": "solver",
    "max_steps": "maxiters",
    "callback": "events",
    "adjoint": "sensealg",
    "key": "seed",
    "rng": "seed",
    "initializealg": "initialize=True",
    "tspan": "problem.remake(tspan=...)",
    "autojacvec": "sensealg=DiscreteAdjoint(autojacvec=...)",
}
_USAGE = "Write solve(ODEProblem(f, u0, tspan, p), Tsit5(), saveat=times), with options by name."
UNCHANGED: object = type("Unchanged", (), {"__repr__": lambda _: "the problem's"})()


@refusing_unknown(_OTHER_NAMES, _USAGE)
def solve(
    problem: Problem | EnsembleProblem,
    solver: Solver | type[Solver] | None = None,
    *,
    u0: trees.Tree = None,
    p: trees.Tree = UNCHANGED,
    saveat: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
    atol: trees.Tree = None,
    dt: ArrayLike | None = None,
    adaptive: bool = True,
    dtmax: ArrayLike | None = None,
    tstops: ArrayLike | None = (),
    maxiters: int = 1_000_000,
    events: Event | TimedEvent | Sequence[Event | TimedEvent] | None = (),
    sensealg: Sensealg | type[Sensealg] | str | None = None,
    compile: bool | str = "auto",
    throw: bool = True,
    executor: Executor | None = None,
    kinks: str = "resolve",
    initialize: bool = False,
    seed: ArrayLike | None = None,
) -> Solution:
    """Solve a problem, by default with `Tsit5()`. The result can be differentiated.

    Args:
        u0, p: Replace the problem's. In an ensemble, `p` replaces the shared parameters.
        saveat: Times in any order, or a spacing. They are interpolated, and never change the
            steps. `None` keeps every step, and makes `sol(t)` available.
        rtol, atol: By default 1e-6 and 1e-8 in double precision, 1e-4 and 1e-6 in single.
        dt: The first step, or with `adaptive=False` every step.
        dtmax: The longest step.
        tstops: Times on which a step ends. The switches in `f` need none.
        maxiters: The most steps, counting rejected ones and firings.
        events: `Event`s and `TimedEvent`s.
        sensealg: How to differentiate, by default `DiscreteAdjoint()`.
        compile: "auto" compiles, and warns where it cannot; `True` raises instead; `False` runs
            eagerly, so that `print` and `breakpoint()` work in `f`.
        throw: Whether a failure raises `SolverError`, rather than giving NaN from there on.
        executor: Shares out an ensemble's members, and their gradients. Not under `jit`.
        kinks: "resolve" shortens steps where a derivative needs it, as at a kink of `relu`.
            "ignore" differentiates the steps of a plain solve, which is faster and less exact.
        initialize: Whether to solve a DAE's algebraic equations at the start, with `u0` as a guess.
        seed: The integer that fixes an `SDEProblem`'s Brownian path, or one for each member.
    """
    if not isinstance(problem, Problem | EnsembleProblem):
        raise TypeError(
            f"solve takes an ODEProblem or an EnsembleProblem first, not {problem!r}. {_USAGE}"
        )
    shared = problem.problem if isinstance(problem, EnsembleProblem) else problem
    picks_method = isinstance(shared, SDEProblem) and solver is None
    if picks_method and dt is None:
        raise ValueError("An SDEProblem is solved in fixed steps, so it needs dt.")
    options = check_options(
        solver=EulerMaruyama if picks_method else solver, adaptive=adaptive, maxiters=maxiters,
        events=events, sensealg=sensealg, throw=throw, kinks=kinks, saveat=saveat, tstops=tstops,
        rtol=rtol, atol=atol, dt=dt, dtmax=dtmax, initialize=initialize,
    )  # fmt: skip
    options = _with_noise(options._replace(picks_method=picks_method), shared, seed)
    check_compile_option(compile)
    guard_derivatives(options.throw)
    changes = {} if p is UNCHANGED else {"p": p}
    if isinstance(problem, EnsembleProblem):
        ensemble = problem.remake(
            problem=problem.problem.remake(**changes), u0=problem.u0 if u0 is None else u0
        )
        ensemble = with_settled_names(ensemble, options.events)
        members = Members.of(ensemble, options)
        warn_of_misreadings(ensemble, options)
        solve_in = partial(_solve_ensemble, ensemble, members, options, executor)
    elif executor is not None:
        raise ValueError("An executor shares out the members of an EnsembleProblem. Leave it out.")
    else:
        changes |= {} if u0 is None else {"u0": u0}
        changed = problem.remake(**changes) if changes else problem
        single = normalise(with_settled_names(changed, options.events), options)
        solve_in = partial(_solve_one, single)
    given = problem, u0, changes, seed, saveat, tstops
    return solved(given, partial(run_in_best_mode, solve_in, compile, options.sensealg.autojacvec))


def _with_noise(options: Options, problem: Problem, seed: object) -> Options:
    takes_noise, kind = isinstance(options.solver, StochasticSolver), type(problem).__name__
    if not isinstance(problem, SDEProblem):
        if takes_noise or seed is not None:
            who = repr(options.solver) if takes_noise else "seed"
            raise ValueError(f"{who} is for an SDEProblem, and this {kind} has no noise.")
        return options
    if not takes_noise:
        raise ValueError(
            f"{options.solver!r} would ignore the noise of an SDEProblem. Use EulerMaruyama(), "
            "Milstein() or StochasticHeun(), or leave the solver out."
        )
    return options._replace(seed=as_seed(seed))


@again_after_new_paths
def run_in_best_mode(
    solve_in: Callable[[Mode, Prepare], Solution], compile: bool | str, autojacvec: object
) -> Solution:
    """Solve in the mode that is chosen, with the user's functions traced or wrapped to suit it."""

    def attempt(mode: Mode) -> Solution:
        if mode.traced:
            return solve_in(mode, partial(prepare_traced, records=records))
        return finding_captures(partial(solve_in, mode), isinstance(autojacvec, FiniteDiffVJP))

    records = autojacvec == TapeVJP(compile=True)
    needs_graphs = None if autojacvec is None or records else isinstance(autojacvec, VectorizedVJP)
    return in_best_mode(attempt, compile, needs_graphs)


def _solve_one(problem: NormalisedProblem, mode: Mode, prepare: Prepare) -> Solution:
    driver = Driver(problem, mode, prepare)
    if problem.saveat is not None:
        return _delivered(driver.solve(problem.saves()), problem, driver.on_gpu)
    steps = None
    if current() is ROOT:
        outcome, pieces = keep_steps(driver)
        solution, steps = driver.solution(outcome, None), Steps(driver, outcome, pieces)
    else:
        solution = driver.solve(None)

    def again(saveat: Settled, padded: bool) -> Solution:
        saves = problem.span.saves(saveat, padded, name="sol(t)'s t")
        return export(driver.solve(saves), driver.on_gpu)

    dense = DenseSolution(solution, again, None if problem.fixed_shapes else driver, steps)
    return _delivered(solution, problem, driver.on_gpu, dense)


def _solve_ensemble(
    ensemble: EnsembleProblem,
    members: Members,
    options: Options,
    executor: Executor | None,
    mode: Mode,
    prepare: Prepare,
) -> Solution:
    solution = solve_members(ensemble.problem, members, options, executor, mode, prepare)
    gpu = on_device(pack(solution)[0])

    def again(saveat: Settled, padded: bool) -> Solution:
        saving = options._replace(saveat=saveat)
        rows = Members.of(ensemble, saving)
        repeated = _solve_ensemble(ensemble, rows, saving, executor, mode, prepare)
        ends = trees.leaves(repeated.u_final), trees.leaves(solution.u_final)
        if current() is ROOT and not all(map(_same, *ends)):
            raise ValueError("The problem has changed since it was solved. Solve it with saveat.")
        return repeated

    dense = DenseSolution(solution, again) if options.saveat is None else None
    return _delivered(solution, options, gpu, dense)


def _same(found: object, expected: Tracer) -> bool:
    close = abs(lift(found) - expected) <= 1e-3 * np.max(
        np.where(expected == expected, abs(expected), 0), initial=0
    )
    return bool(np.all(close | (expected != expected)))


def _delivered(
    solution: Solution,
    options: Options | NormalisedProblem,
    gpu: bool,
    dense: DenseSolution | None = None,
) -> Solution:
    """The solution as the user gets it, unless it failed and that is to raise."""
    whole = solution if dense is None else replace(solution, _steps=dense)
    if options.throw and current().staging:
        values, layout = pack(solution)
        failed = np.any(status.failed(solution._status))
        if is_awaited(SolverError):
            raise EagerRequested(
                "An `except` waits for a SolverError, which compiled code raises too late.",
                "Pass throw=False, and choose with np.where(sol.success, ..., ...).",
            )
        report(failed, SolveFailure(layout), *map(Tracer, values))
    elif options.throw and status.failed(solution._status.known()).any():
        values, layout = pack(whole)
        SolveFailure(layout)(*[Tracer(value).known() for value in values])
    return export(whole, gpu)
