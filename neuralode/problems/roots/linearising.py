"""The Jacobian of a residual at a point, and linear systems with it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.linalg.factored import Factored, unless_unseeded
from neuralode.linalg.interface import Structure
from neuralode.tracing import tnp
from neuralode.tracing.primitives.elementwise import SCALE
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import bind

Residual = Callable[[Tracer], Tracer]


class Linearisation:
    """`residual` about `x`. Without a `structure`, each element depends on its own unknown alone.

    An infinite slope, as of √x at 0, counts as a very large one, from which Newton's method moves
    on. Any `factors` that are given must be those of this Jacobian.
    """

    def __init__(
        self,
        residual: Residual,
        x: Tracer,
        structure: Structure | None,
        factors: Sequence[Tracer] | None = None,
    ) -> None:
        self.residual, self.x, self.structure, self._factors = residual, x, structure, factors
        with Tape(reverse=False) as self._tape:
            self._unknown = self._tape.watch(x)
            self._result = residual(self._unknown)
        self.value = self._tape.values(self._result)
        if structure is None:
            entries = self.times(tnp.ones_like(x))
        else:
            entries = structure.assemble(lambda v: self.times(v).reshape(-1), self._pulled)
        self._is_infinite = tnp.isinf(entries)
        large = float(np.finfo(x.dtype).max) ** 0.5
        self.entries = tnp.where(self._is_infinite, tnp.copysign(large, entries), entries)

    def _seed(self, v: Operand) -> Tracer:
        return lift(v).astype(self.x.dtype).reshape(self.x.shape)

    def times(self, v: Operand) -> Tracer:
        return self._tape.push(self._unknown, self._seed(v), self._result)

    def _pulled(self, v: Operand) -> Tracer:
        return self._tape.pull(self._result, self._seed(v), self._unknown).reshape(-1)

    @property
    def is_steep(self) -> Tracer:
        """Whether each equation has an infinite slope."""
        if self.structure is None:
            return self._is_infinite
        rows = self.structure.collect_rows(self._is_infinite.astype(self.x.dtype))
        return rows.reshape(self.x.shape) > 0

    @cached_property
    def factored(self) -> Factored | None:
        if self.structure is None:
            return None
        return Factored(self.structure, self.entries, self._factors)

    def solve(self, b: Tracer, transposed: bool = False) -> Tracer:
        """J⁻¹ b, or J⁻ᵀ b. It is zero if `b` is, even where J is singular."""
        if self.factored is None:
            return Tracer(bind(SCALE, b.value, (1 / self.entries).value))
        return unless_unseeded(b, self.factored.solve(b.reshape(-1), transposed).reshape(b.shape))

    def chord(self, x: Tracer) -> Tracer:
        """The correction at any point, with this Jacobian."""
        return self.solve(self.value if x is self.x else self.residual(x))
