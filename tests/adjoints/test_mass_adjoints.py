"""Continuous adjoints with mass matrices, against closed forms and differences of SciPy."""

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq

import neuralode as node
from support.marks import long

SINGULAR = np.diag([1.0, 0.0])
TIMES = np.array([0, 0.3, 0.7, 1])
WEIGHTS = np.array([0.5, 2.0])
OTHERS = long("interpolating", "quadrature")
EAGER = {"compile": False, "rtol": 1e-6, "atol": 1e-8}


def complex_step(function, x):
    return np.array([function(x + 1e-20j * step).imag / 1e-20 for step in np.eye(len(x))])


def differences(function, x, h=1e-5):
    return np.array([function(x + e) - function(x - e) for e in h * np.eye(len(x))]) / (2 * h)


def constrained(u, p, t):
    y, z = u
    return np.array([-p[0] * z, z**3 - (y * (1 + p[1] * np.sin(t))) ** 3])


def exact(p, y0, t0, t):
    y = y0 * np.exp(-p[0] * (t - t0 + p[1] * (np.cos(t0) - np.cos(t))))
    return np.stack([y, y * (1 + p[1] * np.sin(t))], axis=-1)


def dosed(x, solver=node.Rodas5P, **options):
    """In both parameters, y(0), a guess at z(0), the span, the save times, and a dose."""
    p, u0, span, scale, time, size = x[:2], x[2:4], (x[4], x[5]), x[6], x[7:8], x[8:]
    dose = node.TimedEvent(time, lambda u, p, t, size: u + size * np.array([1, 0]), size)
    problem = node.ODEProblem(constrained, u0, span, p, mass_matrix=SINGULAR)
    saves = scale * TIMES[1:]
    sol = node.solve(problem, solver, saveat=saves, events=[dose], initialize=True, **options)
    return np.sum(WEIGHTS * sol.u**2) + sol.u_final[1]


def dosed_exactly(x):
    p, y0, t0, time, t = x[:2], x[2], x[4], x[7], np.append(x[6] * TIMES[1:], x[5])
    u = exact(p, y0 + (time.real < t.real) * x[8] / exact(p, 1, t0, time)[0], t0, t)
    return np.sum(WEIGHTS * u[:-1] ** 2) + u[-1, 1]


DOSED = np.array([0.7, 0.5, 1.0, 1.3, 0.1, 1.1, 0.9, 0.5, 0.4])


@pytest.mark.parametrize("sensealg", ["gauss", *OTHERS])
def test_a_dae_with_a_dose_in_all_its_inputs(sensealg, xp):
    found = node.jit(node.grad(lambda x: dosed(x, sensealg=sensealg)))(xp.asarray(DOSED))
    np.testing.assert_allclose(node.cpu(found), complex_step(dosed_exactly, DOSED), 3e-5, 1e-9)


@pytest.mark.parametrize("solver", long(node.BDF, node.Auto, node.Rosenbrock23))
def test_the_same_with_other_methods(solver):
    found = node.grad(dosed)(DOSED, solver, sensealg="gauss", compile=False, rtol=1e-5)
    np.testing.assert_allclose(found, complex_step(dosed_exactly, DOSED), 1e-3, 1e-9)


@pytest.mark.long
def test_the_same_in_single_precision():
    found = node.grad(dosed)(DOSED.astype(np.float32), sensealg="gauss", compile=False)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, complex_step(dosed_exactly, DOSED), 3e-3, 1e-6)


@pytest.mark.long
def test_a_hessian():
    def loss(p):
        problem = node.ODEProblem(constrained, [1.0, 1], (0, 1), p, mass_matrix=SINGULAR)
        return np.sum(node.solve(problem, node.Rodas5P(), saveat=TIMES, sensealg="gauss").u ** 2)

    def gradient(p):
        return complex_step(lambda p: np.sum(exact(p, 1, 0, TIMES) ** 2), p)

    expected = differences(gradient, DOSED[:2])
    np.testing.assert_allclose(node.hessian(loss)(DOSED[:2]), expected, 1e-5, 1e-5)


@pytest.mark.long
def test_an_ensemble_that_runs_backward():
    def loss(p):
        problem = node.ODEProblem(constrained, [1.0, 1], (0, -1), p, mass_matrix=SINGULAR)
        members = node.EnsembleProblem(problem, u0=np.outer([1.0, 2, 3], [1, 1]))
        return np.sum(node.solve(members, node.Rodas5P(), saveat=-TIMES, sensealg="gauss").u)

    expected = complex_step(lambda p: 6 * np.sum(exact(p, 1, 0, -TIMES)), DOSED[:2])
    np.testing.assert_allclose(node.jit(node.grad(loss))(DOSED[:2]), expected, 3e-5)


