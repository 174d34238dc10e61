"""Counting the work of a GPU program, and stopping it at a limit or at Ctrl-C.

Its threads run side by side, so its work is that of its `LONGEST` loop in one thread, plus a price
for each kernel that its loops have `LAUNCHED`. Every loop ends once that is above the `LIMIT`.
These are 64-bit words of its status, as in prelude.h.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from neuralode import work
from neuralode.compiler.runtime import driver
from neuralode.tracing import devices

LIMIT, LONGEST, LAUNCHED = 3, 4, 5
KERNEL_WORK = 8192
SPINNING_SECONDS, LONGEST_NAP = 0.1, 0.02
_BELOW_ANY_WORK = np.array([-1], np.int64)


@contextmanager
def metered(status: np.ndarray) -> Iterator[None]:
    """Around a launch that starts from `status` and leaves its own there. One that was cut short
    raises, and one that must be repeated with longer stacks is not counted."""
    tally, words = work.tally(), status.view(np.int64)
    before = tally.done
    words.fill(0)
    words[LIMIT] = tally.limit - before
    yield
    tally.done += int(words[LONGEST] + words[LAUNCHED])
    tally.check()
    if status[0]:
        tally.done = before


def count_launch() -> None:
    """For a kernel that the host launches itself."""
    tally = work.tally()
    tally.done += KERNEL_WORK
    tally.check()


def wait(stream: Any) -> None:
    """Unlike the driver's own wait, this lets signal handlers run."""
    start, tally = time.perf_counter(), work.tally()
    while not driver.is_idle(stream.ptr):
        if (waited := time.perf_counter() - start) > SPINNING_SECONDS:
            tally.check()  # another thread may have given up this one's job
            time.sleep(min(waited / 200, LONGEST_NAP))


@cache
def side_stream(device: int) -> Any:
    """It must exist before a program starts, since making one may wait for the GPU."""
    return devices.cupy().cuda.Stream(non_blocking=True)


def stop(stream: Any, status: Any) -> None:
    """End the program on `stream`. If it has yet to start, it will overwrite the first limit."""
    limit, side = status.data + 8 * LIMIT, side_stream(status.device.id)
    while not driver.is_idle(stream.ptr):
        limit.copy_from_host_async(_BELOW_ANY_WORK.ctypes.data, 8, side)
        side.synchronize()
        time.sleep(0.001)
