"""Finding a C compiler, and turning source into a loaded library."""

import ctypes
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from neuralode.compiler.runtime import cache as disk
from neuralode.errors import CompileError, NoCompiler

# Never -ffast-math: it deletes the NaN tests that step control relies on.
FLAGS = (
    "-std=gnu11 -O2 -fPIC -pipe -w -fno-math-errno -fno-trapping-math -ffp-contract=fast "
    "-fno-strict-aliasing -fwrapv -fno-stack-protector"
).split()
# Tuning for an AMD processor that it does not know, GCC stores each vector in halves, and the load
# that follows must then wait for both to reach the cache.
WHOLE_VECTORS = ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]


class Toolchain(NamedTuple):
    command: tuple[str, ...]  # with the flags that choose the processor
    register_bytes: int
    identity: str  # the compiler's predefined macros: its version and the processor's features


def _candidates(chosen: str) -> list[list[str]]:
    if chosen:
        return [shlex.split(chosen)]
    found = [[path] for name in ("cc", "gcc", "clang") if (path := shutil.which(name))]
    if importlib.util.find_spec("ziglang"):
        found.append([sys.executable, "-m", "ziglang", "cc"])
    return found


def find() -> Toolchain:
    """The compiler in NEURALODE_CC, else the system's, else that of the `cc` extra."""
    toolchain = _find(os.environ.get("NEURALODE_CC", ""))
    if toolchain is None:
        raise NoCompiler(
            "No working C compiler was found. Install gcc or clang, or neuralode's `cc` extra, "
            "or name one in the environment variable NEURALODE_CC."
        )
    return toolchain


@cache
def _find(chosen: str) -> Toolchain | None:
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    for command in _candidates(chosen):
        targeted = any(flag.startswith(("-march", "-mcpu")) for flag in command)
        for attempt in [command] if targeted else [[*command, native], command]:
            try:
                (result,) = _call([*attempt, "-dM", "-E", "-x", "c", os.devnull])
            except OSError:
                break
            if result.returncode == 0:
                macros = "\n".join(sorted(result.stdout.splitlines()))
                wide = re.search(r"\b__AVX512DQ__\b", macros)
                width = 64 if wide else 32 if "__AVX2__" in macros else 16
                extra = ["-mprefer-vector-width=512"] if wide else []
                if width >= 32 and "__clang__" not in macros:
                    extra += WHOLE_VECTORS
                return Toolchain((*attempt, *extra), width, macros)
    return None


def thread_count() -> int:
    """The processors that this process may use, or fewer if OMP_NUM_THREADS says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    available = len(affinity(0)) if affinity else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(asked), available) if asked.isdigit() and int(asked) > 0 else available


def _call(*commands: list[str]) -> "list[subprocess.CompletedProcess[str]]":
    """Run the commands at the same time.

    Each has a process group of its own. Ctrl-C then reaches only Python, whose handler decides,
    and if that raises, a compiler is ended together with the passes that it started.
    """
    with ExitStack() as stack:
        running = []
        for command in commands:
            out, err = (
                stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in "12"
            )
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, process_group=0
            )
            stack.callback(_end, process)
            running.append((process, out, err))
        results = []
        for process, out, err in running:
            code = process.wait()
            out.seek(0)
            err.seek(0)
            results.append(subprocess.CompletedProcess(process.args, code, out.read(), err.read()))
        return results


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # at which it removes its temporary files
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)


def build(sources: Sequence[str], toolchain: Toolchain) -> bytes:
    """The shared library of `sources`, which are compiled at the same time."""

    def compile(*jobs: list[str]) -> None:
        for result in _call(*([*toolchain.command, *FLAGS, *job] for job in jobs)):
            if result.returncode != 0:
                raise CompileError(
                    f"{toolchain.command[0]} could not build the generated code. Try another "
                    "compiler through NEURALODE_CC, or compile=False. It said:\n"
                    + result.stderr[-2000:]
                )

    with tempfile.TemporaryDirectory(prefix="neuralode-", ignore_cleanup_errors=True) as scratch:
        files = [os.path.join(scratch, f"part{k}.c") for k in range(len(sources))]
        for file, source in zip(files, sources):
            Path(file).write_text(source)
        if len(files) > 1:
            compile(*(["-c", file, "-o", f"{file}.o"] for file in files))
            files = [f"{file}.o" for file in files]
        library = Path(scratch, "program.so")
        compile(["-shared", *files, "-o", str(library), "-lm", "-pthread"])
        return library.read_bytes()


def cache_key(toolchain: Toolchain, *parts: str) -> str:
    """A key that differs between compilers, flags and processors."""
    return disk.key(*toolchain.command, *FLAGS, toolchain.identity, *parts)


def load(binary: bytes) -> ctypes.CDLL:
    """Load from a copy of our own, which nothing can truncate or replace while it is mapped."""
    problem = None
    for place in (None, disk.folder()):  # some systems forbid running code from the first
        try:
            with tempfile.TemporaryDirectory(prefix="neuralode-", dir=place) as scratch:
                path = Path(scratch, "program.so")
                path.write_bytes(binary)
                return ctypes.CDLL(str(path))
        except OSError as error:
            problem = error
    raise CompileError(
        f"Compiled code could not be loaded ({problem}). Set TMPDIR to a folder that has room and "
        "allows execution."
    )
