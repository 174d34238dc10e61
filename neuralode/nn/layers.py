"""Dense layers and their compositions. A layer holds sizes and functions, never weights."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from math import prod, sqrt
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from neuralode.arguments import refusing_unknown
from neuralode.tracing import trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import any_on_device
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import Tracer, lift

Activation = Callable[[np.ndarray], np.ndarray] | None
Weights = Mapping[str, np.ndarray]  # of an affine layer
Seed = int | np.random.Generator | None

naming_unknown = refusing_unknown(
    {"key": "seed", "rng": "seed", "in_features": "n_in", "out_features": "n_out"}
    | {"in_channels": "c_in", "out_channels": "c_out"}
    | {"input_size": "n_in", "hidden_size": "n_hidden"}
)


class Layer:
    """A function of weights and an input. A subclass defines `draw` and `apply`."""

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        """Initial weights, in double precision."""
        raise NotImplementedError

    # A tracer is typed as the array that it mimics, since users cannot name its class.
    def apply(self, weights: Any, x: np.ndarray) -> np.ndarray:
        """The output. The arrays are all NumPy's, or all traced."""
        raise NotImplementedError

    @naming_unknown
    def init(self, seed: Seed = 0, dtype: DTypeLike = np.float64) -> Any:
        """Random weights as a tree of NumPy arrays, the same for the same `seed`."""
        if np.dtype(dtype) not in (np.float32, np.float64, np.complex64, np.complex128):
            raise TypeError(f"Weights need float32, float64 or a complex dtype, not {dtype!r}.")
        weights = self.draw(np.random.default_rng(seed))
        return trees.map_leaves(lambda array: np.asarray(array, dtype), weights)

    def __call__(self, weights: trees.Tree, x: Any = None) -> np.ndarray:
        """Apply the layer over the last axis of `x`."""
        return self._applied(weights, x)

    def _applied(self, weights: trees.Tree, x: Any, *more: Any) -> np.ndarray:
        if x is None:
            raise TypeError("A layer holds no weights. Make them with net.init(): net(weights, x).")
        if _holds_weights(x):
            raise TypeError("The weights come first: net(weights, x).")
        arrays, given = trees.leaves(weights), (x, *more)
        inputs = trees.leaves([y.tolist() if _holds_objects(y) else y for y in given])
        traced = any(type(leaf) is Tracer for leaf in arrays + inputs)
        if not traced and not any_on_device(arrays + inputs):
            return self.apply(weights, *[_in_precision_of(arrays, np.asarray(y)) for y in given])
        # An input that is not traced takes the weights' precision, and constant weights that of
        # a traced input.
        weights = trees.map_leaves(lambda array: lift(array, weak=traced), weights)
        lifted: list[Any] = [lift(y, weak=bool(arrays)) for y in given]
        result = self.apply(weights, *lifted)
        return result if traced else export(result, gpu=True)

    def _check_weights(self, weights: trees.Tree, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if not isinstance(weights, dict) or any(
            getattr(weights.get(name), "shape", None) != shape for name, shape in shapes.items()
        ):
            raise ValueError(
                f"{self!r} needs weights {shapes}. "
                "Call a layer as layer(weights, x), with weights from layer.init()."
            )


def _holds_objects(x: object) -> bool:
    return getattr(x, "dtype", None) == np.dtype(object)


def _holds_weights(x: object) -> bool:
    return isinstance(x, dict) or (isinstance(x, list) and any(map(_holds_weights, x)))


def _in_precision_of(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    if not weights:
        return x
    dtype = np.result_type(*weights, np.float32, *[np.complex64] * (x.dtype.kind == "c"))
    return x.astype(dtype, copy=False)


def activate(activation: Activation, x: np.ndarray) -> np.ndarray:
    """`activation(x)`, which may not raise the precision."""
    if activation is None:
        return x
    y: Any = lift(adapt(activation)(x)) if isinstance(x, Tracer) else np.asarray(activation(x))
    promoted = y.dtype != x.dtype and y.dtype.kind == x.dtype.kind
    return y.astype(x.dtype) if promoted else y


def checked_size(name: str, size: object) -> int:
    """`size`, if it is a positive integer."""
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"{name} must be a positive integer, not {size!r}.")
    return int(size)


def checked_activation(activation: object) -> Activation:
    """`activation`, if it is a function or `None`."""
    if activation is not None and not callable(activation):
        raise TypeError(
            f"An activation is a function, such as np.tanh or neuralode.relu, not {activation!r}."
        )
    return activation


class Affine(Layer):
    """A layer with weights `{"w": shape, "b": shape[-1:]}`: Glorot's uniform start, no bias."""

    def __init__(self, shape: tuple[int, ...], activation: Activation) -> None:
        self.shape, self.activation = shape, checked_activation(activation)

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        limit = sqrt(6 / (prod(self.shape[:-2]) * sum(self.shape[-2:])))
        # Programs may unpack `.values()`, so the order of the keys must stay.
        return {"b": np.zeros(self.shape[-1]), "w": rng.uniform(-limit, limit, self.shape)}

    def check(self, weights: trees.Tree, x: np.ndarray) -> None:
        """Raise unless the weights and the input fit this layer."""
        if not isinstance(weights, dict) or getattr(weights.get("w"), "shape", ()) != self.shape:
            raise ValueError(
                f"{self!r} needs weights {{'w': {self.shape}, 'b': {self.shape[-1:]}}}. "
                "Call a layer as layer(weights, x), with weights from layer.init()."
            )
        if x.ndim < len(self.shape) - 1 or x.shape[-1] != self.shape[-2]:
            width, axes = self.shape[-2], len(self.shape) - 1
            wanted = f"an input whose last axis has length {width}"
            remedy = "Match the layer's size to it."
            if axes > 1:
                wanted = f"at least {axes} axes, the last of length {width}"
            if width in x.shape[:-1] and x.ndim >= axes:
                remedy = f"Put that axis last with np.moveaxis(x, {x.shape.index(width)}, -1)."
            elif width == 1:
                remedy = "Add that axis with x[..., None]."
            raise ValueError(f"{self!r} needs {wanted}, but got shape {x.shape}. {remedy}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape[-2]}, {self.shape[-1]})"


class Dense(Affine):
    """`activation(x @ w + b)`."""

    @naming_unknown
    def __init__(self, n_in: int, n_out: int, activation: Activation = None) -> None:
        super().__init__((checked_size("n_in", n_in), checked_size("n_out", n_out)), activation)

    def apply(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        self.check(weights, x)
        return activate(self.activation, x @ weights["w"] + weights["b"])


class Chain(Layer):
    """Layers applied in turn. The weights are a list, with `None` for each plain function."""

    def __init__(self, *layers: Layer | Callable[[np.ndarray], np.ndarray]) -> None:
        for layer in layers:
            if not callable(layer):
                raise TypeError(
                    f"Chain takes layers and functions as arguments, not {layer!r}. For a list "
                    "of them, write Chain(*layers)."
                )
        self.layers = layers

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        return [layer.draw(rng) if isinstance(layer, Layer) else None for layer in self.layers]

    def apply(self, weights: trees.Tree, x: np.ndarray) -> np.ndarray:
        if not isinstance(weights, (list, tuple)) or len(weights) != len(self.layers):
            raise ValueError(
                f"{self!r} needs a list of {len(self.layers)} layers' weights. "
                "Call a network as net(weights, x), with weights from net.init()."
            )
        for layer, own in zip(self.layers, weights):
            x = layer.apply(own, x) if isinstance(layer, Layer) else activate(layer, x)
        return x

    def __repr__(self) -> str:
        names = (getattr(layer, "__name__", None) or repr(layer) for layer in self.layers)
        return f"{type(self).__name__}({', '.join(names)})"


class MLP(Chain):
    """Dense layers of the given `sizes`, from the input's to the output's."""

    _layer: type[Dense] = Dense

    @naming_unknown
    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation = np.tanh,
        final_activation: Activation = None,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(
                f"sizes lists the widths from input to output, as in [2, 16, 2], not {sizes!r}."
            )
        self.sizes = tuple(checked_size("Each size", size) for size in sizes)
        activations = [checked_activation(activation)] * (len(sizes) - 2) + [final_activation]
        super().__init__(*[self._layer(*n, f) for n, f in zip(pairwise(self.sizes), activations)])


class _RisingDense(Dense):
    """A dense layer whose matrix is the square of its weights.

    Unlike an exponential, a square is cheap enough for a right-hand side, and can reach zero.
    """

    def draw(self, rng: np.random.Generator) -> trees.Tree:
        # Terms of one sign add up, so they shrink with the fan-in itself. Biases that differ
        # keep the units from being copies of each other.
        matrix = rng.uniform(0.1, 2, self.shape) / self.shape[0]
        return {"b": rng.uniform(-1, 1, self.shape[1]), "w": np.sqrt(matrix)}

    def apply(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        self.check(weights, x)
        return activate(self.activation, x @ weights["w"] ** 2 + weights["b"])


class MonotoneMLP(MLP):
    """An MLP whose outputs, whatever the weights, never fall (or never rise) with any input."""

    _layer = _RisingDense

    @naming_unknown
    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation = np.tanh,
        final_activation: Activation = None,
        *,
        increasing: bool = True,
    ) -> None:
        super().__init__(sizes, activation, final_activation)
        self.increasing = increasing
        probe = np.linspace(-20, 20, 801)
        for function in filter(None, (activation, final_activation)):
            if not np.all(np.diff(function(probe)) >= -1e-12):
                raise ValueError(
                    f"The activation {getattr(function, '__name__', function)} is not monotone "
                    "rising. Use np.tanh, sigmoid, softplus or relu, and increasing=False for a "
                    "network that falls."
                )

    def apply(self, weights: trees.Tree, x: np.ndarray) -> np.ndarray:
        return super().apply(weights, x if self.increasing else -x)
