"""`least_squares` against certified values, SciPy and linear algebra."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import neuralode as node

pytestmark = pytest.mark.filterwarnings("error")

X = np.linspace(0, 2, 20)
Y = 2 * np.exp(-1.5 * X) + 0.02 * np.random.default_rng(0).normal(size=20)
BEST, COVARIANCE = curve_fit(lambda x, a, k: a * np.exp(-k * x), X, Y, [1, 1], ftol=1e-14)
ERRORS = np.sqrt(np.diag(COVARIANCE))


def shared_table(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"needs {name}")
    return node.read_table(path)


def decay(p):
    return p[0] * np.exp(-p[1] * X) - Y


def eagerly(residuals, p0, **options):
    return node.least_squares(residuals, p0, compile=False, **options)


@pytest.mark.parametrize("start", [(500.0, 1e-4), (250.0, 5e-4)])
def test_misra1a_has_its_certified_values(start):
    x, y = shared_table("nist_misra1a.csv")
    problem = node.ODEProblem(lambda y, b, t: b[1] * (b[0] - y), 0.0, (0.0, x[-1]))
    fit = node.least_squares(
        lambda b: node.solve(problem, p=b, saveat=x, rtol=1e-10, atol=1e-10).u - y, np.array(start)
    )
    assert fit.converged
    assert_allclose(fit.minimizer, [238.94212918, 5.5015643181e-4], rtol=1e-7)
    assert_allclose(fit.stderr, [2.7070075241, 7.2668688436e-6], rtol=1e-5)
    assert_allclose(fit.minimum, 0.12455138894, rtol=1e-6)


def test_the_pelts_reach_their_optimum():
    year, hare, lynx = shared_table("lynx_hare.csv")

    def rhs(u, p, t):
        return [(p[0] - p[1] * u[1]) * u[0], (p[3] * u[0] - p[2]) * u[1]]

    def residuals(p):
        problem = node.ODEProblem(rhs, p["start"], (1900.0, 1920.0), p["rates"])
        return np.log(node.solve(problem, saveat=year, rtol=1e-9).u / np.stack([hare, lynx], 1))

    p0 = {"rates": np.array([0.5, 0.025, 0.8, 0.025]), "start": np.array([30.0, 4.0])}
    fit = node.least_squares(residuals, p0)
    assert_allclose(fit.minimizer["rates"], [0.540159, 0.0271654, 0.796386, 0.0236946], rtol=1e-5)
    assert_allclose(fit.minimum, 2.018661, rtol=1e-6)


def test_the_covariance_is_scipys(xp):
    fit = node.least_squares(decay, xp.ones(2))
    found = fit.minimizer, fit.covariance, fit.stderr, fit.residuals
    assert all(isinstance(array, xp.ndarray) for array in found)
    for array, expected in zip(node.cpu(found), (BEST, COVARIANCE, ERRORS)):
        assert_allclose(array, expected, rtol=1e-5)
    half_life = fit.stderr_of(lambda p: {"t": np.log(2) / p[1]})["t"]
    assert_allclose(float(half_life), np.log(2) / BEST[1] ** 2 * ERRORS[1], rtol=1e-5)
    assert fit.minimum == fit.history[-1] == pytest.approx(np.sum(decay(BEST) ** 2))
    assert len(fit.history) == fit.iterations + 1 and np.all(np.diff(fit.history) < 0)
    replicates = node.bootstrap(fit, 5)
    assert isinstance(replicates.band(lambda p: p, 0.5).lower, xp.ndarray)


def test_trees_constraints_and_frozen_leaves_keep_flatten_order():
    def residuals(p):
        r = p["size"] * np.exp(-p["rate"] * X) + p["offset"] - Y
        return {"early": r[:5], "late": [r[5:].reshape(3, 5)]}

    p0 = {"size": 1.0, "rate": np.ones(1), "offset": 0.0, "label": "a", "order": 1}
    frozen = dict.fromkeys(("offset", "order"), node.Frozen())
    constraints = frozen | {"size": node.Positive(), "rate": node.Between(0, 9)}
    fit = eagerly(residuals, p0, constraints=constraints)
    assert_allclose(node.flatten(fit.minimizer)[0], [0, *BEST[::-1]], rtol=1e-5)
    assert_allclose(fit.covariance, np.pad(COVARIANCE[::-1, ::-1], (1, 0)), rtol=1e-5)
    assert_allclose(node.flatten(fit.stderr)[0], [0, *ERRORS[::-1]], rtol=1e-5)
    assert fit.stderr["order"] is None and fit.stderr["rate"].shape == (1,)


def test_single_precision_and_complex_parameters():
    fit = eagerly(decay, np.ones(2, np.float32))
    assert fit.converged and fit.minimizer.dtype == fit.stderr.dtype == np.float32
    assert_allclose([fit.minimizer, fit.stderr], [BEST, ERRORS], rtol=1e-3)
    z = Y + 1j * X
    fit = eagerly(lambda p: p - z, 0j)
    error = np.sqrt(np.sum(abs(z - z.mean()) ** 2) / 38 / 20)
    assert_allclose([fit.minimizer, fit.stderr], [z.mean(), error * (1 + 1j)], rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("scales", [(1, 1), (1e-14, 1e9), (1e15, 1e-9)])
def test_units_do_not_matter(unit, scales):
    for start in (np.multiply(scales, 1.0), np.array([0.0, scales[1]])):
        fit = eagerly(lambda p: unit * decay(p / np.array(scales, float)), start)
        assert fit.converged
        assert_allclose(np.divide([fit.minimizer, fit.stderr], scales), [BEST, ERRORS], rtol=1e-5)


def test_bounds_hold_even_from_a_start_on_them():
    seen = []
    fit = eagerly(
        decay,
        np.zeros(2),
        bounds=(0.0, np.array([np.inf, 1.0])),
        callback=lambda state, value: seen.append(state.p),
    )
    shape = np.exp(-X)
    assert fit.converged and np.min(seen) >= 0 and np.max(seen, axis=0)[1] <= 1
    assert_allclose(fit.minimizer, [shape @ Y / (shape @ shape), 1], rtol=1e-6)


def test_a_failed_solve_is_backed_away_from():
    problem, failed = node.ODEProblem(lambda u, p, t: p * u * u, 1.0, (0.0, 1.0)), []
    times = np.array([0.5, 1.0])

    def residuals(p):  # u = 1 / (1 - p t) blows up from p = 1
        try:
            return node.solve(problem, p=p, saveat=times, rtol=1e-9).u - 1 / (1 - 0.98 * times)
        except node.SolverError:
            failed.append(p)
            raise

    assert_allclose(eagerly(residuals, 0.3).minimizer, 0.98, rtol=1e-7)
    assert failed
    with pytest.raises(node.SolverError):
        eagerly(residuals, 2.0)


def test_a_wall_of_failures_is_not_convergence():
    with pytest.warns(UserWarning, match="ended early"):
        fit = eagerly(lambda p: np.where(p < 1, p - 2 - Y, np.nan), 0.0)
    assert not fit.converged and 0.99 < fit.minimizer < 1


def test_parameters_that_cannot_be_told_apart_are_named():
    with pytest.warns(node.IdentifiabilityWarning, match=r"apart: p0\['a'\], p0\['b'\]\. ") as seen:
        fit = eagerly(lambda p: decay([p["a"] * p["b"], p["k"]]), {"a": 1.0, "b": 3e3, "k": 1.0})
    assert seen[0].filename == __file__
    assert fit.stderr["a"] == fit.stderr["b"] == fit.stderr_of(lambda p: p["a"] / p["b"]) == np.inf
    assert_allclose([fit.stderr_of(lambda p: p["a"] * p["b"]), fit.stderr["k"]], ERRORS, rtol=1e-5)
    assert np.isinf(fit.covariance[:2]).all() and np.isfinite(fit.covariance[2, 2])


def test_idle_parameters_near_copies_and_too_few_data_warn():
    with pytest.warns(node.IdentifiabilityWarning, match="do not depend on p0"):
        eagerly(lambda p: Y + 0 * p, 1.0)
    with pytest.warns(node.IdentifiabilityWarning, match=r"apart: p0\[0\], p0\[1\]"):
        noise = np.resize([0.1, -0.1, -0.1, 0.1], 20)
        eagerly(lambda p: p[0] + p[1] * (1 + 1e-6 * X) - 2 - 1e-6 * X - noise, np.zeros(2))
    with pytest.warns(node.IdentifiabilityWarning, match="no freedom"):
        fit = eagerly(lambda p: decay(p)[:2], np.ones(2))
    assert np.isinf(fit.stderr).all() and fit.minimum < 1e-20


def test_callbacks_limits_and_interrupts():
    def stop(state, value):
        assert_allclose(state.grad, node.grad(lambda p: np.sum(decay(p) ** 2))(state.p))
        assert value == pytest.approx(np.sum(decay(state.p) ** 2))
        return state.iteration == 2

    def interrupt(state, value):
        if state.iteration == 2:
            raise KeyboardInterrupt

    options = [{"callback": stop}, {"callback": interrupt}, {"maxiters": 2}]
    fits = [eagerly(decay, np.ones(2), **option) for option in options]
    assert {(f.iterations, f.converged, f.minimum) for f in fits} == {(2, False, fits[0].minimum)}
    assert list(eagerly(decay, np.ones(2), maxiters=0).minimizer) == [1, 1]


def test_a_result_can_be_pickled():
    cloudpickle = pytest.importorskip("cloudpickle")
    fit = node.least_squares(lambda p, x=X, y=Y: p[0] * np.exp(-p[1] * x) - y, np.ones(2))
    assert_allclose(pickle.loads(cloudpickle.dumps(fit)).stderr, ERRORS, rtol=1e-5)


@pytest.mark.parametrize(
    ("residuals", "options", "message"),
    [
        (lambda p: p[0] - np.array([1, np.nan]), {}, "Residual 1 of 2 is nan"),
        (lambda p: np.sqrt(p - 1), {}, r"derivative in p0\[0\]"),
        (lambda p: None, {}, "array of numbers"),
        (decay, {"bounds": (1, 1)}, "Frozen"),
        (decay, {"max_nfev": 3}, "Did you mean maxiters"),
        (decay, {"maxiters": -1}, "whole number"),
    ],
)
def test_bad_input_is_explained(residuals, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        eagerly(residuals, np.ones(2), **options)


def test_fits_are_compared_by_aic_and_held_out_error():
    models = {
        "line": (lambda p, x: p[0] + p[1] * x, 2),
        "decay": (lambda p, x: p[0] * np.exp(-p[1] * x), 2),
        "quartic": (lambda p, x: np.polyval(p, x), 5),
    }
    later = np.linspace(2, 3, 5)
    fits = {k: eagerly(lambda p, f=f: f(p, X) - Y, np.ones(n)) for k, (f, n) in models.items()}
    held_out = {
        k: lambda p, f=f: f(p, later) - 2 * np.exp(-1.5 * later) for k, (f, _) in models.items()
    }
    ranking = node.compare_fits(fits, held_out)
    assert [score.name for score in ranking] == ["quartic", "decay", "line"]
    assert ranking["decay"].held_out < ranking["quartic"].held_out / 10
    quartic, squares, *_ = np.polyfit(X, Y, 4, full=True)
    expected = 20 * np.log(squares[0] / np.sum(decay(BEST) ** 2)) + 2 * 3
    assert_allclose(ranking["decay"].delta_aic, -expected, rtol=1e-6)
    error = np.sqrt(np.mean(held_out["quartic"](quartic) ** 2))
    assert_allclose(ranking[0].held_out, error, rtol=1e-5)
    assert str(ranking).split()[:5] == ["parameters", "error", "delta_aic", "held_out", "quartic"]
    with pytest.raises(ValueError, match="same data"):
        node.compare_fits(fits | {"short": eagerly(lambda p: decay(p)[:9], np.ones(2))})
