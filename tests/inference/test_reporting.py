"""The table of a fit, profile likelihoods and posteriors, against closed forms."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import neuralode as node
from neuralode.compiler import building

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.linspace(1, 3, 12)
DESIGN = np.stack([np.ones(12), X], 1)
Y = 2 - 0.5 * X + np.random.default_rng(0).normal(0, 0.1, 12)
BEST, (SSE,), _, _ = np.linalg.lstsq(DESIGN, Y)
COVARIANCE = SSE / 10 * np.linalg.inv(DESIGN.T @ DESIGN)


def line(p):
    return p["held"] * (DESIGN @ p["line"]["w"]) - Y


@pytest.fixture(scope="module")
def fit():
    start = {"held": 1.0, "line": {"w": np.zeros(2)}}
    return node.least_squares(line, start, constraints={"held": node.Frozen()})


def test_names_correlations_and_criteria(fit):
    assert fit.names == ["held", "line.w[0]", "line.w[1]"]
    r = COVARIANCE[0, 1] / np.sqrt(COVARIANCE[0, 0] * COVARIANCE[1, 1])
    np.testing.assert_allclose(fit.correlation, [[1, 0, 0], [0, 1, r], [0, r, 1]], atol=1e-12)
    assert fit.aicc == pytest.approx(12 * np.log(SSE / 12) + 4 + 12 / 9)
    assert fit.bic == pytest.approx(12 * np.log(SSE / 12) + 2 * np.log(12))


def test_the_table(fit):
    rows = [row.split() for row in str(fit).splitlines()]
    assert rows[1] == ["held", "1", "frozen"]
    assert rows[3] == ["line.w[1]", f"{BEST[1]:.6g}", f"{COVARIANCE[1, 1] ** 0.5:.3g}"]
    start = [np.ones((5, 4)), 3.0]
    trained = node.sciml_train(lambda p: p[1] ** 2, start, node.Adam(), maxiters=0, compile=False)
    assert [x.split() for x in str(trained).splitlines()[1:3]] == [
        ["p[0]", "5", "×", "4", "numbers"],
        ["p[1]", "3"],
    ]


@pytest.mark.parametrize(("k", "level"), [(0, 0.95), (1, 0.68)])
def test_a_linear_profile_is_students_interval_and_compiles_nothing(fit, k, level, monkeypatch):
    monkeypatch.setattr(building, "cached", None)
    profile = node.profile_likelihood(line, fit, f"line.w[{k}]", level=level)
    expected = stats.t.interval(level, 10, BEST[k], COVARIANCE[k, k] ** 0.5)
    assert profile.interval == pytest.approx(expected, rel=1e-6)
    parabola = SSE * (1 + (profile.values - BEST[k]) ** 2 / COVARIANCE[k, k] / 10)
    np.testing.assert_allclose(profile.sse, parabola, rtol=1e-7)
    ax = profile.plot(Figure().subplots())
    assert ax.get_xlabel() == f"line.w[{k}]" and ax.lines[1].get_ydata()[0] == profile.threshold


@pytest.mark.parametrize("constraints", [None, node.Positive()])
def test_a_rate_too_fast_for_the_data_has_an_open_side(constraints):
    measured = 1 - np.exp(-3 * X) + 0.03 * (-1) ** np.arange(12)

    def residuals(p):
        return p["top"] * (1 - np.exp(-p["k"] * X)) - measured

    start = {"top": 1.0, "k": 2.0}
    fit = node.least_squares(residuals, start, constraints=constraints, compile=False)
    profile = node.profile_likelihood(residuals, fit, "k")

    def excess(k):
        return np.linalg.lstsq(1 - np.exp(-k * X[:, None]), measured)[1][0] - profile.threshold

    lower = optimize.brentq(excess, 0.5, fit.minimizer["k"])
    assert profile.interval == pytest.approx((lower, np.inf), rel=1e-4)


def test_a_profile_ends_at_a_bound_and_warns_where_the_model_fails():
    def residuals(p):
        return p + 0 * np.sqrt(np.mean(Y) + 0.05 - p) - Y

    fit = node.least_squares(residuals, np.mean(Y), bounds=(np.mean(Y) - 0.1, 9), compile=False)
    with pytest.warns(UserWarning, match="could not be followed past"):
        profile = node.profile_likelihood(residuals, fit, "p")
    assert profile.interval == pytest.approx(np.mean(Y) + np.array([-0.1, 0.05]), abs=1e-3)


@pytest.mark.parametrize(
    ("residuals", "name", "level", "text"),
    [
        (line, "w", 0.9, r"no parameter 'w'. It has 'line.w\[0\]'"),
        (line, "held", 0.9, "frozen"),
        (line, "line.w[0]", 95, "level"),
        (lambda p: 2 * line(p), "line.w[0]", 0.9, "not the residuals that were fitted"),
    ],
)
def test_mistakes_in_a_profile(fit, residuals, name, level, text):
    with pytest.raises(ValueError, match=text):
        node.profile_likelihood(residuals, fit, name, level=level)


def test_conjugate_posteriors():
    pytest.importorskip("nutpie")

    def log_density(p):
        normal = -np.sum((DESIGN @ p["w"] - Y) ** 2) / (2 * SSE / 10)
        gamma = 2 * np.log(p["rate"]) - 4 * p["rate"]
        return normal + gamma + np.log(p["share"]) + 4 * np.log(1 - p["share"])

    start = {"w": np.zeros(2), "rate": 1.0, "share": 0.5}
    limits = {"rate": node.Positive(), "share": node.Between(0, 1)}
    data = node.sample_posterior(log_density, start, tune=300, chains=2, constraints=limits)
    assert data.posterior["w"].shape == (2, 1000, 2)
    exact = {"rate": stats.gamma(3, scale=1 / 4), "share": stats.beta(2, 5)}
    exact["w"] = stats.norm(BEST, np.diag(COVARIANCE) ** 0.5)
    for name, law in exact.items():
        draws = data.posterior[name].values
        assert np.all(abs(draws.mean((0, 1)) - law.mean()) < 0.2 * law.std())
        assert draws.std((0, 1)) == pytest.approx(law.std(), rel=0.15)
