"""The text of a kernel in which several reductions share one pass over their terms."""

from collections.abc import Sequence
from math import prod

import numpy as np

from neuralode.compiler.codegen.cooperative import unravel
from neuralode.compiler.codegen.expressions import Expressions, Point, Text, identity
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.kernels import shapes
from neuralode.compiler.kernels.shapes import BLOCK
from neuralode.compiler.loops.elements import REDUCED, Apply, Expr, Reduce
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import WARP

Result = tuple[Reduce, Point]  # one of a thread's results; the point's `reduced` is its total
_KEEP_NAN = ("add", "subtract", "negative", "multiply", "scale")


def write_reductions(writer: Expressions, loops: Sequence[Loop]) -> tuple[int, int]:
    """Returns the number of blocks, and the bytes of shared memory."""
    code, reductions = writer.code, [loop.reduction for loop in loops if loop.reduction]
    own = shapes.split(reductions[0], loops[0].shape)
    groups, extents = BLOCK // own.lanes, own.extents
    counts = (*extents[:-1], -(-extents[-1] // own.rows)) if extents else ()
    lane, group = f"threadIdx.x % {own.lanes}", f"threadIdx.x / {own.lanes}"
    if not own.adjacent:
        lane, group = f"threadIdx.x / {groups}", f"threadIdx.x % {groups}"
    lane, index = (
        code.temporary("i32", lane),
        code.temporary("i32", f"blockIdx.x * {groups} + {group}"),
    )
    # Threads beyond the end repeat the last point, since all must reach the barrier.
    at = unravel(code, code.temporary("i32", f"min({index}, {prod(counts) - 1})"), counts)
    places = [at.get(k, ("", 0)) for k in range(len(counts))]
    rows = {f"{lane} == 0 && {index} < {prod(counts)}": places}
    if own.rows > 1:
        (stores,), rows = rows, {}
        for k in range(own.rows):
            row = code.temporary("i32", f"{places[-1][0] or 0} * {own.rows} + {k}")
            inside = code.temporary("i32", f"min({row}, {extents[-1] - 1})")
            rows[f"{stores} && {row} < {extents[-1]}"] = [*places[:-1], (inside, 0)]
    results: list[Result] = []
    finishing = []
    for loop, reduction in zip(loops, reductions):
        axes = shapes.split(reduction, loop.shape).axes
        unrolled = [1 if k in axes else n for k, n in enumerate(loop.shape)]
        for condition, row_places in rows.items():
            points = [
                Point({k: ("", i) for k, i in enumerate(short)} | dict(zip(axes, row_places)))
                for short in np.ndindex(*unrolled)
            ]
            for point in points:
                point.reduced = Text(code.variable(C_TYPES[reduction.dtype]), reduction.dtype)
            results += [(reduction, point) for point in points]
            finishing.append((condition, loop, points))
    quick = {
        x: _unguarded(x.body) if x.kind == "add" and own.rows > 1 else x.body for x in reductions
    }
    _accumulate(writer, results, quick, own, lane)
    if any(body is not x.body for x, body in quick.items()):
        failed = " || ".join(f"{_total(p).code} != {_total(p).code}" for _, p in results)
        with code.block(f"if ({failed})"):
            _accumulate(writer, results, {x: x.body for x in reductions}, own, lane, unrolled=False)
    fast = _combine(writer, results, 1 if own.adjacent else groups, own.lanes)
    for condition, loop, points in finishing:
        with code.block(f"if ({condition})"):
            writer.store_all(loop, points)
    return -(-prod(counts) // groups), fast


def _total(point: Point) -> Text:
    assert point.reduced is not None
    return point.reduced


def _unguarded(expr: Expr) -> Expr:
    """`expr` without its tests for zero factors. It is the same wherever it is not NaN."""
    if not isinstance(expr, Apply) or expr.name not in _KEEP_NAN:
        return expr
    children = [_unguarded(child) for child in expr.children]
    if expr.name != "scale" and all(a is b for a, b in zip(children, expr.children)):
        return expr
    return Apply(expr.name.replace("scale", "multiply"), children, expr.dtype)


def _accumulate(
    writer: Expressions,
    results: Sequence[Result],
    bodies: dict[Reduce, Expr],
    own: shapes.Split,
    lane: str,
    unrolled: bool = True,
) -> None:
    """Each thread's own share of the terms."""
    code, (first, start) = writer.code, results[0]
    for reduction, point in results:
        code.line(f"{_total(point).code} = {writer.value(identity(reduction), point).code};")
    last = max(k for k, n in enumerate(first.extents) if n > 1)
    extents = tuple(n // own.run if k == last else n for k, n in enumerate(first.extents))
    terms, step, k = prod(extents), own.lanes * first.parts, code.name("k")
    part = writer.value(first.part, start).code if first.part else "0"
    weight = own.run * sum(bodies[reduction].weight for reduction, _ in results)
    code.line(f"#pragma unroll {max(1, min(8, 256 // weight)) + (weight > 256) if unrolled else 1}")
    with code.block(f"for (i32 {k} = 0; {k} < {-(-terms // step)}; {k}++)"):
        term = code.temporary("unsigned", f"{k} * {step}u + {part} * {own.lanes} + {lane}")
        with code.block(f"if ({term} < {terms}u)" if terms % step else ""):
            axes = unravel(code, term, extents, REDUCED)
            begin = f"{own.run} * {axes[REDUCED + last][0]}" if REDUCED + last in axes else ""
            for offset in range(own.run):
                for reduction, point in results:
                    at = point.moved(axes | {REDUCED + last: (begin, offset)})
                    new = writer.combined(reduction.kind, _total(point), bodies[reduction], at)
                    code.line(f"{_total(point).code} = {new.code};")


def _combine(writer: Expressions, results: Sequence[Result], stride: int, lanes: int) -> int:
    """Leave in the first of `lanes` threads, `stride` apart, the totals of them all."""
    code, span = writer.code, stride * lanes

    def include(reduction: Reduce, total: Text, other: str) -> None:
        term = Text(code.variable(C_TYPES[total.dtype], other), total.dtype)
        both = writer.operation_text(reduction.kind, [total, term], total.dtype)
        code.line(f"{total.code} = {both.code};")

    for bit in range(stride.bit_length() - 1, min(span, WARP).bit_length() - 1):
        for reduction, point in results:
            include(
                reduction, _total(point), f"__shfl_xor_sync(~0u, {_total(point).code}, {1 << bit})"
            )
    apart = max(stride, WARP)
    if span <= apart:
        return 0
    kept = min(stride, WARP)  # lanes of each warp that hold different results
    slots = BLOCK // WARP * kept

    def slot(number: int, total: Text, thread: str) -> str:
        memory = f"(({C_TYPES[total.dtype]} *)(fast + {8 * slots * number}))"
        return f"{memory}[({thread}) / {WARP} * {kept} + threadIdx.x % {WARP}]"

    with code.block(f"if (threadIdx.x % {WARP} < {kept})"):
        for number, (_, point) in enumerate(results):
            code.line(f"{slot(number, _total(point), 'threadIdx.x')} = {_total(point).code};")
    code.line("__syncthreads();")
    k = code.name("k")
    with (
        code.block(f"if (threadIdx.x % {span} < {stride})"),
        code.block(f"for (i32 {k} = {apart}; {k} < {span}; {k} += {apart})"),
    ):
        for number, (reduction, point) in enumerate(results):
            include(reduction, _total(point), slot(number, _total(point), f"threadIdx.x + {k}"))
    return 8 * slots * len(results)
