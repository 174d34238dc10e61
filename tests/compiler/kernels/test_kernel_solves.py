"""Whole solves as many kernels: emulated, and on a GPU if there is one."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg

import neuralode as node
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.kernels import planning
from neuralode.compiler.runtime import driver, running
from neuralode.compiler.runtime.cuda import CudaExecutable
from neuralode.compiler.runtime.graphs import GraphExecutable
from support.backends import traced
from support.emulating import as_kernels
from support.fuzzing import fuzz
from support.fuzzing_solves import mismatch
from support.marks import long

SENSEALGS = ["discrete", "interpolating", "gauss", "quadrature", "backsolve", "forward"]


def linear_system(rows, size, dtype):
    rng = np.random.default_rng(0)
    start, matrix = rng.normal(size=(rows, size)), rng.normal(size=(size, size)) / size**0.5
    return start.astype(dtype), matrix.astype(dtype)


def value_and_slope(start, matrix, **options):
    """Of the mean square of u(1), where u' = rate u A, by the rate."""
    single = start.dtype == np.float32
    options |= {"rtol": 1e-5, "atol": 1e-6} if single else {"rtol": 1e-8, "atol": 1e-9}

    def loss(rate, start, matrix):
        if options.get("sensealg") == "forward":  # which solves once for each element of p
            problem = node.ODEProblem(lambda u, p, t: p * (u @ matrix), start, (0, 1), rate)
        else:
            problem = node.ODEProblem(lambda u, p, t: u @ p, start, (0, 1), rate * matrix)
        return np.mean(node.solve(problem, **options).u_final ** 2)

    both = node.jit(node.value_and_grad(loss))
    return lambda: np.array(node.cpu(both(start.dtype.type(0.7), start, matrix)))


def closed_form(start, matrix, factor=1):
    start, matrix = (node.cpu(x).astype(float) for x in (start, matrix))
    end = factor * start @ scipy.linalg.expm(0.7 * matrix)
    return np.array([np.mean(end**2), np.mean(2 * end * (end @ matrix))])


