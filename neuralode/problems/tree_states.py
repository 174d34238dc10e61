"""A state that is a tree. The user's functions see the tree, and the loop one real vector."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from neuralode.problems.values import as_state, in_precision, numbers
from neuralode.tracing import tnp, trees
from neuralode.tracing.ir import FLOAT64, Shape
from neuralode.tracing.packing import is_numeric
from neuralode.tracing.promotion import common_dtype
from neuralode.tracing.series import Labels
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.trees import Tree, TreeDef


def _shape_as_array(x: Any, of_numbers: bool) -> Shape | None:
    """That of nested lists or tuples if they stack, perhaps with nothing but numbers in them."""
    if type(x) in (float, int):
        return ()
    if isinstance(x, (list, tuple)) and not hasattr(x, "_fields"):
        shapes = {_shape_as_array(item, of_numbers) for item in x} or {()}
        shape = shapes.pop() if len(shapes) == 1 else None
        return None if shape is None else (len(x), *shape)
    if not (is_numeric(x) or hasattr(x, "shape") or type(x) is range):
        return None
    shape = x.shape if hasattr(x, "shape") else np.shape(x)
    return None if of_numbers and shape else tuple(shape)


def structure_of(state: Tree) -> TreeDef:
    """That of a state, which is `None` for one array.

    A list or a plain tuple is one array if its items stack; in a tree, only if they are numbers.
    """

    def pruned(structure: TreeDef, x: Any) -> TreeDef:
        if structure is None or structure[0] is Labels or _shape_as_array(x, True) is not None:
            return None
        kind, keys, children, details = structure
        if kind is dict:
            items = [x[key] for key in keys or ()]
        else:
            items = list(x or ()) if keys is None else [getattr(x, str(key)) for key in keys]
        return kind, keys, tuple(map(pruned, children, items)), details

    if state is None or _shape_as_array(state, False) is not None:
        return None
    return pruned(trees.flatten(state)[1], state)


@dataclass(frozen=True)
class StateTree:
    """Where the leaves lie in the vector: in `flatten` order, a complex one as its two parts."""

    structure: TreeDef
    shapes: tuple[Shape, ...]
    parts: tuple[int, ...]

    def unpacked(self, vector: Tracer) -> Any:
        """The tree, whose leaves have any axes that `vector` has before its last."""
        leaves, start = [], 0
        for shape, count in zip(self.shapes, self.parts):
            size = prod(shape)
            pieces = [vector[..., start + k * size : start + (k + 1) * size] for k in range(count)]
            leaves.append(Tracer(*[x.reshape(vector.shape[:-1] + shape).value for x in pieces]))
            start += count * size
        return trees.unflatten(self.structure, leaves)

    def packed(self, tree: Tree, dtype: np.dtype, refuse: Callable[[str], Exception]) -> Tracer:
        """The vector of a tree like this one. `refuse` makes the error for one that is not."""
        pieces = []
        for path, leaf, shape, count in zip(
            trees.paths(self.structure), self._leaves(tree, refuse), self.shapes, self.parts
        ):
            if leaf is None:
                raise refuse(f"has None for {path}. Write zeros for a leaf that stays as it is.")
            x = in_precision(lift(leaf), dtype)
            if x.shape != shape and not x.size == prod(shape) == 1:
                raise refuse(f"has shape {x.shape} for {path}, where the state has {shape}.")
            if len(x.parts) > count:
                raise refuse(f"is complex at {path}, where the state is real. Make that complex.")
            own = [Tracer(part).reshape(-1) for part in x.parts]
            pieces += own + [tnp.zeros_like(own[0])] * (count - len(own))
        return tnp.concatenate(pieces)

    def spread(self, option: Tree, name: str) -> object:
        """An option that is one number, or has a number or an array for each leaf."""
        if is_numeric(option) and not lift(option).shape:
            return option

        def refuse(text: str) -> Exception:
            return ValueError(f"{name} must be a number or a tree like the state, but {text}")

        pieces: list[Tracer] = []
        for leaf, shape, count in zip(self._leaves(option, refuse), self.shapes, self.parts):
            x = in_precision(numbers(leaf, name), FLOAT64)
            if x.shape not in ((), shape):
                raise refuse(f"has shape {x.shape} for a leaf of shape {shape}.")
            pieces += [tnp.broadcast_to(x, shape).reshape(-1)] * count
        return tnp.concatenate(pieces)

    def _leaves(self, tree: Tree, refuse: Callable[[str], Exception]) -> list[Any]:
        try:
            return trees.leaves_like(self.structure, tree)
        except ValueError:
            found, wanted = map(trees.describe, (trees.flatten(tree)[1], self.structure))
            raise refuse(f"is {found}, where the state is {wanted}.") from None


def as_vector_or_array(state: Tree, name: str = "u0") -> tuple[Tracer, StateTree | None]:
    """A tree as a real vector in its leaves' common precision, or else the state's one array."""
    if (structure := structure_of(state)) is None:
        return as_state(state, name), None
    given, paths = trees.leaves_like(structure, state), trees.paths(structure, name)
    leaves = list(map(numbers, given, paths))
    if not sum(x.size for x in leaves):
        raise ValueError(f"{name} is empty: {trees.describe(structure)}.")
    # Beside traced arrays a constant adapts, as it does in arithmetic; so does a list of numbers.
    is_traced = any(type(x) is Tracer for x in given)
    ranked = [
        lift(x) if is_traced or type(x) in (list, tuple) else y for x, y in zip(given, leaves)
    ]
    tree = StateTree(structure, tuple(x.shape for x in leaves), tuple(len(x.parts) for x in leaves))
    dtype, _ = common_dtype(ranked, inexact=True)
    return tree.packed(trees.unflatten(structure, leaves), dtype, ValueError), tree


def shown(u: Tracer, tree: StateTree | None) -> Any:
    """A state, or rows of states, as the user sees it."""
    return u if tree is None else tree.unpacked(u)
