"""What the host needs to run a program of many kernels: its steps, and which may overlap."""

from collections.abc import Callable, Sequence
from itertools import groupby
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


class DenseCall(NamedTuple):
    """A call of cuSOLVER or cuBLAS. The last of its `arrays` is for LAPACK's `info`."""

    name: str
    dtype: str
    numbers: list[int]
    arrays: list[Argument]


class Joined(NamedTuple):
    """Nodes that the host starts as one."""

    launch: Callable[[int], None]  # on a stream


class Conditional(NamedTuple):
    """A loop if it `repeats`, else a branch."""

    flag: Argument
    repeats: bool
    then: list["Node"]
    otherwise: list["Node"]


Step: TypeAlias = Launch | Fourier | DenseCall | Joined
Action: TypeAlias = Step | Conditional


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
    perform: Callable[[Step], None],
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


def joined(
    nodes: Sequence[Node], fits: Callable[[Step], bool], join: Callable[[list[Node]], Joined]
) -> list[Node]:
    """For `in_order`: the nodes, with each run of those in which every step `fits` as one."""

    def all_fit(node: Node) -> bool:
        if isinstance(action := node.action, Conditional):
            return all(map(all_fit, action.then + action.otherwise))
        return fits(action)

    actions: list[Action] = []
    start = 0
    for is_whole, group in groupby(nodes, all_fit):
        run = [Node(x, [k - start for k in after if k >= start]) for x, after in group]
        start += len(run)
        for action in [join(run)] if is_whole else [node.action for node in run]:
            if isinstance(action, Conditional):
                then, otherwise = (joined(x, fits, join) for x in (action.then, action.otherwise))
                actions.append(action._replace(then=then, otherwise=otherwise))
            else:
                actions.append(action)
    return [Node(action, []) for action in actions]


def from_json(nodes: list[Any]) -> list[Node]:
    """The nodes whose tuples JSON has turned into lists."""

    def action(fields: list[Any]) -> Action:
        if isinstance(fields[0], str):
            return DenseCall(*fields)
        if len(fields) == len(Conditional._fields):
            return Conditional(fields[0], fields[1], *map(from_json, fields[2:]))
        return Launch(*fields) if len(fields) == len(Launch._fields) else Fourier(*fields)

    return [Node(action(fields), after) for fields, after in nodes]
