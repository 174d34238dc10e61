"""An operation that fails raises outside a solve, and inside one rejects the step."""

import math

import numpy as np
import pytest

import neuralode as node
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.failing import fail_where
from neuralode.tracing.tracer import lift


def positive(x, name="x"):
    x = lift(x)
    return export(fail_where(node.stop_gradient(x) < 0, x, ArithmeticError, f"{name} is negative."))


def test_it_raises_compiled_and_not_and_only_on_the_branch_taken():
    def f(x):
        return positive(x) if x > -5 else x

    for form in (f, node.jit(f, eager_fallback=False), node.jit(node.grad(f))):
        with pytest.raises(ArithmeticError, match=r"(?s)x is negative.*File.*fail_where"):
            form(-1.0)
        assert form(2.0) > 0 and np.isfinite(form(-6.0))


def test_an_except_gets_it_in_compiled_code():
    def f(x):
        try:
            return positive(x)
        except ArithmeticError:
            return 7.0

    assert [node.jit(f, eager_fallback=False)(x) for x in (2.0, -1.0)] == [2.0, 7.0]


@pytest.mark.parametrize("kind", [np.linalg.LinAlgError, Exception])
def test_a_failure_inside_an_except_is_not_awaited(kind):
    def jittered(a):
        try:
            return np.linalg.cholesky(a)
        except kind:
            return np.linalg.cholesky(a + np.eye(2))

    f = node.jit(jittered, eager_fallback=False)
    for a in (np.eye(2), np.ones((2, 2))):
        np.testing.assert_allclose(f(a), jittered(a))
    with pytest.raises(np.linalg.LinAlgError, match="definite"):
        f(-2 * np.eye(2))


def test_an_except_keeps_its_failure_whatever_it_raises_in_turn():
    def either(x):
        try:
            return math.sqrt(x)
        except ValueError:
            return math.log(-x)

    def checked(x):
        try:
            return math.sqrt(x)
        except ValueError as error:
            raise KeyError("mine") from error

    f = node.jit(either, eager_fallback=False)
    assert [f(4.0), f(-4.0)] == pytest.approx([2, math.log(4)])
    with pytest.warns(node.EagerWarning), pytest.raises(KeyError), np.errstate(invalid="ignore"):
        node.jit(checked)(-4.0)


@pytest.mark.parametrize(
    "each", [node.vmap, lambda f: lambda xs: node.scan(lambda c, x: (c, f(x)), 0, xs)[1]]
)
def test_an_except_around_a_body_gets_its_failure(each):
    def f(xs):
        try:
            return each(positive)(xs)
        except ArithmeticError:
            return 0 * xs

    with pytest.warns(node.EagerWarning, match="Move the `try`"):
        assert node.jit(f)(np.array([1.0, -1])).tolist() == [0, 0]


@pytest.mark.parametrize("compile", [True, False])
def test_it_rejects_the_step_and_is_named_if_the_solve_fails(compile):
    def f(u, p, t):
        return -positive(p[0], "p") * positive(u, "u") - p[1]

    def solve(p, **options):
        problem = node.ODEProblem(f, 1.0, (0.0, 2.0), np.array(p))
        return node.solve(problem, dt=2.0, saveat=[2.0], compile=compile, **options)

    sol = solve([1.0, 0.0])
    assert sol.stats.nreject > 0 and sol.u[0] == pytest.approx(np.exp(-2), rel=1e-5)
    with pytest.raises(node.SolverError, match=r"(?s)t = 0.69314.*u is negative"):
        solve([1.0, 1.0])
    with pytest.raises(node.SolverError, match=r"(?s)t = 0 .*p is negative"):
        solve([-1.0, 0.0])
    assert solve([-1.0, 0.0], throw=False).retcode == "Unstable"
    with pytest.raises(node.SolverError, match="f returned NaN"):
        solve([1.0, np.nan])


def test_numpys_own_error_in_an_eager_f_rejects_the_step_too():
    def f(u, p, t):
        return -(np.linalg.cholesky(u[None])[0] ** 2) - p

    problem = node.ODEProblem(f, [1.0], (0.0, 2.0), 0.0)
    sol = node.solve(problem, dt=2.0, compile=False)
    assert sol.stats.nreject > 0 and sol.u_final == pytest.approx(np.exp(-2), rel=1e-5)
    with pytest.raises(node.SolverError, match=r"(?s)t = 0.69314.*positive definite.*cholesky"):
        node.solve(problem, p=1.0, compile=False)
