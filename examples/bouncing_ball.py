"""Fit a bouncing ball through its impacts: its drop, its drag and how much a bounce gives back.

The data are heights from a camera at 30 frames a second, good to 5 mm. The restitution acts only
inside the event, and every parameter moves the times of the impacts: the gradient has both effects.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import neuralode as node
from neuralode.plotting import plot_loss

GRAVITY = 9.81
FRAMES = np.arange(91) / 30
TRUE = {"height": 2.0, "drag": 0.12, "restitution": 0.85}  # m, 1/m
GUESS = {"height": 1.8, "drag": 0.02, "restitution": 0.75}
BOUNDS = {"height": 1.0, "drag": 0.0, "restitution": 0.5}, {"restitution": 1.0}


def flight(u, p, t):
    velocity = u[1]
    return [velocity, -GRAVITY - p["drag"] * velocity * abs(velocity)]


def bounce(u, p, t):
    return [0.0, -p["restitution"] * u[1]]


def simulate(p, times):
    floor = node.Event(lambda u, p, t: u[0], bounce, direction=-1)
    problem = node.ODEProblem(flight, [p["height"], 0.0], (0.0, times[-1]), p)
    return node.solve(problem, saveat=times, events=[floor])


def main(rng):
    truth = simulate(TRUE, FRAMES)
    data = truth.u[:, 0] + 0.005 * rng.normal(size=len(FRAMES))

    def misfit(frames):
        return lambda p: np.mean((simulate(p, FRAMES[:frames]).u[:, 0] - data[:frames]) ** 2)

    # Late bounces that are out of step can make local minima, so the first is fitted alone first.
    rough = node.sciml_train(misfit(40), GUESS, node.BFGS(), bounds=BOUNDS)
    fit = node.sciml_train(misfit(len(FRAMES)), rough.minimizer, node.BFGS(), bounds=BOUNDS)
    times = np.linspace(0, FRAMES[-1], 901)
    first, fitted = simulate(GUESS, times), simulate(fit.minimizer, times)

    figure = Figure(figsize=(11, 4), layout="constrained")
    series, history = figure.subplots(1, 2, width_ratios=[2, 1])
    series.plot(FRAMES, data, ".", color="0.3", label="data")
    series.plot(times, first.u[:, 0], ":", color="0.5", label="first guess")
    series.plot(times, fitted.u[:, 0], label="fit")
    series.set(title="Height of the ball", xlabel="time (s)", ylabel="m")
    series.legend(frameon=False)
    plot_loss([rough, fit], history).set(title="Loss: one bounce, then all")
    results = {name: float(value) for name, value in fit.minimizer.items()}
    results["impacts"] = len(fitted.event_times[0])
    results["impact_time_error"] = np.max(np.abs(fitted.event_times[0] - truth.event_times[0]))
    return results, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    results, figure = main(np.random.default_rng(args.seed))
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "bouncing_ball.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
