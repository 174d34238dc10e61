"""What CuPy lacks of the CUDA driver: modules that unload, and graphs with loops and branches."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from neuralode.tracing import devices

CONDITIONALS_SINCE = 12080  # the first driver whose graphs have branches with an `else`
_OUT_OF_MEMORY, _MAX_DYNAMIC_SHARED_BYTES, _CONDITIONAL_NODE, _RELAXED = 2, 8, 13, 2
_NOT_READY = 600
_COPY_NODE, _DEVICE_MEMORY = 1, 2
_PLAIN_NODES = (0, 2, 5)  # a kernel, a fill, and nothing
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # its two ports, and its type


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def _check(name: str, code: int) -> None:
    if code:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(code, byref(text))
        kind = MemoryError if code == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"The CUDA driver failed in {name}: {(text.value or b'').decode()}.")


def _made(name: str, *arguments: object) -> c_void_p:
    """The handle that a function returns through its first argument."""
    _call(name, byref(handle := c_void_p()), *arguments)
    return handle


def _own(owner: object, release: str, handle: c_void_p) -> None:
    """Release `handle` with its owner, but not at exit or in a child, where the driver is gone."""

    def finish(process: int) -> None:
        if process == os.getpid():
            getattr(_library(), release)(handle)

    weakref.finalize(owner, finish, os.getpid()).atexit = False


@cache
def version() -> int:
    _call("cuDriverGetVersion", byref(found := c_int()))
    return found.value


def is_idle(stream: int) -> bool:
    """Other threads run meanwhile."""
    code = _library().cuStreamQuery(c_void_p(stream))
    if code != _NOT_READY:
        _check("cuStreamQuery", code)
    return not code


_dropped: list[tuple[c_void_p, c_void_p]] = []  # modules that nothing uses, with their contexts


def _unload_dropped() -> None:
    while _dropped:
        try:
            context, module = _dropped.pop()
        except IndexError:  # another thread took it
            return
        if not _library().cuCtxPushCurrent_v2(context):
            try:
                _library().cuModuleUnload(module)
            finally:
                _made("cuCtxPopCurrent_v2")


class LoadedModule:
    """A binary or PTX, on the current device. Its kernels last as long as it does.

    A dropped one is unloaded when the next is loaded. Unloading may wait for the GPU, as loading
    does, and the collector can run on any thread, in a child process, or during a capture.
    """

    def __init__(self, binary: bytes) -> None:
        devices.cupy().cuda.runtime.free(0)  # makes the device's context current in this thread
        _unload_dropped()
        self.handle = _made("cuModuleLoadData", binary)
        weakref.finalize(self, _dropped.append, (_made("cuCtxGetCurrent"), self.handle))

    def kernel(self, name: str, fast_bytes: int) -> c_void_p:
        function = _made("cuModuleGetFunction", self.handle, name.encode())
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, fast_bytes)
        return function


class _KernelParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),  # of the grid, a block and its shared memory
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _ConditionalParameters(ctypes.Structure):
    _fields_ = (
        ("node_type", c_int * 4),
        ("handle", c_void_p),
        ("repeats", c_int),
        ("size", c_uint),
        ("bodies", ctypes.POINTER(c_void_p)),
        ("context", c_void_p),
        ("reserved", c_uint64 * 26),
    )


class KernelCall(NamedTuple):
    """Each argument is an address or a small positive number."""

    kernel: c_void_p
    blocks: int
    threads: int
    fast_bytes: int
    arguments: Sequence[int]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.blocks, 1, 1, self.threads, 1, 1, self.fast_bytes

    def pointers(self) -> "ctypes.Array[c_uint64]":
        """The address of each argument, and behind those the arguments themselves."""
        count = len(self.arguments)
        table = (c_uint64 * (2 * count))()
        start = ctypes.addressof(table) + 8 * count
        table[:] = [*range(start, start + 8 * count, 8), *self.arguments]
        return table

    def launch(self, stream: int) -> None:
        _call("cuLaunchKernel", self.kernel, *self.sizes, c_void_p(stream), self.pointers(), None)

    def launcher(self, cooperative: bool) -> Callable[[int], None]:
        """`launch`, for many calls. The blocks of a `cooperative` one may wait for each other."""
        name = "cuLaunchCooperativeKernel" if cooperative else "cuLaunchKernel"
        function, before = getattr(_library(), name), (self.kernel, *self.sizes)
        after = (self.pointers(),) if cooperative else (self.pointers(), None)
        return lambda stream: _check(name, function(*before, c_void_p(stream), *after))


class CudaGraph:
    """A graph being built. Each `add` takes the nodes to wait for, and returns the new one."""

    def __init__(self, handle: c_void_p | None = None) -> None:
        self.handle = handle or _made("cuGraphCreate", 0)
        self._kernels: set[int | None] = set()
        if handle is None:
            _own(self, "cuGraphDestroy", self.handle)

    def _add(self, name: str, after: Sequence[c_void_p], what: object) -> c_void_p:
        return _made(name, self.handle, (c_void_p * len(after))(*after), c_size_t(len(after)), what)

    def add_kernel(self, after: Sequence[c_void_p], call: KernelCall, waits: bool) -> c_void_p:
        """One that `waits` for earlier kernels by itself is started before they end."""
        pointers = call.pointers()
        parameters = _KernelParameters(call.kernel, call.sizes, ctypes.addressof(pointers))
        early = [x for x in after if waits and x.value in self._kernels]
        node = self._add(
            "cuGraphAddKernelNode", [x for x in after if x not in early], byref(parameters)
        )
        for x in early:
            edge = byref(x), byref(node), _PROGRAMMATIC_EDGE
            _call("cuGraphAddDependencies_v2", self.handle, *edge, c_size_t(1))
        self._kernels.add(node.value)
        return node

    def add_captured(
        self, after: Sequence[c_void_p], stream: int, work: Callable[[], None]
    ) -> list[c_void_p]:
        """Add what `work` queues on an idle stream. Returns the last of its nodes."""
        queue, earlier = c_void_p(stream), (c_void_p * len(after))(*after)
        _call(
            "cuStreamBeginCaptureToGraph",
            queue,
            self.handle,
            earlier,
            None,
            c_size_t(len(after)),
            _RELAXED,
        )
        try:
            work()
            state, nodes, count = c_int(), ctypes.POINTER(c_void_p)(), c_size_t()
            _call(
                "cuStreamGetCaptureInfo_v2",
                queue,
                byref(state),
                None,
                None,
                byref(nodes),
                byref(count),
            )
            return [c_void_p(nodes[k]) for k in range(count.value)]
        finally:
            _call("cuStreamEndCapture", queue, byref(c_void_p()))

    def new_condition(self) -> int:
        context = _made("cuCtxGetCurrent")
        return _made("cuGraphConditionalHandleCreate", self.handle, context, 0, 0).value or 0

    def add_conditional(
        self, after: Sequence[c_void_p], condition: int, repeats: bool, bodies: int
    ) -> tuple[c_void_p, list["CudaGraph"]]:
        """Also returns the empty bodies."""
        parameters = _ConditionalParameters((_CONDITIONAL_NODE,), condition, repeats, bodies)
        parameters.context = _made("cuCtxGetCurrent")
        node = self._add("cuGraphAddNode", after, byref(parameters))
        return node, [CudaGraph(c_void_p(parameters.bodies[k])) for k in range(bodies)]


def can_be_captured(stream: int, work: Callable[[], None]) -> bool:
    """Whether what `work` queues on an idle stream may stand in a graph's loops and branches."""
    queue, graph, count = c_void_p(stream), c_void_p(), c_size_t()
    _call("cuStreamBeginCapture_v2", queue, _RELAXED)
    try:
        work()
    except RuntimeError:  # it waited for the stream, or else will fail again outside a capture
        return False
    finally:
        failed = _library().cuStreamEndCapture(queue, byref(graph))
        if not failed:
            _own(owner := CudaGraph(graph), "cuGraphDestroy", graph)
    if failed:
        return False
    _call("cuGraphGetNodes", owner.handle, None, byref(count))
    _call("cuGraphGetNodes", owner.handle, nodes := (c_void_p * count.value)(), byref(count))
    return all(_stays_on_the_gpu(c_void_p(node)) for node in nodes)


def _stays_on_the_gpu(node: c_void_p) -> bool:
    _call("cuGraphNodeGetType", node, byref(kind := c_int()))
    if kind.value != _COPY_NODE:
        return kind.value in _PLAIN_NODES
    _call("cuGraphMemcpyNodeGetParams", node, copy := (c_int * 50)())
    return copy[8] == copy[30] == _DEVICE_MEMORY  # the kinds of its source and its target


class ReadyGraph:
    """A graph that can be launched."""

    def __init__(self, graph: CudaGraph) -> None:
        self.handle = _made("cuGraphInstantiateWithFlags", graph.handle, c_uint64(0))
        _own(self, "cuGraphExecDestroy", self.handle)

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self.handle, c_void_p(stream))
