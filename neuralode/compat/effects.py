"""What a function of SciPy's style does besides returning, which compiled code would lose.

SciPy hands over its own state, so a write to `y` alters the solution. And its users read afterwards
what the function has stored.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from neuralode.errors import TraceError, defined_at
from neuralode.problems.functions.purity import Impure
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.sessions import Level, Session
from neuralode.tracing.adapting.states import FEW, MANY, State
from neuralode.tracing.tracer import Tracer

Function = Callable[..., object]


class WritesToState(TraceError, Impure):
    """No way of solving follows that, so none is tried after it."""

    is_final = True


@contextmanager
def read_only(y: Any, function: Function) -> Iterator[None]:
    """Around a call. Any assignment to a tracer counts, and to an array any that changes it."""
    is_traced = type(y) is Tracer
    before = y.parts if is_traced else y.tobytes()
    yield
    if y.parts is not before if is_traced else y.tobytes() != before:
        raise WritesToState(
            "The function writes to y, which in SciPy changes the solver's own state.",
            "Begin it with y = y.copy(). A value that the solution must hold belongs in y0, with "
            "a slope of zero.",
            defined_at(function).strip(),
        )


class Surroundings:
    """All that the functions of one call can reach, as it was before that call."""

    def __init__(self, *roots: object) -> None:
        self._state = State(Reach(*roots), MANY)
        # A session counts the arrays in which those inside it have stored traced values.
        self.session = Session(Reach(), Level.BARE)
        self._counters: dict[Hashable, set[Hashable]] = {}

    def restore(self) -> None:
        self._state.restore()

    @contextmanager
    def unchanged(self, function: Function, caller: Hashable) -> Iterator[None]:
        """Around each traced path. It may count calls, provided that every path does."""
        before, undone = State(self._state.reach, FEW, again=True), self.session.undone
        yield
        counters, others = set[Hashable](), set(before.changes())
        for store, contents in before.contents.items():
            for key in store.changes(contents):
                place, old, new = (id(store.holder), key), contents.get(key), store.get(key)
                start = 0 if old is None else old  # an instance's counter may begin as its class's
                if type(start) is type(new) is int and new == start + 1:
                    counters.add(place)
                elif type(old) is type(new) and np.isscalar(old) and old == new:
                    others.discard(place)
        is_counting = counters == others == self._counters.setdefault(caller, counters)
        if not is_counting or before.has_grown() or self.session.undone != undone:
            raise TraceError(
                "The function stores something in an argument, an attribute or a global, which "
                "compiled code would not.",
                line=defined_at(function).strip(),
            )
