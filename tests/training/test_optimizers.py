import numpy as np
import pytest
from scipy import optimize

import neuralode as node
from neuralode.tracing.devices import to_host
from neuralode.training import objective as objective_module
from neuralode.training.line_search import CURVATURE, SUFFICIENT_DECREASE, wolfe_search
from neuralode.training.objective import Objective
from neuralode.training.parameters import Parameters

START = np.array([-1.2, 1.0, -0.5, 0.8])
QUASI_NEWTON = [node.BFGS(), node.LBFGS()]
BOUNDED = [*QUASI_NEWTON, node.SciPy("L-BFGS-B", tol=1e-14), node.SciPy("SLSQP", tol=1e-14)]


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def barrier(x):
    """Least at 1e-3, and NaN just beyond."""
    return np.sum(x - 1e-3 * np.log(x))


@pytest.mark.parametrize("opt", QUASI_NEWTON, ids=str)
def test_rosenbrock_in_about_as_few_steps_as_scipy(opt, xp):
    fit = node.sciml_train(rosenbrock, xp.asarray(START), opt)
    assert fit.converged and isinstance(fit.minimizer, xp.ndarray)
    np.testing.assert_allclose(to_host(fit.minimizer), 1, atol=1e-9)
    scipy = optimize.minimize(optimize.rosen, START, jac=optimize.rosen_der, method="L-BFGS-B")
    assert 0 < np.argmax(fit.history <= scipy.fun) <= 1.5 * scipy.nit
    assert (np.diff(fit.history) < 0).all()


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("opt", QUASI_NEWTON, ids=str)
def test_the_scale_of_the_loss_does_not_matter(opt, scale):
    fit = node.sciml_train(lambda x: scale * (rosenbrock(x) + 1), START, opt, compile=False)
    assert fit.converged
    np.testing.assert_allclose(fit.minimizer, 1, atol=1e-6)


def test_both_estimates_take_the_latest_change_in_gradient_to_the_latest_step():
    rng = np.random.default_rng(0)
    for opt in QUASI_NEWTON:
        memory = {}
        for _ in range(40):
            s = rng.normal(size=6)
            y = rng.uniform(0.5, 2, 6) * s
            memory = opt.updated(memory, s, y, s @ y)
            np.testing.assert_allclose(opt.inverse_hessian_times(memory, y), s)


def test_gtol_and_initial_stepnorm():
    seen = []
    opt = node.BFGS(initial_stepnorm=0.25, gtol=0.1)
    fit = node.sciml_train(rosenbrock, START, opt, callback=lambda state, _: seen.append(state))
    assert np.linalg.norm(seen[0].p - START) == pytest.approx(0.25)
    assert fit.converged
    assert [np.abs(state.grad).max() <= 0.1 for state in seen].index(True) == len(seen) - 1


def test_a_wrong_gradient_is_not_called_convergence():
    def misleading(x):
        return np.sum(2 * node.stop_gradient(x**2) - x**2)

    fit = node.sciml_train(misleading, START, node.BFGS(), compile=False)
    assert not fit.converged and fit.iterations == 0


def test_a_restart_at_the_minimum_has_converged_and_a_wall_has_not():
    def loss(x):
        return rosenbrock(x) + np.sum(x**2)

    fit = node.sciml_train(loss, START, node.BFGS(), compile=False)
    assert node.sciml_train(loss, fit.minimizer, node.BFGS(), compile=False).converged
    with pytest.warns(UserWarning, match="longer ones fail"):
        fit = node.sciml_train(
            lambda x: np.where(x > 1, x, np.nan), 2.0, node.BFGS(), compile=False
        )
    assert not fit.converged and fit.minimizer == pytest.approx(1)


def test_the_line_search_meets_the_strong_wolfe_conditions():
    objective = Objective(rosenbrock, Parameters(START), "auto", extras=False)
    rng = np.random.default_rng(0)
    for _ in range(100):
        start = objective.at(rng.normal(size=4))
        direction = rng.normal(size=4) * 10 ** rng.uniform(-6, 4)
        direction *= -np.sign(direction @ start.grad)
        step = wolfe_search(objective, start, direction).x - start.x
        before, after = (optimize.rosen_der(x) @ step for x in (start.x, start.x + step))
        assert optimize.rosen(start.x + step) <= start.value + SUFFICIENT_DECREASE * before
        assert abs(after) <= CURVATURE * abs(before)


@pytest.mark.parametrize("decay", [0, 0.3])
def test_adam_follows_the_published_recurrence(decay, xp):
    x, m, v = START, 0, 0
    for t in range(1, 21):
        g = optimize.rosen_der(x)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        x = x - 0.05 / t * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * x)

    def rate(done):
        return 0.05 / (done + 1)

    opt = node.AdamW(rate, weight_decay=decay) if decay else node.Adam(rate)
    fit = node.sciml_train(rosenbrock, xp.asarray(START), opt, maxiters=20, save_best=False)
    np.testing.assert_allclose(to_host(fit.minimizer), x, rtol=1e-12)


