import numpy as np
import pytest
from scipy import ndimage, signal, special

import neuralode as node
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host


def randomised(weights, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return trees.map_leaves(lambda w: scale * rng.normal(size=w.shape).astype(w.dtype), weights)


def test_mlp_is_the_formula():
    net = node.MLP([3, 4, 2], np.tanh, node.sigmoid)
    first, last = weights = randomised(net.init())
    x = randomised(np.zeros((5, 6, 3)))
    expected = special.expit(np.tanh(x @ first["w"] + first["b"]) @ last["w"] + last["b"])
    np.testing.assert_allclose(net(weights, x), expected)
    np.testing.assert_allclose(net(weights, x[0, 0].tolist()), expected[0, 0])


def test_init_is_seeded_and_layers_differ():
    net = node.Chain(node.Dense(50, 50), np.tanh, node.Dense(50, 50))
    first, nothing, second = net.init(seed=1)
    assert nothing is None
    assert np.array_equal(first["w"], net.init(seed=1)[0]["w"])
    assert not np.array_equal(first["w"], second["w"])
    assert not np.array_equal(first["w"], net.init(seed=2)[0]["w"])
    assert first["w"].var() == pytest.approx(1 / 50, rel=0.1)


LAYERS = {
    "dense": node.Dense(2, 3, lambda x: node.sigmoid(x) * 2 * np.float64(100)),
    "chain": node.Chain(node.MLP([2, 3, 3], node.gelu), lambda x: x * np.ones(3), node.Dense(3, 1)),
    "monotone": node.MonotoneMLP([2, 3, 1], increasing=False),
    "conv1d": node.Conv1d(2, 3, 3, np.sin, padding="periodic"),
    "conv2d": node.Conv2d(2, 1, (2, 3), stride=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_float32_weights_rule_on_either_device_and_gradients_match_differences(name, xp):
    layer, x = LAYERS[name], randomised(np.zeros((4, 5, 2)), 1)
    exact, direction = randomised(layer.init()), randomised(layer.init(), 2)
    weights = trees.map_leaves(lambda w: xp.asarray(w, np.float32), exact)
    y = layer(weights, x)
    assert isinstance(y, xp.ndarray) and y.dtype == np.float32
    np.testing.assert_allclose(to_host(y), layer(exact, x), rtol=1e-4, atol=1e-5)

    def loss(weights):
        return np.sum(layer(weights, x) ** 2)

    value, gradient = node.value_and_grad(loss)(weights)
    assert {leaf.dtype for leaf in trees.leaves((value, gradient))} == {np.dtype(np.float32)}
    up, down = (
        trees.map_leaves(lambda w, d, h=h: w + h * d, exact, direction) for h in (1e-6, -1e-6)
    )
    slopes = trees.map_leaves(lambda g, d: np.sum(to_host(g) * d), gradient, direction)
    assert sum(trees.leaves(slopes)) == pytest.approx((loss(up) - loss(down)) / 2e-6, rel=1e-3)


def test_plain_arrays_take_an_activation_that_cannot_be_traced():
    layer = node.Dense(1, 1, special.j0)
    assert layer({"w": np.ones((1, 1)), "b": np.zeros(1)}, [2.0]) == special.j0(2.0)


@pytest.mark.parametrize("increasing", [True, False])
def test_monotone_whatever_the_weights(increasing):
    net = node.MonotoneMLP([1, 6, 6, 2], final_activation=node.softplus, increasing=increasing)
    x = np.linspace(-3, 3, 200)[:, None]
    for seed in range(20):
        rises = np.diff(net(randomised(net.init(), seed), x), axis=0) * (1 if increasing else -1)
        assert rises.min() >= 0 and rises.max() > 0


@pytest.mark.parametrize(("padding", "mode"), [("same", "constant"), ("periodic", "wrap")])
def test_conv1d_matches_scipy(padding, mode):
    layer = node.Conv1d(2, 3, 5, padding=padding)
    weights, x = randomised(layer.init()), randomised(np.zeros((4, 9, 2)), 1)
    for out in range(3):
        parts = [ndimage.correlate1d(x[..., c], weights["w"][:, c, out], mode=mode) for c in (0, 1)]
        np.testing.assert_allclose(layer(weights, x)[..., out], sum(parts) + weights["b"][out])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_conv2d_matches_scipy(padding, stride):
    layer = node.Conv2d(2, 1, (3, 5), stride=stride, padding=padding)
    weights, x = randomised(layer.init()), randomised(np.zeros((7, 9, 2)), 1)
    parts = [signal.correlate2d(x[..., c], weights["w"][..., c, 0], padding) for c in (0, 1)]
    expected = (sum(parts) + weights["b"])[::stride, ::stride]
    np.testing.assert_allclose(layer(weights, x)[..., 0], expected)


NET = node.MLP([1, 3, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: NET(NET.init(), np.ones(5)), r"shape \(5,\).*x\[\.\.\., None\]"),
        (lambda: NET(np.ones(1), NET.init()), r"net\(weights, x\)"),
        (lambda: NET(node.MLP([1, 4, 1]).init(), np.ones(1)), r"'w': \(1, 3\)"),
        (lambda: NET.init(dtype=int), "float32"),
        (lambda: node.MLP([3]), "widths"),
        (lambda: NET.init(key=0), "Did you mean seed"),
        (lambda: node.MLP([3, 0, 1]), "positive integer"),
        (lambda: node.MLP([3, 1], "relu"), "is a function"),
        (lambda: node.Chain([NET, NET]), "as arguments"),
        (lambda: node.MonotoneMLP([1, 3, 1], node.gelu), "gelu is not monotone"),
        (lambda: node.Conv1d(1, 1, 3, padding="full"), "periodic"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
