"""Loops that the threads of a GPU block, or of the whole GPU, share out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod

from neuralode.compiler.codegen.expressions import Expressions, Point, Text, identity
from neuralode.compiler.codegen.text import C_TYPES, Code
from neuralode.compiler.loops.elements import REDUCED, Expr, Reduce, runs_along
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import GRID_THREADS, WARP, Team, round_up
from neuralode.tracing.ir import Shape

POINTS_AT_ONCE = 16
GUARDED_TERMS = 6  # of a thread's sum, from which it is tried without its guard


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


def _reduce(
    writer: Expressions, reduction: Reduce, points: Sequence[Point], lane: str, size: int
) -> None:
    """Set `reduced` at each point, with the same bits in each of the `size` threads of a group."""
    code, dtype, terms = writer.code, reduction.dtype, prod(reduction.extents)
    start = writer.value(identity(reduction), points[0]).code
    totals = [Text(code.variable(C_TYPES[dtype], start), dtype) for _ in points]
    part = reduction.part and writer.value(reduction.part, points[0]).code
    first, step, k = (
        f"{part} * {size} + {lane}" if part else lane,
        size * reduction.parts,
        code.name("k"),
    )
    turns = -(-terms // step)

    def add_terms(body: Expr, unrolled: int) -> None:
        code.line(f"#pragma unroll {unrolled}")
        with code.block(f"for (i32 {k} = 0; {k} < {turns}; {k}++)"):
            term = code.temporary("i32", f"{k} * {step} + {first}")
            with code.block(f"if ({term} < {terms})" if terms % step else ""):
                axes = unravel(code, term, reduction.extents, REDUCED)
                for point, total in zip(points, totals):
                    new = writer.combined(reduction.kind, total, body, point.moved(axes))
                    code.line(f"{total.code} = {new.code};")

    plain = reduction.unguarded if turns >= GUARDED_TERMS else None
    add_terms((plain or reduction).body, turns if turns <= 32 else 16)
    if plain:
        with code.block(f"if ({' | '.join(f'{x.code} != {x.code}' for x in totals)})"):
            code.line(" = ".join([*(x.code for x in totals), start]) + ";")
            add_terms(reduction.body, 1)
    for point, total in zip(points, totals):
        for bit in range(size.bit_length() - 1):
            other = code.variable(
                C_TYPES[dtype], f"__shfl_xor_sync({lanes_of(writer)}, {total.code}, {1 << bit})"
            )
            both = writer.operation_text(reduction.kind, [total, Text(other, dtype)], dtype)
            code.line(f"{total.code} = {both.code};")
        point.reduced = total


def reduced_value(writer: Expressions, reduction: Reduce) -> Point:
    """Every warp works out a reduction to one scalar for itself, which needs no barrier."""
    terms, size = prod(reduction.extents), 1
    own = 1 if reduction.body.weight > 3 and terms > 4 else 2  # a shuffle costs two plain terms
    while size < min(WARP, writer.team.threads) and terms > own * size:
        size *= 2
    point = Point()
    _reduce(writer, reduction, [point], f"(i32)(threadIdx.x % {size})", size)
    return point


def _run_length(team: Team, loop: Loop) -> int:
    """How many neighbouring points a thread takes at once, which lets it use wide loads.

    Without a reduction it depends on the shape alone, since such loops of one shape must give each
    thread the same points.
    """
    points, last = prod(loop.shape), ([1] + [n for n in loop.shape if n > 1])[-1]
    if loop.reduction and (team.kind == "grid" or loop.reduction.parts > 1):
        return 1
    if team.kind == "grid":
        return 4 if points >= GRID_THREADS and last % 4 == 0 else 1
    runs = (4, 2) if loop.reduction else (4,)
    return next((n for n in runs if points >= n * team.threads and last % n == 0), 1)


def write_loop(writer: Expressions, loop: Loop, busy: int) -> int:
    """Point n goes to thread n of the team. With a reduction it goes to a group of threads, taken
    from beyond the `busy` ones that have work since the last barrier. Returns the new `busy`."""
    code, team, reduction = writer.code, writer.team, loop.reduction
    run = _run_length(team, loop)
    last = max((axis for axis, n in enumerate(loop.shape) if n > 1), default=0)
    shape = tuple(n // run if axis == last else n for axis, n in enumerate(loop.shape))
    points = prod(shape)
    size = _group_size(team, points, reduction) if reduction and run == 1 else 1
    # Whole warps enter, since the threads of a group exchange their sums.
    limit = round_up(points * size, min(WARP, team.threads)) if size > 1 else points
    skipped = busy if reduction else 0

    def row(index: str) -> list[Point]:
        flat = index if size == 1 else code.temporary("i32", f"min({index} / {size}, {points - 1})")
        point = Point(unravel(code, flat, shape))
        first = f"{run} * {point.axes.get(last, ('0', 0))[0]}"
        return [point.moved({last: (first, k)}) for k in range(run)] if run > 1 else [point]

    together = 1 if reduction else POINTS_AT_ONCE // run
    with _shared_out(writer, limit, skipped, together) as indices:
        own, index = [point for index in indices for point in row(index)], indices[0]
        if reduction:
            _reduce(writer, reduction, own, f"{index} % {size}" if size > 1 else "0", size)
        with code.block(
            f"if ({index} % {size} == 0 && {index} < {points * size})" if size > 1 else ""
        ):
            writer.store_all(loop, own)
    unit = team.threads if team.kind == "grid" else WARP
    return max(busy, skipped + round_up(min(limit, GRID_THREADS), unit))


@contextmanager
def _shared_out(writer: Expressions, limit: int, skipped: int, most: int) -> Iterator[list[str]]:
    """A loop in which this thread meets its share of the numbers below `limit`, up to `most` in
    a turn. Those of one turn have all their loads under way together."""
    code, team = writer.code, writer.team
    (thread, threads), n = thread_and_count(team, skipped), code.name("n")
    if limit <= team.threads:
        with code.block(f"if ({thread} < {limit})"):
            yield [thread]
    elif team.kind == "block" and limit % team.threads == 0:  # a known count, which can be unrolled
        count = gcd(limit // team.threads, most)
        step = count * team.threads
        code.line(f"#pragma unroll {min(limit // step, max(8 // count, 1))}")
        with code.block(f"for (i32 {n} = 0; {n} < {limit}; {n} += {step})"):
            starts = range(0, step, team.threads)
            yield [code.temporary("i32", f"{n} + {start} + {thread}") for start in starts]
    else:
        code.line("#pragma unroll 1")
        with code.block(f"for (i32 {n} = {thread}; {n} < {limit}; {n} += {threads})"):
            yield [n]
