"""Learn both halves of a reaction-diffusion equation: the reaction, and the stencil.

The data come from Fisher-KPP on a ring, u' = D u_xx + u (1 - u). The model is a network applied
in each cell, plus a three-point convolution (after Rackauckas et al. 2020, arXiv:2001.04385).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_field, plot_function, plot_loss

CELLS, D = 32, 0.005
X = (np.arange(CELLS) + 0.5) / CELLS
TIMES = np.linspace(0, 5, 41)
START = (np.tanh((X - 0.35) / 0.03) - np.tanh((X - 0.65) / 0.03)) / 2
net = node.MLP([1, 8, 1])


def convolve(stencil, u):
    return stencil[0] * np.roll(u, 1) + stencil[1] * u + stencil[2] * np.roll(u, -1)


def true_rhs(u, p, t):
    return D * CELLS**2 * convolve([1, -2, 1], u) + u * (1 - u)


def reaction(u, p):
    return net(p["net"], u[:, None])[:, 0]


def learned_rhs(u, p, t):
    return convolve(p["stencil"], u) + reaction(u, p)


def simulate(rhs, p=None):
    return node.solve(node.ODEProblem(rhs, START, (0.0, TIMES[-1]), p), saveat=TIMES)


def main(rng):
    data = simulate(true_rhs).u

    def loss(p):
        # A stencil that does not sum to zero hides a linear reaction, which is the network's job.
        return np.mean((simulate(learned_rhs, p).u - data) ** 2) + np.sum(p["stencil"]) ** 2

    p0 = {"net": net.init(rng), "stencil": np.array([1.1, -2.5, 1.0])}
    fit = node.sciml_train(loss, p0, maxiters=500)
    p = fit.minimizer
    learned, u = simulate(learned_rhs, p), np.linspace(0, 1, 101)

    figure = Figure(figsize=(13, 4), layout="constrained")
    field, function, history = figure.subplots(1, 3)
    stencil = p["stencil"] / (D * CELLS**2)
    plot_field(learned, field, x=X).set(title=f"Stencil {stencil.round(3)} D / dx²")
    plot_function(reaction(u, p), u, function, truth=u * (1 - u))
    function.set(title="Reaction", xlabel="u", ylabel="")
    plot_loss(fit, history).set(title="Loss: Adam, then BFGS")
    results = {
        "mse": np.mean((learned.u - data) ** 2),
        "reaction_error": np.max(np.abs(reaction(u, p) - u * (1 - u))),
        "stencil": stencil.tolist(),
    }
    return results, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "fisher_kpp.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
