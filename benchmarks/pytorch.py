"""Time a training step's loss and gradient through to_torch, beside torchdiffeq's.

    python pytorch.py [--gpu] [--cpu-time]

Both get the same nn.Module, batch, save times and tolerances, in float32, with Dormand and Prince's
method and the same loss in PyTorch. torchdiffeq backpropagates through its steps. A row gives the
first call with an empty cache, the median warm call, and the gradient's relative error against
torchdiffeq in float64 at tolerances 10,000 times tighter.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import torch
import torchdiffeq
from torch import nn

import neuralode as node
from neuralode.compat import to_torch

SIZES = [(2, 50, 1), (2, 50, 20), (8, 64, 256)]  # states, hidden units, batch
TIMES = np.linspace(0, 5, 20)
RTOL, ATOL = 1e-4, 1e-6


@to_torch
def ours(net, y0):
    def f(y, p, t):
        return np.tanh(y @ p["0.weight"].T + p["0.bias"]) @ p["2.weight"].T + p["2.bias"]

    problem = node.ODEProblem(f, y0, (0, TIMES[-1]), net)
    return node.solve(problem, node.DP5(), saveat=TIMES, rtol=RTOL, atol=ATOL).u


def theirs(net, y0, scale=1.0):
    times = torch.as_tensor(TIMES, dtype=y0.dtype, device=y0.device)
    return torchdiffeq.odeint(lambda t, y: net(y), y0, times, rtol=RTOL * scale, atol=ATOL * scale)


def gradient(solve, net, y0):
    net.zero_grad()
    (solve(net, y0) - 1).square().mean().backward()
    if y0.is_cuda:
        torch.cuda.synchronize()


def flat_gradient(net):
    return torch.cat([p.grad.double().ravel() for p in net.parameters()])


def timed(call, clock, seconds=1.0):
    """The first call, and the median of those that follow."""
    times = []
    while len(times) < 6 or sum(times[1:]) < seconds:
        start = clock()
        call()
        times.append(clock() - start)
    return times[0], statistics.median(times[1:])


def main(device, clock):
    print("states hidden batch  library       first s   warm ms     error")
    for states, hidden, batch in SIZES:
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(states, hidden), nn.Tanh(), nn.Linear(hidden, states))
        net, y0 = net.to(device), torch.randn(batch, states).to(device)
        double = copy.deepcopy(net).double()
        gradient(lambda *args: theirs(*args, scale=1e-4), double, y0.double())
        exact, warm = flat_gradient(double), {}
        for name, solve in (("neuralode", ours), ("torchdiffeq", theirs)):
            first, warm[name] = timed(partial(gradient, solve, net, y0), clock)
            error = float((flat_gradient(net) - exact).norm() / exact.norm())
            row = f"{states:6} {hidden:6} {batch:5}  {name:12}"
            print(f"{row} {first:8.2f} {1e3 * warm[name]:9.2f} {error:9.1e}")
        print(
            f"{'':21}torchdiffeq takes {warm['torchdiffeq'] / warm['neuralode']:.1f} times as long"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; no compiler's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["NEURALODE_CACHE_DIR"]:
        main(
            "cuda" if args.gpu else "cpu", time.process_time if args.cpu_time else time.perf_counter
        )
