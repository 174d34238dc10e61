"""What commit f2d65f2 saved opens whole, and its checkpoints resume. record.py wrote the files."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import record

import neuralode as node
from neuralode.tracing import trees
from neuralode.training import first_order

FOLDER = Path(__file__).with_name("f2d65f2")
TREES = ("plain", "settings", "solutions", "results")
TIMES = np.array([1.0, 0.0, 0.5])

pytestmark = pytest.mark.filterwarnings("error:.*came back as a dict")


def load(name):
    return node.load(FOLDER / f"{name}.npz", classes=[record.Relax, record.Pair])


def class_names(path):
    """The module and name under which a file lists each of our classes."""
    found = set()

    def note(entry):
        if "record" in entry and entry["record"][0].startswith("neuralode"):
            found.add(tuple(entry["record"][:2]))
        return entry

    with np.load(path) as file:
        json.loads(file["manifest"].tobytes(), object_hook=note)
    return found


@pytest.mark.parametrize("name", record.trees())
def test_a_tree_opens_as_it_was_saved(name):
    (found, structure), (leaves, expected) = map(trees.flatten, (load(name), record.trees()[name]))
    assert structure == expected
    for a, b in zip(found, leaves):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("name", TREES)
def test_classes_keep_their_names_in_files(name, tmp_path):
    """A class that moves, or is renamed, needs a line in `storage._STORED_AS`."""
    node.save(tmp_path / "again.npz", load(name))
    assert class_names(tmp_path / "again.npz") >= class_names(FOLDER / f"{name}.npz")


def test_the_files_hold_every_exported_dataclass():
    stored = {kind for name in TREES for _, kind in class_names(FOLDER / f"{name}.npz")}
    exported = [path.split(".") for path in json.loads((FOLDER / "interface.json").read_text())]
    kinds = {
        name
        for *_, name in exported
        if dataclasses.is_dataclass(getattr(node, name, None) or getattr(node.pde, name, None))
    }
    assert kinds - stored == {"LeastSquaresResult"}  # it holds a function, so `save` refuses it


def test_solutions_answer_as_they_did():
    found = load("solutions")
    single, event, ensemble = found["single"], found["event"], found["ensemble"]
    assert all(type(found[name]) is node.Solution for name in found.keys() - {"stats"})
    np.testing.assert_array_equal(single.t, TIMES)
    np.testing.assert_allclose(single.u[:, 0], np.exp(-2 * TIMES), rtol=1e-8)
    assert (single.retcode, single.success, single.t_final) == ("Success", True, 1.0)
    assert single.stats == found["stats"] and found["stats"].nf > found["stats"].naccept > 0

    assert (event.retcode, event.valid.tolist()) == ("Terminated", [False, True, False])
    assert event.event_times[0][0] == pytest.approx(np.log(2) / 2)
    assert event.event_states[0][0] == pytest.approx([0.5])

    np.testing.assert_allclose(ensemble.u[..., 0], np.exp(-np.outer([1, 3], TIMES)), rtol=1e-8)
    assert ensemble.success.tolist() == [True, True]
    assert (found["failed"].retcode, found["failed"].success) == ("MaxIters", False)


def test_results_answer_as_they_did():
    found = load("results")
    fit = found["fit"]
    assert type(fit) is node.FitResult and fit.converged
    assert fit.minimizer == pytest.approx({"k": 3.0})
    assert (fit.history[0], len(fit.history)) == (4.0, fit.iterations + 1)
    assert (found["band"].lower, found["band"].upper) == (1.0, 2.0)
    assert (str(found["formula"]), found["formula"](1.0)) == ("0", 0)


def resume(name, folder, **options):
    """Go on from the recorded checkpoint, and compare with the recorded unbroken fit."""
    path, seen = shutil.copy(FOLDER / "checkpoints" / f"{name}.npz", folder), []
    fit = record.fit(
        name, checkpoint=path, callback=lambda state, _: seen.append(state.iteration), **options
    )
    unbroken = load("unbroken")[name]
    assert seen == list(range(record.STOPPED_AT + 1, unbroken.iterations + 1)) != []
    # Not to the bit: another processor rounds differently.
    np.testing.assert_allclose(fit.history, unbroken.history, rtol=1e-7)
    for key, value in unbroken.minimizer.items():
        np.testing.assert_allclose(fit.minimizer[key], value, rtol=1e-7)


@pytest.mark.parametrize("name", record.FITS)
def test_a_resumed_fit_ends_where_the_unbroken_one_did(name, tmp_path):
    resume(name, tmp_path)


def grown(kind):
    """The class as it would be with one more option, named like one of `CosineDecay`'s."""
    option = ("steps" if kind is not node.CosineDecay else "cycles", int, 1)
    new = dataclasses.make_dataclass(
        kind.__name__, [option], bases=(kind,), frozen=True, kw_only=True
    )
    new.__module__ = kind.__module__
    return new


def with_new_options(setting):
    if not dataclasses.is_dataclass(setting):
        return setting
    return grown(type(setting))(**{k: with_new_options(v) for k, v in vars(setting).items()})


@pytest.mark.parametrize("name", ["adam_schedule", "bfgs", "lbfgs"])
def test_a_checkpoint_resumes_after_its_optimiser_gains_an_option(name, tmp_path):
    opt = with_new_options(record.FITS[name]["opt"])
    resume(name, tmp_path, opt=opt)
    with pytest.raises(ValueError, match=r"different fit.*steps=2\.0"):
        resume(name, tmp_path, opt=dataclasses.replace(opt, steps=2))


@pytest.mark.parametrize(
    ("name", "opt"),
    [
        ("lbfgs", node.LBFGS()),
        ("adam", node.AdamW(0.1)),
        ("adam_schedule", node.Adam(node.CosineDecay(0.2, 20), betas=(0.8, 0.9))),
        ("adam_then_bfgs", node.Adam(0.01)),
    ],
)
def test_a_stored_setting_is_not_taken_for_the_default(name, opt, tmp_path):
    with pytest.raises(ValueError, match="different fit"):
        resume(name, tmp_path, opt=opt)


def test_a_saved_optimiser_opens_after_it_gains_an_option(monkeypatch):
    monkeypatch.setattr(first_order, "Adam", new := grown(node.Adam))
    (adam,) = [setting for setting in load("settings") if type(setting) is new]
    assert vars(adam) == vars(new(node.CosineDecay(0.1, 20, warmup=2), eps=1e-6))
