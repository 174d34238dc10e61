"""Turning CUDA source into a binary for the GPU at hand."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from neuralode.compiler.runtime import cache as disk
from neuralode.compiler.runtime.toolchain import thread_count
from neuralode.errors import CompileError
from neuralode.tracing import devices

OPTIONS = ["--std=c++17", "--disable-warnings"]
MAX_FAST_BYTES = 160 * 1024  # the rest of the on-chip memory stays a cache


class Target(NamedTuple):
    architecture: str
    processors: int
    fast_bytes: int  # the shared memory of a block
    version: tuple[int, int]  # of NVRTC

    def key(self, *parts: str) -> str:
        """A cache key that differs between GPUs and compilers."""
        return disk.key(str(self), *OPTIONS, *parts)


@cache
def target(device: int) -> Target:
    cuda = devices.cupy().cuda
    gpu = cuda.Device(device)
    fast = min(gpu.attributes["MaxSharedMemoryPerBlockOptin"], MAX_FAST_BYTES)
    processors = gpu.attributes["MultiProcessorCount"]
    return Target(f"sm_{gpu.compute_capability}", processors, fast, cuda.nvrtc.getVersion())


def build(source: str, gpu: Target) -> bytes:
    nvrtc = devices.cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={gpu.architecture}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise CompileError(
            f"NVRTC could not build the generated code for {gpu.architecture}. Check that CuPy's "
            f"CUDA version supports this GPU, or use compile=False. It said:\n{log[-2000:]}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def build_each(sources: Sequence[str], gpu: Target) -> list[bytes]:
    """Side by side, and cached one by one, so that programs share the kernels that they can."""

    def binary(source: str) -> bytes:
        found = disk.read(key := gpu.key(source))
        if found is None:
            disk.write(key, found := build(source, gpu))
        return found

    longest_first = sorted(sources, key=len, reverse=True)
    with ThreadPoolExecutor(thread_count()) as pool:
        built = dict(zip(longest_first, pool.map(binary, longest_first)))
    return [built[source] for source in sources]
