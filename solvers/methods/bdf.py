"""The backward differentiation formulas of orders 1 to 5, on steps of any lengths.

The history is in modified divided differences (Hairer, Nørsett and Wanner, III.5). With τ[j] the
time since the j-th last step ended, τ[0] = 0, and φ[j] the j-th divided difference of the solution
times τ[1] ... τ[j], a step of order k is

    ψ[j]  = φ[j] Π (h + τ[i-1]) / τ[i],  for i up to j
    a[j]  = Σ h / (h + τ[i-1]),          for i up to j
    u1    = u + Σ ψ[j] + c,              for j up to k
    M (Σ a[j] ψ[j] + a[k] c) = h f(u1, t + h)

and the next differences are φ[1] = u1 - u, φ[j+1] = φ[j] - ψ[j].
"""

from collections.abc import Sequence
from copy import copy
from functools import reduce
from itertools import accumulate
from operator import add, mul
from typing import NamedTuple, Self

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.algebraic import DAE
from neuralode.solvers.interface import Pass, Step, VectorField
from neuralode.solvers.methods.implicit import ImplicitSolver
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.solvers.norms import Tolerance
from neuralode.solvers.stiff.corrector import REPEATABLE, REPEATED, USUAL, Corrector
from neuralode.solvers.stiff.iteration_matrix import IterationMatrix
from neuralode.solvers.stiff.order_control import (
    HIGHEST,
    Held,
    OrderController,
    VariableOrderStep,
)
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer

_EFFORTS = {Pass.ONCE: USUAL, Pass.FIRST: REPEATABLE, Pass.AGAIN: REPEATED}
_ORDERS = range(1, HIGHEST + 1)


class Differences(NamedTuple):
    """A start counts as two points at one time, whose first difference is the velocity."""

    phi: list[Tracer]
    tau: list[Tracer]  # from τ[1] on
    known: Tracer  # how many of them stand for steps that were taken
    offset: Tracer | None  # of a DAE's start from its algebraic equations, within the tolerance


def _sum(weights: Sequence[Tracer], terms: Sequence[Tracer]) -> Tracer:
    return reduce(add, map(mul, weights, terms))


class BDF(ImplicitSolver[Differences]):
    """Orders 1 to 5, reusing its factors for many steps: for large stiff systems and DAEs."""

    order, error_order, degree = HIGHEST, HIGHEST - 1, HIGHEST
    evaluations, kept = 0, 2
    gives_change = chooses = True
    _corrector: Corrector | None = None
    _order: Tracer

    def at_work(self, u: Tracer, within: Tolerance, role: Pass) -> Self:
        matrix = IterationMatrix.blank(self.structure_for(u), self.mass, u.dtype)
        working = copy(self)
        working._corrector = Corrector(matrix, within, _EFFORTS[role])
        return working.held_to(within)

    def held_to(self, within: Tolerance) -> Self:
        assert self._corrector is not None
        held, within = copy(self), stop_gradient(within)
        held._corrector = self._corrector._replace(within=within)
        held.controller = OrderController(within)
        return held

    def choose(self, state: Differences, memory: Held) -> Tracer:
        return tnp.minimum(memory.order, state.known)

    def as_chosen(self, choice: Tracer | None) -> Self:
        assert choice is not None
        chosen = copy(self)
        chosen._order = choice
        return chosen

    def transposed(self) -> ImplicitSolver:  # type: ignore[override]
        """A continuous adjoint starts again at each save time, which suits a one-step method."""
        return Rodas5P()._with(self.mass, self.structure).transposed()

    def init(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer) -> Differences:
        offset = None
        if self.mass is not None:
            dae = DAE(self.structure_for(u), self.mass, f)
            offset = dae.correction(u, t) if self.mass.is_singular else None
            slope = dae.velocity(u if offset is None else u - offset, t)
        phi = [slope, *[tnp.zeros_like(u)] * (HIGHEST - 1)]
        return Differences(phi, [Tracer(u.dtype.type(0))] * HIGHEST, counter(1), offset)

    def step(
        self, f: VectorField, u: Tracer, state: Differences, t: Tracer, h: Tracer
    ) -> Step[Differences]:
        if self._corrector is None:
            raise TypeError("BDF() solves an ODEProblem, and cannot step inside another method.")
        k, tau, length = self._order, stop_gradient(state.tau), stop_gradient(h).astype(u.dtype)
        spans = [length, *[length + x for x in tau]]
        ratios = [
            tnp.where(j <= state.known, span / tnp.where(old > 0, old, 1.0), 0.0)
            for j, span, old in zip(_ORDERS, spans, tau)
        ]
        psi = list(map(mul, accumulate(ratios, mul), state.phi))
        shares = [length / span for span in spans]
        used = [(j <= k).astype(u.dtype) for j in _ORDERS]
        leading = _sum(used, shares)
        ahead = _sum(used, psi)
        given = _sum([x * a / leading for x, a in zip(used, accumulate(shares))], psi)
        start = u if state.offset is None else u - state.offset
        # With these two kept, a first derivative needs nothing of the history.
        correction, evaluations = self._corrector(
            f, t + h, f.keep(start + ahead), given, length / leading
        )
        phi = [ahead + correction]
        for x in psi:
            phi.append(phi[-1] - x)

        def error(order: Tracer) -> Tracer:
            return _sum([tnp.where(order == j, shares[j], 0.0) for j in _ORDERS], phi[1:])

        change = phi[0] if state.offset is None else phi[0] - state.offset
        offset = None if state.offset is None else tnp.zeros_like(u)
        known = tnp.minimum(state.known + 1, HIGHEST)
        return VariableOrderStep(
            *(u + change, Differences(phi[:-1], spans[:-1], known, offset), error(k), [change]),
            change=change,
            evaluations=evaluations,
            error_order=k,
            lower=error(k - 1),
            higher=error(k + 1),
            may_rise=state.known > k,
        )

    def dense(
        self, f: VectorField, u: Tracer, step: Step[Differences], t: Tracer, h: Tracer
    ) -> list[Tracer]:
        """The polynomial that the corrector fitted, from Newton's form."""
        phi, tau = step.state.phi, stop_gradient(step.state.tau)
        terms: list[list[Tracer]] = [[step.stages[0]], *[[] for _ in phi[1:]]]
        zero, length = tnp.zeros_like(tau[0]), tau[0]
        basis = [-length / tau[1], length / tau[1]]  # the weights of s, s², ... in that of φ[j]
        for j in _ORDERS[1:]:
            for own, weight in zip(terms, basis):
                own.append(tnp.where(j <= self._order, weight, 0.0) * phi[j - 1])
            if j < HIGHEST:
                pairs = zip([zero, *basis], [*basis, zero])
                basis = [(length * x + (tau[j - 1] - length) * y) / tau[j] for x, y in pairs]
        return [reduce(add, own) for own in terms]
