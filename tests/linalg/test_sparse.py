"""Large patterns that are no narrow band, which SuperLU factors in an eager solve."""

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.linalg.analysis import analyse
from neuralode.linalg.coloured import BandedStructure, DenseStructure
from neuralode.linalg.factored import Factored
from neuralode.linalg.sparse import SparseStructure
from neuralode.solvers.integrate.loop import Integrator
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import lift

N = 500
RNG = np.random.default_rng(0)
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


@pytest.fixture(autouse=True)
def warnings_afresh(monkeypatch):
    monkeypatch.setattr("neuralode.compiler.modes._warned", set())


@pytest.mark.parametrize(
    ("shape", "member", "kind"),
    [
        ((20_000,), False, BandedStructure),
        ((40, 40), False, BandedStructure),
        ((2000, 8), False, BandedStructure),
        ((110, 110), False, SparseStructure),
        ((110, 110), True, BandedStructure),
        ((18, 18, 18), False, SparseStructure),
    ],
)
def test_a_grid_stays_compiled_unless_that_costs_much_more(shape, member, kind):
    assert type(analyse(grid(*shape), shape, member)) is kind


def test_an_arrow_needs_three_products_whatever_its_size():
    assert type(analyse(arrow_pattern(100), (100,))) is DenseStructure
    assert analyse(arrow_pattern(10_000), (10_000,)).count == 3


def test_solves_with_pivoting_and_without_a_solution(xp):
    matrix = sparse.random(40, 40, 0.1, random_state=1) + sparse.identity(40).tocsr()[::-1]
    structure = SparseStructure(
        sparse.csr_array(matrix + sparse.identity(40) != 0), RNG.permutation(40)
    )
    entries, b = structure.compress(matrix), RNG.normal(size=40)

    def solved(entries, transposed):
        system = Factored(structure, lift(xp.asarray(entries), weak=False))
        return node.cpu(export(system.solve(lift(xp.asarray(b), weak=False), transposed)))

    np.testing.assert_allclose(matrix @ solved(entries, False), b, atol=1e-9)
    np.testing.assert_allclose(matrix.T @ solved(entries, True), b, atol=1e-9)
    np.testing.assert_allclose(2 * matrix @ solved(2 * entries, False), b, atol=1e-9)
    assert np.isnan(solved(entries * (structure.columns != 3), False)).all()
    assert np.isnan(solved(entries * np.nan, False)).all()


def test_a_network_of_reactions_matches_radau_and_warns_once(xp):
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
    with pytest.warns(node.EagerWarning, match="600 unknowns is sparse") as caught:
        solutions = [node.solve(problem, node.Rodas5P(), rtol=1e-5) for _ in range(2)]
    assert len(caught) == 1 and not solutions[0].stats.compiled
    assert isinstance(solutions[0].u_final, xp.ndarray)
    pattern = abs(change) @ abs(change).T
    options = {"rtol": 1e-7, "atol": 1e-9, "jac_sparsity": pattern}
    expected = solve_ivp(lambda t, u: f(u, None, t), (0, 0.1), np.ones(n), "Radau", **options)
    np.testing.assert_allclose(node.cpu(solutions[0].u_final), expected.y[:, -1], atol=1e-4)


def test_compiling_is_refused_with_the_reason():
    with pytest.raises(node.TraceError, match=r"SuperLU.*compiled code cannot call"):
        loss(P, compile=True)


@pytest.mark.parametrize("sensealg", ["discrete", "forward"])
def test_gradients_are_those_of_the_steps(sensealg, xp):
    found = node.cpu(node.grad(loss)(xp.asarray(P), sensealg=sensealg, **FIXED))
    np.testing.assert_allclose(found, differences(lambda p: loss(p, **FIXED), P), rtol=1e-6)


def test_forward_mode_costs_a_solve_for_each_parameter_not_for_each_rate(monkeypatch):
    loops, run = [], Integrator.run
    monkeypatch.setattr(Integrator, "run", lambda self: loops.append(self) or run(self))
    with pytest.warns(node.EagerWarning):
        node.grad(loss)(P, sensealg="forward", dt=0.1, adaptive=False)
    assert len(loops) <= 2 + len(P)


def test_second_derivatives_are_those_of_the_steps():
    def slope(p):
        return node.grad(loss)(p, **FIXED)

    found = node.jvp(slope, (P,), (np.array([1.0, 0.0]),))[1]
    np.testing.assert_allclose(found, differences(slope, P)[0], rtol=1e-5)


@pytest.mark.parametrize(("sensealg", "dtype"), [("discrete", np.float32), ("gauss", np.float64)])
def test_adaptive_gradients_match_an_explicit_solve(sensealg, dtype, xp):
    def reference(p):
        options = {"t_eval": [0.03, 0.1], "rtol": 1e-9, "atol": 1e-11}
        return solve_ivp(lambda t, u: arrow(u, p, t), (0, 0.1), START + 0j, **options).y[::50].sum()

    expected = [reference(P + 1e-20j * step).imag / 1e-20 for step in np.eye(2)]
    args = xp.asarray(P, dtype), START.astype(dtype)
    found = node.cpu(node.grad(loss)(*args, sensealg=sensealg, rtol=1e-4, compile=False))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_an_algebraic_equation_in_the_full_row(xp):
    """u[0] is the mean of the others, which decay at the rate k u[0], so it is m / (1 + k m t)."""

    def f(u, k, t):
        return np.concatenate([[np.mean(u[1:]) - u[0]], -k * u[0] * u[1:]])

    mean, mass = START[1:].mean(), sparse.diags(np.r_[0.0, np.ones(N - 1)])
    problem = node.ODEProblem(f, xp.asarray(np.r_[mean, START[1:]]), (0, 1), mass_matrix=mass)
    value, slope = node.value_and_grad(
        lambda k: node.solve(problem, node.Rodas5P(), p=k, compile=False).u_final[0]
    )(2.0)
    assert float(value) == pytest.approx(mean / (1 + 2 * mean), rel=1e-5)
    assert float(slope) == pytest.approx(-((mean / (1 + 2 * mean)) ** 2), rel=1e-5)


def test_training_runs_eagerly_around_it():
    target = loss(P, **FIXED)

    def misfit(k):
        return (loss(np.stack([k, P[1]]), dt=0.05, adaptive=False) - target) ** 2

    with pytest.warns(node.EagerWarning, match="SuperLU"):
        fit = node.sciml_train(misfit, 1.8, node.BFGS(), maxiters=4, progress=False)
    assert fit.minimizer == pytest.approx(P[0], rel=1e-3)


def test_the_members_of_an_ensemble_run_in_turn():
    def f(u, k, t):
        return -k * u * np.concatenate([[np.mean(u)], u[:1] * np.ones(len(u) - 1)])

    problem = node.ODEProblem(f, np.ones(1200), (0, 1))
    ensemble = node.EnsembleProblem(problem, p=np.array([1.0, 3.0]))
    with pytest.warns(node.EagerWarning, match="SuperLU"):
        found = node.solve(ensemble, node.Rodas5P()).u_final
    np.testing.assert_allclose(found[:, -1], [1 / 2, 1 / 4], rtol=1e-5)
