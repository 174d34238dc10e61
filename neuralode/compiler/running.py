"""Running a graph as native code."""

from collections.abc import Sequence

import numpy as np

from neuralode.tracing.ir import Graph, Value, check
from neuralode.tracing.traces import interpret


def run(graph: Graph, values: Sequence[Value]) -> list[Value]:
    """Apply `graph` to arrays, on the GPU if any of them is there."""
    check(graph)
    with np.errstate(all="ignore"):
        return interpret(graph, values)
