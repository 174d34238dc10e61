"""Each example runs as a copy, from another folder, and its results are checked."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from support.marks import long

pytest.importorskip("matplotlib")
ROOT = Path(__file__).resolve().parents[2]
CORES = ROOT.parent / "shared" / "data" / "diffusion_sorption"
BORON = CORES.parent / "columns" / "glendale_boron.csv"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, *arguments, picture=None):
        script = shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--out", "new/folder"])
        runpy.run_path(script, run_name="__main__")
        out = tmp_path / "new" / "folder"
        assert (out / f"{picture or name}.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((out / "results.json").read_text())

    return run


@pytest.mark.parametrize(
    "flags", ["", *long("--vjp tape", "--learn-stencil", "--sensealg interpolating --seed 1")]
)
def test_diffusion_sorption(run, flags, xp):
    device = "cpu" if xp is np else "gpu"
    results = run("diffusion_sorption", "--device", device, *flags.split(), picture="breakthrough")
    assert results["train_mse"] <= 1e-5
    assert results["extrapolation_mse"] <= 1e-6
    assert results["test_mse"] <= 1e-6
    assert results["retardation_error"] <= 0.1


@pytest.mark.long
@pytest.mark.skipif(not CORES.is_dir(), reason="needs the laboratory workbooks")
def test_tce_cores(run):
    results = run("tce_cores", CORES, picture="breakthrough")
    assert results["core2_nmse"] <= 5e-4 and results["core1_nmse"] <= 1.5e-3
    assert min(results["retardation"]) >= 1 and max(np.diff(results["retardation"])) <= 0
    # The optimum that SciPy finds on 40 cells.
    assert results["freundlich_k_f"] == pytest.approx(5.84e-4, rel=0.01)
    assert results["freundlich_n"] == pytest.approx(0.935, abs=0.01)
    assert results["freundlich_delta_aic"] == 0 < results["delta_aic"]
    assert results["linear_core2_nmse"] > results["langmuir_core2_nmse"] > results["core2_nmse"]
    width = np.subtract(results["upper"], results["lower"])
    informed, free = np.interp([0.4, 1.5], results["c"], width)
    assert free > 3 * informed > 0


def test_tce_cores_says_where_the_data_are_published(run):
    with pytest.raises(SystemExit, match=r"github\.com/CognitiveModeling/finn"):
        run("tce_cores", "nowhere")


def test_spiral(run):
    assert run("spiral")["mse"] < 1e-4


def test_lotka_volterra(run, capsys):
    results = run("lotka_volterra")
    assert results["fit_error"] < 0.012  # the noise is 0.01
    assert results["term_error"] < 0.05 and results["forecast_error"] < 0.2
    assert capsys.readouterr().out.splitlines()[-1].startswith("y' = -1.8 y + 0.")


def test_lotka_volterra_recovers_the_two_interactions_and_no_others():
    main = runpy.run_path(ROOT / "examples" / "lotka_volterra.py")["main"]
    expected = [pytest.approx({"x y": rate}, rel=0.05) for rate in (-0.9, 0.8)]
    found = [main(np.random.default_rng(seed))[0]["terms"] for seed in range(10)]
    assert sum(terms == expected for terms in found) >= 8


def test_fisher_kpp(run):
    results = run("fisher_kpp")
    assert results["reaction_error"] < 0.005
    np.testing.assert_allclose(results["stencil"], [1, -2, 1], atol=0.02)


def test_classifier(run):
    assert run("classifier")["test_accuracy"] > 0.97


def test_neural_cde(run, xp):
    results = run("neural_cde", "--device", "cpu" if xp is np else "gpu", "--epochs", 2)
    assert results["test_accuracy"] > 0.9


def test_convolutional(run, xp):
    assert run("convolutional", "--device", "cpu" if xp is np else "gpu")["forecast_error"] < 0.1


def test_normalising_flow(run, xp):
    results = run("normalising_flow", "--steps", 80, "--device", "cpu" if xp is np else "gpu")
    assert results["kl_divergence"] < 0.7  # the best normal distribution has 1.35
    assert results["total_probability"] == pytest.approx(1, abs=0.02)


def test_neural_sde(run, xp):
    results = run("neural_sde", "--steps", 200, "--device", "cpu" if xp is np else "gpu")
    assert results["wasserstein"] < 0.1 and results["noise"] == pytest.approx(0.5, abs=0.07)


def test_delayed_feedback(run):
    results = run("delayed_feedback")
    assert results["lag"] == pytest.approx(12, abs=0.1) and results["feedback_error"] < 0.005


def test_stiff_kinetics(run):
    results = run("stiff_kinetics")
    assert results["fit_error"] < 0.012  # the noise is 0.01
    assert results["rate_error"] < 0.05 and results["hidden_species_error"] < 0.05


def test_sorption_fine_grid(run):
    results = run("sorption_fine_grid")
    assert results["k_f"] == pytest.approx(3.5e-4, rel=0.01)
    assert results["n"] == pytest.approx(0.874, abs=0.01)
    assert results["order"] == pytest.approx(2, abs=0.1) and results["grid_error"] < 1e-4
    assert results["explicit_steps"] > 100 * results["steps"]


def test_pharmacokinetics(run):
    results = run("pharmacokinetics")
    assert results["fit_error"] < 0.055  # the noise is 0.05
    assert [results["absorption"], results["volume"]] == pytest.approx([1.2, 0.6], rel=0.05)
    assert results["clearance_error"] < 0.05


def test_bouncing_ball(run):
    results = run("bouncing_ball")
    found = [results[name] for name in ("height", "drag", "restitution")]
    assert found == pytest.approx([2.0, 0.12, 0.85], abs=0.005)
    assert results["impacts"] == 4 and results["impact_time_error"] < 2e-3


def test_pumping_schedule(run):
    results = run("pumping_schedule")
    assert results["on"] + results["off"] == pytest.approx([5.5, 16.2, 8.0, 20.5], abs=0.1)
    assert [results["rate"], results["siphon"]] == pytest.approx([0.4, 1.3], abs=0.02)
    assert results["fit_error"] < 0.012  # the noise is 0.01


def test_latent_ode(run, xp):
    results = run("latent_ode", "--device", "cpu" if xp is np else "gpu", "--epochs", 30)
    assert results["fit_error"] < 0.35  # the series themselves are of size 0.55


@pytest.mark.long
def test_column(run):
    results = run("column", "--cells", 40, "--maxiters", 3)
    found = [results[name] for name in ("D", "R", "beta", "omega")]
    assert found == pytest.approx([48, 2.0, 0.6, 0.4], rel=0.15)
    assert results["two regions: delta_aic"] == 0 < results["network: delta_aic"]


@pytest.mark.long
@pytest.mark.skipif(not BORON.is_file(), reason="needs the measured curve")
def test_column_finds_that_the_sorption_of_boron_is_not_linear(run):
    constants = "--length 30 --velocity 38.5 --pulse 6.494 --pore-volumes".split()
    results = run("column", BORON, *constants)
    assert results["network: delta_aic"] == 0 < results["two regions: delta_aic"]
