"""`jit`: trace a function once for each kind of arguments, and run it as native code."""

import functools
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Generic

import numpy as np

from neuralode.compiler.modes import CompiledOrEager, R, built_or_eager
from neuralode.compiler.progress import compiling
from neuralode.compiler.runtime.running import CPU, device_of, executable
from neuralode.errors import Diverges, NewPath, Unrepeatable, defined_at
from neuralode.tracing import devices, memory, trees
from neuralode.tracing.adapting.draws import Draws
from neuralode.tracing.adapting.functions import adapt
from neuralode.tracing.adapting.rehearsal import is_rehearsing
from neuralode.tracing.branching import Traced, trace_function
from neuralode.tracing.ir import DTYPES, Value, type_of
from neuralode.tracing.packing import Layout, Slot, export, pack, unpack
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.tracer import join_parts
from neuralode.tracing.traces import ROOT, current

_OnValues = Callable[[list[Value]], R]
_REAL = Slot(1, False)
_ARRAY, _DTYPES = frozenset([np.ndarray]), frozenset(DTYPES)
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


def _pack_arguments(arguments: trees.Tree) -> tuple[list[Value], tuple[object, ...], Hashable]:
    """The values and slots of `pack`, and what tells this kind of arguments from others.

    If every leaf is a plain real array they are not copied: compiled code only reads.
    """
    leaves, structure = trees.flatten(arguments)
    is_plain = _ARRAY.issuperset(map(type, leaves)) or all(
        type(leaf) is np.ndarray or devices.is_device_array(leaf) for leaf in leaves
    )
    if is_plain and _DTYPES.issuperset(dtypes := tuple(map(_DTYPE, leaves))):
        return leaves, (_REAL,) * len(leaves), (structure, dtypes, *map(_SHAPE, leaves))
    values, layout = pack(arguments, keeps=(bool,))
    types = *map(type, layout.slots), *map(_DTYPE, values), *map(_SHAPE, values)
    return values, layout.slots, (layout, types)


def checked_trace(f: Callable[..., R], values: list[Value], layout: Layout, draws: Draws) -> Traced:
    """The graph of `f`, provided that it means what `f` does."""

    def trace(start: Callable[[], None]) -> Traced:
        def path(args: tuple[object, ...], kwargs: dict[str, object]) -> R:
            start()
            return draws.run(lambda: adapt(f)(*args, **kwargs))

        return trace_function(path, layout, list(map(type_of, values)), examples=values)

    traced, calls = memory.watched(trace, checks=True)
    if memory.remembers([(trace, calls)]) is not False:
        memory.undo(calls.changes)
        raise Unrepeatable(
            "The function changes what it reads next time, such as a global or an attribute.",
            "Pass what changes as an argument, and return its new value.",
            defined_at(f).strip(),
        )
    return traced


class _Specialised(Generic[R]):
    """A function compiled for one kind of arguments, with what it captured."""

    def __init__(
        self, f: Callable[..., R], values: list[Value], layout: Layout, device: int
    ) -> None:
        with Draws() as draws:
            graph, self.captured, self.result = checked_trace(f, values, layout, draws)
        self.draws = draws.fresh(self.captured)
        self.device = device = device_of(self.captured) if device == CPU else device
        if device != CPU:
            self.allocator = devices.allocator()
            self.captured = [
                devices.to_device(np.asarray(x) if isinstance(x, np.generic) else x)
                for x in self.captured
            ]
        self.program = executable(graph, device)
        self.all_real = all(type(slot) is Slot and slot.parts == 1 for slot in self.result.slots)

    def __call__(self, values: list[Value]) -> R:
        captured = list(self.captured) if self.draws else self.captured
        for place, draw in self.draws:
            numbers = draw.again()
            if place is not None:
                captured[place] = numbers if self.device == CPU else devices.to_device(numbers)
        results = self.program(values, captured)
        if self.all_real:
            return trees.unflatten(self.result.structure, results)
        supply = iter(results)
        leaves = [
            join_parts([next(supply) for _ in range(slot.parts)]) if type(slot) is Slot else slot
            for slot in self.result.slots
        ]
        return trees.unflatten(self.result.structure, leaves)


def _eagerly(f: Callable[..., R], layout: Layout, values: list[Value]) -> R:
    """Tracers over the values, so that `f` sees the same rules for dtypes and devices."""
    args, kwargs = unpack(layout, values)
    gpu = devices.any_on_device(values)
    try:
        return export(adapt(f)(*args, **kwargs), gpu)
    except Diverges:
        args, kwargs = export(unpack(layout, values), gpu)
    return f(*args, **kwargs)


def jit(f: Callable[..., R], *, eager_fallback: bool = True) -> Callable[..., R]:
    """Compile `f`, once for each structure, shape, dtype and device of its arguments.

    What `f` captures is frozen when it is traced, but random numbers are drawn at every call.
    Strings, `True`, `False` and other arguments that are not numbers are constants. If `f` needs
    the values of its arrays, an option inside it asks for eager execution, or there is no C
    compiler, `f` runs eagerly with one warning, or with `eager_fallback=False` raises.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, but got {type(f).__name__}.")
    specialised: dict[Hashable, _OnValues[R]] = {}

    def specialise(values: list[Value], layout: Layout, device: int) -> _OnValues[R]:
        def build() -> _OnValues[R]:
            with compiling():
                return _Specialised(f, values, layout, device)

        eager: _OnValues[R] = functools.partial(_eagerly, f, layout)
        return built_or_eager(build, eager, not eager_fallback)

    def compiled(*args: object, **kwargs: object) -> R:
        if current() is not ROOT or is_rehearsing():
            return adapt(f)(*args, **kwargs)
        # The leaves of (args, kwargs), in a tree that is quicker to walk at every call.
        values, slots, kind = _pack_arguments((*args, kwargs or None))
        key = kind, device_of(values)
        try:
            function = specialised.get(key)
        except TypeError:
            raise TypeError(
                "An argument of a jitted function is neither numeric nor hashable. Pass arrays, "
                "numbers or trees of them, and let the function capture the rest."
            ) from None
        if function is None:
            layout = Layout(trees.flatten((args, kwargs))[1], slots)
            function = specialised[key] = specialise(values, layout, key[1])
        try:
            return function(values)
        except NewPath:
            specialised.pop(key, None)
            raise

    return functools.wraps(f)(again_after_new_paths(compiled))


def jit_loss(f: Callable[..., R], compile: bool | str) -> CompiledOrEager[R]:
    """`f` under a fit's `compile` option, by which even code that cannot be traced may run."""
    return CompiledOrEager(jit(f, eager_fallback=False), f, compile)
