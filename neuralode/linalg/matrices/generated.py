"""Factorisations as loops over whole-array operations, which every back end can compile.

They take real matrices, and have no derivatives of their own.
"""

from collections.abc import Callable

import numpy as np

from neuralode.linalg.dense_lu import _column, _Index, _repeat, _row
from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import where
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.tracer import Tracer

MAX_SWEEPS = 60  # Jacobi's method needs about ten

_Pair = tuple[Tracer, Tracer]


def _identity(rows: int, columns: int, like: Tracer) -> Tracer:
    return Tracer(np.eye(rows, columns, dtype=like.dtype))


def cholesky(a: Tracer) -> list[Tracer]:
    """The lower factor of a symmetric matrix. It has NaN on its diagonal if there is none."""
    index = np.arange(len(a))

    def eliminate(k: _Index, upper: Tracer) -> Tracer:
        row = _row(upper, k)
        pivot = _row(row, k)
        row = where(index >= k, row / tnp.sqrt(where(pivot > 0, pivot, np.nan)), 0)
        rest = where(index[:, None] > k, upper - row[:, None] * row, upper)
        return where(index[:, None] == k, row, rest)

    return [_repeat(len(a), eliminate, a).T]


def householder(a: Tracer, columns: int) -> list[Tracer]:
    """That many columns of Q, and the square R, for a matrix that is not wide.

    The reflections are LAPACK's, and so are the signs.
    """
    (m, n), down, across = a.shape, np.arange(len(a)), np.arange(a.shape[1])

    def vector(k: _Index, column: Tracer) -> Tracer:
        return where(down > k, column, where(down == k, 1, 0))

    def reflect(k: _Index, state: _Pair) -> _Pair:
        packed, weights = state  # R, with the reflections' vectors below it
        column = _column(packed, k)
        head, tail = _row(column, k), where(down > k, column, 0)
        is_done = (tail == 0).all()
        scale = where(is_done, 1, tnp.maximum(abs(tail).max(), abs(head)))
        length = scale * tnp.sqrt((head / scale) ** 2 + ((tail / scale) ** 2).sum())
        pivot = where(is_done, head, -tnp.copysign(length, head))
        weight = where(is_done, 0, (pivot - head) / pivot)
        v = vector(k, tail / where(is_done, 1, head - pivot))
        column = where(down > k, v, where(down == k, pivot, column))
        rest = where(across > k, packed - v[:, None] * (weight * (v @ packed)), packed)
        return where(across == k, column[:, None], rest), where(across == k, weight, weights)

    packed, weights = _repeat(n, reflect, (a, tnp.zeros_like(a[0])))

    def accumulate(count: _Index, q: Tracer) -> Tracer:
        k = n - 1 - count
        v = vector(k, _column(packed, k))
        return q - v[:, None] * (_row(weights, k) * (v @ q))

    q = _repeat(n, accumulate, _identity(m, columns, a))
    return [q, where(across[:, None] <= across, packed[:n], 0)]


def _rotation(partners: Tracer, diagonal: Tracer, coupling: Tracer) -> Callable[[Tracer], Tracer]:
    """What turns each row and its partner so that their `coupling` in a symmetric matrix ends."""
    gap = gather_rows(diagonal, partners) - diagonal
    is_first = where(gap == 0, np.arange(len(gap)) < partners, gap > 0)
    scale = tnp.maximum(abs(gap), abs(coupling))
    x, y = abs(gap) / scale, 2 * (coupling / scale)
    tangent = where(coupling == 0, 0, where(is_first, y, -y) / (x + tnp.sqrt(x * x + y * y)))
    cosine = 1 / tnp.sqrt(1 + tangent * tangent)
    sine = (tangent * cosine)[:, None]
    # As a small correction, which keeps the rows orthogonal over thousands of turns.
    half = sine / (1 + cosine[:, None])
    return lambda rows: rows - sine * (gather_rows(rows, partners) + half * rows)


