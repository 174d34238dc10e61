"""What Python adds: importing, a first call from a warm cache, an unjitted solve, an iteration.

python overheads.py [--gpu]
"""

import functools
import runpy
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from measuring import arguments
from workloads import WORKLOADS, lotka, sorption

import neuralode as node

IMPORT = "import time; t = time.perf_counter(); import neuralode; print(time.perf_counter() - t)"
FIRST_CALL = (
    "import race; w = race.WORKLOADS[{0!r}]({1});"
    "print(race.measure(w, *next(race.neuralode_jobs(w, {1})), 0)[1])"
)


def in_a_new_process(code, repeats):
    """The median of what `code` prints, after a run that fills the caches."""
    command = [sys.executable, "-c", f"import sys; sys.path[1:1] = {sys.path!r}; {code}"]
    runs = [subprocess.check_output(command, cwd=Path(__file__).parent) for _ in range(repeats + 1)]
    return statistics.median(map(float, runs[1:]))


def median_time(call, repeats=300):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        node.cpu(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def solver_of(w, rhs):
    def states(p):
        problem = node.ODEProblem(rhs, w.u0, (0.0, w.saveat[-1]), p)
        return node.solve(problem, saveat=w.saveat, rtol=w.rtol, atol=w.atol).u

    return states


def unjitted(put):
    def predators(u, p, t):
        x, y = u
        return [p[0] * x - p[1] * x * y, p[2] * x * y - p[3] * y]

    w = lotka(False)
    models = {
        "Lotka-Volterra": (predators, np.array([1.3, 0.9, 0.8, 1.8])),
        "2-16-16-2 network": (functools.partial(w.rhs, np), w.p),
    }
    for name, (rhs, p) in models.items():
        states, p = solver_of(w, rhs), put(p)
        plain, jitted = (median_time(functools.partial(f, p)) for f in (states, node.jit(states)))
        print(f"solve, {name}: {plain * 1e3:.3f} ms, under jit {jitted * 1e3:.3f} ms")


def iterations(name, w, put):
    states, p = solver_of(w, functools.partial(w.rhs, np)), put(w.p)

    def loss(p):
        return np.mean((states(p) - 0.5) ** 2)

    gradient, stamps = node.jit(node.value_and_grad(loss)), []
    alone = median_time(lambda: gradient(p)[0], 100)
    # Steps this small leave the work of a gradient as it is.
    node.sciml_train(
        loss, p, node.Adam(1e-9), maxiters=100, progress=False,
        callback=lambda state, value: stamps.append(time.perf_counter()),
    )  # fmt: skip
    each = statistics.median(np.diff(stamps))
    print(f"{name}: gradient {alone * 1e3:.3f} ms, iteration of Adam {each * 1e3:.3f} ms")


def flagship():
    """The fit of examples/diffusion_sorption.py, a second time."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "diffusion_sorption.py"))
    observed = example["simulate"](example["true_rhs"], {})[: example["SEEN"], -1]
    start = {"net": example["net"].init(0), "physics": example["KNOWN"]}
    args = Namespace(sensealg="discrete", vjp="vectorized", learn_stencil=False, maxiters=800)
    example["train"](start, observed, args)
    begun = time.perf_counter()
    fits = example["train"](start, observed, args)
    elapsed, count = time.perf_counter() - begun, sum(fit.iterations for fit in fits)
    print(f"the README's fit, once compiled: {elapsed:.2f} s for {count} iterations")


if __name__ == "__main__":
    gpu = arguments(__doc__).parse_args().gpu
    put = node.gpu if gpu else node.cpu
    print(f"import neuralode, NumPy included: {in_a_new_process(IMPORT, 5):.3f} s")
    for name in WORKLOADS:
        seconds = in_a_new_process(FIRST_CALL.format(name, gpu), 1)
        print(f"{name}: first call from a warm cache {seconds:.3f} s", flush=True)
    unjitted(put)
    iterations("lotka", lotka(gpu), put)
    iterations("sorption", sorption(gpu), put)
    flagship()
