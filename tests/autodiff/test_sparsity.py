"""Patterns found from graphs, against the nonzeros of finite-difference Jacobians."""

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp
from staging import trace as stage

import neuralode as node
from neuralode.autodiff.sparsity import colour_columns, jacobian_pattern
from neuralode.compiler.graph.passes import simplify
from neuralode.linalg.coloured import BandedStructure
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.solvers.integrate.jacobian import jacobian
from neuralode.solvers.interface import VectorField
from neuralode.tracing import trees
from neuralode.tracing.packing import export, unpack
from neuralode.tracing.primitives.control import call
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import interpret
from support.fuzzing import make_case
from support.marks import long

N = 24
RNG = np.random.default_rng(0)
GRID = node.pde.Grid1D(1.0, N)
NET = node.MLP([1, 5, 1])
WEIGHTS = NET.init(0)
LAYER = node.Conv2d(2, 2, 3)
KERNEL = LAYER.init(0)
SHUFFLE = RNG.permutation(N)
SCATTERED = sparse.random(N, N, 0.12, "csr", random_state=1)
SKEWED = sparse.csr_array(np.eye(N) + (np.arange(N) == 3)[:, None])
LAPLACIAN = np.eye(N, k=1) + np.eye(N, k=-1) - 2 * np.eye(N)


def assigned(u):
    du = np.sum(u) * np.ones(N)
    du[1:] = u[:-1] ** 2
    du[0] = u[5]
    du[::4] += u[1::4]
    return du


def ring(u):
    return np.roll(u, 1, -1) + np.roll(u, -1, -1) - 2 * u


def species(u):
    return np.stack([ring(u[0]) - u[0] * u[1], ring(u[1]) + u[0] * u[1]])


def plane(u):
    padded = np.pad(u, 1)
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * u


def column(u):
    ends = node.pde.Dirichlet(1.0), node.pde.Robin(1.0, 0.3)
    return GRID.diffusion(u, 0.1, *ends) * NET(WEIGHTS, u[:, None])[:, 0]


def upwind(u):
    return node.scan(lambda left, x: (x**2, left - x), 0.5, u)[1]


def by_index(u):
    return node.scan(lambda i, _: (i + 1, u[i - 1] * u[(i + 2) % N]), 0, length=N)[1]


def filled_in(u):
    def turn(carry):
        i, du = carry
        du = du.copy()
        du[i] = u[i - 1] - u[i] * u[i + 1]
        return i + 1, du

    return node.while_loop(lambda carry: carry[0] < N - 1, turn, (1, -u))[1]


def smoothed(u):
    return node.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, ring(c[1])), (0, u))[1]


def square_root(x):
    """By Newton's method, until every element has converged."""
    return node.while_loop(lambda r: np.any(abs(r * r - x) > 1e-14), lambda r: (r + x / r) / 2, x)


def relaxed(u, turns=3):
    return node.scan(lambda x, _: (x + np.sin(x[::-1] * u) / turns, None), u, length=turns)[0]


def branching(u):
    return node.cond(u[0] > 0, lambda: square_root(np.roll(u, 1)), lambda: np.roll(u, 1) ** 2)


def by_cells(u):
    return node.vmap(lambda i: square_root(u[i - 1] + u[i]))(np.arange(len(u)))


def blocks(u):
    return np.linalg.solve(3 * np.eye(2) + u[:, :, None] * u[:, None], ring(u.T).T[..., None])[
        ..., 0
    ]


def python_loop(u):
    du = np.zeros_like(u)
    for i in range(N):
        du[i] = u[i - 1] - u[i] * u[(i + 1) % N]
    return du


@node.custom_vjp
def flux(u):
    return node.stop_gradient(np.roll(u, 1) * u)


flux.defvjp(lambda u: (flux(u), u), lambda u, g: (np.roll(u, 1) * g + np.roll(u * g, -1),))


def largest_neighbour(u):
    result = np.zeros_like(u)
    np.maximum.at(result, SHUFFLE, u)
    return result


def force(energy):
    return node.grad(lambda u: np.sum(energy(u) ** 3))


