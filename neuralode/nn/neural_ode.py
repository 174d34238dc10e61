"""A layer that integrates a network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.nn.layers import Layer
from neuralode.problems.definitions import ODEProblem
from neuralode.problems.solve import solve
from neuralode.tracing import trees
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import Tracer, lift


class NeuralODE(Layer):
    """The state at the end of `tspan` under u' = net(weights, u), from the input as its start.

    A batch is solved as one state, so it shares its steps. `solver` and `options` go to `solve`.
    """

    def __init__(
        self, net: Layer, tspan: Sequence[float] | np.ndarray, solver: Any = None, **options: Any
    ) -> None:
        if not isinstance(net, Layer):
            raise TypeError(f"NeuralODE needs a layer, such as MLP([2, 16, 2]), not {net!r}.")
        for name in sorted({"u0", "p", "saveat"} & set(options)):
            raise TypeError(
                f"NeuralODE maps its input to the final state, so it takes no {name}. For a "
                "trajectory, solve an ODEProblem whose right-hand side calls the network."
            )
        self.net, self.tspan, self.options = net, tspan, options
        self._solver = () if solver is None else (solver,)

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        return self.net.draw(rng)

    def _slope(self, u: np.ndarray, p: trees.Tree, t: float) -> np.ndarray:
        slope = self.net(p, u)
        if slope.shape != u.shape:
            raise ValueError(
                f"{self.net!r} turns shape {u.shape} into {slope.shape}, but in a NeuralODE it "
                "gives the state's rate of change. Make its last size equal to its first."
            )
        return slope

    def apply(self, weights: trees.Tree, x: Any) -> Any:
        traced = isinstance(x, Tracer)
        if traced and x.weak:
            x = promote(x, *trees.leaves(weights), inexact=True)[0]
        problem = ODEProblem(self._slope, x, self.tspan, weights)
        final = solve(problem, *self._solver, saveat=[self.tspan[1]], **self.options).u_final
        return lift(final, weak=False) if traced else final

    def __repr__(self) -> str:
        return f"NeuralODE({self.net!r}, {self.tspan})"
