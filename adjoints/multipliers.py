"""The continuous adjoint of M u' = f, which is Mᵀ λ' = -Jᵀ λ with J = ∂f/∂u.

The state's cotangent is Mᵀ λ, and λ is the *multiplier* of the equations. If M is singular, with
the algebraic equations P f = 0, any change that keeps to them has K du = M du - P ∂f/∂θ dθ, where
K = M + P J. So a cotangent Kᵀ μ, which may weigh algebraic unknowns, is worth Mᵀ μ for the state
and -Pᵀ μ for f's dependence on θ.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import unless_unseeded
from neuralode.solvers.integrate.algebraic import DAE
from neuralode.solvers.integrate.mass import Mass
from neuralode.solvers.interface import Step
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer


class Multiplier(NamedTuple):
    lam: Tracer
    largest: Tracer  # element so far

    def moved_to(self, lam: Tracer) -> "Multiplier":
        return Multiplier(lam, tnp.maximum(self.largest, tnp.max(abs(stop_gradient(lam)))))


def cotangent_of(mass: Mass, lam: Tracer) -> Tracer:
    return mass.transposed.times(lam.reshape(-1)).reshape(lam.shape)


def _algebraic_part(mass: Mass, lam: Tracer) -> Tracer:
    return mass.algebraic(lam.reshape(-1), transposed=True).reshape(lam.shape)


def multiplier_of(
    dae: DAE, u: Tracer, t: Tracer, cotangent: Tracer, pull: Callable[[Tracer], Tracer]
) -> tuple[Tracer, Tracer | None]:
    """λ for the cotangent of `u`, and any cotangent of f that θ gets at once. `pull` applies Jᵀ."""
    matrix = dae.linearised(u, t)[0]

    def solve(b: Tracer) -> Tracer:
        return unless_unseeded(b, matrix.solve(b.reshape(-1), transposed=True).reshape(u.shape))

    mu = solve(cotangent)
    if not dae.mass.is_singular:
        return mu, None
    # This keeps Mᵀ μ, and meets the adjoint's algebraic equations: Jᵀ λ is in the range of Mᵀ.
    return mu - _algebraic_part(dae.mass, solve(pull(mu))), -_algebraic_part(dae.mass, mu)


def as_cotangents(
    mass: Mass, start: Multiplier, step: Step, largest: Tracer, share: Tracer
) -> tuple[Tracer, Step]:
    """The sizes of a step's start, end and error, in the units of the `largest` cotangent.

    The algebraic part of λ jumps at a kink of f, however short the step. Only its integral counts,
    so its error is weighed by the `share` of the forward step that this one covers.
    """
    unit = largest / tnp.where(start.largest > 0, start.largest, 1.0)

    def size(x: Tracer, weight: Tracer) -> Tracer:
        x = stop_gradient(x)
        found = abs(cotangent_of(mass, x))
        return found + weight * abs(_algebraic_part(mass, x)) if mass.is_singular else found

    error = size(step.estimate, unit * share.astype(unit.dtype))
    return size(start.lam, unit), replace(step, u=size(step.u, unit), error=error)
