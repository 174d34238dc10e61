"""What an exception in adapted code means, since libraries wrap ours and users catch them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from traceback import walk_stack, walk_tb
from types import FrameType

import numpy as np

from neuralode.errors import (
    Diverges,
    EagerRequested,
    NeedsValues,
    TraceError,
    Unrepeatable,
    is_users_file,
    quoted_line,
)
from neuralode.tracing.numpy_api.foreign import UnsupportedAttribute
from neuralode.tracing.tracer import UNTRACEABLE_REMEDY, Tracer
from neuralode.tracing.traces import current, innermost_stage

_REFUSED_INDEX = ("only integers, slices", "arrays used as indices")
_ROOT_FINDERS = "fsolve root root_scalar newton bisect brentq brenth ridder toms748".split()
_Site = tuple[tuple[object, int], ...]  # the code and the line of each of the user's frames
_uncaught: set[_Site] = set()


def _chain(error: Exception, ambient: BaseException | None) -> Iterator[BaseException]:
    """`error` and those behind it, short of the `ambient` one, already being handled."""
    cause: BaseException | None = error
    while cause is not None and cause is not ambient:
        yield cause
        cause = cause.__cause__ or cause.__context__


def _is_refused_index(error: Exception) -> bool:
    return isinstance(error, IndexError) and str(error).startswith(_REFUSED_INDEX)


def needs_more_tracers(error: Exception) -> bool:
    """Whether the failure, once `explained`, may come from a plain array or number."""
    if isinstance(error, TraceError):
        return not (error.is_final or isinstance(error, (EagerRequested, Diverges, Unrepeatable)))
    # CuPy refuses to mix its arrays with NumPy's.
    mixed = "numpy.ndarray" in str(error) or "Implicit conversion to a NumPy array" in str(error)
    is_cupys = "cupy" in sys.modules and isinstance(error, TypeError) and mixed
    return is_cupys or _is_refused_index(error)


def _is_traced(x: object) -> bool:
    if type(x) is np.ndarray and x.dtype == object:
        return Tracer in map(type, x.flat)
    return type(x) is Tracer


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _called_name(frame: FrameType, caller: FrameType) -> str:
    """That of the function which `frame` runs, or wraps under the name that its caller used."""
    module, name = _module_of(frame), frame.f_code.co_qualname.removesuffix(".__call__")
    for x in frame.f_locals.values():
        if callable(x) and getattr(x, "__name__", None) in caller.f_code.co_names:
            module, name = str(getattr(x, "__module__", module)), x.__name__
            break
    return f"{module.split('._')[0]}.{name}"


def remedy_for(name: str) -> str:
    """What to do about the library's function of this full name, which cannot be traced."""
    if name.removeprefix("scipy.optimize.") in _ROOT_FINDERS:
        return f"neuralode.root solves equations, and is differentiable. {UNTRACEABLE_REMEDY}"
    return UNTRACEABLE_REMEDY


def _library_call(error: Exception, cause: TraceError | None) -> TraceError | None:
    """The error for a library's function that the user called with tracers, and that failed."""
    frames = list(walk_tb(error.__traceback__))
    users = [k for k, (frame, _) in enumerate(frames) if is_users_file(frame.f_code.co_filename)]
    inside = [frame for frame, _ in frames[users[-1] + 1 :]] if users else []
    while inside and _module_of(inside[0]).startswith("neuralode.tracing.adapting"):
        del inside[0]
    if not inside or _module_of(inside[0]).startswith("neuralode"):
        return None
    if cause is None and (
        _module_of(inside[-1]).startswith("neuralode")
        or not any(_is_traced(x) for frame in inside for x in frame.f_locals.values())
    ):
        return None
    if isinstance(cause, NeedsValues):
        return None
    caller, number = frames[users[-1]]
    name = _called_name(inside[0], caller)
    return TraceError(
        f"{name} cannot be traced: " + (cause.cause if cause else f"it raised {error!r}."),
        remedy_for(name),
        quoted_line(caller.f_code.co_filename, number),
    )


