"""Reductions."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from neuralode.tracing import arrays
from neuralode.tracing.tracer import Tracer, implements


def _reduce(kind: str, x: Tracer, axis: Any = None, keepdims: bool = False) -> Tracer:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    x = x.astype(np.int64) if x.dtype == bool else x
    result = x.map_parts(lambda v: arrays.reduce(v, axes, kind))
    kept = [1 if k in axes else n for k, n in enumerate(x.shape)]
    return result.reshape(kept) if keepdims else result


for _kind in ("sum", "max", "min"):
    _handler = partial(_reduce, _kind)
    implements(getattr(np, _kind), "." + _kind)(lambda *a, _h=_handler, **k: _h(*a, **k))


@implements(np.mean, ".mean")
def _mean(x: Tracer, axis: Any = None, keepdims: bool = False) -> Tracer:
    total = _reduce("sum", x, axis, keepdims)
    return total / (x.size // total.size)


@implements(np.any, ".any")
def _any(x: Tracer, axis: Any = None) -> Tracer:
    return _reduce("sum", x.astype(bool), axis) > 0


@implements(np.all, ".all")
def _all(x: Tracer, axis: Any = None) -> Tracer:
    return ~_any(~x.astype(bool), axis)
