"""`jit`: trace a function once for each kind of arguments, and run it as native code."""

import functools
from collections.abc import Callable
from typing import Any

from neuralode.compiler.running import run
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import type_of
from neuralode.tracing.packing import export, on_device, pack, unpack
from neuralode.tracing.traces import ROOT, current


def jit(f: Callable[..., Any], *, eager_fallback: bool = True) -> Callable[..., Any]:
    """Compile `f`."""
    traced: dict[Any, Any] = {}

    @functools.wraps(f)
    def compiled(*args: Any) -> Any:
        if current() is not ROOT:
            return f(*args)
        values, layout = pack(args)
        key = layout, tuple(map(type_of, values))
        if key not in traced:
            traced[key] = trace_function(f, *key)
        graph, captured, result = traced[key]
        return export(unpack(result, run(graph, [*captured, *values])), on_device(values))

    return compiled
