"""Deciding whether a solve is compiled or eager, and falling back from one to the other."""

from collections.abc import Callable
from typing import Any

from neuralode.adjoints.base import FiniteDiffVJP, VectorizedVJP
from neuralode.errors import EagerRequested, NeedsValues, TraceError, warn_eager
from neuralode.problems import traced, untraced
from neuralode.problems.job import Mode
from neuralode.problems.options import Options
from neuralode.problems.planning import NeedsEagerSteps
from neuralode.problems.running import Backend
from neuralode.problems.solution import Solution
from neuralode.tracing.ir import Var
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current


class _Untraceable(Exception):
    """Carries what tracing one of the user's functions raised."""


def _trace(role: traced.Role, t0: Tracer) -> traced.Prepared:
    try:
        return traced.trace(role)
    except Exception as error:
        raise _Untraceable from error


def solve_in_best_mode(attempt: Callable[[Mode], Solution], options: Options) -> Solution:
    """Call `attempt` in the fastest mode that the options and the user's functions allow."""
    if current().provenance is not None:
        return _eagerly(attempt, options)
    autojacvec, compile = options.sensealg.autojacvec, options.compile
    vectorized = isinstance(autojacvec, VectorizedVJP) and current() is not ROOT
    if autojacvec not in (None, VectorizedVJP()) or (compile is False and not vectorized):
        return _eagerly(attempt, options)
    if compile is False:
        _refuse_staging()
    try:
        return attempt(Mode(_trace, Backend(strict=compile is True) if compile else None))
    except _Untraceable as failure:
        error: Any = failure.__cause__
    except NeedsEagerSteps as reason:
        if compile is True or current().staging:
            raise
        warn_eager(f"This solve takes its steps eagerly. {reason}")
        return attempt(Mode(_trace, None))
    if compile is True or vectorized:
        raise error
    if current().staging:
        raise EagerRequested(*_explained(error)) from error
    return _eagerly(attempt, options, error)


def _explained(error: Exception) -> tuple[str, str, Any]:
    """The cause, the remedy and the user's line."""
    if isinstance(error, TraceError):
        return error.cause, error.remedy, error.line
    return f"Tracing raised {error!r}.", "", None


def _refuse_staging() -> None:
    if current().staging:
        raise EagerRequested(
            'compile=False, or autojacvec="tape" or "finite_diff", makes a solve run eagerly, '
            "but this one is inside compiled code."
        )


def _eagerly(
    attempt: Callable[[Mode], Solution], options: Options, obstacle: Exception | None = None
) -> Solution:
    _refuse_staging()
    differences = isinstance(options.sensealg.autojacvec, FiniteDiffVJP)
    captured: dict[str, list[Var]] = {}
    # Where no tape can follow, differentiating is about to raise, and a warning would be noise.
    warns_first = isinstance(obstacle, NeedsValues) or current() is ROOT

    def warn() -> None:
        if obstacle is not None:
            reason = TraceError(*_explained(obstacle))
            warn_eager(f"This solve runs eagerly, which is much slower. {reason}")

    def prepare(role: traced.Role, t0: Tracer) -> traced.Prepared:
        return untraced.prepare(role, t0, captured.get(role.name, []), differences)

    while True:
        try:
            solution = attempt(Mode(prepare, None, warn if warns_first else lambda: None))
        except untraced.Captures as captures:
            captured.setdefault(captures.name, []).extend(captures.found)
        else:
            warn()
            return solution
