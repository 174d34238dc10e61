"""Large factorisations as calls of cuSOLVER: with SciPy in its place, and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import scipy.linalg as sl
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.kernels import shapes, steps
from neuralode.compiler.loops.teams import LEAST_FOR_CUSOLVER
from neuralode.compiler.runtime import cusolver, driver, running
from neuralode.tracing import trees
from support.backends import compile_with_nvrtc, traced
from support.emulating import as_kernels
from support.marks import long

la = np.linalg
LARGE = max(LEAST_FOR_CUSOLVER.values()) + 3


@pytest.fixture
def size(xp):
    """Emulated kernels take small matrices for large ones."""
    with as_kernels() if xp is np else nullcontext():
        yield 11 if xp is np else LARGE


def compiled(f):
    return node.jit(f, eager_fallback=False)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape) / shape[-1] ** 0.5


def definite(a):
    return a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)


def matrix_sine(a):
    values, vectors = la.eigh(a)
    return vectors * np.sin(values) @ vectors.T


def factored(a):
    tall = np.concatenate([a, np.cos(3 * a[:5]), definite(a)])
    return (
        la.solve(definite(a)[::-1], a[:, :3]),
        la.slogdet(definite(a)[::-1] + a / 4),
        la.cholesky(definite(a)),
        sl.solve_triangular(definite(a), a[0], "T"),
        la.qr(tall),
        matrix_sine(definite(a)),
        la.lstsq(tall, np.sin(tall[:, 0]))[0],
    )


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(trees.leaves(node.cpu(found)), trees.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.max(abs(theirs)))


def assert_slope(gradient, f, a, tolerance):
    along = normal(*a.shape, seed=1) + np.eye(len(a))
    slope = (f(a + 1e-5 * along) - f(a - 1e-5 * along)) / 2e-5
    np.testing.assert_allclose(np.vdot(node.cpu(gradient), along), slope, rtol=tolerance)


def test_values_are_scipys(size, xp):
    def f(a):
        return factored(a), la.qr(definite(a)[:, 1:], "complete")

    a = normal(size, size)
    assert_close(compiled(f)(xp.asarray(a, np.float32)), f(a), 1e-3)


@pytest.mark.parametrize("dtype", long(np.float64))
def test_gradients_are_scipys_differences(dtype, size, xp):
    def loss(a):
        return sum(np.sum(np.sin(x)) for x in trees.leaves(factored(a)))

    a = normal(size, size)
    value, gradient = compiled(node.value_and_grad(loss))(xp.asarray(a, dtype))
    assert_close(value, loss(a), 1e-11)
    assert_slope(gradient, loss, a, 1e-6)


def test_failures_raise_and_nan_gives_nan(size, xp):
    def f(a, b, c):
        others = la.eigvalsh(c), la.lstsq(c, c[0])[0], la.qr(c, "r"), la.det(c)
        return la.solve(a, a[0]), la.cholesky(b), *others

    good, run = definite(normal(size, size)), compiled(f)
    singular = good * (np.arange(size) != 3)
    with pytest.raises(la.LinAlgError, match="Singular"):
        run(*map(xp.asarray, (singular, good, good)))
    with pytest.raises(la.LinAlgError, match="not positive definite"):
        run(*map(xp.asarray, (good, good - 2 * np.eye(size), good)))
    for unknown in good * np.nan, good + np.diag(np.where(np.arange(size) == 5, np.nan, 0)):
        assert all(np.isnan(x).any() for x in node.cpu(run(*[xp.asarray(unknown)] * 3)))
    assert node.cpu(run(*map(xp.asarray, (good, good, singular))))[-1] == 0
    assert_close(run(*[xp.asarray(good)] * 3)[1:3], f(good, good, good)[1:3], 1e-11)


RATES = {
    "solve": lambda u, a, t: -la.solve(a + np.diag(u * u), u),
    "cholesky": lambda u, a, t: -la.cholesky(a + np.diag(u * u)) @ u,
    "qr": lambda u, a, t: -abs(np.diag(la.qr(a + np.diag(u * u))[1])) * u,
    "eigh": lambda u, a, t: -la.eigvalsh(a + np.diag(u * u)) * u,
}


def check_a_solve(f, a, method, *solver):
    start, tight = np.cos(np.arange(len(a))), {"rtol": 1e-9, "atol": 1e-10}

    def loss(a):
        problem = node.ODEProblem(f, start, (0.0, 0.5), a)
        return np.sum(node.solve(problem, *solver, **tight).u_final ** 2)

    def reference(a):
        found = solve_ivp(lambda t, u: f(u, a, t), (0, 0.5), start, method, rtol=1e-11, atol=1e-12)
        return np.sum(found.y[:, -1] ** 2)

    both = compiled(node.value_and_grad(loss))
    value, gradient = both(node.gpu(a))
    assert_close(gradient, both(a)[1], 1e-6)
    assert_close(value, reference(a), 1e-7)
    assert_slope(gradient, reference, a, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RATES)
def test_in_a_right_hand_side(name):
    check_a_solve(RATES[name], definite(normal(LARGE, LARGE)), "DOP853")


@pytest.mark.gpu
def test_a_stiff_solve_with_a_dense_jacobian():
    rates = np.geomspace(1, 1000, LARGE)

    def f(u, a, t):
        return np.tanh(a @ u) - rates * u

    check_a_solve(f, normal(LARGE, LARGE), "LSODA", node.Rodas5P())


def planned(f, *shape):
    return running.large_members_in_turn(prepare(traced(f, [normal(*shape)])[1]))


def test_only_large_matrices_and_few_of_them_go_to_the_library():
    assert running.fills_a_gpu(planned(la.cholesky, LARGE, LARGE).graph)
    assert running.fills_a_gpu(planned(la.cholesky, 2, 256, 256).graph)
    assert not running.fills_a_gpu(planned(la.cholesky, 12, 12).graph)
    assert not running.fills_a_gpu(planned(la.cholesky, 50, 128, 128).graph)


def test_the_host_runs_only_the_loops_around_a_step_that_fits_no_graph():
    def f(a):
        a = node.scan(lambda a, _: (la.cholesky(definite(a)), None), a, np.arange(3))[0]
        return node.scan(lambda a, _: (matrix_sine(a), None), a, np.arange(3))[0]

    nodes = building.generate_kernels(planned(f, LARGE, LARGE), shapes.H100)[1].nodes
    nodes = steps.joined(nodes, lambda step: step[0] != "syevd", steps.Joined)
    assert [type(x.action) for x in nodes] == [steps.Joined, steps.Conditional, steps.Joined]
    inside = [type(x.action) for x in nodes[1].action.then]
    assert inside == [steps.Joined, steps.DenseCall, steps.Joined]


def test_nvrtc_builds_the_kernel_that_orders_the_rows():
    sources = building.generate_kernels(planned(la.slogdet, LARGE, LARGE), shapes.H100)[0]
    (source,) = (x for x in sources if " permutation(a0" in x)
    is_built, log = compile_with_nvrtc(source)
    assert is_built, log


@pytest.mark.gpu
@pytest.mark.parametrize("captures", [True, False])
def test_threads_get_the_same_bits_with_or_without_a_graph(captures):
    def f(a):
        return la.solve(a, a.T), la.cholesky(definite(a)), la.qr(a)[0]

    a, run = normal(600, 600), compiled(f)
    expected = node.cpu(run(given := node.gpu(a)))
    assert_close(expected, f(a), 1e-9)
    refusing = mock.patch.object(driver, "can_be_captured", return_value=False)
    with nullcontext() if captures else refusing, ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: node.cpu(run(given)), range(9)):
            assert_close(found, expected, 0)


@pytest.mark.gpu
def test_an_eager_gradient_calls_the_library():
    a, plan = definite(normal(LARGE + 1, LARGE + 1)), cusolver.DensePlan
    with mock.patch.object(cusolver, "DensePlan", wraps=plan) as planning:
        gradient = node.grad(lambda a: la.slogdet(a)[1])(node.gpu(a))
    assert planning.called
    assert_close(gradient, la.inv(a), 1e-10)


@pytest.mark.gpu
def test_without_the_library_the_error_says_what_to_install():
    a = node.gpu(definite(normal(LARGE + 2, LARGE + 2)))
    cusolver._library.cache_clear()
    missing = mock.patch.object(cusolver, "CDLL", side_effect=OSError("no such file"))
    with missing, pytest.raises(ImportError, match="Install nvidia-cusolver"):
        compiled(la.cholesky)(a)
