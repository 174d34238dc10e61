"""Telling the user that a program is still compiling."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from neuralode.errors import user_line

FIRST_NOTICE = 5.0  # seconds
LONGER = 4  # each later notice comes after this many times as long

_log = logging.getLogger("neuralode")
_thread = threading.local()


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
