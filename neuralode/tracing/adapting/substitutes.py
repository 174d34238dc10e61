"""Versions of NumPy's functions, `math` and some builtins that accept and make tracers."""

import builtins
import cmath
import importlib
import math
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from types import BuiltinFunctionType, GenericAlias, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing import tnp
from neuralode.tracing.adapting import draws, scipy_calls
from neuralode.tracing.adapting.failures import raise_where
from neuralode.tracing.adapting.hidden_state import LRU_CACHE, Memoised, Proxy, Taken, replays
from neuralode.tracing.adapting.reach import GENERATORS, Place
from neuralode.tracing.adapting.sessions import Level, Session, as_writable, current_session
from neuralode.tracing.adapting.stores import Bindings, ObjectStore, replaced
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.numpy_api.arithmetic import is_python_type
from neuralode.tracing.numpy_api.shapes import ShapeLike, broadcast_to
from neuralode.tracing.series import TracedSeries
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
_MODULES = {*_NUMPY_MODULES, *scipy_calls.MODULES, "math", "cmath", "random", "numpy.random"}
_MAY_BE_SUBSTITUTED = {*_NUMPY_FUNCTIONS, MethodType}


class _Replacement:
    """A library's function, which is `traced` during a session, and otherwise the original."""

    def __init__(self, original: Function, traced: Callable[[Any, Any, Any], object]) -> None:
        self.__wrapped__, self._traced = original, traced

    def __call__(self, *args: object, **options: object) -> object:
        if current_session() is None:
            return self.__wrapped__(*args, **options)
        return self._traced(self.__wrapped__, args, options)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == original_of(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return original_of, (self.__wrapped__,)


class _Drawing(Proxy):
    """A generator of random numbers, whose draws are recorded."""

    def __getattr__(self, name: str) -> object:
        found = getattr(self.__wrapped__, name)
        return _Replacement(found, draws.drawn) if _is_draw(found) else found


def _is_draw(function: Any) -> bool:
    is_method = type(getattr(function, "__self__", None)) in GENERATORS
    return is_method and "state" not in function.__name__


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
    return broadcast_to(_convert(np.array, fill_value, dtype), shape)


def _call_on_tracers(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> object:
    if function in _CONVERTERS:
        return _convert(function, *args, **options)
    if function is np.piecewise:  # NumPy dispatches on its first argument's items
        return dispatch(function, lift(args[0]), *args[1:], **options)
    if function is np.isscalar:
        return type(args[0]) is Tracer and not args[0].shape
    if function is np.full and holds_arrays([*args[1:2], options.get("fill_value")]):
        return _full(*args, **options)
    if function not in HANDLERS or function in _TAKE_SEQUENCES or TracedSeries in map(type, args):
        return function(*args, **options)
    return dispatch(function, *[lift(x) if holds_arrays([x]) else x for x in args], **options)


def _call_numpy(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> object:
    if holds_arrays((*args, *options.values())):
        result = _call_on_tracers(function, args, options)
    else:
        result = function(*args, **options)
    session = current_session()
    if session is None or session.level < Level.WRITING or type(result) is not np.ndarray:
        return result
    if any(result is x for x in args):  # as from np.asarray: writes must reach the original
        return result
    kinds = "bifc" if session.level is Level.THOROUGH else "fc" if function in _ALLOCATORS else ""
    if result.dtype.kind not in kinds:
        return result
    if function in _FILLS:  # one number, where a whole array would become a program's input
        result = np.broadcast_to(result.dtype.type(_FILLS[function]), result.shape)
    session.allocated.append(as_writable(result))
    return session.allocated[-1]


def _call_math(traced: Function, function: Any, args: Any, options: dict[str, Any]) -> object:
    if not holds_arrays(args):
        return function(*args, **options)
    result: Any = traced(*args, **options)
    name = function.__name__ if function.__module__ == "math" else ""

    def has_failed(test: np.ufunc) -> Tracer:
        return reduce(np.logical_and, map(np.isfinite, args), test(result)).all()

    if name in _OVERFLOWING:
        raise_where(partial(has_failed, np.isinf), OverflowError, "math range error")
    if name in _PARTIAL:
        test = np.isnan if name == "pow" else lambda x: ~np.isfinite(x)
        raise_where(partial(has_failed, test), ValueError, "math domain error")  # type: ignore[arg-type]
    return result.as_python() if type(result) is Tracer else result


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
    "lgamma": lambda x: HANDLERS["scipy.special.gammaln"](x),
    "floor": lambda x: _to_int(np.floor(x)),
    "ceil": lambda x: _to_int(np.ceil(x)),
    "trunc": lambda x: _to_int(x),
    "hypot": lambda *sides: np.linalg.norm(lift(sides)),
    "dist": lambda p, q: np.linalg.norm(lift(p) - lift(q)),
    "isclose": _isclose,
}
_OVERFLOWING = "exp exp2 expm1 sinh cosh pow".split()
_PARTIAL = "log log1p log2 log10 sqrt asin acos acosh atanh fmod pow lgamma".split()


def _on_complex(function: Function) -> Function:
    return lambda z, *others: function(z + 0j, *others)


def _fsum(function: Function, args: tuple[Any, ...], options: object) -> object:
    terms: list[Any] = list(*args)
    return sum(terms) if holds_arrays(terms) else function(terms)


_TRACED: dict[object, Callable[[Any, Any, Any], object]] = {
    math.fsum: _fsum,
    cmath.phase: partial(_call_math, np.angle),
    **{getattr(math, name): partial(_call_math, f) for name, f in _MATH.items()},
    **{
        getattr(cmath, name): partial(_call_math, _on_complex(f))
        for name, f in _MATH.items()
        if hasattr(cmath, name) and not name.startswith("is")
    },
}


def _draw_globally(
    method: Function, args: tuple[object, ...], options: dict[str, object]
) -> object:
    session = current_session()
    if session is not None and session.reach.may_reseed:
        return method(*args, **options)
    return draws.drawn(method, args, options)


_substitute = cache(_Replacement)


def _library_substitute(value: Any) -> object:
    """What adapted code sees in place of a library's module or function."""
    if type(value) is ModuleType:
        return _module(value) if value.__name__ in _MODULES else value
    is_multimethod = type(value).__module__ == "uarray"  # as scipy.fft's functions are
    if type(value) not in _NUMPY_FUNCTIONS and not is_multimethod:
        return value
    module = getattr(value, "__module__", None) or ""
    if module in _NUMPY_MODULES:
        return _substitute(value, _call_numpy)
    if module in ("math", "cmath") and value in _TRACED:
        return _substitute(value, _TRACED[value])
    if module.startswith("scipy.") and (traced := scipy_calls.traced_form(value)):
        return _substitute(value, traced)
    return value


class _Module(ModuleType):
    """A library's module, with substitutes for its functions."""

    __wrapped__: ModuleType

    def __getattr__(self, name: str) -> object:
        found = getattr(self.__wrapped__, name)
        if _is_draw(found):
            return _substitute(found, _draw_globally)
        if (substitute := _library_substitute(found)) is not found or type(found) is np.ufunc:
            vars(self)[name] = substitute
        return substitute

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self.__name__,)


@cache
def _module(module: ModuleType) -> ModuleType:
    view = _Module(module.__name__)
    view.__wrapped__ = module
    return view


def _extreme(builtin: Function, beats: Function) -> Function:
    def substitute(*args: Any, **options: object) -> object:
        if len(args) == 1 and type(args[0]) is Tracer and args[0].ndim == 1 and not options:
            return getattr(args[0], builtin.__name__)()
        items = list(args[0]) if len(args) == 1 else args
        if "key" in options or Tracer not in map(type, items) or any(map(np.ndim, items)):
            return builtin(items, **options)
        found = reduce(lambda best, x: dispatch(np.where, beats(x, best), x, best), items)
        is_python = all(getattr(x, "is_python", type(x) in (float, int)) for x in items)
        return found.as_python() if is_python else found

    return substitute


def _to_int(x: Tracer) -> Tracer | int:
    return int(x) if x.known() is not None else x.reshape(()).astype(int).as_python()


def _to_float(x: Tracer) -> Tracer | float:
    if x.is_constant:
        return float(x)
    return (x if x.dtype.kind == "f" else x.astype(float)).reshape(()).as_python()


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


class _TypeOf(_NumberType):
    """Stands for `type`."""

    def __call__(cls, *args: object, **options: object) -> object:
        return cls.traced(*args, **options)

    def __getitem__(cls, item: object) -> object:
        return GenericAlias(type, item)


def _number_type(builtin: type, traced: Function, kind: type = _NumberType, name: str = "") -> type:
    names = {"builtin": builtin, "traced": traced, "__qualname__": name or "_" + builtin.__name__}
    return kind(builtin.__name__, (), names)  # pickled under that name


_float, _int = _number_type(float, _to_float), _number_type(int, _to_int)
_complex = _number_type(complex, lambda real, imag=0: real + 1j * imag)


def _like(x: object) -> object:
    """Something of the type that plain code would have in place of `x`."""
    if type(x) is not Tracer:
        return x
    like = np.empty(x.shape and 0, x.dtype)[()]
    return like.item() if x.is_python else like


def _type_among(names: Callable[[], dict[str, Any]], *args: Any, **options: Any) -> type:
    """`type`, answering with the substitutes in `names`, so that `type(0.5) is float` holds."""
    kind = type(*map(_like, args), **options)
    return next((x for x in names().values() if x == kind), kind)


_type = _number_type(type, partial(_type_among, lambda: _NUMBER_TYPES), _TypeOf)
_lone_type = _number_type(type, partial(_type_among, lambda: _BUILTINS), _TypeOf, "_lone_type")


def _isinstance(x: object, kinds: type | tuple[type, ...]) -> bool:
    if type(x) is TracedSeries:
        return isinstance(x.places(), kinds)
    if type(x) is not Tracer or isinstance(x, kinds):
        return isinstance(x, kinds)
    if x.shape:
        return isinstance(np.empty(0), kinds)
    return isinstance(x.dtype.type(0), kinds) or isinstance(x.dtype.type(0).item(), kinds)


def _builtin(original: Function, traced: Function) -> object:
    return _Replacement(original, lambda _, args, options: traced(*args, **options))


_BUILTINS: dict[str, object] = {
    "min": _builtin(min, _extreme(min, lambda x, best: x < best)),
    "max": _builtin(max, _extreme(max, lambda x, best: x > best)),
    "isinstance": _builtin(isinstance, _isinstance),
    "hasattr": _builtin(hasattr, lambda x, name: hasattr(_like(x), name)),
    "type": _lone_type,
}
_NUMBER_TYPES: dict[str, object] = {x.__name__: x for x in (_float, _int, _complex, _type)}


def _import(original: Function, args: tuple[Any, ...], options: dict[str, Any]) -> object:
    module, session = original(*args, **options), current_session()
    # At the top of a module, and from C, the two namespaces are one. Those imports last.
    is_local = len(args) > 2 and args[1] is not args[2]
    if is_local and session is not None and id(args[1]) in session.reach.globals:
        return _library_substitute(module)
    return module


def original_of(value: Any) -> object:
    """What a substitute stands for, and any other value itself."""
    if issubclass(type(value), (_Replacement, _Module, Proxy)):
        return value.__wrapped__
    return value.builtin if type(value) in (_NumberType, _TypeOf) else value


def _for_libraries(value: Any) -> object:
    if type(value) is BuiltinFunctionType and value.__self__ is builtins:
        return _BUILTINS.get(value.__name__, value)
    return _library_substitute(value)


def _for_builtins(session: Session) -> Iterator[Place]:
    reach = session.reach
    substitutes = _BUILTINS | _NUMBER_TYPES if session.level >= Level.WRITING else _BUILTINS
    for store in reach.globals.values():
        for name in substitutes.keys() & (store.names or ()):
            if name not in reach.contents[store]:
                yield Place(store, name, substitutes[name])
    if not reach.names.isdisjoint(_MODULES):
        store = ObjectStore(vars(builtins))
        yield Place(store, "__import__", _substitute(original_of(store.get("__import__")), _import))


def substitute(session: Session, taken: Taken) -> None:
    """Give the session a substitute for each place where the code is to see something else.

    `taken` has the items that earlier attempts at this call took from iterators.
    """
    reach, generators = session.reach, dict[int, object]()
    # A generator that an enclosing function made is the same at each of that one's calls.
    is_outermost = session.outer is None or not session.outer.trace.staging
    records = is_outermost and draws.recorder() is not None and not reach.may_reseed
    replaying = replays(reach, taken)

    def for_data(value: Any) -> object:
        if type(value) is np.ndarray or is_device_array(value):
            return session.stand_in(value)
        if records and type(value) in GENERATORS:
            return generators.setdefault(id(value), _Drawing(value))
        if records and type(value) in _MAY_BE_SUBSTITUTED and _is_draw(value):
            return _Replacement(value, draws.drawn)
        if type(value) is LRU_CACHE and session.level >= Level.WRITING:
            return Memoised(value)
        return replaying.get(id(value), value)

    data, libraries = [], []
    for store, key, value in reach.places:
        if type(value) in (Tracer, dict, list):
            continue
        if (found := replaced(value, for_data)) is not value:
            data.append((store, key, found))
        if (further := replaced(found, _for_libraries)) is not found:
            libraries.append((store, key, further))
    session.data = Bindings([*data, *scipy_calls.interpolants()])
    if session.level is not Level.BARE:
        session.libraries = Bindings([*libraries, *_for_builtins(session)])
