"""The sparse factors and their substitutions, in each form, against NumPy's dense solver."""

import numpy as np
import pytest
from scipy import sparse

import neuralode as node
from neuralode.compiler import building
from neuralode.compiler.graph.passes import prepare
from neuralode.linalg.coloured import DenseStructure
from neuralode.linalg.factored import Factored
from neuralode.linalg.sparse import SparseStructure
from neuralode.linalg.sparse_lu.ordering import matched_rows
from neuralode.linalg.sparse_lu.routines import Pivots, SparseFactor, SparseSubstitute
from neuralode.tracing.tracer import lift
from support import backends
from support.marks import long


def grid(n, weights=(-1.0, 2.0, -1.0)):
    line = sparse.diags(weights, [-1, 0, 1], (n, n))
    return sparse.csr_array(sparse.kronsum(line, line))


def scattered(n, per_row, seed):
    """With its strong entries off the diagonal, and most of the diagonal zero."""
    rng = np.random.default_rng(seed)
    weak = rng.normal(size=(n, n)) * (rng.uniform(size=(n, n)) < per_row / n)
    return sparse.csr_array((weak + 4 * np.eye(n))[rng.permutation(n)])


def mixed():
    """Blocks that share nothing: a grid, a saddle point, a wide supernode, an arrow, one entry."""
    rng, arrow = np.random.default_rng(0), np.eye(30) * 3
    arrow[0], arrow[:, 0] = rng.normal(size=(2, 30))
    constraints = sparse.diags([1.0, -1.0], [0, 1], (12, 25))
    saddle = sparse.bmat([[grid(5), constraints.T], [constraints, None]])
    full = rng.normal(size=(75, 75)) + 10 * np.eye(75)
    return sparse.csr_array(
        sparse.block_diag([grid(9), saddle, full, sparse.csr_array(arrow), [[2]]])
    )


def both_ways(structure):
    def solve(entries, b):
        system = Factored(structure, lift(entries))
        return system.solve(lift(b)), system.solve(lift(b), transposed=True)

    return solve


def assert_solves(found, matrix, b, tolerance=1e-10):
    for x, dense in zip(found, (matrix.toarray(), matrix.toarray().T), strict=True):
        expected = np.linalg.solve(dense, b)
        assert x.dtype == b.dtype
        np.testing.assert_allclose(node.cpu(x), expected, atol=tolerance * abs(expected).max())


MATRIX = mixed()
B = np.random.default_rng(1).normal(size=MATRIX.shape[0])


@pytest.mark.parametrize("dtype", [np.float64, *long(np.float32)])
def test_a_solution_is_right_or_nan(dtype, xp):
    structure, b = SparseStructure(MATRIX != 0), B.astype(dtype)
    compiled, tolerance = node.jit(both_ways(structure)), 3e3 * np.finfo(dtype).eps

    def solved(entries, b=b):
        return node.cpu(compiled(xp.asarray(entries, dtype), xp.asarray(b, dtype)))

    entries = structure.compress(MATRIX)
    assert_solves(solved(entries), MATRIX, b, tolerance)
    units = 10.0 ** np.random.default_rng(2).integers(-12, 12, len(b))
    x, _ = solved(entries * units[structure.rows], b * units)
    _, y = solved(entries * units[structure.rows])
    assert_solves([x, (y * units).astype(dtype)], MATRIX, b, tolerance)
    assert not np.any(solved(entries, 0 * b))
    assert np.isfinite(solved(entries, np.finfo(dtype).tiny * b)).all()
    for spoilt in (0.0, np.nan, np.inf):
        assert np.isnan(solved(np.where(structure.columns == 3, spoilt, entries))).all()
    assert np.isnan(solved(entries, np.where(np.arange(len(b)) == 7, np.nan, b))).all()
    # Weaker and weaker pivots are mended at first, and in the end may be refused.
    is_pivot, refused = (structure.rows == structure.columns) & (structure.rows < 81), []
    skew = np.where(structure.rows < 81, np.sign(structure.rows - structure.columns), entries)
    for weight in 10.0 ** np.arange(-1, -13, -1):
        weak = np.where(is_pivot, weight, skew * np.where(structure.rows % 9 == 4, 1.5, 1))
        matrix = sparse.csr_array((weak, (structure.rows, structure.columns)))
        for x, own in zip(solved(weak), (matrix, matrix.T)):
            refused.append(np.isnan(x).all())
            assert refused[-1] or abs(own @ x - b).max() < 10 * tolerance * abs(x).max()
    assert not any(refused[:4])


