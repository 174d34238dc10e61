"""Derivatives by central differences, for a function that no tape can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import on_host

RESOLVED = 1e3  # roundings of the result by which a difference must stand out


class Differenced(Rule):
    """`function`, from real arrays to one. Its rules use itself, so they can be differentiated."""

    eager = True

    def __init__(self, function: Callable[..., Tracer], dtype: np.dtype) -> None:
        self.function = self.key = function
        self._relative_step = float(np.finfo(dtype).eps) ** (1 / 3)

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [self.function(*args)]

    def _at(self, args: Sequence[Tracer], k: int, change: Any) -> Tracer:
        moved = [x + change if j == k else x for j, x in enumerate(args)]
        return self.function(*moved) if all(x.is_constant for x in moved) else self(*moved)[0]

    def _along(self, args: Sequence[Tracer], k: int, direction: Any, size: float) -> Tracer:
        """The derivative in argument `k`, whose elements along `direction` are about `size`."""
        while True:
            step = size * self._relative_step
            above, below = (self._at(args, k, sign * step * direction) for sign in (1, -1))
            high, low = on_host(above.value), on_host(below.value)
            noise = RESOLVED * np.finfo(high.dtype).eps * abs(high)
            # An element that is tiny by chance needs a step larger than its own size suggests.
            if size >= 1 or not (abs(high - low) <= noise).all():
                break
            size = min(1.0, 1e3 * size)
        if np.isfinite(high).all() == np.isfinite(low).all():
            return (above - below) / (2 * step)
        centre = self._at(args, k, 0 * direction)  # at the edge of the function's domain
        return (above - centre if np.isfinite(high).all() else centre - below) / step

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Any]) -> list[Any]:
        terms = []
        for k, direction in enumerate(tangents):
            if direction is None:
                continue
            length = abs(on_host(direction.value))
            moving = length > 0
            if not moving.any():
                continue
            sizes = abs(on_host(args[k].value))[moving]
            sizes = np.where(sizes > 0, np.maximum(sizes, 1e-3 * sizes.max()), 1)
            longest = float(length.max())
            size = float((sizes * longest / length[moving]).min())
            terms.append(longest * self._along(args, k, direction / longest, size))
        return [sum(terms[1:], terms[0]) if terms else None]

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[Any, Any]:
        return self(*args), args

    def backward(self, active: Sequence[bool], args: Any, cotangents: Sequence[Any]) -> list[Any]:
        (seed,) = cotangents

        def element(k: int, index: Any) -> Tracer:
            direction = np.zeros(args[k].shape, args[k].dtype)
            direction[index] = 1
            size = float(abs(on_host(args[k].value)[index])) or 1.0
            column = self._along(args, k, direction, size)
            return np.sum(seed * np.where((seed == 0) & ~np.isfinite(column), 0.0, column))

        return [
            np.stack([element(k, i) for i in np.ndindex(x.shape)]).reshape(x.shape).astype(x.dtype)
            if wanted and x.size
            else None
            for k, (x, wanted) in enumerate(zip(args, active))
        ]
