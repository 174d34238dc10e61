"""Methods that the library does not ship, with a state or a step controller of their own."""

from typing import NamedTuple

import numpy as np
import pytest

import neuralode as node
from neuralode.solvers.integrate.step_control import PIController
from neuralode.solvers.interface import FSALSolver, Proposal, Solver, Step

both_modes = pytest.mark.parametrize("compile", [True, False])
EXACT = ["discrete", node.DiscreteAdjoint(checkpoints=2), "forward"]  # the steps' own derivative
DECAY = node.ODEProblem(lambda u, k, t: -k * u, 1.0, (0, 1))


class History(NamedTuple):
    slope: object
    bending: object  # the change of the slope over the last step, divided by its length
    steps: object  # an integer, which has no derivative


class AB2(Solver):
    """Adams and Bashforth's two-step method, which starts with one of Euler's."""

    order, error_order, degree, evaluations, stability = 2, 2, 2, 1, 1.0

    def init(self, f, u, slope, t):
        return History(slope, np.zeros_like(slope), np.int32(0))

    def step(self, f, u, state, t, h):
        stages = [h * state.slope, h * h / 2 * state.bending]
        u1 = u + stages[0] + stages[1]
        slope = f(u1, t + h)
        bending = (slope - state.slope) / h
        error = h * h / 2 * (bending - state.bending)
        return Step(u1, History(slope, bending, state.steps + 1), error, stages)

    def dense(self, f, u, step, t, h):
        return list(step.stages)


class Unforgetting(AB2):
    """Its past outlives a jump, as that of a delay must."""

    def restart(self, f, u, slope, t, state):
        return state._replace(slope=slope)


def ab2_on_decay(k, u0, h, count):
    """The solution of the recurrence, from the roots of its characteristic polynomial."""
    z = -k * h
    a, b = ((1 + 1.5 * z + s * np.sqrt((1 + 1.5 * z) ** 2 - 2 * z)) / 2 for s in (1, -1))
    return u0 * ((1 + z - b) * a**count - (1 + z - a) * b**count) / (a - b)


def complex_step(f, x):
    return [f(x + 1e-20j * d).imag / 1e-20 for d in np.eye(len(x))]


@both_modes
@pytest.mark.parametrize("sensealg", EXACT, ids=str)
def test_a_multistep_method_and_its_gradient_follow_the_recurrence(sensealg, compile):
    def loss(x):
        options = {"dt": 0.125, "adaptive": False, "sensealg": sensealg, "compile": compile}
        return np.sum(node.solve(DECAY, AB2(), p=x[0], u0=x[1], saveat=[0.5, 1], **options).u)

    def expected(x):
        return ab2_on_decay(*x, 0.125, 4) + ab2_on_decay(*x, 0.125, 8)

    x = np.array([1.3, 0.7])
    value, gradient = node.value_and_grad(loss)(x)
    assert value == pytest.approx(expected(x), rel=1e-13)
    np.testing.assert_allclose(gradient, complex_step(expected, x), rtol=1e-12)


@both_modes
@pytest.mark.parametrize("sensealg", EXACT, ids=str)
@pytest.mark.parametrize("method", [AB2(), Unforgetting()], ids=repr)
def test_a_firing_restarts_the_method(method, sensealg, compile):
    h = 0.125

    def final(x):
        dose = node.TimedEvent([0.5], lambda u, p, t: u + 1)
        options = {"dt": h, "adaptive": False, "sensealg": sensealg, "compile": compile}
        return node.solve(DECAY, method, p=x[0], u0=x[1], events=dose, **options).u_final

    def expected(x):
        k, (before, at_dose) = x[0], ab2_on_decay(*x, h, np.array([3, 4]))
        u = ab2_on_decay(k, at_dose + 1, h, 4)
        if type(method) is AB2:
            return u
        # The old bending disturbs the first step, and the recurrence carries that on.
        disturbance = -k * h / 2 * (at_dose - before)
        recurrence = np.array([[1 - 1.5 * k * h, 0.5 * k * h], [1, 0]])
        return u + disturbance * np.linalg.matrix_power(recurrence, 3)[0, 0]

    x = np.array([1.3, 0.7])
    value, gradient = node.value_and_grad(final)(x)
    assert value == pytest.approx(expected(x), rel=1e-13)
    np.testing.assert_allclose(gradient, complex_step(expected, x), rtol=1e-12)


@pytest.mark.parametrize(
    ("sensealg", "compile"),
    [(x, True) for x in [*EXACT, "gauss", "interpolating", "quadrature"]]
    + [("discrete", False), ("gauss", False)],
    ids=str,
)
def test_an_adaptive_multistep_method_differentiates_the_time_of_an_event(sensealg, compile):
    """Refilled on falling to a half, at t = log(2) / k, it ends at 2 exp(-k)."""
    refill, rtol = node.Event(lambda u, p, t: u - 0.5, lambda u, p, t: 2 * u), 1e-5

    def final(k):
        options = {"rtol": rtol, "events": refill, "sensealg": sensealg, "compile": compile}
        return node.solve(DECAY, AB2(), p=k, **options).u_final

    found = node.value_and_grad(final)(1.0)
    np.testing.assert_allclose(found, [2 / np.e, -2 / np.e], rtol=200 * rtol)


def test_the_steps_of_a_multistep_method_at_rest_are_held_for_the_derivative():
    def final(u0):
        return node.solve(DECAY, AB2(), p=2.0, u0=u0, rtol=1e-7).u_final

    assert node.grad(final)(0.0) == pytest.approx(np.exp(-2), rel=1e-3)


