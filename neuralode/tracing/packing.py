"""Trees of arrays at a boundary: to a flat list of real values, and back."""

from collections.abc import Iterable, Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from neuralode.tracing import devices, trees
from neuralode.tracing.ir import Value
from neuralode.tracing.tracer import Tracer, join_parts, lift
from neuralode.tracing.traces import ROOT, concrete, current, escaped


class Slot(NamedTuple):
    """A numeric leaf: how many real values it has, and whether it is weak."""

    parts: int
    weak: bool


class Layout(NamedTuple):
    """What `pack` took away. A leaf that is not numeric (a string, say) is kept here as it is."""

    structure: trees.TreeDef
    slots: tuple[object, ...]


def is_numeric(leaf: object) -> bool:
    """Whether a leaf is an array or a number. A member of an `IntEnum` is a name."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufcO"
    if isinstance(leaf, Enum):
        return False
    return isinstance(leaf, (Tracer, Number)) or hasattr(type(leaf), "__array__")


def pack(tree: trees.Tree, keeps: tuple[type, ...] = ()) -> tuple[list[Value], Layout]:
    """The real values of a tree. The caller's arrays are copied, and are not weak.

    Leaves of the types that it `keeps` stay in the layout, as if they were no numbers.
    """
    leaves, structure = trees.flatten(tree)
    values: list[Value] = []
    slots = []
    for leaf in leaves:
        if is_numeric(leaf) and type(leaf) not in keeps:
            tracer = lift(leaf, weak=False)
            values += tracer.parts
            leaf = Slot(len(tracer.parts), tracer.weak)
        slots.append(leaf)
    return values, Layout(structure, tuple(slots))


def unpack(layout: Layout, values: Iterable[Value]) -> Any:
    """The tree of new tracers over `values`."""
    supply = iter(values)
    leaves = [
        Tracer(*[next(supply) for _ in range(slot.parts)], weak=slot.weak)
        if type(slot) is Slot
        else slot
        for slot in layout.slots
    ]
    return trees.unflatten(layout.structure, leaves)


def on_device(values: Sequence[Value]) -> bool:
    """Whether any of the values is, or stands for, a CuPy array."""
    return devices.any_on_device(map(concrete, values))


def export(tree: trees.T, gpu: bool = False) -> trees.T:
    """What the user gets back: inside a trace the tree itself, else arrays of their own.

    With `gpu`, host results are uploaded.
    """
    if current() is not ROOT:
        return tree

    def plain(leaf: object) -> object:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            leaf = lift(leaf)
        if type(leaf) is not Tracer:
            return leaf
        if not leaf.is_constant:
            raise escaped()
        array = join_parts(leaf.parts)
        if gpu and not devices.is_device_array(array):
            return devices.to_device(array)
        return array.copy()

    return trees.map_leaves(plain, tree)


def as_array(x: Tracer, gpu: bool = False) -> np.ndarray:
    """`export` of one array, typed as NumPy's, which to the user a tracer or CuPy's mimics."""
    exported: Any = export(x, gpu)
    return exported
