"""Narrow layers on many rows, as one kernel: a thread takes a row through them all, in registers.

Weights lie in shared memory. For their gradients, threads leave their rows' factors there too, and
then each sums a patch of some outer product over the rows of its block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from neuralode.compiler.graph.chains import RowChain, first_chain
from neuralode.compiler.kernels.shapes import PROCESSORS
from neuralode.compiler.loops import ir
from neuralode.compiler.loops.arrays import Array, dense_strides, integer, view
from neuralode.compiler.loops.elements import Apply, Buffer, Coordinate, Expr, Load, Number, Scalar
from neuralode.compiler.loops.lowering import Builder
from neuralode.compiler.loops.teams import Team, round_up, work_of
from neuralode.tracing.ir import INT32, Graph, Op, Primitive, Shape, Type, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.traces import stage_closed

THREADS, PATCH = 128, 4
LEAST_ROWS = 8192
MAX_ROW_WORK = 5000  # with more, separate products are as fast, and far quicker to compile
LONG_ROW_WORK = 2300
REGISTER_SUMS = 72
TEAM = Team("thread", by_rows=True)


class Sum(NamedTuple):
    """A sum over rows of one result of the body, or of the outer product of two."""

    factors: tuple[int, ...]  # their places among the body's results
    guard: bool
    axes: Shape  # the order of its axes among those of the factors


# rows(*shared, *long) gives `stacked` results with rows, and then the `sums`.
ROWS = Primitive(
    "rows", lambda *types, **_: [], lambda *_, **__: [], multiple=True, structural=True
)


@lru_cache(maxsize=256)
def with_chains(graph: Graph, fast_bytes: int) -> Graph:
    """`graph` with each suitable chain as one operation, in its loops and calls too."""
    ops = [
        op
        if op.primitive in (control.MAP, ROWS) or not any(op.subgraphs())
        else Op(
            op.primitive,
            op.args,
            {k: with_chains(g, fast_bytes) for k, g in op.params.items()},
            op.outs,
        )
        for op in graph.ops
    ]
    shapes = [op.outs[0].shape for op in ops if op.primitive is arrays.CONTRACT]
    for rows in sorted(
        {s[:k] for s in shapes for k in (len(s) - 1, 1) if k > 0}, key=lambda s: (-prod(s), s)
    ):
        chain = first_chain(ops, rows) if prod(rows) >= LEAST_ROWS else None
        if chain and (op := _as_one(chain, graph.outputs, fast_bytes)):
            ops = [*chain.before, op, *chain.after]
            return with_chains(Graph(graph.inputs, ops, graph.outputs), fast_bytes)
    return Graph(graph.inputs, ops, graph.outputs)


def _as_one(chain: RowChain, returned: Sequence[Value], fast_bytes: int) -> Op | None:
    work = sum(work_of(op)[1] for op in chain.ops) // prod(chain.rows)
    (summed, stacked), depth = chain.outputs(returned), len(chain.rows)
    if work > MAX_ROW_WORK or len({x.dtype for x in summed}) > 1:
        return None
    copies, own = _with_own_weights(chain)
    long, (factors, sums) = chain.inputs()[1], _sums(chain, summed, len(stacked))
    # A turned matrix may look as if it had rows.
    shared = [x for group in own.inputs() for x in group if x not in long]

    def one_row(*args: Value) -> list[Value]:
        values = dict(zip(shared + long, args))
        own.apply(values, (1,) * depth)
        return [values[x] for x in stacked + factors]

    types = [x.type for x in shared]
    types += [x.type._replace(shape=(1,) * depth + x.shape[depth:]) for x in long]
    body = stage_closed(one_row, types)
    staged = sum(round_up(x.size, PATCH) for x in body.output_types[len(stacked) :])
    elements = 2 * sum(x.type.size for x in shared) + THREADS * (staged + 2 * PATCH)
    if elements * max(op.outs[0].dtype.itemsize for op in chain.ops) > fast_bytes:
        return None
    chain.before.extend(copies)
    params = {"rows": chain.rows, "shared": len(shared), "stacked": len(stacked), "sums": sums}
    return Op(ROWS, shared + long, params | {"body": body}, stacked + summed)


def _sums(chain: RowChain, summed: list[Var], first: int) -> tuple[list[Var], tuple[Sum, ...]]:
    """What each row contributes to the `summed` results, to be returned from place `first` on."""
    factors: list[Var] = []
    sums, depth = [], len(chain.rows)
    for op in (op for op in chain.ops if op.outs[0] in summed):
        left, right, out = op.params.get("labels", ("", "", ""))
        labels = left[depth:] + right[depth:]
        outer = op.primitive is arrays.CONTRACT and sorted(labels) == sorted(out)
        own = [x for x in op.args if type(x) is Var] if outer else op.outs
        factors += [x for x in dict.fromkeys(own) if x not in factors]
        axes = map(labels.index, out) if outer else range(len(op.outs[0].shape))
        places = tuple(first + factors.index(x) for x in own)
        sums.append(Sum(places, outer and op.params["guard"], tuple(axes)))
    return factors, tuple(sums)


def _with_own_weights(chain: RowChain) -> tuple[list[Op], RowChain]:
    """Each product gets its own copy of a matrix, turned so that neighbouring results read
    neighbouring weights. One that two products shared would be held in registers, and spill."""
    shared, copies, ops = chain.inputs()[0], [], []
    for op in chain.ops:
        args, labels = list(op.args), list(op.params.get("labels", ()))
        for k, x in enumerate(args if labels else ()):
            if type(x) is Var and x in shared and len(x.shape) == 2:
                turn = -1 if labels[k][0] == labels[2][-1:] else 1
                args[k] = copy = Var(None, x.type._replace(shape=x.shape[::turn]))
                labels[k] = labels[k][::turn]
                copies.append(Op(arrays.TRANSPOSE, [x], {"axes": (0, 1)[::turn]}, [copy]))
        params = op.params | {"labels": tuple(labels)} if labels else op.params
        ops.append(Op(op.primitive, args, params, op.outs))
    return copies, chain._replace(ops=ops)


class Patches(NamedTuple):
    """An outer product, by where its factors start in a staged row and their numbers of patches."""

    first: int
    down: int
    second: int
    across: int
    guard: bool


@dataclass(eq=False)
class RowLoop(ir.Statement):
    """Each block loads the `weights`, and then its threads run `body`, each for a `row`.

    A block leaves in its row of `totals` the sums of its threads' `own`, then those of each patch.
    """

    rows: int
    count: int  # of blocks
    row: Scalar
    thread: Scalar
    weights: ir.Block
    body: ir.Block
    staging: int  # where the staged rows start in shared memory
    is_long: bool
    resident: int = 0  # how many blocks must fit a multiprocessor at once, if they sum
    pitch: int = 0  # their length
    own: Buffer | None = None
    patches: list[Patches] = field(default_factory=list)
    totals: Load | None = None

    def declared(self) -> Sequence[Scalar]:
        return self.row, self.thread

    def targets(self) -> Sequence[Load | Scalar]:
        return [self.totals] if self.totals else []

    def blocks(self) -> Sequence[ir.Block]:
        return self.weights, self.body


def lower(
    outer: Builder,
    args: list[Array],
    body: Graph,
    rows: Shape,
    shared: int,
    stacked: int,
    sums: Sequence[Sum],
) -> list[Array]:
    inner, count = outer.nested([], TEAM), prod(rows)
    row, thread = (outer.new_scalar(INT32, False) for _ in range(2))
    weights, staging, common = _weights(inner, args[:shared])
    place = _unravelled(inner, row, rows)
    mine = [
        inner.copied(Array(_at(x.expr, place), t.shape))
        if t.size > 1
        else inner.array(_at(x.expr, place), t.shape)
        for x, t in zip(args[shared:], body.input_types[shared:])
    ]
    found, results = inner.run(body, common + mine), []
    for x in found[:stacked]:
        shape = rows + x.shape[len(rows) :]
        results.append(Array(target := outer.allocate(shape, x.expr.dtype, False), shape))
        part = _at(target, place)
        assert isinstance(part, Load)
        inner.store(part, x)
    is_long = sum(work_of(op)[1] for op in body.ops) > LONG_ROW_WORK
    loop = RowLoop(count, -(-count // THREADS), row, thread, weights, inner.block, staging, is_long)
    outer.block.append(loop)
    if sums:
        flat = {
            k: inner.stored(inner.reshape(found[k], (found[k].size,)))
            for k in range(stacked, len(found))
        }
        shapes = [
            sum((found[k].shape[len(rows) * (len(s.factors) - 1) :] for k in s.factors), ())
            for s in sums
        ]
        totals = _summed(outer, inner, loop, flat, sums)
        results += [
            outer.transpose(outer.reshape(x, shape), s.axes)
            for x, shape, s in zip(totals, shapes, sums)
        ]
    return results


def _weights(inner: Builder, shared: Sequence[Array]) -> tuple[ir.Block, int, list[Array]]:
    """The loops that copy arrays to shared memory, the bytes that they fill, and the copies."""
    loops: ir.Block = []
    end, copies = 0, []
    for x in shared:
        if x.size > 1:
            padded = (*x.shape[:-1], round_up(x.shape[-1], PATCH) if x.shape[-1] > 1 else 1)
            buffer = inner.new_buffer(x.expr.dtype, prod(padded), "fast", False)
            buffer.offset, end = end, end + round_up(buffer.nbytes, 16)
            loops.append(ir.Loop(x.shape, [ir.Store(view(buffer, dense_strides(padded)), x.expr)]))
            x = Array(view(buffer, dense_strides(padded)), x.shape)
        copies.append(x)
    return loops, end, copies


def _unravelled(inner: Builder, row: Expr, rows: Shape) -> dict[int, Expr]:
    place = {}
    for axis in reversed(range(1, len(rows))):
        place[axis] = inner.scalar(Apply("fmod", [row, integer(rows[axis])], INT32))
        row = inner.scalar(Apply("floor_divide", [row, integer(rows[axis])], INT32))
    return place | {0: row}


def _at(expr: Expr, place: dict[int, Expr]) -> Expr:
    """`expr` with some axes at the values of scalars."""
    if isinstance(expr, Apply):
        return Apply(expr.name, [_at(x, place) for x in expr.children], expr.dtype)
    if not isinstance(expr, (Load, Coordinate)):
        return expr
    rest = tuple((axis, stride) for axis, stride in expr.strides if axis not in place)
    terms = [(place[axis], stride) for axis, stride in expr.strides if axis in place]
    if isinstance(expr, Load):
        indices = [*(_at(x, place) for x in expr.children), *(x for x, _ in terms)]
        return Load(expr.buffer, expr.offset, rest, indices, [*expr.scales, *(s for _, s in terms)])
    total: Expr = Coordinate(expr.offset, rest)
    for index, stride in terms:
        total = Apply("add", [total, Apply("multiply", [index, integer(stride)], INT32)], INT32)
    return total


def _summed(
    outer: Builder, inner: Builder, loop: RowLoop, vectors: dict[int, Array], sums: Sequence[Sum]
) -> list[Array]:
    """The sums, each as a matrix. The smallest are kept in each thread's registers."""
    dtype = next(iter(vectors.values())).expr.dtype
    vectors = vectors | {-1: Array(Number(dtype.type(1)), (1,))}
    pairs = [(*s.factors, -1)[:2] for s in sums]
    sizes = [(vectors[a].size, vectors[b].size) for a, b in pairs]
    starts, in_registers = {}, 0
    for k in sorted(range(len(sums)), key=lambda k: prod(sizes[k])):
        if (
            min(sizes[k]) < PATCH
            and in_registers + prod(sizes[k]) <= REGISTER_SUMS * 4 // dtype.itemsize
        ):
            starts[k], in_registers = in_registers, in_registers + prod(sizes[k])
    loop.own = inner.new_buffer(dtype, in_registers, "local", False)
    for k, start in starts.items():
        a, b = (vectors[j] for j in pairs[k])
        factors = [Array(a.expr, (a.size, 1)), b]
        term = inner.elementwise(
            "scale" if sums[k].guard else "multiply", factors, Type(sizes[k], dtype)
        )
        inner.store(
            Load(loop.own, start, view(loop.own, dense_strides(sizes[k])).strides), term, add=True
        )
    staged = list(dict.fromkeys(j for k, pair in enumerate(pairs) if k not in starts for j in pair))
    *places, width = np.cumsum([0, *(round_up(vectors[j].size, PATCH) for j in staged)]).tolist()
    loop.pitch = width and (width // PATCH | 1) * PATCH  # an odd count spreads rows over the banks
    memory = inner.new_buffer(dtype, THREADS * loop.pitch, "fast", False)
    memory.offset, end = loop.staging, in_registers
    for j, place in zip(staged, places):
        x, padded = vectors[j], round_up(vectors[j].size, PATCH)
        inner.store(Load(memory, place, ((0, 1),), [loop.thread], [loop.pitch]), x)
        zeros = Array(Number(dtype.type(0)), (padded - x.size,))
        inner.store(Load(memory, place + x.size, ((0, 1),), [loop.thread], [loop.pitch]), zeros)
    pitches = {k: sizes[k][1] for k in starts}
    for k, pair in enumerate(pairs):
        if k not in starts:
            down, across = (-(-n // PATCH) for n in sizes[k])
            first, second = (places[staged.index(j)] for j in pair)
            loop.patches.append(Patches(first, down, second, across, sums[k].guard))
            starts[k], pitches[k], end = end, across * PATCH, end + down * across * PATCH**2
    patches = sum(x.down * x.across for x in loop.patches)
    registers = (in_registers + 32 * -(-patches // THREADS) + width) * dtype.itemsize // 4
    most = 4 if registers <= 64 else 2
    loop.resident = max(1, min(most, 200_000 // (loop.staging + memory.nbytes + 1)))
    loop.count = -(-loop.count // -(-loop.count // (loop.resident * PROCESSORS)))
    loop.totals = outer.allocate((loop.count, end), dtype, False)
    whole = outer.reduce(outer.array(loop.totals, (loop.count, end)), (0,), "sum")
    total = outer.copied(whole).expr
    assert isinstance(total, Load)
    strides = [[pitches[k] * (m > 1), int(n > 1)] for k, (m, n) in enumerate(sizes)]
    return [
        outer.array(Load(total.buffer, starts[k], view(total.buffer, strides[k]).strides), size)
        for k, size in enumerate(sizes)
    ]
