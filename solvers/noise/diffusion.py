"""A stochastic equation as its methods see it: a drift, a diffusion and the path that drives it."""

from collections.abc import Callable
from typing import NamedTuple

from neuralode.autodiff.tape import Tape
from neuralode.solvers.noise.brownian import BrownianPath
from neuralode.tracing.ir import Shape
from neuralode.tracing.tracer import Tracer


class NoiseForm(NamedTuple):
    """How g turns a Brownian increment into a change of the state."""

    shape: Shape  # of W
    is_general: bool  # whether g has a last axis of noises; if not, it multiplies W elementwise
    is_ito: bool
    is_additive: bool  # whether g is known to ignore the state
    commutes: bool  # whether it is known that no noise changes the g of another

    def applied(self, g: Tracer, dw: Tracer) -> Tracer:
        return (g * dw).sum(axis=-1) if self.is_general else g * dw


class Diffusion(NamedTuple):
    g: Callable[[Tracer, Tracer], Tracer]  # of u and t
    form: NoiseForm
    path: BrownianPath
    owed: Tracer | None = None  # see `Walk`

    def increment(self, t: Tracer, h: Tracer) -> Tracer:
        dw = self.path.increment(t, h)
        return dw if self.owed is None else dw + self.owed

    def change(self, u: Tracer, t: Tracer, dw: Tracer, weight: Tracer | None = None) -> Tracer:
        """g dW, and with a `weight` for each noise ½ Σ weight (∂g/∂u) g, if the noises commute."""
        if weight is None or self.form.is_additive:
            return self.form.applied(self.g(u, t), dw)
        with Tape(reverse=False) as tape:
            state = tape.watch(u)
            g = self.g(state, t)
        value = tape.values(g)
        bend = tape.push(state, self.form.applied(value, 0.5 * weight), g)
        # General noise that commutes and is not additive has one column.
        return self.form.applied(value, dw) + bend.reshape(u.shape)
