"""Convolutions, channels last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.nn.layers import Activation, Affine, activate, checked_size, naming_unknown
from neuralode.tracing.ir import Value
from neuralode.tracing.numpy_api.products import in_floats
from neuralode.tracing.packing import export
from neuralode.tracing.primitives.composites import CONVOLVE, Stencil
from neuralode.tracing.tracer import ArrayLike, Tracer, lift
from neuralode.tracing.traces import ROOT, bind, running_in

_PADDINGS = ("same", "valid", "periodic")


class _Convolution(Affine):
    dimensions: int

    @naming_unknown
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: int | Sequence[int],
        activation: Activation = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: str = "same",
    ) -> None:
        if padding not in _PADDINGS:
            raise ValueError(f"padding is one of {_PADDINGS}, not {padding!r}.")
        self.kernel = self._per_axis("kernel", kernel)
        self.stride, self.padding = self._per_axis("stride", stride), padding
        channels = checked_size("c_in", c_in), checked_size("c_out", c_out)
        super().__init__(self.kernel + channels, activation)

    def _per_axis(self, name: str, sizes: Any) -> tuple[int, ...]:
        sizes = list(sizes) if np.ndim(sizes) else [sizes] * self.dimensions
        if len(sizes) != self.dimensions:
            raise ValueError(f"{name} needs one integer or {self.dimensions}, not {sizes}.")
        return tuple(checked_size(name, size) for size in sizes)

    def apply(self, weights: Any, x: Any) -> Any:
        self.check(weights, x)
        leading, extents = x.shape[: -1 - self.dimensions], x.shape[-1 - self.dimensions : -1]
        sizes = list(zip(extents, self.kernel, self.stride))
        zeros = [
            0 if self.padding == "valid" else max((n - 1) // stride * stride + kernel - n, 0)
            for n, kernel, stride in sizes
        ]
        points = [(n + z - kernel) // stride + 1 for (n, kernel, stride), z in zip(sizes, zeros)]
        if min(points) < 1:
            raise ValueError(
                f"The kernel {self.kernel} is larger than the input's {extents} points. "
                'Use a smaller one, or padding="same".'
            )
        before = tuple(z // 2 for z in zeros)
        if self.padding == "periodic":
            widths = [(0, 0)] * len(leading) + [(z // 2, z - z // 2) for z in zeros] + [(0, 0)]
            x, before = np.pad(x, widths, mode="wrap"), (0,) * self.dimensions
        shape = (*leading, *points, self.shape[-1])
        stencil = Stencil(x.shape, self.shape, shape, self.stride, before)
        return activate(self.activation, _convolved(x, weights["w"], stencil) + weights["b"])


def _convolved(x: ArrayLike, w: ArrayLike, stencil: Stencil) -> ArrayLike:
    def on_values(x: Value, w: Value) -> Value:
        return bind(CONVOLVE, x, w, labels=("x", "w", "y"), guard=False, stencil=stencil)

    if isinstance(x, Tracer):
        return in_floats(on_values, x, lift(w))
    with running_in(ROOT):
        return export(in_floats(on_values, lift(x, weak=False), lift(w, weak=False)))


class Conv1d(_Convolution):
    """Cross-correlation of `(..., length, c_in)` with weights `(kernel, c_in, c_out)`.

    `padding` is "same" (zeros), "periodic", or "valid" (none).
    """

    dimensions = 1


class Conv2d(_Convolution):
    """Cross-correlation of `(..., height, width, c_in)` with weights `(*kernel, c_in, c_out)`.

    `padding` is "same" (zeros), "periodic", or "valid" (none).
    """

    dimensions = 2
