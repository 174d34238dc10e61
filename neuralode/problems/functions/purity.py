"""Refusing an `f` that is no function of (u, p, t): one with noise, or with a memory.

A solver evaluates `f` on steps that it rejects, out of order, and again for a gradient, so either
would give a number that means nothing.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from neuralode.errors import defined_at
from neuralode.tracing import trees
from neuralode.tracing.adapting.draws import NO_NOISE
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.adapting.states import MANY, State
from neuralode.tracing.devices import to_host
from neuralode.tracing.packing import is_numeric
from neuralode.tracing.tracer import Tracer

NO_MEMORY = (
    "Keep what changes as a further state, a component of u, and switch it with an Event or a "
    "TimedEvent (docs/solving.md, events)."
)
TOLERANCE = 1e-4  # a warm start may move the result of an iteration this far
OFTEN = 8  # a place that has changed so many times is tested ever more rarely


class Impure(ValueError):
    """One of a solve's functions draws random numbers, or has a memory."""


def has_memory(name: str, function: Callable[..., object]) -> Impure:
    return Impure(
        f"What {name} reads, such as a global or an attribute, is changed during the solve, by "
        f"itself or by an event's function. {NO_MEMORY}{defined_at(function)}"
    )


class Snapshot:
    """What the leaves of `p` hold, to tell later which a function has written."""

    def __init__(self, p: trees.Tree) -> None:
        leaves, self._structure = trees.flatten(p)
        self._held = [x.parts if type(x) is Tracer else x for x in leaves]  # so that ids stay apart
        self._marks = [x.tobytes() if type(x) is np.ndarray else id(x) for x in self._held]

    def _by_path(self) -> dict[str, object]:
        marks = [x if isinstance(x, float) else mark for x, mark in zip(self._held, self._marks)]
        return dict(zip(trees.paths(self._structure, "p"), map(repr, marks)))

    def written(self, p: trees.Tree) -> set[str]:
        now = Snapshot(p)
        if now._marks == self._marks:
            return set()
        old, new = self._by_path(), now._by_path()
        return {path for path in old | new if old.get(path) != new.get(path)}


class Monitor:
    """Watches a function that is called eagerly. After a change to anything that it can read, an
    earlier call is made again, and must give what it gave."""

    def __init__(self, name: str, function: Callable[..., object], p: trees.Tree) -> None:
        self._name, self._function = name, function
        self._roots = function, [x for x in trees.leaves(p) if not is_numeric(x)]
        self._state = State(Reach(*self._roots))
        self._counts: Counter[Hashable] = Counter()
        self._earlier: list[tuple[list[Tracer], np.ndarray]] = []  # the first call, and the last
        self._is_frozen = False
        self.allows_noise = False

    def freeze(self, others: Sequence["Monitor"]) -> None:
        """Fix what the function means, for the gradients and dense output that call it later.

        The `others` watch the same function, for other members or events.
        """
        state = State(Reach(*self._roots), MANY)
        for monitor in (self, *others):
            monitor._state, monitor._is_frozen = state, True

    def __call__(self, evaluate: Callable[[Sequence[Tracer]], Tracer], *args: Tracer) -> Tracer:
        if self._is_frozen:
            with self._state.reinstated():
                return evaluate(args)
        result = evaluate(args)
        call = [Tracer(x.known()) for x in args], np.asarray(to_host(result.known()))
        changes, has_drawn = self._state.changes(), self._state.drawn()
        self._counts.update(changes + ["noise"] * has_drawn)
        counts = [self._counts[key] for key in changes + ["noise"] * has_drawn]
        if not self._earlier or any(n <= OFTEN or not n & (n - 1) for n in counts):
            self._repeat(evaluate, [*self._earlier, call])
        if counts:
            self._state = self._state.now()
        self._earlier = [*self._earlier[:1], call]
        return result

    def _repeat(
        self,
        evaluate: Callable[[Sequence[Tracer]], Tracer],
        calls: list[tuple[list[Tracer], np.ndarray]],
    ) -> None:
        state = State(Reach(*self._roots), MANY)
        if state.reach.consumes:
            raise has_memory(self._name, self._function)
        scale = max(np.max(abs(x), initial=0, where=np.isfinite(x)) for _, x in calls)
        for args, expected in calls:
            try:
                with np.errstate(all="ignore"), silenced():
                    found = np.asarray(to_host(evaluate(args).known()))
                has_drawn = state.drawn()
            finally:
                state.restore()
            differs = bool(np.any(abs(found - expected) > TOLERANCE * scale + 1e-12))
            may_have_drawn = has_drawn or (differs and "random" in state.reach.names)
            if may_have_drawn and not self.allows_noise:
                raise Impure(
                    f"{self._name} draws random numbers. {NO_NOISE}{defined_at(self._function)}"
                )
            if differs and not may_have_drawn:
                raise has_memory(self._name, self._function)
