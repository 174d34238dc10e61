"""`find_nan` names the operation, value or derivative, and the line; harmless NaNs are passed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuralode as node

LOOSE = {"rtol": 1e-3, "atol": 1e-3}


def assert_found(found, statement, source):
    first, line = found.splitlines()[:2]
    assert statement in first
    assert __file__ in line
    assert source in line


def final(f, p, u0=1.0, end=1.0, **options):
    problem = node.ODEProblem(f, u0, (0.0, end), p)
    return np.sum(node.solve(problem, saveat=[end], **LOOSE | options).u)


def test_a_value(xp):
    def f(x):
        y = np.log(x - 2)
        return np.sum(np.tanh(y) @ np.ones((2, 3)))

    assert_found(node.find_nan(f, xp.array([3.0, 1.0])), "value of log(-1) is nan", "y = np.log")


def test_a_derivative_under_jit(xp):
    @node.jit
    def distance(p, point):
        length = np.sqrt(np.sum((p["centre"] - point) ** 2))
        return 2 * length, np.nan

    found = node.find_nan(distance, {"centre": xp.ones(2, np.float32)}, np.ones(2))
    assert_found(found, "derivative of sqrt(0) is inf", "length = ")


def test_an_overflow_is_blamed_for_the_nan_that_follows():
    def softmax(x):
        weights = np.exp(x)
        return weights / np.sum(weights)

    assert_found(node.find_nan(softmax, np.array([0, 1e3])), "exp(1000) is inf", "weights = ")


def test_elements_are_followed_apart():
    def f(x, pick):
        first = np.log(x[0])
        second = np.arcsin(x[1])
        return (2 * np.array([first, second, x[0]]))[::-1][pick]

    x = np.array([-1.0, 2.0])
    assert node.find_nan(f, x, 0) is None
    assert_found(node.find_nan(f, x, 1), "arcsin(2)", "second = ")
    assert_found(node.find_nan(f, x, 2), "log(-1)", "first = ")


def test_a_gap_in_the_data_is_told_from_a_dropped_branch():
    def loss(x, data):
        safe = np.where(x > 0, np.log(x), 0.0)
        return np.mean((safe - data) ** 2)

    x = np.array([-1.0, 1.0])
    assert node.find_nan(loss, x, np.ones(2)) is None
    found = node.find_nan(loss, x, np.array([1, np.nan]))
    assert_found(found, "operand of subtract(0, nan) is not finite", "safe - data")
    assert "Look at the arguments" in node.find_nan(lambda x: x, np.nan)


def test_rules_of_their_own():
    root = node.custom_vjp(np.sqrt)
    root.defvjp(lambda x: (np.sqrt(x), x), lambda x, seed: (seed / (2 * np.sqrt(x)),))

    def f(x):
        return 3 * root(x)

    assert_found(node.find_nan(f, -1.0), "value of a custom_vjp", "root(x)")
    assert_found(node.find_nan(f, 0.0), "derivative of a custom_vjp", "root(x)")


def draining(u, p, t):
    outflow = p * np.sqrt(u)
    return -outflow - 1


@pytest.mark.parametrize(("solver", "throw"), [(node.BS3, True), (node.Rosenbrock23, False)])
def test_a_value_that_stops_a_solve(solver, throw):
    found = node.find_nan(lambda p: final(draining, p, solver=solver, throw=throw), 1.0)
    assert_found(found, "value of sqrt(-", "outflow = ")
    assert ("A solve fails at t = 0.6" in found) == throw


@pytest.mark.parametrize("sensealg", ["discrete", "interpolating", "gauss", "forward"])
def test_a_derivative_inside_a_solve(sensealg):
    def f(u, p, t):
        dropped = np.where(u < 0, np.log(-u), 0.0)
        rate = np.sqrt(p[0]) + p[1]
        return dropped - rate * u

    def loss(p):
        return final(f, p, sensealg=sensealg)

    assert_found(node.find_nan(loss, np.array([0.0, 1.0])), "derivative of sqrt(0)", "rate = ")
    assert node.find_nan(loss, np.ones(2)) is None


def test_a_rejected_step_is_harmless_and_hides_nothing():
    def loss(p, data):
        return final(lambda u, p, t: -p * np.sqrt(u) ** 3, p, end=5.0, dt=5.0) - data

    assert node.find_nan(loss, 2.0, 0.0) is None
    assert_found(node.find_nan(loss, 2.0, np.nan), "operand of subtract", "- data")


def test_a_state_that_is_bad_from_the_start():
    def loss(p):
        start = np.log(p)
        return final(lambda u, p, t: -u, None, start)

    assert_found(node.find_nan(loss, -1.0), "value of log(-1)", "start = ")


def test_one_member_of_an_ensemble():
    def loss(u0):
        members = node.EnsembleProblem(node.ODEProblem(draining, 1.0, (0, 0.1), 1.0), u0=u0)
        with ThreadPoolExecutor(1) as pool:
            return node.solve(members, executor=pool, **LOOSE).u_final

    assert_found(node.find_nan(loss, np.array([4.0, -1.0, 4.0])), "sqrt(-1)", "outflow = ")


def test_a_failure_of_another_kind_is_raised():
    with pytest.raises(node.SolverError, match="MaxIters"):
        node.find_nan(lambda p: final(draining, p, maxiters=1), 1.0)


def test_training_points_to_it():
    with pytest.raises(ValueError, match=r"gradient in p0 is not finite.*find_nan\(loss, p0\)"):
        node.sciml_train(np.sqrt, 0.0, compile=False)
