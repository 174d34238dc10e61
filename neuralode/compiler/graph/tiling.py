"""Running a chain of operations on many rows one tile of rows at a time.

A small network applied to each cell of a large grid would otherwise write every layer's
activations to memory. As a map over tiles, they stay in the cache or in GPU shared memory.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from neuralode.autodiff.rules import add
from neuralode.compiler.loops.teams import Team
from neuralode.tracing.ir import Graph, Op, Shape, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.traces import bind, stage_closed

MAX_ROW_SIZE = 64
CPU_TILE_BYTES = 8192  # of the widest array, so that a few fit the first-level cache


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
    before, chain, after = _partition(ops, rows)
    widest = max((op.outs[0].type for op in chain), key=lambda t: t.size, default=None)
    made = {out for op in chain for out in op.outs}
    has_input = any(_has_rows(x.shape, rows) and x not in made for op in chain for x in op.args)
    if widest is None or not has_input or sum(op.primitive is arrays.CONTRACT for op in chain) < 2:
        return graph
    row_bytes = max(widest.size // rows, 1) * widest.dtype.itemsize
    tile = team.threads if team.on_gpu else max(CPU_TILE_BYTES // row_bytes // 64, 2) * 64
    if rows < (1 if team.on_gpu else 4) * tile:
        return graph

    def tiled(*args: Value) -> list[Value]:
        values = dict(zip(graph.inputs, args))
        _apply(before, values)
        wanted = {x for op in after for x in op.args if type(x) is Var}
        wanted |= {x for x in graph.outputs if type(x) is Var}
        values |= _by_tiles(chain, values, wanted, rows, tile)
        _apply(after, values)
        return [values[x] if type(x) is Var else x for x in graph.outputs]

    return tile_rows(stage_closed(tiled, graph.input_types), team)


def _has_rows(shape: Shape, rows: int) -> bool:
    return shape[:1] == (rows,)


def _is_row_wise(op: Op, rows: int) -> bool:
    """Whether `op` treats each row by itself, or sums over the rows."""
    if op.primitive.multiple or op.primitive.structural or op.primitive.name == "checked":
        return False
    out = op.outs[0].shape
    if op.primitive is arrays.GATHER:  # every tile may read the whole table
        table, index = op.args
        fits = prod(out[1:]) <= MAX_ROW_SIZE
        return fits and _has_rows(index.shape, rows) and not _has_rows(table.shape, rows)
    shapes = [arg.shape for arg in op.args]
    long = [shape for shape in (*shapes, out) if _has_rows(shape, rows)]
    short = [shape for shape in (*shapes, out) if not _has_rows(shape, rows)]
    if not long or any(prod(s[1:]) > MAX_ROW_SIZE for s in long):
        return False
    if any(max(s, default=0) > MAX_ROW_SIZE for s in short):
        return False
    name, params = op.primitive.name, op.params
    if op.primitive.elementwise or name == "broadcast":
        return all(len(shape) == len(out) for shape in long)
    if name in ("reshape", "transpose"):
        return not short
    if name == "reduce":
        return 0 not in params["axes"] or params["kind"] == "sum"
    if name == "contract":
        terms = zip(params["labels"], (*shapes, out))
        return len({labels[0] for labels, shape in terms if _has_rows(shape, rows)}) == 1
    windows = params.get("windows", [params.get("window")])
    return name in ("slice", "place") and not short and all(w[0] == (0, 1) for w in windows)


def _partition(ops: Sequence[Op], rows: int) -> tuple[list[Op], list[Op], list[Op]]:
    """The first chain of row-wise operations, with what must come before it and after it."""
    before: list[Op] = []
    chain: list[Op] = []
    after: list[Op] = []
    in_chain: set[Var] = set()
    late: set[Var] = set()  # known only once every tile is done
    effects_are_late = False
    for op in ops:
        args = {x for x in op.args if type(x) is Var}
        ordered = op.primitive.structural
        if args.isdisjoint(late) and _is_row_wise(op, rows):
            chain.append(op)
            (in_chain if _has_rows(op.outs[0].shape, rows) else late).update(op.outs)
        elif (
            args.isdisjoint(late)
            and args.isdisjoint(in_chain)
            and not (ordered and effects_are_late)
        ):
            before.append(op)
        else:
            after.append(op)
            late.update(op.outs)
            effects_are_late |= ordered
    return before, chain, after


def _apply(ops: Sequence[Op], values: dict[Var, Value], rows: int = -1, count: int = 0) -> None:
    """Apply `ops`, to `count` rows where they had `rows`."""
    for op in ops:
        params = op.params
        if "shape" in params and _has_rows(params["shape"], rows):
            params = params | {"shape": (count, *params["shape"][1:])}
        result = bind(
            op.primitive, *[values[x] if type(x) is Var else x for x in op.args], **params
        )
        values.update(zip(op.outs, result if op.primitive.multiple else [result]))


def _by_tiles(
    chain: list[Op], values: dict[Var, Value], wanted: set[Var], rows: int, tile: int
) -> dict[Var, Value]:
    """The `wanted` results of the chain. Rows left over after the last tile are done directly."""
    inputs = list(
        dict.fromkeys(x for op in chain for x in op.args if type(x) is Var and x in values)
    )
    shared = [x for x in inputs if not _has_rows(x.shape, rows)]
    mapped = [x for x in inputs if _has_rows(x.shape, rows)]
    results = [out for op in chain for out in op.outs if out in wanted]
    stacked = [x for x in results if _has_rows(x.shape, rows)]
    summed = [x for x in results if not _has_rows(x.shape, rows)]
    tiles, rest = divmod(rows, tile)

    def on(count: int, *args: Value) -> list[Value]:
        local = dict(zip(shared + mapped, args))
        _apply(chain, local, rows, count)
        return [local[x] for x in stacked + summed]

    def cut(x: Var, start: int, count: int) -> Value:
        window = ((start, 1), *arrays.whole(len(x.shape) - 1))
        return arrays.block(values[x], window, (count, *x.shape[1:]))

    common = [values[x] for x in shared]
    types = [x.type for x in shared] + [x.type._replace(shape=(tile, *x.shape[1:])) for x in mapped]
    body = stage_closed(lambda *args: on(tile, *args), types)
    split = [arrays.reshape(cut(x, 0, tiles * tile), (tiles, tile, *x.shape[1:])) for x in mapped]
    found = list(control.bind_map(body, common, split, len(summed)))
    found[: len(stacked)] = [
        arrays.reshape(y, (tiles * tile, *y.shape[2:])) for y in found[: len(stacked)]
    ]
    if rest:
        last = on(rest, *common, *[cut(x, tiles * tile, rest) for x in mapped])
        found = [
            arrays.concatenate([y, z], 0) if k < len(stacked) else add(y, z)
            for k, (y, z) in enumerate(zip(found, last))
        ]
    return dict(zip(stacked + summed, found))
