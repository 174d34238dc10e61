"""Running a program that is one CUDA kernel."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neuralode.compiler import building
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.runtime import nvrtc
from neuralode.compiler.runtime.gpu_memory import GpuExecutable, GpuWorkspace
from neuralode.tracing import devices
from neuralode.tracing.ir import Value


class CudaExecutable(GpuExecutable):
    def __init__(self, prepared: Lowerable, device: int) -> None:
        cupy, gpu = devices.cupy(), nvrtc.target(device)

        def make() -> tuple[bytes, building.LaunchPlan]:
            (source,), plan = building.generate(prepared, fast_bytes=gpu.fast_bytes)
            return nvrtc.build(source, gpu), plan

        binary, plan = building.cached(gpu.key(*building.identity(prepared)), make)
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
        self.blocks = min(plan.blocks, resident * gpu.processors)

    def new_workspace(self) -> "_CudaWorkspace":
        return _CudaWorkspace(self)


class _CudaWorkspace(GpuWorkspace):
    def __init__(self, program: CudaExecutable) -> None:
        super().__init__(program, program.blocks)
        self.kernel, self.fast = program.kernel, program.fast
        self.constants = [self.cupy.asarray(constant) for constant in program.plan.constants]

    def bind(self, values: Sequence[Value]) -> None:
        cupy, arena, base = self.cupy, self.arena, self.uploaded.data.ptr
        addresses, self.held = [], []
        for value, view, offset in zip([*values, *self.constants], arena.views, arena.offsets):
            if isinstance(value, cupy.ndarray) or view is None:
                self.held.append(array := self.contiguous(value))
                addresses.append(array.data.ptr)
            else:
                view[...] = value
                addresses.append(base + offset)
        self.output = cupy.cuda.alloc(self.output_bytes)
        arena.table[:] = addresses + self.output_addresses(self.output.ptr)
        self.upload()

    def enqueue(self) -> None:
        arguments = self.uploaded, self.frame, self.heap, np.int32(self.capacity), self.status
        self.kernel((self.blocks,), (self.plan.threads,), arguments, shared_mem=self.fast)
