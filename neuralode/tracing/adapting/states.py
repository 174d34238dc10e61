"""What everything in a function's reach held at one moment, to be compared or put back."""

import pickle
import random
from collections.abc import Hashable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np

from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.adapting.stores import MISSING, ObjectStore, may_remove
from neuralode.tracing.ir import Value
from neuralode.tracing.tracer import Tracer, ViewBase

# The most elements of an array whose contents are kept: at every call, and where time is no object.
FEW, MANY = 2**12, 2**20


def state_of(generator: Any) -> bytes:
    """That of any of the `GENERATORS`, in a form that can be compared."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))


def _owner(x: Tracer) -> ViewBase:
    found: ViewBase = x
    while type(found) is Tracer and found.shared is not None:
        found = found.shared.base
    return found


def _is_same_frame(a: Any, b: Any) -> bool:
    """Cells may hold tracers, which must not be compared."""
    if "O" not in {x.kind for x in (b.dtypes if b.ndim == 2 else [b.dtype])}:
        return bool(a.equals(b))
    cells = zip(*(x.to_numpy(object).flat for x in (a, b)))
    return a.shape == b.shape and all(
        x is y or (np.isscalar(x) and np.isscalar(y) and (x == y or (x != x and y != y)))
        for x, y in cells
    )


class State:
    """Made straight after the `reach`, or with `again` at any later time."""

    def __init__(self, reach: Reach, largest: int = FEW, again: bool = False) -> None:
        self.reach, self.largest = reach, largest
        self.contents = {s: s.contents() for s in reach.contents} if again else reach.contents
        self._arrays = [
            (x, x.tobytes())
            for x in reach.arrays
            if x.size <= largest and x.flags.writeable and not x.dtype.hasobject
        ]
        self._frames = [(x, x.copy()) for x in reach.frames if x.size <= largest]
        self._tracers = [(x, x.parts) for x in map(_owner, reach.tracers)]
        self._lengths = [(x, len(x)) for x in reach.long_lists]
        self.generators = [(x, state_of(x)) for x in reach.generators]

    def __reduce__(self) -> tuple[object, ...]:
        """Another process has objects of its own."""
        return State, (Reach(),)

    def now(self) -> "State":
        return State(self.reach, self.largest, again=True)

    def held(self, store: ObjectStore, key: Hashable, value: object) -> bool:
        """Whether this place, which another reach may have found, had this very value."""
        return any(
            own.holder is store.holder and contents.get(key) is value
            for own, contents in self.contents.items()
        )

    def changes(self) -> list[Hashable]:
        """Something that identifies each place that has changed since, generators apart."""
        found: list[Hashable] = [id(x) for x, data in self._arrays if x.tobytes() != data]
        found += [id(x) for x, _ in self._changed_frames()]
        found += [id(x) for x, parts in self._tracers if x.parts is not parts]
        for store, contents in self.contents.items():
            found += [(id(store.holder), key) for key in store.changes(contents)]
        return found

    def written(self) -> list[Value]:
        """The contents of the tracers that have been assigned to since."""
        return [part for x, parts in self._tracers if x.parts is not parts for part in x.parts]

    def _changed_frames(self) -> list[tuple[Any, Any]]:
        return [(x, copy) for x, copy in self._frames if not _is_same_frame(x, copy)]

    def has_grown(self) -> bool:
        """Whether a container has another number of items."""
        sizes = [(s.holder, len(c)) for s, c in self.contents.items() if s.names is None]
        return any(len(x) != n for x, n in sizes + self._lengths if isinstance(x, Sized))

    def has_new_numbers(self) -> bool:
        """Whether something held has been given another value since. A log only grows."""
        if any(x.tobytes() != data for x, data in self._arrays) or self._changed_frames():
            return True
        for store, contents in self.contents.items():
            for key in store.changes(contents):
                old, new = contents.get(key, MISSING), store.get(key)
                is_equal = type(old) is type(new) and np.isscalar(old) and old == new
                if not (is_equal or old is MISSING or new is MISSING) and self.reach.may_read(key):
                    return True
        return False

    def drawn(self) -> bool:
        """Whether a generator has moved on since."""
        return any(state_of(x) != state for x, state in self.generators)

    def restore_generators(self) -> None:
        for generator, state in self.generators:
            set_state(generator, state)

    def restore_tracers(self) -> None:
        for tracer, parts in self._tracers:
            if tracer.parts is not parts:
                tracer.rebind(parts)

    def restore_values(self) -> None:
        for store, contents in self.contents.items():
            store.reset(contents)
        for items, length in self._lengths if may_remove() else ():
            del items[length:]
        for frame, copy in self._changed_frames():
            type(frame).__init__(frame, copy.copy())
        for array, data in self._arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    def restore(self) -> None:
        self.restore_values()
        self.restore_tracers()
        if self.drawn():
            self.restore_generators()

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """For a while, what has changed since is as it was."""
        if not self.changes():
            yield
            return
        present = self.now()
        self.restore()
        try:
            yield
        finally:
            present.restore()
