"""The Rosenbrock methods against published values, closed forms and SciPy."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import j0

import neuralode as node
from support.marks import long

RATES = np.array([0.04, 1e4, 3e7])
each_solver = pytest.mark.parametrize("solver", [node.Rodas5P(), node.Rosenbrock23()], ids=repr)


def robertson(u, k, t):
    a, b, c = u[:3]
    da, dc = k[1] * b * c - k[0] * a, k[2] * b**2
    return [da, -da - dc, dc, c][: len(u)]


def relaxing(u, p, t):
    return -p * (u - np.cos(t))


@pytest.mark.parametrize(
    ("solver", "rtol", "error", "steps"),
    [(node.Rodas5P(), 1e-9, 1e-8, 3000), (node.Rosenbrock23(), 1e-6, 1e-4, 20_000)],
)
def test_robertson(solver, rtol, error, steps, xp):
    problem = node.ODEProblem(robertson, xp.array([1.0, 0, 0]), (0, 1e11), RATES)
    solution = node.solve(problem, solver, saveat=[1e11], rtol=rtol, atol=1e-20)
    expected = [2.083340149701255e-8, 8.333360770334713e-14, 0.9999999791665050]
    np.testing.assert_allclose(node.cpu(solution.u[0]), expected, rtol=error)
    assert solution.stats.naccept < steps


@pytest.mark.parametrize("sensealg", ["discrete", "gauss", "forward"])
def test_the_integral_of_robertson_and_its_gradient(sensealg, xp):
    def integral(k):
        problem = node.ODEProblem(robertson, np.array([1.0, 0, 0, 0]), (0, 4e7), k)
        options = {"rtol": 1e-7, "atol": 1e-13, "sensealg": sensealg}
        return node.solve(problem, node.Rodas5P(), **options).u_final[3]

    value, gradient = node.cpu(node.value_and_grad(integral)(xp.asarray(RATES)))
    assert value == pytest.approx(3.9983e7, rel=2e-4)
    np.testing.assert_allclose(gradient, [7.6842e5, -3.0691, 5.1145e-4], rtol=2e-4)


def test_van_der_pol(xp):
    def rhs(u, mu, t):
        return [u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]]

    problem = node.ODEProblem(rhs, xp.array([2.0, 0]), (0, 2000), 1000.0)
    solution = node.solve(problem, node.Rodas5P(), saveat=[2000], rtol=1e-9, atol=1e-12)
    expected = [1.706167732170469, -8.928097010248125e-4]
    np.testing.assert_allclose(node.cpu(solution.u[0]), expected, rtol=1e-8)
    assert solution.stats.naccept < 5000


def known(t):
    return np.stack([np.exp(np.sin(t)), 1 / (2 + np.cos(t))], axis=-1)


def coupled(u, p, t):
    """Not linear, and not autonomous. Its solution is `known`."""
    x, y = np.exp(np.sin(t)), 1 / (2 + np.cos(t))
    return [u[0] * np.cos(t) + u[1] ** 2 - y**2, np.sin(t) * u[1] ** 2 + u[0] * u[1] - x * y]


@pytest.mark.parametrize(
    ("solver", "order", "dense_order"), [(node.Rodas5P(), 5, 4), (node.Rosenbrock23(), 2, 2)]
)
def test_orders(solver, order, dense_order):
    def error(h, end, at):
        problem = node.ODEProblem(coupled, known(0.5), (0.5, 0.5 + end))
        u = node.solve(problem, solver, dt=h, adaptive=False, saveat=[0.5 + at]).u[0]
        return np.linalg.norm(u - known(0.5 + at))

    steps = 2.0 ** -np.arange(4, 7)
    at_end, inside = [error(h, 1, 1) for h in steps], [error(h, h, 0.3 * h) for h in steps]
    slopes = np.polyfit(np.log(steps), np.log([at_end, inside]).T, 1)[0]
    np.testing.assert_allclose(slopes, [order, dense_order + 1], atol=0.2)


@each_solver
def test_eager_steps_equal_compiled_ones(solver, xp):
    problem = node.ODEProblem(coupled, xp.asarray(known(0.5)), (0.5, 1.5))
    compiled, eager = (
        node.cpu(node.solve(problem, solver, dt=0.2, adaptive=False, saveat=[1.0], compile=mode).u)
        for mode in (True, False)
    )
    np.testing.assert_allclose(eager, compiled, rtol=1e-12)


def test_saves_are_accurate_where_the_ends_of_long_steps_would_be():
    times, p = np.linspace(0, 10, 201), 1e8
    solution = node.solve(node.ODEProblem(relaxing, 1.0, (0, 10), p), node.Rodas5P(), saveat=times)
    np.testing.assert_allclose(solution.u, np.cos(times) + np.sin(times) / p, atol=2e-6)
    assert solution.stats.naccept < 100


@pytest.mark.parametrize(
    "sensealg", ["interpolating", "quadrature", node.DiscreteAdjoint(checkpoints=3)], ids=str
)
def test_the_other_stable_adjoints(sensealg):
    def final(p):
        problem = node.ODEProblem(relaxing, 0.0, (0, 2), p)
        return node.solve(problem, node.Rodas5P(), sensealg=sensealg).u_final

    assert node.grad(final)(50.0) == pytest.approx(-3.699358247e-4, rel=2e-5)


@pytest.mark.parametrize("autojacvec", [node.TapeVJP(compile=False), "finite_diff"])
def test_eager_gradients(autojacvec):
    def final(p):
        problem = node.ODEProblem(relaxing, 0.0, (0, 2), p)
        sensealg = node.DiscreteAdjoint(autojacvec=autojacvec)
        return node.solve(problem, node.Rodas5P(), rtol=1e-4, sensealg=sensealg).u_final

    assert node.grad(final)(50.0) == pytest.approx(-3.699358247e-4, rel=2e-3)


def test_backsolve_says_why_it_refuses():
    with pytest.raises(ValueError, match="unstable"):
        node.solve(node.ODEProblem(relaxing, 0, (0, 2), 50), node.Rodas5P(), sensealg="backsolve")


def test_a_hessian():
    def final(x):  # u = u0 / (1 + p u0 t)
        problem = node.ODEProblem(lambda u, p, t: -p * u**2, x[0], (0, 1), x[1])
        return node.solve(problem, node.Rodas5P(), rtol=1e-8, atol=1e-12).u_final

    a, p = 2.0, 30.0
    expected = np.array([[-2 * p, -2 * a], [-2 * a, 2 * a**3]]) / (1 + p * a) ** 3
    np.testing.assert_allclose(node.hessian(final)(np.array([a, p])), expected, rtol=1e-5)


def test_a_complex_state_in_single_precision_run_backward(xp):
    rates, u0 = np.array([-0.5 + 2j, -1e4 + 1e3j]), xp.asarray(np.complex64([1 + 2j, 1]))

    def loss(u0):
        problem = node.ODEProblem(lambda u, p, t: -rates * u, u0, (1, 0))
        return np.sum(abs(node.solve(problem, node.Rodas5P()).u_final) ** 2)

    value, gradient = node.cpu(node.value_and_grad(loss)(u0))
    assert gradient.dtype == np.complex64 and value == pytest.approx(5 / np.e, rel=1e-3)
    np.testing.assert_allclose(gradient, [(2 + 4j) / np.e, 0], atol=1e-3)


def test_members_of_an_ensemble_step_and_fail_alone(xp):
    starts = np.array([0.1, 0.5, 2, -1e6, -1, np.nan, 0, 0.3, 0.2])
    fine = starts < 1

    def total(p, u0):
        ensemble = node.EnsembleProblem(
            node.ODEProblem(lambda u, p, t: p * u**2, 0, (0, 1), p), u0=u0
        )
        solution = node.solve(ensemble, node.Rodas5P(), throw=False)
        return np.sum(np.where(solution.success, solution.u_final, 0)), solution.u_final

    gradient, finals = node.cpu(node.grad(total, has_aux=True)(1.0, xp.asarray(starts)))
    expected = np.where(fine, starts / (1 - starts), np.nan)
    np.testing.assert_allclose(finals, expected, rtol=1e-5)
    assert gradient == pytest.approx(np.nansum(expected**2), rel=1e-5)


@pytest.mark.parametrize("u0", [0.0, 1e-300])
def test_an_infinite_slope_of_f_does_not_freeze_the_state(u0):
    problem = node.ODEProblem(lambda u, p, t: 1 - np.sqrt(u), u0, (0, 1))
    root = np.sqrt(node.solve(problem, node.Rodas5P()).u_final)
    assert -2 * (root + np.log(1 - root)) == pytest.approx(1, rel=1e-6)


def test_a_function_that_cannot_be_traced_gets_a_jacobian_by_differences():
    def rhs(u, p, t):
        return -1e3 * (u - j0(t)) + j0(u)

    with pytest.warns(node.EagerWarning):
        found = node.solve(node.ODEProblem(rhs, [2.0], (0, 1)), node.Rodas5P()).u_final
    expected = solve_ivp(lambda t, u: rhs(u, None, t), (0, 1), [2.0], "Radau", rtol=1e-10).y[:, -1]
    np.testing.assert_allclose(found, expected, rtol=2e-6)


def test_a_fast_rate_that_fades_is_not_stepped_over():
    problem = node.ODEProblem(lambda u, p, t: 0.01 - 1e12 * np.exp(-t) * (u - 1), 1.0, (0, 100))
    exact = 1 + 0.01 * (100 - np.log(1e12) - np.euler_gamma)
    assert node.solve(problem, node.Rodas5P()).u_final == pytest.approx(exact, rel=1e-5)


def binding(u, p, t):
    """Two pools that exchange at once, so that each soon has half of what is added."""
    flux = p["rate"] * (u[0] - u[1])
    return [np.where(t > p["onset"], 1.0, 0.0) - flux, flux]


@pytest.mark.parametrize("solver", [node.Rodas5P(), node.BDF(), *long(node.Auto())], ids=repr)
def test_a_jump_that_excites_a_fast_mode_in_the_derivative_alone(solver, xp):
    def level(p, when):
        dose = node.TimedEvent([when], lambda u, p, t: [u[0] + p["dose"], u[1]])
        problem = node.ODEProblem(binding, np.ones(2), (0, 2), p)
        return node.solve(problem, solver, saveat=[1.0], events=[dose]).u[0, 0]

    gradient = node.jit(node.grad(level))
    for rate in (1e4, 1e6, 1e8):
        for when in np.linspace(0.11, 0.93, 6):
            p = {"rate": rate, "onset": 1.02 - when, "dose": 0.0}
            found = node.cpu(gradient({k: xp.asarray(x) for k, x in p.items()}, when))
            np.testing.assert_allclose([found["dose"], found["onset"]], [0.5, -0.5], rtol=2e-4)


@pytest.mark.parametrize("is_dae", [True, *long(False)])
@pytest.mark.parametrize("solver", [node.BDF(), *long(node.Rodas5P())], ids=repr)
def test_the_same_through_an_unknown_that_carries_the_exchange(solver, is_dae):
    def f(u, p, t):
        flux, lag = p["rate"] * u[2], u[0] - u[1] - u[2]
        return [np.where(t > p["onset"], 1.0, 0.0) - flux, flux, lag * (is_dae or 10 * p["rate"])]

    def level(p):
        mass = np.diag([1.0, 1, 0]) if is_dae else None
        problem = node.ODEProblem(f, np.array([1.0, 1, 0]), (0, 2), p, mass_matrix=mass)
        return node.solve(problem, solver, saveat=[1.0], atol=1e-9).u[0, 0]

    gradient = node.jit(node.grad(level))
    for rate in (1e4, 1e6, 1e8):
        found = [gradient({"rate": rate, "onset": x})["onset"] for x in np.linspace(0.1, 0.9, 6)]
        np.testing.assert_allclose(found, -0.5, rtol=2e-4)


def test_robertsons_gradient_is_near_its_tolerance():
    times = np.logspace(-2, 5, 8)

    def loss(logs):
        problem = node.ODEProblem(robertson, np.array([1.0, 0, 0]), (0, 1e5), RATES * np.exp(logs))
        sol = node.solve(problem, node.Rodas5P(), saveat=times, rtol=1e-6, atol=1e-10)
        return np.mean((sol.u - 0.5) ** 2)

    def scipys(k):  # by a complex step
        options = {"t_eval": times, "rtol": 1e-11, "atol": 1e-16}
        y = solve_ivp(lambda t, u: robertson(u, k, t), (0, 1e5), [1 + 0j, 0, 0], "BDF", **options).y
        return np.mean((y - 0.5) ** 2).imag / 1e-8

    expected = [scipys(RATES * (1 + 1e-8j * way)) for way in np.eye(3)]
    assert np.linalg.norm(node.grad(loss)(np.zeros(3)) - expected) < 3e-6 * np.linalg.norm(expected)
