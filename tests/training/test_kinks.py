"""A fit that stalls on a kink goes on along it, or says so."""

import numpy as np
import pytest

import neuralode as node
from neuralode.training import kinks

T = np.linspace(0, 1, 20)
Y = 2 * T + 3 * T**2 + 0.01 * np.sin(40 * T)
BASIS = np.stack([T, T**2], axis=1)
LEAST = 1 + np.linalg.lstsq(BASIS, Y, rcond=None)[1][0]
QUASI_NEWTON = [node.BFGS(), node.LBFGS()]


def vee(x):
    return node.relu(x) + node.relu(-x)


def residuals(p):
    return np.concatenate([BASIS @ p[1:] - Y, 1 + vee(p[:1] - 0.3)])


def penalised(seed, size, kinked, turned):
    """A loss whose kinks all meet at its minimum, where it is 1, and a start on them."""
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0] if turned else np.eye(size)
    weights, best, start = 10 ** rng.uniform(-1, 1, size), *rng.normal(size=(2, size))
    start[:kinked] = best[:kinked]

    def loss(x):
        y = turn @ x - best
        return 1 + np.sum(weights * y**2) + 1e4 * np.sum(vee(y[:kinked]))

    return loss, turn.T @ (start + 1e-13), turn.T @ best


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("opt", QUASI_NEWTON, ids=str)
def test_the_other_parameters_go_on_to_their_minimum(opt, turned):
    for seed in range(4):
        loss, start, best = penalised(seed, 4, 2, turned)
        fit = node.sciml_train(loss, start, opt)
        assert fit.minimum == pytest.approx(1, abs=1e-3)
        np.testing.assert_allclose(fit.minimizer, best, atol=0.1)


@pytest.mark.parametrize("opt", QUASI_NEWTON, ids=str)
def test_a_kink_beside_a_bound(opt):
    def loss(p):
        return 1 + 1e4 * vee(p[0] - 1) + (p[1] - 3) ** 2 + (p[2] + 1) ** 2

    fit = node.sciml_train(loss, np.array([1 + 1e-15, 0, 0]), opt, bounds=(0, 2))
    np.testing.assert_allclose(fit.minimizer, [1, 2, 0], atol=1e-4)


def test_least_squares_goes_on_too():
    fit = node.least_squares(residuals, np.zeros(3))
    assert fit.converged and fit.minimum == pytest.approx(LEAST, rel=1e-4)


def test_a_method_of_scipy_says_that_it_stalled():
    loss, start, _ = penalised(0, 4, 2, False)
    fit = node.sciml_train(loss, start + 0.1, node.SciPy("L-BFGS-B"))
    assert fit.minimum > 1.1 and not fit.converged and "stalled on a kink" in fit.message


def test_more_kinks_than_can_be_examined_are_not_called_convergence(monkeypatch):
    monkeypatch.setattr(kinks, "_MOST_SIDES", 1)
    fit = node.least_squares(residuals, np.zeros(3))
    assert fit.minimum > 1.1 * LEAST and not fit.converged and "stalled on a kink" in fit.message
