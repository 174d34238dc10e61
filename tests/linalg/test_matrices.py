"""Factorisations and functions of matrices against NumPy, SciPy, closed forms and differences."""

import numpy as np
import pytest
import scipy.linalg as sl
from numpy.linalg import LinAlgError, eigh
from numpy.testing import assert_allclose, assert_array_equal
from staging import staged

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.cpu import lapack
from neuralode.compiler.graph.passes import prepare
from neuralode.errors import TraceError
from neuralode.linalg.matrices import routines
from neuralode.tracing import trees
from neuralode.tracing.adapting import functions
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import type_of
from neuralode.tracing.traces import interpret
from support.backends import compile_with_nvrtc, cuda_source, each_backend, run, traced

la = np.linalg
pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def compiled(f):
    return node.jit(f, eager_fallback=False)


def definite(a):
    return a @ a.mT.conj() + np.eye(a.shape[-1])


def dominant(a):
    return a / a.shape[-1] + 2 * np.eye(a.shape[-1])


def with_phases(a):
    return a + 1j * np.sin(a[..., ::-1])


def tall(a):
    return np.concatenate([a, np.cos(3 * a[..., :2, :])], -2)


def without_signs(w, v):
    return w, (v * np.sin(w[..., : v.shape[-1]])[..., None, :]) @ v.mT


def along_a_vector(f):
    return lambda a: f(a, np.sin(a[:, 0]))


# Functions of a square matrix. What is added to one triangle must not be read.
CASES = {
    "solve": lambda a: la.solve(dominant(a), a[..., :2]),
    "slogdet": lambda a: la.slogdet(a),
    "expm": lambda a: sl.expm(a),
    "cholesky": lambda a: la.cholesky(definite(a) + np.triu(a, 1)),
    "solve_triangular": lambda a: sl.solve_triangular(dominant(a), a[..., :2]),
    "eigh": lambda a: without_signs(*la.eigh(a)),
    "complete qr": lambda a: la.qr(tall(a), "complete"),
    "lstsq": along_a_vector(lambda a, b: la.lstsq(tall(a), np.append(b, [1, 2]))),
    "inv": lambda a: la.inv(a),
    "complex expm": lambda a: sl.expm(with_phases(a)),
    "upper cholesky": lambda a: sl.cholesky(definite(a) + np.tril(a, -1)),
    "complex cholesky": lambda a: la.cholesky(definite(with_phases(a)), upper=True),
    "cho_solve": along_a_vector(lambda a, b: sl.cho_solve(sl.cho_factor(definite(a)), b)),
    "unit triangle": along_a_vector(lambda a, b: sl.solve_triangular(a, b, "T", True, True)),
    "complex triangle": along_a_vector(lambda a, b: sl.solve_triangular(with_phases(a), b, "C")),
    "generalised eigh": lambda a: without_signs(*sl.eigh(a, definite(a), lower=False)),
    "some eigenvalues": lambda a: sl.eigvalsh(a, subset_by_index=[1, 2]),
    "complex eigvalsh": lambda a: la.eigvalsh(with_phases(a), "U"),
    "square qr": lambda a: la.qr(a),
    "wide qr": lambda a: sl.qr(tall(a).mT),
    "economic qr": lambda a: sl.qr(tall(a), mode="economic"),
    "r alone": lambda a: (la.qr(tall(a), "r"), sl.qr(tall(a), mode="r")),
    "wide lstsq": lambda a: sl.lstsq(tall(a).mT, a[..., :2] ** 2),
    "complex lstsq": lambda a: sl.lstsq(with_phases(tall(a)), np.cos(tall(a)[..., 0])),
}
CORE = list(CASES)[:8]


def core(a):
    return [CASES[name](a) for name in CORE]


def scalar(f):
    def loss(a):
        return sum(
            np.sum(np.sin(x / 20) * np.exp(1j * np.arange(np.size(x))).reshape(np.shape(x))).real
            for x in trees.leaves(f(a))
        )

    return loss