CONTROL = {
    "scan over cells": (upwind, (N,)),
    "scan in reverse": (
        lambda u: node.scan(lambda c, x: (x, c * x), u[0], u, reverse=True)[1],
        (6, 4),
    ),
    "scan by index": (by_index, (N,)),
    "scan of sweeps": (relaxed, (2, N)),
    "long scan": (lambda u: relaxed(u, 200), (2, 4)),
    "empty scan": (lambda u: node.scan(lambda x, _: (ring(x), None), u, length=0)[0], (N,)),
    "running sum": (lambda u: node.scan(lambda c, x: (c + x, c), 0.0, u)[1], (N,)),
    "while that assigns": (filled_in, (N,)),
    "while that counts": (smoothed, (N,)),
    "while that converges": (lambda u: square_root(u + np.roll(u, 1)), (N,)),
    "cond": (branching, (N,)),
    "map": (lambda u: node.vmap(upwind)(u), (4, 6)),
    "map by index": (by_cells, (5,)),
    "map of maps": (
        lambda u: node.vmap(lambda r: node.vmap(lambda x: square_root(x + r[0]))(r))(u),
        (4, 3),
    ),
    "root": (lambda u: node.root(lambda x, u: x**3 + x - u, u, ring(u), elementwise=True), (8,)),
    "map of roots": (
        node.vmap(lambda c: node.root(lambda x, c: x**3 + 3 * x + x[::-1] - c, c, c)),
        (2, 2),
    ),
    "batched solves": (blocks, (5, 2)),
    "solve with many columns": (lambda u: np.linalg.solve([[2.0, 1], [1, 3]], u), (2, N)),
    "batched eigenvalues": (
        lambda u: np.linalg.eigvalsh(u[:, None] * u[..., None] + np.diag([1, 2])),
        (2, 2),
    ),
    "custom_vjp": (flux, (N,)),
    "maximum.at": (largest_neighbour, (N,)),
    "layer": (lambda u: LAYER(KERNEL, u), (4, 5, 2)),
    "transforms of rows": (lambda u: np.fft.irfft(np.fft.rfft(u) ** 2), (4, 6)),
    "Python loop": (python_loop, (N,)),
    "gradient of a scan": (force(upwind), (6,)),
    "gradient of a while": (force(lambda u: square_root(u + np.roll(u, 1))), (5,)),
    "gradient of a map": (force(by_cells), (5,)),
}
CASES = CONTROL | {
    "column": (column, (N,)),
    "ring": (ring, (N,)),
    "species": (species, (2, N)),
    "plane": (plane, (8, 12)),
    "assigned": (assigned, (N,)),
    "shuffled": (lambda u: u[SHUFFLE] * u, (N,)),
    "masked": (lambda u: np.where(SHUFFLE < 9, u, u[::-1]), (N,)),
    "sparse rows": (lambda u: SCATTERED @ np.tanh(u), (N,)),
    "sparse entries": (lambda u: SKEWED @ u, (N,)),
    "zeros of a matrix": (lambda u: LAPLACIAN @ u, (N,)),
    "zeros, from the right": (lambda u: u @ np.triu(LAPLACIAN), (3, N)),
    "row sums": (lambda u: u - u.mean(axis=1, keepdims=True), (6, 4)),
    "batched product": (lambda u: np.einsum("bij,bkj->bik", u, u), (5, 2, 2)),
    "convolution": (lambda u: np.convolve(u, [1.0, 2, 3], "same"), (N,)),
    "transposed": (lambda u: u.T**2, (4, 4)),
    "constant": (lambda u: np.ones(N), (N,)),
}


def traced(f, u, p=None):
    return trace(
        FunctionSpec("f", lambda u, p, t: f(u) if p is None else f(u, p), p, lift(u, weak=False))
    )


def pattern_of(f, u):
    function, theta, *_ = traced(f, u)
    contents = [x.known() for x in theta]
    known = {k: x != 0 if x.dtype.kind == "f" else x for k, x in enumerate(contents)}
    return jacobian_pattern(function.graph, len(theta), known)


