"""Arithmetic, comparisons and choices, over every dtype."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing import tnp
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.ir import BOOL, INT64, Primitive, Value, Var
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.elementwise import SELECT
from neuralode.tracing.promotion import common_dtype, promote
from neuralode.tracing.tracer import (
    HANDLERS,
    ArrayLike,
    Operand,
    Parts,
    Tracer,
    View,
    implements,
    lift,
    supported_dtype,
    view_of,
)
from neuralode.tracing.traces import bind

MAX_MULTIPLIED_EXPONENT = 16
_PRIMITIVES = Primitive.registry


def apply(name: str, *operands: ArrayLike, inexact: bool = False) -> Tracer:
    """Apply the elementwise primitive `name` to real operands, promoting them first."""
    tracers = [lift(x) for x in operands]
    dtype, weak = common_dtype(tracers, inexact)
    values = [arrays.cast(x.value, dtype) for x in tracers]
    return Tracer(bind(_PRIMITIVES[name], *values), weak=weak)


def inexact(x: ArrayLike) -> Tracer:
    """`x` as a floating or complex tracer."""
    x = lift(x)
    return x if x.real_dtype.kind == "f" else promote(x, inexact=True)[0]


def make_complex(real: ArrayLike, imaginary: ArrayLike) -> Tracer:
    """The complex array with these parts."""
    x, y = promote(real, imaginary, inexact=True)
    shape = x.shape if x.shape == y.shape else np.broadcast_shapes(x.shape, y.shape)
    return Tracer(arrays.broadcast(x.value, shape), arrays.broadcast(y.value, shape), weak=x.weak)


def padded_parts(x: Tracer, count: int) -> Parts:
    """The parts of `x`, with a zero imaginary one if `count` asks for it."""
    parts = x.parts
    return parts if len(parts) == count else (parts[0], arrays.full(x.shape, 0, parts[0].dtype))


def across_parts(function: Callable[..., Value], *operands: ArrayLike) -> Tracer:
    """Promote the operands, and apply a linear function to their real and imaginary parts."""
    tracers = promote(*operands)
    count = max(len(x.parts) for x in tracers)
    columns = zip(*[padded_parts(x, count) for x in tracers])
    return Tracer(*[function(*column) for column in columns], weak=tracers[0].weak)


def bilinear(product: Callable[[Tracer, Tracer], Tracer], x: Tracer, y: Tracer) -> Tracer:
    """Extend a product of real arrays to complex ones."""
    if not x.is_complex:
        return (
            make_complex(product(x, y.real), product(x, y.imag)) if y.is_complex else product(x, y)
        )
    a, b = x.real, x.imag
    if not y.is_complex:
        return make_complex(product(a, y), product(b, y))
    c, d = y.real, y.imag
    return make_complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


class _Part:
    """The real or the imaginary part of a complex array, as the base of a view."""

    def __init__(self, whole: Tracer, position: int) -> None:
        self.whole, self.position, self.shape = whole, position, whole.shape

    def adopt(self, dtype: np.dtype) -> None:
        self.whole.adopt(dtype)

    @property
    def parts(self) -> Parts:
        return (self.whole.parts[self.position],)

    @property
    def weak(self) -> bool:
        return self.whole.weak

    def rebind(self, parts: Parts) -> None:
        real, imaginary = self.whole.parts
        self.whole.rebind((real, *parts) if self.position else (*parts, imaginary))


def _part(x: Tracer, position: int) -> Tracer:
    if not x.shape:
        return Tracer(x.parts[position], weak=x.weak)
    return view_of(View(_Part(x, position)))


@implements(np.real)
def _real(val: Tracer) -> Tracer:
    return _part(val, 0) if val.is_complex else val


@implements(np.imag)
def _imag(val: Tracer) -> Tracer:
    return _part(val, 1) if val.is_complex else tnp.zeros_like(val)


@implements(np.conjugate, ".conj", ".conjugate")
def _conjugate(x: ArrayLike) -> Tracer:
    x = lift(x)
    return make_complex(x.real, -x.imag) if x.is_complex else x.copy()


def is_python_type(dtype: object) -> bool:
    """Whether `dtype` is `float` or `complex`, which name a kind of number and no precision."""
    return isinstance(dtype, type) and dtype in (float, complex)


@implements(".astype", np.astype)
def astype(x: ArrayLike, dtype: DTypeLike, *, copy: bool = True) -> Tracer:
    x = lift(x)
    target: np.dtype = np.dtype(dtype)
    if not copy and target == x.dtype:
        return x
    weak = (x.real_dtype.kind != "f" or x.weak) and is_python_type(dtype)
    if target.kind == "c":
        real = supported_dtype(np.finfo(target).dtype)
        return Tracer(*[arrays.cast(part, real) for part in padded_parts(x, 2)], weak=weak)
    if x.is_complex and target == BOOL:
        return x != 0
    if x.is_complex:
        raise TypeError(f"A complex array cannot become {target}. Take np.real or np.abs of it.")
    if supported_dtype(target) != target:
        return on_constants(".astype", (x, target), {}, f"The dtype {target}")
    return Tracer(arrays.cast(x.value, target), weak=weak)


def _binary(
    name: str,
    on_complex: Callable[[Tracer, Tracer], Tracer],
    on_booleans: Callable[[Tracer, Tracer], Tracer],
) -> Callable[[ArrayLike, ArrayLike], Tracer]:
    primitive = _PRIMITIVES[name]

    def handler(x: ArrayLike, y: ArrayLike) -> Tracer:
        x, y = lift(x), lift(y)
        left, right = x.parts, y.parts
        if len(left) + len(right) > 2:
            return on_complex(x, y)
        if left[0].dtype is right[0].dtype is not BOOL:
            return Tracer(bind(primitive, left[0], right[0]), weak=x.weak and y.weak)
        dtype, weak = common_dtype((x, y))
        if dtype == BOOL:
            return on_booleans(x, y)
        result = bind(primitive, arrays.cast(left[0], dtype), arrays.cast(right[0], dtype))
        return Tracer(result, weak=weak)

    return handler


def _add_complex(x: Tracer, y: Tracer) -> Tracer:
    x, y = promote(x, y)
    imaginary = x.imag + y.imag if x.is_complex == y.is_complex else (x if x.is_complex else y).imag
    return make_complex(x.real + y.real, imaginary)


def _no_boolean_minus(*_: Tracer) -> Tracer:
    raise TypeError("Booleans cannot be subtracted or negated. Use ^ or ~, or .astype(float).")


def _unordered(*_: Tracer) -> Tracer:
    raise TypeError("Complex numbers have no order. Compare np.abs or np.real of them.")


def _logical(name: str) -> Callable[..., Tracer]:
    return lambda *operands: apply(name, *[astype(x, BOOL) for x in operands])


_and, _or, _not = _logical("logical_and"), _logical("logical_or"), _logical("logical_not")
_times: Callable[[ArrayLike, ArrayLike], Tracer] = _binary(
    "multiply", lambda x, y: bilinear(_times, x, y), _and
)
_less = _binary("less", _unordered, lambda x, y: ~x & y)
_less_equal = _binary("less_equal", _unordered, lambda x, y: ~x | y)
_equal = _binary(
    "equal", lambda x, y: (x.real == y.real) & (x.imag == y.imag), lambda *xy: apply("equal", *xy)
)
_not_equal = _binary("not_equal", lambda x, y: ~(x == y), lambda *xy: apply("not_equal", *xy))
HANDLERS.update(
    {
        np.add: _binary("add", _add_complex, _or),
        np.subtract: _binary("subtract", lambda x, y: x + -y, _no_boolean_minus),
        np.maximum: _binary("maximum", _unordered, _or),
        np.minimum: _binary("minimum", _unordered, _and),
        np.less: _less,
        np.less_equal: _less_equal,
        np.greater: lambda x, y: _less(y, x),
        np.greater_equal: lambda x, y: _less_equal(y, x),
        np.equal: _equal,
        np.not_equal: _not_equal,
        np.logical_and: _and,
        np.logical_or: _or,
        np.logical_not: _not,
        np.logical_xor: lambda x, y: astype(x, BOOL) != astype(y, BOOL),
        np.positive: lambda x: lift(x).copy(),
        np.fmod: lambda x, y: apply("fmod", x, y),
    }
)


def _bitwise(ufunc: np.ufunc, logical: np.ufunc) -> None:
    @implements(ufunc)
    def handler(*operands: ArrayLike) -> Tracer:
        if all(lift(x).dtype == BOOL for x in operands):
            return HANDLERS[logical](*operands)
        return on_constants(ufunc, operands, {}, f"numpy.{ufunc.__name__} of numbers")


_bitwise(np.bitwise_and, np.logical_and)
_bitwise(np.bitwise_or, np.logical_or)
_bitwise(np.bitwise_xor, np.logical_xor)
_bitwise(np.invert, np.logical_not)


@implements(np.multiply)
def _multiply(x: ArrayLike, y: ArrayLike) -> Tracer:
    other = y if type(x) is Tracer else x
    if hasattr(type(other), "getnnz"):  # for SciPy's `spmatrix` classes, `*` means `@`
        return HANDLERS[np.matmul](x, y)
    return _times(x, y)


@implements(np.negative)
def _negative(x: ArrayLike) -> Tracer:
    x = lift(x)
    if x.real_dtype == BOOL:
        return _no_boolean_minus()
    return x.map_parts(lambda part: bind(_PRIMITIVES["negative"], part))


@implements(np.divide)
def _divide(x: ArrayLike, y: ArrayLike) -> Tracer:
    x, y = lift(x), lift(y)
    if y.is_complex:
        x, y = promote(x, y)
        size = abs(y)  # dividing by it twice overflows later than dividing by its square
        return x * (y.conj() / size) / size
    if x.is_complex:
        return make_complex(x.real / y, x.imag / y)
    return apply("divide", x, y, inexact=True)


@implements(np.absolute)
def _absolute(x: ArrayLike) -> Tracer:
    x = lift(x)
    if x.is_complex:
        return apply("hypot", x.real, x.imag)
    return x.copy() if x.dtype == BOOL else apply("absolute", x)


@implements(np.remainder)
def _remainder(x: ArrayLike, y: ArrayLike) -> Tracer:
    x, y = promote(x, y)
    rest = apply("fmod", x, y)
    return where(where(y < 0, -rest, rest) < 0, rest + y, rest)


@implements(np.floor_divide)
def _floor_divide(x: ArrayLike, y: ArrayLike) -> Tracer:
    x, y = promote(x, y)
    if x.dtype.kind == "i":
        return apply("floor_divide", x, y)
    return where(y == 0, x / y, apply("rint", (x - _remainder(x, y)) / y))


@implements(np.divmod)
def _divmod(x: ArrayLike, y: ArrayLike) -> tuple[Tracer, Tracer]:
    return _floor_divide(x, y), _remainder(x, y)


def seam(x: Tracer) -> Tracer:
    """`x`, for comparisons whose outcomes meet, so that a solve takes them for kinks."""
    return x if x.is_constant or x.dtype.kind != "f" else apply("seam", x)


def _fixed_number(exponent: Tracer) -> float:
    """The exponent if it is one real constant, else NaN."""
    value = exponent.parts[0]
    if exponent.is_complex or exponent.shape or type(value) is Var or is_device_array(value):
        return np.nan
    return float(value)


def _multiplied(x: Tracer, count: int) -> Tracer:
    if count == 1:
        return x.copy()
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _refuse_negative_power() -> None:
    raise ValueError(
        "Integers to negative integer powers are not allowed, as in NumPy. Make the base a float: "
        "2.0 ** -n."
    )


@implements(np.power)
def _power(x: ArrayLike, exponent: ArrayLike) -> Tracer:
    exponent = lift(exponent)
    number = _fixed_number(exponent)
    x, exponent = promote(x, exponent)
    if x.dtype == BOOL:
        x = astype(x, INT64)
    if number == 0:
        return tnp.ones_like(x)
    if number == 0.5:
        return HANDLERS[np.sqrt](x)
    if number.is_integer() and abs(number) <= MAX_MULTIPLIED_EXPONENT:
        count = int(number)
        return _multiplied(x, count) if count > 0 else 1 / _multiplied(inexact(x), -count)
    if x.is_complex or exponent.is_complex:
        z = make_complex(x.real, x.imag)
        return where((z == 0) & (exponent != 0), 0, np.exp(exponent * np.log(where(z == 0, 1, z))))
    if x.dtype.kind == "i" and not (exponent.is_constant and np.all(exponent.known() >= 0)):
        HANDLERS["report"](tnp.any(exponent < 0), _refuse_negative_power)
    result = apply("power", x, exponent, inexact=True)
    return astype(np.rint(result), x.dtype) if x.dtype.kind == "i" else result


def where(condition: ArrayLike, chosen: ArrayLike, other: ArrayLike) -> Tracer:
    flag = astype(condition, BOOL).value
    return across_parts(lambda x, y: bind(SELECT, flag, x, y), chosen, other)


@implements(np.where)
def _where(condition: Tracer | np.ndarray, *choices: ArrayLike) -> Tracer | tuple[np.ndarray, ...]:
    return where(condition, *choices) if choices else np.nonzero(condition)


@implements(np.select)
def _select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Tracer:
    result = lift(default)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.piecewise)
def _piecewise(
    x: Tracer, condlist: ArrayLike, funclist: Sequence[Operand | Callable[[Tracer], Operand]]
) -> Tracer:
    conditions = condlist if isinstance(condlist, (list, tuple)) else [condlist]
    pieces = [f(x) if callable(f) else f for f in funclist]
    result = tnp.zeros_like(x) + (pieces.pop() if len(pieces) == len(conditions) + 1 else 0)
    return _select(conditions[::-1], pieces[::-1], result)


@implements(np.clip, ".clip")
def _clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Tracer:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = lift(a).copy() if low is None else HANDLERS[np.maximum](a, low)
    return result if high is None else HANDLERS[np.minimum](result, high)
