"""Errors and warnings shared by every layer, and the user's line to show in them."""

import inspect
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType

_HERE = os.path.dirname(os.path.abspath(__file__))
# These two lie inside the package, or else beside it, with or without links to them.
_HOME = _HERE if os.path.isdir(os.path.join(_HERE, "solvers")) else os.path.dirname(_HERE)
_OURS = [os.path.join(_HOME, name) for name in ("solvers", "adjoints")]
_FOLDERS = [_HERE, *_OURS, *map(os.path.realpath, _OURS), sysconfig.get_path("stdlib")]
_NOT_THE_USERS = (*[os.path.normcase(folder) + os.sep for folder in _FOLDERS], "<frozen")


def is_users_file(path: str) -> bool:
    """Whether source at `path` belongs neither to us, to Python nor to an installed library."""
    installed = "site-packages" in path or "dist-packages" in path
    return not (installed or os.path.normcase(path).startswith(_NOT_THE_USERS))


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def quoted_line(path: str, number: int) -> str:
    """A line of source, as a traceback would show it."""
    text = linecache.getline(path, number).strip()
    return f'File "{path}", line {number}' + (f": {text}" if text else "")


def user_line() -> str:
    """The innermost running line that belongs neither to us nor to an installed library."""
    frame = _user_frame()
    return "" if frame is None else quoted_line(frame.f_code.co_filename, frame.f_lineno)


def raising_line(error: BaseException) -> str:
    """The innermost line of the user's through which `error` came."""
    lines = [(frame.f_code.co_filename, number) for frame, number in walk_tb(error.__traceback__)]
    return next((quoted_line(*line) for line in reversed(lines) if is_users_file(line[0])), "")


def defined_at(function: Callable[..., object]) -> str:
    """A last line for a message about a function of the user's that no traceback will show."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return ""
    return "\n  " + quoted_line(code.co_filename, code.co_firstlineno)


class _Listed(threading.local):
    errors: "list[TraceError] | None" = None
    frame: FrameType | None = None  # where the listing began


_listed = _Listed()


@contextmanager
def listing_trace_errors() -> "Iterator[list[TraceError]]":
    """A list of those that are made meanwhile, so that none is caught unnoticed."""
    outer, errors = (_listed.errors, _listed.frame), list[TraceError]()
    _listed.errors, _listed.frame = errors, sys._getframe(2)
    try:
        yield errors
    finally:
        _listed.errors, _listed.frame = outer


class TraceError(TypeError):
    """Code did something to a traced array that cannot be recorded."""

    is_final = False  # whether every way of tracing the function has been tried
    may_be_caught = False  # whether it arose below a `try` or a `with` of the user's
    entered = ""  # the module through which other code had called ours

    def __init__(self, cause: str, remedy: str = "", line: str | None = None) -> None:
        self.cause, self.remedy = cause, remedy
        self.line = user_line() if line is None else line
        super().__init__("\n  ".join(filter(None, (cause, self.line, remedy))))
        self.announce()

    def announce(self) -> None:
        """Join the innermost list of `listing_trace_errors`."""
        if _listed.errors is not None:
            _listed.errors.append(self)
            frame: FrameType | None = sys._getframe(1)
            is_inside = True
            while frame is not None and frame is not _listed.frame:
                module, code = frame.f_globals.get("__name__", ""), frame.f_code
                if is_inside := is_inside and module.startswith("neuralode"):
                    self.entered = module
                elif code.co_exceptiontable and is_users_file(code.co_filename):
                    self.may_be_caught = True
                frame = frame.f_back

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), (self.cause, self.remedy, self.line)


class NeedsValues(TraceError):
    """Code needs its arrays' values as it runs: a tape can follow it, a compiler cannot."""


class Unrepeatable(NeedsValues):
    """A function has a memory or noise, which a graph would freeze."""


class Diverges(NeedsValues):
    """A function gives one result on tracers, and another on plain arrays."""


class EagerRequested(NeedsValues):
    """An option asks for eager execution, inside something that is being compiled."""


class NewPath(RuntimeError):
    """Compiled code has met a path through `f` that it lacks, and has to be traced again."""

    def __str__(self) -> str:
        return "f took a new path while it was differentiated. That is now known: call this again."


class CompileError(RuntimeError):
    """Generated code could not be built or loaded."""


class NoCompiler(CompileError):
    """This machine has no C compiler."""


class EagerWarning(UserWarning):
    """Code that was meant to be compiled runs eagerly, and so much more slowly."""


def user_stacklevel() -> int:
    """The `stacklevel` with which the caller's warning points at the user's line."""
    target, level = _user_frame(), 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not target:
        frame, level = frame.f_back, level + 1
    return level
