"""Plain solves: saving, stops, precision, failures and mistakes."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.integrate import solve_ivp

import neuralode as node
from neuralode.compiler.runtime import running
from neuralode.errors import NoCompiler

both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])


def decay(u, p, t):
    return -p * u


def square(u, p, t):
    return p * u * u


DECAY = node.ODEProblem(decay, 1.0, (0.0, 1.0), 1.0)


@both_modes
def test_rows_come_in_the_order_given(compile, xp):
    times = np.array([1.0, 0.25, 0.0, 0.25, 0.7])
    sol = node.solve(DECAY, u0=xp.array(1.0), saveat=times, compile=compile)
    assert all(isinstance(x, xp.ndarray) for x in (sol.t, sol.u, sol.valid))
    assert_array_equal(node.cpu(sol.t), times)
    assert_allclose(node.cpu(sol.u), np.exp(-times), rtol=1e-6)
    assert sol.u[0] == sol.u_final and sol.u[2] == 1 and sol.valid.all()
    assert sol.success is True and sol.retcode == "Success" and sol.stats.compiled is compile


def test_traced_save_times_are_sorted_too():
    solve = node.jit(lambda times, end: node.solve(DECAY.remake(tspan=(0, end)), saveat=times).u)
    times = np.random.default_rng(0).uniform(size=40).round(1)
    assert_allclose(solve(times, 1.0), np.exp(-times), rtol=1e-6)
    assert_allclose(solve(-times, -1.0), np.exp(times), rtol=1e-6)
    with pytest.raises(ValueError, match="outside the span"):
        solve(times, 0.5)
    with pytest.raises(ValueError, match="tspan must be finite"):
        solve(times, np.inf)


def test_a_spacing_includes_both_ends():
    assert_allclose(node.solve(DECAY, saveat=0.3).t, [0, 0.3, 0.6, 0.9, 1])
    assert_allclose(node.solve(DECAY.remake(tspan=(0, 0.4)), saveat=0.1).t, np.arange(5) / 10)
    backward = node.solve(DECAY.remake(tspan=(1, 0)), saveat=0.3, compile=False)
    assert_allclose(backward.t, [1, 0.7, 0.4, 0.1, 0])
    assert_allclose(backward.u, np.exp(1 - backward.t), rtol=1e-6)


@both_modes
def test_without_saveat_every_step_is_kept(compile):
    sol = node.solve(DECAY, compile=compile)
    assert len(sol.t) == sol.stats.naccept + 1 and (sol.t[0], sol.t[-1]) == (0, 1)
    assert_allclose(sol.u, np.exp(-sol.t), rtol=1e-6)
    times = np.array([1.0, 0.25, 0.0, 0.25, 0.7])
    saved = node.solve(DECAY, saveat=times, compile=compile)
    assert saved.stats == sol.stats
    assert_allclose(sol(times), saved.u, rtol=1e-14)
    assert sol(0.25) == pytest.approx(saved.u[1], rel=1e-14)
    with pytest.raises(ValueError, match="outside the span"):
        sol(1.5)
    with pytest.raises(ValueError, match="saveat=None"):
        saved(0.5)


def test_a_solution_can_be_pickled():
    sol = pickle.loads(pickle.dumps(node.solve(DECAY.remake(f=lambda u, p, t: -p * u))))
    assert_allclose([*sol.u, sol(0.5)], np.exp(-np.append(sol.t, 0.5)), rtol=1e-6)


def test_a_stop_is_sharp_against_a_single_precision_parameter():
    problem = node.ODEProblem(lambda u, p, t: 1.0 * (t < p), np.float32(0), (0, 2), np.float32(1.1))
    sol = node.solve(problem, tstops=[1.1], compile=False)
    assert sol.stats.nreject == 0 and sol.u_final == pytest.approx(1.1, rel=1e-6)


def test_many_steps_outgrow_the_first_stack():
    sol = node.solve(DECAY, dtmax=1e-5)
    assert sol.stats.naccept >= 100_000 and np.diff(sol.t).max() <= 1.000001e-5
    assert_allclose(sol.u, np.exp(-sol.t), rtol=1e-10)


def test_under_jit_rows_need_saveat():
    with pytest.raises(ValueError, match="saveat"):
        node.jit(lambda p: node.solve(DECAY, p=p).u, eager_fallback=False)(1.0)
    assert node.jit(lambda p: node.solve(DECAY, p=p)(0.5))(2.0) == pytest.approx(np.exp(-1), 1e-5)


@both_modes
def test_a_span_of_no_length(compile):
    still = DECAY.remake(tspan=(2.0, 2.0))
    sol = node.solve(still, compile=compile)
    assert (sol.t.tolist(), sol.u.tolist(), sol(2.0), sol.success) == ([2], [1], 1, True)
    assert node.solve(still, saveat=[2.0] * 5, compile=compile).u.tolist() == [1] * 5


@both_modes
def test_single_precision_keeps_time_in_double(compile, xp):
    problem = node.ODEProblem(
        lambda u, p, t: -np.float64(2) * (t - 1e6) * p * u,
        xp.ones(2, np.float32),
        (1e6, 1e6 + 1),
        np.ones(2),
    )
    sol = node.solve(problem, compile=compile)
    assert sol.u.dtype == sol.u_final.dtype == np.float32 and sol.t.dtype == np.float64
    assert_allclose(node.cpu(sol.u_final), np.exp(-1), rtol=1e-4)


@both_modes
def test_each_side_of_a_stop_sees_its_own_value(compile):
    def pulse(u, p, t):
        return -u + (100 if 5 <= t < 5.01 else 0)

    problem = node.ODEProblem(pulse, 0.0, (0, 6))
    sol = node.solve(problem, tstops=(5.01, 5, 5, 9, -1), compile=compile)
    assert sol.u_final == pytest.approx(0.3697249851, rel=1e-6)
    assert {5, 5.01} <= set(sol.t) and sol(5.0) == 0


@pytest.mark.parametrize("tspan", [(0.1, 0.7), (0.7, 0.1), (0.0, 1e-9)])
def test_f_is_never_called_outside_the_span(tspan):
    times = []

    def noted(u, p, t):
        times.append(t)
        return -1e-3 * u

    node.solve(node.ODEProblem(noted, 1.0, tspan), compile=False)
    assert (min(times), max(times)) == (min(tspan), max(tspan))


@both_modes
def test_code_written_for_scipy(compile):
    buffer = np.zeros(3)

    def rhs(u, p, t):
        du = np.zeros(3) if compile else buffer
        du[0], du[1] = u[1], -math.sin(u[0]) * p["k"][0]
        du[2] = sum(u[i] for i in range(p["n"])) if t < 1 else 0
        u[:], p["k"][0] = 0, 0
        return du

    u0, p = np.array([1.0, 0, 0]), {"k": np.array([2.0]), "n": 2, "name": "pendulum"}
    sol = node.solve(node.ODEProblem(rhs, u0, (0, 2), p), tstops=[1], compile=compile)

    def reference(t, u):
        return [u[1], -2 * np.sin(u[0]), (u[0] + u[1]) * (t < 1)]

    expected = solve_ivp(reference, (0, 2), [1, 0, 0], rtol=1e-11, atol=1e-12).y[:, -1]
    assert_allclose(sol.u_final, expected, atol=1e-5)
    assert u0.tolist() == [1, 0, 0] and p["k"] == 2


def test_a_changed_global_is_seen_without_compiling_again():
    rate = np.array(1.0)
    problem = node.ODEProblem(lambda u, p, t: -rate * u, 1.0, (0, 1))
    assert node.solve(problem).u_final == pytest.approx(np.exp(-1), rel=1e-6)
    programs = running.executable.cache_info().misses
    rate += 1
    sol = node.solve(problem.remake(tspan=(1, 3)), rtol=1e-9, atol=1e-11, maxiters=999)
    assert sol.u_final == pytest.approx(np.exp(-4), rel=1e-8)
    assert running.executable.cache_info().misses == programs


def test_tolerances_by_component():
    problem = DECAY.remake(u0=[1.0, 1e-9], p=np.array([0.1, 9.0]))
    exact = 1e-9 * np.exp(-9)
    with pytest.warns(UserWarning, match="atol"):
        assert abs(node.solve(problem, compile=False).u_final[1] / exact - 1) > 1e-2
    sol = node.solve(problem, atol=[1e-8, 1e-20], compile=False)
    assert sol.u_final[1] == pytest.approx(exact, rel=1e-4, abs=0)


def test_what_cannot_be_traced_solves_eagerly_with_one_warning(recwarn):
    problem = node.ODEProblem(lambda u, p, t: -special.j0(u), 1.0, (0, 1))
    with pytest.warns(node.EagerWarning, match="special.j0") as caught:
        first, second = node.solve(problem), node.solve(problem)
    assert len(caught) == 1 and not first.stats.compiled
    expected = solve_ivp(lambda t, u: -special.j0(u), (0, 1), [1.0], rtol=1e-10).y[0, -1]
    assert second.u_final == pytest.approx(expected, rel=1e-4)
    with pytest.raises(node.TraceError, match="j0"):
        node.solve(problem, compile=True)


def test_without_a_compiler(monkeypatch):
    def refuse(graph, values):
        raise NoCompiler("No C compiler was found.")

    monkeypatch.setattr("neuralode.compiler.modes.run", refuse)
    monkeypatch.setattr("neuralode.compiler.modes._warned", set())
    with pytest.warns(node.EagerWarning, match="No C compiler"):
        sol = node.solve(DECAY)
    assert not sol.stats.compiled and sol(1.0) == pytest.approx(np.exp(-1), rel=1e-6)
    assert node.grad(lambda p: node.solve(DECAY, p=p).u_final)(1.0) == pytest.approx(-np.exp(-1))
    with pytest.raises(NoCompiler):
        node.solve(DECAY, compile=True)


BLOW_UP = node.ODEProblem(square, 2.0, (0, 1), 1.0)


def test_a_failure_raises_or_gives_nan_from_there_on(xp):
    def solve(u0, throw=True):
        return node.solve(BLOW_UP, u0=u0, saveat=[0.9, 0.0, 0.25], throw=throw)

    for call in (solve, node.jit(solve)):
        with pytest.raises(node.SolverError, match="blow up") as caught:
            call(xp.array(2.0))
        error = caught.value
        assert error.retcode == "DtLessThanMin" and error.t == pytest.approx(0.5, abs=1e-5)
        for sol in (error.solution, solve(xp.array(2.0), throw=False)):
            assert_allclose(node.cpu(sol.u), [np.nan, 2, 4], rtol=1e-5)
            assert sol.valid.tolist() == [False, True, True]
            assert not sol.success and np.isnan(float(sol.u_final))
    assert pickle.loads(pickle.dumps(error)).retcode == "DtLessThanMin"


def test_retcode_under_jit():
    def codes(u0):
        sol = node.solve(BLOW_UP, u0=u0, throw=False)
        return sol.success, sol.retcode == "Success", sol.retcode != "DtLessThanMin"

    compiled = node.jit(codes)
    assert all(compiled(0.5)) and not any(compiled(2.0))


def test_a_stalled_explicit_solve_names_the_stiff_solver():
    with pytest.raises(node.SolverError, match=r"looks stiff: use Rodas5P") as caught:
        node.solve(DECAY, p=1e9, maxiters=1000)
    assert caught.value.retcode == "MaxIters"
    with pytest.raises(node.SolverError, match="raise maxiters") as caught:
        node.solve(DECAY, maxiters=3)
    assert "looks stiff" not in str(caught.value)


@both_modes
def test_nan_from_f_is_named(compile):
    with pytest.raises(node.SolverError, match="f returned NaN or infinity at the start"):
        node.solve(DECAY, p=np.nan, compile=compile)
    fixed = node.solve(BLOW_UP, node.Euler(), u0=1e100, dt=0.1, throw=False, compile=compile)
    assert fixed.retcode == "Unstable"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"u0": [1.0, np.nan]}, ValueError, "u0 holds NaN"),
        ({"u0": []}, ValueError, "u0 is empty"),
        ({"u0": "one"}, TypeError, "u0 must be a number"),
        ({"rtol": np.nan}, ValueError, "rtol must be finite"),
        ({"atol": -1.0}, ValueError, "atol must be finite and not negative"),
        ({"atol": [1e-3, 1e-3]}, ValueError, "atol must be a number"),
        ({"u0": np.float32(1), "rtol": 1e-9}, ValueError, "below the precision of float32"),
        ({"dt": 0.0}, ValueError, "dt must be finite and positive"),
        ({"dtmax": -1}, ValueError, "dtmax"),
        ({"maxiters": 0}, ValueError, "maxiters"),
        ({"saveat": [0.5, 1.1]}, ValueError, "1.1, which is outside the span"),
        ({"saveat": [np.nan]}, ValueError, "saveat holds nan"),
        ({"saveat": 0}, ValueError, "spacing"),
        ({"saveat": 1e-12}, ValueError, "wider spacing"),
        ({"adaptive": False}, ValueError, "needs dt"),
        ({"solver": node.RK4()}, ValueError, r"RK4\(\) takes fixed steps"),
        ({"solver": "RK45"}, TypeError, "DP5"),
        ({"sensealg": "interpolate"}, ValueError, '"interpolating"'),
        ({"compile": "yes"}, ValueError, "compile must be"),
        ({"events": [decay]}, TypeError, "Event"),
        ({"reltol": 1e-3}, TypeError, "Did you mean rtol"),
        ({"t_eval": [1]}, TypeError, "Did you mean saveat"),
        ({"max_step": 1}, TypeError, "Did you mean dtmax"),
        ({"args": 1}, TypeError, "Did you mean p"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        node.solve(DECAY, **options)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"f": lambda t, u: -u}, TypeError, "as in SciPy"),
        ({"f": lambda u, t: -u}, TypeError, r"f\(u, p, t\)"),
        ({"f": lambda u, p, t: None}, TypeError, "returned None"),
        ({"f": lambda u, p, t: [u, u]}, ValueError, r"returned shape \(2,\)"),
        ({"f": lambda u, p, t: 1j * u}, TypeError, "Make u0 complex"),
        ({"f": lambda u, p, t: p["k"]}, TypeError, "not subscriptable"),
        ({"tspan": (0, np.inf)}, ValueError, "tspan must be finite"),
        ({"tspan": np.linspace(0, 1, 5)}, ValueError, "saveat"),
        ({"tspan": 1.0}, ValueError, "pair"),
        ({"mass_matrix": np.eye(1)}, ValueError, "Rodas5P"),
        ({"y0": 1.0}, TypeError, "Did you mean u0"),
    ],
)
def test_bad_problems(changes, error, words):
    with pytest.raises(error, match=words):
        node.solve(DECAY.remake(**changes))


def test_an_eager_solve_under_jit_may_use_what_only_eager_code_can_know():
    def rows(end, mass):
        problem = node.ODEProblem(lambda u, p, t: -u, np.ones(1), (0, end), mass_matrix=mass)
        return node.solve(problem, node.Rodas5P(), saveat=0.5, compile=False).u[:, 0]

    with pytest.MonkeyPatch.context() as patch, pytest.warns(node.EagerWarning):
        patch.setattr("neuralode.compiler.modes._warned", set())
        found = node.jit(rows)(np.array(1.0), np.array([[2.0]]))
    np.testing.assert_allclose(found, np.exp([0, -0.25, -0.5]), rtol=1e-5)


def test_functions_that_differ_only_in_the_shape_of_a_hoisted_value_stay_apart():
    for rate in (np.array(0.5), np.array([0.5])):
        problem = node.ODEProblem(lambda u, p, t: (p / 7) * u, [1.0], (0, 1))
        end = node.jit(lambda p, problem=problem: node.solve(problem, p=p).u_final)
        assert end(rate) == pytest.approx(np.exp(0.5 / 7))
