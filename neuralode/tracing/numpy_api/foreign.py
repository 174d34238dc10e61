"""Where tracers meet code that cannot trace: it may have constants, and is refused the rest."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from neuralode.errors import NeedsValues, TraceError
from neuralode.tracing import trees
from neuralode.tracing.devices import any_on_device, is_device_array, to_device
from neuralode.tracing.tracer import (
    HANDLERS,
    UNTRACEABLE_REMEDY,
    ArrayLike,
    Tracer,
    dispatch,
    implements,
    lift,
    unsupported,
)

Key: TypeAlias = str | Callable[..., object]  # a function, or the name of a handler or a method

# Their results are integers or booleans, so a tape can do without following them.
_WITHOUT_DERIVATIVE = {np.nonzero, np.flatnonzero, np.argwhere, np.isin, ".nonzero"}


class UnsupportedAttribute(TraceError, AttributeError):
    """An attribute of `ndarray` that tracers lack. `hasattr` sees it as missing."""


class StoredInConstant(TraceError):
    """A traced value was to be stored in an array of NumPy's own."""

    def __init__(self, *_: str) -> None:
        super().__init__(
            "A traced value cannot be stored in a plain NumPy array.",
            "Make that array with np.zeros_like(u) in the function, or write x = x + y for x += y.",
        )


def name_of(key: Key) -> str:
    """What a user calls a function, a ufunc or a method."""
    if isinstance(key, str):
        return "ndarray" + key if key.startswith(".") else key
    if isinstance(owner := getattr(key, "__self__", None), np.ufunc):
        return f"{name_of(owner)}.{key.__name__}"
    if isinstance(key, np.ufunc):
        return f"numpy.{key.__name__}" if hasattr(np, key.__name__) else key.__name__
    return f"{key.__module__}.{key.__name__}"


def _described(key: Key, options: Mapping[str, object]) -> str:
    if key not in HANDLERS:
        return name_of(key)
    known = inspect.signature(HANDLERS[key]).parameters
    refused = [f"{name}=" for name in options if name not in known]
    return f"{name_of(key)} with {', '.join(refused) or 'these arguments'}"


def _read_only(x: object) -> object:
    """Contents for foreign code, which fails rather than write to them unnoticed."""
    if type(x) is not Tracer:
        return x
    contents = x.known()
    if isinstance(contents, np.ndarray):
        contents = contents.view()
        contents.flags.writeable = False
    return contents.copy() if is_device_array(contents) else contents


@implements("foreign")
def on_constants(
    key: Key, args: Sequence[object], options: Mapping[str, object], what: str = ""
) -> Any:
    """Leave to NumPy what has no handler, provided that no trace follows the arguments."""
    leaves, structure = trees.flatten((tuple(args), options))
    tracers = [x for x in leaves if type(x) is Tracer]
    if key in _WITHOUT_DERIVATIVE:
        for x in tracers:
            require_values(x, name_of(key))
    elif not all(x.is_constant for x in tracers):
        unsupported(what or _described(key, options))
    leaves = [_read_only(x) for x in leaves]
    if any_on_device(leaves):
        leaves = [to_device(x) if isinstance(x, np.ndarray) else x for x in leaves]
    args, options = trees.unflatten(structure, leaves)
    function = partial(_call_by_name, key) if isinstance(key, str) else key
    return trees.map_leaves(
        partial(_as_tracer, weak=all(x.weak for x in tracers)), function(*args, **options)
    )


def _call_by_name(key: str, x: object, *args: object, **options: object) -> object:
    module, _, name = key.rpartition(".")
    function = partial(getattr(sys.modules[module], name), x) if module else getattr(x, name)
    return function(*args, **options)


def _as_tracer(x: object, weak: bool) -> object:
    is_array = is_device_array(x) or (type(x) is np.ndarray and x.dtype.kind in "bifc")
    return lift(x, weak) if is_array else x


@implements("known")
def require_values(x: Tracer, what: str) -> np.ndarray:
    """The contents of `x`, for an operation whose result has no fixed shape without them."""
    if (contents := x.known()) is None:
        raise NeedsValues(
            f"{what} needs the values of a traced array.",
            "Keep shapes fixed with np.where(condition, x, y).",
        )
    return contents


@implements("attribute")
def _attribute(x: Tracer, name: str) -> object:
    if hasattr(np.ndarray, name):
        if callable(getattr(np.ndarray, name)):
            return partial(dispatch, "." + name, x)
        if x.is_constant:
            return getattr(_read_only(x), name)
        raise UnsupportedAttribute(f"ndarray.{name} cannot be traced.", UNTRACEABLE_REMEDY)
    # On an array of objects, a ufunc calls the method of its own name on each.
    if not x.shape and isinstance(ufunc := vars(np).get(name), np.ufunc):
        return partial(ufunc, x)
    raise AttributeError(f"An array has no attribute {name!r}.")


def _asked_by_sparse_product() -> bool:
    frame = sys._getframe(3)  # the caller of np.asanyarray
    in_sparse = frame.f_globals.get("__name__", "").startswith("scipy.sparse")
    return in_sparse and frame.f_code.co_name.endswith("mul_dispatch")


@implements("array")
def _to_numpy(x: Tracer, dtype: DTypeLike) -> np.ndarray:
    """The contents of a constant, else an array of objects that holds the traced elements."""
    if _asked_by_sparse_product():
        # SciPy defers to our `__rmatmul__` only for what converts to one opaque object.
        return np.empty((), object)
    if x.is_constant and not is_device_array(contents := x.known()):
        return np.array(contents, dtype)
    if dtype is not None and np.dtype(dtype) != object:
        unsupported("Conversion to a plain NumPy array")
    elements = np.empty(x.size, object)
    for k, element in enumerate(x.reshape(-1)):
        elements[k] = element
    return elements.reshape(x.shape)


@implements("out")
def store_result(out: Tracer | np.ndarray, result: ArrayLike) -> Tracer | np.ndarray:
    """What `out=` and the in-place operators do."""
    result = lift(result)
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"A result of {result.dtype} cannot be stored in an array of {out.dtype}.")
    if type(out) is Tracer or out.dtype == object:
        out[...] = result
    elif result.is_constant and is_device_array(out) == is_device_array(result.known()):
        out[...] = result.known()
    else:
        raise StoredInConstant
    return out
