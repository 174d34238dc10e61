"""Derivatives in times, where a fast mode or an algebraic equation multiplies the state's error.

The fast unknown follows the square of the slow one: u = exp(-2 t), and c = k / (k - 4) exp(-4 t).
"""

import warnings

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import neuralode as node

CHECKPOINTS = node.DiscreteAdjoint(checkpoints=3)
PLACES = np.linspace(0.1, 0.9, 9)


def smooth(u, k, t):
    return [-2 * u[0], k * (u[0] ** 2 - u[1]), 0.0]


def solve(f, k, end=1.0, dtype=np.float64, **options):
    u0 = np.stack([1 + 0 * k, k / (k - 4), 0 * k]).astype(dtype)
    return node.solve(node.ODEProblem(f, u0, (0.0, end), k), **options)


def level_at(t, k):
    return k / (k - 4) * np.exp(-4 * t)


def time_of(level, k):
    return np.log(k / (k - 4) / level) / 4


def terminal(level, k, **options):
    event = node.Event(lambda u, k, t: u[1] - level, terminal=True)
    return solve(smooth, k, events=[event], **options).t_final


def marked(level, k, **options):
    event = node.Event(lambda u, k, t: u[1] - level, lambda u, k, t: [u[0], u[1], u[2] + t])
    return solve(smooth, k, events=[event], **options).u_final[2]


def switched(level, k, **options):
    def f(u, k, t):
        return [-(2.0 if u[1] > level else 1.0) * u[0], *smooth(u, k, t)[1:]]

    return solve(f, k, **options).u_final[0]


def frozen(time, k, **options):
    return solve(lambda u, k, t: smooth(u, k * (t < time), t), k, **options).u_final[1]


def sampled(time, k, **options):
    event = node.TimedEvent([time], lambda u, k, t: [u[0], u[1], u[1]])
    return solve(smooth, k, events=[event], **options).u_final[2]


def saved(time, k, **options):
    return solve(smooth, k, saveat=[time], **options).u[0, 1]


def ended(time, k, **options):
    return solve(smooth, k, time, **options).u_final[1]


EXACT = dict.fromkeys([frozen, sampled, saved, ended], level_at)
EXACT |= {terminal: time_of, marked: time_of, switched: lambda x, k: np.exp(-1 - time_of(x, k))}


