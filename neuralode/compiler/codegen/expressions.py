"""Writing the value of an expression, and a store, at one point of a loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.compiler.codegen import vector_maths
from neuralode.compiler.codegen.text import C_TYPES, Code, literal, scalar_operation
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.compiler.loops.elements import (
    MEMBER,
    POSITION,
    Apply,
    Buffer,
    Coordinate,
    Expr,
    Load,
    Number,
    Reduce,
    Scalar,
    SegmentSum,
    Strides,
)
from neuralode.compiler.loops.ir import Loop, Store
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import BOOL, FLOAT32, FLOAT64, INT32

_GPU_SINGLE = {"maximum", "minimum", "rough_divide", "rough_exp", "rough_log"}  # in prelude.h


class Text(NamedTuple):
    code: str
    dtype: np.dtype
    vector: bool = False


@dataclass
class Point:
    """Each axis is at a C variable (or "") plus a constant.

    Along `vector_axis` the point is a SIMD vector, of which `count` lanes are inside the array.
    """

    axes: dict[int, tuple[str, int]] = field(default_factory=dict)
    vector_axis: int | None = None
    count: int = 0
    reduced: Text | None = None  # the value of the loop's reduction here

    def moved(self, axes: dict[int, tuple[str, int]]) -> "Point":
        return Point(self.axes | axes, self.vector_axis, self.count)


def identity(reduction: Reduce) -> Number:
    """The value that a reduction starts from."""
    dtype = reduction.dtype
    if reduction.kind == "add":
        return Number(dtype.type(0))
    largest = np.inf if dtype.kind == "f" else np.iinfo(dtype).max
    return Number(dtype.type(largest if reduction.kind == "minimum" else -largest - 1))


class Expressions:
    """Writes into `code` for one team. In SIMD lanes, `mask` names the active ones."""

    def __init__(self, team: Team, code: Code, vectors: Vectors, inside_map: bool = False) -> None:
        self.team, self.code, self.vectors, self.inside_map = team, code, vectors, inside_map
        self.mask = Text("active", BOOL, True)
        self.held: list[Load] = []  # to be read once, into a register

    def type(self, dtype: np.dtype, vector: bool) -> str:
        return self.vectors.type(dtype) if vector else C_TYPES[dtype]

    def _named(self, text: str, dtype: np.dtype, vector: bool, source: object = None) -> Text:
        return Text(self.code.temporary(self.type(dtype, vector), text, source), dtype, vector)

    def changeable(self, x: Text) -> Text:
        """A new variable that starts as `x`."""
        return x._replace(code=self.code.variable(self.type(x.dtype, x.vector), x.code))

    def widened(self, x: Text, vector: bool = True) -> Text:
        if x.vector or not vector:
            return x
        return self._named(f"{self.vectors.splat(x.dtype)}({x.code})", x.dtype, True)

    def operation_text(self, name: str, args: Sequence[Text], dtype: np.dtype) -> Text:
        if name.startswith("inverse_root") and not self.team.on_gpu:
            return self._inverse_root(args[0], int(name[-1]))
        if not any(x.vector for x in args):
            codes = [x.code for x in args]
            if (name, dtype) == ("tanh", FLOAT64) and self.team.on_gpu:
                self.vectors.definitions["tanh_f64"] = vector_maths.gpu_tanh()
                return Text(f"tanh_f64({codes[0]})", dtype)
            if name.startswith("inverse_root"):  # adding zero makes -0 positive, as for `pow`
                root = f"rsqrt{'f' * (dtype != FLOAT64)}({codes[0]} + 0)"
                if dtype != FLOAT64 and name != "inverse_root1":
                    root = f"flushing_rsqrt({codes[0]})"
                factors = [self._named(root, dtype, False).code] * int(name[-1])
                return Text(" * ".join(factors), dtype)
            if self.team.on_gpu and dtype == FLOAT32 and name in _GPU_SINGLE:
                return Text(f"{name}({', '.join(codes)})", dtype)
            if name == "add_scaled":
                return Text("{1} == 0 ? {0} : {0} + {1} * {2}".format(*codes), dtype)
            return Text(scalar_operation(name, codes, args[-1].dtype, dtype), dtype)
        if operator := self.vectors.infix(name, dtype):
            return Text(f" {operator} ".join(self.widened(x).code for x in args), dtype, True)
        function = self.vectors.operation(name, [x.dtype for x in args], dtype)
        return Text(f"{function}({', '.join(self.widened(x).code for x in args)})", dtype, True)

    def _inverse_root(self, x: Text, power: int) -> Text:
        """The absolute value makes the root of -0 positive, as for `pow`."""
        dtype, one = x.dtype, Text(literal(x.dtype.type(1)), x.dtype)
        root = self.operation("absolute", [self.operation("sqrt", [x], dtype)], dtype)
        result = inverse = self.operation("divide", [one, root], dtype)
        for _ in range(power // 2):
            square = self.operation("multiply", [inverse, inverse], dtype)
            result = self.operation("multiply", [result, square], dtype)
        return result

    def operation(self, name: str, args: Sequence[Text], dtype: np.dtype) -> Text:
        if name in ("checked", "reserve") and self.team.kind == "lanes":
            return self._note_in_lanes(name, *args)
        return self._named(*self.operation_text(name, args, dtype))

    def _note_in_lanes(self, name: str, index: Text, ok: Text | None = None) -> Text:
        """Only the active lanes may set the status."""
        capacity, any_lane = Text("capacity", INT32), self.vectors.bits()
        fine = ok or self.operation("less", [index, capacity], BOOL)
        wrong = self.operation("logical_not", [fine], BOOL)
        bad = self.operation("logical_and", [self.mask, wrong], BOOL).code
        if ok is not None:
            self.code.line(f"checked(0, !{any_lane}({bad}), status);")
            return index
        rows = self.widened(index).code
        self.code.line(
            f"if ({any_lane}({bad})) for (int l = 0; l < {self.team.lanes}; l++) "
            f"reserve({rows}[l] & {bad}[l], capacity, status);"
        )
        return self.operation("minimum", [index, Text("(capacity - 1)", INT32)], INT32)

    def value(self, expr: Expr, point: Point) -> Text:
        if isinstance(expr, Number):
            return Text(literal(expr.value), expr.dtype)
        if isinstance(expr, Scalar):
            return Text(expr.name, expr.dtype, expr.varying)
        if isinstance(expr, Coordinate):
            return Text(f"({_affine(expr.offset, expr.strides, point)})", INT32)
        if isinstance(expr, Load):
            return self._load(expr, point)
        if isinstance(expr, Reduce):
            assert point.reduced is not None
            return point.reduced
        if isinstance(expr, SegmentSum):
            return self._segment(expr, point)
        assert isinstance(expr, Apply)
        if expr.name == "inside":
            return self._inside(expr, point)
        if expr.name == "listed":
            return self._listed(expr, point)
        values = {child: self.value(child, point) for child in dict.fromkeys(expr.children)}
        return self.operation(expr.name, [values[child] for child in expr.children], expr.dtype)

    def _inside(self, expr: Apply, point: Point) -> Text:
        test, *outcomes = expr.children
        flag, result = self.value(test, point), self.code.variable(C_TYPES[expr.dtype])
        for header, outcome in zip((f"if ({flag.code})", "else"), outcomes):
            with self.code.block(header):
                self.code.line(f"{result} = {self.value(outcome, point).code};")
        return Text(result, expr.dtype)

    def _listed(self, expr: Apply, point: Point) -> Text:
        place, *items = (self.value(x, point).code for x in expr.children)
        if point.vector_axis is not None:
            return self._named(self.vectors.listed(expr.dtype, items), expr.dtype, True)
        array = f"(({C_TYPES[expr.dtype]}[]){{{', '.join(items)}}})"
        return self._named(f"{array}[{place}]", expr.dtype, False)

    def _segment(self, expr: SegmentSum, point: Point) -> Text:
        code, (first, last, order, term) = self.code, expr.children
        start, stop, k = self.value(first, point).code, self.value(last, point).code, code.name("k")
        total = code.variable(C_TYPES[expr.dtype], "0")
        code.line("#pragma unroll 4")
        with code.block(f"for (i32 {k} = {start}; {k} < {stop}; {k} += {expr.step})"):
            member = self.value(order, point.moved({POSITION: (k, 0)})).code
            code.line(f"{total} += {self.value(term, point.moved({MEMBER: (member, 0)})).code};")
        return Text(total, expr.dtype)

    def combined(
        self,
        kind: str,
        total: Text,
        term: Expr,
        point: Point,
        mask: Text | None = None,
        neutral: Text | None = None,
    ) -> Text:
        """The text of `total` with one more term, which outside `mask` is `neutral` (or zero)."""
        # A guarded product is one instruction, and masking its factor serves many terms.
        name = term.name if kind == "add" and isinstance(term, Apply) else None
        if name == "multiply" and mask is not None:
            zero = Text("0", term.dtype)
            factors = [self.value(x, point) for x in term.children]
            factors = [self.operation("select", [mask, x, zero], term.dtype) for x in factors]
            product = self.operation("multiply", factors, term.dtype)
            return self.operation_text(kind, [total, product], term.dtype)
        fused = name == "scale"
        first, *rest = (self.value(x, point) for x in (term.children if fused else [term]))
        if mask is not None:
            first = self.operation(
                "select", [mask, first, neutral or Text("0", term.dtype)], term.dtype
            )
        return self.operation_text(
            "add_scaled" if fused else kind, [total, first, *rest], term.dtype
        )

    def pointer(self, buffer: Buffer) -> str:
        element = C_TYPES[buffer.dtype]
        if buffer.is_passed:
            return buffer.name
        if buffer.space == "io":
            return f"IO({element}, {buffer.offset})"
        own = "member_" if self.inside_map and buffer.team.member else ""
        if buffer.space == "heap":
            return f"(({element} *)({own}heap + (i64)capacity * {buffer.offset}))"
        if buffer.space == "fast":
            base = "member_fast" if buffer.team.is_group else "fast"
            return f"(({element} *)({base} + {buffer.offset}))"
        if buffer.space == "frame":
            return f"(({element} *)({own}frame + {buffer.offset}))"
        return buffer.name

    def _address(self, load: Load, point: Point) -> tuple[str, Text | None]:
        """The uniform part of an element's position, and the part that differs between lanes."""
        width = self.team.lanes if load.buffer.varying else 1
        offset, per_lane = _affine(load.offset, load.strides, point), None
        for child, scale in zip(load.children, load.scales):
            index = self.value(child, point)
            if index.vector:
                term = self.operation("multiply", [index, Text(str(scale * width), INT32)], INT32)
                per_lane = self.operation("add", [per_lane, term], INT32) if per_lane else term
            else:
                wide = "(i64)" if load.buffer.space == "heap" else ""
                offset += f" + {wide}{index.code} * {scale}"
        if per_lane and width > 1:
            lanes = Text(self.vectors.lane_numbers(), INT32, True)
            per_lane = self.operation("add", [per_lane, lanes], INT32)
        return f"({offset}) * {width}" if width > 1 else offset, per_lane

    def address(self, load: Load, point: Point | None = None) -> str:
        """A pointer to an element of an array, by default the first."""
        return f"{self.pointer(load.buffer)} + {self._address(load, point or Point())[0]}"

    def _is_vector(self, load: Load, point: Point) -> bool:
        return load.buffer.varying or any(axis == point.vector_axis for axis, _ in load.strides)

    def _load_text(self, load: Load, point: Point) -> Text:
        base, (offset, per_lane) = self.pointer(load.buffer), self._address(load, point)
        if per_lane:
            gather = self.vectors.gather(load.dtype)
            return Text(f"{gather}({base} + {offset}, {per_lane.code})", load.dtype, True)
        if not self._is_vector(load, point):
            return Text(f"{base}[{offset}]", load.dtype)
        count = point.count if load.buffer.is_unpadded else self.team.lanes
        text = self.vectors.in_memory(load.dtype, f"{base} + {offset}", count)
        text = text or f"{self.vectors.load(load.dtype)}({base} + {offset}, {count})"
        return Text(text, load.dtype, True)

    def _load(self, load: Load, point: Point) -> Text:
        text, dtype, vector = self._load_text(load, point)
        if vector and load in self.held:
            text = self.vectors.in_register(dtype, text)
        return self._named(text, dtype, vector, source=load.buffer)

    def store_all(self, loop: Loop, points: Sequence[Point]) -> None:
        """The stores of a loop at several of its points, with all loads first: a compiler cannot
        tell that no store changes them, and would wait for each in turn."""
        if len(points) == 1 and (loop.ordered or prod(loop.shape) == 1):
            for store in loop.stores:
                self.store(store, points[0])
            return
        stored: set[Buffer] = set()
        together = len(points) > 1 and not self.team.on_gpu
        for store in loop.stores:
            for load in [*_certain_loads(store.value), *[store.target] * store.add]:
                needed = {x.buffer for x in load.walk() if isinstance(x, Load)}
                for point in points if stored.isdisjoint(needed) else ():
                    self._load(load, point)
            stored.add(store.target.buffer)
        for store in loop.stores:
            if together:
                self._side_by_side(store.value, points)
            for point in points:
                self.store(store, point, apart=True)

    def _side_by_side(self, expr: Expr, points: Sequence[Point]) -> None:
        """Compute the long functions in `expr` at all `points` at once, for `value` to recall."""
        for node in dict.fromkeys(reversed(list(expr.walk()))):
            if not is_long_chain(node):
                continue
            assert isinstance(node, Apply)
            args = list(dict.fromkeys(self.value(node.children[0], p) for p in points))
            texts = [self.operation_text(node.name, [x], node.dtype).code for x in args]
            if len(args) < 2 or not args[0].vector or self.code.recall(texts[0]):
                continue
            if function := self.vectors.side_by_side(node.name, node.dtype, len(args)):
                group, listed = self.code.name("g"), ", ".join(x.code for x in args)
                self.code.line(f"{self.type(node.dtype, True)} {group}[] = {{{listed}}};")
                self.code.line(f"{function}({group});")
                for k, text in enumerate(texts):
                    self.code.note(text, f"{group}[{k}]")

    def store(self, store: Store, point: Point, apart: bool = False) -> None:
        """If `apart`, no load spelled differently reads the element that this changes."""
        target, buffer = store.target, store.target.buffer
        place = self._load_text(target, point)
        masked = store.masked and self.team.kind == "lanes"
        if store.add:
            old = self._load(target, point)
            value = self._named(
                *self.combined("add", old, store.value, point, self.mask if masked else None)
            )
        else:
            value = self.value(store.value, point)
        value = self.widened(value, place.vector)
        base, (offset, per_lane) = self.pointer(buffer), self._address(target, point)
        if masked and not store.add and not per_lane:
            value = self.operation(
                "select", [self.mask, value, self._load(target, point)], value.dtype
            )
        if buffer.space == "none":
            pass
        elif per_lane:
            operands = f"{base} + {offset}, {value.code}, {per_lane.code}, {self.mask.code}"
            self.code.line(f"{self.vectors.scatter(value.dtype)}({operands});")
        elif place.vector:
            full = buffer.varying or target.room == point.vector_axis
            pointer, count = f"{base} + {offset}", self.team.lanes if full else point.count
            if whole := self.vectors.in_memory(value.dtype, pointer, count):
                self.code.line(f"{whole} = {value.code};")
            else:
                self.code.line(
                    f"{self.vectors.store(value.dtype)}({pointer}, {value.code}, {count});"
                )
        else:
            self.code.line(f"{place.code} = {value.code};")
        if buffer.space != "none" and not apart:
            self.code.forget(buffer)
        self.code.note(place.code, value.code, buffer)


def is_long_chain(expr: Expr) -> bool:
    """Whether `expr` is a function whose steps each wait for the one before."""
    return isinstance(expr, Apply) and expr.name in vector_maths.BRANCH_FREE


def _certain_loads(expr: Expr) -> Iterator[Load]:
    """The loads that evaluating `expr` at a point always makes, outside its reduction."""
    if isinstance(expr, Load):
        yield expr
    elif isinstance(expr, Apply) and expr.name != "inside":
        for child in expr.children:
            yield from _certain_loads(child)


def _affine(offset: int, strides: Strides, point: Point) -> str:
    terms = []
    for axis, stride in strides:
        variable, constant = point.axes.get(axis, ("", 0))
        offset += constant * stride
        if variable:
            terms.append(variable if stride == 1 else f"{variable} * {stride}")
    return " + ".join([*terms, str(offset)] if offset or not terms else terms)
