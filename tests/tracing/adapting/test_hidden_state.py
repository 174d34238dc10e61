"""Iterators lose no item to a second attempt at tracing, and caches keep no tracers."""

import copy
import functools
import itertools
import math
import pickle

import cloudpickle
import numpy as np
import pytest

import neuralode as node


@pytest.mark.parametrize(
    "make",
    [lambda: iter([2, 3, 4]), lambda: (n for n in (2, 3, 4)), lambda: itertools.count(2)],
    ids=["list", "generator", "count"],
)
def test_each_call_takes_one_item(make):
    doses, buffer = make(), np.zeros(1)
    original = doses

    def f(x):
        dose = next(doses)
        buffer[0] = dose * x  # which fails at the lower levels
        return buffer[0]

    assert [node.grad(f)(1.0) for _ in range(2)] == [2, 3]
    assert doses is original
    assert next(doses) == 4


def test_an_iterator_keeps_its_other_operations():
    flat = np.arange(1.0, 4).flat
    assert node.grad(lambda x: x * next(flat) * len(flat) * flat[1])(1.0) == 6


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_iterator_starts_where_it_stands_and_takes_nothing(duplicate):
    doses, buffer = iter([2, 3, 4]), np.zeros(1)

    def f(x):
        coming = next(duplicate(doses))
        buffer[0] = (10 * coming + next(doses)) * x
        return buffer[0]

    assert node.grad(f)(1.0) == 22
    assert list(doses) == [3, 4]


@functools.cache
def doubled(n):
    return 2.0 * n


def test_a_cached_function_can_be_sent_to_a_worker():
    assert node.grad(lambda x: float(x) * pickle.loads(cloudpickle.dumps(doubled))(1))(1.0) == 2


def test_a_cache_holds_plain_arrays():
    class Column:
        @functools.lru_cache  # noqa: B019
        def grid(self, n):
            return np.linspace(1, 2, n)

    column, buffer = Column(), np.zeros(3)

    def f(x):
        buffer[:] = x * column.grid(3)
        return buffer.sum() + column.grid(3)[int(x)]

    assert node.jit(f, eager_fallback=False)(2.0) == 11
    assert type(column.grid(3)) is np.ndarray


def test_a_cached_function_may_read_a_traced_value():
    def loss(k):
        rate = functools.cache(lambda n: math.exp(float(k) * n))
        return node.grad(lambda x: float(x) * rate(2))(1.0)

    assert node.jit(loss, eager_fallback=False)(0.5) == pytest.approx(math.e)
