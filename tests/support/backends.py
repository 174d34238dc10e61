"""Other ways to run a graph than the default: other compilers, and CUDA without a GPU."""

import ctypes
import functools
import glob
import os
import platform
import shutil
import site

import pytest

from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.runtime import cpu, cuda, graphs
from neuralode.compiler.runtime.executable import Executable
from neuralode.compiler.runtime.nvrtc import options as nvrtc_options
from neuralode.tracing import devices
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import export, pack, unpack
from support.emulating import (
    EmulatedKernels,
    EmulatedWorkspace,
    build_for_emulator,
    everything_large,
)

FAST_BYTES = 160 * 1024
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


class Emulated(Executable):
    """The generated CUDA itself, built as C++ against cuda_on_cpu.h and run on three blocks."""

    def __init__(self, graph, fast_bytes=FAST_BYTES):
        prepared = prepare(graph)
        (source,), plan = building.generate(prepared, fast_bytes=fast_bytes)
        super().__init__(prepared, plan)
        self.function = build_for_emulator(source).emulate
        self.threads = blocks = min(plan.blocks, 3)
        self.pool = (ctypes.c_int * 3)(blocks, plan.threads, max(n.fast for n in plan.memory))

    def new_workspace(self):
        return EmulatedWorkspace(self)


def with_compiler(command):
    def run(graph, values):
        if not shutil.which(command.split()[0]):
            pytest.skip(f"needs {command.split()[0]}")
        if "-march" in command and platform.machine() != "x86_64":
            pytest.skip("needs an x86 processor")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NEURALODE_CC", command)
            return cpu.CpuExecutable(prepare(graph))(values)

    return run


def on_emulator(graph, values):
    return Emulated(graph)(values)


def on_gpu(graph, values):
    program = cuda.CudaExecutable(prepare(graph), device=0)
    return [x.get() for x in program([devices.cupy().asarray(x) for x in values])]


@everything_large()
def as_emulated_kernels(graph, values):
    return EmulatedKernels(prepare(graph))(values)


@everything_large()
def as_sanitized_kernels(graph, values):
    return EmulatedKernels(prepare(graph), flags=SANITIZE.split())(values)


@everything_large()
def as_gpu_kernels(graph, values):
    program = graphs.GraphExecutable(prepare(graph), device=0)
    return [x.get() for x in program([devices.cupy().asarray(x) for x in values])]


BACKENDS = {
    "native": lambda graph, values: cpu.CpuExecutable(prepare(graph))(values),
    "avx2": with_compiler("gcc -march=haswell"),
    "sse2": with_compiler("gcc -march=x86-64"),
    "clang": with_compiler("clang"),
    "emulator": on_emulator,
    "gpu": on_gpu,
    "kernels": as_emulated_kernels,
    "gpu-kernels": as_gpu_kernels,
    "tuned": everything_large()(with_compiler("gcc")),
    "tuned-avx2": everything_large()(with_compiler("gcc -march=haswell")),
    # These need a process of their own.
    "sanitized": with_compiler(f"gcc {SANITIZE}"),
    "sanitized-tuned": everything_large()(with_compiler(f"gcc {SANITIZE}")),
    "sanitized-kernels": as_sanitized_kernels,
}


def traced(function, args):
    values, layout = pack(tuple(args))
    return values, *trace_function(function, layout, list(map(type_of, values)))


def run(backend, function, args):
    values, graph, captured, result = traced(function, args)
    return export(unpack(result, BACKENDS[backend](graph, [*captured, *values])))


def each_backend(*names):
    names = names or [name for name in BACKENDS if not name.startswith("sanitized")]
    marked = [pytest.param(n, marks=[pytest.mark.gpu] * n.startswith("gpu")) for n in names]
    return pytest.mark.parametrize("backend", marked)


@functools.cache
def _nvrtc():
    for folder in site.getsitepackages():
        for path in glob.glob(os.path.join(folder, "nvidia", "*", "lib", "libnvrtc.so*")):
            for builtins in glob.glob(os.path.join(os.path.dirname(path), "libnvrtc-builtins.so*")):
                ctypes.CDLL(builtins, ctypes.RTLD_GLOBAL)
            return ctypes.CDLL(path)
    if os.environ.get("CI"):
        raise RuntimeError("CI must have NVRTC: install the `test` extra")
    pytest.skip("needs the NVRTC wheel of the `test` extra")


def compile_with_nvrtc(source, architecture="sm_90a"):
    """Whether NVRTC builds `source`, by default for an H100, and its log. No GPU is needed."""
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"program.cu", 0, None, None)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if architecture == "sm_70" and major.value >= 13:
        pytest.skip("needs NVRTC 12, which still builds for compute capability 7.0")
    flags = [x.encode() for x in nvrtc_options(source, architecture, (major.value, minor.value))]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


def cuda_source(graph):
    return building.generate(prepare(graph), fast_bytes=FAST_BYTES)[0][0]
