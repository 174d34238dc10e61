"""Versions of NumPy's functions, `math` and some builtins that accept and make tracers."""

import builtins
import cmath
import math
from collections.abc import Callable, Hashable
from functools import cache, reduce, wraps
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing import tnp
from neuralode.tracing.adapting.sessions import as_writable, current_session
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.numpy_api.arithmetic import is_python_type
from neuralode.tracing.numpy_api.shapes import ShapeLike
from neuralode.tracing.tracer import HANDLERS, Operand, Tracer, dispatch, holds_arrays, lift

Function = Callable[..., object]

_CONVERTERS = {np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asarray_chkfinite}
_ALLOCATORS = _CONVERTERS | {
    getattr(np, name)
    for name in "zeros empty ones full eye identity copy zeros_like empty_like ones_like "
    "full_like".split()
}
_FILLS: dict[Function, int] = {np.zeros: 0, np.empty: 0, np.ones: 1}
_TAKE_SEQUENCES = {np.linalg.multi_dot} | {
    getattr(np, name)
    for name in "concatenate stack hstack vstack dstack column_stack block select".split()
}
_NUMPY_FUNCTIONS = (BuiltinFunctionType, type(np.ones), type(np.sum))
_NUMPY_MODULES = ("numpy", "numpy.linalg", "numpy.fft")
# SciPy's functions that mean the same as a handler, by module and name.
_SCIPY: dict[str, dict[str, Hashable]] = {
    "scipy.fft": {name: getattr(np.fft, name) for name in np.fft.__all__},
    "scipy.linalg": {name: getattr(np.linalg, name) for name in ("solve", "inv", "det", "norm")},
    "scipy.special": {name: f"scipy.special.{name}" for name in ("logsumexp", "softmax")},
}
_MODULES = {*_NUMPY_MODULES, *_SCIPY, "scipy", "math", "cmath"}


def _convert(
    function: Function, x: object, dtype: DTypeLike | None = None, **options: Any
) -> Tracer:
    result = lift(x).copy() if function is np.array and options.get("copy", True) else lift(x)
    # `dtype=float` is a habit, and does not ask a single-precision model for double.
    if is_python_type(dtype) and result.real_dtype.kind == "f":
        dtype = np.result_type(result.real_dtype, np.dtype(dtype).type(0).item())
    if dtype is not None and np.dtype(dtype) not in (result.dtype, object):
        result = result.astype(dtype)
    missing = options.get("ndmin", 0) - result.ndim
    return result.reshape((1,) * missing + result.shape) if missing > 0 else result


def _full(shape: ShapeLike, fill_value: object, dtype: DTypeLike | None = None) -> Tracer:
    return dispatch(np.broadcast_to, _convert(np.array, fill_value, dtype), shape)


