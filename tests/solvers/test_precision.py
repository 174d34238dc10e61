"""States that are too small for atol, and changes that are too small for float32."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.adjoints.base import Sensealg

pytestmark = pytest.mark.filterwarnings("error")
both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
ALGORITHMS = {**Sensealg.by_name, "checkpoints": functools.partial(node.DiscreteAdjoint, 30)}

TRACE = node.ODEProblem(lambda u, p, t: -p * u * u, 1e-9, (0, 1e3), 1e6)
CLIMB = node.ODEProblem(lambda u, p, t: 1.0, np.float32(1000), (0, 1))


@both_modes
def test_a_state_below_the_default_atol_warns_and_the_advice_works(compile):
    with pytest.warns(UserWarning, match=r"Pass atol=1e-1[45] or less") as caught:
        node.solve(TRACE, saveat=[1e3], compile=compile)
    assert caught[0].filename == __file__
    assert_allclose(node.solve(TRACE, saveat=[1e3], atol=1e-14, compile=compile).u, 5e-10, 1e-5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_gradients_of_a_small_state(name):
    def final(rate, **options):
        return node.solve(TRACE, p=rate, sensealg=ALGORITHMS[name](), **options).u_final

    with pytest.warns(UserWarning, match="atol"):
        node.grad(final)(1e6, compile=False)
    assert_allclose(node.grad(final)(1e6, atol=1e-15, compile=False), -2.5e-16, rtol=1e-4)


def test_one_small_member_warns_under_jit():
    @node.jit
    def finals(u0):
        return node.solve(node.EnsembleProblem(TRACE, u0=u0), p=1e-3).u_final

    assert_allclose(finals(np.array([1.0, 0.0])), [0.5, 0], rtol=1e-5)
    with pytest.warns(UserWarning, match="atol"):
        finals(np.array([1.0, 1e-9]))


def heat(u, p, t):
    return 30 * (np.roll(u, 1) + np.roll(u, -1) - 2 * u)


@pytest.mark.parametrize(
    ("f", "u0", "options"),
    [
        (lambda u, p, t: -u, [300, 1e-9], {}),
        (lambda u, p, t: -u, np.float32([300, 1e-7]), {}),
        (lambda u, p, t: -1e3 * u, 1e-9, {"solver": node.Rodas5P()}),
        (lambda u, p, t: -u, np.repeat([1, 1e-9], 20), {}),
        (lambda u, p, t: 1e-9 * np.sin(t), 0.0, {}),
        (lambda u, p, t: 30 * u * (1 - u), 1e-12, {}),
        (lambda u, p, t: -u, 0.0, {"events": node.TimedEvent([0.5], lambda u, p, t: u + 1e-9)}),
    ],
    ids=["mixed", "single", "stiff", "field", "source", "seed", "dose"],
)
def test_other_small_states_warn(f, u0, options):
    with pytest.warns(UserWarning, match="atol"):
        node.solve(node.ODEProblem(f, u0, (0, 1)), compile=False, **options)


@pytest.mark.parametrize(
    ("f", "u0", "first"),
    [
        (lambda u, p, t: -30 * u, [1.0], 0),
        (lambda u, p, t: [np.sin(2 * np.pi * t)], [0.0], 0),
        (lambda u, p, t: 1 - u, [1e-12], 1 - np.exp(-1)),
        (lambda u, p, t: [-u[0], 0], [1, 1e-9], np.exp(-1)),
        (lambda u, p, t: [-u[0], np.sin(np.pi * u[0] / u[0])], [1.0, 0.0], np.exp(-1)),
        (heat, np.sin(np.arange(32) * np.pi / 16), 0),
        (lambda u, p, t: np.roll(u, 1) - u, np.eye(40)[0], np.exp(-1)),
    ],
    ids=["decayed", "returned", "offset", "constant", "noise", "nodes", "tail"],
)
def test_harmless_small_numbers_do_not_warn(f, u0, first):
    sol = node.solve(node.ODEProblem(f, u0, (0, 1)), compile=False)
    assert sol.u_final[0] == pytest.approx(first, abs=1e-5)


def test_a_solve_inside_f_still_compiles():
    def inner(u0):
        decay = node.ODEProblem(lambda u, p, t: -u, u0, (0, 1))
        return node.solve(decay, throw=False).u_final

    outer = node.ODEProblem(lambda u, p, t: -u * node.grad(inner)(u), np.float32(1), (0, 1))
    assert node.solve(outer, compile=True).u_final == pytest.approx(np.exp(-np.exp(-1)), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"dtmax": 2e-5},
        {"dt": 2e-5, "solver": node.Euler()},
        {"dtmax": 2e-5, "solver": node.Rosenbrock23()},
        {"tstops": np.linspace(0, 1, 50_000)},
    ],
    ids=["dtmax", "fixed", "stiff", "stops"],
)
def test_changes_below_the_rounding_of_float32_add_up(options):
    sol = node.solve(CLIMB, saveat=[0.5, 1], **options)
    assert sol.u.dtype == np.float32
    assert_allclose(sol.u, [1000.5, 1001], rtol=2e-7)


def test_they_add_up_eagerly_and_a_reset_owes_nothing():
    reset = node.TimedEvent([0.003], lambda u, p, t: 0 * u)
    options = {"dtmax": 2e-5, "rtol": 1e-6, "events": reset, "compile": False}
    sol = node.solve(CLIMB.remake(tspan=(0, 0.0031)), node.BS3(), **options)
    assert_allclose(sol.event_states[0], 1000.003, rtol=1e-7)
    assert_allclose(sol.u_final, 1e-4, rtol=1e-5)


def test_they_add_up_for_members_with_spans_of_their_own():
    members = node.EnsembleProblem(CLIMB, tspan=[[0, 1], [0, 0.5]])
    assert_allclose(node.solve(members, dtmax=2e-5).u_final, [1001, 1000.5], rtol=2e-7)


@pytest.mark.parametrize("name", ["discrete", "gauss"])
def test_they_add_up_in_eager_gradients(name):
    def final(start):
        slow = node.ODEProblem(lambda u, p, t: -2e-8 * u, start, (0, 110))
        return node.solve(slow, node.Euler(), dt=1, rtol=1e-6, sensealg=name, compile=False).u_final

    assert_allclose(node.value_and_grad(final)(np.float32(1)), np.exp(-2.2e-6), rtol=2e-7)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_they_add_up_in_gradients(name):
    def final(x):
        leaky = node.ODEProblem(lambda u, p, t: p[0] - p[1] * u, x[2], (0, 1), x[:2])
        return node.solve(leaky, node.BS3(), dtmax=2e-5, sensealg=ALGORITHMS[name]()).u_final

    def closed_form(x):
        return x[0] / x[1] + (x[2] - x[0] / x[1]) * np.exp(-x[1])

    x = np.array([2, 1e-3, 1000])
    found = node.jit(node.value_and_grad(final))(x.astype(np.float32))
    assert_allclose(np.hstack(found), np.hstack(node.value_and_grad(closed_form)(x)), rtol=2e-5)


def test_many_unforeseen_steps_in_float32_warn():
    def f(u, p, t):
        return [p * u[1], -p * u[0], 1.0]

    spinning = node.ODEProblem(f, np.float32([1, 0, 1000]), (0, 1))
    assert_allclose(node.solve(spinning, p=10.0).u_final[2], 1001, rtol=1e-6)
    with pytest.warns(UserWarning, match="Make u0 float64"):
        node.solve(spinning, p=2e4)
