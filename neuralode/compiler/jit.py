"""`jit`: trace a function once for each kind of arguments, and run it as native code."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from neuralode.compiler.runtime.running import CPU, device_of, executable
from neuralode.errors import EagerRequested, NoCompiler, warn_eager
from neuralode.tracing import devices, trees
from neuralode.tracing.adapting import adapt
from neuralode.tracing.branching import trace_function
from neuralode.tracing.ir import DTYPES, Value, type_of
from neuralode.tracing.packing import Layout, Slot, export, pack, unpack
from neuralode.tracing.tracer import join_parts
from neuralode.tracing.traces import ROOT, current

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


class _Specialised:
    """A function compiled for one kind of arguments, with what it captured."""

    def __init__(
        self, f: Callable[..., Any], values: list[Value], layout: Layout, device: int
    ) -> None:
        graph, self.captured, self.result = trace_function(f, layout, list(map(type_of, values)))
        device = device_of(self.captured) if device == CPU else device
        if device != CPU:
            self.allocator = devices.allocator()
            self.captured = [
                devices.to_device(np.asarray(x) if np.isscalar(x) else x) for x in self.captured
            ]
        self.program = executable(graph, device)
        self.all_real = all(type(slot) is Slot and slot.parts == 1 for slot in self.result.slots)

    def __call__(self, values: list[Value]) -> Any:
        leaves = self.program(self.captured + values)
        if not self.all_real:
            supply = iter(leaves)
            leaves = [
                join_parts([next(supply) for _ in range(slot.parts)])
                if type(slot) is Slot
                else slot
                for slot in self.result.slots
            ]
        return trees.unflatten(self.result.structure, leaves)


def _eagerly(f: Callable[..., Any], layout: Layout, values: list[Value]) -> Any:
    """Tracers over the values, so that `f` sees the same rules for dtypes and devices."""
    args, kwargs = unpack(layout, values)
    return export(adapt(f)(*args, **kwargs), devices.any_on_device(values))


def jit(f: Callable[..., Any], *, eager_fallback: bool = True) -> Callable[..., Any]:
    """Compile `f`, once for each structure, shape, dtype and device of its arguments.

    What `f` captures is frozen when it is traced. Arguments that are not numbers, such as strings,
    are constants. If there is no C compiler, or an option inside `f` asks for eager execution, `f`
    runs eagerly with one warning, or with `eager_fallback=False` raises.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, but got {type(f).__name__}.")
    specialised: dict[Any, Callable[[list[Value]], Any]] = {}

    def specialise(
        values: list[Value], layout: Layout, device: int
    ) -> Callable[[list[Value]], Any]:
        try:
            return _Specialised(
                lambda args, kwargs: adapt(f)(*args, **kwargs), values, layout, device
            )
        except (EagerRequested, NoCompiler) as error:
            if not eager_fallback:
                raise
            warn_eager(f"This function runs eagerly instead of compiled. {error}")
            return functools.partial(_eagerly, f, layout)

    @functools.wraps(f)
    def compiled(*args: Any, **kwargs: Any) -> Any:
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
