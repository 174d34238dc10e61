"""A latent ODE learns irregularly sampled oscillations (after Chen et al. 2018, arXiv:1806.07366).

A GRU reads each series backward, and gives a distribution for its latent state at t = 0. A neural
ODE carries a draw from that forward, and a linear layer turns it into the observed value. Every
series has its own times, so `vmap` gives each a solve of its own.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

SERIES, POINTS, BATCH, EPOCHS = 1024, 30, 64, 250
LATENT, HIDDEN, END, NOISE = 4, 24, 6.0, 0.1
ACCURACY = {"rtol": 1e-3, "atol": 1e-4}
LAYERS = {
    "gru": node.GRU(2, HIDDEN),
    "posterior": node.Dense(HIDDEN, 2 * LATENT),
    "field": node.MLP([LATENT, 32, 32, LATENT]),
    "decoder": node.Dense(LATENT, 1),
}


def oscillations(rng, count):
    """The times and noisy values of each series, and a function that gives the true ones."""
    ranges = (0.6, 1.4), (1.2, 2.2), (0, 2 * np.pi)
    amplitude, frequency, phase = (rng.uniform(*x, (count, 1)) for x in ranges)

    def truth(times):
        return amplitude * np.exp(-0.1 * times) * np.sin(frequency * times + phase)

    times = np.sort(rng.uniform(0, END, (count, POINTS)))
    return np.float32(times), np.float32(truth(times) + NOISE * rng.normal(size=times.shape)), truth


def initial_weights(rng):
    return {name: layer.init(rng, np.float32) for name, layer in LAYERS.items()}


def encode(weights, times, values):
    """The mean of one series' latent state at t = 0, and the logarithm of its spread."""
    gaps = np.diff(times, prepend=np.float32(0))
    hidden = LAYERS["gru"](weights["gru"], np.stack([values, gaps], axis=-1)[::-1])[-1]
    moments = LAYERS["posterior"](weights["posterior"], hidden)
    return moments[:LATENT], moments[LATENT:] - 2


def field(z, weights, t):
    return LAYERS["field"](weights, z)


def decode(weights, z0, times, end=END):
    problem = node.ODEProblem(field, z0, (0.0, end), weights["field"])
    path = node.solve(problem, saveat=times, **ACCURACY).u
    return LAYERS["decoder"](weights["decoder"], path)[:, 0]


def negative_elbo(weights, times, values, draw):
    """That of one series, less a constant. `draw` holds standard normal numbers."""
    mean, log_spread = encode(weights, times, values)
    predicted = decode(weights, mean + np.exp(log_spread) * draw, times)
    divergence = np.sum(mean**2 + np.exp(2 * log_spread) - 1 - 2 * log_spread) / 2
    return np.sum(((predicted - values) / NOISE) ** 2) / 2 + divergence


def loss(weights, times, values, draws):
    return np.mean(node.vmap(negative_elbo, (None, 0, 0, 0))(weights, times, values, draws))


def main(rng, put, epochs):
    times, values, _ = oscillations(rng, SERIES)

    def batches(epoch):
        shuffler = np.random.default_rng(epoch)
        draws = shuffler.standard_normal((SERIES, LATENT), np.float32)
        order = shuffler.permutation(SERIES).reshape(-1, BATCH)
        return [put((times[rows], values[rows], draws[rows])) for rows in order]

    opt = node.Adam(node.CosineDecay(0.01, steps=epochs * SERIES // BATCH))
    began = time.perf_counter()
    fit = node.sciml_train(loss, put(initial_weights(rng)), opt, batches, epochs=epochs)
    seconds = time.perf_counter() - began

    grid = np.linspace(0, 1.5 * END, 181)

    def forecast(times, values):
        return decode(fit.minimizer, encode(fit.minimizer, times, values)[0], grid, grid[-1])

    times, values, truth = oscillations(rng, 256)
    predicted, true = node.cpu(node.vmap(forecast)(*put((times, values)))), truth(grid)

    figure = Figure(figsize=(12, 6), layout="constrained")
    *panels, history = figure.subplots(2, 2).flat
    for k, axes in enumerate(panels):
        axes.axvspan(END, grid[-1], color="0.93")
        axes.plot(times[k], values[k], ".", color="0.3", label="measured")
        axes.plot(grid, true[k], "--", color="0.6", label="true")
        axes.plot(grid, predicted[k], label="latent ODE")
        axes.set(title="An unseen series, and its forecast", xlabel="t")
    panels[0].legend()
    plot_loss(fit, history).set(title="Negative ELBO of each batch")
    squares = (predicted - true) ** 2
    return {
        "fit_error": float(np.sqrt(squares[:, grid <= END].mean())),
        "forecast_error": float(np.sqrt(squares[:, grid > END].mean())),
        "seconds": seconds,
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    results, figure = main(rng, getattr(node, args.device), args.epochs)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "latent_ode.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
