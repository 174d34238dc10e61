"""Python loops over elements give small graphs that mean what the loops do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler.graph.vectorising import vectorised
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import check, type_of
from neuralode.tracing.packing import pack
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import interpret


def diffusion(u, p, t):
    n, du = len(u), np.zeros_like(u)
    for i in range(n):
        left, right = u[i - 1] if i else 1.0, u[min(i + 1, n - 1)]
        du[i] = p[0] * (left - 2 * u[i] + right) - p[1] * u[i] / (1 + u[i] ** 2)
    return du


def fluxes(u, p, t):
    flux, du = np.zeros(len(u) - 1), np.zeros(len(u))
    for i in range(len(flux)):
        flux[i] = p[i] * (u[i] - u[i + 1]) * np.exp(-0.01 * i * t)
    for i in range(len(flux)):
        du[i] -= flux[i]
        du[i + 1] += flux[i]
    return du


def lorenz96(u, p, t):
    return [(u[(i + 1) % len(u)] - u[i - 2]) * u[i - 1] - u[i] + p[0] for i in range(len(u))]


def two_species(u, p, t):
    du = np.empty_like(u)
    for i in range(0, len(u), 2):
        du[i] = p[0] + u[i] ** 2 * u[i + 1] - (p[1] + 1) * u[i] + u[i - 2]
        du[i + 1] = p[1] * u[i] - u[i] ** 2 * u[i + 1] + np.maximum(u[i - 1], 0.5)
    return du


def grid(u, p, t):
    c = u.reshape(12, -1)
    dc = -c.copy()
    for i in range(1, 11):
        for j in range(1, c.shape[1] - 1):
            dc[i, j] += p[0] * (c[i - 1, j] + c[i + 1][j] + c[i, j - 1] + c[i, j + 1] - 4 * c[i, j])
    return dc.ravel()


def columns(u, p, t):
    c, dc = u.reshape(2, -1), np.zeros((2, len(u) // 2))
    for i in range(1, c.shape[1]):
        dc[:, i] = p[:2] * (c[:, i - 1] - c[:, i]) + c[::-1, i]
    return dc.ravel()


def springs(u, p, t):
    x, force = u.reshape(-1, 3), np.zeros((len(u) // 3, 3))
    for i in range(len(x) - 1):
        d = x[i + 1] - x[i]
        pull = p[:9].reshape(3, 3) @ d / np.sqrt(np.sum(d * d)) + np.array([d[1], -d[0], 1.0])
        force[i] += pull + np.outer(d, pull).T[0]
        force[i + 1] -= pull
    return force.ravel()


def oscillators(u, p, t):
    return [p[i] + sum(np.sin(u[j] - u[i]) for j in range(20)) for i in range(len(u))]


def ragged_sums(u, p, t):
    du = np.zeros(len(u))
    for i in range(len(u)):
        for j in range(16 + i % 5):
            du[i] += (-1) ** j * p[j] * u[i - j]
            du[i] -= u[j]
    return du


def network(u, p, t):
    du = np.zeros(len(u))
    for k in range(len(u)):
        a, b, c = ((k * step + 1) % len(u) for step in (1, 7, 13))
        rate = p[k] * u[a] * u[b] if k % 3 else p[k] * u[a]
        du[a] -= rate
        du[b] -= rate
        du[c] += 2 * rate
    return du


def bumps(u, p, t):
    return sum(p[i] * np.exp(-((u[:3] - i / len(u)) ** 2)) for i in range(len(u))).sum() - u


def tables(u, p, t):
    return [np.interp(x, [0, 0.3, 0.6, 1], p[:4]) + p[(4 * x).astype(int)] for x in u]


def overwriting(u, p, t):
    u = u.copy()
    u[::2] = p[0]
    for i in range(len(u)):
        u[i] = np.where(u[i] > 0.5, u[i] * p[1], np.tanh(u[i]))
    u[3:9] = u[10:16] + u[0]
    return u


def recurrence(u, p, t):
    du = np.zeros(len(u))
    for i in range(len(u)):
        du[i] = 0.5 * du[i - 1] + p[0] * np.sin(u[i])
    return du


PARALLEL = [
    *(diffusion, fluxes, lorenz96, two_species, grid, columns, springs, oscillators, ragged_sums),
    *(network, bumps, tables, overwriting),
]


def traced(f, n, hoist, dtype=np.float64):
    rng = np.random.default_rng(n)
    args = rng.uniform(size=n).astype(dtype), rng.uniform(size=n).astype(dtype), np.float64(0.3)
    values, layout = pack(args)
    as_array = lambda *args: np.array(f(*args))  # noqa: E731
    graph, captured, _ = trace_function(as_array, layout, list(map(type_of, values)), hoist)
    return args, (graph, captured), vectorised(graph, captured)


@pytest.mark.parametrize("f", [*PARALLEL, recurrence])
@pytest.mark.parametrize(("hoist", "dtype"), [(False, np.float64), (True, np.float32)])
def test_values_and_gradients_stay_the_same(f, hoist, dtype):
    (u, p, t), old, new = traced(f, 72, hoist, dtype)
    check(new.graph)
    assert len(new.graph.ops) < len(old[0].ops)

    def applied(graph, captured, *_):
        return lambda x: Tracer(interpret(graph, [*captured, x[0].value, x[1].value, t])[0])

    (before, pull_before), (after, pull_after) = (node.vjp(applied(*x), (u, p)) for x in (old, new))
    tolerance = 1000 * np.finfo(dtype).eps
    assert after.dtype == before.dtype
    assert_allclose(after, f(u, p, t), rtol=tolerance, atol=tolerance)
    assert_allclose(pull_after(p)[0], pull_before(p)[0], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("f", PARALLEL)
def test_the_graph_does_not_grow_with_the_loop(f):
    assert len(traced(f, 180, hoist=False)[2].graph.ops) < 200
