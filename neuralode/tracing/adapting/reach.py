"""All that a function of the user's can get at, found from the names that its code mentions."""

import argparse
import io
import itertools
import random
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, lru_cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from neuralode.errors import is_users_file
from neuralode.tracing.adapting.stores import (
    ClassStore,
    Contents,
    ObjectStore,
    PartialStore,
    SequenceStore,
    SlotStore,
)
from neuralode.tracing.series import TracedSeries
from neuralode.tracing.tracer import Tracer

LARGEST_CONTAINER = 1000  # a longer one holds data, and is not looked into
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_ATOMS = {float, int, bool, complex, str, bytes, type(None), np.float64, np.float32, np.ufunc}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or".split()
# What Python calls unnamed, and where wrappers keep what they wrap.
_UNSAID = {f"__{form}{name}__" for name in _OPERATORS for form in ("", "r", "i")} | {
    f"__{name}__"
    for name in "call getitem setitem getattr get iter next len enter exit neg abs lt le gt ge eq "
    "float bool contains wrapped".split()
}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_BY_ANY_NAME = {"getattr", "vars", "__dict__"}
_BY_STRING = {"globals", "eval", "exec", "__globals__", "f_globals", "modules"}
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_INNER = ("func", "pyfunc", "__wrapped__")  # of partialmethod, cached_property, np.vectorize
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_FIXED = 1 << 8  # the flag of a class that an extension made, and that cannot be changed
_DRAWING = (
    "random",
    "numpy.random",
    "rvs",
    "sample",
    "shuffle",
    "resample",
)  # by default, globally
_DEFAULTS = ("__defaults__", "__kwdefaults__")


@lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> frozenset[str]:
    """The names and the strings in a function, and in those defined inside it."""
    found = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= _mentioned(constant)
        else:
            items = constant if isinstance(constant, tuple) else [constant]
            found.update(x for x in items if isinstance(x, str))
    return frozenset(found)


@lru_cache(maxsize=4096)
def _named_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in _with_inner([code]) for name in inner.co_names)


def _is_users_module(module: ModuleType) -> bool:
    path = vars(module).get("__file__")
    return is_users_file(path) if path else vars(module).get("__spec__") is None


@cache
def _is_users_name(module: str) -> bool:
    """Classes of code that `exec` ran name no module, or the built-in one."""
    return (
        module == "builtins" or module not in sys.modules or _is_users_module(sys.modules[module])
    )


def users_classes(kind: type) -> list[type]:
    modules = [vars(base).get("__module__") for base in kind.__mro__]  # built-in classes have none
    written = [(base, name) for base, name in zip(kind.__mro__, modules) if type(name) is str]
    return [base for base, name in written if not base.__flags__ & _FIXED and _is_users_name(name)]


def runs_users_code(function: Any) -> bool:
    """Whether calling `function` starts in the user's code, wrappers aside."""
    kind = type(function)
    if kind is FunctionType and is_users_file(function.__code__.co_filename):
        return True
    if kind in (MethodType, partial):
        return runs_users_code(function.__func__ if kind is MethodType else function.func)
    if kind is not FunctionType and callable(function) and users_classes(kind):
        return True
    attributes = getattr(function, "__dict__", {})
    inner = attributes.get("__wrapped__") or attributes.get("pyfunc")
    is_ours = kind.__module__.startswith("neuralode") or (
        kind is FunctionType and function.__globals__.get("__name__", "").startswith("neuralode")
    )
    return inner is not None and not is_ours and runs_users_code(inner)  # ours adapt it themselves


class Place(NamedTuple):
    store: ObjectStore
    key: Hashable
    value: object


def _with_inner(codes: Iterable[object]) -> Iterator[CodeType]:
    for code in codes:
        if isinstance(code, CodeType):
            yield code
            yield from _with_inner(code.co_consts)


