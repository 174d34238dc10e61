"""Turning CUDA source into a binary for the GPU at hand."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from neuralode.compiler.kernels.steps import LONG_UNROLLED
from neuralode.compiler.runtime import cache as disk
from neuralode.compiler.runtime.system import thread_count
from neuralode.errors import CompileError
from neuralode.tracing import devices

OPTIONS = ["--std=c++17", "--disable-warnings"]
MAX_FAST_BYTES = 160 * 1024  # the rest of the on-chip memory stays a cache
TOGETHER, MAX_THREADS = 8, 16
OLDEST = 70  # the first compute capability with the atomics in prelude.h


class Target(NamedTuple):
    architecture: str  # sm_86 for machine code, or compute_86 for PTX
    processors: int
    fast_bytes: int  # the shared memory of a block
    version: tuple[int, int]  # of NVRTC

    @property
    def generation(self) -> int:
        return int(self.architecture.partition("_")[2].rstrip("a"))

    def key(self, *parts: str) -> str:
        """A cache key that differs between GPUs and compilers."""
        return disk.key(str(self), *OPTIONS, *parts)


@cache
def target(device: int) -> Target:
    cuda = devices.cupy().cuda
    gpu = cuda.Device(device)
    fast = min(gpu.attributes["MaxSharedMemoryPerBlockOptin"], MAX_FAST_BYTES)
    processors = gpu.attributes["MultiProcessorCount"]
    version = cuda.nvrtc.getVersion()
    chosen = architecture(int(gpu.compute_capability), cuda.nvrtc.getSupportedArchs(), version)
    return Target(chosen, processors, fast, version)


def architecture(capability: int, supported: Sequence[int], version: tuple[int, int]) -> str:
    """A GPU that is newer than NVRTC gets PTX, which its driver compiles as it loads it."""
    if capability in supported:
        own = "a" * (capability == 90 and version >= (12, 3))  # Hopper's own instructions
        return f"sm_{capability}{own}"
    if older := [known for known in supported if known < capability]:
        return f"compute_{max(older)}"
    remedy = "Uninstall cupy-cuda13x, and install neuralode's extra cuda12."
    raise CompileError(
        f"This GPU has compute capability {capability / 10}, and NVRTC {version[0]} builds for "
        f"{min(supported) / 10} or later. "
        + (remedy if capability >= OLDEST else "Keep the arrays on the CPU.")
    )


def options(source: str, architecture: str, version: tuple[int, int]) -> list[str]:
    minimal = ["--minimal"] * (version >= (12, 4))  # leaves out the runtime's declarations
    short_cut = ["--Ofast-compile=min"] * (version >= (12, 9) and LONG_UNROLLED in source)
    return [*OPTIONS, *minimal, *short_cut, f"--gpu-architecture={architecture}"]


def build(source: str, gpu: Target) -> bytes:
    nvrtc = devices.cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, options(source, gpu.architecture, gpu.version))
        is_ptx = gpu.architecture.startswith("compute")
        return bytes(nvrtc.getPTX(program) if is_ptx else nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise CompileError(
            f"NVRTC could not build the generated code for {gpu.architecture}. Check that CuPy's "
            f"CUDA version supports this GPU, or use compile=False. It said:\n{log[-2000:]}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def modules(sources: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Sources to compile, each with the numbers of the kernels that it names run0, run1 and so on.

    Small kernels go together, since starting the compiler takes longer than one of them does.
    """
    small = [k for k, source in enumerate(sources) if "template <" not in source]
    groups = [[k] for k in range(len(sources)) if k not in small]
    groups += [small[start : start + TOGETHER] for start in range(0, len(small), TOGETHER)]
    for group in groups:
        named = (sources[k].replace(" run(", f" run{n}(") for n, k in enumerate(group))
        yield "".join(f"namespace k{n} {{\n{text}}}\n" for n, text in enumerate(named)), group


def build_each(sources: Sequence[str], gpu: Target) -> list[bytes]:
    """Side by side, and cached one by one, so that programs share what they can."""

    def binary(source: str) -> bytes:
        found = disk.read(key := gpu.key(source))
        if found is None:
            disk.write(key, found := build(source, gpu))
        return found

    with ThreadPoolExecutor(min(thread_count(), MAX_THREADS)) as pool:
        return list(pool.map(binary, sources))
