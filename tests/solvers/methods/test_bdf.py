"""BDF against published values, closed forms, SciPy and Rodas5P."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import j0

import neuralode as node
from neuralode.solvers.stiff.iteration_matrix import IterationMatrix
from support.backends import compile_with_nvrtc, cuda_source, run, traced
from support.emulating import as_kernels
from support.marks import long

RATES = np.array([0.04, 1e4, 3e7])
AUTOS = [node.Auto(), node.Auto(stiff=node.BDF())]
CHECKPOINTED = node.DiscreteAdjoint(checkpoints=5)
each_solver = pytest.mark.parametrize("solver", [node.BDF(), *long(*AUTOS)], ids=repr)


def robertson(u, k, t):
    a, b, c = u[:3]
    da, dc = k[1] * b * c - k[0] * a, k[2] * b**2
    return [da, -da - dc, dc, c][: len(u)]


def van_der_pol(u, mu, t):
    return [u[1], mu * (1 - u[0] ** 2) * u[1] - u[0]]


def relaxing(u, p, t):
    return -p * (u - np.cos(t))


@each_solver
def test_robertsons_error_follows_the_tolerance(solver, xp):
    problem = node.ODEProblem(robertson, xp.array([1.0, 0, 0]), (0, 1e11), RATES)
    expected = [2.083340149701255e-8, 8.333360770334713e-14, 0.9999999791665050]
    for rtol in (1e-3, 1e-6, 1e-9):
        solution = node.solve(problem, solver, saveat=[1e11], rtol=rtol, atol=1e-20)
        np.testing.assert_allclose(node.cpu(solution.u[0]), expected, rtol=30 * rtol)
    assert solution.stats.naccept < 3500  # as only order 5 can


@pytest.mark.long
@each_solver
def test_van_der_pol(solver, xp):
    problem = node.ODEProblem(van_der_pol, xp.array([2.0, 0]), (0, 2000), 1000.0)
    solution = node.solve(problem, solver, saveat=[2000], rtol=1e-9, atol=1e-12)
    expected = [1.706167732170469, -8.928097010248125e-4]
    np.testing.assert_allclose(node.cpu(solution.u[0]), expected, rtol=1e-7)
    assert solution.stats.naccept < 6000


@each_solver
@pytest.mark.parametrize("sensealg", ["discrete", *long(CHECKPOINTED, "gauss", "forward")], ids=str)
def test_the_integral_of_robertson_and_its_gradient(solver, sensealg, xp):
    def integral(k):
        problem = node.ODEProblem(robertson, np.array([1.0, 0, 0, 0]), (0, 4e7), k)
        return node.solve(problem, solver, rtol=1e-7, atol=1e-13, sensealg=sensealg).u_final[3]

    value, gradient = node.cpu(node.jit(node.value_and_grad(integral))(xp.asarray(RATES)))
    assert value == pytest.approx(3.9983e7, rel=2e-4)
    np.testing.assert_allclose(gradient, [7.6842e5, -3.0691, 5.1145e-4], rtol=2e-4)


@pytest.mark.long
def test_replayed_steps_stay_on_a_fast_transition():
    """It lasts a millionth of the period, so a replay that was within the tolerance would miss."""

    def final(mu, solver, sensealg):
        problem = node.ODEProblem(van_der_pol, [2.0, 0], (0, 2000), mu)
        return node.solve(problem, solver, rtol=1e-10, atol=1e-12, sensealg=sensealg).u_final[0]

    expected = node.grad(final)(1000.0, node.Rodas5P(), None)
    assert node.grad(final)(1000.0, node.BDF(), CHECKPOINTED) == pytest.approx(expected, rel=0.02)


def test_factors_serve_many_steps_and_evaluations_are_counted(monkeypatch):
    renewals, calls, renew = [], [], IterationMatrix._renew
    monkeypatch.setattr(IterationMatrix, "_renew", lambda *args: renewals.append(renew(*args)))
    problem = node.ODEProblem(lambda u, p, t: calls.append(t) or relaxing(u, p, t), 1, (0, 4), 1e6)
    times = np.linspace(0, 4, 41)
    solution = node.solve(problem, node.BDF(), saveat=times, rtol=1e-5, compile=False)
    np.testing.assert_allclose(solution.u, np.cos(times), atol=2e-5)
    assert len(renewals) < solution.stats.naccept / 3
    assert solution.stats.nf == len(calls) - len(renewals) - 1  # one call checks the result's shape


def test_old_factors_do_not_freeze_a_component_that_has_ceased_to_be_stiff():
    """They shrink its corrections to nothing, while the other component converges as usual."""

    def rhs(u, p, t):
        is_free = 1 / (1 + np.exp(-400 * (t - 1)))
        return [-1e12 * (1 - is_free) ** 4 * (u[0] - 1) - is_free, np.cos(t) * u[1]]

    found = node.solve(node.ODEProblem(rhs, [1.0, 1.0], (0, 1.2)), node.BDF(), rtol=1e-4)
    # SciPy's implicit methods fall into this trap, so it starts where an explicit one can.
    expected = solve_ivp(lambda t, u: rhs(u, 0, t), (1.007, 1.2), [1, 1], rtol=1e-8, atol=1e-10)
    assert found.u_final[0] == pytest.approx(expected.y[0, -1], rel=1e-3)


@pytest.mark.parametrize("compile", [False, *long(True)])
def test_the_steps_of_a_state_at_rest_are_held_for_its_derivative(compile):
    def final(u0):
        problem = node.ODEProblem(lambda u, p, t: -2 * u, u0, (0, 1))
        return node.solve(problem, node.BDF(), rtol=1e-5, compile=compile).u_final

    assert node.grad(final)(0.0) == pytest.approx(np.exp(-2), rel=2e-3)


@pytest.mark.long
@each_solver
def test_a_hessian(solver):
    def final(x):  # the first element is u0 / (1 + p u0 t)
        def rhs(u, p, t):
            return [-p * u[0] ** 2, 1e5 * (u[0] - u[1])]

        problem = node.ODEProblem(rhs, x[0] * np.ones(2), (0, 1), x[1])
        return node.solve(problem, solver, rtol=1e-9, atol=1e-12).u_final[0]

    a, p = 2.0, 30.0
    expected = np.array([[-2 * p, -2 * a], [-2 * a, 2 * a**3]]) / (1 + p * a) ** 3
    np.testing.assert_allclose(node.hessian(final)(np.array([a, p])), expected, rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sensealg", "compile"),
    [("discrete", False), ("discrete", True), ("forward", True), (CHECKPOINTED, True)],
    ids=str,
)
def test_a_dae_with_a_dose(sensealg, compile):
    """u' = -k v with v = u², so that 1 / u grows at the rate k."""

    def loss(x):
        problem = node.ODEProblem(
            lambda u, k, t: [-k * u[1], u[1] - u[0] ** 2],
            np.stack([x[0], x[0] ** 2]), (0, 1), x[1], mass_matrix=np.diag([1, 0]),
        )  # fmt: skip
        dose = node.TimedEvent([0.5], lambda u, k, t: 2 * u)
        options = {"rtol": 1e-4, "sensealg": sensealg, "compile": compile}
        return np.sum(node.solve(problem, node.BDF(), saveat=[0.3, 1], events=dose, **options).u)

    def expected(x):
        u = 1 / np.array([1 / x[0] + 0.3 * x[1], 0.5 / x[0] + 0.75 * x[1]])
        return np.sum(u + u**2)

    x = np.array([1.2, 0.4])
    value, gradient = node.value_and_grad(loss)(x)
    assert value == pytest.approx(expected(x), rel=1e-3)
    slopes = [expected(x + 1e-20j * d).imag / 1e-20 for d in np.eye(2)]
    np.testing.assert_allclose(gradient, slopes, rtol=2e-3)


