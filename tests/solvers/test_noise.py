"""Stochastic equations, against closed forms that hold path by path."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import expm

import neuralode as node
from neuralode import EnsembleProblem, EulerMaruyama, Milstein, SDEProblem, StochasticHeun, solve
from neuralode.tracing.primitives.random import Key
from neuralode.tracing.tracer import lift
from support.backends import each_backend, run
from support.marks import long

RATES = np.array([0.5, 0.8])


def growth(u, p, t):
    return p[0] * u


def volatility(u, p, t):
    return p[1] * u


def geometric(u0=1.0, **options):
    return SDEProblem(growth, volatility, u0, (0.0, 1.0), RATES, **options)


def exact(t, w, calculus="ito", p=RATES):
    return np.exp((p[0] - (calculus == "ito") * p[1] ** 2 / 2) * t + p[1] * w)


def many(problem, count, xp=np):
    return EnsembleProblem(problem, u0=xp.asarray(np.repeat([problem.u0], count, axis=0)))


def order(steps, errors):
    return np.polyfit(np.log(steps), np.log(np.abs(errors)), 1)[0]


@each_backend("native", "emulator", "gpu")
def test_the_generator_gives_the_published_answers_of_threefry(backend):
    # From Random123's kat_vectors: the key, the counter, and the result.
    rows = np.array(
        [
            [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
            [0xFFFFFFFF] * 4 + [0x1CB996FC, 0xBB002BE7],
            [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
        ]
        * 7,
        np.uint32,
    ).view(np.int32)

    def words(x):
        return np.stack(Key(lift(x[0]), lift(x[1])).at(x[2], x[3]))

    assert np.array_equal(words(rows.T).known(), rows.T[4:])
    assert np.array_equal(np.squeeze(run(backend, words, [rows.T.copy()])), rows.T[4:])


def test_the_draws_are_independent_standard_normals():
    key = Key.of(lift(7))
    x, y = (key.normal(k, 100_001, np.dtype(float)).known() for k in (0, 1))
    assert stats.kstest(x, "norm").pvalue > 0.01
    halves = x[:50_000], x[50_001:]  # the cosine and the sine of one angle
    for a, b in (x, y), (x[1:], x[:-1]), halves, np.square(halves):
        assert stats.pearsonr(a, b).pvalue > 0.001
    assert key.normal(0, 100_001, np.dtype("f4")).known() == pytest.approx(x, abs=2e-4)


@pytest.mark.parametrize(
    ("solver", "calculus", "strong"),
    [
        (EulerMaruyama, "ito", 0.5),
        (Milstein, "ito", 1),
        (StochasticHeun, "stratonovich", 1),
        pytest.param(EulerMaruyama, "stratonovich", 0.5, marks=pytest.mark.long),
        pytest.param(Milstein, "stratonovich", 1, marks=pytest.mark.long),
        pytest.param(StochasticHeun, "ito", 1, marks=pytest.mark.long),
    ],
)
def test_strong_and_weak_orders(solver, calculus, strong, xp):
    steps, paths, means = 2.0 ** -np.arange(4, 8), [], []
    for dt in steps:
        problem = geometric(xp.ones(100_000), calculus=calculus)  # a path in each component
        sol = node.cpu(solve(problem, solver, dt=dt, seed=1, saveat=[1.0]))
        truth = exact(1.0, sol.W, calculus)
        paths.append(np.mean(abs(sol.u - truth)))
        means.append(np.mean(np.log(sol.u / truth)))
    assert order(steps, paths) == pytest.approx(strong, abs=0.1)
    assert 0.85 < order(steps, means) < 1.3


def test_heun_has_weak_order_two_with_additive_noise():
    """Each component is one path of an Ornstein-Uhlenbeck process."""
    problem = SDEProblem(lambda u, p, t: -2 * u, lambda u, p, t: 2.0, np.zeros(10**6), (0, 1))
    steps = [1 / 4, 1 / 8]
    ends = [solve(problem, StochasticHeun, dt=dt, seed=0, compile=False).u_final for dt in steps]
    assert order(steps, np.var(ends, axis=1) - (1 - np.exp(-4))) == pytest.approx(2.1, abs=0.35)


@pytest.mark.parametrize("solver", [EulerMaruyama, Milstein, StochasticHeun])
@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
def test_each_method_converts_the_calculus(solver, calculus):
    problem = geometric(np.ones(2000), calculus=calculus)
    sol = solve(problem, solver, dt=0.02, seed=2, saveat=[1.0], compile=False)
    assert np.mean(np.log(sol.u / exact(1.0, sol.W, calculus))) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    "sensealg", ["discrete", *long("forward", node.DiscreteAdjoint(checkpoints=5))]
)
def test_gradients_hold_path_by_path(sensealg, xp):
    times = np.array([1.0, 0.3337])

    def total(p, u0, seed):
        members = EnsembleProblem(geometric(), u0=u0)
        sol = solve(members, p=p, dt=2e-4, seed=seed, saveat=times, sensealg=sensealg)
        return np.sum(sol.u), sol.W

    gradient = node.jit(node.grad(total, argnums=(0, 1), has_aux=True))
    seen = []
    for seed in (5, 6):
        (of_p, of_u0), w = node.cpu(gradient(xp.asarray(RATES), xp.ones(9), seed))
        u = exact(times, w)
        assert of_u0 == pytest.approx(u.sum(axis=1), rel=1e-3)
        expected = np.sum(times * u), np.sum((w - RATES[1] * times) * u)
        assert of_p == pytest.approx(expected, rel=1e-3, abs=2e-3 * u.sum())
        seen += list(w[:, 0])
    assert len(set(seen)) == 18


@pytest.mark.long
def test_second_derivatives_hold_path_by_path():
    def end(p):
        return solve(geometric(), p=p, dt=1e-4, seed=4, saveat=[1.0])

    w = end(RATES).W[0]
    expected = node.hessian(lambda p: exact(1.0, w, p=p))(RATES)
    assert node.hessian(lambda p: end(p).u[0])(RATES) == pytest.approx(expected, rel=2e-3, abs=1e-3)


def test_a_seed_gives_one_path_however_it_is_solved(xp):
    def path(u0, seed=2**40 + 3, **options):
        return node.cpu(solve(geometric(u0), dt=0.1, seed=seed, saveat=0.1, **options).W)

    plain = path(np.ones(3), compile=False)
    assert path(xp.ones(3)) == pytest.approx(plain, abs=1e-12)
    assert path(xp.ones(3, "f4"), tstops=[0.25, 0.27, 0.3]) == pytest.approx(plain, abs=1e-5)
    watch = node.Event(lambda u, p, t: u[0] - 1.05)
    assert path(np.ones(3), events=watch, compile=False) == pytest.approx(plain, abs=1e-12)
    assert not np.any(path(np.ones(3), seed=3, compile=False)[1:] == plain[1:])
    assert np.any(path(np.ones(3), None, compile=False) != path(np.ones(3), None, compile=False))
    every = solve(geometric(np.ones(3)), dt=0.1, seed=2**40 + 3, compile=False)
    assert pytest.approx(plain, abs=1e-12) == every.W
    members = EnsembleProblem(geometric(np.ones(3)))
    both = solve(members, dt=0.1, seed=[3, 2**40 + 3], saveat=0.1, compile=False)
    assert both.W[1] == pytest.approx(plain, abs=1e-12)


def test_stops_within_a_step_keep_the_increments_independent():
    times = np.array([0.1, 0.25, 0.7, 1.0, 1.3])
    problem = SDEProblem(lambda u, p, t: 0 * u, lambda u, p, t: 1.0, np.zeros(40_000), (0, 1.3))
    sol = solve(problem, dt=1.0, seed=0, tstops=times, saveat=times, compile=False)
    assert sol.u == pytest.approx(sol.W)
    assert np.cov(sol.W) == pytest.approx(np.minimum.outer(times, times), abs=0.02)


def test_general_noise_has_the_covariance_of_its_matrix():
    drift, mixing = np.array([[-1.0, 0.5], [0.0, -2.0]]), np.array([[1, 0.5, 0], [0.3, 0, 0.8]])
    problem = SDEProblem(
        lambda u, p, t: drift @ u, lambda u, p, t: mixing, np.zeros(2), (0, 1), noise="general"
    )
    sol = solve(many(problem, 50_000), dt=0.01, seed=0, saveat=[1.0])
    block = expm(np.block([[-drift, mixing @ mixing.T], [np.zeros((2, 2)), drift.T]]))
    assert sol.W.shape == (50_000, 1, 3)
    assert np.cov(sol.u[:, 0].T) == pytest.approx(block[2:, 2:].T @ block[:2, 2:], abs=0.012)


@pytest.mark.parametrize("compile", [False, *long(True)])
def test_scalar_noise_may_couple_components_of_any_kind_of_state(compile):
    """Kubo's oscillator turns by the angle t + W."""
    options = {"dt": 0.004, "seed": 1, "saveat": [0.5], "compile": compile}
    kind = {"tspan": (0, 0.5), "noise": "scalar", "calculus": "stratonovich"}

    def turn(u, p, t):
        return {"x": -u["y"], "y": u["x"]}

    def column(u, p, t):
        return {name: x[None] for name, x in turn(u, p, t).items()}

    spin = solve(SDEProblem(*[lambda u, p, t: 1j * u] * 2, 1 + 0j, **kind), **options)
    assert spin.u == pytest.approx(np.exp(1j * (0.5 + spin.W)), abs=0.01)
    for g, noise in (turn, "scalar"), (column, "general"):
        tree = solve(
            SDEProblem(turn, g, {"x": 1.0, "y": 0.0}, **kind | {"noise": noise}), **options
        )
        assert tree.u["x"] + 1j * tree.u["y"] == pytest.approx(spin.u)


