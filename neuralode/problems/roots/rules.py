"""A root as two operations: the search, which has no derivative, and the implicit derivative."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from neuralode.autodiff.forward import Pairs, mask_of, present, spread
from neuralode.autodiff.rules import Derivative
from neuralode.autodiff.sparsity import Dependence, jacobian_pattern, propagate, within_groups
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.interface import Structure
from neuralode.problems.roots.linearising import Linearisation
from neuralode.problems.roots.searching import Found, Method, Start, search
from neuralode.tracing import trees
from neuralode.tracing.ir import Graph, Value
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret

_Arguments = Sequence[Tracer]


def _residual(graph: Graph, theta: _Arguments, x: Tracer) -> Tracer:
    return Tracer(interpret(graph, [y.value for y in (*theta, x)])[0])


class _RootSearch(Rule):
    name = "root"
    iterates = True

    def __init__(self, graph: Graph, method: Method, layout: trees.TreeDef) -> None:
        self.key = self.graph, self.method, self.layout = graph, method, layout

    def primal(self, *args: Tracer) -> list[Tracer]:
        theta, start = trees.unflatten(self.layout, args)
        return trees.leaves(search(partial(_residual, self.graph, theta), self.method, start))


class _ImplicitRoot(Rule):
    """Gives a known root its derivatives, from J dx = -∂f/∂θ dθ: (x, *theta, *factors) → x."""

    name = "root"
    keeps_arrays = True

    def __init__(self, graph: Graph, structure: Structure | None) -> None:
        self.key = self.graph, self.structure = graph, structure
        self.theta = slice(1, len(graph.inputs))

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [args[0]]

    def _linearised(self, args: _Arguments) -> Linearisation:
        residual = partial(_residual, self.graph, args[self.theta])
        return Linearisation(residual, self(*args)[0], self.structure, args[self.theta.stop :])

    def _taped(
        self, args: _Arguments, active: Sequence[bool], x: Tracer
    ) -> tuple[Tape, list[Tracer], Tracer]:
        with Tape(reverse=False) as tape:
            theta = [tape.watch(y) if a else y for y, a in zip(args[self.theta], active)]
            return tape, list(compress(theta, active)), _residual(self.graph, theta, x)

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Arguments]:
        return self(*args), args

    def backward(
        self, active: Sequence[bool], args: _Arguments, cotangents: _Arguments
    ) -> list[Tracer | None]:
        near, active = self._linearised(args), active[self.theta]
        tape, watched, residual = self._taped(args, active, near.x)
        found = tape.pull(residual, -near.solve(cotangents[0], transposed=True), watched)
        return [None, *spread(active, found), *[None] * (len(args) - self.theta.stop)]

    def tangent(self, args: _Arguments, tangents: Sequence[Tracer | None]) -> list[Tracer]:
        near, given = self._linearised(args), tangents[self.theta]
        tape, watched, residual = self._taped(args, mask_of(given), near.x)
        return [-near.solve(tape.push(watched, present(given), residual))]

    def push(self, args: Sequence[Value], tangents: Sequence[Derivative]) -> Pairs:
        """`tangent` in place, where the adjoint of a stiff method can reverse it cheaply."""
        given = list(map(Tracer, args))
        (slope,) = self.tangent(given, [t if t is None else Tracer(t) for t in tangents])
        return [self(*given)[0].value], [slope.value]

    def dependence(
        self, sources: Sequence[Dependence], known: Sequence[np.ndarray | None]
    ) -> list[Dependence]:
        """An unknown depends on what any equation of its block does."""
        from scipy.sparse.csgraph import connected_components

        known = known[self.theta]
        (direct,) = propagate(self.graph, [*sources[self.theta], None], [*known, None])
        if self.structure is None:
            return [direct]
        contents = {k: x for k, x in enumerate(known) if x is not None}
        pattern = jacobian_pattern(self.graph, len(known), contents)
        if pattern is None:
            return [within_groups(direct, np.zeros(self.structure.size, int))]
        return [within_groups(direct, connected_components(pattern, directed=False)[1])]


def root_of_graph(graph: Graph, theta: _Arguments, method: Method, start: Start) -> Found:
    """The root of a graph of (*theta, x), with its derivatives in theta."""
    args, layout = trees.flatten(stop_gradient((list(theta), start)))
    x, is_coupled, is_unbracketed, is_unsolved, *factors = _RootSearch(graph, method, layout)(*args)
    (x,) = _ImplicitRoot(graph, method.structure)(x, *theta, *factors)
    return Found(x, is_coupled, is_unbracketed, is_unsolved, factors)
