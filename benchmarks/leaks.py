"""Memory held at the start and at the end of 10,000 training iterations.

    python leaks.py [--gpu]

Only the history of the loss should grow, by a number an iteration.
"""

import gc
import resource
import sys
from pathlib import Path

import numpy as np
from measuring import arguments
from workloads import lotka

import neuralode as node

SETTLED, ITERATIONS = 1000, 11_000


def held(gpu):
    """Resident bytes, Python objects, and bytes on the device."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    on_device = 0
    if gpu:
        import cupy

        on_device = cupy.get_default_memory_pool().total_bytes()
    return np.array([resident, sys.getallocatedblocks(), on_device])


def growth(gpu, compile):
    w, marks = lotka(gpu), []

    def loss(p):
        problem = node.ODEProblem(lambda u, p, t: w.rhs(np, u, p, t), w.u0, (0, w.saveat[-1]), p)
        return np.mean((node.solve(problem, saveat=w.saveat).u - 0.5) ** 2)

    def note(state, value):
        if state.iteration in (SETTLED, ITERATIONS):
            marks.append(held(gpu))

    p = node.gpu(w.p) if gpu else w.p
    options = {"maxiters": ITERATIONS, "callback": note, "compile": compile, "progress": False}
    node.sciml_train(loss, p, node.Adam(1e-5), **options)
    return marks[1] - marks[0]


if __name__ == "__main__":
    gpu = arguments(__doc__).parse_args().gpu
    for label, compile in {"compiled whole": True, "traced at each call": False}.items():
        resident, objects, on_device = growth(gpu, compile)
        print(f"{label}: {resident / 1e6:+.2f} MB resident, {objects:+} objects,"
              f" {on_device / 1e6:+.2f} MB on the device", flush=True)  # fmt: skip
