"""Calling SciPy's LAPACK from generated C: laying out the arrays, the call, and linking it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

from neuralode.compiler.codegen.expressions import Expressions
from neuralode.compiler.cpu import sparse_lu
from neuralode.compiler.cpu.templates import Template
from neuralode.compiler.loops.arrays import Array, ArrayBuilder, dense_strides, view
from neuralode.compiler.loops.elements import Load
from neuralode.compiler.loops.ir import LapackCall
from neuralode.tracing.adapting.stores import forkable_lock
from neuralode.tracing.ir import INT32, INT64
from neuralode.tracing.primitives.composites import DenseRoutine

ROUTINES = ("getrf", "trsm", "potrf", "geqrf", "orgqr", "syevd", "gesdd")
BLOCK = 64  # columns of workspace, enough for LAPACK's blocked algorithms
# A binary is cached, and addresses differ between processes. So this is filled in after loading.
_TABLE = f"""enum {{ {", ".join(ROUTINES).upper()} }};
EXPORTED ONE_COPY void *lapack_routines[{2 * len(ROUTINES)}] = {{0}};"""


def lower(builder: ArrayBuilder, routine: DenseRoutine, args: Sequence[Array]) -> list[Array]:
    """The results of a routine, for which this appends a call of its function in lapack.h."""
    (m, n), real = args[0].shape, args[0].expr.dtype
    options = vars(routine)

    def new(*shape: int, dtype: np.dtype = real) -> Array:
        buffer = builder.new_buffer(dtype, prod(shape), "frame", False)
        return Array(view(buffer, dense_strides(shape[::-1])[::-1]), shape)

    def by_columns(x: Array, columns: int = 0) -> Array:
        place = new(x.shape[0], columns or x.shape[1])
        builder.store(_load(place), x)
        return place

    work = m * n * n
    if routine.name == "trsm":
        # Whichever way the triangle lies, it is copied without transposing.
        flipped = isinstance(args[0].expr, Load) and args[0].expr.stride(0) != 1
        triangle = by_columns(builder.transpose(args[0], (1, 0)) if flipped else args[0])
        results, columns = [by_columns(args[1])], args[1].shape[1]
        arrays, work = [*results, triangle], n * n * columns
        numbers = [n, columns, options["lower"] != flipped, options["unit"], flipped]
    elif routine.name == "getrf":
        results = [by_columns(args[0]), new(n, dtype=INT64), new()]
        arrays, numbers = [*results, new(n, dtype=INT32)], [n]
    elif routine.name == "potrf":
        arrays = results = [by_columns(args[0])]
        numbers = [n]
    elif routine.name == "geqrf":
        columns = options["columns"]
        results, room = [by_columns(args[0], columns), new(n, n)], BLOCK * columns
        arrays, numbers = [*results, new(n), new(room)], [m, n, columns, room]
        work = 2 * m * n * columns
    elif routine.name == "syevd":
        results, rooms = [new(n), by_columns(args[0])], [2 * n * n + BLOCK * n, 5 * n + 3]
        arrays = [*results[::-1], new(rooms[0]), new(rooms[1], dtype=INT32)]
        numbers, work = [n, *rooms], 8 * work
    else:
        results, room = [new(m, n), new(n), new(n, n)], 4 * n * n + 4 * BLOCK * n + m
        arrays = [by_columns(args[0]), *results, new(room), new(8 * n, dtype=INT32)]
        numbers, work = [m, n, room], 16 * work
    call = LapackCall(routine.name, list(map(_load, arrays)), list(map(int, numbers)), work)
    builder.block.append(call)
    return [builder.copied(x) if x.size > 1 else builder.array(*x) for x in results]


def _load(x: Array) -> Load:
    assert isinstance(x.expr, Load)
    return x.expr


def write(writer: Expressions, call: LapackCall) -> None:
    if call.name in sparse_lu.NAMES:
        c = sparse_lu.template(writer, call)
    else:
        writer.vectors.definitions.setdefault("lapack_routines", _TABLE)
        c = Template.widest(writer.vectors, call.arrays[0].dtype)
        c.include("lapack.h")
    arguments = [*map(writer.address, call.arrays), *map(str, call.numbers)]
    writer.code.line(f"{c(call.name + '_T')}({', '.join(arguments)});")


@cache
def _addresses() -> list[ctypes.c_void_p | int | None]:
    """Of each routine in single and then in double precision."""
    from scipy.linalg import cython_blas, cython_lapack

    api, pointer = ctypes.pythonapi, ctypes.c_void_p
    name_of = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", api))
    opened = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, pointer)(("PyCapsule_GetPointer", api))
    exported = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    capsules = [exported[precision + name] for name in ROUTINES for precision in "sd"]
    return [opened(capsule, name_of(capsule)) for capsule in capsules]


def link(library: ctypes.CDLL) -> bool:
    """Give a loaded program LAPACK's addresses, and tell whether it wants them."""
    if not hasattr(library, "lapack_routines"):
        return False
    (ctypes.c_void_p * len(_addresses())).in_dll(library, "lapack_routines")[:] = _addresses()
    return True


@cache
def _thread_controls() -> tuple[Callable[[], int], Callable[[int], object]]:
    """What reads and sets the number of threads, if SciPy's LAPACK is OpenBLAS."""
    from scipy.linalg import cython_lapack

    # A search in a library goes on in those that it links to, except on Windows.
    module = Path(cython_lapack.__file__)
    for path in (module, *module.parents[2].glob("scipy.libs/*openblas*.dll")):
        library = ctypes.CDLL(str(path))
        for prefix in ("scipy_openblas", "openblas"):
            if hasattr(library, f"{prefix}_set_num_threads"):
                return library[f"{prefix}_get_num_threads"], library[f"{prefix}_set_num_threads"]
    return lambda: 1, lambda count: None


_lock = forkable_lock()
_before: list[int] = []  # the number of threads that each running program found


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Around a run. How LAPACK splits its sums, and so their last bits, depends on its threads."""
    count, limit = _thread_controls()
    with _lock:
        _before.append(count())
        limit(1)
    try:
        yield
    finally:
        with _lock:
            limit(_before.pop())  # the last to leave takes what the first found
