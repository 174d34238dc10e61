"""Running a graph as native code, on the device where its arguments are."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

from neuralode.compiler.graph.passes import prepare, simplify
from neuralode.compiler.graph.pruning import has_activations
from neuralode.compiler.loops.teams import fills_a_gpu
from neuralode.compiler.runtime.cpu import CpuExecutable
from neuralode.compiler.runtime.cuda import CudaExecutable
from neuralode.compiler.runtime.executable import Executable
from neuralode.compiler.runtime.graphs import GraphExecutable
from neuralode.tracing import devices
from neuralode.tracing.ir import Graph, Value

CPU = -1


def device_of(values: Sequence[Value]) -> int:
    """The number of the GPU that holds any of `values`, or `CPU`."""
    if not devices.any_on_device(values):
        return CPU
    used = {devices.number(x) for x in values if devices.is_device_array(x)}
    active = devices.cupy().cuda.runtime.getDevice()
    if used != {active}:
        raise ValueError(
            f"The arrays are on GPUs {sorted(used)}, and GPU {active} is current. Put them on one "
            "device, and work inside `with cupy.cuda.Device(n):`."
        )
    return int(active)


@lru_cache(maxsize=64)
def executable(graph: Graph, device: int, recompute: bool = False) -> Executable:
    """The compiled form of `graph`. With `recompute`, it stores no activations."""
    prepared = prepare(graph, recompute)
    on_gpu = GraphExecutable if device != CPU and fills_a_gpu(prepared.graph) else CudaExecutable
    program = CpuExecutable(prepared) if device == CPU else on_gpu(prepared, device)
    if not recompute and has_activations(simplify(graph)):
        program.leaner = cache(partial(executable, graph, device, True))
    return program


def run(graph: Graph, values: Sequence[Value]) -> list[Value]:
    """Apply `graph` to arrays, on the GPU if any of them is there."""
    return executable(graph, device_of(values))(values)
