"""AIC compares fits in one unit, or warns."""

import numpy as np
import pytest
from scipy import stats

import neuralode as node

pytestmark = pytest.mark.filterwarnings("error")
T = np.linspace(0, 1, 12)
Y = 1 + 2 * T + 0.05 * np.random.default_rng(0).normal(size=12)


def polynomial(p, setup, t):
    return np.vander(t, len(p)) @ p


def fit(sigma, terms=2, measured=Y, wrap=lambda residuals: residuals):
    residuals = node.misfit(polynomial, node.Experiment(T, measured, sigma=sigma))
    return node.least_squares(lambda p: wrap(residuals(p)), np.zeros(terms), compile=False)


@pytest.mark.parametrize("compile", [True, False])
def test_a_common_factor_in_sigma_changes_nothing(compile):
    def line(sigma):
        residuals = node.misfit(polynomial, node.Experiment(T, Y, sigma=sigma))
        return node.least_squares(residuals, np.zeros(2), compile=compile)

    ranking = node.compare_fits({"fine": line(0.01), "coarse": line(1.0)})
    assert ranking[1].delta_aic == pytest.approx(0, abs=1e-8)


def test_other_weights_are_compared_by_their_likelihoods():
    def aic(sigma, terms):
        errors = Y - np.polyval(np.polyfit(T, Y, terms - 1, w=1 / sigma), T)
        scale = np.sqrt(np.mean((errors / sigma) ** 2)) * sigma
        return 2 * terms - 2 * stats.norm.logpdf(errors, scale=scale).sum()

    cases = {"even": (np.full(12, 0.01), 3), "relative": (Y, 2), "flat": (np.ones(12), 1)}
    expected = {name: aic(*case) for name, case in cases.items()}
    ranking = node.compare_fits({name: fit(*case) for name, case in cases.items()})
    assert [score.name for score in ranking] == sorted(expected, key=expected.get)
    for score in ranking:
        assert score.delta_aic == pytest.approx(expected[score.name] - min(expected.values()))


def test_what_cannot_be_put_right_draws_a_warning():
    def padded(residuals):
        return np.concatenate([residuals, np.zeros(1)])

    by_hand = node.least_squares(lambda p: (Y - polynomial(p, None, T)) / 0.01, np.zeros(3))
    for a, b, message in [
        (fit(1.0), by_hand, "in other units"),
        (fit(1.0), fit(1.0, wrap=lambda residuals: 2 * residuals), "nearly 2 times"),
        (fit(1.0), fit(1.0, measured=np.log(Y)), "different measurements"),
        (fit(1.0, wrap=padded), fit(Y**4, wrap=padded), "different sigmas"),
    ]:
        with pytest.warns(UserWarning, match=message):
            node.compare_fits({"a": a, "b": b})


def test_fits_of_better_and_worse_models_draw_none():
    rng = np.random.default_rng(1)
    for noise in (0, 1e-3, 0.03, 1):
        measured = np.exp(T) + noise * rng.normal(size=12)
        fits = {str(terms): fit(1.0, terms, measured) for terms in (1, 2, 3, 4)}
        assert len(node.compare_fits(fits)) == 4
