"""A neural controlled differential equation that tells which way a spiral turns.

Each sample is a noisy spiral, seen at irregular times of its own, and X is the cubic spline through
its times and positions. The hidden state follows dz/dt = F(z) dX/dt, where F is a network, and its
last value gives the class. The model is that of Kidger, Morrill, Foster and Lyons (2020).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

SAMPLES, POINTS, BATCH, EPOCHS = 1024, 20, 64, 20
CHANNELS, HIDDEN, WIDTH = 3, 8, 32  # the channels are the time and two coordinates
RTOL, ATOL = 1e-3, 1e-5


def spirals(rng, count):
    """The times of each sample from 0 to 1, its channels at those, and its label: -1 or 1."""
    times = np.cumsum(rng.uniform(0.2, 1, (count, POINTS)), axis=1)
    times = (times - times[:, :1]) / (times[:, -1:] - times[:, :1])
    labels, phase = rng.choice([-1, 1], (count, 1)), rng.uniform(0, 2 * np.pi, (count, 1))
    angle = phase + labels * rng.uniform(1, 8, (count, 1)) * times
    path = np.exp(1j * angle - rng.uniform(0, 1, (count, 1)) * times)
    xy = np.stack([path.real, path.imag], axis=-1) + 0.1 * rng.normal(size=(count, POINTS, 2))
    return times, np.float32(np.concatenate([times[..., None], xy], -1)), np.float32(labels[:, 0])


def initial_weights(rng):
    sizes = {
        "start": (CHANNELS, HIDDEN),
        "inner": (HIDDEN, WIDTH),
        "outer": (WIDTH, HIDDEN * CHANNELS),
        "read": (HIDDEN, 1),
    }
    return {
        name: {"w": np.float32(rng.normal(size=(m, n)) / m**0.5), "b": np.zeros(n, np.float32)}
        for name, (m, n) in sizes.items()
    }


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


def field(weights, z):
    """F(z), with a column for each channel."""
    inner = np.tanh(dense(weights["inner"], z))
    return np.tanh(dense(weights["outer"], inner)).reshape(HIDDEN, CHANNELS)


def rhs(z, p, t):
    control = node.Interpolated(p["times"], p["values"], "cubic")
    return field(p["weights"], z) @ control.derivative(t)


def solved(weights, times, values, saveat=None):
    """The hidden state of one sample, which has its own spline and its own steps."""
    p = {"weights": weights, "times": times, "values": values}
    problem = node.ODEProblem(rhs, dense(weights["start"], values[0]), (0.0, 1.0), p)
    return node.solve(problem, node.Tsit5(), saveat=saveat, rtol=RTOL, atol=ATOL)


def logistic_loss(weights, times, values, label):
    return node.softplus(-label * dense(weights["read"], solved(weights, times, values).u_final)[0])


def loss(weights, times, values, labels):
    return np.mean(node.vmap(logistic_loss, (None, 0, 0, 0))(weights, times, values, labels))


def main(rng, to_device, epochs):
    train, (times, values, labels) = spirals(rng, SAMPLES), spirals(rng, SAMPLES)

    def batches(epoch):
        order = np.random.default_rng(epoch).permutation(SAMPLES)
        return [to_device(tuple(x[rows] for x in train)) for rows in order.reshape(-1, BATCH)]

    opt = node.Adam(node.CosineDecay(0.02, steps=epochs * SAMPLES // BATCH))
    weights = to_device(initial_weights(rng))
    fit = node.sciml_train(loss, weights, opt, batches, epochs=epochs, clip_norm=1.0)

    t = np.linspace(0, 1, 101)
    hidden = node.vmap(lambda *x: solved(fit.minimizer, *x, t).u)(*to_device((times, values)))
    logits = node.cpu(dense(fit.minimizer["read"], hidden)[..., 0])

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    plane, belief, history = figure.subplots(1, 3)
    colours = np.where(labels > 0, "C3", "C0")
    for k in (*np.flatnonzero(labels > 0)[:2], *np.flatnonzero(labels < 0)[:2]):
        curve = node.Interpolated(times[k], values[k, :, 1:], "cubic")(np.linspace(0, 1, 400))
        plane.plot(*curve.T, color=colours[k], lw=1)
        plane.scatter(*values[k, :, 1:].T, color=colours[k], s=[70] + [10] * (POINTS - 1))
    plane.set(title="Test samples and their splines, from the large dot", aspect="equal")
    for k in range(60):
        belief.plot(t, node.sigmoid(logits[k]), color=colours[k], lw=0.8, alpha=0.6)
    belief.set(title="Anticlockwise (red) or not (blue)", xlabel="time", ylabel="probability")
    plot_loss(fit, history).set(title="Loss on each batch")
    accuracy = np.mean(np.sign(logits[:, -1]) == labels)
    return {"train_loss": fit.minimum, "test_accuracy": accuracy}, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="where to fit")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    to_device = getattr(node, args.device)
    results, figure = main(np.random.default_rng(args.seed), to_device, args.epochs)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "neural_cde.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
