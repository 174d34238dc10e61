"""Loops that the threads of a GPU block, or of the whole GPU, share out."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from neuralode.compiler.expressions import Expressions, Point, Text, identity
from neuralode.compiler.loops import REDUCED, Loop, Reduce, runs_along
from neuralode.compiler.teams import GRID_THREADS, WARP, Team, round_up
from neuralode.compiler.text import C_TYPES, Code
from neuralode.tracing.ir import Shape


def thread_and_count(team: Team, skipped: int = 0) -> tuple[str, str]:
    """C for this thread's number in its team, and for the team's size.

    Numbering starts after the first `skipped` threads (whole warps, or blocks), and wraps round.
    """
    threads = team.threads
    if team.is_group:
        return f"(i32)(threadIdx.x % {threads})", str(threads)
    if team.kind == "block":
        turned = f"((threadIdx.x + {-skipped % threads}) % {threads})"
        return f"(i32){turned if skipped % threads else 'threadIdx.x'}", str(threads)
    turned = f"(blockIdx.x + {skipped // threads} * (gridDim.x - 1)) % gridDim.x"
    block = turned if skipped else "blockIdx.x"
    return f"(i32)({block} * {threads} + threadIdx.x)", f"(i32)gridDim.x * {threads}"


def lanes_of(writer: Expressions) -> str:
    """C for the lanes of this warp that run together. Groups in one warp keep in step."""
    return writer.mask.code if writer.team.is_group else "~0u"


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
    code.line(f"#pragma unroll {turns if turns <= 32 else 16}")
    with code.block(f"for (i32 {k} = 0; {k} < {turns}; {k}++)"):
        term = code.temporary("i32", f"{k} * {step} + {first}")
        with code.block(f"if ({term} < {terms})" if terms % step else ""):
            at = point.moved(unravel(code, term, reduction.extents, REDUCED))
            code.line(
                f"{total.code} = {writer.combined(reduction.kind, total, reduction.body, at).code};"
            )
    for bit in range(size.bit_length() - 1):
        other = code.variable(
            C_TYPES[dtype], f"__shfl_xor_sync({lanes_of(writer)}, {total.code}, {1 << bit})"
        )
        both = writer.operation_text(reduction.kind, [total, Text(other, dtype)], dtype)
        code.line(f"{total.code} = {both.code};")
    return total


def reduced_value(writer: Expressions, reduction: Reduce) -> Point:
    """Every warp works out a reduction to one scalar for itself, which needs no barrier."""
    terms, size = prod(reduction.extents), 1
    while size < min(WARP, writer.team.threads) and terms >= 8 * size:
        size *= 2
    point = Point()
    point.reduced = _reduce(writer, reduction, point, f"(i32)(threadIdx.x % {size})", size)
    return point


def _run_length(team: Team, loop: Loop) -> int:
    """How many neighbouring points a thread takes at once, which lets it use wide loads.

    It depends on the shape alone, since loops of one shape must give each thread the same points.
    """
    points = prod(loop.shape)
    long = points >= (GRID_THREADS if team.kind == "grid" else 4 * team.threads)
    return 4 if long and not loop.reduction and [n for n in loop.shape if n > 1][-1] % 4 == 0 else 1


def write_loop(writer: Expressions, loop: Loop, busy: int) -> int:
    """Point n goes to thread n of the team. With a reduction it goes to a group of threads, taken
    from beyond the `busy` ones that have work since the last barrier. Returns the new `busy`."""
    code, team, reduction = writer.code, writer.team, loop.reduction
    run = _run_length(team, loop)
    last = max((axis for axis, n in enumerate(loop.shape) if n > 1), default=0)
    shape = tuple(n // run if axis == last else n for axis, n in enumerate(loop.shape))
    points = prod(shape)
    size = _group_size(team, points, reduction) if reduction else 1
    # Whole warps enter, since the threads of a group exchange their sums.
    limit = round_up(points * size, min(WARP, team.threads)) if size > 1 else points
    skipped = busy if reduction else 0
    with _shared_out(writer, limit, skipped) as index:
        flat = index if size == 1 else code.temporary("i32", f"min({index} / {size}, {points - 1})")
        point = Point(unravel(code, flat, shape))
        if reduction:
            lane = f"{index} % {size}" if size > 1 else "0"
            point.reduced = _reduce(writer, reduction, point, lane, size)
        with code.block(
            f"if ({index} % {size} == 0 && {index} < {points * size})" if size > 1 else ""
        ):
            first = f"{run} * {point.axes.get(last, ('0', 0))[0]}"
            row = [point.moved({last: (first, k)}) for k in range(run)] if run > 1 else [point]
            writer.store_all(loop, row)
    unit = team.threads if team.kind == "grid" else WARP
    return max(busy, skipped + round_up(min(limit, GRID_THREADS), unit))


@contextmanager
def _shared_out(writer: Expressions, limit: int, skipped: int) -> Iterator[str]:
    """A loop in which this thread meets its share of the numbers below `limit`."""
    code, team = writer.code, writer.team
    (thread, threads), n = thread_and_count(team, skipped), code.name("n")
    if limit <= team.threads:
        with code.block(f"if ({thread} < {limit})"):
            yield thread
    elif team.kind == "block" and limit % team.threads == 0:  # a known count, which can be unrolled
        code.line(f"#pragma unroll {min(limit // team.threads, 8)}")
        with code.block(f"for (i32 {n} = 0; {n} < {limit}; {n} += {threads})"):
            yield code.temporary("i32", f"{n} + {thread}")
    else:
        code.line("#pragma unroll 1")
        with code.block(f"for (i32 {n} = {thread}; {n} < {limit}; {n} += {threads})"):
            yield n
