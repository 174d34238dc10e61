"""Lowering array operations to expressions, which are stored only where that saves work."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.compiler.loops import ir, products
from neuralode.compiler.loops.elements import (
    REDUCED,
    Apply,
    AxisMap,
    Buffer,
    Coordinate,
    Expr,
    Load,
    Number,
    Reduce,
    Scalar,
    runs_along,
)
from neuralode.compiler.loops.ir import Assign, Loop, Store
from neuralode.compiler.loops.teams import GRID_THREADS, WARP, Team
from neuralode.errors import CompileError
from neuralode.tracing.ir import BOOL, FLOAT32, INT32, Shape, Type
from neuralode.tracing.primitives.arrays import Window, whole
from neuralode.tracing.primitives.composites import Stencil
from neuralode.tracing.primitives.elementwise import COSTLY

MAX_WEIGHT = 96  # nodes in one expression
MAX_ELEMENTS = 2**31 - 1  # indices are 32 bits wide
MAX_SELECTED_PIECES = 12


class Array(NamedTuple):
    """An array of one element is always a `Scalar` or a `Number`, and unit axes have no stride."""

    expr: Expr
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)


def integer(n: int, dtype: np.dtype = INT32) -> Number:
    return Number(dtype.type(n))


def clamp(index: Expr, last: Expr) -> Expr:
    if isinstance(index, Number) and isinstance(last, Number):
        return integer(max(0, min(index.value.item(), last.value.item())))
    if last.dtype != index.dtype:
        last = Apply("cast", [last], index.dtype)
    below = Apply("minimum", [index, last], index.dtype)
    inside = Apply("maximum", [below, integer(0, index.dtype)], index.dtype)
    return inside if index.dtype == INT32 else Apply("cast", [inside], INT32)


def view(buffer: Buffer, strides: Sequence[int], room: int | None = None) -> Load:
    return Load(buffer, 0, tuple((k, s) for k, s in enumerate(strides) if s), room=room)


def dense_strides(shape: Shape) -> list[int]:
    return [prod(shape[k + 1 :]) if n != 1 else 0 for k, n in enumerate(shape)]


def moved(x: Array, axes: Sequence[int | None]) -> Expr:
    """The expression of `x` with its axis k renamed `axes[k]`."""
    if all(axis == k or n == 1 for k, (axis, n) in enumerate(zip(axes, x.shape))):
        return x.expr
    mapping = {k: (0, a if n != 1 else None, 1) for k, (a, n) in enumerate(zip(axes, x.shape))}
    return x.expr.reindexed(mapping)


def _window_map(window: Window, shape: Shape) -> AxisMap:
    return {
        k: (start, k if shape[k] != 1 else None, step) for k, (start, step) in enumerate(window)
    }


def _regrouped(source: Expr, old: Shape, new: Shape) -> list[int] | None:
    """The strides with which a load of shape `old` can be read in shape `new`, if there are any."""
    if not isinstance(source, Load):
        return None
    runs: list[list[int]] = []  # extent and stride of each stretch of axes that acts as one
    for axis, n in enumerate(old):
        stride = dict(source.strides).get(axis, 0)
        if n > 1 and runs and runs[-1][1] == n * stride:
            runs[-1] = [runs[-1][0] * n, stride]
        elif n > 1:
            runs.append([n, stride])
    strides = []
    for n in new:
        if n > 1 and runs[0][0] % n:
            return None
        if n > 1:
            runs[0][0] //= n
        strides.append(prod(runs[0]) if n > 1 else 0)
        if runs and runs[0][0] == 1:
            runs.pop(0)
    return strides


def through_window(expr: Expr, moves: Sequence[tuple[int, int, int]]) -> Expr:
    """`expr` with each old axis at a sum of new ones. A move is (old axis, new axis, step)."""
    if isinstance(expr, Apply):
        return Apply(expr.name, [through_window(x, moves) for x in expr.children], expr.dtype)
    if not isinstance(expr, (Load, Coordinate)):
        return expr
    own = dict(expr.strides)
    strides = tuple(sorted((new, own[old] * step) for old, new, step in moves if old in own))
    if isinstance(expr, Coordinate):
        return Coordinate(expr.offset, strides)
    return Load(expr.buffer, expr.offset, strides, expr.children, expr.scales)


class ArrayBuilder:
    """Appends to `block` the statements that one team needs for array operations."""

    def __init__(self, team: Team, block: ir.Block, names: Iterator[int] | None = None) -> None:
        self.team, self.block, self.names = team, block, names or count()

    def new_scalar(self, dtype: np.dtype, varying: bool) -> Scalar:
        return Scalar(f"s{next(self.names)}", dtype, varying)

    def new_buffer(self, dtype: np.dtype, size: int, space: str, varying: bool) -> Buffer:
        if size > MAX_ELEMENTS:
            raise CompileError(
                f"The program needs an array of {size:,} elements; the limit is "
                f"{MAX_ELEMENTS:,}. Save fewer times, or split the work into batches."
            )
        return Buffer(f"b{next(self.names)}", dtype, size, space, self.team, varying)

    def allocate(
        self, shape: Shape, dtype: np.dtype, varying: bool, space: str = "frame", leading: int = 0
    ) -> Load:
        strides, size, room = self.team.layout(shape, leading)
        return view(self.new_buffer(dtype, size, space, varying), strides, room)

    def scalar(self, expr: Expr) -> Expr:
        if isinstance(expr, (Scalar, Number)):
            return expr
        target = self.new_scalar(expr.dtype, expr.varying)
        self.block.append(Assign(target, expr))
        return target

    def array(self, expr: Expr, shape: Shape) -> Array:
        if 0 in shape:
            return Array(Number(expr.dtype.type(0)), shape)
        x = Array(self.scalar(expr) if prod(shape) == 1 else expr, shape)
        return self.stored(x) if expr.weight > MAX_WEIGHT else x

    def store(self, target: Load, x: Array, add: bool = False, masked: bool = False) -> None:
        if x.size:
            self.block.append(Loop(x.shape, [Store(target, x.expr, add, masked)]))

    def copied(self, x: Array) -> Array:
        """`x` in a new buffer with the team's layout."""
        target = self.allocate(x.shape, x.expr.dtype, x.expr.varying)
        self.store(target, x)
        return Array(target, x.shape)

    @staticmethod
    def is_free(x: Array) -> bool:
        """Whether `x` is cheap to read many times."""
        if isinstance(x.expr, Load):
            return all(isinstance(index, Scalar) for index in x.expr.children)
        return isinstance(x.expr, (Scalar, Number))

    def stored(self, x: Array) -> Array:
        return x if self.is_free(x) else self.copied(x)

    def reused(self, x: Array, times: int) -> Array:
        """`x`, ready for each element to be read that many times in one loop."""
        return self.stored(x)

    def _without_reduction(self, x: Array) -> Array:
        return self.stored(x) if x.expr.reduction else x

    def broadcast(self, x: Array, shape: Shape) -> Array:
        if x.size < prod(shape):
            x = self.reused(x, prod(shape) // max(x.size, 1))
        return Array(moved(x, range(len(shape) - len(x.shape), len(shape))), shape)

    def elementwise(self, name: str, args: Sequence[Array], result: Type) -> Array:
        if not (self.team.on_gpu and result.dtype == FLOAT32):
            name = name.removeprefix("rough_")
        may_reduce = True
        ready: dict[Array, Expr] = {}
        for x in dict.fromkeys(args):
            joins = may_reduce and (name not in COSTLY or self.ends_in_one_loop(x))
            operand = x if joins else self._without_reduction(x)
            ready[x] = self.broadcast(operand, result.shape).expr
            may_reduce = may_reduce and ready[x].reduction is None
        return self.array(Apply(name, [ready[x] for x in args], result.dtype), result.shape)

    def ends_in_one_loop(self, x: Array) -> bool:
        """Whether what follows the reduction in `x` is written once, not all over a tile."""
        return self.team.cooperates

    def transpose(self, x: Array, axes: Shape) -> Array:
        return Array(moved(x, np.argsort(axes).tolist()), tuple(x.shape[k] for k in axes))

    def slice(self, x: Array, window: Window, shape: Shape) -> Array:
        return self.array(x.expr.reindexed(_window_map(window, shape)), shape)

    def reshape(self, x: Array, shape: Shape) -> Array:
        if isinstance(x.expr, (Scalar, Number)):
            return Array(x.expr, shape)
        new = [k for k, n in enumerate(shape) if n != 1]
        if [n for n in x.shape if n != 1] == [shape[k] for k in new]:
            supply = iter(new)
            return Array(moved(x, [next(supply) if n != 1 else None for n in x.shape]), shape)
        source = x.expr
        strides = _regrouped(source, x.shape, shape) if self.is_free(x) else None
        if strides is None or not isinstance(source, Load):
            buffer = self.new_buffer(source.dtype, x.size, "frame", source.varying)
            source, strides = view(buffer, dense_strides(x.shape)), dense_strides(shape)
            self.store(source, x)
        layout = view(source.buffer, strides).strides
        return Array(
            Load(source.buffer, source.offset, layout, source.children, source.scales), shape
        )

    def place(self, *pieces: Array, shape: Shape, windows: Sequence[Window], mode: str) -> Array:
        dtype = pieces[0].expr.dtype
        parts = [(piece, window) for piece, window in zip(pieces, windows) if piece.size]
        unit_steps = all(s == 1 or n == 1 for x, w in parts for (_, s), n in zip(w, x.shape))
        few = unit_steps and len(parts) <= MAX_SELECTED_PIECES
        if prod(shape) <= 1 or (self.team.cooperates and few):
            return self._place_by_selecting(parts, Type(shape, dtype), mode)
        target = self.allocate(shape, dtype, any(piece.expr.varying for piece in pieces))
        if mode != "tile" and not (parts and parts[0][0].shape == shape and mode == "set"):
            self.store(target, Array(Number(dtype.type(0)), shape))
        for piece, window in parts:
            everything = piece.shape == shape and all(w == (0, 1) for w in window)
            part = target if everything else target.reindexed(_window_map(window, piece.shape))
            self.store(part, piece, add=mode == "add")
        return Array(target, shape)

    def _place_by_selecting(self, parts: list[tuple[Array, Window]], out: Type, mode: str) -> Array:
        """Each element picks its piece, so that no barrier stands between the pieces."""
        zero = Number(out.dtype.type(0))
        result: Expr = zero
        for position, (piece, window) in enumerate(parts):
            inverse: AxisMap = {k: (-start, k, 1) for k, (start, _) in enumerate(window)}
            value = self._without_reduction(piece).expr.reindexed(inverse)
            tests = []
            for k, ((start, _), n) in enumerate(zip(window, piece.shape)):
                at = Coordinate(0, ((k, 1),))
                tests += [Apply("less_equal", [integer(start), at], BOOL)] * (start > 0)
                tests += [Apply("less", [at, integer(start + n)], BOOL)] * (
                    start + n < out.shape[k]
                )
            if tests:  # "inside" evaluates `value` only where it is in bounds
                within = reduce(lambda a, b: Apply("logical_and", [a, b], BOOL), tests)
                otherwise = zero if mode == "add" else result
                value = Apply("inside", [within, value, otherwise], out.dtype)
            adds = mode == "add" and position > 0
            result = Apply("add", [result, value], out.dtype) if adds else value
        return self.array(result, out.shape)

    def _in_memory(self, x: Array) -> Load:
        expr = self.stored(x).expr
        expr = expr if isinstance(expr, Load) else self.copied(x).expr
        assert isinstance(expr, Load)
        return expr

    def _indexed(self, array: Load, shape: Shape, index: Array) -> Load:
        """`array[index]`, the index's axes first."""
        index = self.stored(index)
        row = self.array(clamp(index.expr, integer(shape[0] - 1)), index.shape).expr
        shift = len(index.shape) - 1
        rest = array.reindexed({k: (0, k + shift if k else None, 1) for k in range(len(shape))})
        indices, scales = [*rest.children, row], [*rest.scales, dict(array.strides).get(0, 0)]
        return Load(array.buffer, rest.offset, rest.strides, indices, scales)

    def gather(self, x: Array, index: Array) -> Array:
        shape = index.shape + x.shape[1:]
        if not x.size or not index.size:
            return Array(Number(x.expr.dtype.type(0)), shape)
        return self.array(self._indexed(self._in_memory(x), x.shape, index), shape)

    def scatter_add(self, updates: Array, index: Array, rows: int) -> Array:
        dtype, depth = updates.expr.dtype, len(index.shape)
        shape, zero = (rows, *updates.shape[depth:]), Number(dtype.type(0))
        if not updates.size or not rows:
            return Array(zero, shape)
        updates, index = self.stored(updates), self.stored(index)
        if self.team.cooperates and rows <= 16 * self.team.threads:
            # Each row sums its own updates: more comparisons, but parallel and in a fixed order.
            summed = list(range(REDUCED, REDUCED + depth))
            row = Apply("cast", [Coordinate(0, ((0, 1),) if rows > 1 else ())], index.expr.dtype)
            mine = Apply("equal", [moved(index, summed), row], BOOL)
            term = moved(updates, [*summed, *range(1, len(shape))])
            return self._reduced(
                "add", index.shape, Apply("select", [mine, term, zero], dtype), shape
            )
        target = self.allocate(shape, dtype, updates.expr.varying or index.expr.varying)
        self.store(target, Array(zero, shape))
        store = Store(self._indexed(target, shape, index), updates.expr, add=True)
        self.block.append(Loop(updates.shape, [store], ordered=index.size > 1))
        return self.array(target, shape)

    def reduce(self, x: Array, axes: Shape, kind: str) -> Array:
        kept, summed = count(), count(REDUCED)
        renamed = [next(summed if k in axes else kept) for k in range(len(x.shape))]
        body = moved(self._without_reduction(x), renamed)
        shape = tuple(n for k, n in enumerate(x.shape) if k not in axes)
        name = {"sum": "add", "max": "maximum", "min": "minimum"}[kind]
        return self._reduced(name, tuple(x.shape[k] for k in axes), body, shape)

    def contract(self, x: Array, y: Array, labels: tuple[str, str, str], guard: bool) -> Array:
        extents = dict(zip(labels[0] + labels[1], x.shape + y.shape))
        summed = [label for label in labels[0] if label not in labels[2]]
        axes = {label: k for k, label in enumerate(labels[2])}
        axes |= {label: REDUCED + k for k, label in enumerate(summed)}
        terms = prod(extents.values())
        factors = [
            moved(self.reused(z, terms // max(z.size, 1)), [axes[label] for label in names])
            for z, names in zip((x, y), labels)
        ]
        body = Apply("scale" if guard else "multiply", factors, x.expr.dtype)
        shape = tuple(extents[label] for label in labels[2])
        return self._reduced("add", tuple(extents[label] for label in summed), body, shape)

    def convolve(
        self, a: Array, b: Array, labels: tuple[str, str, str], guard: bool, stencil: Stencil
    ) -> Array:
        """One sum over taps and channels, or over all points, of an array read through a window."""
        given, count, lead = dict(zip(labels, (a, b))), len(stencil.strides), stencil.leading
        shape, kernel = getattr(stencil, labels[2]), stencil.w[:count]
        summed = list(range(REDUCED, REDUCED + lead + count + 1))
        taps, points, channel = summed[:count], list(range(lead + count)), summed[count]
        name = "y" if labels[2] == "x" else "x"
        source = given[name]
        if tests := self.tests_bounds(source):
            source = Array(self._in_memory(source), source.shape)
        if labels[2] == "x":  # a convolution of the dilated y with the reversed kernel
            extents = (*kernel, stencil.y[-1])
            source, strides = self._dilated(source, stencil), (1,) * count
            backward: AxisMap = {k: (n - 1, k, -1) for k, n in enumerate(kernel)}
            w = Array(self._in_memory(given["w"]).reindexed(backward), stencil.w)
            factors = {"w": moved(w, [*taps, lead + count, channel])}
        else:
            strides, (padded, inside) = stencil.strides, stencil.padded()
            if padded != stencil.x:
                source = self.place(source, shape=padded, windows=[inside], mode="set")
            if labels[2] == "y":
                extents = stencil.w[:-1]
                w = Array(self._in_memory(given["w"]), stencil.w)
                factors = {"w": moved(w, [*taps, channel, lead + count])}
            else:
                extents, points = stencil.y[:-1], summed[:-1]
                taps, channel = list(range(count)), count
                y = Array(self._in_memory(given["y"]), stencil.y)
                factors = {"y": moved(y, [*points, count + 1])}
        lengths = dict(enumerate(shape)) | dict(zip(summed, extents))
        moves = [(k, *x) for k, x in enumerate(zip(points, (1,) * lead + strides))]
        moves += [(k, axis, 1) for k, axis in enumerate([*taps, channel], lead)]

        def term(padded: Expr) -> Expr:
            factors[name] = through_window(padded, [x for x in moves if lengths[x[1]] > 1])
            terms = [factors[label] for label in labels[:2]]
            return Apply("scale" if guard else "multiply", terms, padded.dtype)

        if not tests or not self.is_tiled(Reduce("add", extents, body := term(source.expr)), shape):
            body = term(self._in_memory(source))
        return self._reduced("add", extents, body, shape)

    def tests_bounds(self, source: Array) -> bool:
        """Whether a tiled convolution tests where a term lies, and so needs no padded copy."""
        return False

    def is_tiled(self, reduction: Reduce, shape: Shape) -> bool:
        return False

    def _dilated(self, y: Array, stencil: Stencil) -> Array:
        """`y` at the points of x from which it is read, among as many zeros as the taps need."""
        lead = stencil.leading
        sizes = zip(stencil.x[lead:], stencil.y[lead:], stencil.w, stencil.strides, stencil.before)
        window, extents = list(whole(lead)), list(y.shape[:lead])
        for n, m, k, stride, before in sizes:
            window.append((k - 1 - before, stride))
            extents.append(max(n + k - 1, k - before + (m - 1) * stride))
        shape = (*extents, y.shape[-1])
        return self.place(y, shape=shape, windows=[(*window, (0, 1))], mode="set")

    def _reduced(self, kind: str, extents: Shape, body: Expr, shape: Shape) -> Array:
        terms, size = prod(extents), prod(shape)
        if terms <= 1 or not size:
            return self.array(body if terms else Number(body.dtype.type(0)), shape)
        parts = self._parts(kind, extents, body, shape)
        if parts == 1:
            return self.array(Reduce(kind, extents, body), shape)
        shifted = body.reindexed({k: (0, k + 1, 1) for k in range(len(shape))})
        partial = Reduce(kind, extents, shifted, parts, Coordinate(0, ((0, 1),)))
        sums = self.copied(Array(partial, (parts, *shape)))
        return self._reduced(kind, (parts,), moved(sums, [REDUCED, *range(len(shape))]), shape)

    def _parts(self, kind: str, extents: Shape, body: Expr, shape: Shape) -> int:
        """Into how many partial results to split a reduction that would leave threads idle."""
        terms, size = prod(extents), prod(shape)
        if kind == "add" and (product := products.recognise(self.team, body, extents, shape)):
            return products.parts(product, shape, terms)
        if not self.team.cooperates or terms <= 1024:
            return 1
        threads = GRID_THREADS if self.team.kind == "grid" else self.team.threads
        lanes = WARP if size == 1 or runs_along(body, REDUCED + len(extents) - 1) else 1
        return max(1, min(threads // (size * lanes), terms // max(32, 4 * lanes), 4096))
