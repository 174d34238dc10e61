"""Which model does a breakthrough curve support: equilibrium, two regions, or a learned isotherm?

    python column.py curve.csv --length 30 --velocity 38.5 --pulse 6.494 --pore-volumes

The table's first two columns are the time and the outflow's concentration over the inflow's. The
column is clean at the start. Without a table, a curve from the two-region model is made up.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.pde import Column
from neuralode.plotting import plot_breakthrough, plot_function

net = node.MLP([1, 2, 1], np.tanh)


def learned(c, weights):
    return np.exp(net(weights, 2 * c[:, None] - 1)[:, 0])


def make_column(setup, p):
    """The parameters that `p` has decide the model."""
    return Column(
        setup.length,
        setup.velocity,
        p["D"],
        inlet=lambda t: 1.0 if t < setup.pulse else 0.0,
        retardation=partial(learned, weights=p["net"]) if "net" in p else p["R"],
        beta=p.get("beta", 1.0),
        omega=p.get("omega", 0.0),
        cells=setup.cells,
    )


def outflow(setup, times, p):
    # Measurements are far less exact than these tolerances, which save most of the time.
    return make_column(setup, p).breakthrough(times, rtol=1e-4, atol=1e-5, kinks="ignore")


def read(setup, rng):
    """Times and concentrations. The pulse's length becomes a time too."""
    passage = setup.length / setup.velocity
    if setup.table is None:
        setup.pulse, times = 3 * passage, np.linspace(0.25, 10, 40) * passage
        truth = {"D": setup.length * setup.velocity / 25, "R": 2.0, "beta": 0.6, "omega": 0.4}
        return times, outflow(setup, times, truth) + rng.normal(0, 0.005, len(times))
    table, unit = node.read_table(setup.table), passage if setup.pore_volumes else 1.0
    setup.pulse *= unit
    measured = np.isfinite(table[0] + table[1])
    return unit * table[0][measured], table[1][measured]


def fit_all(setup, times, measured, rng):
    def fit(start, constraints, maxiters=None):
        return node.least_squares(residuals, start, constraints=constraints, maxiters=maxiters)

    def residuals(p):
        return outflow(setup, times, p) - measured

    positive = node.Positive()
    limits = {"D": positive, "R": positive}
    # The front arrives after R pore volumes.
    arrival = times[np.argmax(measured >= measured.max() / 2)] * setup.velocity / setup.length
    start = {"D": setup.length * setup.velocity / 20, "R": max(arrival, 0.1)}
    fits = {"equilibrium": fit(start, limits)}
    simple = fits["equilibrium"].minimizer
    fits["two regions"] = fit(
        {"D": simple["D"] / 2, "R": simple["R"], "beta": 0.7, "omega": 0.5},
        limits | {"beta": node.Between(0, 1), "omega": positive},
    )
    weights = net.init(rng)
    weights[-1] = {"w": 0.1 * weights[-1]["w"], "b": np.log([simple["R"]])}
    with warnings.catch_warnings():  # weights are never identifiable; R(c) is what matters
        warnings.simplefilter("ignore", node.IdentifiabilityWarning)
        fits["network"] = fit({"D": simple["D"], "net": weights}, {"D": positive}, setup.maxiters)
    return fits


def main(setup):
    rng = np.random.default_rng(setup.seed)
    times, measured = read(setup, rng)
    fits = fit_all(setup, times, measured, rng)
    ranking = node.compare_fits(fits)
    gap = ranking["network"].delta_aic
    verdict = "earns its weights" if gap == 0 else f"does not earn its weights: ΔAIC is {gap:.1f}"
    report = [str(ranking), f"The network {verdict}."]
    report += [f"--- {name} ---\n{fit}" for name, fit in fits.items()]

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    ax = figure.subplot_mosaic([["curve", "R"], ["residuals", "R"]], height_ratios=[3, 1])
    smooth, c = np.linspace(0, times.max(), 300), np.linspace(0, measured.max(), 100)
    for name, fit in fits.items():
        p = fit.minimizer
        plot_breakthrough(
            smooth, outflow(setup, smooth, p), ax["curve"], label=name, data=(times, measured),
            residuals=ax["residuals"], pore_volumes=make_column(setup, p).pore_volumes,
        )  # fmt: skip
        retardation = learned(c, p["net"]) if "net" in p else np.full_like(c, p["R"])
        plot_function(retardation, c, ax["R"], label=name)
    ax["curve"].set(title="Breakthrough curve", xlabel="", ylabel="c / c₀")
    ax["R"].set(title="Retardation", xlabel="c / c₀", ylabel="R(c)")

    results = {f"{x.name}: delta_aic": x.delta_aic for x in ranking}
    results |= {name: float(x) for name, x in fits["two regions"].minimizer.items()}
    setup.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(setup.out / "column.png", dpi=120)
    (setup.out / "fits.txt").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    (setup.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(*report, f"Wrote column.png, fits.txt and results.json to {setup.out}", sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, nargs="?", help="a CSV file or a workbook")
    parser.add_argument("--length", type=float, help="of the column")
    parser.add_argument("--velocity", type=float, help="of the pore water")
    parser.add_argument("--pulse", type=float, default=np.inf, help="its duration; else a step")
    parser.add_argument("--pore-volumes", action="store_true", help="the unit of times and --pulse")
    parser.add_argument("--cells", type=int, default=120, help="a warning says if more are needed")
    parser.add_argument("--maxiters", type=int, default=40, help="of the network's fit")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and made-up noise")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    if args.table is not None and None in (args.length, args.velocity):
        parser.error("a table needs --length and --velocity")
    args.length, args.velocity = args.length or 30.0, args.velocity or 40.0
    main(args)
