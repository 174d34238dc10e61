"""Convolutions, channels last, as a sum of shifted slices times matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neuralode.nn.layers import Activation, Affine, activate, checked_size, naming_unknown
from neuralode.tracing import trees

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

    def _extents(self, x: Any) -> tuple[int, ...]:
        return x.shape[-1 - self.dimensions : -1]

    def _pad(self, x: Any) -> Any:
        if self.padding == "valid":
            return x
        widths = [(0, 0)] * (x.ndim - 1 - self.dimensions)
        for n, kernel, stride in zip(self._extents(x), self.kernel, self.stride):
            total = max((n - 1) // stride * stride + kernel - n, 0)
            widths.append((total // 2, total - total // 2))
        widths.append((0, 0))
        return np.pad(x, widths, mode="wrap") if self.padding == "periodic" else np.pad(x, widths)

    def apply(self, weights: trees.Tree, x: Any) -> Any:
        self.check(weights, x)
        x = self._pad(x)
        reach = [n - kernel + 1 for n, kernel in zip(self._extents(x), self.kernel)]
        if min(reach) < 1:
            raise ValueError(
                f"The kernel {self.kernel} is larger than the input's {self._extents(x)} points. "
                'Use a smaller one, or padding="same".'
            )
        total = weights["b"]
        for tap in np.ndindex(self.kernel):
            window = [slice(k, k + n, stride) for k, n, stride in zip(tap, reach, self.stride)]
            total = total + x[(..., *window, slice(None))] @ weights["w"][tap]
        return activate(self.activation, total)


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
