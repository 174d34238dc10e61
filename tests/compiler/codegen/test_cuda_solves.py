"""Whole solves with their gradients as CUDA, without a GPU: built by NVRTC, and emulated."""

import re

import numpy as np
import pytest

import neuralode as node
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import export, pack, unpack
from support.backends import BACKENDS, compile_with_nvrtc, cuda_source

RATE, START = np.float64(0.7), np.linspace(0.5, 1.5, 5)
TIGHT = {"rtol": 1e-8, "atol": 1e-10}
decay = node.ODEProblem(lambda u, k, t: -k * u, START, (0.0, 1.0))
dose = node.TimedEvent([0.5], lambda u, k, t: 2 * u)
ensemble = node.EnsembleProblem(decay.remake(u0=1.0), u0=START)

# A solution whose sum is a multiple of exp(-k), and that multiple.
CASES = {
    "discrete": (lambda k: node.solve(decay, p=k, saveat=[1.0], **TIGHT).u, 5),
    "continuous": (lambda k: node.solve(decay, p=k, sensealg="gauss", **TIGHT).u_final, 5),
    "ensemble with doses": (
        lambda k: node.solve(ensemble, p=k, events=[dose], **TIGHT).u_final,
        10,
    ),
    "stiff": (lambda k: node.solve(decay, node.Rodas5P(), p=k, **TIGHT).u_final, 5),
}


def traced(case):
    values, layout = pack((RATE,))
    both = node.value_and_grad(lambda k: np.sum(CASES[case][0](k)))
    return values, *trace_function(both, layout, list(map(type_of, values)))


@pytest.mark.parametrize("case", CASES)
def test_nvrtc_builds_it(case):
    built, log = compile_with_nvrtc(cuda_source(traced(case)[1]))
    assert built, log


@pytest.mark.parametrize("cells", [40, 9000])
def test_a_block_meets_at_a_barrier_before_each_call(cells):
    def f(u, k, t):
        return np.tanh(np.sin(k * u) + np.roll(u, 1) * np.mean(np.cos(u)) - np.exp(u * t))

    problem = node.ODEProblem(f, np.linspace(0, 1, cells), (0.0, 1.0))
    slope = node.grad(lambda k: np.sum(node.solve(problem, p=k).u_final))
    source = cuda_source(trace_function(slope, pack((RATE,))[1], [type_of(RATE)]).graph)
    before_calls = re.findall(r"(.*)\n.*(?:function|loop)\d+\(PASS", source)
    assert {line.strip() for line in before_calls} == {"block_barrier();"}


@pytest.mark.parametrize("case", CASES)
def test_the_emulated_kernel_gives_the_closed_form(case):
    values, graph, captured, result = traced(case)
    got = export(unpack(result, BACKENDS["emulator"](graph, [*captured, *values])))
    exact = CASES[case][1] * np.exp(-RATE)
    np.testing.assert_allclose(got, [exact, -exact], rtol=1e-6)
