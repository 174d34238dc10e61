"""`solve`."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from neuralode.adjoints.base import FiniteDiffVJP, VectorizedVJP
from neuralode.arguments import refusing_unknown
from neuralode.compiler.modes import Mode, in_best_mode
from neuralode.problems import traced, untraced
from neuralode.problems.definitions import EnsembleProblem, ODEProblem
from neuralode.problems.ensembles import Members, solve_members
from neuralode.problems.failures import Circumstances
from neuralode.problems.job import Job
from neuralode.problems.options import Options
from neuralode.problems.solution import Solution, Thrower
from neuralode.problems.steps import Steps, Unsaved, keep_steps
from neuralode.solvers import status
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.methods.tsit5 import Tsit5
from neuralode.tracing import trees
from neuralode.tracing.packing import export, on_device, pack
from neuralode.tracing.primitives.control import report
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, concrete, current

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
    "tspan": "problem.remake(tspan=...)",
    "autojacvec": "sensealg=DiscreteAdjoint(autojacvec=...)",
}
_USAGE = "Write solve(ODEProblem(f, u0, tspan, p), Tsit5(), saveat=times), with options by name."
_UNCHANGED: Any = type("Unchanged", (), {"__repr__": lambda _: "the problem's"})()


@refusing_unknown(_OTHER_NAMES, _USAGE)
def solve(
    problem: ODEProblem | EnsembleProblem,
    solver: Any = None,
    *,
    u0: Any = None,
    p: trees.Tree = _UNCHANGED,
    saveat: Any = None,
    rtol: Any = None,
    atol: Any = None,
    dt: Any = None,
    adaptive: bool = True,
    dtmax: Any = None,
    tstops: Any = (),
    maxiters: int = 1_000_000,
    events: Any = (),
    sensealg: Any = None,
    compile: bool | str = "auto",
    throw: bool = True,
    executor: Executor | None = None,
) -> Solution:
    """Solve a problem, by default with `Tsit5()`. The result can be differentiated.

    Args:
        u0, p: Replace the problem's. In an ensemble, `p` replaces the shared parameters.
        saveat: Times in any order, or a spacing. They are interpolated, and never change the
            steps. `None` keeps every step, and makes `sol(t)` available.
        rtol, atol: By default 1e-6 and 1e-8 in double precision, 1e-4 and 1e-6 in single.
        dt: The first step, or with `adaptive=False` every step.
        dtmax: The longest step.
        tstops: Times where `f` may jump. A step ends on each.
        maxiters: The most steps, counting rejected ones and firings.
        events: `Event`s and `TimedEvent`s.
        sensealg: How to differentiate, by default `DiscreteAdjoint()`.
        compile: "auto" compiles, and warns where it cannot; `True` raises instead; `False` runs
            eagerly, so that `print` and `breakpoint()` work in `f`.
        throw: Whether a failure raises `SolverError`, rather than giving NaN from there on.
        executor: Shares out an ensemble's members, and their gradients. Not under `jit`.
    """
    if not isinstance(problem, (ODEProblem, EnsembleProblem)):
        raise TypeError(
            f"solve takes an ODEProblem or an EnsembleProblem first, not {problem!r}. {_USAGE}"
        )
    options = Options(
        *(Tsit5() if solver is None else solver, saveat, rtol, atol, dt, adaptive, dtmax),
        *(tstops, maxiters, events, sensealg, compile, bool(throw), executor),
    ).checked()
    changes = {} if p is _UNCHANGED else {"p": p}
    if isinstance(problem, EnsembleProblem):
        problem = problem.remake(
            problem=problem.problem.remake(**changes), u0=problem.u0 if u0 is None else u0
        )
        return _run(partial(_solve_ensemble, problem, options), options)
    if executor is not None:
        raise ValueError("An executor shares out the members of an EnsembleProblem. Leave it out.")
    changes |= {} if u0 is None else {"u0": u0}
    single = problem.remake(**changes) if changes else problem
    return _run(partial(_solve_one, single, options), options)


def _run(solve_in: Callable[[Mode, traced.Prepare], Solution], options: Options) -> Solution:
    """Solve in the mode that is chosen, with the user's functions traced or wrapped to suit it."""
    autojacvec = options.sensealg.autojacvec

    def attempt(mode: Mode) -> Solution:
        if mode.traced:
            return solve_in(mode, traced.prepare)
        differences = isinstance(autojacvec, FiniteDiffVJP)
        return untraced.finding_captures(partial(solve_in, mode), differences)

    needs_graphs = None if autojacvec is None else isinstance(autojacvec, VectorizedVJP)
    return in_best_mode(attempt, options.compile, needs_graphs)


def _solve_one(
    problem: ODEProblem, options: Options, mode: Mode, prepare: traced.Prepare
) -> Solution:
    job = Job(problem, options, mode, prepare)
    if options.saveat is not None:
        return _delivered(job.solve(options.saveat), options, job.on_gpu)
    steps = None
    if current() is ROOT:
        outcome, pieces = keep_steps(job)
        solution, steps = job.solution(outcome, None), Steps(job, outcome, pieces)
    else:
        solution = job.solve(None)

    def again(saveat: Any, padded: bool) -> Solution:
        return export(job.solve(saveat, padded), job.on_gpu)

    unsaved = Unsaved(solution, again, None if job.fixed_shapes else job, steps)
    return _delivered(solution, options, job.on_gpu, unsaved)


def _solve_ensemble(
    ensemble: EnsembleProblem, options: Options, mode: Mode, prepare: traced.Prepare
) -> Solution:
    solution = solve_members(
        ensemble.problem, Members.of(ensemble, options), options, mode, prepare
    )
    gpu = on_device(pack(solution)[0])

    def again(saveat: Any, padded: bool) -> Solution:
        repeated = _solve_ensemble(ensemble, options._replace(saveat=saveat), mode, prepare)
        if current() is ROOT and not _same(repeated.u_final, solution.u_final):
            raise ValueError("The problem has changed since it was solved. Solve it with saveat.")
        return repeated

    unsaved = Unsaved(solution, again) if options.saveat is None else None
    return _delivered(solution, options, gpu, unsaved)


def _same(found: Any, expected: Tracer) -> bool:
    close = abs(lift(found) - expected) <= 1e-3 * np.max(
        np.where(expected == expected, abs(expected), 0)
    )
    return bool(np.all(close | (expected != expected)))


def _delivered(
    solution: Solution, options: Options, gpu: bool, unsaved: Unsaved | None = None
) -> Solution:
    """The solution as the user gets it, unless it failed and that is to raise."""
    circumstances = Circumstances(
        options.adaptive and not isinstance(options.solver, ImplicitSolver), bool(options.events)
    )
    whole = solution if unsaved is None else replace(solution, _steps=unsaved)
    if options.throw and current().staging:
        values, layout = pack(solution)
        failed = np.any(status.failed(solution._status))
        report(failed, Thrower(layout, circumstances), *map(Tracer, values))
    elif options.throw and status.failed(solution._status.known()).any():
        values, layout = pack(whole)
        Thrower(layout, circumstances)(*map(concrete, values))
    return export(whole, gpu)
