"""The functions of C's maths library: each one's primitive, derivatives and complex formula."""

import importlib
from collections.abc import Callable
from math import pi, sqrt

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.ir import Concrete
from neuralode.tracing.numpy_api.arithmetic import apply, make_complex, where
from neuralode.tracing.primitives.elementwise import Partial, define
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Tracer, lift


def elementary(
    name: str,
    *partials: Partial,
    on_complex: Callable[[Tracer], Tracer] | None = None,
    kinds: str = "f",
    costly: bool = True,
    in_scipy: str = "",
) -> None:
    """Make a primitive of the ufunc `name`, from NumPy or else from `scipy.special`.

    C and CUDA must know it by that name, with "a" for "arc". It has a partial for each operand.
    Where SciPy calls it otherwise, that name is `in_scipy`.
    """

    def handler(*operands: ArrayLike) -> Tracer:
        if on_complex is not None and (z := lift(operands[0])).is_complex:
            return on_complex(z)
        return apply(name, *operands, inexact="i" not in kinds)

    def special(
        package: str, *args: Concrete
    ) -> Concrete:  # looked up late, as SciPy is slow to import
        return getattr(importlib.import_module(f"{package}.special"), in_scipy or name)(*args)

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
        HANDLERS[f"scipy.special.{in_scipy or name}"] = handler


def _complex_sqrt(z: Tracer) -> Tracer:
    large = tnp.sqrt((abs(z) + abs(z.real)) / 2)
    small = z.imag / (2 * where(large == 0, 1, large))
    right = z.real >= 0
    side = tnp.copysign(1.0, z.imag)
    # |Re z| has no derivative on the imaginary axis, where the root itself is smooth.
    large = where(z.real == 0, tnp.sqrt((abs(z) + z.real) / 2), large)
    small = where(z.real == 0, z.imag / (2 * where(large == 0, 1, large)), small)
    return make_complex(where(right, large, side * small), where(right, small, side * large))


def _complex_expm1(z: Tracer) -> Tracer:
    real = tnp.expm1(z.real) * tnp.cos(z.imag) - 2 * tnp.sin(z.imag / 2) ** 2
    return make_complex(real, tnp.exp(z.real) * tnp.sin(z.imag))


def _complex_tanh(z: Tracer) -> Tracer:
    real, imaginary = tnp.tanh(z.real), tnp.tan(z.imag)
    return make_complex(real, imaginary) / make_complex(1.0, real * imaginary)


def _complex_arcsinh(z: Tracer) -> Tracer:
    side = tnp.copysign(1.0, z.real)  # by symmetry, so that the sum does not cancel
    return side * tnp.log(side * z + tnp.sqrt(z * z + 1))


def _turn(z: Tracer) -> Tracer:
    return make_complex(-z.imag, z.real)


def _turn_back(z: Tracer) -> Tracer:
    return make_complex(z.imag, -z.real)


def _polar(size: Tracer, angle: Tracer) -> Tracer:
    return make_complex(size * tnp.cos(angle), size * tnp.sin(angle))


def _gaussian(x: Tracer) -> Tracer:
    return 2 / sqrt(pi) * tnp.exp(-x * x)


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
elementary("log1p", lambda out, x: 1 / (1 + x), on_complex=lambda z: tnp.log(1 + z))

elementary("sin", lambda out, x: np.cos(x), on_complex=lambda z: _turn_back(tnp.sinh(_turn(z))))
elementary("cos", lambda out, x: -np.sin(x), on_complex=lambda z: tnp.cosh(_turn(z)))
elementary("tan", lambda out, x: 1 + out * out, on_complex=lambda z: _turn_back(tnp.tanh(_turn(z))))
elementary(
    "arcsin",
    lambda out, x: 1 / np.sqrt((1 - x) * (1 + x)),
    on_complex=lambda z: _turn_back(tnp.arcsinh(_turn(z))),
)
elementary(
    "arccos",
    lambda out, x: -1 / np.sqrt((1 - x) * (1 + x)),
    on_complex=lambda z: pi / 2 - tnp.arcsin(z),
)
elementary(
    "arctan", lambda out, x: 1 / (1 + x * x), on_complex=lambda z: _turn_back(tnp.arctanh(_turn(z)))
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
    on_complex=lambda z: tnp.log(z + np.sqrt(z + 1) * np.sqrt(z - 1)),
)
elementary(
    "arctanh",
    lambda out, x: 1 / ((1 - x) * (1 + x)),
    on_complex=lambda z: (tnp.log(1 + z) - tnp.log(-z + 1)) / 2,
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
