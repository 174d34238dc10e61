"""Stiff kinetics over nine decades of time, with one rate law learned by a network.

    A → B,   2 B → B + C,   B + C → A + C

These are Robertson's reactions, but the catalyst C saturates in the last. How its rate constant
falls with C is learned from measurements of A and C with 1% noise. B is never seen.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_function, plot_loss

TIMES = np.logspace(-3, 6, 181)
SAMPLED = np.logspace(-1, 6, 57)
net = node.MLP([1, 6, 1])


def true_constant(c, p):
    return 1e4 / (1 + 9 * c**2)


def learned_constant(c, p):
    return 1e3 * np.exp(net(p, c[..., None])[..., 0])  # positive, and free to span decades


def simulate(constant, p, times):
    def rhs(u, p, t):
        a, b, c = u
        decay, pairing, recovery = 0.04 * a, 3e7 * b**2, constant(c, p) * b * c
        return [recovery - decay, decay - pairing - recovery, pairing]

    problem = node.ODEProblem(rhs, [1.0, 0.0, 0.0], (0.0, times[-1]), p)
    return node.solve(problem, node.Rodas5P(), saveat=times, atol=[1e-9, 1e-13, 1e-9])


def main(rng):
    truth = simulate(true_constant, None, TIMES)
    data = simulate(true_constant, None, SAMPLED).u[:, ::2]
    data = data * (1 + 0.01 * rng.normal(size=data.shape))

    def loss(p):
        return np.mean(np.log(simulate(learned_constant, p, SAMPLED).u[:, ::2] / data) ** 2)

    p0 = net.init(rng)
    fit = node.sciml_train(loss, p0, node.BFGS(), maxiters=100)
    first, learned = (simulate(learned_constant, p, TIMES).u for p in (p0, fit.minimizer))
    c = np.linspace(0.05, 1, 96)
    found, true = learned_constant(c, fit.minimizer), true_constant(c, None)

    figure = Figure(figsize=(13, 4), layout="constrained")
    series, law, history = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    scale = np.array([1, 1e4, 1])
    series.semilogx(SAMPLED, data, ".", color="0.3")
    series.plot(TIMES, scale * first, ":", color="0.6")
    series.plot(TIMES, scale * learned, label=["A", "10,000 B", "C"])
    series.set(title="Fit to the dots (dotted: first guess)", xlabel="t", ylabel="concentration")
    series.legend(frameon=False)
    plot_function(found, c, law, truth=true)
    law.set(title="Rate constant of B + C → A + C", xlabel="C", ylabel="", yscale="log")
    plot_loss(fit, history).set(title="Loss")
    results = {
        "fit_error": np.sqrt(fit.minimum),
        "rate_error": np.sqrt(np.mean((found / true - 1) ** 2)),
        "hidden_species_error": np.max(np.abs(learned[:, 1] / truth.u[:, 1] - 1)),
        "steps": int(truth.stats.naccept),
    }
    return results, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "stiff_kinetics.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
