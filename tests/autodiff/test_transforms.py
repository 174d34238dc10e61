"""The transforms against closed forms, eagerly and staged."""

import dataclasses

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose
from staging import staged, trace

import neuralode as node
from neuralode.errors import NeedsValues, TraceError

X = np.array([0.5, -1.0, 2.0])
modes = pytest.mark.parametrize("mode", [lambda f: f, staged], ids=["eager", "staged"])
compiled_too = pytest.mark.parametrize("mode", [lambda f: f, node.jit], ids=["eager", "jit"])


@compiled_too
def test_a_mask_has_no_gradient(mode, xp):
    mask, y = xp.array([True, False, True]), xp.asarray(np.float32(0.3))
    for_mask, for_y = mode(node.grad(lambda m, y: np.sum(~m * y), (0, 1)))(mask, y)
    assert for_mask is None
    assert (float(for_y), for_y.dtype) == (1, np.float32)


@compiled_too
def test_a_real_function_of_complex_input(mode, xp):
    z = np.array([1 + 2j, -0.5j, 0], np.complex64)
    found = mode(node.grad(lambda z: np.sum(abs(z) ** 2)))(xp.asarray(z))
    assert isinstance(found, xp.ndarray) and found.dtype == np.complex64
    assert_allclose(node.cpu(found), 2 * z, rtol=1e-6)


def test_other_arguments_mix_with_host_constants(xp):
    data, captured = xp.asarray(X), xp.asarray(2 * X)
    found = node.grad(lambda p, data: np.sum(p * (X * data + X * captured)))(1.0, data)
    assert float(found) == 3 * X @ X


@modes
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.sum(np.where(x < 1, x, np.sqrt(x))), [1, 1]),
        (lambda x: np.sum(np.where(x > 0, np.log(x), 0)), [0, 0]),
        (np.linalg.norm, [0, 0]),
        (np.std, [0, 0]),
        (lambda x: np.sum(abs(x) + abs(x * 1j)), [0, 0]),
        (lambda n: np.sum(np.array([0.0, 2.0]) ** (n + 1.5)), [0, 2**1.5 * np.log(2)]),
        (lambda x: np.prod(x + np.array([0, 3])), [3, 0]),
        (lambda x: np.nansum(x * np.array([np.nan, 2])), [0, 2]),
        (lambda x: np.linalg.det(np.diag(x + np.array([0, 3]))), [3, 0]),
    ],
)
def test_gradients_at_singular_points_are_exact(f, expected, mode):
    with np.errstate(all="ignore"):
        assert_allclose(mode(node.grad(f))(np.zeros(2)), expected, rtol=1e-15)
        slope = mode(lambda x: node.jvp(f, (x,), (np.ones(2),))[1])(np.zeros(2))
    assert_allclose(slope, sum(expected), rtol=1e-15)


@dataclasses.dataclass
class Parameters:
    rate: float
    weights: np.ndarray
    count: int


@modes
def test_a_gradient_is_a_tree_like_the_argument(mode):
    def f(p):
        return p.count * p.rate * np.sum(p.weights**2), {"rate": p.rate}

    found, aux = mode(node.grad(f, has_aux=True))(Parameters(2.0, X.astype(np.float32), 3))
    assert (found.rate, found.count, found.weights.dtype) == (3 * X @ X, None, np.float32)
    assert_allclose(found.weights, 12 * X)
    assert aux == {"rate": 2}


@modes
def test_vjp_and_stop_gradient(mode):
    def pulled(x):
        value, pullback = node.vjp(lambda x: x * node.stop_gradient(x), x)
        return value, pullback(np.arange(3.0))[0]

    assert_allclose(mode(pulled)(X), [X * X, X * np.arange(3)])


@modes
def test_nested_derivatives_do_not_confuse_their_variables(mode):
    assert mode(node.grad(lambda x: x * node.grad(lambda y: x + y)(1.0)))(1.0) == 1
    assert mode(node.grad(node.grad(node.grad(np.sin))))(0.3) == pytest.approx(-np.cos(0.3))


def test_the_callers_array_is_not_changed():
    def f(x):
        x *= 2
        return x.sum()

    x = X.copy()
    assert_allclose(node.grad(f)(x), 2)
    assert (x == X).all()


@pytest.mark.parametrize(
    ("f", "message"),
    [(lambda x: x, "np.sum"), (lambda x: (x[0], 1), "has_aux"), (lambda x: 1j * x[0], "real")],
)
def test_a_gradient_needs_a_real_scalar(f, message):
    with pytest.raises(TypeError, match=message):
        node.grad(f)(X)


