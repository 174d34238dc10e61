"""The functions of C's maths library: each one's primitive, derivatives and complex formula."""

import importlib
from collections.abc import Callable
from math import pi, sqrt
from typing import Any

import numpy as np

from neuralode.tracing.numpy_api.arithmetic import apply, make_complex, where
from neuralode.tracing.primitives.elementwise import Partial, define
from neuralode.tracing.tracer import HANDLERS, lift

# Below, `np` is applied to tracers, which its annotations do not foresee.
Array = Any


def elementary(
    name: str,
    *partials: Partial,
    on_complex: Callable[[Array], Array] | None = None,
    kinds: str = "f",
    costly: bool = True,
) -> None:
    """Make a primitive of the ufunc `name`, from NumPy or else from `scipy.special`.

    C and CUDA must know it by that name, with "a" for "arc". It has a partial for each operand.
    """

    def handler(*operands: Any) -> Array:
        if on_complex is not None and (z := lift(operands[0])).is_complex:
            return on_complex(z)
        return apply(name, *operands, inexact="i" not in kinds)

    def special(package: str, *args: Any) -> Any:  # looked up late, as SciPy is slow to import
        return getattr(importlib.import_module(f"{package}.special"), name)(*args)

    if hasattr(np, name):
        define(name, *partials, kinds=kinds, costly=costly)
        HANDLERS[getattr(np, name)] = handler
    else:
        define(
            name,
            *partials,
            kinds=kinds,
            costly=costly,
            host=lambda *args: special("scipy", *args),
            device=lambda xp, *args: special("cupyx.scipy", *args),
        )
        HANDLERS[f"scipy.special.{name}"] = handler


def _complex_sqrt(z: Array) -> Array:
    large = np.sqrt((abs(z) + abs(z.real)) / 2)
    small = z.imag / (2 * where(large == 0, 1, large))
    right = z.real >= 0
    side = np.copysign(1.0, z.imag)
    # |Re z| has no derivative on the imaginary axis, where the root itself is smooth.
    large = where(z.real == 0, np.sqrt((abs(z) + z.real) / 2), large)
    small = where(z.real == 0, z.imag / (2 * where(large == 0, 1, large)), small)
    return make_complex(where(right, large, side * small), where(right, small, side * large))


def _complex_expm1(z: Array) -> Array:
    real = np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2
    return make_complex(real, np.exp(z.real) * np.sin(z.imag))


def _complex_tanh(z: Array) -> Array:
    real, imaginary = np.tanh(z.real), np.tan(z.imag)
    return make_complex(real, imaginary) / make_complex(1.0, real * imaginary)


def _complex_arcsinh(z: Array) -> Array:
    side = np.copysign(1.0, z.real)  # by symmetry, so that the sum does not cancel
    return side * np.log(side * z + np.sqrt(z * z + 1))


def _turn(z: Array) -> Array:
    return make_complex(-z.imag, z.real)


def _turn_back(z: Array) -> Array:
    return make_complex(z.imag, -z.real)


def _polar(size: Array, angle: Array) -> Array:
    return make_complex(size * np.cos(angle), size * np.sin(angle))


def _gaussian(x: Array) -> Array:
    return 2 / sqrt(pi) * np.exp(-x * x)


elementary("sqrt", lambda out, x: 0.5 / out, on_complex=_complex_sqrt, costly=False)
elementary("cbrt", lambda out, x: 1 / (3 * out * out))
elementary(
    "hypot",
    lambda out, x, y: x / np.where(out == 0, 1.0, out),
    lambda out, x, y: y / np.where(out == 0, 1.0, out),
)

elementary("exp", lambda out, x: out, on_complex=lambda z: _polar(np.exp(z.real), z.imag))
elementary("expm1", lambda out, x: np.exp(x), on_complex=_complex_expm1)
elementary(
    "log",
    lambda out, x: 1 / x,
    on_complex=lambda z: make_complex(np.log(abs(z)), np.arctan2(z.imag, z.real)),
)
elementary("log1p", lambda out, x: 1 / (1 + x), on_complex=lambda z: np.log(1 + z))

elementary("sin", lambda out, x: np.cos(x), on_complex=lambda z: _turn_back(np.sinh(_turn(z))))
elementary("cos", lambda out, x: -np.sin(x), on_complex=lambda z: np.cosh(_turn(z)))
elementary("tan", lambda out, x: 1 + out * out, on_complex=lambda z: _turn_back(np.tanh(_turn(z))))
elementary(
    "arcsin",
    lambda out, x: 1 / np.sqrt((1 - x) * (1 + x)),
    on_complex=lambda z: _turn_back(np.arcsinh(_turn(z))),
)
elementary(
    "arccos",
    lambda out, x: -1 / np.sqrt((1 - x) * (1 + x)),
    on_complex=lambda z: pi / 2 - np.arcsin(z),
)
elementary(
    "arctan", lambda out, x: 1 / (1 + x * x), on_complex=lambda z: _turn_back(np.arctanh(_turn(z)))
)
elementary("arctan2", lambda out, y, x: x / (x * x + y * y), lambda out, y, x: -y / (x * x + y * y))

elementary(
    "sinh",
    lambda out, x: np.cosh(x),
    on_complex=lambda z: make_complex(
        np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag)
    ),
)
elementary(
    "cosh",
    lambda out, x: np.sinh(x),
    on_complex=lambda z: make_complex(
        np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag)
    ),
)
elementary("tanh", lambda out, x: 1 - out * out, on_complex=_complex_tanh)
elementary("arcsinh", lambda out, x: 1 / np.hypot(x, 1.0), on_complex=_complex_arcsinh)
elementary(
    "arccosh",
    lambda out, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    on_complex=lambda z: np.log(z + np.sqrt(z + 1) * np.sqrt(z - 1)),
)
elementary(
    "arctanh",
    lambda out, x: 1 / ((1 - x) * (1 + x)),
    on_complex=lambda z: (np.log(1 + z) - np.log(-z + 1)) / 2,
)

elementary("erf", lambda out, x: _gaussian(x))
elementary("erfc", lambda out, x: -_gaussian(x))

elementary(
    "sign", None, on_complex=lambda z: z / where(z == 0, 1, abs(z)), kinds="fi", costly=False
)
elementary("copysign", lambda out, x, y: np.sign(x) * np.sign(out), None, costly=False)
elementary("nextafter", 1, None, costly=False)
elementary(
    "rint", None, on_complex=lambda z: make_complex(np.rint(z.real), np.rint(z.imag)), costly=False
)
for _name in ("floor", "ceil", "trunc"):
    elementary(_name, None, costly=False)
