"""The numbers that a solve is given: their precision, and who is following them."""

from typing import TypeGuard

import numpy as np

from neuralode.autodiff.tape import is_on_a_tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing import tnp, trees
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import FLOAT64
from neuralode.tracing.packing import is_numeric, on_device
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer, lift

Settled = np.ndarray | Tracer  # on the host if its contents are known; see `settled`


def numbers(x: object, name: str) -> Tracer:
    """`x` as a tracer, or an error that names the argument."""
    try:
        return lift(x, weak=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number or an array of numbers. {error}") from None


def in_precision(x: Tracer, dtype: np.dtype) -> Tracer:
    return Tracer(*[arrays.cast(part, dtype) for part in x.parts])


def as_state(u0: object, name: str) -> Tracer:
    u = numbers(u0, name)
    if not u.size:
        raise ValueError(f"{name} is empty: its shape is {u.shape}.")
    return in_precision(u, u.real_dtype if u.real_dtype.kind == "f" else FLOAT64)


def as_times(x: object, name: str) -> Tracer:
    times = numbers(x, name)
    if times.is_complex:
        raise TypeError(f"{name} must be real.")
    return in_precision(times, FLOAT64)


def as_parameters(p: trees.Tree, dtype: np.dtype | None) -> trees.Tree:
    """`p` with its arrays copied, in the state's precision if known. Python's numbers are left."""

    def convert(leaf: object) -> object:
        if type(leaf) in (float, int, bool, complex) or not is_numeric(leaf):
            return leaf
        x = lift(leaf, weak=False)
        if dtype is None or x.real_dtype.kind != "f" or x.weak:
            return x.__copy__()
        return in_precision(x, dtype)

    return trees.map_leaves(convert, p)


def is_watched(x: object) -> bool:
    """Whether a derivative in `x` may be asked for."""
    return type(x) is Tracer and any(map(is_on_a_tape, x.parts))


def settled(x: Tracer, moving: bool = False) -> Settled:
    """`x` for the loop: a NumPy array if its contents are known, and else a tracer.

    Its derivative is dropped if it is watched or said to be `moving`: the caller then supplies
    that. Any other derivative reaches the solve, which refuses it.
    """
    contents = x.known()
    if contents is not None:
        return to_host(contents)
    return stop_gradient(x) if moving or is_watched(x) else x


def is_known(x: object) -> TypeGuard[np.ndarray]:
    """Whether something `settled` can be looked at."""
    return type(x) is not Tracer


def any_on_gpu(tree: trees.Tree) -> bool:
    leaves = trees.leaves(tree)
    return on_device([v for x in leaves for v in (x.parts if type(x) is Tracer else [x])])


def to_real(u: Tracer) -> Tracer:
    """A complex state as one real array, its two parts along a new first axis."""
    return tnp.stack([Tracer(part) for part in u.parts]) if u.is_complex else u


def from_real(u: Tracer, is_complex: bool, axis: int = 0) -> Tracer:
    """The inverse of `to_real`, where the parts lie along `axis`."""
    if not is_complex:
        return u.__copy__()
    indices: list[tuple[slice | int, ...]] = [(*[slice(None)] * axis, k) for k in (0, 1)]
    return Tracer(*[u[index].value for index in indices])
