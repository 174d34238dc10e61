"""Advection, values between cells, uneven grids and rectangles, against closed forms."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.pde import Dirichlet, Grid1D, Grid2D, Neumann


def uneven(cells, start=0.0):
    s = np.linspace(0, 1, cells + 1)
    return Grid1D.from_faces(start + (s + s * s) / 2)


def means(grid, integral):
    return np.diff(integral(grid.faces)) / grid.dx


@pytest.mark.parametrize(("limiter", "order"), [("koren", 3), ("minmod", 2), ("upwind", 1)])
@pytest.mark.parametrize("velocity", [2.0, -2.0])
@pytest.mark.parametrize("make", [lambda n: Grid1D(1.0, n), uneven], ids=["even", "uneven"])
def test_the_order_of_advection(make, velocity, limiter, order):
    def error(cells):
        grid, ends = make(cells), (Dirichlet(1.0), Dirichlet(np.e))
        u = means(grid, np.exp)
        return abs(grid.advection(u, velocity, *ends, limiter=limiter) + velocity * u)[3:-3].max()

    assert np.log2(error(40) / error(80)) == pytest.approx(order, abs=0.25)


@pytest.mark.parametrize("velocity", [1.0, -1.0])
def test_blocks_of_two_solutes_move_whole_and_without_overshoot(velocity):
    grid, clean = uneven(100), Dirichlet(np.zeros(2))
    start = np.outer([1.0, 3.0], abs(grid.centers - 0.5) < 0.1)

    def slope(t, u):
        return grid.advection(u.reshape(2, -1), velocity, clean, clean).ravel()

    end = solve_ivp(slope, (0, 0.2), start.ravel(), "RK23", max_step=1e-3).y[:, -1].reshape(2, -1)
    assert end.min() > -1e-9 and (end.max(1) <= [1, 3]).all() and end[0].max() > 0.99
    np.testing.assert_allclose(end @ grid.dx, start @ grid.dx, rtol=1e-6)
    middles = [u @ (grid.dx * grid.centers) / (u @ grid.dx) for u in (start, end)]
    np.testing.assert_allclose(middles[1] - middles[0], 0.2 * velocity, atol=1e-3)


def test_diffusion_on_an_uneven_grid_is_of_second_order():
    def error(cells):
        grid, ends = uneven(cells), (Dirichlet(1.0), Neumann(np.e))
        offset = grid.diffusion(np.zeros(cells), 1.0, *ends)
        matrix = grid.diffusion(np.eye(cells), 1.0, *ends) - offset - np.eye(cells)
        return abs(np.linalg.solve(matrix.T, -offset) - np.exp(grid.centers)).max()  # u'' = u

    assert np.log2(error(20) / error(40)) == pytest.approx(2, abs=0.1)


def test_values_between_cells_and_their_derivatives(xp):
    grid, ends = uneven(8, start=2.0), (Dirichlet(5.0), Neumann(2.0))
    u, x = xp.asarray(np.outer(np.ones(3), 1 + 2 * grid.centers), np.float32), [2.0, 2.01, 2.6, 3.0]
    found = grid.at(u, x, *ends)
    assert found.shape == (3, 4) and found.dtype == np.float32
    np.testing.assert_allclose(node.cpu(found)[1], 1 + 2 * np.array(x), rtol=1e-6)
    slope = node.jit(node.grad(lambda x: grid.at(u[0], x, *ends)))
    assert float(slope(2.3)) == pytest.approx(2, rel=1e-4)
    for attempt in (slope, lambda x: grid.at(u, x, *ends)):
        with pytest.raises(ValueError, match=r"x must be within the grid, not 3\.1"):
            attempt(3.1)


def test_a_rectangle():
    grid = Grid2D.from_faces(uneven(60).faces, np.linspace(0, 2, 81))
    x, y = grid.centers
    u, along_x, along_y = np.exp(x - y), np.exp(grid.x.centers), np.exp(-grid.y.centers)
    sides = [Dirichlet(v) for v in (along_y, np.e * along_y, along_x, along_x / np.e**2)]
    inner, both = np.s_[..., 2:-2, 2:-2], np.stack([u, u])
    spread = grid.diffusion(both, (2.0, np.full((60, 81), 3.0)), *sides)
    np.testing.assert_allclose(spread[inner], 5 * both[inner], rtol=1e-3)
    carried = grid.advection(u, (np.full((61, 80), 2.0), -1.0), *sides)
    np.testing.assert_allclose(carried[inner], -3 * u[inner], rtol=1e-3)
    laplacian = grid.divergence(grid.gradient(u, *sides))
    np.testing.assert_allclose(laplacian, grid.diffusion(u, 1.0, *sides))
    assert Grid2D((1.0, 2.0), (4, 5)).y.dx == 0.4


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Grid1D.from_faces([0, 2, 1]), "rising"),
        (lambda: Grid2D(1.0, (3, 3)), "lengths must be a pair"),
        (lambda: uneven(4).advection(np.ones(4), np.ones(4), Neumann(), Neumann()), "each face"),
        (lambda: uneven(4).advection(np.ones(4), 1, Neumann(), Neumann(), limiter="x"), "koren"),
    ],
)
def test_mistakes(call, text):
    with pytest.raises(ValueError, match=text):
        call()
