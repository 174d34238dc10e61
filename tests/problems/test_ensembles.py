"""Ensembles: members with their own steps, times and failures."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import neuralode as node
from neuralode.compiler.runtime import running

both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
SQUARE = node.ODEProblem(lambda u, p, t: p * u * u, 1.0, (0, 1), 1.0)
STARTS = np.array([0.1, 0.5, 2.0])


def test_a_member_fails_alone(xp):
    ensemble = node.EnsembleProblem(SQUARE, u0=xp.asarray(STARTS))
    sol = node.solve(ensemble, saveat=[0.25, 1], throw=False)
    assert_allclose(node.cpu(sol.u_final), [1 / 9, 1, np.nan], rtol=1e-5)
    assert sol.retcode.tolist() == ["Success", "Success", "DtLessThanMin"]
    assert sol.success.tolist() == [True, True, False] and sol.t.shape == (3, 2)
    assert sol.valid.tolist() == [[True, True], [True, True], [True, False]]
    assert sol.stats.naccept[0] < sol.stats.naccept[1] and sol.stats.compiled
    for solve in (node.solve, node.jit(lambda e, **options: node.solve(ensemble, u0=e).u_final)):
        with pytest.raises(node.SolverError, match=r"1 of 3 members failed: \[2\]"):
            solve(ensemble if solve is node.solve else ensemble.u0)


@pytest.mark.parametrize("sensealg", ["discrete", "interpolating", "backsolve", "forward"])
def test_the_gradient_over_the_survivors(sensealg, xp):
    def loss(p, u0):
        ensemble = node.EnsembleProblem(SQUARE, u0=u0)
        sol = node.solve(ensemble, p=p, saveat=[0.25, 1], throw=False, sensealg=sensealg)
        return np.sum(np.where(sol.success, sol.u[:, 1], 0))

    dp, du0 = node.cpu(node.grad(loss, (0, 1))(1.0, xp.asarray(STARTS)))
    assert dp == pytest.approx(1.012345679, rel=2e-5)
    assert_allclose(du0, [1 / 0.81, 4, 0], rtol=2e-5)


@both_modes
def test_members_with_their_own_parameters_spans_and_times(compile):
    shared = node.ODEProblem(lambda u, p, t: -p["a"] * p["k"] * u, 1.0, (0, 1), {"a": 0.0})
    saveat = np.array([[0.5, 0.1, np.nan], [np.nan, 1.0, 2.0], [-1.0, 0.0, -0.5]])
    spans, k = np.array([[0, 1.0], [0.5, 2], [0, -1]]), np.array([1.0, 0.5, 2.0])

    def loss(a, k, spans):
        ensemble = node.EnsembleProblem(shared, p={"k": k}, tspan=spans)
        sol = node.solve(ensemble, p={"a": a}, saveat=saveat, compile=compile)
        return np.sum(np.where(sol.valid, sol.u, 0)), sol

    (da, dk, dspans), sol = node.grad(loss, (0, 1, 2), has_aux=True)(1.0, k, spans)
    elapsed = saveat - spans[:, :1]
    u = np.exp(-k[:, None] * elapsed)
    assert_allclose(sol.u, u, rtol=1e-5)
    assert_array_equal(sol.t, saveat)
    assert_allclose(dk, np.nansum(-elapsed * u, 1), rtol=1e-5)
    assert da == pytest.approx(dk @ k)
    assert_allclose(dspans, np.stack([k * np.nansum(u, 1), 0 * k], 1), rtol=1e-5)


def test_members_match_single_solves_and_numbers_do_not_recompile():
    starts = np.linspace(0.1, 0.8, 37)
    ensemble = node.EnsembleProblem(SQUARE, u0=starts)
    node.solve(ensemble)
    programs = running.executable.cache_info().misses
    sol = node.solve(ensemble, p=0.9, rtol=1e-5)
    assert running.executable.cache_info().misses == programs
    for i in (0, 17, 36):
        alone = node.solve(SQUARE, u0=starts[i], p=0.9, rtol=1e-5, compile=False)
        assert sol.u_final[i] == pytest.approx(alone.u_final, rel=1e-10)
        assert sol.stats.naccept[i] == alone.stats.naccept
    assert_allclose(sol(0.5), 1 / (1 / starts - 0.45), rtol=1e-4)
    with pytest.raises(ValueError, match="saveat"):
        _ = sol.u


def test_a_member_that_starts_at_nan():
    ensemble = node.EnsembleProblem(SQUARE, u0=[0.5, np.nan, 0.1])
    assert node.solve(ensemble, throw=False).retcode.tolist() == ["Success", "Unstable", "Success"]
    with pytest.raises(node.SolverError, match="u0 holds NaN"):
        node.solve(ensemble)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({}, "needs u0, p or tspan"),
        ({"u0": np.ones(3), "p": np.ones(2)}, r"u0 is \(3,\), p is \(2,\)"),
        ({"u0": np.ones(3), "p": 1.0}, "Shared values go in the ODEProblem"),
        ({"u0": np.ones(0)}, "one or more"),
        ({"tspan": np.ones((3, 3))}, r"\(members, 2\)"),
    ],
)
def test_bad_ensembles(members, words):
    with pytest.raises(ValueError, match=words):
        node.solve(node.EnsembleProblem(SQUARE, **members))


def test_a_with_block_around_members_that_sort_their_own_times():
    def final(times):
        with np.errstate(all="ignore"):
            problem = node.ODEProblem(lambda u, p, t: -u, 1.0, (0.0, 1.0))
            return node.solve(node.EnsembleProblem(problem, u0=np.ones(2)), saveat=times).u

    times = np.array([[0.9, 0.2], [0.1, 0.5]])
    np.testing.assert_allclose(node.jit(final)(times), np.exp(-times), rtol=1e-5)
