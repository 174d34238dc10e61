"""Time, memory and error of each sensitivity algorithm, and memory as the steps grow.

    python sensealgs.py [--gpu]

Errors are relative, in the gradient, against the discrete adjoint at tolerances 10,000 times
tighter. The tests hold that to closed forms and to differences of SciPy's solutions.
"""

from dataclasses import replace

import numpy as np
from measuring import arguments, cost
from workloads import lotka, sorption

import neuralode as node

ALGORITHMS = {
    "discrete": "discrete",
    "checkpoints=50": node.DiscreteAdjoint(checkpoints=50),
    **{name: name for name in ("interpolating", "gauss", "quadrature", "backsolve", "forward")},
}


def compare(name, w, gpu):
    truth, times = cost(replace(w, rtol=w.rtol / 1e4, atol=w.atol / 1e4), gpu, 0)[2], []
    for label, sensealg in ALGORITHMS.items():
        try:
            warm, memory, gradient = cost(w, gpu, sensealg=sensealg)
        except node.SolverError as error:
            print(f"{name:9} {label:15} raises: {str(error)[:60]}")
            continue
        times.append(warm)
        error = np.linalg.norm(gradient - truth) / np.linalg.norm(truth)
        print(f"{name:9} {label:15} {warm * 1e3:9.2f} ms {warm / times[0]:6.1f}x"
              f" {memory / 1e6:8.2f} MB   error {error:.1e}", flush=True)  # fmt: skip


def growth(gpu):
    w = replace(sorption(gpu, cells=1000, hidden=(7, 7)), saveat=np.array([2500.0]))
    for label in ("discrete", "checkpoints=50"):
        for steps in (1000, 10_000):
            options = {"sensealg": ALGORITHMS[label], "dt": 2500 / steps, "adaptive": False}
            warm, memory, _ = cost(w, gpu, 0, **options)
            print(f"1000 cells, {steps:6} steps, {label:15} {warm * 1e3:9.1f} ms"
                  f" {memory / 1e6:8.2f} MB", flush=True)  # fmt: skip


if __name__ == "__main__":
    gpu = arguments(__doc__).parse_args().gpu
    compare("lotka", lotka(gpu), gpu)
    compare("sorption", sorption(gpu), gpu)
    growth(gpu)
