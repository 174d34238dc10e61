"""Activation functions that overflow nowhere and keep their argument's precision."""

import functools
from collections.abc import Callable
from math import sqrt
from typing import Any, Protocol, overload

import numpy as np
import numpy.typing as npt

from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.numpy_api.arithmetic import apply
from neuralode.tracing.packing import export
from neuralode.tracing.tracer import Tracer, lift


class _Elementwise(Protocol):
    """A tracer or a CuPy array is typed as the NumPy array that it mimics."""

    @overload
    def __call__(self, x: float) -> float: ...
    @overload
    def __call__(self, x: npt.ArrayLike) -> np.ndarray: ...


def _for_any_array(formula: Callable[[np.ndarray], np.ndarray]) -> _Elementwise:
    on_tracer: Callable[..., object] = formula

    @functools.wraps(formula)
    def activation(x: Any) -> Any:
        if isinstance(x, Tracer):
            return on_tracer(x)
        if is_device_array(x):
            return export(on_tracer(lift(x, weak=False)))
        x = np.asarray(x)
        return on_tracer(lift(x)) if x.dtype == object else formula(x)[()]

    return activation


def _is_negative(x: np.ndarray) -> np.ndarray:
    """For choosing between two forms of one smooth function: no solve need watch it for a jump."""
    return stop_gradient(x) < 0


def _decay(x: np.ndarray) -> np.ndarray:
    """exp(-|x|), with the right-hand derivatives at 0, where those of `abs` would vanish."""
    return np.exp(np.where(_is_negative(x), x, -x))


@_for_any_array
def sigmoid(x: np.ndarray) -> np.ndarray:
    """1 / (1 + exp(-x)), to full relative accuracy in both tails."""
    decay = _decay(x)
    return np.where(_is_negative(x), decay, 1) / (1 + decay)


@_for_any_array
def relu(x: np.ndarray) -> np.ndarray:
    """max(x, 0). Its derivative at 0 is 0."""
    return np.where(x <= 0, 0, x)


@_for_any_array
def softplus(x: np.ndarray) -> np.ndarray:
    """log(1 + exp(x))."""
    return np.where(_is_negative(x), 0, x) + np.log1p(_decay(x))


@_for_any_array
def gelu(x: np.ndarray) -> np.ndarray:
    """x times the standard normal distribution function (not its tanh approximation)."""
    if isinstance(x, Tracer):
        return 0.5 * x * apply("erfc", x * -sqrt(0.5), inexact=True)
    from scipy.special import ndtr

    return x * ndtr(x)


@_for_any_array
def silu(x: np.ndarray) -> np.ndarray:
    """x * sigmoid(x), also known as swish."""
    return x * sigmoid(x)


@_for_any_array
def rbf(x: np.ndarray) -> np.ndarray:
    """exp(-x²)."""
    return np.exp(-(x * x))
