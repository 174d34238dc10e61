"""A neural ODE learns a spiral from one trajectory (after Chen et al. 2018, arXiv:1806.07366).

Fitted to the whole span at once, such a model tends to settle on the data's mean. So the loss
lets the later points in gradually. The horizon is an argument, so the loss compiles only once.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss, plot_phase, plot_solution

TIMES = np.linspace(0, 3, 121)
START = np.array([2.0, 0.0])
A = np.array([[-0.1, 2.0], [-2.0, -0.1]])
net = node.Chain(lambda u: u**3, node.MLP([2, 16, 2]))


def simulate(rhs, p=None):
    return node.solve(node.ODEProblem(rhs, START, (0.0, TIMES[-1]), p), saveat=TIMES)


def learned_rhs(u, p, t):
    return net(p, u)


def main(rng):
    truth = simulate(lambda u, p, t: u**3 @ A)

    def loss(p, horizon=np.inf):
        errors = np.sum((simulate(learned_rhs, p).u - truth.u) ** 2, axis=1)
        return np.sum(errors * (horizon >= TIMES)) / np.sum(horizon >= TIMES)

    horizons = np.linspace(0.1, TIMES[-1], 1000).tolist()
    rough = node.sciml_train(loss, net.init(rng), node.Adam(0.03), horizons, epochs=1)
    fit = node.sciml_train(loss, rough.minimizer, node.BFGS(), maxiters=300)
    learned = simulate(learned_rhs, fit.minimizer)

    figure = Figure(figsize=(13, 4), layout="constrained")
    series, phase, history = figure.subplots(1, 3)
    series.plot(TIMES, truth.u, ".", color="0.4")
    plot_solution(learned, series).set(title="Data and neural ODE")
    phase.plot(*truth.u.T, ".", color="0.4")
    plot_phase(learned, phase).set(title="Phase portrait")
    plot_loss([rough, fit], history).set(title="Loss: Adam on a growing span, then BFGS")
    return {"mse": np.mean((learned.u - truth.u) ** 2)}, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "spiral.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
