"""Every kind of threshold is located, and has the derivative of its time."""

from functools import partial

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

import neuralode as node
from neuralode.compiler import modes
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.tracing.tracer import lift

FIXED = {"solver": node.RK4(), "dt": 0.1, "adaptive": False}


@pytest.fixture(params=["traced", "eager"])
def interpreted(request, monkeypatch):
    """Solves of a traced f, without the wait for a compiler, and of an eager one."""
    monkeypatch.setattr(modes, "Backend", lambda strict: None)
    if request.param == "eager":
        monkeypatch.setattr(node, "solve", partial(node.solve, compile=False))


def solved(p, f, u0=0.0, tspan=(0, 1), **options):
    return node.solve(node.ODEProblem(f, u0, tspan, p), **options)


def final(*args, **options):
    return np.sum(solved(*args, **options).u_final)


def faster(u, p, t):
    return np.where(u > p, 3.0, 1.0)


def three_ways(u, p, t):
    if u <= p:
        return 1.0
    return 3.0 if u > p else np.nan


# Each is 0 for x below zero, and 1 above.
STEPS = {
    "comparison": lambda x: x >= 0,
    "sign": lambda x: (1 + np.sign(x)) / 2,
    "heaviside": lambda x: np.heaviside(x, 7.0),
    "floor": lambda x: np.floor(x / 9) + 1,
    "ceil": lambda x: np.ceil(x / 9),
    "round": lambda x: np.round(x / 9 + 0.5),
    "int": lambda x: int(x / 9 + 1),
    "remainder": lambda x: (x - x % 9) / 9 + 1,
    "fmod": lambda x: (x + 9 - np.fmod(x + 9, 9)) / 9,
    "floor division": lambda x: x // 9 + 1,
    "copysign": lambda x: 0.5 + np.copysign(0.5, x),
    "arctan2": lambda x: (np.arctan2(x, -1.0) + np.arctan(x)) / (2 * np.pi) + 0.5,
    "argmax": lambda x: np.argmax(np.stack([-x, x])),
    "argmin": lambda x: 1 - np.argmin(np.stack([-x, x])),
    "argsort": lambda x: np.argsort(np.stack([x, -x]))[0],
    "clipped": lambda x: np.clip(x, -9, 0) == 0,
    "saturated": lambda x: np.minimum(x, 0) >= 0,
    "digitize": lambda x: np.digitize(x, np.arange(0, 900, 9.0)),
    "table": lambda x: np.interp(x, [-1, 0, 0, 1], [0, 0, 1, 1]),
    "slope of a kink": lambda x: node.grad(lambda x: np.interp(x, [-9, 0, 9], [0, 0, 9]))(x),
}


@pytest.mark.parametrize("mover", ["state", "time"])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sampled
def test_every_kind(name, mover, interpreted):
    def f(u, p, t):
        return 1.0 + 2 * STEPS[name]((u if mover == "state" else t) - p)

    assert node.value_and_grad(final)(0.45, f) == pytest.approx((2.1, -2), rel=1e-9)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (faster, FIXED),
        (three_ways, {}),
        (faster, {"tstops": [0.45]}),
        (lambda u, p, t: faster(t, p, t), {"tstops": [0.45]}),
        (faster, {"events": node.Event(lambda u, p, t: u - p)}),
        (lambda u, p, t: faster(t, p, t), {"events": node.TimedEvent([0.45], lambda u, p, t: u)}),
        (lambda u, p, t: -faster(u, p, t), {"tspan": (1, 0)}),
        (lambda u, p, t: -faster(1 - t, p, t), {"tspan": (1, 0)}),
        (faster, {"u0": np.float32(0)}),
        (lambda u, p, t: faster(t, p, t), {"u0": np.float32(0)}),
        (lambda u, p, t: 1 + 2 * node.relu(np.where(t > p, 1, -1) + 0 * u), {}),
    ],
)
def test_in_every_setting(f, options, interpreted):
    assert node.value_and_grad(final)(0.45, f, **options) == pytest.approx((2.1, -2), rel=1e-5)


