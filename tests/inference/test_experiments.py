"""Several experiments with one network, and multiple shooting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import neuralode as node

NET = node.MLP([1, 3, 1])


def discharge(level):
    return level / (1 + level)


def tank(weights, setup, times):
    """The level of a tank that drains by an unknown law."""

    def rhs(level, weights, t):
        return (setup["inflow"] - NET(weights, level)) / setup["area"]

    problem = node.ODEProblem(rhs, [setup["start"]], (0.0, times[-1]), weights)
    return node.solve(problem, saveat=times).u[:, 0]


def measure(rng, count, end, **setup):
    times = np.sort(rng.uniform(0, end, count))
    levels = solve_ivp(
        lambda t, h: (setup["inflow"] - discharge(h)) / setup["area"],
        *((0, end), [setup["start"]]),
        t_eval=times,
        rtol=1e-9,
    ).y[0] + 0.003 * rng.normal(size=count)
    levels[rng.choice(count, 4, replace=False)] = np.nan
    return node.Experiment(times, levels, setup, sigma=0.003)


def test_one_network_learns_from_experiments_that_each_see_a_part(xp):
    rng = np.random.default_rng(0)
    low = measure(rng, 21, 3.0, area=1.0, inflow=0.0, start=1.0)  # levels from 1 down
    high = measure(rng, 30, 12.0, area=2.5, inflow=0.1, start=3.0)  # and from 3 down to 1
    residuals = node.misfit(tank, {"low": low, "high": high})
    weights = node.tracing.trees.map_leaves(xp.asarray, NET.init(0))
    with pytest.warns(node.IdentifiabilityWarning):
        fit = node.least_squares(residuals, weights, maxiters=60)
    assert len(fit.residuals) == 21 + 30 - 8
    assert 0.5 < fit.minimum / 43 < 1.3
    levels = np.linspace(0.2, 2.8, 14)[:, None]
    assert_allclose(NET(node.cpu(fit.minimizer), levels), discharge(levels), atol=0.01)


def test_gaps_are_left_out_of_values_and_gradients(xp):
    measured = np.array([[1.0, np.nan], [np.nan, np.nan], [3.0, 4.0], [np.nan, np.nan]])
    first = node.Experiment([1, 2, 3, np.nan], measured, 2.0, sigma=[1.0, 0.5])
    second = node.Experiment([5.0], xp.asarray([[1.0, 1.0]]), 3.0)
    residuals = node.misfit(lambda p, gain, t: p * xp.asarray(gain * t[:, None]), [first, second])
    found = residuals(xp.ones(2))
    assert isinstance(found, xp.ndarray)
    assert_allclose(node.cpu(found), [1, 3, 4, 14, 14])
    gradient = node.grad(lambda p: np.sum(residuals(p)))(xp.ones(2))
    assert_allclose(node.cpu(gradient), [2 + 6 + 15, 12 + 15])


@pytest.mark.parametrize(
    ("arguments", "sigma", "message"),
    [
        (([1, 2], [1, 2, 3]), 1, "a row for each time"),
        (([1, np.nan], [1, 2]), 1, "NaN for its time"),
        (([1, 2], [np.nan, np.nan]), 1, "nothing but gaps"),
        (([1, 2], ["1", "<0.5"]), 1, "must be numbers"),
        (([1, 2], [1, np.inf]), 1, "infinity"),
        (([1, 2], [1, 2]), [1, 0], "sigma must be positive"),
        (([1, 2], [1, 2]), [1, 1, 1], "sigma does not suit"),
        (([1, 2], [[1], [2]]), 1, r"predicts shape \(2,\)"),
    ],
)
def test_bad_experiments_are_explained(arguments, sigma, message):
    with pytest.raises((ValueError, TypeError), match=message):
        node.misfit(lambda p, setup, t: p * t, node.Experiment(*arguments, sigma=sigma))(1.0)


def pendulum(u, p, t):
    return [u[1], -p[0] * np.sin(u[0]) + p[1]]  # gravity, and a steady torque


TRUTH, GUESS = np.array([4.0, 0.3]), np.array([1.0, 0.0])
PENDULUM = node.ODEProblem(pendulum, np.array([1.5, 0.0]), (0.0, 60.0))
TIMES = np.linspace(0, 60, 301)
SWINGS = solve_ivp(
    lambda t, u: pendulum(u, TRUTH, t), (0, 60), [1.5, 0], t_eval=TIMES, rtol=1e-10, atol=1e-10
).y.T
NOISY = SWINGS + 0.05 * np.random.default_rng(0).normal(size=SWINGS.shape)


@pytest.mark.parametrize("gravity", [1.0, 2.5, 9.0])
def test_multiple_shooting_fits_an_oscillation_on_which_single_shooting_stalls(gravity):
    def single(p):
        return node.solve(PENDULUM, p=p, saveat=TIMES).u - NOISY

    guess = np.array([gravity, 0.0])
    stalled = node.least_squares(single, guess)
    assert stalled.converged and stalled.minimum > 100 * np.sum((SWINGS - NOISY) ** 2)
    shooting = node.multiple_shoot(PENDULUM, TIMES, NOISY, 43)
    fit = node.least_squares(shooting.residuals, guess)
    assert_allclose(fit.minimizer, TRUTH, atol=0.03)
    polished = node.least_squares(single, fit.minimizer)
    assert np.all(abs(polished.minimizer - TRUTH) < 3 * polished.stderr)
    assert polished.minimum < np.sum((SWINGS - NOISY) ** 2)


def test_fitted_starts_make_up_for_a_component_that_was_never_measured(xp):
    angles = NOISY * [1, np.nan]
    angles[5:9] = np.nan
    shooting = node.multiple_shoot(PENDULUM, TIMES, angles, 43)
    assert np.isfinite(shooting.starts).all() and not shooting.starts[:, 1].any()
    fit = node.sciml_train(
        lambda q: shooting.loss(*q),
        [xp.asarray(GUESS), shooting.starts],
        node.LBFGS(),
        maxiters=300,
    )
    p, starts = node.cpu(fit.minimizer)
    assert_allclose(p, TRUTH, atol=0.03)
    assert_allclose(starts, SWINGS[np.arange(43) * 300 // 43], atol=0.2)


def test_the_residuals_are_each_measurement_once_and_then_the_jumps():
    problem = node.ODEProblem(lambda u, p, t: p, 0.0, (0.0, 1.0))
    times, data = [0, 1, 2, 4, 5, 7], [0, 10, 20, np.nan, 40, 50]
    shooting = node.multiple_shoot(problem, times, data, 2, continuity=3, sigma=2, compile=False)
    assert_allclose(2 * shooting.residuals(1.0), [0, -9, 0, -17, -25, 3 * -18], atol=1e-12)
    assert shooting.loss(1.0) == pytest.approx(np.mean(shooting.residuals(1.0) ** 2))
    with pytest.raises(ValueError, match=r"starts needs shape \(2,\)"):
        shooting.solve(1.0, np.zeros(3))


@pytest.mark.parametrize("times", [[0.0, 2.0, 3.5], [2.0, 3.0, 4.0]])
def test_a_dose_where_two_segments_meet_is_given_once(times):
    problem, saves = node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0.0, 4.0)), np.arange(5.0)
    sizes, since = np.array([1.0, 2.0, 3.0]), saves[:, None] - times
    data = np.exp(-0.5 * saves) + ((since >= 0) * np.exp(-0.5 * since)) @ sizes
    doses = node.TimedEvent(times, lambda u, p, t, size: u + size, sizes)
    shooting = node.multiple_shoot(problem, saves, data, 2, events=doses, compile=False)
    assert_allclose(shooting.residuals(0.5), 0, atol=1e-5)


def test_masked_and_pandas_gaps_are_gaps():
    series = pytest.importorskip("pandas").Series([1, None, 3], [9, 4, 7], dtype="Int64")
    for measured in (np.ma.masked_equal([1, -999, 3], -999), series):
        assert list(node.Experiment([0, 1, 2], measured).residuals(np.full(3, 4.0))) == [3, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": TIMES[::-1]}, "increasing"),
        ({"data": NOISY[:, 0]}, "Give NaN"),
        ({"segments": 301}, "at most 300"),
        ({"segments": 0}, "positive integer"),
        ({"continuity": -1}, "continuity"),
        ({"saveat": TIMES}, "no argument 'saveat'"),
    ],
)
def test_bad_shooting_is_explained(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        node.multiple_shoot(PENDULUM, **{"times": TIMES, "data": NOISY, "segments": 5} | changes)
