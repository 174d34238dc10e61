"""Running a program that is many CUDA kernels, as one CUDA graph with its loops and branches."""

import json
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import partial
from typing import Any

import numpy as np

from neuralode.compiler import building
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.kernels import steps
from neuralode.compiler.kernels.shapes import Abilities
from neuralode.compiler.kernels.steps import (
    Argument,
    Conditional,
    DenseCall,
    Fourier,
    Joined,
    Launch,
)
from neuralode.compiler.runtime import cusolver, driver, gpu_meter, nvrtc
from neuralode.compiler.runtime.driver import CudaGraph, KernelCall
from neuralode.compiler.runtime.gpu_memory import GpuExecutable, GpuWorkspace, packed
from neuralode.tracing import devices
from neuralode.tracing.ir import Value
from neuralode.tracing.primitives.composites import spectrum_shape

GATHERED_BYTES = 2**16  # smaller arguments are copied by one kernel, a block for each
SETS_CONDITION, GATHERS = -1, -2  # the numbers of these two kernels
SET_CONDITION = f"""
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);
extern "C" __global__ void run0(
    unsigned long long condition, const unsigned char *flag, long long *status, int price) {{
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  unsigned long long *const launched = (unsigned long long *)status + {gpu_meter.LAUNCHED};
  const bool is_spent = price &&
      (long long)atomicAdd(launched, price) + price + status[{gpu_meter.LONGEST}] >
      status[{gpu_meter.LIMIT}];
  cudaGraphSetConditional(condition, *flag && !is_spent);
}}
"""
GATHERING = """
struct alignas(16) Piece { long long halves[2]; };
struct Copy { char *to; const char *from; long long bytes; };
extern "C" __global__ void run0(const Copy *copies) {
  const Copy own = copies[blockIdx.x];
  const int pieces = (unsigned long long)own.from % 16 ? 0 : own.bytes / 16;
  for (int k = threadIdx.x; k < pieces; k += 256) ((Piece *)own.to)[k] = ((Piece *)own.from)[k];
  for (int k = 16 * pieces + threadIdx.x; k < own.bytes; k += 256) own.to[k] = own.from[k];
}
"""


class GraphExecutable(GpuExecutable):
    def __init__(self, prepared: Lowerable, device: int) -> None:
        gpu = nvrtc.target(device)

        def make() -> tuple[bytes, building.LaunchPlan]:
            abilities = Abilities(gpu.fast_bytes, gpu.architecture == "sm_90a")
            sources, plan = building.generate_kernels(prepared, abilities)
            return json.dumps(sources).encode(), plan

        listed, plan = building.cached(gpu.key("kernels", *building.identity(prepared)), make)
        super().__init__(prepared, plan)
        # An older driver has no graph for the whole program, and the host launches each kernel.
        self.whole = driver.version() >= driver.CONDITIONALS_SINCE
        self.overlaps = gpu.generation >= 90  # see `await_inputs` in prelude.h
        modules = [*nvrtc.modules(json.loads(listed)), (GATHERING, [GATHERS])]
        if self.whole:
            modules.append((SET_CONDITION, [SETS_CONDITION]))
        binaries = nvrtc.build_each([source for source, _ in modules], gpu)
        self.modules = list(map(driver.LoadedModule, binaries))
        self.kernels = {
            number: module.kernel(f"run{k}", gpu.fast_bytes)
            for module, (_, numbers) in zip(self.modules, modules)
            for k, number in enumerate(numbers)
        }

    def new_workspace(self) -> "_GraphWorkspace":
        return _GraphWorkspace(self)


