"""What float32's range spoils comes with a warning, and nothing else does."""

import warnings

import numpy as np
import pytest

import neuralode as node

SUN, FAR = 1.327e20, 7.4e12
SPEED = np.sqrt(SUN / FAR)
HBAR, ELECTRON = 1.055e-34, 9.109e-31
either_way = pytest.mark.parametrize("compile", [True, False])


def orbit(u, p, t):
    return np.concatenate([u[2:], -p * u[:2] / np.linalg.norm(u[:2]) ** 3])


def phase(u, p, t):
    return p[0] ** 2 / p[1] / p[0] * u**2


def final(f, u0, end, p, dtype, **options):
    problem = node.ODEProblem(f, np.asarray(u0, dtype), (0, end), np.asarray(p, dtype))
    return node.solve(problem, **options).u_final


@either_way
@pytest.mark.parametrize(
    ("case", "exact"),
    [
        ((orbit, [FAR, 0, 0, SPEED], np.pi * FAR / SPEED, SUN), -FAR),
        ((phase, [1.0], 0.5 * ELECTRON / HBAR, [HBAR, ELECTRON]), 2.0),
    ],
    ids=["overflow", "underflow"],
)
def test_si_units_are_right_or_warn(case, exact, compile):
    with warnings.catch_warnings(action="error"):
        assert final(*case, np.float64, compile=compile)[0] == pytest.approx(exact, rel=1e-3)
    with pytest.warns(RuntimeWarning, match="range of float32.*Use float64"):
        final(*case, np.float32, compile=compile)


def test_a_jitted_gradient_warns_too():
    def reach(p):
        def f(u, p, t):
            return np.concatenate([u[2:], -p * u[:2] / (u[0] ** 2 + u[1] ** 2) ** 1.5])

        return node.solve(node.ODEProblem(f, np.float32([FAR, 0, 0, SPEED]), (0, 1e9), p)).u_final[
            0
        ]

    with pytest.warns(RuntimeWarning, match="range of float32"):
        node.jit(node.grad(reach))(np.float32(SUN))


@pytest.mark.parametrize("pull", [lambda x: SUN / x**3 * x, lambda x: SUN * (x * x) ** -1.5 * x])
def test_the_slope_of_gravity_in_si_units_is_right_or_warns(pull):
    def speed(x):
        return node.solve(node.ODEProblem(lambda u, p, t: [0, pull(u[0])], x, (0, 1))).u_final[1]

    start, slope = np.array([1.496e11, 0]), node.jit(node.grad(speed))
    with warnings.catch_warnings(action="error"):
        assert slope(start)[0] == pytest.approx(-2 * SUN / start[0] ** 3, rel=1e-6, abs=0)
    with pytest.warns(RuntimeWarning, match="a derivative through it would be wrong"):
        slope(start.astype(np.float32))


@either_way
def test_a_nan_that_float64_would_not_give_is_explained(compile):
    def f(u, p, t):
        return u**6 / (u**6 + p**6)

    with pytest.warns(RuntimeWarning, match="range of float32"), pytest.raises(node.SolverError):
        final(f, [1e-8], 1.0, 1e-8, np.float32, compile=compile, atol=1e-14)


@either_way
def test_a_filter_that_leaves_only_rounding_is_harmless(compile):
    k, start = np.float32(2 * np.pi * np.fft.rfftfreq(64, 0.625)), 1 / np.cosh(np.r_[-20:20:64j])

    def f(u, p, t):
        return np.fft.irfft(-(k**2) * np.exp(-(k**4)) * np.fft.rfft(u))

    with warnings.catch_warnings(action="error"):
        found = final(f, start, 1.0, 0.0, np.float32, compile=compile)
    exact = np.fft.irfft(np.exp(-(k**2) * np.exp(-(k**4))) * np.fft.rfft(start))
    np.testing.assert_allclose(found, exact, atol=1e-5)


def test_the_lost_slope_of_a_closed_gate_is_harmless():
    gates = np.float32(np.linspace(0, 88, 89))
    with warnings.catch_warnings(action="error"):
        found = node.jit(lambda x: 1e6 / (1 + np.exp(x)))(gates)
    np.testing.assert_allclose(found, 1e6 / (1 + np.exp(np.arange(89))), rtol=1e-5)


@either_way
def test_saturation_beside_cancellation_is_harmless(compile):
    def f(u, p, t):
        gate, bell = 1e6 / (1 + np.exp(p * u[0])), np.exp(-((p * u[0]) ** 2))
        return [gate + bell, 1e3 * (u[1] * u[1] / u[1] - 0.1)]

    with warnings.catch_warnings(action="error"):
        found = final(f, [1.0, 0.1], 1e-3, 90.0, np.float32, compile=compile)
    np.testing.assert_allclose(found, [1.0, 0.1], rtol=1e-5)


@either_way
def test_saturation_beside_a_start_on_a_threshold_is_harmless(compile):
    def f(u, p, t):
        return np.exp(-p * u) - np.where(u > 0.1, 1.0, 0.0)

    with warnings.catch_warnings(action="error"):
        found = final(f, np.full(64, 0.1), 1.0, 2e3, np.float32, compile=compile)
    np.testing.assert_allclose(found, 0.1, rtol=1e-5)
