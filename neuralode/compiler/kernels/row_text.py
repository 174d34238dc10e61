"""The text of a kernel that takes rows through a chain. Its sums are in rows.h."""

from neuralode.compiler.codegen.render import Writer
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.kernels.rows import PATCH, TEAM, THREADS, RowLoop
from neuralode.compiler.kernels.steps import LONG_UNROLLED
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.fusion import fuse_block
from neuralode.compiler.loops.teams import Team


def write_rows(writer: Writer, loop: RowLoop) -> tuple[int, int, int]:
    """Returns the number of blocks, their threads, and their bytes of shared memory."""
    code = writer.code
    if loop.is_long:
        code.line(LONG_UNROLLED)
    fuse_block(loop.body, TEAM)
    for buffer in (x for statement in loop.body for x in ir.buffers_used(statement)):
        if buffer.team == TEAM and buffer.space == "frame":
            buffer.space = "local"
    block = Writer(writer.unit, Team("block", threads=THREADS), code, False)
    block.block([*loop.weights, ir.Barrier()])
    thread, tile = Writer(writer.unit, TEAM, code, False), code.name("n")
    thread.declare_locals(loop.body)
    code.line(f"const i32 {loop.thread.name} = threadIdx.x;")
    fast, own = loop.staging, loop.own
    if own is not None:
        element, patches = C_TYPES[own.dtype], sum(x.down * x.across for x in loop.patches)
        code.line(f"Sums<{element}, {THREADS}, {own.size}, {patches}, {loop.pitch}> sums;")
        code.line(f"sums.start(({element} *)(fast + {loop.staging}));")
        first = 0
        for x in loop.patches:
            code.line(f"sums.assign({first}, {', '.join(str(int(n)) for n in x)});")
            first += x.down * x.across
        for k in range(own.size):
            code.line(f"{own.name}[{k}] = 0;")
        at_the_end = max(THREADS * (own.size | 1), max(patches, THREADS) * PATCH**2)
        fast += max(THREADS * loop.pitch, at_the_end) * own.dtype.itemsize
    tiles = -(-loop.rows // THREADS)
    code.line("#pragma unroll 1")
    header = f"for (i32 {tile} = blockIdx.x; {tile} < {tiles}; {tile} += {loop.count})"
    with code.block(header if own else f"for (i32 {tile} = blockIdx.x;;)"):
        code.line(f"const i32 {loop.row.name} = {tile} * {THREADS} + threadIdx.x;")
        with code.block(f"if ((unsigned){loop.row.name} < {loop.rows}u)"):
            thread.block(loop.body)
        code.line(f"sums.add({loop.rows} - {tile} * {THREADS});" if own else "break;")
    if own is not None and loop.totals is not None:
        totals = writer.pointer(loop.totals.buffer)
        code.line(f"sums.finish({own.name if own.size else 0}, {totals});")
    return loop.count, THREADS, fast