class _GraphWorkspace(GpuWorkspace):
    """A graph holds addresses, so arguments and results are copied to and from fixed places."""

    def __init__(self, program: GraphExecutable) -> None:
        super().__init__(program, program.plan.blocks)
        self.kernels, self.whole, self.overlaps = program.kernels, program.whole, program.overlaps
        self.modules = program.modules  # which must outlive the graphs of their kernels
        self.plans: dict[str, Any] = {}
        self.captures: dict[str, bool] = {}
        given, small = program.types[: program.first_output], self.arena.offsets
        offsets, size = packed([t._replace(ref=k is not None) for t, k in zip(given, small)])
        self.large = self.cupy.cuda.alloc(size + self.output_bytes)
        self.fixed_output = self.large + size
        self.places = [
            self.large + offset if staged is None else self.uploaded.data + staged
            for offset, staged in zip(offsets, small)
        ]
        self.addresses = [x.ptr for x in self.places] + self.output_addresses(self.fixed_output.ptr)
        self.arena.table[:] = self.addresses
        # The kernel reads its list where it is, in the host's memory.
        self.copies = self.cupy.cuda.alloc_pinned_memory(24 * len(given) + 8)
        self.listed = np.frombuffer(self.copies, np.uint64, 3 * len(given))
        self._copy_in(len(program.input_types), self.plan.constants)
        self.stream.synchronize()  # before the list is written again

    def grow(self, capacity: int) -> None:
        self.ready: list[steps.Node] | None = None
        super().grow(capacity)

    def _copy_in(self, first: int, values: Sequence[Value]) -> None:
        self.held, pending = [], []
        listed: list[int] = []
        for value, view, place in zip(values, self.arena.views[first:], self.places[first:]):
            if view is None or isinstance(value, self.cupy.ndarray):
                self.held.append(array := self.contiguous(value))
                if array.nbytes <= GATHERED_BYTES:
                    listed += place.ptr, array.data.ptr, array.nbytes
                else:
                    pending.append((place, array))
            else:
                view[...] = value
        self.upload()
        if listed:
            self.listed[: len(listed)] = listed
            gather = KernelCall(self.kernels[GATHERS], len(listed) // 3, 256, 0, [self.copies.ptr])
            gather.launch(self.stream.ptr)
        for place, array in pending:
            place.copy_from_device_async(array.data, array.nbytes, self.stream)

    def bind(self, values: Sequence[Value], frozen: Sequence[Value]) -> None:
        self._copy_in(0, [*frozen, *values])
        self.output = self.cupy.cuda.alloc(self.output_bytes)

    def enqueue(self) -> None:
        if self.ready is None:
            self.ready = steps.joined(self.plan.nodes or [], self._fits_a_graph, self._as_graph)
        steps.in_order(self.ready, self._perform, self._is_set)
        self.output.copy_from_device_async(self.fixed_output, self.output_bytes, self.stream)

    def _fits_a_graph(self, step: steps.Step) -> bool:
        """The host makes the other steps itself, and runs the loops and branches around them."""
        if not self.whole or not isinstance(step, DenseCall):
            return self.whole
        if step.name in cusolver.WAIT_FOR_THE_GPU:
            return False
        if (key := str(step[:3])) not in self.captures:  # it depends on the library's version
            work = self._planned(step)
            with self.cupy.cuda.Stream(non_blocking=True) as stream:
                self.captures[key] = driver.can_be_captured(stream.ptr, work)
        return self.captures[key]

    def _as_graph(self, nodes: list[steps.Node]) -> Joined:
        self._add(graph := CudaGraph(), nodes)
        return Joined(driver.ReadyGraph(graph).launch)

    def _perform(self, step: steps.Step) -> None:
        if isinstance(step, Joined):
            return step.launch(self.stream.ptr)
        gpu_meter.count_launch()
        if isinstance(step, Launch):
            return self._call(step).launch(self.stream.ptr)
        return self._planned(step)()

    def _is_set(self, flag: Argument) -> bool:
        gpu_meter.count_launch()
        gpu_meter.wait(self.stream)
        return bool(self._array(flag, (), np.dtype(bool)))

    def _address(self, argument: Argument) -> int:
        frame, heap = self.frame.data.ptr, self.heap.data.ptr
        return steps.address(argument, self.addresses, frame, heap, self.capacity)

    def _array(self, argument: Argument, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        cuda, size = self.cupy.cuda, int(np.prod(shape)) * dtype.itemsize
        memory = cuda.UnownedMemory(self._address(argument), size, None, self.frame.device.id)
        return self.cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    def _call(self, launch: Launch) -> KernelCall:
        main = self.plan.memory.main  # a kernel's own memory lies behind the program's
        scratch = self._address(("frame", main.frame)), self._address(("heap", main.heap))
        context = [self.uploaded.data.ptr, *scratch, self.capacity, self.status.data.ptr]
        blocks = min(launch.blocks, self.blocks) if launch.has_scratch else launch.blocks
        arguments = [*context, *map(self._address, launch.arguments)]
        return KernelCall(
            self.kernels[launch.kernel], blocks, launch.threads, launch.fast, arguments
        )

    def _planned(self, step: Fourier | DenseCall) -> Callable[[], None]:
        """What queues a library's work on the current stream."""
        if isinstance(step, Fourier):
            return self._transform(step)
        if (key := str(step[:3])) not in self.plans:
            self.plans[key] = cusolver.DensePlan(step.name, np.dtype(step.dtype), step.numbers)
        plan, addresses = self.plans[key], list(map(self._address, step.arrays))
        return lambda: plan.enqueue(addresses, self.cupy.cuda.get_current_stream().ptr)

    def _transform(self, fourier: Fourier) -> Callable[[], None]:
        lengths, real = tuple(fourier.lengths), np.dtype(fourier.dtype)
        pairs = np.result_type(real, np.complex64)
        sides = [
            ((fourier.batch, *lengths), real if fourier.real else pairs),
            ((fourier.batch, *spectrum_shape(lengths, fourier.real)[:-1]), pairs),
        ]
        source, target = (
            self._array(argument, *side)
            for argument, side in zip(fourier[:2], sides[::-1] if fourier.inverse else sides)
        )
        if (key := str(fourier[2:])) not in self.plans:
            kind = "C2C" if not fourier.real else "C2R" if fourier.inverse else "R2C"
            self.plans[key] = _planner()(source, lengths, tuple(range(1, source.ndim)), kind)
        return partial(self.plans[key].fft, source, target, 1 if fourier.inverse else -1)

    def _add_captured(
        self, graph: CudaGraph, after: list[c_void_p], step: Fourier | DenseCall
    ) -> list[c_void_p]:
        work = self._planned(step)  # planning allocates, which a capture forbids
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            return graph.add_captured(after, stream.ptr, work)

    def _add(self, graph: CudaGraph, nodes: Sequence[steps.Node]) -> list[c_void_p]:
        """Returns the nodes that nothing waits for."""
        added: list[list[c_void_p]] = []
        for action, earlier in nodes:
            after = [node for k in earlier for node in added[k]]
            if isinstance(action, Launch):
                added.append([graph.add_kernel(after, self._call(action), self.overlaps)])
            elif isinstance(action, Conditional):
                added.append([self._add_conditional(graph, after, action)])
            else:
                assert not isinstance(action, Joined)
                added.append(self._add_captured(graph, after, action))
        awaited = {k for node in nodes for k in node.after}
        return [node for k, own in enumerate(added) if k not in awaited for node in own]

    def _add_conditional(
        self, graph: CudaGraph, after: list[c_void_p], action: Conditional
    ) -> c_void_p:
        condition = graph.new_condition()
        price = gpu_meter.KERNEL_WORK * (1 + len(action.then)) * action.repeats
        arguments = [condition, self._address(action.flag), self.status.data.ptr, price]
        test = KernelCall(self.kernels[SETS_CONDITION], 1, 1, 0, arguments)
        node, bodies = graph.add_conditional(
            [graph.add_kernel(after, test, self.overlaps)],
            condition,
            action.repeats,
            1 + bool(action.otherwise),
        )
        for body, nodes in zip(bodies, (action.then, action.otherwise)):
            last = self._add(body, nodes)
            if action.repeats:
                body.add_kernel(last, test, self.overlaps)
        return node


def _planner() -> Callable[..., Any]:
    try:
        from cupy.cuda import cufft  # noqa: F401  (loads the library)
        from cupyx.scipy.fftpack import get_fft_plan
    except (ImportError, OSError, RuntimeError) as error:
        need = "Fourier transforms of this size need cuFFT"
        raise devices.missing_library(need, "cufft", error) from error
    return get_fft_plan
