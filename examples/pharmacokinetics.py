"""Learn how a drug is eliminated from a population in which everyone is dosed differently.

    gut' = -k gut,   c' = k gut / volume - clearance(c) c

Each subject has a weight, a number of tablets with their own times and sizes, and blood samples at
their own times with 5% noise. All share the rate of absorption k, the volume per kilogram, and a
network for the clearance, which in truth saturates. The subjects are solved as one ensemble.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_function, plot_loss

SUBJECTS, HOURS, NOISE = 40, 48.0, 0.05
TRUE = {"log_absorption": np.log(1.2), "log_volume": np.log(0.6)}  # 1/h, L/kg
GUESS = {"log_absorption": np.log(0.5), "log_volume": np.log(1.0)}
net = node.MLP([1, 6, 1])


def true_clearance(c, p):
    return 0.03 + 1.0 / (3.0 + c)


def learned_clearance(c, p):
    return 0.1 * np.exp(net(p["net"], c[..., None] / 10 - 1)[..., 0])


def swallow(u, p, t, milligrams):
    return u + np.array([milligrams, 0.0])


def concentrations(clearance, p, study, times):
    """In mg/L, with a row for each subject. It is NaN where `times` is."""

    def rhs(u, p, t):
        gut, c = u
        absorbed = np.exp(p["log_absorption"]) * gut
        return [-absorbed, absorbed / (np.exp(p["log_volume"]) * p["kg"]) - clearance(c, p) * c]

    problem = node.ODEProblem(rhs, np.zeros(2), (0.0, HOURS), p)
    population = node.EnsembleProblem(problem, p={"kg": study["kg"]})
    tablets = node.TimedEvent(study["dosed"], swallow, study["milligrams"])
    return node.solve(population, saveat=times, events=[tablets]).u[:, :, 1]


def ragged(rng, rows, fewest):
    """The rows cut to random lengths, and padded with NaN."""
    lengths = rng.integers(fewest, rows.shape[1] + 1, size=(len(rows), 1))
    return np.where(np.arange(rows.shape[1]) < lengths, rows, np.nan)


def main(rng):
    study = {
        "kg": rng.uniform(50, 100, SUBJECTS),
        "dosed": ragged(rng, np.arange(4) * rng.uniform(6, 12, (SUBJECTS, 1)), 2),
        "milligrams": rng.choice([100.0, 200.0, 400.0, 600.0], (SUBJECTS, 4)),
    }
    sampled = ragged(rng, rng.uniform(0.2, 40, (SUBJECTS, 12)), 6)
    taken = ~np.isnan(sampled)
    data = concentrations(true_clearance, TRUE, study, sampled)
    data = data * np.exp(NOISE * rng.normal(size=data.shape))

    def loss(p):
        predicted = concentrations(learned_clearance, p, study, sampled)
        return np.mean(np.log(predicted[taken] / data[taken]) ** 2)

    fit = node.sciml_train(loss, GUESS | {"net": net.init(rng)}, node.BFGS(), maxiters=100)
    p, hours = fit.minimizer, np.linspace(0, HOURS, 481)
    curves = concentrations(learned_clearance, p, study, hours)
    c = np.linspace(*np.percentile(data[taken], [5, 95]), 100)
    found, true = learned_clearance(c, p), true_clearance(c, p)

    figure = Figure(figsize=(13, 4), layout="constrained")
    series, law, history = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    for k in range(4):
        series.plot(hours, curves[k], color=f"C{k}")
        series.plot(sampled[k], data[k], "o", color=f"C{k}", markersize=4)
    series.set(title=f"Four of {SUBJECTS} subjects", xlabel="time (h)", ylabel="c (mg/L)")
    plot_function(found, c, law, truth=true)
    law.set(title="Clearance, shared by all", xlabel="c (mg/L)", ylabel="1/h")
    plot_loss(fit, history).set(title="Loss")
    results = {
        "fit_error": np.sqrt(fit.minimum),
        "absorption": np.exp(p["log_absorption"]),
        "volume": np.exp(p["log_volume"]),
        "clearance_error": np.max(np.abs(found / true - 1)),
    }
    return results, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "pharmacokinetics.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
