"""Choosing between compiled and eager execution, and warning or raising where compiling fails.

| Who asks | Falls back when                                  | Raises instead with    |
| -------- | ------------------------------------------------ | ---------------------- |
| `solve`  | f cannot be traced                               | `compile=True`         |
| `jit`    | the code needs values, or asks to run eagerly    | `eager_fallback=False` |
| a fit    | the loss cannot be traced                        | `compile=True`         |

All three also fall back where there is no C compiler. A solve inside compiled code cannot fall back
alone: it raises `EagerRequested`, and the `jit` or the fit around it decides.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from neuralode.compiler.runtime.running import run
from neuralode.errors import (
    EagerRequested,
    EagerWarning,
    NeedsValues,
    NoCompiler,
    TraceError,
    Unrepeatable,
    user_stacklevel,
)
from neuralode.tracing.ir import Graph, Value
from neuralode.tracing.traces import ROOT, current, interpret

R = TypeVar("R")

_warned: set[object] = set()
_warned_lock = threading.Lock()


def _warn(message: str, key: object = None) -> None:
    """Issue an `EagerWarning` at the user's line, once for each `key` (default: the message)."""
    key = message if key is None else key
    with _warned_lock:
        if key in _warned:
            return
        _warned.add(key)
    warnings.warn(message, EagerWarning, stacklevel=user_stacklevel())


def check_compile_option(compile: object) -> None:
    if compile not in (True, False, "auto"):
        raise ValueError(f'compile must be True, False or "auto", not {compile!r}.')


class Backend:
    """Runs graphs as native code. Unless `strict`, it interprets them if there is no compiler."""

    def __init__(self, strict: bool) -> None:
        self.strict, self.compiled = strict, True

    def __call__(self, graph: Graph, values: Sequence[Value]) -> list[Value]:
        try:
            return run(graph, values)
        except NoCompiler as error:
            if self.strict:
                raise
            _warn(f"Solving eagerly, which is much slower. {error}", NoCompiler)
        self.compiled = False
        with np.errstate(all="ignore"):
            return interpret(graph, values)


class Mode(NamedTuple):
    """How a solve runs: compiled whole, as eager steps of a traced f, or all eagerly."""

    traced: bool  # whether the user's functions become graphs, or are called at every evaluation
    backend: Backend | None = None  # None: the steps are taken eagerly
    announce: Callable[[], None] = lambda: None  # to be called just before the steps begin

    @property
    def compiled(self) -> bool:
        """Whether all that has run so far was native code."""
        return self.backend is not None and self.backend.compiled


class Untraceable(Exception):
    """Carries what tracing one of the user's functions raised, past all other errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def in_best_mode(attempt: Callable[[Mode], R], compile: bool | str, traced: bool | None) -> R:
    """Call `attempt`, a solve, in the fastest mode that the options and its functions allow.

    `traced` says whether its derivatives need the functions as graphs, forbid that, or do not mind.
    """
    must_trace = bool(traced) and current() is not ROOT
    follows_nans = current().provenance is not None
    if compile is True and traced is False:
        raise EagerRequested(
            'compile=True cannot be met: TapeVJP(compile=False) and "finite_diff" run eagerly.',
            "Leave one of the two out.",
        )
    if follows_nans or traced is False or (compile is False and not must_trace):
        _refuse_staging()
        return attempt(Mode(traced=False))
    if compile is False:
        _refuse_staging()
    try:
        return attempt(Mode(True, Backend(strict=compile is True) if compile else None))
    except Untraceable as failure:
        obstacle = failure.error
    if compile is True or must_trace:
        raise obstacle
    if current().staging:
        raise EagerRequested(*_explained(obstacle)) from obstacle
    return _despite(obstacle, attempt)


def _refuse_staging() -> None:
    if current().staging:
        raise EagerRequested(
            'compile=False, TapeVJP(compile=False) or "finite_diff" makes a solve run eagerly, '
            "but this one is inside compiled code."
        )


def _explained(error: Exception) -> tuple[str, str, str | None]:
    """The cause, the remedy and the user's line."""
    if isinstance(error, TraceError):
        return error.cause, error.remedy, error.line
    return f"Tracing raised {error!r}.", "", None


def _despite(obstacle: Exception, attempt: Callable[[Mode], R]) -> R:
    """Solve eagerly, with a warning that names what could not be traced."""

    def warn() -> None:
        reason = TraceError(*_explained(obstacle))
        _warn(f"This solve runs eagerly, which is much slower. {reason}")

    # Where no tape can follow, differentiating is about to raise, and a warning would be noise.
    warns_first = isinstance(obstacle, NeedsValues) or current() is ROOT
    warns_first &= not isinstance(obstacle, Unrepeatable)  # which the solve will probably refuse
    result = attempt(Mode(False, announce=warn) if warns_first else Mode(False))
    warn()
    return result


def built_or_eager(build: Callable[[], R], eager: R, strict: bool) -> R:
    """What `jit` runs: the function that `build` compiles, or else `eager` with a warning."""
    try:
        return build()
    except (NeedsValues, NoCompiler) as error:
        if strict:
            raise
        _warn(f"This function runs eagerly instead of compiled. {error}")
        return eager


class CompiledOrEager(Generic[R]):
    """What a fit runs: its loss `compiled`, and from the first obstacle on `eager`."""

    def __init__(
        self, compiled: Callable[..., R], eager: Callable[..., R], compile: bool | str
    ) -> None:
        check_compile_option(compile)
        self._eager, self._strict = eager, compile != "auto"
        self._call = compiled if compile else eager

    def __call__(self, *args: object) -> R:
        try:
            return self._call(*args)
        except (TraceError, NoCompiler) as error:
            if self._strict or self._call is self._eager:
                raise
            obstacle = error
        self._call = self._eager
        result = self._call(*args)  # first, since code that fails here too needs no warning
        self.abandon(obstacle)
        return result

    @property
    def is_compiled(self) -> bool:
        return self._call is not self._eager

    def abandon(self, obstacle: Exception) -> None:
        """Run eagerly from now on, unless that is forbidden."""
        if self._strict:
            raise obstacle
        self._call = self._eager
        _warn(
            f"The loss cannot be compiled whole, so it runs eagerly. {obstacle}\n"
            "  Pass compile=False to accept this.",
            key=object(),
        )