@pytest.mark.parametrize(
    ("sensealg", "dtype"),
    [*zip(SENSEALGS, [np.float32, np.float64] * 3), (node.DiscreteAdjoint(2), np.float64)],
    ids=str,
)
@pytest.mark.sampled
def test_every_sensealg_with_an_event(sensealg, dtype, xp):
    start, matrix = map(xp.asarray, linear_system(9, 16, dtype))
    doubling = node.TimedEvent([0.4], lambda u, p, t: 2 * u)
    with as_kernels():
        found = value_and_slope(start, matrix, sensealg=sensealg, events=[doubling])()
    tolerance = 1e-4 if dtype == np.float32 else 1e-6
    np.testing.assert_allclose(found, closed_form(start, matrix, 2), rtol=tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", [101, *long(100, 102, 103)])
def test_random_solves_are_scipys(seed, device):
    with as_kernels():
        assert mismatch(seed, device) is None


def test_a_turned_matrix_is_not_taken_for_rows():
    with np.errstate(all="ignore"):
        assert fuzz("kernels", range(91095, 91100)) == []


def test_a_missing_edge_is_caught(monkeypatch):
    monkeypatch.setattr(planning, "_dependences", lambda reads, writes: [[] for _ in reads])
    with np.errstate(all="ignore"):
        assert fuzz("kernels", range(2)) != []


@pytest.fixture
def programs(monkeypatch):
    """The kinds of the programs that are compiled."""
    made = []
    running.executable.cache_clear()
    for kind in (CudaExecutable, GraphExecutable):
        monkeypatch.setattr(
            running, kind.__name__, lambda *args, kind=kind: made.append(kind) or kind(*args)
        )
    yield made
    running.executable.cache_clear()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sensealg", SENSEALGS)
def test_a_wide_system_takes_many_kernels(sensealg, dtype, programs):
    system = node.gpu(linear_system(1000, 300, dtype))
    found = value_and_slope(*system, sensealg=sensealg)()
    np.testing.assert_allclose(found, closed_form(*system), 1e-4 if dtype == np.float32 else 1e-6)
    assert programs == [GraphExecutable]


def ensemble_value_and_slope(start, matrix, sensealg):
    """The same, with the rows shared among four members."""
    members = start.reshape(4, -1, len(matrix))

    def loss(rate):
        problem = node.ODEProblem(lambda u, p, t: p * (u @ matrix), members[0], (0, 1), rate)
        ensemble = node.EnsembleProblem(problem, u0=members)
        return np.mean(node.solve(ensemble, sensealg=sensealg, rtol=1e-8, atol=1e-9).u_final ** 2)

    return np.array(node.cpu(node.jit(node.value_and_grad(loss))(0.7)))


@pytest.mark.parametrize("sensealg", ["discrete", *long("interpolating", "forward")])
def test_members_that_run_in_turn(sensealg, xp, monkeypatch):
    asked = []
    monkeypatch.setattr(running, "outgrows_a_block", lambda _, n: not asked.append(n))
    system = [*map(xp.asarray, linear_system(12, 16, np.float64))]
    with as_kernels():
        found = ensemble_value_and_slope(*system, sensealg)
    np.testing.assert_allclose(found, closed_form(*system), 1e-6)
    assert 4 in asked


@pytest.mark.gpu
def test_a_few_wide_members_take_many_kernels(programs):
    system = node.gpu(linear_system(2000, 300, np.float64))
    found = ensemble_value_and_slope(*system, "discrete")
    np.testing.assert_allclose(found, closed_form(*system), 1e-6)
    assert programs == [GraphExecutable]


@pytest.mark.gpu
def test_a_small_system_takes_one(programs, request):
    if request.config.getoption("--kernels"):
        pytest.skip("the choice is forced")
    value_and_slope(*node.gpu(linear_system(3, 4, np.float64)))()
    assert programs == [CudaExecutable]


@pytest.mark.gpu
def test_under_an_older_driver_the_host_launches_them_to_the_same_bits(programs, monkeypatch):
    system = node.gpu(linear_system(1000, 300, np.float32))
    expected = value_and_slope(*system)()
    running.executable.cache_clear()
    monkeypatch.setattr(driver, "version", lambda: 12000)
    monkeypatch.delattr(driver, "ReadyGraph")
    np.testing.assert_array_equal(value_and_slope(*system)(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 600], ids=["one kernel", "many"])
def test_work_follows_the_current_stream_in_every_thread(size):
    import cupy

    start, matrix = node.gpu(linear_system(size, size, np.float32))
    product = node.jit(lambda x: np.tanh(x @ matrix))
    expected = np.tanh(start.get() @ matrix.get())
    cupy.cuda.runtime.deviceSynchronize()

    def calls(_):
        for _ in range(10):
            with cupy.cuda.Stream(non_blocking=True):
                late = cupy.zeros_like(start)
                cupy.sort(cupy.arange(2**22)[::-1])  # keeps this stream busy
                late += start
                np.testing.assert_allclose(product(late).get(), expected, atol=1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(calls, range(3)))


@pytest.mark.gpu
def test_without_cufft_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupyx.scipy.fftpack", None)
    with pytest.raises(ImportError, match="Install nvidia-cufft"):
        node.jit(lambda x: np.fft.rfft(x).real)(node.gpu(np.ones(54321)))


@pytest.mark.parametrize(("members", "in_turn"), [(5, True), (500, False)])
def test_a_few_members_with_long_transforms_keep_them_whole(members, in_turn):
    def final(u0):
        one = node.ODEProblem(lambda u, p, t: np.fft.irfft(np.fft.rfft(u) * 1j), u0[0], (0, 1))
        return node.solve(node.EnsembleProblem(one, u0=u0), saveat=[1.0]).u

    prepared = running.large_members_in_turn(prepare(traced(final, [np.ones((members, 9000))])[1]))
    assert running.fills_a_gpu(prepared.graph) == in_turn
