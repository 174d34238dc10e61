"""Calling cuSOLVER and cuBLAS. CuPy finds them, but its wrappers refuse a stream in capture."""

import threading
import weakref
from collections.abc import Sequence
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p
from functools import cache

import numpy as np

from neuralode.tracing import devices

WAIT_FOR_THE_GPU = ("syevd", "gesvd")  # they do part of their work on the host
BLAS_BYTES = 2**22  # given to cuBLAS, which would otherwise allocate inside a graph
_ALLOCATION_FAILED = {"cusolver": 2, "cublas": 3}
_WITH_VECTORS, _LOWER, _UPPER, _LEFT = 1, 0, 1, 0
_thread = threading.local()


@cache
def _library(name: str) -> CDLL:
    cupy = devices.cupy()
    try:
        if int(cupy.__version__.partition(".")[0]) < 14:
            return CDLL(getattr(cupy.cuda, name).__file__)  # a search goes on in what it links to
        from cuda.pathfinder import load_nvidia_dynamic_lib  # as CuPy does, so both get the same

        return CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise devices.missing_library(f"Matrices of this size need {name}", name, error) from error


def _call(library: str, name: str, *arguments: object) -> None:
    if status := getattr(_library(library), library + name)(*arguments):
        kind = MemoryError if status == _ALLOCATION_FAILED[library] else RuntimeError
        raise kind(f"{library}{name} failed with the status {status}.")


class _Handle:
    """A library's state, with memory that a captured call goes on using."""

    def __init__(self, library: str) -> None:
        prefix, suffix = ("Dn", "") if library == "cusolver" else ("", "_v2")
        self.library, self.name = library, prefix + "{}" + suffix
        self.address = c_void_p()
        _call(library, self.name.format("Create"), byref(self.address))
        destroy = getattr(_library(library), library + self.name.format("Destroy"))
        weakref.finalize(self, destroy, self.address).atexit = False

    def __call__(self, name: str, *arguments: object) -> None:
        _call(self.library, self.name.format(name), self.address, *arguments)


def _handle(library: str) -> _Handle:
    """A thread's programs run one after another, so they can share one on each device."""
    key = f"{library} {devices.cupy().cuda.runtime.getDevice()}"
    if not hasattr(_thread, key):
        setattr(_thread, key, _Handle(library))
    handle: _Handle = getattr(_thread, key)
    return handle


class DensePlan:
    """A routine of `kernels/dense.py` for one size and precision, with its work area."""

    def __init__(self, name: str, dtype: np.dtype, numbers: Sequence[int]) -> None:
        self.name, self.numbers, self.real = name, numbers, np.ctypeslib.as_ctypes_type(dtype)
        self.letter = "S" if dtype == np.float32 else "D"
        self.handle = _handle("cublas" if name == "trsm" else "cusolver")
        room = c_int(BLAS_BYTES // dtype.itemsize)
        if name != "trsm":
            given = self._arguments([None] * 4)
            given = {"geqrf": given[:4], "gesvd": given[2:4]}.get(name, given)
            self.handle(f"{self.letter}{name}_bufferSize", *given, byref(room))
        self.room, self.allocator = room.value, devices.allocator()
        self.work = devices.cupy().empty(max(self.room, 1), dtype)

    def _arguments(self, arrays: Sequence[c_void_p | None]) -> list[object]:
        """Those between the handle and the work area."""
        (a, *others), m = arrays, self.numbers[0]
        if self.name == "getrf":
            return [m, m, a, m]
        if self.name == "potrf":
            return [_LOWER, m, a, m]
        if self.name == "syevd":
            return [_WITH_VECTORS, _LOWER, m, a, m, others[0]]
        if self.name == "gesvd":
            n, (u, values, vt), reduced = self.numbers[1], others[:3], ord("S")
            return [reduced, reduced, m, n, a, m, values, u, m, vt, n]
        return [*self.numbers, a, m, others[0]]

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        *arrays, info = map(c_void_p, addresses)
        work = c_void_p(self.work.data.ptr)
        self.handle("SetStream", c_void_p(stream))
        if self.name == "trsm":
            self.handle("SetWorkspace", work, c_size_t(BLAS_BYTES))
            return self._substitute(*arrays)
        last: list[object] = [arrays[-1] if self.name == "getrf" else self.room]
        last += [None] * (self.name == "gesvd")  # for what has not converged
        return self.handle(self.letter + self.name, *self._arguments(arrays), work, *last, info)

    def _substitute(self, triangle: c_void_p, x: c_void_p) -> None:
        n, columns, lower, unit, transposed = self.numbers
        form = _LOWER if lower else _UPPER, transposed, unit
        if columns == 1:
            self.handle(self.letter + "trsv", *form, n, triangle, n, x, 1)
        else:
            one = byref(self.real(1))
            self.handle(self.letter + "trsm", _LEFT, *form, n, columns, one, triangle, n, x, n)
