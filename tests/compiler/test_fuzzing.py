"""Seeded random programs on every back end, and proof that the fuzzer sees planted faults."""

import numpy as np
import pytest

from neuralode.compiler import building, text
from support.backends import BACKENDS, each_backend, with_compiler
from support.fuzzing import fuzz


@pytest.fixture(autouse=True)
def quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


@each_backend()
@pytest.mark.parametrize("batch", range(3))
def test_random_programs_agree(backend, batch):
    first = 1000 * list(BACKENDS).index(backend) + 10 * batch
    assert fuzz(backend, range(first, first + 10)) == []


def test_a_wrong_operator_is_caught(monkeypatch):
    monkeypatch.setitem(text.OPERATORS, "subtract", "+")
    monkeypatch.setitem(BACKENDS, "faulty", with_compiler("gcc"))
    monkeypatch.setattr(building, "cached", lambda key, make: make())
    assert fuzz("faulty", range(5)) != []


def test_missing_barriers_are_caught(monkeypatch):
    monkeypatch.setattr(building, "place_barriers", lambda program: None)
    assert fuzz("emulator", range(5)) != []
