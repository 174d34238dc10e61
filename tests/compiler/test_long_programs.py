"""Programs with a long unrolled loop: their size, their results, and what the user is told."""

import logging
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.compiler import progress
from neuralode.compiler.runtime import toolchain


@pytest.fixture
def sources(monkeypatch):
    """Those of each program that is compiled, with no help from the cache."""
    found, build = [], toolchain.build
    monkeypatch.setattr("neuralode.compiler.building.cached", lambda key, make: make())
    monkeypatch.setattr(toolchain, "build", lambda x, tools: found.append(x) or build(x, tools))
    return found


def recurrent(p, xs):
    h, total = np.zeros(5), 0.0
    for k, x in enumerate(xs):
        h = np.tanh(p["w"] @ h + x * p["scale"] + 0.01 * k)
        total = 0.9 * total + h[k % 5]
    return total + np.sum(h**2)


def test_turns_share_their_code_and_no_function_is_long(sources):
    rng = np.random.default_rng(0)
    p, xs = {"w": 0.4 * rng.normal(size=(5, 5)), "scale": 0.5}, rng.normal(size=(70, 5))
    value, found = node.jit(node.value_and_grad(recurrent))(p, xs)
    assert value == pytest.approx(recurrent(p, xs), rel=1e-12)
    for name, expected in node.grad(recurrent)(p, xs).items():
        assert_allclose(found[name], expected, rtol=1e-9)
    functions = [x for source in sources[0] for x in source.split("\n}\n")]
    assert sum("tanh_f64" in x for x in functions) < 15
    assert max(x.count("\n") for x in functions if x.startswith(("\nCALLED", "\nvoid run"))) < 1000


def test_a_long_loop_gets_a_warning_that_names_scan(monkeypatch):
    def iterate(x):
        for _ in range(30):
            x = np.cos(x)
        return x

    monkeypatch.setattr(progress, "UNROLLED", 30)
    with pytest.warns(UserWarning, match=r"operations in a row.*neuralode\.scan") as caught:
        assert node.jit(iterate)(1.0) == pytest.approx(iterate(1.0))
    assert caught[0].filename == __file__


def test_a_slow_compilation_says_so_while_it_lasts(monkeypatch, caplog):
    said, build = threading.Event(), toolchain.build

    def slow(sources, tools):
        assert said.wait(60)
        return build(sources, tools)

    monkeypatch.setattr(progress, "FIRST_NOTICE", 0.001)
    monkeypatch.setattr("neuralode.compiler.building.cached", lambda key, make: make())
    monkeypatch.setattr(toolchain, "build", slow)
    monkeypatch.setattr(logging.getLogger("neuralode"), "filters", [lambda _: not said.set()])
    threads = threading.active_count()
    assert node.jit(lambda x: 17.25 * x)(2.0) == 34.5
    assert "still compiling" in caplog.text and "17.25 * x" in caplog.text
    assert threading.active_count() == threads
