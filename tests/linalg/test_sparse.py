"""Solves, roots and gradients whose Jacobian is sparse but no narrow band."""

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.linalg.analysis import analyse
from neuralode.linalg.coloured import BandedStructure, DenseStructure
from neuralode.linalg.sparse import SparseStructure
from neuralode.solvers.integrate.loop import Integrator
from support.marks import long

N = 500
RATES = np.logspace(-1, 3, N - 1)
START = np.linspace(1, 0.5, N)
P = np.array([2.0, 0.7])
FIXED = {"dt": 0.05, "adaptive": False, "compile": False}


def arrow(u, p, t):
    """One reagent that every other species consumes: a full row and a full column."""
    consumed = p[0] * RATES * u[0] * u[1:]
    return np.concatenate([[np.cos(t) - np.mean(consumed)], p[1] - consumed - u[1:] ** 2])


def loss(p, u0=START, **options):
    problem = node.ODEProblem(arrow, u0, (0, 0.1), p)
    return np.sum(node.solve(problem, node.Rodas5P(), saveat=[0.03, 0.1], **options).u[:, ::50])


def differences(f, x, step=1e-5):
    return np.array([(f(x + d) - f(x - d)) / (2 * step) for d in step * np.eye(len(x))])


def grid(*extents):
    pattern = sparse.identity(1)
    for n in extents:
        pattern = sparse.kronsum(pattern, sparse.diags([1.0, 1.0, 1.0], [-1, 0, 1], (n, n)))
    return sparse.csr_array(pattern != 0)


def arrow_pattern(n):
    pattern = sparse.lil_array(sparse.identity(n, bool))
    pattern[0, :] = pattern[:, 0] = True
    return pattern.tocsr()


@pytest.mark.parametrize(
    ("shape", "member", "kind"),
    [
        ((20_000,), False, BandedStructure),
        ((2000, 3), False, BandedStructure),
        ((6, 6), False, BandedStructure),
        ((40, 40), False, SparseStructure),
        ((40, 40), True, SparseStructure),
        ((12, 12, 12), False, SparseStructure),
    ],
)
def test_a_grid_is_a_band_unless_that_costs_much_more(shape, member, kind):
    assert type(analyse(grid(*shape), shape, member)) is kind


def test_an_arrow_needs_three_products_whatever_its_size():
    assert type(analyse(arrow_pattern(30), (30,))) is DenseStructure
    assert analyse(arrow_pattern(10_000), (10_000,)).count == 3


@pytest.mark.long
def test_a_network_of_reactions_matches_radau(xp):
    n = 600
    a, b, c = np.random.default_rng(1).integers(n, size=(3, n))
    rates, each = np.logspace(-1, 3, n), np.arange(n)
    change = sum(
        sparse.csr_array((np.full(n, sign), (species, each)), (n, n))
        for sign, species in ((-1.0, a), (-1.0, b), (1.0, c))
    )

    def f(u, p, t):
        return change @ (rates * u[a] * u[b])

    problem = node.ODEProblem(f, xp.ones(n), (0, 0.1))
    solution = node.solve(problem, node.Rodas5P(), rtol=1e-5)
    assert solution.stats.compiled
    assert isinstance(solution.u_final, xp.ndarray)
    pattern = abs(change) @ abs(change).T
    options = {"rtol": 1e-7, "atol": 1e-9, "jac_sparsity": pattern}
    expected = solve_ivp(lambda t, u: f(u, None, t), (0, 0.1), np.ones(n), "Radau", **options)
    np.testing.assert_allclose(node.cpu(solution.u_final), expected.y[:, -1], atol=1e-4)


@pytest.mark.parametrize("sensealg", ["discrete", "forward"])
def test_gradients_are_those_of_the_steps(sensealg, xp):
    found = node.cpu(node.grad(loss)(xp.asarray(P), sensealg=sensealg, **FIXED))
    np.testing.assert_allclose(found, differences(lambda p: loss(p, **FIXED), P), rtol=1e-6)


def test_forward_mode_costs_a_solve_for_each_parameter_not_for_each_rate(monkeypatch):
    loops, run = [], Integrator.run
    monkeypatch.setattr(Integrator, "run", lambda self: loops.append(self) or run(self))
    node.grad(loss)(P, sensealg="forward", dt=0.1, adaptive=False, compile=False)
    assert len(loops) <= 2 + len(P)


def test_second_derivatives_are_those_of_the_steps():
    def slope(p):
        return node.grad(loss)(p, **FIXED)

    found = node.jvp(slope, (P,), (np.array([1.0, 0.0]),))[1]
    np.testing.assert_allclose(found, differences(slope, P)[0], rtol=1e-5)


@pytest.mark.parametrize("compile", [False, *long(True)])
@pytest.mark.parametrize(("sensealg", "dtype"), [("discrete", np.float32), ("gauss", np.float64)])
def test_adaptive_gradients_match_an_explicit_solve(sensealg, dtype, compile, xp):
    def reference(p):
        options = {"t_eval": [0.03, 0.1], "rtol": 1e-9, "atol": 1e-11}
        return solve_ivp(lambda t, u: arrow(u, p, t), (0, 0.1), START + 0j, **options).y[::50].sum()

    expected = [reference(P + 1e-20j * step).imag / 1e-20 for step in np.eye(2)]
    args = xp.asarray(P, dtype), START.astype(dtype)
    found = node.cpu(node.grad(loss)(*args, sensealg=sensealg, rtol=1e-4, compile=compile))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("compile", [False, *long(True)])