@pytest.mark.long
@each_solver
def test_a_grids_gradient_is_rodas5ps(solver, xp):
    def loss(p, solver):
        def rhs(u, p, t):
            diffusion = 144 * (sum(np.roll(u, s, a) for s in (1, -1) for a in (1, 2)) - 4 * u)
            made = u[0] ** 2 * u[1] - p[0] * u[0]
            return diffusion * p[1] + np.stack([1 + made - u[0], -made])

        u0 = 1 + np.random.default_rng(0).random((2, 12, 12))
        problem = node.ODEProblem(rhs, u0, (0, 2), p)
        return np.sum(node.solve(problem, solver, saveat=[0.01, 0.5, 2], rtol=1e-8).u ** 2)

    p = xp.array([3.4, 1.0])
    found, expected = (node.cpu(node.grad(loss)(p, x)) for x in (solver, node.Rodas5P()))
    np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.long
def test_members_in_single_precision_step_and_fail_alone(xp):
    starts = np.float32([0.1, 0.5, 2, -1e6, -1, np.nan, 0, 0.3, 0.2])

    def total(p, u0):
        problem = node.ODEProblem(lambda u, p, t: p * u**2, np.float32(0), (0, 1), p)
        solution = node.solve(node.EnsembleProblem(problem, u0=u0), node.BDF(), throw=False)
        return np.sum(np.where(solution.success, solution.u_final, 0)), solution.u_final

    gradient, finals = node.cpu(node.grad(total, has_aux=True)(np.float32(1), xp.asarray(starts)))
    expected = np.where(starts < 1, starts / (1 - starts), np.nan)
    np.testing.assert_allclose(finals, expected, rtol=2e-3)
    assert gradient == pytest.approx(np.nansum(expected**2), rel=5e-3)


