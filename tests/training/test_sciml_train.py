import dataclasses
import signal

import numpy as np
import pytest

import neuralode as node
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host


def bowl(x):
    return np.sum((x - 3) ** 2)


def distance(x, target):
    return np.sum((x - target) ** 2)


ZERO = np.zeros(2)


@dataclasses.dataclass
class Rates:
    k: object
    z: object


def test_a_tree_keeps_its_structure_and_dtypes_and_the_caller_keeps_theirs(xp):
    p0 = {"r": Rates(1.0, xp.ones(2, np.complex64)), "w": (xp.ones((2, 1), np.float32), None)}
    p0 |= {"n": 2, "name": "run 7"}

    def loss(p):
        return (p["r"].k - p["n"]) ** 2 + np.sum(abs(p["r"].z - 2j) ** 2) + bowl(p["w"][0])

    with pytest.warns(UserWarning, match=r"left alone: p0\['n'\]"):
        fit = node.sciml_train(loss, p0, node.BFGS())
    p = fit.minimizer
    assert (p["n"], p["name"], p["w"][1]) == (2, "run 7", None)
    assert (p["r"].z.dtype, p["w"][0].dtype, p["w"][0].shape) == (np.complex64, np.float32, (2, 1))
    for found, expected in [(p["r"].k, 2), (p["r"].z, 2j), (p["w"][0], 3)]:
        np.testing.assert_allclose(to_host(found), expected, atol=1e-4)
    assert (p0["w"][0] == 1).all()


@pytest.mark.parametrize("compile", [True, False])
def test_the_callback_sees_each_iterate_may_keep_it_and_can_stop(compile, xp):
    seen = []

    def callback(state, value, doubled, label):
        seen.append((state, value, doubled, label))
        return state.iteration == 4

    fit = node.sciml_train(
        lambda x: (bowl(x), 2 * x, "extra"), xp.zeros(2), callback=callback, compile=compile
    )
    assert fit.iterations == 4 and not fit.converged and "callback" in fit.message
    assert fit.history.tolist() == [18, *(value for _, value, _, _ in seen)]
    for k, (state, value, doubled, label) in enumerate(seen, 1):
        assert isinstance(state.p, xp.ndarray) and isinstance(state.grad, xp.ndarray)
        assert (state.iteration, label) == (k, "extra")
        assert value == pytest.approx(float(bowl(state.p)))
        np.testing.assert_allclose(to_host(state.grad), to_host(doubled) - 6)


def test_save_best_and_minimum():
    diverging = node.Descent(lambda done: 0.25 if done < 2 else 2.0)
    best = node.sciml_train(bowl, ZERO, diverging, maxiters=4)
    last = node.sciml_train(bowl, ZERO, diverging, maxiters=4, save_best=False)
    assert best.minimum == bowl(best.minimizer) == best.history[2]
    assert last.minimum == bowl(last.minimizer) == last.history[4] > best.minimum
    assert node.sciml_train(bowl, ZERO, maxiters=0).history.tolist() == [18]


def test_by_default_adam_then_bfgs():
    fit = node.sciml_train(bowl, ZERO, maxiters=10)
    adam = node.sciml_train(bowl, ZERO, node.Adam(0.01), maxiters=10)
    assert fit.history[:11].tolist() == adam.history.tolist()
    assert fit.converged and fit.minimum < 1e-20


def test_minibatches_are_taken_in_order_and_minimum_is_their_mean():
    data, x = [1.0, 2.0, 6.0], 0.0
    for target in data * 2:
        x -= 0.2 * (x - target)
    for limit in ({"epochs": 2}, {"maxiters": 6}, {"epochs": 2, "maxiters": 50}):
        fit = node.sciml_train(distance, ZERO, node.Descent(0.1), data, **limit)
        assert fit.iterations == 6
        np.testing.assert_allclose(fit.minimizer, x)
        assert fit.minimum == pytest.approx(np.mean([distance(fit.minimizer, y) for y in data]))


def test_data_may_depend_on_the_epoch():
    per_epoch = [[(1.0,)], [(2.0,), (5.0,)]]
    fit = node.sciml_train(
        distance, ZERO, node.Descent(0.5), lambda k: iter(per_epoch[k]), epochs=2
    )
    assert fit.minimizer.tolist() == [5, 5] and fit.iterations == 3


