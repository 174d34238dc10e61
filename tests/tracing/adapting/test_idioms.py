"""Random programs of Python idioms mean the same traced and plain."""

import pytest

from support import fuzzing_idioms, idioms

SEEDS = range(90)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_silent_difference(seed):
    outcomes, names = fuzzing_idioms.check(seed), fuzzing_idioms.write(seed)[1]
    assert set(outcomes) == {"compiled"} or idioms.AWKWARD.keys() & set(names)


def test_the_seeds_reach_every_ordinary_idiom():
    assert {name for seed in SEEDS for name in fuzzing_idioms.write(seed)[1]} >= set(
        idioms.ORDINARY
    )


def test_the_comparison_notices_what_the_checks_would_have(monkeypatch):
    monkeypatch.setattr("neuralode.tracing.adapting.functions.rehearse", lambda *_: None)
    seed = next(k for k in range(1000) if fuzzing_idioms.write(k)[1][-1] == "module identity")
    with pytest.raises(AssertionError, match="Not equal"):
        fuzzing_idioms.check(seed)
