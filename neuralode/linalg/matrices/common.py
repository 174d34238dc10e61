"""What the functions of matrices share: batches, complex numbers, and guards on derivatives."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import TypeVar, cast

import numpy as np

from neuralode.tracing import tnp, trees
from neuralode.tracing.devices import is_device_array
from neuralode.tracing.numpy_api.arithmetic import inexact, make_complex, where
from neuralode.tracing.numpy_api.foreign import Key, on_constants
from neuralode.tracing.numpy_api.shapes import broadcast_to
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import map_rows
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.elementwise import SCALE
from neuralode.tracing.primitives.failing import fail_where
from neuralode.tracing.tracer import ArrayLike, Operand, Tracer, holds_arrays, implements, lift
from neuralode.tracing.traces import ROOT, bind, current, running_in

Seeds = Sequence[Tracer | None]  # tangents or cotangents, `None` where zero
_Handler = TypeVar("_Handler", bound=Callable[..., object])


class MatrixRule(Rule):
    """A rule whose reverse needs only its arguments and its results."""

    key: Hashable = ()
    keeps_arrays = True

    def forward(
        self, active: Sequence[bool], *args: Tracer
    ) -> tuple[list[Tracer], tuple[Tracer, ...]]:
        results = self(*args)
        return results, (*args, *results)


def unless_constant(key: Key) -> Callable[[_Handler], _Handler]:
    """As `implements`, but arrays that plain code would have made are left to the library."""

    def register(handler: _Handler) -> _Handler:
        @wraps(handler)
        def either(*args: object, **options: object) -> object:
            given = [lift(x) for x in trees.leaves((args, options)) if holds_arrays([x])]
            if all(x.weak and x.is_constant and not is_device_array(x.known()) for x in given):
                return on_constants(key, args, options)
            return handler(*args, **options)

        implements(key)(either)
        return cast(_Handler, handler)

    return register


def matrices(a: ArrayLike) -> Tracer:
    a = inexact(a)
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"Expected matrices, but got the shape {a.shape}.")
    return a


def square(a: ArrayLike) -> Tracer:
    a = inexact(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"Expected square matrices, but got the shape {a.shape}.")
    return a


def for_each_matrix(function: Callable[..., Sequence[Tracer]], *stacks: Tracer) -> list[Tracer]:
    """The results of a `function` of matrices, over the leading axes. Constants give constants."""
    batch = np.broadcast_shapes(*[x.shape[:-2] for x in stacks])
    if 0 in batch:
        models = [lift(np.eye(*x.shape[-2:], dtype=x.dtype), weak=x.weak) for x in stacks]
        found = for_each_matrix(function, *models)
        return [broadcast_to(x, batch + x.shape) for x in found]
    is_known = current().staging and all(x.is_constant for x in stacks)
    with running_in(ROOT if is_known else current()):
        if batch:
            shapes = [x.shape[-2:] for x in stacks]
            rows = [broadcast_to(x, batch + s).reshape(-1, *s) for x, s in zip(stacks, shapes)]
            results = map_rows(lambda row: (list(function(*row)), None), rows)[0]
            results = [x.reshape(batch + x.shape[1:]) for x in results]
        else:
            results = list(function(*stacks))
    return [Tracer(x.value, weak=stacks[0].weak) for x in results]


def unless_failed(failed: Tracer, results: Tracer, text: str) -> Tracer:
    """Matrices, with a flag for each that makes it a `LinAlgError`."""
    if failed.is_constant and not failed.any():
        return results
    return fail_where(failed[..., None, None], results, np.linalg.LinAlgError, text)


def hermitian(a: Tracer, lower: bool) -> Tracer:
    """The matrices that one triangle of `a` stands for. The other gets no derivative."""
    index = np.arange(a.shape[-1])
    is_read = index[:, None] >= index if lower else index[:, None] <= index
    if not a.is_complex:
        return where(is_read, a, a.mT)
    return where(index[:, None] == index, a.real, where(is_read, a, a.mT.conj()))


def real_columns(b: Tracer) -> Tracer:
    """Each row as two: its real and its imaginary part."""
    return tnp.stack([b.real, b.imag], -2).reshape(*b.shape[:-2], 2 * b.shape[-2], b.shape[-1])


def complex_columns(x: Tracer) -> Tracer:
    return make_complex(x[..., ::2, :], x[..., 1::2, :])


def real_matrix(a: Tracer) -> Tracer:
    """What acts on `real_columns` as `a` does on complex ones: a 2 by 2 block for each entry."""
    pairs = tnp.stack([real_columns(a), real_columns(make_complex(-a.imag, a.real))], -1)
    return pairs.reshape(*pairs.shape[:-2], 2 * a.shape[-1])


def complex_matrix(x: Tracer) -> Tracer:
    return complex_columns(x[..., ::2])


def guarded(seed: Tracer, other: Tracer, labels: tuple[str, str, str]) -> Tracer:
    """A product to which the zeros of `seed` add zero, whatever they meet."""
    return Tracer(arrays.contract(seed.value, other.value, labels, guard=True))


def unless_zero(seed: Tracer, result: Tracer) -> Tracer:
    """A zero seed contributes exactly zero, even through a singular matrix.

    A finite result stays as it is: it may be zero and still have a derivative.
    """
    return where((seed != 0).any() | tnp.isfinite(result), result, 0)


def undefined(missing: Operand, seed: Tracer) -> Tracer:
    """NaN where a `seed` other than zero meets a derivative that is `missing`, and else zero.

    The same holds of its own derivatives.
    """
    slope = where(missing, np.nan, 0).astype(seed.dtype)
    return Tracer(bind(SCALE, where(missing, seed, 0).value, slope.value))
