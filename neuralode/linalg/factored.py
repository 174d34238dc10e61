"""Linear systems that are factored once, solved often and differentiated.

Derivatives never enter the factorisation. From A x = b follows A dx = db - dA x, so a tangent or
a cotangent costs one more substitution with the same factors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.compiler.runtime.running import run
from neuralode.linalg.interface import Structure
from neuralode.tracing import tnp
from neuralode.tracing.devices import any_on_device
from neuralode.tracing.ir import Graph, Type, Value, type_of
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.elementwise import SCALE
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import (
    bind,
    current,
    interpret,
    stage_closed,
)


def finite_part(x: Tracer) -> Tracer:
    return tnp.where(abs(x) < np.inf, x, 0.0)


def unless_unseeded(seed: Tracer, solution: Tracer) -> Tracer:
    """A zero `seed` gives exactly zero, even through a singular matrix.

    A finite solution is left alone: a seed of zero may still have a derivative, as in a Hessian.
    """
    return tnp.where(tnp.isfinite(solution) | tnp.any(seed != 0), solution, 0.0)


class _Routine(Rule):
    """A part of the linear algebra. It is given nothing that has a derivative."""

    structure: Structure

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        raise NotImplementedError

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def on_gpu(self, *args: np.ndarray) -> Sequence[Value]:
        return run(_graph(self, *map(type_of, args)), args)

    def primal(self, *args: Tracer) -> list[Tracer]:
        values = [x.value for x in args]
        if current().staging:
            graph = _graph(self, *map(type_of, values))
            # A function around one routine would only copy its results.
            found = control.call(graph, *values) if len(graph.ops) > 1 else interpret(graph, values)
            return list(map(Tracer, found))
        known = [x.known() for x in args]
        return list(map(Tracer, (self.on_gpu if any_on_device(known) else self.on_host)(*known)))


@lru_cache(maxsize=64)
def _graph(routine: _Routine, *types: Type) -> Graph:
    return stage_closed(lambda *xs: [x.value for x in routine.staged(*map(Tracer, xs))], types)


class _Factor(_Routine):
    def __init__(self, structure: Structure) -> None:
        self.key = self.structure = structure

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return self.structure.factor(*args)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return self.structure.factor_on_host(*args)


class _Substitute(_Routine):
    def __init__(self, structure: Structure, transposed: bool) -> None:
        self.key = self.structure, self.transposed = structure, transposed

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return [self.structure.substitute(args[1:], args[0], self.transposed)]

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return [self.structure.substitute_on_host(args[1:], args[0], self.transposed)]

    def on_gpu(self, *args: np.ndarray) -> Sequence[Value]:
        return super().on_gpu(args[0], *self.structure.for_gpu(args[1:]))


def _scaled(seed: Tracer, x: Tracer) -> Tracer:
    return Tracer(bind(SCALE, seed.value, x.value))


_Solved = tuple[Tracer, "Factored"]


class _ImplicitDerivative(Rule):
    """Gives a solution that is already known its derivatives: (x, b, A, *factors) → x."""

    def __init__(self, structure: Structure, transposed: bool) -> None:
        self.key = self.structure, self.transposed = structure, transposed

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [args[0]]

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Solved]:
        (x,) = self(*args)
        return [x], (x, Factored(self.structure, args[2], args[3:]))

    def backward(
        self, active: Sequence[bool], residuals: _Solved, cotangents: Sequence[Tracer]
    ) -> list[Tracer | None]:
        (x, system), (seed,), spread = residuals, cotangents, self.structure.spread
        y = unless_unseeded(seed, system.solve(seed, not self.transposed))
        along = self.structure.spread_along_rows
        outer = _scaled(spread(-y), along(x)) if self.transposed else _scaled(along(-y), spread(x))
        return [None, y, outer, *[None] * len(system.factors)]

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        (x,), change, entries = self(*args), tangents[1], tangents[2]
        if entries is not None:
            shift = times(self.structure, entries, x, self.transposed)
            change = -shift if change is None else change - shift
        system = Factored(self.structure, args[2], args[3:])
        return [None if change is None else system.solve(change, self.transposed)]


def times(structure: Structure, entries: Tracer, x: Tracer, transposed: bool = False) -> Tracer:
    """The product of a compressed matrix, or of its transpose, with a vector."""
    if transposed:
        return structure.collect(entries * structure.spread_along_rows(x))
    return structure.collect_rows(entries * structure.spread(x))


class Factored:
    """A compressed matrix with its LU factors. If it is singular, solutions are not finite."""

    def __init__(
        self, structure: Structure, entries: Tracer, factors: Sequence[Tracer] | None = None
    ) -> None:
        self.structure, self.entries = structure, entries
        factors = _Factor(structure)(stop_gradient(entries)) if factors is None else factors
        self.factors = [stop_gradient(x) for x in factors]

    def solve(
        self, b: Tracer, transposed: bool = False, keep: Callable[[Tracer], Tracer] = lambda x: x
    ) -> Tracer:
        """The vector x with A x = b, or Aᵀ x = b. `keep` may store it, or supply it."""
        x = keep(_Substitute(self.structure, transposed)(stop_gradient(b), *self.factors)[0])
        return _ImplicitDerivative(self.structure, transposed)(x, b, self.entries, *self.factors)[0]
