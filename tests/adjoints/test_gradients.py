"""Derivatives of solves against closed forms, and against differences of SciPy's solutions."""

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.adjoints.base import Sensealg
from neuralode.adjoints.checkpoints import stride
from neuralode.tracing.primitives.stacks import counter

ALGORITHMS = {**Sensealg.by_name, "checkpoints": functools.partial(node.DiscreteAdjoint, 3)}
E = np.e


def everywhere(*compiled):
    """Each algorithm eagerly, and the default and those named compiled too."""
    cases = [(name, False) for name in ALGORITHMS] + [(n, True) for n in ("discrete", *compiled)]
    return pytest.mark.parametrize(
        "how",
        [{"sensealg": ALGORITHMS[name](), "compile": compile} for name, compile in cases],
        ids=[f"{name}-{'compiled' if compile else 'eager'}" for name, compile in cases],
    )


def decay(u, p, t):
    return -p * u


def total(f, u0=1.0, tspan=(0.0, 1.0), p=None, **options):
    sol = node.solve(node.ODEProblem(f, u0, tspan, p), **options)
    return np.sum(sol.u if "saveat" in options else sol.u_final)


def driven(u, p, t):
    return np.stack([p["k"][0] * u[1], -p["k"][1] * np.sin(u[0]) + p["a"] * np.cos(2 * t)])


TIMES, WEIGHTS = np.array([0.6, 0.0, 0.25, 1.0]), np.arange(1.0, 9).reshape(4, 2) / 8
POINT = np.array([0.8, -0.3, 1.1, 2.0, 0.5])


