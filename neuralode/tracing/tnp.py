"""NumPy's own functions, typed for tracers: NumPy's annotations would promise an `ndarray`.

At least one operand must be a tracer, or the result is NumPy's after all.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import numpy as np

from neuralode.tracing.tracer import Axis, Operand, Tracer

_Unary = Callable[[Operand], Tracer]
_Binary = Callable[[Operand, Operand], Tracer]


class _Reduction(Protocol):
    def __call__(self, x: Operand, /, axis: Axis = None, *, keepdims: bool = False) -> Tracer: ...


class _Joining(Protocol):
    def __call__(self, arrays: Sequence[Operand], /, axis: int = 0) -> Tracer: ...


exp = cast(_Unary, np.exp)
floor = cast(_Unary, np.floor)
isfinite = cast(_Unary, np.isfinite)
log = cast(_Unary, np.log)
rint = cast(_Unary, np.rint)
sign = cast(_Unary, np.sign)
sqrt = cast(_Unary, np.sqrt)
zeros_like = cast(_Unary, np.zeros_like)
copysign = cast(_Binary, np.copysign)
maximum = cast(_Binary, np.maximum)
minimum = cast(_Binary, np.minimum)
all = cast(_Reduction, np.all)
any = cast(_Reduction, np.any)
max = cast(_Reduction, np.max)
mean = cast(_Reduction, np.mean)
min = cast(_Reduction, np.min)
sum = cast(_Reduction, np.sum)
concatenate = cast(_Joining, np.concatenate)
stack = cast(_Joining, np.stack)
where = cast(Callable[[Operand, Operand, Operand], Tracer], np.where)
