"""Trees: nested dicts, lists, tuples and dataclasses, with `None` as the empty tree."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Tree: TypeAlias = object  # a function that keeps a tree's structure says so with a type variable
T = TypeVar("T")
# None for a leaf, else (kind, keys, children). Hashable, so that it can key a cache.
TreeDef: TypeAlias = tuple[type, tuple[Hashable, ...] | None, tuple["TreeDef", ...]] | None

_EMPTY: TreeDef = (type(None), None, ())


def _sorted_keys(tree: dict[Any, object]) -> tuple[Hashable, ...]:
    try:
        return tuple(sorted(tree))
    except TypeError:
        return tuple(sorted(tree, key=repr))


def _is_dataclass(tree: Tree) -> "TypeGuard[DataclassInstance]":
    return hasattr(type(tree), "__dataclass_fields__")


def _flatten(tree: Tree, found: list[object]) -> TreeDef:
    if tree is None:
        return _EMPTY
    if isinstance(tree, dict):
        keys = _sorted_keys(tree)
        return dict, keys, tuple([_flatten(tree[key], found) for key in keys])
    if isinstance(tree, (list, tuple)):
        return type(tree), None, tuple([_flatten(child, found) for child in tree])
    if _is_dataclass(tree):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return type(tree), names, tuple([_flatten(getattr(tree, name), found) for name in names])
    found.append(tree)
    return None


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """The leaves, dict keys in sorted order, and the structure that holds them."""
    found: list[object] = []
    return found, _flatten(tree, found)


def _build(structure: TreeDef, supply: Iterator[object]) -> Tree:
    if structure is None:
        return next(supply)
    kind, keys, children = structure
    values = [next(supply) if child is None else _build(child, supply) for child in children]
    if kind is type(None):
        return None
    if keys is None:
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if kind is dict:
        return dict(zip(keys, values))
    # __init__ is bypassed: its checks need not hold for gradients or traced values.
    instance: object = object.__new__(kind)
    for name, value in zip(keys, values):
        object.__setattr__(instance, str(name), value)
    return instance


def unflatten(structure: TreeDef, leaves: Iterable[object]) -> Any:
    """The inverse of `flatten`."""
    return _build(structure, iter(leaves))


def leaves(tree: Tree) -> list[Any]:
    """The leaves, in `flatten` order."""
    return flatten(tree)[0]


def leaves_like(structure: TreeDef, tree: Tree) -> list[Any]:
    """What stands in `tree` at each leaf of `structure`. A `None` covers every leaf below it."""
    if structure is None:
        return [tree]
    kind, keys, children = structure
    if tree is None:
        return [None] * len(paths(structure))
    if kind is dict and keys is not None and isinstance(tree, dict) and set(tree) == set(keys):
        parts = [tree[key] for key in keys]
    elif keys is None and isinstance(tree, (list, tuple)) and len(tree) == len(children):
        parts = list(tree)
    elif kind is not dict and keys is not None and type(tree) is kind:
        parts = [getattr(tree, str(name)) for name in keys]
    else:
        raise ValueError(
            f"The trees differ in structure: expected {describe(structure)}, "
            f"got {describe(flatten(tree)[1])}."
        )
    return [leaf for child, part in zip(children, parts) for leaf in leaves_like(child, part)]


def map_leaves(function: Callable[..., object], tree: T, *others: Tree) -> T:
    """Apply `function` to each leaf of `tree` and the matching parts of `others`."""
    found, structure = flatten(tree)
    columns = [leaves_like(structure, other) for other in others]
    return unflatten(structure, [function(*row) for row in zip(found, *columns)])


def paths(structure: TreeDef, prefix: str = "") -> list[str]:
    """How Python would reach each leaf, such as `['net'][0]`."""
    if structure is None:
        return [prefix]
    kind, keys, children = structure
    keys = keys or getattr(kind, "_fields", None)
    if keys is None:
        steps = [f"[{i}]" for i in range(len(children))]
    else:
        steps = [f"[{key!r}]" if kind is dict else f".{key}" for key in keys]
    return [path for step, child in zip(steps, children) for path in paths(child, prefix + step)]


class _Star:
    def __repr__(self) -> str:
        return "*"


def describe(structure: TreeDef) -> str:
    """The structure as text, with `*` for each leaf."""
    return repr(unflatten(structure, [_Star()] * len(paths(structure))))
