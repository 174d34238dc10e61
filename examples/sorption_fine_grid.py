"""Fit an isotherm on a fine grid, and check by refinement that the grid is fine enough.

    R(c) dc/dt = D d²c/dx²

An explicit method's steps shrink with the square of the cell, while those of Rodas5P hardly
change. Its Jacobian is found to be tridiagonal, so a step costs time in proportion to the cells.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_breakthrough

D, POROSITY, DENSITY = 5e-4, 0.29, 2880.0  # m²/day, kg/m³
INLET, OUTLET = node.pde.Dirichlet(1.0), node.pde.Dirichlet(0.0)
TRUE = node.pde.Freundlich(k_f=3.5e-4, n=0.874)
GUESS = node.pde.Freundlich(k_f=6e-4, n=0.95)
DAYS = np.linspace(0, 4000, 81)
CELLS = [50, 100, 200, 400]  # the fit uses 200
DATA_CELLS = 2000


def outflow(isotherm, cells, solver=node.Rodas5P):
    """The flux through the outlet in g/m²/day, and the solution."""
    grid = node.pde.Grid1D(1.0, cells)

    def rhs(c, isotherm, t):
        return grid.diffusion(c, D, INLET, OUTLET) / isotherm.retardation(c, POROSITY, DENSITY)

    problem = node.ODEProblem(rhs, np.zeros(cells), (0.0, DAYS[-1]), isotherm)
    solution = node.solve(problem, solver, saveat=DAYS)
    return 1e3 * POROSITY * grid.boundary_flux(solution.u, D, OUTLET, "right"), solution


def main(rng):
    data = outflow(TRUE, DATA_CELLS)[0] + 2e-4 * rng.normal(size=len(DAYS))

    def loss(logs):
        isotherm = node.pde.Freundlich(*np.exp(logs))
        return np.mean((outflow(isotherm, 200)[0] - data) ** 2) / np.mean(data**2)

    fit = node.sciml_train(loss, np.log([GUESS.k_f, GUESS.n]), node.BFGS(), maxiters=40)
    fitted = node.pde.Freundlich(*np.exp(fit.minimizer))

    curves, solutions = zip(*[outflow(fitted, cells) for cells in CELLS])
    changes = np.abs(np.diff(curves, axis=0)).max(axis=1)
    order = np.log2(changes[-2] / changes[-1])
    errors = changes / (1 - 2**-order)  # Richardson's estimate, for all grids but the finest
    steps = [int(solution.stats.naccept) for solution in solutions]
    explicit_steps = int(outflow(fitted, 200, node.Tsit5)[1].stats.naccept)

    figure = Figure(figsize=(13, 4), layout="constrained")
    curve, refinement, work = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    plot_breakthrough(DAYS, outflow(GUESS, 200)[0], curve, label="first guess", color="0.5", ls=":")
    plot_breakthrough(DAYS, curves[2], curve, data=(DAYS, data), label="fit on 200 cells")
    curve.set(title="Breakthrough curve", xlabel="time (days)", ylabel="outflow (g/m²/day)")
    refinement.loglog(CELLS[:-1], errors, "o-", label=f"of the grid: order {order:.2f}")
    refinement.axhline(2e-4, color="0.5", ls="--", label="of a measurement")
    refinement.set(title="Error in the outflow")
    work.loglog(CELLS, steps, "o-", label="Rodas5P")
    work.loglog(200, explicit_steps, "s", label="Tsit5")
    work.set(title="Steps")
    for ax in (refinement, work):
        ax.set(xlabel="cells", xticks=CELLS, xticklabels=CELLS)
        ax.set_xticks([], minor=True)
        ax.legend(frameon=False)
    results = {
        "k_f": fitted.k_f,
        "n": fitted.n,
        "order": order,
        "grid_error": errors[2] / data.max(),
        "steps": steps[2],
        "explicit_steps": explicit_steps,
    }
    return results, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "sorption_fine_grid.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
