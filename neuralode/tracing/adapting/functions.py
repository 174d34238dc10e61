"""Calling a function of the user's with tracers, at the lowest level of adaptation that works.

The function and its helpers are the user's own objects. Only the places from which they take a
library's function, a generator or a buffer hold substitutes, until the call returns.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial, update_wrapper
from types import CodeType
from typing import Any

import numpy as np

from neuralode.errors import (
    Diverges,
    NeedsValues,
    TraceError,
    Unrepeatable,
    defined_at,
    listing_trace_errors,
)
from neuralode.tracing import trees
from neuralode.tracing.adapting import draws, failures, scipy_calls
from neuralode.tracing.adapting.hidden_state import Taken
from neuralode.tracing.adapting.reach import Reach, runs_users_code
from neuralode.tracing.adapting.rehearsal import IRREVERSIBLE, Invocation, is_rehearsing, rehearse
from neuralode.tracing.adapting.sessions import Level, Session, current_session, suspended
from neuralode.tracing.adapting.states import FEW, MANY, State
from neuralode.tracing.adapting.stores import replaced
from neuralode.tracing.adapting.substitutes import original_of, substitute
from neuralode.tracing.decisions import bookmark, explorers
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import on_device
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current

Function = Callable[..., object]


@dataclass(eq=False)
class Acquaintance:
    """What is known of some code from earlier calls."""

    level: Level = Level.NAMES
    # The kinds of arguments at which it was checked eagerly. Staged calls go graph by graph.
    checked: set[Hashable] = field(default_factory=set)
    has_diverged: bool = False  # from plain Python: then no eager call is taken on trust
    keeps_values: bool = False  # whether it has stored a traced value for later


@lru_cache(maxsize=4096)
def _acquaintance(codes: frozenset[CodeType]) -> Acquaintance:
    return Acquaintance()


class Calls:
    """What the outermost adapted calls inside `watching` were, and what they changed."""

    def __init__(self, checks: bool) -> None:
        self.checks, self.session = checks, current_session()
        self.code: set[Acquaintance] = set()
        self.changes: list[tuple[State, State]] = []
        self.written: list[Value] = []  # what they left in the arrays that they captured


class _Watching(threading.local):
    calls: Calls | None = None


_watching = _Watching()


@contextmanager
def watching(checks: bool) -> Iterator[Calls]:
    """With `checks`, each call that is staged meanwhile is compared with plain Python."""
    outer, _watching.calls = _watching.calls, Calls(checks)
    try:
        yield _watching.calls
    finally:
        _watching.calls = outer


def _is_to_check(reach: Reach, known: Acquaintance, kinds: Hashable) -> bool:
    if current().staging:
        is_due = _watching.calls is not None and _watching.calls.checks
    else:
        is_trusted = kinds in known.checked and not known.has_diverged
        is_due = not (is_trusted or reach.iterators or reach.draws_for_good or current().provenance)
    return is_due and not is_rehearsing() and reach.names.isdisjoint(IRREVERSIBLE)


def _tidy(call: Invocation, before: State, session: Session) -> State:
    """Take our substitutes out of what the call has stored. The state that is left."""
    old = set(map(id, before.reach.tracers))

    def original(x: object) -> object:
        return session.kept(x) if type(x) is Tracer and id(x) not in old else original_of(x)

    # Those that an enclosing call holds in its own variables are still wanted.
    is_nested = session.outer is not None
    for store, key, value in Reach(*call).places:
        was_there = is_nested and before.held(store, key, value)
        if not was_there and (found := replaced(value, original)) is not value:
            store.put(key, found)
    return State(Reach(*call), before.largest)


def _attempt(
    call: Invocation, before: State, level: Level, checks: bool, known: Acquaintance, taken: Taken
) -> object:
    session, recorder = Session(before.reach, level), draws.recorder()
    may_reuse = (
        known.keeps_values and not current().staging and _is_to_check(before.reach, known, None)
    )
    session.solves = [] if checks or may_reuse else None
    substitute(session, taken)
    position = recorder.position if recorder else 0
    with suspended(), session, listing_trace_errors() as raised:
        result = call.function(*call.args, **call.options)
    if (error := failures.swallowed(raised)) is not None:
        raise error
    if before.generators and current().staging and not before.reach.may_reseed:
        draws.require_recorded(before, position, defined_at(call.function).strip())
    written = session.written() + before.written()
    after = _tidy(call, before, session) if before.changes() else None
    stored = after and {id(x) for x in after.reach.tracers} - set(map(id, before.reach.tracers))
    known.keeps_values |= bool(stored and session.has_solved)
    if checks or (may_reuse and not stored):
        rehearse(call, before, session, result)
    calls = _watching.calls
    if calls is not None and calls.session is session.outer:
        calls.changes += [] if after is None else [(before, after)]
        calls.written += written
    return result


def _require_compilable(function: Function, reach: Reach) -> None:
    """Refuse, before it runs, what tracing would get wrong without failing."""
    if reach.consumes:
        raise Unrepeatable(
            "The function reads an iterator, whose items compiled code would freeze.",
            "Pass each item as an argument: sciml_train takes batches as data=.",
            defined_at(function).strip(),
        )
    if "FloatingPointError" in reach.names and "raise" in reach.names:
        raise NeedsValues(
            "The function waits for NumPy's FloatingPointError, which compiled code never raises.",
            "Test the result with np.isfinite.",
            defined_at(function).strip(),
        )


def _enter(function: Function, args: Sequence[object], options: dict[str, object]) -> object:
    tracers = [x for x in trees.leaves((args, options)) if type(x) is Tracer]
    if current() is ROOT and not tracers:
        return function(*args, **options)
    for x in tracers:
        x.is_python |= x.weak and not x.shape
    kinds = tuple([(x.is_constant, x.ndim, x.real_dtype) for x in tracers])
    call, ambient = Invocation(function, list(args), options), sys.exception()
    reach = Reach(*call)
    known = _acquaintance(frozenset(reach.codes))
    checks, level = _is_to_check(reach, known, kinds), known.level
    if current().staging:
        _require_compilable(function, reach)
    taken: Taken = {}
    divergence: Exception | None = None
    while True:
        before, rewind = State(reach, MANY if checks else FEW), _bookmark()
        try:
            result = _attempt(call, before, level, checks, known, taken)
            break
        except Exception as raised:
            error = failures.explained(raised, ambient)
            if failures.is_uncaught(raised, ambient):
                pass
            elif type(error) is Diverges and not error.is_final and _may_go_bare(level):
                level, divergence = Level.BARE, error
            elif not divergence and level < Level.THOROUGH and failures.needs_more_tracers(error):
                level = Level(level + 1)
            else:
                error = divergence or draws.blamed(error)
                known.has_diverged |= type(error) is Diverges
                if isinstance(error, TraceError):
                    error.is_final = True
                    error.announce()  # to the function around this one, which may catch it
                    before.restore()  # for the eager run that may follow
                if error is raised:
                    raise
                raise error.with_traceback(raised.__traceback__) from None
        rewind()
        before.restore()
        reach = Reach(*call)  # with any module that the attempt imported
    known.level = level
    if checks and not current().staging:
        known.checked.add(kinds)
    if _watching.calls is not None:
        _watching.calls.code.add(known)
    return result


def _may_go_bare(level: Level) -> bool:
    """Whether our substitutes may be to blame, and no other path has been traced with them."""
    return level is not Level.BARE and not any(trace.script for trace in explorers())


def _bookmark() -> Callable[[], None]:
    """A function that forgets what a failed attempt decided and drew."""
    rewind, recorder = bookmark(), draws.recorder()
    position = recorder.position if recorder else 0

    def both() -> None:
        rewind()
        if recorder:
            recorder.rewind(position)

    return both


@contextmanager
def releasing() -> Iterator[None]:
    """Around an eager derivative: the tracers that its function has stored become arrays."""
    if current() is not ROOT:
        yield
        return
    with watching(checks=False) as calls:
        yield

    def released(x: object) -> object:
        is_plain = type(x) is Tracer and x.known() is not None and not on_device(x.parts)
        return np.array(x.known())[()] if is_plain else x  # type: ignore[attr-defined]

    for before, after in calls.changes:
        for store, key, value in after.reach.places:
            found = replaced(value, released)
            if (
                found is not value
                and store.get(key) is value
                and not before.held(store, key, value)
            ):
                store.put(key, found)


def _call(function: Function, /, *args: object, **options: object) -> object:
    return _enter(function, args, options)


def adapt(function: Function) -> Callable[..., Any]:
    """`function`, ready to be called with tracers. Libraries' code, ours included, is unchanged."""
    if type(function) is partial and function.func is _call:
        return function
    if not runs_users_code(function):
        return scipy_calls.called_directly(function)
    return update_wrapper(partial(_call, function), function, assigned=(), updated=())
