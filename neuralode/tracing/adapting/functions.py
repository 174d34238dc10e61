"""Calling a function of the user's with tracers, at the lowest level of adaptation that works.

The function and its helpers are the user's own objects. Only the places from which they take a
library's function, a generator or a buffer hold substitutes, until the call returns.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial, update_wrapper
from types import CodeType
from typing import Any

from neuralode.errors import Diverges, TraceError, Unrepeatable, defined_at, listing_trace_errors
from neuralode.tracing import trees
from neuralode.tracing.adapting import draws, failures
from neuralode.tracing.adapting.reach import Reach, runs_users_code
from neuralode.tracing.adapting.rehearsal import IRREVERSIBLE, Call, is_rehearsing, rehearse
from neuralode.tracing.adapting.sessions import Level, Session, current_session, suspended
from neuralode.tracing.adapting.states import FEW, MANY, State
from neuralode.tracing.adapting.stores import replaced
from neuralode.tracing.adapting.substitutes import original_of, substitute
from neuralode.tracing.decisions import bookmark, explorers
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import ROOT, current

Function = Callable[..., object]


@dataclass(eq=False)
class Acquaintance:
    """What is known of some code from earlier calls."""

    level: Level = Level.NAMES
    is_checked: bool = False  # eagerly; staged calls are checked graph by graph


@lru_cache(maxsize=4096)
def _acquaintance(codes: frozenset[CodeType]) -> Acquaintance:
    return Acquaintance()


class Calls:
    """What the outermost adapted calls inside `watching` were, and what they changed."""

    def __init__(self, checks: bool) -> None:
        self.checks, self.session = checks, current_session()
        self.code: set[Acquaintance] = set()
        self.changes: list[tuple[State, State]] = []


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


def _is_to_check(reach: Reach, known: Acquaintance) -> bool:
    if current().staging:
        is_due = _watching.calls is not None and _watching.calls.checks
    else:
        is_due = not (known.is_checked or reach.iterators or current().provenance)
    return is_due and not is_rehearsing() and reach.names.isdisjoint(IRREVERSIBLE)


def _tidy(call: Call, before: State, session: Session) -> State:
    """Take our substitutes out of what the call has stored. The state that is left."""
    old = set(map(id, before.reach.tracers))

    def original(x: object) -> object:
        return session.kept(x) if type(x) is Tracer and id(x) not in old else original_of(x)

    # Those that an enclosing call holds in its own variables are still wanted.
    is_nested = session.outer is not None
    for store, key, value in Reach(*call).places:
        was_there = is_nested and any(
            s.holder is store.holder and contents.get(key) is value
            for s, contents in before.contents.items()
        )
        if not was_there and (found := replaced(value, original)) is not value:
            store.put(key, found)
    return State(Reach(*call), before.largest)


def _attempt(call: Call, before: State, level: Level, checks: bool) -> object:
    session, recorder = Session(before.reach, level), draws.recorder()
    session.solves = [] if checks else None
    substitute(session)
    position = recorder.position if recorder else 0
    with suspended(), session, listing_trace_errors() as raised:
        result = call.function(*call.args, **call.options)
    if (error := failures.swallowed(raised)) is not None:
        raise error
    if before.generators and current().staging and "seed" not in before.reach.names:
        draws.require_recorded(before, position)
    after = _tidy(call, before, session) if before.changes() else None
    if checks:
        rehearse(call, before, session, result)
    calls = _watching.calls
    if after is not None and calls is not None and calls.session is session.outer:
        calls.changes.append((before, after))
    return result


def _enter(function: Function, args: Sequence[object], options: dict[str, object]) -> object:
    if current() is ROOT and Tracer not in map(type, trees.leaves((args, options))):
        return function(*args, **options)
    call, ambient = Call(function, list(args), options), sys.exception()
    reach = Reach(*call)
    known = _acquaintance(frozenset(reach.codes))
    checks, level = _is_to_check(reach, known), known.level
    if reach.consumes:
        if current().staging:
            raise Unrepeatable(
                "The function reads an iterator, whose items compiled code would freeze.",
                "Pass each item as an argument: sciml_train takes batches as data=.",
                defined_at(function).strip(),
            )
        level = max(level, Level.WRITING)  # a second attempt would lose items
    divergence: Exception | None = None
    while True:
        before, rewind = State(reach, MANY if checks else FEW), _bookmark()
        try:
            result = _attempt(call, before, level, checks)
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
                error = divergence or error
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
    known.level, known.is_checked = level, known.is_checked or (checks and not current().staging)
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


def _call(function: Function, /, *args: object, **options: object) -> object:
    return _enter(function, args, options)


def adapt(function: Function) -> Callable[..., Any]:
    """`function`, ready to be called with tracers. Libraries' code, ours included, is unchanged."""
    if type(function) is partial and function.func is _call:
        return function
    if not runs_users_code(function):
        return function
    return update_wrapper(partial(_call, function), function, assigned=(), updated=())
