"""Delay equations, against closed forms and the method of steps in SciPy."""

from itertools import pairwise
from math import factorial

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import lambertw

import neuralode as node
from neuralode import DDEProblem, EnsembleProblem, solve
from support.backends import each_backend, run
from support.marks import long

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def decay(u, past, p, t):
    return -p[0] * past[0]


def linear(history=1.0, end=4.5):
    return DDEProblem(decay, history, (0.0, end), np.ones(2), lags=lambda p: [p[1]])


def response(p, t):
    """u' = -a u(t - lag), from rest and a unit jump at zero."""
    a, lag = p[0], p[1]
    return (
        sum((-a) ** k * np.maximum(t - k * lag, 0.0) ** k / factorial(k) for k in range(1, 12)) + 1
    )


def by_steps(f, history, lags, end, unit):
    """u(end), from one ordinary solve for each `unit` of time, of which the lags are multiples."""
    edges, parts, u = np.append(np.arange(0, end, unit), end), [], history(0.0)

    def at(t):
        return history(t) if t <= 0 else parts[min(int(t / unit), len(parts) - 1)](t)

    for span in pairwise(edges):
        part = solve_ivp(
            lambda t, u: f(u, [at(t - lag) for lag in lags], t),
            *(span, u, "DOP853"), dense_output=True, rtol=1e-12, atol=1e-13,
        )  # fmt: skip
        parts, u = [*parts, part.sol], part.y[:, -1]
    return u


def differences(function, p, h=1e-4):
    return [(function(p + h * e) - function(p - h * e)) / (2 * h) for e in np.eye(len(p))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compile": False},
        *long(
            {"solver": node.Rodas5P()},
            {"solver": node.Vern7()},
            {"solver": node.BDF()},
            {"sensealg": "forward"},
            {"sensealg": node.DiscreteAdjoint(checkpoints=3)},
            {"solver": node.RK4(), "dt": 0.003},
        ),
    ],
    ids=str,
)
def test_the_linear_equation_has_its_exact_value_and_derivatives(options, xp):
    def end(p, history):
        return solve(linear(history), p=p, **options, **TIGHT).u_final

    found = node.value_and_grad(end, argnums=(0, 1))(xp.ones(2), xp.ones(()))
    value, (of_p, of_history) = node.cpu(found)
    assert [value, of_history] == pytest.approx([0.2315104167] * 2, rel=1e-7)
    assert of_p == pytest.approx([0.7799479167, 1.072916667], rel=1e-7)


def test_steps_end_on_the_echoes_of_the_start():
    problem = DDEProblem(lambda u, past, p, t: -past[0] + past[1] / 2, 1.0, (0, 3), lags=[1, 0.7])
    sol = solve(problem, compile=False)
    assert np.all(np.diff(sol.t) > 1e-9)
    for time in (0.7, 1.0, 1.4, 1.7, 2.0, 2.1, 2.4, 2.7, 2.8):
        assert np.min(abs(sol.t - time)) < 1e-12
    assert sol(0.35) == pytest.approx(1 - 0.35 / 2)


@pytest.mark.long
def test_mackey_glass_in_an_ensemble_of_lags(xp):
    def blood(u, past, p, t):
        return 0.2 * past[0] / (1 + past[0] ** 10) - 0.1 * u

    def ends(lags):
        problem = DDEProblem(blood, 1.2, (0.0, 100.0), lags=lambda p: p)
        u = solve(EnsembleProblem(problem, p=lags), **TIGHT).u_final
        return np.sum(u), u

    lags = np.array([17.0, 9.0, 30.0])
    gradient, u = node.cpu(node.grad(ends, has_aux=True)(xp.asarray(lags)))
    assert (u[0], gradient[0]) == pytest.approx((1.013724017, 0.296899), rel=2e-6)
    terms = (lambda u, past, t: blood(u, past, None, t)), (lambda t: np.array([1.2]))
    for lag, found in zip(lags[1:], u[1:]):
        assert found == pytest.approx(by_steps(*terms, [lag], 100, lag), rel=1e-6)


