"""Copies of user functions whose names resolve to things that accept and make tracers.

A copy runs the original's code. Its globals and closure are looked up afresh on each call, and
the user's helpers found there are adapted in turn.
"""

import builtins
import dataclasses
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from neuralode.errors import is_users_file
from neuralode.tracing import trees
from neuralode.tracing.adapting import failures
from neuralode.tracing.adapting.sessions import Session, current_session
from neuralode.tracing.adapting.substitutes import BUILTINS, substitute_for
from neuralode.tracing.adapting.usage import Usage, usage_of
from neuralode.tracing.decisions import bookmark
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current

Function = Callable[..., object]

_PLAIN = {float, int, bool, str, tuple, list, dict, type(None), Tracer, np.float64, np.ufunc}
_READ_BY_PYTHON = ("__name__", "__package__", "__warningregistry__")
_needing_thorough: weakref.WeakSet[CodeType] = weakref.WeakSet()


def _users_code(function: object) -> CodeType | None:
    """The code that calling `function` runs, if it is the user's."""
    if type(function) is FunctionType:
        return function.__code__ if is_users_file(function.__code__.co_filename) else None
    if type(function) is MethodType:
        return _users_code(function.__func__)
    if type(function) is partial:
        return _users_code(function.func)
    if type(function) is _Adapted:
        return _users_code(function.__wrapped__)
    call = (
        type(function).__call__ if callable(function) and not isinstance(function, type) else None
    )
    return _users_code(call) if type(call) is FunctionType else None


def _is_users_object(value: object) -> bool:
    """Whether `value` is a module, a class or an instance that the user defined."""
    if type(value) is ModuleType:
        return is_users_file(vars(value).get("__file__") or np.__file__)
    kind = value if isinstance(value, type) else type(value)
    members = [getattr(m, "__func__", m) for m in vars(kind).values()]
    return (
        kind is SimpleNamespace
        or dataclasses.is_dataclass(kind)
        or any(type(m) is FunctionType and _users_code(m) for m in members)
    )


def _resolve(value: object, usage: Usage, name: str | None = None) -> object:
    """What a function sees under a name, or with no `name` as an attribute."""
    kind = type(value)
    if kind in _PLAIN or kind is _Adapted:
        return value
    if type(value) is np.ndarray or is_device_array(value):
        session = current_session()
        return value if session is None else session.stand_in(value)
    if (substitute := substitute_for(value, usage.writes_arrays)) is not value:
        return substitute
    if kind in (FunctionType, MethodType, partial):
        return _Adapted(value) if _users_code(value) else value
    # Other objects are replaced only where the replacement cannot be passed on.
    if name is None:
        is_data = dataclasses.is_dataclass(value) or hasattr(kind, "__len__")
        return _Adapted(value) if not is_data and _users_code(value) else value
    if name in usage.passed_on:
        return value
    if name in usage.called and (hasattr(kind, "__getitem__") or not _users_code(value)):
        return value
    return _Attributes(value, usage) if _is_users_object(value) else value


class _Attributes:
    """A user's object or module, whose attributes are resolved as globals are."""

    def __init__(self, target: object, usage: Usage) -> None:
        object.__setattr__(self, "state", (target, usage))

    def __getattribute__(self, name: str) -> object:
        target, usage = object.__getattribute__(self, "state")
        return _resolve(getattr(target, name), usage)

    def __setattr__(self, name: str, value: object) -> None:
        target = object.__getattribute__(self, "state")[0]
        setattr(target, name, _original(value))
        if (session := current_session()) and not isinstance(target, type):
            session.note_store(getattr(target, "__dict__", {}), name)

    def __call__(self, *args: object, **options: object) -> object:
        return _Adapted(object.__getattribute__(self, "state")[0])(*args, **options)


def _original(value: object) -> object:
    """What is kept when adapted code stores `value` beyond the call."""
    if type(value) is _Adapted:
        return value.__wrapped__
    if type(value) is Tracer and value.shared is not None:
        return getattr(value.shared.base, "array", value)  # `buffer += x` rebinds the name too
    return value


class _Globals(dict[str, object]):
    """The globals of a copy. Python reads through `__getitem__`, but writes to the dict itself."""

    def __init__(self, real: dict[str, object], usage: Usage) -> None:
        self.real, self.usage = real, usage
        self.fixed: dict[str, object] = {
            name: real[name] for name in _READ_BY_PYTHON if name in real
        }
        self.fixed["__builtins__"] = _BUILTINS[usage.writes_arrays]
        super().__init__(self.fixed)

    def publish(self) -> None:
        """Move what the copy has assigned to the real globals."""
        for name in self.keys() - self.fixed.keys():
            self.real[name] = _original(self.pop(name))
            if session := current_session():
                session.note_store(self.real, name)

    def __contains__(self, name: object) -> bool:
        return name in self.real

    def __getitem__(self, name: str) -> object:
        session = current_session()
        for namespace in (self, *session.namespaces) if session else (self,):
            if len(namespace) > len(namespace.fixed):
                namespace.publish()
        if name in self.real:
            return _resolve(self.real[name], self.usage, name)
        if name in BUILTINS and name in self.usage.called:
            return BUILTINS[name]
        return vars(builtins)[name]


