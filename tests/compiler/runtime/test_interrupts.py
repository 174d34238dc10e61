"""Ctrl-C, other signals and limits on work stop compiled code, and leave the process usable.

An endless call that was not stopped would take many minutes, and then fail at `maxiters`.
"""

import os
import select
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuralode as node
from neuralode import work
from neuralode.compiler.runtime import running, system, toolchain
from support.processes import output_of, python, signalled

ENDLESS = 1e10
STEPS = {"rtol": 1e-9, "atol": 1e-9, "maxiters": 2**31 - 1}


def spin(u, p, t):
    return p * np.stack([-u[1], u[0]])


def plain(speed, start=(1.0, 0.0), **options):
    problem = node.ODEProblem(spin, np.array(start), (0.0, 1.0), speed)
    return np.mean(node.solve(problem, saveat=[1.0], **STEPS, **options).u_final[0])


def ensemble(speed):
    """Only the last member is slow, so the caller runs out of tasks and waits."""
    speeds = np.concatenate([np.ones(39), np.reshape(speed, 1)])
    members = node.EnsembleProblem(node.ODEProblem(spin, [1.0, 0], (0.0, 1.0), 1.0), p=speeds)
    return node.solve(members, saveat=[1.0], **STEPS).u_final[-1, 0]


def grid(speed):
    return plain(speed, np.outer([1.0, 0.0], np.ones(30_000)))


CALLS = {
    "solve": (plain, np.cos(2.0)),
    "gradient": (node.grad(plain), -np.sin(2.0)),
    "jit": (node.jit(node.grad(lambda x: plain(x) ** 2)), -np.sin(4.0)),
    "ensemble": (ensemble, np.cos(2.0)),
    "grid": (grid, np.cos(2.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_an_endless_call_and_the_next_gives_the_same_bits(name):
    call, expected = CALLS[name]
    assert (before := call(2.0)) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(KeyboardInterrupt), signalled():
        call(ENDLESS)
    assert call(2.0) == before


def test_one_huge_operation_is_stopped_between_its_tasks():
    x = np.linspace(0, 1, 10_000)
    total = node.jit(lambda x: np.sum(np.sin(np.exp(x[:, None] - x)), axis=1))
    before = work.tally().done
    with pytest.raises(work.OverLimit):
        work.measured(lambda: total(x), 10**6)
    assert 10**6 < work.tally().done - before <= 2**27 * system.thread_count()


def test_a_users_handler_runs_during_the_solve_and_decides():
    seen = []

    def handler(*_):
        seen.append(ensemble(2.0))  # it may even use the program and threads that it interrupted
        if len(seen) == 3:
            raise TimeoutError

    expected = ensemble(2.0)
    with pytest.raises(TimeoutError), signalled(handler, signal.SIGUSR1, times=1000):
        ensemble(ENDLESS)
    assert seen == [expected] * 3


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "noted"])
def test_a_solve_goes_on_if_the_handler_raises_nothing(handler):
    plain(2.0)
    with signalled(handler, times=1000):
        assert plain(2e5) == pytest.approx(np.cos(2e5), abs=1e-2)


def test_ctrl_c_spares_a_solve_in_another_thread():
    expected = ensemble(1e5)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ensemble, 1e5)
        with pytest.raises(KeyboardInterrupt), signalled():
            ensemble(ENDLESS)
        assert other.result() == expected


def test_ctrl_c_stops_the_work_that_we_gave_to_an_executors_threads():
    def fit(speed):
        return node.least_squares(lambda p: plain(p) - 0.5, speed, maxiters=0)

    with ThreadPoolExecutor(2) as pool:
        node.restarts(fit, [2.0], executor=pool)
        with pytest.raises(KeyboardInterrupt), signalled():
            node.restarts(fit, [ENDLESS] * 3, executor=pool)
        (again,) = node.restarts(fit, [2.0], executor=pool)
    assert again.minimum == pytest.approx((np.cos(2) - 0.5) ** 2)


@pytest.mark.parametrize("parts", [1, 3])
def test_ctrl_c_ends_the_compiler_and_its_children(parts, tmp_path):
    os.mkfifo(alive := tmp_path / "alive")
    watcher = os.open(alive, os.O_RDONLY | os.O_NONBLOCK)
    interrupt = f"sleep 0.3; kill -INT {os.getpid()}"
    script = f"exec 3> {shlex.quote(str(alive))}; sleep 120 & {interrupt}; wait"
    script = f'case "$*" in *part{parts - 1}.c*) {script};; *) sleep 120;; esac'
    slow = toolchain.find()._replace(command=("sh", "-c", script, "cc"))
    with signalled(times=0), pytest.raises(KeyboardInterrupt):
        toolchain.build([""] * parts, slow)
    assert select.select([watcher], [], [], 60)[
        0
    ]  # it closes once every process that holds it has ended
    os.close(watcher)


def test_a_terminals_ctrl_c_spares_the_compiler_if_the_handler_raises_nothing(tmp_path):
    script = f'kill -INT -${{GROUP:?}}; exec {shlex.join(toolchain.find().command)} "$@"'
    code = """
        import os, signal, neuralode as node
        os.setpgid(0, 0)
        os.environ["GROUP"] = str(os.getpid())  # not $PPID, which is 1 for an orphan: all processes
        signal.signal(signal.SIGINT, lambda *_: None)
        print(node.jit(lambda x: x * x + 1, eager_fallback=False)(3.0))
    """
    compiler = shlex.join(["sh", "-c", script, "cc"])
    process = python(code, NEURALODE_CC=compiler, NEURALODE_CACHE_DIR=str(tmp_path / "cache"))
    assert float(output_of(process)) == 10


@pytest.mark.parametrize("name", CALLS)
def test_work_is_the_same_on_a_first_call_and_the_limit_is_exact(name):
    def call():
        return CALLS[name][0](3.0 if name == "grid" else 100.0)  # more steps than a new stack holds

    running.executable.cache_clear()
    result, spent = work.measured(call)
    assert work.measured(call, spent) == (result, spent)
    with pytest.raises(work.OverLimit):
        work.measured(call, spent - 1)


def test_work_does_not_depend_on_the_number_of_threads():
    code = f"""
        import runpy
        from neuralode import work
        calls = runpy.run_path({__file__!r})
        print([work.measured(lambda: calls[name](2.0))[1] for name in ("ensemble", "grid")])
    """
    here = [work.measured(lambda call=call: call(2.0))[1] for call in (ensemble, grid)]
    path = os.pathsep.join(sys.path)
    assert output_of(python(code, OMP_NUM_THREADS="1", PYTHONPATH=path)) == str(here)


@pytest.mark.parametrize("compile", [True, False])
def test_work_follows_the_number_of_steps(compile):
    def cost(steps):
        options = {"dt": 1 / steps, "adaptive": False, "compile": compile}
        return work.measured(lambda: plain(1.0, **options))[1]

    assert cost(48) - cost(32) == cost(32) - cost(16) > 0