def slope(f, a, direction):
    return (f(a + 1e-6 * direction) - f(a - 1e-6 * direction)) / 2e-6


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(trees.leaves(found), trees.leaves(expected), strict=True):
        ours, theirs = np.asarray(to_host(ours)), np.asarray(theirs)
        assert ours.shape == theirs.shape
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.max(abs(theirs), initial=0))


@pytest.mark.parametrize("name", CASES)
def test_values_and_precisions_are_the_librarys(name):
    for a, tolerance in ((normal(4, 4), 1e-12), (normal(4, 4).astype(np.float32), 1e-4)):
        found = staged(CASES[name])(a)
        assert_close(found, CASES[name](a.astype(float)), tolerance)
        inexact = [x.dtype for x in trees.leaves(found) if x.dtype.kind in "fc"]
        assert {np.finfo(dtype).dtype for dtype in inexact} == {a.dtype}


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_match_differences(name):
    a, direction, loss = normal(3, 3), normal(3, 3, seed=1), scalar(CASES[name])
    first, gradient = slope(loss, a, direction), node.grad(loss)
    assert np.sum(gradient(a) * direction) == pytest.approx(first, rel=1e-6)
    assert node.jvp(loss, (a,), (direction,))[1] == pytest.approx(first, rel=1e-6)
    assert_close(node.jvp(gradient, (a,), (direction,))[1], slope(gradient, a, direction), 1e-6)


@pytest.mark.parametrize("name", CORE)
def test_reverse_over_reverse(name):
    a, direction, gradient = normal(2, 2), normal(2, 2, seed=1), node.grad(scalar(CASES[name]))
    found = node.grad(lambda a: np.sum(gradient(a) * direction))(a)
    assert_close(found, slope(gradient, a, direction), 1e-6)


@pytest.mark.parametrize("name", [*CORE[:-1], "wide lstsq"])
def test_batches(name):
    a = normal(2, 1, 3, 3)
    one_by_one = [trees.leaves(CASES[name](x)) for x in a[:, 0]]
    assert_close(staged(CASES[name])(a), [np.stack(x)[:, None] for x in zip(*one_by_one)], 1e-12)


def test_empty_matrices_and_batches():
    def f(a):
        return la.qr(a), la.eigh(a), la.cholesky(a), la.inv(a)

    for a in (np.zeros((0, 0)), np.zeros((0, 2, 2))):
        assert_close(staged(f)(a), f(a), 0)


def test_compiled_values_and_gradients_of_large_matrices(xp):
    def loss(a):
        results = core(a)
        return sum(np.sum(x * x[:, :1]) for x in (results[0], *results[2:4])), results

    a, gradient = normal(17, 17), node.grad(loss, has_aux=True)
    found, values = compiled(gradient)(xp.asarray(a))
    assert_close(values, core(a), 1e-11)
    assert_close(found, gradient(a)[0], 1e-9)


@each_backend("native", "emulator", "gpu", "gpu-kernels")
def test_generated_forms(backend):
    """The CPU gets them for small matrices, and the GPU for middling ones too."""
    a = normal(5, 5) if backend == "native" else normal(9, 9)
    assert_close(run(backend, core, [a.astype(np.float32)]), core(a), 1e-4)


def test_nvrtc_builds_the_generated_forms():
    def f(a):
        return la.eigvalsh(a), la.cholesky(a)

    is_built, log = compile_with_nvrtc(cuda_source(traced(f, [normal(9, 9)])[1]))
    assert is_built, log


@pytest.mark.parametrize("size", [9, 17], ids=["in lanes", "on threads"])
def test_members_of_a_compiled_batch(size, xp):
    def f(a):
        return la.cholesky(definite(a)), without_signs(*la.eigh(a))

    a = normal(5, size, size).astype(np.float32)
    assert_close(compiled(f)(xp.asarray(a)), f(a.astype(float)), 1e-4)


