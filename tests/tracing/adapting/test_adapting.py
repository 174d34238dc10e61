"""Code written for SciPy traces as it is, and keeps its meaning."""

import cmath
import copy
import functools
import inspect
import math
import pickle
import types
from math import exp

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.special
from numpy import zeros
from staging import staged, trace

import neuralode as node
from neuralode.errors import NeedsValues, TraceError
from neuralode.tracing.adapting import adapt
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import lift

U = np.array([0.3, 1.2, -0.7])
BUFFER, TABLE = np.zeros(3), np.array([1.0, 2.0, 4.0])
RATE, CALLS = 2.0, 0


def preallocated(u):
    du = np.zeros(3)
    du[0] = -RATE * u[1]
    du[1:] = u[:2] ** 2
    du[2] += math.exp(u[0])
    return du


def unpacked(u):
    x, y, z = u
    return np.array([x * y, math.sin(z) + math.log(y, 3), 1], dtype=float)


def imported_names(u, root=math.sqrt):
    import math as local

    du = zeros(len(u))
    du[:] = [exp(u[0]), root(u[1]), local.atan2(u[2], 2)]
    return du


def builtins(u):
    peak = max(u) + min(u[0], 0.5, u[1]) + max(x * x for x in u)
    scale = float(u[1]) if isinstance(u, np.ndarray) and np.isscalar(u[0]) else float("nan")
    return np.asarray([peak, scale, abs(cmath.exp(complex(u[0], u[2])))], float)


def lists(u):
    a, b, c = u
    matrix = np.array([[a, 1], [0, b]])
    return np.hstack([np.linalg.norm([a, c]), np.sum([a, b]), np.dot([a, 1], matrix @ [b, c])])


def captured_buffer(u):
    BUFFER[0] = u[1] * u[2]
    np.multiply(u[1:], TABLE[1:], out=BUFFER[1:])
    return read_buffer()


def read_buffer():
    return 2 * BUFFER


def fill(du, u):
    du[:] = u * u


def filled_by_helper(u):
    du = np.empty(3)
    fill(du, u)
    return du


def edited_constant(u):
    grid = np.linspace(0, 1, 3) * TABLE
    grid[0] = u[0]
    grid += u
    return grid


def table_lookup(u):
    return TABLE[int(u[1])] * u[math.floor(u[1] + 1)] * u


def constants_stay_numpy(u):
    matrix = np.zeros((3, 3))
    matrix[0, 1] = 1.0
    matrix += np.eye(3)
    order = np.argsort(np.array([3.0, 1.0, 2.0]))
    extra = np.linalg.eigvalsh(matrix)[0] + scipy.special.gamma(matrix[0, 0]) + matrix.flat[1]
    return (scipy.linalg.expm(matrix) @ u)[order] * extra * int(matrix.sum())


def branches(u):
    if u[0] > 0 and u[1] < 1:
        return u
    if u[2] < 0:
        return [u[0] * u[1], 0, math.sqrt(-u[2])]
    return np.sqrt(u)


def branch_before_buffer(u):
    sign = 1 if u[0] * 2 > 0 else -1
    BUFFER[:] = u * sign
    return BUFFER * (3 if u[1] > 2 else 5)


def make_closure():
    work, functions = np.empty(3), math

    def helper(x):
        return functions.tanh(x)

    def closure(u):
        for k in range(3):
            work[k] = helper(u[k])
        return work

    return closure


class Model:
    def __init__(self):
        self.work, self.calls = np.zeros(3), 0

    def rate(self, x):
        return math.cos(x)

    def __call__(self, u):
        self.calls += 1
        self.work[:] = self.rate(u[0]) * u
        return self.work


class Derived(Model):
    def __call__(self, u):
        return math.exp(u[0]) * u * super().rate(1.0)


class Lazy:
    work = None

    def __call__(self, u):
        if self.work is None:
            self.work = np.zeros(3)
        self.work[0] = u[1]
        self.work[1:] = u[0]
        return self.work


def from_scipy(u):
    smooth = scipy.fft.irfft(scipy.fft.rfft(u) * [1, 0.5], 3)
    solved = scipy.linalg.solve(np.diag(u) + 1, smooth)
    return solved * scipy.special.logsumexp(u) + scipy.special.softmax(800 * u)


def defines_a_class(u):
    class Local:
        rate = math.exp(RATE)

    return Local.rate * u


MODEL = Model()
PARTS = {"terms": [preallocated, captured_buffer], "scale": (math.cos,)}
HELPERS = types.SimpleNamespace(rhs=preallocated)


