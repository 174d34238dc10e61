"""What the host needs to run a program of many kernels: its steps, and which may overlap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

# ("frame", bytes), ("heap", bytes for each row of capacity), ("io", position) or ("number", value)
Argument = tuple[str, int]
# In a kernel's source, this asks for the optimiser's short cut: its full time is about quadratic
# in the length of straight code.
LONG_UNROLLED = "/* long and unrolled */"


class Launch(NamedTuple):
    kernel: int
    blocks: int
    threads: int
    fast: int  # bytes of shared memory
    arguments: list[Argument]
    has_scratch: bool = False  # each block needs memory of its own, and fewer blocks will do


class Fourier(NamedTuple):
    source: Argument
    target: Argument
    lengths: list[int]
    inverse: bool
    real: bool
    batch: int
    dtype: str


class Conditional(NamedTuple):
    """A loop if it `repeats`, else a branch."""

    flag: Argument
    repeats: bool
    then: list["Node"]
    otherwise: list["Node"]


Action: TypeAlias = Launch | Fourier | Conditional


class Node(NamedTuple):
    action: Action
    after: list[int]  # the earlier nodes of its list that it must wait for


def address(argument: Argument, io: Sequence[int], frame: int, heap: int, capacity: int) -> int:
    space, n = argument
    if space == "io":
        return io[n]
    return {"frame": frame + n, "heap": heap + n * capacity, "number": n}[space]


def in_order(
    nodes: Sequence[Node],
    perform: Callable[[Launch | Fourier], None],
    is_set: Callable[[Argument], bool],
) -> None:
    """Run the nodes one at a time."""
    for action, _ in nodes:
        if not isinstance(action, Conditional):
            perform(action)
        elif not action.repeats:
            in_order(action.then if is_set(action.flag) else action.otherwise, perform, is_set)
        else:
            while is_set(action.flag):
                in_order(action.then, perform, is_set)


def from_json(nodes: list[Any]) -> list[Node]:
    """The nodes whose tuples JSON has turned into lists."""

    def action(fields: list[Any]) -> Action:
        if len(fields) == len(Conditional._fields):
            return Conditional(fields[0], fields[1], *map(from_json, fields[2:]))
        return Launch(*fields) if len(fields) == len(Launch._fields) else Fourier(*fields)

    return [Node(action(fields), after) for fields, after in nodes]
