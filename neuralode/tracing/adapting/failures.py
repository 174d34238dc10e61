"""What an exception from adapted code means, since libraries wrap or replace our errors."""

import dis
import sys
from traceback import walk_tb

import numpy as np

from neuralode.errors import NeedsValues, TraceError, is_users_file, quoted_line
from neuralode.tracing.numpy_api.foreign import StoredInConstant
from neuralode.tracing.tracer import UNTRACEABLE_REMEDY, Tracer
from neuralode.tracing.traces import current

_REFUSED_INDEX = ("only integers, slices", "arrays used as indices")


def _wrapped(error: Exception, ambient: BaseException | None) -> TraceError | None:
    """The `TraceError` behind `error`, short of the `ambient` one, already being handled."""
    cause: BaseException | None = error
    while cause is not None and cause is not ambient:
        if isinstance(cause, TraceError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def _is_refused_index(error: Exception) -> bool:
    return isinstance(error, IndexError) and str(error).startswith(_REFUSED_INDEX)


def _failed_while_storing(error: Exception) -> bool:
    name, traceback = "", error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if is_users_file(code.co_filename):
            name = dis.opname[code.co_code[traceback.tb_lasti]]
        traceback = traceback.tb_next
    return name in ("STORE_SUBSCR", "STORE_SLICE")


def needs_more_tracers(error: Exception, ambient: BaseException | None) -> bool:
    """Whether the failure came from a plain array, where a tracer would have served."""
    if isinstance(error, StoredInConstant) or _is_refused_index(error):
        return True
    if (cause := _wrapped(error, ambient)) is not None:
        return not isinstance(cause, NeedsValues) and _failed_while_storing(error)
    # CuPy refuses to mix its arrays with NumPy's.
    mixed = "numpy.ndarray" in str(error) or "Implicit conversion to a NumPy array" in str(error)
    return "cupy" in sys.modules and isinstance(error, TypeError) and mixed


def _is_traced(x: object) -> bool:
    if type(x) is np.ndarray and x.dtype == object:
        return Tracer in map(type, x.flat)
    return type(x) is Tracer


def _library_call(error: Exception) -> TraceError | None:
    """The error for a library's function that the user called with tracers, and that failed."""
    frames = list(walk_tb(error.__traceback__))
    users = [k for k, (frame, _) in enumerate(frames) if is_users_file(frame.f_code.co_filename)]
    inside = [frame for frame, _ in frames[users[-1] + 1 :]] if users else []
    modules = [frame.f_globals.get("__name__", "") for frame in inside]
    if any(name.startswith("neuralode") for name in modules[-1:] + modules[:1]):
        return None
    if not any(_is_traced(x) for frame in inside for x in frame.f_locals.values()):
        return None
    caller, number = frames[users[-1]]
    return TraceError(
        f"A call into {modules[0].split('._')[0]} cannot be traced ({error!r}).",
        UNTRACEABLE_REMEDY,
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
    return _wrapped(error, ambient) or _library_call(error) or error
