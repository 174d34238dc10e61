"""The intermediate representation: structured SSA over real arrays, with a printer and a checker.

A *value* is a `Var` of some trace, a NumPy scalar (a literal), or a NumPy or CuPy array that
nobody will change. Inside a finished `Graph` only variables and literals remain. Complex numbers
never get here: the tracer carries them as two real values.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeAlias, Union, final

import numpy as np

from neuralode.tracing.devices import to_host

# A CuPy array is typed as the NumPy one that it mimics.
Concrete: TypeAlias = np.ndarray | np.generic
Value: TypeAlias = Union["Var", Concrete]
Shape = tuple[int, ...]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
DTYPES = (BOOL, INT32, INT64, FLOAT32, FLOAT64)
GROWING = -1  # the first extent of a ref that has as many rows as are written


class Type(NamedTuple):
    """The shape and dtype of an array, or of a mutable ref."""

    shape: Shape
    dtype: np.dtype
    ref: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __repr__(self) -> str:
        extents = ",".join("*" if n == GROWING else str(n) for n in self.shape)
        return f"{'&' * self.ref}{self.dtype.kind}{8 * self.dtype.itemsize}[{extents}]"


@final
class Var:
    """A value that a trace knows by name. On a tape it also has the `value` it stands for."""

    __slots__ = ("dtype", "op", "shape", "trace", "type", "value")

    def __init__(self, trace: Any, type: Type, value: Value | None = None) -> None:
        self.trace, self.type, self.value = trace, type, value
        self.shape, self.dtype = type.shape, type.dtype
        self.op: Op | None = None


def type_of(value: Value) -> Type:
    """The type of any value."""
    return getattr(value, "type", None) or Type(value.shape, value.dtype)


class Constant:
    """An array that is part of a graph, compared and printed by its contents."""

    def __init__(self, array: Value) -> None:
        self.array = np.array(to_host(array), order="C")
        digest = hashlib.blake2b(self.array.tobytes(), digest_size=16).hexdigest()
        self._name = f"<{type_of(self.array)!r} {digest}>"

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._name == other._name


class Primitive:
    """An operation: how to type it and how to evaluate it. Other layers keep their own tables.

    `infer(*types, **params)` and `evaluate(*values, **params)` return one result, or a list if
    `multiple`. A `structural` primitive (a loop, a ref access) is recorded only while staging;
    otherwise it runs at once, and a tape sees the operations inside it.
    """

    registry: dict[str, "Primitive"] = {}  # noqa: RUF012

    def __init__(
        self,
        name: str,
        infer: Callable[..., Any],
        evaluate: Callable[..., Any],
        *,
        multiple: bool = False,
        structural: bool = False,
        elementwise: bool = False,
    ) -> None:
        self.name, self.infer, self.evaluate = name, infer, evaluate
        self.multiple, self.structural, self.elementwise = multiple, structural, elementwise
        Primitive.registry[name] = self

    def __repr__(self) -> str:
        return self.name


class Op:
    """One application of a primitive."""

    __slots__ = ("args", "outs", "params", "primitive")

    def __init__(
        self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any], outs: list[Var]
    ) -> None:
        self.primitive, self.args, self.params, self.outs = primitive, tuple(args), params, outs

    def subgraphs(self) -> Iterator["Graph"]:
        return (param for param in self.params.values() if isinstance(param, Graph))


class Graph:
    """A closed function. Graphs that print alike are equal."""

    def __init__(self, inputs: list[Var], ops: list[Op], outputs: list[Value]) -> None:
        self.inputs, self.ops, self.outputs = inputs, ops, outputs

    @cached_property
    def input_types(self) -> list[Type]:
        return [var.type for var in self.inputs]

    @cached_property
    def output_types(self) -> list[Type]:
        return [type_of(value) for value in self.outputs]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the whole program, the same in every process."""
        text = "\n".join(self._lines(expand=False))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def _lines(self, expand: bool) -> Iterator[str]:
        names: dict[Var, str] = {}

        def define(var: Var) -> str:
            """An operation implies the types of its results, but an input may come of one too."""
            names[var] = name = f"v{len(names)}"
            return f"{name}:{var.type!r}" if expand or len(names) <= len(self.inputs) else name

        def use(values: Sequence[Value]) -> str:
            return ", ".join([names[x] if type(x) is Var else repr(x) for x in values])

        yield "graph(" + ", ".join(map(define, self.inputs)) + "):"
        for op in self.ops:
            call = f"{op.primitive.name}({use(op.args)}) {op.params or ''}"
            yield f"  {', '.join(map(define, op.outs))} = {call}".rstrip()
            for graph in op.subgraphs() if expand else ():
                yield from ("    " + line for line in graph._lines(expand))
        yield f"  return {use(self.outputs)}"

    def __str__(self) -> str:
        return "\n".join(self._lines(expand=True))

    def __repr__(self) -> str:
        return f"<graph {self.fingerprint}>"

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.fingerprint == other.fingerprint


def check(graph: Graph) -> None:
    """Raise `TypeError` unless each variable is defined once, before use, with its right type."""
    defined = set(graph.inputs)

    def types(values: Sequence[Value], where: str) -> list[Type]:
        for value in values:
            if not (value in defined if isinstance(value, Var) else isinstance(value, np.generic)):
                raise TypeError(f"{where} uses a value that is not defined before it.")
            if value.dtype not in DTYPES:
                raise TypeError(f"{where} uses the dtype {value.dtype}.")
        return [type_of(value) for value in values]

    for index, op in enumerate(graph.ops):
        where = f"Operation {index} ({op.primitive})"
        inferred = op.primitive.infer(*types(op.args, where), **op.params)
        expected = list(inferred) if op.primitive.multiple else [inferred]
        if expected != [out.type for out in op.outs]:
            raise TypeError(f"{where} gives {expected}, not {[out.type for out in op.outs]}.")
        if defined.intersection(op.outs):
            raise TypeError(f"{where} defines a variable a second time.")
        defined.update(op.outs)
        for subgraph in op.subgraphs():
            check(subgraph)
    types(graph.outputs, "The result")
