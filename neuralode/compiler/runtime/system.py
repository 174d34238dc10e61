"""What differs between operating systems: child processes, libraries, the machine's size."""

import ctypes
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

PREFIX = "neuralode-"  # of temporary files and folders
LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
STALE_SECONDS = 600  # a younger library may be one that another process is about to load
NOT_STARTED = 127  # a shell's status for that


def thread_count() -> int:
    """The processors that this process may use, or fewer if OMP_NUM_THREADS says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    available = len(affinity(0)) if affinity else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(asked), available) if asked.isdigit() and int(asked) > 0 else available


def memory_bytes() -> int:
    """All that the machine has."""
    if sys.platform == "win32":
        facts = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(facts)
        return int(facts[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def c_library() -> str:
    """Its version. What was linked against a newer one does not load."""
    if sys.platform == "win32":
        return "ucrt"
    return platform.mac_ver()[0] if sys.platform == "darwin" else " ".join(platform.libc_ver())


def words(command: str) -> list[str]:
    """A command line's. On Windows a backslash is part of a path, and escapes nothing."""
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def call(commands: Sequence[Sequence[str]], folder: str) -> list[subprocess.CompletedProcess[str]]:
    """Run the commands at the same time, with `folder` for their temporary files.

    Each has a process group of its own. Ctrl-C then reaches only Python, whose handler decides,
    and if that raises, a command is ended together with those that it started.
    """
    environment = os.environ | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), folder)
    with ExitStack() as stack:
        running = []
        for command in commands:
            out, err = (
                stack.enter_context(tempfile.TemporaryFile("w+", errors="replace", dir=folder))
                for _ in "12"
            )
            try:
                process = _start(command, out.fileno(), err.fileno(), environment)
                stack.callback(_end, process)
            except OSError as error:
                process = None
                err.write(str(error))
            running.append((command, process, out, err))
        results = []
        for command, process, out, err in running:
            code = NOT_STARTED if process is None else _wait(process)
            out.seek(0)
            err.seek(0)
            results.append(subprocess.CompletedProcess(command, code, out.read(), err.read()))
        return results


def _start(
    command: Sequence[str], out: int, err: int, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    flags, group = 0, None
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    else:
        group = 0
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=err,
        env=environment,
        creationflags=flags,
        process_group=group,
    )


def _wait(process: subprocess.Popen[bytes]) -> int:
    while True:  # on Windows, no signal handler runs during a wait
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.1 if sys.platform == "win32" else None)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    with suppress(OSError):
        if sys.platform == "win32":
            tree = ["taskkill", "/F", "/T", "/PID", str(process.pid)]
            subprocess.run(tree, capture_output=True, creationflags=subprocess.CREATE_NO_WINDOW)
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.2)


def load(binary: bytes, folder: Path | None) -> ctypes.CDLL:
    """Load from a copy of our own, which nothing can truncate or replace while it is mapped.

    It is unloaded when neither the result nor any of its functions is left. The copy has no folder
    of its own, since NFS keeps a deleted file, under another name, for as long as it is in use.
    """
    descriptor, path = tempfile.mkstemp(LIBRARY_SUFFIX, PREFIX, folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(binary)
        library = ctypes.CDLL(path)
    finally:
        if not _remove(path):
            _remove_stale(os.path.dirname(path))
    weakref.finalize(library, _unload, library._handle, path).atexit = False
    return library


def _unload(handle: int, path: str) -> None:
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").FreeLibrary(ctypes.c_void_p(handle))
        _remove(path)
    else:  # with the GIL, so that no thread forks meanwhile
        ctypes.pythonapi["dlclose"](ctypes.c_void_p(handle))


def _remove(path: str | Path) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


@cache
def _remove_stale(folder: str) -> None:
    """Windows deletes no library that is loaded, so each process clears up after earlier ones."""
    for path in Path(folder).glob(f"{PREFIX}*{LIBRARY_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > STALE_SECONDS:
                _remove(path)
