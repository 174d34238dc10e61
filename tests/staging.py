"""Staging a function and interpreting its graph: what `jit` means, without compiling."""

import numpy as np

from neuralode.tracing import ir
from neuralode.tracing.branching import trace_function
from neuralode.tracing.packing import export, pack, unpack
from neuralode.tracing.traces import interpret


def trace(f, *args, hoist=False):
    values, layout = pack(args)
    return trace_function(f, layout, [ir.type_of(value) for value in values], hoist)


def staged(f, hoist=False):
    def run(*args):
        graph, captured, result = trace(f, *args, hoist=hoist)
        ir.check(graph)
        with np.errstate(all="ignore"):
            return export(unpack(result, interpret(graph, [*captured, *pack(args)[0]])))

    return run