def test_doses_and_a_switch_in_time_have_their_derivatives():
    def end(p):
        problem = SDEProblem(
            lambda u, p, t: np.where(t < p[1], 1.0, 0.0) * u,
            lambda u, p, t: 0.3 * u,
            1.0,
            (0, 1),
            p,
        )
        dose = node.TimedEvent([0.7003], lambda u, p, t: p[0] * u)
        sol = solve(problem, dt=1e-3, seed=0, events=dose, saveat=[1.0])
        return sol.u[0], sol.W[0]

    (u, w), gradient = node.value_and_grad(end, has_aux=True)(np.array([2.0, 0.4005]))
    assert u == pytest.approx(2 * np.exp(0.4005 - 0.045 + 0.3 * w), rel=1e-3)
    assert gradient == pytest.approx([u / 2, u], rel=1e-6)


def test_an_event_finds_the_time_of_first_passage():
    problem = SDEProblem(lambda u, p, t: 2 + 0 * u, lambda u, p, t: 0.5, 0.0, (0, 10))
    events = [node.Event(lambda u, p, t: u - 1, terminal=True), node.Event(lambda u, p, t: u - 0.5)]
    sol = solve(many(problem, 1000), dt=2e-4, seed=0, events=events)
    assert sol.u_final == pytest.approx(1.0)
    assert stats.kstest(sol.t_final, stats.invgauss(0.125, scale=4).cdf).pvalue > 0.01


