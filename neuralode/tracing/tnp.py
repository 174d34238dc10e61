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


arcsin = cast(_Unary, np.arcsin)
arcsinh = cast(_Unary, np.arcsinh)
arctanh = cast(_Unary, np.arctanh)
cos = cast(_Unary, np.cos)
cosh = cast(_Unary, np.cosh)
exp = cast(_Unary, np.exp)
expm1 = cast(_Unary, np.expm1)
floor = cast(_Unary, np.floor)
isfinite = cast(_Unary, np.isfinite)
isinf = cast(_Unary, np.isinf)
log = cast(_Unary, np.log)
log1p = cast(_Unary, np.log1p)
ones_like = cast(_Unary, np.ones_like)
rint = cast(_Unary, np.rint)
sign = cast(_Unary, np.sign)
sin = cast(_Unary, np.sin)
sinh = cast(_Unary, np.sinh)
sqrt = cast(_Unary, np.sqrt)
tan = cast(_Unary, np.tan)
tanh = cast(_Unary, np.tanh)
zeros_like = cast(_Unary, np.zeros_like)
arctan2 = cast(_Binary, np.arctan2)
fmod = cast(_Binary, np.fmod)
copysign = cast(_Binary, np.copysign)
maximum = cast(_Binary, np.maximum)
minimum = cast(_Binary, np.minimum)
all = cast(_Reduction, np.all)
any = cast(_Reduction, np.any)
max = cast(_Reduction, np.max)
mean = cast(_Reduction, np.mean)
min = cast(_Reduction, np.min)
sum = cast(_Reduction, np.sum)
broadcast_to = cast(Callable[[Operand, Sequence[int]], Tracer], np.broadcast_to)
concatenate = cast(_Joining, np.concatenate)
stack = cast(_Joining, np.stack)
where = cast(Callable[[Operand, Operand, Operand], Tracer], np.where)
