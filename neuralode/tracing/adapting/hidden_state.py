"""Substitutes for objects whose state cannot be put back after a call: iterators and caches."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from itertools import chain
from operator import getitem, setitem
from pkgutil import resolve_name
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from neuralode.tracing import trees
from neuralode.tracing.adapting.reach import Reach, users_classes
from neuralode.tracing.adapting.sessions import current_session, suspended
from neuralode.tracing.adapting.stores import replaced
from neuralode.tracing.tracer import holds_arrays

Taken: TypeAlias = dict[int, list[object]]  # the items of each iterator, by its id
LRU_CACHE = type(cache(abs))


class Proxy:
    """Passes for the object that it wraps. A copy or a pickle is one of that object."""

    def __init__(self, wrapped: Any) -> None:
        self.__wrapped__ = wrapped

    __class__ = property(lambda self: self.__wrapped__.__class__)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __copy__(self) -> object:
        return copy(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return getitem, ((self.__wrapped__,), 0)


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.__wrapped__, *args)


def _resumed(pending: deque[object], iterator: Iterator[object]) -> Iterator[object]:
    return chain(list(pending), iterator) if pending else iterator


class Rewound(Proxy):
    """An iterator that starts with the items which earlier attempts at the call have `taken`."""

    def __init__(self, iterator: Iterator[object], taken: list[object]) -> None:
        super().__init__(iterator)
        self._taken, self._pending = taken, deque(taken)

    def __iter__(self) -> "Rewound":
        return self

    def __next__(self) -> object:
        if self._pending:
            return self._pending.popleft()
        self._taken.append(next(self.__wrapped__))
        return self._taken[-1]

    def __copy__(self) -> object:
        return _resumed(self._pending, copy(self.__wrapped__))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _resumed, (self._pending, self.__wrapped__)

    # Python looks these up on the class, and a library's reader or loader may have them.
    __bool__, __len__ = _forwarded(bool), _forwarded(len)
    __getitem__, __setitem__ = _forwarded(getitem), _forwarded(setitem)
    __enter__ = _forwarded(lambda x: x.__enter__())
    __exit__ = _forwarded(lambda x, *exception: x.__exit__(*exception))


def replays(reach: Reach, taken: Taken) -> dict[int, Rewound]:
    """By id. The state of an iterator that the user wrote is put back like any other."""
    return {
        id(x): Rewound(x, taken.setdefault(id(x), []))
        for x in reach.iterators
        if not users_classes(type(x))
    }


class Memoised(Proxy):
    """A function under `lru_cache`, which runs plainly if it can, lest its cache keep tracers."""

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """By name, as the function is. Pickle would refuse that, since the name now means this."""
        return resolve_name, (f"{self.__wrapped__.__module__}:{self.__wrapped__.__qualname__}",)

    def __get__(self, instance: object, owner: object = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: object, **options: object) -> object:
        function, session = self.__wrapped__, current_session()
        if session is not None and not holds_arrays(trees.leaves((args, options))):
            with suspended(data_too=True):
                is_plain = not Reach(function, args, options).tracers
                result = function(*args, **options) if is_plain else None
            if is_plain:
                return replaced(
                    result, lambda x: session.stand_in(x) if type(x) is np.ndarray else x
                )
        return function(*args, **options)