def generated(routine, a):
    with np.errstate(all="ignore"):
        return interpret(routine.graph(type_of(a)), [a])


AWKWARD = [np.zeros((4, 4)), np.eye(4), np.ones((4, 4)), np.diag([3.0, 0, 1e-9, 3])[::-1, ::-1]]


@pytest.mark.parametrize("a", [*AWKWARD, *(x * definite(normal(4, 4)) for x in (1e-200, 1e200))])
def test_generated_forms_on_awkward_matrices(a):
    w, v = generated(routines.Syevd(), a)
    assert_close([w, v * w @ v.T, v.T @ v], [la.eigvalsh(a), a, np.eye(4)], 1e-14)
    u, s, vt = generated(routines.Gesdd(), a)
    assert_close([s, u * s @ vt], [la.svd(a)[1], a], 1e-14)
    q, r = generated(routines.Geqrf(4), a)
    assert_close([r, q @ r, q.T @ q], [la.qr(a)[1], a, np.eye(4)], 1e-14)


def test_nan_gives_nan_and_no_error(capfd):
    def f(a):
        return la.solve(a, a), la.cholesky(a), la.eigvalsh(a), la.lstsq(a, a)[0]

    for found in (staged(f)(np.full((2, 2), np.nan)), compiled(f)(np.full((9, 9), np.nan))):
        assert all(np.isnan(x[-1]).all() for x in found)
    assert np.isnan(generated(routines.Syevd(), np.full((2, 2), np.nan))[0]).all()
    assert capfd.readouterr() == ("", "")


def test_the_program_does_not_grow_with_the_matrix():
    def f(a):
        return sl.expm(a), la.cholesky(a), la.eigh(a)[0], la.qr(a), la.lstsq(a, a)[0]

    def source(size, **target):
        return "".join(building.generate(prepare(traced(f, [np.eye(size)])[1]), **target)[0])

    small, large = (source(size, register_bytes=32) for size in (40, 400))
    assert "syevd_f64" in small and len(large) < 1.5 * len(small)
    assert "syevd" not in source(5, register_bytes=32)


def test_lapack_gives_the_same_bits_on_any_number_of_threads():
    count, limit = lapack._thread_controls()
    before, a, f = count(), normal(200, 200), compiled(la.inv)
    try:
        found = []
        for threads in (1, 3):
            limit(threads)
            threads = count()
            found.append(f(a))
            assert count() == threads
    finally:
        limit(before)
    assert_array_equal(*found)


@pytest.mark.parametrize("mode", [staged, node.jacobian])
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: la.solve(a, a[0]), "Singular matrix"),
        (lambda a: la.inv(np.stack([a + np.eye(2), a])), "Singular matrix"),
        (lambda a: la.matrix_power(a, -2), "Singular matrix"),
        (lambda a: sl.solve_triangular(a - 6, a[0]), "Singular matrix"),
        (lambda a: la.cholesky(a), "not positive definite"),
    ],
)
def test_failures_raise_as_numpys_do(f, message, mode):
    with pytest.raises(LinAlgError, match=message) as caught:
        mode(f)(np.array([[1.0, 2], [3, 6]]))
    assert "test_matrices.py" in str(caught.value)


@pytest.mark.parametrize(("size", "dtype"), [(4, np.float64), (10, np.float32)])
def test_a_pivot_that_inherits_rounding_is_lost_but_a_scaled_one_is_not(size, dtype, xp):
    f, rng = compiled(lambda a: la.solve(a, a[:, 0])), np.random.default_rng(0)
    for _ in range(20):
        rows, columns = 10.0 ** rng.integers(-6, 6, (2, size))
        a = (rows[:, None] * rng.normal(size=(size, size)) * columns).astype(dtype)
        assert np.isfinite(to_host(f(xp.asarray(a)))).all()
    for _ in range(300):
        a = rng.integers(-3, 4, (size, size - 1)) @ rng.integers(-3, 4, (size - 1, size))
        with pytest.raises(LinAlgError, match="Singular"):
            f(xp.asarray(a.astype(dtype)))


