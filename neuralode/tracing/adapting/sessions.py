"""One call of an adapted function: how far it is adapted, and the arrays that it captures."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Self

import numpy as np

from neuralode.errors import TraceError
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.stores import Bindings
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import on_device
from neuralode.tracing.tracer import Parts, Tracer, View, lift, view_of
from neuralode.tracing.traces import current


class Level(IntEnum):
    """How much is substituted. Each level traces more, and is further from plain Python."""

    BARE = 0  # nothing
    NAMES = 1  # NumPy, SciPy, `math`, `min`, `max` and `isinstance` take tracers
    WRITING = 2  # so do `float`, `int` and `complex`, and new arrays can store them
    THOROUGH = 3  # every array that the code names or makes is a tracer


def as_writable(array: np.ndarray) -> Tracer:
    """A constant array as a tracer. Single precision was asked for, so it is not weak."""
    return lift(array, weak=array.dtype not in (np.float32, np.complex64))


class _Captured:
    """The contents of an array that user code captures, as the base of a view.

    Constants stored here reach the real array. While it holds traced values the real array is
    NaN, so that code which reads it behind our back cannot pass for right.
    """

    def __init__(self, array: np.ndarray, contents: Tracer, session: "Session") -> None:
        self.array, self.contents, self.session = array, contents, session
        self.shape = array.shape
        self.backup: np.ndarray | None = None
        self.written = False

    @property
    def parts(self) -> Parts:
        return self.contents.parts

    @property
    def weak(self) -> bool:
        return self.contents.weak

    def adopt(self, dtype: np.dtype) -> None:
        self.contents.adopt(dtype)

    def rebind(self, parts: Parts) -> None:
        self.contents.rebind(parts)
        if not self.written:
            self.written = True
            self.session.require_separate(self)
        if self.contents.is_constant:
            move = to_device if is_device_array(self.array) else to_host
            self.array[...], self.backup = move(self.contents.known()), None
        elif self.backup is None and self.session.is_open and self.array.dtype.kind in "fc":
            self.backup = self.array.copy()
            self.array[...] = np.nan


class Session:
    """Current inside a `with`, during which its substitutes for `data` and `libraries` hold."""

    def __init__(self, reach: Reach, level: Level) -> None:
        self.reach, self.level = reach, level
        self.outer: Session | None = _state.session
        self.trace, self.is_open = current(), False
        self.data = self.libraries = Bindings(())
        self.allocated: list[Tracer] = []  # in place of new arrays
        self.solves: list[tuple[object, object]] | None = None  # if listed: the problem, the result
        self.undone = 0  # traced values that inner calls stored in plain arrays, which lost them
        self.has_solved = self.has_eigenvectors = False
        self._captured: dict[int, _Captured] = {}
        self._stand_ins: dict[int, Tracer] = {}

    def __enter__(self) -> Self:
        self.data.__enter__()
        self.libraries.__enter__()
        _state.session, self.is_open = self, True
        return self

    def __exit__(self, *exception: object) -> None:
        _state.session, self.is_open = self.outer, False
        self.libraries.__exit__()
        self.data.__exit__()
        for captured in self._captured.values():
            if captured.backup is not None:
                captured.array[...] = captured.backup
            if self.outer is not None and captured.written and not captured.contents.is_constant:
                self.outer.undone += 1

    @property
    def hides_arrays(self) -> bool:
        """Whether a captured array is NaN for now."""
        return any(captured.backup is not None for captured in self._captured.values())

    def written(self) -> list[Value]:
        """The contents of the captured arrays that were assigned to."""
        return [part for x in self._captured.values() if x.written for part in x.parts]

    def _find(self, array: np.ndarray) -> _Captured | None:
        found = self._captured.get(id(array))
        return found if found or self.outer is None else self.outer._find(array)

    def stand_in(self, array: np.ndarray) -> Tracer | np.ndarray:
        """What the code sees in place of a captured array."""
        captured = self._find(array)
        if captured is None and not (self.level is Level.THOROUGH and array.dtype.kind in "bifc"):
            return array
        if captured is None or captured.session is not self:
            contents = as_writable(array) if captured is None else captured.contents.copy()
            captured = self._captured[id(array)] = _Captured(array, contents, self)
            self._stand_ins[id(array)] = view_of(View(captured))
        return self._stand_ins[id(array)]

    def kept(self, x: Tracer) -> object:
        """What remains of a tracer that the code stored for later calls, such as a new buffer."""
        for key, stand_in in self._stand_ins.items():
            if x is stand_in:
                return self._captured[key].array
        if (self.outer is not None and self.outer.trace is self.trace) or on_device(x.parts):
            return x
        if x.is_constant:
            return np.array(x.known())[()]
        if any(x is y for y in self.allocated):
            return np.full(x.shape, np.nan if x.known() is None else x.known(), x.dtype)
        return x

    def require_separate(self, one: _Captured) -> None:
        for other in self._captured.values():
            alike = other is not one and type(other.array) is type(one.array)
            if (
                alike
                and (one.written or other.written)
                and np.shares_memory(one.array, other.array)
            ):
                raise TraceError(
                    "Two captured arrays share memory, and the function writes to one.",
                    "Capture the whole array only, and slice it inside the function.",
                )


class _CurrentSession(threading.local):
    session: Session | None = None


_state = _CurrentSession()


def current_session() -> Session | None:
    return _state.session


def open_sessions() -> list[Session]:
    """Those of this thread, the innermost first."""
    found, session = [], _state.session
    while session is not None:
        found.append(session)
        session = session.outer
    return found


@contextmanager
def suspended(data_too: bool = False) -> Iterator[None]:
    """For a while the libraries are their own again, since what runs next adapts for itself."""
    sessions = open_sessions()
    with ExitStack() as stack:
        for bindings in [x for s in sessions for x in (s.libraries, s.data)[: 1 + data_too]]:
            if bindings.are_in_place:
                bindings.__exit__()
                stack.callback(bindings.__enter__)
        if data_too:
            stack.callback(setattr, _state, "session", _state.session)
            _state.session = None
        yield
