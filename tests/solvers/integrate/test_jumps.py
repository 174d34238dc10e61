"""A derivative across a jump in f raises, and one across a kink is right."""

from functools import partial

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler import modes
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.tracing.tracer import lift

JUMPED = r"f jumps at t = 0\.4"
FIXED = {"solver": node.RK4(), "dt": 0.1, "adaptive": False}


def final(p, f, u0=0.0, tspan=(0, 1), **options):
    return np.sum(node.solve(node.ODEProblem(f, u0, tspan, p), **options).u_final)


def faster(u, p, t):
    return np.where(u > 0.45, 3 * p, p)


def branching(u, p, t):
    if u > 0.45:
        return 1.05 * p
    return p


def kink_then_jump(u, p, t):
    return faster(u, p, t) + np.where(u * u > 0.42**2, 0.01 * (u - 0.42), 0)


def switch_and_threshold(u, p, t):
    return np.where(t / p <= 0.45, p, 3 * p) + np.where(u > 9, 1, 0)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (faster, {}),
        (faster, {"sensealg": "forward"}),
        (faster, {"solver": node.Rodas5P(), "sensealg": "gauss"}),
        (branching, FIXED),
        (kink_then_jump, FIXED),
        (switch_and_threshold, {"tstops": [0.45]}),
        (faster, {"compile": False}),
        (branching, {"sensealg": node.ForwardSensitivity(autojacvec="tape")}),
    ],
)
def test_a_jump_at_a_threshold_raises(f, options, xp):
    assert node.cpu(final(xp.asarray(1.0), f, **options)) > 1
    with pytest.raises(ValueError, match=JUMPED):
        node.grad(final)(xp.asarray(1.0), f, **options)


@pytest.fixture(params=["traced", "eager"])
def interpreted(request, monkeypatch):
    """Solves of a traced f, without the wait for a compiler, and of an eager one."""
    monkeypatch.setattr(modes, "Backend", lambda strict: None)
    if request.param == "eager":
        monkeypatch.setattr(node, "solve", partial(node.solve, compile=False))


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda u, p, t: p * (2 + np.sign(u - 0.45)), {}),
        (lambda u, p, t: p * (1 + np.floor(u / 0.45)), {}),
        (lambda u, p, t: p + 0.01 * np.fmod(u, 0.45), {}),
        (lambda u, p, t: p + 0.01 * np.arctan2(u - 0.45, -1.0) ** 3 / 31, {}),
        (lambda u, p, t: p * (1 + np.argmax(np.stack([0.9 - u, u]))), {}),
        (lambda u, p, t: p * (1 + np.argsort(np.stack([u, 0.9 - u]))[0]), {}),
        (lambda u, p, t: p * (1 + (np.clip(u, 0, 0.45) == 0.45)), {}),
        (lambda u, p, t: p * (1 + (np.maximum(u - 0.45, 0) != 0)), {}),
        (faster, {"u0": np.float32(0)}),
        (lambda u, p, t: np.where(t + 300 + u - 300.9 > 0, 3 * p, p), {"u0": np.float32(0)}),
        (kink_then_jump, FIXED),
        (
            lambda u, p, t: p * np.where(u > np.array([0.42, 0.45]), [u - 0.42, 2], 0).sum() + p,
            FIXED,
        ),
        (switch_and_threshold, {"tstops": [0.45]}),
        (switch_and_threshold, {"events": node.TimedEvent([0.45], lambda u, p, t: u)}),
        (faster, {"events": node.Event(lambda u, p, t: u - 0.45)}),
        (lambda u, p, t: np.where(t < 0.45 * p, 0, p), {}),
        (lambda u, p, t: np.where(t <= 0.45 * p, 0, p * u + p), {"tstops": [0.45]}),
        (lambda u, p, t: -faster(u, p, t), {"tspan": (0.9, 0)}),
    ],
)
def test_every_kind_of_jump_raises(f, options, interpreted):
    with pytest.raises((ValueError, node.TraceError), match=JUMPED + "|where it switches"):
        node.grad(final)(1.0, f, **options)


def counting(u, p, t):
    level = 0
    while u > 0.45 * (level + 1):
        level += 1
    return p * (1 + level)


def masked(u, p, t):
    du = p * np.ones_like(u)
    du[u > 0.45] += np.where(u[u > 0.45] > 9, 0, 1)
    return du


@pytest.mark.filterwarnings("ignore::neuralode.EagerWarning")
@pytest.mark.parametrize(
    ("f", "u0"),
    [
        (counting, 0.0),
        (masked, [0.0, -0.2]),
        (lambda u, p, t: p * {0: 1}.get(int(u / 0.45), 3), 0.0),
    ],
)
def test_a_jump_in_an_f_that_cannot_be_compiled_raises(f, u0, xp):
    with pytest.raises(ValueError, match=JUMPED):
        node.grad(final)(xp.asarray(1.0), f, u0)


def test_one_member_that_jumps_raises_under_jit(xp):
    def total(p):
        ensemble = node.EnsembleProblem(node.ODEProblem(faster, 0.0, (0, 1)), p=p)
        return np.sum(node.solve(ensemble, throw=False).u_final)

    slope = node.jit(node.grad(total))
    np.testing.assert_allclose(node.cpu(slope(xp.asarray([0.1, 0.2, 0.3]))), 1.0)
    with pytest.raises(ValueError, match=JUMPED):
        slope(xp.asarray([0.1, 1.0, 0.3]))