def test_constraints_hold_and_the_callback_sees_plain_values_and_gradients(xp):
    p0 = {"k": xp.array([1e-3, 5.0]), "f": 0.5, "net": [xp.ones(2), xp.ones(2)], "n": 2}
    constraints = {"k": node.Positive(), "f": node.Between(0, 2), "net": {0: node.Frozen()}}
    constraints["n"] = node.Frozen()
    seen = []

    def loss(p):
        return distance(p["k"], np.array([0.5, -1])) + bowl(p["f"]) + sum(map(bowl, p["net"]))

    fit = node.sciml_train(loss, p0, constraints=constraints, callback=lambda s, _: seen.append(s))
    found = np.hstack([to_host(leaf) for leaf in trees.leaves(fit.minimizer)])
    np.testing.assert_allclose(found, [2, 0.5, 0, 2, 1, 1, 3, 3], atol=1e-4)
    assert all(state.p["k"].min() >= 0 and state.p["f"] <= 2 for state in seen)
    assert seen[0].grad["net"][0] is None
    assert float(seen[0].grad["f"]) == pytest.approx(2 * (float(seen[0].p["f"]) - 3))
    assert float(seen[0].grad["k"][1]) == pytest.approx(2 * (float(seen[0].p["k"][1]) + 1))


def test_a_key_that_bounds_leave_out_is_unbounded():
    p0 = {"a": np.float32([0.1, 0]), "b": 0.0}
    fit = node.sciml_train(
        lambda p: bowl(p["a"]) + bowl(p["b"]), p0, node.Adam(0.1), bounds=(0, {"a": [0.1, 2]})
    )
    assert fit.minimizer["a"].tolist() == np.float32([0.1, 2]).tolist()
    assert fit.minimizer["b"] == pytest.approx(3, abs=1e-2)


def test_a_loss_that_cannot_be_compiled_warns_once_or_raises():
    def loss(x):
        size = np.sum(x * x) + 1
        while size > 1:
            size = size / 2
        return bowl(x)

    with pytest.warns(node.EagerWarning, match="while size > 1") as warned:
        fit = node.sciml_train(loss, ZERO, maxiters=5)
    assert len(warned) == 1 and fit.minimum < 1e-20
    with pytest.raises(node.TraceError):
        node.sciml_train(loss, ZERO, compile=True)


def test_ctrl_c_returns_the_best_so_far():
    def interrupt(state, value):
        if state.iteration == 3:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        fit = node.sciml_train(bowl, ZERO, callback=interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (fit.iterations, fit.converged, fit.message) == (3, False, "Interrupted.")
    assert fit.minimum == fit.history[3] == pytest.approx(bowl(fit.minimizer))


def test_a_batch_that_always_fails_ends_the_fit_with_a_warning():
    with pytest.warns(UserWarning, match="The loss is nan"):
        fit = node.sciml_train(distance, ZERO, node.Descent(0.5), [1.0, 2.0, np.nan], epochs=1)
    assert fit.minimizer.tolist() == [1, 1] and not fit.converged and np.isnan(fit.minimum)


def test_the_progress_bar_shows_when_asked(capsys):
    pytest.importorskip("tqdm")
    node.sciml_train(bowl, ZERO, node.Adam(), maxiters=3)
    assert capsys.readouterr().err == ""
    node.sciml_train(bowl, ZERO, node.Adam(), maxiters=3, progress=True)
    shown = capsys.readouterr().err
    assert "Adam" in shown and "3/3" in shown and "loss=1.79" in shown


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda x: x}, "needs a scalar"),
        ({"loss": lambda x: None}, "needs a scalar"),
        ({"loss": lambda x: np.sum(np.log(x))}, "loss is -inf at p0"),
        ({"loss": lambda x: np.sum(np.sqrt(x)), "p0": np.array([1.0, 0])}, r"gradient in p0\[1\]"),
        ({"p0": [1, 2]}, "1.0, not 1"),
        ({"p0": {"k": np.nan}}, r"p0\['k'\] holds NaN"),
        ({"p0": np.zeros(20_000), "opt": node.BFGS()}, "Use LBFGS"),
        ({"opt": node.Adam}, "parentheses"),
        ({"opt": node.BFGS(), "data": [1.0]}, "no minibatches"),
        ({"opt": node.SciPy("CG"), "bounds": (0, 1)}, "ignores bounds"),
        ({"opt": node.SciPy("CG", gtoll=1)}, "gtoll"),
        ({"opt": node.Adam(lambda done: -1)}, r"lr\(0\)"),
        ({"data": iter([1.0])}, "again in each epoch"),
        ({"data": []}, "no batches"),
        ({"epochs": 2}, "Use maxiters"),
        ({"maxiters": -1}, "whole number"),
        ({"maxiter": 1}, "maxiters"),
        ({"cb": print}, "callback"),
        ({"bounds": (1, 2)}, r"p0\[0\] is 0.0, outside"),
        ({"bounds": (np.zeros(3), 2)}, r"its bound \(3,\)"),
        ({"p0": {"k": 1.0}, "bounds": ({"K": 0}, None)}, "bounds names 'K'"),
        ({"constraints": node.Positive()}, "strictly inside"),
        ({"constraints": "positive"}, r"Use Positive\(\)"),
        ({"p0": 1.0, "constraints": node.Positive(), "bounds": (0, 2)}, "takes no bounds"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        node.sciml_train(**{"loss": bowl, "p0": ZERO, "compile": False} | changes)