@compiled_too
def test_jacobian_of_trees(mode, xp):
    def f(p):
        return {"outer": np.outer(p["x"], p["x"][:2]) * p["s"], "count": np.sum(p["x"] > 0)}

    found = node.cpu(mode(node.jacobian(f))({"x": xp.asarray(X), "s": 2.0, "n": 1}))
    eye = np.eye(3)
    assert found["count"] is None and found["outer"]["n"] is None
    assert_allclose(found["outer"]["s"], np.outer(X, X[:2]))
    assert_allclose(
        found["outer"]["x"], 2 * (eye[:, None] * X[:2, None] + X[:, None, None] * eye[:2])
    )


@modes
def test_wide_jacobian_through_a_linear_solve(mode):
    matrix = np.random.default_rng(0).normal(size=(6, 6))
    found, aux = mode(node.jacobian(lambda a, b: (np.linalg.solve(a, b)[:2], 7), (0, 1), True))(
        matrix, np.ones(6)
    )
    inverse = np.linalg.inv(matrix)
    assert_allclose(found[0], -inverse[:2, :, None] * inverse.sum(1))
    assert_allclose(found[1], inverse[:2])
    assert aux == 7


def test_complex_jacobians():
    z = X + 1j * X[::-1]
    assert_allclose(node.jacobian(lambda x: np.exp(1j * x))(X), np.diag(1j * np.exp(1j * X)))
    assert_allclose(node.jacobian(lambda z: abs(z) ** 2)(z), np.diag(2 * z))
    assert_allclose(node.jacobian(np.sin, holomorphic=True)(z), np.diag(np.cos(z)))
    with pytest.raises(TypeError, match="holomorphic=True"):
        node.jacobian(np.conj)(z)


@compiled_too
def test_hessian_of_rosenbrock(mode, xp):
    found = mode(
        node.hessian(lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))
    )
    assert_allclose(node.cpu(found(xp.asarray(X))), scipy.optimize.rosen_hess(X))


@modes
def test_hessian_of_trees_vectors_and_determinants(mode):
    found = mode(node.hessian(lambda p: p["a"] ** 2 * np.sum(p["b"])))({"a": 3.0, "b": X})
    assert_allclose([found["a"]["a"], *found["a"]["b"], *found["b"]["a"]], [3] + [6] * 6)
    assert_allclose(mode(node.hessian(lambda x: x**3))(X)[2], np.diag([0, 0, 12]))
    matrix = np.random.default_rng(0).normal(size=(5, 5))
    inverse = np.linalg.inv(matrix)
    found = mode(node.hessian(lambda a: np.linalg.slogdet(a)[1]))(matrix)
    assert_allclose(found, -np.einsum("jk,li->ijkl", inverse, inverse))


@node.custom_vjp
def doubled_slope(x, scale):
    """Its rule is wrong on purpose, so that a test can tell that it was used."""
    return scale * np.sin(x)


doubled_slope.defvjp(
    lambda x, scale: (doubled_slope(x, scale), (x, scale)),
    lambda kept, g: (2 * g * kept[1] * np.cos(kept[0]), None),
)


@node.custom_vjp
def bessel(x):
    return scipy.special.j0(x)


bessel.defvjp(lambda x: (bessel(x), x), lambda x, g: (-np.asarray(g, float) * scipy.special.j1(x),))


@pytest.mark.parametrize("mode", [lambda f: f, staged, node.jit], ids=["eager", "staged", "jit"])
def test_custom_vjp_rules_every_derivative(mode, xp):
    def derivatives(x):
        square = node.hessian(lambda x: np.sum(doubled_slope(x, 3.0) ** 2))(x)
        gradients = node.grad(lambda x, s: np.sum(doubled_slope(x, scale=s)), (0, 1))(x, 3.0)
        return *gradients, node.jacobian(doubled_slope)(x, 3.0), square

    for_x, for_scale, jacobian, square = node.cpu(mode(derivatives)(xp.asarray(X)))
    assert_allclose(for_x, 6 * np.cos(X))
    assert for_scale == 0
    assert_allclose(jacobian, np.diag(6 * np.cos(X)))
    assert_allclose(square, np.diag(72 * np.cos(X) ** 2 - 36 * np.sin(X) ** 2))


