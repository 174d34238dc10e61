import numpy as np
import pytest

import neuralode as node

START = {"a": np.array([3.0, 0.0]), "b": 4.0}
NAN = float("nan")


def bowl(p, centre=0.0):
    return 0.5 * (np.sum((p["a"] - centre) ** 2) + (p["b"] - centre) ** 2)


def train(data, **options):
    return node.sciml_train(bowl, START, node.Adam(0.1), data, **options)


def assert_same_end(fit, other):
    assert (fit.history.tolist(), fit.minimum) == (other.history.tolist(), other.minimum)
    np.testing.assert_equal(fit.minimizer, other.minimizer)


def test_the_norm_is_over_all_leaves_and_a_short_gradient_is_left_alone(xp):
    seen = []
    node.sciml_train(
        bowl,
        START | {"a": xp.asarray(START["a"])},
        node.Descent(0.5),
        maxiters=5,
        clip_norm=2,
        callback=lambda state, _: seen.append([float(state.p["a"][0]), float(state.grad["b"])]),
    )
    np.testing.assert_allclose(seen, np.outer([4, 3, 2, 1, 0.5], [0.6, 0.8]))


def test_adam_sees_only_the_clipped_gradient_even_if_its_square_overflows():
    def fit(slopes, **options):
        return node.sciml_train(lambda p, c: c * p, 0.0, node.Adam(1), slopes, epochs=1, **options)

    clipped = fit([0.5, -1e200, 0.0, 3.0], clip_norm=1)
    assert clipped.minimizer == pytest.approx(fit([0.5, -1.0, 0.0, 1.0]).minimizer, rel=1e-14)


def test_the_default_optimiser_clips_its_first_stage():
    assert node.sciml_train(bowl, START, maxiters=10, clip_norm=0.1).minimum < 1e-20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt": node.BFGS(), "clip_norm": 1}, "BFGS .* no clip_norm"),
        ({"opt": node.LBFGS(), "clip_norm": 1}, "LBFGS .* no clip_norm"),
        ({"opt": node.SciPy("CG"), "clip_norm": 1}, "SciPy .* no clip_norm"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"clip_norm": NAN}, "clip_norm must be"),
        ({"opt": node.BFGS(), "skip_failures": 1}, "skip_failures .* there is none"),
        ({"data": [0.0], "skip_failures": -1}, "skip_failures must be"),
        ({"data": [0.0], "skip_failures": 0.5}, "skip_failures must be"),
    ],
)
def test_an_option_without_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        node.sciml_train(bowl, START, **options)


@pytest.mark.parametrize("compile", [True, False])
def test_a_fit_goes_as_if_the_failing_batches_were_not_there(compile):
    fit = train([NAN, 1.0, NAN, NAN, 2.0, NAN], epochs=3, skip_failures=2, compile=compile)
    assert_same_end(fit, train([1.0, 2.0], epochs=3, compile=compile))
    assert (fit.skipped, fit.iterations) == (12, 6) and "Skipped 12 batches" in fit.message


def test_failures_past_the_last_epoch_do_not_lengthen_a_run_of_them():
    assert train([NAN, 1.0, NAN], epochs=1, skip_failures=1).message.startswith("Reached epochs")


def test_too_many_in_a_row_end_the_fit_and_name_the_batch():
    with pytest.warns(UserWarning, match="batch 4 of epoch 0, and more than skip_failures=2"):
        fit = train([1.0, 2.0, NAN, NAN, NAN, 3.0], epochs=1, skip_failures=2)
    assert (fit.iterations, fit.skipped) == (1, 2)
    with pytest.warns(UserWarning, match="skip_failures=n"):
        assert train([1.0, NAN], epochs=1).skipped == 0
    with pytest.raises(ValueError, match=r"(?s)nan at p0.*more than skip_failures=3"):
        train([NAN], skip_failures=3)


def test_a_failed_solve_is_skipped_and_a_step_too_long_is_shortened():
    def loss(k, u0):
        problem = node.ODEProblem(lambda u, k, t: k * u * u, u0, (0, 1), k)
        return -node.solve(problem, node.Tsit5(), maxiters=30).u_final

    # u = u0 / (1 - k u0 t), whose gradient at the start is 4: the full step passes the pole.
    options = {"epochs": 1, "skip_failures": 1, "compile": False}
    fit = node.sciml_train(loss, 0.5, node.Descent(0.15), [1.0, 9.0], **options)
    assert (fit.skipped, fit.minimizer) == (1, pytest.approx(0.8, rel=1e-3))


def test_a_checkpoint_keeps_the_count_and_the_place(tmp_path):
    def batches(epoch):
        return np.roll([NAN, 1.0, 2.0, NAN], epoch).tolist()

    options = {"skip_failures": 3, "clip_norm": 1.0}
    unbroken, path = train(batches, epochs=4, **options), tmp_path / "fit.npz"
    for epochs in (1, 1, 2, 4):
        train(batches, epochs=epochs, checkpoint=path, callback=lambda *_: True, **options)
        fit = train(batches, epochs=epochs, checkpoint=path, **options)
        assert fit.skipped == 2 * epochs
    assert_same_end(fit, unbroken)
    with pytest.raises(ValueError, match=r"has clip_norm=1\.0 where this one has nothing"):
        train(batches, checkpoint=path)


def test_a_fit_that_a_batch_ended_resumes_with_skipping(tmp_path):
    data, options = [1.0, 2.0, NAN, 3.0], {"epochs": 2, "checkpoint": tmp_path / "fit.npz"}
    with pytest.warns(UserWarning, match="ended early"):
        train(data, **options)
    assert_same_end(train(data, skip_failures=1, **options), train([1.0, 2.0, 3.0], epochs=2))
