"""Where the user's code keeps values, and binding substitutes there for the length of a call."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from operator import is_
from typing import Any, NamedTuple, Self

MISSING: Any = object()  # what a store holds under a key that it lacks
Contents = dict[Hashable, object]


class _Bound(NamedTuple):
    """What was under a key, and the substitutes of each call that is running, the latest last."""

    original: object
    substitutes: list[object]


_bound: dict[int, dict[Hashable, _Bound]] = {}  # by the holder's id


def forkable_lock() -> AbstractContextManager[object]:
    """A lock that its holder may take again, and that is free in a child process."""
    lock: Any = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: lock._is_owned() or lock._at_fork_reinit())
    return lock


_lock = forkable_lock()


def may_remove() -> bool:
    """Whether items that were added to a container can be taken for this thread's own.

    Those of a pool's thread cannot: its siblings run the same code, and append to the same lists.
    """
    return threading.current_thread() is threading.main_thread()


class ObjectStore:
    """A dict, as far as `names` go if they are given: globals, or an instance's attributes."""

    __slots__ = ("holder", "names")

    def __init__(self, holder: Any, names: Collection[str] | None = None) -> None:
        self.holder, self.names = holder, names

    def _mapping(self) -> MutableMapping[Any, object]:
        return self.holder

    def _read(self) -> Contents:
        mapping = self._mapping()
        if self.names is None:
            return dict(mapping.items())
        return {name: mapping[name] for name in mapping.keys() & self.names}

    def get(self, key: Any) -> object:
        mapping = self._mapping()
        return mapping[key] if key in mapping else MISSING  # noqa: SIM401  (`get` may be the user's)

    def put(self, key: Any, value: object) -> None:
        if value is MISSING:
            del self.holder[key]
        else:
            self.holder[key] = value

    def contents(self) -> Contents:
        """What the user put here, whatever stands in for it now."""
        with _lock:
            found = self._read()
            for key, bound in _bound[id(self.holder)].items() if id(self.holder) in _bound else ():
                if found.get(key, MISSING) is bound.substitutes[-1]:
                    found[key] = bound.original
                    if bound.original is MISSING:
                        del found[key]
        return found

    def changes(self, contents: Contents) -> list[Hashable]:
        """The keys under which it no longer holds these `contents`."""
        now = self.contents()
        if now.keys() == contents.keys() and all(map(is_, now.values(), map(contents.get, now))):
            return []
        changed = [key for key, value in now.items() if contents.get(key, MISSING) is not value]
        return changed + [key for key in contents if key not in now]

    def reset(self, contents: Contents) -> None:
        for key in self.changes(contents):
            if key in contents or self.names is not None or may_remove():
                self.put(key, contents.get(key, MISSING))


class SequenceStore(ObjectStore):
    """A list or a deque."""

    __slots__ = ()
    holder: list[object] | deque[object]

    def _read(self) -> Contents:
        return dict(enumerate(self.holder))

    def get(self, key: int) -> object:
        return self.holder[key] if key < len(self.holder) else MISSING

    def reset(self, contents: Contents) -> None:
        if not may_remove():
            for key in contents.keys() & self.changes(contents) & self._read().keys():
                self.put(key, contents[key])
        elif self.changes(contents):
            self.holder.clear()
            self.holder.extend(contents.values())


class ClassStore(ObjectStore):
    __slots__ = ()

    def _mapping(self) -> MutableMapping[Any, object]:
        return self.holder.__dict__

    def put(self, key: str, value: object) -> None:
        if value is MISSING:
            type.__delattr__(self.holder, key)
        else:
            type.__setattr__(self.holder, key, value)


class SlotStore(ObjectStore):
    """Attributes that lie in no dict: slots, a closure's cell, a function's defaults."""

    __slots__ = ()

    def _read(self) -> Contents:
        return {name: x for name in self.names or () if (x := self.get(name)) is not MISSING}

    def get(self, key: str) -> object:
        try:
            return object.__getattribute__(self.holder, key)
        except (AttributeError, ValueError):  # an empty slot, an empty cell
            return MISSING

    def put(self, key: str, value: object) -> None:
        if value is MISSING:
            object.__delattr__(self.holder, key)
        else:
            object.__setattr__(self.holder, key, value)


class PartialStore(SlotStore):
    """The function and the positional arguments of a `functools.partial`."""

    __slots__ = ()

    def put(self, key: str, value: object) -> None:
        old: Any = self.holder
        parts = {"func": old.func, "args": old.args} | {key: value}
        partial.__setstate__(old, (*parts.values(), old.keywords, vars(old)))  # type: ignore[attr-defined]


def replaced(value: object, replace: Callable[[Any], object]) -> object:
    """`replace(value)`. A tuple cannot be edited, so it is rebuilt if an item is replaced."""
    if not issubclass(type(value), tuple):
        return replace(value)
    old: Any = value
    items = [replaced(item, replace) for item in old]
    return old if all(a is b for a, b in zip(items, old)) else tuple.__new__(type(old), items)


class Bindings:
    """Substitutes that stand in their stores inside a `with`. Calls may nest, and threads mix."""

    def __init__(self, entries: Iterable[tuple[ObjectStore, Hashable, object]]) -> None:
        self._entries, self.are_in_place = list(entries), False

    def __enter__(self) -> Self:
        self.are_in_place = True
        with _lock:
            for store, key, substitute in self._entries:
                table, value = _bound.setdefault(id(store.holder), {}), store.get(key)
                if key not in table or table[key].substitutes[-1] is not value:
                    table[key] = _Bound(value, [])
                table[key].substitutes.append(substitute)
                store.put(key, substitute)
        return self

    def __exit__(self, *exception: object) -> None:
        self.are_in_place = False
        with _lock:
            for entry in reversed(self._entries):
                store, key, substitute = entry
                table = _bound.get(id(store.holder), {})
                original, substitutes = table.get(key) or (None, [])
                ours = [k for k, x in enumerate(substitutes) if x is substitute]
                is_intact = bool(ours) and store.get(key) is substitutes[-1]
                if not is_intact:  # the code has assigned something of its own, which is to stay
                    self._entries = [x for x in self._entries if x is not entry]
                if not ours:
                    continue
                del substitutes[ours[-1]]
                if is_intact:
                    store.put(key, substitutes[-1] if substitutes else original)
                if not (is_intact and substitutes):
                    del table[key]
                if not table:
                    del _bound[id(store.holder)]