def test_second_derivatives(interpreted):
    def total(x):
        return final(x, lambda u, x, t: np.where(u > x[0], 3.0, x[1]))  # x₀ + 3 (1 - x₀ / x₁)

    np.testing.assert_allclose(
        node.hessian(total)(np.array([0.4, 1.0])), [[0, 3], [3, -2.4]], atol=1e-8
    )


def test_surfaces_that_are_reached_at_once_keep_their_own_derivatives(interpreted):
    jumps, p = np.array([1.0, 2.0, 4.0]), np.full(3, 0.5)
    assert node.grad(final)(p, lambda u, p, t: 1 + jumps * (u > p), np.zeros(3)) == pytest.approx(
        -jumps
    )
    assert node.grad(final)(p, lambda u, p, t: np.sum(jumps * (t > p))) == pytest.approx(-jumps)


def test_a_start_on_the_threshold_takes_the_side_for_which_it_leaves(interpreted):
    found = node.grad(final, (0, 2))(1.0, lambda u, p, t: np.where(u > 0, 2 * p, p), 0.0)
    assert found == pytest.approx((2, 1))


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (lambda u, lag, t: 2.0 * (t >= lag), -2),
        (lambda u, lag, t: 2.0 * (t > lag) + 5.0 * (t >= 0), -2),
        (lambda u, lag, t: t * 0 + ((t - lag) % 0.6 < 0.5), -1),
    ],
)
def test_a_lag_of_zero_has_the_derivative_of_a_delay(f, slope, interpreted):
    assert node.grad(final)(0.0, f) == pytest.approx(slope)


def test_a_branch_is_held_no_further_than_its_domain():
    def f(u, p, t):  # it takes 2 (√p - log(1 + √p)) to reach p
        return 1 + np.sqrt(p - u) if u < p else 3.0

    found = node.value_and_grad(final)(0.25, f, rtol=1e-10, atol=1e-12)
    assert found == pytest.approx((3.25 - 6 * (0.5 - np.log(1.5)), 1 - 3 / 1.5), rel=1e-4)


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        (lambda t: 500 <= t < 500.001, 1e-3),
        (lambda t: abs(24 * t - 1e4) < 0.012, 1e-3),
        (lambda t: (t - 700) ** 2 < 1e-8, 2e-4),
        (lambda t: (t + 3) % 100 < 0.01, 0.1),
        (lambda t: np.cos(2 * np.pi * (t - 5) / 10) > np.cos(2e-4 * np.pi), 0.2),
        (lambda t: np.maximum(0, 1 - abs(t - np.arange(5, 1000, 10)) / 0.01).sum(), 1.0),
        (lambda t: node.Interpolated([0, 1, 1.001, 1.002], [0, 0, 1, 0])(t / 100), 0.1),
    ],
)
def test_no_pulse_is_stepped_over(pulse, area):
    assert final(None, lambda u, p, t: 1.0 * pulse(t), tspan=(0, 1000)) == pytest.approx(area)


def test_nor_is_a_thin_layer_of_the_state():
    def f(u, p, t):
        return [1.0, (u[0] - 700) ** 2 < 1e-4]

    assert solved(None, f, [0.0, 0.0], (0, 1000)).u_final[1] == pytest.approx(0.02)


def test_steps_end_on_the_times_as_they_are_written():
    sol = solved(None, lambda u, p, t: (t < 0.3) + 2.0 * (t <= 0.7) - u, tstops=[0.7])
    assert {0.3, 0.7} <= set(sol.t) and np.diff(sol.t).min() > 1e-9


def test_a_held_index_is_not_read_past_the_end():
    assert final(np.arange(4.0), lambda u, c, t: c[int(4 * t)]) == pytest.approx(1.5)


def test_each_member_crosses_at_its_own_time(xp):
    def total(p):
        ensemble = node.EnsembleProblem(node.ODEProblem(faster, 0.0, (0, 1)), p=p)
        return np.sum(node.solve(ensemble).u_final ** 2)

    p = np.linspace(0.1, 1.5, 19)
    expected = np.where(p < 1, -4 * (3 - 2 * p), 0)
    np.testing.assert_allclose(node.cpu(node.jit(node.grad(total))(xp.asarray(p))), expected)


