"""Arithmetic between a pandas Series and a traced array gives what pandas gives."""

import numpy as np
import pandas as pd
import pytest
from staging import staged

import neuralode as node

X = np.array([0.3, 1.2, -0.7, 2.0])
GAPPY = pd.Series([1.0, np.nan, 3.0, 2.5], [7, 5, 9, 8])
NAMED = pd.Series([2.0, 4.0, 1.0, 3.0], list("dbca"))
LOSSES = [
    lambda x: ((GAPPY - x) ** 2).mean() + np.mean((x - GAPPY) ** 2) + np.sum(abs(x * GAPPY)),
    lambda x: (NAMED - x).var() + (GAPPY / x).std() + np.std(GAPPY * x) + (GAPPY + x).max(),
    lambda x: ((NAMED * x) * NAMED.sort_index()).iloc[0] + (NAMED * x)["c"] + (x + NAMED).b,
    lambda x: ((NAMED * x) + NAMED.head(2)).sum() + np.exp(NAMED * x).loc["b":"a"].min(),
    lambda x: (GAPPY * x)[9] + (GAPPY * x)[GAPPY > 2].sum() + (GAPPY - x).fillna(0).values[2],
    lambda x: (GAPPY * x).cumsum().iloc[-1] + (NAMED - x).abs().to_numpy() @ x,
    lambda x: np.subtract(x, NAMED).dot(NAMED[::-1]) + np.linalg.norm(NAMED - x),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_values_and_gradients(loss):
    slopes = [(loss(X + h) - loss(X - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    for both in (node.value_and_grad(loss), staged(node.value_and_grad(loss))):
        value, gradient = both(X)
        assert value == pytest.approx(loss(X))
        np.testing.assert_allclose(gradient, slopes, rtol=1e-6, atol=1e-8)


def test_rows_are_dropped_on_a_tape():
    found = node.grad(lambda x: (GAPPY * x).dropna().values.sum())(X)
    np.testing.assert_array_equal(found, GAPPY.fillna(0))


def test_the_rest_of_pandas_is_refused_by_name():
    with pytest.raises(node.TraceError, match=r"pandas\.Series\.rolling"):
        node.grad(lambda x: (NAMED * x).rolling(2).sum().sum())(X)
