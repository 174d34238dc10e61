"""Learn how clay holds back a solvent, from the concentration at the outlet alone.

TCE diffuses through a column and sorbs to it:  R(c) dc/dt = D d²c/dx².  A network stands in for
the unknown 1 / R(c). It sees only the last cell, up to day 2,500, and is then scored on the whole
field: in that time, up to day 10,000, and at another inlet concentration.

The parameters are those of Praditia et al. (2021), arXiv:2104.06010.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_breakthrough, plot_function, plot_loss

CELLS, DX, D = 26, 0.04, 5e-4  # m, m²/day
POROSITY, DENSITY = 0.29, 2880.0  # kg/m³
ISOTHERM = node.pde.Freundlich(k_f=1.016 / DENSITY, n=0.874)
DAYS = np.linspace(0, 10_000, 2001)
SEEN = 501  # the fit sees this many rows: days 0 to 2,500

KNOWN = {"stencil": np.array([-1.0, 1.0]), "outlet": D / DX, "log_rate": np.log10(D / DX**2)}
GUESSED = {"stencil": np.array([-1.1, 1.05]), "outlet": 0.004, "log_rate": -0.7}
SENSEALGS = {
    "discrete": node.DiscreteAdjoint,
    "interpolating": node.InterpolatingAdjoint,
    "gauss": node.GaussAdjoint,
    "quadrature": node.QuadratureAdjoint,
    "backsolve": node.BacksolveAdjoint,
    "forward": node.ForwardSensitivity,
}
net = node.MLP([1, 10, 20, 10, 1], np.tanh, final_activation=node.sigmoid)


def transport(c, physics, inlet):
    """D d²c/dx² on the cells, with a ghost value beyond each end."""
    centre, neighbour = physics["stencil"]
    left = np.concatenate([inlet * np.ones(1), c[:-1]])
    right = np.concatenate([c[1:], physics["outlet"] * (c[-2:-1] - c[-1:])])
    return 10.0 ** physics["log_rate"] * (neighbour * (left + right) + 2 * centre * c)


def true_rhs(c, p, t):
    return transport(c, KNOWN, p["inlet"]) / ISOTHERM.retardation(c, POROSITY, DENSITY)


def inverse_retardation(c, p):
    # Isotherms bend most near zero, and the outlet says little about high c. A root as the input
    # gives the network room at the one end and keeps it smooth at the other.
    root = (np.maximum(c, 0) + 1e-3) ** 0.25
    return net(p["net"], root[:, None])[:, 0]


def learned_rhs(c, p, t):
    return transport(c, p["physics"], p["inlet"]) * inverse_retardation(c, p)


def simulate(rhs, p, inlet=1.0, days=DAYS, **options):
    problem = node.ODEProblem(rhs, np.zeros(CELLS), (0.0, days[-1]), p | {"inlet": inlet})
    return node.solve(problem, node.Tsit5(), saveat=days, **options).u


def train(p0, observed, args):
    sensealg = SENSEALGS[args.sensealg](autojacvec=args.vjp)

    def loss(p):
        outflow = simulate(learned_rhs, p, days=DAYS[:SEEN], sensealg=sensealg)[:, -1]
        misfit = np.mean((outflow - observed) ** 2) / np.mean(observed**2)
        rises = node.relu(-np.diff(inverse_retardation(np.linspace(0, 1, 51), p)))
        leak = np.sum(p["physics"]["stencil"])  # zero if the stencil conserves mass
        return misfit + np.sum(rises**2) + 100 * leak**2

    options = {
        "constraints": None if args.learn_stencil else {"physics": node.Frozen()},
        "callback": lambda state, value: value < 2e-8,  # close enough: stop
    }
    rough = node.sciml_train(loss, p0, node.Adam(0.01), maxiters=min(args.maxiters, 20), **options)
    fit = node.sciml_train(loss, rough.minimizer, node.BFGS(), maxiters=args.maxiters, **options)
    return rough, fit


def main(args):
    to_device = node.gpu if args.device == "gpu" else node.cpu
    truth = simulate(true_rhs, {})
    p0 = {"net": net.init(args.seed), "physics": GUESSED if args.learn_stencil else KNOWN}
    fits = train(to_device(p0), truth[:SEEN, -1], args)
    p = node.cpu(fits[-1].minimizer)

    first_guess, fitted = simulate(learned_rhs, p0), simulate(learned_rhs, p)
    test_error = simulate(learned_rhs, p, inlet=0.7) - simulate(true_rhs, {}, inlet=0.7)
    c = np.linspace(0.05, 1, 96)
    # The data fix only the product of rate, stencil and 1 / R, so R is given for the true D.
    speedup = 10.0 ** p["physics"]["log_rate"] * p["physics"]["stencil"][1] / (D / DX**2)
    learned_r = 1 / (speedup * inverse_retardation(c, p))
    true_r = ISOTHERM.retardation(c, POROSITY, DENSITY)
    results = {
        "train_mse": np.mean((fitted - truth)[:SEEN] ** 2),
        "extrapolation_mse": np.mean((fitted - truth)[SEEN:] ** 2),
        "test_mse": np.mean(test_error**2),
        "retardation_error": np.max(np.abs(learned_r / true_r - 1)),
    }

    figure = Figure(figsize=(13, 4), layout="constrained")
    curve, function, history = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    curve.plot(
        DAYS[SEEN + 49 :: 50],
        truth[SEEN + 49 :: 50, -1],
        "o",
        color="0.6",
        ms=4,
        mfc="none",
        label="held out",
    )
    plot_breakthrough(DAYS, first_guess[:, -1], curve, label="first guess", color="0.5", ls=":")
    data = DAYS[:SEEN:25], truth[:SEEN:25, -1]
    plot_breakthrough(DAYS[:SEEN], fitted[:SEEN, -1], curve, data=data, label="fit")
    plot_breakthrough(DAYS[SEEN:], fitted[SEEN:, -1], curve, label="extrapolation")
    curve.set(title="Breakthrough curve", xlabel="time (days)", ylabel="c in the last cell (kg/m³)")
    plot_function(learned_r, c, function, truth=true_r)
    function.set(title="Retardation factor", xlabel="c (kg/m³)", ylabel="R(c)")
    plot_loss(fits, history).set(title="Loss: Adam, then BFGS")

    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "breakthrough.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(*(f"{name:18} {value:.2e}" for name, value in results.items()), sep="\n")
    print(f"Wrote breakthrough.png and results.json to {args.out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="where to fit")
    parser.add_argument("--sensealg", choices=SENSEALGS, default="discrete", help="the adjoint")
    parser.add_argument(
        "--vjp",
        choices=["vectorized", "tape"],
        default="vectorized",
        help="how products with the Jacobian are made",
    )
    parser.add_argument("--learn-stencil", action="store_true", help="fit the transport as well")
    parser.add_argument("--maxiters", type=int, default=800, help="for each optimiser, at most")
    parser.add_argument("--seed", type=int, default=0, help="of the network's first weights")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    main(parser.parse_args())
