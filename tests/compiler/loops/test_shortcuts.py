"""The quick forms of sums, products, tiny factors and ensembles, where each could go wrong."""

from itertools import permutations

import numpy as np
import pytest

import neuralode as node
from neuralode.linalg import dense_lu
from support.backends import each_backend, run


@each_backend("native", "avx2")
def test_long_reductions_in_parts(backend):
    shapes = [(40_013,), (3, 33_001), (191, 187), (17, 45, 49), (2,) * 15]
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    for x in arrays:
        x.flat[-1] = 9  # among the terms that are left over

    def reductions(*arrays):
        return [(np.sum(x * x), np.max(x), np.min(x[::-1] + x), np.mean(x.T[1:])) for x in arrays]

    np.testing.assert_allclose(run(backend, reductions, arrays), reductions(*arrays), rtol=1e-11)


@each_backend("avx2", "sse2", "emulator", "gpu")
@pytest.mark.parametrize("by_members", [False, True])
def test_a_masked_row_cannot_poison_a_small_product(backend, by_members):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(9, 26, 11)), rng.normal(size=(11, 13))
    used = np.arange(26) % 7 > 0
    x[:, 0, 1], x[4, 21, 10] = np.inf, np.nan

    def one(w, x):
        return np.sum(np.where(used[:, None], np.tanh(x @ w), 0))

    def loss(w, x):
        return np.sum(node.vmap(lambda x: one(w, x))(x)) if by_members else one(w, x[4])

    rows = x[:, used].reshape(-1, 11) if by_members else x[4, used]
    expected = rows.T @ (1 - np.tanh(rows @ w) ** 2)
    np.testing.assert_allclose(run(backend, node.grad(loss), [w, x]), expected, atol=1e-12)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_tiny_factors_with_every_order_of_pivots(n):
    rng = np.random.default_rng(n)
    a, b = 0.1 * rng.normal(size=(n, n)) + np.eye(n), rng.normal(size=n)
    a[-1, 0] = 0  # no pivot

    @node.jit
    def solved(a, b):
        factors = dense_lu.factor(a)
        return dense_lu.solve(factors, b, False), dense_lu.solve(factors, b, True), factors.sign

    for order in map(list, permutations(range(n))):
        x, y, sign = solved(a[order], b)
        np.testing.assert_allclose([a[order] @ x, y @ a[order]], [b, b], atol=1e-14)
        assert sign == np.linalg.det(np.eye(n)[order])


@each_backend("native", "avx2", "emulator", "gpu")
def test_members_whose_steps_differ_widely(backend):
    """More than the emulator has groups, so that warps take further ones from the queue."""
    ends = np.random.default_rng(0).permutation(np.geomspace(0.01, 6, 131))
    mixing = np.linalg.qr(np.random.default_rng(1).normal(size=(9, 9)))[0]
    start = np.linspace(0.5, 1, 9)

    def f(u, p, t):  # z = u @ mixing obeys z' = -k tanh(z), so sinh(z) decays as exp(-k t)
        return -p["end"] * p["k"] * np.tanh(u @ mixing) @ mixing.T

    def loss(k):
        def member(end):
            problem = node.ODEProblem(f, start @ mixing.T, (0, 1), {"k": k, "end": end})
            return np.sum(node.solve(problem, rtol=1e-7, atol=1e-9).u_final @ mixing)

        return np.sum(node.vmap(member)(ends))

    sinh = np.sinh(start) * np.exp(-0.8 * ends[:, None])
    expected = np.sum(np.arcsinh(sinh)), -np.sum(ends[:, None] * sinh / np.hypot(1, sinh))
    found = run(backend, node.value_and_grad(loss), [np.float64(0.8)])
    np.testing.assert_allclose(found, expected, rtol=1e-6)
