"""Seeded random solves against SciPy, and proof that a missing derivative would be seen."""

import pytest

import neuralode as node
from support.fuzzing_solves import Model, mismatch
from support.marks import long


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", [2, 4, 7, *long(0, 1, 3, 5, 6)])
def test_the_value_and_a_derivative_are_scipys(seed, device):
    assert mismatch(seed, device) is None


@pytest.mark.gpu
def test_a_warp_that_a_branch_has_split_is_whole_again_in_a_call():
    assert mismatch(301, "gpu") is None


def test_a_missing_derivative_is_caught(monkeypatch):
    dose = Model.dose
    monkeypatch.setattr(
        Model, "dose", lambda self, u, p, t, amount: dose(self, u, p, node.stop_gradient(t), amount)
    )
    assert mismatch(2, "cpu") is not None
