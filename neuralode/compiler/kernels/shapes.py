"""How a kernel's threads share out a product or a reduction. It depends on shapes alone, so that
results are the same on every run."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from neuralode.compiler.loops.elements import (
    REDUCED,
    Apply,
    Coordinate,
    Expr,
    Load,
    Number,
    Reduce,
    Scalar,
)
from neuralode.compiler.loops.teams import SHORT
from neuralode.tracing.ir import Shape

BLOCK = 256
LOAD_BYTES = 16  # the most that one instruction of a thread loads or stores
PROCESSORS = 132  # of an H100, on which the costs below were measured
BUSY_THREADS = 2**17
SMALL_WORK = 2**14  # less than this does not pay for a kernel of its own
MANY_ROWS, PAIR_ROWS = 2048, 4
LEAST_PRODUCT, LEAST_COMPOSITE = 2**18, 2**8


class Abilities(NamedTuple):
    """Those of a GPU that change the text of a kernel."""

    fast_bytes: int  # the shared memory of a block
    warpgroups: bool  # whether it has Hopper's products


H100 = Abilities(160 * 1024, True)


class Tile(NamedTuple):
    """The part of a product that a block computes, and how its warps are arranged over it."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    speed: float  # relative to the first
    in_groups: bool = False  # see warpgroups.h
    resident: int = 1  # how many blocks must fit a multiprocessor
    shares: int = 1  # of the terms, each with warps of its own

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across * self.shares


TILES = (
    Tile(128, 128, 2, 4, 1.0),
    Tile(128, 64, 2, 2, 0.95),
    Tile(64, 128, 1, 4, 0.95),
    Tile(64, 64, 2, 2, 0.9),
    Tile(64, 32, 2, 2, 0.78),
    Tile(32, 64, 2, 2, 0.78),
    Tile(32, 32, 2, 2, 0.55),
    Tile(128, 16, 4, 1, 0.5),
    Tile(16, 128, 1, 4, 0.5),
    Tile(128, 128, 8, 1, 1.8, True),
    Tile(128, 64, 8, 1, 1.6, True, 2),
    Tile(64, 64, 4, 1, 1.3, True),
    Tile(64, 32, 4, 1, 1.15, True),
    Tile(64, 32, 4, 1, 0.9, True, 1, 2),
)
TERMS_PER_MICROSECOND = 250_000  # of one multiprocessor
# The least that a slice takes, waiting for memory. Without it, long sums get too few parts.
SLICE_MICROSECONDS = 0.45
SLICE_BYTES = 128  # of the summed axis, in shared memory at a time


class Factor(NamedTuple):
    """An element of an array, or zero where one of the `bounds` is negative."""

    load: Load
    bounds: list[Coordinate]
    guarded: bool  # where it is zero so is the term, whatever the other factor


def _bounds(test: Expr) -> list[Coordinate] | None:
    """The integers that are all at least zero where `test` holds, if it is that simple."""
    match test, test.children:
        case Apply(name="logical_and"), (a, b):
            first, second = _bounds(a), _bounds(b)
            return first and second and first + second
        case Apply(name="less_equal"), (Number() as start, Coordinate() as at):
            return [Coordinate(at.offset - start.value.item(), at.strides)]
        case Apply(name="less"), (Coordinate() as at, Number() as end):
            backward = tuple((axis, -stride) for axis, stride in at.strides)
            return [Coordinate(end.value.item() - 1 - at.offset, backward)]
    return None


def _factor(x: Expr, guarded: bool) -> Factor | None:
    bounds: list[Coordinate] | None = []
    match x, x.children:
        case Apply(name="inside"), (test, inner, Number(value=0)):
            x, bounds = inner, _bounds(test)
    if not isinstance(x, Load) or bounds is None:
        return None
    simple = all(isinstance(index, Scalar) for index in x.children)
    return Factor(x, bounds, guarded) if simple else None


