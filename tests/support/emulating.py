"""Generated CUDA on the CPU, built as C++ against cuda_on_cpu.h."""

import ctypes
import functools
import platform
import random
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from neuralode.autodiff import activations
from neuralode.compiler import building
from neuralode.compiler.codegen import nest_plans
from neuralode.compiler.cpu import composites, products, transposing
from neuralode.compiler.cpu import lowering as cpu_lowering
from neuralode.compiler.kernels import lowering, rows, shapes, steps
from neuralode.compiler.loops import pairs, teams
from neuralode.compiler.runtime import cpu, gpu_meter, running
from neuralode.compiler.runtime.executable import Executable
from neuralode.tracing.primitives.composites import FFT, spectrum_shape

FLAGS = "-O0 -w -shared -fPIC -fno-strict-aliasing -fwrapv -U_FORTIFY_SOURCE".split()


def build_for_emulator(source, *flags):
    if not shutil.which("g++") or platform.system() != "Linux":
        pytest.skip("the emulator needs g++ on Linux")
    header = Path(__file__).with_name("cuda_on_cpu.h")
    with tempfile.TemporaryDirectory() as scratch:
        code, library = Path(scratch, "kernel.cpp"), Path(scratch, "kernel.so")
        code.write_text(source)
        subprocess.run(["g++", *FLAGS, *flags, "-include", header, code, "-o", library], check=True)
        return ctypes.CDLL(str(library))


@contextmanager
def everything_large():
    """Lower the sizes from which each tuned form is used, so that small tests reach them."""
    least = {"SMALL_WORK": 64, "LEAST_PRODUCT": 1, "LEAST_COMPOSITE": 2, "BUSY_THREADS": 2**10}
    version = f"{building._version()} with everything large"
    with (
        mock.patch.multiple(shapes, **least, MANY_ROWS=8),
        mock.patch.multiple(lowering, RECOMPUTED_SIZE=32, SEGMENT_TERMS=4),
        mock.patch.dict(teams.LEAST_FOR_CUSOLVER, dict.fromkeys(teams.LEAST_FOR_CUSOLVER, 10)),
        mock.patch.object(pairs, "RECOMPUTED_GAIN", 4),
        mock.patch.object(rows, "LEAST_ROWS", 5),
        mock.patch.multiple(activations, LEAST_TERMS=1, LEAST_WORK=1, LEAST_TRANSFORM=1),
        mock.patch.multiple(composites, LEAST_TRANSFORM=2, LEAST_CONVOLUTION=2, LARGEST_RADIX=11),
        mock.patch.multiple(cpu_lowering, RECOMPUTED_SIZE=32, LEAST_TRANSPOSED=16),
        mock.patch.multiple(products, LEAST_WORK=1, LEAST_ROWS=2, LEAST_TERMS=2, DEPTH=32),
        mock.patch.object(transposing, "LEAST_TRANSPOSED", 16),
        mock.patch.object(nest_plans, "LARGE_WORK", 16),
        mock.patch.object(building, "_version", lambda: version),
    ):
        yield


@contextmanager
def as_kernels():
    """Every program is many kernels: real ones if its arrays are on the GPU, else emulated."""

    def emulated(prepared):
        return EmulatedKernels(running.large_members_in_turn(prepared))

    running.executable.cache_clear()
    try:
        with (
            everything_large(),
            mock.patch.multiple(running, fills_a_gpu=lambda _: True, CpuExecutable=emulated),
        ):
            yield
    finally:
        running.executable.cache_clear()


class EmulatedWorkspace(cpu._CpuWorkspace):
    def __init__(self, program):
        super().__init__(program, program.function)
        self.frame[:] = 0xFF  # a GPU's memory does not start as zeros

    def launch(self):
        with gpu_meter.metered(self.status):
            self.run(*self.arguments)
        return self.status.tolist()[:3]


