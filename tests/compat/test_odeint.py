"""odeint, against SciPy's and against closed forms."""

import inspect
import math

import numpy as np
import pytest
import scipy.integrate
import scipy.special
from numpy.testing import assert_allclose

import neuralode as node
from neuralode import compat
from neuralode.compat import odeint
from neuralode.compiler.runtime.running import executable

TIMES = np.array([0, 0, 0.5, 1, 1, 2])


def decay(y, t, k):
    return -k * y


@pytest.mark.parametrize("name", ["odeint", "solve_ivp"])
def test_the_signatures_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(x, name)).parameters for x in (compat, scipy.integrate)
    )
    assert [(x.name, x.kind, x.default) for x in ours.values() if x.name != "autojacvec"] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


def test_one_program_serves_stiff_and_other_arguments():
    odeint(decay, 1, TIMES, (0.5,))
    before = executable.cache_info().misses
    for k in (1, 2.5, 1e7):
        found = odeint(lambda t, y, k: -k * y, [3], TIMES[1:], (k,), tfirst=True)
        assert_allclose(found, 3 * np.exp(-k * TIMES[1:, None]), atol=1e-7, strict=True)
    assert executable.cache_info().misses == before


def test_a_failure_warns_and_leaves_nan():
    with pytest.warns(scipy.integrate.ODEintWarning, match="mxstep") as caught:
        found = odeint(decay, 1, [0, 100], (1.0,), mxstep=3)
    assert caught[0].filename == __file__ and found[0] == 1 and np.isnan(found[1])
    with pytest.warns(scipy.integrate.ODEintWarning, match="Integration successful"):
        odeint(decay, 1, [0, 1], (1.0,), printmessg=True)


@pytest.mark.long
def test_a_function_that_raises_on_plain_numbers_does_so():
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        odeint(lambda y, t: -math.sqrt(y[0]) - 1, 1, [0, 3])


@pytest.mark.long
def test_full_output_and_step_limits():
    call = (decay, [1, 2], [0, -1, -2], (1.0,))
    options = {"full_output": True, "h0": -1e-3, "hmax": 0.02, "tcrit": [-1], "atol": [1e-9, 1e-8]}
    (y, info), (expected, theirs) = (
        odeint(*call, **options),
        scipy.integrate.odeint(*call, full_output=True),
    )
    assert_allclose(y, expected, rtol=1e-6)
    assert {k: np.shape(x) for k, x in info.items()} == {k: np.shape(x) for k, x in theirs.items()}
    assert info["message"] == theirs["message"] and info["tcur"].tolist() == [-1, -2]
    assert 100 <= info["nst"][-1] < info["nfe"][-1] and np.all(
        (info["hu"] > -0.02001) & (info["hu"] < 0)
    )


def test_calls_that_take_no_step():
    assert odeint(decay, [1, 2], [], (1,)).shape == (0, 2)
    assert odeint(decay, [1, 2], [5], (1,)).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "mistake",
    [{"y0": [[1]]}, {"y0": 1j}, {"t": [0, 2, 1]}, {"args": 1}, {"rtol": [1, 2]}, {"args": ()}],
)
def test_errors_are_scipys(mistake):
    call = {"func": decay, "y0": 1, "t": [0, 1], "args": (1,)} | mistake
    with pytest.raises(Exception) as theirs:
        scipy.integrate.odeint(**call)
    with pytest.raises(theirs.type):
        odeint(**call)


@pytest.mark.parametrize(
    ("func", "options"),
    [(lambda y, t: -scipy.special.jv(0.5, y), {}), (lambda y, t: -y, {"hmin": 1e-9})],
)
def test_what_cannot_be_compiled_gets_scipys_answer(func, options):
    with pytest.warns(node.EagerWarning, match="SciPy's own solver"):
        found = odeint(func, 1, TIMES, **options)
    assert found.tolist() == scipy.integrate.odeint(func, 1, TIMES, **options).tolist()


def test_untraceable_code_is_differentiated_as_the_error_advises():
    def loss(a, **options):
        return odeint(lambda y, t, a: scipy.special.jv(0, a), 1, [0, 1], (a,), **options)[1, 0]

    with pytest.raises(node.TraceError, match='autojacvec="finite_diff"'):
        node.grad(loss)(0.7)
    found = node.grad(lambda a: loss(a, autojacvec="finite_diff"))(0.7)
    assert found == pytest.approx(-scipy.special.jv(1, 0.7), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("transform", [lambda f: f, node.jit])
def test_gradients_in_y0_args_and_t(transform, xp):
    def last(y0, k, t):
        return odeint(decay, y0, t, (k["rate"],))[-1, 0]

    point = xp.asarray([3.0]), {"rate": 0.5}, np.array([0.0, 1, 2])
    y0, k, t = node.cpu(transform(node.grad(last, (0, 1, 2)))(*point))
    assert_allclose([*y0, k["rate"], *t], np.exp(-1) * np.array([1, -6, 1.5, 0, -1.5]), atol=1e-6)


@pytest.mark.long
def test_a_fit_compiles_its_residuals():
    data = 3 * np.exp(-0.5 * TIMES)
    fit = node.least_squares(lambda p: odeint(decay, p[0], TIMES, (p[1],))[:, 0] - data, np.ones(2))
    assert_allclose(fit.minimizer, [3, 0.5], rtol=1e-6)