def scaled(factor, u, f):
    return factor * f(u)


FUNCTIONS = {
    **{f.__name__: f for f in (preallocated, unpacked, imported_names, builtins, lists, branches)},
    **{f.__name__: f for f in (captured_buffer, filled_by_helper, edited_constant, table_lookup)},
    **{f.__name__: f for f in (constants_stay_numpy, branch_before_buffer, make_closure())},
    **{f.__name__: f for f in (from_scipy, defines_a_class)},
    "in containers": lambda u: sum(f(u) for f in PARTS["terms"]) * PARTS["scale"][0](u[0]),
    "lazy buffer": Lazy(),
    "object": Model(),
    "method": Model().__call__,
    "derived": Derived(),
    "partial": functools.partial(scaled, 2.0, f=preallocated),
    "global object": lambda u: MODEL(u) * MODEL.rate(u[1]) + HELPERS.rhs(u),
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
@pytest.mark.parametrize("hoist", [False, True])
def test_staged_value_is_the_original(f, hoist):
    np.testing.assert_allclose(staged(f, hoist)(U), np.array(f(U)), rtol=1e-13)


@each_function
def test_eager_value_is_the_original(f, xp):
    found = export(lift(adapt(copy.deepcopy(f))(lift(xp.asarray(U), weak=False))))
    np.testing.assert_allclose(node.cpu(found), np.array(f(U)), rtol=1e-13)


@each_function
def test_jacobian_matches_finite_differences(f):
    expected = scipy.optimize.approx_fprime(U, lambda u: np.array(f(u)))
    derivative = node.jacobian(lambda u: np.asarray(f(u)))
    for jacobian in (derivative, staged(derivative)):
        np.testing.assert_allclose(jacobian(U), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("f", [preallocated, unpacked, captured_buffer, edited_constant, lists])
def test_single_precision_is_kept(f):
    assert staged(f)(U.astype(np.float32)).dtype == np.float32


def test_an_array_of_zeros_takes_the_widest_precision_stored():
    def f(narrow, wide):
        du = np.zeros(2)
        du[0], du[1] = narrow, wide
        return du

    assert staged(f)(np.float32(1), np.float64(0.1))[1] == 0.1


def test_on_plain_arrays_it_is_the_original():
    result = adapt(preallocated)(U)
    assert type(result) is np.ndarray
    assert inspect.signature(adapt(imported_names)) == inspect.signature(imported_names)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(adapt(preallocated)))(U), result)
    assert adapt(np.linalg.norm) is np.linalg.norm


def test_a_changed_global_is_seen(monkeypatch):
    adapted = staged(adapt(preallocated))
    assert adapted(U)[0] == -2 * U[1]
    monkeypatch.setitem(globals(), "RATE", 5.0)
    assert adapted(U)[0] == -5 * U[1]


def test_writes_reach_globals_nonlocals_and_attributes():
    count, model, before = 0, Model(), CALLS

    def read():
        return CALLS

    def f(u):
        global CALLS
        nonlocal count
        CALLS += 1
        count += 1
        model.calls += 1
        f.seen = read()
        return preallocated(u)

    staged(f)(U)
    assert (CALLS, count, model.calls, f.seen) == (before + 1, 1, 1, before + 1)


def test_a_captured_buffer_is_left_with_numbers_in_it():
    BUFFER[:] = 7
    staged(captured_buffer)(U)
    assert (BUFFER == 7).all()


def test_a_buffer_read_out_of_reach_is_never_stale():
    hidden = [BUFFER] * 2000  # too long to be looked into

    def f(u):
        BUFFER[:] = u
        return 2 * hidden[0]

    assert np.isnan(staged(f)(U)).all()


def test_a_buffer_captured_twice_is_refused():
    head = BUFFER[:2]

    def f(u):
        head[:] = u[:2]
        return BUFFER

    with pytest.raises(TraceError, match="share memory"):
        trace(f, U)


def test_a_second_attempt_starts_from_the_same_arguments():
    work = np.zeros(3)

    def f(u):
        u *= 2
        work[:] = u
        return work

    np.testing.assert_array_equal(staged(f)(U), 2 * U)


def test_a_buffer_may_be_an_argument_that_is_not_differentiated():
    def f(u, work):
        work[:] = u * u
        return work.sum()

    np.testing.assert_allclose(node.grad(f)(U, np.zeros(3)), 2 * U)


SURFACE = scipy.interpolate.RegularGridInterpolator([[0, 1, 2]], [0, 1, 0])
BUFFERS = [np.zeros(3)] * 2000


