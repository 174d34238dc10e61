"""Where arrays live. CuPy is imported only once a caller asks for the GPU."""

import sys
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np


def is_device_array(x: object) -> TypeGuard[np.ndarray]:
    """Whether `x` is a CuPy array, which is typed as the NumPy one that it mimics."""
    module = sys.modules.get("cupy")
    return module is not None and isinstance(x, getattr(module, "ndarray", ()))


def any_on_device(values: Iterable[object]) -> bool:
    """Whether any of `values` is a CuPy array."""
    return "cupy" in sys.modules and any(map(is_device_array, values))


@cache
def cupy() -> ModuleType:
    """The CuPy module, with a device that answers, or an error that says what is missing."""
    try:
        import cupy as module
    except ImportError as error:
        raise ImportError(
            "The GPU needs CuPy, which could not be imported. Install neuralode with the extra "
            "that matches the CUDA version in `nvidia-smi`: cuda12 or cuda13."
        ) from error
    try:
        module.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"CuPy is installed, but finds no usable GPU ({error}). Check the driver with "
            "`nvidia-smi`, or keep the arrays on the CPU."
        ) from error
    try:
        module.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise missing_library("The GPU needs NVRTC", "cuda-nvrtc", error) from error
    return module


def missing_library(need: str, package: str, error: Exception) -> ImportError:
    """The error for a part of the CUDA toolkit, which NVIDIA publishes as `nvidia-<package>`."""
    return ImportError(
        f"{need}, which could not be loaded. Install nvidia-{package} for CUDA 13, or "
        f"nvidia-{package}-cu12 for CUDA 12. neuralode's extras cuda13 and cuda12 bring all that "
        f"it needs. The loader said: {error}"
    )


def allocator() -> object:
    """What must be kept with device arrays that are cached: before CuPy 14, a memory pool that the
    user drops frees even the arrays that are in use."""
    return cupy().cuda.get_allocator()


def to_host(x: Any) -> Any:
    """`x` as a NumPy array if it is on the GPU, else unchanged."""
    return x.get() if any_on_device((x,)) else x


def number(x: Any) -> int:
    """That of the GPU on which a CuPy array lies."""
    return int(x.device.id)


def to_device(x: object) -> Any:
    """`x` as a CuPy array."""
    return x if is_device_array(x) else cupy().asarray(x)


def on_one_device(values: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The array module for `values`, and the values with host arrays uploaded if it is CuPy."""
    if not any_on_device(values):
        return np, values
    module = sys.modules["cupy"]
    return module, tuple(module.asarray(x) for x in values)
