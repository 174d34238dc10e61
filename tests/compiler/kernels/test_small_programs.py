"""Many kernels for little work: tiles of few rows, few long members, and many small arguments."""

from unittest import mock

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.kernels import tiles
from neuralode.compiler.loops import teams
from neuralode.compiler.runtime import graphs, running
from neuralode.tracing import trees
from support.backends import BACKENDS, compile_with_nvrtc, run, traced
from support.emulating import EmulatedKernels
from support.marks import long


def network(rows, width, dtype=np.float64):
    rng = np.random.default_rng(0)
    shapes = [(3, width), (width, width), (width, 3)]
    weights = [(rng.normal(size=s) / s[0] ** 0.5).astype(dtype) for s in shapes]
    return weights, rng.normal(size=(rows, 3)).astype(dtype)


def layers(x, weights, t=0.0):
    return np.tanh(np.tanh(x @ weights[0]) @ weights[1]) @ weights[2]


def final(weights, x):
    return node.solve(node.ODEProblem(layers, x, (0.0, 1.0), weights)).u_final


def maps_in(graph):
    return [op for op in graph.ops if op.primitive.name == "map"]


@pytest.mark.parametrize("dtype", [np.float32, *long(np.float64)])
def test_tiles_give_numpys_values_and_the_eager_gradient(dtype, xp):
    def f(weights, x):
        return layers(x, weights), node.grad(lambda w: np.sum(layers(x, w) ** 2))(weights)

    args = network(66 if xp is np else 1100, 32, dtype)
    emulated = {"tiles": lambda graph, values: EmulatedKernels(prepare(graph))(values)}
    with mock.patch.object(tiles, "TILES", 22 if xp is np else tiles.TILES):
        assert maps_in(tiles.with_tiles(prepare(traced(f, args)[1]).graph))
        with mock.patch.dict(BACKENDS, emulated):
            found = run("tiles", f, args) if xp is np else node.jit(f)(*node.gpu(args))
    for ours, theirs in zip(trees.leaves(node.cpu(found)), trees.leaves(f(*args)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=100 * np.finfo(dtype).eps * abs(theirs).max())


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(80, 32), (500, 8), (300, 16), (1000, 50)])
def test_a_solve_in_tiles_has_the_gradient_of_the_cpu(rows, width):
    args = network(rows, width)
    gradient = node.jit(node.grad(lambda *x: np.sum(final(*x) ** 2)))
    for ours, theirs in zip(node.cpu(gradient(*node.gpu(args))), gradient(*args), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8 * abs(theirs).max())


@pytest.mark.parametrize(
    ("rows", "width", "gains"),
    [(256, 48, True), (100, 8, False), (1009, 48, False), (4096, 64, False)],
)
def test_which_solves_gain_from_tiles(rows, width, gains):
    graph = prepare(traced(final, network(rows, width))[1]).graph
    assert tiles.gains_from_tiles(graph) == gains


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_double_precision_outgrows_a_block_sooner(dtype):
    graph = prepare(traced(final, network(500, 8, dtype))[1]).graph
    assert tiles.gains_from_tiles(graph) == (dtype is np.float64)


@pytest.mark.parametrize(("members", "is_few"), [(64, True), (1000, False)])
def test_few_long_members_get_a_kernel_of_their_own(members, is_few):
    graph = prepare(traced(node.vmap(final, (None, 0)), network(members, 8))[1]).graph
    assert not teams.has_few_long_members(graph)
    with mock.patch.object(teams, "LONG_MEMBER", 100):
        assert teams.has_few_long_members(graph) == is_few


def test_nvrtc_builds_the_kernel_that_gathers_arguments():
    is_built, log = compile_with_nvrtc(graphs.GATHERING)
    assert is_built, log


@pytest.mark.gpu
def test_arguments_of_any_size_and_alignment_arrive():
    def f(*xs):
        return [np.where(x, 2 * x, 1) for x in xs]

    def views(numbers):
        flags = numbers > 0
        return numbers[1:8], numbers[:5000], numbers[:99:3], numbers[2], flags[3:40], numbers

    compiled = node.jit(f)
    with mock.patch.object(running, "fills_a_gpu", lambda graph: True):
        for seed in range(2):
            numbers = np.random.default_rng(seed).normal(size=20001).astype(np.float32)
            found = node.cpu(compiled(*views(node.gpu(numbers))))
            for ours, theirs in zip(found, f(*views(numbers)), strict=True):
                np.testing.assert_array_equal(ours, theirs)
