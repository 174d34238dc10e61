"""Functions that may be wrong by a few units in the last place, which step control can afford.

A GPU has one instruction for each in single precision. Elsewhere they are the exact ones.
"""

from collections.abc import Callable
from functools import partial

from neuralode.tracing.ir import Primitive
from neuralode.tracing.numpy_api.arithmetic import apply
from neuralode.tracing.primitives.elementwise import PARTIALS, define
from neuralode.tracing.tracer import Tracer


def _rough(name: str) -> Callable[..., Tracer]:
    exact = Primitive.registry[name].evaluate
    define(f"rough_{name}", *PARTIALS[name], host=exact, device=lambda xp, *args: exact(*args))
    return partial(apply, f"rough_{name}")


divide, exp, log = map(_rough, ("divide", "exp", "log"))