class Reach:
    """The functions that the `roots` may run, and the values that those may read or change."""

    def __init__(self, *roots: object) -> None:
        self.names = set(_UNSAID)
        self.codes: list[CodeType] = []
        self.globals: dict[int, ObjectStore] = {}
        self.contents: dict[ObjectStore, Contents] = {}
        self.arrays: list[np.ndarray] = []
        self.tracers: list[Tracer] = []
        self.generators: list[Any] = []
        self.frames: list[Any] = []  # pandas' Series and DataFrames
        self.has_samplers = False  # whose state cannot be put back
        self.long_lists: list[list[object]] = []
        self.iterators: list[Iterator[object]] = []
        self._seen: dict[int, object] = {}
        self._said: dict[ObjectStore, frozenset[str]] = {}  # by the functions of these globals
        self._named: list[ObjectStore] = []  # those that show more as more names turn up
        self._followed = (0, 0), 0  # how many names and codes there were, and stores read by them
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            self._follow_names()

    @property
    def places(self) -> Iterator[Place]:
        """Those that hold more than a number or a string."""
        for store, contents in self.contents.items():
            for key, value in contents.items():
                if type(value) not in _ATOMS:
                    yield Place(store, key, value)

    @property
    def consumes(self) -> bool:
        """Whether a call may take items from an iterator, which cannot be put back."""
        return any(not isinstance(x, itertools.count) for x in self.iterators)

    @property
    def draws_for_good(self) -> bool:
        """Whether a call may move a source of random numbers that cannot be put back."""
        samples = self.has_samplers and not self.names.isdisjoint({"random", "rvs", "integers"})
        return samples or "spawn" in self.names

    @property
    def may_reseed(self) -> bool:
        """Whether a call may restart a generator. A key or a keyword called "seed" cannot."""
        return any("seed" in code.co_names for code in _with_inner(self.codes))

    def may_read(self, key: Hashable) -> bool:
        """Whether the code names this key, or may come upon it."""
        if not isinstance(key, str) or key == "cell_contents":
            return True
        arguments = [code.co_varnames for code in self.codes]  # for `g(**options)`
        return not self.names.union(*arguments).isdisjoint({key, "values", "items", *_BY_ANY_NAME})

    def _follow_names(self) -> None:
        # All are read again only if there are new names to read them by.
        start = self._followed[1] if self._followed[0] == (len(self.names), len(self.codes)) else 0
        self._followed = (len(self.names), len(self.codes)), len(self._named)
        shows_all = not self.names.isdisjoint(_BY_ANY_NAME)
        for store in self._named[start:]:
            if shows_all and store.names is self.names and "__name__" not in store._mapping():
                store.names = None
            self._read(store)
        imported = [sys.modules[name] for name in sys.modules.keys() & self.names]
        self._add([m for m in imported if type(m) is ModuleType and _is_users_module(m)])
        if not self.names.isdisjoint(_DRAWING):
            self._add([np.random.rand.__self__, random.random.__self__])  # type: ignore[attr-defined]

    def _add(self, values: Any) -> None:
        self._pending += [x for x in values if type(x) not in _ATOMS and id(x) not in self._seen]

    def _read(self, store: ObjectStore) -> None:
        self.contents[store] = contents = store.contents()
        self._add(contents.values())

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if id(value) in self._seen or kind in _ATOMS:
            return
        self._seen[id(value)] = value
        if kind is Tracer:
            self.tracers.append(value)
        elif kind is TracedSeries:
            self._add([value.values])
        elif kind is np.ndarray:
            self.arrays.append(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind in _WRAPPED:
            self._add([getattr(value, name) for name in _WRAPPED[kind]])
        elif kind in GENERATORS:
            self.generators.append(value)
        elif issubclass(kind, ModuleType):
            if value.__name__ in ("random", "numpy.random"):
                self.names.add("random")
            elif _is_users_module(value):
                self._named.append(ObjectStore(vars(value), self.names))
        elif issubclass(kind, type):
            self.names |= _CONSTRUCTORS if self._visit_classes(value) else set()
        else:
            self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        is_users = is_users_file(code.co_filename)
        if is_users or vars(function):
            self._named.append(ObjectStore(vars(function), self.names))
        if not is_users:
            return
        self.codes.append(code)
        self.names |= _mentioned(code)
        if (store := self.globals.get(id(function.__globals__))) is None:
            store = self.globals[id(function.__globals__)] = ObjectStore(
                function.__globals__, set()
            )
            self._named.append(store)
        # A key such as p["rate"] is no global, unless code may look those up by a string.
        said = self._said[store] = _mentioned(code).union(self._said.get(store, ()))
        store.names = _named_in(code).union(store.names or ())
        store.names = store.names if said.isdisjoint(_BY_STRING) else said
        for cell in function.__closure__ or ():
            if self._seen.setdefault(id(cell), function) is function:
                self._read(SlotStore(cell, ("cell_contents",)))
        if function.__defaults__ or function.__kwdefaults__:
            self._read(SlotStore(function, _DEFAULTS))

    def _visit_classes(self, kind: type) -> list[type]:
        bases = users_classes(kind)
        for base in bases:
            if -id(base) not in self._seen:  # apart from the class as a value, which can be called
                self._seen[-id(base)] = base
                self._named.append(ClassStore(base, self.names))
        return bases

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, (tuple, list, deque, dict)):
            if len(value) <= LARGEST_CONTAINER:
                if issubclass(kind, tuple):
                    self._add(value)
                else:
                    self._read((ObjectStore if issubclass(kind, dict) else SequenceStore)(value))
            elif issubclass(kind, list):
                self.long_lists.append(value)
            if kind in (tuple, list, dict):
                return
        elif issubclass(kind, partial):
            self._read(PartialStore(value, ("func", "args")))
            self._add([value.keywords])
        elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            self.iterators.append(value)
        elif issubclass(kind, (UserDict, UserList, ChainMap)):
            self._add([vars(value).get("data"), vars(value).get("maps")])
        elif hasattr(kind, "__pandas_priority__") and hasattr(kind, "iloc"):
            self.frames.append(value)
        self.has_samplers |= kind.__module__.startswith("scipy.stats")
        bases = self._visit_classes(kind)
        slots = [k for c in bases for k, x in vars(c).items() if type(x) is MemberDescriptorType]
        if slots:
            self._read(SlotStore(value, slots))
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            is_record = kind in _NAMESPACES or hasattr(kind, "__dataclass_fields__")
            if (bases or is_record) and attributes is not value:
                self._named.append(ObjectStore(attributes, self.names))
            self._add([attributes.get(name) for name in _INNER if not bases])
