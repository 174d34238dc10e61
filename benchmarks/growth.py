"""How the cost of a jitted gradient grows with the size of a model, in CPU seconds.

Each size runs in a process of its own with an empty cache, so the first call includes compiling.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import neuralode as node


def final(f, u0, span, p, **options):
    return np.sum(node.solve(node.ODEProblem(f, u0, span, p), node.Tsit5(), **options).u_final ** 2)


def doses(n):
    """A fitted amount for each of `n` doses."""
    times = np.arange(n) + 0.5

    def loss(amounts):
        event = node.TimedEvent(times, lambda u, p, t, amount: u + amount, values=amounts)
        return final(lambda u, p, t: -0.1 * u, 1.0, (0, n), None, events=[event])

    return loss, np.ones(n)


def forcing(n, kind="linear"):
    """A fitted value at each of `n` knots."""
    times = np.arange(n, dtype=float)

    def loss(values):
        inflow = node.Interpolated(times, values, kind)
        return final(lambda u, p, t: inflow(t) - 0.1 * u, 1.0, (0, n - 1), None)

    return loss, np.sin(times)


def cubic_forcing(n):
    return forcing(n, "cubic")


def scalar_loop(n):
    """Reaction and diffusion in `n` cells, one at a time."""

    def f(u, p, t):
        du = np.zeros(n)
        for i in range(n):
            left, right = u[i - 1] if i else 1.0, u[min(i + 1, n - 1)]
            du[i] = p[0] * (left - 2 * u[i] + right) - p[1] * u[i] / (1 + u[i])
        return du

    return lambda p: final(f, np.linspace(1, 0, n), (0, 1), p), np.array([1.0, 0.5])


def leaves(n):
    """A sum of bumps, with each of `n` heights a leaf of `p`."""

    def f(u, p, t):
        return sum(p[f"k{i}"] * np.exp(-((u - i / n) ** 2)) for i in range(n)) - u

    return lambda p: final(f, np.ones(3), (0, 1), p), {f"k{i}": 1 / n for i in range(n)}


def gru_loop(n):
    """A Python loop of `n` steps of a gated recurrent unit."""
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(n, 32, 4))

    def loss(p):
        h = np.zeros((32, 16))
        for x in xs:
            both = np.concatenate([x, h], axis=1)
            z, r = (node.sigmoid(both @ p[f"w{k}"] + p[f"b{k}"]) for k in "zr")
            h = (1 - z) * h + z * np.tanh(np.concatenate([x, r * h], axis=1) @ p["wh"] + p["bh"])
        return np.sum(h**2)

    shapes = {"w": (20, 16), "b": 16}
    return loss, {a + k: 0.2 * rng.normal(size=shapes[a]) for a in shapes for k in "zrh"}


SIZES = {
    doses: (3000, 30_000),
    forcing: (3000, 30_000),
    cubic_forcing: (1000, 10_000),
    scalar_loop: (20, 200, 2000),
    leaves: (20, 200),
    gru_loop: (10, 100),
}
MODELS = {model.__name__: model for model in SIZES}


def cpu_seconds(call):
    """Those of the C compiler count too."""

    def now():
        return time.process_time() + sum(os.times()[2:4])

    start = now()
    call()
    return now() - start


def measure(name, size):
    loss, p = MODELS[name](size)
    gradient = node.jit(node.grad(loss), eager_fallback=False)
    first, *later = (cpu_seconds(lambda: gradient(p)) for _ in range(4))
    print(f"| {name} | {size:,} | {first:.1f} | {min(later):.2g} |")


def main(names):
    print("| Model | Size | First call | Warm |\n| --- | --- | --- | --- |", flush=True)
    for name in names:
        for size in SIZES[MODELS[name]]:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, name, "--size", str(size)]
                subprocess.run(command, env=os.environ | {"NEURALODE_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--size", type=int, help="measure one model at this size, in this process")
    args = parser.parse_args()
    if args.size:
        measure(args.models[0], args.size)
    else:
        main(args.models)
