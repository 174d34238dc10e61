"""`cond`, which unlike a Python `if` in traced code computes only the branch that is taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

from neuralode.control import bodies
from neuralode.tracing.adapting import adapt
from neuralode.tracing.adapting.rehearsal import solved
from neuralode.tracing.branching import Traced
from neuralode.tracing.ir import BOOL
from neuralode.tracing.packing import is_numeric, pack, unpack
from neuralode.tracing.primitives.control import COND
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind
from neuralode.tracing.trees import Tree

_ALIKE = "Both branches must return the same structure and shapes."


def as_flag(given: object, name: str) -> Tracer:
    """One boolean."""
    if not is_numeric(given):
        raise TypeError(f"{name} must be true or false, but is a {type(given).__name__}.")
    flag = lift(given)
    if flag.size != 1:
        raise ValueError(
            f"{name} must be one boolean, but has shape {flag.shape}. Use np.any or np.all, or "
            "np.where to choose elementwise."
        )
    return Tracer((flag if flag.dtype == BOOL else flag != 0).reshape(()).value)


def cond(
    pred: object, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Tree
) -> Any:
    """`if_true(*operands)` if `pred` holds, and else `if_false(*operands)`.

    Both return trees of the same structure and shapes. Only the one that is chosen is computed and
    differentiated, so the other may be costly or undefined there.
    """
    bodies.require_function("cond's if_true", if_true)
    bodies.require_function("cond's if_false", if_false)
    flag = as_flag(pred, "cond's pred")

    def trace(branch: Callable[..., Tree]) -> Traced:
        return bodies.trace_body(lambda: adapt(branch)(*bodies.copies(operands)), (), branch)

    def run() -> Tree:
        if flag.known() is not None:
            return adapt(if_true if flag else if_false)(*bodies.copies(operands))
        branches = trace(if_true), trace(if_false)
        widened = partial(bodies.widened, what="The result of cond", remedy=_ALIKE)
        yes, no = (bodies.as_tracers(bodies.blank_result(x)) for x in branches)
        like = widened(yes, no)[0]
        then, otherwise = (bodies.with_result(x, lambda r: widened(like, r)[1]) for x in branches)
        args = flag.value, *then.captured, *otherwise.captured
        return unpack(pack(like)[1], bind(COND, *args, then=then.graph, otherwise=otherwise.graph))

    return solved((pred, operands), run)
