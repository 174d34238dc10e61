"""The factors of M - gamma ∂f/∂u, kept from step to step for as long as that pays.

They only decide how fast an iteration converges, never to what. So they live in refs, outside the
state that is selected, stored and differentiated, and each pass over a solve has its own.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from neuralode.linalg.factored import Factored
from neuralode.linalg.interface import Structure
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.integrate.mass import Mass, compressed
from neuralode.solvers.interface import VectorField
from neuralode.tracing import tnp
from neuralode.tracing.ir import Type, Value
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, stage_closed

MOST_DRIFT = 1.7  # of gamma, as a factor either way, for which the factors still serve
CHEAPEST, DEAREST = 4, 50  # iterations that new factors are taken to cost


class Iterated(NamedTuple):
    x: Tracer
    iterations: Tracer
    converged: Tracer


@lru_cache(maxsize=64)
def _factor_types(structure: Structure, dtype: np.dtype) -> list[Type]:
    def factors(entries: Value) -> list[Value]:
        return [x.value for x in Factored(structure, Tracer(entries)).factors]

    return stage_closed(factors, [Type(compressed(None, structure).shape, dtype)]).output_types


class IterationMatrix:
    """`refs` hold its gamma, the solves and the iterations that it has served, and its factors.

    Eager factors may be laid out in another way, and are simply an attribute.
    """

    def __init__(self, structure: Structure, mass: Mass | None, refs: Sequence[Ref]) -> None:
        self.structure, self.mass, self.refs = structure, mass, refs
        self.gamma, self.solves, self.iterations, *self.factors = refs
        self.eager_factors: Sequence[Tracer] = ()
        # Elimination costs about as many substitutions as a third of a row of the factors.
        types = _factor_types(structure, self.gamma.dtype)
        row = sum(x.size for x in types if x.dtype.kind == "f") / structure.size
        self.price = int(np.clip(row / 3, CHEAPEST, DEAREST))

    @staticmethod
    def blank(structure: Structure, mass: Mass | None, dtype: np.dtype) -> "IterationMatrix":
        """One whose gamma of zero suits no step."""
        like = _factor_types(structure, dtype) if current().staging else []
        refs = [Ref.new((), kind) for kind in (dtype, np.int32, np.int32)]
        return IterationMatrix(structure, mass, refs + [Ref.new(x.shape, x.dtype) for x in like])

    def solve(self, b: Tracer, transposed: bool = False) -> Tracer:
        factors = [ref.read() for ref in self.factors] or self.eager_factors
        system = Factored(self.structure, self.gamma.read(), factors)  # it needs no entries
        return system.solve(b.reshape(-1), transposed).reshape(b.shape)

    def damping(self, gamma: Tracer) -> Tracer:
        """Between the weights that make up for an old gamma in the slow and the stiff modes."""
        return 2 / (1 + gamma / self.gamma.read())

    def _renew(self, f: VectorField, u: Tracer, gamma: Tracer) -> None:
        entries, _ = jacobian(self.structure, f, u, gamma)
        matrix = compressed(self.mass, self.structure).astype(u.dtype) - gamma * entries
        factors = Factored(self.structure, matrix).factors
        for ref, x in zip(self.factors, factors):
            ref.write(x)
        self.eager_factors = () if self.factors else factors
        self.gamma.write(gamma)
        self.solves.write(0)
        self.iterations.write(0)

    def converge(
        self,
        iterate: Callable[[Tracer, Tracer], Iterated],
        start: Iterated,
        f: VectorField,
        point: Callable[[Tracer], Tracer],
        gamma: Tracer,
        renewals: int,
    ) -> Iterated:
        """Run `iterate(x, is_fresh)`, renewing the factors at `point(x)` each time that it fails.

        The first renewal goes back to the `start`, since old factors may have led `x` anywhere.
        """

        def attempt(state: tuple[Iterated, Tracer, Tracer]) -> tuple[Iterated, Tracer, Tracer]:
            last, renews, renewed = state
            x = tnp.where(renewed > 0, last.x, start.x)
            cond(renews, lambda: self._renew(f, point(x), gamma), lambda: None)
            found = iterate(x, renews)
            self._account(found.iterations)
            total = found._replace(iterations=last.iterations + found.iterations)
            return total, lift(True), renewed + counter(renews)

        drift = self.gamma.read() / gamma
        serves = (drift < MOST_DRIFT) & (drift > 1 / MOST_DRIFT)
        return while_loop(
            lambda s: ~s[0].converged & (s[2] < renewals), attempt, (start, ~serves, counter())
        )[0]

    def _account(self, iterations: Tracer) -> None:
        """Give the factors up once a solve costs more than their average, price included."""
        solves, spent = self.solves.read() + 1, self.iterations.read() + iterations
        self.solves.write(solves)
        self.iterations.write(spent)
        is_worn = (iterations - 1) * solves > spent + self.price
        self.gamma.write(tnp.where(is_worn, 0.0, self.gamma.read()))