def kinked(u, p, t):
    if u > 0.45:
        return p * (u + 0.55)
    return p


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (kinked, np.exp(0.55)),
        # It moves at the speed p f(u), so the derivative at p = 1 is f at the end.
        (lambda u, p, t: p * (1 + np.where(u > 0.45, abs(u - 0.45) ** 0.5, 0)), None),
        (lambda u, p, t: p * (1 + np.interp(u, [0, 0.3, 0.6], [0, 1, 0.5])), 1.5),
        (lambda u, p, t: np.where(u > 0, 2 * p, p), 2.0),  # it starts on the threshold
        (lambda u, p, t: np.where(node.stop_gradient(u) > 0.45, 3.0, 1.0) + 0 * p, 0.0),
    ],
)
def test_kinks_and_harmless_jumps_do_not(f, expected, dtype, interpreted):
    value, slope = node.value_and_grad(final)(dtype(1), f, dtype(0), rtol=1e-6, atol=1e-7)
    assert slope == pytest.approx(f(value, 1, 1) if expected is None else expected, rel=2e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("tstops", [[], [0.45]])
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda u, p, t: np.where(p * (t > 0.45) > 0.5, 3 * p, p), 0.45 + 3 * 0.55),
        (lambda u, p, t: p * node.relu(np.where(t > 0.45, 1, -1) + 0 * u), 0.55),
        (lambda u, p, t: p * np.median(np.stack([u - 9, 0 * u + 1, 2 * (t > 0.45)])), 0.55),
    ],
)
def test_a_step_in_time_may_throw_a_threshold(f, expected, tstops, dtype, interpreted):
    slope = node.grad(final)(dtype(1), f, dtype(0), tstops=tstops, rtol=1e-6, atol=1e-7)
    assert slope == pytest.approx(expected, rel=1e-3)


def test_an_opaque_f_may_run_under_a_tape_that_never_follows_it():
    def scaled(p):
        decayed = final(p, lambda u, p, t: -float(u), 1.0, compile=False, **FIXED)
        return p * node.stop_gradient(decayed)

    assert node.grad(scaled)(1.0) == pytest.approx(np.exp(-1), rel=1e-5)


def test_an_adjoint_takes_short_steps_at_a_kink(xp):
    def bouncing(u, k, t):
        return [u[1], -(8 * k if u[0] < 0 else 2 * k) * u[0]]

    def height(k):
        options = {"rtol": 1e-12, "atol": 1e-13, "max_step": 0.02}
        return solve_ivp(lambda t, u: bouncing(u, k, t), (0, 5), [1, 0.1], **options).y[:, -1].sum()

    slope = node.jit(node.grad(lambda k: final(k, bouncing, [1, 0.1], (0, 5), rtol=1e-9, atol=0)))
    errors = [
        float(slope(xp.asarray(k))) - (height(k + 1e-4) - height(k - 1e-4)) / 2e-4
        for k in np.linspace(1, 1.3, 11)
    ]
    assert np.median(np.abs(errors)) < 1e-4  # a kink at the very start of a step can go unseen


def test_a_switch_that_an_event_sets_has_its_derivative(interpreted):
    switch = node.Event(lambda u, p, t: u[0] - 0.45, lambda u, p, t: [u[0], 1.0])

    def f(u, p, t):
        return [3 * p if u[1] > 0.5 else p, 0.0]

    assert node.grad(final)(1.0, f, [0.0, 0.0], events=switch) == pytest.approx(3.0)


def test_a_timed_event_gives_a_switch_in_time_its_derivative(interpreted):
    def total(p):
        mark = node.TimedEvent(p[None], lambda u, p, t: u)
        return final(p, lambda u, p, t: np.where(t < p, 0, p), events=mark)

    assert node.grad(total)(np.array(0.25)) == pytest.approx(1 - 2 * 0.25)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "watched"),
    [
        *[(f, 0) for f in (node.relu, node.sigmoid, node.softplus, node.silu, np.abs)],
        (lambda u: np.clip(u, 0, 1), 0),
        (lambda u: np.where(u > 0, u, 0.01 * u), 0),
        (lambda u: np.where(u > 0, u, np.expm1(u)), 0),
        (lambda u: np.where(u < 1, u, np.sqrt(u)), 0),
        (lambda u: np.where(u > u[::-1], u, u[::-1]), 0),
        (lambda u: (u > 0) * u, 0),
        (lambda u: np.nan_to_num(np.maximum(u, 0), posinf=np.inf, neginf=-np.inf), 0),
        (lambda u: np.where(u > 0, u, 0.01), 1),
        (lambda u: np.where(u > 0, u[::-1], 0), 1),
        (lambda u: (u > 0)[::-1] * u, 1),
        (lambda u: node.relu(u) + (u > 1), 1),
    ],
)
def test_plain_kinks_are_not_even_watched(f, watched, dtype):
    role = FunctionSpec("f", lambda u, p, t: f(u), None, lift(np.ones(3, dtype), weak=False))
    assert len(trace(role).function.thresholds) == watched
