"""Batches from a source that has no end, or no length."""

import itertools

import numpy as np
import pytest

import neuralode as node


def counting():
    for k in range(10_000):
        yield float(k)
    pytest.fail("the fit read on and on")


class Stream:
    def __iter__(self):
        return counting()


def follow(data, **options):
    """Each update moves p onto its batch."""
    return node.sciml_train(lambda p, y: (p - y) ** 2, -1.0, node.Descent(0.5), data, **options)


@pytest.mark.parametrize("make", [counting, Stream, lambda: lambda epoch: counting()])
def test_maxiters_ends_a_fit_on_endless_batches(make):
    fit = follow(make(), maxiters=10)
    assert (fit.iterations, fit.minimizer) == (10, 9)
    assert np.isfinite(fit.minimum)


def test_so_it_does_with_epochs_too():
    assert follow(Stream(), maxiters=10, epochs=2).iterations == 10


@pytest.mark.parametrize(
    ("data", "options"),
    [(np.arange(300.0), {"maxiters": 0}), (lambda _: map(float, range(300)), {"epochs": 0})],
)
def test_data_that_must_end_are_judged_whole(data, options):
    assert follow(data, **options).minimum == pytest.approx(np.mean((np.arange(300) + 1) ** 2))


def test_a_generator_may_last_just_long_enough_but_no_less():
    fit = follow(itertools.islice(counting(), 10), maxiters=10)
    assert (fit.iterations, fit.minimizer, fit.minimum) == (10, 9, 0)
    with pytest.raises(ValueError, match="ran out after 10 batches"):
        follow(itertools.islice(counting(), 10), maxiters=11)
    with pytest.raises(TypeError, match="again in each epoch"):
        follow(counting(), epochs=2)


def test_a_new_generator_resumes_a_checkpoint(tmp_path):
    for maxiters in (4, 10):
        fit = follow(counting(), maxiters=maxiters, checkpoint=tmp_path / "fit.npz")
    assert fit.history.tolist() == follow(counting(), maxiters=10).history.tolist()


def test_a_bootstrap_takes_only_the_starts_that_it_needs():
    fit = node.least_squares(lambda p: p - np.arange(5.0), 0.0)
    assert len(node.bootstrap(fit, 3, starts=counting())) == 3