def _call_on_tracers(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> object:
    if function in _CONVERTERS:
        return _convert(function, *args, **options)
    if function is np.isscalar:
        return type(args[0]) is Tracer and not args[0].shape
    if function is np.full and holds_arrays([*args[1:2], options.get("fill_value")]):
        return _full(*args, **options)
    if function not in HANDLERS or function in _TAKE_SEQUENCES:
        return function(*args, **options)
    return dispatch(function, *[lift(x) if holds_arrays([x]) else x for x in args], **options)


@cache
def _numpy_function(function: Function, writes_arrays: bool) -> Function:
    allocates = writes_arrays and function in _ALLOCATORS

    @wraps(function)
    def substitute(*args: object, **options: object) -> object:
        session = current_session()
        if session is not None and holds_arrays((*args, *options.values())):
            result = _call_on_tracers(function, args, options)
        else:
            result = function(*args, **options)
        if session is None or type(result) is not np.ndarray:
            return result
        if any(result is x for x in args):  # as from np.asarray: writes must reach the original
            return result
        kinds = "bifc" if session.thorough else "fc" if allocates else ""
        if result.dtype.kind not in kinds:
            return result
        if function in _FILLS:  # one number, where a whole array would become a program's input
            result = np.broadcast_to(result.dtype.type(_FILLS[function]), result.shape)
        return as_writable(result)

    return substitute


def _when_traced(function: Function, traced: Function) -> Function:
    @wraps(function)
    def substitute(*args: object, **options: object) -> object:
        return (traced if holds_arrays(args) else function)(*args, **options)

    return substitute


@cache
def _when_followed(function: Function, key: Hashable) -> Function:
    """SciPy's own function, unless a trace follows an argument or it is on the GPU."""

    @wraps(function)
    def substitute(*args: object, **options: object) -> object:
        tracers = [lift(x) for x in args if holds_arrays([x])]
        if any(not x.is_constant or is_device_array(x.known()) for x in tracers):
            return dispatch(key, *args, **options)
        return function(*args, **options)

    return substitute


def _logarithm(x: Operand, base: Operand | None = None) -> Tracer:
    return tnp.log(x) if base is None else tnp.log(x) / tnp.log(base)


def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Tracer:
    gap = abs(a - b)
    bound = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (gap <= bound) & np.isfinite(gap)


_MATH: dict[str, Function] = {
    **{
        name: getattr(np, name)
        for name in "exp exp2 expm1 log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh asin "
        "acos atan atan2 asinh acosh atanh fabs fmod copysign degrees radians isnan isinf "
        "isfinite".split()
    },
    "log": _logarithm,
    "pow": np.float_power,
    "erf": lambda x: HANDLERS["scipy.special.erf"](x),
    "erfc": lambda x: HANDLERS["scipy.special.erfc"](x),
    "floor": lambda x: _to_int(np.floor(x)),
    "ceil": lambda x: _to_int(np.ceil(x)),
    "trunc": lambda x: _to_int(x),
    "hypot": lambda *sides: np.linalg.norm(lift(sides)),
    "dist": lambda p, q: np.linalg.norm(lift(p) - lift(q)),
    "isclose": _isclose,
}


def _on_complex(function: Function) -> Function:
    return lambda z, *others: function(z + 0j, *others)


def _fsum(terms: Any) -> object:
    terms = list(terms)
    return sum(terms) if holds_arrays(terms) else math.fsum(terms)


_SUBSTITUTES: dict[object, Function] = {
    math.fsum: _fsum,
    cmath.phase: _when_traced(cmath.phase, np.angle),
    **{getattr(math, name): _when_traced(getattr(math, name), f) for name, f in _MATH.items()},
    **{
        getattr(cmath, name): _when_traced(getattr(cmath, name), _on_complex(f))
        for name, f in _MATH.items()
        if hasattr(cmath, name) and not name.startswith("is")
    },
}


def substitute_for(value: object, writes_arrays: bool) -> object:
    """What adapted code sees in place of a library's module or function."""
    if type(value) is ModuleType:
        return _module(value, writes_arrays) if value.__name__ in _MODULES else value
    if type(value) in _NUMPY_FUNCTIONS:
        if value in _SUBSTITUTES:
            return _SUBSTITUTES[value]
        if (getattr(value, "__module__", None) or "") in _NUMPY_MODULES:
            return _numpy_function(value, writes_arrays)
    if callable(value) and str(getattr(value, "__module__", "")).startswith("scipy."):
        module = ".".join(value.__module__.split(".")[:2])
        key = _SCIPY.get(module, {}).get(getattr(value, "__name__", ""))
        if key in HANDLERS:
            return _when_followed(value, key)
    return value


@cache
def _module(module: ModuleType, writes_arrays: bool) -> ModuleType:
    view = ModuleType(module.__name__)

    def look_up(name: str) -> object:
        vars(view)[name] = found = substitute_for(getattr(module, name), writes_arrays)
        return found

    vars(view)["__getattr__"] = look_up
    return view


def _extreme(builtin: Function, beats: Function) -> Function:
    def substitute(*args: Any, **options: object) -> object:
        if len(args) == 1 and type(args[0]) is Tracer and args[0].ndim == 1 and not options:
            return getattr(args[0], builtin.__name__)()
        items = list(args[0]) if len(args) == 1 else args
        if "key" in options or Tracer not in map(type, items) or any(map(np.ndim, items)):
            return builtin(items, **options)
        return reduce(lambda best, x: dispatch(np.where, beats(x, best), x, best), items)

    return substitute


def _to_int(x: Tracer) -> Tracer | int:
    return int(x) if x.known() is not None else x.reshape(()).astype(int)


def _to_float(x: Tracer) -> Tracer | float:
    if x.is_constant:
        return float(x)
    return x.reshape(()) if x.dtype.kind == "f" else x.reshape(()).astype(float)


class _NumberType(type):
    """Stands for `float`, `int` or `complex`: as a conversion, a dtype and in `isinstance`."""

    builtin: type
    traced: Function

    def __call__(cls, *args: object, **options: object) -> object:
        return (cls.traced if Tracer in map(type, args) else cls.builtin)(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.builtin)

    def __getattr__(cls, name: str) -> object:
        return np.dtype(cls.builtin) if name == "dtype" else getattr(cls.builtin, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.builtin

    def __hash__(cls) -> int:
        return hash(cls.builtin)


def _number_type(builtin: type, traced: Function) -> type:
    return _NumberType(builtin.__name__, (), {"builtin": builtin, "traced": traced})


def _isinstance(x: object, kinds: type | tuple[type, ...]) -> bool:
    if type(x) is not Tracer or isinstance(x, kinds):
        return isinstance(x, kinds)
    if x.shape:
        return isinstance(np.empty(0), kinds)
    return isinstance(x.dtype.type(0), kinds) or isinstance(x.dtype.type(0).item(), kinds)


# Substituted only in functions that call them.
BUILTINS: dict[str, Function] = {
    "min": _extreme(builtins.min, lambda x, best: x < best),
    "max": _extreme(builtins.max, lambda x, best: x > best),
    "float": _number_type(float, _to_float),
    "int": _number_type(int, _to_int),
    "complex": _number_type(complex, lambda real, imag=0: real + 1j * imag),
    "isinstance": _isinstance,
}
