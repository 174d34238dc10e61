"""Gradients of stiff solves through sudden jumps, against differences of SciPy's solutions."""

from functools import cache

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node

MU, END = 1000.0, 1200.0  # one jump, near t = 807


def van_der_pol(u, mu, t):
    return [u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]]


@cache
def scipys_slope():
    def value(mu):
        options = {"method": "LSODA", "rtol": 1e-12, "atol": 1e-14}
        return solve_ivp(lambda t, u: van_der_pol(u, mu, t), (0, END), [2, 0], **options).y[0, -1]

    return (value(MU + 0.1) - value(MU - 0.1)) / 0.2


@pytest.mark.parametrize(
    ("solver", "sensealg", "error"),
    [
        (node.Rodas5P(), "discrete", 3e-4),
        (node.BDF(), "discrete", 5e-3),
        pytest.param(node.Auto(stiff=node.BDF()), "discrete", 5e-3, marks=pytest.mark.long),
        pytest.param(node.Rodas5P(), "forward", 3e-4, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_derivative_across_a_relaxation_jump(solver, sensealg, error, xp):
    def end(mu):
        problem = node.ODEProblem(van_der_pol, np.array([2.0, 0]), (0, END), mu)
        return node.solve(problem, solver, rtol=1e-6, atol=1e-8, sensealg=sensealg).u_final[0]

    assert float(node.grad(end)(xp.asarray(MU))) == pytest.approx(scipys_slope(), rel=error)


def test_the_transient_after_a_late_dose_costs_no_more_than_after_an_early_one():
    def steps(k, when):
        problem = node.ODEProblem(lambda u, k, t: -k * u, 0.0, (0, when + 1), k)
        dose = node.TimedEvent([when], lambda u, k, t: u + 1)
        sol = node.solve(problem, node.Rodas5P(), events=[dose], saveat=[when + 0.01], dt=1e-3)
        return sol.u[0], sol.stats.naccept

    (early, _), (late, slope) = (
        (count, slope)
        for when in (1e-3, 1e4)
        for (_, count), slope in [node.value_and_grad(steps, has_aux=True)(100.0, when)]
    )
    assert slope == pytest.approx(-0.01 * np.exp(-1), rel=1e-5)
    assert late <= early + 20
