"""Python loops over elements give small graphs that mean what the loops do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import fixed_quad

import neuralode as node
from neuralode.compiler.graph.vectorising import vectorised
from neuralode.linalg.coloured import BandedStructure
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import check, type_of
from neuralode.tracing.packing import pack
from neuralode.tracing.tracer import Tracer, lift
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
    return [p[i] + sum(np.sin(u[j] - u[i]) for j in range(16)) for i in range(16)]


def ragged_sums(u, p, t):
    du = np.zeros(len(u))
    for i in range(16):
        for j in range(8 + i % 5):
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


def shading(u, p, t):
    du, depth = np.zeros(len(u)), 0.0
    for i in range(len(u)):
        depth += 0.1 * u[i]
        du[i] = p[0] * np.exp(-depth) * u[i] + (depth - p[1])
    return du


def marching(u, p, t):
    """Two running sums, each of which feeds the other."""
    du, x, v = np.zeros(len(u)), 0.0, p[0]
    for i in range(len(u)):
        v -= 0.01 * x * u[i]
        x += 0.01 * v
        du[i] = x
    return du


def recurrence(u, p, t):
    du = np.zeros(len(u))
    for i in range(len(u)):
        du[i] = 0.5 * du[i - 1] + p[0] * np.sin(u[i])
    return du


PARALLEL = [
    *(diffusion, fluxes, lorenz96, two_species, grid, columns, springs, oscillators, ragged_sums),
    *(network, bumps, tables, overwriting, shading),
]


def traced(f, n, hoist, dtype=np.float64):
    rng = np.random.default_rng(n)
    args = rng.uniform(size=n).astype(dtype), rng.uniform(size=n).astype(dtype), np.float64(0.3)
    values, layout = pack(args)
    types = list(map(type_of, values))
    graph, captured, _ = trace_function(lambda *x: np.array(f(*x)), layout, types, hoist)
    return args, vectorised(graph, captured)


@pytest.mark.parametrize("f", [*PARALLEL, marching, recurrence])
def test_a_loop_keeps_its_values_and_its_gradient(f):
    (u, p, t), (graph, captured, _) = traced(f, 72, hoist=False)
    check(graph)
    assert len(graph.ops) < 300 or f not in PARALLEL

    def new(u, p):
        return Tracer(interpret(graph, [*captured, u.value, p.value, t])[0])

    def along(h):
        return np.array(f(u + h * du, p + h * dp, t))

    value, pull = node.vjp(new, u, p)
    assert_allclose(value, f(u, p, t), atol=1e-13)
    du, dp, seed = np.random.default_rng(0).normal(size=(3, 72))
    seed = seed[: len(value)]
    u_bar, p_bar = pull(seed)
    slope = seed @ (along(1e-7) - along(-1e-7)) / 2e-7
    assert u_bar @ du + p_bar @ dp == pytest.approx(slope, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("f", [diffusion, two_species, tables])
def test_numbers_that_are_inputs_and_single_precision(f):
    (u, p, t), (graph, captured, _) = traced(f, 40, hoist=True, dtype=np.float32)
    (value,) = interpret(graph, [*captured, u, p, t])
    assert len(graph.ops) < 150 and value.dtype == np.float32
    assert_allclose(value, f(u, p, t), atol=1e-6)


def test_other_numbers_give_the_same_graph():
    def graph(a, b):
        return traced(lambda u, p, t: [a * x + b * x * x - 1.0 for x in u], 40, hoist=True)[1].graph

    assert graph(1.0, 0.5) == graph(2.0, 3.0)


def test_a_stiff_solve_finds_the_band_of_a_loop():
    problem = node.ODEProblem(diffusion, np.linspace(0, 1, 60), (0, 1), np.array([1e3, 1.0]))
    spec = FunctionSpec("f", diffusion, problem.p, lift(problem.u0, weak=False))
    function, theta, *_ = trace(spec)
    structure = node.Rodas5P().for_problem(function.graph, theta, spec.u).structure
    assert isinstance(structure, BandedStructure) and structure.count == 3


def test_many_leaves_and_switches_in_a_compiled_solve(xp):
    """Each of 40 tanks is fed until a time of its own, and a recurrence reads 40 more leaves."""

    def f(u, p, t):
        du, rate = np.zeros(40), 0.0
        for c in p["terms"]:
            rate = rate * np.cos(t) + c
        for i in range(40):
            du[i] += np.where(t < p["ends"][i], 1.0, 0.0)
            du[i] -= rate * u[i]
        return du

    def loss(p):
        problem = node.ODEProblem(f, xp.zeros(40), (0, 1), p)
        return np.sum(node.solve(problem, rtol=1e-9, atol=1e-9).u_final)

    def exact(x):
        rate = np.poly1d(x[40:])
        decay = lambda t: np.exp(-fixed_quad(lambda s: rate(np.cos(s)), t, 1, n=20)[0])  # noqa: E731
        return sum(fixed_quad(np.vectorize(decay), 0, end, n=12)[0] for end in x[:40])

    x = np.r_[np.linspace(0.1, 0.9, 40), np.full(40, 0.03)]
    value, found = node.cpu(
        node.value_and_grad(loss)({"ends": list(x[:40]), "terms": list(x[40:])})
    )
    step = 1e-6 * np.random.default_rng(0).normal(size=80)
    assert value == pytest.approx(exact(x), rel=1e-7)
    change = (exact(x + step) - exact(x - step)) / 2
    assert np.r_[found["ends"], found["terms"]] @ step == pytest.approx(change, rel=1e-5)
