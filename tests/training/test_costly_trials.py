"""A trial point far costlier than the accepted one is backed away from, unless it is the way."""

import numpy as np
import pytest

import neuralode as node
from neuralode import work
from neuralode.training import allowance

METHODS = {
    "BFGS": node.BFGS(),
    "LBFGS": node.LBFGS(),
    "SciPy": node.SciPy("L-BFGS-B", tol=1e-14),
    "least_squares": None,
}
each_method = pytest.mark.parametrize("method", METHODS)


def fit(method, residual, p0, **options):
    if method == "least_squares":
        return node.least_squares(lambda p: residual(p) * np.ones(2), p0, **options)
    return node.sciml_train(lambda p: residual(p) ** 2, p0, METHODS[method], **options)


def decay(rate, **options):
    """exp(-rate), in a number of explicit steps that grows with the rate."""
    problem = node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0.0, 1.0), rate)
    return node.solve(problem, saveat=[1.0], maxiters=10**9, **options).u_final


def cliff(p, **options):
    """Zero at 0.03. Every method's first trial is beyond 0.06, where a solve takes 1e8 steps."""
    return p**3 / 0.03**3 - 1 + decay(np.where(p > 0.06, 1e9, 1.0), **options) - np.exp(-1)


@each_method
def test_a_very_stiff_trial_is_given_up_and_the_fit_repeats(method):
    def run():
        return work.measured(lambda: fit(method, cliff, 0.005), 100 * allowance.LEAST)

    (first, spent), (second, _) = run(), run()
    assert first.converged and first.minimizer == pytest.approx(0.03, rel=1e-4)
    assert spent > allowance.LEAST
    assert first.history.tolist() == second.history.tolist()


@pytest.mark.parametrize(
    ("method", "compile"), [("BFGS", "auto"), ("BFGS", False), ("least_squares", False)]
)
def test_so_it_is_in_an_eager_loss_that_catches_errors(method, compile, monkeypatch):
    monkeypatch.setattr(allowance, "LEAST", 10**7)

    def residual(p):
        try:
            return cliff(p, compile=compile, rtol=1e-3)
        except Exception:
            pytest.fail("the loss saw the refusal")

    found, _ = work.measured(
        lambda: fit(method, residual, 0.005, compile=False, maxiters=3), 10**10
    )
    assert found.iterations == 3 and found.minimum < 0.5 * found.history[0]


def beyond_a_wall(p):
    """Zero at 2. From 1 on, a solve takes a thousand times the steps."""
    return p - 2 + 1e-12 * decay(np.where(p > 1, 3e4, 1.0))


@pytest.mark.parametrize("start", [0.5, 1.0])
@each_method
def test_an_optimum_that_is_far_costlier_is_reached(method, start, monkeypatch):
    monkeypatch.setattr(allowance, "LEAST", 0)
    found = fit(method, beyond_a_wall, start)
    assert found.converged and found.minimizer == pytest.approx(2, rel=1e-6)


@each_method
def test_a_wall_of_cost_across_one_parameter_does_not_stop_the_others(method, monkeypatch):
    monkeypatch.setattr(allowance, "LEAST", 0)

    def residuals(p):
        return np.stack([beyond_a_wall(p[0]), 3 * (p[1] - p[0] ** 2)])

    if method == "least_squares":
        found = node.least_squares(lambda p: np.tile(residuals(p), 2), np.zeros(2))
    else:
        found = node.sciml_train(lambda p: np.sum(residuals(p) ** 2), np.zeros(2), METHODS[method])
    np.testing.assert_allclose(found.minimizer, [2, 4], rtol=1e-4)


def test_a_fit_resumed_among_refusals_ends_on_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "LEAST", 0)
    unbroken = fit("BFGS", beyond_a_wall, 0.5)
    for maxiters in range(1, unbroken.iterations + 1):
        resumed = fit("BFGS", beyond_a_wall, 0.5, maxiters=maxiters, checkpoint=tmp_path / "f.npz")
    assert resumed.history.tolist() == unbroken.history.tolist()
