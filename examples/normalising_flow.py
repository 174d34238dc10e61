"""A continuous normalising flow learns a ring of clusters (Chen et al. 2018, arXiv:1806.07366).

The flow carries the data, at t = 0, to a standard normal at t = 1. The state is a dict: the points,
and how much each has been stretched, which is the integral of the velocity's divergence. The
points of a batch share their steps.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

BATCH, STEPS, CLUSTERS, RADIUS, SPREAD = 256, 800, 6, 2.0, 0.3
ANGLES = np.linspace(0, 2 * np.pi, CLUSTERS, endpoint=False)
CENTRES = RADIUS * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}
net = node.MLP([3, 64, 64, 2])


def draw(rng, count):
    return np.float32(rng.choice(CENTRES, count) + SPREAD * rng.normal(size=(count, 2)))


def true_log_density(x):
    squares = np.sum((x[:, None] - CENTRES) ** 2, axis=-1) / SPREAD**2
    return np.log(np.mean(np.exp(-squares / 2), axis=1) / (2 * np.pi * SPREAD**2))


def velocity(x, weights, t):
    return net(weights, np.concatenate([x, np.full_like(x[:, :1], t)], axis=1))


def flow(u, weights, t):
    divergence = 0
    for axis in range(2):  # exact, from one tangent for each axis
        along = np.zeros_like(u["x"]) + np.eye(2, dtype=np.float32)[axis]
        slope, change = node.jvp(lambda x: velocity(x, weights, t), (u["x"],), (along,))
        divergence = divergence + change[:, axis]
    return {"x": slope, "stretch": divergence}


def log_density(weights, x):
    start = {"x": x, "stretch": np.zeros_like(x[:, 0])}
    end = node.solve(node.ODEProblem(flow, start, (0.0, 1.0), weights), **TOLERANCES).u_final
    return end["stretch"] - np.sum(end["x"] ** 2, axis=1) / 2 - np.log(2 * np.pi)


def loss(weights, x):
    return -np.mean(log_density(weights, x))


def generate(weights, noise):
    return node.solve(node.ODEProblem(velocity, noise, (1.0, 0.0), weights), **TOLERANCES).u_final


def main(rng, put, steps=STEPS):
    batches = [put(draw(rng, BATCH)) for _ in range(steps)]
    opt, began = node.Adam(node.CosineDecay(0.01, steps=steps)), time.perf_counter()
    fit = node.sciml_train(loss, put(net.init(rng, np.float32)), opt, batches, epochs=1)
    seconds = time.perf_counter() - began

    side = np.linspace(-3.5, 3.5, 80, dtype=np.float32)
    mesh, unseen = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2), draw(rng, 2048)
    everywhere = node.cpu(log_density(fit.minimizer, put(np.concatenate([unseen, mesh]))))
    on_unseen, on_mesh = np.split(everywhere, [len(unseen)])
    samples = node.cpu(generate(fit.minimizer, put(np.float32(rng.normal(size=unseen.shape)))))

    figure = Figure(figsize=(13, 3.4), layout="constrained")
    *planes, history = figure.subplots(1, 4)
    planes[0].scatter(*unseen.T, s=2, color="0.3")
    planes[1].pcolormesh(side, side, np.exp(on_mesh).reshape(len(side), -1))
    planes[2].scatter(*samples.T, s=2)
    for axes, title in zip(planes, ("Data", "Learned density", "Samples from the flow")):
        axes.set(title=title, xlim=side[[0, -1]], ylim=side[[0, -1]], aspect="equal")
    plot_loss(fit, history).set(title="Loss on each batch", yscale="linear")
    return {
        "test_loss": -float(np.mean(on_unseen)),
        "kl_divergence": float(np.mean(true_log_density(unseen) - on_unseen)),
        "total_probability": float(np.sum(np.exp(on_mesh)) * (side[1] - side[0]) ** 2),
        "seconds": seconds,
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--steps", type=int, default=STEPS, help="batches to train on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed), getattr(node, args.device), args.steps)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "normalising_flow.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
