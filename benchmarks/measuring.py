"""Time and memory of neuralode alone, on a workload."""

import argparse
import tracemalloc

import numpy as np
from race import measure, neuralode_jobs

from neuralode.compiler.runtime.running import executable


def arguments(doc):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--gpu", action="store_true")
    return parser


def peak_bytes(w, gpu, **options):
    """The most memory held at once by a first call: its workspace, stacks and results."""
    executable.cache_clear()  # a program keeps its workspace
    call, put, _ = next(neuralode_jobs(w, gpu, **options))
    p = {name: put(value) for name, value in w.p.items()}
    if gpu:
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            call(p)
        return pool.total_bytes()
    tracemalloc.start()
    result = call(p)
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)  # not the traced graphs
    held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
    tracemalloc.stop()
    del result
    return held


def cost(w, gpu, seconds=0.5, **options):
    """Warm seconds, bytes, and the result as a vector."""
    warm, _, result = measure(w, *next(neuralode_jobs(w, gpu, **options)), seconds)
    return warm, peak_bytes(w, gpu, **options), result