@pytest.mark.parametrize("solver", [EulerMaruyama, Milstein, StochasticHeun])
@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
def test_a_kink_in_g_has_its_share_of_the_derivative(solver, calculus):
    """By Stratonovich u = sign(x) (exp|x| - 1), where dx = dW. By Itô the mean stays put."""

    def mean(u0):
        terms = (lambda u, p, t: 0 * u), (lambda u, p, t: 1 + abs(u))
        problem = SDEProblem(*terms, u0 + np.zeros(5000), (0, 0.3), calculus=calculus)
        return np.mean(solve(problem, solver, dt=0.015, seed=0, compile=False).u_final)

    exact = (
        1
        if calculus == "ito"
        else stats.norm(np.log(1.2), 0.3**0.5).expect(lambda x: np.exp(abs(x)), lb=-9, ub=9) / 1.2
    )
    assert node.grad(mean)(0.2) == pytest.approx(exact, rel=0.04)


def test_a_solve_takes_up_the_path_where_another_ended():
    def path(*span):
        return solve(geometric().remake(tspan=span), dt=0.1, seed=0, compile=False)

    whole, later = path(-0.3, 0.7), pickle.loads(pickle.dumps(path(0.2, 0.7)))
    assert pytest.approx(whole.W[5:] - whole.W[5]) == later.W


def test_the_default_method_suits_the_noise():
    def coupled(calculus):
        return SDEProblem(
            growth, lambda u, p, t: u[::-1], [1.0, 2.0], (0, 1), RATES, calculus=calculus
        )

    def end(problem, solver=None):
        return list(solve(problem, solver, dt=0.25, seed=0, compile=False).u_final)

    assert end(geometric([1.0, 2.0])) == end(geometric([1.0, 2.0]), Milstein)
    assert end(coupled("ito")) == end(coupled("ito"), EulerMaruyama)
    assert end(coupled("stratonovich")) == end(coupled("stratonovich"), StochasticHeun)
    for calculus, solver, other in [
        ("ito", Milstein, "EulerMaruyama"),
        ("ito", StochasticHeun, "EulerMaruyama"),
        ("stratonovich", EulerMaruyama, "StochasticHeun"),
    ]:
        with pytest.raises(ValueError, match=f"cannot.*Use {other}"):
            end(coupled(calculus), solver)


