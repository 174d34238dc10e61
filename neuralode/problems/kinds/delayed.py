"""The lags and the history of a delay equation, and the `past` that its f is given."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.problems.definitions import DDEProblem
from neuralode.problems.times import InvalidValue, require
from neuralode.problems.tree_states import StateTree, shown
from neuralode.problems.values import (
    Settled,
    as_parameters,
    as_times,
    from_real,
    settled,
)
from neuralode.tracing import tnp, trees
from neuralode.tracing.adapting.functions import adapt
from neuralode.tracing.devices import to_host
from neuralode.tracing.tracer import Tracer, lift


def first_state(problem: DDEProblem) -> trees.Tree:
    if not callable(problem.history):
        return problem.history
    t0 = Tracer(as_times(problem.tspan[0], "tspan").value, weak=True)
    state = adapt(problem.history)(_given(as_parameters(problem.p, None)), _given(t0))
    if state is None:
        raise TypeError("history returned None. Return the state at the time t.")
    return state


def _given(tree: trees.Tree) -> trees.Tree:
    """With plain arrays for the tracers that nothing follows, as code that is not traced needs."""
    leaves = [x for x in trees.leaves(tree) if type(x) is Tracer]
    if not all(x.is_constant and isinstance(x.known(), (np.ndarray, np.generic)) for x in leaves):
        return tree

    def plain(x: Tracer) -> object:
        return x.known().item() if x.weak and not x.shape else np.array(to_host(x.known()))[()]

    return trees.map_leaves(lambda x: plain(x) if type(x) is Tracer else x, tree)


def _lags(problem: DDEProblem, p: trees.Tree) -> Tracer:
    lags = as_times(adapt(problem.lags)(p) if callable(problem.lags) else problem.lags, "lags")
    if lags.ndim > 1 or not lags.size:
        raise ValueError(f"lags must be a list of one or more times, but has shape {lags.shape}.")
    return lags.reshape(-1)


class Delayed(NamedTuple):
    """What a `DDEProblem` adds to an initial value problem."""

    problem: DDEProblem
    lags: Tracer
    t0: Settled
    is_complex: bool
    tree: StateTree | None

    @staticmethod
    def of(
        problem: DDEProblem, p: trees.Tree, t0: Settled, u0: Tracer, tree: StateTree | None
    ) -> "Delayed":
        lags = _lags(problem, _given(p))
        values = settled(lags, moving=True)
        fine = (values >= 0) & (values < np.inf)
        text = "A lag must be finite and not negative, but is {}. In a fit, keep it Positive()."
        require(np.all(fine), InvalidValue(text), np.max(np.where(fine, -np.inf, values)))
        return Delayed(problem, lags, t0, u0.is_complex, tree)

    def past(
        self,
        recalled: Tracer,
        p: trees.Tree,
        t: Tracer | float,
        checked: Callable[[object], Tracer],
    ) -> trees.Tree:
        """What f is given, from the rows that the solve has `recalled`.

        A history that varies becomes a part of f, whose switches then include its jumps and knots.
        """
        rows, is_plain = lift(recalled), type(t) is not Tracer
        if callable(history := self.problem.history):

            def either(time: Tracer, own: Tracer) -> Tracer:
                early = Tracer(tnp.minimum(time, self.t0).value, weak=True)
                state = adapt(history)(p, _given(early) if is_plain else early)
                return tnp.where(time < self.t0, checked(state), own)

            rows = tnp.stack(list(map(either, t - _lags(self.problem, p), rows)))
        rows = from_real(rows, self.is_complex, 1)
        past = rows if self.tree is None else [shown(row, self.tree) for row in rows]
        return _given(past) if is_plain else past