@pytest.mark.parametrize(
    "rows", long([[1e-9, 2e-9], [3, 1]], [[1, 0], [0, 1e9]], [[0, 1e-9], [1, 0]])
)
def test_equations_and_unknowns_may_be_mixed_and_scaled(rows):
    rows, columns = np.array(rows), np.array([[1.0, 1], [-1, 2]])
    mass, v0 = rows @ SINGULAR @ columns, np.linalg.solve(columns, [1, 1])

    def loss(x):
        problem = node.ODEProblem(
            lambda v, p, t: rows @ constrained(columns @ v, p, t),
            x[2] * v0,
            (0, 1),
            x[:2],
            mass_matrix=mass,
        )
        sol = node.solve(problem, node.Rodas5P(), saveat=TIMES, sensealg="quadrature", **EAGER)
        return np.sum(WEIGHTS * (sol.u @ columns.T) ** 2)

    expected = complex_step(lambda x: np.sum(WEIGHTS * exact(x, x[2], 0, TIMES) ** 2), DOSED[:3])
    np.testing.assert_allclose(node.grad(loss)(DOSED[:3]), expected, 3e-5)


@pytest.mark.parametrize("solver", [node.Rodas5P, *long(node.BDF)])
def test_a_sparse_regular_matrix_that_is_not_symmetric(solver):
    n = 12
    mass = 1e-4 * sparse.diags([1.0, 4, -2], [-1, 0, 1], (n, n))
    stiffness = 1e-4 * sparse.diags([3.0, -4, 1], [-1, 0, 1], (n, n))
    rates, weights = np.linalg.solve(mass.toarray(), stiffness.toarray()), np.cos(np.arange(n))

    def loss(x):
        problem = node.ODEProblem(
            lambda u, k, t: k * (stiffness @ u), x[1:], (0, 1), x[0], mass_matrix=mass
        )
        sol = node.solve(problem, solver, saveat=TIMES, sensealg="interpolating", **EAGER)
        return np.sum(sol.u @ weights)

    x = np.linspace(1, 2, n + 1)
    expected = complex_step(
        lambda x: sum(weights @ expm(t * x[0] * rates) @ x[1:] for t in TIMES), x
    )
    np.testing.assert_allclose(node.grad(loss)(x), expected, 1e-4, 1e-5)


@pytest.mark.long
def test_a_sparse_singular_matrix_on_a_grid():
    """Cells exchange with a potential, which is the solution of Poisson's equation."""
    n = 8
    laplacian = sparse.diags([1.0, -2, 1.5], [-1, 0, 1], (n, n)).tocsr()
    block = sparse.diags([1.0, 3, -1], [-1, 0, 1], (n, n))
    mass = sparse.block_diag([block, sparse.csr_array((n, n))])

    def rhs(u, p, t):
        return np.stack([p[0] * u[0] * u[1] - u[0], laplacian @ u[1] - p[1] * u[0] ** 2])

    def potential(y, x):
        return np.linalg.solve(laplacian.toarray(), x[1] * y**2)

    def with_scipy(x):
        def reduced(t, y):
            return np.linalg.solve(block.toarray(), x[0] * y * potential(y, x) - y)

        rows = solve_ivp(reduced, (0, 1), x[2:], "DOP853", TIMES, rtol=1e-12, atol=1e-13).y.T
        return sum(np.sum(potential(y, x) ** 2) for y in rows)

    def loss(x):
        problem = node.ODEProblem(
            rhs, np.stack([x[2:], 0 * x[2:]]), (0, 1), x[:2], mass_matrix=mass
        )
        options = {"saveat": TIMES, "initialize": True, "sensealg": "gauss", **EAGER}
        return np.sum(node.solve(problem, node.Rodas5P(), **options).u[:, 1] ** 2)

    x = np.linspace(0.2, 0.6, n + 2)
    expected = differences(with_scipy, x)
    np.testing.assert_allclose(node.grad(loss)(x), expected, 0, 3e-5 * abs(expected).max())


def _after_a_threshold(p, rate, offset=0.0):
    """The last y + 2 z, if y' = -p[0] z, with z = p[1] y down to y = p[2], then another line."""
    rest = 1 + np.log(p[2]) / (p[0] * p[1])
    y = (p[2] + offset / rate) * np.exp(-p[0] * rate * rest) - offset / rate
    return y + 2 * (rate * y + offset)


THRESHOLDS = {
    "switch": (
        lambda y, z, p: z - np.where(y > p[2], p[1], 3.0) * y,
        lambda p: _after_a_threshold(p, 3.0),
        3e-5,
    ),
    "kink": (
        lambda y, z, p: z + 3 * np.minimum(z - p[1] * p[2], 0) - p[1] * y,
        lambda p: _after_a_threshold(p, p[1] / 4, 0.75 * p[1] * p[2]),
        2e-3,
    ),
}


@pytest.mark.parametrize("case", ["switch", *long("kink")])
def test_a_threshold_in_the_algebraic_equation(case):
    constraint, closed_form, rtol = THRESHOLDS[case]

    def loss(p):
        problem = node.ODEProblem(
            lambda u, p, t: [-p[0] * u[1], constraint(*u, p)],
            [1, p[1]],
            (0, 1),
            p,
            mass_matrix=SINGULAR,
        )
        return node.solve(problem, node.Rodas5P(), sensealg="gauss", **EAGER).u_final @ [1, 2]

    p = np.array([0.7, 1.2, 0.6])
    np.testing.assert_allclose(node.grad(loss)(p), complex_step(closed_form, p), rtol)