def structure_of(f, u):
    function, theta, *_ = traced(f, u)
    return node.Rodas5P().for_problem(function.graph, theta, lift(u, weak=False)).structure


def differences(f, u):
    steps = 1e-4 * np.eye(u.size).reshape(-1, *u.shape)
    graph, captured, _ = stage(f, u)
    graph = simplify(graph)  # so that NumPy runs its loops, and nothing is compiled
    with np.errstate(all="ignore"):
        ahead, behind = (
            [interpret(graph, [*captured, x])[0] for x in u + h] for h in (steps, -steps)
        )
    return np.reshape(np.subtract(ahead, behind), (u.size, -1)).T / 2e-4


def nonzeros(f, u):
    return abs(differences(f, u)) > 1e-9


def in_numpy(function, *args):
    """Through the graph that would be compiled."""
    graph, captured, result = stage(function, *args)
    with np.errstate(all="ignore"):
        return export(unpack(result, interpret(simplify(graph), [*captured, *args])))


@pytest.mark.parametrize("name", CASES)
def test_the_pattern_is_exact_and_its_colours_yield_the_jacobian(name):
    f, shape = CASES[name]
    u = np.random.default_rng(2).uniform(0.5, 1, shape)
    pattern, expected = pattern_of(f, u), differences(f, u)
    np.testing.assert_array_equal(pattern.toarray(), abs(expected) > 1e-9)
    colours = colour_columns(pattern, np.arange(u.size))
    assert all(len(set(colours[row])) == row.sum() for row in pattern.toarray())
    if name in CONTROL:
        band = BandedStructure(pattern + sparse.identity(u.size, bool, "csr"), np.arange(u.size))
        graph, captured, _ = stage(f, u)
        field = VectorField(lambda u, t: Tracer(*call(graph, *captured, u.value)), timed=False)
        found = in_numpy(lambda u: jacobian(band, field, u, lift(0.0))[0], u)
        expected = band.compress(sparse.csr_array(expected * pattern.toarray()))
        np.testing.assert_allclose(found, expected, 1e-4, 1e-8)


def check_random_program(seed):
    function, (x, y), _ = make_case(seed)
    if not 0 < x.size <= 200 or not np.isfinite(x).all():
        return

    def f(x):
        return np.concatenate([np.ravel(z).astype(x.dtype) for z in trees.leaves(function(x, y))])

    graph, captured, _ = stage(f, x)
    known = {k: c != 0 if c.dtype.kind == "f" else c for k, c in enumerate(captured)}
    pattern = jacobian_pattern(graph, len(known), known)
    for j in np.random.default_rng(seed).integers(x.size, size=2) if pattern is not None else ():
        unit = (np.arange(x.size) == j).astype(x.dtype)
        column = in_numpy(lambda x, v: node.jvp(f, (x,), (v,))[1], x, unit.reshape(x.shape))
        assert not np.any((abs(column) > 0) & (pattern @ unit == 0)), seed


@pytest.mark.parametrize("first", [0, *long(20, 40, 60)])
def test_no_entry_of_a_random_program_is_missed(first):
    with np.errstate(all="ignore"):
        for seed in range(first, first + 20):
            check_random_program(seed)


