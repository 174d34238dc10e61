"""A function of arrays as an operation of PyTorch's autograd."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralode.autodiff.forward import Mask, spread
from neuralode.compat.flat_functions import (
    FlatFunction,
    Packed,
    Specialisations,
    exported,
    unpacked_parts,
)
from neuralode.compat.splitting import Pull, SplitGradient
from neuralode.tracing import devices, trees
from neuralode.tracing.ir import DTYPES, Type, Value
from neuralode.tracing.packing import Layout, Slot, is_numeric, pack

_NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES}


class _TorchStream(NamedTuple):
    """In the form in which CuPy 14 takes another library's stream."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@contextmanager
def _as_arrays(tensors: Sequence[Tensor]) -> Iterator[list[Value]]:
    """The same memory. Meanwhile CuPy works on PyTorch's stream, so that each library's work
    follows the other's, and memory that CuPy gets back is not reused while PyTorch reads it."""
    tensors = [x.detach().resolve_neg() for x in tensors]
    places = {x.device for x in tensors if not x.is_cpu}
    if not places:
        yield [x.numpy() for x in tensors]
        return
    if len(places) > 1 or (place := places.pop()).type != "cuda":
        listed = ", ".join(sorted({str(x.device) for x in tensors}))
        raise ValueError(f"The tensors are on {listed}. Put them on the CPU or on one CUDA device.")
    cupy = devices.cupy()
    with torch.cuda.device(place), cupy.cuda.Device(place.index) as device:
        device.use()  # autograd's own thread may have no context yet
        pointer = torch.cuda.current_stream(place).cuda_stream
        if not pointer:
            stream = cupy.cuda.Stream.null
        elif hasattr(cupy.cuda.Stream, "from_external"):
            stream = cupy.cuda.Stream.from_external(_TorchStream(pointer))
        else:
            stream = cupy.cuda.ExternalStream(pointer, place.index)
        with stream:
            yield [x.numpy() if x.is_cpu else cupy.from_dlpack(x) for x in tensors]


def _as_tensor(x: Value) -> Tensor:
    return torch.from_dlpack(x) if devices.is_device_array(x) else torch.from_numpy(np.asarray(x))


class _Application:
    """One call of a function. If it is to be differentiated, it keeps what that needs."""

    def __init__(self, function: FlatFunction, active: Mask = ()) -> None:
        self.function, self.active = function, active
        self.shortcut: Pull | None = None  # for a pullback: what the forward pass has left of it
        self.rest: Pull | None = None
        # Autograd turns gradients off in `forward`, where a captured Parameter would pass unseen.
        self.refuses_captures = function.call.is_eager and torch.is_grad_enabled()

    def run(self, values: Sequence[Value]) -> list[Value]:
        if self.shortcut is not None:
            return self.shortcut(values)
        if not any(self.active):
            return self.function(values)
        results, self.rest = self.function.once(SplitGradient, self.active)(values)
        return results


class _Operation(torch.autograd.Function):
    """Its derivatives are operations of the same kind, so they have derivatives too."""

    @staticmethod
    def forward(application: _Application, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _as_arrays(tensors) as values, torch.set_grad_enabled(application.refuses_captures):
            return tuple(map(_as_tensor, application.run(values)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.application, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.like = [(x.shape, x.dtype, x.device) for x in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        application, tensors, active = ctx.application, ctx.saved_tensors, ctx.needs_input_grad[1:]
        seeds = [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else x
            for x, (shape, dtype, device) in zip(cotangents, ctx.like)
            if dtype.is_floating_point
        ]
        # A graph may outlive its backward pass, as in a list of losses, and the residuals must not.
        rest, application.rest = application.rest, None
        pullback = _Application(application.function.watching(active).pullback(active))
        if rest is not None and active == application.active:
            pullback.shortcut = lambda values: rest(values[len(tensors) :])
        found = spread(active, _Operation.apply(pullback, *tensors, *seeds))
        return None, *[x if x is None else x.to(given.device) for x, given in zip(found, tensors)]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, function = ctx.saved_tensors, ctx.application.function
        active = tuple(dx is not None and x.is_floating_point() for x, dx in zip(tensors, tangents))
        pushforward = _Application(function.watching(active).pushforward(active))
        found = _Operation.apply(pushforward, *tensors, *compress(tangents, active))
        return tuple(spread([dtype.is_floating_point for _, dtype, _ in ctx.like], found))

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], application: _Application, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        rows = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:])]
        mapped = tuple(axis is not None for axis in axes[1:])
        batched = application.function.batched(mapped, info.batch_size)
        return _Operation.apply(_Application(batched), *rows), 0