def test_a_multistep_method_has_second_derivatives():
    def final(k):
        return node.solve(DECAY, AB2(), p=k, rtol=1e-8, tstops=[0.3]).u_final

    assert node.hessian(final)(2.0) == pytest.approx(np.exp(-2), rel=1e-4)


def test_each_member_of_an_ensemble_has_its_own_state(xp):
    rates = np.linspace(0.5, 2, 11, dtype=np.float32)
    ensemble = node.EnsembleProblem(DECAY.remake(u0=np.float32(1)), p=xp.asarray(rates))
    found = node.cpu(node.solve(ensemble, AB2(), dt=0.125, adaptive=False).u_final)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, ab2_on_decay(rates.astype(float), 1, 0.125, 8), rtol=1e-5)


def test_the_evaluations_of_restarts_are_counted():
    calls = []
    problem = DECAY.remake(f=lambda u, k, t: calls.append(t) or -u)
    solution = node.solve(problem, AB2(), rtol=1e-3, tstops=[0.4], compile=False)
    assert solution.stats.nreject > 0
    assert solution.stats.nf == len(calls) - 1  # one more call checks the result's shape


def test_backsolve_refuses_a_multistep_method():
    with pytest.raises(ValueError, match=r"history that AB2\(\) keeps"):
        node.solve(DECAY, AB2(), p=1.0, sensealg="backsolve")


class TenthController:
    """Each step may change `u` by a tenth, as a CFL condition limits one. It counts attempts."""

    def first_step(self, f, u, slope, t, span, within):
        return 0.1 * abs(u / f(u, t))

    def init(self, dt):
        return np.int32(0)

    def level(self, within, u, step):
        return np.log(abs(step.u / u - 1) / 0.1001)

    def propose(self, last, step, h, level, cut_short):
        retry = h / (last.memory + 2)
        return Proposal(
            np.where(level <= 0, 0.1 * abs(step.u / step.state), retry), last.memory + 1
        )


class LimitedEuler(FSALSolver):
    """It has no error estimate."""

    order, degree, evaluations, controller = 1, 1, 1, TenthController()

    def step(self, f, u, state, t, h):
        return Step(u + h * state, f(u + h * state, t + h))

    def dense(self, f, u, step, t, h):
        return [step.u - u]


@both_modes
def test_a_method_chooses_its_own_steps(compile):
    """For u' = -u², step n starts at 0.9ⁿ and so has the length 0.1 / 0.9ⁿ."""
    problem = node.ODEProblem(lambda u, p, t: -u * u, 1.0, (0, 1))
    solution = node.solve(problem, LimitedEuler(), compile=compile)
    n = np.arange(8)
    np.testing.assert_allclose(solution.t, [*(0.9 * (0.9**-n - 1)), 1], rtol=1e-13)
    np.testing.assert_allclose(solution.u[:-1], 0.9**n, rtol=1e-13)


@both_modes
def test_a_controller_rejects_steps_and_has_a_memory(compile):
    solution = node.solve(DECAY, LimitedEuler(), p=1.0, dt=0.96, compile=compile)
    assert solution.stats.nreject == 3
    assert solution.t[1] == pytest.approx(0.96 / (2 * 3 * 4))


@both_modes
@pytest.mark.parametrize("sensealg", EXACT, ids=str)
def test_the_gradient_is_that_of_the_steps_that_a_controller_chose(sensealg, compile):
    def final(k):
        return node.solve(DECAY, LimitedEuler(), p=k, sensealg=sensealg, compile=compile).u_final

    k, steps = 1.25, np.array([*[0.08] * 12, 0.04])
    value, slope = node.value_and_grad(final)(k)
    assert value == pytest.approx(np.prod(1 - k * steps), rel=1e-12)
    assert slope == pytest.approx(-value * np.sum(steps / (1 - k * steps)), rel=1e-12)


def test_a_continuous_adjoint_without_an_estimate_retraces_the_steps():
    def final(u0):
        return node.solve(DECAY, LimitedEuler(), p=1.25, u0=u0, sensealg="gauss").u_final

    assert node.grad(final)(1.0) == pytest.approx(0.9**12 * 0.95, rel=1e-12)


class PowersOfTwo(PIController):
    def propose(self, *args):
        dt, memory = super().propose(*args)
        return Proposal(2 ** np.floor(np.log2(dt)), memory)


class DyadicTsit5(node.Tsit5):
    controller = PowersOfTwo(order=5, error_order=4)


@both_modes
@pytest.mark.parametrize("sensealg", ["discrete", "gauss"])
def test_a_shipped_method_takes_another_controller(sensealg, compile):
    def solved(k):
        return node.solve(DECAY, DyadicTsit5(), p=k, dt=2**-5, sensealg=sensealg, compile=compile)

    powers = np.log2(np.diff(solved(3.0).t)[:-1])
    assert len(powers) > 3 and (powers == np.rint(powers)).all()
    assert node.grad(lambda k: solved(k).u_final)(3.0) == pytest.approx(-np.exp(-3), rel=1e-5)


class Weighted(FSALSolver):
    order, degree, evaluations = 1, 1, 2

    def __init__(self, weights):
        self.weights = weights

    def step(self, f, u, state, t, h):
        change = h * f(u + self.weights[1000] * h * state, t)
        return Step(u + change, f(u + change, t + h), None, [change])

    def dense(self, f, u, step, t, h):
        return step.stages


def test_methods_that_differ_in_an_attribute_are_compiled_apart():
    problem = node.ODEProblem(lambda u, p, t: -u, 1.0, (0, 1))
    for weight in (0.0, 0.5, 0.5 + 1e-10):
        method = Weighted(weight * (np.arange(2000) == 1000))
        found = node.solve(problem, method, dt=0.25, compile=True).u_final
        assert found == pytest.approx((0.75 + weight / 16) ** 4, rel=1e-13)
