"""SciPy's functions and interpolants in adapted code."""

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

import numpy as np

from neuralode.errors import TraceError
from neuralode.tracing import trees
from neuralode.tracing.adapting.failures import remedy_for
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.stores import ClassStore, ObjectStore
from neuralode.tracing.devices import is_device_array, to_host
from neuralode.tracing.ir import Var
from neuralode.tracing.tracer import (
    HANDLERS,
    Tracer,
    dispatch,
    holds_arrays,
    lift,
)

# Those that mean the same as NumPy's, by module and name. Any other's handler goes by its own name.
_SAME: dict[str, dict[str, Hashable]] = {
    "scipy.fft": {name: getattr(np.fft, name) for name in np.fft.__all__},
    "scipy.linalg": {name: getattr(np.linalg, name) for name in ("solve", "inv", "det", "norm")},
    "scipy.special": {},
}
# Those that call back from compiled code, which prints what goes wrong there, or crashes.
_CALLING_BACK = {
    "scipy.optimize": {"fsolve", "root", "leastsq", "least_squares", "curve_fit"},
    "scipy.integrate": {"odeint"},
}
MODULES = {"scipy", *_SAME, *_CALLING_BACK}
_INTERPOLANTS = ("interp1d", "PPoly", "BSpline", "UnivariateSpline")


def _when_followed(key: Hashable, function: Any, args: Any, options: dict[str, Any]) -> object:
    """SciPy's own function, unless a trace follows an argument or it is on the GPU.

    An eager solve's state is a constant too, and must get the signs that its derivative will see.
    """
    tracers = [x for x in trees.leaves((args, options)) if holds_arrays([x])]
    is_own = isinstance(key, str) and key.startswith("scipy.linalg")
    if any(
        not x.is_constant or is_device_array(x.known()) or (is_own and not x.weak)
        for x in map(lift, tracers)
    ):
        return dispatch(key, *args, **options)
    return function(*args, **options)


def _unless_followed(name: str, function: Any, args: Any, options: dict[str, Any]) -> object:
    parts = [part for x in Reach(args, options).tracers for part in x._parts]
    if any(type(part) is Var and part.trace.active for part in parts):
        raise TraceError(f"{name} cannot be traced.", remedy_for(name))
    return function(*args, **options)


@cache
def traced_form(function: Any) -> Callable[[Any, Any, Any], object] | None:
    """What to do in place of a call of one of SciPy's functions, given it and the arguments."""
    module, name = ".".join(function.__module__.split(".")[:2]), function.__name__
    if name in _CALLING_BACK.get(module, ()):
        return partial(_unless_followed, f"{module}.{name}")
    key = _SAME.get(module, {}).get(name, f"{module}.{name}")
    return partial(_when_followed, key) if key in HANDLERS else None


def called_directly(function: Callable[..., object]) -> Callable[..., object]:
    """For `jit(scipy.linalg.expm)`, where no code of the user's has a name to substitute."""
    is_scipys = type(function) is FunctionType and str(function.__module__).startswith("scipy.")
    if not is_scipys or (traced := traced_form(function)) is None:
        return function
    return wraps(function)(lambda *args, **options: traced(function, args, options))


@cache
def _taking_tracers(kind: type) -> Callable[..., object]:
    original: Any = kind.__call__

    def call(self: object, x: object, *args: object, **options: object) -> object:
        if type(x) is Tracer or (isinstance(x, (list, tuple)) and holds_arrays(x)):
            at = lift(x)
            if not at.is_constant:
                return dispatch(f"scipy.interpolate.{kind.__name__}", self, at, *args, **options)
            return lift(original(self, to_host(at.known()), *args, **options))
        return original(self, x, *args, **options)

    return call


def interpolants() -> Iterator[tuple[ObjectStore, Hashable, object]]:
    """Substitutes for the `__call__` of their classes, which serve wherever an instance is made."""
    module = sys.modules.get("scipy.interpolate")
    for name in _INTERPOLANTS if module else ():
        if (kind := getattr(module, name, None)) is not None:
            yield ClassStore(kind), "__call__", _taking_tracers(kind)