@pytest.mark.parametrize("term", ["f", "g"])
def test_a_jump_in_the_state_is_solved_and_its_derivative_refused(term):
    def end(p):
        terms = {"f": lambda u, p, t: -u, "g": lambda u, p, t: 1.0}
        terms[term] = lambda u, p, t: np.where(u > p, -1.0, 2.0)
        problem = SDEProblem(**terms, u0=np.zeros(4), tspan=(0, 1), p=p)
        return np.sum(solve(problem, dt=0.1, seed=0, compile=False).u_final)

    assert np.isfinite(end(0.1))
    with pytest.raises(ValueError, match="crosses a threshold"):
        node.grad(end)(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda p: {"events": node.Event(lambda u, p, t: u - 2)}, "time of an Event"),
        (lambda p: {"events": node.TimedEvent([p[0]], lambda u, p, t: u)}, "time of a TimedEvent"),
        (lambda p: {"saveat": p}, "saveat have no derivatives"),
        (lambda p: {"sensealg": "backsolve"}, "Use DiscreteAdjoint"),
        (lambda p: {"solver": node.Tsit5()}, "would ignore the noise"),
        (lambda p: {"dt": None}, "needs dt"),
        (lambda p: {"seed": 0.5}, "seed must be an integer"),
        (lambda p: {"seed": [1, 2]}, "seed must be one integer"),
        (lambda p: {"problem": geometric().remake(tspan=(1, 0))}, "backward"),
        (lambda p: {"problem": geometric([1.0, 2.0], noise="general")}, "axis of noises"),
        (
            lambda p: {
                "problem": geometric(calculus="stratonovich").remake(g=lambda u, p, t: u > 1)
            },
            "integral is then not defined",
        ),
        (lambda p: {"problem": geometric(noise="additive")}, "noise must be one of"),
        (lambda p: {"problem": node.ODEProblem(growth, 1.0, (0, 1))}, "seed is for an SDEProblem"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    def end(p):
        usual = {"problem": geometric(), "p": p, "dt": 0.5, "seed": 0, "compile": False}
        return np.sum(solve(**usual | options(p)).u_final)

    with pytest.raises((TypeError, ValueError), match=message):
        node.grad(end)(RATES)


def test_compiled_code_needs_a_seed_and_may_draw_it_afresh():
    rng = np.random.default_rng(0)
    drawn = node.jit(lambda p: solve(geometric(), p=p, dt=0.1, seed=rng.integers(2**31)).u_final)
    expected = [
        solve(geometric(), dt=0.1, seed=seed, compile=False).u_final
        for seed in np.random.default_rng(0).integers(2**31, size=2)
    ]
    assert [drawn(RATES), drawn(RATES)] == pytest.approx(expected)
    options = SimpleNamespace(seed=1)  # a mention of .seed keeps draws from being traced

    def frozen(p):
        return solve(geometric(), p=p, dt=0.5, seed=options.seed + rng.integers(99)).u_final

    with pytest.warns(node.EagerWarning, match="another result"):
        node.jit(frozen)(RATES)
    with pytest.warns(node.EagerWarning, match="no seed"):
        node.jit(lambda p: solve(geometric(), p=p, dt=0.5, compile="auto").u_final)(RATES)


@each_backend("emulator", "gpu", "gpu-kernels")
def test_each_schedule_of_the_gpu_follows_the_same_paths(backend):
    def total(p):
        options = {"dt": 0.25, "seed": 9, "tstops": [0.6], "compile": compile}
        return np.sum(solve(many(geometric(np.ones(3)), 2), p=p, **options).u_final)

    compile = False
    expected = node.grad(total)(RATES)
    compile = True
    assert run(backend, node.grad(total), [RATES]) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("tstops", [[], [0.5]])
@pytest.mark.parametrize("has_begun", [np.greater, np.greater_equal])
def test_a_fitted_onset_of_noise_warns_even_at_the_end_of_a_step(has_begun, tstops):
    def end(onset):
        problem = node.SDEProblem(
            lambda u, p, t: -u, lambda u, p, t: np.where(has_begun(t, p), 1.0, 0), 1, (0, 1), onset
        )
        return node.solve(problem, dt=0.125, seed=0, tstops=tstops).u_final

    with pytest.warns(UserWarning, match="jumps at t = 0.5. If that time is being fitted"):
        node.grad(end)(0.5)