def test_an_algebraic_unknown_jumps_with_its_equation():
    def total(p):
        def f(u, p, t):
            return [u[1], faster(u[0], p, t) - u[1]]

        problem = node.ODEProblem(f, [0.0, 1.0], (0, 1), p, mass_matrix=np.diag([1.0, 0.0]))
        return node.solve(problem, node.Rodas5P()).u_final[0]

    assert node.jit(node.value_and_grad(total))(0.45) == pytest.approx((2.1, -2))


CELLS = np.linspace(0, 1, 300, endpoint=False)


def test_each_jump_in_a_large_array_has_its_share(xp):
    def total(p):
        return final(p, faster, -CELLS, (0, 2))

    found = node.cpu(node.jit(node.value_and_grad(total))(xp.asarray(0.5)))
    assert found == pytest.approx((np.sum(0.5 + 3 * (1.5 - CELLS)), -2 * len(CELLS)))


def bent(u, p, t):
    """Continuous at u = p, though nothing in its form says so."""
    return np.where(u > p, np.exp(u) / np.exp(p), 1.0)


def test_kinks_in_a_large_array_are_soon_stepped_over():
    sol = solved(0.5, bent, -CELLS / 2, (0, 1.1), rtol=1e-4)
    assert sol.stats.naccept < len(CELLS) / 3
    np.testing.assert_allclose(sol.u_final, 0.5 - np.log(0.4 + CELLS / 2), atol=5e-3)


def test_a_kink_that_begins_to_jump_fails_a_derivative():
    def f(u, p, t):
        return np.where(u > 0.5, 1 + p * (t > 0.8), 1.0)

    with pytest.raises(node.SolverError, match="begun to jump"):
        node.grad(final)(1.0, f, -CELLS, (0, 2), dtmax=0.01)


def test_a_jump_in_a_table_of_pairs_fails_a_derivative():
    def f(u, p, t):
        return p * (1 + np.mean(u[:, None] + u > 1, 1))

    assert final(1.0, f, np.zeros(200)) == pytest.approx(300, rel=1e-3)
    with pytest.raises(ValueError, match=r"f jumps at t = 0\.5"):
        node.grad(final)(1.0, f, np.zeros(200))


@pytest.mark.filterwarnings("ignore::neuralode.EagerWarning")
def test_so_does_one_in_code_that_cannot_be_traced():
    def masked(u, p, t):
        du = p * np.ones_like(u)
        du[u > 0.45] += np.where(u[u > 0.45] > 9, 0, 1)
        return du

    with pytest.raises(ValueError, match=r"f jumps at t = 0\.45"):
        node.grad(final)(1.0, masked, [0.0, -0.2])


def test_under_finite_differences_a_jump_warns_and_a_kink_does_not():
    slope = partial(node.grad(final), sensealg=node.DiscreteAdjoint(autojacvec="finite_diff"))
    with pytest.warns(UserWarning, match=r"f jumps at t = 0\.45"):
        slope(1.0, lambda u, p, t: p * float(faster(u, 0.45, t)))
    assert slope(1.0, lambda u, p, t: p * max(1.0, u + 0.55)) == pytest.approx(
        np.exp(0.55), rel=1e-2
    )


def test_an_opaque_f_may_run_under_a_tape_that_never_follows_it():
    def scaled(p):
        decayed = final(p, lambda u, p, t: -float(u), 1.0, compile=False, **FIXED)
        return p * node.stop_gradient(decayed)

    assert node.grad(scaled)(1.0) == pytest.approx(np.exp(-1), rel=1e-5)


def test_an_eager_f_with_switches_still_sees_plain_numbers():
    seen = []

    def f(u, p, t):
        seen.append(u)
        return faster(u, p, t)

    assert final(0.45, f, compile=False) == pytest.approx(2.1)
    assert {type(u) for u in seen} == {np.float64} and min(seen) < 0.45 < max(seen)


