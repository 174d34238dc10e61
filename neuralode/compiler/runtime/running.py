"""Running a graph as native code, on the device where its arguments are."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

from neuralode.autodiff.activations import Stored
from neuralode.compiler.graph.passes import Lowerable, prepare, simplify, with_maps_as_loops
from neuralode.compiler.graph.pruning import activations_in
from neuralode.compiler.kernels.tiles import gains_from_tiles
from neuralode.compiler.loops.teams import fills_a_gpu, has_few_long_members, outgrows_a_block
from neuralode.compiler.progress import compiling, warn_if_unrolled
from neuralode.compiler.runtime.cpu import CpuExecutable
from neuralode.compiler.runtime.cuda import CudaExecutable
from neuralode.compiler.runtime.executable import Executable
from neuralode.compiler.runtime.graphs import GraphExecutable
from neuralode.tracing import devices
from neuralode.tracing.ir import Graph, Value

CPU = -1
SMALL_ACTIVATIONS = 2**28  # bytes of stacks, beyond which their speed is not worth their room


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
@compiling()
def executable(graph: Graph, device: int, most: Stored = Stored.ALL) -> Executable:
    """The compiled form of `graph`, which stores these activations at `most`."""
    kinds = [kind for kind in activations_in(simplify(graph)) if kind <= most]
    stored = max(kinds, default=Stored.NONE)
    prepared = prepare(graph, stored)
    warn_if_unrolled(prepared.graph)
    program = CpuExecutable(prepared) if device == CPU else _for_gpu(prepared, device)
    if stored:
        program.leaner = cache(partial(executable, graph, device, Stored(stored - 1)))
    if stored is Stored.ALL:
        program.most_bytes = SMALL_ACTIVATIONS
    return program


def _for_gpu(prepared: Lowerable, device: int) -> Executable:
    prepared = large_members_in_turn(prepared)
    graph = prepared.graph
    is_many = fills_a_gpu(graph) or gains_from_tiles(graph) or has_few_long_members(graph)
    return (GraphExecutable if is_many else CudaExecutable)(prepared, device)


def large_members_in_turn(prepared: Lowerable) -> Lowerable:
    """A map gives each member one block at most, which would leave most of the GPU idle."""
    return prepared._replace(graph=with_maps_as_loops(prepared.graph, outgrows_a_block))


def run(graph: Graph, values: Sequence[Value]) -> list[Value]:
    """Apply `graph` to arrays, on the GPU if any of them is there."""
    return executable(graph, device_of(values))(values)