class Product(NamedTuple):
    """A sum of `left * right`, with the axes of its result in three groups."""

    left: Factor
    right: Factor
    batch: list[int]
    rows: list[int]
    columns: list[int]
    sizes: tuple[int, int, int, int]  # of those groups, and the number of terms

    @property
    def itemsize(self) -> int:
        return self.left.load.dtype.itemsize

    def stage_bytes(self, tile: Tile) -> int:
        if tile.in_groups:
            return 2 * tile.columns * SLICE_BYTES * tile.shares
        return (tile.rows + tile.columns) * (SLICE_BYTES + 8 * self.itemsize)

    def tiles(self, gpu: Abilities = H100) -> Iterator[Tile]:
        """Those that fit the registers, and twice into shared memory."""
        single = self.itemsize == 4
        for tile in TILES:
            allowed = (
                gpu.warpgroups and single if tile.in_groups else single or prod(tile[:2]) <= 4096
            )
            if allowed and 2 * self.stage_bytes(tile) <= gpu.fast_bytes:
                yield tile

    def blocks(self, tile: Tile) -> int:
        batch, rows, columns, _ = self.sizes
        return batch * -(-rows // tile.rows) * -(-columns // tile.columns)

    def microseconds(self, tile: Tile, parts: int, repeats: int = 1) -> float:
        """An estimate, for `repeats` times the blocks, each with one of the sum's `parts`."""
        rounds, slices = -(-self.blocks(tile) * repeats // PROCESSORS), self.sizes[3] / parts / 32
        each = rounds * tile.rows * tile.columns * 32 / tile.speed / TERMS_PER_MICROSECOND
        if tile.resident > rounds:  # it has given up registers for nothing
            each *= 1.5
        return (slices / tile.shares + 2) * max(each * tile.shares, SLICE_MICROSECONDS)


def product(reduction: Reduce, shape: Shape) -> Product | None:
    """The matrix product that `reduction` is, if it is one worth tiling."""
    body = reduction.body
    if reduction.kind != "add" or not isinstance(body, Apply) or body.dtype.kind != "f":
        return None
    guards = body.name == "scale", False
    factors = [x for x in map(_factor, body.children, guards) if x is not None]
    if body.name not in ("multiply", "scale") or len(factors) != 2:
        return None
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    a, b = ({axis for axis, _ in x.load.strides} for x in factors)
    rows, columns = [k for k in axes if k in a - b], [k for k in axes if k in b - a]
    if rows > columns or (rows and columns and rows[-1] > columns[-1]):
        factors, rows, columns = factors[::-1], columns, rows
    for factor, own in zip(factors, (rows, columns)):
        if any(k < REDUCED and k not in own for x in factor.bounds for k, _ in x.strides):
            return None
    batch = [k for k in axes if k not in rows + columns]
    count, m, n = (prod(shape[k] for k in group) for group in (batch, rows, columns))
    terms = prod(reduction.extents)
    if min(m, n, terms) < 8 or max(m, n) < 16 or count * m * n * terms < LEAST_PRODUCT:
        return None
    return Product(factors[0], factors[1], batch, rows, columns, (count, m, n, terms))


def _touched(load: Load, extents: dict[int, int]) -> int:
    return prod(extents.get(axis, 1) for axis in load.axes)


def footprint(expr: Expr, shape: Shape) -> int:
    """The most elements that `expr` reads of any one array."""
    return max((_touched(x, dict(enumerate(shape))) for x in expr.loads()), default=1)


class Split(NamedTuple):
    """How the threads of a block share out a reduction."""

    axes: tuple[int, ...]  # the axes of the result that are spread over threads
    extents: Shape  # their lengths
    rows: int  # how many points of the last of them a thread takes
    run: int  # how many neighbouring terms it takes at a time
    lanes: int  # how many threads share a result
    adjacent: bool  # whether those are neighbours


def split(reduction: Reduce, shape: Shape) -> Split:
    parted = reduction.parts > 1
    axes = tuple(k for k, n in enumerate(shape) if n > SHORT or (parted and k == 0))
    if prod(n for k, n in enumerate(shape) if k not in axes) > SHORT**2:
        axes = tuple(k for k, n in enumerate(shape) if n > 1)
    extents, terms = tuple(shape[k] for k in axes), prod(reduction.extents) // reduction.parts
    lengths = dict(enumerate(shape)) | dict(enumerate(reduction.extents, REDUCED))
    last = max(axis for axis, n in lengths.items() if n > 1)
    loads = reduction.body.loads()
    largest = max(loads, key=lambda x: _touched(x, lengths), default=None)
    strides, points = dict(largest.strides if largest else ()), prod(extents)
    # Among pairs every load serves many terms, so several rows share each.
    pairs = largest is not None and 64 * _touched(largest, lengths) <= points * terms
    across = abs(strides.get(axes[-1], 0)) if axes else 0
    adjacent = pairs or not across or 0 < abs(strides.get(last, 0)) < across
    rows = PAIR_ROWS if pairs and extents and extents[-1] >= MANY_ROWS else 1
    run = min(4, LOAD_BYTES // reduction.dtype.itemsize)
    run = run if adjacent and not pairs and lengths[last] % run == 0 and terms >= 128 else 1
    lanes, most = 1, BLOCK if adjacent else BLOCK // 8
    while lanes < most and terms >= 4 * lanes * run:
        coalesces = adjacent and not pairs and lanes < 32
        if not coalesces and points // rows * lanes >= BUSY_THREADS:
            break
        lanes *= 2
    return Split(axes, extents, rows, run, lanes, adjacent)


def parts(reduction: Reduce, shape: Shape) -> int:
    """Into how many partial results to split a reduction that would leave the GPU idle."""
    terms = prod(reduction.extents)
    if found := product(reduction, shape):

        def microseconds(count: int) -> float:
            again = 2.5 + count * prod(shape) * 8 / 2e6 if count > 1 else 0
            return again + min(found.microseconds(tile, count, count) for tile in found.tiles())

        return min(range(1, min(max(terms // 64, 1), 2 * PROCESSORS) + 1), key=microseconds)
    if prod(shape) == 1:  # the last sum to one number is the work of a warp
        return 1 if terms <= 1024 else min(-(-terms // 2048), 512)
    own = split(reduction, shape)
    each, threads = terms // (own.lanes * own.run), prod(own.extents) // own.rows * own.lanes
    return 1 if each <= 64 else max(1, min(BUSY_THREADS // threads, each // 8, 512))
