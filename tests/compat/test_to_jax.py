"""to_jax, against JAX's checks by finite differences and against closed forms."""

import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.compat import solve_ivp, to_jax

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # CuPy needs memory too
jax = pytest.importorskip("jax")
check_grads = pytest.importorskip("jax.test_util").check_grads
jnp = jax.numpy


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    try:
        found = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("needs a JAX with CUDA")
    with jax.default_device(found), jax.enable_x64(True):
        yield found


@to_jax
def spring(u0, k):
    problem = node.ODEProblem(lambda u, k, t: [u[1], -k * u[0]], u0, (0, 1), k)
    return node.solve(problem, saveat=[0.5, 1], rtol=1e-10, atol=1e-12).u


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_check_grads(transform, order, device):
    point = jnp.array([1.0, 0.5]), jnp.array(4.0)
    assert transform(spring)(*point).devices() == {device}
    check_grads(transform(spring), point, order)


@pytest.mark.long
def test_vmap_and_scan_compose_with_derivatives():
    ks = jnp.array([1.0, 4.0, 9.0])
    expected = -np.sin(np.sqrt(ks)) / (2 * np.sqrt(ks))

    def end(k):
        return spring(jnp.array([1.0, 0.0]), k)[1, 0]

    assert_allclose(jax.jit(jax.vmap(jax.grad(end)))(ks), expected, rtol=1e-7)
    assert_allclose(jax.grad(lambda k: jax.vmap(end)(k).sum())(ks), expected, rtol=1e-7)
    assert_allclose(jax.grad(lambda k: jax.lax.map(end, k).sum())(ks), expected, rtol=1e-7)


@pytest.mark.long
def test_gradients_in_times():
    def decayed(t):
        return node.solve(node.ODEProblem(lambda u, p, t: -u, 1.0, (0, 2)), saveat=t).u

    t = jnp.array([[0.5, 1.0], [0.2, 1.5]])
    found = jax.jit(jax.grad(lambda t: jax.vmap(to_jax(decayed))(t).sum()))(t)
    assert_allclose(found, -np.exp(-t), rtol=1e-5)


def test_trees_and_other_leaves():
    def f(xp, p, name, *, power):
        z = p["z"] ** power * p["scale"][0]
        return {name: xp.abs(z) + z.imag, "largest": xp.argmax(xp.abs(z)), "none": None}

    def both(p, f):
        found = f(p, "y", power=2)
        return found["y"].sum(), found

    p = {"z": jnp.array([1 + 2j, 3 - 1j]), "scale": [1.5]}
    ours = to_jax(lambda *args, **options: f(np, *args, **options))
    found = jax.jit(jax.grad(lambda p: both(p, ours), has_aux=True))(p)
    expected = jax.grad(both, has_aux=True)(p, lambda *args, **options: f(jnp, *args, **options))
    jax.tree.map(assert_allclose, found, expected)


def test_hessians_and_transposed_batches():
    ours, theirs = to_jax(lambda x, a: np.sin(a * x).sum()), lambda x, a: jnp.sin(a * x).sum()
    x = jnp.array([0.3, 0.7])

    def batch_of_tangents(f):
        return lambda dx: jax.vmap(lambda a: jax.jvp(lambda x: f(x, a), (x,), (dx,))[1])(x)

    assert_allclose(*[jax.hessian(f)(x, 2.0) for f in (ours, theirs)])
    assert_allclose(*[jax.linear_transpose(batch_of_tangents(f), x)(x) for f in (ours, theirs)])


def test_without_64_bits():
    f = to_jax(lambda x: (x * x, x.astype(np.float64) ** 3))
    with jax.enable_x64(False):
        found = jax.jit(jax.grad(lambda x: sum(f(x))))(2.0)
        assert found == 16 and {found.dtype, *[y.dtype for y in f(found)]} == {np.dtype("float32")}


def test_code_that_needs_values_runs_eagerly():
    f = to_jax(lambda x: np.sum(x[x > 0] ** 3))
    with pytest.warns(node.EagerWarning):
        assert jax.jit(jax.grad(f))(jnp.array([2.0, -1.0])).tolist() == [12, 0]


def test_an_integer_may_be_a_shape():
    f = to_jax(lambda x, n: np.tile(x, n).reshape(n, -1) ** 2)
    for n in (2, np.int64(3)):
        assert jax.jit(lambda x, n=n: f(x, n))(jnp.ones(2)).shape == (n, 2)
    assert jax.jit(jax.grad(lambda x: f(x, 3).sum()))(jnp.ones(2)).tolist() == [6, 6]
    with pytest.warns(node.EagerWarning), pytest.raises(Exception, match="static_argnums"):
        jax.jit(f)(jnp.ones(2), 2).block_until_ready()


def test_a_failed_solve_ivp_warns():
    f = to_jax(lambda k: solve_ivp(lambda t, y: k * y * y, (0, 2), [1]).y[0, -1])
    with pytest.warns(RuntimeWarning, match="solve_ivp failed"):
        jax.jit(jax.grad(f))(1.0).block_until_ready()


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(spring)) is spring
    assert pickle.loads(pickle.dumps(to_jax(np.square)))(3.0) == 9


def test_mistakes_raise():
    with pytest.raises(TypeError, match=r"write np\.tanh"):
        to_jax(lambda x: jnp.tanh(x))(1.0)
    with pytest.raises(TypeError, match="Pass that as an argument"):
        jax.grad(lambda k: to_jax(lambda x: x * k)(1.0))(1.0)
    point = jnp.array([1.0, 0.0]), jnp.array(np.nan)
    with pytest.raises(node.SolverError):
        spring(*point)
    with pytest.raises(Exception, match="The solve failed"):
        jax.jit(spring)(*point).block_until_ready()
    rng = np.random.default_rng(0)
    with pytest.raises(node.TraceError, match=r"jax\.random"):
        to_jax(lambda x: x * rng.normal())(1.0)


@pytest.mark.gpu
def test_work_follows_slow_work_of_xlas():
    f = to_jax(lambda x: x * x)

    @jax.jit
    def around(a):
        slow = jax.lax.fori_loop(0, 8, lambda _, a: a @ a / len(a), a)
        return f(slow + 1).mean()

    assert [float(around(x * jnp.ones((1024, 1024)))) for x in (1, 0, 1)] == [4, 1, 4]
