"""`maximum.at`, `minimum.at` and `bincount`, with known indices and with traced ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from staging import staged

import neuralode as node
from neuralode.errors import NeedsValues
from support.backends import each_backend, run

rng = np.random.default_rng(0)
TABLE, NEW = rng.normal(size=(50, 3)), rng.normal(size=(200, 3))
ROWS = (50 * rng.uniform(size=200) ** 3).astype(int) - 3


def pooled(table, new, rows):
    high, low = table.copy(), table.copy()
    np.maximum.at(high, rows, new)
    np.minimum.at(low, (rows[:9], 1), new[:9, 0])
    return np.stack([high, low])


@each_backend("native", "emulator", "gpu", "gpu-kernels")
def test_many_traced_indices(backend):
    gradient = node.grad(lambda *args: np.sum(np.sin(pooled(*args))), (0, 1))
    value, slopes = run(backend, lambda *x: (pooled(*x), gradient(*x)), [TABLE, NEW, ROWS])
    assert_array_equal(value, pooled(TABLE, NEW, ROWS))
    for found, given in zip(slopes, (TABLE, NEW)):  # an element counts once for each place it wins
        assert_allclose(found, np.cos(given) * (given[..., None] == value.ravel()).sum(-1))


@pytest.mark.parametrize("is_traced", [False, True])
def test_ties_are_shared_and_nan_spreads(is_traced):
    def peaks(x, rows):
        table = x[:2].copy()
        np.maximum.at(table, rows, x[2:])
        return table

    x, rows = np.array([1.0, 0, 1, 1, 3, 2]), np.array([0, 0, 1, 1])
    mode = staged if is_traced else lambda f: f
    shares = [[1 / 3, 0, 1 / 3, 1 / 3, 0, 0], [0, 0, 0, 0, 1, 0]]
    assert_allclose(mode(node.jacobian(peaks))(x, rows), shares)
    assert_allclose(mode(node.grad(lambda *args: peaks(*args)[0]))(x, rows), shares[0])
    x[-1] = np.nan
    assert_array_equal(
        mode(lambda x, i: node.vjp(lambda x: peaks(x, i), x)[0])(x, rows), [1, np.nan]
    )


@pytest.mark.parametrize("dtype", [int, bool])
def test_extremes_of_integers_and_booleans(dtype):
    table, new = (np.maximum(3 * x, 0).astype(dtype) for x in (TABLE, NEW))
    expected = pooled(table, new, ROWS)
    assert_array_equal(staged(pooled)(table, new, ROWS), expected, strict=True)
    assert_array_equal(staged(lambda *x: pooled(*x, ROWS))(table, new), expected, strict=True)


def test_traced_bins_need_a_length_that_holds_them():
    count = node.jit(lambda bins: np.bincount(bins, minlength=3), eager_fallback=False)
    assert count(np.array([2, 0, 2])).tolist() == [1, 0, 2]
    for wrong in (3, -1):
        with pytest.raises(IndexError, match="out of range"):
            count(np.array([2, 0, wrong]))
    with pytest.raises(NeedsValues, match="minlength"):
        staged(np.bincount)(np.array([2, 0]))
