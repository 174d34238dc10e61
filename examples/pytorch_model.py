"""A PyTorch model with a solve inside it, trained by PyTorch's optimiser.

From a noisy glimpse of a damped pendulum, a network estimates its state and its stiffness. An
ensemble of solves then forecasts the swing, with a law of friction that another network learns.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import neuralode as node
from neuralode.compat import to_torch

TIMES = np.linspace(0, 6, 61)
SEEN, NOISE, BATCH = 20, 0.02, 64


def true_friction(speed):
    return 0.1 * speed + 0.2 * speed * np.abs(speed)


def swings(friction, start, stiffness):
    """The angle of each pendulum at each time."""

    def pendulum(u, k, t):
        return [u[1], -k * np.sin(u[0]) - friction(u[1])]

    one = node.ODEProblem(pendulum, start[0], (0, TIMES[-1]), stiffness[0])
    return node.solve(node.EnsembleProblem(one, u0=start, p=stiffness), saveat=TIMES).u[..., 0]


@to_torch
def forecast(net, start, stiffness):
    """NumPy code, to which the module `net` is a dict of arrays."""

    def friction(speed):
        return net["2.weight"][0] @ node.silu(net["0.weight"][:, 0] * speed + net["0.bias"])

    return swings(friction, start, stiffness)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.Sequential(
            nn.Linear(SEEN, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 3)
        )
        self.friction = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1, bias=False))
        nn.init.zeros_(self.friction[2].weight)

    def forward(self, glimpse):
        guess = self.reader(glimpse)
        return forecast(self.friction, guess[:, :2], 2 * guess[:, 2].exp())


def main(rng, device, steps):
    start, stiffness = rng.uniform(-1.2, 1.2, (1280, 2)), rng.uniform(1, 3, 1280)
    exact = swings(true_friction, start, stiffness)
    noisy = torch.tensor(exact + NOISE * rng.normal(size=exact.shape)).float().to(device)
    train, test = noisy[:1024], noisy[1024:]

    torch.manual_seed(int(rng.integers(2**31)))
    model = Forecaster().to(device)
    opt = torch.optim.Adam(model.parameters())
    schedule, losses = torch.optim.lr_scheduler.OneCycleLR(opt, 0.02, total_steps=steps), []
    for _ in range(steps):
        batch = train[torch.randint(len(train), (BATCH,))]
        loss = (model(batch[:, :SEEN]) - batch).square().mean()
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        opt.step()
        schedule.step()
        losses.append(loss.item())

    speeds = torch.linspace(-1.5, 1.5, 61)
    with torch.no_grad():
        predicted = model(test[:, :SEEN]).cpu().numpy()
        learned = model.friction(speeds[:, None].to(device))[:, 0].cpu().numpy()
    truth = true_friction(speeds.numpy())

    figure = Figure(figsize=(13, 4), layout="constrained")
    series, law, history = figure.subplots(1, 3)
    series.plot(TIMES, test[:3].cpu().numpy().T, ".", color="0.4")
    series.plot(TIMES, predicted[:3].T)
    series.axvspan(0, TIMES[SEEN - 1], color="0.9")
    series.set(title="Forecasts from the shaded part", xlabel="time", ylabel="angle")
    law.plot(speeds, truth, "--", color="0.4", label="true")
    law.plot(speeds, learned, label="learned")
    law.set(title="Friction", xlabel="speed")
    law.legend()
    history.semilogy(losses)
    history.set(title="Loss on each batch", xlabel="step")
    return {
        "forecast_error": float(np.sqrt(np.mean((predicted - exact[1024:])[:, SEEN:] ** 2))),
        "friction_error": float(np.sqrt(np.mean((learned - truth) ** 2))),
    }, figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--gpu", dest="device", action="store_const", const="gpu")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    args = parser.parse_args()
    device = "cuda" if args.device == "gpu" else "cpu"
    results, figure = main(np.random.default_rng(args.seed), device, args.steps)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "pytorch_model.png", dpi=120)
    (args.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
