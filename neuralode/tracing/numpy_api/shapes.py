"""Functions that make, reshape and join arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from neuralode.tracing import arrays
from neuralode.tracing.tracer import HANDLERS, Tracer, implements, lift, promote

HANDLERS[np.shape], HANDLERS[np.ndim] = (lambda x: x.shape), (lambda x: x.ndim)


@implements(np.reshape, ".reshape")
def _reshape(x: Tracer, *shape: Any) -> Tracer:
    new = np.broadcast_to(0, x.shape).reshape(*shape).shape
    return x.make_view(lambda v: arrays.reshape(v, new), lambda v, w: arrays.reshape(w, v.shape))


@implements(np.ravel, ".ravel")
def _ravel(x: Tracer) -> Tracer:
    return _reshape(x, -1)


@implements(np.transpose, "@T")
def _transpose(x: Tracer, axes: Sequence[int] | None = None) -> Tracer:
    order = list(reversed(range(x.ndim)) if axes is None else axes)
    inverse = np.argsort(order).tolist()
    return x.make_view(
        lambda v: arrays.transpose(v, order), lambda _, w: arrays.transpose(w, inverse)
    )


@implements(np.broadcast_to)
def _broadcast_to(x: Tracer, shape: Sequence[int]) -> Tracer:
    return x.map_parts(lambda v: arrays.broadcast(v, tuple(shape)))


@implements(np.copy, ".copy")
def _copy(x: Tracer) -> Tracer:
    return x.__copy__()


@implements(np.concatenate)
def _concatenate(pieces: Sequence[Any], axis: int = 0) -> Tracer:
    tracers = promote(*pieces)
    axis = normalize_axis_index(axis, tracers[0].ndim)
    return Tracer(arrays.concatenate([x.value for x in tracers], axis), weak=tracers[0].weak)


@implements(np.stack)
def _stack(pieces: Sequence[Any], axis: int = 0) -> Tracer:
    tracers = [lift(x) for x in pieces]
    k = normalize_axis_index(axis, tracers[0].ndim + 1)
    return _concatenate([_reshape(x, (*x.shape[:k], 1, *x.shape[k:])) for x in tracers], k)


@implements(np.roll)
def _roll(x: Tracer, shift: int, axis: int = 0) -> Tracer:
    cut, before = -shift % x.shape[axis], (slice(None),) * (axis % x.ndim)
    return _concatenate([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis)


@implements(np.full_like)
def _full_like(x: Tracer, number: Any) -> Tracer:
    return x.map_parts(lambda v: arrays.full(v.shape, number, v.dtype))


HANDLERS[np.zeros_like], HANDLERS[np.ones_like] = (
    lambda x: _full_like(x, 0),
    lambda x: _full_like(x, 1),
)