@pytest.mark.parametrize(
    ("case", "solver", "sensealg"),
    [
        *[(case, node.Rodas5P(), "discrete") for case in EXACT],
        (marked, node.BDF(), CHECKPOINTS),
        (sampled, node.Rodas5P(), CHECKPOINTS),
        (switched, node.Auto(), "discrete"),
        (terminal, node.Rodas5P(), "gauss"),
        (switched, node.Rodas5P(), "forward"),
        (ended, node.BDF(), "discrete"),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_time_that_a_fast_unknown_sees(case, solver, sensealg, xp):
    both = node.jit(node.value_and_grad(lambda x, k: case(x, k, solver=solver, sensealg=sensealg)))
    for k in (1e2, 1e5, 1e8):
        found = [node.cpu(both(xp.asarray(x), k)) for x in PLACES]
        exact = EXACT[case](PLACES + 1e-20j, k)
        np.testing.assert_allclose(found, np.c_[exact.real, 1e20 * exact.imag], rtol=1e-3)


HALFWAY = {"tstops": [0.5]}, {"events": [node.Event(lambda u, k, t: t - 0.5)]}


@pytest.mark.parametrize(
    ("case", "solver", "restart"),
    [
        (ended, node.Rosenbrock23(), HALFWAY[0]),
        (ended, node.Rodas5P(), HALFWAY[1]),
        (saved, node.BDF(), HALFWAY[0]),
        (sampled, node.Rosenbrock23(), HALFWAY[0]),
        (frozen, node.Auto(), HALFWAY[0]),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)[:12]),
)
def test_a_time_just_after_a_restart(case, solver, restart, xp):
    slope = node.jit(node.grad(lambda x, k: case(x, k, solver=solver, **restart)))
    times = 0.5 + np.logspace(-1, -12, 12)
    found = [node.cpu(slope(xp.asarray(x), 1e8)) for x in times]
    rtol = 1e-4 if solver.one_step else 1e-3  # BDF restarts at the first order
    np.testing.assert_allclose(found, -4 * level_at(times, 1e8), rtol=rtol)


def copied_at(time):
    return node.Event(lambda u, k, t: t - time, lambda u, k, t: [u[0], u[1], u[1]])


def after_a_firing(time, k, **options):
    return solve(smooth, k, events=[*HALFWAY[1]["events"], copied_at(time)], **options).u_final[2]


def after_a_stop(time, k, **options):
    return solve(smooth, k, events=[copied_at(time)], **HALFWAY[0], **options).u_final[2]


def after_a_switch(time, k, **options):
    def f(u, k, t):
        return [*smooth(u, k * (u[0] > np.exp(-2 * time)), t)[:2], 1.0 * (u[0] > np.exp(-1))]

    return solve(f, k, **options).u_final[1]


def after_a_timer(time, k, **options):
    wound = node.TimedEvent([0.5], lambda u, k, t: [u[0], u[1], 0.5 - time])
    rings = node.Event(lambda u, k, t: u[2], terminal=True, direction=1)

    def f(u, k, t):
        return [*smooth(u, k, t)[:2], 1.0]

    return solve(f, k, events=[wound, rings], **options).u_final[1]


def saved_after_a_firing(time, k, **options):
    return saved(time, k, **HALFWAY[1], **options)


@pytest.mark.parametrize(
    ("case", "solver", "sensealg"),
    [
        (after_a_firing, node.Rodas5P(), CHECKPOINTS),
        (after_a_firing, node.Rosenbrock23(), "forward"),
        (after_a_stop, node.BDF(), "discrete"),
        (after_a_switch, node.Rodas5P(), "discrete"),
        (after_a_timer, node.BDF(), "discrete"),
        (saved_after_a_firing, node.BDF(), "discrete"),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_root_just_beside_a_restart(case, solver, sensealg, xp):
    slope = node.jit(node.grad(lambda x, k: case(x, k, solver=solver, sensealg=sensealg)))
    times = 0.5 + np.logspace(-1, -10, 10)
    found = [node.cpu(slope(xp.asarray(x), 1e8)) for x in times]
    np.testing.assert_allclose(found, -4 * level_at(times, 1e8), rtol=2e-3)


def test_a_save_among_steps_far_shorter_than_the_tolerance_asks():
    def level(time):
        return saved(time, 1e8, end=0.1, solver=node.Rosenbrock23(), dtmax=1e-5)

    slope, times = node.jit(node.grad(level)), 0.1 * PLACES + 3e-6
    np.testing.assert_allclose([slope(x) for x in times], -4 * level_at(times, 1e8), rtol=1e-4)


@pytest.mark.parametrize("case", [ended, saved])
def test_a_time_at_the_edge_of_an_explicit_methods_stability(case, xp):
    slope = node.jit(node.grad(lambda x: case(x, 1e5, solver=node.Tsit5())))
    found = [node.cpu(slope(xp.asarray(x))) for x in PLACES[:3]]
    np.testing.assert_allclose(found, -4 * level_at(PLACES[:3], 1e5), rtol=1e-3)


def following(u, k, t):
    """It relaxes to 2 + sin(t)."""
    return np.cos(t) - k * (u - np.sin(t) - 2)


def test_an_end_in_the_tail_of_a_dose_while_auto_is_explicit():
    def final(end):
        dose = node.TimedEvent([1.0], lambda u, k, t: u + 1)
        problem = node.ODEProblem(following, 2.0, (0, end), 1e6)
        return node.solve(problem, node.Auto(), events=[dose]).u_final

    slope, ends = node.jit(node.grad(final)), 1 + 1e-6 * np.array([25, 30, 40, 60])
    np.testing.assert_allclose([slope(x) for x in ends], np.cos(ends), rtol=1e-2)


@pytest.mark.parametrize("solver", [node.Rodas5P(), node.Auto()], ids=repr)
def test_a_short_stiff_step_does_not_make_the_adjoint_crawl(solver):
    def final(time, k):
        dose = node.TimedEvent([time], lambda u, k, t: 0.5 * u)
        problem = node.ODEProblem(following, 2.0, (0, 3), k)
        options = {"events": [dose], "maxiters": 600, "sensealg": "discrete"}
        return node.solve(problem, solver, **options).u_final

    both = node.jit(node.value_and_grad(final))
    found = [both(x, k) for x in np.linspace(0.3, 2.7, 40) for k in (1e7, 1e9)]
    np.testing.assert_allclose(found, [[2 + np.sin(3), 0]] * 80, atol=1e-5)


def test_auto_stays_stiff_while_the_probe_settles_at_a_kink(xp):
    def f(u, k, t):
        gap = np.sin(2 * t) - u
        return k * (np.maximum(gap, 0) - 0.2 * np.maximum(-gap, 0))

    def final(k):
        problem = node.ODEProblem(f, 0.0, (0, 4.1), k)
        return node.solve(problem, node.Auto(), maxiters=15_000, sensealg="discrete").u_final

    # As the sine falls, u lags it by 1 / (0.2 k).
    slope = node.cpu(node.jit(node.grad(final))(xp.asarray(1e5)))
    assert slope == pytest.approx(2 * np.cos(8.2) / (0.2 * 1e10), rel=1e-3)


def warmed(u, k, t):
    return k * (20 + np.sin(t) - u)


def warmed_at(t, k):
    return 20 + k * (k * np.sin(t) - np.cos(t) + np.exp(-k * t)) / (k**2 + 1)


def read_at(time, k, **options):
    return node.solve(node.ODEProblem(warmed, 20.0, (0, 5), k), saveat=[time], **options).u[0]


def copied(time, k, **options):
    problem = node.ODEProblem(lambda u, k, t: [warmed(u[0], k, t), 0.0], [20.0, 0.0], (0, 5), k)
    event = node.Event(lambda u, k, t: t - time, lambda u, k, t: [u[0], u[0]])
    return node.solve(problem, events=[event], **options).u_final[1]


@pytest.mark.parametrize(
    ("case", "sensealg"), [(read_at, "discrete"), (copied, "discrete"), (copied, "forward")]
)
def test_a_time_at_rates_that_an_explicit_method_still_resolves(case, sensealg, xp):
    slope, times = node.jit(node.grad(lambda x, k: case(x, k, sensealg=sensealg))), 5 * PLACES
    for k in (100.0, 500.0):
        found = [node.cpu(slope(xp.asarray(x), k)) for x in times]
        np.testing.assert_allclose(found, 1e20 * warmed_at(times + 1e-20j, k).imag, atol=5e-4)


@pytest.mark.parametrize("solver", [node.Rodas5P(), node.BDF(), node.Rosenbrock23()], ids=repr)
def test_a_save_beside_a_kink_that_a_fast_unknown_follows(solver, xp):
    def level(time):
        problem = node.ODEProblem(
            lambda u, k, t: [1.0, k * (abs(u[0] - 1) - u[1])], [0.0, 1 + 1e-5], (0, 2), 1e5
        )
        return node.solve(problem, solver, saveat=[time]).u[0, 1]

    slope, gaps = node.jit(node.grad(level)), np.r_[-np.logspace(-4, -10, 7), 0, 1e-10, 1e-6, 1e-5]
    found = [node.cpu(slope(xp.asarray(1 + x))) for x in gaps]
    np.testing.assert_allclose(found, 1 - 2 * np.exp(-1e5 * np.maximum(gaps, 0)), atol=1e-2)


def test_a_save_in_a_first_transient_that_is_small_beside_the_state():
    problem = node.ODEProblem(lambda u, k, t: k * (np.sin(t) - u), 0.0, (0, 5), 1e5)
    slopes = node.grad(lambda t: node.solve(problem, node.Rodas5P(), saveat=t).u.sum())
    times = np.array([0, 1e-8, 1e-5, 1])
    np.testing.assert_allclose(slopes(times), np.cos(times) - np.exp(-1e5 * times), atol=2e-4)


def test_an_end_just_beyond_a_whole_step():
    slope = node.jit(node.grad(lambda x: ended(x, 1e8, solver=node.Rosenbrock23())))
    times = np.linspace(0.1, 0.9, 81)
    np.testing.assert_allclose([slope(x) for x in times], -4 * level_at(times, 1e8), rtol=1e-4)


def test_each_member_has_its_own_defect():
    def total(levels):
        return np.sum(node.vmap(lambda x: marked(x, 1e8, solver=node.Rodas5P()))(levels))

    np.testing.assert_allclose(node.jit(node.grad(total))(PLACES), -0.25 / PLACES, rtol=1e-3)


def test_a_mass_matrix_scales_the_defect():
    def f(u, k, t):
        return [-2e3 * u[0], 1e-3 * k * (u[0] ** 2 - u[1]), u[2] - 2 * u[1]]

    def algebraic(time):
        problem = node.ODEProblem(f, [1.0, 1, 2], (0, 1), 1e8, mass_matrix=np.diag([1e3, 1e-3, 0]))
        return node.solve(problem, node.Rodas5P(), saveat=time).u[:, 2].sum()

    np.testing.assert_allclose(node.grad(algebraic)(PLACES), -8 * np.exp(-4 * PLACES), rtol=1e-3)


@pytest.mark.parametrize("solver", [node.Rodas5P(), node.BDF()], ids=repr)
def test_a_switch_on_an_algebraic_unknown_is_crossed_once(solver):
    def f(u, level, t):
        return [-(2.0 if u[1] > level else 1.0) * u[0], u[1] ** 2 - u[0]]

    dae = node.ODEProblem(f, [1.0, 1.0], (0, 3), mass_matrix=np.diag([1.0, 0]))
    slope = node.jit(node.grad(lambda level: node.solve(dae, solver, p=level).u_final[0]))
    np.testing.assert_allclose([slope(x) for x in PLACES], np.exp(-3), rtol=1e-4)


def binding(u, k, t):
    bound = k * (u[0] * (3 - u[1]) - 0.7 * u[1])
    return [-0.6 * u[0] - bound, bound]


@pytest.mark.parametrize("as_a_dose", [True, False])
def test_the_adjoint_of_bdf_moves_a_fast_transient(as_a_dose):
    k, at_rest, dosed = 1e8, [2.8, 2.4], np.array([2.0, 0.0])

    def ours(time):
        dose = node.TimedEvent([time], lambda u, k, t: u + dosed)
        start, u0, events = (0.0, at_rest, [dose]) if as_a_dose else (time, at_rest + dosed, [])
        problem = node.ODEProblem(binding, u0, (start, 6.0), k)
        return node.solve(problem, node.BDF(), events=events).u_final[0]

    def after(u, time):
        options = {"method": "Radau", "rtol": 1e-9, "atol": 1e-11}
        return solve_ivp(lambda t, u: binding(u, k, t), (0, time), u, **options).y[:, -1]

    ahead, behind = (
        after((after(at_rest, t) if as_a_dose else at_rest) + dosed, 6 - t)[0] for t in (2.31, 2.29)
    )
    assert node.grad(ours)(2.3) == pytest.approx((ahead - behind) / 0.02, rel=1e-4)


@pytest.mark.parametrize("solver", [node.Rodas5P(), node.Tsit5()], ids=repr)
def test_a_second_derivative_in_a_time_is_right_or_warns(solver):
    curvature = node.jit(node.hessian(lambda x, k: saved(x, k, solver=solver)))
    with warnings.catch_warnings(action="error"):
        assert curvature(0.4, 100.0) == pytest.approx(16 * level_at(0.4, 100.0), rel=1e-3)
    with pytest.warns(UserWarning, match="A second derivative in a time"):
        curvature(0.4, 1e5)


def test_a_second_derivative_warns_where_explicit_steps_can_be_tightened_no_further():
    with pytest.warns(UserWarning, match="A second derivative in a time"):
        node.hessian(lambda x: read_at(x, 1e5, rtol=1e-9))(2.2)


def test_a_long_oscillation_is_not_taken_for_stiff():
    def position(end):
        problem = node.ODEProblem(lambda u, p, t: [u[1], -u[0]], [1.0, 0.0], (0, end))
        return node.solve(problem, rtol=1e-4).u_final[0]

    with warnings.catch_warnings(action="error"):
        assert node.hessian(position)(60.0) == pytest.approx(-np.cos(60), rel=1e-2)


def test_a_derivative_in_a_time_in_single_precision_is_right_or_warns():
    slope = node.jit(node.grad(lambda x, k: terminal(x, k, solver=node.BDF(), dtype=np.float32)))
    with warnings.catch_warnings(action="error"):
        assert slope(0.4, 1e4) == pytest.approx(-0.25 / 0.4, rel=1e-2)
    with pytest.warns(UserWarning, match="Make u0 float64"):
        slope(0.4, 1e6)


@pytest.mark.parametrize("adaptive", [True, False])
def test_a_time_after_many_explicit_steps_in_single_precision_is_right_or_warns(adaptive):
    steps = {"dtmax": 1e-6} if adaptive else {"dt": 1e-6, "adaptive": False}
    options = {"dtype": np.float32, "maxiters": 10**7, **steps}
    slope = node.jit(node.grad(lambda x, k: saved(x, k, end=0.5, **options)))
    with warnings.catch_warnings(action="error"):
        assert slope(0.4, 1e4) == pytest.approx(-4 * level_at(0.4, 1e4), rel=1e-2)
    with pytest.warns(UserWarning, match="A derivative in a time.*Make u0 float64"):
        slope(0.4, 1e6)
