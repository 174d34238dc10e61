"""A function of arrays as a primitive of JAX's. Its derivatives are the same primitive again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from neuralode.autodiff.forward import is_float, spread
from neuralode.compat.flat_functions import FlatFunction, Packed, Specialisations, unpacked_parts
from neuralode.errors import TraceError, defined_at
from neuralode.tracing import devices, trees
from neuralode.tracing.ir import DTYPES, Type, Value
from neuralode.tracing.packing import Layout, Slot, is_numeric
from neuralode.tracing.tracer import Tracer

_CALL = Primitive("neuralode")
_CALL.multiple_results = True


def _bind(function: FlatFunction, *arrays: Array) -> list[Array]:
    return _CALL.bind(*arrays, function=function)


def _shapes(*_: object, function: FlatFunction) -> list[Any]:
    narrowed = jax.dtypes.canonicalize_dtype  # to 32 bits, unless JAX is set to 64
    return [jax.core.ShapedArray(x.shape, narrowed(x.dtype)) for x in function.output_types]


def _run(function: FlatFunction, values: Sequence[Any]) -> list[Any]:
    """Without 64 bits, the cotangent of a result in double precision comes in single."""
    return function([x.astype(type.dtype, copy=False) for x, type in zip(values, function.types)])


@contextmanager
def _on_gpu(number: int) -> Iterator[Any]:
    """CuPy. Its work is finished on leaving, since JAX may read or free the arrays at once."""
    cupy = devices.cupy()
    with cupy.cuda.Device(number) as device:
        device.use()  # XLA's own thread may have no context yet
        try:
            yield cupy
        finally:
            cupy.cuda.get_current_stream().synchronize()


def _evaluate(*given: Array, function: FlatFunction) -> list[Array]:
    """Outside `jax.jit`, where an error reaches the caller as it is."""
    arrays, shapes = list(map(jnp.asarray, given)), _shapes(function=function)
    places = {place for x in arrays for place in x.devices()}
    if len(places) > 1:  # JAX moves those that it may, or refuses
        return jax.jit(functools.partial(_bind, function))(*arrays)
    place = places.pop() if places else None
    if place is None or place.platform == "cpu":
        results = list(map(devices.to_host, _run(function, list(map(np.asarray, arrays)))))
        return [jax.device_put(np.asarray(x, s.dtype), place) for x, s in zip(results, shapes)]
    with _on_gpu(place.local_hardware_id) as cupy:
        results = _run(function, [cupy.from_dlpack(x.block_until_ready()) for x in arrays])
        found = [jnp.from_dlpack(x.astype(s.dtype, copy=False)) for x, s in zip(results, shapes)]
        # JAX runs ahead of the GPU, and would hand CuPy's memory back while kernels still read it.
        return jax.block_until_ready([jnp.array(x, copy=True) for x in found])


def _fill_on_cpu(function: FlatFunction, _: object, outs: Sequence[Any], *buffers: Any) -> None:
    for out, x in zip(outs, _run(function, list(map(np.asarray, buffers)))):
        np.asarray(out)[...] = devices.to_host(x)


def _fill_on_gpu(function: FlatFunction, context: Any, outs: Sequence[Any], *buffers: Any) -> None:
    runtime = devices.cupy().cuda.runtime
    with _on_gpu(outs[0].__dlpack_device__()[1]) as cupy:
        runtime.streamSynchronize(context.stream)  # where the inputs are still being computed
        for out, x in zip(outs, _run(function, list(map(cupy.asarray, buffers)))):
            cupy.asarray(out)[...] = cupy.asarray(x)


def _lowering(fill: Callable[..., None]) -> Callable[..., object]:
    def calling_back(*arrays: Array, function: FlatFunction) -> list[Array]:
        shapes = _shapes(function=function)
        if not function.call.is_eager:
            function.staged()  # here, since XLA wraps what a callback raises
        return buffer_callback(functools.partial(fill, function), shapes)(*arrays) if shapes else []

    return mlir.lower_fun(calling_back, multiple_results=True)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, function: FlatFunction
) -> tuple[list[Array], list[object]]:
    active = tuple(
        type(dx) is not ad.Zero and is_float(x) for x, dx in zip(function.types, tangents)
    )
    function, found = function.watching(active), []
    results = _bind(function, *primals)
    if any(active):
        found = _bind(function.pushforward(active), *primals, *compress(tangents, active))
    slopes = spread([any(active) and is_float(x) for x in function.output_types], found)
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if dx is None else dx
        for x, dx in zip(results, slopes)
    ]


def _transpose(
    cotangents: Sequence[Array], *arrays: Array, function: FlatFunction
) -> list[Array | None]:
    linear, unknown = function.linear, list(map(ad.is_undefined_primal, arrays))
    if linear is None or any(unknown[: linear.start]):
        raise TypeError("A function from to_jax is not known to be linear. Use jax.vjp.")
    seeds = map(ad.instantiate_zeros, cotangents)
    found = _bind(linear.transposed(), *arrays[: linear.start], *seeds)
    return [x if wanted else None for x, wanted in zip([None] * linear.start + found, unknown)]


def _batch(
    axis: Any, arrays: Sequence[Array], dims: Sequence[int | None], *, function: FlatFunction
) -> tuple[list[Array], list[int | None]]:
    count = len(function.output_types)
    if all(dim is None for dim in dims):
        return _bind(function, *arrays), [None] * count
    start = function.linear.start if function.linear else len(arrays)
    mapped = tuple(dim is not None or k >= start for k, dim in enumerate(dims))
    rows = [
        batching.bdim_at_front(x, dim, axis.size) if m else x
        for x, dim, m in zip(arrays, dims, mapped)
    ]
    return _bind(function.batched(mapped, axis.size), *rows), [0] * count


def _real_parts(x: Array) -> list[Array]:
    parts = [jnp.real(x), jnp.imag(x)] if jnp.iscomplexobj(x) else [x]
    wider = jnp.float32 if jnp.issubdtype(parts[0].dtype, jnp.floating) else int
    return [part if part.dtype in DTYPES else part.astype(wider) for part in parts]


def _packed(arguments: trees.Tree, keeps: tuple[type, ...]) -> Packed:
    leaves, structure = trees.flatten(arguments)
    arrays, slots = [], []
    for leaf in leaves:
        if isinstance(leaf, Array) or (is_numeric(leaf) and type(leaf) not in keeps):
            # `jax.jit` would hide the value of a plain number too.
            with nullcontext() if isinstance(leaf, Array) else jax.ensure_compile_time_eval():
                arrays += (parts := _real_parts(x := jnp.asarray(leaf)))
            leaf = Slot(len(parts), jax.typeof(x).weak_type and not x.ndim)
        slots.append(leaf)
    layout, types = Layout(structure, tuple(slots)), tuple([Type(x.shape, x.dtype) for x in arrays])
    return Packed(arrays, layout, types, (False,) * len(types), lambda: _examples(arrays))


def _examples(arrays: Sequence[Array]) -> list[Value]:
    return [
        np.ones(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else np.asarray(x)
        for x in arrays
    ]


def hint(error: Exception) -> str | None:
    """For the mistakes of one who takes `f` for JAX code."""
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return "The function captures an array that JAX is tracing. Pass that as an argument."
    if "JAX" in str(error) and Tracer.__module__ in str(error):
        return "Inside to_jax the arrays are NumPy's: write np.tanh(x) for jnp.tanh(x)."
    return None


def converted(f: Callable[..., object]) -> Callable[..., object]:
    known, eager = Specialisations(f), dict[object, FlatFunction]()

    def on_arrays(*args: object, **kwargs: object) -> object:
        function, (arrays, layout, types, *_) = known.for_call((args, kwargs), _packed)
        if function.call.draws:
            raise TraceError(
                "The function draws random numbers, but JAX takes it for a pure one.",
                "Draw them with jax.random, and pass them as an argument.",
                defined_at(f).strip(),
            )
        if function.call.is_eager:  # JAX needs the shapes of the results, so it has to run first
            if (layout, types) not in eager:
                function(_examples(arrays))
            function = eager.setdefault((layout, types), function)
        return unpacked_parts(function.call.result, _bind(function, *arrays), jax.lax.complex)

    return on_arrays


_CALL.def_impl(_evaluate)
_CALL.def_abstract_eval(_shapes)
mlir.register_lowering(_CALL, _lowering(_fill_on_cpu), platform="cpu")
mlir.register_lowering(_CALL, _lowering(_fill_on_gpu), platform="cuda")
ad.primitive_jvps[_CALL] = _jvp
ad.primitive_transposes[_CALL] = _transpose
batching.fancy_primitive_batchers[_CALL] = _batch
