"""solve_ivp, against SciPy's and against closed forms."""

import math
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.special
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.compat import solve_ivp
from neuralode.compiler.runtime.running import executable
from support.marks import long

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
TIMES = np.linspace(0, 2, 7)


def spring(t, y, k):
    return [y[1], -k * y[0]]


def crossing(direction=0, terminal=False):
    def position(t, y, k):
        return y[0]

    position.direction, position.terminal = direction, terminal
    return position


def both(*args, **options):
    """Our result, once it is seen to be SciPy's."""
    ours, theirs = (f(*args, **TIGHT, **options) for f in (solve_ivp, scipy.integrate.solve_ivp))
    assert ours.keys() == theirs.keys()
    assert [ours[x] for x in ("status", "success", "message")] == [
        theirs[x] for x in ("status", "success", "message")
    ]
    rows = slice(None) if "t_eval" in options else [0, -1]
    pairs = [(np.asarray(x.t)[rows], np.asarray(x.y)[..., rows]) for x in (ours, theirs)]
    if theirs.t_events is not None:
        pairs = [(*pair, *x.t_events, *x.y_events) for pair, x in zip(pairs, (ours, theirs))]
    for found, expected in zip(*pairs, strict=True):
        assert_allclose(found, expected, atol=1e-6, strict=True)
    return ours


@pytest.mark.parametrize("method", ["RK45", *long("RK23", "DOP853", "Radau", "BDF", "LSODA")])
def test_results_are_scipys(method):
    both(spring, (0, 2), [1, 0], method, t_eval=TIMES, args=(4,))
    dense = both(
        spring, (0, 2), [1, 0], getattr(scipy.integrate, method), dense_output=True, args=(4,)
    )
    assert isinstance(dense.sol, scipy.integrate.OdeSolution)
    assert (dense.sol.t_min, dense.sol.t_max, dense.sol.n_segments) == (0, 2, len(dense.t) - 1)
    beyond = np.array([-1e-6, 0.3, 2, 2.001])
    for sol in (dense.sol, pickle.loads(pickle.dumps(dense)).sol):
        assert_allclose(sol(beyond)[0], np.cos(2 * beyond), atol=1e-6)
    assert dense.sol(0.3).shape == (2,)


def test_new_arguments_and_times_do_not_compile_again():
    solve_ivp(spring, (0, 2), [1, 0], t_eval=TIMES, args=(4.5,))
    before = executable.cache_info().misses
    for count, k in enumerate([0.0, 1.0, 2, np.float64(3.3)], 3):
        t = np.linspace(0, count, count)
        found = solve_ivp(spring, (0, count), [2.0, 0], t_eval=t, args=(k,), **TIGHT)
        assert_allclose(found.y[0], 2 * np.cos(np.sqrt(k) * t), atol=1e-6)
    assert executable.cache_info().misses == before


@pytest.mark.parametrize(
    ("start", "direction", "terminal"),
    [
        ([1, 0], 0, 3),
        ([0, 1], 0, 4),  # to SciPy, leaving zero is a firing
        ([0, 1], 0, True),
        ([0, 1], 1, True),
        pytest.param([0, 1], -1, True, marks=pytest.mark.long),
        pytest.param([0, 1], 2.5, 2, marks=pytest.mark.long),
    ],
)
def test_a_terminal_event_ends_an_infinite_span(start, direction, terminal):
    found = both(spring, (0, np.inf), start, events=crossing(direction, terminal), args=(4,))
    assert len(found.t_events[0]) == terminal
    assert len(found.t) == 2 or np.all(np.diff(found.t) > 0)


def test_an_infinite_span_that_nothing_ends_fails():
    found = solve_ivp(spring, (0, np.inf), [1, 0], events=crossing(0, 3), args=(0,))
    assert not found.success and "no terminal event" in found.message


@pytest.mark.long
@pytest.mark.parametrize("t_eval", [TIMES, TIMES[4:], -TIMES])
def test_only_the_times_before_a_terminal_event_are_returned(t_eval):
    events = [crossing(terminal=True), lambda t, y, k: y[0] - 2]
    both(spring, (0, t_eval[-1]), [1, 0], t_eval=t_eval, events=events, args=(4,))


