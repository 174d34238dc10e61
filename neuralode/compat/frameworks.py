"""`to_torch` and `to_jax`, which import their framework only when they are called."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any


class Converted:
    """`f` as a function of the framework with this `name`. It can be pickled if `f` can."""

    def __init__(self, name: str, f: Callable[..., object]) -> None:
        if not callable(f):
            raise TypeError(f"to_{name} needs a function, but got {type(f).__name__}.")
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(f"to_{name} needs the package {name}: pip install {name}") from error
        adapter = importlib.import_module(f"{__package__}.for_{name}")
        self._given, self._call, self._hint = (name, f), adapter.converted(f), adapter.hint
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        try:
            return self._call(*args, **kwargs)
        except Exception as error:
            if hint := self._hint(error):
                error.add_note(hint)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """As a decorator it has taken the name of `f`, and so is stored by that."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Converted, self._given)


def to_torch(f: Callable[..., object]) -> Callable[..., Any]:
    """`f`, a NumPy function of trees of arrays, as a differentiable function of PyTorch's tensors.

    It is compiled as by `jit`, for the device of its arguments. Gradients reach the tensors and
    `Parameter`s among those, and a `Module` arrives as the dict of its parameters by name.
    """
    return Converted("torch", f)


def to_jax(f: Callable[..., object]) -> Callable[..., Any]:
    """`f`, a NumPy function of trees of arrays, as a differentiable function of JAX's arrays.

    It is compiled as by `jit`, for the device of its arguments, and works under `jax.jit`, `grad`,
    `jvp` and `vmap`. It may not draw random numbers: pass them as an argument.
    """
    return Converted("jax", f)
