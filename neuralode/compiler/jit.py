"""`jit`: trace a function once for each kind of arguments, and run it as native code."""

import functools
from collections.abc import Callable, Hashable
from typing import Generic

import numpy as np

from neuralode.compiler.modes import CompiledOrEager, R, built_or_eager
from neuralode.compiler.runtime.running import CPU, device_of, executable
from neuralode.tracing import devices, trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import DTYPES, Value, type_of
from neuralode.tracing.packing import Layout, Slot, export, pack, unpack
from neuralode.tracing.tracer import join_parts
from neuralode.tracing.traces import ROOT, current

_OnValues = Callable[[list[Value]], R]
_REAL = Slot(1, False)
_DTYPES = frozenset(DTYPES)


def _pack_arguments(arguments: trees.Tree) -> tuple[list[Value], Layout]:
    """`pack`, without its copies if every leaf is a plain real array: compiled code only reads."""
    leaves, structure = trees.flatten(arguments)
    for leaf in leaves:
        if (
            not (type(leaf) is np.ndarray or devices.is_device_array(leaf))
            or leaf.dtype not in _DTYPES
        ):
            return pack(arguments)
    return leaves, Layout(structure, (_REAL,) * len(leaves))


class _Specialised(Generic[R]):
    """A function compiled for one kind of arguments, with what it captured."""

    def __init__(
        self, f: Callable[..., R], values: list[Value], layout: Layout, device: int
    ) -> None:
        graph, self.captured, self.result = trace_function(f, layout, list(map(type_of, values)))
        device = device_of(self.captured) if device == CPU else device
        if device != CPU:
            self.allocator = devices.allocator()
            self.captured = [
                devices.to_device(np.asarray(x) if isinstance(x, np.generic) else x)
                for x in self.captured
            ]
        self.program = executable(graph, device)
        self.all_real = all(type(slot) is Slot and slot.parts == 1 for slot in self.result.slots)

    def __call__(self, values: list[Value]) -> R:
        results = self.program(self.captured + values)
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
    return export(adapt(f)(*args, **kwargs), devices.any_on_device(values))


def jit(f: Callable[..., R], *, eager_fallback: bool = True) -> Callable[..., R]:
    """Compile `f`, once for each structure, shape, dtype and device of its arguments.

    What `f` captures is frozen when it is traced. Arguments that are not numbers, such as strings,
    are constants. If there is no C compiler, or an option inside `f` asks for eager execution, `f`
    runs eagerly with one warning, or with `eager_fallback=False` raises.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, but got {type(f).__name__}.")
    specialised: dict[Hashable, _OnValues[R]] = {}

    def specialise(values: list[Value], layout: Layout, device: int) -> _OnValues[R]:
        def build() -> _OnValues[R]:
            return _Specialised(
                lambda args, kwargs: adapt(f)(*args, **kwargs), values, layout, device
            )

        eager: _OnValues[R] = functools.partial(_eagerly, f, layout)
        return built_or_eager(build, eager, not eager_fallback)

    @functools.wraps(f)
    def compiled(*args: object, **kwargs: object) -> R:
        if current() is not ROOT:
            return adapt(f)(*args, **kwargs)
        values, layout = _pack_arguments((args, kwargs))
        device = device_of(values)
        key = layout, device, *[(value.shape, value.dtype) for value in values]
        try:
            function = specialised.get(key)
        except TypeError:
            raise TypeError(
                "An argument of a jitted function is neither numeric nor hashable. Pass arrays, "
                "numbers or trees of them, and let the function capture the rest."
            ) from None
        if function is None:
            function = specialised[key] = specialise(values, layout, device)
        return function(values)

    return compiled


def jit_loss(f: Callable[..., R], compile: bool | str) -> Callable[..., R]:
    """`f` under a fit's `compile` option, by which even code that cannot be traced may run."""
    return CompiledOrEager(jit(f, eager_fallback=False), f, compile)
