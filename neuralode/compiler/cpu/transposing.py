"""Copies between arrays that are contiguous along different axes, a square of vectors at a time.

Gathers and scatters of rows are such copies: a table has its rows contiguous, whereas an array of
many short rows has its columns so.
"""

from contextlib import ExitStack
from math import prod
from typing import NamedTuple

from neuralode.compiler.codegen.expressions import Expressions, Point
from neuralode.compiler.codegen.nests import Share
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.compiler.cpu.templates import Template, shared_range
from neuralode.compiler.loops.elements import Load
from neuralode.compiler.loops.fusion import LEAST_TRANSPOSED
from neuralode.compiler.loops.ir import Loop


class Transposition(NamedTuple):
    source: Load
    read: int  # the axis along which the source is contiguous
    written: int  # and the target
    lanes: int


def _contiguous_axis(load: Load) -> int | None:
    indices = [x for index in load.children for x in index.walk() if isinstance(x, Load)]
    along = (k for k, stride in load.strides if stride == 1)
    return next((k for k in along if not any(x.stride(k) for x in indices)), None)


def recognise(writer: Expressions, loop: Loop) -> Transposition | None:
    store, *others = loop.stores
    source, target = store.value, store.target
    if writer.team.kind != "vector" or others or prod(loop.shape) < LEAST_TRANSPOSED:
        return None
    if not isinstance(source, Load) or source.dtype.kind != "f" or target.buffer.space == "none":
        return None
    read, written = _contiguous_axis(source), _contiguous_axis(target)
    if read is None or written is None or read == written or source.buffer is target.buffer:
        return None
    if loop.ordered and len([n for n in loop.shape if n > 1]) > 2:
        return None  # the order of additions to one row would depend on the width of the vectors
    fitting = 1 << min(loop.shape[read], loop.shape[written]).bit_length() - 1
    lanes = min(writer.vectors.register_bytes // source.dtype.itemsize, fitting)
    wide_enough = lanes * source.dtype.itemsize >= 16
    return Transposition(source, read, written, lanes) if wide_enough else None


def write(writer: Expressions, loop: Loop, copy: Transposition, share: Share | None) -> None:
    (store,), code, own, lanes = loop.stores, writer.code, writer.vectors, copy.lanes
    c = Template(Vectors(lanes, own.register_bytes, own.definitions), copy.source.dtype)
    axes = [axis for axis, n in enumerate(loop.shape) if n > 1]
    axes.sort(key=lambda axis: (axis in (copy.read, copy.written), -loop.shape[axis]))
    sign, point = "+=" if store.add else "=", Point()

    def square(reads: int, writes: int) -> None:
        """That many elements along each axis. Only whole vectors are worth transposing."""
        if reads == writes == lanes:
            code.line(c("V v[LANES];"))
            for k in range(lanes):
                at = writer.address(copy.source, _shifted(point, copy.written, k))
                code.line(c(f"v[{k}] = *(const U *)") + f"({at});")
            code.line(c("transpose_T(v);"))
            for k in range(lanes):
                at = writer.address(store.target, _shifted(point, copy.read, k))
                code.line(c("*(U *)") + f"({at}) {sign} v[{k}];")
            return
        inner = {
            copy.read: (f"({point.axes[copy.read][0]} + r)", 0),
            copy.written: (f"({point.axes[copy.written][0]} + w)", 0),
        }
        with code.block(f"for (int r = 0; r < {reads}; r++) for (int w = 0; w < {writes}; w++)"):
            writer.store(store, point.moved(inner))

    with ExitStack() as loops:
        for axis in axes:
            step = lanes if axis in (copy.read, copy.written) else 1
            turns, j = -(-loop.shape[axis] // step), code.name("j")
            first, end = shared_range(turns, share if axis == axes[-2] else None)
            header = f"for (i64 {j} = {first} * {step}; {j} < {end} * {step}; {j} += {step})"
            loops.enter_context(code.block(header))
            point.axes[axis] = j, 0
        for reads, test in _cases(point, copy.read, loop, lanes):
            for writes, other in _cases(point, copy.written, loop, lanes):
                with code.block(f"if ({test} && {other})"):
                    square(reads, writes)
    code.forget()


def _cases(point: Point, axis: int, loop: Loop, lanes: int) -> list[tuple[int, str]]:
    """How many elements a square may have along `axis`, and C for when it does."""
    j, rest = point.axes[axis][0], loop.shape[axis] % lanes
    whole = loop.shape[axis] - rest
    return [(lanes, f"{j} < {whole}"), (rest, f"{j} == {whole}")][: 1 + (rest > 0)]


def _shifted(point: Point, axis: int, by: int) -> Point:
    return point.moved({axis: (point.axes[axis][0], by)})
