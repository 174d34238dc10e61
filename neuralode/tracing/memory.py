"""Whether traced functions change what they read next time, which a graph cannot follow.

They are traced again from each state that one of their paths left. A counter or a log leaves the
graphs as they were, and a flag does not.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from neuralode.errors import TraceError
from neuralode.tracing.adapting.functions import Calls, watching
from neuralode.tracing.adapting.rehearsal import silenced
from neuralode.tracing.adapting.sessions import Level
from neuralode.tracing.adapting.states import State
from neuralode.tracing.adapting.stores import ClassStore, SequenceStore, may_remove
from neuralode.tracing.branching import Traced
from neuralode.tracing.ir import Value, Var
from neuralode.tracing.tracer import Tracer

MOST_STATES = 8
MANY_CALLS = 10_007  # a prime, so that a report at every hundredth call is not due
Retrace = Callable[[Callable[[], None]], Traced]  # calls its argument before each path
_Change = tuple[State, State]


def _edits(change: _Change) -> Iterator[tuple[partial[None], object, object]]:
    """For each place that changed: how to set it, and what it held before and after."""
    before, after = change
    old = {id(store.holder): contents for store, contents in before.contents.items()}
    for store, contents in after.contents.items():
        for key, value in contents.items():
            if (was := old.get(id(store.holder), contents).get(key)) is not value:
                yield partial(store.put, key), was, value


def _trends(change: _Change) -> Iterator[Callable[[], None]]:
    """For each counter, log or queue that changed: how to set it as it would be much later."""
    classes = [x for store, x in change[0].contents.items() if isinstance(store, ClassStore)]
    for put, old, new in _edits(change):
        if old is None:  # an instance's counter may start as its class's
            old = next((x[put.args[0]] for x in classes if put.args[0] in x), None)
        if type(old) is type(new) is int:
            yield partial(put, new + 10**6 * (new - old))
    earlier = {id(store.holder): contents for store, contents in change[0].contents.items()}
    for store, contents in change[1].contents.items():
        items, was = list(contents.values()), earlier.get(id(store.holder))
        if not isinstance(store, SequenceStore) or was is None or not may_remove():
            continue
        if len(items) > len(was):
            yield partial(store.holder.extend, items[len(was) :] * MANY_CALLS)
        elif 0 < len(items) < len(was):
            yield partial(store.reset, {0: items[0] if items[0] is was[0] else items[-1]})


def _is_set_up(change: _Change) -> bool:
    """Whether the call made a buffer or a table, as it would only once."""
    kinds = (Tracer, int, float, str, np.generic)
    return any(old is None and not isinstance(new, kinds) for _, old, new in _edits(change))


def _is_same(a: Value, b: Value, has_buffers: bool) -> bool:
    if a is b or type(a) is Var or type(b) is Var:
        return a is b
    return bool(has_buffers and a.shape) or a.tobytes() == b.tobytes()


def undo(changes: Sequence[_Change]) -> None:
    """Put back what some calls changed."""
    for before, _ in reversed(changes):
        before.restore_values()
        before.restore_tracers()


def watched(trace: Retrace, checks: bool) -> tuple[Traced, Calls]:
    """Trace a function, each path from the same state, which a failure leaves as it was."""
    undone = 0

    def start() -> None:
        nonlocal undone
        undo(calls.changes[undone:])
        undone = len(calls.changes)

    with watching(checks) as calls:
        try:
            return trace(start), calls
        except Exception:
            start()
            raise


def remembers(functions: Sequence[tuple[Retrace, Calls]]) -> bool | None:
    """Whether what the functions changed alters the graph of one. `None` if one may: it reads a
    traced value that was kept, which only a cache does harmlessly."""
    calls = [c for _, c in functions]
    changes = [change for c in calls for change in c.changes]
    if not changes:
        return False
    has_buffers = any(known.level is Level.THOROUGH for c in calls for known in c.code)

    def enter(change: _Change | None, much_later: bool = False) -> None:
        undo(changes)
        if change is not None:
            change[1].restore_values()
            for advance in _trends(change) if much_later else ():
                advance()

    starts: list[_Change | None] = [] if any(map(_is_set_up, changes)) else [None]
    starts += changes[:: -(-len(changes) // MOST_STATES)]
    try:
        with watching(checks=False), silenced():
            for retrace, _ in functions:
                first, *others = [retrace(partial(enter, change)) for change in starts]
                try:
                    if any(_trends(changes[0])):
                        others.append(retrace(partial(enter, changes[0], True)))
                except TraceError:
                    raise
                except Exception:  # a limit on the number of calls
                    pass
                for other in others:
                    pairs = zip(first.captured, other.captured)
                    if other.graph != first.graph or not all(
                        _is_same(a, b, has_buffers) for a, b in pairs
                    ):
                        return True
    except TraceError:
        return None
    finally:
        undo(changes)
        for _, after in changes:
            after.restore_values()
    return False