def test_descent():
    fit = node.sciml_train(rosenbrock, START, node.Descent(1e-4), maxiters=1)
    np.testing.assert_allclose(fit.minimizer, START - 1e-4 * optimize.rosen_der(START))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: node.Adam(learning_rate=0.1), "Did you mean lr"),
        (lambda: node.Adam(-0.1), "lr must be"),
        (lambda: node.AdamW(betas=(0.9, 1)), "below 1"),
        (lambda: node.BFGS(maxiters=5), "sciml_train"),
        (lambda: node.LBFGS(memory=0), "positive integer"),
        (lambda: node.SciPy("lbfgs"), "l-bfgs-b"),
    ],
)
def test_mistaken_settings_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_schedules():
    assert [node.ExponentialDecay(1, 0.25, every=10)(k) for k in (0, 5, 20)] == [1, 0.5, 0.0625]
    cosine = node.CosineDecay(2, 12, final=1, warmup=2)
    assert [cosine(k) for k in (0, 1, 2, 7, 12, 99)] == pytest.approx([1, 2, 2, 1.5, 1, 1])


@pytest.mark.parametrize(
    "method", ["L-BFGS-B", "BFGS", "CG", "Newton-CG", "TNC", "SLSQP", "trust-ncg", "Nelder-Mead"]
)
def test_scipy_methods(method, xp):
    opt, start = node.SciPy(method, tol=1e-9), xp.asarray(START**2)
    fit = node.sciml_train(rosenbrock, start, opt)
    assert isinstance(fit.minimizer, xp.ndarray)
    np.testing.assert_allclose(to_host(fit.minimizer), 1, atol=1e-3)
    assert node.sciml_train(rosenbrock, start, opt, maxiters=3).iterations == 3


@pytest.mark.parametrize("opt", BOUNDED, ids=lambda opt: opt.describe())
def test_bounds_are_never_left_and_the_optimum_is_scipys(opt):
    lower, upper = np.array([-2, -2, -2, 0.5]), np.array([0.7, 2, 2, 2])
    start, seen = np.array([0.5, 1, 1, 1]), []
    expected = optimize.minimize(
        optimize.rosen, start, jac=optimize.rosen_der, bounds=list(zip(lower, upper)), tol=1e-15
    )
    fit = node.sciml_train(
        rosenbrock, start, opt, bounds=(lower, upper), callback=lambda s, _: seen.append(s.p)
    )
    assert fit.converged and ((lower <= seen) & (seen <= upper)).all()
    np.testing.assert_allclose(fit.minimizer, expected.x, atol=1e-6)


@pytest.mark.parametrize("opt", QUASI_NEWTON, ids=str)
def test_many_active_bounds_match_nonnegative_least_squares(opt):
    rng = np.random.default_rng(0)
    for _ in range(5):
        a, b = rng.normal(size=(40, 30)), rng.normal(size=40)
        fit = node.sciml_train(
            lambda x, a=a, b=b: np.sum((a @ x - b) ** 2),
            np.ones(30), opt, bounds=(0, None), compile=False,
        )  # fmt: skip
        assert fit.converged and fit.iterations < 100
        np.testing.assert_allclose(fit.minimizer, optimize.nnls(a, b)[0], atol=1e-6)


@pytest.mark.parametrize("opt", [*QUASI_NEWTON, node.SciPy()], ids=str)
def test_a_loss_that_is_not_finite_is_backed_away_from(opt):
    fit = node.sciml_train(barrier, np.array([0.5]), opt)
    assert np.isfinite(fit.history).all()
    assert fit.minimizer[0] == pytest.approx(1e-3, rel=0.01)


def test_adam_halves_a_step_that_fails():
    fit = node.sciml_train(barrier, np.array([0.5]), node.Adam(3.0), maxiters=1)
    assert fit.minimizer[0] == pytest.approx(0.5 - 3 / 8)


@pytest.mark.gpu
@pytest.mark.parametrize("opt", [*BOUNDED, node.AdamW(0.01)], ids=lambda opt: opt.describe())
def test_an_optimiser_that_keeps_its_vectors_on_the_gpu_takes_the_same_steps(
    opt, monkeypatch, tmp_path
):
    options = {"opt": opt, "bounds": (-1.2, 1.0)}
    expected = node.sciml_train(rosenbrock, START, maxiters=6, **options)
    monkeypatch.setattr(objective_module, "LONGEST_ON_HOST", 0)
    options["checkpoint"] = tmp_path / "fit.npz"
    for maxiters in (6,) if isinstance(opt, node.SciPy) else (3, 6):
        fit = node.sciml_train(rosenbrock, node.gpu(START), maxiters=maxiters, **options)
    np.testing.assert_allclose(fit.minimizer.get(), expected.minimizer, rtol=1e-7)