def test_a_lag_may_be_far_shorter_than_the_steps():
    """The history exp(rate t) goes on as it is, if the rate solves the characteristic equation."""

    def end(p):
        sol = solve(linear(lambda p, t: np.exp(p[2] * t), 3.0), p=p, rtol=1e-8, atol=1e-10)
        return sol.u_final, sol.stats.naccept

    gradient = node.jit(node.value_and_grad(end, has_aux=True))
    for lag in (0.3, 1e-2, 1e-5, 0.0):
        rate = lambertw(-lag).real / lag if lag else -1.0
        slope = -(rate**2) / (1 + lag * rate)  # of the rate in the lag
        (u, steps), found = gradient(np.array([1.0, lag, rate]))
        assert u == pytest.approx(np.exp(3 * rate), rel=1e-6)
        assert found[1] + found[2] * slope == pytest.approx(3 * slope * u, rel=1e-5)
        assert steps < 200
    fixed = solve(linear(end=1.0), node.RK4(), p=[1.0, 1e-9], dt=0.05, compile=False)
    assert fixed.u_final == pytest.approx(np.exp(-1), rel=1e-4)


def dosed(p, **options):
    dose = node.TimedEvent([p[2]], lambda u, p, t: u + p[3])
    return solve(linear(0.0, 4.0), p=p, events=dose, saveat=[2.9, 4.0], **options, **TIGHT).u.sum()


def dosed_exactly(p):
    return p[3] * np.sum(response(p, np.array([2.9, 4.0]) - p[2]))


@pytest.mark.parametrize("compile", [False, *long(True)])
@pytest.mark.parametrize("sensealg", ["discrete", *long("forward")])
@pytest.mark.parametrize("time", [0.3, 0.0])
def test_a_jump_comes_back_after_a_lag_with_the_derivatives_of_both_times(time, sensealg, compile):
    p = np.array([0.8, 1.1, time, 2.0])
    found = node.grad(lambda p: dosed(p, sensealg=sensealg, compile=compile))(p)
    assert found == pytest.approx(differences(dosed_exactly, p), rel=1e-6)


@pytest.mark.long
def test_second_derivatives_of_a_jump():
    p = np.array([0.8, 1.1, 0.3, 2.0])
    assert node.hessian(dosed)(p) == pytest.approx(
        node.hessian(dosed_exactly)(p), rel=1e-5, abs=1e-7
    )


@pytest.mark.parametrize("compile", [False, *long(True)])
def test_an_event_in_the_state_echoes_too(compile):
    def end(p):
        problem = DDEProblem(
            lambda u, past, p, t: [-p[0] * past[0, 0], p[2]], [0.0, 0.0], (0, 4), p, lags=[p[1]]
        )
        kick = node.Event(lambda u, p, t: u[1] - 1, lambda u, p, t: u + np.array([1.0, 0.0]))
        return solve(problem, events=kick, compile=compile, **TIGHT).u_final[0]

    p = np.array([0.8, 1.1, 2.5])
    assert node.grad(end)(p) == pytest.approx(
        differences(lambda p: response(p, 4 - 1 / p[2]), p), rel=1e-6
    )


@pytest.mark.parametrize("compile", [False, *long(True)])
@pytest.mark.parametrize("onset", [0.0, -0.4])
def test_a_history_may_jump(onset, compile):
    def history(p, t):
        return 0.0 if t < onset else 1.0

    def exact(p):  # the history is felt from onset + lag to lag, beside the jump at zero
        t = np.linspace(onset + p[1], p[1], 2001)
        return response(p, 2.5) - p[0] * np.trapezoid(response(p, 2.5 - t), t)

    p = np.array([0.8, 1.1])
    found = node.value_and_grad(
        lambda p: solve(linear(history, 2.5), p=p, compile=compile).u_final
    )(p)
    assert found[0] == pytest.approx(exact(p), rel=1e-6)
    assert found[1] == pytest.approx(differences(exact, p, 1e-3), rel=1e-4)


@pytest.mark.parametrize("compile", [False, *long(True)])
def test_a_relay_on_the_past_has_the_derivative_of_its_switches(compile):
    """It falls to -lag, rises to lag, and at the end is falling: u = history + 4 lag - t."""

    def end(p):
        problem = DDEProblem(lambda u, past, p, t: -np.sign(past[0]), p[0], (0, 3.5), lags=[p[1]])
        return solve(problem, compile=compile).u_final

    value, gradient = node.value_and_grad(end)(np.array([0.5, 0.8]))
    assert [value, *gradient] == pytest.approx([0.2, 1, 4], rel=1e-6)