def test_custom_vjp_may_call_scipy():
    assert_allclose(bessel(X), scipy.special.j0(X))
    assert_allclose(node.grad(lambda x: np.sum(bessel(2 * x)))(X), -2 * scipy.special.j1(2 * X))
    assert_allclose(node.jacobian(bessel)(X), np.diag(-scipy.special.j1(X)))
    with pytest.raises(NeedsValues, match="j0"):
        trace(bessel, X)
    with pytest.raises(TraceError):
        node.hessian(lambda x: np.sum(bessel(x)))(X)


@modes
def test_custom_vjp_with_a_static_argument(mode):
    applied = node.custom_vjp(lambda f, x: f(x), nondiff_argnums=(0,))
    applied.defvjp(lambda f, x: (f(x), None), lambda f, _, g: (f(g),))
    assert mode(node.grad(lambda x: 3 * applied(np.square, x)))(5.0) == 9


@modes
def test_custom_vjp_refuses_to_drop_a_derivative(mode):
    def captures(k):
        scaled = node.custom_vjp(lambda x: k * x)
        scaled.defvjp(lambda x: (k * x, None), lambda _, g: (k * g,))
        return scaled(k)

    with pytest.raises(TraceError, match="captures"):
        mode(node.grad(captures))(2.0)
    untupled = node.custom_vjp(np.sin)
    untupled.defvjp(lambda x: (np.sin(x), x), lambda x, g: g * np.cos(x))
    with pytest.raises(TypeError, match="tuple"):
        mode(node.grad(untupled))(2.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_gradient_passes_right_rules_and_names_wrong_ones(dtype, xp):
    p = {"a": xp.asarray(X, dtype), "b": [xp.linspace(0, 1, 50, dtype=dtype)], "n": 2}

    def f(p, wrong=False):
        wave = doubled_slope(p["b"][0], 1.0) if wrong else np.sin(p["b"][0])
        return np.sum(p["a"] ** 3) + np.sum(wave)

    assert node.check_gradient(f, p) < (1e-8 if dtype is np.float64 else 1e-2)
    with pytest.raises(AssertionError, match=r"x\['b'\]\[0\]"):
        node.check_gradient(lambda p: f(p, wrong=True), p)


def test_check_gradient_sees_imaginary_parts_and_missing_terms():
    assert node.check_gradient(lambda z: np.sum(abs(z) ** 3), X * (1 + 2j)) < 1e-8
    with pytest.raises(AssertionError, match=r"x\[0\].imag"):
        node.check_gradient(lambda z: np.sum(z.real + node.stop_gradient(z.imag)), X * (1 + 2j))


def test_flatten_and_its_inverse(xp):
    tree = {"b": xp.ones((2, 1), np.float32), "a": [2.0, None], "n": 3, "name": "net"}
    vector, unflatten = node.flatten(tree)
    assert isinstance(vector, xp.ndarray)
    assert (vector.tolist(), vector.dtype) == ([2, 1, 1], np.float32)
    back = unflatten(2 * vector)
    assert (back["b"].tolist(), float(back["a"][0]), back["n"]) == ([[2], [2]], 4, 3)
    gradient = node.grad(lambda v: unflatten(v)["a"][0] * np.sum(unflatten(v)["b"]))(vector)
    assert gradient.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="3 numbers"):
        unflatten(vector[:2])


def test_flatten_restores_mixed_dtypes():
    vector, unflatten = node.flatten([np.ones(1, np.float32), np.ones(1), 1j])
    assert [x.dtype for x in unflatten(vector)] == [np.float32, np.float64, np.complex128]


@pytest.mark.gpu
def test_moving_a_tree():
    moved = node.gpu({"x": X, "z": 1j * X, "mask": X > 0, "n": 2}, np.float32)
    assert [moved[k].dtype for k in ("x", "z", "mask")] == [np.float32, np.complex64, bool]
    assert moved["n"] == 2 and not isinstance(moved["x"], np.ndarray)
    assert_allclose(node.cpu(moved)["z"], 1j * X)


@pytest.mark.parametrize("choose, winner", [(np.maximum, 5.0), (np.minimum, -5.0)])
def test_the_loser_of_a_maximum_contributes_no_tangent(choose, winner):
    def slope(x):
        return node.jvp(lambda x: choose(x, winner), (x,), (np.float64(np.nan),))[1]

    assert slope(np.float64(1)) == node.jit(slope)(np.float64(1)) == 0
