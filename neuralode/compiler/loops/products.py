"""Large matrix products on the whole GPU: each block takes tiles through its shared memory."""

from math import prod
from typing import NamedTuple

from neuralode.compiler.loops.elements import REDUCED, Apply, Expr, Load
from neuralode.compiler.loops.ir import Loop, Program
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Shape

ROWS, COLUMNS, DEPTH = 32, 64, 64  # of a tile
PADDING = 4  # keeps rows aligned for wide loads, and spreads columns over the memory banks
FAST_BYTES = DEPTH * (ROWS + COLUMNS + 2 * PADDING) * 8
BUSY_TILES = 128  # about one for each multiprocessor


class TiledProduct(NamedTuple):
    """The factors that change along the last two axes of the result, rows first."""

    left: Load
    right: Load
    tiles: int  # of one matrix


def recognise(team: Team, body: Expr, extents: Shape, shape: Shape) -> TiledProduct | None:
    """The product in a sum of `body` over `extents`, if it is one worth tiling."""
    if team.kind != "grid" or len(extents) != 1 or len(shape) < 2:
        return None
    if not isinstance(body, Apply) or body.name not in ("multiply", "scale"):
        return None
    if min(shape[-2:]) < ROWS or extents[0] < ROWS or prod(shape) * extents[0] < 2**20:
        return None
    factors = {}
    for factor in body.children:
        if isinstance(factor, Load) and REDUCED in dict(factor.strides):
            axes = tuple(k - len(shape) for k, _ in factor.strides if len(shape) - 2 <= k < REDUCED)
            factors[axes] = factor
    if set(factors) != {(-2,), (-1,)}:
        return None
    return TiledProduct(
        factors[-2,], factors[-1,], -(-shape[-2] // ROWS) * -(-shape[-1] // COLUMNS)
    )


def in_loop(team: Team, loop: Loop) -> TiledProduct | None:
    reduction = loop.reduction
    if reduction is None or reduction.kind != "add":
        return None
    return recognise(team, reduction.body, reduction.extents, loop.shape)


def in_program(program: Program) -> bool:
    return any(isinstance(s, Loop) and in_loop(team, s) for team, s in program.walk())


def parts(product: TiledProduct, shape: Shape, terms: int) -> int:
    """Into how many parts to split the sum, if there are too few tiles to fill the GPU."""
    if terms < 8 * DEPTH:
        return 1
    return max(1, min(BUSY_TILES // (product.tiles * prod(shape[:-2])), terms // DEPTH))
