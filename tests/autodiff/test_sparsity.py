"""Patterns found from graphs, against the nonzeros of finite-difference Jacobians."""

import numpy as np
import pytest
from scipy import sparse

import neuralode as node
from neuralode.autodiff.sparsity import colour_columns, jacobian_pattern
from neuralode.problems.functions.traced import FunctionSpec, trace
from neuralode.tracing.tracer import lift

N = 24
RNG = np.random.default_rng(0)
GRID = node.pde.Grid1D(1.0, N)
NET = node.MLP([1, 5, 1])
WEIGHTS = NET.init(0)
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


CASES = {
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


def nonzeros(f, u):
    steps = 1e-3 * np.eye(u.size).reshape(-1, *u.shape)
    return np.stack([np.ravel(f(u + step) != f(u - step)) for step in steps], axis=1)


@pytest.mark.parametrize("name", CASES)
def test_the_pattern_is_exact_and_its_colouring_valid(name):
    f, shape = CASES[name]
    u = np.random.default_rng(2).uniform(0.5, 1, shape)
    pattern, expected = pattern_of(f, u), nonzeros(f, u)
    np.testing.assert_array_equal(pattern.toarray(), expected)
    colours = colour_columns(pattern, np.arange(u.size))
    assert all(len(set(colours[row])) == row.sum() for row in expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda u: u[np.argmax(u)] * u,
        lambda u: np.linalg.solve(LAPLACIAN, u),
        lambda u: np.maximum(u, np.roll(u, 3)),
        lambda u: np.roll(u, 1) if u[0] > 0.7 else u[::-1],
        np.sort,
        np.cumsum,
    ],
)
def test_the_pattern_holds_every_outcome(f):
    states = np.random.default_rng(3).uniform(0.5, 1, (6, N))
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
        ("plane", 19, 7),
    ],
)
def test_grids_become_narrow_bands(name, diagonals, colours):
    f, shape = CASES[name]
    structure = structure_of(f, np.ones(shape))
    assert structure.band.width <= diagonals and structure.count <= colours


def test_a_constant_edited_in_place_is_analysed_again():
    matrix = LAPLACIAN.copy()
    assert structure_of(lambda u: matrix @ u, np.ones(N)).pattern[0, 9] == 0
    matrix[0, 9] = 1
    assert structure_of(lambda u: matrix @ u, np.ones(N)).pattern[0, 9] == 1


def test_a_large_dense_pattern_is_given_up_quickly():
    assert pattern_of(lambda u: u - u.mean(), np.ones(100_000)) is None
