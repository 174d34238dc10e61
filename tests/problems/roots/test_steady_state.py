"""`steady_state`, and a DAE's start that is solved for, against closed forms."""

import numpy as np
import pytest
from scipy.special import lambertw

import neuralode as node


def rest(f, u0, p=None, tspan=(0, 1), **options):
    """Eagerly, and with a loose tolerance, which the Newton steps at the end make good."""
    problem = node.ODEProblem(f, u0, tspan, p)
    return node.steady_state(problem, compile=False, rtol=1e-3, **options)


def bistable(u, p, t):
    return u * (p - u * u)


@pytest.mark.parametrize("solver", [None, node.Tsit5()])
def test_it_is_the_state_that_is_reached_and_not_the_nearest(solver):
    for u0, expected in ((0.01, 2.0), (-1e-7, -2.0), (2.0, 2.0)):
        found = rest(bistable, u0, 4.0, (0, 0.1), solver=solver)
        assert found == pytest.approx(expected, rel=1e-13)


def test_derivatives_are_implicit():
    def u(p, u0=0.5):
        return rest(bistable, u0, p, (0, np.inf))

    assert node.grad(u, (0, 1))(4.0, 0.5) == pytest.approx((0.25, 0), abs=1e-13)
    assert node.hessian(u)(4.0) == pytest.approx(-1 / 32, rel=1e-12)


def test_a_slow_mode_is_waited_for():
    found = rest(lambda u, p, t: [1 - u[0], 1e-9 * (3 * u[0] - u[1])], [1.0, 1.0], tspan=(0, 1e6))
    np.testing.assert_allclose(found, [1, 3], rtol=1e-7)


@pytest.mark.parametrize("u0", [[3.0, 0.0], [2.0, 1.0]])
def test_a_conserved_total_has_its_derivatives(u0):
    def product(u0, k):
        return rest(lambda u, k, t: (k * u[0] - 2 * u[1]) * np.array([-1, 1]), u0, k)[1]

    value, (by_start, by_rate) = node.value_and_grad(product, (0, 1))(np.array(u0), 1.0)
    assert [value, *by_start, by_rate] == pytest.approx([1, 1 / 3, 1 / 3, 2 / 3], rel=1e-6)


def test_an_epidemics_final_size_compiled(xp):
    def sir(u, beta, t):
        return {"s": -beta * u["s"] * u["i"], "i": (beta * u["s"] - 1) * u["i"]}

    def spared(beta):
        return node.steady_state(node.ODEProblem(sir, {"s": 0.99, "i": 0.01}, (0, 1), beta))["s"]

    def exact(beta):
        return -lambertw(-0.99 * beta * np.exp(-beta)).real / beta

    found = node.jit(node.value_and_grad(spared), eager_fallback=False)(xp.asarray(2.0))
    assert node.cpu(found) == pytest.approx((exact(2), (exact(2.001) - exact(1.999)) / 2e-3), 1e-4)


def test_an_ensemble_in_single_precision():
    problem = node.ODEProblem(bistable, np.float32(1), (0, 1))
    ensemble = node.EnsembleProblem(problem, p=np.float32([4, 9]))
    found = node.steady_state(ensemble, node.Tsit5(), compile=False)
    assert found.dtype == np.float32 and found == pytest.approx([2, 3], rel=1e-6)


def test_what_never_rests_raises():
    with pytest.raises(node.SolverError, match="oscillates or drifts"):
        rest(lambda u, p, t: [u[1], -u[0]], [1.0, 0.0], maxiters=50, solver=node.Tsit5())
    with pytest.raises(node.SolverError, match="oscillates or drifts"):
        rest(lambda u, p, t: [1e-9, -u[1]], [1.0, 0.0], maxiters=25)
    with pytest.raises(node.SolverError, match="failed before it came to rest"):
        rest(lambda u, p, t: np.log(-u), 1.0)


def constrained(u, p, t):
    return [p - u[1], np.arctan(u[1] - u[0] ** 2)]


def dae(u0, p):
    return node.ODEProblem(constrained, u0, (0, 0.5), p, mass_matrix=np.diag([1, 0]))


def test_a_daes_start_is_solved_for_on_request():
    def rows(u0, **options):
        options |= {"compile": False, "rtol": 1e-3, "kinks": "ignore"}
        return node.solve(dae(u0, 0.0), node.Rodas5P(), saveat=[0, 0.5], **options).u

    guess = np.array([2.0, 30.0])  # from which Newton's whole steps diverge
    with pytest.raises(node.SolverError, match="initialize=True"):
        rows(guess)
    np.testing.assert_allclose(rows(guess, initialize=True), [[2, 4], [1, 1]], rtol=1e-3)
    slope = node.grad(lambda u0: np.sum(rows(u0, initialize=True)[:, 1]))(guess)
    np.testing.assert_allclose(slope, [4 + 0.5, 0], rtol=1e-3, atol=1e-12)
    with pytest.raises(ValueError, match="problem has none"):
        node.solve(node.ODEProblem(bistable, 1.0, (0, 1), 1.0), initialize=True)


def test_a_dae_comes_to_rest():
    found = node.jvp(
        lambda p: node.steady_state(dae([1.9, 0], p), compile=False, rtol=1e-3), (4.0,), (1.0,)
    )
    np.testing.assert_allclose(found, [[2, 4], [0.25, 1]], rtol=1e-10)