def slope_of_relaxing(solver):
    problem = node.ODEProblem(relaxing, np.zeros(5), (0, 2))
    return node.grad(lambda p: np.mean(node.solve(problem, solver, p=p, rtol=1e-7).u_final))


@pytest.mark.long
@pytest.mark.parametrize("solver", [node.BDF(), AUTOS[1]], ids=repr)
def test_a_gradient_as_one_cuda_kernel_and_as_many(solver):
    p, exact = np.float64(1000), -np.sin(2) / 1000**2 + 2 * np.cos(2) / 1000**3
    built, log = compile_with_nvrtc(cuda_source(traced(slope_of_relaxing(solver), [p])[1]))
    assert built, log
    assert run("emulator", slope_of_relaxing(solver), [p]) == pytest.approx(exact, rel=1e-3)
    with as_kernels():
        assert node.jit(slope_of_relaxing(solver))(p) == pytest.approx(exact, rel=1e-3)


@pytest.mark.long
def test_a_function_that_cannot_be_traced():
    def rhs(u, p, t):
        return -1e3 * (u - j0(t)) + j0(u)

    found = node.solve(node.ODEProblem(rhs, [2.0], (0, 1)), node.BDF(), compile=False).u_final
    expected = solve_ivp(lambda t, u: rhs(u, None, t), (0, 1), [2.0], "Radau", rtol=1e-10).y[:, -1]
    np.testing.assert_allclose(found, expected, rtol=2e-6)


@pytest.mark.parametrize("solver", [node.BDF(), node.Auto()], ids=repr)
def test_what_has_no_meaning_is_refused(solver):
    problem = node.ODEProblem(relaxing, 0, (0, 2), 50)
    with pytest.raises(ValueError, match="cannot take fixed steps"):
        node.solve(problem, solver, dt=0.1, adaptive=False)
    with pytest.raises(ValueError, match="unstable"):
        node.solve(problem, solver, sensealg="backsolve")


def test_the_reverse_pass_is_stable_when_components_differ_in_scale():
    def end(p):
        problem = node.ODEProblem(
            lambda u, p, t: [u[1], p[0] * (p[1] - u[0]) - u[1]],
            *(np.stack([0.0, p[0] * p[1]]), (0, 3), p),
            mass_matrix=np.diag([1, 0]),
        )
        return node.solve(problem, node.BDF()).u_final[0]

    gradient = node.jit(node.grad(end))
    found = [gradient(np.array([k, 1.0]))[1] for k in np.logspace(1, 7, 61)]
    assert found == pytest.approx(np.ones(61), rel=1e-4)
