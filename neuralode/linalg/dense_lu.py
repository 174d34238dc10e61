"""LU factorisation with row pivoting, over tracers: unrolled when tiny, else a loop.

Neither function has a reverse rule of its own. Wrap them in a `Rule`, as `np.linalg.solve` does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import where
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current
from neuralode.tracing.trees import T

MAX_UNROLLED = 4

_Index = int | Tracer  # an int in an eager loop


class Factors(NamedTuple):
    """`a[order] = L @ U`. A singular matrix leaves a zero on the diagonal of U."""

    packed: Tracer  # U, with L below it; the diagonal of L is ones
    order: Tracer
    sign: Tracer  # of the permutation


def _repeat(count: int, step: Callable[[_Index, T], T], state: T) -> T:
    if current().staging:
        return for_loop(0, count, step, state)
    for k in range(count):
        state = step(k, state)
    return state


def _row(x: Tracer, k: _Index) -> Tracer:
    return x[k] if isinstance(k, int) else gather_rows(x, k)


def _column(a: Tracer, k: _Index) -> Tracer:
    return _row(a.T, k)


def _row_numbers(x: Tracer) -> np.ndarray:
    return np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 1))


def _swapped(x: Tracer, i: _Index, j: _Index) -> Tracer:
    rows = _row_numbers(x)
    return where(rows == i, _row(x, j), where(rows == j, _row(x, i), x))


def factor(a: Tracer) -> Factors:
    """The factors of a real square matrix."""
    if 0 < len(a) <= MAX_UNROLLED:
        return _factor_entries(a)
    index = np.arange(len(a))

    def eliminate(k: _Index, state: Factors) -> Factors:
        pivot = where(index >= k, abs(_column(state.packed, k)), -1).argmax()
        packed = _swapped(state.packed, k, pivot)
        row = _row(packed, k)
        diagonal = _row(row, k)
        ratios = (_column(packed, k) / where(diagonal == 0, 1, diagonal))[:, None]
        reduced = where(index > k, packed - ratios * row, where(index == k, ratios, packed))
        return Factors(
            where(index[:, None] > k, reduced, packed),
            _swapped(state.order, k, pivot),
            where(pivot == k, state.sign, -state.sign),
        )

    start = Factors(a.astype(a.dtype), lift(index, weak=False), Tracer(a.dtype.type(1)))
    return _repeat(len(a) - 1, eliminate, start)


def _substitute(triangle: Tracer, b: Tracer, lower: bool, unit: bool) -> Tracer:
    rows = _row_numbers(b)

    def step(count: _Index, x: Tracer) -> Tracer:
        k = count if lower else len(b) - 1 - count
        column = _column(triangle, k)
        known = _row(x, k) if unit else _row(x, k) / _row(column, k)
        remaining = x - column.reshape(rows.shape) * known
        return where(rows > k if lower else rows < k, remaining, where(rows == k, known, x))

    return _repeat(len(b), step, b)


def solve(factors: Factors, b: Tracer, transposed: bool = False) -> Tracer:
    """`x` with `a @ x = b`, or `a.T @ x = b`, for a real vector or matrix `b`."""
    packed, order, _ = factors
    b = b.astype(packed.dtype)
    if 0 < len(b) <= MAX_UNROLLED:
        return _solve_by_entries(factors, b, transposed)
    if not transposed:
        y = _substitute(packed, gather_rows(b, order), lower=True, unit=True)
        return _substitute(packed, y, lower=False, unit=False)
    y = _substitute(packed.T, b, lower=True, unit=False)
    x = _substitute(packed.T, y, lower=False, unit=True)
    return Tracer(arrays.scatter_add(x.value, order.value, len(b)))


def _picked(items: Sequence[Tracer], k: Tracer, first: int = 0) -> Tracer:
    """`items[k]`, for a `k` of at least `first`. Selects keep them all in registers."""
    item = items[first]
    for i in range(first + 1, len(items)):
        item = where(k == i, items[i], item)
    return item


def _factor_entries(a: Tracer) -> Factors:
    """`factor` in scalars, for a tiny matrix."""
    n, sign = len(a), Tracer(a.dtype.type(1))
    columns = [[a[i, j] for i in range(n)] for j in range(n)]
    order = [Tracer(np.int64(i)) for i in range(n)]
    for k in range(n - 1):
        column = columns[k]
        pivot, largest = Tracer(np.int32(k)), abs(column[k])
        for i in range(k + 1, n):
            wins = abs(column[i]) > largest
            pivot, largest = where(wins, i, pivot), where(wins, abs(column[i]), largest)
        for x in (*columns, order):
            below = [where(pivot == i, x[k], x[i]) for i in range(k + 1, n)]
            x[k:] = [_picked(x, pivot, k), *below]
        sign = where(pivot == k, sign, -sign)
        for i in range(k + 1, n):
            column[i] = column[i] / where(column[k] == 0, 1, column[k])
            for x in columns[k + 1 :]:
                x[i] = x[i] - column[i] * x[k]
    return Factors(tnp.stack([tnp.stack(row) for row in zip(*columns)]), tnp.stack(order), sign)


def _solve_by_entries(factors: Factors, b: Tracer, transposed: bool) -> Tracer:
    """`solve`, row by row of `b`, for a tiny matrix."""
    packed, n = factors.packed.T if transposed else factors.packed, len(b)
    order, x = [factors.order[i] for i in range(n)], [b[i] for i in range(n)]
    x = x if transposed else [_picked(x, k) for k in order]
    for rows, is_unit in ((range(n), not transposed), (range(n)[::-1], transposed)):
        for done, k in enumerate(rows, 1):
            x[k] = x[k] if is_unit else x[k] / packed[k, k]
            for i in rows[done:]:
                x[i] = x[i] - packed[i, k] * x[k]
    if transposed:
        places = [sum(where(k == i, j, 0) for j, k in enumerate(order)) for i in range(n)]
        x = [_picked(x, lift(k)) for k in places]
    return tnp.stack(x)
