"""Which firing ends a solve, and conditions that are NaN in places."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.adjoints.base import Sensealg

both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
ALGORITHMS = {**Sensealg.by_name, "checkpoints": functools.partial(node.DiscreteAdjoint, 3)}
everywhere = pytest.mark.parametrize(
    ("name", "compile"), [*[(name, False) for name in ALGORITHMS], ("discrete", True)]
)

SPRING = node.ODEProblem(lambda u, p, t: [u[1], -p * p * u[0]], [1.0, 0.0], (0, 20), 1.0)
LINE = node.ODEProblem(lambda u, p, t: -p, 1.0, (0, 3), 1.0)


def position(u, p, t):
    return u[0]


def milli(u, p, t):
    return np.log10(u) + 3


@both_modes
def test_the_third_firing_ends_the_solve(compile):
    sol = node.solve(SPRING, events=node.Event(position, terminal=3), compile=compile)
    assert sol.retcode == "Terminated" and sol.t_final == pytest.approx(2.5 * np.pi, rel=1e-6)
    assert_allclose(sol.event_times[0], np.array([0.5, 1.5, 2.5]) * np.pi, rtol=1e-6)


@pytest.mark.parametrize(
    ("terminal", "end"),
    [(True, 1), (np.True_, 1), (np.int64(2), 2), (2.0, 2), (10**12, 2.5), (False, 2.5), (0, 2.5)],
)
def test_ways_to_write_terminal(terminal, end):
    event = node.Event(lambda u, p, t: (t - 1) * (t - 2), terminal=terminal)
    sol = node.solve(LINE.remake(tspan=(0, 2.5)), events=event, compile=False)
    assert sol.t_final == pytest.approx(end)


@pytest.mark.parametrize("terminal", [-1, 2.5, np.nan, np.inf, "yes", [2], np.ones(2), position])
def test_a_bad_terminal_is_refused(terminal):
    with pytest.raises(ValueError, match="terminal must be True, False or the number"):
        node.Event(position, terminal=terminal)


def test_a_terminal_firing_beyond_max_firings_is_refused():
    with pytest.raises(ValueError, match="Raise max_firings"):
        node.Event(position, terminal=3, max_firings=2)


@everywhere
def test_gradients_through_earlier_firings_and_the_last(name, compile):
    def loss(rate):
        # Each firing halves the rate of fall, so they come at 1, 3 and 7 over the first rate.
        fall = node.ODEProblem(lambda u, p, t: [-u[1], 0.0], [1.0, rate], (0, 20))
        refill = node.Event(position, lambda u, p, t: [1.0, u[1] / 2], terminal=3)
        sol = node.solve(fall, events=refill, sensealg=ALGORITHMS[name](), compile=compile)
        return sol.t_final + np.sum(sol.u_final) + sol.event_times[0][1]

    assert_allclose(node.value_and_grad(loss)(2.0), [5 + 1 + 2 / 8, -10 / 4 + 1 / 8], rtol=1e-8)


def test_each_member_counts_its_own_firings():
    speeds = np.array([1.0, 2.0, 0.1])
    event = node.Event(position, direction=-1, terminal=2)
    sol = node.solve(node.EnsembleProblem(SPRING, p=speeds), events=event)
    assert sol.retcode.tolist() == ["Terminated", "Terminated", "Success"]
    expected = np.array([[0.5, 2.5], [0.25, 1.25], [5, np.nan]]) * np.pi
    assert_allclose(sol.event_times[0], expected, rtol=1e-5)


@everywhere
def test_a_crossing_just_before_the_condition_turns_nan(name, compile):
    def time(rate):
        options = {"sensealg": ALGORITHMS[name](), "compile": compile}
        return node.solve(LINE, p=rate, events=node.Event(milli, terminal=True), **options).t_final

    assert_allclose(node.value_and_grad(time)(1.0), [0.999, -0.999], rtol=1e-9)


@both_modes
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_crossings_on_leaving_and_entering_the_domain(dtype, compile):
    parabola = node.ODEProblem(lambda u, p, t: 2 * (t - 2), dtype(3), (0, 4))
    events = [node.Event(milli), node.Event(lambda u, p, t: u + 0.75)]
    sol = node.solve(parabola, events=events, compile=compile)
    assert_allclose(sol.event_times[0], 2 + np.sqrt(1.001) * np.array([-1, 1]), rtol=1e-5)
    assert_allclose(sol.event_times[1], [1.5, 2.5], rtol=1e-5)


def test_members_that_start_inside_and_outside_the_domain():
    members = node.EnsembleProblem(LINE, u0=[1.0, -1.0, -1.0, 9.0], p=np.array([1.0, -1, 1, 1]))
    sol = node.solve(members, events=node.Event(milli, terminal=True))
    assert_allclose(sol.t_final, [0.999, 1.001, 3, 3], rtol=1e-9)


@both_modes
def test_a_condition_that_turns_nan_on_its_way_to_zero_raises(compile):
    event = node.Event(lambda u, p, t: np.sqrt(u) + 1e-30, terminal=True)
    with pytest.raises(node.SolverError, match="NaN on its way to zero") as caught:
        node.solve(LINE, events=event, compile=compile)
    assert caught.value.t == pytest.approx(1)
