"""LU factorisation with row pivoting, over tracers: unrolled when tiny, else a loop.

Neither function has a reverse rule of its own. Wrap them in a `Rule`, as `np.linalg.solve` does.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.tracing.numpy_api.arithmetic import where
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current
from neuralode.tracing.trees import T

MAX_UNROLLED = 4

_Index = int | Tracer  # an int where the loop is unrolled


class Factors(NamedTuple):
    """`a[order] = L @ U`. A singular matrix leaves a zero on the diagonal of U."""

    packed: Tracer  # U, with L below it; the diagonal of L is ones
    order: Tracer
    sign: Tracer  # of the permutation


def _repeat(count: int, step: Callable[[_Index, T], T], state: T) -> T:
    if count > MAX_UNROLLED and current().staging:
        return for_loop(0, count, step, state)
    for k in range(count):
        state = step(k, state)
    return state


def _row(x: Tracer, k: _Index) -> Tracer:
    if isinstance(k, int):
        return x[k]
    if len(x) > MAX_UNROLLED:
        return gather_rows(x, k)
    row = x[0]
    for i in range(1, len(x)):  # selects keep a tiny matrix in registers
        row = where(k == i, x[i], row)
    return row


def _column(a: Tracer, k: _Index) -> Tracer:
    if isinstance(k, int):
        return a[:, k]
    return gather_rows(a.T, k)


def _row_numbers(x: Tracer) -> np.ndarray:
    return np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 1))


def _swapped(x: Tracer, i: _Index, j: _Index) -> Tracer:
    rows = _row_numbers(x)
    return where(rows == i, _row(x, j), where(rows == j, _row(x, i), x))


def factor(a: Tracer) -> Factors:
    """The factors of a real square matrix."""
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
    if not transposed:
        y = _substitute(packed, gather_rows(b, order), lower=True, unit=True)
        return _substitute(packed, y, lower=False, unit=False)
    y = _substitute(packed.T, b, lower=True, unit=False)
    x = _substitute(packed.T, y, lower=False, unit=True)
    return Tracer(arrays.scatter_add(x.value, order.value, len(b)))
