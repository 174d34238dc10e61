"""The text of a kernel with no reduction: a thread for each run of neighbouring points."""

from collections.abc import Sequence
from math import prod

from neuralode.compiler.codegen.cooperative import unravel
from neuralode.compiler.codegen.expressions import Expressions, Point, Text
from neuralode.compiler.codegen.text import C_TYPES
from neuralode.compiler.kernels import shapes
from neuralode.compiler.kernels.shapes import BLOCK, LOAD_BYTES
from neuralode.compiler.loops.elements import MEMBER, POSITION, Apply, Expr, Load, SegmentSum
from neuralode.compiler.loops.ir import Loop
from neuralode.compiler.loops.teams import SHORT


def write_points(writer: Expressions, loop: Loop) -> int:
    """Returns the number of blocks."""
    last = max((axis for axis, n in enumerate(loop.shape) if n > 1), default=0)
    length, code = (*loop.shape, 1)[last], writer.code
    run = length if length <= SHORT else 1
    widest = max(store.target.dtype.itemsize for store in loop.stores)
    if prod(loop.shape) >= shapes.BUSY_THREADS // 2:
        run = next((n for n in (4, 2) if length % n == 0 and n * widest <= LOAD_BYTES), run)
    shape = tuple(n // run if axis == last else n for axis, n in enumerate(loop.shape))
    index = code.temporary("unsigned", f"blockIdx.x * {BLOCK} + threadIdx.x")
    with code.block(f"if ({index} < {prod(shape)}u)"):
        point = Point(unravel(code, index, shape))
        first = f"{run} * {point.axes[last][0]}" if last in point.axes else ""
        points = [point.moved({last: (first, k)}) for k in range(run)]
        together, changed = _Together(writer), {store.target.buffer for store in loop.stores}
        for store in loop.stores:
            if not any(isinstance(x, Load) and x.buffer in changed for x in store.value.walk()):
                together.branch(store.value, points)
        together.store_all(loop, points)
    return -(-prod(shape) // BLOCK)


class _Together(Expressions):
    """Points that read the same piece of an array share one branch or loop, in which
    loads can be wide."""

    def __init__(self, writer: Expressions) -> None:
        super().__init__(writer.team, writer.code, writer.vectors)
        self.known: dict[tuple[Expr, int], Text] = {}

    def value(self, expr: Expr, point: Point) -> Text:
        return self.known.get((expr, id(point))) or super().value(expr, point)

    def branch(self, expr: Expr, points: Sequence[Point]) -> None:
        if (expr, id(points[0])) in self.known:
            return
        if isinstance(expr, SegmentSum):
            self._segments(expr, points)
        if not isinstance(expr, Apply):
            return
        if expr.name != "inside":
            for child in expr.children:
                self.branch(child, points)
            return
        test, *outcomes = expr.children
        flag, *others = {self.value(test, point).code for point in points}
        if others:
            return
        results = [Text(self.code.variable(C_TYPES[expr.dtype]), expr.dtype) for _ in points]
        outside = self.known
        for header, outcome in zip((f"if ({flag})", "else"), outcomes):
            self.known = dict(outside)
            with self.code.block(header):
                self.branch(outcome, points)
                for point, result in zip(points, results):
                    self.code.line(f"{result.code} = {self.value(outcome, point).code};")
        self.known = outside | {(expr, id(point)): x for point, x in zip(points, results)}

    def _segments(self, expr: SegmentSum, points: Sequence[Point]) -> None:
        code, (first, last, order, term) = self.code, expr.children
        (start, stop), *others = {
            (self.value(first, point).code, self.value(last, point).code) for point in points
        }
        if others:
            return
        totals = [Text(code.variable(C_TYPES[expr.dtype], "0"), expr.dtype) for _ in points]
        k, outside = code.name("k"), dict(self.known)
        code.line("#pragma unroll 4")
        with code.block(f"for (i32 {k} = {start}; {k} < {stop}; {k} += {expr.step})"):
            member = self.value(order, Point({POSITION: (k, 0)})).code
            members = [point.moved({MEMBER: (member, 0)}) for point in points]
            self.branch(term, members)
            for point, total in zip(members, totals):
                code.line(f"{total.code} += {self.value(term, point).code};")
        self.known = outside | {(expr, id(point)): x for point, x in zip(points, totals)}
