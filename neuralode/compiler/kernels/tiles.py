"""Narrow layers on few rows, as one kernel: a block takes a tile of rows through them all.

A kernel for each layer would spend its time on being launched. Sums over the rows, such as the
gradients of weights, stay outside: they are products, and the next stage does not wait for them.
"""

from functools import lru_cache

from neuralode.compiler.graph.chains import MAX_ROW_SIZE, RowChain, first_chain, has_rows
from neuralode.compiler.graph.tiling import _apply, _by_tiles
from neuralode.compiler.kernels import rows as row_loops
from neuralode.compiler.kernels import shapes
from neuralode.compiler.loops.teams import BLOCK_WORK, work_of
from neuralode.tracing.ir import FLOAT64, Graph, Op, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.traces import stage_closed

TILES = 256  # about two for each multiprocessor
DOUBLE_COST = 3  # of a layer in float64, with its activation, against one in float32
MOST_WORK = 2**23  # of one product: with more, its own kernel is faster, on tensor cores


@lru_cache(maxsize=256)
def with_tiles(graph: Graph) -> Graph:
    """`graph` with each suitable chain as a map, in its loops and calls too."""
    ops = [
        op
        if op.primitive is control.MAP or not any(op.subgraphs())
        else Op(op.primitive, op.args, {k: with_tiles(g) for k, g in op.params.items()}, op.outs)
        for op in graph.ops
    ]
    graph = Graph(graph.inputs, ops, graph.outputs)
    chain = _suitable_chain(ops)
    return graph if chain is None else with_tiles(_mapped(graph, chain))


def gains_from_tiles(graph: Graph, looped: bool = False) -> bool:
    """Whether a loop has a chain that is too large for one block of a single kernel."""
    chain = _suitable_chain(graph.ops) if looped else None
    if chain is not None and max(map(_cost_in_a_block, chain.products)) > BLOCK_WORK:
        return True
    return any(
        gains_from_tiles(inner, looped or op.primitive is control.WHILE)
        for op in graph.ops
        if op.primitive is not control.MAP
        for inner in op.subgraphs()
    )


def _cost_in_a_block(op: Op) -> int:
    return work_of(op)[1] * (DOUBLE_COST if op.outs[0].dtype == FLOAT64 else 1)


def _suitable_chain(ops: list[Op]) -> RowChain | None:
    leading = {op.outs[0].shape[:1] for op in ops if op.primitive is arrays.CONTRACT}
    for rows in sorted(leading - {()}, reverse=True):
        if _tile(*rows) and (chain := _without_sums(first_chain(ops, rows))):
            return chain
    return None


def _tile(rows: int) -> int:
    """Its rows, or 0 if no number suits. Rows that were left over would need kernels too."""
    if not MAX_ROW_SIZE < rows < row_loops.LEAST_ROWS:
        return 0
    best = -(-rows // TILES)
    sizes = [n for n in range(-(-best // 3), 2 * best + 1) if rows % n == 0]
    return min(sizes, key=lambda n: abs(n - best), default=0)


def _without_sums(chain: RowChain | None) -> RowChain | None:
    """The rest of the chain, if that is still worth a kernel."""
    if chain is None:
        return None
    sums = [op for op in chain.ops if not has_rows(op.outs[0].shape, chain.rows)]
    rest = [op for op in chain.ops if has_rows(op.outs[0].shape, chain.rows)]
    chain = chain._replace(ops=rest, after=sums + chain.after)
    work = [work_of(op)[1] for op in chain.products]
    pays = len(work) >= 2 and shapes.SMALL_WORK < max(work) <= MOST_WORK
    return chain if pays and chain.inputs()[1] else None


def _mapped(graph: Graph, chain: RowChain) -> Graph:
    def tiled(*args: Value) -> list[Value]:
        values = dict(zip(graph.inputs, args))
        _apply(chain.before, values)
        values |= _by_tiles(chain, values, graph.outputs, _tile(*chain.rows), flat=False)
        _apply(chain.after, values)
        return [values[x] if type(x) is Var else x for x in graph.outputs]

    return stage_closed(tiled, graph.input_types)
