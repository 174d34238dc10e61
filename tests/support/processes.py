"""Running code in a Python of its own."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(code, **environment):
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *inherited])} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return output.strip()


@contextmanager
def signalled(handler=signal.default_int_handler, number=signal.SIGINT, times=1):
    """Send this process a signal every so often."""
    over, before = threading.Event(), signal.signal(number, handler)

    def send():
        for _ in range(times):
            if not over.wait(0.2):
                os.kill(os.getpid(), number)

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        over.set()
        sender.join()
        signal.signal(number, before)
