"""A recurrent layer, which runs along a sequence."""

from math import sqrt
from typing import Any

import numpy as np

from neuralode.control.loops import scan
from neuralode.nn.activations import sigmoid
from neuralode.nn.layers import Layer, Weights, checked_size, naming_unknown
from neuralode.tracing import trees


class GRU(Layer):
    """A gated recurrent unit: `gru(weights, xs, h0=None)` gives the hidden state after each row.

    `xs` has time first and `n_in` last, with any axes of a batch between. `h0` is zero by default.
    As in PyTorch, the columns of `w`, `u` and `b` are those of r, z and n in turn, where
    r, z = sigmoid(x w + b + h u), n = tanh(x w + b + r (h u + b_n)), and h becomes (1 - z) n + z h.
    """

    @naming_unknown
    def __init__(self, n_in: int, n_hidden: int) -> None:
        self.n_in, self.n_hidden = checked_size("n_in", n_in), checked_size("n_hidden", n_hidden)
        n = self.n_hidden
        self.shapes = {"b": (3 * n,), "b_n": (n,), "u": (n, 3 * n), "w": (self.n_in, 3 * n)}

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        def glorot(shape: tuple[int, ...]) -> np.ndarray:
            limit = sqrt(6 / (shape[0] + self.n_hidden))  # each gate is a layer of its own
            return rng.uniform(-limit, limit, shape)

        return {k: glorot(x) if len(x) == 2 else np.zeros(x) for k, x in self.shapes.items()}

    def __call__(self, weights: trees.Tree, xs: Any = None, h0: Any = None) -> np.ndarray:
        """The hidden state after each row of `xs`."""
        return self._applied(weights, xs, *([] if h0 is None else [h0]))

    def apply(self, weights: Weights, x: np.ndarray, h0: np.ndarray | None = None) -> np.ndarray:
        self._check_weights(weights, self.shapes)
        if x.ndim < 2 or x.shape[-1] != self.n_in:
            raise ValueError(
                f"{self!r} needs a sequence of shape (times, ..., {self.n_in}), but got shape "
                f"{x.shape}." + " Add the last axis with xs[..., None]." * (self.n_in == 1)
            )
        n, shape = self.n_hidden, (*x.shape[1:-1], self.n_hidden)
        if h0 is not None and h0.shape not in (shape, (n,)):
            raise ValueError(f"{self!r} needs h0 of shape {shape}, but got shape {h0.shape}.")
        w, u, b, b_n = (weights[name] for name in ("w", "u", "b", "b_n"))

        def step(h: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            drive, own = row @ w + b, h @ u
            gates = sigmoid(drive[..., : 2 * n] + own[..., : 2 * n])
            new = np.tanh(drive[..., 2 * n :] + gates[..., :n] * (own[..., 2 * n :] + b_n))
            h = new + gates[..., n:] * (h - new)
            return h, h

        first = np.zeros(shape, w.dtype) if h0 is None else np.broadcast_to(h0, shape)
        return scan(step, first, x)[1]

    def __repr__(self) -> str:
        return f"GRU({self.n_in}, {self.n_hidden})"
