"""Running a program that is one CUDA kernel."""

from collections.abc import Sequence

from neuralode.compiler import building
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.runtime import driver, nvrtc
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
        self.fast = max(plan.memory.main.fast, plan.memory.member.fast)
        self.module = driver.LoadedModule(binary)  # CuPy would keep one of its own for ever
        self.kernel = self.module.kernel("run", self.fast)
        resident = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            self.kernel.value, plan.threads, self.fast
        )
        self.blocks = min(plan.blocks, resident * gpu.processors)

    def new_workspace(self) -> "_CudaWorkspace":
        return _CudaWorkspace(self)


class _CudaWorkspace(GpuWorkspace):
    def __init__(self, program: CudaExecutable) -> None:
        super().__init__(program, program.blocks)
        self.module, self.kernel, self.fast = program.module, program.kernel, program.fast
        self.constants = [self.cupy.asarray(constant) for constant in program.plan.constants]

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        io, frame, heap, status = (
            x.data.ptr for x in (self.uploaded, self.frame, self.heap, self.status)
        )
        arguments = io, frame, heap, capacity, status
        call = driver.KernelCall(self.kernel, self.blocks, self.plan.threads, self.fast, arguments)
        self.start = call.launcher(cooperative=self.plan.blocks > 1)

    def bind(self, values: Sequence[Value], frozen: Sequence[Value]) -> None:
        cupy, arena, base = self.cupy, self.arena, self.uploaded.data.ptr
        addresses, self.held = [], []
        inputs = [*frozen, *values, *self.constants]
        for value, view, offset in zip(inputs, arena.views, arena.offsets):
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
        self.start(self.stream.ptr)
