"""Solves and gradients with banded Jacobians, against dense ones and closed forms."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import neuralode as node
from neuralode.compiler import modes
from neuralode.errors import NoCompiler
from neuralode.solvers.methods.rosenbrock import Rosenbrock
from support.marks import long

CELLS = 20
START = 1 + 0.5 * np.sin(np.outer([1, 2], np.linspace(0, 2 * np.pi, CELLS, endpoint=False)))
P = np.array([300.0, 2.0])


def species(u, p, t):
    """Carried one way round a ring, so that the pattern is not symmetric."""
    carried = p[0] * (np.roll(u, 1, axis=1) - u)
    return np.stack([carried[0] - p[1] * u[0] ** 2, carried[1] + u[0] * u[1] * np.cos(t)])


def loss(p, u0=START, **options):
    problem = node.ODEProblem(species, u0, (0, 0.5), p)
    rows = node.solve(problem, node.Rodas5P(), saveat=[0.01, 0.5], **options).u
    return np.sum(rows[:, :, :3] ** 2)


def test_banded_steps_and_their_gradient_equal_dense_ones(xp, monkeypatch):
    options = {"dt": 0.05, "adaptive": False}
    banded = node.cpu(node.value_and_grad(loss)(xp.asarray(P), **options))
    monkeypatch.setattr(Rosenbrock, "for_problem", lambda self, *_: self)
    dense = node.value_and_grad(loss)(P, **options)
    np.testing.assert_allclose(np.hstack(banded), np.hstack(dense), rtol=1e-9)


def test_without_a_compiler_lapack_factors_the_band(monkeypatch):
    def no_compiler(*_):
        raise NoCompiler("There is none in this test.")

    options = {"dt": 0.05, "adaptive": False}
    compiled = node.grad(loss)(P, **options)
    monkeypatch.setattr(modes, "run", no_compiler)
    with pytest.warns(node.EagerWarning):
        np.testing.assert_allclose(node.grad(loss)(P, **options), compiled, rtol=1e-9)


@pytest.mark.parametrize("sensealg", ["discrete", *long("gauss")])
def test_adaptive_gradients_match_an_explicit_solve(sensealg, xp):
    def reference(p):
        def rhs(t, u):
            return species(u.reshape(2, -1), p, t).ravel()

        y = solve_ivp(
            rhs, (0, 0.5), START.ravel() + 0j, t_eval=[0.01, 0.5], rtol=1e-10, atol=1e-12
        ).y
        return np.sum(y.reshape(2, CELLS, 2)[:, :3] ** 2)

    expected = [reference(P + 1e-20j * step).imag / 1e-20 for step in np.eye(2)]
    found = node.cpu(node.grad(loss)(xp.asarray(P), sensealg=sensealg))
    np.testing.assert_allclose(found, expected, rtol=2e-5)


def test_heat_on_a_square_has_a_wide_band(xp, monkeypatch):
    monkeypatch.setattr("neuralode.linalg.analysis.MARGIN", np.inf)
    n, rate = 16, 200.0
    second = np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)
    u0 = np.random.default_rng(0).uniform(size=(n, n))

    def final(rate, u0):
        problem = node.ODEProblem(lambda u, p, t: p * (second @ u + u @ second), u0, (0, 0.1), rate)
        return node.solve(problem, node.Rodas5P()).u_final[3, 5]

    value, slope = node.cpu(node.value_and_grad(final)(rate, xp.asarray(u0)))
    decay = expm(0.1 * rate * second)
    u = decay @ u0 @ decay
    assert value == pytest.approx(u[3, 5], rel=1e-6)
    assert slope == pytest.approx(0.1 * (second @ u + u @ second)[3, 5], rel=1e-5)


def test_an_ensemble_of_columns_in_single_precision(xp):
    grid, closed = node.pde.Grid1D(1.0, CELLS), node.pde.Neumann()
    mode = np.cos(np.pi * grid.centers).astype(np.float32)
    decay = (2 * np.sin(np.pi * grid.dx / 2) / grid.dx) ** 2
    diffusivities = np.linspace(0.02, 0.3, 11, dtype=np.float32)

    def edge(d):
        problem = node.ODEProblem(
            lambda u, d, t: grid.diffusion(u, d, closed, closed), mode, (0, 1)
        )
        return np.sum(node.solve(node.EnsembleProblem(problem, p=d), node.Rodas5P()).u_final[:, 0])

    found = node.cpu(node.grad(edge)(xp.asarray(diffusivities)))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, -decay * mode[0] * np.exp(-decay * diffusivities), rtol=1e-3)
