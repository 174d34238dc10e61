"""How far each workload stands from the least time that its operations and bytes allow.

    python floors.py [--gpu]

Operations are counted in the traced `f`: two for a multiply-add, 20 for an elementary function,
one for other arithmetic, and eight for each element of the state for the stepper. A gradient counts
three times the solve. Bytes are the inputs, the outputs, and each stage written and read once. The
ceilings are measured here: a large matrix product in the workload's precision, and a large copy.
"""

import functools
from math import prod

import numpy as np
from measuring import arguments, cost
from overheads import median_time
from workloads import WORKLOADS

import neuralode as node
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import pack
from neuralode.tracing.primitives.elementwise import COSTLY


def operations(w, u):
    values, layout = pack((u, w.p))
    traced = trace_function(lambda u, p: w.rhs(np, u, p, 0.0), layout, list(map(type_of, values)))
    total = 8 * u.size
    for op in traced.graph.ops:
        if op.primitive.name == "contract":
            (left, right, _), (a, b) = op.params["labels"], op.args
            total += 2 * prod(dict(zip(left + right, a.shape + b.shape)).values())
        elif op.primitive.elementwise:
            total += op.outs[0].type.size * (20 if op.primitive.name in COSTLY else 1)
    return total


def work(w, put):
    """Operations, bytes, and evaluations of `f` one after another."""
    u = w.u0[0] if w.ensemble else w.u0
    problem = node.ODEProblem(functools.partial(w.rhs, np), u, (0.0, w.saveat[-1]), put(w.p))
    problem = node.EnsembleProblem(problem, u0=put(w.u0)) if w.ensemble else problem
    solver = node.Rodas5P() if w.stiff else node.Tsit5()
    calls = node.cpu(
        node.solve(problem, solver, saveat=w.saveat, rtol=w.rtol, atol=w.atol).stats.nf
    )
    total = int(np.sum(calls, dtype=np.int64))
    moved = w.u0.nbytes * (1 + len(w.saveat)) + 2 * w.gradient * total * u.nbytes
    return total * operations(w, u) * (3 if w.gradient else 1), moved, int(np.max(calls))


@functools.cache
def ceilings(dtype, gpu):
    """Operations and bytes a second."""
    put, n = (node.gpu, 8192) if gpu else (node.cpu, 2048)
    a = put(np.random.default_rng(0).normal(size=(n, n)).astype(dtype))
    source = put(np.ones(2**28 if gpu else 2**25, dtype))
    target = source.copy()

    def copy():
        target[...] = source
        return target[0]

    product = median_time(lambda: (a @ a)[0, 0], 5)
    return 2 * n**3 / product, 2 * source.nbytes / median_time(copy, 5)


if __name__ == "__main__":
    gpu = arguments(__doc__).parse_args().gpu
    for name, make in WORKLOADS.items():
        w = make(gpu)
        (count, moved, calls), warm = work(w, node.gpu if gpu else node.cpu), cost(w, gpu)[0]
        rate, bandwidth = ceilings(w.u0.dtype, gpu)
        floor = max(count / rate, moved / bandwidth)
        print(f"{name:10} {calls:5} calls {count:8.1e} operations at {rate:.1e}/s,"
              f" {moved:8.1e} bytes at {bandwidth:.1e}/s: floor {floor * 1e3:.4f} ms,"
              f" ours {warm * 1e3:.3f} ms, {warm / floor:.1f}x", flush=True)  # fmt: skip
