"""Teams: who executes a stretch of a program, and how its arrays are laid out."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from neuralode.tracing.ir import FLOAT32, FLOAT64, Graph, Op, Shape, type_of
from neuralode.tracing.primitives.composites import LAPACK
from neuralode.tracing.primitives.control import MAP, WHILE

WARP = 32
ROW_PADDING = 4
SHORT = 4  # an axis of up to this length may be unrolled
GRID_BLOCK = 256  # threads in each block of a team that spans the GPU
LEAST_FOR_KERNELS = {
    "contract": 2**20,
    "convolve": 2**18,
    "fft": 2**12,
    "scatter_add": 2**13,
    "": 2**20,
}
# The columns of a matrix from which a call of the library beats the generated loops.
LEAST_FOR_CUSOLVER = {"getrf": 64, "trsm": 64, "potrf": 64, "geqrf": 64, "syevd": 32, "gesdd": 64}
BLOCK_WORK = 2**16  # the most multiplications of an operation in a program of one block
BLOCK_SHARE = 2**14  # the elements that one block gets through while a kernel is launched
TRANSFORM_COST = 32  # a block has no cuFFT: it makes many passes, which are slow to compile too
FACTORING_COST = 4  # for each element: a block's loops against a call of cuSOLVER
LONG_MEMBER, FEW_MEMBERS = 3000, 128  # operations, and about a GPU's multiprocessors
GRID_THREADS = 2**17  # about as many as a large GPU runs at once; only used to split work


@dataclass(frozen=True)
class Team:
    """`kind` is one of:

    "vector": a CPU thread with SIMD along an axis; large loops are shared among threads.
    "lanes": a CPU thread with a member of a map in each SIMD lane.
    "thread": one GPU thread.  "block": `threads` of one GPU block.  "grid": the whole GPU.
    "kernels": the whole GPU too, with a kernel for each loop.
    """

    kind: str
    lanes: int = 1
    threads: int = 1
    member: bool = False  # it runs the body of a map
    by_rows: bool = False  # a GPU block whose arrays have a row for each thread, or such a thread
    pads: bool = False  # a GPU block that spreads the columns of its matrices over the banks

    @property
    def on_gpu(self) -> bool:
        return self.kind in ("thread", "block", "grid", "kernels")

    @property
    def cooperates(self) -> bool:
        """Whether several threads share each loop, with barriers between loops."""
        return self.kind in ("block", "grid", "kernels")

    @property
    def is_group(self) -> bool:
        """Whether it is a warp, or part of one, that runs members beside others in its block."""
        return self.kind == "block" and self.member and self.threads <= WARP

    @property
    def per_block(self) -> int:
        """How many such teams run members in one GPU block, or on one CPU thread."""
        return GRID_BLOCK // self.threads if self.on_gpu and self.member else 1

    def has_a_row_each(self, shape: Shape) -> bool:
        return self.by_rows and self.cooperates and shape[:1] == (self.threads,)

    def layout(self, shape: Shape, leading: int = 0) -> tuple[list[int], int, int | None]:
        """The strides and size of an array, and the axis that is padded to whole vectors.

        The `leading` axes stay outermost, since they will be indexed.
        """
        order, extents, padded = list(range(len(shape))), list(shape), None
        if self.kind == "vector" and prod(shape[leading:]) > 1:
            padded = max(order[leading:], key=lambda axis: (shape[axis], axis))
            order.append(order.pop(padded))
            extents[padded] = round_up(shape[padded], self.lanes)
        elif self.has_a_row_each(shape) and len(shape) > 1 and not leading:
            # Neighbouring threads get neighbouring addresses, and columns different banks.
            order.append(order.pop(0))
            extents[0] += ROW_PADDING
        elif self.pads and len(shape) == 2 and shape[0] > 16 and shape[1] % 16 == 0:
            extents[1] += ROW_PADDING
        strides, size = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = size if shape[axis] != 1 else 0
            size *= abs(extents[axis])
        return strides, size, padded


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _operations(graph: Graph, into_maps: bool, looped: bool = False) -> Iterator[tuple[Op, bool]]:
    """Every operation, and whether it stands in a loop."""
    for op in graph.ops:
        yield op, looped
        if into_maps or op.primitive is not MAP:
            for inner in op.subgraphs():
                yield from _operations(inner, into_maps, looped or op.primitive is WHILE)


def work_of(op: Op) -> tuple[int, int]:
    """The size of an operation's largest array, and its count of multiplications."""
    if op.primitive.structural or op.primitive.name in (
        "reshape",
        "slice",
        "transpose",
        "constant",
    ):
        return 0, 0
    size = op.outs[0].type.size
    if op.primitive.name == "contract":
        labels, shapes = op.params["labels"], [arg.shape for arg in op.args]
        return size, prod(dict(zip(labels[0] + labels[1], shapes[0] + shapes[1])).values())
    if op.primitive.name == "convolve":
        return size, prod(op.params["stencil"].y[:-1]) * prod(op.params["stencil"].w)
    if op.primitive.name in ("reduce", "scatter_add"):
        size = max(size, type_of(op.args[0]).size)
    return size, size


