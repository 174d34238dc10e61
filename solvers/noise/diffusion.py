"""A stochastic equation as its methods see it: a drift, a diffusion and the path that drives it."""

from collections.abc import Callable
from typing import NamedTuple

from neuralode.autodiff.tape import Tape
from neuralode.solvers.noise.brownian import BrownianPath
from neuralode.tracing import tnp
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

    def euler(self, u: Tracer, t: Tracer, dw: Tracer) -> Tracer:
        return self.form.applied(self.g(u, t), dw)

    # The rest are for noises that commute. A term whose mean is not zero takes differences of g:
    # g' jumps at a kink of g, and a derivative of the path would miss that jump.

    def ito(self, u: Tracer, t: Tracer, dw: Tracer, h: Tracer) -> Tracer:
        """Itô's integral over a step: g dW + ½ g g' (dW² - h)."""
        if self.form.is_additive:
            return self.euler(u, t, dw)
        with Tape(reverse=False) as tape:
            state = tape.watch(u)
            g = self.g(state, t)
        value = tape.values(g)
        bend = tape.push(state, self.form.applied(value, 0.5 * (dw * dw - h)), g)
        # General noise that commutes and is not additive has one column.
        return self.form.applied(value, dw) + bend.reshape(u.shape)

    def stratonovich(self, u: Tracer, t: Tracer, dw: Tracer) -> Tracer:
        """Stratonovich's integral over a step: g dW + ½ g g' dW²."""
        first = self.euler(u, t, dw)
        return first if self.form.is_additive else 0.5 * (first + self.euler(u + first, t, dw))

    def excess(self, u: Tracer, t: Tracer, h: Tracer) -> Tracer:
        """The mean of Stratonovich's integral over a step: ½ g g' h."""
        typical = tnp.sqrt(h.astype(u.dtype))
        return 0.5 * (self.stratonovich(u, t, typical) + self.stratonovich(u, t, -typical))