@pytest.mark.parametrize(
    "backend",
    [
        *long("sse2", "clang", "emulator", "kernels"),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-kernels")),
    ],
)
def test_every_backend_solves(backend):
    structure = SparseStructure(MATRIX != 0)
    found = backends.run(backend, both_ways(structure), (structure.compress(MATRIX), B))
    assert_solves(found, MATRIX, B)


@pytest.mark.parametrize("seed", range(4))
def test_the_gpus_array_operations_solve_random_patterns(seed):
    matrix = scattered(20 + 17 * seed, 1 + seed % 3, seed)
    structure, b = SparseStructure(matrix != 0), B[: matrix.shape[0]]
    factors = SparseFactor(structure.plan)(lift(structure.compress(matrix)))
    found = [SparseSubstitute(structure.plan, way)(lift(b), factors) for way in (False, True)]
    assert_solves([x.known() for x in found], matrix, b)


def test_superlu_solves_eagerly_whatever_the_pivots():
    matrix = scattered(40, 4, 1)
    structure = SparseStructure(sparse.csr_array(matrix + sparse.identity(40) != 0))
    solve, entries = both_ways(structure), structure.compress(matrix)
    for scale in (1, 2):
        assert_solves([x.known() for x in solve(scale * entries, B[:40])], scale * matrix, B[:40])
    for spoilt in (entries * (structure.columns != 3), entries * np.nan):
        assert np.isnan([x.known() for x in solve(spoilt, B[:40])]).all()


@pytest.mark.gpu
def test_a_matrix_on_the_host_serves_a_vector_on_the_gpu():
    structure = SparseStructure(MATRIX != 0)
    found = both_ways(structure)(structure.compress(MATRIX), node.gpu(B))
    assert_solves([x.known() for x in found], MATRIX, B)


def test_the_failsafe_form_solves_what_fixed_pivots_cannot(xp):
    matrix, b = (
        grid(12, (-1.0, 1e-9, 1.0))
        + grid(12, (-0.3, 0.0, 0.3)).multiply(sparse.diags([1.0, 1.0], [-1, 1], (144, 144))),
        B[:144],
    )
    fixed = SparseStructure(matrix != 0, None, lambda: DenseStructure(144))
    solve = node.jit(lambda *x: (both_ways(fixed)(*x), both_ways(fixed.failsafe)(*x)))
    refused, found = node.cpu(solve(xp.asarray(fixed.compress(matrix)), xp.asarray(b)))
    assert np.isnan(refused).all()
    assert_solves(found, matrix, b)


@pytest.mark.long
def test_the_members_of_a_map_share_factors_that_were_made_outside_it():
    matrix, rows = grid(6), B[:216].reshape(6, 36)
    structure = SparseStructure(matrix != 0)

    def solve(entries, rows):
        system = Factored(structure, entries)
        return node.vmap(system.solve)(rows)

    found = node.jit(solve)(structure.compress(matrix), rows)
    np.testing.assert_allclose(found @ matrix.T, rows, atol=1e-12)


def test_a_matching_fills_the_diagonal_and_moves_few_rows():
    pattern = MATRIX != 0
    rows = matched_rows(pattern)
    assert pattern[rows].diagonal().all() and sorted(rows) == list(range(len(rows)))
    assert (rows != np.arange(len(rows))).sum() == 2 * 12
    singular = sparse.csr_array(np.array([[0, 1, 1], [0, 1, 1], [0, 1, 0]], bool))
    assert sorted(matched_rows(singular)) == [0, 1, 2]


def test_the_factors_of_a_grid_are_far_smaller_than_its_band():
    assert Pivots(grid(64) != 0).nodes.stored < 0.4 * 64**2 * (2 * 64 + 1)


def _graph(n):
    structure = SparseStructure(grid(n) != 0)
    return backends.traced(both_ways(structure), (structure.compress(grid(n)), np.ones(n * n)))[1]


def test_the_source_does_not_grow_with_the_pattern():
    small, large = (len("".join(building.generate(prepare(_graph(n)), 32)[0])) for n in (10, 50))
    assert large < 1.05 * small


@pytest.mark.long
def test_nvrtc_compiles_it():
    built, log = backends.compile_with_nvrtc(backends.cuda_source(_graph(40)))
    assert built, log
