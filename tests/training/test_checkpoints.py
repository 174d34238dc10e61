import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import neuralode as node

START = {"x": np.array([-1.2, 1.0], np.float32), "y": 0.5}


def loss(p, shift=0.0):
    return np.sum(100 * (p["x"] - p["y"] ** 2) ** 2) + (1 + shift - p["y"]) ** 2


def shuffled(epoch):
    return np.random.default_rng(epoch).normal(size=7).tolist()


RUNS = {
    "adam": {"opt": node.Adam(node.CosineDecay(0.5, 20))},
    "bfgs": {"opt": node.BFGS(), "bounds": (-1.5, 1)},
    "lbfgs": {"opt": node.LBFGS(memory=3)},
    "default": {},
    "minibatches": {"opt": node.AdamW(0.1), "data": shuffled},
}


def train(name, maxiters=20, **options):
    return node.sciml_train(loss, START, maxiters=maxiters, **RUNS[name], **options)


def assert_same_end(fit, unbroken):
    assert fit.history.tolist() == unbroken.history.tolist()
    assert (fit.minimum, fit.iterations) == (unbroken.minimum, unbroken.iterations)
    np.testing.assert_equal(fit.minimizer, unbroken.minimizer)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stopped_again_and_again_ends_where_an_unbroken_one_does(name, path):
    unbroken, seen = train(name), []

    def stop_often(state, value):
        seen.append(state.iteration)
        return state.iteration % 7 == 0

    for _ in range(8):
        fit = train(name, checkpoint=path, callback=stop_often)
    assert seen == list(range(1, unbroken.iterations + 1))
    assert_same_end(fit, unbroken)
    np.testing.assert_equal(node.load(path)["p"], unbroken.minimizer)


def test_a_finished_run_can_be_extended(path):
    train("minibatches", None, epochs=1, checkpoint=path)
    assert_same_end(
        train("minibatches", None, epochs=3, checkpoint=path), train("minibatches", None, epochs=3)
    )


KILLED = """
import os, runpy, signal, sys
from neuralode.training import checkpoints
checkpoints._PATIENCE = 0
def kill(state, value):
    if state.iteration == 26:
        os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(sys.argv[1])["train"]("default", checkpoint=sys.argv[2], callback=kill)
"""


def test_a_killed_run_resumes_exactly(path):
    root = Path(node.__file__).parents[1]
    child = subprocess.run([sys.executable, "-c", KILLED, __file__, path], cwd=root)
    assert child.returncode == -signal.SIGKILL
    seen = []
    fit = train("default", checkpoint=path, callback=lambda state, _: seen.append(state.iteration))
    assert seen[0] == 26
    assert_same_end(fit, train("default"))


def test_an_error_in_the_callback_loses_nothing(path):
    with pytest.raises(ZeroDivisionError):
        train("adam", checkpoint=path, callback=lambda state, _: 1 / (5 - state.iteration))
    assert train("adam", 0, checkpoint=path).iterations == 5


def test_another_fit_is_refused_and_the_file_is_kept(path):
    train("lbfgs", checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"has LBFGS.* has BFGS"):
        train("bfgs", checkpoint=path)
    with pytest.raises(ValueError, match=r"float32\[2\].*float64\[3\]"):
        node.sciml_train(loss, START | {"x": np.ones(3)}, **RUNS["lbfgs"], checkpoint=path)
    assert path.read_bytes() == before
    node.save(path, START)
    with pytest.raises(ValueError, match="no checkpoint"):
        train("lbfgs", checkpoint=path)
