"""The tape compiles the paths that f takes, and never replays a stale one."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import neuralode as node
from neuralode.tracing import paths

TAPE = {"sensealg": node.DiscreteAdjoint(autojacvec="tape"), "compile": True}


@pytest.fixture(autouse=True)
def unknown_paths():
    paths.paths_of.cache_clear()


def counting(u, p, t):
    level = 0
    while u > 0.45 * (level + 1):
        level += 1
    return p * (1 + level)


def indexing(u, p, t):
    return p * [1, 2, 3, 4][int(u / 0.45)]


def looking_up(u, p, t):
    if u < -1:
        raise ValueError("never")
    return p * {0: 1, 1: 2, 2: 3}[int(u / 0.45)]


def climbed(p):
    """The height of each of those at t = 1, and its derivative."""
    times = 0.45 * np.cumsum([0, 1, 1 / 2, 1 / 3])
    level = np.searchsorted(times, p) - 1
    return 0.45 * level + (p - times[level]) * (1 + level), 1 + level


def final(p, f=counting, **options):
    return node.solve(node.ODEProblem(f, 0.0, (0, 1), p), **TAPE | options).u_final


@pytest.mark.parametrize("f", [indexing, looking_up])
def test_python_integers(f):
    assert node.value_and_grad(final)(0.5, f) == pytest.approx(climbed(0.5))


def test_a_compiled_program_learns_the_paths_that_new_values_take(xp):
    both = node.jit(node.value_and_grad(final), eager_fallback=False)
    for p in (0.3, 0.6, 0.2):
        assert node.cpu(both(xp.asarray(p))) == pytest.approx(climbed(p))


def test_members_may_take_different_paths_in_other_processes():
    p = np.array([0.3, 0.6, 0.5])
    ensemble = node.EnsembleProblem(node.ODEProblem(counting, 0.0, (0, 1)), p=p)
    with ProcessPoolExecutor(1) as executor:
        sol = node.solve(ensemble, executor=executor, **TAPE)
    assert sol.stats.compiled and sol.u_final == pytest.approx(climbed(p)[0])


def test_an_iteration_to_a_tolerance():
    def f(u, p, t):
        root = 1.0
        while True:  # for ever, if it were ever called with u below zero
            if abs(root * root - p * u) < 1e-9:
                return root
            root = (root + p * u / root) / 2

    def height(p):  # (1 + √p / 2)²
        return node.solve(node.ODEProblem(f, 1.0, (0, 1), p), **TAPE).u_final

    assert node.jit(node.value_and_grad(height))(4.0) == pytest.approx((4, 0.5), rel=1e-5)


def test_a_branch_that_is_taken_raises_its_own_error():
    with pytest.raises(KeyError, match="3"):
        final(2.0, looking_up)


def test_past_the_limit_it_records_at_every_evaluation(monkeypatch):
    monkeypatch.setattr(paths, "MOST_PATHS", 1)
    with pytest.warns(node.EagerWarning, match="more than 1 paths"):
        assert final(0.7, compile="auto") == pytest.approx(climbed(0.7)[0], rel=1e-4)


@pytest.mark.filterwarnings("ignore::neuralode.EagerWarning")
@pytest.mark.parametrize("autojacvec", ["tape", None])
def test_a_schedule_with_too_many_paths_keeps_its_pulse(autojacvec, monkeypatch):
    monkeypatch.setattr(paths, "MOST_PATHS", 2)
    options = {"sensealg": node.DiscreteAdjoint(autojacvec=autojacvec), "compile": "auto"}
    for table in ([0.0] * 70 + [5.0] + [0.0] * 30, 5.0 * (np.arange(101) == 70)):
        found = node.value_and_grad(final)(
            1.0, lambda u, p, t, x=table: p * x[int(100 * t)], **options
        )
        assert found == pytest.approx((0.05, 0.05))


@pytest.mark.filterwarnings("ignore::neuralode.EagerWarning")
@pytest.mark.parametrize("autojacvec", [node.TapeVJP(compile=False), None])
def test_an_eager_loop_has_its_switches_too(autojacvec):
    options = {"sensealg": node.DiscreteAdjoint(autojacvec=autojacvec), "compile": "auto"}
    assert node.value_and_grad(final)(0.7, **options) == pytest.approx(climbed(0.7))
    assert not node.solve(node.ODEProblem(counting, 0.0, (0, 1), 0.7), **options).stats.compiled
