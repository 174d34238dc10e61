"""The two halves of a gradient, which need no framework: on the CPU, and as emulated CUDA."""

import sys

import numpy as np
import pytest

import neuralode as node
from neuralode.compat import flat_functions, splitting, to_jax, to_torch
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack
from support.backends import BACKENDS, compile_with_nvrtc, cuda_source
from support.marks import long

START = np.linspace(0.5, 1.5, 5)


def decayed(start, k):
    problem = node.ODEProblem(lambda u, k, t: -k * u, start, (0, 1), k)
    return node.solve(problem, saveat=[1.0], rtol=1e-8, atol=1e-10).u[0] ** 2


@pytest.mark.parametrize("backend", ["native", *long("emulator", "kernels")])
def test_each_backward_pass_has_its_own_forward_pass(backend, monkeypatch):
    def run(graph, values):
        if backend == "emulator":
            built, log = compile_with_nvrtc(cuda_source(graph))
            assert built, log
        return BACKENDS[backend](graph, values)

    monkeypatch.setattr(flat_functions, "Backend", lambda strict: run)
    values, layout = pack(((START, np.float64(1)), {}))
    types, active = tuple(map(type_of, values)), (True, True)
    function = flat_functions.Specialisations(decayed).get(layout, types, active)
    split, rates = splitting.SplitGradient(function, active), np.array([0.7, 2.0])
    for k, ((found,), pull) in zip(rates, [split([START, k]) for k in rates]):
        exact = (START * np.exp(-k)) ** 2
        by_start, by_rate = pull([np.ones(5)])
        expected = [*exact, *(2 * exact / START), -2 * exact.sum()]
        np.testing.assert_allclose([*found, *by_start, by_rate], expected, rtol=1e-6)


@pytest.mark.parametrize(("convert", "name"), [(to_torch, "torch"), (to_jax, "jax")])
def test_a_missing_framework_is_named(convert, name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        convert(decayed)
