"""Loops that the threads of a GPU block, or of the whole GPU, share out."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from neuralode.compiler import products
from neuralode.compiler.expressions import Expressions, Point, Text, identity
from neuralode.compiler.loops import REDUCED, Load, Loop, Reduce, runs_along
from neuralode.compiler.teams import GRID_THREADS, WARP, Team, round_up
from neuralode.compiler.text import C_TYPES, Code
from neuralode.tracing.ir import Shape


def thread_and_count(team: Team) -> tuple[str, str]:
    """C for this thread's number in its team, and for the team's size."""
    if team.is_group:
        return f"(i32)(threadIdx.x % {team.threads})", str(team.threads)
    if team.kind == "block":
        return "(i32)threadIdx.x", str(team.threads)
    return f"(i32)(blockIdx.x * {team.threads} + threadIdx.x)", f"(i32)gridDim.x * {team.threads}"


def lanes_of(team: Team) -> str:
    """C for the mask of this thread's team within its warp."""
    if team.threads >= WARP:
        return "~0u"
    return f"{2**team.threads - 1}u << (threadIdx.x & {WARP - team.threads})"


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
    code.line(f"#pragma unroll {turns if turns <= 32 and writer.team.kind == 'block' else 8}")
    with code.block(f"for (i32 {k} = 0; {k} < {turns}; {k}++)"):
        term = code.temporary("i32", f"{k} * {step} + {first}")
        with code.block(f"if ({term} < {terms})" if terms % step else ""):
            at = point.moved(unravel(code, term, reduction.extents, REDUCED))
            code.line(
                f"{total.code} = {writer.combined(reduction.kind, total, reduction.body, at).code};"
            )
    for bit in range(size.bit_length() - 1):
        other = code.variable(
            C_TYPES[dtype], f"__shfl_xor_sync({lanes_of(writer.team)}, {total.code}, {1 << bit})"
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
    """How many neighbouring points a thread takes at once, which lets it use wide loads."""
    long = team.kind == "grid" and prod(loop.shape) >= GRID_THREADS and not loop.reduction
    return 4 if long and [n for n in loop.shape if n > 1][-1] % 4 == 0 else 1


def write_loop(writer: Expressions, loop: Loop) -> None:
    """Point n goes to thread n of the team, or with a reduction, to its group n."""
    code, team, reduction = writer.code, writer.team, loop.reduction
    run = _run_length(team, loop)
    last = max((axis for axis, n in enumerate(loop.shape) if n > 1), default=0)
    shape = tuple(n // run if axis == last else n for axis, n in enumerate(loop.shape))
    points = prod(shape)
    size = _group_size(team, points, reduction) if reduction else 1
    # Whole warps enter, since the threads of a group exchange their sums.
    limit = round_up(points * size, min(WARP, team.threads)) if size > 1 else points
    with _shared_out(writer, limit) as index:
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
            for store in loop.stores:
                for at in row:
                    writer.store(store, at)


@contextmanager
def _shared_out(writer: Expressions, limit: int) -> Iterator[str]:
    """A loop in which this thread meets its share of the numbers below `limit`."""
    code, team = writer.code, writer.team
    (thread, threads), n = thread_and_count(team), code.name("n")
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


def write_product(writer: Expressions, loop: Loop, product: products.Product) -> None:
    """Each thread keeps 2 x 4 results, and fetches the next slice while this one is multiplied."""
    code, reduction, (*batch, rows, columns) = writer.code, loop.reduction, loop.shape
    assert reduction is not None
    element, terms, depth = C_TYPES[reduction.dtype], reduction.extents[0], products.DEPTH
    across, row_axis = -(-columns // products.COLUMNS), len(batch)
    tile, start, k = (code.name(prefix) for prefix in "nkk")
    header = f"for (i32 {tile} = blockIdx.x; {tile} < {prod(batch) * product.tiles}; {tile} += gridDim.x)"
    with code.block(header):
        point = Point(unravel(code, f"({tile} / {product.tiles})", tuple(batch)))
        top = code.temporary("i32", f"{tile} % {product.tiles} / {across} * {products.ROWS}")
        left = code.temporary("i32", f"{tile} % {across} * {products.COLUMNS}")
        a = _Panel(writer, point, product.left, (row_axis, top, products.ROWS, rows), terms, 0)
        b = _Panel(
            writer,
            point,
            product.right,
            (row_axis + 1, left, products.COLUMNS, columns),
            terms,
            a.size,
        )
        i, j = (
            code.temporary("i32", text) for text in ("threadIdx.x / 16 * 2", "threadIdx.x % 16 * 4")
        )
        totals = {(r, c): code.variable(element, "0") for r in range(2) for c in range(4)}
        first = f"{writer.value(reduction.part, point).code} * {depth}" if reduction.part else "0"
        step = depth * reduction.parts
        for panel in (a, b):
            panel.fetch(first)
        code.line("#pragma unroll 1")
        with code.block(f"for (i32 {start} = {first}; {start} < {terms}; {start} += {step})"):
            code.line("__syncthreads();")
            for panel in (a, b):
                panel.publish()
            code.line("__syncthreads();")
            for panel in (a, b):
                panel.fetch(f"{start} + {step}")
            code.line("#pragma unroll 8")
            with code.block(f"for (i32 {k} = 0; {k} < {depth}; {k}++)"):
                for (r, c), total in totals.items():
                    x, y = a.read(k, f"{i} + {r}"), b.read(k, f"{j} + {c}")
                    x, y = (x, y) if reduction.body.children[0] is product.left else (y, x)
                    guard = (
                        f"if ({x} != 0) " if getattr(reduction.body, "name", "") == "scale" else ""
                    )
                    code.line(f"{guard}{total} += {x} * {y};")
        for (r, c), total in totals.items():
            at = point.moved(
                {row_axis: (f"({top} + {i})", r), row_axis + 1: (f"({left} + {j})", c)}
            )
            at.reduced = Text(total, reduction.dtype)
            with code.block(f"if ({top} + {i} + {r} < {rows} && {left} + {j} + {c} < {columns})"):
                for store in loop.stores:
                    writer.store(store, at)


class _Panel:
    """A slice of one factor on its way through registers to shared memory, zeros past its edges."""

    def __init__(
        self,
        writer: Expressions,
        point: Point,
        factor: Load,
        span: tuple[int, str, int, int],
        terms: int,
        offset: int,
    ) -> None:
        self.writer, self.point, self.factor, self.terms = writer, point, factor, terms
        self.axis, self.origin, width, self.extent = span
        self.element, self.pitch = C_TYPES[factor.dtype], width + products.PADDING
        self.memory, self.size = f"(({self.element} *)fast + {offset})", self.pitch * products.DEPTH
        depth, threads = products.DEPTH, writer.team.threads
        numbers = [f"(i32)(threadIdx.x + {n})" for n in range(0, width * depth, threads)]
        if dict(factor.strides)[REDUCED] == 1:  # eight neighbours read one sector of memory
            self.places = [
                (f"({n} % 8 + {n} / {8 * width} * 8)", f"({n} / 8 % {width})") for n in numbers
            ]
        else:
            self.places = [(f"({n} / {width})", f"({n} % {width})") for n in numbers]
        self.registers = [writer.code.variable(self.element) for _ in numbers]

    def fetch(self, start: str) -> None:
        code = self.writer.code
        for register, (k, i) in zip(self.registers, self.places):
            term, index = f"({start} + {k})", f"({self.origin} + {i})"
            code.line(f"{register} = 0;")
            with code.block(f"if ({term} < {self.terms} && {index} < {self.extent})"):
                at = self.point.moved({REDUCED: (term, 0), self.axis: (index, 0)})
                code.line(f"{register} = {self.writer.value(self.factor, at).code};")

    def publish(self) -> None:
        for register, (k, i) in zip(self.registers, self.places):
            self.writer.code.line(f"{self.memory}[{k} * {self.pitch} + {i}] = {register};")

    def read(self, k: str, i: str) -> str:
        return self.writer.code.temporary(self.element, f"{self.memory}[{k} * {self.pitch} + {i}]")
