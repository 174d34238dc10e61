"""A derivative that is NaN or infinite, of a solve that is finite, is not returned in silence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuralode as node
from neuralode.adjoints.base import Sensealg

pytestmark = pytest.mark.filterwarnings("error")
both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
QUICK = {"solver": node.RK4(), "dt": 0.25}
RATES = np.array([0.5, 0.4])
WORDS = "NaN or infinite.*find_nan"


def tanks(h, p, t):
    flows = p * np.sqrt(h)
    return [1 - flows[0], flows[0] - flows[1]]


TANKS = node.ODEProblem(tanks, [0.0, 0.0], (0, 2), RATES)
ROOTED = node.ODEProblem(lambda u, p, t: -np.sqrt(p) * u, 1.0, (0, 1))


def rooted(p, **options):
    return node.solve(ROOTED, p=p, **QUICK, **options).u_final


# With fixed steps, a state that is rebuilt backward never comes to exactly zero.
@pytest.mark.parametrize(
    ("name", "compile"), [*[(x, x == "backsolve") for x in Sensealg.by_name], ("discrete", True)]
)
def test_empty_tanks(name, compile):
    def level(x):
        options = {"sensealg": name, "compile": compile, **({} if compile else QUICK)}
        return node.solve(TANKS, p=x[:2], u0=x[2:], **options).u_final[1]

    x = np.append(RATES, [0, 0])
    assert level(x) == pytest.approx(0.4560676889, rel=1e-5 if compile else 2e-2)
    with pytest.raises(node.SolverError, match="Differentiating|" + WORDS):
        node.grad(level)(x)


TRANSFORMS = {
    "grad": node.grad,
    "value_and_grad": lambda f: lambda x: node.value_and_grad(f)(x)[1],
    "vjp": lambda f: lambda x: node.vjp(f, x)[1](1.0)[0],
    "jvp": lambda f: lambda x: node.jvp(f, (x,), (1.0,))[1],
    "jacobian": node.jacobian,
}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *[(name, "eager") for name in TRANSFORMS],
        *[(name, "jit") for name in ("grad", "jvp", "jacobian")],
        ("grad", "compiled"),
    ],
)
def test_every_transform_raises(name, how):
    derivative = TRANSFORMS[name](lambda p: rooted(p, compile=how != "eager"))
    derivative = node.jit(derivative) if how == "jit" else derivative
    with pytest.raises(node.SolverError, match=WORDS):
        derivative(0.0)
    assert derivative(1.0) == pytest.approx(-np.exp(-1) / 2, rel=1e-3)


def test_a_hessian_and_a_loss_that_is_at_fault_raise():
    with pytest.raises(node.SolverError, match=WORDS):
        node.hessian(lambda p: rooted(p, compile=False))(0.0)
    with pytest.raises(node.SolverError, match=WORDS):
        node.grad(lambda u0: np.sqrt(rooted(1.0, u0=u0, compile=False)))(0.0)


def total(p, **options):
    return np.sum(node.solve(node.EnsembleProblem(ROOTED, p=p), **QUICK, **options).u_final)


@both_modes
def test_one_member_raises(compile):
    with pytest.raises(node.SolverError, match=WORDS):
        node.grad(total)(np.array([1.0, 0.0]), compile=compile)


def test_without_throw_it_warns_and_the_other_members_are_returned():
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match=WORDS):
        found = node.grad(total)(np.array([1.0, 0.0]), compile=False, throw=False, executor=pool)
    assert found[0] == pytest.approx(-np.exp(-1) / 2, rel=1e-3) and not np.isfinite(found[1])


def test_a_nan_that_is_dropped_or_shows_in_the_value_does_not_raise():
    apart = node.ODEProblem(lambda u, p, t: [-u[0], 1 - np.sqrt(u[1])], [1.0, 0.0], (0, 1))

    def loss(start, data):
        sol = node.solve(apart, u0=[start, 0], compile=False, **QUICK)
        return np.sum((sol.u_final - data) ** 2)

    assert node.grad(loss)(1.0, 0.0) == pytest.approx(2 * np.exp(-2), rel=1e-3)
    assert np.isnan(node.value_and_grad(loss)(1.0, np.nan)).all()
    assert node.grad(np.sqrt)(0.0) == np.inf


def test_a_fit_refuses_to_start_there():
    def misfit(p):
        return rooted(p["k"], compile=False) - 0.9

    with pytest.raises(ValueError, match=r"gradient in p0\['k'\] is not finite"):
        node.sciml_train(lambda p: misfit(p) ** 2, {"k": 0.0}, compile=False)
    with pytest.raises(ValueError, match=r"derivative in .*k.* is not finite"):
        node.least_squares(lambda p: misfit(p)[None], {"k": 0.0}, compile=False)


@pytest.mark.parametrize("throw", [True, False])
def test_a_line_search_that_tries_such_a_point_goes_on(throw):
    tried = []

    def loss(p):
        tried.append(p == 0)
        return (rooted(p, compile=False, throw=throw) - 0.7) ** 2

    fit = node.sciml_train(loss, 0.9, node.BFGS(), bounds=(0, 9), compile=False)
    assert any(tried) and fit.minimizer == pytest.approx(np.log(0.7) ** 2, rel=1e-2)


def test_a_third_derivative_in_a_time_raises_and_one_in_a_rate_is_right():
    def end(k, span):
        problem = node.ODEProblem(lambda u, k, t: -k * u, 1.0, (0, span), k)
        return node.solve(problem, rtol=1e-8, compile=False).u_final

    def slope(function, place):
        return lambda *x: node.jvp(function, x, tuple(np.eye(2)[place]))[1]

    bend = slope(slope(end, 1), 1)  # k² exp(-k span)
    assert slope(bend, 0)(1.0, 1.0) == pytest.approx(np.exp(-1), rel=1e-6)
    with pytest.raises(node.SolverError, match="third derivative in a time"):
        slope(bend, 1)(1.0, 1.0)
