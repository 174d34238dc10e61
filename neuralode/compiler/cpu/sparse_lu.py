"""Calling the sparse LU of sparse_lu.h. The pattern is an argument, so the text never grows."""

from collections.abc import Sequence

from neuralode.compiler.codegen.expressions import Expressions
from neuralode.compiler.codegen.vectors import Vectors
from neuralode.compiler.cpu.templates import Template
from neuralode.compiler.loops.arrays import Array
from neuralode.compiler.loops.elements import Load
from neuralode.compiler.loops.ir import LapackCall
from neuralode.compiler.loops.lowering import Builder
from neuralode.tracing.ir import Type
from neuralode.tracing.primitives.composites import CHUNK, PANEL, SparseRoutine, refinement_limits

NAMES = ("sparse_factor", "sparse_substitute")


def lower(builder: Builder, routine: SparseRoutine, args: Sequence[Array]) -> list[Array]:
    """The call's arrays are its result, the operands, the table and scratch."""

    def contiguous(x: Array) -> Load:
        in_place = isinstance(x.expr, Load) and builder.is_free(x) and x.expr.stride(0) == 1
        load = (x if in_place else builder.copied(x)).expr
        assert isinstance(load, Load)
        return load

    (type,) = routine.result_types(*[Type(x.shape, x.expr.dtype) for x in args])
    result, scratch = (builder.allocate((n,), type.dtype, False) for n in (type.size, routine.room))
    arrays = [result, *map(contiguous, [*args, builder.constant(routine.table)]), scratch]
    numbers = list(map(int, routine.options))
    builder.block.append(LapackCall(routine.name, arrays, numbers, routine.work))
    return [builder.array(result, type.shape)]


def template(writer: Expressions, call: LapackCall) -> Template:
    """That for the call's precision, with the header included."""
    own, dtype = writer.vectors, call.arrays[0].dtype
    lanes = min(own.register_bytes // dtype.itemsize, CHUNK)
    c = Template(Vectors(lanes, own.register_bytes, own.definitions), dtype)
    own.definitions.setdefault("sparse layout", f"enum {{ CHUNK = {CHUNK}, PANEL = {PANEL} }};")
    limits = refinement_limits(dtype)._asdict().items()
    c.define(
        "sparse limits", "\n".join(f"static const T {k.upper()}_T = {x!r};" for k, x in limits)
    )
    c.include("sparse_lu.h")
    return c
