"""A neural ODE as one layer of a classifier, trained on minibatches in single precision.

The classes are two interleaved spiral arms. The layers around the ODE are linear, so the flow
has to do the untangling.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

POINTS, BATCH, EPOCHS = 1024, 64, 20
model = node.Chain(
    node.Dense(2, 4),
    node.NeuralODE(node.MLP([4, 32, 4]), (0.0, 1.0), rtol=1e-3, atol=1e-4),
    node.Dense(4, 1),
)


def spiral_arms(rng):
    """Points, and their labels: -1 or 1."""
    labels, radius = rng.choice([-1, 1], POINTS), rng.uniform(0.3, 2, POINTS)
    points = labels * radius * np.stack([np.cos(3.5 * radius), np.sin(3.5 * radius)])
    return np.float32(points.T + 0.1 * rng.normal(size=(POINTS, 2))), np.float32(labels)


def loss(weights, points, labels):
    return np.mean(node.softplus(-labels * model(weights, points)[:, 0]))  # the logistic loss


def main(rng):
    (points, labels), (test_points, test_labels) = spiral_arms(rng), spiral_arms(rng)

    def batches(epoch):
        order = np.random.default_rng(epoch).permutation(POINTS)
        return [(points[rows], labels[rows]) for rows in order.reshape(-1, BATCH)]

    opt = node.AdamW(node.CosineDecay(0.03, steps=EPOCHS * POINTS // BATCH))
    fit = node.sciml_train(loss, model.init(rng, np.float32), opt, batches, epochs=EPOCHS)

    mesh = np.meshgrid(*[np.linspace(-2.3, 2.3, 48)] * 2)
    everywhere = np.concatenate([test_points, np.stack(mesh, axis=-1).reshape(-1, 2)])
    on_test, on_mesh = np.split(model(fit.minimizer, everywhere)[:, 0], [POINTS])

    figure = Figure(figsize=(9.5, 4.4), layout="constrained")
    plane, history = figure.subplots(1, 2)
    plane.contourf(*mesh, node.sigmoid(on_mesh).reshape(48, 48), 10, cmap="coolwarm", alpha=0.5)
    plane.scatter(*test_points.T, c=test_labels, cmap="coolwarm", s=6)
    plane.set(title="Test points and the predicted class", aspect="equal")
    plot_loss(fit, history).set(title="Loss on each batch")
    return {
        "train_loss": fit.minimum,
        "test_accuracy": np.mean(np.sign(on_test) == test_labels),
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "classifier.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
