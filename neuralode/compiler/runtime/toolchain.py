"""Finding a C compiler, and turning source into a loaded library."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from neuralode.compiler.runtime import cache as disk
from neuralode.compiler.runtime import system
from neuralode.errors import CompileError, NoCompiler

T = TypeVar("T")

# Never -ffast-math: it deletes the NaN tests that step control relies on.
FLAGS = (
    "-std=gnu11 -O2 -fPIC -pipe -w -fno-math-errno -fno-trapping-math -ffp-contract=fast "
    "-fno-strict-aliasing -fwrapv -fno-stack-protector"
).split()
# Generated loops are already tiled and in vectors. With these, GCC takes a third less time than at
# -O2, for code that is as fast. The second flag fuses products with sums.
QUICK = (
    "-O1 -fexpensive-optimizations -fcaller-saves -fpeephole2 -finline-small-functions "
    "-falign-functions -falign-loops"
).split()
# Tuning for an AMD processor that it does not know, GCC stores each vector in halves, and the load
# that follows must then wait for both to reach the cache.
WHOLE_VECTORS = ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]
# On Windows, GCC takes the stack to be aligned for wide vectors, and does not align it.
UNALIGNED_STACK = "-Wa,-muse-unaligned-vector-move"
_TRIAL = "#include <setjmp.h>\nint run(void) { return 0; }\n"


class Toolchain(NamedTuple):
    command: tuple[str, ...]  # with the flags that choose the processor
    register_bytes: int
    identity: str  # the compiler's predefined macros: its version and the processor's features

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.identity

    def quick(self) -> "Toolchain":
        """For a program that has no routines written by hand."""
        if self.defines("__clang__"):
            return self
        return self._replace(command=_with_defaults(self.command, QUICK))


def find() -> Toolchain:
    """The compiler in NEURALODE_CC, else the system's, else that of the `cc` extra."""
    chosen = os.environ.get("NEURALODE_CC", "")
    toolchain = _find(chosen)
    if toolchain is None:
        others = "" if sys.platform == "win32" else "gcc or clang, or "
        raise NoCompiler(
            f"No working C compiler was found. Install {others}neuralode's `cc` extra, "
            "or name one in the environment variable NEURALODE_CC."
        )
    if "#define __FINITE_MATH_ONLY__ 1" in toolchain.identity:
        raise CompileError(
            f"NEURALODE_CC is {chosen!r}, which deletes the tests for NaN that solvers rely on. "
            "Leave out -Ofast, -ffast-math and -ffinite-math-only."
        )
    return toolchain


@cache
def _find(chosen: str) -> Toolchain | None:
    if chosen:
        return describe(system.words(chosen))
    for command in _system_compilers():
        if (toolchain := describe(command)) and _links(toolchain):
            return toolchain
    has_zig = importlib.util.find_spec("ziglang")  # it brings its own linker and C library
    return describe([sys.executable, "-m", "ziglang", "cc"]) if has_zig else None


def _system_compilers() -> Iterator[list[str]]:
    # What Windows has on its path came with some other program, and is often for another target.
    names = () if sys.platform == "win32" else ("cc", "gcc", "clang")
    return ([path] for name in names if (path := shutil.which(name)))


def _links(toolchain: Toolchain) -> bool:
    """Many machines have a compiler but not the C library's headers, or no linker."""
    try:
        _in_a_folder(partial(_build, [_TRIAL], toolchain))
    except _Refused:
        return False
    return True


def describe(command: Sequence[str]) -> Toolchain | None:
    """The compiler that `command` runs, set for this processor unless it names another."""
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    targeted = any(flag.startswith(("-march", "-mcpu")) for flag in command)
    for attempt in [command] if targeted else [[*command, native], command]:
        if macros := _in_a_folder(partial(_macros, attempt)):
            plain = Toolchain(tuple(attempt), 16, macros)
            width = 64 if plain.defines("__AVX512DQ__") else 32 if plain.defines("__AVX2__") else 16
            extra = ["-mprefer-vector-width=512"] * (width == 64)
            if width >= 32 and not plain.defines("__clang__"):
                extra += WHOLE_VECTORS + [UNALIGNED_STACK] * plain.defines("_WIN32")
            return Toolchain(_with_defaults(attempt, extra), width, macros)
    return None


def _macros(command: Sequence[str], folder: str) -> str:
    (empty := Path(folder, "empty.c")).touch()
    (result,) = system.call([[*command, "-dM", "-E", str(empty)]], folder)
    return "" if result.returncode else "\n".join(sorted(result.stdout.splitlines()))


def _with_defaults(command: Sequence[str], flags: Sequence[str]) -> tuple[str, ...]:
    """`command`, and those of `flags` on whose option it is silent."""

    def option(flag: str) -> str:
        return "-O" if flag.startswith("-O") else re.sub("(?<=^-[fm])no-|=.*", "", flag)

    given = set(map(option, command))
    return (*command, *(flag for flag in flags if option(flag) not in given))


def _anywhere(work: Callable[[Path | None], T], failure: str) -> T:
    """Do `work` in the temporary folder or, if that is full or forbids it, in the cache's."""
    try:
        return work(None)
    except OSError as error:
        problem = error
    if (place := disk.folder()) is not None:
        try:
            return work(place)
        except OSError as error:
            problem = error
    raise CompileError(
        f"{failure} ({problem}). Set TMPDIR to a folder that has room and allows execution."
    )


def _in_a_folder(work: Callable[[str], T]) -> T:
    def attempt(place: Path | None) -> T:
        with tempfile.TemporaryDirectory("", system.PREFIX, place, True) as folder:
            return work(os.path.abspath(folder))

    return _anywhere(attempt, "There is no folder in which to compile")


class _Refused(Exception):
    """The compiler failed, and said this."""


def _build(sources: Sequence[str], toolchain: Toolchain, folder: str) -> bytes:
    def compile(*jobs: list[str]) -> None:
        command = _with_defaults(toolchain.command, FLAGS)
        for result in system.call([[*command, *job] for job in jobs], folder):
            if result.returncode != 0:
                raise _Refused(result.stderr[-2000:])

    files = [os.path.join(folder, f"part{k}.c") for k in range(len(sources))]
    for file, source in zip(files, sources):
        Path(file).write_bytes(source.encode())
    if len(files) > 1:
        compile(*(["-c", file, "-o", f"{file}.o"] for file in files))
        files = [f"{file}.o" for file in files]
    on_windows = toolchain.defines("_WIN32")
    library = Path(folder, "program.dll" if on_windows else "program.so")
    compile(["-shared", *files, "-o", str(library), *([] if on_windows else ["-lm", "-pthread"])])
    return library.read_bytes()


def build(sources: Sequence[str], toolchain: Toolchain) -> bytes:
    """The shared library of `sources`, which are compiled at the same time."""
    try:
        return _in_a_folder(partial(_build, sources, toolchain))
    except _Refused as said:
        raise CompileError(
            f"{toolchain.command[0]} could not build the generated code. Try another compiler "
            f"through NEURALODE_CC, or compile=False. It said:\n{said}"
        ) from None


def cache_key(toolchain: Toolchain, *parts: str) -> str:
    """A key that differs between compilers, flags, processors and C libraries."""
    return disk.key(*toolchain.command, *FLAGS, toolchain.identity, system.c_library(), *parts)


def load(binary: bytes) -> ctypes.CDLL:
    """A library that `build` made. It stays loaded while it or one of its functions is kept."""
    return _anywhere(partial(system.load, binary), "Compiled code could not be loaded")