def _as_tree(x: object) -> object:
    if isinstance(x, (torch.nn.ParameterList, torch.nn.ModuleList)):
        return list(map(_as_tree, x))
    if isinstance(x, (torch.nn.ParameterDict, torch.nn.ModuleDict)):
        return {name: _as_tree(item) for name, item in x.items()}
    if isinstance(x, torch.nn.Module):
        return dict(x.named_parameters(remove_duplicate=False)) | dict(x.named_buffers())
    return x


def _real_parts(x: Tensor) -> list[Tensor]:
    parts = [x.real, x.imag] if x.is_complex() else [x]
    wider = torch.float32 if parts[0].is_floating_point() else torch.int64
    return [part if part.dtype in _NUMPY_DTYPES else part.to(wider) for part in parts]


def _packed(arguments: trees.Tree, keeps: tuple[type, ...]) -> Packed:
    leaves, structure = trees.flatten(arguments)
    if any(isinstance(x, torch.nn.Module) for x in leaves):
        leaves, structure = trees.flatten(trees.map_leaves(_as_tree, arguments))
    tensors, slots = [], []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tensors += (parts := _real_parts(leaf))
            leaf = Slot(len(parts), False)
        elif is_numeric(leaf) and type(leaf) not in keeps:
            values, (_, (leaf,)) = pack(leaf)
            tensors += [_as_tensor(x) for x in exported(values, gpu=False)]
        slots.append(leaf)
    layout = Layout(structure, tuple(slots))
    types = tuple([Type(tuple(x.shape), _NUMPY_DTYPES[x.dtype]) for x in tensors])
    active = tuple([x.requires_grad and torch.is_grad_enabled() for x in tensors])
    return Packed(tensors, layout, types, active, lambda: _examples(tensors))


def _examples(tensors: Sequence[Tensor]) -> list[Value] | None:
    try:
        return [x.numpy(force=True) for x in tensors]
    except RuntimeError:  # those of torch.func have no memory of their own
        return None


def hint(error: Exception) -> str | None:
    """For the mistakes of one who takes `f` for PyTorch code."""
    text = str(error)
    if "Tensor that requires grad" in text:
        return (
            "The function captures a tensor that needs a gradient, such as a Parameter. Pass that "
            "as an argument, or its module, since what is captured is frozen."
        )
    if re.search("'(dict|list)' object (is not callable|has no attribute)", text):
        return (
            "A Module arrives as a dict of its parameters by name. Write its forward pass in "
            'NumPy, as in x @ p["weight"].T + p["bias"].'
        )
    if re.search(r"Tensor.*\b(Tracer|ndarray)\b|An array has no attribute", text, re.DOTALL):
        return (
            "Inside to_torch the arrays are NumPy's: write np.tanh(x) for torch.tanh(x). Call a "
            "Module outside, or pass it as an argument and use its parameters."
        )
    return None


def converted(f: Callable[..., object]) -> Callable[..., object]:
    known = Specialisations(f)

    def on_tensors(*args: object, **kwargs: object) -> object:
        function, (tensors, _, _, active, _) = known.for_call((args, kwargs), _packed)
        drawn = [_as_tensor(draw.again()) for draw in function.call.draws]
        application = _Application(function, active + (False,) * len(drawn))
        results = _Operation.apply(application, *tensors, *drawn)
        return unpacked_parts(function.call.result, results, torch.complex)

    return on_tensors
