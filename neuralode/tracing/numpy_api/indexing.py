"""Reading and assigning through an index."""

from typing import Any

import numpy as np

from neuralode.tracing import arrays
from neuralode.tracing.ir import Shape
from neuralode.tracing.tracer import Tracer, implements, lift


def _basic(shape: Shape, index: Any) -> tuple[arrays.Window, Shape, Shape]:
    """The window of a basic index, the block's shape, and the result's."""
    items = list(index) if isinstance(index, tuple) else [index]
    result = np.broadcast_to(0, shape)[tuple(items)].shape
    items = [item for item in items if item is not None]
    at = next((k for k, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + (at < len(items)))
    spans = [
        range(n)[item] if isinstance(item, slice) else range(item % n, item % n + 1)
        for item, n in zip(items, shape)
    ]
    return tuple((s.start, s.step) for s in spans), tuple(map(len, spans)), result


@implements("getitem")
def _getitem(x: Tracer, index: Any) -> Tracer:
    if isinstance(index, (Tracer, np.ndarray)):
        return x.map_parts(lambda v: arrays.gather(v, lift(index).value))
    window, block, shape = _basic(x.shape, index)

    def read(v: Any) -> Any:
        return arrays.reshape(arrays.block(v, window, block), shape)

    if not shape:
        return x.map_parts(read)
    return x.make_view(read, lambda v, new: arrays.update(v, window, arrays.reshape(new, block)))


@implements("setitem")
def _setitem(x: Tracer, index: Any, new: Any) -> None:
    window, block, shape = _basic(x.shape, index)
    piece = arrays.broadcast(arrays.cast(lift(new).value, x.dtype), shape)
    x.rebind((arrays.update(x.value, window, arrays.reshape(piece, block)),))
