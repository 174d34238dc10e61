"""Activations that a solve stores for its derivatives, and recomputes when memory is short."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler.runtime import cpu, executable, running

RNG = np.random.default_rng(0)
START, INNER, OUTER = (RNG.normal(size=(n, 128)) / 128**0.5 for n in (160, 128, 128))
WAY = RNG.normal(size=INNER.shape) / 128**0.5
TIGHT = {"rtol": 1e-9, "atol": 1e-10}


def f(u, inner, t):
    return np.exp(-np.tanh(u @ inner + 0.1) @ OUTER) - 1


def loss(inner):
    return np.sum(node.solve(node.ODEProblem(f, START, (0, 1), inner), **TIGHT).u_final ** 2)


def scipys(step):
    def flat(t, y):
        return f(y.reshape(START.shape), INNER + step * WAY, t).ravel()

    sol = solve_ivp(flat, (0, 1), START.ravel(), "DOP853", rtol=1e-13, atol=1e-13)
    return np.sum(sol.y[:, -1] ** 2)


@pytest.fixture
def row_bytes(monkeypatch):
    """How much each program that runs would store for a step."""
    found, real = [], executable.Executable._run

    def noting(self, *values):
        found.append(self.plan.memory.main.heap)
        return real(self, *values)

    running.executable.cache_clear()
    monkeypatch.setattr(executable.Executable, "_run", noting)
    yield found
    running.executable.cache_clear()


@pytest.mark.parametrize("short", [False, True], ids=["stored", "recomputed"])
def test_the_gradient_is_scipys(xp, short, row_bytes, monkeypatch):
    for kind in (running.CpuExecutable, running.CudaExecutable, running.GraphExecutable) * short:
        monkeypatch.setattr(kind, "free_bytes", lambda self: 2**20)
    gradient = node.cpu(node.jit(node.grad(loss))(xp.asarray(INNER)))
    assert np.sum(gradient * WAY) == pytest.approx((scipys(1e-5) - scipys(-1e-5)) / 2e-5, rel=1e-6)
    # A step has up to seven stages and its state. Each call of f has two activations more.
    assert (row_bytes[-1] < 10 * START.nbytes) == short
    assert len(row_bytes) == 1 + short


@pytest.mark.parametrize(("megabytes", "stored"), [(80, True), (35, False)])
def test_spare_rows_are_given_up_before_activations(megabytes, stored, row_bytes, monkeypatch):
    def limited(size):
        if size > megabytes * 10**6:
            raise MemoryError
        return executable.aligned_bytes(size)

    monkeypatch.setattr(cpu, "aligned_bytes", limited)
    gradient = node.jit(node.grad(loss))(INNER)
    assert np.sum(gradient * WAY) == pytest.approx((scipys(1e-5) - scipys(-1e-5)) / 2e-5, rel=1e-6)
    assert (row_bytes[-1] > 10 * START.nbytes) == stored


def test_a_second_derivative_passes_through_them():
    slope = node.grad(lambda step: loss(INNER + step * WAY))
    found = node.jit(lambda step: node.jvp(slope, (step,), (1.0,))[1])(0.0)
    assert found == pytest.approx((scipys(1e-3) - 2 * scipys(0) + scipys(-1e-3)) / 1e-6, rel=1e-4)


@pytest.mark.gpu
def test_under_a_memory_limit_they_are_recomputed_and_then_it_raises(row_bytes):
    import cupy

    def within(limit):
        running.executable.cache_clear()
        pool = cupy.cuda.MemoryPool()
        pool.set_limit(limit)
        with cupy.cuda.using_allocator(pool.malloc):
            return node.jit(node.grad(loss))(cupy.asarray(INNER)).get(), pool.total_bytes()

    expected, needed = within(2**32)
    for limit in (needed * k // 16 for k in range(15, 1, -1)):
        np.testing.assert_allclose(within(limit)[0], expected, atol=1e-9)
        if row_bytes[-1] < row_bytes[0]:
            break
    assert row_bytes[-1] < row_bytes[0]
    with pytest.raises(MemoryError, match="checkpoints"):
        within(needed // 20)


def test_a_small_networks_are_stored_until_they_take_too_much_room(row_bytes, monkeypatch):
    start = np.linspace(0.5, 1.5, 64)

    def loss(k):  # sinh(u) decays as exp(-k t)
        problem = node.ODEProblem(lambda u, k, t: -np.tanh(k[0] * u) * k[1], start, (0, 1), k)
        return np.sum(node.solve(problem, **TIGHT).u_final)

    sinh = np.sinh(start) * np.exp(-0.7)
    for room in (running.SMALL_ACTIVATIONS, 1000):
        monkeypatch.setattr(running, "SMALL_ACTIVATIONS", room)
        running.executable.cache_clear()
        gradient = node.jit(node.grad(loss))(np.array([1, 0.7]))
        assert gradient[1] == pytest.approx(-np.sum(sinh / np.hypot(1, sinh)), rel=1e-7)
    assert row_bytes[0] >= row_bytes[-1] + 5 * start.nbytes
