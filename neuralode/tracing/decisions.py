"""A stage on which a function may run many times, assuming outcomes for its Python `if`s."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from neuralode.errors import NeedsValues, user_line
from neuralode.tracing.ir import Primitive, Value, Var
from neuralode.tracing.traces import LOOP_REMEDY, Stage, current

MAX_REPEATED_TESTS = 10_000
_CHOICES = frozenset(
    {"less", "less_equal", "sign", "floor", "ceil", "rint", "trunc", "cast", "fmod", "copysign"}
    | {"arctan2", "absolute", "maximum", "minimum", "reduce", "custom"}
)


class Explorer(Stage):
    """A stage that also ends a `while` loop which tests the same value for ever."""

    _tests = 0

    def __init__(self, hoist: bool = False) -> None:
        super().__init__(hoist)
        self.lines: dict[Var, str] = {}  # the user's, for each result that may be a switch

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        result = super().process(primitive, args, params)
        if primitive.name in _CHOICES:
            first = result[0] if primitive.multiple and result else result
            if type(first) is Var and first not in self.lines:
                self.lines[first] = user_line()
        return result

    def restart(self, script: list[bool]) -> None:
        super().restart(script)
        self._tests = 0

    def decide(self, condition: Var) -> bool:
        self._tests += 1
        if self._tests > MAX_REPEATED_TESTS:
            raise NeedsValues(
                "A `while` loop on a traced value does not end while that value is unknown.",
                LOOP_REMEDY,
            )
        return super().decide(condition)

    def bookmark(self) -> Callable[[], None]:
        decided, numbers = len(self.decisions), self._numbers_seen

        def rewind() -> None:
            del self.decisions[decided:]
            self._numbers_seen = numbers

        return rewind


def explorers() -> Iterator[Explorer]:
    """Those among the traces now running."""
    trace = current()
    while trace.active:
        if isinstance(trace, Explorer):
            yield trace
        trace = trace.parent


def bookmark() -> Callable[[], None]:
    """A function that forgets the outcomes assumed from now on, so that code can run again."""
    rewinds = [explorer.bookmark() for explorer in explorers()]

    def rewind() -> None:
        for one in rewinds:
            one()

    return rewind