def unreachable_buffer(u):
    BUFFERS[0][0] = u[0]


@pytest.mark.parametrize(
    ("f", "named"),
    [
        (lambda u: np.linalg.eigvals(np.diag(u)), "numpy.linalg.eigvals"),
        (lambda u: scipy.special.gamma(u), "gamma"),
        (lambda u: math.gamma(u[0]), "math.gamma"),
        (lambda u: SURFACE(u[:1]), "scipy.interpolate.RegularGridInterpolator cannot"),
        (lambda u: scipy.linalg.schur(np.diag(u))[0], "scipy.linalg.schur cannot"),
        (lambda u: scipy.linalg.solve_banded((0, 0), u[None], u), "solve_banded"),
        (lambda u: scipy.integrate.quad(lambda x: x * u[0], 0, 1)[0], "quad"),
        (lambda u: scipy.linalg.lapack.dgesv(np.diag(u), u)[2], "dgesv"),
        (lambda u: scipy.linalg.solve(np.diag(u), u, assume_a="pos"), "assume_a="),
        (lambda u: u.tobytes(), "ndarray.tobytes"),
        (lambda u: u.strides, "ndarray.strides"),
        (lambda u: np.interp(u, u, u, period=1), "period="),
        (lambda u: np.add.reduceat(u, [0]), "numpy.add.reduceat"),
        (lambda u: np.pad(u, 1, "median"), "median"),
        (unreachable_buffer, "BUFFERS"),
    ],
)
def test_untraceable_code_is_refused_with_its_name_and_line(f, named):
    for attempt in (staged(f), node.jacobian(f)):
        with pytest.raises(TraceError, match="custom_vjp") as caught:
            attempt(U)
        assert named in str(caught.value)
        assert __file__ in caught.value.line


def test_a_series_acts_as_an_array():
    series = pytest.importorskip("pandas").Series(TABLE)
    np.testing.assert_allclose(node.grad(lambda u: np.sum(series * u - (series - u)))(U), TABLE + 1)


def test_the_users_own_mistake_is_not_disguised():
    with pytest.raises(IndexError):
        trace(lambda u: TABLE[5] * u, U)
    with pytest.raises(ValueError, match="broadcast"):
        trace(lambda u: np.ones(2) * u, U)


def newton(a):
    x = a
    while abs(x * x - a) > 1e-14:
        x = (x + a / x) / 2
    return x


def until_break(a):
    while True:
        a = a / 2
        if a < 1e-3:
            return a


def same_test_for_ever(a):
    steps = 0
    while a > 100:
        steps += 1
    return a


@pytest.mark.parametrize(
    ("f", "slope"), [(newton, 0.25), (until_break, 2.0**-12), (same_test_for_ever, 1)]
)
def test_a_while_loop_needs_values_and_works_on_a_tape(f, slope):
    with pytest.raises(NeedsValues, match="while"):
        trace(f, 4.0)
    assert node.grad(f)(4.0) == pytest.approx(slope)


def test_every_path_of_nested_ifs_is_compiled():
    def f(u):
        total = 0.0
        for k, x in enumerate(u):
            if x > 0:
                total += (k + 1) * x
            elif x < -1:
                total -= x * x
        return total

    compiled = node.jit(node.value_and_grad(f), eager_fallback=False)
    for u in np.random.default_rng(0).normal(size=(40, 3)) * 2:
        value, gradient = compiled(u)
        assert value == pytest.approx(f(u))
        np.testing.assert_allclose(gradient, np.where(u > 0, [1, 2, 3], (u < -1) * -2 * u))


def raises_if_negative(u):
    if u[0] < 0:
        raise ValueError("negative")
    return u


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda u: sum(x if x > 0 else 0 for x in np.tile(u, 4) + np.arange(12)), "paths"),
        (lambda u: u if u[0] > 0 else u[:2], "different shapes"),
        (raises_if_negative, "negative"),
        (lambda u: u[u > 0], "mask"),
        (lambda u: [1, 2][int(u[0])], "integer"),
        (lambda u: BUFFERS[0][int(u[0])], "np.take"),
    ],
)
def test_what_needs_values_says_so(f, message):
    with pytest.raises(NeedsValues, match=message):
        trace(f, U)


def test_an_index_is_checked_only_on_the_path_taken():
    def guarded(u, k):
        return u[k] if k < 3 else -1.0

    assert [staged(guarded)(U, k) for k in (1, 7)] == [U[1], -1]
    with pytest.raises(IndexError, match="out of range"):
        staged(guarded)(U, -4)
