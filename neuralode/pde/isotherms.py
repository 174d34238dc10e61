"""Sorption isotherms. Each is a dataclass of its parameters, so it can be fitted as it is."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from neuralode.pde.quantities import Quantity


class Isotherm:
    """The sorbed mass per mass of solid, s, in equilibrium with a dissolved concentration c."""

    def sorbed(self, c: Quantity) -> Any:
        """s(c)."""
        raise NotImplementedError

    def slope(self, c: Quantity) -> Any:
        """ds/dc."""
        raise NotImplementedError

    def retardation(self, c: Quantity, porosity: Quantity, solid_density: Quantity) -> Any:
        """R(c) = 1 + (1 - porosity) / porosity * solid_density * ds/dc."""
        return 1 + (1 - porosity) / porosity * solid_density * self.slope(c)


@dataclass(frozen=True)
class Linear(Isotherm):
    """s = k_d c."""

    k_d: Quantity

    def sorbed(self, c: Quantity) -> Any:
        return self.k_d * c

    def slope(self, c: Quantity) -> Any:
        return self.k_d * np.ones_like(c)


@dataclass(frozen=True)
class Langmuir(Isotherm):
    """s = s_max c / (c + k_l), so that half the sites are taken at c = k_l."""

    s_max: Quantity
    k_l: Quantity

    def sorbed(self, c: Quantity) -> Any:
        return self.s_max * c / (c + self.k_l)

    def slope(self, c: Quantity) -> Any:
        return self.s_max * self.k_l / (c + self.k_l) ** 2


@dataclass(frozen=True)
class Freundlich(Isotherm):
    """s = k_f cⁿ.

    The slope is taken at max(c, 0) + `floor`. For n < 1 it would be infinite at zero, and
    nothing would ever enter a clean column. Choose units in which c is well above the floor.
    """

    k_f: Quantity
    n: Quantity
    floor: ClassVar[float] = 1e-6

    def sorbed(self, c: Quantity) -> Any:
        return self.k_f * np.maximum(c, 0) ** self.n

    def slope(self, c: Quantity) -> Any:
        return self.k_f * self.n * (np.maximum(c, 0) + self.floor) ** (self.n - 1)
