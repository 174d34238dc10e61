"""Cell-centred finite volumes in one dimension, of second order.

Cells lie along the last axis, so the same calls serve a state and a whole saved solution.
Lengths, diffusivities and boundary values may all be traced.
"""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from neuralode.pde.limiters import limited_rise
from neuralode.pde.quantities import Quantity, as_numbers, checked, like, take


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
        self._faces: np.ndarray | None = None  # if they are uneven

    @classmethod
    def from_faces(cls, faces: ArrayLike) -> "Grid1D":
        """Uneven volumes between `faces`, which are fixed and rising. `dx` has each one's width.

        It is of second order if the widths change gradually.
        """
        faces = np.array(faces, float)
        if faces.ndim != 1 or len(faces) < 3 or not np.all(np.diff(faces) > 0):
            raise ValueError(f"faces must be three or more rising numbers, not {faces}.")
        grid = cls(faces[-1] - faces[0], len(faces) - 1)
        grid.dx, grid._faces = np.diff(faces), faces
        return grid

    @property
    def centers(self) -> np.ndarray:
        """The position of each cell's middle."""
        if self._faces is not None:
            return self._faces[:-1] + self.dx / 2
        return (np.arange(self.cells) + 0.5) * self.dx

    @property
    def faces(self) -> np.ndarray:
        """The positions of the `cells + 1` faces, both boundaries included."""
        return np.arange(self.cells + 1) * self.dx if self._faces is None else self._faces.copy()

    def gradient(self, u: np.ndarray, left: Boundary, right: Boundary) -> np.ndarray:
        """∂u/∂x at every face."""
        first = -self._outward_derivative(u, left, "left")
        last = self._outward_derivative(u, right, "right")
        between = (u[..., 1:] - u[..., :-1]) / like(self._spacing, u)
        return np.concatenate([first[..., None], between, last[..., None]], axis=-1)

    def divergence(self, flux: np.ndarray) -> np.ndarray:
        """∂flux/∂x in every cell, from its values at the faces."""
        _require_length(flux, self.cells + 1, "face")
        return (flux[..., 1:] - flux[..., :-1]) / like(self.dx, flux)

    def diffusion(
        self, u: np.ndarray, diffusivity: Quantity, left: Boundary, right: Boundary
    ) -> np.ndarray:
        """∂/∂x (D ∂u/∂x) in every cell. D is a number, or has a value at each face."""
        self._require_at_faces(diffusivity)
        return self.divergence(diffusivity * self.gradient(u, left, right))

    def advection(
        self,
        u: np.ndarray,
        velocity: Quantity,
        left: Boundary,
        right: Boundary,
        *,
        limiter: str = "koren",
    ) -> np.ndarray:
        """-∂(v u)/∂x in every cell, with no overshoot. v is a number, or has a value at each face.

        A boundary counts only where the flow enters. `limiter` is "koren", which is of third
        order, "minmod", or "upwind", of first order.
        """
        self._require_at_faces(velocity)
        rightward = np.maximum(velocity, 0) * self._carried(u, left, "left", limiter)
        leftward = np.minimum(velocity, 0) * self._carried(u, right, "right", limiter)
        return -self.divergence(rightward + leftward)

    def at(self, u: np.ndarray, x: ArrayLike, left: Boundary, right: Boundary) -> np.ndarray:
        """u at positions `x` within the grid, whose axes replace that of the cells.

        It is linear between the middles of cells, and from those to the boundaries.
        """
        ends = self.boundary_value(u, left, "left"), self.boundary_value(u, right, "right")
        values = np.concatenate([ends[0][..., None], u, ends[1][..., None]], axis=-1)
        first, last = self.faces[:1], self.faces[-1:]
        rounding, x = 1e-6 * self.length, as_numbers(x)
        within = (x >= first[0] - rounding) & (x <= last[0] + rounding)
        x = checked(x, within, "x", "within the grid", first[0])
        nodes = np.concatenate([first, self.centers, last])
        k = np.clip(np.searchsorted(nodes, x) - 1, 0, self.cells)
        share = like((x - take(nodes, k)) / (take(nodes, k + 1) - take(nodes, k)), u)
        return (1 - share) * take(values, k) + share * take(values, k + 1)

    def boundary_value(self, u: np.ndarray, boundary: Boundary, side: str) -> np.ndarray:
        """u on the "left" or "right" boundary itself."""
        return self._outward_derivative(u, boundary, side) * self._margin(side) + _edge(u, side)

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
        return boundary.outward_derivative(_edge(u, side), self._margin(side))

    def _margin(self, side: str) -> Quantity:
        """The distance from a boundary to the middle of its cell."""
        return self.dx / 2 if self._faces is None else float(_edge(np.asarray(self.dx), side)) / 2

    @property
    def _spacing(self) -> Quantity:
        """The distances between the middles of cells."""
        return self.dx if self._faces is None else np.diff(self.centers)

    def _require_at_faces(self, value: Quantity) -> None:
        if getattr(value, "shape", ())[-1:] not in ((), (1,)):
            _require_length(value, self.cells + 1, "face")

    def _carried(
        self, u: np.ndarray, inlet: Boundary, side: str, limiter: str, mixing: Quantity = 0.0
    ) -> np.ndarray:
        """u at every face, as a flow from `side` brings it there. `mixing` is D / |v|."""
        turn = 1 if side == "left" else -1
        entering, cells = self.boundary_value(u, inlet, side)[..., None], u[..., ::turn]
        widths = np.ones(self.cells) if self._faces is None else np.diff(self._faces)[::turn]
        before, own, after = np.append(0, widths[:-2]), widths[:-1], widths[1:]
        # The weights of the parabola that has the means of a cell and its two neighbours.
        scale = own / (before + own + after)
        weights = scale * after / (before + own), scale * (before + own) / (own + after)
        steps = np.diff(np.concatenate([entering, cells], axis=-1))
        behind, ahead = steps[..., :-1], steps[..., 1:]
        rise = like(weights[0], u) * behind + like(weights[1], u) * ahead
        slack = mixing / like(self._spacing, u)
        slack = slack[..., ::turn] if np.ndim(slack) else slack
        inner = cells[..., :-1] + limited_rise(limiter, rise, behind, ahead, slack)
        return np.concatenate([entering, inner, cells[..., -1:]], axis=-1)[..., ::turn]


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
