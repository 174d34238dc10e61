"""Elementwise primitives. Operands share a dtype, and broadcast as in NumPy.

Here are `define` and the arithmetic. The maths library is in `numpy_api/elementary.py`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from neuralode.tracing.devices import any_on_device, on_one_device
from neuralode.tracing.ir import BOOL, Concrete, Primitive, Shape, Type, Value

if TYPE_CHECKING:  # the tracer is built on these primitives
    from neuralode.tracing.tracer import Operand, Tracer

# A derivative in one operand: a function of (result, *operands), a constant 1 or -1, or `None`
# where it is zero. Both modes multiply by these.
Partial = Callable[..., "Operand"] | int | None
PARTIALS: dict[str, tuple[Partial, ...]] = {}
COSTLY: set[str] = set()  # those that take tens of instructions


def _common_shape(types: tuple[Type, ...]) -> Shape:
    shapes = {t.shape for t in types if t.shape}
    if len(shapes) <= 1:
        return shapes.pop() if shapes else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(t.shape) for t in types)
        raise ValueError(f"Arrays of shapes {listed} cannot be broadcast together.") from None


def define(
    name: str,
    *partials: Partial,
    kinds: str = "f",
    host: Callable[..., Concrete] | None = None,
    device: Callable[..., Concrete] | None = None,
    result: np.dtype | None = None,
    costly: bool = False,
) -> Primitive:
    """A primitive on these `kinds` of dtype. By default NumPy and CuPy evaluate it by `name`."""
    on_host = host or getattr(np, name)

    def infer(*types: Type) -> Type:
        dtype = types[0].dtype
        if dtype.kind not in kinds or any(t.dtype != dtype for t in types):
            raise TypeError(f"{name} is not defined for {', '.join(map(repr, types))}.")
        return Type(_common_shape(types), result or dtype)

    def evaluate(*args: Value) -> Value:
        if not any_on_device(args):
            return on_host(*args)
        xp, _ = on_one_device(tuple(x for x in args if not isinstance(x, np.generic)))
        args = tuple(x if isinstance(x, np.generic) else xp.asarray(x) for x in args)
        return device(xp, *args) if device else getattr(xp, name)(*args)

    PARTIALS[name] = partials
    if costly:
        COSTLY.add(name)
    return Primitive(name, infer, evaluate, elementwise=True)


def _share(wins: "Tracer", ties: "Tracer", like: "Tracer") -> "Operand":
    """1 for the operand that wins and a half at a tie, as a central difference would find."""
    return np.where(wins, 1.0, np.where(ties, 0.5, 0.0)).astype(like.dtype)


def _scale(xp: ModuleType, factor: np.ndarray, x: np.ndarray) -> Concrete:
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


def _checked(value: Concrete, ok: Concrete) -> Concrete:
    if not ok.all():
        raise IndexError(OUT_OF_RANGE)
    return value


OUT_OF_RANGE = (
    "A traced index is out of range, or an interpolant with bounds_error is called outside its "
    "data. Bound the value with np.clip first."
)

define("add", 1, 1, kinds="fi")
define("subtract", 1, -1, kinds="fi")
define("negative", -1, kinds="fi")
define("multiply", lambda out, x, y: y, lambda out, x, y: x, kinds="fi")
define("divide", lambda out, x, y: 1 / y, lambda out, x, y: -out / y)
define("floor_divide", kinds="i")
define("fmod", 1, lambda out, x, y: -np.rint((x - out) / y), kinds="fi", costly=True)
define("absolute", lambda out, x: np.sign(x), kinds="fi")
define(
    "power",
    lambda out, x, n: n * x ** np.where(n == 0, 1.0, n - 1),
    lambda out, x, n: out * np.log(np.where(x == 0, 1.0, x)),
    costly=True,
)
define(
    "maximum",
    lambda out, x, y: _share(x > y, x == y, out),
    lambda out, x, y: _share(y > x, x == y, out),
    kinds="fi",
)
define(
    "minimum",
    lambda out, x, y: _share(x < y, x == y, out),
    lambda out, x, y: _share(y < x, x == y, out),
    kinds="fi",
)
for _name in ("logical_and", "logical_or", "logical_not"):
    define(_name, kinds="b")
for _name in ("less", "less_equal", "equal", "not_equal"):
    define(_name, kinds="fi" if "less" in _name else "fib", result=BOOL)

# factor * x, but exactly zero where the factor is: derivatives are multiplied with this, so that
# a zero tangent or cotangent contributes nothing even against NaN.
SCALE = define(
    "scale",
    lambda out, factor, x: x,
    lambda out, factor, x: factor,
    host=lambda factor, x: _scale(np, factor, x),
    device=_scale,
)
STOP_GRADIENT = define("stop_gradient", None, host=lambda x: x, device=lambda xp, x: x)
# An operand of comparisons at which what they select is continuous, so that they are no switches.
SEAM = define("seam", 1, host=lambda x: x, device=lambda xp, x: x)
SELECT = Primitive("select", _select_type, _select, elementwise=True)
CAST = Primitive(
    "cast", lambda x, dtype: Type(x.shape, dtype), lambda x, dtype: x.astype(dtype),
    elementwise=True,
)  # fmt: skip
# checked(index, ok) is `index`, and makes the program raise IndexError unless `ok` holds.
CHECKED = Primitive("checked", lambda index, ok: index, _checked, elementwise=True)
