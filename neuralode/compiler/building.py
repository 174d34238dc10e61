"""From a graph to source, and to a binary with what the host must know to run it."""

import hashlib
import io
import json
from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neuralode.compiler.codegen.metering import is_metered
from neuralode.compiler.codegen.render import render
from neuralode.compiler.cpu.composites import for_cpu
from neuralode.compiler.cpu.lowering import CpuBuilder
from neuralode.compiler.graph.expanding import expand
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.graph.tiling import tile_rows
from neuralode.compiler.kernels import planning, shapes, steps
from neuralode.compiler.kernels.lowering import KernelBuilder
from neuralode.compiler.kernels.rows import with_chains
from neuralode.compiler.kernels.tiles import with_tiles
from neuralode.compiler.loops import ir, products
from neuralode.compiler.loops.barriers import order_by_phase, place_barriers
from neuralode.compiler.loops.fusion import fuse
from neuralode.compiler.loops.lowering import Builder, lower
from neuralode.compiler.loops.memory import Memory, Needs, allocate, in_total
from neuralode.compiler.loops.serial import isolate_scalar_loops
from neuralode.compiler.loops.sharing import share_loops
from neuralode.compiler.loops.teams import (
    GRID_BLOCK,
    GRID_THREADS,
    WARP,
    Team,
    cpu_team,
    gpu_team,
    is_for_cusolver,
)
from neuralode.compiler.runtime import cache as disk
from neuralode.tracing.ir import Graph, Op, type_of
from neuralode.tracing.primitives.composites import LAPACK


class HeapOutput(NamedTuple):
    """Where an output that is a stack lies in the heap."""

    position: int
    offset: int  # bytes for each row of capacity
    strides: list[int]


class LaunchPlan(NamedTuple):
    """How to launch a program."""

    memory: Memory
    constants: list[np.ndarray]
    stacks: list[HeapOutput]
    threads: int  # of a GPU block; on the CPU, 0 if pool.c is not needed
    blocks: int  # the most GPU blocks that can be kept busy
    nodes: list[steps.Node] | None = None  # if the program is many kernels


def generate(
    prepared: Lowerable, register_bytes: int = 0, fast_bytes: int = 0
) -> tuple[list[str], LaunchPlan]:
    """C for vectors of `register_bytes`, or else CUDA for `fast_bytes` of shared memory."""
    graph = for_cpu(prepared.graph) if register_bytes else expand(prepared.graph)
    team = cpu_team(graph, register_bytes) if register_bytes else gpu_team(graph)
    builder = Builder if team.on_gpu else CpuBuilder
    program = lower(tile_rows(graph, team), team, prepared.reported, builder)
    fuse(program)
    if team.on_gpu:
        order_by_phase(program)
        isolate_scalar_loops(program)
    else:
        share_loops(program)
    needs = allocate(program, fast_bytes)
    memory = in_total(needs)
    if products.in_program(program):
        memory.main.fast = products.FAST_BYTES
    if team.on_gpu:
        place_barriers(program)
    plan = LaunchPlan(
        memory,
        program.constants,
        _stacks(program, graph),
        team.threads if team.on_gpu else int(is_metered(program)),
        _useful_blocks(program, team),
    )
    return render(program, needs, register_bytes), plan


def generate_kernels(prepared: Lowerable, gpu: shapes.Abilities) -> tuple[list[str], LaunchPlan]:
    """The source of each kernel, for the schedule that launches many."""
    graph, team = expand(prepared.graph, _is_large), Team("kernels", threads=GRID_BLOCK)
    graph = with_chains(with_tiles(graph), gpu.fast_bytes)
    program = lower(graph, team, prepared.reported, KernelBuilder)
    sources, nodes, memory = planning.plan(program, gpu)
    blocks = GRID_THREADS // GRID_BLOCK
    return sources, LaunchPlan(memory, program.constants, _stacks(program, graph), 0, blocks, nodes)


def _is_large(op: Op) -> bool:
    """Whether a composite operation deserves a kernel of its own."""
    if op.primitive is LAPACK:
        return is_for_cusolver(op)
    sizes = [type_of(x).size for x in (*op.args, *op.outs)]
    trivial = min(op.params.get("lengths", [2])) == 1 or min(sizes) <= 1
    return max(sizes) >= shapes.LEAST_COMPOSITE and not trivial


def _stacks(program: ir.Program, graph: Graph) -> list[HeapOutput]:
    return [
        HeapOutput(k, x.buffer.offset, [dict(x.strides).get(axis, 0) for axis in range(len(shape))])
        for k, x in program.stacks.items()
        for shape in [graph.output_types[k].shape]
    ]


def _useful_blocks(program: ir.Program, team: Team) -> int:
    if team.kind != "grid":
        return 1
    counts = [1]
    for owner, s in program.walk():
        if isinstance(s, ir.Map):
            counts.append(-(-s.workers // max(WARP // s.team.threads, 1)))
        elif isinstance(s, ir.Loop) and owner == team:
            counts.append(-(-min(prod(s.shape) * WARP, s.work // 4) // team.threads))
    return max(counts)


@cache
def _version() -> str:
    """A digest of all the source that shapes a binary, so that no upgrade meets an older one."""
    package = Path(__file__).parents[1]
    files = sorted(
        path
        for layer in ("compiler", "autodiff", "tracing", "linalg")
        for path in (package / layer).rglob("*")
        if path.suffix in (".py", ".h", ".c")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def identity(prepared: Lowerable) -> tuple[str, ...]:
    """All that fixes the source of a program, beside its target."""
    return _version(), prepared.graph.fingerprint, str(prepared.reported)


def cached(key: str, make: Callable[[], tuple[bytes, LaunchPlan]]) -> tuple[bytes, LaunchPlan]:
    """A binary and its plan from the disk, or else from `make`."""
    stored = disk.read(key)
    if stored is not None:
        return _decode(stored)
    binary, plan = make()
    disk.write(key, _encode(binary, plan))
    return binary, plan


def _encode(binary: bytes, plan: LaunchPlan) -> bytes:
    facts: dict[str, Any] = plan._asdict()
    facts |= {"memory": [vars(needs) for needs in plan.memory], "constants": len(plan.constants)}
    file = io.BytesIO()
    file.write(json.dumps(facts).encode() + b"\n")
    for constant in plan.constants:
        np.save(file, constant)
    return file.getvalue() + binary


def _decode(stored: bytes) -> tuple[bytes, LaunchPlan]:
    file = io.BytesIO(stored)
    facts = json.loads(file.readline())
    facts["memory"] = Memory(*(Needs(**needs) for needs in facts["memory"]))
    facts["constants"] = [np.load(file) for _ in range(facts["constants"])]
    facts["stacks"] = [HeapOutput(*stack) for stack in facts["stacks"]]
    facts["nodes"] = facts["nodes"] and steps.from_json(facts["nodes"])
    return file.read(), LaunchPlan(**facts)
