"""Events on fast and algebraic unknowns, whose error is undone just after each firing."""

import numpy as np
import pytest

import neuralode as node

LEVELS = np.linspace(0.1, 0.9, 9)
each_solver = pytest.mark.parametrize("solver", [node.Rodas5P(), node.BDF()], ids=repr)


def unchanged(u, p, t):
    return u


@each_solver
@pytest.mark.parametrize("direction", [0, -1])
def test_an_event_on_an_algebraic_unknown_fires_once(solver, direction):
    def f(u, p, t):
        return [-2 * u[1], u[1] ** 2 - u[0]]

    dae = node.ODEProblem(f, [1.0, 1.0], (0, 0.95), mass_matrix=np.diag([1.0, 0]))
    event = node.Event(lambda u, p, t: u[1] - p, unchanged, direction=direction)
    for level in LEVELS:
        (times,) = node.solve(dae, solver, p=level, events=[event]).event_times
        assert times.tolist() == pytest.approx([1 - level], abs=1e-4)


@each_solver
@pytest.mark.parametrize("is_algebraic", [True, False])
def test_events_on_nearby_levels_fire_once_each(solver, is_algebraic):
    def f(u, p, t):
        return [2 - u[0], (1.0 if is_algebraic else 1e9) * (u[0] - np.log(u[1]))]

    mass = np.diag([1.0, 0]) if is_algebraic else None
    problem = node.ODEProblem(f, [0.0, 1.0], (0, 3), mass_matrix=mass)
    events = [node.Event(lambda u, p, t, k=k: u[1] - p[k], unchanged) for k in (0, 1)]
    for level in 1 + 5 * LEVELS:
        exact = pytest.approx([-np.log(1 - np.log(level) / 2)], rel=1e-4)
        for gap in (1e-9, 1e-7):
            sol = node.solve(problem, solver, p=level + np.array([0, gap]), events=events)
            assert [times.tolist() for times in sol.event_times] == [exact, exact]


@each_solver
def test_events_on_a_fast_unknown_and_on_what_it_follows_fire_once_each(solver):
    def f(u, p, t):
        return [2 - u[0], 1e10 * (u[0] - np.log(u[1]))]

    conditions = [lambda u, p, t: u[1] - p, lambda u, p, t: u[0] - np.log(p)]
    events = [node.Event(condition, unchanged) for condition in conditions]
    for level in 1 + 5 * LEVELS:
        sol = node.solve(node.ODEProblem(f, [0.0, 1.0], (0, 3), level), solver, events=events)
        exact = pytest.approx([-np.log(1 - np.log(level) / 2)], rel=1e-4)
        assert [times.tolist() for times in sol.event_times] == [exact, exact]


def heater(u, level, t):
    return [2 * u[2] - u[0], 1e6 * (u[0] - u[1]), 0.0]


def turned_off(u, level, t):
    return [u[0], u[1], 0.0]


@each_solver
@pytest.mark.parametrize("directions", [(0,), (1, -1)], ids=str)
def test_a_fast_sensor_that_overshoots_within_the_tolerance_crosses_twice(solver, directions):
    problem = node.ODEProblem(heater, [0.0, 0.0, 1.0], (0, 3))
    events = [node.Event(lambda u, p, t: u[1] - p, turned_off, direction=x) for x in directions]
    for level in 1 + 0.5 * LEVELS:
        times = np.concatenate(node.solve(problem, solver, p=level, events=events).event_times)
        assert times.tolist() == pytest.approx([-np.log(1 - level / 2)] * 2, rel=1e-4)


@each_solver
def test_a_ball_that_comes_to_rest_beside_a_fast_unknown_does_not_fall_through(solver):
    def f(u, p, t):
        return [u[1], -9.8, 1e8 * (np.sin(u[0]) - u[2])]

    bounce = node.Event(lambda u, p, t: u[0], lambda u, p, t: u * [1, -0.5, 1], direction=-1)
    with pytest.raises(node.SolverError, match="fires endlessly") as failure:
        node.solve(node.ODEProblem(f, [1.0, 0, np.sin(1)], (0, 3)), solver, events=[bounce])
    assert failure.value.t == pytest.approx(3 * (2 / 9.8) ** 0.5, abs=1e-3)
