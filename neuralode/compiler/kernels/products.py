"""A product's kernel: where its factors lie, and what follows it. The rest is in product.h."""

from math import prod

from neuralode.compiler.codegen.cooperative import unravel
from neuralode.compiler.codegen.expressions import Expressions, Point, Text
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.kernels import shapes
from neuralode.compiler.loops.elements import REDUCED, Coordinate, Load
from neuralode.compiler.loops.ir import Loop

Axes = list[tuple[int, int]]  # the length and stride of each, outermost first


def write_product(
    writer: Expressions, loop: Loop, gpu: shapes.Abilities
) -> tuple[int, shapes.Tile, int]:
    """Returns the number of blocks, their tile, and their bytes of shared memory."""
    code, reduction = writer.code, loop.reduction
    assert reduction is not None
    product = shapes.product(reduction, loop.shape)
    assert product is not None
    tile = min(product.tiles(gpu), key=lambda x: product.microseconds(x, reduction.parts))
    (_, rows, columns, terms), element = product.sizes, C_TYPES[reduction.dtype]
    stage, threads = product.stage_bytes(tile), tile.threads
    stages = 3 if 3 * stage <= gpu.fast_bytes else 2
    down, across = -(-rows // tile.rows), -(-columns // tile.columns)

    def place(flat: str, axes: list[int]) -> dict[int, tuple[str, int]]:
        found = unravel(code, flat, tuple(loop.shape[k] for k in axes))
        return {axes[k]: at for k, at in found.items()}

    point = Point(place(f"(blockIdx.x / {down * across})", product.batch))
    top = code.temporary("i32", f"blockIdx.x / {across} % {down} * {tile.rows}")
    left = code.temporary("i32", f"blockIdx.x % {across} * {tile.columns}")
    summed = {k: n for k, n in enumerate(reduction.extents, REDUCED) if n > 1}
    code.line(_factor("Left", product.left, {k: loop.shape[k] for k in product.rows}, summed))
    code.line(_factor("Right", product.right, {k: loop.shape[k] for k in product.columns}, summed))
    sizes = [*tile[:4], stages, terms, reduction.parts]
    code.line(f"typedef Product<{element}, Left, Right, {', '.join(map(str, sizes))}> P;")
    part = writer.value(reduction.part, point).code if reduction.part else "0"
    a, b = (writer.address(x.load, point) for x in (product.left, product.right))
    code.line(f"const P product = {{{a}, {b}, {part}}};")
    if tile.in_groups:
        form = f"Left, Right, {tile.rows}, {tile.columns}, {terms}, {tile.shares}"
        code.line(f"multiply_in_groups<{form}>(product, {top}, {left});")
    else:
        code.line(f"product.multiply({top}, {left});")

    last = product.columns[-1]
    run, n = next(k for k in (4, 2, 1) if loop.shape[last] % k == 0), code.name("n")
    count, width = tile.rows * tile.columns // run, tile.columns // run
    code.line("#pragma unroll 4")
    with code.block(f"for (i32 {n} = threadIdx.x; {n} < {count}; {n} += {threads})"):
        i, j = (code.temporary("i32", f"(unsigned){n} {x}") for x in (f"/ {width}", f"% {width}"))
        row, column = f"({top} + {i})", f"({left} + {run} * {j})"
        with code.block(f"if ({row} < {rows} && {column} < {columns})"):
            shape = tuple(loop.shape[k] // (run if k == last else 1) for k in product.columns)
            found = unravel(code, f"({left} / {run} + {j})", shape)
            at = point.moved(place(row, product.rows))
            at = at.moved({product.columns[k]: where for k, where in found.items()})
            first = f"{run} * {at.axes[last][0]}" if last in at.axes else ""
            code.line(f"{element} sums[{run}];")
            code.line(f"product.take(sums, {i}, {run} * {j}, {row}, {column});")
            points = [at.moved({last: (first, k)}) for k in range(run)]
            for k, each in enumerate(points):
                each.reduced = Text(f"sums[{k}]", reduction.dtype)
            writer.store_all(loop, points)
    result = tile.rows * (tile.columns + 8) * reduction.dtype.itemsize
    return product.blocks(tile), tile, max(stages * stage, result)


def _factor(name: str, factor: shapes.Factor, own: dict[int, int], summed: dict[int, int]) -> str:
    """A struct that tells `Product` how to read a factor, whose axes have the given lengths."""
    load, lengths = factor.load, own | summed

    def axes(x: Load | Coordinate, group: dict[int, int]) -> Axes:
        return _merged([(n, dict(x.strides).get(k, 0)) for k, n in group.items()])

    across, along = axes(load, own), axes(load, summed)
    deep = abs(along[-1][1]) <= abs(across[-1][1])
    length, stride = (along if deep else across)[-1]
    steps = [s for _, s in load.strides if s != 1] + [load.offset, *load.scales]
    units = [axis for axis, s in load.strides if s == 1]
    if factor.bounds:  # they must not cut through a wide load
        cut = any(axis in units for x in factor.bounds for axis, _ in x.strides)
        steps += [int(cut), *(lengths.get(axis, 1) for axis in units)]
    wide = 16 // load.dtype.itemsize
    if stride != 1 or len(units) != 1 or any(n % wide for n in (length, *steps)):
        wide = 1
    tests = [
        f"({_offset(axes(x, own), 'i')}) + ({_offset(axes(x, summed), 'k')}) + {x.offset} >= 0"
        for x in factor.bounds
    ]
    return (
        f"struct {name} {{ enum {{ LENGTH = {prod(own.values())}, DEEP = {int(deep)}, "
        f"WIDE = {wide}, GUARDED = {int(factor.guarded)} }}; "
        f"INLINE i32 own(unsigned i) {{ return {_offset(across, 'i')}; }} "
        f"INLINE i32 summed(unsigned k) {{ return {_offset(along, 'k')}; }} "
        f"INLINE bool has(unsigned i, unsigned k) {{ return {' & '.join(tests) or 'true'}; }} }};"
    )


def _merged(axes: Axes) -> Axes:
    """Neighbouring axes that act as one become one."""
    merged = axes[:1]
    for n, stride in axes[1:]:
        if merged[-1][1] == n * stride:
            merged[-1] = merged[-1][0] * n, stride
        else:
            merged.append((n, stride))
    return merged


def _offset(axes: Axes, flat: str) -> str:
    terms = []
    for k, (n, stride) in enumerate(axes):
        index = f"{flat} / {prod(m for m, _ in axes[k + 1 :])}u" + (f" % {n}u" if k else "")
        terms.append(f"(i32)({index}) * {stride}")
    return " + ".join(terms)
