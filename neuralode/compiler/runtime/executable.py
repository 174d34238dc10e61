"""What running a compiled program involves on any device: arguments, stacks and status."""

import threading
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import numpy as np

from neuralode.compiler.building import LaunchPlan
from neuralode.compiler.graph.passes import Lowerable
from neuralode.compiler.loops.memory import ALIGNMENT
from neuralode.compiler.loops.teams import round_up
from neuralode.tracing.ir import Type, Value
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.elementwise import OUT_OF_RANGE

STATUS_WORDS = 12  # named in prelude.h
STAGED_BYTES = 2**14  # smaller arrays are copied, which is quicker than finding their address
FIRST_HEAP_BYTES = 2**26
MAX_ROWS = 2**30


def aligned_bytes(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class Arena:
    """One block of host memory: a table of the arguments' addresses, then the small arguments."""

    def __init__(self, types: Sequence[Type]) -> None:
        self.offsets: list[int | None] = []
        size = round_up(8 * len(types), ALIGNMENT)
        for type in types:
            nbytes = type.size * type.dtype.itemsize
            small = not type.ref and nbytes <= STAGED_BYTES
            self.offsets.append(size if small else None)
            size += round_up(nbytes, ALIGNMENT) if small else 0
        self.bytes = aligned_bytes(size)
        self.table = self.bytes[: 8 * len(types)].view(np.uint64)
        self.views = [
            None if offset is None else np.ndarray(type.shape, type.dtype, self.bytes, offset)
            for type, offset in zip(types, self.offsets)
        ]


class Executable:
    """A loaded program. Each calling thread has a workspace of its own, which it keeps."""

    def __init__(self, prepared: Lowerable, plan: LaunchPlan) -> None:
        self.plan, (graph, self.reports) = plan, prepared
        self.input_types, self.output_types = graph.input_types, graph.output_types
        self.reported = 1 + prepared.reported  # outputs before the caller's own
        self.types = [*self.input_types, *(Type(c.shape, c.dtype) for c in plan.constants)]
        self.first_output = len(self.types)
        self.types += self.output_types
        self._local = threading.local()
        self.leaner: Callable[[], Executable] | None = None  # the same, recomputing activations
        self.most_bytes = inf  # of its stacks, if it has a leaner form
        self._too_large = False

    def new_workspace(self) -> Any:
        raise NotImplementedError

    def free_bytes(self) -> int:
        """How much memory the device has to spare."""
        raise NotImplementedError

    def _grow(self, workspace: Any, needed: int, wished: int) -> None:
        """Make room for `wished` rows in each stack or, if memory is short, for those `needed`."""
        row_bytes = sum(needs.heap for needs in self.plan.memory)
        # Stacks lie a multiple of this apart. An odd factor keeps them in different cache sets.
        capacity, least = round_up(wished, 8) | 8 * (wished > 64), round_up(needed, 8)
        # Activations may not crowd out the user's own arrays.
        if self.leaner and row_bytes * capacity > min(self.free_bytes() / 2, self.most_bytes):
            raise MemoryError
        try:
            return workspace.grow(capacity)
        except MemoryError:
            if capacity == least:
                raise
        workspace.grow(least)

    def _first_workspace(self) -> Any:
        workspace = self.new_workspace()
        self._grow(workspace, 1, min(512, max(1, FIRST_HEAP_BYTES // max(workspace.row_bytes, 1))))
        return workspace

    def __call__(self, values: Sequence[Value], frozen: Sequence[Value] = ()) -> list[Value]:
        """The results, as new arrays. Its first inputs may come apart, if they never change."""
        try:
            if not self._too_large:
                return self._run(values, frozen)
        except MemoryError as error:
            if self.leaner is None:
                raise MemoryError(
                    f"There is too little memory for this program. {error}\n  Save fewer times, "
                    "take fewer members at once, or for a gradient try "
                    "DiscreteAdjoint(checkpoints=...)."
                ) from None
            self._too_large = True
        assert self.leaner is not None
        return self.leaner()(values, frozen)

    def _run(self, values: Sequence[Value], frozen: Sequence[Value]) -> list[Value]:
        """A stack that was too short is enlarged, and it runs again."""
        workspace = self._local.__dict__.pop("workspace", None) or self._first_workspace()
        workspace.bind(values, frozen)
        while True:
            needed, bad_index, reported = workspace.launch()
            if not needed:
                break
            if needed > MAX_ROWS:
                raise MemoryError(f"It stores {needed:,} steps, and the limit is {MAX_ROWS:,}.")
            self._grow(workspace, needed, needed + needed // 4)
        results = workspace.results(0 if reported else self.reported)
        self._local.workspace = workspace  # only now: an interrupted one may be half changed
        if bad_index:
            raise IndexError(OUT_OF_RANGE)
        if not reported:
            return results
        position = 1
        for handler, count in self.reports:
            control.REPORT.evaluate(*results[position : position + count], handler=handler)
            position += count
        return results[position:]
