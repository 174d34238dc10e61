import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import neuralode as node
from neuralode.pde import Dirichlet, Freundlich, Grid1D, Langmuir, Linear, Neumann, Robin
from neuralode.tracing.devices import to_host

# u = exp(x) on (0, 1) has ∂u/∂n = -1 on the left and e on the right.
LEFT = [Dirichlet(1.0), Neumann(-1.0), Robin(2.0, 3.0, -1.0)]
RIGHT = [Dirichlet(np.e), Neumann(np.e), Robin(2.0, 3.0, 5 * np.e)]


def orders(errors):
    return np.log2(np.abs(np.divide(errors[:-1], errors[1:])))


@pytest.mark.parametrize("right", RIGHT)
@pytest.mark.parametrize("left", LEFT)
def test_second_order_for_every_pair_of_boundaries(left, right):
    """((1 + x) u')' - u = (1 + x) exp(x), solved for u and for what crosses the right end."""

    def errors(cells):
        grid = Grid1D(1.0, cells)
        x = grid.centers

        def residual(u):
            return grid.diffusion(u, 1 + grid.faces, left, right) - u - (1 + x) * np.exp(x)

        offset = residual(np.zeros(cells))
        u = np.linalg.solve((residual(np.eye(cells)) - offset).T, -offset)
        flux_error = grid.boundary_flux(u, 2.0, right, "right") + 2 * np.e
        value_error = grid.boundary_value(u, right, "right") - np.e
        return np.abs(u - np.exp(x)).max(), abs(flux_error) + abs(value_error)

    np.testing.assert_allclose(orders([errors(n) for n in (40, 80, 160)]), 2, atol=0.1)


def test_a_decaying_mode_under_a_robin_boundary():
    k = brentq(lambda k: k * np.tan(k) - 2, 0.1, 1.5)

    def error(cells):
        grid = Grid1D(1.0, cells)
        start = np.cos(k * grid.centers)
        sol = solve_ivp(
            lambda t, u: grid.diffusion(u, 0.5, Neumann(), Robin(2, 1)),
            (0, 0.3), start, rtol=1e-10, atol=1e-12,
        )  # fmt: skip
        return np.abs(sol.y[:, -1] - start * np.exp(-0.15 * k * k)).max()

    np.testing.assert_allclose(orders([error(n) for n in (8, 16, 32)]), 2, atol=0.1)


def test_mass_changes_by_what_crosses_the_ends(xp):
    grid, left, right = Grid1D(np.float64(2), 7), Dirichlet(3.0), Robin(1.0, 0.2)
    u = xp.asarray(np.random.default_rng(0).random((4, 7)), np.float32)
    change = grid.diffusion(u, 0.3, left, right)
    lost = grid.boundary_flux(u, 0.3, left, "left") + grid.boundary_flux(u, 0.3, right, "right")
    assert change.dtype == np.float32
    np.testing.assert_allclose(to_host(change.sum(axis=1) * grid.dx), -to_host(lost), rtol=1e-5)


def test_gradients_reach_the_length_the_diffusivity_and_the_boundaries(xp):
    def f(p):
        grid, u = Grid1D(p[0], 5), np.arange(5.0) ** 2
        first = grid.diffusion(u, p[1], Dirichlet(p[2]), Robin(p[3], p[4], p[5]))
        return np.sum(first * grid.diffusion(u, 1.0, Neumann(p[6]), Neumann()))

    p = np.linspace(1, 2, 7)
    differences = [(f(p + h) - f(p - h)) / 2e-6 for h in 1e-6 * np.eye(7)]
    np.testing.assert_allclose(to_host(node.grad(f)(xp.asarray(p))), differences, rtol=1e-6)


@pytest.mark.parametrize("isotherm", [Linear(4e-4), Langmuir(6e-4, 0.5), Freundlich(3e-4, 0.874)])
def test_retardation_follows_the_slope_of_the_isotherm(isotherm):
    c = np.linspace(0.1, 1, 5)
    slope = (isotherm.sorbed(c + 1e-6) - isotherm.sorbed(c - 1e-6)) / 2e-6
    np.testing.assert_allclose(isotherm.retardation(c, 0.25, 2000), 1 + 6000 * slope, rtol=1e-5)


def test_freundlich_is_finite_in_a_clean_column_and_is_a_tree():
    c = np.array([-1e-9, 0.0])
    gradient = node.grad(lambda iso: np.sum(iso.slope(c)))(Freundlich(2.0, 0.5))
    assert gradient.k_f == pytest.approx(2 * 0.5 * 1e3)
    assert gradient.n == pytest.approx(2 * 2e3 * (1 + 0.5 * np.log(1e-6)))


def test_mistakes_are_named():
    grid = Grid1D(1.0, 4)
    with pytest.raises(ValueError, match="cells is an integer"):
        Grid1D(4, 1.0)
    with pytest.raises(ValueError, match="each cell, 4"):
        grid.gradient(np.ones(5), Neumann(), Neumann())
    with pytest.raises(ValueError, match="each face, 5"):
        grid.diffusion(np.ones(4), np.ones(4), Neumann(), Neumann())
    with pytest.raises(TypeError, match="left boundary is Dirichlet"):
        grid.gradient(np.ones(4), 1.0, Neumann())
