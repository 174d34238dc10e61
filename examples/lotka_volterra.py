"""Predators and prey whose interaction is missing from the model, and is learned by a network.

    x' = 1.3 x - 0.9 x y,   y' = -1.8 y + 0.8 x y

The rates of birth and death are known. The set-up follows Rackauckas et al. (2020),
arXiv:2001.04385, with 1% noise on the data. Sparse regression then turns the network back into
equations, choosing among the ten monomials up to the third degree.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_function, plot_loss, plot_solution

RATES, COUPLING = np.array([1.3, -1.8]), np.array([-0.9, 0.8])
START = np.array([0.44, 4.63])
TIMES = np.linspace(0, 15, 151)
SEEN = 61  # the fit sees this many rows: up to t = 6, a little over one cycle
net = node.MLP([2, 8, 2], node.softplus)


def true_rhs(u, p, t):
    return RATES * u + COUPLING * u[0] * u[1]


def interaction(u, p):
    return u * net(p, u)  # in proportion to each population, so that none can turn negative


def learned_rhs(u, p, t):
    return RATES * u + interaction(u, p)


def simulate(rhs, p=None, times=TIMES):
    return node.solve(node.ODEProblem(rhs, START, (0.0, times[-1]), p), saveat=times)


def main(rng):
    truth = simulate(true_rhs).u
    data = truth[:SEEN] * (1 + 0.01 * rng.normal(size=(SEEN, 2)))

    # A start from the data's slopes needs no solve, and avoids the trajectory's local minima.
    missing = np.gradient(np.log(data), TIMES[:SEEN], axis=0) - RATES
    rough = node.sciml_train(
        lambda p: np.mean((net(p, data) - missing) ** 2),
        net.init(rng),
        node.Adam(0.03),
        maxiters=500,
    )

    def loss(p):
        return np.mean((simulate(learned_rhs, p, TIMES[:SEEN]).u / data - 1) ** 2)

    fit = node.sciml_train(loss, rough.minimizer, node.BFGS(), maxiters=100)
    learned = simulate(learned_rhs, fit.minimizer)
    term = interaction(truth[:SEEN], fit.minimizer)
    true_term = COUPLING * np.prod(truth[:SEEN], axis=1, keepdims=True)

    # Only over the states that the data reached: elsewhere the network means nothing.
    formulas = node.sparse_regression(
        node.polynomials(["x", "y"], 3), learned.u[:SEEN], lambda u: interaction(u, fit.minimizer)
    )

    figure = Figure(figsize=(13, 4), layout="constrained")
    series, terms, history = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    series.plot(TIMES[:SEEN], data, ".", color="0.3")
    series.plot(TIMES, truth, "--", color="black", linewidth=0.8)
    plot_solution(learned, series, labels=["prey", "predators"])
    series.set(title="Fit to the dots, and forecast (dashed: true)")
    plot_function(term[:, 0], TIMES[:SEEN], terms, label="on prey")
    plot_function(term[:, 1], TIMES[:SEEN], terms, label="on predators", truth=true_term)
    terms.set(title="The missing term along the data", xlabel="t", ylabel="")
    plot_loss(fit, history).set(title="Loss")
    results = {
        "fit_error": np.sqrt(fit.minimum),
        "term_error": np.linalg.norm(term - true_term) / np.linalg.norm(true_term),
        "forecast_error": np.linalg.norm((learned.u - truth)[SEEN:]) / np.linalg.norm(truth[SEEN:]),
        "terms": [formula.coefficients for formula in formulas],
    }
    equations = [f"{v}' = {rate} {v} + {f}" for v, rate, f in zip("xy", RATES, formulas)]
    return results, figure, "\n".join(equations).replace("+ -", "- ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure, equations = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "lotka_volterra.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
    print(f"Recovered equations:\n{equations}")
