"""`GRU` and `LayerNorm`, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import zscore

import neuralode as node

RNG = np.random.default_rng(0)
GRU = node.GRU(3, 4)
WEIGHTS = node.tree_map(lambda x: x + 0.3 * RNG.normal(size=x.shape), GRU.init())
XS, H0 = RNG.normal(size=(5, 2, 3)), RNG.normal(size=(2, 4))


def by_hand(weights, xs, h):
    states = []
    for x in xs:
        xr, xz, xn = np.split(x @ weights["w"] + weights["b"], 3, axis=-1)
        hr, hz, hn = np.split(h @ weights["u"], 3, axis=-1)
        r, z = expit(xr + hr), expit(xz + hz)
        states.append(h := (1 - z) * np.tanh(xn + r * (hn + weights["b_n"])) + z * h)
    return np.stack(states)


def test_a_gru_and_its_gradient(xp):
    def gradient(gru):
        return node.grad(lambda args: np.sum(np.sin(gru(*args))))

    args = node.tree_map(xp.asarray, (WEIGHTS, XS, H0))
    assert_allclose(node.cpu(GRU(*args)), by_hand(WEIGHTS, XS, H0))
    assert_allclose(node.cpu(GRU(*args[:2])), by_hand(WEIGHTS, XS, np.zeros((2, 4))))
    found = node.cpu(node.jit(gradient(GRU), eager_fallback=False)(args))
    node.tree_map(assert_allclose, found, gradient(by_hand)((WEIGHTS, XS, H0)))


def test_both_keep_single_precision_in_a_chain():
    chain = node.Chain(GRU, lambda h: h[-1], node.LayerNorm(4))
    found = chain(chain.init(0, np.float32), XS[:, 0])
    expected = zscore(by_hand(chain.init(0)[0], XS[:, 0], np.zeros(4))[-1])
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=1e-3)


def test_layer_norm():
    weights, norm = {"w": XS[0, 0], "b": XS[0, 1]}, node.LayerNorm(3, eps=0)
    assert_allclose(norm(weights, XS), zscore(XS, axis=-1) * weights["w"] + weights["b"])
    assert node.check_gradient(lambda a: np.sum(np.sin(norm(*a))), (weights, XS)) < 1e-6
    assert_allclose(node.LayerNorm(3)(weights, np.ones(3)), weights["b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRU(WEIGHTS, XS[0, 0]), r"shape \(times, \.\.\., 3\)"),
        (lambda: GRU(WEIGHTS, XS, H0.T), r"h0 of shape \(2, 4\)"),
        (lambda: GRU(node.GRU(3, 5).init(), XS), "needs weights"),
        (lambda: GRU(XS, WEIGHTS), "weights come first"),
        (lambda: node.GRU(3, 0), "n_hidden must be a positive integer"),
        (lambda: node.LayerNorm(2)(node.LayerNorm(2).init(), XS), "last axis has length 2"),
        (lambda: node.LayerNorm(2, eps=-1), "eps must be"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
