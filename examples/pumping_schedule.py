"""Recover when a pump ran, and where a siphon starts, from the level of a reservoir.

    h' = pump(t) - seepage √h - siphon(h)

The pump runs twice a day, on a timer whose settings nobody wrote down. Above some level a siphon
starts. The model is written with plain `if`s: each switch is found, and its time has a derivative.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

HOURS, NOISE = np.linspace(0, 48, 97), 0.01
TRUE = {"on": np.array([5.5, 16.2]), "off": np.array([8.0, 20.5]), "rate": 0.4, "siphon": 1.3}
GUESS = {"on": np.array([4.0, 15.0]), "off": np.array([9.0, 22.0]), "rate": 0.3, "siphon": 1.0}


def reservoir(h, p, t):
    change = -0.1 * np.sqrt(h)
    for on, off in zip(p["on"], p["off"]):
        if on <= t % 24 < off:
            change += p["rate"]
    if h > p["siphon"]:
        change -= 0.12
    return change


def levels(p, hours=HOURS):
    return node.solve(node.ODEProblem(reservoir, 0.5, (0, 48), p), saveat=hours).u


def main(rng):
    data = levels(TRUE) + NOISE * rng.normal(size=HOURS.shape)
    fit = node.sciml_train(lambda p: np.mean((levels(p) - data) ** 2), GUESS, node.BFGS())
    p, fine = fit.minimizer, np.linspace(0, 48, 961)

    figure = Figure(figsize=(11, 4), layout="constrained")
    series, history = figure.subplots(1, 2, width_ratios=[2, 1])
    series.plot(HOURS, data, "o", color="0.4", markersize=3, label="measured")
    series.plot(fine, levels(GUESS, fine), ":", color="0.6", label="first guess")
    series.plot(fine, levels(p, fine), label="fit")
    series.axhline(p["siphon"], color="C1", linewidth=1, label="siphon")
    for day in (0, 24):
        for on, off in zip(p["on"], p["off"]):
            series.axvspan(day + on, day + off, alpha=0.1)
    series.set(title="Level, and when the pump ran", xlabel="time (h)", ylabel="h (m)")
    series.legend()
    plot_loss(fit, history).set(title="Loss")
    results = {name: np.asarray(x).tolist() for name, x in p.items()}
    return results | {"fit_error": np.sqrt(fit.minimum)}, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "pumping_schedule.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