def _sweeps(turn: Callable[[Tracer, Tracer, Tracer], tuple[Tracer, ...]], a: Tracer) -> _Pair:
    """Jacobi's iteration on the rows of `a`: what is left of it, and the product of the rotations.

    Round r pairs the rows i and r - i, so n rounds meet each pair once. `turn` takes the partners
    and those two matrices, and returns them and whether it moved anything.
    """
    n = len(a)
    index, start = np.arange(n, dtype=np.int32), Tracer(np.int32(0))

    def advance(state: tuple[Tracer, ...]) -> tuple[Tracer, ...]:
        count, quiet, *matrices = state
        partners = tnp.fmod(count, n) - index
        *matrices, has_moved = turn(where(partners < 0, partners + n, partners), *matrices)
        return count + 1, where(has_moved, 0, quiet + 1), *matrices

    first: tuple[Tracer, ...] = start, start, a, _identity(n, n, a)
    _, quiet, rest, turned = while_loop(
        lambda state: (state[1] < n) & (state[0] < MAX_SWEEPS * n), advance, first
    )
    is_sound = (quiet >= n) & tnp.isfinite(rest).all()
    return where(is_sound, rest, np.nan), where(is_sound, turned, np.nan)


def _ascending(x: Tracer) -> Tracer:
    """The order that sorts a vector."""
    index = np.arange(len(x), dtype=np.int32)
    ranks = where(index < index[:, None], x <= x[:, None], x < x[:, None]).sum(1)
    return Tracer(arrays.scatter_add(index, ranks.value, len(x)))


def jacobi(a: Tracer) -> list[Tracer]:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    index = np.arange(len(a), dtype=np.int32)
    negligible = float(np.finfo(a.dtype).eps) / 4 * abs(a).max()

    def turn(partners: Tracer, a: Tracer, vectors: Tracer) -> tuple[Tracer, ...]:
        is_pair = (partners[:, None] == index) & (partners != index)
        coupling = where(is_pair, a, 0).sum(0)
        coupling = coupling / 2 + gather_rows(coupling, partners) / 2
        coupling = where(abs(coupling) > negligible, coupling, 0)
        rotate = _rotation(partners, a.diagonal(), coupling)
        return where(is_pair, 0, rotate(rotate(a).T)), rotate(vectors), (coupling != 0).any()

    rest, vectors = _sweeps(turn, a)
    order = _ascending(rest.diagonal())
    return [gather_rows(rest.diagonal(), order), gather_rows(vectors, order).T]


def one_sided_jacobi(a: Tracer) -> list[Tracer]:
    """U, the descending singular values and Vᵀ of a matrix that is not wide.

    Where a singular value is zero, so is its column of U.
    """
    eps, index = float(np.finfo(a.dtype).eps), np.arange(a.shape[1], dtype=np.int32)
    scale = where((a == 0).all(), 1, abs(a).max())

    def turn(partners: Tracer, rows: Tracer, vectors: Tracer) -> tuple[Tracer, ...]:
        squares, coupling = (rows * rows).sum(1), (rows * gather_rows(rows, partners)).sum(1)
        lengths = where(squares > eps**4, tnp.sqrt(squares), np.inf)
        negligible = eps * len(a) ** 0.5 * lengths * gather_rows(lengths, partners)
        coupling = where((abs(coupling) > negligible) & (partners != index), coupling, 0)
        rotate = _rotation(partners, squares, coupling)
        return rotate(rows), rotate(vectors), (coupling != 0).any()

    rows, vectors = _sweeps(turn, a.T / scale)
    lengths = tnp.sqrt((rows * rows).sum(1))
    order, left = _ascending(-lengths), rows / where(lengths == 0, 1, lengths)[:, None]
    values = scale * gather_rows(lengths, order)
    return [gather_rows(left, order).T, values, gather_rows(vectors, order)]
