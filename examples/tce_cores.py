"""Fit the retardation R(c) of TCE on one clay core from the laboratory, and predict another.

    R(c) dc/dt = D d²c/dx²,   c = c0 at the top,   c = -(porosity D area / Q) dc/dx at the bottom

The bottom drains into a flushed reservoir, whose concentration was measured. A network that keeps
R at least 1 and never rising is fitted to core #2, beside a Freundlich isotherm.

The workbooks were published by Praditia, Karlbauer, Otte, Oladyshkin, Butz and Nowak
(arXiv:2104.06010).
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.pde import Dirichlet, Freundlich, Grid1D, Robin
from neuralode.plotting import plot_breakthrough, plot_function

SOURCE = "https://github.com/CognitiveModeling/finn/tree/v1.0.0/sampling"
WORKBOOKS = {"core2": "data_core2.xlsx", "core1": "data_core1.xlsx"}
CELLS = 20
net = node.MonotoneMLP([1, 8, 1], np.tanh, final_activation=np.exp, increasing=False)


def read_core(path):
    """The core's constants in m, kg and days; the times of its samples; their TCE in mg/L."""
    sheet = node.read_table(path, sheet="params", header=False)
    given = dict(zip(sheet[0], sheet[1]))
    core = {
        "D": given["D"],
        "porosity": given["por"],
        "density": given["rho_s"],
        "length": given["X"],
        "inlet": given["solubility"],
        "drain": given["por"] * given["D"] * np.pi * given["sample_radius"] ** 2 / given["Q"],
    }
    days, measured = node.read_table(path, sheet="data", header=False)
    return core, days, measured


def network(c, weights, core):
    return 1 + net(weights, c[:, None])[:, 0]


def freundlich(c, isotherm, core):
    return isotherm.retardation(c, core["porosity"], core["density"])


def outflow(retardation, p, core, days):
    """The reservoir's concentration in mg/L."""
    grid = Grid1D(core["length"], CELLS)
    top, bottom = Dirichlet(core["inlet"]), Robin(1.0, core["drain"])

    def rhs(c, p, t):
        return grid.diffusion(c, core["D"], top, bottom) / retardation(c, p, core)

    sol = node.solve(node.ODEProblem(rhs, np.zeros(CELLS), (0.0, days.max()), p), saveat=days)
    return 1000 * grid.boundary_value(sol.u, bottom, "right")


def nmse(modelled, measured):
    """The authors' score: the mean squared error over the square of the measured range."""
    return np.mean((modelled - measured) ** 2) / np.ptp(measured) ** 2


def fit(retardation, p0, core, days, measured, **options):
    def loss(p):
        return nmse(outflow(retardation, p, core, days), measured)

    return node.sciml_train(loss, p0, node.BFGS(), maxiters=60, **options).minimizer


def main(args):
    for name in WORKBOOKS.values():
        if not (args.folder / name).is_file():
            sys.exit(f"{args.folder / name} does not exist. Download it from\n  {SOURCE}")
    cores = {key: read_core(args.folder / name) for key, name in WORKBOOKS.items()}
    weights = fit(network, net.init(args.seed), *cores["core2"])
    isotherm = fit(freundlich, Freundlich(5e-4, 0.9), *cores["core2"], constraints=node.Positive())
    models = {"network": (network, weights), "Freundlich": (freundlich, isotherm)}

    figure = Figure(figsize=(13, 4.6), layout="constrained")
    ax = figure.subplot_mosaic(
        [["core2", "core1", "R"], ["core2 residuals", "core1 residuals", "R"]], height_ratios=[3, 1]
    )
    c = np.linspace(0.01, cores["core2"][0]["inlet"], 160)
    # One list of times for both cores, so that one compiled solve serves both.
    times = np.unique(np.concatenate([days for _, days, _ in cores.values()]))
    results = {}
    for label, (retardation, p) in models.items():
        for key, (core, days, measured) in cores.items():
            curve = outflow(retardation, p, core, times)
            prefix = "" if label == "network" else "freundlich_"
            results[f"{prefix}{key}_nmse"] = error = nmse(np.interp(days, times, curve), measured)
            plot_breakthrough(
                times, curve, ax[key], data=(days, measured), residuals=ax[f"{key} residuals"],
                label=f"{label}: {error:.2e}",
            )  # fmt: skip
        plot_function(retardation(c, p, cores["core2"][0]), c, ax["R"], label=label)
    for key, title in {"core2": "Core #2: fitted", "core1": "Core #1: predicted"}.items():
        ax[key].set(title=title, xlabel="", ylabel="TCE in the outflow (mg/L)")
        ax[f"{key} residuals"].set(xlabel="time (days)", ylabel="residual (mg/L)")
    ax["R"].set(title="Retardation factor", xlabel="c (kg/m³)", ylabel="R(c)", ylim=(1, 6))

    results |= {"freundlich_k_f": isotherm.k_f, "freundlich_n": isotherm.n}
    print(*(f"{name:22} {value:.3g}" for name, value in results.items()), sep="\n")
    results |= {"c": c.tolist(), "retardation": network(c, weights, None).tolist()}
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "breakthrough.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote breakthrough.png and results.json to {args.out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help=f"holds the workbooks from {SOURCE}")
    parser.add_argument("--seed", type=int, default=0, help="of the network's first weights")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    main(parser.parse_args())
