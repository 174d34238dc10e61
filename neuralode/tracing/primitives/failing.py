"""How an operation fails, such as a root that is not found: it raises, or in a solve gives NaN.

A trial step may visit states that the solution never does. So inside a solve's functions a failure
only makes its result NaN, which rejects the step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuralode.errors import EagerRequested, user_line
from neuralode.tracing import tnp
from neuralode.tracing.adapting.failures import is_awaited_outside, raise_where
from neuralode.tracing.branching import path_condition
from neuralode.tracing.ir import Graph
from neuralode.tracing.primitives.control import REPORT, report
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import Trace, current, innermost_stage


@dataclass(frozen=True)
class Failure:
    """Raises, unless a solve absorbs it. It can stand in a graph."""

    kind: type[Exception]
    text: str  # the cause and the remedy, and then the user's line
    ends_loops: bool = False  # see reports.py

    def __call__(self) -> None:
        if (absorber := _absorber.get()) is None:
            raise self.kind(self.text)
        absorber.met.append(self)


class _Absorber(NamedTuple):
    stage: Trace | None  # on which the solve's function is traced, if it is
    met: list[Failure]


_absorber = ContextVar[_Absorber | None]("absorber", default=None)


@contextmanager
def absorbing_failures() -> Iterator[list[Failure]]:
    """Around a call of one of a solve's functions: the failures that it meets on values."""
    token = _absorber.set(absorber := _Absorber(innermost_stage(), []))
    try:
        yield absorber.met
    finally:
        _absorber.reset(token)


def fail_where(failed: Operand, result: Tracer, kind: type[Exception], text: str) -> Tracer:
    """`result`, with NaN where it `failed`. Outside a solve that raises `kind(text)` instead.

    Compiled code raises when it returns. `failed` broadcasts against `result`, and must come from a
    `Rule` or from values behind `stop_gradient`, or a solve would take it for a switch. Call this
    outside any `Rule`, whose graph a solve does not open.
    """
    failed, absorber = lift(failed), _absorber.get()
    failure = Failure(kind, "\n  ".join(filter(None, (text, user_line()))), absorber is None)
    raise_where(lambda: tnp.any(failed), kind, failure.text)
    if absorber is None and current().staging and is_awaited_outside(kind):
        raise EagerRequested(
            f"An `except` waits for a {kind.__name__} from inside a loop, a map or a derivative, "
            "which compiled code raises too late.",
            "Move the `try` into the function that can fail.",
        )
    # A solve cannot take a report out of a loop or a branch in f. The NaN still rejects the step.
    if absorber is None or absorber.stage in (None, innermost_stage()):
        report(tnp.any(failed) & path_condition(), failure)
    return tnp.where(failed, np.nan, result)


def without_failures(graph: Graph) -> tuple[Graph, tuple[Failure, ...]]:
    """`graph` with a last output for each failure, which says whether it happened, and those."""
    found = {
        op: handler
        for op in graph.ops
        if op.primitive is REPORT and isinstance(handler := op.params["handler"], Failure)
    }
    if not found:
        return graph, ()
    ops, flags = [op for op in graph.ops if op not in found], [op.args[0] for op in found]
    return Graph(graph.inputs, ops, graph.outputs + flags), tuple(found.values())
