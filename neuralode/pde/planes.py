"""Finite volumes on a rectangle: a `Grid1D` along each of the last two axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuralode.pde.finite_volumes import Boundary, Grid1D
from neuralode.pde.quantities import Quantity

Pair = tuple[Quantity, Quantity]


class Grid2D:
    """`cells` = (nx, ny) volumes that cover `lengths`. A field is `u[..., i, j]`, with x first.

    `left` and `right` bound x, and `bottom` and `top` bound y. Their values are numbers, or have
    one for each cell along that side. `x` and `y` are the grids of the two directions.
    """

    def __init__(self, lengths: Pair, cells: tuple[int, int]) -> None:
        self.x, self.y = map(Grid1D, _pair(lengths, "lengths"), _pair(cells, "cells"))

    @classmethod
    def from_faces(cls, x_faces: ArrayLike, y_faces: ArrayLike) -> "Grid2D":
        """Uneven volumes, as `Grid1D.from_faces` makes them."""
        grid = cls((1.0, 1.0), (2, 2))
        grid.x, grid.y = Grid1D.from_faces(x_faces), Grid1D.from_faces(y_faces)
        return grid

    @property
    def centers(self) -> tuple[np.ndarray, ...]:
        """The x and the y of each cell's middle."""
        return tuple(np.meshgrid(self.x.centers, self.y.centers, indexing="ij"))

    def gradient(
        self, u: np.ndarray, left: Boundary, right: Boundary, bottom: Boundary, top: Boundary
    ) -> tuple[np.ndarray, np.ndarray]:
        """∂u/∂x at the (nx + 1, ny) faces across x, and ∂u/∂y at the (nx, ny + 1) across y."""
        return _along_x(self.x.gradient, u, left, right), self.y.gradient(u, bottom, top)

    def divergence(self, flux: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """That of a flux whose two components lie where those of `gradient` do."""
        across_x, across_y = _pair(flux, "flux")
        return _along_x(self.x.divergence, across_x) + self.y.divergence(across_y)

    def diffusion(
        self,
        u: np.ndarray,
        diffusivity: Any,
        left: Boundary,
        right: Boundary,
        bottom: Boundary,
        top: Boundary,
    ) -> np.ndarray:
        """∇·(D ∇u). D is a number, or a pair for the two directions, of numbers or face values."""
        is_pair = isinstance(diffusivity, (tuple, list))
        if not is_pair and np.ndim(diffusivity):
            raise ValueError("diffusivity is a number or a pair (Dx, Dy), with values at faces.")
        in_x, in_y = _pair(diffusivity, "diffusivity") if is_pair else (diffusivity, diffusivity)
        along_x = _along_x(self.x.diffusion, u, _turned(in_x), left, right)
        return along_x + self.y.diffusion(u, in_y, bottom, top)

    def advection(
        self,
        u: np.ndarray,
        velocity: Pair,
        left: Boundary,
        right: Boundary,
        bottom: Boundary,
        top: Boundary,
        *,
        limiter: str = "koren",
    ) -> np.ndarray:
        """-∇·(v u), as `Grid1D.advection`. v is a pair, of numbers or of values at the faces."""
        in_x, in_y = _pair(velocity, "velocity")
        along_x = _along_x(self.x.advection, u, _turned(in_x), left, right, limiter=limiter)
        return along_x + self.y.advection(u, in_y, bottom, top, limiter=limiter)


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not (isinstance(value, (tuple, list)) or np.ndim(value)) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, for x and for y, not {value!r}.")
    return value[0], value[1]


def _turned(x: Any) -> Any:
    if np.ndim(x) == 1:
        raise ValueError(f"Expected a number, or an array with axes for x and y, not {x.shape}.")
    return np.swapaxes(x, -1, -2) if np.ndim(x) else x


def _along_x(method: Callable[..., np.ndarray], u: Any, *args: Any, **options: Any) -> np.ndarray:
    return _turned(method(_turned(u), *args, **options))
