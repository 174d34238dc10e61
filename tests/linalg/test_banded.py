"""The band LU, compiled and through LAPACK, against NumPy's dense solver."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import neuralode as node
from neuralode.linalg.analysis import analyse
from neuralode.linalg.coloured import BandedStructure, DenseStructure
from neuralode.linalg.factored import Factored
from neuralode.tracing.devices import to_host
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import lift

SIZE = 37


def band_matrix(below, above):
    """Its diagonal is zero at every other row, so it cannot be factored without pivoting."""
    rng = np.random.default_rng(below + 10 * above)
    mask = np.triu(np.tril(np.ones((SIZE, SIZE), bool), above), -below)
    matrix = mask * rng.normal(size=mask.shape)
    matrix[np.arange(0, SIZE - 1, 2), np.arange(0, SIZE - 1, 2)] = 0
    order = rng.permutation(SIZE)
    rank = np.argsort(order)
    return matrix[rank][:, rank], BandedStructure(csr_array(mask[rank][:, rank]), order)


def both_solutions(structure):
    def solve(entries, b):
        system = Factored(structure, lift(entries, weak=False))
        b = lift(b, weak=False)
        return np.stack([system.solve(b), system.solve(b, transposed=True)])

    return solve


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("band", [(1, 1), (3, 2), (7, 9), None])
def test_solves_match_numpy(band, compiled, xp):
    matrix, structure = band_matrix(*band or (4, 4))
    structure = structure if band else DenseStructure(SIZE)
    b = np.random.default_rng(0).normal(size=SIZE)
    solve = both_solutions(structure)
    args = xp.asarray(structure.compress(csr_array(matrix))), xp.asarray(b)
    found = node.jit(solve)(*args) if compiled else export(solve(*args), xp is not np)
    expected = [np.linalg.solve(matrix, b), np.linalg.solve(matrix.T, b)]
    np.testing.assert_allclose(to_host(found), expected, atol=1e-10 * np.abs(expected).max())


@pytest.mark.parametrize("banded", [True, False])
def test_first_and_second_derivatives_match_differences(banded):
    matrix, structure = band_matrix(3, 2)
    structure = structure if banded else DenseStructure(SIZE)
    entries = structure.compress(csr_array(matrix + 4 * np.eye(SIZE)))
    rng = np.random.default_rng(1)
    b, db, change = *rng.normal(size=(2, SIZE)), entries * rng.normal(size=entries.shape)

    def loss(s):
        return np.sum(np.sin(both_solutions(structure)(entries + s * change, b + s * db)))

    slope, step = node.grad(loss), 1e-6
    difference = (float(loss(step)) - float(loss(-step))) / (2 * step)
    assert slope(0.0) == pytest.approx(difference, rel=1e-6)
    assert node.jvp(loss, (0.0,), (1.0,))[1] == pytest.approx(difference, rel=1e-6)
    curvature = (slope(step) - slope(-step)) / (2 * step)
    assert node.hessian(loss)(0.0) == pytest.approx(curvature, rel=1e-6)


def test_a_matrix_too_large_to_factor_is_refused():
    with pytest.raises(ValueError, match=r"10,000 unknowns is too large.*No narrow band"):
        DenseStructure(10_000)


def test_a_full_pattern_is_stored_dense():
    assert type(analyse(csr_array(np.ones((9, 9), bool)), (9,))) is DenseStructure
