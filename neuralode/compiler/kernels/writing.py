"""The CUDA text of one kernel. It takes its arrays as arguments, so equal work gives equal text."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from math import prod
from typing import NamedTuple

from neuralode.compiler.codegen.render import Unit
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.compiler.kernels import shapes
from neuralode.compiler.kernels.grouping import Kernel
from neuralode.compiler.kernels.points import write_points
from neuralode.compiler.kernels.products import write_product
from neuralode.compiler.kernels.reductions import write_reductions
from neuralode.compiler.kernels.row_text import write_rows
from neuralode.compiler.kernels.rows import RowLoop
from neuralode.compiler.kernels.shapes import BLOCK
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.barriers import order_by_phase, place_barriers
from neuralode.compiler.loops.elements import Buffer, Load
from neuralode.compiler.loops.fusion import drop_local_buffers, fuse_block
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.memory import Needs, allocate, in_total
from neuralode.compiler.loops.serial import isolate_scalar_loops
from neuralode.compiler.loops.teams import WARP, Team

_NAME = re.compile(r"\b(bs|b|s|c|function)\d+")


class Written(NamedTuple):
    source: str
    takes: Sequence[Buffer | int]
    blocks: int
    threads: int
    fast: int
    scratch: Needs  # of each block


@cache
def _header(name: str) -> str:
    return resources.files(f"{__package__}.headers").joinpath(name).read_text()


def write(statement: Kernel | ir.Routine, gpu: shapes.Abilities) -> Written:
    if isinstance(statement, ir.Routine):
        return _routine(statement)
    buffers = [x for x in dict.fromkeys(ir.buffers_used(statement)) if x.is_passed]
    changed = {x.buffer for x in statement.targets() if isinstance(x, Load)}
    loops = [s for s in statement.body if isinstance(s, Loop)]
    in_order = statement.kind in ("small", "map")
    program, needs = _own_program(statement, gpu.fast_bytes)
    team, (main, member) = program.main.team, in_total(needs)
    unit = Unit(Vectors(1, 0, {}), needs)
    for function in program.functions:
        unit.function(function)
    # Across a barrier other threads change these arrays, which `restrict` would deny.
    parameters = [
        unit.declaration(x, "" if in_order and x in changed else "__restrict__ ") for x in buffers
    ]
    blocks, threads, fast, headers = 1, team.threads, max(main.fast, member.fast), []
    bounds = ""
    with unit.definition(
        f"INLINE void body({', '.join(['CONTEXT', *parameters])})", team
    ) as writer:
        for x in buffers:
            aligned = f"__builtin_assume_aligned({x.name}, 16)"
            writer.code.line(f"{x.name} = ({C_TYPES[x.dtype]} *){aligned};")
        writer.block(program.main.body if in_order else statement.prologue)
        if statement.kind == "map":
            (only,) = program.maps
            blocks = -(-only.workers // only.team.per_block)
        elif statement.kind == "points":
            blocks = write_points(writer, loops[0])
        elif statement.kind == "reduction":
            blocks, fast = write_reductions(writer, loops)
        elif isinstance(first := statement.body[0], RowLoop):
            blocks, threads, fast = write_rows(writer, first)
            headers, bounds = ["rows.h"], f", {first.resident}" * bool(first.resident)
        elif statement.kind == "product":
            blocks, tile, fast = write_product(writer, loops[0], gpu)
            threads, headers = tile.threads, ["product.h", *["warpgroups.h"] * tile.in_groups]
            bounds = f", {tile.resident}"
    entry = _entry("body(PASS(frame, heap), ", buffers, f"__launch_bounds__({threads}{bounds}) ")
    text = "\n\n".join([*unit.declarations, *unit.definitions, entry])
    names: dict[str, str] = {}
    text = _NAME.sub(lambda x: names.setdefault(x[0], f"{x[1]}{len(names)}"), text)
    return Written(
        "\n\n".join([unit.start(True), *map(_header, headers), text, ""]),
        buffers,
        blocks,
        threads,
        fast,
        member,
    )


def _entry(call: str, takes: Sequence[Buffer | int], bounds: str = "") -> str:
    """The kernel itself, which finishes `call` with what it `takes`.

    It may start before the kernel that it follows has ended, and then waits. So its own pointers
    are not `restrict`, which would let loads pass that wait.
    """
    types = [f"{C_TYPES[x.dtype]} *" if isinstance(x, Buffer) else "i32 " for x in takes]
    parameters = ", ".join(["CONTEXT", *(f"{type}a{k}" for k, type in enumerate(types))])
    arguments = (call + ", ".join(f"a{k}" for k in range(len(takes)))).rstrip(", ")
    return (
        f'extern "C" __global__ void {bounds}run({parameters}) {{ await_inputs(); {arguments}); }}'
    )


def _own_program(kernel: Kernel, fast_bytes: int) -> tuple[ir.Program, dict[Team, Needs]]:
    """The kernel as a program of the one-kernel schedule, with what memory is its own."""
    if kernel.kind == "small":
        sizes = [prod(s.shape) for s in kernel.inside() if isinstance(s, Loop)]
        team = Team("block", threads=BLOCK if max(sizes, default=1) > WARP else WARP)
    else:
        team = Team("grid", threads=BLOCK)
    body = kernel.prologue + kernel.body + kernel.epilogue
    program = ir.Program(ir.Function("main", team, body=body), _callees(body), [], {})
    if kernel.kind not in ("small", "map"):
        return program, {team: Needs()}
    for function in program.functions:
        fuse_block(function.body, function.team)
        drop_local_buffers(function.body)
    order_by_phase(program)
    isolate_scalar_loops(program)
    needs = allocate(program, fast_bytes)
    place_barriers(program)
    if kernel.kind == "map":  # the end of the kernel is its barrier
        body[:] = [s for s in body if not isinstance(s, ir.Barrier)]
    return program, needs


def _callees(block: ir.Block) -> list[ir.Function]:
    """The functions that `block` reaches, each after those that it calls."""
    called = dict.fromkeys(s.function for s in ir.statements(block) if isinstance(s, ir.Call))
    return list(dict.fromkeys(x for f in called for x in (*_callees(f.body), f)))


def _routine(routine: ir.Routine) -> Written:
    unit = Unit(Vectors(1, 0, {}), {})
    takes: list[Buffer | int] = [*(x.buffer for x in routine.arrays), *routine.numbers]
    entry = _entry(f"{routine.name}(", takes)
    source = "\n\n".join([unit.start(True), _header("routines.h"), entry, ""])
    return Written(source, takes, -(-routine.threads // BLOCK), BLOCK, 8 * BLOCK, Needs())
