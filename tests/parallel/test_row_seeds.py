"""A jitted gradient runs a map once if each member's cotangent follows from its own result."""

import numpy as np
import pytest

import neuralode as node
from support.backends import each_backend, run, traced

STARTS = np.linspace(0.5, 2, 6).reshape(3, 2)
LOSSES = {
    "squares": (lambda u: np.mean((u - 0.5) ** 2), 1),
    "weighted": (lambda u: np.sum(np.array([[1.0, 3.0]]) * np.sin(u - STARTS) * STARTS[0]), 1),
    "reshaped": (lambda u: np.sum(np.exp(u[:, None]) * STARTS[:, None]), 1),
    "centred": (lambda u: np.sum((u - u.mean(axis=0)) ** 2), 2),
    "crossed": (lambda u: np.sum(np.sin(u[:, None, 0] * u[:, 1])), 2),
    "rooted": (lambda u: np.sqrt(np.sum(u**2)), 2),
}


@each_backend("native", "gpu", "gpu-kernels")
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_that_of_the_closed_form(name, backend):
    loss, runs = LOSSES[name]

    def ends(p):
        problem = node.ODEProblem(lambda u, p, t: -p * u, STARTS[0], (0, 1), p)
        return node.solve(node.EnsembleProblem(problem, u0=STARTS), node.RK4(), dt=0.01).u_final

    both, p = node.value_and_grad(lambda p: loss(ends(p))), np.array(0.7)
    exact = node.value_and_grad(lambda p: loss(STARTS * np.exp(-p)))(p)
    assert run(backend, both, [p]) == pytest.approx(exact)
    assert sum(op.primitive.name == "map" for op in traced(both, [p])[1].ops) == runs
