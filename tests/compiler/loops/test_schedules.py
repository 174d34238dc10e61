"""Each way of sharing out work, at sizes that do not divide evenly, against eager results."""

from itertools import pairwise

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler.codegen.render import Unit
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.tracing import trees
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import export, pack, unpack
from neuralode.tracing.primitives import control
from support.backends import BACKENDS, compile_with_nvrtc, cuda_source, each_backend, run

PRELUDE = Unit(Vectors(1, 0, {}), {}).start(on_gpu=True)


def network(sizes, rows, dtype):
    rng = np.random.default_rng(0)
    layers = [
        ((rng.normal(size=(m, n)) / m**0.5).astype(dtype), rng.normal(size=n).astype(dtype))
        for m, n in pairwise(sizes)
    ]
    return layers, rng.normal(size=(rows, sizes[0])).astype(dtype)


def apply(layers, x):
    for weights, bias in layers:
        x = np.tanh(x @ weights + bias)
    return x


def loss(layers, x):
    y = apply(layers, x)
    return np.sum(y * np.roll(y, 1, 0))


def loss_without_a_map(layers, x):
    y = apply(layers, x)
    return np.sum(np.sum(y * np.roll(y, 1, 1), axis=1) ** 2)


def loss_by_members(layers, x):
    return np.sum(control.map_rows(lambda row: (loss(layers, row), None), x)[0] ** 2)


def loss_by_groups(layers, x):
    return loss_by_members(layers, x.reshape(5, -1, x.shape[1]))


# The function, its arguments, and text that shows which schedule the GPU was given.
CASES = {
    "one block": (loss, network([1, 7, 13, 1], 75, np.float64), "block_barrier();\n  if"),
    "tiles of rows": (loss, network([2, 7, 17, 1], 2304, np.float32), "+ (i32)gridDim.x)"),
    "long arrays": (loss, network([4, 8], 2**14, np.float32), "4 * t"),
    "wide products": (loss, network([33, 97, 70], 530, np.float32), "threadIdx.x % 16 * 4"),
    "a thread each": (loss_by_members, network([2, 7, 2], 8301, np.float32), "% 32) / 1)"),
    "a group each": (loss_by_members, network([3, 9, 2], 37, np.float64), "__ballot_sync("),
    "a block each": (loss_by_groups, network([3, 9, 2], 130, np.float64), "+ (i32)gridDim.x)"),
}


def traced(case):
    function, args, _ = CASES[case]
    both = node.value_and_grad(function, argnums=(0, 1))
    values, layout = pack(args)
    return both, args, values, trace_function(both, layout, list(map(type_of, values)))


@each_backend("native", "clang", "emulator", "gpu")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(backend, case):
    both, args, values, (graph, captured, result) = traced(case)
    got = export(unpack(result, BACKENDS[backend](graph, [*captured, *values])))
    if CASES[case][0] is loss_by_members:
        both = node.value_and_grad(loss_without_a_map, argnums=(0, 1))  # quicker when eager
    tolerance = 1e-4 if args[1].dtype == np.float32 else 1e-12
    for a, b in zip(trees.leaves(got), trees.leaves(both(*args)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("case", CASES)
def test_nvrtc_builds_each_schedule(case):
    source = cuda_source(traced(case)[3].graph)
    assert CASES[case][2] in source
    assert ("grid_barrier(status);" in source.removeprefix(PRELUDE)) == (case != "one block")
    built, log = compile_with_nvrtc(source)
    assert built, log


def test_the_cpu_does_the_rows_that_are_left_after_its_tiles():
    both, args = node.value_and_grad(loss, argnums=1), network([2, 7, 17, 1], 2101, np.float64)
    for a, b in zip(run("native", both, args), both(*args), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-12 * np.abs(b).max())


@pytest.mark.parametrize(("sizes", "rows"), [([2, 7, 17, 1], 2100), ([2, 30, 40, 1], 512)])
def test_a_gpu_has_no_tiles_if_rows_are_left_or_the_chain_is_long(sizes, rows):
    values, layout = pack(network(sizes, rows, np.float32))
    graph = trace_function(node.grad(loss), layout, list(map(type_of, values))).graph
    source = cuda_source(graph).removeprefix(PRELUDE)
    assert "grid_barrier" in source and "member_frame" not in source


def test_nvrtc_can_fail():
    assert not compile_with_nvrtc("this is not CUDA")[0]
