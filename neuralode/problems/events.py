"""Events: things that happen where a condition crosses zero, or at given times."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from neuralode.arguments import refusing_unknown
from neuralode.problems.definitions import check_arguments


@refusing_unknown({"cond_fn": "condition"})
@dataclass(frozen=True, eq=False)
class Event:
    """Fires where `condition(u, p, t)` crosses zero. `affect(u, p, t)` returns the new state.

    `direction` is 1 for upward crossings only, -1 for downward ones and 0 for both. A `terminal`
    event ends the solve. `max_firings` is the room kept for listing the firings, which is needed
    under `jit` and in ensembles; a solve in which the event fires more often fails.
    """

    condition: Callable[..., Any]
    affect: Callable[..., Any] | None = None
    _: KW_ONLY
    direction: int = 0
    terminal: bool = False
    max_firings: int | None = None

    def __post_init__(self) -> None:
        check_arguments(self.condition, "condition")
        if self.affect is not None:
            check_arguments(self.affect, "affect")
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"direction must be -1, 0 or 1, not {self.direction!r}.")
        limit = self.max_firings
        if limit is not None and (not isinstance(limit, Integral) or limit < 1):
            raise ValueError(f"max_firings must be a positive integer or None, not {limit!r}.")


@refusing_unknown({"doses": "values", "tstops": "times"})
@dataclass(frozen=True, eq=False)
class TimedEvent:
    """Fires at `times`. `affect(u, p, t)` returns the new state.

    With `values`, one for each time, it is called as `affect(u, p, t, value)`.
    """

    times: Any
    affect: Callable[..., Any]
    values: Any = None

    def __post_init__(self) -> None:
        if callable(self.times):
            raise TypeError("TimedEvent takes the times first: TimedEvent(times, affect).")
        check_arguments(self.affect, "affect", () if self.values is None else ("value",))
