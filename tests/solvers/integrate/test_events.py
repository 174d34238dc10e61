"""Events and measured forcing, with their derivatives."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.interpolate import CubicSpline

import neuralode as node
from neuralode.adjoints.base import Sensealg

both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
ALGORITHMS = {**Sensealg.by_name, "checkpoints": functools.partial(node.DiscreteAdjoint, 3)}


def everywhere(*compiled):
    cases = [(name, False) for name in ALGORITHMS] + [(name, True) for name in compiled]
    return pytest.mark.parametrize(("name", "compile"), cases)


def state(u, p, t):
    return u


def add(u, p, t, dose):
    return u + dose


CUBIC = node.ODEProblem(lambda u, p, t: 3 * t**2 - 12 * t + 11, -6.0, (0, 4))
RAMP = node.ODEProblem(lambda u, p, t: 1.0, 0.0, (0, 1), 0.7)
DECAY = node.ODEProblem(lambda u, p, t: -p * u, 0.0, (0, 3), 0.5)
BALL = node.ODEProblem(lambda u, p, t: [u[1], -p[0]], [1.0, 0.0], (0, 1), [9.81, 0.8])


def bounce(floor=0.0, **options):
    return node.Event(lambda u, p, t: u[0] - floor, lambda u, p, t: [u[0], -p[1] * u[1]], **options)


@both_modes
def test_three_roots_in_few_steps(compile, xp):
    events = [node.Event(state, direction=d) for d in (0, 1, -1)]
    sol = node.solve(CUBIC, u0=xp.array(-6.0), events=events, compile=compile)
    for found, expected in zip(sol.event_times, ([1, 2, 3], [1, 3], [2]), strict=True):
        assert_allclose(node.cpu(found), expected, atol=1e-9)
    assert_allclose(node.cpu(sol.event_states[0]), 0, atol=1e-9)
    assert float(sol.u_final) == pytest.approx(6)


def test_a_zero_at_the_start_does_not_fire_and_one_at_the_end_does():
    events = [node.Event(state), node.Event(lambda u, p, t: t - 1), node.Event(lambda u, p, t: -t)]
    sol = node.solve(RAMP, events=events, compile=False)
    assert [x.tolist() for x in sol.event_times] == [[], [1], []]


@both_modes
def test_the_earliest_terminal_event_ends_the_solve(compile):
    events = [node.Event(lambda u, p, t, x=x: u - x, terminal=True) for x in (0.6001, 0.6)]
    sol = node.solve(RAMP, events=events, saveat=[0.5, 0.9], compile=compile)
    assert sol.retcode == "Terminated" and sol.success and sol.valid.tolist() == [True, False]
    assert_allclose([sol.t_final, sol.u_final, *sol.u], [0.6, 0.6, 0.5, np.nan])
    assert [len(x) for x in sol.event_times] == [0, 1]


@everywhere("discrete")
def test_a_reset(name, compile):
    def final(p):
        reset = node.Event(lambda u, p, t: u - p, lambda u, p, t: 0.0)
        options = {"sensealg": ALGORITHMS[name](), "compile": compile}
        return node.solve(RAMP, p=p, events=[reset], **options).u_final

    assert_allclose(node.value_and_grad(final)(0.7), [0.3, -1], rtol=1e-9)


def ball_by_hand(x):
    """The height at time 1 after one bounce, plus the height at 0.3 and the impact's time."""
    height, gravity, restitution = x
    impact = np.sqrt(2 * height / gravity)
    since = 1 - impact
    final = restitution * gravity * impact * since - gravity * since**2 / 2
    return final + height - gravity * 0.045 + impact + 0.1 * gravity * impact


def ball_by_solving(x, **options):
    sol = node.solve(
        BALL, u0=[x[0], 0], p=x[1:], events=[bounce(max_firings=2)], saveat=[0.3, 1], **options
    )
    return np.sum(sol.u[:, 0]) + sol.event_times[0][0] - 0.1 * sol.event_states[0][0, 1]


DROP = np.array([1.0, 9.81, 0.8])


@everywhere("discrete", "interpolating", "backsolve", "forward", "checkpoints")
@pytest.mark.sampled
def test_the_gradient_through_an_impact(name, compile, xp):
    options = {"sensealg": ALGORITHMS[name](), "compile": compile}
    found = node.cpu(node.value_and_grad(ball_by_solving)(xp.asarray(DROP), **options))
    assert_allclose(np.hstack(found), np.hstack(node.value_and_grad(ball_by_hand)(DROP)), rtol=1e-7)


