"""What a thread keeps on the GPU to run a program, under either schedule."""

from typing import Any

import numpy as np

from neuralode.compiler.loops.memory import MARGIN
from neuralode.compiler.loops.teams import round_up
from neuralode.compiler.runtime import gpu_meter
from neuralode.compiler.runtime.executable import STATUS_WORDS, Arena, Executable
from neuralode.tracing import devices
from neuralode.tracing.ir import Type, Value

DEVICE_ALIGNMENT = 256


def packed(types: list[Type]) -> tuple[list[int], int]:
    """The offsets of arrays that follow one another, and their total bytes. Refs take none."""
    sizes = [0 if t.ref else round_up(t.size * t.dtype.itemsize, DEVICE_ALIGNMENT) for t in types]
    *offsets, total = np.cumsum([0, *sizes]).tolist()
    return offsets, total


class GpuExecutable(Executable):
    def free_bytes(self) -> int:
        cupy = devices.cupy()
        return int(cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())


class GpuWorkspace:
    """All work goes to the current stream, and none is left there when a call returns: the next
    call may come on another stream."""

    def __init__(self, program: Executable, blocks: int) -> None:
        self.cupy = cupy = devices.cupy()
        self.plan, self.output_types, self.blocks = program.plan, program.output_types, blocks
        # Outputs never pass through the arena: marking them as refs keeps their room out of it.
        outputs = [type._replace(ref=True) for type in program.output_types]
        self.arena = Arena(program.types[: program.first_output] + outputs)
        self.uploaded = cupy.empty(self.arena.bytes.size, np.uint8)
        self.status = cupy.zeros(STATUS_WORDS, np.int32)
        # Copies to other host memory would wait for the program, deaf to signals.
        pinned = cupy.cuda.alloc_pinned_memory(self.status.nbytes)
        self.seen = np.frombuffer(pinned, np.int32, STATUS_WORDS)
        gpu_meter.side_stream(self.status.device.id)
        self.offsets, self.output_bytes = packed(program.output_types)
        self.output: Any = None
        self.held: list[object] = []
        self.first_allocator = devices.allocator()
        main, member = self.plan.memory
        self.row_bytes = main.heap + blocks * member.heap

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

    def contiguous(self, value: Value) -> Any:
        if isinstance(value, self.cupy.ndarray) and value.flags.c_contiguous:
            return value
        return self.cupy.ascontiguousarray(self.cupy.asarray(value))

    def output_addresses(self, start: int) -> list[int]:
        """The first output is a word of the status."""
        return [self.status.data.ptr + 8, *(start + offset for offset in self.offsets[1:])]

    def upload(self) -> None:
        self.stream, host = self.cupy.cuda.get_current_stream(), self.arena.bytes
        self.uploaded.data.copy_from_host_async(host.ctypes.data, host.size, self.stream)

    def enqueue(self) -> None:
        """Start the program, which leaves its results in `output`."""
        raise NotImplementedError

    def launch(self) -> list[int]:
        status, seen = self.status.data, (self.seen.ctypes.data, self.seen.nbytes, self.stream)
        with gpu_meter.metered(self.seen):
            try:
                status.copy_from_host_async(*seen)
                self.enqueue()
                status.copy_to_host_async(*seen)
                gpu_meter.wait(self.stream)
            except BaseException:
                gpu_meter.stop(self.stream, self.status)
                raise
        return self.seen.tolist()[:3]

    def results(self, first: int) -> list[Value]:
        new_array, output = self.cupy.ndarray, self.output
        self.output, self.held = None, []
        outputs: list[Any] = [
            None if type.ref else new_array(type.shape, type.dtype, output + offset)
            for type, offset in zip(self.output_types[first:], self.offsets[first:])
        ]
        for position, offset, strides in self.plan.stacks:
            (_, *row), dtype, _ = self.output_types[position]
            start = self.heap.data + offset * self.capacity
            steps = [stride * dtype.itemsize for stride in strides]
            outputs[position - first] = new_array((self.capacity, *row), dtype, start, steps).copy()
        if self.plan.stacks:
            self.stream.synchronize()
        return outputs
