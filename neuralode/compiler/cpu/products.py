"""Large products and convolutions: one factor is packed in panels that stay in the cache, and the
other is read where it lies, through a table of offsets."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from neuralode.compiler.codegen.expressions import Expressions, Point, Text
from neuralode.compiler.codegen.nest_plans import can_vectorize, without
from neuralode.compiler.codegen.nests import Share
from neuralode.compiler.cpu.templates import Template, digits, merged, offset, shared_range
from neuralode.compiler.loops.elements import REDUCED, Apply, Load, Reduce, Scalar
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import round_up
from neuralode.tracing.ir import Shape

LEAST_WORK, LEAST_ROWS, LEAST_TERMS = 2**19, 12, 24
DEPTH = 160  # terms in a panel; a longer one is pushed out of the first-level cache
WHOLE_TILES = 24  # rows that fill tiles for every width of vector
MOST_ROWS, FEWEST_ROWS, ENOUGH_PIECES = 264, 96, 16  # of the pieces that threads take


class PackedProduct(NamedTuple):
    """The sum of `direct * packed`. Only the latter changes along `column`, and never by `rows`."""

    direct: Load
    packed: Load
    guard: str
    column: int
    rows: list[int]
    batch: list[int]


def is_large(reduction: Reduce, shape: Shape) -> bool:
    """Whether it is a product that could pay for packing."""
    body, terms = reduction.body, prod(reduction.extents)
    is_product = isinstance(body, Apply) and body.name in ("multiply", "scale")
    is_long = terms >= LEAST_TERMS and prod(shape) > 1 and prod(shape) * terms >= LEAST_WORK
    return reduction.kind == "add" and is_product and is_long


def recognise(writer: Expressions, loop: Loop) -> PackedProduct | None:
    """The product in `loop`, if it is large enough to pay for packing."""
    reduction, vectors = loop.reduction, writer.vectors
    if reduction is None or not is_large(reduction, loop.shape) or writer.team.kind != "vector":
        return None
    body = reduction.body
    assert isinstance(body, Apply)
    if body.dtype.kind != "f" or body.dtype.itemsize * vectors.lanes > vectors.register_bytes:
        return None
    factors = [x for x in body.children if isinstance(x, Load)]
    if len(factors) != 2 or not all(isinstance(i, Scalar) for x in factors for i in x.children):
        return None
    axes = [axis for axis, n in enumerate(loop.shape) if n > 1]
    axes.sort(key=lambda axis: -abs(loop.stores[0].target.stride(axis)))
    column = axes.pop()
    direct, packed = factors if factors[1].stride(column) else factors[::-1]
    rows = [axis for axis in axes if not packed.stride(axis)]
    if direct.stride(column) or prod(loop.shape[axis] for axis in rows) < LEAST_ROWS:
        return None
    if 3 * loop.shape[column] < 2 * round_up(loop.shape[column], 2 * vectors.lanes):
        return None
    guard = "ZERO_ROW_WINS" if direct is factors[0] else "ZERO_PANEL_WINS"
    batch = [axis for axis in axes if axis not in rows]
    return PackedProduct(
        direct, packed, guard if body.name == "scale" else "UNGUARDED", column, rows, batch
    )


def _offsets(table: str, load: Load, extents: Sequence[int]) -> list[str]:
    """Statements that fill `table` with the places of the terms from `start` on."""
    axes = [(n, load.stride(REDUCED + k)) for k, n in enumerate(extents) if n > 1]
    lengths, strides = zip(*merged(axes))
    return [
        "for (int k = 0; k < terms;) {",
        f"  i64 at = {offset('start + k', lengths, strides)};",
        f"  const i64 end = k + {lengths[-1]} - (start + k) % {lengths[-1]};",
        f"  for (; k < end && k < terms; k++, at += {strides[-1]}) {table}[k] = at;",
        "}",
    ]


def _at(axes: Sequence[int], number: str, loop: Loop) -> dict[int, tuple[str, int]]:
    places = digits(number, [loop.shape[axis] for axis in axes])
    return {axis: (f"(i64){place}", 0) for axis, place in zip(axes, places)}


def write(writer: Expressions, loop: Loop, product: PackedProduct, share: Share | None) -> None:
    """Each piece of the result is summed on the stack, in an order that no share changes."""
    assert loop.reduction is not None
    code, c, extents = writer.code, Template(writer.vectors, product.direct.dtype), loop.shape
    c.include("products.h")
    rows, batch = (prod(extents[axis] for axis in axes) for axes in (product.rows, product.batch))
    columns, width, terms = extents[product.column], 2 * c.lanes, prod(loop.reduction.extents)
    panels = -(-columns // width)
    wanted = min(-(-ENOUGH_PIECES // (batch * panels)), rows // FEWEST_ROWS) if share else 1
    height = round_up(-(-rows // max(-(-rows // MOST_ROWS), wanted)), WHOLE_TILES)
    chunks, depth = -(-rows // height), round_up(-(-terms // -(-terms // DEPTH)), c.lanes)
    pieces = batch, chunks, panels
    which, chunk, panel = digits("piece", pieces)
    corner = Point(_at(product.batch, which, loop) | {product.column: ("column", 0)})
    row_offset = offset(
        "top + (i + r < height ? i + r : height - 1)",
        [extents[axis] for axis in product.rows],
        [product.direct.stride(axis) for axis in product.rows],
    )
    first, end = shared_range(prod(pieces), share)
    with code.block(f"for (i64 piece = {first}; piece < {end}; piece++)"):
        code.line(f"const i64 top = (i64){chunk} * {height}, column = (i64){panel} * {width};")
        for name, load in (("direct", product.direct), ("packed", product.packed)):
            code.line(c(f"const T *{name} = ") + writer.address(load, corner) + ";")
        lines = [
            f"const int height = {rows} - top < {height} ? {rows} - top : {height};",
            f"const int width = {columns} - column < {width} ? {columns} - column : {width};",
            f"V sums[{2 * height}], panel[{2 * depth}];",
            f"i64 direct_at[{depth}], packed_at[{depth}];",
            "__builtin_memset(sums, 0, sizeof sums);",
            f"for (i64 start = 0; start < {terms}; start += {depth}) {{",
            f"const int terms = {terms} - start < {depth} ? {terms} - start : {depth};",
            *_offsets("direct_at", product.direct, loop.reduction.extents),
            *_offsets("packed_at", product.packed, loop.reduction.extents),
            f"pack_T(panel, packed, packed_at, {product.packed.stride(product.column)}, "
            "terms, width);",
            "for (int i = 0; i < height; i += ROWS_T) {",
            "  const T *rows[ROWS_T];",
            f"  for (int r = 0; r < ROWS_T; r++) rows[r] = direct + {row_offset};",
            f"  tile_T(sums + 2 * i, rows, direct_at, panel, terms, {product.guard}_T);",
            "}}",
        ]
        for line in lines:
            code.line(c(line))
        with code.block("for (int i = 0; i < height; i++)"):
            _store_row(writer, c, loop, product, corner.moved(_at(product.rows, "top + i", loop)))
    code.forget()


def _store_row(
    writer: Expressions, c: Template, loop: Loop, product: PackedProduct, row: Point
) -> None:
    """The loop's stores, for row i of the sums."""
    axis, code = product.column, writer.code
    outside = [without(x, loop.reduction) for s in loop.stores for x in (s.value, s.target)]
    contiguous = all(store.target.stride(axis) == 1 for store in loop.stores)
    in_vectors = contiguous and can_vectorize(outside, axis, loop.shape[axis], c.lanes)
    point = row.moved({axis: ("(column + j)", 0)})
    code.line("int j = 0;")
    if not in_vectors:
        with code.block("for (; j < width; j++)"):
            point.reduced = Text(c("((T *)(sums + 2 * i))[j]"), c.dtype)
            writer.store_all(loop, [point])
        return
    point.vector_axis = axis
    point.reduced = Text(f"sums[2 * i + j / {c.lanes}]", c.dtype, True)
    for header, point.count in (
        (f"for (; j + {c.lanes} <= width; j += {c.lanes})", c.lanes),
        ("if (j < width)", loop.shape[axis] % c.lanes),
    ):
        if point.count:
            with code.block(header):
                writer.store_all(loop, [point])