@both_modes
def test_the_hessian_through_an_impact(compile):
    found = node.hessian(lambda x: ball_by_solving(x, compile=compile))(DROP)
    assert_allclose(found, node.hessian(ball_by_hand)(DROP), atol=1e-7)


@everywhere("discrete")
def test_the_gradient_of_a_terminal_time(name, compile):
    def loss(x):
        event = node.Event(lambda u, p, t: u - x[2], lambda u, p, t: 3 * u, terminal=True)
        options = {"sensealg": ALGORITHMS[name](), "compile": compile}
        sol = node.solve(DECAY, u0=x[0], p=x[1], events=[event], **options)
        return sol.t_final + sol.u_final

    x = np.array([2.0, 0.5, 1.0])
    expected = node.grad(lambda x: np.log(x[0] / x[2]) / x[1] + 3 * x[2])(x)
    assert_allclose(node.grad(loss)(x), expected, rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("floor", [0.0, 1.0])
@pytest.mark.parametrize("direction", [0, -1])
def test_a_ball_that_comes_to_rest_does_not_fall_through(direction, floor, dtype):
    problem = BALL.remake(u0=np.array([floor + 1, 0], dtype), tspan=(0, 10))
    with pytest.raises(node.SolverError, match="fires endlessly") as caught:
        node.solve(problem, events=[bounce(floor, direction=direction)], saveat=[10])
    assert caught.value.t == pytest.approx(9 * np.sqrt(2 / 9.81), rel=1e-2)


def test_firings_are_padded_under_jit_and_limited():
    @node.jit
    def times(u0):
        return node.solve(CUBIC, u0=u0, events=node.Event(state, max_firings=2)).event_times[0]

    assert_allclose(times(-60.0), [np.nan, np.nan])
    assert_allclose(times(-7.875), [3.5, np.nan])
    with pytest.raises(node.SolverError, match="max_firings"):
        times(-6.0)
    with pytest.raises(ValueError, match="max_firings"):
        node.jit(lambda u0: node.solve(CUBIC, u0=u0, events=node.Event(state)).event_times[0])(1.0)


@both_modes
def test_timed_events_at_the_ends_and_in_ties(compile):
    doses = node.TimedEvent([3, 1, 0, 1, 7], add, [1000, 1, 5, 2, 9])
    double = node.TimedEvent([1], lambda u, p, t: 2 * u)
    sol = node.solve(DECAY, p=0.0, events=[doses, double], saveat=[0, 0.5, 1, 3], compile=compile)
    assert sol.u.tolist() == [5, 5, 16, 1016] and sol.u_final == 1016
    assert sol.event_times[0].tolist() == [0, 1, 1, 3]
    assert sol.event_states[0].tolist() == [0, 5, 6, 16]


def test_an_unsaved_solution_has_both_sides_of_a_jump():
    def solve(dose):
        return node.solve(DECAY, p=0.0, events=node.TimedEvent([1.0], add, [dose]), compile=False)

    sol = solve(2.0)
    assert sol.u[sol.t == 1].tolist() == [0, 2] and sol(1.0) == 2
    assert node.grad(lambda dose: np.sum(solve(dose).u))(2.0) == np.count_nonzero(sol.u)


def test_a_timed_event_backward_in_time():
    def final(time):
        doses = node.TimedEvent([time], add, [1.0])
        return node.solve(DECAY.remake(tspan=(3, 0)), events=doses, compile=False).u_final

    assert_allclose(node.value_and_grad(final)(2.0), [np.e, np.e / 2], rtol=1e-5)


@everywhere("discrete", "gauss")
@pytest.mark.sampled
def test_gradients_in_dose_sizes_and_times(name, compile):
    def final(times, sizes):
        options = {"sensealg": ALGORITHMS[name](), "compile": compile}
        return node.solve(DECAY, events=node.TimedEvent(times, add, sizes), **options).u_final

    times = np.array([2.0, 0.0, 2.0, 3.0])
    left = np.exp(-0.5 * (3 - times))
    for sizes in (np.array([1.0, 2, 3, 4]), np.zeros(4)):
        dtimes, dsizes = node.grad(final, (0, 1))(times, sizes)
        assert_allclose(dsizes, left, rtol=1e-4)
        assert_allclose(dtimes, 0.5 * sizes * left, rtol=1e-4)


@both_modes
def test_each_member_has_its_own_doses_and_firings(compile, xp):
    times = np.array([[0.0, 1.0], [0.5, np.nan], [np.nan, np.nan]])
    sizes = np.array([[1.0, 2.0], [4.0, np.nan], [np.nan, np.nan]])

    def loss(k, sizes):
        low = node.Event(lambda u, p, t: u - 1.5, direction=-1, max_firings=2)
        events = [node.TimedEvent(times, add, sizes), low]
        sol = node.solve(node.EnsembleProblem(DECAY, p=k), events=events, compile=compile)
        return np.sum(sol.u_final), sol.event_times[1]

    k = np.array([0.5, 1.0, 2.0])
    gradient = node.grad(loss, (0, 1), has_aux=True)
    (dk, dsizes), firings = node.cpu(gradient(xp.asarray(k), xp.asarray(sizes)))
    left = np.exp(-k[:, None] * (3 - times))
    assert_allclose(dsizes, np.nan_to_num(left), rtol=1e-5)
    assert_allclose(dk, np.nansum((times - 3) * sizes * left, 1), rtol=1e-5)
    first = [1 + 2 * np.log((2 + np.exp(-0.5)) / 1.5), 0.5 + np.log(4 / 1.5), np.nan]
    assert_allclose(firings, np.stack([first, [np.nan] * 3], 1), rtol=1e-5)


KNOTS, LEVELS = np.array([0.5, 1.0, 1.001, 1.002, 2.2, 2.5]), np.array([1.0, 0, 900, 0, 2, 1])
CURVES = {
    "constant": lambda t, y: y[np.clip(np.searchsorted(KNOTS, t, "right") - 1, 0, None)],
    "linear": lambda t, y: np.interp(t, KNOTS, y),
    "cubic": lambda t, y: CubicSpline(KNOTS, y, bc_type="natural")(np.clip(t, 0.5, 2.5)),
}


@pytest.mark.parametrize("kind", CURVES)
def test_interpolated_values(kind):
    t = np.r_[KNOTS, np.linspace(0, 3, 50)]
    forcing = node.Interpolated(KNOTS, np.stack([LEVELS, -LEVELS], 1), kind)
    expected = CURVES[kind](t, LEVELS)
    assert_allclose(forcing(t), np.stack([expected, -expected], 1), atol=1e-6)
    assert forcing(1.7).shape == (2,)


@pytest.mark.parametrize(
    ("kind", "compile"), [*[(kind, False) for kind in CURVES], ("linear", True)]
)
def test_kinks_become_stops(kind, compile, xp):
    def integral(levels):
        forcing = node.Interpolated(KNOTS, levels, kind)
        problem = node.ODEProblem(lambda u, p, t: forcing(t), xp.array(0.0), (0, 3))
        return node.solve(problem, compile=compile).u_final

    areas = np.array([quad(CURVES[kind], 0, 3, (y,), points=KNOTS)[0] for y in np.eye(6)])
    assert float(integral(LEVELS)) == pytest.approx(areas @ LEVELS, rel=1e-9)
    assert_allclose(node.cpu(node.grad(integral)(LEVELS)), areas, rtol=1e-7)


@both_modes
def test_each_member_has_its_own_forcing(compile):
    def f(u, p, t):
        return node.Interpolated(p["times"], p["levels"])(t)

    p = {"times": np.stack([KNOTS, KNOTS + 0.25]), "levels": np.stack([LEVELS, 2 * LEVELS])}
    ensemble = node.EnsembleProblem(node.ODEProblem(f, 0.0, (0, 3)), p=p)
    area = np.trapezoid(LEVELS, KNOTS) + 1
    assert_allclose(node.solve(ensemble, compile=compile).u_final, [area, 2 * area], rtol=1e-9)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: node.Event(state, direction=2), ValueError, "direction"),
        (lambda: node.Event(lambda t, u: u), TypeError, "as in SciPy"),
        (lambda: node.Event(lambda u, p, t: u > 0), TypeError, "not a boolean"),
        (lambda: node.Event(lambda u, p, t: [u, u]), ValueError, "one number"),
        (lambda: node.Event(state, lambda u, p, t: None), TypeError, "affect returned None"),
        (lambda: node.TimedEvent([1, 2], add, [1]), ValueError, "each of its 2 times"),
        (lambda: node.Interpolated([1, 0], [1, 2]), ValueError, "strictly increasing"),
        (lambda: node.Interpolated([0, 1], [1, np.nan]), ValueError, "NaN"),
        (lambda: node.Interpolated([0, 1], [1, 2, 3]), ValueError, "a row for each"),
        (lambda: node.Interpolated([0, 1], [1, 2], "spline"), ValueError, "kind"),
    ],
)
def test_mistakes(make, error, words):
    with pytest.raises(error, match=words):
        node.solve(DECAY, events=[make()])