@pytest.mark.parametrize("size", [2, 9])
def test_compiled_failures(size, xp):
    f, good = compiled(lambda a, b: (la.inv(a), la.cholesky(b))), np.eye(size)
    bad = sl.block_diag([[1, 2], [3, 6]], np.eye(size - 2))  # a fused product leaves 1e-16
    with pytest.raises(LinAlgError, match="Singular"):
        f(xp.asarray(bad), xp.asarray(good))
    with pytest.raises(LinAlgError, match="definite"):
        f(xp.asarray(good), xp.asarray(bad))
    scaled = np.diag(np.logspace(-100, 100, size))
    assert_allclose(to_host(f(xp.asarray(scaled), xp.asarray(good))[0]) @ scaled, good)


@pytest.mark.parametrize("compile", [True, False])
def test_a_failure_in_a_solve_rejects_the_step(compile):
    def f(u, p, t):
        return -p * la.cholesky(np.diag(u)).diagonal() ** 2

    def end(p):
        problem = node.ODEProblem(f, np.ones(2), (0, 1), p)
        solution = node.solve(problem, dt=1, saveat=[1], rtol=1e-7, atol=1e-12, compile=compile)
        return solution.u[0, 0]

    assert_allclose(node.value_and_grad(end)(5.0), [np.exp(-5), -np.exp(-5)], rtol=1e-5)


def test_a_hessian_where_the_residual_is_zero():
    a = dominant(normal(3, 3))
    found = node.hessian(lambda b: np.sum(la.solve(a, b) ** 2))(np.zeros(3))
    assert_allclose(found, 2 * la.inv(a @ a.T))


def test_expm_of_hard_matrices():
    def chain(fast, slow):
        moved = fast * (np.exp(-slow) - np.exp(-fast)) / (fast - slow)
        return [[-fast, 0], [fast, -slow]], [[np.exp(-fast), 0], [moved, np.exp(-slow)]]

    expm = staged(sl.expm)
    for a, exact in [
        chain(1e20, 1e-3),
        chain(600, 50),
        ([[1, 1e8], [0, -1]], [[np.e, 1e8 * np.sinh(1)], [0, 1 / np.e]]),
        ([[0, 99], [-99, 0]], [[np.cos(99), np.sin(99)], [-np.sin(99), np.cos(99)]]),
        ([[0, 1e30], [0, 0]], [[1, 1e30], [0, 1]]),
    ]:
        assert_allclose(expm(np.array(a, float)), exact, rtol=1e-12)
    for a in (np.zeros((4, 4)), 5 * normal(4, 4)):
        found = node.jvp(sl.expm, (a,), (direction := normal(4, 4, seed=1),))
        assert_close(found, sl.expm_frechet(a, direction), 1e-12)


LAPLACIAN = 2 * np.eye(5) - np.eye(5, k=1) - np.eye(5, k=-1)


@pytest.mark.parametrize(
    "vectors", [lambda a: la.eigh(a)[1], lambda a: eigh(a)[1], lambda a: sl.eigh(a)[1]]
)
def test_signs_are_fixed_and_a_function_that_needs_them_is_told(vectors):
    """The modes of a string are sines, whose first entries are all large enough to lead."""
    sines = np.sin(np.outer(*[np.arange(1, 6)] * 2) * np.pi / 6) / np.sqrt(3)
    with pytest.warns(RuntimeWarning, match="signs of eigenvectors"):
        for seed in range(5):
            a = LAPLACIAN * (1 + 1e-15 * normal(5, 5, seed=seed))
            assert_allclose(node.jvp(vectors, (a,), (a,))[0], sines, atol=1e-13)
    assert np.linalg.eigh is eigh


