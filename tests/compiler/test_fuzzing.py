"""Seeded random programs on every back end, and proof that the fuzzer sees planted faults."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from neuralode.autodiff.activations import STANDS_FOR
from neuralode.compiler import building
from neuralode.compiler.codegen import text
from neuralode.tracing.ir import Primitive
from support.backends import BACKENDS, each_backend, run, with_compiler
from support.fuzzing import fuzz, make_case, simplified
from support.marks import long


@pytest.fixture(autouse=True)
def quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


@each_backend()
@pytest.mark.parametrize("batch", [0, *long(1, 2)])
def test_random_programs_agree(backend, batch):
    first = 1000 * list(BACKENDS).index(backend) + 10 * batch
    assert fuzz(backend, range(first, first + 10)) == []


@each_backend()
def test_infinity_becomes_the_same_integer_everywhere(backend):
    x = np.array([np.inf, -np.inf, np.nan, 1e30, -2.5] * 7)
    for source, target in product([np.float32, np.float64], [np.int32, np.int64]):
        found = run(backend, lambda x, target=target: x.astype(target), [x.astype(source)])
        assert found.tolist() == ([np.iinfo(target).min] * 4 + [-2]) * 7


def test_the_programs_reach_every_primitive():
    def names(graph):
        inner = (names(subgraph) for op in graph.ops for subgraph in op.subgraphs())
        return {op.primitive.name for op in graph.ops}.union(*inner)

    seen = {"custom", "stop_gradient", "report", "ref_holds"}  # these are no arithmetic
    seen |= {"seam", "in_place_of_rule"}  # marks for the switches
    seen |= {"rows", *(primitive.name for primitive in STANDS_FOR)}  # the compiler's own
    seen |= {"rough_divide", "rough_exp", "rough_log"}  # step control's
    seen |= {"lapack"}  # for large matrices alone: see test_matrices.py
    seen |= {"threefry0", "threefry1"}  # no NumPy function gives them: see test_noise.py
    for seed in range(1000):
        function, args, _ = make_case(seed)
        seen |= names(simplified(function, args))
        if not (missing := set(Primitive.registry) - seen - {"scale", "scatter_add"}):
            return  # derivatives bring those two
    pytest.fail(f"No program uses {missing}.")


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
@pytest.mark.parametrize("backend", ["sanitized", "sanitized-tuned", "sanitized-kernels"])
def test_the_sanitizers_find_nothing(backend):
    command = [sys.executable, "-m", "support.fuzzing", backend, "9000", "3", "3"]
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root), str(root / "tests"), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def test_a_wrong_operator_is_caught(monkeypatch):
    monkeypatch.setitem(text.OPERATORS, "subtract", "+")
    monkeypatch.setitem(BACKENDS, "faulty", with_compiler("gcc"))
    monkeypatch.setattr(building, "cached", lambda key, make: make())
    assert fuzz("faulty", range(5)) != []


def test_missing_barriers_are_caught(monkeypatch):
    monkeypatch.setattr(building, "place_barriers", lambda program: None)
    assert fuzz("emulator", range(5)) != []


@pytest.mark.gpu
def test_a_grid_keeps_in_step_after_a_map_has_split_its_warps():
    """With `__syncthreads`, ptxas 13.0 let these programs' blocks pass barriers early."""
    assert fuzz("gpu", range(9050, 9060)) == []
