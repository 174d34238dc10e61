"""Ufuncs that are formulas in the elementary ones, and the calling conventions of all."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import apply, astype, inexact, make_complex, seam, where
from neuralode.tracing.numpy_api.foreign import on_constants, store_result
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import (
    HANDLERS,
    ArrayLike,
    Operand,
    Tracer,
    dispatch,
    implements,
    lift,
)


def _logaddexp(x: Tracer, y: Tracer) -> Tracer:
    # Chosen by `where`, since at a tie `maximum` and `abs` would lose the second derivative.
    high, low = where(x > y, x, y), where(x > y, y, x)
    return where(tnp.isinf(high) & (high == low), high, high + tnp.log1p(tnp.exp(low - high)))


def _sinc(x: Tracer) -> Tracer:
    y = math.pi * x
    series = 1 - y**2 / 6 * (1 - y**2 / 20 * (1 - y**2 / 42 * (1 - y**2 / 72)))
    near = seam(abs(y)) < 0.1
    return where(near, series, tnp.sin(y) / where(near, 1, y))


def _expit(x: Tracer) -> Tracer:
    small = tnp.exp(where(x < 0, x, -x))
    return where(x < 0, small, 1) / (1 + small)


def _is_infinite(x: Tracer) -> Tracer:
    return tnp.isinf(x.real) | tnp.isinf(x.imag) if x.is_complex else abs(x) == math.inf


def _is_finite(x: Tracer) -> Tracer:
    return tnp.isfinite(x.real) & tnp.isfinite(x.imag) if x.is_complex else abs(x) < math.inf


def _heaviside(x: Tracer, at_zero: Tracer) -> Tracer:
    side = np.sign(x)  # the one switch
    return where(side == 0, at_zero, np.maximum(side, 0))


def _on_floats(formula: Callable[..., Operand]) -> Callable[..., Operand]:
    return lambda *operands: formula(*promote(*operands, inexact=True))


_FORMULAS: dict[Hashable, Callable[..., Operand]] = {
    np.fabs: abs,
    np.reciprocal: lambda x: 1 / x,
    np.float_power: lambda x, y: x**y,
    np.exp2: lambda x: 2.0**x,
    np.log2: lambda x: tnp.log(x) / math.log(2),
    np.log10: lambda x: tnp.log(x) / math.log(10),
    np.logaddexp: _logaddexp,
    np.logaddexp2: lambda x, y: _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    np.heaviside: _heaviside,
    np.sinc: _sinc,
    np.isnan: lambda x: x != x,
    np.isinf: _is_infinite,
    np.isfinite: _is_finite,
    np.isposinf: lambda x: x == math.inf,
    np.isneginf: lambda x: x == -math.inf,
    np.signbit: lambda x: np.copysign(1.0, x) < 0,
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    # SciPy's ufuncs go by name, so that SciPy need not be imported.
    "scipy.special.ndtr": lambda x: apply("erfc", x * -math.sqrt(0.5)) / 2,
    "scipy.special.expit": _expit,
    "scipy.special.log_expit": lambda x: -_logaddexp(-x, lift(0.0)),
    "scipy.special.logit": lambda x: tnp.log(x / (1 - x)),
    "scipy.special.xlogy": lambda x, y: x * tnp.log(where((x == 0) & (y <= 0), 1, y)),
    "scipy.special.expm1": np.expm1,
    "scipy.special.log1p": np.log1p,
    "scipy.special.cbrt": np.cbrt,
}
HANDLERS.update({key: _on_floats(formula) for key, formula in _FORMULAS.items()})
HANDLERS[np.square] = lambda x: lift(x) * x
HANDLERS[np.fmax] = lambda x, y: where(x != x, y, where(y != y, x, np.maximum(x, y)))
HANDLERS[np.fmin] = lambda x, y: where(x != x, y, where(y != y, x, np.minimum(x, y)))
HANDLERS[np.iscomplexobj] = lambda x: x.is_complex
HANDLERS[np.isrealobj] = lambda x: not x.is_complex


@implements(np.angle)
def _angle(z: Tracer, deg: bool = False) -> Tracer:
    angle = tnp.arctan2(z.imag, z.real)
    return HANDLERS[np.rad2deg](angle) if deg else angle


@implements(np.round, np.around, ".round")
def _round(a: Tracer, decimals: int = 0) -> Tracer:
    if a.dtype.kind == "i" and decimals >= 0:
        return a.copy()
    scale = 10.0 ** abs(decimals)
    rounded = tnp.rint(a * scale) / scale if decimals > 0 else tnp.rint(a / scale) * scale
    return astype(rounded, a.dtype) if a.dtype.kind == "i" else rounded


@implements(np.nan_to_num)
def _nan_to_num(
    x: Tracer,
    *,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Tracer:
    x = inexact(x)
    if x.is_complex:
        return make_complex(
            *[_nan_to_num(y, nan=nan, posinf=posinf, neginf=neginf) for y in (x.real, x.imag)]
        )
    largest = np.finfo(x.dtype).max
    x = where(x != x, nan, x)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


@implements(np.isclose)
def _isclose(
    a: ArrayLike, b: ArrayLike, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    x, y = promote(a, b, inexact=True)
    close = (abs(x - y) <= atol + rtol * abs(y)) & _is_finite(y) | (x == y)
    return close | (x != x) & (y != y) if equal_nan else close


@implements(np.allclose)
def _allclose(
    a: ArrayLike, b: ArrayLike, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    return _isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def _array_equal(a1: ArrayLike, a2: ArrayLike) -> Tracer | bool:
    x, y = lift(a1), lift(a2)
    return x.shape == y.shape and (x == y).all()


def _call(ufunc: np.ufunc, *operands: ArrayLike, **options: Any) -> object:
    """A ufunc with keywords, or one that is not NumPy's."""
    out, mask = options.pop("out", None), options.pop("where", True)
    key = ufunc if hasattr(np, ufunc.__name__) and ufunc in HANDLERS else None
    handler = HANDLERS.get(key or f"scipy.special.{ufunc.__name__}")
    if handler is None or options.keys() - {"dtype"}:
        result = on_constants(ufunc, operands, options)
    elif options.get("dtype") is not None:
        result = handler(*[astype(x, options["dtype"]) for x in operands])
    else:
        result = handler(*operands)
    if out is None:
        return result if mask is True else where(mask, result, np.zeros_like(result))
    if len(out) > 1:
        return tuple(map(store_result, out, result))
    return store_result(out[0], result if mask is True else where(mask, result, out[0]))


@implements("ufunc")
def _ufunc(ufunc: np.ufunc, method: str, *operands: ArrayLike, **options: Any) -> object:
    if method == "__call__":
        return _call(ufunc, *operands, **options)
    if method == "outer":
        x, y = map(lift, operands)
        return _call(ufunc, x.reshape(x.shape + (1,) * y.ndim), y, **options)
    if "out" in options:
        options["out"] = options["out"][0]
    return dispatch(getattr(ufunc, method), *operands, **options)