def test_compiled_signs_are_the_eager_ones(xp):
    def loss(a):
        return np.sum(la.eigh(a)[1] * normal(5, 5))

    with pytest.warns(RuntimeWarning, match="signs of eigenvectors"):
        found = compiled(loss)(xp.asarray(LAPLACIAN))
    functions._acquaintance.cache_clear()  # an eager function warns once in a process
    with pytest.warns(RuntimeWarning, match="signs of eigenvectors"):
        assert float(found) == pytest.approx(node.value_and_grad(loss)(LAPLACIAN)[0])


TURN = la.qr(normal(3, 3))[0]
REPEATED = TURN * [1, 2, 2] @ TURN.T


@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.sum(np.log(la.eigvalsh(a))),
        lambda a: la.eigvalsh(a)[2],  # a kink, where a central difference shares the tie
        lambda a: la.eigh(a)[0][0] + la.eigh(a)[1][1, 0] ** 2,
    ],
)
def test_derivatives_that_a_repeated_eigenvalue_leaves_alone(f):
    direction = normal(3, 3, seed=1)
    expected = pytest.approx(slope(f, REPEATED, direction), rel=1e-5)
    assert np.sum(node.grad(f)(REPEATED) * direction) == expected
    assert node.jvp(f, (REPEATED,), (direction,))[1] == expected


@pytest.mark.parametrize("a", [np.eye(3), REPEATED])
@pytest.mark.parametrize("function", [np.exp, np.log])
def test_derivatives_that_need_the_vectors_of_a_repeated_eigenvalue_are_nan(function, a):
    def loss(a):
        w, v = la.eigh(a)
        return np.sum(v * function(w) @ v.T * normal(3, 3))

    assert np.isnan(node.grad(loss)(a)).any()
    assert np.isnan(node.jvp(loss, (a,), (normal(3, 3),))[1])
    assert node.jvp(loss, (a,), (a,))[1] == pytest.approx(slope(loss, a, a))  # it stays repeated


def test_deficient_rank():
    a, b = np.outer([1.0, 2, 3], [1, 2]), np.array([1.0, 0, 2])
    for single in (a, a.astype(np.float32)):
        x, squares, rank, _ = staged(lambda a: la.lstsq(a, b))(single)
        assert_allclose(x, la.pinv(a) @ b, rtol=1e-6)
        assert rank == 1 and np.isnan(squares).all()
    assert node.jvp(lambda b: la.lstsq(a, b)[1], (b,), (b,))[0].shape == (0,)
    assert_allclose(node.jacobian(lambda b: la.lstsq(a, b)[0])(b), la.pinv(a))
    for f in (lambda a: la.lstsq(a, b)[0].sum(), lambda a: np.sum(la.qr(a)[0] ** 3)):
        assert np.isnan(node.grad(f)(a)).all()
        assert np.isnan(node.jvp(f, (a,), (normal(3, 2),))[1])


def test_lstsq_leaves_a_small_residual_when_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 30), 14)
    x = staged(lambda a: la.lstsq(a, a.sum(1))[0])(a)
    assert_allclose(a @ x, a.sum(1), rtol=1e-13)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda a: la.eigh(1j * a), TraceError, "complex matrix's eigenvectors"),
        (lambda a: sl.eigh(a, subset_by_value=(0, 1)), TraceError, "subset_by_value="),
        (lambda a: sl.qr(a, pivoting=True), TraceError, "pivoting"),
        (lambda a: la.qr(a, "thin"), ValueError, "reduced"),
        (lambda a: la.cholesky(a[:2]), LinAlgError, "square"),
        (lambda a: la.lstsq(a, a[0, :2]), LinAlgError, "Incompatible"),
        (lambda a: la.lstsq(a[None], a), LinAlgError, "scipy.linalg.lstsq takes a batch"),
    ],
)
def test_what_is_not_supported_is_named(f, error, message):
    with pytest.raises(error, match=message):
        staged(f)(np.eye(3))
