"""Where Python's own numbers differ from NumPy's: `True + True`, `1 / 0.0` and `2 ** -1`."""

from typing import Any

import numpy as np

from neuralode.tracing.adapting.failures import raise_where
from neuralode.tracing.ir import BOOL, INT64
from neuralode.tracing.tracer import HANDLERS, Tracer, implements, lift

_ARITHMETIC = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.power)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder, np.divmod)
LARGEST_EXACT_POWER = 3  # an integer's higher powers are floats, since they soon overflow


def _is_small_power(exponent: object) -> bool:
    return type(exponent) is int and 0 <= exponent <= LARGEST_EXACT_POWER


@implements("python")
def _operate(function: np.ufunc, *operands: Any) -> object:
    """An operator, where each operand is one of Python's numbers or stands for one."""
    x = [lift(operand) for operand in operands]
    if function in _ARITHMETIC or function in _DIVISIONS:
        x = [Tracer(y.astype(INT64).value, weak=True) if y.dtype == BOOL else y for y in x]
    if function in _DIVISIONS and not (x[1].is_constant and x[1].known()):
        raise_where(lambda: x[1] == 0, ZeroDivisionError, "division by zero")
    if function is np.power and x[0].dtype.kind == "i" and not _is_small_power(operands[1]):
        x[0] = x[0] * 1.0
    result = HANDLERS[function](*x)
    if function is np.power and result.dtype.kind == "f":
        raise_where(lambda: (x[0] == 0) & (x[1] < 0), ZeroDivisionError, "zero to a negative power")
        raise_where(lambda: np.isinf(result) & np.isfinite(x[0]), OverflowError, "result too large")
    return result.as_python() if type(result) is Tracer else result
