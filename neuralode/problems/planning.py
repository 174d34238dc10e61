"""From a normalised problem to what the loop takes: a `Plan`, and the `Inputs` to run it on."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.problems.definitions import Event
from neuralode.problems.failures import inside_a_solve, may_warn
from neuralode.problems.functions.traced import (
    FunctionSpec,
    GraphFunction,
    Prepare,
    Prepared,
    require_no_memory,
    trace,
)
from neuralode.problems.kinds.delayed import Delayed
from neuralode.problems.kinds.stochastic import Stochastic
from neuralode.problems.normalising import NormalisedProblem, NormalisedTimedEvent
from neuralode.problems.times import END, SINGLE_EPSILON
from neuralode.problems.values import Settled, any_on_gpu, is_known, settled, to_real
from neuralode.solvers.integrate.plan import (
    Delays,
    Inputs,
    Noise,
    Placed,
    Plan,
    Trigger,
    UserFunction,
)
from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.methods.stochastic import StochasticSolver, default_for
from neuralode.tracing import tnp
from neuralode.tracing.devices import to_device
from neuralode.tracing.ir import Graph
from neuralode.tracing.tracer import Tracer, lift

FIRST_CAPACITY = 16  # firings that there is room for when the user sets no limit; then more
FEW_STEPS = 100  # whose roundings are never worth making good
SMALL_STATE = 100  # elements
MOST_FORESEEN = 1024  # firings up to a terminal one that get room unasked
LARGEST_UNSEEN = 100  # unknowns, beyond which even an eager f is traced once, for its sparsity


def plan_solve(problem: NormalisedProblem, prepare: Prepare) -> tuple[Plan, Inputs, Prepared]:
    """The plan, its inputs, which have no save times, and `f` as it was prepared.

    `prepare` traces or wraps a function.
    """
    found = _Collector(problem, prepare)
    f = FunctionSpec("f", problem.f, problem.p, problem.u0, tree=problem.tree)
    if problem.stochastic:
        f = f._replace(noise=problem.stochastic.noise)
    f = _with_past(f, problem.delayed) if problem.delayed else f
    rhs = found.place(f)
    solver, noise, delays = problem.solver, None, None
    if problem.stochastic:
        solver, noise = found.noise(problem.stochastic, f)
    if problem.delayed:
        slots = tuple(k for k, x in enumerate(found.theta) if x is f.slots[0])
        delays = Delays(found.add(problem.delayed.lags), slots)
    triggers = [
        found.trigger(event) if isinstance(event, Event) else found.timed_trigger(event)
        for event in problem.events
    ]
    with inside_a_solve():
        require_no_memory(found.prepared)
    solver = _with_mass_matrix(solver, problem.mass_matrix, problem.u0)
    problem.sensealg.check(solver)
    if isinstance(solver, ImplicitSolver):
        solver = fitted(solver, f, rhs, found.theta, problem.member)
    inputs = found.inputs()
    compensated = solver.gives_change and _rounding_may_tell(problem, inputs)
    # Where it costs nothing to speak of, one program serves with and without an atol of the user's.
    is_free = not problem.fixed_shapes and inputs.u0.size <= SMALL_STATE
    notes_sizes = problem.adaptive and (problem.default_atol or is_free) and may_warn()
    controls = problem.adaptive and solver.error_order is not None and problem.resolves_kinks
    plan = Plan(solver, rhs, tuple(triggers), problem.adaptive, compensated, notes_sizes, controls)
    is_explicit = solver.stability < np.inf and not isinstance(solver, ImplicitSolver)
    plan = plan._replace(names_stiffness=is_explicit and problem.adaptive and problem.throw)
    plan, prepared = plan._replace(noise=noise, delays=delays), found.prepared[0]
    # Eager members would each number their failures as they meet them.
    if not (problem.member and isinstance(prepared.failures, list)):
        plan = plan._replace(culprit=prepared.culprit)
    return plan, inputs, prepared


def _with_past(f: FunctionSpec, delayed: Delayed) -> FunctionSpec:
    u = stop_gradient(to_real(f.u))
    shape = (len(delayed.lags), *u.shape)
    # A slot of zeros would pass for a sparse matrix.
    slot = lift(np.ones(shape, u.dtype), weak=False)
    return f._replace(delayed=delayed, extra=(tnp.broadcast_to(u, shape),), slots=(slot,))


def _rounding_may_tell(problem: NormalisedProblem, inputs: Inputs) -> bool:
    """Whether the options force so many steps that their roundings could add up to rtol."""
    if inputs.u0.dtype != np.float32:
        return False
    steps = 0.0 if inputs.stops is None else float(len(inputs.stops))
    for limit in (inputs.dtmax, None if problem.adaptive else inputs.dt):
        if limit is not None:
            longest, length = settled(limit), problem.span.t1 - problem.span.t0
            if not (is_known(longest) and is_known(length)):
                return True
            steps += float(length / longest)
    rtol = settled(inputs.tolerance.rtol)
    allowed = float(rtol) / SINGLE_EPSILON if is_known(rtol) else 0.0
    return steps > max(allowed, FEW_STEPS)


class _Collector:
    """Gathers what the user's functions and events add to theta and to the stops."""

    def __init__(self, problem: NormalisedProblem, prepare: Prepare) -> None:
        self.problem, self.prepare = problem, prepare
        self.theta: list[Tracer] = []
        self.prepared: list[Prepared] = []
        self.stops = [problem.tstops]

    def place(self, spec: FunctionSpec, t: Tracer | None = None) -> Placed:
        """Prepare a function, which may be tried at the time `t`, by default the first."""
        spec = spec._replace(by_columns=not self.problem.sensealg.reverses, tree=self.problem.tree)
        with inside_a_solve():
            self.prepared.append(self.prepare(spec, self.problem.span.given[0] if t is None else t))
        function, theta, kinks, *_ = self.prepared[-1]
        start = len(self.theta)
        self.theta += theta
        self.stops += [forcing.kinks() for forcing in kinks]
        return Placed(function, start, len(self.theta))

    def add(self, x: Settled) -> int:
        self.theta.append(lift(x, weak=False))
        return len(self.theta) - 1

    def noise(self, stochastic: Stochastic, f: FunctionSpec) -> tuple[Solver, Noise]:
        """The diffusion, and a method that is right for it."""
        spec = f._replace(name="g", function=stochastic.g)
        g = self.place(spec)
        theta, t0 = self.theta[g.start : g.stop], self.problem.span.given[0]
        graph, known = _graph_of(spec, g.function, theta)
        result = graph.output_types[0] if graph else g.function(theta, to_real(f.u), t0)
        form, solver = stochastic.form(f.u, result.shape, graph, known), self.problem.solver
        assert isinstance(solver, StochasticSolver)
        solver = default_for(form) if stochastic.picks_method else solver
        solver.check(form)
        return solver, Noise(g, form)

    def trigger(self, event: Event) -> Trigger:
        p, u0, affect = self.problem.p, self.problem.u0, event.affect
        last = min(int(event.terminal or 0), np.iinfo(np.int32).max)
        capacity = 0 if self.problem.fixed_shapes else FIRST_CAPACITY
        return Trigger(
            affect=self.place(FunctionSpec("affect", affect, p, u0)) if affect else None,
            capacity=int(event.max_firings or (last if 0 < last <= MOST_FORESEEN else capacity)),
            limited=event.max_firings is not None,
            condition=self.place(FunctionSpec("condition", event.condition, p, u0, scalar=True)),
            direction=int(event.direction),
            terminal=last,
        )

    def timed_trigger(self, event: NormalisedTimedEvent) -> Trigger:
        problem, (affect, times, values, _) = self.problem, event
        extra = () if values is None else (values[0],)
        spec = FunctionSpec("affect", affect, problem.p, problem.u0, extra=extra)
        return Trigger(
            affect=self.place(spec, lift(times, weak=False)[0] if len(times) else None),
            capacity=len(times),
            times=self.add(problem.span.mirrored(times)),
            values=None if values is None else self.add(values),
        )

    def inputs(self) -> Inputs:
        problem, span, u0 = self.problem, self.problem.span, to_real(self.problem.u0)
        if problem.given_on_gpu and not any_on_gpu((u0, self.theta)):
            # p and times may reach the loop from the host or not at all: u0 takes the work there.
            u0 = u0 * lift(to_device(np.ones((), u0.dtype)))
        stops = span.stops(self.stops)
        return Inputs(
            *(u0, self.theta, lift(span.t0, weak=False), lift(span.t1, weak=False)),
            saves=lift(END, weak=False),
            stops=None if stops is None else lift(stops, weak=False),
            schedule=span.schedule(),
            sign=None if span.sign is None else lift(span.sign, weak=False),
            tolerance=problem.tolerance,
            dt=problem.dt,
            dtmax=problem.dtmax,
            maxiters=lift(np.int32(problem.maxiters), weak=False),
            key=problem.stochastic and problem.stochastic.key,
        )


