"""`root`, against closed forms, SciPy and finite differences."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, fsolve
from staging import staged

import neuralode as node
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.problems.roots import root as module
from neuralode.tracing.tracer import lift
from support.backends import each_backend, run

ACID = (1e-3 + np.sqrt(1e-6 + 4e-14)) / 2


def cubic(x, p):
    return x**3 + x - p


def circle_and_curve(x, p):
    return [x[0] ** 2 + x[1] ** 2 - p[0], np.exp(x[0]) - p[1] * x[1]]


def differences(f, x, h=1e-6):
    return np.stack([(f(x + h * e) - f(x - h * e)) / (2 * h) for e in np.eye(len(x))], axis=-1)


@pytest.mark.parametrize("options", [{}, {"bracket": (0, 5)}])
@pytest.mark.parametrize("way", [lambda f: f, staged])
def test_three_derivatives_in_p_and_in_what_f_captures(options, way):
    # At p = 2 the root is 1, where the slope is 4.
    for x in (
        lambda p: node.root(cubic, 3.0, p, **options),
        lambda p: node.root(lambda z, _: cubic(z, p), 3.0, **options),
    ):
        assert way(x)(2.0) == pytest.approx(1, abs=1e-15)
        assert way(node.grad(x))(2.0) == pytest.approx(1 / 4)
        assert way(node.hessian(x))(2.0) == pytest.approx(-6 / 4**3)
    assert way(node.grad(node.grad(node.grad(x))))(2.0) == pytest.approx((108 - 24) / 4**5)


def test_a_system_and_its_derivatives():
    def x(p):
        return node.root(circle_and_curve, [1.0, 1.0], p)

    p = np.array([4.0, 1.5])
    expected = fsolve(circle_and_curve, [1.0, 1.0], p, xtol=1e-13)
    np.testing.assert_allclose(x(p), expected, rtol=1e-12)
    np.testing.assert_allclose(node.jacobian(x)(p), differences(x, p), rtol=1e-7)

    def misfit(p):  # which is zero, so that the Hessian is all in the cotangent's change
        return np.sum((x(p) - expected) ** 2)

    slopes = differences(x, p)
    np.testing.assert_allclose(node.hessian(misfit)(p), 2 * slopes.T @ slopes, rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "x0", "options", "expected"),
    [
        (lambda x, _: np.arctan(x - 1), 30.0, {}, 1.0),  # plain Newton diverges
        (lambda x, _: np.log(x) + 9, 5.0, {}, np.exp(-9)),  # and here leaves the domain
        (lambda x, _: np.sqrt(x) - 2, 0.0, {}, 4.0),  # an infinite slope at the start
        (lambda x, _: x * x - 1e-30, 1.0, {}, 1e-15),  # far below atol
        (lambda x, _: np.expm1(x), 1.0, {}, 0.0),
        (lambda x, _: x**3 - 2 * x + 2, 0.0, {"bracket": (-3, 3)}, -1.7692923542386314),  # a cycle
        (lambda x, _: x + np.sqrt(x) - 1e-9, 1.0, {"bracket": (0, 1)}, 1e-18 - 2e-27),
        (lambda x, _: 2 - x * x, 0.0, {"bracket": (5, 0)}, 2**0.5),
        (lambda x, _: x - 1, 0.0, {"bracket": (0, 1)}, 1.0),
        (lambda x, _: x**2 - 4 if x > 0 else x - 4, -4.0, {}, 2.0),
        (lambda z, _: z**2 + 1, 1 + 1j, {}, 1j),
        (
            lambda x, _: [1e14 * (x[0] * x[1] - 1e-14), x[0] - x[1] - 1e-3],
            [1, 1],
            {},
            [ACID, 1e-14 / ACID],
        ),
    ],
)
def test_hard_equations(f, x0, options, expected):
    np.testing.assert_allclose(node.root(f, x0, **options), expected, rtol=1e-12, atol=1e-40)


def test_elementwise_broadcasts_and_keeps_single_precision():
    totals = np.float32([[0, 1e-6, 0.3], [1, 20, 500]])

    def dissolved(k):
        def f(c, total):
            return c + k * c**0.7 - total

        return node.root(f, 1.0, totals, bracket=(0, totals), elementwise=True)

    c = dissolved(2.0)
    expected = [brentq(lambda c, t=t: c + 2 * c**0.7 - t, 0, 500, xtol=1e-30) for t in totals.flat]
    assert c.dtype == np.float32
    np.testing.assert_allclose(c.ravel(), expected, rtol=1e-5)
    slope = node.jvp(dissolved, (2.0,), (1.0,))[1]
    np.testing.assert_allclose(slope, -c / (c**0.3 + 1.4), rtol=1e-4)
    found = node.root(cubic, 0.0, np.array([2.0, 10, 30]), elementwise=True)
    np.testing.assert_allclose(found, [1, 2, 3], rtol=1e-15)


def test_a_tree_of_unknowns():
    def f(x, p):
        return {"a": x["a"] ** 2 - p, "b": x["b"] - x["a"] * np.arange(3)}

    found = node.root(f, {"a": 1.0, "b": np.zeros(3)}, 4.0)
    assert found["a"] == pytest.approx(2) and found["b"] == pytest.approx([0, 2, 4])


def test_a_grid_is_banded(monkeypatch):
    n, methods, original = 2001, [], module.root_of_graph
    monkeypatch.setattr(module, "root_of_graph", lambda *a: methods.append(a[2]) or original(*a))

    def middle(strength):  # of Bratu's problem
        def f(u, _):
            return np.diff(np.pad(u, 1), 2) * (n + 1) ** 2 + strength * np.exp(u)

        return node.root(f, np.zeros(n))[n // 2]

    def exact(strength):
        angle = brentq(lambda a: a - np.sqrt(2 * strength) * np.cosh(a / 4), 0, 4, xtol=1e-15)
        return 2 * np.log(np.cosh(angle / 4))

    value, slope = node.value_and_grad(middle)(2.0)
    assert (value, slope) == pytest.approx((exact(2), (exact(2.001) - exact(1.999)) / 2e-3), 1e-6)
    assert methods[0].structure.count == 3


def test_an_f_that_needs_its_values():
    def exp(x):
        total, term, k = 1.0, x, 1
        while abs(term) > 1e-17:
            total, term, k = total + term, term * x / (k + 1), k + 1
        return total

    found = node.value_and_grad(lambda p: node.root(lambda x, p: exp(x) - p, 0.5, p))(2.0)
    assert found == pytest.approx((np.log(2), 0.5))


def test_shooting():
    def miss(speed, drag):
        problem = node.ODEProblem(lambda u, p, t: [u[1], -p * u[1]], [0.0, speed], (0, 1), drag)
        return node.solve(problem, rtol=1e-10, atol=1e-10).u_final[0] - 1

    assert node.root(miss, 1.0, 2.0) == pytest.approx(2 / (1 - np.exp(-2)), rel=1e-8)


@pytest.mark.parametrize(
    ("f", "x0", "options", "kind", "text"),
    [
        (lambda x, _: x * x + 1, 0.5, {}, node.SolverError, "(?s)did not converge.*node.root"),
        (lambda x, _: np.exp(x), 0.0, {}, node.SolverError, "did not converge"),
        (lambda x, _: x * np.nan, [1, 2], {}, node.SolverError, "did not converge"),
        (lambda x, _: np.sqrt(x - 1) + 1, 1.0, {}, node.SolverError, "did not converge"),
        (lambda x, _: x**3 - 8, 50.0, {"maxiters": 2}, node.SolverError, "did not converge"),
        (lambda x, _: x + 1, 1.0, {"bracket": (0, 2)}, node.SolverError, "opposite signs"),
        (lambda x, _: 1 / x, 0.7, {"bracket": (-1, 2)}, node.SolverError, "pole"),
        (lambda x, _: x + np.sign(x - 0.1), 0.7, {"bracket": (-1, 2)}, node.SolverError, "jump"),
        (lambda x, _: x + 0.1 * x[::-1], [1, 2], {"elementwise": True}, ValueError, "coupled"),
        (lambda x, _: x, [1, 2], {"bracket": (0, 1)}, ValueError, "elementwise=True"),
        (lambda x, _: x - np.ones(3), 1.0, {}, ValueError, "elementwise=True"),
        (lambda x, _: x == 1, 1.0, {}, ValueError, "boolean"),
        (lambda x: x, 1.0, {}, TypeError, r"called as f\(x, p\)"),
        (cubic, 1.0, {"args": 1}, TypeError, "Did you mean p"),
    ],
)
def test_what_is_no_root_raises(f, x0, options, kind, text):
    with pytest.raises(kind, match=text):
        node.root(f, x0, **options)


def test_compiled_it_raises_only_on_the_branch_taken(xp):
    def f(p):
        return node.root(lambda x, p: x * x - p, 1.0, p) if p > -5 else p

    both = node.jit(node.value_and_grad(f), eager_fallback=False)
    assert node.cpu(both(xp.asarray(4.0))) == pytest.approx((2, 0.25))
    assert node.cpu(both(xp.asarray(-6.0))) == pytest.approx((-6, 1))
    with pytest.raises(node.SolverError, match="did not converge"):
        both(xp.asarray(-1.0))


@each_backend("emulator", "gpu", "gpu-kernels")
def test_as_cuda(backend):
    def f(p):
        x = node.root(cubic, 0.0, p, bracket=(0, 9), elementwise=True)
        return np.sum(node.root(lambda y, x: np.cumsum(y**3) - x, np.ones(2), x))

    value, slopes = run(backend, node.value_and_grad(f), [np.array([2.0, 10.0])])
    assert [value, *slopes] == pytest.approx([2, 0, 1 / 39])
    with pytest.raises(node.SolverError, match="opposite signs"):
        run(backend, node.value_and_grad(f), [np.array([-2.0, 10.0])])


def test_a_failure_ends_a_compiled_loop():
    def f(x):
        return node.while_loop(
            lambda x: ~(x > 9), lambda x: node.root(lambda y, _: y * y - x, 1.0), x
        )

    with pytest.raises(node.SolverError, match="did not converge"):
        node.jit(f, eager_fallback=False)(-1.0)


def draining(u, k, t):
    return -node.root(lambda z, _: z**3 + z - k * u, 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": node.Rodas5P()},
        *(
            {"sensealg": name, "compile": False, "adaptive": False, "dt": 1.0}
            for name in ("discrete", "forward", "gauss", "interpolating", "quadrature", "backsolve")
        ),
    ],
)
def test_in_a_right_hand_side(options):
    def final(k):
        return node.solve(node.ODEProblem(draining, 2.0, (0, 1), k), **options).u_final

    expected = pytest.approx((1.130263469, -0.3959514405), rel=1e-4 if "dt" in options else 1e-5)
    assert node.value_and_grad(final)(1.0) == expected


def test_a_solve_that_runs_out_of_roots_says_so():
    def f(u, p, t):
        return -node.root(lambda x, _: x * x - u, 1.0) - 1

    with pytest.raises(node.SolverError, match=r"(?s)t = 0.6137.*root did not converge.*x \* x"):
        node.solve(node.ODEProblem(f, 1.0, (0, 2)))


CELLS, TIMES, INFLOW = 2, np.linspace(0.5, 6, 12), np.array([1.0, 0.6])


def stored(c, p):
    """Two solutes, in the water and on sites for which they compete."""
    return c + p[2] * p[:2] * c / (1 + np.sum(p[:2] * c, axis=-1, keepdims=True))


def flushing(c):
    return -CELLS * np.diff(np.concatenate([INFLOW[None], c]), axis=0)


def column(total, p, t):
    return flushing(node.root(lambda c, p: stored(c, p) - total, 0.1 * total, p))


def measured(p):
    """By SciPy, with the concentrations as the state, which needs no root."""

    def f(t, c):
        c = c.reshape(CELLS, 2)
        capacity = np.stack([stored(c + 1e-30j * e, p).imag * 1e30 for e in np.eye(2)], axis=-1)
        return np.linalg.solve(capacity, flushing(c)[..., None]).ravel()

    return solve_ivp(f, (0, 6), np.zeros(2 * CELLS), t_eval=TIMES, rtol=1e-10, atol=1e-12).y[-2:].T


def test_competitive_langmuir_sorption_gives_back_its_parameters():
    truth = np.array([0.8, 3.0, 2.0])
    data = stored(measured(truth), truth)

    def residuals(p):
        problem = node.ODEProblem(column, np.zeros((CELLS, 2)), (0, 6), p)
        return node.solve(problem, saveat=TIMES, atol=1e-8, kinks="ignore").u[:, -1] - data

    fit = node.least_squares(residuals, np.ones(3))
    np.testing.assert_allclose(fit.minimizer, truth, rtol=1e-4)


def test_a_root_in_f_leaves_a_stiff_method_its_band():
    u = lift(np.zeros((50, 2)), weak=False)
    function, theta, *_ = trace(FunctionSpec("f", column, np.ones(3), u))
    assert node.Rodas5P().for_problem(function.graph, theta, u).structure.count == 4