def test_forward_mode_and_checkpoints_reach_the_lag():
    def end(p, sensealg=None):
        return solve(linear(), p=p, sensealg=sensealg, compile=False).u_final

    assert node.jvp(end, (np.ones(2),), (np.array([0.0, 1]),))[1] == pytest.approx(1.072916667)
    found = node.grad(end)(np.ones(2), node.DiscreteAdjoint(checkpoints=3))
    assert found == pytest.approx([0.7799479167, 1.072916667])


def test_a_gradient_at_rest_follows_the_delayed_dynamics():
    def end(history):
        return solve(linear(history, 9.5), compile=False).u_final

    assert node.grad(end)(0.0) == pytest.approx(response([1, 1], 10.5), rel=1e-4)


@pytest.mark.parametrize("solver", long(node.Tsit5(), node.Rodas5P()), ids=repr)
def test_a_tree_with_many_lags_and_a_history_that_varies(solver):
    shares = np.linspace(0.5, 1.0, 5)

    def f(u, past, p, t):
        late = sum(x["prey"] for x in past) / len(past)
        return {"hunter": u["hunter"] * (late - 1), "prey": u["prey"] * (p[0] - past[0]["hunter"])}

    def history(p, t):
        return {"hunter": 1 + p[1] * t, "prey": np.cos(t)}

    def end(p):
        problem = DDEProblem(f, history, (0, 3), p, lags=lambda p: p[2] * shares)
        return solve(problem, solver, **TIGHT).u_final["prey"]

    def reference(p):
        def flat(u, past, t):
            u, *past = ({"hunter": x[0], "prey": x[1]} for x in (u, *past))
            return list(f(u, past, p, t).values())

        return by_steps(flat, lambda t: list(history(p, t).values()), p[2] * shares, 3, p[2] / 8)[1]

    p = np.array([1.3, 0.2, 1.4])
    value, gradient = node.value_and_grad(end)(p)
    assert value == pytest.approx(reference(p), rel=1e-7)
    assert gradient == pytest.approx(differences(reference, p), rel=1e-5)


@pytest.mark.parametrize(
    "solver", long(node.BDF(), node.Auto(), node.Auto(stiff=node.BDF())), ids=repr
)
def test_a_stiff_component_that_follows_the_past(solver):
    def f(u, past, p, t):
        return [-p[0] * u[1], -1e8 * (u[1] - past[0, 0])]

    def end(p):
        problem = DDEProblem(f, np.ones(2), (0, 4.5), p, lags=lambda p: [p[1]])
        return solve(problem, solver, rtol=1e-8, maxiters=20_000).u_final[0]

    value, gradient = node.value_and_grad(end)(np.ones(2))
    assert [value, *gradient] == pytest.approx([0.2315104167, 0.7799479167, 1.072916667], rel=1e-5)


def test_a_long_solve_outgrows_its_first_room():
    problem = DDEProblem(decay, np.float32(1), (0, 1000), [np.pi / 2], lags=[1])
    u = solve(problem, saveat=[96, 100, 996, 1000], rtol=1e-6).u
    assert u == pytest.approx(u[0], rel=2e-2) and abs(u[0]) > 0.3  # its period is 4


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: solve(linear(), p=[1, -1.0]), "not negative, but is -1"),
        (lambda: solve(linear().remake(lags=[])), "one or more"),
        (lambda: solve(linear(end=-1)), "backward"),
        (lambda: solve(linear(), sensealg="gauss"), "Use DiscreteAdjoint"),
        (lambda: solve(linear(lambda p, t: 1.0), u0=2.0), "this one is a function"),
        (lambda: linear(lambda t: 1.0), r"history\(p, t\)"),
        (lambda: linear().remake(f=lambda u, p, t: u), r"f\(u, past, p, t\)"),
        (lambda: node.steady_state(linear()), "takes an ODEProblem"),
        (lambda: node.grad(lambda t: solve(linear(end=t), compile=False).u_final)(1.0), "tspan"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.long
@each_backend("emulator", "kernels", "gpu", "gpu-kernels")
def test_each_schedule_of_the_gpu(backend):
    gradient = node.grad(lambda p: solve(linear(), p=p).u_final)
    assert run(backend, gradient, [np.ones(2)]) == pytest.approx([0.7799479167, 1.072916667])
