"""Elementwise functions."""

from functools import partial
from typing import Any

import numpy as np

from neuralode.tracing import arrays
from neuralode.tracing.elementwise import SELECT
from neuralode.tracing.ir import BOOL, Primitive
from neuralode.tracing.tracer import HANDLERS, Tracer, apply, implements, lift, promote, unsupported
from neuralode.tracing.traces import bind

for _name in "add subtract multiply negative absolute sign maximum minimum fmod".split():
    HANDLERS[getattr(np, _name)] = partial(apply, _name)
for _name in "less less_equal equal not_equal".split():
    HANDLERS[getattr(np, _name)] = partial(apply, _name)
for _name, _primitive in list(Primitive.registry.items()):
    if _primitive.elementwise and isinstance(getattr(np, _name, None), np.ufunc):
        HANDLERS.setdefault(getattr(np, _name), partial(apply, _name, inexact=True))

HANDLERS[np.greater] = lambda x, y: apply("less", y, x)
HANDLERS[np.greater_equal] = lambda x, y: apply("less_equal", y, x)
HANDLERS[np.square] = lambda x: x * x
HANDLERS[np.isnan] = lambda x: x != x
HANDLERS[np.isfinite] = lambda x: abs(x) < np.inf
HANDLERS[np.floor_divide] = partial(apply, "floor_divide")
HANDLERS[np.remainder] = lambda x, y: x - y * (x // y)
HANDLERS[np.clip] = lambda x, low, high: apply("minimum", apply("maximum", x, low), high)


def _logical(name: str, *operands: Any) -> Tracer:
    return apply(name, *[lift(x).astype(bool) for x in operands])


for _bitwise, _name in [
    (np.bitwise_and, "logical_and"),
    (np.bitwise_or, "logical_or"),
    (np.invert, "logical_not"),
]:
    HANDLERS[_bitwise] = HANDLERS[getattr(np, _name)] = partial(_logical, _name)


@implements(np.power)
def _power(x: Any, exponent: Any) -> Tracer:
    if isinstance(exponent, (int, float)) and exponent in (1, 2, 3, 4):
        return x * 1 if exponent == 1 else x * x if exponent == 2 else x * _power(x, exponent - 1)
    return apply("power", x, exponent, inexact=True)


@implements(np.where)
def _where(condition: Any, chosen: Any, other: Any) -> Tracer:
    flag = arrays.cast(lift(condition).value, BOOL)
    x, y = promote(chosen, other)
    return Tracer(bind(SELECT, flag, x.value, y.value), weak=x.weak)


@implements(".astype")
def _astype(x: Tracer, dtype: Any) -> Tracer:
    return Tracer(arrays.cast(x.value, np.dtype(dtype)))


@implements("ufunc")
def _ufunc(ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
    unsupported(f"{ufunc.__name__}.{method}")
