"""A neural SDE learns a double well from snapshots of a population.

The data are unlabelled samples at a few times, with no paths. A network is the drift, and the
strength of the noise is fitted with it. The loss is the Wasserstein distance at each time, which in
one dimension compares sorted samples. Each step of the fit draws new paths.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import wasserstein_distance

import neuralode as node

PATHS, STEPS, DT, START, NOISE = 512, 500, 0.04, 0.2, 0.5
TIMES = np.array([0.2, 0.6, 1.2, 3.0])
net = node.MLP([1, 16, 1])


def true_drift(u, p, t):
    return u - u**3


def drift(u, p, t):
    return net(p["drift"], u) - u


def diffusion(u, p, t):
    return p["noise"]


def snapshots(f, p, count, seed, dt=DT):
    """A row of `count` samples for each time."""
    starts = np.full((count, 1), START, np.float32)
    members = node.EnsembleProblem(node.SDEProblem(f, diffusion, starts[0], (0, 3), p), u0=starts)
    return node.solve(members, dt=dt, seed=seed, saveat=TIMES).u[..., 0].T


def main(rng, put, steps=STEPS):
    truth = {"noise": np.float32(NOISE)}
    data = snapshots(true_drift, truth, 20 * PATHS, rng.integers(2**31), DT / 10)
    quantiles = put(np.float32(np.quantile(data, (np.arange(PATHS) + 0.5) / PATHS, axis=1).T))

    def loss(p):
        return np.mean(abs(np.sort(snapshots(drift, p, PATHS, rng.integers(2**31))) - quantiles))

    start = put({"drift": net.init(rng, np.float32), "noise": np.float32(1.0)})
    opt, began = node.Adam(node.CosineDecay(0.05, steps=steps)), time.perf_counter()
    fit = node.sciml_train(loss, start, opt, maxiters=steps, constraints={"noise": node.Positive()})
    seconds, p = time.perf_counter() - began, node.cpu(fit.minimizer)
    samples = snapshots(drift, p, 20 * PATHS, 0)

    figure = Figure(figsize=(13, 2.8), layout="constrained")
    *histograms, field = figure.subplots(1, len(TIMES) + 1)
    for axes, t, seen, made in zip(histograms, TIMES, data, samples):
        axes.hist(seen, 50, range=(-2, 2), density=True, color="0.8", label="data")
        axes.hist(made, 50, range=(-2, 2), density=True, histtype="step", label="fit")
        axes.set(title=f"t = {t}", xlabel="u")
    histograms[0].legend()
    u = np.linspace(-1.2, 1.2, 50, dtype=np.float32)[:, None]
    field.plot(u, true_drift(u, None, 0), "--", color="0.4", label="true")
    field.plot(u, drift(u, p, 0), label="learned")
    field.set(title="Drift", xlabel="u")
    field.legend()
    return {
        "wasserstein": float(max(map(wasserstein_distance, data, samples))),
        "noise": float(p["noise"]),
        "drift_error": float(np.sqrt(np.mean((drift(u, p, 0) - true_drift(u, None, 0)) ** 2))),
        "seconds": seconds,
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--steps", type=int, default=STEPS, help="of the optimiser")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed), getattr(node, args.device), args.steps)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "neural_sde.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
