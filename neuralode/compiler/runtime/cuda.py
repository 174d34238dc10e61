"""Running generated CUDA, through CuPy and NVRTC. A whole program is one kernel launch."""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from neuralode.compiler import building
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.loops.memory import ALIGNMENT, MARGIN
from neuralode.compiler.loops.teams import round_up
from neuralode.compiler.runtime import cache as disk
from neuralode.compiler.runtime.executable import STATUS_WORDS, Arena, Executable
from neuralode.errors import CompileError
from neuralode.tracing import devices
from neuralode.tracing.ir import Value

OPTIONS = ["--std=c++17", "--disable-warnings"]
MAX_FAST_BYTES = 160 * 1024  # the rest of the on-chip memory stays a cache


@cache
def _device_facts(device: int) -> tuple[str, int, int]:
    """The architecture, the number of multiprocessors, and the shared memory of a block."""
    gpu = devices.cupy().cuda.Device(device)
    fast = min(gpu.attributes["MaxSharedMemoryPerBlockOptin"], MAX_FAST_BYTES)
    return f"sm_{gpu.compute_capability}", gpu.attributes["MultiProcessorCount"], fast


def _compile(source: str, architecture: str) -> bytes:
    nvrtc = devices.cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={architecture}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise CompileError(
            f"NVRTC could not build the generated code for {architecture}. Check that CuPy's CUDA "
            f"version supports this GPU, or use compile=False. It said:\n{log[-2000:]}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


class CudaExecutable(Executable):
    def __init__(self, prepared: Lowerable, device: int) -> None:
        self.cupy = cupy = devices.cupy()
        architecture, processors, fast_bytes = _device_facts(device)

        def make() -> tuple[bytes, building.LaunchPlan]:
            (source,), plan = building.generate(prepared, fast_bytes=fast_bytes)
            return _compile(source, architecture), plan

        target = f"{architecture} {fast_bytes} {cupy.cuda.nvrtc.getVersion()}"
        binary, plan = building.cached(disk.key(target, *building.identity(prepared)), make)
        super().__init__(prepared, plan)
        with tempfile.TemporaryDirectory(prefix="neuralode-") as scratch:
            path = Path(scratch, "program.cubin")
            path.write_bytes(binary + b"\0")  # CuPy drops a cubin's last byte, taking it for text
            module = cupy.RawModule(path=str(path), enable_cooperative_groups=plan.blocks > 1)
            self.kernel = module.get_function("run")
            self.fast = max(plan.memory.main.fast, plan.memory.member.fast)
            self.kernel.max_dynamic_shared_size_bytes = self.fast
        resident = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            self.kernel.kernel.ptr, plan.threads, self.fast
        )
        self.blocks = min(plan.blocks, resident * processors)

    def new_workspace(self) -> "_CudaWorkspace":
        return _CudaWorkspace(self)


class _CudaWorkspace:
    def __init__(self, program: CudaExecutable) -> None:
        self.cupy = cupy = program.cupy
        self.kernel, self.plan, self.fast = program.kernel, program.plan, program.fast
        self.output_types, self.first_output = program.output_types, program.first_output
        # Outputs never pass through the arena: marking them as refs keeps their room out of it.
        outputs = [type._replace(ref=True) for type in program.output_types]
        self.arena = Arena(program.types[: self.first_output] + outputs)
        self.uploaded = cupy.empty(self.arena.bytes.size, np.uint8)
        self.status, self.seen = (
            cupy.zeros(STATUS_WORDS, np.int32),
            np.zeros(STATUS_WORDS, np.int32),
        )
        self.constants = [cupy.asarray(constant) for constant in program.plan.constants]
        self.offsets, self.output_bytes = [], 0
        for type in program.output_types:
            self.offsets.append(self.output_bytes)
            self.output_bytes += (
                0 if type.ref else round_up(type.size * type.dtype.itemsize, ALIGNMENT)
            )
        self.blocks, self.first_allocator = program.blocks, devices.allocator()
        main, member = self.plan.memory
        self.grow(program.first_capacity(main.heap + self.blocks * member.heap))

    def grow(self, capacity: int) -> None:
        """Where memory is short, fewer blocks take the members of a map in more rounds."""
        (main, member), self.capacity = self.plan.memory, capacity
        self.allocator = devices.allocator()
        self.frame: Any = None
        self.heap: Any = None
        while True:
            rows = main.heap + self.blocks * member.heap
            try:
                self.frame = self.cupy.empty(main.frame + self.blocks * member.frame + 1, np.uint8)
                self.heap = self.cupy.empty(rows * capacity + MARGIN, np.uint8)
                return
            except MemoryError:
                self.frame = None
                if self.blocks == 1 or not (member.heap or member.frame):
                    raise
                self.blocks //= 2

    def bind(self, values: Sequence[Value]) -> None:
        cupy, arena, base = self.cupy, self.arena, self.uploaded.data.ptr
        addresses, self.held = [], []
        for value, view, offset in zip([*values, *self.constants], arena.views, arena.offsets):
            if isinstance(value, cupy.ndarray) or view is None:
                if not (isinstance(value, cupy.ndarray) and value.flags.c_contiguous):
                    self.held.append(value := cupy.ascontiguousarray(cupy.asarray(value)))
                addresses.append(value.data.ptr)
            else:
                view[...] = value
                addresses.append(base + offset)
        self.output = cupy.cuda.alloc(self.output_bytes)
        addresses.append(self.status.data.ptr + 8)
        arena.table[:] = addresses + [self.output.ptr + offset for offset in self.offsets[1:]]
        self.stream = cupy.cuda.get_current_stream()
        self.uploaded.data.copy_from_host_async(
            arena.bytes.ctypes.data, arena.bytes.size, self.stream
        )

    def launch(self) -> list[int]:
        arguments = self.uploaded, self.frame, self.heap, np.int32(self.capacity), self.status
        self.kernel((self.blocks,), (self.plan.threads,), arguments, shared_mem=self.fast)
        self.status.data.copy_to_host_async(self.seen.ctypes.data, self.seen.nbytes, self.stream)
        self.stream.synchronize()
        words: list[int] = self.seen.tolist()[:3]
        if any(words):
            self.status.fill(0)
        return words

    def results(self, first: int) -> list[Value]:
        new_array, output = self.cupy.ndarray, self.output
        self.output, self.held = None, []
        outputs = [
            None if type.ref else new_array(type.shape, type.dtype, output + offset)
            for type, offset in zip(self.output_types[first:], self.offsets[first:])
        ]
        for position, offset, strides in self.plan.stacks:
            (_, *row), dtype, _ = self.output_types[position]
            start, steps = (
                self.heap.data + offset * self.capacity,
                [s * dtype.itemsize for s in strides],
            )
            outputs[position - first] = new_array((self.capacity, *row), dtype, start, steps).copy()
        return outputs
