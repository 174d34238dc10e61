"""Times that differ by rounding alone are one instant, and no others are."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.adjoints.base import Sensealg

both_modes = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
ALGORITHMS = {**Sensealg.by_name, "checkpoints": functools.partial(node.DiscreteAdjoint, 3)}
everywhere = pytest.mark.parametrize(
    ("name", "compile"), [*[(name, False) for name in ALGORITHMS], ("discrete", True)]
)

DOSES = [0.9, 1.8, 2.7, 3.6]
STILL = node.ODEProblem(lambda u, p, t: 0 * u, 0.0, (0, 3.6))
EPOCH = 1.7e12


def doses(times):
    return node.TimedEvent(times, lambda u, p, t: u + 1)


def dosed(times, tspan=STILL.tspan, **options):
    return node.solve(STILL.remake(tspan=tspan), events=doses(times), compile=False, **options)


@everywhere
def test_a_save_at_a_dose_sees_it_whatever_the_rounding(name, compile):
    def saved(sizes):
        event = node.TimedEvent(DOSES, lambda u, p, t, size: u + size, sizes)
        options = {"sensealg": ALGORITHMS[name](), "compile": compile}
        return node.solve(STILL.remake(tspan=(0, 4)), events=event, saveat=0.3, **options).u[3::3]

    values, pull = node.vjp(saved, np.ones(4))
    assert values.tolist() == [1, 2, 3, 4]
    assert_allclose(pull(np.ones(4))[0], [4, 3, 2, 1])


@pytest.mark.parametrize(
    ("times", "saveat"),
    [
        (DOSES, np.arange(1, 5) * 3 * 0.3),
        (DOSES, np.float32(DOSES)),
        (np.float32(DOSES), DOSES),
        (np.float32([0.1, 0.2, 0.3, 0.4]), [0.1, 0.2, 0.3, 0.4]),
        (np.nextafter(DOSES, 9), DOSES),
    ],
)
def test_other_roundings_of_saves_and_doses(times, saveat):
    span = (0, round(float(times[-1]), 3))
    assert dosed(times, span, saveat=saveat[::-1]).u.tolist() == [4, 3, 2, 1]
    assert dosed(times, span)(saveat).tolist() == [1, 2, 3, 4]


def test_saves_that_are_a_running_total_or_run_backward():
    sol = dosed([10, 100], (0, 100), saveat=np.cumsum(np.full(1000, 0.1)))
    assert sol.u[[98, 99, 998, 999]].tolist() == [0, 1, 1, 2]
    sol = dosed([2.7, 1.8, 0.9], (3.6, 0), saveat=0.3)
    assert sol.u.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3]


def test_a_save_that_is_meant_to_come_first_does():
    assert dosed([240], (0, 1e12), saveat=[240 - 1e-10]).u.tolist() == [0]
    assert dosed([0.9], saveat=[np.nextafter(0.9, 0), 0.9]).u.tolist() == [0, 1]

    def rows(u0):
        return dosed([0.9, 3.6], u0=u0).u

    assert node.vjp(rows, 0.0)[0].tolist() == rows(0.0).tolist()


def test_traced_times_of_each_member():
    times = np.array([[2.7, 0.9, 1.8], [1.8, np.nan, 4.0]])
    saveat = np.array([[9, 3, 6], [6, 5, np.nan]]) * 0.3
    sol = node.solve(node.EnsembleProblem(STILL, u0=[0.0, 0.0]), events=doses(times), saveat=saveat)
    assert_allclose(sol.u, [[3, 1, 2], [1, 0, np.nan]])


def test_firings_that_tie_by_rounding_keep_the_listed_order():
    def final(time, compile):
        double = node.TimedEvent([0.3], lambda u, p, t: 2 * u)
        return node.solve(STILL, events=[doses([time]), double], compile=compile).u_final

    assert final(3 * 0.1, False) == 2 and node.jit(lambda time: final(time, True))(3 * 0.1) == 2
    assert final(0.3 + 1e-9, False) == 1


@both_modes
def test_a_dose_past_the_end_of_a_late_span_does_not_fire(compile):
    problem = STILL.remake(tspan=(EPOCH, EPOCH + 4))
    event = doses(EPOCH + np.array([-1, 2, 4, 5]))
    sol = node.solve(problem, events=event, saveat=1.0, compile=compile)
    assert sol.u.tolist() == [0, 0, 1, 1, 2]
    with pytest.raises(ValueError, match="outside the span"):
        node.solve(problem, saveat=[EPOCH + 5], compile=compile)


@pytest.mark.parametrize(
    "tspan", [(0, EPOCH), (1.7e15, 1.7e15 + 4), np.float32([1e7, 1e7 + 4]), (4 - EPOCH, -EPOCH)]
)
def test_one_past_either_end_is_outside(tspan):
    outside = [float(min(tspan)) - 1, float(max(tspan)) + 1]
    assert dosed(outside, tspan).u_final == 0
    for time in outside:
        with pytest.raises(ValueError, match="outside the span"):
            dosed([], tspan, saveat=[time])


def test_rounding_at_the_end_of_a_late_span_is_forgiven():
    end = 1.7e9 + 0.9
    assert dosed([np.nextafter(end, np.inf)], (1.7e9, end), saveat=0.3).u.tolist() == [0, 0, 0, 1]