def test_an_algebraic_equation_in_the_full_row(compile, xp):
    """u[0] is the mean of the others, which decay at the rate k u[0], so it is m / (1 + k m t)."""

    def f(u, k, t):
        return np.concatenate([[np.mean(u[1:]) - u[0]], -k * u[0] * u[1:]])

    mean, mass = START[1:].mean(), sparse.diags(np.r_[0.0, np.ones(N - 1)])
    problem = node.ODEProblem(f, xp.asarray(np.r_[mean, START[1:]]), (0, 1), mass_matrix=mass)
    value, slope = node.value_and_grad(
        lambda k: node.solve(problem, node.Rodas5P(), p=k, compile=compile).u_final[0]
    )(2.0)
    assert float(value) == pytest.approx(mean / (1 + 2 * mean), rel=1e-5)
    assert float(slope) == pytest.approx(-((mean / (1 + 2 * mean)) ** 2), rel=1e-5)


@pytest.mark.parametrize("solver", [node.BDF, *long(node.Rodas5P)])
def test_the_compiled_gradient_of_a_periodic_grid_is_that_of_its_modes(solver, xp):
    """Two species that diffuse and turn into each other, from one Fourier mode."""
    n, waves = 16, np.arange(16) * np.pi / 8
    mode, decay = np.cos(waves[:, None] + 2 * waves), 4 - 2 * np.cos(waves[1:3]).sum()

    def f(u, p, t):
        around = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (1, 2))
        return p[0] * (around - 4 * u) + 500 * np.stack([u[1] - p[1] * u[0], p[1] * u[0] - u[1]])

    def final(p):
        problem = node.ODEProblem(f, np.stack([mode, np.zeros((n, n))]), (0, 1), p)
        return node.solve(problem, solver(), rtol=1e-8, atol=1e-10, compile=True).u_final[1, 0, 0]

    value, slope = node.cpu(node.value_and_grad(final)(xp.asarray(P)))
    expected = np.exp(-P[0] * decay) * P[1] / (1 + P[1])
    assert value == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(slope / expected, [-decay, 1 / P[1] / (1 + P[1])], rtol=1e-5)


@pytest.mark.long
def test_compiled_second_derivatives_are_the_eager_ones(xp):
    found = node.cpu(node.hessian(loss)(xp.asarray(P), **FIXED | {"compile": True}))
    np.testing.assert_allclose(found, differences(lambda p: node.grad(loss)(p, **FIXED), P), 1e-5)


@pytest.mark.long
def test_the_gradient_of_an_ensemble(xp):
    def f(u, k, t):
        return -k * u * np.concatenate([[np.mean(u)], u[:1] * np.ones(len(u) - 1)])

    def total(k):
        ensemble = node.EnsembleProblem(node.ODEProblem(f, np.ones(300), (0, 1)), p=k)
        return np.sum(node.solve(ensemble, node.Rodas5P(), compile=True).u_final[:, -1])

    k = np.arange(1.0, 6)
    np.testing.assert_allclose(node.cpu(node.grad(total)(xp.asarray(k))), -1 / (1 + k) ** 2, 1e-5)


def reacting(x, source):
    """A square whose edges are held at zero."""
    padded = np.pad(x, 1)
    around = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
    return around - 4 * x - x**3 + source


FINDERS = {
    "root": lambda s: node.root(reacting, np.zeros((24, 24)), s),
    "reversed": lambda s: node.root(lambda x, s: reacting(x, s)[::-1], np.zeros((24, 24)), s),
    "steady": lambda s: node.steady_state(
        node.ODEProblem(lambda u, s, t: reacting(u, s), np.zeros((24, 24)), (0, 1), s)
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FINDERS)
def test_a_compiled_state_of_rest_has_its_implicit_derivative(name, xp):
    def middle(source):
        x = FINDERS[name](source)
        return x[12, 12], x

    find = node.jit(node.grad(middle, has_aux=True), eager_fallback=False)
    slope, x = node.cpu(find(xp.asarray(0.1)))
    np.testing.assert_allclose(reacting(x, 0.1), 0, atol=1e-10)
    jacobian = 1.0 * grid(24, 24).toarray() - np.diag(5 + 3 * x.ravel() ** 2)
    assert slope == pytest.approx(np.linalg.solve(jacobian, -np.ones(576))[12 * 25], rel=1e-8)


@pytest.mark.long
def test_a_dae_whose_constraints_leave_zeros_on_the_diagonal(xp):
    """u' = v, with each cell's v = -(3 - Δ) u stated in the row of the opposite cell."""
    n = 20
    mode = np.cos(2 * np.pi * np.arange(n) / n)[:, None] * np.ones(n)

    def f(x, p, t):
        u, v = x
        around = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return np.stack([v, (v + 7 * u - around)[::-1, ::-1]])

    rate, mass = 5 - 2 * np.cos(2 * np.pi / n), sparse.diags(np.repeat([1.0, 0.0], n * n))
    start = xp.asarray(np.stack([mode, 0 * mode]))
    problem = node.ODEProblem(f, start, (0, 0.5), mass_matrix=mass)
    found = node.solve(problem, node.BDF(), initialize=True, rtol=1e-7, compile=True).u_final
    np.testing.assert_allclose(node.cpu(found[0]), mode * np.exp(-0.5 * rate), atol=1e-5)
