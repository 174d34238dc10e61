"""Every supported function against NumPy: eagerly, staged and differentiated."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy_cases import CASES, GROUPS, INPUTS, evaluate
from staging import staged

import neuralode as node
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host
from neuralode.tracing.numpy_api.foreign import name_of
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import HANDLERS, Tracer, lift


def assert_matches(found, case):
    expected = evaluate(case, INPUTS)
    assert len(found) == len(expected), case
    for ours, theirs in zip(found, expected):
        ours, theirs = np.asarray(trees.map_leaves(to_host, ours)), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-13, err_msg=case)


@pytest.mark.parametrize("case", CASES)
def test_eager_value(case, xp):
    tracers = {name: lift(xp.asarray(array), weak=False) for name, array in INPUTS.items()}
    assert_matches(export(evaluate(case, tracers)), case)


@pytest.mark.parametrize("case", CASES)
def test_staged_value(case):
    assert_matches(staged(lambda inputs: evaluate(case, inputs))(INPUTS), case)


@pytest.mark.parametrize("group", GROUPS)
def test_compiled_value(group, xp):
    def everything(inputs):
        return [evaluate(case, inputs) for case in GROUPS[group]]

    results = node.jit(everything, eager_fallback=False)(trees.map_leaves(xp.asarray, INPUTS))
    for case, found in zip(GROUPS[group], results, strict=True):
        assert_matches(found, case)


VARIED = {name: x for name, x in INPUTS.items() if x.dtype.kind in "fc"}


def weighted_sum(case, inputs):
    total = 0.0 * inputs["s"]
    for leaf in trees.leaves(evaluate(case, INPUTS | inputs)):
        weights = np.exp(1j * np.arange(1, 1 + np.size(leaf))).reshape(np.shape(leaf))
        total = total + np.real(np.sum(leaf * weights))
    return total


@pytest.mark.parametrize("group", GROUPS)
def test_compiled_gradient(group, xp):
    gradient = node.grad(lambda inputs: sum(weighted_sum(case, inputs) for case in GROUPS[group]))
    found = node.jit(gradient, eager_fallback=False)(trees.map_leaves(xp.asarray, VARIED))
    for name, expected in gradient(VARIED).items():
        np.testing.assert_allclose(to_host(found[name]), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("case", CASES)
def test_both_modes_match_finite_differences(case):
    rng, scalar = np.random.default_rng(1), functools.partial(weighted_sum, case)
    direction = {name: x * rng.normal(size=x.shape) for name, x in VARIED.items()}
    direction["z"] = direction["z"] * np.exp(1j * rng.normal(size=5))

    def moved(h):
        return scalar({name: x + h * direction[name] for name, x in VARIED.items()})

    expected = pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-6, abs=1e-7)
    gradient = node.grad(scalar)(VARIED)
    assert sum(np.vdot(gradient[name], direction[name]).real for name in VARIED) == expected
    assert node.jvp(scalar, (VARIED,), (direction,))[1] == expected


@pytest.mark.parametrize(
    "case", [c for c in CASES if not any(k in c for k in ("i ", "(i", "astype"))]
)
def test_constants_keep_single_precision(case):
    single = {"f": np.float32, "c": np.complex64, "i": np.int64}
    tracers = {name: lift(x.astype(single[x.dtype.kind]), weak=False) for name, x in INPUTS.items()}
    for leaf in trees.leaves(evaluate(case, tracers)):
        assert not isinstance(leaf, Tracer) or leaf.weak or leaf.real_dtype != np.float64


@pytest.mark.parametrize("case", CASES)
def test_functions_of_the_time_stay_weak(case):
    for leaf in trees.leaves(evaluate(case, {name: lift(x) for name, x in INPUTS.items()})):
        assert not isinstance(leaf, Tracer) or leaf.weak or leaf.real_dtype.kind != "f"


def public_name(key):
    """What docs/numpy.md calls a handler, or None for the tracer's own hooks."""
    if not isinstance(key, str):
        return name_of(key).removeprefix("numpy.")
    return "." + key[1:] if key[0] in ".@" else key if "." in key else None


def test_the_manual_lists_exactly_what_is_supported():
    page = (Path(__file__).parents[3] / "docs" / "numpy.md").read_text()
    section = page.split("## Supported functions")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    listed = set(re.findall(r"`([^`]+)`", "\n".join(rows)))
    assert listed == set(map(public_name, HANDLERS)) - {None}


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        ("x[5]", IndexError, "out of"),
        ("x[[0, -6]]", IndexError, "out of"),
        ("x[k + 3]", IndexError, "out of"),
        ("x[s]", IndexError, "integers"),
        ("x[mask[:2]]", IndexError, "boolean"),
        ("x[:2] = y; x", ValueError, "does not fit"),
        ("x[0] = z[0]; x", TypeError, "dtype=complex"),
        ("i[0] = s; i", TypeError, "dtype=float"),
        ("i += s; i", TypeError, "cannot be stored"),
        ("A @ A", ValueError, "cannot be multiplied"),
        ("band @ M", ValueError, "dimension|multiplied"),
        ("np.concatenate([A, M])", ValueError, "cannot be joined"),
        ("np.einsum('ij,j->k', A, x)", ValueError, "does not fit"),
        ("np.linalg.solve(A, x)", np.linalg.LinAlgError, "square"),
        ("z < 0", TypeError, "no order"),
        ("x[:0].max()", ValueError, "initial"),
        ("band.todense() * x", TypeError, "np.matrix"),
        ("1 if x > 0 else 0", ValueError, "np.where"),
    ],
)
def test_mistakes_are_named(case, error, message):
    with pytest.raises(error, match=message):
        staged(lambda inputs: evaluate(case, inputs))(INPUTS)
