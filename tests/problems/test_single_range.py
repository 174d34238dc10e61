"""A finite result that float32's range has spoilt comes with a warning, and no other does."""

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
    return (p[0] * u) ** 2 / p[1] / p[0]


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
