import numpy as np
import pytest
from scipy import special, stats

import neuralode as node
from neuralode.tracing.devices import to_host

# Each with its value from SciPy or NumPy, and its first two derivatives at zero.
KNOWN = {
    node.sigmoid: (special.expit, 0.25, 0),
    node.relu: (lambda x: np.maximum(x, 0), 0, 0),
    node.softplus: (lambda x: np.logaddexp(0, x), 0.5, 0.25),
    node.gelu: (lambda x: x * stats.norm.cdf(x), 0.5, 2 * stats.norm.pdf(0)),
    node.silu: (lambda x: x * special.expit(x), 0.5, 0.5),
    node.rbf: (lambda x: np.exp(-(x**2)), 0, -2),
}
X = np.array([-1e4, -80, -5, -0.3, 1e-9, 0.7, 5, 80, 1e4])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", KNOWN)
def test_values_in_both_tails_keep_their_precision(f, dtype, xp):
    y = f(xp.asarray(X, dtype))
    assert isinstance(y, xp.ndarray) and y.dtype == dtype
    precision = np.finfo(dtype)
    np.testing.assert_allclose(to_host(y), KNOWN[f][0](X), 50 * precision.eps, precision.tiny)


@pytest.mark.parametrize("f", KNOWN)
def test_derivatives(f):
    reference, first, second = KNOWN[f]
    assert node.grad(f)(0.0) == pytest.approx(first)
    assert node.grad(node.grad(f))(0.0) == pytest.approx(second)
    x = np.delete(X, 4)
    differences = (reference(x + 1e-5) - reference(x - 1e-5)) / 2e-5
    np.testing.assert_allclose(node.grad(lambda x: np.sum(f(x)))(x), differences, 1e-6, 1e-9)


@pytest.mark.parametrize("f", KNOWN)
def test_numbers_lists_and_nan(f):
    assert f(2) == pytest.approx(KNOWN[f][0](2.0))
    assert np.isnan(f([1.0, np.nan])).tolist() == [False, True]
