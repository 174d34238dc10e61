"""Loops that the threads of a GPU block, or of the whole GPU, share out."""

from math import prod

from neuralode.compiler.expressions import Expressions, Point, Text, identity
from neuralode.compiler.loops import REDUCED, Loop, Reduce, runs_along
from neuralode.compiler.teams import GRID_THREADS, WARP, Team, round_up
from neuralode.compiler.text import C_TYPES, Code
from neuralode.tracing.ir import Shape


def thread_and_count(team: Team) -> tuple[str, str]:
    """C for this thread's number in its team, and for the team's size."""
    if team.kind == "block":
        return "(i32)threadIdx.x", str(team.threads)
    return f"(i32)(blockIdx.x * {team.threads} + threadIdx.x)", f"(i32)gridDim.x * {team.threads}"


def unravel(code: Code, flat: str, shape: Shape, first_axis: int = 0) -> dict[int, tuple[str, int]]:
    """The axes' positions at a row-major index."""
    axes = {}
    for axis, n in enumerate(shape):
        if n > 1:
            below = prod(shape[axis + 1 :])
            text = f"(unsigned){flat}" + (f" / {below}u" if below > 1 else "")
            text += f" % {n}u" if prod(shape[:axis]) > 1 else ""
            axes[first_axis + axis] = code.temporary("i32", text), 0
    return axes


def _group_size(team: Team, points: int, reduction: Reduce) -> int:
    """How many neighbouring threads share one result: more if there are threads to spare."""
    terms = prod(reduction.extents) // reduction.parts
    threads = team.threads if team.kind == "block" else GRID_THREADS
    if (
        team.kind == "grid"
        and terms >= 8
        and runs_along(reduction.body, REDUCED + len(reduction.extents) - 1)
    ):
        threads *= 8  # neighbours should read neighbouring addresses
    elif reduction.parts > 1:
        return 1
    size = 1
    while size < WARP and 2 * size * points <= threads and terms >= 8 * size:
        size *= 2
    return size


def _reduce(writer: Expressions, reduction: Reduce, point: Point, lane: str, size: int) -> Text:
    """The reduction at `point`, with the same bits in each of the `size` threads of its group."""
    code, dtype, terms = writer.code, reduction.dtype, prod(reduction.extents)
    start = writer.value(identity(reduction), point).code
    total, k = Text(code.variable(C_TYPES[dtype], start), dtype), code.name("k")
    first = (
        f"{writer.value(reduction.part, point).code} * {size} + {lane}" if reduction.part else lane
    )
    step = size * reduction.parts
    turns = -(-terms // step)
    code.line(f"#pragma unroll {turns if turns <= 32 else 8}")
    with code.block(f"for (i32 {k} = 0; {k} < {turns}; {k}++)"):
        term = code.temporary("i32", f"{k} * {step} + {first}")
        with code.block(f"if ({term} < {terms})" if terms % step else ""):
            at = point.moved(unravel(code, term, reduction.extents, REDUCED))
            code.line(
                f"{total.code} = {writer.combined(reduction.kind, total, reduction.body, at).code};"
            )
    for bit in range(size.bit_length() - 1):
        other = code.variable(C_TYPES[dtype], f"__shfl_xor_sync(~0u, {total.code}, {1 << bit})")
        both = writer.operation_text(reduction.kind, [total, Text(other, dtype)], dtype)
        code.line(f"{total.code} = {both.code};")
    return total


def reduced_value(writer: Expressions, reduction: Reduce) -> Point:
    """Every warp works out a reduction to one scalar for itself, which needs no barrier."""
    terms, size = prod(reduction.extents), 1
    while size < WARP and terms >= 8 * size:
        size *= 2
    point = Point()
    point.reduced = _reduce(writer, reduction, point, f"(i32)(threadIdx.x % {size})", size)
    return point


def write_loop(writer: Expressions, loop: Loop) -> None:
    """Point n goes to thread n of the team, or with a reduction, to its group n."""
    code, team, reduction, points = writer.code, writer.team, loop.reduction, prod(loop.shape)
    size = _group_size(team, points, reduction) if reduction else 1
    # Whole warps enter, since the threads of a group exchange their sums.
    limit = round_up(points * size, WARP) if size > 1 else points
    (thread, threads), n = thread_and_count(team), code.name("n")
    if limit <= team.threads:
        header, index = f"if ({thread} < {limit})", thread
    else:
        header, index = f"for (i32 {n} = {thread}; {n} < {limit}; {n} += {threads})", n
    with code.block(header):
        flat = index if size == 1 else code.temporary("i32", f"min({index} / {size}, {points - 1})")
        point = Point(unravel(code, flat, loop.shape))
        if reduction:
            lane = f"{index} % {size}" if size > 1 else "0"
            point.reduced = _reduce(writer, reduction, point, lane, size)
        with code.block(
            f"if ({index} % {size} == 0 && {index} < {points * size})" if size > 1 else ""
        ):
            for store in loop.stores:
                writer.store(store, point)
    code.forget()
