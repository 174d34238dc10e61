"""LU factorisation of a band matrix with row pivoting, in time linear in its rows.

Each loop slides a small window down the matrix, and carries it as its state. The window of a wide
band is an array. That of a narrow one is a NumPy array of traced scalars, which answers to the
same code and stays in registers.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.ir import Shape
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import counter, row
from neuralode.tracing.tracer import Operand, Tracer, lift

MAX_UNROLLED = 70  # elements of the factorisation's window


class BandFactors(NamedTuple):
    """Row k of each belongs to step k. The tables are flat, so that rows stay contiguous."""

    upper: Tracer  # 1 / U[k, k], then U[k, k + 1 : k + below + above + 1]
    lower: Tracer  # the multipliers of the `below` rows after k
    pivots: Tracer  # row k was exchanged with row k + pivots[k]


Window = TypeVar("Window", Tracer, np.ndarray)


class _Windows(Protocol[Window]):
    """The operations on windows that NumPy does not supply for both kinds."""

    def zeros(self, shape: int | Shape, dtype: np.dtype) -> Window: ...

    def read(self, flat: Tracer, width: int, k: Operand) -> Window: ...

    def write(self, ref: Ref, k: Operand, vector: Window) -> None: ...

    def largest(self, vector: Window) -> Tracer: ...

    def joined(self, parts: Sequence[Window], axis: int = 0) -> Window: ...

    def exchanged(self, window: Window, pivot: Tracer) -> tuple[Window, Window]:
        """The window split after its first row, once that has changed places with row `pivot`."""

    def slide(
        self, count: int, step: Callable[[Tracer, Window], Window], window: Window
    ) -> Window: ...


class _Arrays:
    def zeros(self, shape: int | Shape, dtype: np.dtype) -> Tracer:
        return lift(np.zeros(shape, dtype), weak=False)

    def read(self, flat: Tracer, width: int, k: Operand) -> Tracer:
        return row(flat.reshape(-1, width), k)

    def write(self, ref: Ref, k: Operand, vector: Tracer) -> None:
        ref.write(vector, k)

    def largest(self, vector: Tracer) -> Tracer:
        return counter(abs(vector).argmax())

    def joined(self, parts: Sequence[Tracer], axis: int = 0) -> Tracer:
        return tnp.concatenate(parts, axis)

    def exchanged(self, window: Tracer, pivot: Tracer) -> tuple[Tracer, Tracer]:
        places = np.arange(1, len(window), dtype=np.int32).reshape(-1, *(1,) * (window.ndim - 1))
        return row(window, pivot)[None], tnp.where(places == pivot, window[:1], window[1:])

    def slide(self, count: int, step: Callable[[Tracer, Tracer], Tracer], window: Tracer) -> Tracer:
        return for_loop(0, count, step, window)


def _boxed(scalars: Iterable[Tracer], shape: int | Shape = -1) -> np.ndarray:
    return np.fromiter(scalars, object).reshape(shape)


class _Scalars:
    def zeros(self, shape: int | Shape, dtype: np.dtype) -> np.ndarray:
        return _boxed([Tracer(dtype.type(0))] * int(np.prod(shape)), shape)

    def read(self, flat: Tracer, width: int, k: Operand) -> np.ndarray:
        return _boxed(row(flat.reshape(-1, width), k))

    def write(self, ref: Ref, k: Operand, vector: np.ndarray) -> None:
        for j, x in enumerate(vector):
            ref.write(x, k, counter(j))

    def largest(self, vector: np.ndarray) -> Tracer:
        place, size = counter(), abs(vector[0])
        for k, x in enumerate(map(abs, vector[1:]), 1):
            place, size = tnp.where(x > size, counter(k), place), tnp.where(x > size, x, size)
        return place

    def joined(self, parts: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
        return np.concatenate(parts, axis)

    def exchanged(self, window: np.ndarray, pivot: Tracer) -> tuple[np.ndarray, np.ndarray]:
        def chosen(k: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return _boxed((tnp.where(pivot == k, x, y) for x, y in zip(a.flat, b.flat)), a.shape)

        first, rest = window[:1], []
        for k in range(1, len(window)):
            first = chosen(k, window[k : k + 1], first)
            rest.append(chosen(k, window[:1], window[k : k + 1]))
        return first, np.concatenate(rest)

    def slide(
        self, count: int, step: Callable[[Tracer, np.ndarray], np.ndarray], window: np.ndarray
    ) -> np.ndarray:
        def turn(k: Tracer, scalars: list[Tracer]) -> list[Tracer]:
            return list(step(k, _boxed(scalars, window.shape)).flat)

        return _boxed(for_loop(0, count, turn, list(window.flat)), window.shape)


class Bandwidth(NamedTuple):
    """Matrices of `size` rows, with `below` and `above` diagonals beside the main one.

    One is given as a flat table whose row i holds columns i - below to i + above, with zeros
    outside the matrix and a last row of zeros. `below` and `above` are at least 1.
    """

    size: int
    below: int
    above: int

    @property
    def width(self) -> int:
        return self.below + self.above + 1

    @property
    def _is_narrow(self) -> bool:
        return (self.below + 1) * self.width <= MAX_UNROLLED

    def factor(self, table: Tracer) -> BandFactors:
        if self._is_narrow:
            return self._factor(_Scalars(), table)
        return self._factor(_Arrays(), table)

    def substitute(self, factors: BandFactors, b: Tracer, transposed: bool) -> Tracer:
        """`x` with A x = b, or Aᵀ x = b."""
        if self._is_narrow:
            return self._substitute(_Scalars(), factors, b, transposed)
        return self._substitute(_Arrays(), factors, b, transposed)

    def _factor(self, kind: _Windows[Window], table: Tracer) -> BandFactors:
        (size, below, _), width = self, self.width
        upper, lower = Ref.new((size, width), table.dtype), Ref.new((size, below), table.dtype)
        pivots = Ref.new((size,), np.int32)

        def extended(rows: Window, i: Operand) -> Window:
            """The window that is one column further on, and has gained row `i`."""
            padded = kind.joined([rows, kind.zeros((below, 1), table.dtype)], axis=1)
            return kind.joined([padded, kind.read(table, width, i)[None]])

        def eliminate(k: Tracer, window: Window) -> Window:
            pivot = kind.largest(window[:, 0])
            first, rest = kind.exchanged(window, pivot)
            inverse = 1 / first[0, :1]
            ratios = rest[:, 0] * inverse
            kind.write(upper, k, kind.joined([inverse, first[0, 1:]]))
            kind.write(lower, k, ratios)
            pivots.write(pivot, k)
            return extended(rest[:, 1:] - ratios[:, None] * first[:, 1:], k + below + 1)

        window = kind.zeros((below + 1, width), table.dtype)
        window = kind.slide(below + 1, lambda i, window: extended(window[1:, 1:], i), window)
        kind.slide(size, eliminate, window)
        return BandFactors(upper.read().reshape(-1), lower.read().reshape(-1), pivots.read())

    def _substitute(
        self, kind: _Windows[Window], factors: BandFactors, b: Tracer, transposed: bool
    ) -> Tracer:
        if transposed:
            return self._lower_transposed(kind, factors, self._upper_transposed(kind, factors, b))
        return self._upper(kind, factors, self._lower(kind, factors, b))

    def _lower(self, kind: _Windows[Window], factors: BandFactors, b: Tracer) -> Tracer:
        size, below, _ = self
        y = Ref.new((size, 1), b.dtype)

        def step(k: Tracer, window: Window) -> Window:
            window = kind.joined([window, kind.read(b, 1, k + below)])
            first, rest = kind.exchanged(window, row(factors.pivots, k))
            kind.write(y, k, first)
            return rest - kind.read(factors.lower, below, k) * first

        kind.slide(size, step, kind.read(b[:below], below, 0))
        return y.read().reshape(-1)

    def _upper(self, kind: _Windows[Window], factors: BandFactors, y: Tracer) -> Tracer:
        size, width = self.size, self.width
        x = Ref.new((size, 1), y.dtype)

        def step(turn: Tracer, later: Window) -> Window:
            k = size - 1 - turn
            upper = kind.read(factors.upper, width, k)
            # The newest unknown comes in last, so that the next turn waits for the least.
            older = kind.read(y, 1, k) - (upper[2:] * later[1:]).sum(keepdims=True)
            new = upper[:1] * older - (upper[:1] * upper[1:2]) * later[:1]
            kind.write(x, k, new)
            return kind.joined([new, later[:-1]])

        kind.slide(size, step, kind.zeros(width - 1, y.dtype))
        return x.read().reshape(-1)

    def _upper_transposed(self, kind: _Windows[Window], factors: BandFactors, b: Tracer) -> Tracer:
        size, width = self.size, self.width
        y = Ref.new((size, 1), b.dtype)

        def step(k: Tracer, owed: Window) -> Window:
            upper = kind.read(factors.upper, width, k)
            new = upper[:1] * (kind.read(b, 1, k) - owed[:1])
            kind.write(y, k, new)
            return kind.joined([owed[1:] + upper[1:-1] * new, upper[-1:] * new])

        kind.slide(size, step, kind.zeros(width - 1, b.dtype))
        return y.read().reshape(-1)

    def _lower_transposed(self, kind: _Windows[Window], factors: BandFactors, y: Tracer) -> Tracer:
        size, below, _ = self
        x = Ref.new((size + below, 1), y.dtype)

        def step(turn: Tracer, later: Window) -> Window:
            k = size - 1 - turn
            taken = (kind.read(factors.lower, below, k) * later).sum(keepdims=True)
            window = kind.joined([kind.read(y, 1, k) - taken, later])
            first, rest = kind.exchanged(window, row(factors.pivots, k))
            kind.write(x, k + below, rest[-1:])
            return kind.joined([first, rest[:-1]])

        head = kind.slide(size, step, kind.zeros(below, y.dtype))
        return tnp.concatenate([lift(head), x.read().reshape(-1)[below:size]])
