"""`vmap` against a Python loop over the members, and `tree_map`."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.tracing.ir import type_of
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import stage
from support import backends

RNG = np.random.default_rng(0)
A, X, K = RNG.normal(size=(5, 3, 4)), RNG.normal(size=(5, 4)), RNG.integers(0, 3, (5, 2))


def every_kind_of_operation(a, x, k):
    out = np.zeros((3, 4))
    out[1:, ::2] = (a @ x)[:2, None]
    np.add.at(out, k, x)
    np.add.at(out, [0, 0], a[k])
    if x[0] > 0:
        out = out + np.concatenate([a.T[::-1].reshape(3, 4)[:2], np.ones((1, 4))])
    return out[[2, 0]] * a.max(axis=0) + np.einsum("ij,kj->", a, a) + np.abs(np.sum(1j * x + 1))


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_values_and_gradients_are_those_of_a_loop(axes, xp):
    def looped(*args):
        rows = [[x if axis is None else x[i] for x, axis in zip(args, axes)] for i in range(5)]
        return np.stack([every_kind_of_operation(*row) for row in rows])

    def both(f, *args):
        return f(*args), *node.grad(lambda *args: np.sum(np.sin(f(*args))), (0, 1))(*args)

    args = [x[0] if axis is None else x for x, axis in zip((A, X, K), axes)]
    found = both(node.vmap(every_kind_of_operation, axes), *map(xp.asarray, args))
    for ours, theirs in zip(found, both(looped, *args)):
        assert isinstance(ours, xp.ndarray)
        assert_allclose(node.cpu(ours), theirs, atol=1e-11)


def test_a_vectorised_map_compiles():
    found = backends.run("native", node.vmap(every_kind_of_operation), [A, X, K])
    assert_allclose(found, list(map(every_kind_of_operation, A, X, K)))


def test_axes_are_trees():
    def f(d, name, *, scale):
        return {"y": d["a"] @ d["x"] * scale, "rest": (len(name), d["x"], name)}

    mapped = node.vmap(f, ({"a": -1, "x": None}, None), {"y": 1, "rest": (0, None, None)})
    found = mapped({"a": A.transpose(1, 2, 0), "x": X[0]}, "abc", scale=X[:, 0])
    assert_allclose(found["y"], (A @ X[0] * X[:, :1]).T)
    assert found["rest"][0].tolist() == [3] * 5 and found["rest"][2] == "abc"
    assert_allclose(found["rest"][1], X[0])


def test_maps_nest_and_keep_the_precision():
    table = node.vmap(node.vmap(lambda x, y: 0.1 * x * y, (None, 0)), (0, None))
    found = table(np.float32(X[0]), np.float32(X[:, 1]))
    assert found.dtype == np.float32
    assert_allclose(found, 0.1 * np.outer(X[0], X[:, 1]), rtol=1e-6)
    assert node.vmap(np.sum)(np.zeros((0, 2))).shape == (0,)


def test_a_member_may_solve_and_differentiate(xp):
    def end(rate, span):
        problem = node.ODEProblem(lambda u, p, t: -p * u, 1.0, (0.0, span), rate)
        return node.solve(problem, node.RK4(), dt=0.01).u_final

    spans = np.array([0.5, 1.0, 2.0])
    found = node.vmap(node.grad(end), (None, 0))(0.7, xp.asarray(spans))
    assert_allclose(node.cpu(found), -spans * np.exp(-0.7 * spans), rtol=1e-8)


def powers(rates):
    return node.vmap(lambda k: node.scan(lambda u, _: (k * u, None), 0 * k + 1, length=3)[0])(rates)


@pytest.mark.parametrize(("outer", "power", "maps"), [(np.sum, 3, 1), (lambda y: y @ y, 6, 2)])
def test_members_run_once_unless_their_cotangents_need_their_results(outer, power, maps, xp):
    both, rates = node.value_and_grad(lambda k: outer(powers(k))), X[0]
    graph, _ = stage(lambda k: [y.value for y in both(Tracer(k))], [type_of(rates)])
    assert sum(op.primitive.name == "map" for op in graph.ops) == maps
    value, gradient = node.cpu(node.jit(both)(xp.asarray(rates)))
    assert_allclose(value, np.sum(rates**power))
    assert_allclose(gradient, power * rates ** (power - 1))


def test_a_member_that_runs_once_still_reports_its_failure():
    def end(u0):
        return node.solve(node.ODEProblem(lambda u, p, t: u * u, u0, (0.0, 1.0))).u_final

    both = node.jit(node.value_and_grad(lambda u0: np.sum(node.vmap(end)(u0))))
    u0 = np.array([0.1, 0.5])
    value, gradient = both(u0)
    assert_allclose([value, *gradient], [np.sum(u0 / (1 - u0)), *(1 - u0) ** -2], rtol=1e-2)
    with pytest.raises(node.SolverError):
        both(np.array([0.1, 2.0]))


def test_the_gradient_of_members_that_differentiate_a_loop():
    def cube(a):
        return node.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * a), (0, 1))[1]

    assert_allclose(node.grad(lambda a: node.vmap(node.grad(cube))(a).sum())(X[0]), 6 * X[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: node.vmap(np.dot, (0,))(X, X), "1 entries, but the call has 2"),
        (lambda: node.vmap(np.dot)(X, 2.0), r"args\[1\] is a single number"),
        (lambda: node.vmap(np.dot)(X, X.T), r"args\[0\] has 5, args\[1\] has 4"),
        (lambda: node.vmap(np.sin, 2)(X), "no axis 2"),
        (lambda: node.vmap(np.sin, 0, -3)(X), "no axis -3"),
        (lambda: node.vmap(np.sin, None)(X), "at least one array"),
        (lambda: node.vmap(np.sin, 0, None)(X), "differs between members"),
        (lambda: node.vmap(len, ({"b": 0},))({"a": X}), "in_axes has {'b': 0}"),
        (lambda: node.vmap(X), "must be a function"),
        (lambda: node.tree_map(np.sin), "one or more trees"),
        (lambda: node.tree_map(np.add, {"a": 1}, {"b": 1}), "differ in structure"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@dataclass
class Point:
    x: float
    rest: object = None


def test_tree_map():
    tree = {"a": [1, (2, None)], "b": Point(3)}
    assert node.tree_map(lambda x, y: x * y, tree, tree) == {"a": [1, (4, None)], "b": Point(9)}
    assert node.tree_map(lambda n, y: n * y, [2], [[7]]) == [[7, 7]]


def test_a_map_in_a_map_of_loops_that_differentiate_loops():
    def power(a):
        return node.while_loop(lambda x: x < 10, lambda x: x * a, 1.0)

    def member(a):
        return node.scan(lambda total, x: (total + node.grad(power)(a * x), None), 0.0, np.ones(2))

    a = np.array([[4.0, 5], [6, 7]])
    assert_allclose(node.vmap(node.vmap(member))(a)[0], 4 * a)
