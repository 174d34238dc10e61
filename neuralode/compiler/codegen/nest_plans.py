"""The shape of a loop that one thread runs: its SIMD axis, its order and its tiles."""

from collections.abc import Sequence
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from neuralode.compiler.codegen.expressions import Expressions, identity, is_long_chain
from neuralode.compiler.codegen.vectors import NATIVE
from neuralode.compiler.loops.elements import REDUCED, Apply, Expr, Load, Reduce
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import SHORT

UNROLLED_WORK = 4096  # a GPU thread keeps an array in registers only if its loops are unrolled
LARGE_WORK = 2**14  # from here on, speed is worth longer code
FEW_CHAINS = 2  # long functions in a loop; copies of more would be slow to compile


class AxisPart(NamedTuple):
    """Part of an axis. Each turn of its loop covers `points` points of `width` elements."""

    start: int
    turns: int
    points: int = 1
    width: int = 1


def can_vectorize(exprs: Sequence[Expr], axis: int, extent: int, lanes: int) -> bool:
    for node in (node for expr in exprs for node in expr.walk()):
        if isinstance(node, Load):
            indices = (x for index in node.children for x in index.walk() if isinstance(x, Load))
            if node.stride(axis) not in (0, 1) or any(x.stride(axis) for x in indices):
                return False
        elif isinstance(node, Apply) and node.name not in NATIVE:
            # These go lane by lane, and would be run on the padding too.
            worthwhile = node.name != "checked" and extent >= 4 * lanes
            if not worthwhile:
                return False
    return extent > 1


