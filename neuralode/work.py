"""Counting the work of loops, compiled or eager, and cutting it short at a limit.

The unit is roughly one arithmetic operation of compiled code. Unlike the time, the count is the
same on every run and with any number of threads.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

R = TypeVar("R")

UNLIMITED = 2**62
EAGER_TURN = 10**6  # a turn of a loop in Python takes about as long as this much compiled work


class OverLimit(BaseException):
    """Work has passed its limit. Like Ctrl-C, it gets past a user's `except Exception`."""


class Tally(ctypes.Structure):
    """The work of one Python thread. Compiled code adds to it, as `Tally` in pool.c."""

    _fields_ = (("done", ctypes.c_longlong), ("limit", ctypes.c_longlong))
    done: int
    limit: int

    def check(self) -> None:
        if self.done > self.limit:
            raise OverLimit


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.tally = Tally(0, UNLIMITED)


_state = _OfThread()


def tally() -> Tally:
    """That of this thread."""
    return _state.tally


def count_eager_turn() -> None:
    own = _state.tally
    own.done += EAGER_TURN
    own.check()


def measured(call: Callable[[], R], limit: int = UNLIMITED) -> tuple[R, int]:
    """The result of `call` and its work, or `OverLimit` as soon as that is above `limit`."""
    own = _state.tally
    before, outer = own.done, own.limit
    try:
        own.limit = min(outer, before + limit)
        return call(), own.done - before
    finally:
        own.limit = outer


_jobs: dict[Hashable, list[Tally]] = {}  # the parts of each job that is still wanted


@contextmanager
def waiting_for(job: Hashable) -> Iterator[None]:
    """On leaving, as by Ctrl-C, any thread that is still `working_on` the job is cut short."""
    _jobs[job] = []
    try:
        yield
    finally:
        for part in _jobs.pop(job):
            part.done = UNLIMITED + 1


@contextmanager
def working_on(job: Hashable) -> Iterator[None]:
    """Count on a tally of its own, so that ending the job leaves the thread fit for others."""
    outer, _state.tally = _state.tally, Tally(0, UNLIMITED)
    _jobs.get(job, []).append(_state.tally)
    try:
        yield
    finally:
        _state.tally = outer
