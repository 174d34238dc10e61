"""Cell-centred finite volumes in one dimension, of second order.

Cells lie along the last axis, so the same calls serve a state and a whole saved solution.
Lengths, diffusivities and boundary values may all be traced.
"""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

# A tracer or a CuPy array is typed as the NumPy array that it mimics.
Quantity = float | np.floating | np.ndarray


@dataclass(frozen=True)
class Dirichlet:
    """The boundary condition u = value."""

    value: Quantity

    def outward_derivative(self, inner: np.ndarray, distance: Quantity) -> np.ndarray:
        """∂u/∂n, given the value `inner` at `distance` inside the boundary."""
        return (self.value - inner) / distance


@dataclass(frozen=True)
class Neumann:
    """The boundary condition ∂u/∂n = derivative, n pointing outward. By default a closed end."""

    derivative: Quantity = 0.0

    def outward_derivative(self, inner: np.ndarray, distance: Quantity) -> np.ndarray:
        """∂u/∂n, in the shape of `inner`."""
        return self.derivative + np.zeros_like(inner)


@dataclass(frozen=True)
class Robin:
    """The boundary condition a u + b ∂u/∂n = value, n pointing outward."""

    a: Quantity
    b: Quantity
    value: Quantity = 0.0

    def outward_derivative(self, inner: np.ndarray, distance: Quantity) -> np.ndarray:
        """∂u/∂n, given the value `inner` at `distance` inside the boundary."""
        return (self.value - self.a * inner) / (self.a * distance + self.b)


Boundary = Dirichlet | Neumann | Robin


class Grid1D:
    """`cells` equal volumes that cover 0 ≤ x ≤ `length`."""

    def __init__(self, length: Quantity, cells: int) -> None:
        if not isinstance(cells, Integral) or cells < 2:
            raise ValueError(
                f"In Grid1D(length, cells), cells is an integer from 2, not {cells!r}."
            )
        if isinstance(length, Real):
            length = float(length)  # a NumPy float64 would promote a float32 state
            if not 0 < length < np.inf:
                raise ValueError(f"length must be positive and finite, not {length}.")
        self.length: Quantity = length
        self.cells: int = int(cells)
        self.dx: Quantity = length / self.cells

    @property
    def centers(self) -> np.ndarray:
        """The position of each cell's middle."""
        return (np.arange(self.cells) + 0.5) * self.dx

    @property
    def faces(self) -> np.ndarray:
        """The positions of the `cells + 1` faces, both boundaries included."""
        return np.arange(self.cells + 1) * self.dx

    def gradient(self, u: np.ndarray, left: Boundary, right: Boundary) -> np.ndarray:
        """∂u/∂x at every face."""
        first = -self._outward_derivative(u, left, "left")
        last = self._outward_derivative(u, right, "right")
        between = (u[..., 1:] - u[..., :-1]) / self.dx
        return np.concatenate([first[..., None], between, last[..., None]], axis=-1)

    def divergence(self, flux: np.ndarray) -> np.ndarray:
        """∂flux/∂x in every cell, from its values at the faces."""
        _require_length(flux, self.cells + 1, "face")
        return (flux[..., 1:] - flux[..., :-1]) / self.dx

    def diffusion(
        self, u: np.ndarray, diffusivity: Quantity, left: Boundary, right: Boundary
    ) -> np.ndarray:
        """∂/∂x (D ∂u/∂x) in every cell. D is a number, or has a value at each face."""
        if getattr(diffusivity, "shape", ())[-1:] not in ((), (1,)):
            _require_length(diffusivity, self.cells + 1, "face")
        return self.divergence(diffusivity * self.gradient(u, left, right))

    def boundary_value(self, u: np.ndarray, boundary: Boundary, side: str) -> np.ndarray:
        """u on the "left" or "right" boundary itself."""
        return self._outward_derivative(u, boundary, side) * (self.dx / 2) + _edge(u, side)

    def boundary_flux(
        self, u: np.ndarray, diffusivity: Quantity, boundary: Boundary, side: str
    ) -> np.ndarray:
        """-D ∂u/∂n: what diffuses out through the "left" or "right" end, per area and time."""
        return -diffusivity * self._outward_derivative(u, boundary, side)

    def _outward_derivative(self, u: np.ndarray, boundary: Boundary, side: str) -> np.ndarray:
        if not isinstance(boundary, Boundary):
            raise TypeError(
                f"The {side} boundary is Dirichlet(value), Neumann(derivative) or "
                f"Robin(a, b, value), not {boundary!r}."
            )
        _require_length(u, self.cells, "cell")
        return boundary.outward_derivative(_edge(u, side), self.dx / 2)


def _edge(u: np.ndarray, side: str) -> np.ndarray:
    if side not in ("left", "right"):
        raise ValueError(f'side is "left" or "right", not {side!r}.')
    return u[..., 0 if side == "left" else -1]


def _require_length(array: object, length: int, place: str) -> None:
    shape = getattr(array, "shape", None)
    if not shape or shape[-1] != length:
        found = f"a {type(array).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(
            f"Expected an array with a value for each {place}, {length} along the last axis, "
            f"but got {found}."
        )