def explained(error: Exception, ambient: BaseException | None) -> Exception:
    """The `TraceError` that `error` stands for, else `error` itself."""
    if _is_refused_index(error) and current().staging:
        return NeedsValues(
            "A plain NumPy array was indexed with a traced value, or with a number that is not an "
            "integer.",
            "Use np.take(array, index) with an integer index.",
        )
    cause = next((x for x in _chain(error, ambient) if isinstance(x, TraceError)), None)
    if cause is not None and cause.is_final:
        return cause
    return _library_call(error, cause) or cause or error


def _left_us(error: TraceError) -> bool:
    """Whether something other than our own code caught it."""
    catcher = error.__traceback__ and _module_of(error.__traceback__.tb_frame)
    if catcher in (None, Tracer.__module__):  # by NumPy, which raises an error of its own
        return error.entered == Tracer.__module__
    return not str(catcher).startswith("neuralode")


def swallowed(raised: list[TraceError]) -> TraceError | None:
    """The error for any of those `raised` during a call that the user's code may have caught."""
    for error in raised:
        if error.may_be_caught and not isinstance(error, UnsupportedAttribute) and _left_us(error):
            cause = f"{error.cause} A `try` caught that, and took a way that plain arrays may not."
            kind = NeedsValues if current().staging else TraceError
            if isinstance(error, EagerRequested):
                kind = EagerRequested
            found = kind(cause, error.remedy, error.line)
            found.is_final = error.is_final
            return found
    return None


def _users_frames() -> list[FrameType]:
    """Those of the innermost adapted call, if any of them has a `try` or a `with`."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame) != "neuralode.tracing.adapting.functions":
        frames += [frame] * is_users_file(frame.f_code.co_filename)
        frame = frame.f_back
    return frames if frame is not None and any(x.f_code.co_exceptiontable for x in frames) else []


def _traced_frames() -> list[FrameType]:
    """The user's frames that are being staged, from the innermost on."""
    frames: list[FrameType] = []
    count = 0
    for frame, _ in walk_stack(sys._getframe()):
        frames += [frame] * is_users_file(frame.f_code.co_filename)
        if _module_of(frame) == "neuralode.tracing.branching":
            count = len(frames)
    return frames[:count]


def _names(frames: Iterable[FrameType], kind: type[Exception]) -> bool:
    return any(x.f_code.co_exceptiontable and kind.__name__ in x.f_code.co_names for x in frames)


def is_awaited(kind: type[Exception]) -> bool:
    """Whether the user's code that is being traced names this very exception, and has a `try`."""
    return _names([*_users_frames(), *_traced_frames()], kind)


def is_awaited_outside(kind: type[Exception]) -> bool:
    """The same of the code around the innermost adapted call, which `raise_where` cannot reach."""
    inner = _users_frames()
    return _names((frame for frame in _traced_frames() if frame not in inner), kind)


def _can_branch() -> bool:
    return (stage := innermost_stage()) is None or stage.script is not None


def raise_where(condition: Callable[[], Tracer], kind: type[Exception], message: str) -> None:
    """Raise, as plain Python would, if an `except` of the user's is waiting for it.

    Whether one is shows only by trying: `is_uncaught` then rules this site out.
    """
    if not (frames := _users_frames()):
        return
    site = ((kind, 0), *[(x.f_code, x.f_lineno) for x in frames])
    # A stage that cannot branch is a loop or a map of our own, and so is the index or the argument.
    if site not in _uncaught and _can_branch() and condition():
        error = kind(message)
        vars(error)["_site"] = site
        raise error


def is_uncaught(error: Exception, ambient: BaseException | None) -> bool:
    """Whether `error` came of `raise_where`, which will not raise there again.

    A library may have wrapped it. One behind another such error, or behind the user's, was caught.
    """
    for cause in _chain(error, ambient):
        if site := vars(cause).get("_site"):
            is_new = site not in _uncaught
            _uncaught.add(site)
            return is_new
        files = [frame.f_code.co_filename for frame, _ in walk_tb(cause.__traceback__)]
        if files and is_users_file(files[-1]):
            break
    return False
