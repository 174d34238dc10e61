"""Telling the user that a program is still compiling, or will be for long."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from neuralode.errors import user_line, user_stacklevel
from neuralode.tracing.ir import Graph

FIRST_NOTICE = 5.0  # seconds
LONGER = 4  # each later notice comes after this many times as long
UNROLLED = 6000  # operations in a row; a step of a solver has far fewer

_log = logging.getLogger("neuralode")
_thread = threading.local()


@lru_cache(maxsize=256)
def _longest(graph: Graph) -> int:
    return max([len(graph.ops), *(_longest(x) for op in graph.ops for x in op.subgraphs())])


def warn_if_unrolled(graph: Graph) -> None:
    if (count := _longest(graph)) >= UNROLLED:
        warnings.warn(
            f"This program has {count:,} operations in a row, so it is slow to compile. A Python "
            "loop whose turns depend on one another is compiled turn by turn: write it with "
            "neuralode.scan, which compiles its body once.",
            stacklevel=user_stacklevel(),
        )


def _notify(done: threading.Event, line: str) -> None:
    passed, due = 0.0, FIRST_NOTICE
    while not done.wait(due - passed):
        _log.warning("neuralode is still compiling, after %g s.%s", due, line and f" {line}")
        passed, due = due, LONGER * due


@contextmanager
def compiling() -> Iterator[None]:
    """Log a notice from another thread if the outermost such block lasts long."""
    if getattr(_thread, "is_compiling", False):
        yield
        return
    done = threading.Event()
    notifier = threading.Thread(target=_notify, args=(done, user_line()), daemon=True)
    try:
        _thread.is_compiling = True
        notifier.start()
        yield
    finally:
        _thread.is_compiling = False
        done.set()
        if notifier.is_alive():
            notifier.join()  # so that a fork soon after finds no other thread