class EmulatedKernels(Executable):
    """The schedule of many kernels. They run in a random order that their graph allows, so that a
    missing edge shows, and NumPy and SciPy stand in for cuFFT and cuSOLVER."""

    def __init__(self, prepared, fast_bytes=160 * 1024, flags=()):
        self.sources, plan = building.generate_kernels(
            prepared, shapes.Abilities(fast_bytes, False)
        )
        super().__init__(prepared, plan)
        parts = [
            f"namespace k{k} {{\n{re.sub('extern .C.', '', source)}\n}}\n"
            f'extern "C" void launch{k}(const long *x, const int *sizes) '
            f"{{ launch_kernel(k{k}::run, x, sizes); }}"
            for k, source in enumerate(self.sources)
        ]
        self.library = build_for_emulator("\n".join(parts), "-DMANY_KERNELS", *flags)
        self.threads, self.pool, self.function = 2, None, None

    def new_workspace(self):
        workspace = EmulatedWorkspace(self)
        workspace.run = functools.partial(self.run, workspace.arena.table)
        return workspace

    free_bytes = cpu.CpuExecutable.free_bytes

    def __call__(self, values, frozen=()):
        return super().__call__([np.array(x, order="C") for x in (*frozen, *values)])  # aligned

    def run(self, table, io, frame, heap, capacity, status, _):
        def address(argument):
            return steps.address(argument, table.tolist(), frame.value, heap.value, capacity.value)

        def array(argument, shape, dtype):
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            memory = (ctypes.c_char * size).from_address(address(argument))
            return np.frombuffer(memory, dtype).reshape(shape)

        def perform(action):
            gpu_meter.count_launch()
            if isinstance(action, steps.Fourier):
                return transform(action, array)
            if isinstance(action, steps.DenseCall):
                return dense_routine(action, array)
            main = self.plan.memory.main
            scratch = address(("frame", main.frame)), address(("heap", main.heap))
            values = [io.value, *scratch, capacity.value, status.value]
            values += map(address, action.arguments)
            blocks = min(action.blocks, self.threads) if action.has_scratch else action.blocks
            getattr(self.library, f"launch{action.kernel}")(
                (ctypes.c_long * len(values))(*values),
                (ctypes.c_int * 3)(blocks, action.threads, action.fast),
            )

        nodes = shuffled(self.plan.nodes, random.Random(0))
        steps.in_order(nodes, perform, lambda flag: array(flag, (), bool))


def transform(action, array):
    lengths, batch = tuple(action.lengths), (action.batch,)
    sides = [lengths if action.real else (*lengths, 2), spectrum_shape(lengths, action.real)]
    source, target = (
        array(argument, batch + side, action.dtype)
        for argument, side in zip(action[:2], sides[::-1] if action.inverse else sides)
    )
    target[...] = FFT.evaluate(source, lengths, action.inverse, action.real)
    if action.real and action.inverse:  # cuFFT needs a symmetric spectrum, and overwrites it
        back = FFT.evaluate(target, lengths, False, True) / np.prod(lengths)
        assert not np.abs(back - source).max() > 1e-3 * np.abs(source).max()
        source[...] = np.nan


def dense_routine(action, array):
    """Leaves what cuSOLVER or cuBLAS would, in matrices that lie by columns."""
    name, dtype, (m, *numbers), (*places, status) = action
    n, info = (*numbers, m)[0], array(status, (), np.int32)

    def matrix(k, *shape):
        return array(places[k], shape[::-1], dtype).T

    a = matrix(0, m, m if name == "trsm" else n)
    routine = (get_blas_funcs if name == "trsm" else get_lapack_funcs)(name, [a])
    assert name not in ("syevd", "gesvd") or np.isfinite(a).all()
    if name == "trsm":
        x, (lower, unit, transposed) = matrix(1, m, n), numbers[1:]
        x[...] = routine(1, a, x, lower=lower, diag=unit, trans_a=transposed)
    elif name == "getrf":
        a[...], pivots, info[...] = routine(a)
        array(places[1], (n,), np.int32)[...] = pivots + 1
    elif name == "potrf":
        a[...], info[...] = routine(a, lower=True, clean=False)
    elif name == "geqrf":
        a[...], matrix(1, n)[...], _, info[...] = routine(a)
    elif name == "orgqr":
        a[...], _, info[...] = routine(a, matrix(1, numbers[1]))
    elif name == "syevd":
        matrix(1, n)[...], a[...], info[...] = routine(a, lower=True)
    else:
        u, values, vt = matrix(1, m, n), matrix(2, n), matrix(3, n, n)
        u[...], values[...], vt[...], info[...] = routine(a, full_matrices=False)
        a[...] = np.nan


def shuffled(nodes, rng):
    done, result = set(), []
    while len(done) < len(nodes):
        k = rng.choice([k for k, x in enumerate(nodes) if k not in done and done >= set(x.after)])
        action = nodes[k].action
        if isinstance(action, steps.Conditional):
            then, otherwise = shuffled(action.then, rng), shuffled(action.otherwise, rng)
            action = action._replace(then=then, otherwise=otherwise)
        done.add(k)
        result.append(steps.Node(action, []))
    return result
