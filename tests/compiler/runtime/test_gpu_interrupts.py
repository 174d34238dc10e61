"""Ctrl-C and limits on work stop each kind of GPU team, and leave the process usable."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import neuralode as node
from neuralode import work
from neuralode.compiler.graph.passes import prepare
from neuralode.compiler.runtime import driver, running
from neuralode.tracing import devices
from support.backends import Emulated, compile_with_nvrtc, cuda_source, traced
from support.emulating import EmulatedKernels, as_kernels
from support.processes import signalled

ENDLESS = 1e10
OPTIONS = {"rtol": 1e-9, "atol": 1e-9, "maxiters": 2**31 - 1}


def spin(u, p, t):
    return p * np.stack([-u[1], u[0]])


def system(width):
    def cosine(speed):
        problem = node.ODEProblem(spin, np.outer([1.0, 0], np.ones(width)), (0.0, 1.0), speed)
        return np.mean(node.solve(problem, saveat=[1.0], **OPTIONS).u_final[0])

    return cosine


def ensemble(members, width):
    """Only the last member is slow, so its neighbours in the warp and the grid wait for it."""

    def cosine(speed):
        speeds = np.concatenate([np.ones(members - 1), np.reshape(speed, 1)])
        one = node.ODEProblem(spin, np.outer([1.0, 0], np.ones(width)), (0.0, 1.0), 1.0)
        solution = node.solve(node.EnsembleProblem(one, p=speeds), saveat=[1.0], **OPTIONS)
        return np.mean(solution.u_final[-1, 0])

    return cosine


# Each program, and the call by which its solver's loop asks whether to stop.
TEAMS = {
    "block": (system(10), "is_spent_in_block("),
    "grid": (system(4200), "is_spent_in_grid("),
    "thread": (ensemble(5, 1), "is_spent("),
    "group": (ensemble(5, 10), "is_spent_in_group("),
    "member block": (ensemble(3, 100), "is_spent_in_block("),
}


@pytest.mark.parametrize("team", TEAMS)
def test_a_limit_stops_the_emulated_kernel(team):
    cosine, asks = TEAMS[team]
    values, graph, captured, _ = traced(cosine, [np.float64(ENDLESS)])
    source = cuda_source(graph)
    assert f"&& {asks}" in source
    built, log = compile_with_nvrtc(source)
    assert built, log
    program = Emulated(graph)
    with pytest.raises(work.OverLimit):
        work.measured(lambda: program([*captured, *values]), 10**5)
    assert program([*captured, np.float64(0.25)])[0] == pytest.approx(np.cos(0.25))


@pytest.mark.parametrize("team", ["block", "group"])
def test_a_limit_stops_emulated_kernels(team):
    values, graph, captured, _ = traced(TEAMS[team][0], [np.float64(ENDLESS)])
    program = EmulatedKernels(prepare(graph))
    with pytest.raises(work.OverLimit):
        work.measured(lambda: program([*captured, *values]), 10**6)


def on_gpu(f):
    compiled = node.jit(f, eager_fallback=False)
    return lambda speed: float(compiled(devices.cupy().asarray(speed)))


@pytest.fixture(params=["one kernel", "graph", "host"])
def launching(request):
    since = 10**9 if request.param == "host" else driver.CONDITIONALS_SINCE
    with (
        nullcontext() if request.param == "one kernel" else as_kernels(),
        mock.patch.object(driver, "CONDITIONALS_SINCE", since),
    ):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("team", TEAMS)
def test_ctrl_c_stops_an_endless_call_and_the_next_gives_the_same_bits(team, gradient, launching):
    call = on_gpu(node.grad(TEAMS[team][0]) if gradient else TEAMS[team][0])
    assert (before := call(2.0)) == pytest.approx(-np.sin(2) if gradient else np.cos(2), rel=1e-6)
    with pytest.raises(KeyboardInterrupt), signalled():
        call(ENDLESS)
    assert call(2.0) == before


@pytest.mark.gpu
@pytest.mark.parametrize("team", ["block", "grid", "group"])
def test_work_is_the_same_on_a_first_call_and_the_limit_is_exact(team, launching):
    running.executable.cache_clear()
    call = on_gpu(node.grad(TEAMS[team][0]))
    result, spent = work.measured(lambda: call(60.0))  # more steps than a new stack holds
    assert spent > 0
    assert work.measured(lambda: call(60.0), spent) == (result, spent)
    with pytest.raises(work.OverLimit):
        work.measured(lambda: call(60.0), spent - 1)
    with pytest.raises(work.OverLimit):
        work.measured(lambda: call(ENDLESS), spent)


@pytest.mark.gpu
def test_ctrl_c_spares_a_solve_on_another_thread_and_stream():
    call = on_gpu(system(1))

    def apart(speed):
        with devices.cupy().cuda.Stream(non_blocking=True):
            return call(speed)

    expected = call(3e3)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(apart, 3e3)
        with pytest.raises(KeyboardInterrupt), signalled():
            apart(ENDLESS)
        assert other.result() == expected
