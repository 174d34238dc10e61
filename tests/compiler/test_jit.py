import dataclasses

import numpy as np
import pytest

import neuralode as node
from neuralode.compiler.loops import arrays
from neuralode.tracing import traces
from neuralode.tracing.adapting import rehearsal
from neuralode.tracing.ir import GROWING
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.refs import Ref


@dataclasses.dataclass
class Model:
    weights: object
    label: str


def test_trees_keywords_and_constants_pass_through(xp):
    @node.jit
    def f(model, *, shift):
        scale = 2 if model.label == "double" else 3
        return {"out": model.weights * scale + shift, "label": model.label, "none": None}

    for label, expected in [("double", [2.5, 4.5]), ("triple", [3.5, 6.5])]:
        result = f(Model(xp.array([1, 2], np.float32), label), shift=0.5)
        assert isinstance(result["out"], xp.ndarray)
        assert (result["out"].dtype, result["out"].tolist()) == (np.float32, expected)
        assert (result["label"], result["none"]) == (label, None)


def test_it_traces_once_for_each_shape_and_dtype_and_freezes_captures():
    calls, captured = [], np.array([1.0, 2.0])

    @node.jit
    def f(x):
        calls.append(x.shape)
        return np.sum(x) * captured

    f(np.ones(3))
    captured[:] = 0
    assert f(np.full(3, 2.0)).tolist() == [6, 12]
    f(np.ones(3, np.float32))
    assert len(calls) == 2


@pytest.mark.parametrize("size", [3, 5000])
def test_results_are_new_and_arguments_untouched(xp, size):
    @node.jit
    def f(x):
        x *= 2
        return x

    x = xp.arange(2.0 * size)[::2]
    first, second = f(x), f(x + 1)
    assert x.tolist() == list(range(0, 2 * size, 2))
    assert first.tolist() == (2 * x).tolist()
    assert second.tolist() == (2 * x + 2).tolist()


def test_a_traced_index_out_of_range_raises(xp):
    pick = node.jit(lambda x, i: x[i])
    x = xp.arange(4.0)
    for index in (4, -5, 2**40):
        with pytest.raises(IndexError, match="out of range"):
            pick(x, index)
    assert pick(x, -1) == 3


def test_a_stack_grows_until_it_is_long_enough(xp):
    @node.jit
    def middle_square(x, n):
        stack = Ref.new((GROWING, 2), x.dtype)
        control.for_loop(0, n, lambda i, _: stack.write(x * i * i, i))
        return stack.read(n - 2)

    assert middle_square(xp.ones(2), 100_000).tolist() == [99_998**2] * 2


def test_a_long_single_precision_sum_keeps_its_accuracy(xp):
    x = xp.full(3_000_001, 0.1, np.float32)
    assert float(node.jit(np.sum)(x)) == pytest.approx(300_000.1, rel=1e-5)


def test_limits_refuse_quickly(monkeypatch):
    with pytest.raises(node.CompileError, match=f"limit is {arrays.MAX_ELEMENTS:,}"):
        node.jit(lambda x: np.multiply.outer(x, x))(np.ones(2**16))

    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(traces, "MAX_OPERATIONS", 1000)
    with pytest.raises(node.TraceError, match="more than 1,000 operations"):
        node.jit(endless, eager_fallback=False)(1.0)


@pytest.mark.parametrize(("size", "is_checked"), [(100, True), (2300, False)])
def test_a_very_large_result_is_not_computed_in_plain_python(size, is_checked, monkeypatch):
    plain, calls = rehearsal._Rehearsal.plain, []
    monkeypatch.setattr(rehearsal._Rehearsal, "plain", lambda *x: calls.append(1) or plain(*x))
    x = np.arange(float(size))
    assert np.array_equal(node.jit(lambda x: np.multiply.outer(x, x))(x), np.outer(x, x))
    assert bool(calls) == is_checked


def test_an_escaped_tracer_raises():
    kept = []
    node.jit(lambda x: kept.append(x) or x)(1.0)
    with pytest.raises(node.TraceError, match="after the function that made it"):
        kept[0] + 1
