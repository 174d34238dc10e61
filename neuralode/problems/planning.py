"""Fitting a method to a problem: its mass matrix, and how its Jacobian is stored."""

from collections.abc import Sequence
from contextlib import suppress

from neuralode.adjoints.base import Sensealg
from neuralode.errors import NeedsEagerSteps
from neuralode.problems.traced import Role, trace
from neuralode.problems.values import to_real
from neuralode.solvers.integrate.system import Placed, Plan, Trigger
from neuralode.solvers.interface import Solver
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.tracing.tracer import Tracer

LARGEST_UNSEEN = 100  # unknowns, beyond which even an eager f is traced once, for its sparsity


def plan_solve(
    solver: Solver,
    sensealg: Sensealg,
    adaptive: bool,
    mass_matrix: object,
    f: Role,
    rhs: Placed,
    theta: Sequence[Tracer],
    triggers: tuple[Trigger, ...],
    member: bool,
    compiled: bool,
) -> Plan:
    """All that fixes the loop of a solve, which may be that of an ensemble's `member`."""
    if mass_matrix is not None:
        if f.u.is_complex:
            raise TypeError("A mass_matrix needs a real state. Split u0 into its two parts.")
        if not isinstance(solver, ImplicitSolver):
            raise ValueError(f"{solver!r} is explicit and cannot use a mass_matrix. Use Rodas5P().")
        solver = solver.with_mass_matrix(mass_matrix, f.u.size)
    sensealg.check(solver)
    if not isinstance(solver, ImplicitSolver):
        return Plan(solver, rhs, triggers, adaptive)
    function, theta = rhs.function, theta[rhs.start : rhs.stop]
    if f.u.size > LARGEST_UNSEEN and not hasattr(function, "graph"):
        with suppress(Exception):  # an f that cannot be traced has a dense Jacobian
            function, theta, _ = trace(f)
    solver = solver.for_problem(getattr(function, "graph", None), theta, to_real(f.u), member)
    if solver.structure and solver.structure.eager and compiled:
        raise NeedsEagerSteps(
            f"The Jacobian of these {f.u.size:,} unknowns is sparse but no narrow band. It "
            "is factored by SuperLU, which compiled code cannot call.",
            "Pass compile=False to accept this. docs/stiff.md says what hides a band.",
        )
    return Plan(solver, rhs, triggers, adaptive)
