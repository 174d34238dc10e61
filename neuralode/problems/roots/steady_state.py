"""`steady_state`: the problem is solved until it rests, and Newton's iteration does the rest.

Where a quantity is conserved, the Jacobian J of f is singular at rest, and which state is reached
depends on the way there. So J is shifted by a small multiple of the mass matrix, corrections leave
its null space alone, and the derivative within that space comes from the solve.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuralode.arguments import refusing_unknown
from neuralode.autodiff.transforms import stop_gradient
from neuralode.compiler.modes import Mode, check_compile_option
from neuralode.linalg.factored import Factored
from neuralode.linalg.newton import newton
from neuralode.parallel.rows import over_rows
from neuralode.problems.definitions import EnsembleProblem, ODEProblem
from neuralode.problems.driver import Driver
from neuralode.problems.ensembles import Members
from neuralode.problems.failures import SolverError, may_warn
from neuralode.problems.functions.traced import FunctionSpec, Prepare
from neuralode.problems.normalising import Options, check_options, normalise
from neuralode.problems.planning import fitted
from neuralode.problems.solve import UNCHANGED, run_in_best_mode
from neuralode.problems.solve_rule import SolveRule, report_new_path
from neuralode.problems.values import any_on_gpu, as_times
from neuralode.solvers import status
from neuralode.solvers.integrate.entries import Outcome
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import compressed
from neuralode.solvers.integrate.plan import Inputs
from neuralode.solvers.integrate.system import System
from neuralode.solvers.interface import Solver, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.solvers.norms import rms, scattered
from neuralode.tracing import tnp, trees
from neuralode.tracing.adapting.rehearsal import solved
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.failing import fail_where
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import ROOT, current

GROWTH, MOST_LEGS = 4.0, 48  # of the time solved for, from one look at the state to the next
NEAR = 10.0  # tolerances: an explicit method's error at rest stays at a few
STILL = 1e-3  # tolerances, below which a distance is taken for rounding
POLISHES = 20
# Rounding in f is magnified by 1 / shift along the null space: to this part of the state.
NOISE = {np.dtype(np.float64): 1e-4, np.dtype(np.float32): 1e-3}
_BROKE = (
    "steady_state's solve failed before it came to rest: the state blew up or became NaN, or an "
    "algebraic equation could not be met. Call solve over a long span to see where."
)
_RESTLESS = (
    "steady_state found no state of rest: the solution oscillates or drifts. If it only settles "
    "slowly, raise maxiters or loosen rtol and atol; if it is stiff, keep the default solver."
)


@refusing_unknown({"reltol": "rtol", "abstol": "atol", "args": "p", "y0": "u0"})
def steady_state(
    problem: ODEProblem | EnsembleProblem,
    solver: Solver | type[Solver] | None = None,
    *,
    u0: trees.Tree = None,
    p: trees.Tree = UNCHANGED,
    rtol: ArrayLike | None = None,
    atol: trees.Tree = None,
    maxiters: int = 100_000,
    compile: bool | str = "auto",
) -> Any:
    """The state of rest that the problem reaches from `u0`, differentiated implicitly.

    It solves over `tspan`, whose end may be infinite, and on until the state rests: by default with
    `Rodas5P()`. If it never does, that raises `SolverError`. The options are those of `solve`.
    """
    shared = problem.problem if isinstance(problem, EnsembleProblem) else problem
    if not isinstance(shared, ODEProblem):
        raise TypeError(f"steady_state takes an ODEProblem, or an ensemble of one, not {shared!r}.")
    options = check_options(
        solver=Rodas5P if solver is None else solver, adaptive=True, maxiters=maxiters, events=(),
        sensealg=None, throw=may_warn(), kinks="resolve", saveat=None, tstops=(), rtol=rtol,
        atol=atol, dt=None, dtmax=None, initialize=shared.mass_matrix is not None,
    )  # fmt: skip
    check_compile_option(compile)
    shared = shared if p is UNCHANGED else shared.remake(p=p)
    members = None
    if isinstance(problem, EnsembleProblem):
        ensemble = problem.remake(problem=shared, u0=problem.u0 if u0 is None else u0)
        members = Members.of(ensemble, options)
    elif u0 is not None:
        shared = shared.remake(u0=u0)

    def solve_in(mode: Mode, prepare: Prepare) -> Any:
        one = partial(_rest, options=options, mode=mode, prepare=prepare, member=bool(members))
        if members is None:
            found = one(shared)
        else:
            found = over_rows(lambda own: one(own.problem(shared)), members, mode.backend)
        return export(found, any_on_gpu(found))

    return solved((problem, u0, shared.p), partial(run_in_best_mode, solve_in, compile, None))


def _rest(given: ODEProblem, options: Options, mode: Mode, prepare: Prepare, member: bool) -> Any:
    moving, end = (as_times(t, "tspan") for t in given.tspan)
    start, end = stop_gradient((moving, end))
    end = tnp.where(tnp.isinf(end), start + tnp.sign(end), tnp.where(end == start, start + 1, end))
    problem = normalise(given.remake(tspan=(moving, end)), options, member)
    driver = Driver(problem._replace(default_atol=False), mode, prepare)
    method = driver.plan.solver
    if not isinstance(method, ImplicitSolver):
        f = FunctionSpec("f", problem.f, problem.p, problem.u0, tree=problem.tree)
        method = fitted(Rodas5P(), f, driver.plan.rhs, driver.inputs.theta, member)
    with np.errstate(all="ignore"):
        settling = _Settling(driver, method)
        leg = settling.approach()
        u = settling.polished(leg)
    u = fail_where(
        status.failed(leg.status) & (leg.status != status.MAX_ITERS), u, SolverError, _BROKE
    )
    return driver.outward(fail_where(~leg.rests, u, SolverError, _RESTLESS))


class _Leg(NamedTuple):
    """Where the solve has got to."""

    number: Tracer
    t: Tracer
    u: Tracer
    status: Tracer
    steps_left: Tracer
    distance: Tracer  # from rest, in tolerances
    rests: Tracer


class _Shifted:
    """Systems with `shift` M - J, where J is taken at one point and has no derivative."""

    def __init__(self, method: ImplicitSolver, entries: Tracer, shift: Tracer, u: Tracer) -> None:
        self.method, self.shift, self.u = method, shift, u
        structure = method.structure_for(u).failsafe
        self.matrix = Factored(structure, shift * compressed(method.mass, structure) - entries)

    def solve(self, b: Tracer) -> Tracer:
        return self.matrix.solve(b.reshape(-1)).reshape(b.shape)

    def lasting(self, v: Tracer) -> Tracer:
        """The part of a disturbance that does not decay."""
        return self.shift * self.solve(self.method.mass_times(v.reshape(-1)).reshape(v.shape))

    def correction(self, slope: Tracer) -> Tracer:
        step = self.solve(slope)
        return self.lasting(step) - step

    def is_singular(self) -> Tracer:
        v = scattered(self.u, 0)
        for _ in range(3):
            v, last = self.lasting(v), v
        return tnp.max(abs(v)) > 0.25 * tnp.max(abs(last))


class _Settling:
    def __init__(self, driver: Driver, method: ImplicitSolver) -> None:
        self.driver, self.method = driver, method
        self.inputs, self.held = driver.inputs, stop_gradient(driver.inputs)
        self.noise = NOISE[self.inputs.u0.dtype]

    def _solve(self, inputs: Inputs) -> Outcome:
        spec, args = self.driver.operands(inputs)
        outcome = spec.outcome(SolveRule(spec, self.driver.backend)(*args))
        report_new_path(System(self.driver.plan, inputs), outcome)
        return outcome

    def _field(self, inputs: Inputs, t: Tracer) -> VectorField:
        f = System(self.driver.plan, inputs._replace(t1=t)).field_near(t, -1)
        return VectorField(lambda u, _: f(u, t), timed=False)

    def _linearised(self, u: Tracer, t: Tracer) -> tuple[Tracer, _Shifted]:
        """J, and its systems with the least shift that rounding allows."""
        entries, _ = jacobian(self.method.structure_for(u), self._field(self.held, t), u, t)
        fastest = tnp.max(abs(entries))
        fastest = tnp.where(fastest > 0, fastest, (1 / (t - self.held.t0)).astype(u.dtype))
        shift = float(np.finfo(u.dtype).eps) / self.noise * fastest
        return entries, _Shifted(self.method, entries, shift, u)

    def _distance(self, u: Tracer, t: Tracer, before: Tracer) -> Tracer:
        """How far `u` is from rest, in tolerances; infinite if it drifts where nothing decays."""
        system, slope = self._linearised(u, t)[1], self._field(self.held, t)(u, t)
        allowed = self.held.tolerance.allowed(abs(u))
        drift = abs(system.lasting(system.solve(slope)))
        stays = tnp.all(drift <= NEAR * (allowed + self.noise * tnp.max(abs(u))))
        # Beside the null space there may be modes too slow for the shift, which only time shows.
        stays &= ~system.is_singular() | (rms((u - before) / allowed) <= NEAR)
        return tnp.where(stays, rms(system.correction(slope) / allowed), np.inf)

    def approach(self) -> _Leg:
        held = self.held

        def advance(last: _Leg) -> _Leg:
            end = tnp.where(last.number == 0, held.t1, held.t0 + GROWTH * (last.t - held.t0))
            own = held._replace(u0=last.u, t0=last.t, t1=end, maxiters=last.steps_left)
            outcome = self._solve(own)
            distance = self._distance(outcome.u, end, last.u)
            # A state that is near rest but leaving it has only passed by.
            rests = (distance <= NEAR) & (distance <= tnp.maximum(last.distance, STILL))
            left = last.steps_left - outcome.naccept - outcome.nreject
            return _Leg(
                last.number + 1,
                end,
                outcome.u,
                outcome.status % status.BLAME,
                left,
                distance,
                rests,
            )

        def goes_on(leg: _Leg) -> Tracer:
            return ~leg.rests & ~status.failed(leg.status) & (leg.number < MOST_LEGS)

        distance = Tracer(held.u0.dtype.type(0))
        first = _Leg(counter(), held.t0, held.u0, counter(), held.maxiters, distance, lift(False))
        return while_loop(goes_on, advance, first)

    def polished(self, leg: _Leg) -> Tracer:
        """The state of rest near the end of the last leg, with its derivatives."""
        t, held = leg.t, self._field(self.held, leg.t)

        def allowed(size: Tracer) -> Tracer:
            return STILL * self.held.tolerance.allowed(size)

        def correction(u: Tracer) -> Tracer:
            return self._linearised(u, t)[1].correction(held(u, t))

        u = newton(correction, leg.u, allowed, POLISHES).x
        if current() is ROOT or not (current().staging or leg.rests):
            return u
        entries, shifted = self._linearised(u, t)
        is_singular = shifted.is_singular() & leg.rests
        if current().staging or is_singular:  # compiled code solves over no time if it need not
            way = self._solve(self.inputs._replace(t1=tnp.where(is_singular, t, self.held.t0))).u
            u = u + tnp.where(is_singular, way - stop_gradient(way), 0.0)
        system = _Shifted(self.method, entries, tnp.where(is_singular, shifted.shift, 0.0), u)
        for _ in range(2):  # the second turn is for Hessians
            slope = self._field(self.inputs, t)(u, t)
            u = u - system.correction(slope - stop_gradient(slope))
        return u
