"""The explicit methods against order conditions, closed forms and SciPy."""

import itertools

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.adjoints import quadrature
from neuralode.solvers.methods.explicit import ButcherTableau, ExplicitRungeKutta

METHODS = [kind() for kind in ExplicitRungeKutta.__subclasses__()]
DENSE_ORDERS = {"Euler": 1, "BS3": 3, "RK4": 3, "Tsit5": 4, "DP5": 4, "Vern7": 6}


def rooted_trees(order):
    """Each tree as the sorted tuple of its root's subtrees."""
    if order == 1:
        return {()}
    return {
        tuple(sorted((*trunk, branch)))
        for size in range(1, order)
        for trunk, branch in itertools.product(rooted_trees(order - size), rooted_trees(size))
    }


def weights_and_density(tree, a):
    """Butcher's elementary weight at each stage, the tree's order and its density."""
    weight, order, density = np.ones(len(a)), 1, 1
    for branch in tree:
        w, n, d = weights_and_density(branch, a)
        weight, order, density = weight * (a @ w), order + n, density * d
    return weight, order, density * order


def largest_defect(tableau, b, order, s=1.0):
    size = len(tableau.c)
    a = np.array([np.pad(np.array(row, float), (0, size - len(row))) for row in tableau.a])
    b = np.pad(b, (0, size - len(b)))
    terms = [weights_and_density(tree, a) for tree in rooted_trees(order)]
    return max(abs(b @ w - s**n / density) for w, n, density in terms)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_order_conditions(method):
    tableau = method.tableau
    claims = [(tableau.b, method.order, 1.0)]
    if tableau.e is not None:
        claims.append(
            (np.append(tableau.b, 0)[: len(tableau.e)] - tableau.e, method.error_order, 1)
        )
    for s in (0.3, 0.8):
        weights = tableau.dense @ s ** np.arange(1, method.degree + 1)
        claims.append((weights, DENSE_ORDERS[type(method).__name__], s))
    for b, order, s in claims:
        assert max(largest_defect(tableau, b, n, s) for n in range(1, order + 1)) < 1e-11
        assert largest_defect(tableau, b, order + 1, s) > 1e-9


def test_stability_intervals():
    found = [method.stability for method in (node.Euler, node.BS3, node.RK4, node.DP5)]
    np.testing.assert_allclose(found, [2, 2.513, 2.785, 3.307], atol=0.01)


def test_a_mistyped_tableau_is_refused():
    with pytest.raises(ValueError, match="sums to its c"):
        ButcherTableau(order=2, c=[0.5], a=[[0.6]], b=[0, 1])
    with pytest.raises(ValueError, match="integrates polynomials"):
        ButcherTableau(order=2, c=[0.5], a=[[0.5]], b=[0.5, 0.5])


def test_quadrature_rules_have_their_degrees():
    for weights, degree in ((quadrature.KRONROD, 11), (quadrature.GAUSS, 5)):
        powers = np.arange(degree + 1)
        moments = weights @ quadrature.NODES[:, None] ** powers
        np.testing.assert_allclose(moments, 1 / (powers + 1), rtol=1e-14)


def rhs(u, p, t):
    return np.cos(t) * u * u


def exact(t):
    return 1 / (2 - np.sin(t))


PROBLEM = node.ODEProblem(rhs, 0.5, (0.0, 4.0))


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_observed_orders(method, xp):
    problem = node.ODEProblem(lambda u, p, t: np.cos(t) * u, xp.array(1.0), (0, 10))
    counts = np.array([32, 64, 128] if method.order > 5 else [128, 256, 512])
    times = np.linspace(0, 10, 2001)
    at_steps, between = [], []
    for n in counts:
        sol = node.solve(problem, method, dt=10 / n, adaptive=False)
        assert sol.stats.naccept == n
        at_steps.append(abs(node.cpu(sol.u) - np.exp(np.sin(node.cpu(sol.t)))).max())
        between.append(abs(node.cpu(sol(times)) - np.exp(np.sin(times))).max())
    for errors in (at_steps, between):
        slope = -np.polyfit(np.log(counts), np.log(errors), 1)[0]
        assert slope == pytest.approx(method.order, abs=0.2)


@pytest.mark.parametrize("method", [m for m in METHODS if m.error_order], ids=repr)
def test_error_follows_the_tolerance_at_bounded_cost(method):
    times = np.linspace(0, 4, 9)
    for rtol in (1e-4, 1e-7, 1e-10):
        sol = node.solve(PROBLEM, method, saveat=times, rtol=rtol, atol=rtol / 100)
        assert abs(sol.u - exact(times)).max() < 30 * rtol
        peer = "RK23" if method.order == 3 else "RK45"
        theirs = solve_ivp(
            lambda t, u: rhs(u, 0, t), (0, 4), [0.5], peer, rtol=rtol, atol=rtol / 100
        )
        assert sol.stats.naccept + sol.stats.nreject < 1.5 * theirs.nfev / method.evaluations + 8


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_evaluations_are_counted(method):
    calls = []

    def counted(u, p, t):
        calls.append(t)
        return rhs(u, p, t)

    dt = None if method.error_order else 0.5
    problem = PROBLEM.remake(f=counted)
    sol = node.solve(problem, method, dt=dt, rtol=1e-3, saveat=[1.1], tstops=[2], compile=False)
    assert sol.stats.nf == len(calls) - 1  # one more call checks the result's shape