def _hot_work(graph: Graph, into_maps: bool) -> list[tuple[Op, int, int]]:
    """The work of the operations in loops, or of all of them if there is no loop."""
    found = [(op, looped) for op, looped in _operations(graph, into_maps)]
    any_loop = any(looped for _, looped in found)
    return [(op, *work_of(op)) for op, looped in found if looped or not any_loop]


def _largest(graph: Graph) -> tuple[int, int]:
    work = _hot_work(graph, into_maps=False)
    return max((w[1] for w in work), default=1), max((w[2] for w in work), default=1)


def _block_threads(size: int) -> int:
    rounds = -(-max(size, 1) // 320)
    return round_up(-(-max(size, 1) // rounds), WARP) if rounds < 4 else 512


def cpu_team(graph: Graph, vector_bytes: int) -> Team:
    """As many lanes as fit of the precision in which most of the work is done."""
    totals, has_single = {FLOAT32: 0, FLOAT64: 0}, False
    for op, size, work in _hot_work(graph, into_maps=True):
        has_single |= size == 1 and op.outs[0].dtype == FLOAT32
        if size > 1 and op.outs[0].dtype in totals:
            totals[op.outs[0].dtype] += work
    # Times are double scalars, so scalars tell only where there are no arrays.
    is_single = totals[FLOAT32] > totals[FLOAT64] if any(totals.values()) else has_single
    return Team("vector", vector_bytes // (4 if is_single else 8))


def is_for_cusolver(op: Op) -> bool:
    least = LEAST_FOR_CUSOLVER.get(op.params["routine"].name) if op.primitive is LAPACK else None
    return least is not None and op.args[0].shape[1] >= least


def _for_cusolver(graph: Graph) -> list[Op]:
    """In a loop or not: a factorisation's generated form is a long loop itself."""
    return [op for op, _ in _operations(graph, into_maps=False) if is_for_cusolver(op)]


def fills_a_gpu(graph: Graph) -> bool:
    """Whether some operation gains more from a kernel of its own than the launches cost."""
    for op, size, work in _hot_work(graph, into_maps=False):
        least = LEAST_FOR_KERNELS.get(op.primitive.name, LEAST_FOR_KERNELS[""])
        if (size if op.primitive.name in ("fft", "scatter_add") else work) >= least:
            return True
    return bool(_for_cusolver(graph))


def has_few_long_members(graph: Graph) -> bool:
    """Whether all its loops are in maps that compile sooner as kernels of their own.

    With few members, such a kernel need not save registers for a second block.
    """
    ops = [op for op, _ in _operations(graph, into_maps=False)]
    maps = [op for op in ops if op.primitive is MAP]
    length = sum(1 for op in maps for _ in _operations(op.params["body"], into_maps=True))
    if length < LONG_MEMBER or any(op.primitive is WHILE for op in ops):
        return False
    return all(op.args[-1].shape[0] <= FEW_MEMBERS for op in maps)


def outgrows_a_block(body: Graph, members: int) -> bool:
    """Whether a map ends sooner if its members take the whole GPU in turn, not a block each."""
    costs = [
        TRANSFORM_COST * size if op.primitive.name == "fft" else max(size, work // 16)
        for op, size, work in _hot_work(body, into_maps=False)
    ]
    costs += [FACTORING_COST * type_of(op.args[0]).size for op in _for_cusolver(body)]
    return fills_a_gpu(body) and max(costs) >= BLOCK_SHARE * min(members, GRID_THREADS // 512)


def gpu_team(graph: Graph) -> Team:
    """One block while that beats paying a microsecond for each barrier of the whole GPU."""
    size, work = _largest(graph)
    once = max((work_of(op)[1] for op, _ in _operations(graph, into_maps=False)), default=0)
    has_map = any(op.primitive is MAP for op, _ in _operations(graph, into_maps=False))
    if has_map or size > 8192 or work > BLOCK_WORK or once > 2**21:
        return Team("grid", threads=GRID_BLOCK)
    return Team("block", threads=_block_threads(size))


def member_team(outer: Team, body: Graph, members: int) -> Team:
    """Side by side in lanes or threads if members are many and small, else a team for each."""
    size, work = _largest(body)
    if outer.on_gpu:
        if (
            any(t.shape[:1] == (outer.threads,) for t in body.input_types)
            and size <= 64 * outer.threads
        ):
            return Team("block", 1, outer.threads, True, by_rows=size > outer.threads)
        if work <= 16 or (size <= 32 and work <= 2048 and members >= 8192):
            return Team("thread", member=True)
        # As few threads as fill the GPU and leave each a share that fits in shared memory.
        share = max(size // 32, min(size, GRID_THREADS // max(members, 1)))
        threads = next((n for n in (8, 16, WARP) if share < 2 * n), outer.threads)
        return Team("block", 1, threads, True, pads=outer.kind == "kernels")
    side_by_side = size <= 256 and work <= 16384 and members >= max(2, outer.lanes // 2)
    return Team("lanes" if side_by_side else "vector", outer.lanes, member=True)
