"""Time what switches, kinks and the tape cost a gradient, each beside its alternative."""

import os

import numpy as np
from measuring import arguments
from race import diffrax_jobs, measure, neuralode_jobs, reference
from workloads import Workload, lotka, lotka_rhs, sorption, swarm, wide

import neuralode as node


def held_controls(time):
    """`lotka` with 100 controls, of which `time(t)` picks one."""

    def rhs(xp, u, p, t):
        return lotka_rhs(xp, u, p, t) + p["controls"][min(int(time(t) / 0.1), 99)]

    w, controls = lotka(False), np.random.default_rng(0).normal(size=100)
    return Workload(rhs, w.u0, w.p | {"controls": controls}, w.saveat, w.rtol, w.atol)


def ours(w, gpu, **options):
    warm, _, result = measure(w, *next(neuralode_jobs(w, gpu, **options)))
    return warm, result


def main(gpu):
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if gpu else "cpu"
    found, _ = ours(held_controls(lambda t: t), gpu)
    told, _ = ours(held_controls(node.stop_gradient), gpu, tstops=np.arange(100) * 0.1)
    print(f"100 held controls: {found / told:.2f} times the time with tstops")
    tape, vectorized = (
        ours(sorption(gpu), gpu, sensealg=node.DiscreteAdjoint(autojacvec=kind))[0]
        for kind in ("tape", "vectorized")
    )
    print(f"sorption on the tape: {tape / vectorized:.2f} times the time when vectorized")
    for model in (lotka, swarm, wide):
        w = model(gpu, activation="relu")
        truth = reference(w, gpu, 2**15)
        peer, _, theirs = min(
            (measure(w, *job) for job in diffrax_jobs(w, gpu)), key=lambda x: x[0]
        )
        rows = {kinks: ours(w, gpu, kinks=kinks) for kinks in ("ignore", "resolve")}
        for name, (warm, result) in (rows | {"diffrax": (peer, theirs)}).items():
            error = np.linalg.norm(result - truth) / np.linalg.norm(truth)
            print(
                f"{model.__name__} with relu, {name}: {peer / warm:.2f}x diffrax, error {error:.0e}"
            )


if __name__ == "__main__":
    main(arguments(__doc__).parse_args().gpu)
