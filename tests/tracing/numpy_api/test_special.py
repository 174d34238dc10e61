"""Special functions over their whole range, against SciPy and closed forms of their derivatives."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from staging import staged, trace

import neuralode as node
from neuralode.solvers.switches.finding import find_switches
from neuralode.tracing.devices import to_host
from neuralode.tracing.tracer import lift

X = np.concatenate(
    [-np.logspace(-8, 0.9, 200), np.logspace(-12, 12, 49), np.linspace(0.1, 12, 120)]
)
EDGES = np.array([0, -1, np.inf, np.nan, -30.0])


def slopes(f):
    return node.grad(lambda x: np.sum(f(x)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-5)])
def test_compiled_values(dtype, tolerance, xp):
    def f(x):
        return special.gammaln(x), special.digamma(x), special.erfcx(x)

    x = np.append(X, EDGES).astype(dtype)
    found = node.jit(f, eager_fallback=False)(xp.asarray(x))
    for ours, theirs, floor in zip(found, f(x.astype(float)), (tolerance, tolerance, 0)):
        assert ours.dtype == dtype
        assert_allclose(to_host(ours), theirs, tolerance, floor)


def test_derivatives_of_gammaln_are_the_polygammas():
    derivative, x = special.gammaln, X[X > 0]
    for order in range(3):
        derivative = slopes(derivative)
        assert_allclose(derivative(x), special.polygamma(order, x), 1e-13, 1e-14 * (order == 0))
    assert_allclose(slopes(special.digamma)(X), special.polygamma(1, X), 1e-13)


def test_derivatives_of_erfcx_do_not_cancel():
    near, far, first = X[abs(X) < 5], X[X > 1e8], slopes(special.erfcx)
    assert_allclose(first(near), 2 * near * special.erfcx(near) - 2 / np.sqrt(np.pi), 1e-12)
    assert_allclose(first(far), -1 / np.sqrt(np.pi) / far**2, 1e-13)
    assert_allclose(slopes(first)(far), 2 / np.sqrt(np.pi) / far**3, 1e-13)


def test_their_pieces_are_no_switches_of_a_solve():
    graph = trace(lambda u: special.digamma(u) + special.erfcx(u), np.ones(3)).graph
    theta = [lift(np.ones(t.shape)) for t in graph.input_types[:-1]]
    assert find_switches(graph, theta) == (None, False)


def test_math_lgamma():
    assert node.grad(lambda x: math.lgamma(x))(2.5) == pytest.approx(special.digamma(2.5))


@pytest.mark.parametrize("axis", [None, 0, (0, 1)])
def test_log_softmax(axis):
    x = np.array([[1e17, 1e17, -np.inf], [0, 2, 1]])
    assert_allclose(staged(special.log_softmax)(x), special.log_softmax(x))
    found = node.jacobian(lambda x: special.log_softmax(x, axis))(x[1:].T)
    assert_allclose(found.reshape(3, 3), np.eye(3) - special.softmax(x[1]))
