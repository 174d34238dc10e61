"""Mass matrices and DAEs with known solutions."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm

import neuralode as node

SINGULAR = np.diag([1.0, 0.0])
TIMES = np.array([0, 1e-3, 0.3, 1, 2])


def constrained(u, p, t):
    y, z = u
    return np.array([-p * z, z**3 - (y * (1 + 0.5 * np.sin(t))) ** 3])


def exact(p, y0=1.0, t=TIMES):
    y = y0 * np.exp(-p * (t + 0.5 * (1 - np.cos(t))))
    return np.stack([y, y * (1 + 0.5 * np.sin(t))], axis=-1)


def solve(p=0.7, u0=(1.0, 1.0), solver=node.Rodas5P, saveat=TIMES, **options):
    problem = node.ODEProblem(constrained, u0, (0, 2), p, mass_matrix=SINGULAR)
    return node.solve(problem, solver, saveat=saveat, **options)


def complex_step(function, x):
    return np.array([function(x + 1e-20j * step).imag / 1e-20 for step in np.eye(len(x))])


@pytest.mark.parametrize("solver", [node.Rodas5P, node.Rosenbrock23])
def test_a_dae(solver, xp):
    np.testing.assert_allclose(node.cpu(solve(u0=xp.ones(2), solver=solver).u), exact(0.7), 5e-6)


@pytest.mark.parametrize("sensealg", ["discrete", "forward"])
def test_gradients_keep_to_the_algebraic_equations(sensealg, xp):
    """In p, y(0), z(0) and a save time. z(0) is no freedom, so its derivative is zero."""

    def loss(x):
        return np.sum(solve(x[0], x[1:3], saveat=x[3] * TIMES, sensealg=sensealg).u ** 2)

    x = np.array([0.7, 1, 1, 0.9])
    expected = complex_step(lambda x: np.sum(exact(x[0], x[1], x[3] * TIMES) ** 2), x)
    np.testing.assert_allclose(node.cpu(node.grad(loss)(xp.asarray(x))), expected, 2e-5, 1e-9)


def test_a_dose_moves_the_algebraic_unknown_too(xp):
    def loss(x):
        dose = node.TimedEvent(x[1:2], lambda u, p, t, size: u + size * np.array([1, 0]), x[2:])
        return np.sum(solve(x[0], events=[dose]).u ** 2)

    def expected(x):
        p, time, size = x
        y0 = 1 + (time.real < TIMES) * size / exact(p, t=time)[0]
        return np.sum(exact(p, y0) ** 2)

    x = np.array([0.7, 0.99, 3.0])
    value, gradient = node.cpu(node.value_and_grad(loss)(xp.asarray(x)))
    assert value == pytest.approx(expected(x), rel=1e-5)
    np.testing.assert_allclose(gradient, complex_step(expected, x), rtol=5e-5)


def test_an_unseen_jump_in_a_constraint_raises_unless_an_event_restores_it():
    def rhs(u, p, t):
        return [u[1], u[1] - (node.stop_gradient(t) > 1)]

    problem = node.ODEProblem(rhs, [0.0, 0], (0, 3), mass_matrix=SINGULAR)
    with pytest.raises(node.SolverError, match="algebraic equations"):
        node.solve(problem, node.Rodas5P(), tstops=[1], compile=False)
    restore = node.TimedEvent([1], lambda u, p, t: u)
    solution = node.solve(problem, node.Rodas5P(), events=[restore], compile=False)
    np.testing.assert_allclose(solution.u_final, [2, 1], rtol=1e-9)


def test_algebraic_equations_need_not_be_rows_of_zeros():
    rows, columns = np.array([[1e-9, 2e-9], [3, 1]]), np.array([[1.0, 1], [-1, 2]])

    def rhs(v, p, t):
        return rows @ constrained(columns @ v, p, t)

    def states(v0):
        problem = node.ODEProblem(rhs, v0, (0, 2), 0.7, mass_matrix=rows @ SINGULAR @ columns)
        return node.solve(problem, node.Rodas5P(), saveat=TIMES).u @ columns.T

    np.testing.assert_allclose(states(np.linalg.solve(columns, [1, 1])), exact(0.7), rtol=1e-5)
    with pytest.raises(node.SolverError, match="algebraic equations"):
        states(np.linalg.solve(columns, [1, 1.01]))


def test_finite_elements_have_a_sparse_mass_matrix(xp):
    n = 30
    mass = sparse.diags([1.0, 4, 1], [-1, 0, 1], (n, n)) / 6
    stiffness = sparse.diags([1.0, -2, 1], [-1, 0, 1], (n, n)) * n**2
    u0 = np.random.default_rng(0).uniform(size=n)

    def middle(end, u0):
        problem = node.ODEProblem(lambda u, p, t: stiffness @ u, u0, (0, end), mass_matrix=mass)
        return node.solve(problem, node.Rodas5P()).u_final[n // 2]

    rates = np.linalg.solve(mass.toarray(), stiffness.toarray())
    u = expm(0.1 * rates) @ u0
    found = node.cpu(node.value_and_grad(middle)(0.1, xp.asarray(u0)))
    np.testing.assert_allclose(found, [u[n // 2], (rates @ u)[n // 2]], rtol=1e-5)


def test_an_inconsistent_start_is_an_error_beyond_the_tolerance():
    assert solve(u0=np.array([1, 1 + 9e-7])).success
    with pytest.raises(node.SolverError, match="algebraic equations"):
        solve(u0=np.array([1, 1 + 1e-5]))


def test_a_higher_index_is_an_error():
    problem = node.ODEProblem(
        lambda u, p, t: [u[1], u[0] - t], [0, 1], (0, 1), mass_matrix=SINGULAR
    )
    with pytest.raises(node.SolverError, match="index"):
        node.solve(problem, node.Rodas5P(), compile=False)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [([1.0, 0], r"shape \(2, 2\)"), (1j * SINGULAR, "real"), (np.nan * SINGULAR, "NaN")],
)
def test_a_bad_mass_matrix_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        node.solve(
            node.ODEProblem(constrained, [1, 1], (0, 1), 1, mass_matrix=matrix), node.Rodas5P
        )


def test_a_mass_matrix_has_no_derivative():
    def final(m):
        problem = node.ODEProblem(constrained, [1, 1], (0, 1), 1, mass_matrix=m * SINGULAR)
        return node.solve(problem, node.Rodas5P()).u_final[0]

    with pytest.raises(node.TraceError, match="must be constant"):
        node.grad(final)(1.0)