@functools.cache
def reference_gradient():
    def loss(x):
        p = {"k": x[2:4], "a": x[4]}
        sol = solve_ivp(
            lambda t, u: driven(u, p, t), (0, 1), x[:2], rtol=1e-12, atol=1e-13, dense_output=True
        )
        return np.sum(WEIGHTS * sol.sol(TIMES).T ** 2)

    return [(loss(POINT + 1e-5 * e) - loss(POINT - 1e-5 * e)) / 2e-5 for e in np.eye(5)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("compile", ["auto", False], ids=["compiled", "eager"])
@pytest.mark.parametrize("autojacvec", ["vectorized", "tape", "finite_diff"])
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.sampled
def test_every_combination(name, autojacvec, compile, dtype, xp):
    sensealg = ALGORITHMS[name](autojacvec=autojacvec)

    def loss(u0, p):
        problem = node.ODEProblem(driven, u0, (0, 1), p)
        sol = node.solve(problem, saveat=TIMES, sensealg=sensealg, compile=compile)
        return np.sum(WEIGHTS * sol.u**2), sol.stats.compiled

    x = xp.asarray(POINT, dtype)
    (du0, dp), compiled = node.grad(loss, (0, 1), has_aux=True)(x[:2], {"k": x[2:4], "a": x[4]})
    assert compiled == (compile and autojacvec != "finite_diff")
    assert isinstance(du0, xp.ndarray) and du0.dtype == dp["k"].dtype == dtype
    found = np.hstack(node.cpu([du0, dp["k"], dp["a"]]))
    assert_allclose(found, reference_gradient(), atol=2e-5 if dtype == np.float64 else 2e-3)


@pytest.mark.parametrize("method", [node.Euler(), node.RK4(), node.BS3(), node.Vern7()], ids=repr)
def test_the_discrete_adjoint_is_exact_for_its_steps(method):
    def loss(x):
        p = {"k": x[2:4], "a": x[4]}
        options = {"dt": 0.3, "adaptive": False, "tstops": [0.5], "compile": False}
        return total(driven, x[:2], p=p, solver=method, saveat=TIMES, **options)

    differences = [(loss(POINT + 1e-5 * e) - loss(POINT - 1e-5 * e)) / 2e-5 for e in np.eye(5)]
    assert_allclose(node.grad(loss)(POINT), differences, atol=2e-8)


@pytest.mark.parametrize("name", ["interpolating", "gauss", "quadrature", "backsolve"])
def test_many_save_times_around_a_dose_and_a_switch(name):
    times = np.linspace(0, 3, 41)
    dose = node.TimedEvent([1.01], lambda u, p, t: u + 1)

    def loss(k):
        problem = node.ODEProblem(lambda u, p, t: -np.where(t < 2.02, p, 3 * p) * u, 1.0, (0, 3), k)
        options = {"events": dose, "tstops": [2.02], "sensealg": name}
        return np.sum(node.solve(problem, saveat=times, **options).u)

    exposure = times + 2 * np.maximum(times - 2.02, 0)
    since_dose = np.maximum(exposure - 1.01, 0)
    expected = -np.sum(exposure * E ** (-0.7 * exposure) + since_dose * E ** (-0.7 * since_dose))
    assert node.grad(loss)(0.7) == pytest.approx(expected, rel=1e-5)


@everywhere("forward", "interpolating")
@pytest.mark.sampled
def test_at_rest_throughout(how):
    def f(u, p, t):
        return -2 * np.where(u < 1, u, np.sqrt(u))

    assert node.grad(lambda u0: total(f, u0, **how))(0.0) == pytest.approx(E**-2, rel=1e-4)
    assert node.grad(lambda u0: total(f, u0, (0, 5), **how))(0.0) == pytest.approx(E**-10, abs=1e-6)


@pytest.mark.parametrize("name", ["discrete", "forward", "gauss"])
def test_directions_of_which_the_state_says_nothing(name):
    def f(u, p, t):
        exchange = p[1] * (u[2] - u[1])
        late = p[2] * special.expit(4 * (t - 7)) * u[3]
        return np.stack([p[0] * np.cos(9 * t) - 0.01 * u[0], exchange, -exchange, -late])

    @node.jit
    def gradients(u0, p, weights):
        def loss(u0, p):
            return weights @ node.solve(node.ODEProblem(f, u0, (0, 10), p), sensealg=name).u_final

        return node.grad(loss, (0, 1))(u0, p)

    first, second, _, last = np.eye(4)
    _, dp = gradients(np.ones(4), np.zeros(3) + 1e-3 * (1 - first[:3]), first)  # a zero parameter
    forced = (0.01 * np.cos(90) + 9 * np.sin(90) - 0.01 * E**-0.1) / (81 + 1e-4)
    assert dp[0] == pytest.approx(forced, rel=1e-3)
    du0, _ = gradients(np.ones(4), np.array([0, 20, 1e-3]), second)  # a symmetric state
    assert_allclose(du0, [0, 0.5, 0.5, 0], atol=1e-5)
    du0, _ = gradients(1 - last, np.array([0, 0, 2.0]), last)  # one at rest, whose rate comes late
    assert du0[3] == pytest.approx(E**-6, rel=1e-3)


def test_a_uniform_state_under_diffusion(xp):
    def f(u, p, t):
        return p[0] * (1 + p[1] * t) * (np.roll(u, 1) + np.roll(u, -1) - 2 * u) + np.cos(t) * u

    def loss(p, u0):
        return node.solve(node.ODEProblem(f, u0, (0, 40), p)).u_final[0]

    in_state, in_parameters = node.jit(node.grad(loss, 1)), node.jit(node.grad(loss))
    second_difference = linalg.circulant([-2, 1, *[0] * 21, 1])
    for diffusivity, ramp in itertools.product(np.geomspace(0.5, 30, 14), (0, 0.1)):
        p, u0 = xp.array([diffusivity, ramp]), xp.ones(24)
        spread = linalg.expm(diffusivity * (40 + 800 * ramp) * second_difference)[0]
        assert_allclose(node.cpu(in_state(p, u0)), E ** np.sin(40) * spread, rtol=1e-3)
        assert in_parameters(p, u0).tolist() == [0, 0]


@everywhere()
def test_a_power_of_zero(how):
    c = np.array([0.0, 2.0])
    found = node.grad(lambda n: total(lambda u, n, t: c**n, np.zeros(2), p=n, **how))(1.5)
    assert found == pytest.approx(1.960516287, rel=1e-8)


@everywhere()
@pytest.mark.parametrize(
    ("saveat", "expected"), [((0.5, 0.5, 1, 1), -1.342289542), (0.3, -1.285324583)]
)
def test_repeated_and_spaced_save_times(how, saveat, expected):
    found = node.grad(lambda p: total(decay, p=p, saveat=saveat, **how))(1.0)
    assert found == pytest.approx(expected, rel=2e-6)


@everywhere()
def test_backward_in_time(how):
    both = node.value_and_grad(lambda p: total(lambda u, p, t: p * t * u, 2.0, (1, 0), p, **how))
    assert_allclose(both(1.0), [1.213061319, -0.6065306597], rtol=5e-6)


@everywhere()
def test_a_trial_stage_that_is_nan(how):
    def loss(p):
        return total(lambda u, p, t: -p * np.sqrt(u), 1.0, (0, 1.9), p, dt=1.9, **how)

    assert_allclose(node.value_and_grad(loss)(1.0), [0.0025, -0.095], rtol=2e-4)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_fast_relaxation(name):
    def loss(p):
        options = {"sensealg": ALGORITHMS[name](), "rtol": 1e-8, "atol": 1e-10}
        return total(lambda u, p, t: -p * (u - np.cos(t)), 0.0, (0, 2), p, **options)

    if name == "backsolve":
        with pytest.raises(node.SolverError, match="drifted"):
            node.grad(loss)(50.0)
    else:
        assert node.grad(loss)(50.0) == pytest.approx(-3.699358247e-4, rel=1e-5)


@everywhere()
def test_a_captured_value(how):
    found = node.grad(lambda k: total(lambda u, p, t: -k * u, **how))(2.0)
    assert found == pytest.approx(-(E**-2), rel=1e-5)


@pytest.mark.parametrize("autojacvec", [node.TapeVJP(compile=False), "finite_diff"])
def test_a_value_captured_on_a_late_branch(autojacvec):
    def loss(k):
        early, late = k[0], k[1]
        sensealg = node.GaussAdjoint(autojacvec=autojacvec)
        return total(
            lambda u, p, t: -u * (late if t > 0.25 else early), sensealg=sensealg, tstops=0.25
        )

    assert_allclose(node.grad(loss)(np.ones(2)), [-0.25 / E, -0.75 / E], rtol=1e-5)


@everywhere()
def test_a_complex_state(how, xp):
    def loss(u0, p):
        problem = node.ODEProblem(lambda u, p, t: p * u, u0, (0, 1), p)
        return abs(node.solve(problem, saveat=[1.0], **how).u[0]) ** 2

    du0, dp = node.cpu(node.grad(loss, (0, 1))(xp.array(1 + 2j), xp.array(-0.5 + 2j)))
    assert_allclose([du0, dp], [(2 + 4j) / E, 10 / E], rtol=2e-5)


@everywhere("interpolating")
@pytest.mark.sampled
def test_rates_chosen_by_python_ifs(how):
    def f(u, p, t):
        if t < 2:
            return p[0] * u if t < 1 else p[1] * u
        return p[2] * u if t < 3 else p[3] * u

    both = node.value_and_grad(lambda p: total(f, 1.0, (0, 4), p, tstops=(1, 2, 3), **how))
    assert_allclose(np.hstack(both(np.array([0.1, 0.2, -0.3, 0.4]))), E**0.4, rtol=1e-6)


@everywhere()
@pytest.mark.parametrize("span", [(1.0, 2.0), (2.0, 1.0)])
def test_the_span_and_the_save_times(how, span):
    def loss(span, times):
        sol = node.solve(node.ODEProblem(lambda u, p, t: -t * u, 1.0, span), saveat=times, **how)
        return sol.u_final + 3 * sol.t_final + np.sum(sol.u)

    times = np.array([1.7, 1.0, 2.0, 1.2])
    u, end = np.exp((span[0] ** 2 - times**2) / 2), np.exp((span[0] ** 2 - span[1] ** 2) / 2)
    dspan, dtimes = node.grad(loss, (0, 1))(span, times)
    assert_allclose(dspan, [span[0] * (end + u.sum()), 3 - span[1] * end], rtol=1e-5)
    assert_allclose(dtimes, -times * u, rtol=1e-5)


def test_a_parameter_that_only_places_a_jump_has_its_derivative_unless_it_is_held():
    def loss(p, hold):
        return total(lambda u, p, t: np.where(t < hold(p[0]), p[1], 0), p=p, tstops=[0.5])

    assert_allclose(node.grad(loss)(np.array([0.5, 1.0]), lambda x: x), [1, 0.5])
    assert_allclose(node.grad(loss)(np.array([0.5, 1.0]), node.stop_gradient), [0, 0.5])


def test_stops_and_tolerances_have_no_derivative():
    with pytest.raises(node.TraceError, match="tstops"):
        node.grad(lambda t: total(decay, p=1.0, tstops=[t]))(0.5)
    with pytest.raises(node.TraceError, match="dt has no derivative"):
        node.grad(lambda dt: total(decay, p=1.0, dt=dt))(0.5)


@everywhere("gauss", "forward")
def test_hessian(how):
    def loss(x):
        return total(lambda u, p, t: -p * t * u, x[0], (x[2], x[3]), x[1], **how)

    def closed_form(x):
        return x[0] * np.exp(x[1] * (x[2] ** 2 - x[3] ** 2) / 2)

    x = np.array([1.5, 0.7, 0.4, 1.1])
    assert_allclose(node.hessian(loss)(x), node.hessian(closed_form)(x), atol=2e-5)


@pytest.mark.parametrize("name", ["discrete", "interpolating"])
def test_hessian_where_the_residual_is_zero(name):
    def loss(p):
        u = total(decay, p=p, sensealg=name, compile=False)
        return (u - 1.0) ** 2

    assert node.grad(node.grad(loss))(0.0) == pytest.approx(2, rel=1e-6)


def test_jacobian_under_jit(xp):
    times = np.linspace(0, 2, 5)

    def states(p):
        return node.solve(node.ODEProblem(decay, p[0], (0, 2), p[1]), saveat=times).u

    found = node.jit(node.jacobian(states))(xp.array([3.0, 0.5]))
    decayed = np.exp(-0.5 * times)
    assert_allclose(node.cpu(found), np.stack([decayed, -3 * times * decayed], 1), rtol=1e-5)


@pytest.mark.parametrize("compile", [True, False])
def test_steps_and_calls_of_an_unsaved_solution(compile):
    def loss(p):
        sol = node.solve(node.ODEProblem(decay, p, (0, 1), p), compile=compile)
        return np.sum(sol.u) + sol(0.3), sol

    found, sol = node.grad(loss, has_aux=True)(2.0)
    t = np.append(sol.t, 0.3)
    assert found == pytest.approx(np.sum((1 - 2 * t) * np.exp(-2 * t)), rel=1e-5)


def test_rows_that_were_never_reached():
    def loss(p, weights, throw=False):
        problem = node.ODEProblem(lambda u, p, t: p * u * u, 2.0, (0, 1), p)
        u = node.solve(problem, saveat=[0.25, 0.9], throw=throw).u
        return np.sum(np.where(weights, u, 0))

    assert node.grad(loss)(1.0, np.array([True, False])) == pytest.approx(4, rel=1e-4)
    assert np.isnan(node.grad(loss)(1.0, np.array([True, True])))
    assert np.isnan(node.jvp(lambda p: loss(p, np.array([True, True])), (1.0,), (1.0,))[1])


def test_a_data_dependent_loop_falls_to_the_tape():
    def f(u, p, t):
        root = 1 + u
        while abs(root * root - u) > 1e-13:
            root = (root + u / root) / 2
        return -p * root

    with pytest.warns(node.EagerWarning, match="runs eagerly"):
        assert node.grad(lambda p: total(f, p=p))(1.0) == pytest.approx(-0.5, rel=1e-5)


def test_foreign_code_needs_finite_differences():
    def loss(p, **options):
        return total(lambda u, p, t: -special.gamma(p) * u, p=p, **options)

    with pytest.raises(node.TraceError, match="finite_diff"):
        node.grad(loss)(2.0)
    sensealg = node.DiscreteAdjoint(autojacvec=node.FiniteDiffVJP())
    found = node.grad(loss)(2.0, sensealg=sensealg)
    assert found == pytest.approx(-special.digamma(2) / E, rel=1e-5)


def test_finite_differences_at_awkward_sizes():
    def loss(p):
        sensealg = node.GaussAdjoint(autojacvec="finite_diff")
        return total(lambda u, p, t: -(p[0] + np.log(1e9 * p[1])) * u - u, p=p, sensealg=sensealg)

    assert_allclose(node.grad(loss)(np.array([1e-17, 1e-9])), [-1 / E, -1e9 / E], rtol=1e-4)


def test_many_steps_with_few_checkpoints():
    def loss(p, sensealg):
        return total(decay, p=p, dtmax=2e-4, sensealg=sensealg)

    for sensealg in (node.DiscreteAdjoint(), node.DiscreteAdjoint(checkpoints=7)):
        assert node.grad(loss)(1.0, sensealg) == pytest.approx(-1 / E, rel=1e-11)


def test_checkpoints_are_placed_optimally():
    @functools.cache
    def steps(states, slots, best):
        if states == 1 or slots == 1:
            return states * (states - 1) // 2
        options = range(1, states) if best else [int(stride(counter(states), counter(slots)))]
        return min(m + steps(states - m, slots - 1, best) + steps(m, slots, best) for m in options)

    for states, slots in [(2, 2), (10, 3), (57, 4), (60, 2), (9, 20)]:
        assert steps(states, slots, False) == steps(states, slots, True)
