"""Bootstraps and restarts, and the coverage of their bands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler.runtime.running import executable
from support.marks import long

pytestmark = pytest.mark.filterwarnings("ignore::neuralode.IdentifiabilityWarning")

NET = node.MLP([1, 2, 1])
TIMES = np.linspace(0, 5, 40)
LEVELS = np.array([0.4, 0.8, 1.2, 1.6])  # within what the solution passes through
PROBLEM = node.ODEProblem(lambda u, p, t: -NET(p, u), np.array([2.0]), (0.0, 5.0))


def true_rate(u):
    return u / (1 + u)


CLEAN = solve_ivp(lambda t, u: -true_rate(u), (0, 5), [2.0], t_eval=TIMES, rtol=1e-10).y[0]


def predict(p):
    return node.solve(PROBLEM, p=p, saveat=TIMES).u[:, 0]


def rate(p, levels=LEVELS):
    return NET(p, levels[:, None])[:, 0]


def fit_to(data, p0, **options):
    return node.least_squares(lambda p: predict(p) - data, p0, **options)


def noisy(seed):
    return CLEAN + 0.01 * np.random.default_rng(seed).normal(size=len(CLEAN))


def covers(band, truth):
    return (band.lower <= truth) & (truth <= band.upper)


@pytest.mark.parametrize("data_sets", [12, *long(50)])
def test_a_90_percent_band_covers_a_learned_function_and_its_predictions(data_sets):
    of_rate, of_prediction, compiled = [], [], node.jit(predict)
    for seed in range(data_sets):
        fit = fit_to(noisy(seed), NET.init(0), maxiters=50)
        replicates = node.bootstrap(fit, 19, seed=seed, starts=map(NET.init, range(19)))
        of_rate.append(covers(replicates.band(rate), true_rate(LEVELS)))
        of_prediction.append(covers(replicates.band(compiled), CLEAN)[1:])
    print(f"Covered: {np.mean(of_rate):.0%} of rates, {np.mean(of_prediction):.0%} of predictions")
    assert 0.80 <= np.mean(of_rate) <= 0.97
    assert 0.80 <= np.mean(of_prediction) <= 0.97


def test_replicates_compile_nothing_and_spread_where_the_data_say_nothing():
    data, starts = noisy(0), [NET.init(seed) for seed in range(12)]
    fit = fit_to(data, starts[0])
    compiled = executable.cache_info().misses
    restarted = node.restarts(lambda p0: fit_to(data, p0, maxiters=40), starts).within(0.3)
    resampled = node.bootstrap(fit, 24, starts=starts)
    assert executable.cache_info().misses == compiled
    assert restarted.best.minimum == min(fit.minimum for fit in restarted)
    for replicates in (restarted, resampled):
        lower, upper = replicates.band(lambda p: rate(p, np.array([1.0, 5.0])), 1.0)
        inside, outside = upper - lower
        assert outside > 5 * inside > 0


X = np.linspace(0, 1, 60)


def line(y):
    return node.least_squares(lambda p: p[0] + p[1] * X - y, np.zeros(2))


def test_the_spread_of_a_line_is_that_of_the_sandwich_formula():
    y = X**3 * np.random.default_rng(1).normal(size=60)  # noise that grows along the line
    fit, design = line(y), np.stack([np.ones(60), X], 1)
    inverse = np.linalg.pinv(design)
    variances = fit.residuals**2 / (1 - np.diag(design @ inverse))
    replicates = node.bootstrap(fit, 500)
    assert_allclose(np.std(replicates.minimizers, 0), np.sqrt(inverse**2 @ variances), rtol=0.08)


def test_blocks_widen_the_band_for_errors_that_come_in_runs():
    fit = line(np.random.default_rng(2).normal(size=12).repeat(5))
    single, runs = (np.std(node.bootstrap(fit, 150, block=n).minimizers, 0) for n in (1, 5))
    assert_allclose(runs / single, np.sqrt(5), rtol=0.2)


def test_a_replicate_that_stalls_does_not_widen_the_band():
    y = np.sin(20 * X) + 0.1 * np.random.default_rng(3).normal(size=60)
    fit = node.least_squares(lambda p: np.sin(p * X) - y, 20.0, compile=False)
    lower, upper = node.bootstrap(fit, 4, starts=[3.0, 19.0]).band(lambda p: p, 1.0)
    assert 19.8 < lower < upper < 20.2


def test_a_bootstrap_refuses_data_that_changed_after_the_fit():
    y = np.cos(9 * X)
    fit = node.least_squares(lambda p: p - y, 0.0, compile=False)
    y += 1
    with pytest.raises(ValueError, match="no longer those that were fitted"):
        node.bootstrap(fit, 2)


def test_too_few_fits_for_the_level_warn():
    with pytest.warns(UserWarning, match="5 fits span only a 67% band.* at least 19"):
        node.bootstrap(line(np.cos(9 * X)), 5).band(np.sum)


def test_restarts_take_any_fit_and_report_those_that_fail():
    def fit(start):  # minima near -1 and 1, the first of them lower
        residuals = lambda p: [p * p - 1, 0.2 * (p + 1), 0.1 + 0 * np.log(p + 5)]  # noqa: E731
        return node.least_squares(residuals, start, compile=False)

    with pytest.warns(UserWarning, match="1 of 4 fits failed"):
        fits = node.restarts(fit, [2.0, -2.0, -9.0, -0.5])
    assert len(fits) == 3 and "nan at p0" in fits.failures[0]
    assert_allclose(fits.within(0.1).minimizers, [-1, -1], rtol=1e-6)
    assert_allclose(fits.band(np.sign, 1.0), [-1, 1])
    with pytest.raises(ValueError, match="1 of 1 fits failed"):
        node.restarts(fit, [-9.0])
    trained = node.restarts(
        lambda p0: node.sciml_train(lambda p: (p * p - 1) ** 2, p0, node.BFGS(), compile=False),
        [0.8, -0.8],
    )
    assert_allclose(trained.minimizers, [1, -1], rtol=1e-5)


def test_misuse_is_explained():
    fit = line(np.cos(9 * X))
    replicates = node.bootstrap(fit, 2)
    for mistake, message in [
        (lambda: node.bootstrap(fit.minimizer), "result of least_squares"),
        (lambda: node.bootstrap(fit, 0), "positive integer"),
        (lambda: node.bootstrap(fit, block=60), "too few"),
        (lambda: node.bootstrap(fit, starts=[np.zeros(3)]), "shapes of the fit's p0"),
        (lambda: node.restarts(line, 5), "one or more starts"),
        (lambda: node.restarts(lambda start: 1.0, [0]), "must return"),
        (lambda: replicates.band(np.sum, 90), "fraction"),
        (lambda: replicates.band(lambda p: {"a": p}), "real array"),
        (lambda: replicates.within(0).band(np.sum), "at least two"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