def _importer(writes_arrays: bool) -> Function:
    return lambda *args: substitute_for(builtins.__import__(*args), writes_arrays)


_BUILTINS = {flag: vars(builtins) | {"__import__": _importer(flag)} for flag in (False, True)}


def _cell(cell: CellType, usage: Usage, name: str) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # not assigned yet
        return cell
    if name in usage.rebound or name == "__class__":
        return cell
    resolved = _resolve(contents, usage, name)
    return cell if resolved is contents else CellType(resolved)


def _call_copy(
    function: FunctionType, args: Sequence[object], options: dict[str, object], session: Session
) -> object:
    code = function.__code__
    usage = usage_of(code)
    if usage.needs_real_globals:
        return function(*args, **options)
    namespace = _Globals(getattr(function.__globals__, "real", function.__globals__), usage)
    cells = [_cell(c, usage, name) for c, name in zip(function.__closure__ or (), code.co_freevars)]
    defaults = tuple([_resolve(x, usage) for x in function.__defaults__ or ()])
    copy = FunctionType(code, namespace, function.__name__, defaults, tuple(cells))
    copy.__kwdefaults__ = {
        k: _resolve(x, usage) for k, x in (function.__kwdefaults__ or {}).items()
    }
    if not usage.writes_globals:
        return copy(*args, **options)
    session.namespaces.append(namespace)
    try:
        return copy(*args, **options)
    finally:
        session.namespaces.pop().publish()


def _call(
    function: Any, args: Sequence[object], options: dict[str, object], session: Session
) -> object:
    """Call anything that `_users_code` accepts."""
    kind = type(function)
    if kind is FunctionType:
        return _call_copy(function, args, options, session)
    if kind is _Adapted:
        return _call(function.__wrapped__, args, options, session)
    code: Any = _users_code(function)
    usage = usage_of(code)
    if kind is partial:
        bound = {name: _resolve(x, usage) for name, x in function.keywords.items()}
        first = [_resolve(x, usage) for x in function.args]
        return _call(function.func, (*first, *args), bound | options, session)
    method, owner = (
        (function.__func__, function.__self__) if kind is MethodType else (kind.__call__, function)
    )
    if code.co_argcount and "super" not in code.co_names:
        name = code.co_varnames[0]
        if name not in usage.passed_on and name not in usage.called:
            owner = _Attributes(owner, usage)
    return _call(method, (owner, *args), options, session)


def _enter(function: Function, args: Sequence[object], options: dict[str, object]) -> object:
    """Call `function` in a session of its own, and again in a thorough one if it needs that."""
    if current() is ROOT and Tracer not in map(type, trees.leaves((args, options))):
        return function(*args, **options)
    code: Any = _users_code(function)
    thorough = code in _needing_thorough
    ambient = sys.exception()
    while True:
        undo = _undo(args, options)
        try:
            with Session(thorough) as session:
                given = [session.stand_in(x) if type(x) is np.ndarray else x for x in args]
                result = _call(function, given, options, session)
        except Exception as error:
            if thorough or not failures.needs_more_tracers(error, ambient):
                if (explanation := failures.explained(error, ambient)) is error:
                    raise
                raise explanation.with_traceback(error.__traceback__) from None
        else:
            if thorough:
                _needing_thorough.add(code)
            return result
        undo()
        thorough = True


def _undo(args: Sequence[object], options: dict[str, object]) -> Callable[[], None]:
    """A function that forgets what a failed attempt wrote to its arguments, and what it decided."""
    before = [(x, x.parts) for x in trees.leaves((args, options)) if type(x) is Tracer]
    rewind = bookmark()

    def undo() -> None:
        rewind()
        for x, parts in before:
            if x.parts is not parts:
                x.rebind(parts)

    return undo


class _Adapted:
    """A user's callable that runs as a copy, and is otherwise the original."""

    __slots__ = ("__wrapped__", "_is_entry")
    __wrapped__: Function

    def __init__(self, function: object, is_entry: bool = False) -> None:
        object.__setattr__(self, "__wrapped__", function)
        object.__setattr__(self, "_is_entry", is_entry)

    def __call__(self, *args: object, **options: object) -> object:
        session = current_session()
        if self._is_entry or session is None:
            return _enter(self.__wrapped__, args, options)
        return _call(self.__wrapped__, args, options, session)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == _original(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return adapt, (self.__wrapped__,)


def adapt(function: Function) -> Callable[..., Any]:
    """`function`, ready to be called with tracers. Libraries' code, ours included, is unchanged."""
    if type(function) is _Adapted:
        function = function.__wrapped__
    return _Adapted(function, is_entry=True) if _users_code(function) else function