@pytest.mark.parametrize("sensealg", long("discrete", "gauss"))
def test_a_stiff_solve_through_loops_maps_and_rules(sensealg, xp):
    def rhs(u, k, t):
        solved = np.linalg.solve(3 * np.eye(2) + u.reshape(-1, 2, 1), u.reshape(-1, 2, 1)).ravel()
        return -40 * k * smoothed(u) + upwind(u) - flux(u) + by_cells(u) - k * solved

    def plain(t, u, k):
        solved = np.linalg.solve(3 * np.eye(2) + u.reshape(-1, 2, 1), u.reshape(-1, 2, 1)).ravel()
        left = np.roll(u, 1)
        advected = np.r_[0.5, left[1:] ** 2] - u
        return -40 * k * ring(ring(u)) + advected - left * u + np.sqrt(left + u) - k * solved

    def loss(k, u0):
        problem = node.ODEProblem(rhs, u0, (0, 0.5), k)
        return node.solve(problem, node.Rodas5P(), sensealg=sensealg).u_final[0]

    def with_scipy(k):
        return solve_ivp(plain, (0, 0.5), u0, "DOP853", args=(k,), rtol=1e-10, atol=1e-12).y[0, -1]

    u0 = 1 + 0.5 * np.cos(np.arange(N) * (2 * np.pi / N))
    assert structure_of(lambda u: rhs(u, 1.0, 0.0), u0).count <= 8
    expected = with_scipy(1.0), (with_scipy(1.0001) - with_scipy(0.9999)) / 2e-4
    found = node.jit(node.value_and_grad(loss))(1.0, xp.asarray(u0))
    np.testing.assert_allclose(node.cpu(found), expected, 3e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda u: u[np.argmax(u)] * u,
        lambda u: np.linalg.solve(LAPLACIAN, u),
        lambda u: np.maximum(u, np.roll(u, 3)),
        lambda u: np.roll(u, 1) if u[0] > 0.7 else u[::-1],
        lambda u: node.cond(u[0] > 0.7, lambda: upwind(u), lambda: upwind(u[::-1])),
        lambda u: node.while_loop(lambda x: x[0] < 0.8, lambda x: 1.1 * np.roll(x, 1), u),
        lambda u: node.vmap(lambda x: upwind(u[(20 * x).astype(int)]))(u.reshape(2, -1)).ravel(),
        np.sort,
        np.cumsum,
    ],
)
def test_the_pattern_holds_every_outcome(f):
    states = np.random.default_rng(3).uniform(0.5, 1, (4, N))
    pattern = pattern_of(f, states[0])
    found = True if pattern is None else pattern.toarray()
    assert all(np.all(found | ~nonzeros(f, u)) for u in states)


@pytest.mark.parametrize(
    ("name", "diagonals", "colours"),
    [
        ("column", 3, 3),
        ("zeros of a matrix", 3, 3),
        ("ring", 5, 5),
        ("species", 11, 8),
    ],
)
def test_grids_become_narrow_bands(name, diagonals, colours):
    f, shape = CASES[name]
    structure = structure_of(f, np.ones(shape))
    assert structure.band.width <= diagonals and structure.count <= colours


def test_a_plane_needs_few_colours():
    assert structure_of(plane, np.ones((8, 12))).count <= 7


def test_a_constant_edited_in_place_is_analysed_again():
    matrix = LAPLACIAN.copy()
    assert structure_of(lambda u: matrix @ u, np.ones(N)).pattern[0, 9] == 0
    matrix[0, 9] = 1
    assert structure_of(lambda u: matrix @ u, np.ones(N)).pattern[0, 9] == 1


def test_a_large_dense_pattern_is_given_up_quickly():
    assert pattern_of(lambda u: u - u.mean(), np.ones(100_000)) is None


@pytest.mark.long
def test_a_stiff_gradient_flow_whose_energy_has_a_loop_and_a_long_row():
    """The energy is Σ √(u + 1)³, and the first unknown also gathers all the others."""

    def rhs(u, k, t):
        return -k * force(lambda u: square_root(u + 1))(u) + np.where(is_first, np.mean(u), 0)

    def with_scipy(k):
        def plain(t, u):
            return -k * 1.5 * np.sqrt(u + 1) + is_first * np.mean(u)

        return solve_ivp(plain, (0, 0.5), u0, "DOP853", rtol=1e-11, atol=1e-12).y[0, -1]

    def loss(k):
        problem = node.ODEProblem(rhs, u0, (0, 0.5), k)
        return node.solve(problem, node.Rodas5P(), sensealg="forward").u_final[0]

    u0, is_first = np.linspace(1, 2, 200), np.arange(200) == 0
    expected = with_scipy(1.0), (with_scipy(1.0001) - with_scipy(0.9999)) / 2e-4
    np.testing.assert_allclose(node.jit(node.value_and_grad(loss))(1.0), expected, 3e-5)
