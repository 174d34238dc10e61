"""Products, convolutions, transforms, gathers, scatters and pairs on each tuned path.

Values are compared with NumPy and SciPy in double precision, and gradients with their finite
differences. No size divides evenly.
"""

from functools import partial

import numpy as np
import pytest
import scipy.signal

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.kernels.shapes import H100, Abilities
from neuralode.compiler.kernels.steps import LONG_UNROLLED
from neuralode.compiler.runtime import nvrtc
from support.backends import compile_with_nvrtc, each_backend, run, traced


def convolved(x, w, stride, padding):
    layer = node.Conv2d(*w.shape[2:], w.shape[:2], stride=stride, padding=padding)
    return layer({"w": w, "b": 0}, x)


def scipys_convolution(x, w, stride, padding):
    if padding != "valid":
        extra = [(n - 1) // stride * stride + k - n for n, k in zip(x.shape[1:3], w.shape)]
        widths = [(0, 0), *[(n // 2, n - n // 2) for n in extra], (0, 0)]
        x = np.pad(x, widths, "wrap" if padding == "periodic" else "constant")
    planes = [scipy.signal.correlate(x, one[None], "valid") for one in np.moveaxis(w, -1, 0)]
    return np.concatenate(planes, -1)[:, ::stride, ::stride]


def filtered(x, gain):
    return np.fft.ifft(np.fft.fft(x) * (1 + 1j * gain)).imag


def filtered_planes(x, gain):
    return np.fft.irfft2(np.fft.rfft2(x) * (1 + 1j * gain), x.shape[-2:])


def scattered(values, rows):
    """A few rows get most of the values, and some get none."""
    total = np.zeros_like(values, shape=(rows, values.shape[1]))
    heads = (rows * np.random.default_rng(1).uniform(size=len(values)) ** 6).astype(int)
    np.add.at(total, heads, np.sin(values))
    return total


def histogram(values):
    """The rows are known only when it runs, and no small change of the values moves them."""
    shift = np.floor(np.sum(values[:3])).astype(int)
    total = np.zeros_like(values, shape=(41, values.shape[1]))
    np.add.at(total, (np.arange(len(values)) ** 2 + shift) % 41, np.sin(values))
    return total


def messages(u, w, v):
    heads, tails = np.random.default_rng(2).integers(len(u), size=(2, 3 * len(u)))
    total = np.zeros_like(u)
    np.add.at(total, heads, np.tanh(np.concatenate([u[heads], u[tails]], 1) @ w / 4) @ v)
    return total


def forces(x, mass):
    apart = x[None] - x[:, None]
    return (apart * (mass * ((apart * apart).sum(-1) + 0.3) ** -1.5)[..., None]).sum(1)


def forces_by_division(x, mass):
    apart = x[None] - x[:, None]
    squared = (apart * apart).sum(-1) + 0.3
    np.fill_diagonal(squared, 1e6)
    return (apart * (mass / squared**1.5)[..., None]).sum(1)


def cases(k):
    """Each is a function, the shapes of its arguments, and a reference if it is not plain NumPy.
    They grow with `k`."""
    found = {
        "product": (lambda a, b: np.tanh(a @ b / 20), [(101 * k, 67 * k), (67 * k, 93 * k)]),
        "transposed product": (lambda a, b: a.T @ b.T, [(72 * k, 100 * k), (84 * k, 72 * k)]),
        "batched product": (np.matmul, [(5, 50 * k, 41 * k), (5, 41 * k, 63 * k)]),
        "long product": (lambda a, b: a.T @ b, [(1003 * k * k, 19), (1003 * k * k, 30)]),
        "smooth transform": (filtered, [(3 * k, 360), (360,)]),
        "long transform": (filtered, [(2200 * k,), (2200 * k,)]),
        "prime transform": (filtered, [(2 * k, 1009), (1009,)]),
        "even planes": (filtered_planes, [(k, 24 * k, 34), (24 * k, 18)]),
        "odd planes": (filtered_planes, [(2 * k, 21, 67), (21, 34)]),
        "scatter": (partial(scattered, rows=203 * k), [(1501 * k, 9)]),
        "computed rows": (histogram, [(777 * k, 5)]),
        "messages": (messages, [(701 * k, 6), (12, 11), (11, 6)]),
        "long rows": (lambda x, a, b: np.tanh(x @ a) @ b, [(701 * k, 2), (2, 35), (35, 31)]),
        "pairs": (forces, [(131 * k, 3), (131 * k,)]),
        "masked pairs": (forces_by_division, [(131 * k, 3), (131 * k,)]),
        "long kernel": (np.convolve, [(1009 * k,), (211 * k,)]),
    }
    for stride, padding, w in [(1, "same", (3, 3)), (2, "periodic", (3, 4)), (3, "valid", (5, 2))]:
        options = {"stride": stride, "padding": padding}
        found[f"{padding} convolution"] = (
            partial(convolved, **options),
            [(2 * k, 13 * k, 17, 9), (*w, 9, 30)],
            partial(scipys_convolution, **options),
        )
    return found


def arguments(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def weights(y):
    return np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)


def with_gradients(function):
    def both(*args):
        y, pullback = node.vjp(function, *args)
        return y, pullback(weights(y))

    return both


def check(case, dtype, compute):
    function, shapes, *other = case
    reference, args = (*other, function)[0], arguments(shapes, dtype)
    y, gradients = compute(with_gradients(function), args)
    args, single = [x.astype(float) for x in args], dtype == np.float32
    expected = reference(*args)
    assert y.dtype == dtype
    assert np.linalg.norm(y - expected) <= (3e-6 if single else 1e-13) * np.linalg.norm(expected)
    for k, (gradient, way) in enumerate(zip(gradients, arguments(shapes, float, 1), strict=True)):
        ahead, behind = (
            reference(*args[:k], args[k] + step * way, *args[k + 1 :]) for step in (1e-5, -1e-5)
        )
        slope = np.sum(weights(expected) * (ahead - behind)) / 2e-5
        allowed = (2e-5 if single else 1e-7) * float(np.linalg.norm(gradient))
        assert np.sum(gradient * way) == pytest.approx(slope, abs=allowed)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("native", np.float32),
        ("native", np.float64),
        ("avx2", np.float32),
        ("clang", np.float64),
        ("kernels", np.float32),
        pytest.param("gpu-kernels", np.float32, marks=pytest.mark.gpu),
        pytest.param("gpu-kernels", np.float64, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", cases(1))
@pytest.mark.sampled
def test_values_and_gradients(name, backend, dtype):
    check(cases(1)[name], dtype, partial(run, backend))


def random_transforms(seed):
    """Up to three axes, in any order, of lengths on each side of a vector's."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 8, 15, 16, 18, 24, 33, 34, 67], rng.integers(1, 4))
    axes = rng.permutation(len(shape))[: rng.integers(1, 4)].tolist()
    lengths = shape[axes].tolist()

    def transforms(x):
        half, whole = np.fft.rfftn(x, lengths, axes), np.fft.ifftn(x * (1 + 2j), lengths, axes)
        return half.real, half.imag, whole.real, np.fft.irfftn(half * 1j + 1, lengths, axes)

    return transforms, rng.normal(size=shape).astype([np.float32, np.float64][seed % 2])


@each_backend("native", "avx2", "gpu-kernels")
def test_random_transforms_are_numpys(backend, seeds=range(12)):
    functions, args = zip(*map(random_transforms, seeds))
    found = run(backend, lambda *args: [f(x) for f, x in zip(functions, args)], args)
    for function, x, results in zip(functions, args, found):
        for result, expected in zip(results, function(x.astype(float))):
            allowed = 20 * np.finfo(x.dtype).eps * max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(result, expected, rtol=0, atol=allowed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", cases(1))
def test_at_sizes_that_fill_a_gpu_and_twice_with_the_same_bits(name, dtype):
    def compute(function, args):
        compiled, args = node.jit(function), node.gpu(args)
        first, second = (node.cpu(compiled(*args)) for _ in range(2))
        np.testing.assert_equal(first, second)
        return first

    check(cases(13)[name], dtype, compute)


@pytest.mark.parametrize(
    ("name", "architecture", "dtype"),
    [
        *[(name, "sm_90a", np.float32) for name in cases(1) if "transform" not in name],
        ("product", "sm_90a", np.float64),
        ("product", "sm_80", np.float32),
        ("product", "sm_70", np.float32),
        ("messages", "sm_70", np.float64),
    ],
)
@pytest.mark.sampled
def test_nvrtc_builds_every_kernel(name, architecture, dtype):
    function, shapes, *_ = cases(13)[name]
    graph = traced(with_gradients(function), arguments(shapes, dtype))[1]
    abilities = H100 if architecture == "sm_90a" else Abilities(64 * 1024, False)
    sources = building.generate_kernels(prepare(graph), abilities)[0]
    if (name, dtype) == ("product", np.float32):
        assert any("multiply_in_groups<" in x for x in sources) == abilities.warpgroups
    assert any(LONG_UNROLLED in x for x in sources) == (name == "long rows")
    for source, _ in nvrtc.modules(sources):
        built, log = compile_with_nvrtc(source, architecture=architecture)
        assert built, log


@each_backend("native", "tuned", "tuned-avx2", "kernels", "gpu-kernels")
@pytest.mark.parametrize("shape", [(99, 70, 90), (300, 5, 7), (260, 264, 256)], ids=str)
def test_rows_that_are_masked_out_cannot_poison_a_gradient(backend, shape):
    if backend == "kernels" and shape[1] > 100:
        pytest.skip("slow to emulate")
    x, w = arguments([shape[:2], shape[1:]], np.float32)
    used = np.arange(len(x)) % 7 > 0
    x[0, 1], x[7, 2] = np.inf, np.nan

    def loss(w, x):
        return np.sum(np.where(used[:, None], np.tanh(x @ w / 9), 0))

    expected = x[used].T @ (1 - np.tanh(x[used] @ w.astype(float) / 9) ** 2) / 9
    np.testing.assert_allclose(run(backend, node.grad(loss), [w, x]), expected, atol=2e-5)


@each_backend("native", "tuned-avx2", "kernels", "gpu-kernels")
def test_a_product_passes_on_nan_and_infinity(backend):
    a, b = arguments([(130, 96), (96, 70)], np.float32)
    a[3, 5], a[77, 0], b[9, 69] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run(backend, np.matmul, [a, b]), a @ b, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "device"),
    [
        (forces, "cpu"),
        (forces, "cuda"),
        (lambda x, mass: mass / (1 + (x[:, 0] - x[:, 1:2]) ** 2) ** 1.5, "cpu"),
        (forces_by_division, "cuda"),
    ],
)
def test_a_table_of_pairs_is_not_stored(function, device):
    shapes = cases(13)["pairs"][1]
    gradient = node.grad(lambda *args: np.sum(function(*args) ** 2), argnums=(0, 1))
    prepared = prepare(traced(gradient, arguments(shapes, np.float32))[1])
    if device == "cpu":
        _, plan = building.generate(prepared, 32)
    else:
        _, plan = building.generate_kernels(prepared, H100)
    assert plan.memory.main.frame < shapes[0][0] ** 2


@each_backend("native", "kernels", "gpu-kernels")
def test_half_integer_powers_are_numpys(backend):
    x, exponents = np.array([0.0, -0.0, 0.3, 7.0, np.inf, -1.0, np.nan]), np.arange(-3.5, 4)
    exponents = exponents[exponents != 0.5].tolist()  # NumPy makes that one a square root
    found = run(backend, lambda x: [x**k for k in exponents], [x])
    with np.errstate(all="ignore"):
        expected = np.array([x**k for k in exponents])
    np.testing.assert_allclose(found, expected, rtol=2e-15)
    assert not np.signbit(np.array(found)[:, :2]).any()