def test_stop_gradient_hides_a_switch(interpreted):
    assert (
        node.grad(final)(1.0, lambda u, p, t: faster(node.stop_gradient(u), 0.45, t) + 0 * p) == 0
    )


def test_a_switch_that_an_event_sets_has_its_derivative(interpreted):
    switch = node.Event(lambda u, p, t: u[0] - 0.45, lambda u, p, t: [u[0], 1.0])

    def f(u, p, t):
        return [3 * p if u[1] > 0.5 else p, 0.0]

    assert node.grad(final)(1.0, f, [0.0, 0.0], events=switch) == pytest.approx(3.0)


def test_a_timed_event_on_a_switch_does_not_count_it_twice(interpreted):
    def total(p):
        mark = node.TimedEvent(p[None], lambda u, p, t: u)
        return final(p, lambda u, p, t: np.where(t < p, 0, p), events=mark)

    assert node.grad(total)(np.array(0.25)) == pytest.approx(1 - 2 * 0.25)


def spring(u, k, t):
    return [u[1], -k * (2 * u[0] + 6 * np.minimum(u[0], 0))]


def test_an_adjoint_takes_short_steps_at_a_kink(xp):
    def height(k):
        options = {"rtol": 1e-12, "atol": 1e-13, "max_step": 0.02}
        return solve_ivp(lambda t, u: spring(u, k, t), (0, 5), [1, 0.1], **options).y[:, -1].sum()

    slope = node.jit(node.grad(lambda k: final(k, spring, [1, 0.1], (0, 5), rtol=1e-9, atol=0)))
    errors = [
        float(slope(xp.asarray(k))) - (height(k + 1e-4) - height(k - 1e-4)) / 2e-4
        for k in np.linspace(1, 1.3, 11)
    ]
    assert np.median(np.abs(errors)) < 1e-4  # a kink at the very start of a step can go unseen


def test_unless_kinks_are_ignored():
    def steps(k, **options):
        sol = solved(k, spring, [1, 0.1], (0, 5), **options)
        return sol.u_final[0], sol.stats.naccept

    differentiated = node.grad(steps, has_aux=True)
    with_care, without = (
        node.jit(partial(differentiated, kinks=x))(1.0) for x in ("resolve", "ignore")
    )
    assert with_care[1] > without[1] == steps(1.0)[1]
    assert without[0] == pytest.approx(with_care[0], rel=0.2)
    with pytest.raises(ValueError, match='"resolve" or "ignore"'):
        steps(1.0, kinks=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "held"),
    [
        *[(f, 0) for f in (node.relu, node.sigmoid, node.softplus, node.silu, np.abs, np.sort)],
        (lambda u: np.clip(u, 0, 1), 0),
        (lambda u: np.where(u > 0, u, 0.01 * u), 0),
        (lambda u: np.where(u > 0, u, np.expm1(u)), 0),
        (lambda u: np.where(u < 1, u, np.sqrt(u)), 0),
        (lambda u: np.where(u > u[::-1], u, u[::-1]), 0),
        (lambda u: (u > 0) * u, 0),
        (lambda u: np.nan_to_num(np.maximum(u, 0), posinf=np.inf, neginf=-np.inf), 0),
        (lambda u: np.interp(u, [0, 1, 2], [3, 1, 2]), 0),
        (CubicSpline([0, 1, 2, 3], [3, 1, 2, 0]), 0),
        (node.Interpolated([0, 1, 2], [3, 1, 2]), 0),
        (lambda u: np.interp(u, [0, 1, 2], [3, 1, 2], left=0), 1),
        (lambda u: np.where(u > 0, u, 0.01), 1),
        (lambda u: np.where(u > 0, u[::-1], 0), 1),
        (lambda u: (u > 0)[::-1] * u, 1),
        (lambda u: node.relu(u) + (u > 1), 1),
    ],
)
def test_plain_kinks_are_not_held(f, held, dtype):
    role = FunctionSpec("f", lambda u, p, t: f(u), None, lift(np.ones(3, dtype), weak=False))
    switches = trace(role).function.switches
    assert (len(switches.places) if switches else 0) == held
