"""A network learns the delayed feedback of Mackey and Glass (1977), and the lag is fitted with it.

Blood cells die at a known rate, and are made at one that depends on their density some days
earlier. The data are noisy counts from three patients, each of whom starts at another level.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node

LAG, DEATH, NOISE = 12.0, 0.1, 0.01
LEVELS, TIMES = np.array([[0.3], [0.8], [1.4]]), np.arange(0.0, 61.0)
net = node.MLP([1, 8, 1])


def true_production(density, p):
    return 0.2 * density / (1 + density**10)


def production(density, p):
    return 0.1 * net(p["feedback"], 3 * (density - 1))


def counts(feedback, p):
    def blood(u, past, p, t):
        return feedback(past[0], p) - DEATH * u

    problem = node.DDEProblem(blood, LEVELS, (0, TIMES[-1]), p, lags=lambda p: [p["lag"]])
    return node.solve(problem, saveat=TIMES).u[..., 0]


def main(rng):
    data = counts(true_production, {"lag": LAG}) + NOISE * rng.normal(size=(len(TIMES), 3))

    def loss(p):
        return np.mean((counts(production, p) - data) ** 2)

    start, began = {"feedback": net.init(rng), "lag": 8.0}, time.perf_counter()
    positive = {"lag": node.Positive()}
    fit = node.sciml_train(loss, start, node.Adam(0.02), maxiters=400, constraints=positive)
    fit = node.sciml_train(loss, fit.minimizer, node.BFGS(), maxiters=150, constraints=positive)
    seconds, p = time.perf_counter() - began, fit.minimizer

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    series, feedback = figure.subplots(1, 2, width_ratios=[2, 1])
    series.plot(TIMES, data, ".", color="0.5")
    series.plot(TIMES, counts(production, p))
    series.set(xlabel="Days", ylabel="Density", title=f"Fitted lag: {p['lag']:.2f} days")
    density = np.linspace(data.min(), data.max(), 100)[:, None]
    feedback.plot(density, true_production(density, p), "--", color="0.4", label="true")
    feedback.plot(density, production(density, p), label="learned")
    feedback.set(xlabel="Earlier density", ylabel="Production")
    feedback.legend()
    return {
        "lag": float(p["lag"]),
        "fit_error": float(np.sqrt(fit.minimum)),
        "feedback_error": float(np.max(abs(production(density, p) - true_production(density, p)))),
        "seconds": seconds,
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "delayed_feedback.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
