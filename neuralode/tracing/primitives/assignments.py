"""Runs of assignments to one array. Left as traced, n of them would copy the array n times."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from neuralode.tracing.ir import Op, Primitive, Shape, Value, Var

Window = tuple[tuple[int, int], ...]  # a start and a step for each axis
LONG_RUN = 16
LARGEST_FOLLOWED = 2**20  # elements


def as_slices(window: Window, shape: Shape) -> tuple[slice, ...]:
    """The NumPy index of a block of `shape` at `window`."""
    stops = [start + step * n for (start, step), n in zip(window, shape)]
    return tuple(
        slice(start, stop if stop >= 0 else None, step) if n else slice(0, 0)
        for (start, step), stop, n in zip(window, stops, shape)
    )


def whole(ndim: int) -> Window:
    """The window that starts at the origin and skips nothing."""
    return ((0, 1),) * ndim


def _sets(op: Op) -> bool:
    return op.primitive.name == "place" and op.params["mode"] == "set"


def _assigns(op: Op) -> bool:
    """Whether the result is the first operand with the others written into it."""
    if not _sets(op) or op.args[0].shape != op.outs[0].shape:
        return False
    return bool(op.params["windows"][0] == whole(len(op.outs[0].shape)))


class _Contents:
    """Which of the pieces that were written to an array each element now holds."""

    def __init__(self, first: Value) -> None:
        self.pieces = [(first, whole(len(first.shape)))]
        self.owners = np.zeros(first.shape, np.int32)

    def write(self, piece: Value, window: Window) -> None:
        self.owners[as_slices(window, piece.shape)] = len(self.pieces)
        self.pieces.append((piece, window))

    def read(self, op: Op) -> Op:
        """The slice `op`, taken from one piece if it lies in one."""
        wanted, shape = op.params["window"], op.outs[0].shape
        owners = self.owners[as_slices(wanted, shape)]
        if not owners.size or (owners != owners.flat[0]).any():
            return op
        piece, window = self.pieces[owners.flat[0]]
        if (window, piece.shape) == (wanted, shape):
            return Op(Primitive.registry["reshape"], [piece], {"shape": shape}, op.outs)
        inside = tuple(
            ((start - first) // stride, step // stride if n > 1 else 1)
            for (start, step), (first, stride), n in zip(wanted, window, shape)
        )
        return Op(op.primitive, [piece], op.params | {"window": inside}, op.outs)


def with_reads_forwarded(ops: list[Op]) -> list[Op]:
    """Where there are many assignments, a read such as that of `du[i] += x` skips the array."""
    if sum(map(_sets, ops)) < LONG_RUN:
        return ops
    latest: dict[Var, _Contents] = {}
    result = []
    for op in ops:
        if _assigns(op) and 1 < op.outs[0].type.size <= LARGEST_FOLLOWED:
            first = op.args[0]
            contents = latest.pop(first, None) if type(first) is Var else None
            latest[op.outs[0]] = contents = contents or _Contents(first)
            for piece, window in zip(op.args[1:], op.params["windows"][1:]):
                contents.write(piece, window)
        elif op.primitive.name == "slice" and type(x := op.args[0]) is Var and x in latest:
            op = latest[x].read(op)
        result.append(op)
    return result


def _joined(run: list[Op]) -> Op:
    """One operation for a run, without the pieces that a later one replaces."""
    latest: dict[tuple[Window, Shape], Value] = {}
    for k, op in enumerate(run):
        for piece, window in [*zip(op.args, op.params["windows"])][k > 0 :]:
            latest.pop((window, piece.shape), None)
            latest[window, piece.shape] = piece
    params = run[-1].params | {"windows": tuple(window for window, _ in latest)}
    return Op(run[-1].primitive, list(latest.values()), params, run[-1].outs)


def with_runs_merged(ops: list[Op], outputs: Sequence[Value]) -> list[Op]:
    """Assignments with no read between them become one operation."""
    makers = {op.outs[0]: op for op in ops if _sets(op)}
    if len(makers) < 2:
        return ops
    uses = Counter(x for op in ops for x in op.args if type(x) is Var and x in makers)
    uses.update(x for x in outputs if type(x) is Var)
    result, merged = [], set()
    for op in reversed(ops):
        if op in merged:
            continue
        run = [op]
        while _assigns(run[-1]) and type(x := run[-1].args[0]) is Var:
            if x not in makers or uses[x] > 1:
                break
            run.append(makers[x])
        if len(run) > 1:
            merged.update(run)
            op = _joined(run[::-1])
        result.append(op)
    return result[::-1]