def _graph_of(
    spec: FunctionSpec, function: UserFunction, theta: Sequence[Tracer], traces: bool = True
) -> tuple[Graph | None, Sequence[Tracer]]:
    """A function's graph and its theta. An eager one is traced for this, if it can be."""
    if traces and not isinstance(function, GraphFunction):
        with suppress(Exception):
            function, theta, *_ = trace(spec)
    return function.graph if isinstance(function, GraphFunction) else None, theta


def _with_mass_matrix(solver: Solver, matrix: object, u0: Tracer) -> Solver:
    if matrix is None:
        return solver
    if u0.is_complex:
        raise TypeError("A mass_matrix needs a real state. Split u0 into its two parts.")
    if not isinstance(solver, ImplicitSolver):
        raise ValueError(
            f"{solver!r} is explicit and cannot use a mass_matrix. Use Rodas5P() or BDF()."
        )
    return solver.with_mass_matrix(matrix, u0.size)


def fitted(
    solver: ImplicitSolver, f: FunctionSpec, rhs: Placed, theta: Sequence[Tracer], member: bool
) -> ImplicitSolver:
    """The method, with the structure of this Jacobian."""
    graph, theta = _graph_of(
        f, rhs.function, theta[rhs.start : rhs.stop], f.u.size > LARGEST_UNSEEN
    )
    return solver.for_problem(graph, theta, to_real(f.u), member)
