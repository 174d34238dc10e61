"""Newton's iteration, against cube roots."""

from collections import namedtuple

import numpy as np
import pytest

import neuralode as node
from neuralode.linalg.coloured import DenseStructure
from neuralode.linalg.factored import Factored
from neuralode.linalg.newton import newton, with_root_derivatives
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import lift

Found = namedtuple("Found", "x iterations converged")
CUBES = np.array([2.0, 0.7])
both_modes = pytest.mark.parametrize("run", [node.jit, lambda f: f], ids=["compiled", "eager"])


def correction(cubes, jacobian_at=None):
    def correct(x):
        at = x if jacobian_at is None else jacobian_at
        return Factored(DenseStructure(2), np.diag(3 * at * at)).solve(x**3 - cubes)

    return correct


def solved(cubes, start=1.0, chord=False, max_iterations=200):
    x = lift(np.full(2, start), weak=False)
    correct = correction(cubes, x if chord else None)
    found = newton(correct, x, lambda size: 1e-13 * size, max_iterations)
    return Found(found.x, found.iterations, found.converged(correct))


@both_modes
def test_it_converges_faster_with_a_fresh_jacobian_than_with_a_kept_one(run):
    full, chord = (export(run(lambda c, k=k: solved(c, chord=k))(CUBES)) for k in (False, True))
    for found in (full, chord):
        assert found.converged
        np.testing.assert_allclose(found.x, np.cbrt(CUBES), rtol=1e-12)
    assert full.iterations <= 7 < chord.iterations


@both_modes
def test_it_says_when_it_has_not_converged(run):
    hurried = export(run(lambda c: solved(c, max_iterations=2))(CUBES))
    assert not hurried.converged and hurried.iterations == 2
    singular = export(run(lambda c: solved(c, start=0.0))(CUBES))
    assert not singular.converged and (singular.x == 0).all()


@both_modes
def test_the_root_has_first_and_second_derivatives(run):
    def total(cubes):
        return np.sum(with_root_derivatives(correction(cubes), solved(cubes).x))

    np.testing.assert_allclose(run(node.grad(total))(CUBES), CUBES ** (-2 / 3) / 3, rtol=1e-12)
    expected = np.diag(-2 / 9 * CUBES ** (-5 / 3))
    np.testing.assert_allclose(run(node.hessian(total))(CUBES), expected, rtol=1e-12)
