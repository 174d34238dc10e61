"""How much solute a medium holds at a concentration, and the reverse.

With the amount held as its state, a column conserves mass exactly, and an infinite retardation at
zero is only a flat start of the concentration.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.pde.quantities import checked, take
from neuralode.tracing.adapting import adapt
from neuralode.tracing.tracer import lift

TOP = 1.25  # of the table, whose unit is the largest concentration expected
_STEPS = np.linspace(0, 1, 161)  # its knots are at TOP s⁴, to crowd where an isotherm is steep
_GAUSS = _STEPS[:-1, None] + _STEPS[1] * (0.5 + np.array([-0.5, 0.5]) / 3**0.5)


class ConstantStorage:
    """Amounts are in units of `capacity`, so here they are the concentrations."""

    def __init__(self, retardation: Any) -> None:
        self.capacity = retardation

    def amount(self, c: Any) -> Any:
        return c

    def concentration(self, amount: Any) -> Any:
        return amount


class TabulatedStorage:
    """The integral of a retardation, for concentrations in units of `scale`."""

    def __init__(self, retardation: Callable[[Any], Any], scale: Any) -> None:
        self._knots = TOP * _STEPS**4
        points = np.append(self._knots[1:], TOP * _GAUSS**4)
        found = lift(adapt(retardation)(lift(scale * points, weak=False)))
        if found.shape not in ((), points.shape):
            raise ValueError(
                f"retardation(c) must return a value for each concentration, shape {points.shape}, "
                f"but returned shape {found.shape}. A network wants net(p, c[:, None])[:, 0]."
            )
        found = found + np.zeros_like(points)
        found = checked(found, (found > 0) & (found < np.inf), "retardation(c)", "positive", 1.0)
        at_knots, between = found[: len(_GAUSS)], found[len(_GAUSS) :].reshape(_GAUSS.shape)
        totals = np.cumsum(np.sum(between * (2 * TOP * _STEPS[1] * _GAUSS**3), axis=1))
        self.capacity = totals[-1] / TOP
        self._amounts = np.append(0.0, totals) / self.capacity
        self._slopes = np.append(totals[:1] / self._knots[1], at_knots) / self.capacity

    def amount(self, c: Any) -> Any:
        return _hermite(self._knots, self._amounts, self._slopes, c)

    def concentration(self, amount: Any) -> Any:
        return _hermite(self._amounts, self._knots, 1 / self._slopes, amount)


def _hermite(knots: Any, values: Any, slopes: Any, x: Any) -> Any:
    """The cubic with these values and slopes, and beyond the knots its tangent."""
    # The cubics join smoothly, so a solve need not treat their choice as a switch.
    still = stop_gradient(lift(x))
    k = np.clip(np.searchsorted(stop_gradient(lift(knots)), still) - 1, 0, len(_STEPS) - 2)
    width = take(knots, k + 1) - take(knots, k)
    chord = (take(values, k + 1) - take(values, k)) / width
    first, last, s = take(slopes, k), take(slopes, k + 1), (x - take(knots, k)) / width
    bend = s * (1 - s) * ((1 - s) * (first - chord) + s * (chord - last))
    rise = np.where(
        still > stop_gradient(lift(knots))[-1], chord + (s - 1) * last, s * chord + bend
    )
    return take(values, k) + width * np.where(still < 0, s * first, rise)
