"""Time the gradient of an ensemble of stochastic paths beside diffrax's and a plain `lax.scan`'s.

    python noise.py [--gpu] [MODEL ...]

All take the same Euler-Maruyama steps in float32, with a new seed at each call. diffrax gets the
faster of two set-ups: a virtual Brownian tree, or a table of the path drawn beforehand; it keeps
every step. The scan has two as well: all its noise drawn beforehand, or each step's in the step.
The libraries draw different paths, so a row's error, against the scan, is that of sampling.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from lineax import DiagonalLinearOperator
from workloads import mlp, weights

import neuralode as node

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
STEPS, END = 256, 1.0
DT = END / STEPS


class Model(NamedTuple):
    f: Callable  # of (xp, u, p)
    g: Callable
    u0: np.ndarray
    p: dict


def single(**values):
    return {name: np.float32(x) for name, x in values.items()}


def well(gpu):
    """A particle in a double well, under noise that grows with the distance."""
    return Model(
        lambda xp, u, p: p["a"] * u - p["b"] * u**3,
        lambda xp, u, p: p["s"] * xp.sqrt(1 + u**2),
        np.full((2**18 if gpu else 2**12, 1), 0.3, np.float32),
        single(a=1.0, b=0.8, s=0.4),
    )


def populations(gpu):
    """Prey and predators, each with its own multiplicative noise."""
    return Model(
        lambda xp, u, p: u * (p["rates"] + p["coupling"] * u[::-1]),
        lambda xp, u, p: p["s"] * u,
        np.ones((2**18 if gpu else 2**12, 2), np.float32),
        single(rates=[1.5, -3.0], coupling=[-1.0, 1.0], s=[0.2, 0.1]),
    )


def neural(gpu):
    """A network for the drift, and a bounded diffusion."""
    return Model(
        lambda xp, u, p: mlp(xp, p, u, 2),
        lambda xp, u, p: p["s"] * (2 + xp.tanh(u)),
        np.full((2**15 if gpu else 2**10, 4), 0.1, np.float32),
        weights([4, 16, 4], np.float32) | single(s=[0.1, 0.2, 0.1, 0.3]),
    )


MODELS = {"well": well, "populations": populations, "neural": neural}


def misfit(xp, ends):
    return xp.mean((ends - 0.5) ** 2)


def neuralode_jobs(model, gpu):
    put = node.gpu if gpu else node.cpu
    u0, p = put((model.u0, model.p))
    terms = (lambda u, p, t: model.f(np, u, p)), (lambda u, p, t: model.g(np, u, p))

    def loss(p, u0, seed):
        members = node.EnsembleProblem(node.SDEProblem(*terms, u0[0], (0.0, END), p), u0=u0)
        return misfit(np, node.solve(members, node.EulerMaruyama(), dt=DT, seed=seed).u_final)

    job = node.jit(node.value_and_grad(loss))
    yield lambda seed: node.cpu(job(p, u0, seed)[1])


def jax_job(model, ends):
    u0, p = jax.tree.map(jnp.asarray, (model.u0, model.p))

    def loss(p, u0, seed):
        return misfit(jnp, ends(p, u0, jax.random.key(seed)))

    job = jax.jit(jax.value_and_grad(loss))
    return lambda seed: jax.device_get(job(p, u0, seed)[1])


def diffrax_jobs(model, gpu):
    def member(p, u0, key, is_tree):
        if is_tree:
            path = diffrax.VirtualBrownianTree(0.0, END, DT / 2, u0.shape, key)
        else:
            rises = DT**0.5 * jax.random.normal(key, (STEPS + 1, *u0.shape))
            path = diffrax.LinearInterpolation(
                jnp.linspace(0, END, STEPS + 1), rises.cumsum(axis=0)
            )
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, u, p: model.f(jnp, u, p)),
            diffrax.ControlTerm(lambda t, u, p: DiagonalLinearOperator(model.g(jnp, u, p)), path),
        )
        options = {"adjoint": diffrax.RecursiveCheckpointAdjoint(STEPS), "max_steps": STEPS}
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, END, DT, u0, p, **options).ys[0]

    for is_tree in (True, False):

        def ends(p, u0, key, is_tree=is_tree):
            return jax.vmap(lambda *own: member(p, *own, is_tree))(
                u0, jax.random.split(key, len(u0))
            )

        yield jax_job(model, ends)


def scan_jobs(model, gpu):
    def moved(p, u, z):
        f, g = (jax.vmap(lambda u, term=term: term(jnp, u, p))(u) for term in model[:2])
        return u + DT * f + DT**0.5 * g * z, None

    def beforehand(p, u0, key):
        noise = jax.random.normal(key, (STEPS, *u0.shape))
        return jax.lax.scan(lambda u, z: moved(p, u, z), u0, noise)[0]

    def in_the_step(p, u0, key):
        keys = jax.random.split(key, STEPS)
        return jax.lax.scan(lambda u, k: moved(p, u, jax.random.normal(k, u.shape)), u0, keys)[0]

    return (jax_job(model, ends) for ends in (beforehand, in_the_step))


def measure(call):
    """The median warm call, the first call, and the mean gradient."""
    times, gradients = [], []
    while len(times) < 4 or sum(times[1:]) < 0.5:
        start = time.perf_counter()
        gradient = call(len(times))
        times.append(time.perf_counter() - start)
        gradients.append(np.concatenate([np.ravel(gradient[name]) for name in sorted(gradient)]))
    return statistics.median(times[1:]), times[0], np.mean(gradients, axis=0)


LIBRARIES = {"neuralode": neuralode_jobs, "diffrax": diffrax_jobs, "scan": scan_jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cuda,cpu" if args.gpu else "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in args.models:
        model = MODELS[name](args.gpu)
        with tempfile.TemporaryDirectory() as os.environ["NEURALODE_CACHE_DIR"]:
            rows = {
                library: min(map(measure, jobs(model, args.gpu)), key=lambda row: row[0])
                for library, jobs in LIBRARIES.items()
            }
        for library, (warm, first, gradient) in rows.items():
            error = np.linalg.norm(gradient - rows["scan"][2]) / np.linalg.norm(gradient)
            times = f"first {first:6.2f} s   warm {warm * 1e3:9.3f} ms"
            ratio = warm / rows["neuralode"][0]
            print(f"{name:12} {library:10} {times}   {ratio:6.1f}x   error {error:.0e}", flush=True)


if __name__ == "__main__":
    main()
