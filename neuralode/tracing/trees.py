"""Trees: nested dicts, lists, tuples and dataclasses, with `None` as the empty tree."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np

from neuralode.tracing.series import Labels, TracedSeries, labels_of, leaf_of
from neuralode.tracing.tracer import Tracer

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Tree: TypeAlias = object  # a function that keeps a tree's structure says so with a type variable
T = TypeVar("T")
# None for a leaf, else (kind, keys, children, details). Hashable, so that it can key a cache.
# The details are what rebuilding needs beyond the rest, such as the order of a dict.
TreeDef: TypeAlias = tuple[type, tuple[Hashable, ...] | None, tuple["TreeDef", ...], Any] | None

_EMPTY: TreeDef = (type(None), None, (), None)
_LEAVES = frozenset({Tracer, np.ndarray, float, int, np.float64, np.float32})


def _fingerprint(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *map(_fingerprint, items)
    return type(value), value if type(value) is not Tracer and isinstance(value, Hashable) else id(
        value
    )


class Extras:
    """An instance's attributes that are no fields or items. They travel with it as constants."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.attributes, self._key = attributes, _fingerprint(attributes)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extras) and self._key == other._key


def _extras(instance: object, fields: tuple[str, ...] = ()) -> Extras | None:
    kind, attributes = type(instance), vars(instance) if type(instance).__dictoffset__ else {}
    if len(attributes) <= len(fields):
        return None
    found = {
        name: value
        for name, value in attributes.items()
        if name not in fields and not isinstance(getattr(kind, name, None), cached_property)
    }
    return Extras(found) if found else None


def _sorted_keys(tree: dict[Any, object]) -> tuple[Hashable, ...]:
    try:
        return tuple(sorted(tree))
    except TypeError:
        return tuple(sorted(tree, key=repr))


def _is_dataclass(tree: Tree) -> "TypeGuard[DataclassInstance]":
    return hasattr(type(tree), "__dataclass_fields__")


def _subclass_details(tree: dict[Any, object]) -> Hashable:
    kind = type(tree)
    factory = tree.default_factory if isinstance(tree, defaultdict) else None
    is_own_namespace = kind.__dictoffset__ and vars(tree) is tree
    return kind, tuple(tree), factory, True if is_own_namespace else _extras(tree)


def _flatten_all(items: Sequence[Tree], found: list[object]) -> tuple[TreeDef, ...]:
    if _LEAVES.issuperset(map(type, items)):
        found += items
        return (None,) * len(items)
    return tuple([_flatten(item, found) for item in items])


def _flatten(tree: Tree, found: list[object]) -> TreeDef:
    if type(tree) not in _LEAVES:
        if tree is None:
            return _EMPTY
        if isinstance(tree, dict):
            keys = _sorted_keys(tree)
            children = _flatten_all([*map(tree.__getitem__, keys)], found)
            is_plain = type(tree) is dict
            details = (dict, tuple(tree), None, None) if is_plain else _subclass_details(tree)
            return dict, keys, children, details
        if isinstance(tree, (list, tuple)):
            return type(tree), None, _flatten_all(tree, found), None
        if _is_dataclass(tree):
            names = tuple(field.name for field in dataclasses.fields(tree))
            children = _flatten_all([getattr(tree, name) for name in names], found)
            return type(tree), names, children, _extras(tree, names)
        if (labels := labels_of(tree)) is not None:
            found.append(leaf_of(tree))
            return Labels, None, (None,), labels
        if type(tree) is TracedSeries:
            tree = tree.values
    found.append(tree)
    return None


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """The leaves, dict keys in sorted order, and the structure that holds them."""
    found: list[object] = []
    return found, _flatten(tree, found)


def _build_dict(items: dict[Hashable, Tree], details: Any) -> Tree:
    kind, order, factory, extras = details
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
    instance = base.__new__(kind)
    for key in order:
        base.__setitem__(instance, key, items[key])
    if factory is not None:
        instance.default_factory = factory
    if extras is True:
        object.__setattr__(instance, "__dict__", instance)
    elif extras is not None:
        vars(instance).update(extras.attributes)
    return instance


def _build(structure: TreeDef, supply: Iterator[object]) -> Tree:
    if structure is None:
        return next(supply)
    kind, keys, children, details = structure
    values = []
    for child in children:  # a comprehension would be a further call, at each call of a jit
        values.append(next(supply) if child is None else _build(child, supply))
    if kind is tuple:
        return tuple(values)
    if kind is dict and keys is not None and details[0] is dict:
        in_order = dict.fromkeys(details[1])
        in_order.update(zip(keys, values))
        return in_order
    if kind is type(None):
        return None
    if kind is Labels:
        return details.attach(values[0])
    if keys is None:
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if kind is dict:
        return _build_dict(dict(zip(keys, values)), details)
    # __init__ is bypassed: its checks need not hold for gradients or traced values.
    instance: object = object.__new__(kind)
    for name, value in zip(keys, values):
        object.__setattr__(instance, str(name), value)
    if details is not None:
        vars(instance).update(details.attributes)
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
    kind, keys, children, details = structure
    if tree is None:
        return [None] * len(paths(structure))
    if kind is Labels:
        return [details.aligned(tree)]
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


def without_labels(tree: T, keep_names: bool = False) -> T:
    """The tree with each Series as its values; with `keep_names`, only those that number rows."""

    def bare(structure: TreeDef) -> TreeDef:
        if structure is None:
            return None
        kind, keys, children, details = structure
        if kind is Labels:
            return structure if keep_names and details.are_names else None
        return kind, keys, tuple(map(bare, children)), details

    found, structure = flatten(tree)
    plain = bare(structure)
    return tree if plain == structure else unflatten(plain, found)


def paths(structure: TreeDef, prefix: str = "") -> list[str]:
    """How Python would reach each leaf, such as `['net'][0]`."""
    if structure is None or structure[0] is Labels:
        return [prefix]
    kind, keys, children, _ = structure
    keys = keys or getattr(kind, "_fields", None)
    if keys is None:
        steps = [f"[{i}]" for i in range(len(children))]
    else:
        steps = [f"[{key!r}]" if kind is dict else f".{key}" for key in keys]
    return [path for step, child in zip(steps, children) for path in paths(child, prefix + step)]


def derived_extras(structure: TreeDef) -> list[str]:
    """Attributes that `__post_init__` may have computed from the fields."""
    if structure is None:
        return []
    kind, _, children, details = structure
    found = [name for child in children for name in derived_extras(child)]
    if dataclasses.is_dataclass(kind) and (setup := getattr(kind, "__post_init__", None)):
        extras = details.attributes if details else {}
        names = [k for k, x in extras.items() if isinstance(x, (float, np.ndarray, np.floating))]
        names += [field.name for field in dataclasses.fields(kind) if not field.init]
        named = {*setup.__code__.co_names, *setup.__code__.co_consts}
        found += [f"{kind.__name__}.{name}" for name in names if name in named]
    return found


class _Star:
    def __repr__(self) -> str:
        return "*"


def describe(structure: TreeDef) -> str:
    """The structure as text, with `*` for each leaf."""
    return repr(unflatten(structure, [_Star()] * len(paths(structure))))
