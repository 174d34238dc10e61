"""`to_torch` and `to_jax`, which import their framework only when they are called."""

import importlib
from collections.abc import Callable
from typing import Any


def _converted(name: str, f: Callable[..., object]) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"to_{name} needs a function, but got {type(f).__name__}.")
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"to_{name} needs the package {name}: pip install {name}") from error
    return importlib.import_module(f"{__package__}.for_{name}").converted(f)


def to_torch(f: Callable[..., object]) -> Callable[..., Any]:
    """`f`, a NumPy function of trees of arrays, as a differentiable function of PyTorch's tensors.

    It is compiled as by `jit`, for the device of its arguments. Gradients reach the tensors and
    `Parameter`s among those, and a `Module` arrives as the dict of its parameters by name.
    """
    return _converted("torch", f)


def to_jax(f: Callable[..., object]) -> Callable[..., Any]:
    """`f`, a NumPy function of trees of arrays, as a differentiable function of JAX's arrays.

    It is compiled as by `jit`, for the device of its arguments, and works under `jax.jit`, `grad`,
    `jvp` and `vmap`. It may not draw random numbers: pass them as an argument.
    """
    return _converted("jax", f)
