"""Elementwise primitives. Operands share a dtype, and broadcast as in NumPy."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from neuralode.tracing.devices import any_on_device, on_one_device
from neuralode.tracing.ir import BOOL, Primitive, Shape, Type, Value


def _common_shape(types: tuple[Type, ...]) -> Shape:
    shapes = {t.shape for t in types if t.shape}
    if len(shapes) <= 1:
        return shapes.pop() if shapes else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(t.shape) for t in types)
        raise ValueError(f"Arrays of shapes {listed} cannot be broadcast together.") from None


def _define(
    name: str, kinds: str, host: Callable[..., Any], device: Any = None, result: Any = None
) -> Primitive:
    def infer(*types: Type) -> Type:
        dtype = types[0].dtype
        if dtype.kind not in kinds or any(t.dtype != dtype for t in types):
            raise TypeError(f"{name} is not defined for {', '.join(map(repr, types))}.")
        return Type(_common_shape(types), result or dtype)

    def evaluate(*args: Value) -> Value:
        if not any_on_device(args):
            return host(*args)
        xp, _ = on_one_device(tuple(x for x in args if not isinstance(x, np.generic)))
        args = tuple(x if isinstance(x, np.generic) else xp.asarray(x) for x in args)
        return device(xp, *args) if device else getattr(xp, name)(*args)

    return Primitive(name, infer, evaluate, elementwise=True)


def _special(name: str) -> Primitive:
    return _define(
        name,
        "f",
        lambda x: getattr(importlib.import_module("scipy.special"), name)(x),
        lambda xp, x: getattr(importlib.import_module("cupyx.scipy.special"), name)(x),
    )


def _scale(xp: Any, factor: Value, x: Value) -> Value:
    if xp is np:
        with np.errstate(invalid="ignore"):
            product = factor * x
        if not np.isnan(product).any():
            return product
    else:
        factor = xp.asarray(factor)
        product = xp.multiply(factor, x)
    return xp.where(factor == 0, product.dtype.type(0), product)[()]


def _select_type(condition: Type, chosen: Type, other: Type) -> Type:
    if condition.dtype != BOOL or chosen.dtype != other.dtype:
        raise TypeError(f"select is not defined for {condition}, {chosen}, {other}.")
    return Type(_common_shape((condition, chosen, other)), chosen.dtype)


def _select(*args: Value) -> Value:
    xp, args = on_one_device(args)
    return xp.where(*args)[()]


def _checked(value: Value, ok: Value) -> Value:
    if not ok.all():
        raise IndexError(OUT_OF_RANGE)
    return value


OUT_OF_RANGE = "A traced index is out of range. Bound it with np.clip before indexing."

# Named after their NumPy ufuncs, by the kinds of dtype that they take.
_UFUNCS = {
    "fi": "add subtract multiply negative absolute sign maximum minimum fmod",
    "f": "divide power sqrt cbrt exp expm1 log log1p sin cos tan arcsin arccos arctan arctan2 "
    "sinh cosh tanh arcsinh arccosh arctanh hypot floor ceil rint trunc copysign nextafter",
    "i": "floor_divide",
    "b": "logical_and logical_or logical_not",
}
for _kinds, _names in _UFUNCS.items():
    for _name in _names.split():
        _define(_name, _kinds, getattr(np, _name))
for _name in ("less", "less_equal", "equal", "not_equal"):
    _define(_name, "fib" if "less" not in _name else "fi", getattr(np, _name), result=BOOL)
_special("erf")
_special("erfc")

# factor * x, but exactly zero where the factor is: derivatives are multiplied with this, so that
# a zero tangent or cotangent contributes nothing even against NaN.
SCALE = _define("scale", "f", lambda factor, x: _scale(np, factor, x), _scale)
STOP_GRADIENT = _define("stop_gradient", "f", lambda x: x, lambda xp, x: x)
SELECT = Primitive("select", _select_type, _select, elementwise=True)
CAST = Primitive(
    "cast", lambda x, dtype: Type(x.shape, dtype), lambda x, dtype: x.astype(dtype),
    elementwise=True,
)  # fmt: skip
# checked(index, ok) is `index`, and makes the program raise IndexError unless `ok` holds.
CHECKED = Primitive("checked", lambda index, ok: index, _checked, elementwise=True)
