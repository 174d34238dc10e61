"""Recovering formulas from sampled terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import neuralode as node
from neuralode.pde import Freundlich, Langmuir, Linear

pytestmark = pytest.mark.filterwarnings("error")

POINTS = np.random.default_rng(0).uniform(-2, 2, (200, 3)) * [10, 1, 0.1]
C = np.linspace(0.05, 1, 50)


def lorenz(u):
    x, y, z = u.T
    return np.stack([100 * y - 10 * x, 2 * x - 20 * y - 20 * x * z, x * y - 80 * z], axis=1)


@pytest.mark.parametrize("degree", [2, 5])  # 5 has too many subsets to try them all
def test_the_terms_of_a_noisy_system_are_found(degree):
    noisy = lorenz(POINTS) * (1 + 0.01 * np.random.default_rng(1).normal(size=POINTS.shape))
    formulas = node.sparse_regression(node.polynomials(["x", "y", "z"], degree), POINTS, noisy)
    expected = [{"x": -10, "y": 100}, {"x": 2, "y": -20, "x z": -20}, {"z": -80, "x y": 1}]
    for formula, terms, values in zip(formulas, expected, noisy.T, strict=True):
        assert formula.coefficients == pytest.approx(terms, rel=0.01)
        error = np.linalg.norm(formula(POINTS) - values) / np.linalg.norm(values)
        assert formula.error == pytest.approx(error)


def test_a_formula_prints_evaluates_and_differentiates():
    library = node.polynomials("c", 3) | {"sin 9c": lambda c: np.sin(9 * c)}
    formula = node.sparse_regression(
        library, np.append(C, np.nan), lambda c: 2 - 3 * c**2 + np.sin(9 * c), tolerance=1e-6
    )
    assert str(formula) == "2 - 3 c^2 + 1 sin 9c"
    assert_allclose(node.grad(formula)(0.5), -3 + 9 * np.cos(4.5))
    assert str(node.sparse_regression(library, C, 0 * C)) == "0"


def test_sigma_discounts_points_where_the_term_is_unknown():
    y, sigma = np.where(C < 0.7, 2 * C, 5.0), np.where(C < 0.7, 1, 1e4)
    formula = node.sparse_regression(node.polynomials("c", 3), C, y, sigma=sigma)
    assert formula.coefficients == pytest.approx({"c": 2}, rel=1e-5)


def test_a_library_that_cannot_fit_warns():
    with pytest.warns(UserWarning, match="whole library misses"):
        formula = node.sparse_regression(node.polynomials("c", 2), C, np.sin(30 * C))
    assert formula.error > 0.9


@pytest.mark.parametrize("truth", [Freundlich(3.5e-4, 0.874), Langmuir(1 / 1700, 1.0)])
def test_the_true_isotherm_ranks_first(truth):
    def retardation(c, isotherm):
        return isotherm.retardation(c, 0.29, 2880)

    starts = [Linear(1e-4), Langmuir(1e-3, 3.0), Freundlich(1e-4, 0.5)]
    ranking = node.rank_candidates(
        {type(p0).__name__: (retardation, p0) for p0 in starts},
        C,
        lambda c: retardation(c, truth) + 0.002 * np.sin(40 * c),
        constraints=node.Positive(),
    )
    assert (ranking[0].name, ranking[-1].name) == (type(truth).__name__, "Linear")
    assert_allclose(node.flatten(ranking[0].fit.minimizer)[0], node.flatten(truth)[0], rtol=0.01)
    values = retardation(C, truth)
    assert_allclose(ranking["Linear"].error, values.std() / np.sqrt(np.mean(values**2)), rtol=0.01)
    assert "aic" not in str(ranking)


def test_misuse_is_explained():
    library = node.polynomials(["x", "y"], 2)
    for mistake, message in [
        (lambda: node.sparse_regression([np.sin], C, C), "dict from names"),
        (lambda: node.sparse_regression(library, POINTS, POINTS), "2 variables"),
        (lambda: node.sparse_regression(library, C, C[1:]), "row for each point"),
        (lambda: node.sparse_regression(library, C, C, tolerance=5), "fraction"),
        (lambda: node.sparse_regression({"log": np.log}, C - 1, C), "50 are not finite"),
        (lambda: node.sparse_regression(node.polynomials("c", 5), C[:2], [5, -1]), "more points"),
        (lambda: node.polynomials(["x", "x"], 2), "of its own"),
        (lambda: node.rank_candidates({"sin": np.sin}, C, C), r"pairs \(f, p0\)"),
        (lambda: node.rank_candidates({"a": (np.outer, 1.0)}, C, C), "a gives shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