@pytest.mark.long
def test_a_terminal_event_on_the_algebraic_unknown():
    def loss(x):
        problem = node.ODEProblem(constrained, [1.0, 1], (0, 5), x, mass_matrix=SINGULAR)
        low = node.Event(lambda u, p, t: u[1] - p[2], terminal=True)
        sol = node.solve(problem, node.Rodas5P(), events=[low], sensealg="gauss", **EAGER)
        return sol.t_final + sol.u_final @ WEIGHTS

    def with_scipy(x):
        t = brentq(lambda t: exact(x, 1, 0, t)[1] - x[2], 0, 5, xtol=1e-14)
        return t + exact(x, 1, 0, t) @ WEIGHTS

    x = np.array([0.7, 0.5, 0.6])
    np.testing.assert_allclose(node.grad(loss)(x), differences(with_scipy, x), 3e-5)


@pytest.mark.parametrize("solver", [node.Auto, *long(node.BDF)])
def test_methods_that_choose_run_back_with_a_rosenbrock_method(solver):
    def loss(k):
        problem = node.ODEProblem(lambda u, k, t: k * (np.cos(t) - u), 0.0, (0, 1), k)
        return np.sum(node.solve(problem, solver, saveat=TIMES, sensealg="gauss", compile=False).u)

    def closed_form(k):
        waves = k * (np.cos(TIMES) - np.exp(-k * TIMES)) + np.sin(TIMES)
        return np.sum(k * waves / (1 + k * k))

    assert node.grad(loss)(5.0) == pytest.approx(complex_step(closed_form, [5.0])[0], rel=2e-4)


@pytest.mark.long
@pytest.mark.parametrize("solver", [node.Rodas5P, node.BDF])
def test_robertsons_reactions_as_a_dae(solver):
    times, rates = np.array([1e-2, 1, 1e2, 1e4]), np.array([0.04, 3e7, 1e4])

    def reactions(u, k):
        slow, fast, back = k[0] * u[0], k[1] * u[1] ** 2, k[2] * u[1] * u[2]
        return [back - slow, slow - fast - back, fast]

    def loss(x):
        problem = node.ODEProblem(
            lambda u, k, t: [*reactions(u, k)[:2], np.sum(u) - 1],
            *([1.0, 0, 0], (0, 1e4), x * rates),
            mass_matrix=np.diag([1, 1, 0]),
        )
        sol = node.solve(problem, solver, saveat=times, sensealg="gauss", rtol=1e-7, atol=1e-12)
        return np.sum(sol.u @ [0, 1e4, 1])

    def with_scipy(x):
        options = {"t_eval": times, "rtol": 1e-11, "atol": 1e-16}
        sol = solve_ivp(
            lambda t, u: reactions(u, x * rates), (0, 1e4), [1, 0, 0], "LSODA", **options
        )
        return np.sum([0, 1e4, 1] @ sol.y)

    expected = differences(with_scipy, np.ones(3), 1e-4)
    np.testing.assert_allclose(node.jit(node.grad(loss))(np.ones(3)), expected, 3e-5)


@pytest.mark.long
def test_a_plane_whose_factors_are_sparse():
    """Advection and diffusion, with algebraic equations on two edges."""
    n = 16
    line = sparse.diags([3.0, -4, 1], [-1, 0, 1], (n, n))
    operator, inside = sparse.kronsum(line, line.T).tocsr(), np.arange(n * n) % (n - 1) > 0
    mass = sparse.diags(1.0 * inside) @ (sparse.identity(n * n) - 0.02 * operator)
    u0, weights = np.sin(np.arange(n * n)), np.cos(np.arange(n * n))

    def loss(p):
        problem = node.ODEProblem(
            lambda u, p, t: p[0] * (operator @ u) + p[1], u0, (0, 1), p, mass_matrix=mass
        )
        sol = node.solve(problem, node.Rodas5P(), saveat=TIMES, initialize=True, sensealg="gauss")
        return np.sum(sol.u @ weights)

    def closed_form(p):
        a, m = p[0] * operator.toarray(), mass.toarray()
        rest, k = -np.linalg.solve(a, np.full(n * n, p[1])), np.where(inside[:, None], m, a)
        rates, start = np.linalg.solve(k, inside[:, None] * a), np.linalg.solve(k, m @ (u0 - rest))
        return sum(weights @ (rest + expm(t * rates) @ start) for t in TIMES)

    p = np.array([0.7, 0.4])
    np.testing.assert_allclose(node.jit(node.grad(loss))(p), differences(closed_form, p), 1e-4)


@pytest.mark.long
def test_the_rows_before_a_failure_keep_their_gradient():
    def loss(p):
        problem = node.ODEProblem(
            lambda u, p, t: [-p, u[1] ** 2 - u[0]], [1.0, 1], (0, 2), p, mass_matrix=SINGULAR
        )
        sol = node.solve(problem, node.Rodas5P(), saveat=[0.5, 2], throw=False, sensealg="gauss")
        return sol.u[0, 1]

    assert node.grad(loss)(1.0) == pytest.approx(-0.25 / 0.5**0.5, rel=3e-5)
