"""A layer that standardises its input."""

from numbers import Real

import numpy as np

from neuralode.nn.layers import Layer, Weights, checked_size, naming_unknown
from neuralode.tracing import trees


class LayerNorm(Layer):
    """`(x - mean) / sqrt(variance + eps) * w + b`, over a last axis of length `n`."""

    @naming_unknown
    def __init__(self, n: int, *, eps: float = 1e-5) -> None:
        if not isinstance(eps, Real) or not 0 <= eps < np.inf:
            raise ValueError(f"eps must be a finite number that is not negative, not {eps!r}.")
        self.n: int = checked_size("n", n)
        self.eps: float = float(eps)

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        return {"b": np.zeros(self.n), "w": np.ones(self.n)}

    def apply(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        self._check_weights(weights, {"b": (self.n,), "w": (self.n,)})
        if x.shape[-1:] != (self.n,):
            raise ValueError(
                f"{self!r} needs an input whose last axis has length {self.n}, but got shape "
                f"{x.shape}. Match the layer's size to it."
            )
        centred = x - np.mean(x, axis=-1, keepdims=True)
        variance = np.mean((centred * np.conj(centred)).real, axis=-1, keepdims=True)
        return centred / np.sqrt(variance + self.eps) * weights["w"] + weights["b"]

    def __repr__(self) -> str:
        return f"LayerNorm({self.n})"
