"""Partial derivatives of the elementwise primitives. Both modes multiply by them.

Each entry has a function for each operand, from (result, *operands) to the partial derivative,
or a constant 1 or -1, or `None` where the derivative is zero.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

import numpy as np

Partial = Callable[..., Any] | int | None


def _share(wins: Any, ties: Any, like: Any) -> Any:
    """1 for the operand that wins and a half at a tie, as a central difference would find."""
    return np.where(wins, 1.0, np.where(ties, 0.5, 0.0)).astype(like.dtype)


def _power_in_base(out: Any, x: Any, n: Any) -> Any:
    return n * x ** np.where(n == 0, 1.0, n - 1)


def _power_in_exponent(out: Any, x: Any, n: Any) -> Any:
    return out * np.log(np.where(x == 0, 1.0, x))


def _gaussian(x: Any) -> Any:
    return 2 / sqrt(pi) * np.exp(-x * x)


PARTIALS: dict[str, tuple[Partial, ...]] = {
    "add": (1, 1),
    "subtract": (1, -1),
    "negative": (-1,),
    "multiply": (lambda out, x, y: y, lambda out, x, y: x),
    "divide": (lambda out, x, y: 1 / y, lambda out, x, y: -out / y),
    "fmod": (1, lambda out, x, y: -np.rint((x - out) / y)),
    "absolute": (lambda out, x: np.sign(x),),
    "copysign": (lambda out, x, y: np.sign(x) * np.sign(out), None),
    "nextafter": (1, None),
    "maximum": (
        lambda out, x, y: _share(x > y, x == y, out),
        lambda out, x, y: _share(y > x, x == y, out),
    ),
    "minimum": (
        lambda out, x, y: _share(x < y, x == y, out),
        lambda out, x, y: _share(y < x, x == y, out),
    ),
    "power": (_power_in_base, _power_in_exponent),
    "sqrt": (lambda out, x: 0.5 / out,),
    "cbrt": (lambda out, x: 1 / (3 * out * out),),
    "hypot": (
        lambda out, x, y: x / np.where(out == 0, 1.0, out),
        lambda out, x, y: y / np.where(out == 0, 1.0, out),
    ),
    "exp": (lambda out, x: out,),
    "expm1": (lambda out, x: np.exp(x),),
    "log": (lambda out, x: 1 / x,),
    "log1p": (lambda out, x: 1 / (1 + x),),
    "sin": (lambda out, x: np.cos(x),),
    "cos": (lambda out, x: -np.sin(x),),
    "tan": (lambda out, x: 1 + out * out,),
    "arcsin": (lambda out, x: 1 / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda out, x: -1 / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda out, x: 1 / (1 + x * x),),
    "arctan2": (lambda out, y, x: x / (x * x + y * y), lambda out, y, x: -y / (x * x + y * y)),
    "sinh": (lambda out, x: np.cosh(x),),
    "cosh": (lambda out, x: np.sinh(x),),
    "tanh": (lambda out, x: 1 - out * out,),
    "arcsinh": (lambda out, x: 1 / np.hypot(x, 1.0),),
    "arccosh": (lambda out, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    "arctanh": (lambda out, x: 1 / ((1 - x) * (1 + x)),),
    "erf": (lambda out, x: _gaussian(x),),
    "erfc": (lambda out, x: -_gaussian(x),),
    "scale": (lambda out, factor, x: x, lambda out, factor, x: factor),
    **dict.fromkeys(("sign", "floor", "ceil", "rint", "trunc", "stop_gradient"), (None,)),
}
