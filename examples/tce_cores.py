"""What one clay core from the laboratory says about the retardation R(c) of TCE, and what not.

    R(c) dc/dt = D d²c/dx²,   c = c0 at the top,   c = -(porosity D area / Q) dc/dx at the bottom

The bottom drains into a flushed reservoir, whose concentration was measured. Three isotherms, and
a network that keeps R at least 1 and never rising, are fitted to core #2 and predict core #1.

The workbooks were published by Praditia, Karlbauer, Otte, Oladyshkin, Butz and Nowak
(arXiv:2104.06010).
"""

import argparse
import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.pde import Dirichlet, Freundlich, Grid1D, Langmuir, Linear, Robin
from neuralode.plotting import plot_breakthrough, plot_function

SOURCE = "https://github.com/CognitiveModeling/finn/tree/v1.0.0/sampling"
WORKBOOKS = {"core2": "data_core2.xlsx", "core1": "data_core1.xlsx"}
CELLS, REPLICATES = 20, 40
ISOTHERMS = [Freundlich(5e-4, 0.9), Langmuir(5e-3, 8.0), Linear(5e-4)]
net = node.MonotoneMLP([1, 3, 1], np.tanh, final_activation=np.exp, increasing=False)


def read_core(path):
    """TCE in the outflow, in mg/L, with the core's constants in m, kg and days."""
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
    # In units of the measured range, the mean squared residual is the authors' score.
    return node.Experiment(days, measured, core, sigma=np.ptp(measured))


def network(c, weights, core):
    return 1 + net(weights, c[:, None])[:, 0]


def isotherm(c, p, core):
    return p.retardation(c, core["porosity"], core["density"])


def outflow(retardation, p, core, days):
    """The reservoir's concentration in mg/L."""
    grid = Grid1D(core["length"], CELLS)
    top, bottom = Dirichlet(core["inlet"]), Robin(1.0, core["drain"])

    def rhs(c, p, t):
        return grid.diffusion(c, core["D"], top, bottom) / retardation(c, p, core)

    sol = node.solve(node.ODEProblem(rhs, np.zeros(CELLS), (0.0, days.max()), p), saveat=days)
    return 1000 * grid.boundary_value(sol.u, bottom, "right")


def fit_to(data, retardation, p0, **options):
    return node.least_squares(node.misfit(partial(outflow, retardation), data), p0, **options)


def study(cores, rng):
    seen, unseen = cores["core2"], cores["core1"]
    fits = {
        type(p0).__name__: fit_to(seen, isotherm, p0, constraints=node.Positive())
        for p0 in ISOTHERMS
    }
    with warnings.catch_warnings():  # weights are never identifiable; R(c) is what matters
        warnings.simplefilter("ignore", node.IdentifiabilityWarning)
        fits["network"] = fit_to(seen, network, net.init(rng), maxiters=50)
    # Fresh starts let the replicates differ wherever the data leave R free.
    starts = [net.init(rng) for _ in range(REPLICATES)]
    replicates = node.bootstrap(fits["network"], REPLICATES, starts=starts, seed=rng, maxiters=30)

    laws = dict.fromkeys(fits, isotherm) | {"network": network}
    times = np.union1d(seen.times, unseen.times)  # so that one compiled solve serves both cores

    def curve(name, core, p):
        return outflow(laws[name], p, core.setup, times)

    def held_out(name, p):
        return unseen.residuals(np.interp(unseen.times, times, curve(name, unseen, p)))

    ranking = node.compare_fits(fits, {name: partial(held_out, name) for name in fits})

    figure = Figure(figsize=(14, 5), layout="constrained")
    ax = figure.subplot_mosaic(
        [["core2", "core1", "R"], ["core2 residuals", "core1 residuals", "R"]], height_ratios=[3, 1]
    )
    c = np.linspace(0.05, np.sqrt(seen.setup["inlet"]), 160) ** 2
    band = replicates.band(lambda p: network(c, p, None))
    for name in ("network", "Freundlich", "Langmuir", "Linear"):
        score, p, banded = ranking[name], fits[name].minimizer, name == "network"
        for (key, core), error in zip(cores.items(), (score.error, score.held_out)):
            plot_breakthrough(
                times, curve(name, core, p), ax[key], label=f"{name}: {error**2:.2e}",
                data=(core.times, core.measured), residuals=ax[f"{key} residuals"],
                band=replicates.band(partial(curve, name, core)) if banded else None,
            )  # fmt: skip
        plot_function(
            laws[name](c, p, seen.setup), c, ax["R"], band=band if banded else None,
            label="network, with 90% bootstrap band" if banded else name,
        )  # fmt: skip
    for key, title in {"core2": "Core #2: fitted", "core1": "Core #1: predicted"}.items():
        ax[key].set(title=title, xlabel="", ylabel="TCE in the outflow (mg/L)")
        ax[f"{key} residuals"].set(xlabel="time (days)", ylabel="residual (mg/L)")
    ax["R"].set_xscale("function", functions=(np.sqrt, np.square))
    ax["R"].set_title("Retardation (wide band: the data say little)")
    ax["R"].set(xlabel="c (kg/m³)", ylabel="R(c)", ylim=(1, 10))
    ax["R"].set(xlim=c[[0, -1]], xticks=[0.01, 0.1, 0.25, 0.5, 1, 1.5])

    results = {}
    for score in ranking:
        prefix = "" if score.name == "network" else f"{score.name.lower()}_"
        results[f"{prefix}core2_nmse"] = score.error**2
        results[f"{prefix}core1_nmse"] = score.held_out**2
        results[f"{prefix}delta_aic"] = score.delta_aic
    print(ranking, end="\n\n")
    for name in list(fits)[:-1]:
        for key, value in vars(fits[name].minimizer).items():
            error = getattr(fits[name].stderr, key)
            results |= {f"{name.lower()}_{key}": value, f"{name.lower()}_{key}_stderr": error}
            print(f"{name:10} {key:5} = {value:.3g} ± {error:.2g}")
    print("\nThe network's 90% band, which assumes that R never rises:")
    for at in (0.01, 0.1, 0.5, 1.0, 1.5):
        print(f"R({at}) from", " to ".join(f"{np.interp(at, c, side):.1f}" for side in band))
    learned = network(c, fits["network"].minimizer, None)
    curves = {"c": c, "retardation": learned, "lower": band.lower, "upper": band.upper}
    return results | {name: values.tolist() for name, values in curves.items()}, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help=f"holds the workbooks from {SOURCE}")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the bootstrap")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    for name in WORKBOOKS.values():
        if not (args.folder / name).is_file():
            sys.exit(f"{args.folder / name} does not exist. Download it from\n  {SOURCE}")
    cores = {key: read_core(args.folder / name) for key, name in WORKBOOKS.items()}
    results, figure = study(cores, np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "breakthrough.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote breakthrough.png and results.json to {args.out}")