class NestPlan:
    """For one loop, or with no stores the value of one reduction."""

    def __init__(self, writer: Expressions, loop: Loop, reduction: Reduce | None) -> None:
        self.writer, self.code, self.loop, self.reduction = writer, writer.code, loop, reduction
        self.lanes = writer.team.lanes
        self.vector_axis: int | None = None  # along which results are computed and stored
        self.summed_axis: int | None = None  # along which the reduction runs instead, if it does
        if writer.team.kind == "vector":
            self._choose_vector_axes()
        first = loop.stores[0].target if loop.stores else None
        self.order = [axis for axis, n in enumerate(loop.shape) if n > 1]
        if first is not None and not loop.ordered:
            self.order.sort(key=lambda axis: -abs(first.stride(axis)))
        if writer.team.kind == "lanes" and not loop.ordered and (guard := _guard_of(loop)):
            self.order.sort(key=lambda axis: not guard.stride(axis))  # its mask then serves a row
        size = 1
        if writer.team.has_a_row_each(loop.shape) and not loop.ordered:
            self.order.remove(0)
            size = loop.shape[0]
        self.overlapped = {} if reduction else self._overlap_chains()
        self.tiles = (
            self._choose_tiles() if reduction else self.overlapped or self._unroll_if_tiny()
        )
        if self.vector_axis is not None and reduction and len(self.order) > 1:
            self._order_for_reuse(reduction)
        in_registers = writer.team.by_rows and not writer.team.cooperates
        self.unrolled = in_registers or (writer.team.on_gpu and loop.work <= UNROLLED_WORK * size)

    def _choose_vector_axes(self) -> None:
        shape, reduction, lanes = self.loop.shape, self.reduction, self.lanes
        exprs = [x for store in self.loop.stores for x in (store.value, store.target)]
        outside = [without(x, reduction) for x in exprs]
        stored = [
            axis
            for axis, n in enumerate(shape)
            if all(store.target.stride(axis) == 1 for store in self.loop.stores)
            and can_vectorize(outside, axis, n, lanes)
        ]
        self.vector_axis = stored[0] if stored else None
        if reduction is None:
            return
        direct = bool(stored) and can_vectorize(
            [reduction.body], stored[0], shape[stored[0]], lanes
        )
        summed = [
            (n, REDUCED + k)
            for k, n in enumerate(reduction.extents)
            if n > 2 and can_vectorize([reduction.body], REDUCED + k, n, lanes)
        ]
        if summed and not (direct and 2 * shape[stored[0]] > min(lanes, max(summed)[0])):
            self.summed_axis = max(summed)[1]
        elif not direct:
            self.vector_axis = None

    def _order_for_reuse(self, reduction: Reduce) -> None:
        """Vectors outermost: what they load then stays in the cache for the other axes."""
        loads = [x for x in reduction.body.walk() if isinstance(x, Load)]
        assert self.vector_axis is not None
        if any(x.stride(self.vector_axis) for x in loads):
            self.order.sort(key=lambda axis: axis != self.vector_axis)

    def _units(self, axis: int) -> int:
        n = self.loop.shape[axis]
        return -(-n // self.lanes) if axis == self.vector_axis else n

    def _overlap_chains(self) -> dict[int, int]:
        """A few points of one axis, whose exponentials and the like then go side by side."""
        chains = {x for store in self.loop.stores for x in store.value.walk() if is_long_chain(x)}
        in_vectors = self.vector_axis is not None or self.writer.team.kind == "lanes"
        if not 0 < len(chains) <= FEW_CHAINS or not in_vectors or self.loop.ordered:
            return {}
        options = [{axis: n} for n in (4, 3, 5) for axis in reversed(self.order)]
        exact = [x for x in options for axis, n in x.items() if self._units(axis) % n == 0]
        longest = max(self.order, key=self._units, default=None)
        if longest is None:
            return {}
        return exact[0] if exact else {longest: min(self._units(longest), 4)}

    def _unroll_if_tiny(self) -> dict[int, int]:
        tiny = (
            self.writer.team.kind == "lanes" and prod(self.loop.shape) <= 4 and self.loop.work < 200
        )
        return {axis: self.loop.shape[axis] for axis in self.order} if tiny else {}

    def _choose_tiles(self) -> dict[int, int]:
        """How many points of each axis share a pass over the reduction, by counting cycles."""
        assert self.reduction is not None
        registers = 24 if self.writer.vectors.register_bytes == 64 else 12
        loads = [x for x in self.reduction.body.walk() if isinstance(x, Load)]
        spread = {}  # results that are summed across lanes need a register each
        if self.summed_axis is not None and self.vector_axis is not None:
            spread = {self.vector_axis: min(self.lanes, self.loop.shape[self.vector_axis])}
        if self.reduction.body.weight > 8:  # the components of a vector share most of their terms
            short = [k for k in self.order if k != self.vector_axis and self.loop.shape[k] <= SHORT]
            shares = self.writer.team.kind == "vector" and self.loop.work >= LARGE_WORK
            return {k: self.loop.shape[k] for k in short[-1:] if shares and not spread}
        if self.writer.team.on_gpu:  # neighbouring loads can then be merged into wide ones
            return {axis: min(self._units(axis), 16) for axis in self.order[-1:]}

        def of_one_tile(points: Sequence[int]) -> float:
            sizes = {k: n * spread.get(k, 1) for k, n in zip(self.order, points)}
            read = sum(prod(n for k, n in sizes.items() if x.stride(k)) for x in loads)
            return max(prod(sizes.values()) / 2, read / 2, 4) + read / 4 + 1

        def cycles(tiles: dict[int, int]) -> float:
            size = prod(tiles.get(k, 1) * spread.get(k, 1) for k in self.order)
            if tiles and size > registers:
                return float("inf")
            kinds = []  # along each axis, the sizes of tiles and how many there are
            for k in self.order:
                whole, rest = divmod(self._units(k), tiles.get(k, 1))
                kinds.append([(tiles.get(k, 1), whole), *[(rest, 1)] * (rest > 0)])
            parts = [
                of_one_tile([n for n, _ in x]) * prod(n for _, n in x) for x in product(*kinds)
            ]
            return sum(parts) * (1 + 0.05 * (len(parts) - 1) + 0.01 * size)  # code takes compiling

        options: list[dict[int, int]] = [{}]
        for axes in combinations(self.order, min(2, len(self.order))):
            ranges = [range(1, min(self._units(k), 12) + 1) for k in axes]
            options += [dict(zip(axes, sizes)) for sizes in product(*ranges)]
        return min(options, key=cycles)

    def _has_exact_end(self) -> bool:
        """Whether the last, partial vector needs code of its own."""
        axis = self.vector_axis
        assert axis is not None
        loads = [x for e in self.loop.expressions() for x in e.walk() if isinstance(x, Load)]
        return (
            self.summed_axis is not None
            or any(
                s.target.room != axis and s.target.buffer.space != "none" for s in self.loop.stores
            )
            or any(x.buffer.is_unpadded and x.stride(axis) for x in loads)
        )

    def stretches(self, axis: int) -> list[AxisPart]:
        n, tile = self.loop.shape[axis], self.tiles.get(axis, 1)
        width = self.lanes if axis == self.vector_axis else 1
        ragged = n % width if width > 1 and self._has_exact_end() else 0
        turns, rest = divmod(-(-(n - ragged) // width), tile)
        found = [
            AxisPart(0, turns, tile, width),
            AxisPart(turns * tile * width, int(rest > 0), rest, width),
            AxisPart(n - ragged, int(ragged > 0), 1, ragged),
        ]
        return [stretch for stretch in found if stretch.turns]


def _guard_of(loop: Loop) -> Load | None:
    """The factor whose zeros annul the other, if the loop starts with a guarded product."""
    value = loop.stores[0].value if loop.stores else None
    is_guarded = isinstance(value, Apply) and value.name == "scale"
    return (
        value.children[0] if value and is_guarded and isinstance(value.children[0], Load) else None
    )


def without(expr: Expr, reduction: Reduce | None) -> Expr:
    """`expr` with its reduction left out."""
    if reduction is None or expr.reduction is None:
        return expr
    if expr is reduction:
        return identity(reduction)
    assert isinstance(expr, Apply)
    return Apply(expr.name, [without(child, reduction) for child in expr.children], expr.dtype)
