"""Operations defined in Python that bring their own derivative rules, such as a whole solve."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from neuralode.errors import EagerRequested
from neuralode.tracing.ir import Graph, Primitive, Type, Value, type_of
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import bind, current, stage_closed

Runner = Callable[[Graph, Sequence[Value]], list[Value]]


class Rule:
    """A function from real arrays to a list of real arrays, written over tracers and loops.

    It takes everything traced as an argument. A subclass defines `primal`, and may define:

    - `forward(active, *args) -> (results, residuals)` with `backward(active, residuals,
      cotangents)`, which gives a cotangent or `None` for each argument. `active` marks the
      arguments that need one; a cotangent is `None` where it is zero. Residuals may be anything,
      refs included. Without these two, reverse mode costs one tangent for each input element.
    - `tangent(args, tangents)`, which gives a tangent or `None` for each result. Without it,
      forward mode passes through `primal`.
    - `push(args, tangents) -> (results, tangents)` instead, on values, if that is made of
      operations which have a reverse mode in turn.
    - `dependence(sources, known)`, for the sparsity of a Jacobian (`autodiff/sparsity.py`). Without
      it, every result depends on all of every argument.
    """

    key: Hashable  # equal keys promise equal programs; its repr enters graph fingerprints
    name = "an operation with a rule of its own"  # as `find_nan` calls it
    may_jump = False  # whether a solve looks for switches inside `primal`
    eager = False  # whether the methods need values, and so cannot be staged
    runner: Runner | None = None  # runs the staged methods when there are values; None: eagerly
    bodies: Sequence[Graph] = ()  # the user's code in its loops, where a solve cannot hold switches
    iterates = False  # whether it may loop for long, so that no check of a graph should run it
    keeps_arrays = False  # whether its residuals are arrays, which any tape can follow
    forward: Any = None
    backward: Any = None
    tangent: Any = None
    push: Any = None
    dependence: Any = None

    def primal(self, *args: Any) -> Sequence[Any]:
        raise NotImplementedError

    def __call__(self, *args: Operand) -> list[Tracer]:
        values = [lift(arg, weak=False).value for arg in args]
        if (provenance := current().provenance) is None:
            return [Tracer(value) for value in bind(CUSTOM, *values, rule=self)]
        run = partial(bind, CUSTOM, *values, rule=self)
        return list(map(Tracer, provenance.applied(self, self.name, values, run)))

    def on_values(self, *values: Value) -> list[Value]:
        """`primal`, from values to values."""
        return [lift(x).value for x in self.primal(*map(Tracer, values))]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r})"


@lru_cache(maxsize=256)
def primal_graph(rule: Rule, types: tuple[Type, ...]) -> Graph:
    """The staged `primal` of a rule."""
    if rule.eager:
        raise EagerRequested("An operation that runs eagerly was met while compiling.")
    return stage_closed(rule.on_values, types)


def _evaluate(*values: Value, rule: Rule) -> list[Value]:
    if rule.runner is not None and not rule.eager and not current().staging:
        return rule.runner(primal_graph(rule, tuple(map(type_of, values))), values)
    with np.errstate(all="ignore"):
        return rule.on_values(*values)


CUSTOM = Primitive(
    "custom", lambda *types, rule: primal_graph(rule, types).output_types, _evaluate, multiple=True
)
