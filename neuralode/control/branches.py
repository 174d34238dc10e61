"""`cond`, which unlike a Python `if` in traced code skips the work of the branch not taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

from neuralode.control import bodies
from neuralode.problems.failures import is_inside_a_solve
from neuralode.tracing import tnp
from neuralode.tracing.branching import Traced
from neuralode.tracing.ir import BOOL, Value
from neuralode.tracing.packing import is_numeric, pack, unpack
from neuralode.tracing.primitives.control import COND
from neuralode.tracing.primitives.elementwise import CHECKED
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind, interpret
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

    Both return trees of the same structure and shapes. The one that is not chosen may be
    undefined there: it spoils no value or derivative, and its solves and loops do not run.
    """
    bodies.require_function("cond's if_true", if_true)
    bodies.require_function("cond's if_false", if_false)
    flag = as_flag(pred, "cond's pred")

    def trace(branch: Callable[..., Tree]) -> Traced:
        return bodies.trace_body(
            lambda: bodies.adapted(branch)(*bodies.copies(operands)), (), branch
        )

    def run() -> Tree:
        if flag.known() is not None:
            return bodies.UNTRACED
        branches = trace(if_true), trace(if_false)
        widened = partial(bodies.widened, what="The result of cond", remedy=_ALIKE)
        yes, no = (bodies.as_tracers(bodies.blank_result(x)) for x in branches)
        like = widened(yes, no)[0]
        then, otherwise = (bodies.with_result(x, lambda r: widened(like, r)[1]) for x in branches)
        return unpack(pack(like)[1], _chosen(flag, then, otherwise))

    def call() -> Tree:
        return bodies.adapted(if_true if flag else if_false)(*bodies.copies(operands))

    return bodies.traced_or_called((pred, operands), run, call)


def _chosen(flag: Tracer, then: Traced, otherwise: Traced) -> list[Value]:
    ops = [*then.graph.ops, *otherwise.graph.ops]
    if is_inside_a_solve() and not any(
        op.primitive.multiple or op.primitive is CHECKED for op in ops
    ):
        # As for a Python `if`, so that the solve can hold the switches in the branches too.
        both = [map(Tracer, interpret(x.graph, x.captured)) for x in (then, otherwise)]
        return [tnp.where(flag, yes, no).value for yes, no in zip(*both)]
    args = flag.value, *then.captured, *otherwise.captured
    return bind(COND, *args, then=then.graph, otherwise=otherwise.graph)