def test_calls_that_take_no_step():
    assert both(lambda t, y: y, (0, 3), [], dense_output=True).sol([1, 2]).shape == (0, 2)
    assert both(spring, (1, 1), [1, 2], args=(4,), dense_output=True).sol(5).tolist() == [1, 2]


def test_a_failure_returns_what_was_reached():
    found = solve_ivp(spring, (0, 2), [1, 0], t_eval=TIMES, args=(-1e6,), **TIGHT)
    assert (found.status, found.success) == (-1, False)
    assert found.message == scipy.integrate.OdeSolver.TOO_SMALL_STEP
    assert found.t.tolist() == TIMES[:3].tolist() and np.isfinite(found.y).all()
    found = solve_ivp(spring, (0, 2), [1, 0], args=(np.nan,))
    assert (found.status, found.t.tolist(), found.y.tolist()) == (-1, [0], [[1], [0]])


@pytest.mark.parametrize(
    "transform", [node.jit, node.grad, *long(lambda f: node.jit(node.grad(f)))]
)
def test_a_failure_under_a_transform_warns(transform):
    def end(k):
        return solve_ivp(lambda t, y, k: k * y * y, (0, 2), [1], args=(k,)).y[0, -1]

    transformed = transform(end)
    with warnings.catch_warnings(action="error"):
        transformed(0.1)
    with pytest.warns(RuntimeWarning, match=r"solve_ivp failed at t = (0\.99|1\b)") as caught:
        transformed(1.0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("y0", [1, 0, -1])
def test_a_function_that_raises_on_plain_numbers_does_so(y0):
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        solve_ivp(lambda t, y: [-math.sqrt(y[0]) - 1], (0, 3), [y0])
    assert solve_ivp(lambda t, y: [-np.sqrt(y[0]) - 1], (0, 3), [y0]).status == -1


def test_step_limits_and_tolerances_for_each_component():
    options = {"first_step": 0.01, "max_step": 0.5, "compile": False, "vectorized": True}
    found = solve_ivp(lambda t, y: np.vstack([-y[0], 0 * y[1]]), (2, 0), [1, 1], **options)
    assert found.t[1] == pytest.approx(1.99) and np.diff(found.t).min() >= -0.5
    found = solve_ivp(
        spring, (0, 2), [1, 0], args=(4,), rtol=[1e-9, 1e-2], atol=[1e-9, 1], compile=False
    )
    assert found.y[0, -1] == pytest.approx(np.cos(4), abs=1e-7)


@pytest.mark.parametrize(
    "mistake",
    [
        {"method": "RK4"},
        {"y0": [[1, 0]]},
        {"y0": [np.nan, 0]},
        {"y0": [1j, 0], "method": "Radau"},
        {"t_span": (0, 1, 2)},
        {"t_eval": [1, 0.5]},
        {"t_eval": [3]},
        {"args": 4},
        {"args": ()},
        {"atol": [1, 2, 3]},
        {"first_step": 3},
        {"max_step": 0},
        {"events": crossing(terminal=1.5)},
        {"method": "BDF", "jac": np.eye(3)},
        {"fun": lambda t, y, k: [1, 2, 3]},
    ],
)
def test_errors_are_scipys(mistake):
    call = {"fun": spring, "t_span": (0, 2), "y0": [1, 0], "args": (4,)} | mistake
    with pytest.raises(Exception) as theirs:
        scipy.integrate.solve_ivp(**call)
    with pytest.raises(theirs.type):
        solve_ivp(**call)


def test_an_option_of_another_method_warns():
    with pytest.warns(UserWarning, match="no effect.*jac"):
        solve_ivp(spring, (1, 1), [1, 0], args=(4,), jac=np.eye(2))


class Subclassed(scipy.integrate.RK23):
    pass


@pytest.mark.parametrize(
    ("fun", "options", "reason"),
    [
        (lambda t, y: -scipy.special.jv(0.5, y), {}, "jv cannot be traced"),
        (lambda t, y: -y, {"method": Subclassed}, "Subclassed"),
        (lambda t, y: -y, {"method": "LSODA", "min_step": 1e-9}, "min_step"),
    ],
)
def test_what_cannot_be_compiled_gets_scipys_answer(fun, options, reason):
    with pytest.warns(node.EagerWarning, match=reason) as caught:
        found = solve_ivp(fun, (0, 1), [1], **options)
    assert caught[0].filename == __file__
    assert found.y.tolist() == scipy.integrate.solve_ivp(fun, (0, 1), [1], **options).y.tolist()


@pytest.mark.parametrize(
    "options",
    [{"autojacvec": "finite_diff"}, {"sensealg": node.DiscreteAdjoint(autojacvec="finite_diff")}],
)
def test_untraceable_code_is_differentiated_by_differences(options):
    def loss(a):
        return solve_ivp(
            lambda t, y, a: scipy.special.jv(0, a), (0, 1), [1], t_eval=[1], args=(a,), **options
        ).y[0, 0]

    assert node.grad(loss)(0.7) == pytest.approx(-scipy.special.jv(1, 0.7), rel=1e-5)


READINGS = {
    "t_eval": ({"t_eval": [0.5, 1]}, lambda r: r.y[0, 1]),
    "last": ({}, lambda r: r.y[:, -1][0] * r.t[-1]),
    "dense": ({"dense_output": True, "t_eval": [0.5]}, lambda r: r.sol(1.0)[0]),
}


@pytest.mark.parametrize("transform", [lambda f: f, *long(node.jit)])
@pytest.mark.parametrize("reading", ["t_eval", *long("last", "dense")])
def test_gradients_in_y0_and_args(reading, transform, xp):
    options, read = READINGS[reading]

    def loss(x):
        return read(solve_ivp(spring, (0, 1), [x[0], 0], args=(x[1],), **TIGHT, **options))

    found = transform(node.grad(loss))(xp.asarray([3.0, 4.0]))
    assert_allclose(node.cpu(found), [np.cos(2), -3 * np.sin(2) / 4], rtol=1e-6)


def first_crossing(k, start=1.0):
    events = crossing(terminal=True)
    found = solve_ivp(spring, (0, 2), [start, 0], events=events, args=(k,), **TIGHT)
    return found.t_events[0][0]


@pytest.mark.long
@pytest.mark.parametrize("transform", [lambda f: f, node.jit])
def test_the_gradient_of_an_events_time(transform):
    found = transform(node.value_and_grad(first_crossing))(4.0)
    assert_allclose(found, [np.pi / 4, -np.pi / 32], rtol=1e-6)


def test_compiled_code_reads_a_firing_or_raises():
    compiled = node.jit(first_crossing)
    assert compiled(4.0, 1.0) == pytest.approx(np.pi / 4)
    with pytest.raises(IndexError, match="fired less often"):
        compiled(0.1, 1.0)
    with pytest.raises(ValueError, match="zero at the start"):
        compiled(4.0, 0.0)


def test_a_length_that_compiled_code_cannot_know_makes_it_eager():
    def mean(k):
        return np.mean(solve_ivp(spring, (0, 2), [1, 0], args=(k,)).y)

    with pytest.warns(node.EagerWarning, match="Pass t_eval"):
        assert node.jit(mean)(4.0) == pytest.approx(mean(4.0))


@pytest.mark.long
def test_a_whole_result_leaves_jit_and_vmap():
    def solved(k):
        return solve_ivp(spring, (0, 2), [1, 0], t_eval=TIMES, args=(k,), **TIGHT)

    with pytest.warns(RuntimeWarning, match="solve_ivp failed"):
        found = node.jit(node.vmap(solved))(np.array([4.0, -1e6]))
    assert found.status.tolist() == [0, -1] and found.success.tolist() == [True, False]
    assert_allclose(found.y[0, 0], np.cos(2 * TIMES), atol=1e-6)


@pytest.mark.long
def test_scipys_own_tests_pass():
    script = Path(__file__).with_name("scipys_tests.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
