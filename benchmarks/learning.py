"""Time the gradients of the latent ODE, the flow and the neural CDE of examples/ beside diffrax's.

    python learning.py [--gpu] [MODEL ...]

A row gives the first call with an empty cache, the median warm call, and the gradient's relative
error against diffrax in float64 at tolerances 10,000 times tighter. Both libraries get the same
weights, batch and tolerances, in float32 without TF32, and each call gets new weights. diffrax is
jitted and gets the faster of two checkpoint settings. Its splines are fitted beforehand, while
neuralode fits them in every call. The last lines give diffrax's times over neuralode's.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from race import time_calls
from scipy.interpolate import CubicSpline

import neuralode as node

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import latent_ode
import neural_cde
import normalising_flow


class Model(NamedTuple):
    loss: Callable  # the example's own, of (weights, *batch)
    mirror: Callable  # the same in JAX, of (weights, solve, *data); it also counts the steps
    weights: dict | list
    batch: tuple
    data: tuple
    tolerances: dict


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


def mlp(layers, x):
    for layer in layers[:-1]:
        x = jnp.tanh(dense(layer, x))
    return dense(layers[-1], x)


def latent(rng):
    n, size = latent_ode.HIDDEN, latent_ode.LATENT

    def last_hidden(gru, xs):
        def step(h, drive):
            own = h @ gru["u"]
            r, z = jnp.split(jax.nn.sigmoid(drive[: 2 * n] + own[: 2 * n]), 2)
            new = jnp.tanh(drive[2 * n :] + r * (own[2 * n :] + gru["b_n"]))
            return new + z * (h - new), None

        return jax.lax.scan(step, jnp.zeros(n, xs.dtype), dense(gru, xs), reverse=True)[0]

    def mirror(weights, solve, *data):
        def negative_elbo(times, values, draw):
            xs = jnp.stack([values, jnp.diff(times, prepend=0.0)], axis=-1)
            moments = dense(weights["posterior"], last_hidden(weights["gru"], xs))
            mean, log_spread = moments[:size], moments[size:] - 2
            z0 = mean + jnp.exp(log_spread) * draw
            term = diffrax.ODETerm(lambda t, z, p: mlp(p, z))
            path, steps = solve(term, latent_ode.END, z0, weights["field"], saveat=times)
            misses = (dense(weights["decoder"], path)[:, 0] - values) / latent_ode.NOISE
            divergence = mean**2 + jnp.exp(2 * log_spread) - 1 - 2 * log_spread
            return (jnp.sum(misses**2) + jnp.sum(divergence)) / 2, steps

        losses, steps = jax.vmap(negative_elbo)(*data)
        return losses.mean(), steps.max()

    times, values, _ = latent_ode.oscillations(rng, latent_ode.BATCH)
    batch = times, values, rng.standard_normal((len(times), size), np.float32)
    weights = latent_ode.initial_weights(rng)
    return Model(latent_ode.loss, mirror, weights, batch, batch, latent_ode.ACCURACY)


def flow(rng):
    def field(t, u, weights):
        def velocity(x):
            return mlp(weights, jnp.concatenate([x, jnp.full_like(x[:, :1], t)], axis=1))

        x = u[0]
        slope, along = jax.linearize(velocity, x)
        axes = jnp.eye(2, dtype=x.dtype)
        return slope, sum(along(jnp.broadcast_to(axes[k], x.shape))[:, k] for k in range(2))

    def mirror(weights, solve, x):
        (z, stretch), steps = solve(diffrax.ODETerm(field), 1.0, (x, 0 * x[:, 0]), weights)
        log_density = stretch[0] - jnp.sum(z[0] ** 2, axis=1) / 2 - float(np.log(2 * np.pi))
        return -log_density.mean(), steps

    batch = (normalising_flow.draw(rng, normalising_flow.BATCH),)
    weights = normalising_flow.net.init(rng, np.float32)
    return Model(normalising_flow.loss, mirror, weights, batch, batch, normalising_flow.TOLERANCES)


def cde(rng):
    def field(t, z, weights):
        outer = jnp.tanh(mlp([weights["inner"], weights["outer"]], z))
        return outer.reshape(neural_cde.HIDDEN, neural_cde.CHANNELS)

    def mirror(weights, solve, times, coefficients, labels):
        def logit(times, coefficients):
            control = diffrax.CubicInterpolation(times, tuple(coefficients))
            term = diffrax.ControlTerm(field, control).to_ode()
            z0 = dense(weights["start"], coefficients[-1, 0])
            z, steps = solve(term, 1.0, z0, weights, stops=times)
            return dense(weights["read"], z[0])[0], steps

        logits, steps = jax.vmap(logit)(times, coefficients)
        return jax.nn.softplus(-labels * logits).mean(), steps.max()

    times, values, labels = batch = neural_cde.spirals(rng, neural_cde.BATCH)
    splines = np.stack([CubicSpline(*x, bc_type="natural").c for x in zip(times, values)])
    tolerances = {"rtol": neural_cde.RTOL, "atol": neural_cde.ATOL}
    weights = neural_cde.initial_weights(rng)
    return Model(neural_cde.loss, mirror, weights, batch, (times, splines, labels), tolerances)


MODELS = {"latent_ode": latent, "normalising_flow": flow, "neural_cde": cde}


def flat(gradient):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient)]).astype(float)


def measure(call, weights, put, get, seconds=2.0):
    def scaled(factor):
        return put(jax.tree.map(lambda x: x * factor, weights))

    return time_calls(call, scaled, lambda gradient: flat(get(gradient)), seconds)


def time_neuralode(model, gpu):
    if gpu:
        import cupy
    put = node.gpu if gpu else node.cpu
    wait = cupy.cuda.runtime.deviceSynchronize if gpu else lambda: None
    job, batch = node.jit(node.value_and_grad(model.loss)), put(model.batch)

    def call(weights):
        gradient = job(weights, *batch)[1]
        wait()
        return gradient

    return measure(call, model.weights, put, node.cpu)


def diffrax_loss(model, max_steps=4096, checkpoints=None, tightening=1.0):
    tolerances = {name: value / tightening for name, value in model.tolerances.items()}

    def solve(term, end, u0, p, saveat=None, stops=None):
        controller = diffrax.PIDController(**tolerances)
        if stops is not None:
            controller = diffrax.ClipStepSizeController(controller, step_ts=stops)
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, end, None, u0, p,
            saveat=diffrax.SaveAt(t1=True) if saveat is None else diffrax.SaveAt(ts=saveat),
            stepsize_controller=controller,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints),
            max_steps=max_steps,
        )  # fmt: skip
        return solution.ys, solution.stats["num_steps"]

    return lambda weights, data: model.mirror(weights, solve, *data)


def to_jax(tree, dtype=np.float32):
    return jax.block_until_ready(jax.tree.map(lambda x: jnp.asarray(np.asarray(x, dtype)), tree))


def time_diffrax(model):
    jax.config.update("jax_enable_x64", False)
    data = to_jax(model.data)
    taken = int(jax.jit(diffrax_loss(model))(to_jax(model.weights), data)[1])
    room = int(taken * 1.25) + 4  # just enough to keep every step, so none is computed twice
    runs = []
    for setting in (1024, None), (room, room):
        jax.clear_caches()
        job = jax.jit(jax.value_and_grad(diffrax_loss(model, *setting), has_aux=True))

        def call(weights, job=job):
            return jax.block_until_ready(job(weights, data))[1]

        runs.append(measure(call, model.weights, to_jax, jax.device_get))
    return min(runs, key=lambda run: run[0])


def reference(model):
    jax.config.update("jax_enable_x64", True)
    job = jax.jit(jax.grad(diffrax_loss(model, tightening=1e4), has_aux=True))
    return flat(jax.device_get(job(*to_jax((model.weights, model.data), np.float64))[0]))


def race(name, gpu):
    """Print a row for each library; return diffrax's warm and first times over neuralode's."""
    model = MODELS[name](np.random.default_rng(0))
    truth = reference(model)
    ours, theirs = time_neuralode(model, gpu), time_diffrax(model)
    for library, (warm, first, gradient) in ("neuralode", ours), ("diffrax", theirs):
        error = np.linalg.norm(gradient - truth) / np.linalg.norm(truth)
        print(f"{name:17} {library:10} first {first:7.2f} s   warm {warm * 1e3:10.3f} ms"
              f"   error {error:.1e}", flush=True)  # fmt: skip
    return theirs[0] / ours[0], theirs[1] / ours[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(MODELS)}")
    jax.config.update("jax_platforms", "cuda,cpu" if args.gpu else "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(NEURALODE_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        ratios = {name: race(name, args.gpu) for name in args.models}
    for name, (warm, first) in ratios.items():
        print(f"{name}: {warm:.1f}x diffrax when warm, {first:.1f}x on the first call")


if __name__ == "__main__":
    main()
