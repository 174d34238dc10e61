"""Running generated C."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib import resources
from operator import call
from typing import Any

import numpy as np

from neuralode import work
from neuralode.compiler import building
from neuralode.compiler.cpu import lapack
from neuralode.compiler.cpu.composites import calls_routines
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.loops.memory import MARGIN
from neuralode.compiler.runtime import cache as disk
from neuralode.compiler.runtime import system, toolchain
from neuralode.compiler.runtime.executable import STATUS_WORDS, Arena, Executable, aligned_bytes
from neuralode.tracing.ir import Value


class _Launch(ctypes.Structure):
    """As `Launch` in pool.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("run", "io", "frame", "heap", "status")),
        ("capacity", ctypes.c_int),
    )


_Launcher = Callable[[_Launch, work.Tally], int]
_pool: list[tuple[_Launcher, int]] = []
_pools: list[ctypes.CDLL] = []  # never unloaded, since their threads never end


def pool_source() -> str:
    return resources.files(__package__).joinpath("pool.c").read_text("utf-8")


def _thread_pool() -> tuple[_Launcher, int]:
    """The pool's entry point, and its size."""
    if not _pool:
        tools, source = toolchain.find(), pool_source()
        key = toolchain.cache_key(tools, source)
        binary = disk.read(key)
        if binary is None:
            disk.write(key, binary := toolchain.build([source], tools))
        library, api = toolchain.load(binary), ctypes.pythonapi
        size = library.configure(
            system.thread_count(),
            ctypes.c_void_p(threading.main_thread().ident),
            *(api.PyEval_SaveThread, api.PyEval_RestoreThread, api.PyErr_CheckSignals),
        )
        _pools.append(library)
        # Called as Python's own functions are: with the GIL, and raising the error that it leaves.
        kind = ctypes.PYFUNCTYPE(ctypes.c_int, *map(ctypes.POINTER, (_Launch, work.Tally)))
        _pool.append((kind(("launch", library)), size))
    return _pool[0]


class CpuExecutable(Executable):
    def __init__(self, prepared: Lowerable) -> None:
        tools = toolchain.find() if calls_routines(prepared.graph) else toolchain.find().quick()

        def make() -> tuple[bytes, building.LaunchPlan]:
            sources, plan = building.generate(prepared, tools.register_bytes)
            return toolchain.build(sources, tools), plan

        key = toolchain.cache_key(tools, *building.identity(prepared))
        binary, plan = building.cached(key, make)
        super().__init__(prepared, plan)
        library = toolchain.load(binary)
        self.function, self.calls_lapack = library.run, lapack.link(library)
        self.function.restype = None
        self.pool: _Launcher | None
        self.pool, self.threads = _thread_pool() if plan.threads else (None, 1)

    def free_bytes(self) -> int:
        return system.memory_bytes() // 2  # as a rule

    def new_workspace(self) -> "_CpuWorkspace":
        run = self.pool or self.function
        if self.calls_lapack:
            run = lapack.on_one_thread()(run)
        return (_CpuWorkspace if self.pool is None else _MeteredWorkspace)(self, run)


def _reader(view: np.ndarray | None) -> Callable[[], Any]:
    """What copies an output from the arena. One that lies elsewhere is filled in afterwards."""
    if view is None:
        return lambda: None
    return view.copy if view.shape else partial(view.__getitem__, ())


class _CpuWorkspace:
    """Calls the program directly, which suits one too short to need stopping."""

    def __init__(self, program: CpuExecutable, run: Callable[..., Any]) -> None:
        self.function, self.pool, self.plan = program.function, program.pool, program.plan
        self.run = run
        self.output_types, self.first_output = program.output_types, program.first_output
        (main, member), arena = program.plan.memory, Arena(program.types)
        self.arena = arena
        self.status = np.zeros(STATUS_WORDS, np.int32)
        self.frame = aligned_bytes(main.frame + program.threads * member.frame)
        self.row_bytes = main.heap + program.threads * member.heap
        for k, offset in enumerate(arena.offsets):
            arena.table[k] = arena.bytes.ctypes.data + (offset or 0)
        arena.table[self.first_output] = self.status[2:].ctypes.data
        self.held: list[np.ndarray] = []
        self._point_at(len(program.input_types), program.plan.constants)
        self.constants, self.held = self.held, []
        self.frozen: Sequence[Value] | None = None  # the inputs that are in place already
        self.large = [
            (k, t) for k, t in enumerate(self.output_types)
            if arena.views[self.first_output + k] is None and not t.ref
        ]  # fmt: skip
        self.readers = list(map(_reader, arena.views[self.first_output :]))
        self.fresh: dict[int, np.ndarray] = {}  # the large outputs of the call in hand

    def _point_at(self, first: int, values: Sequence[Value]) -> None:
        views, table = self.arena.views, self.arena.table
        for k, value in enumerate(values, first):
            if (view := views[k]) is not None:
                view[...] = value
            else:
                self.held.append(np.require(value, requirements=["C", "A"]))
                table[k] = self.held[-1].ctypes.data

    def grow(self, capacity: int) -> None:
        self.capacity, self.heap = capacity, aligned_bytes(self.row_bytes * capacity + MARGIN)
        io, frame, heap, status = (
            ctypes.c_void_p(x.ctypes.data)
            for x in (self.arena.bytes, self.frame, self.heap, self.status)
        )
        self.arguments = io, frame, heap, ctypes.c_int(capacity), status, self.pool

    def bind(self, values: Sequence[Value], frozen: Sequence[Value]) -> None:
        if frozen is not self.frozen:
            self._point_at(0, frozen)
            self.frozen = None if self.held else frozen  # large arrays are not kept alive
        self._point_at(len(frozen), values)
        for k, type in self.large:
            self.fresh[k] = output = np.empty(type.shape, type.dtype)
            self.arena.table[self.first_output + k] = output.ctypes.data

    def launch(self) -> list[int]:
        self.status.fill(0)
        self.run(*self.arguments)
        return self.status.tolist()[:3]

    def results(self, first: int) -> list[Value]:
        outputs = [*map(call, self.readers[first:])]
        self.held.clear()
        for position, offset, strides in self.plan.stacks:
            (_, *row), dtype, _ = self.output_types[position]
            steps = [stride * dtype.itemsize for stride in strides]
            shape = (self.capacity, *row)
            stack = np.ndarray(shape, dtype, self.heap, offset * self.capacity, steps)
            self.fresh[position] = stack.copy()
        while self.fresh:
            position, array = self.fresh.popitem()
            if position >= first:
                outputs[position - first] = array
        return outputs


class _MeteredWorkspace(_CpuWorkspace):
    """Calls the program through pool.c, which stops it at Ctrl-C or at the limit on its work."""

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        arrays = (x.ctypes.data for x in (self.arena.bytes, self.frame, self.heap, self.status))
        self.job = _Launch(ctypes.cast(self.function, ctypes.c_void_p), *arrays, capacity)

    def launch(self) -> list[int]:
        self.status.fill(0)
        if self.run(self.job, work.tally()):
            raise work.OverLimit
        return self.status.tolist()[:3]
