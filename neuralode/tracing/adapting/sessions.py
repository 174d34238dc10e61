"""The state of one call of an adapted function, shared by the helpers that it reaches."""

import threading
from typing import Any, Self

import numpy as np

from neuralode.errors import TraceError
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.packing import on_device
from neuralode.tracing.tracer import Parts, Tracer, View, lift, view_of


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
        elif self.backup is None and self.array.dtype.kind in "fc":
            self.backup = self.array.copy()
            self.array[...] = np.nan


class Session:
    """In a `thorough` session every array that the code names or makes is a tracer."""

    def __init__(self, thorough: bool) -> None:
        self.thorough = thorough
        self.outer: Session | None = _state.session
        self.namespaces: list[Any] = [] if self.outer is None else self.outer.namespaces
        self._captured: dict[int, _Captured] = {}
        self._kept: list[tuple[dict[str, object], str, Tracer]] = []

    def __enter__(self) -> Self:
        _state.session = self
        return self

    def __exit__(self, *exception: object) -> None:
        _state.session = self.outer
        for captured in self._captured.values():
            if captured.backup is not None:
                captured.array[...] = captured.backup
        for variables, name, x in self._kept:
            if variables.get(name) is x:
                contents = to_host(x.known()) if x.is_constant else np.nan
                variables[name] = np.full(x.shape, contents, x.dtype)

    def note_store(self, variables: dict[str, object], name: str) -> None:
        """A constant that the code keeps for later calls becomes a plain array when this ends."""
        x = variables.get(name)
        if type(x) is not Tracer or not x.is_constant:
            return
        if x.real_dtype.kind == "f" and x.shape and not on_device(x.parts):
            self._kept.append((variables, name, x))

    def _find(self, array: np.ndarray) -> _Captured | None:
        found = self._captured.get(id(array))
        return found if found or self.outer is None else self.outer._find(array)

    def stand_in(self, array: np.ndarray) -> Tracer | np.ndarray:
        """What the code sees in place of a captured array."""
        captured = self._find(array)
        if captured is None and not (self.thorough and array.dtype.kind in "bifc"):
            return array
        if captured is None or captured.session is not self:
            contents = as_writable(array) if captured is None else captured.contents.copy()
            captured = self._captured[id(array)] = _Captured(array, contents, self)
            self.require_separate(captured)
        return view_of(View(captured))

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
