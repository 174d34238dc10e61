"""How much work a trial point may take before it is backed away from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from neuralode import work

R = TypeVar("R")

FACTOR = 10  # times the work at the accepted point
LEAST = 2 * 10**8  # about a tenth of a second: cheaper trials are not worth refusing


class TooCostly(Exception):
    """A trial point was given up unfinished."""


@dataclass
class Allowance:
    """It grows with the work `wasted` on refused trials, so a fit that keeps pressing toward
    costlier points gets there, having wasted only a few times what they cost.

    A search must not end while it is `held_back`: it tries again, with what it has gained.
    """

    wasted: int = 0
    held_back: bool = False  # by a refusal, until a later trial shows that the way was wrong

    def attempt(self, call: Callable[[], R], accepted: int) -> tuple[R, int]:
        """The result of `call` and its work, beside a point that took `accepted`."""
        limit = max(LEAST, FACTOR * accepted, self.wasted // 3)
        try:
            return work.measured(call, limit)
        except work.OverLimit:
            work.tally().check()  # the limit may be that of something around this fit
            self.wasted += limit  # the work done depends on when the threads noticed
            self.held_back = True
            raise TooCostly from None

    def advance(self) -> None:
        """Note that a point was accepted. Old refusals fade."""
        self.wasted = self.wasted * 9 // 10
