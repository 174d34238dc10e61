"""A convolutional neural ODE on the GPU, which learns how a pattern drifts and coarsens.

It sees pairs of snapshots a short time apart, and then forecasts four times as far from fields
that it has not seen. The truth is the Allen-Cahn equation with a drift, on a periodic grid.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

GAP, BATCHES, EPOCHS = 0.5, 8, 100
ACCURACY = {"rtol": 1e-3, "atol": 1e-4}


def allen_cahn(u, p, t):
    """The axes of `u` are field, row, column and channel."""
    up, down, left, right = (np.roll(u, step, axis) for axis in (1, 2) for step in (1, -1))
    return 0.5 * (up + down + left + right - 4 * u) + 0.5 * (left - right) + u - u**3


def random_fields(rng, count, side):
    k = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    noise = np.fft.rfft2(rng.normal(size=(count, side, side)))
    fields = np.fft.irfft2(noise * np.exp(-((k / rng.uniform(0.08, 0.2, (count, 1, 1))) ** 2)))
    return np.float32(np.tanh(fields / fields.std((1, 2), keepdims=True)))[..., None]


def evolved(f, fields, p, duration):
    return node.solve(node.ODEProblem(f, fields, (0, duration), p), **ACCURACY).u_final


def main(rng, put, batch, side, channels):
    network = node.Chain(
        node.Conv2d(1, channels, 3, node.silu, padding="periodic"),
        node.Conv2d(channels, channels, 3, node.silu, padding="periodic"),
        node.Conv2d(channels, 1, 1),
    )

    def learned(u, p, t):
        return network(p, u)

    def loss(p, before, after):
        return np.mean((evolved(learned, before, p, GAP) - after) ** 2)

    starts = [put(random_fields(rng, batch, side)) for _ in range(BATCHES)]
    pairs = [(before, evolved(allen_cahn, before, None, GAP)) for before in starts]
    opt, began = node.Adam(node.CosineDecay(0.005, steps=EPOCHS * BATCHES)), time.perf_counter()
    fit = node.sciml_train(loss, put(network.init(rng, np.float32)), opt, pairs, epochs=EPOCHS)
    seconds = time.perf_counter() - began

    unseen = put(random_fields(rng, batch, side))
    true = node.cpu(evolved(allen_cahn, unseen, None, 4 * GAP))
    forecast = node.cpu(evolved(learned, unseen, fit.minimizer, 4 * GAP))

    figure = Figure(figsize=(12, 3.2), layout="constrained")
    *panels, history = figure.subplots(1, 4)
    shown = {"An unseen field": node.cpu(unseen), "What it becomes": true, "Forecast": forecast}
    for axes, (title, fields) in zip(panels, shown.items()):
        axes.imshow(fields[0, ..., 0], cmap="RdBu", vmin=-1, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    plot_loss(fit, history).set(title="Loss on each batch")
    error, change = (float(np.linalg.norm(x - true)) for x in (forecast, node.cpu(unseen)))
    return {"train_loss": fit.minimum, "forecast_error": error / change, "seconds": seconds}, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu is smaller")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    sizes = (16, 64, 64) if args.device == "gpu" else (2, 16, 16)  # batch, side, channels
    results, figure = main(np.random.default_rng(args.seed), getattr(node, args.device), *sizes)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "convolutional.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
