"""Flowing columns, and pieces for writing a partial differential equation as a right-hand side."""

from neuralode.pde.columns import Column
from neuralode.pde.finite_volumes import Dirichlet, Grid1D, Neumann, Robin
from neuralode.pde.isotherms import Freundlich, Isotherm, Langmuir, Linear
from neuralode.pde.planes import Grid2D

__all__ = [
    "Column", "Dirichlet", "Freundlich", "Grid1D", "Grid2D", "Isotherm", "Langmuir", "Linear",
    "Neumann", "Robin",
]  # fmt: skip
