"""Random numbers under `jit`: each draw is an input of the program, made again at every call."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from neuralode.errors import NeedsValues, TraceError, Unrepeatable, is_users_file
from neuralode.tracing import trees
from neuralode.tracing.adapting.states import State, set_state, state_of
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import Value
from neuralode.tracing.tracer import Tracer, supported_dtype
from neuralode.tracing.traces import current, innermost_stage

R = TypeVar("R")
NO_NOISE = (
    "Noise in an equation makes it stochastic: write it as an SDEProblem(f, g, ...). Or draw the "
    "numbers before the solve, and pass them in p or as an Interpolated."
)
_REMEDY = "Call the generator's own methods, outside any `if` on a traced value."


class Draw(NamedTuple):
    method: Callable[..., Any]
    args: tuple[object, ...]
    options: dict[str, object]
    first: np.ndarray  # what it gave while tracing, by which the graph knows it

    def again(self) -> np.ndarray:
        return np.asarray(self.method(*self.args, **self.options), self.first.dtype)

    def key(self) -> trees.Extras:
        return trees.Extras({"call": [self.method, self.args, self.options]})


class Draws:
    """Those of one function, recorded inside a `with`, which leaves the generators as they were."""

    def __init__(self) -> None:
        self.made: list[Draw] = []
        self.position = 0  # how many this run has made
        self._is_complete = False
        self._stage: Any = None
        self._moves: list[tuple[Any, bytes, bytes]] = []  # a generator, before and after each

    def __enter__(self) -> Self:
        self._outer, _recording.draws = _recording.draws, self
        return self

    def __exit__(self, *exception: object) -> None:
        _recording.draws = self._outer
        self.rewind(0)

    def rewind(self, position: int) -> None:
        """Take back this run's draws from `position` on."""
        for generator, before, _ in reversed(self._moves[position:]):
            set_state(generator, before)
        del self._moves[position:]
        self.position = position

    def run(self, function: Callable[[], R]) -> R:
        """Follow one path through the function. All must make the same draws."""
        self.rewind(0)
        self._stage = current()
        result = function()
        if self._is_complete and self.position != len(self.made):
            raise _uneven()
        self._is_complete = True
        del self.made[self.position :]
        return result

    def record(self, method: Any, args: tuple[object, ...], options: dict[str, object]) -> Tracer:
        args, options = trees.map_leaves(_known, (args, options))
        generator, before = method.__self__, state_of(method.__self__)
        if method.__name__ in ("shuffle", "spawn") or "out" in options:
            raise NeedsValues(f"A generator's {method.__name__} works in place.", _REMEDY)
        result = method(*args, **options)
        self._moves.append((generator, before, state_of(generator)))
        first = np.asarray(result)
        if first.dtype.kind not in "biuf" or isinstance(result, (list, tuple)):
            raise NeedsValues("Something other than numbers is drawn at random.", _REMEDY)
        draw = Draw(method, args, options, np.array(first, supported_dtype(first.dtype)))
        if not self._is_complete:
            self.made[self.position :] = [draw]
        elif [draw.key()] != [x.key() for x in self.made[self.position :][:1]]:
            raise _uneven()
        first, self.position = self.made[self.position].first, self.position + 1
        return Tracer(self._stage.capture(id(first), first), weak=True)

    def fresh(self, captured: Sequence[Value]) -> list[tuple[int | None, Draw]]:
        """Each draw, with its place among a graph's `captured` values if the graph uses it."""
        places = {id(value): k for k, value in enumerate(captured)}
        return [(places.get(id(draw.first)), draw) for draw in self.made]


def _known(x: object) -> object:
    if type(x) is Tracer and not x.is_constant:
        raise NeedsValues(
            "A random draw depends on a traced value.",
            "Draw standard numbers and scale them: mean + std * rng.normal().",
        )
    return to_host(x.known()) if type(x) is Tracer else x


def _uneven() -> NeedsValues:
    return NeedsValues("The outcomes of a Python `if` draw different random numbers.", _REMEDY)


class _Recording(threading.local):
    draws: Draws | None = None


_recording = _Recording()


def recorder() -> Draws | None:
    """The one that takes what is drawn now. Nothing can be drawn afresh inside a loop."""
    draws = _recording.draws
    is_own = draws is not None and draws._stage is not None and draws._stage is innermost_stage()
    return draws if is_own else None


def drawn(method: Any, args: tuple[object, ...], options: dict[str, object]) -> object:
    """What a generator's method gives the caller of its substitute."""
    draws = recorder()
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if draws is None or not is_users_file(frame.f_code.co_filename):  # a library wants numbers
        return method(*args, **options)
    return draws.record(method, args, options)


def require_recorded(before: State, position: int, line: str) -> None:
    """Refuse draws since `before`, when the recorder was at `position`, that it has not seen."""
    expected = {id(generator): state for generator, state in before.generators}
    draws, is_explained = recorder(), True
    for generator, old, new in draws._moves[position:] if draws else ():
        is_explained &= expected.get(id(generator), old) == old
        expected[id(generator)] = new
    if not is_explained or any(state_of(x) != expected[id(x)] for x, _ in before.generators):
        raise Unrepeatable(
            "The function draws random numbers where compiled code cannot draw them afresh: "
            "inside a solve, or through another library.",
            _REMEDY if draws else NO_NOISE,
            line,
        )


def blamed(error: Exception) -> Exception:
    """`error`, or if a traced draw may have caused it, one by which the code runs eagerly."""
    draws = recorder()
    if isinstance(error, TraceError) or draws is None or not draws.position:
        return error
    return NeedsValues(f"With its random draws traced, the function raises {error!r}.")
