"""Running a chain of operations on many rows one tile of rows at a time.

A small network applied to each cell of a large grid would otherwise write every layer's
activations to memory. As a map over tiles, they stay in the cache or in GPU shared memory.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from neuralode.autodiff.rules import add
from neuralode.compiler.graph.chains import MAX_ROW_SIZE, RowChain, first_chain
from neuralode.compiler.loops.teams import Team, work_of
from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.traces import rebind, stage_closed

CPU_TILE_BYTES = 8192  # of the widest array, so that a few fit the first-level cache
MOST_ROW_WORK = 1024  # operations of a GPU thread on its row, all of which are unrolled


@lru_cache(maxsize=256)
def tile_rows(graph: Graph, team: Team) -> Graph:
    """`graph` with such chains replaced, in its loops and calls too."""
    if team.kind == "block":
        return graph
    ops = [
        op
        if op.primitive is control.MAP or not any(op.subgraphs())
        else Op(
            op.primitive, op.args, {k: tile_rows(g, team) for k, g in op.params.items()}, op.outs
        )
        for op in graph.ops
    ]
    graph = Graph(graph.inputs, ops, graph.outputs)
    products = [op for op in ops if op.primitive is arrays.CONTRACT and op.outs[0].shape]
    rows = max((op.outs[0].shape[0] for op in products), default=0)
    if rows <= MAX_ROW_SIZE:
        return graph
    chain = first_chain(ops, (rows,), gathers=not team.on_gpu)
    if chain is None:
        return graph
    widest = max((op.outs[0].type for op in chain.ops), key=lambda t: t.size)
    row_bytes = max(widest.size // rows, 1) * widest.dtype.itemsize
    tile = team.threads if team.on_gpu else max(CPU_TILE_BYTES // row_bytes // 64, 2) * 64
    if not _suits_a_gpu(chain, tile) if team.on_gpu else rows < 4 * tile:
        return graph
    if not team.on_gpu:  # rows that are left over would be done by one thread, and copied
        sizes = range(tile * 3 // 4, 2 * tile, team.lanes)
        tile = min(sizes, key=lambda n: (rows % n > 0, n % (2 * team.lanes) > 0, abs(n - tile)))

    def tiled(*args: Value) -> list[Value]:
        values = dict(zip(graph.inputs, args))
        _apply(chain.before, values)
        values |= _by_tiles(chain, values, graph.outputs, tile, not team.on_gpu)
        _apply(chain.after, values)
        return [values[x] if type(x) is Var else x for x in graph.outputs]

    return tile_rows(stage_closed(tiled, graph.input_types), team)


def _suits_a_gpu(chain: RowChain, tile: int) -> bool:
    """Tiles save a GPU its barriers, but not if rows are left over, which need them all.

    A long chain outgrows shared memory, and takes ptxas minutes.
    """
    (rows,) = chain.rows
    return rows % tile == 0 and sum(work_of(op)[1] for op in chain.ops) <= MOST_ROW_WORK * rows


def _apply(ops: Sequence[Op], values: dict[Var, Value]) -> None:
    for op in ops:
        operands = [values[x] if type(x) is Var else x for x in op.args]
        values.update(zip(op.outs, rebind(op, operands)))


def _by_tiles(
    chain: RowChain, values: dict[Var, Value], returned: Sequence[Value], tile: int, flat: bool
) -> dict[Var, Value]:
    """The results of the chain. Rows left over after the last tile are done directly."""
    (shared, mapped), (summed, stacked) = chain.inputs(), chain.outputs(returned)
    tiles, rest = divmod(chain.rows[0], tile)

    def on(count: int, *args: Value) -> list[Value]:
        local = dict(zip(shared + mapped, args))
        chain.apply(local, (count,))
        return [local[x] for x in stacked + summed]

    # A scatter wants each row contiguous. Tiles that return theirs flat see to that in parallel.
    scattered = {op.args[0] for op in chain.after if op.primitive is arrays.SCATTER_ADD}

    def on_tile(*args: Value) -> list[Value]:
        return [
            arrays.reshape(y, (prod(y.shape),)) if flat and x in stacked and x in scattered else y
            for x, y in zip(stacked + summed, on(tile, *args))
        ]

    def cut(x: Var, start: int, count: int) -> Value:
        window = ((start, 1), *arrays.whole(len(x.shape) - 1))
        return arrays.block(values[x], window, (count, *x.shape[1:]))

    common = [values[x] for x in shared]
    types = [x.type for x in shared] + [x.type._replace(shape=(tile, *x.shape[1:])) for x in mapped]
    body = stage_closed(on_tile, types)
    split = [arrays.reshape(cut(x, 0, tiles * tile), (tiles, tile, *x.shape[1:])) for x in mapped]
    found = list(control.bind_map(body, common, split, len(summed)))
    found[: len(stacked)] = [
        arrays.reshape(y, (tiles * tile, *x.shape[1:])) for x, y in zip(stacked, found)
    ]
    if rest:
        last = on(rest, *common, *[cut(x, tiles * tile, rest) for x in mapped])
        found = [
            arrays.concatenate([y, z], 0) if k < len(stacked) else add(y, z)
            for k, (y, z) in enumerate(zip(found, last))
        ]
    return dict(zip(stacked + summed, found))
