"""Refs, the one mutable thing in a graph: output buffers, accumulators and growing stacks."""

import numpy as np
from numpy.typing import DTypeLike

from neuralode.tracing.ir import BOOL, GROWING, Primitive, Shape, Type, Value
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import bind, on_host

_BY_ROWS = "A growing ref is used one row at a time."


class Cell:
    """A ref outside staging. It holds immutable values, so that a tape can follow them."""

    def __init__(self, type: Type, fill: float) -> None:
        self.type, self.shape, self.dtype, self._fill = type, type.shape, type.dtype, fill
        self._whole: Value | None = None
        if GROWING not in type.shape:
            self._whole = arrays.full(type.shape, fill, type.dtype)
        self._rows: dict[int, Value] = {}  # written since `_whole` was last put together

    def read(self, *index: Value) -> Value:
        if not index:
            if self._rows:
                rows = [self._row(i) for i in range(self.shape[0])]
                rows = [arrays.reshape(row, (1, *row.shape)) for row in rows]
                self._whole, self._rows = arrays.concatenate(rows, 0), {}
            if self._whole is None:
                raise TypeError(_BY_ROWS)
            return self._whole
        first, *rest = self._positions(index)
        return Tracer(self._row(first))[tuple(rest)].value if rest else self._row(first)

    def write(self, new: Value, *index: Value) -> list[Value]:
        if not index:
            self._whole, self._rows = new, {}
            return []
        first, *rest = self._positions(index)
        if rest:
            row = Tracer(self._row(first))
            row[tuple(rest)] = Tracer(new)
            new = row.value
        self._rows[first] = new
        return []

    def add(self, term: Value, *index: Value) -> list[Value]:
        return self.write((Tracer(self.read(*index)) + Tracer(term)).value, *index)

    def rows(self) -> list[Value]:
        """Those of a stack, up to the last that was written."""
        return [self._row(i) for i in range(max(self._rows, default=-1) + 1)]

    def _row(self, i: int) -> Value:
        if i in self._rows:
            return self._rows[i]
        if self._whole is None:
            return arrays.full(self.shape[1:], self._fill, self.dtype)
        return Tracer(self._whole)[i].value

    def _positions(self, index: tuple[Value, ...]) -> list[int]:
        limits = [np.inf if n == GROWING else n - 1 for n in self.shape]
        return [int(max(0, min(int(on_host(i)), last))) for i, last in zip(index, limits)]


def _element_type(ref: Type, *index: Type) -> Type:
    if not ref.ref or any(i.shape or i.dtype.kind != "i" for i in index):
        raise TypeError(f"{ref} cannot be indexed with {index}.")
    if GROWING in ref.shape[len(index) :]:
        raise TypeError(_BY_ROWS)
    return Type(ref.shape[len(index) :], ref.dtype)


def _store_type(ref: Type, new: Type, *index: Type) -> list[Type]:
    if new != _element_type(ref, *index):
        raise TypeError(f"{new} cannot be stored in {ref} under {len(index)} indices.")
    return []


NEW_REF = Primitive("new_ref", lambda type, fill: type, Cell, structural=True)
REF_READ = Primitive("ref_read", _element_type, Cell.read, structural=True)
REF_WRITE = Primitive("ref_write", _store_type, Cell.write, multiple=True, structural=True)
REF_ADD = Primitive("ref_add", _store_type, Cell.add, multiple=True, structural=True)
REF_HOLDS = Primitive(
    "ref_holds", lambda ref, rows: Type((), BOOL), lambda ref, rows: np.True_, structural=True
)


class Ref:
    """A mutable real array, indexed on its leading axes by integer scalars.

    Loops and branches use refs by closure. Indices are clamped to the shape. If the first extent
    is `GROWING`, the ref is a stack: a row is undefined until it is written.
    """

    def __init__(self, handle: Value) -> None:
        self.handle, self.shape, self.dtype = handle, handle.shape, handle.dtype

    @staticmethod
    def new(shape: Shape, dtype: DTypeLike, fill: float = 0) -> "Ref":
        return Ref(bind(NEW_REF, type=Type(tuple(shape), np.dtype(dtype), True), fill=fill))

    def read(self, *index: Operand) -> Tracer:
        """The part at `index`, or with no index the whole."""
        return Tracer(bind(REF_READ, self.handle, *[lift(i).value for i in index]))

    def write(self, new: Operand, *index: Operand) -> None:
        self._store(REF_WRITE, new, index)

    def add(self, term: Operand, *index: Operand) -> None:
        self._store(REF_ADD, term, index)

    def holds(self, rows: Operand) -> Tracer:
        """Whether a stack has room for `rows` rows.

        If not, the program will be run again with more, and should now skip work that reads it.
        """
        return Tracer(bind(REF_HOLDS, self.handle, lift(rows).value))

    def _store(self, primitive: Primitive, new: Operand, index: tuple[Operand, ...]) -> None:
        value = arrays.broadcast(arrays.cast(lift(new).value, self.dtype), self.shape[len(index) :])
        bind(primitive, self.handle, value, *[lift(i).value for i in index])
