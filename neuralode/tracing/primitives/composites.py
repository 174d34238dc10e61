"""Convolutions, transforms and factorisations, which stay whole until a back end is chosen.

Each has an *expansion* in simpler primitives, for whoever has nothing better.
"""

from collections.abc import Callable
from functools import reduce
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from neuralode.tracing.devices import on_one_device
from neuralode.tracing.ir import Concrete, Constant, Graph, Primitive, Shape, Type, Value, type_of
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import call
from neuralode.tracing.traces import bind

EXPANSIONS: dict[Primitive, Callable[..., Any]] = {}  # each gives what its primitive does


class Stencil(NamedTuple):
    """The shapes in y[..., i, n] = Σ x[..., stride i + k - before, c] w[k, c, n].

    i and k run over as many axes as there are `strides`, and x is zero outside its shape.
    """

    x: Shape
    w: Shape
    y: Shape
    strides: Shape
    before: Shape

    @property
    def leading(self) -> int:
        """The number of batch axes."""
        return len(self.x) - len(self.strides) - 1

    def padded(self) -> tuple[Shape, arrays.Window]:
        """The shape of x with the zeros that are read around it, and where x lies in that."""
        lead = self.leading
        sizes = zip(self.x[lead:], self.y[lead:], self.w, self.strides, self.before)
        extents = [max(n + before, (m - 1) * stride + k) for n, m, k, stride, before in sizes]
        window = (*arrays.whole(lead), *((before, 1) for before in self.before), (0, 1))
        return (*self.x[:lead], *extents, self.x[-1]), window


def _convolve_type(
    a: Type, b: Type, labels: tuple[str, str, str], guard: bool, stencil: Stencil
) -> Type:
    first, second, result = (getattr(stencil, label) for label in labels)
    if (a.shape, b.shape, a.dtype) != (first, second, b.dtype):
        raise TypeError(f"convolve is not defined for {a}, {b}, {labels}, {stencil}.")
    return Type(result, a.dtype)


def _by_taps(
    a: Value, b: Value, labels: tuple[str, str, str], guard: bool, stencil: Stencil
) -> Value:
    """A product for each tap of the kernel."""
    given, (padded, inside) = dict(zip(labels, (a, b))), stencil.padded()
    points = ascii_uppercase[: len(stencil.x) - 1]
    first, second, result = ({"x": points + "c", "w": "cn", "y": points + "n"}[k] for k in labels)
    if "x" in given and padded != stencil.x:
        given["x"] = arrays.place([given["x"]], [inside], padded, "set")
    matrix = (1,) * len(stencil.strides) + stencil.w[-2:]
    terms, windows = [], []
    for tap in np.ndindex(stencil.w[:-2]):
        at = {
            "x": (*arrays.whole(stencil.leading), *zip(tap, stencil.strides), (0, 1)),
            "w": (*((k, 1) for k in tap), (0, 1), (0, 1)),
        }
        factors = dict(given)
        if "x" in given:
            factors["x"] = arrays.block(given["x"], at["x"], (*stencil.y[:-1], stencil.x[-1]))
        if "w" in given:
            factors["w"] = arrays.reshape(arrays.block(given["w"], at["w"], matrix), matrix[-2:])
        left, right = factors.values()
        terms.append(arrays.contract(left, right, (first, second, result), guard))
        windows.append(at.get(labels[2], ()))
    if labels[2] == "w":
        return arrays.place([arrays.reshape(x, matrix) for x in terms], windows, stencil.w, "tile")
    if labels[2] == "x":
        return arrays.block(arrays.place(terms, windows, padded, "add"), inside, stencil.x)
    return reduce(lambda x, y: bind(Primitive.registry["add"], x, y), terms)


# From two of a stencil's "x", "w" and "y", named by `labels`, to the third: the convolution itself
# or one of its transposes. `guard` is that of `contract`.
CONVOLVE = Primitive("convolve", _convolve_type, _by_taps)
EXPANSIONS[CONVOLVE] = _by_taps


def spectrum_shape(lengths: Shape, real: bool) -> Shape:
    """The last axes of the spectrum of a signal with these `lengths`."""
    return (*lengths[:-1], lengths[-1] // 2 + 1 if real else lengths[-1], 2)


def _fft_type(x: Type, lengths: Shape, inverse: bool, real: bool) -> Type:
    sides = lengths if real else (*lengths, 2), spectrum_shape(lengths, real)
    given, result = sides[::-1] if inverse else sides
    if x.shape[-len(given) :] != given or x.dtype.kind != "f":
        raise TypeError(f"fft is not defined for {x}, {lengths}.")
    return Type(x.shape[: -len(given)] + result, x.dtype)


def _fft(x: np.ndarray, lengths: Shape, inverse: bool, real: bool) -> Concrete:
    xp, _ = on_one_device((x,))
    axes, dtype = tuple(range(-len(lengths), 0)), x.dtype
    if not x.size:
        return xp.zeros(_fft_type(Type(x.shape, dtype), lengths, inverse, real).shape, dtype)
    if inverse or not real:
        x = xp.array(x, order="C").view(np.result_type(dtype, np.complex64))[..., 0]
    if not inverse:
        x = (xp.fft.rfftn if real else xp.fft.fftn)(x, axes=axes)
    elif not real:
        x = xp.fft.ifftn(x, axes=axes, norm="forward")
    else:
        x = xp.fft.ifftn(x, axes=axes[:-1], norm="forward") if axes[:-1] else x
        for k in own_mirrors(lengths[-1]):  # cuFFT does not promise to ignore these
            x[..., k] = x[..., k].real
        return xp.fft.irfft(x, lengths[-1], norm="forward").astype(dtype, copy=False)
    return xp.stack([x.real, x.imag], -1).astype(dtype, copy=False)


def own_mirrors(length: int) -> list[int]:
    """The frequencies of a real signal that are their own negatives."""
    return [0] if length % 2 else [0, length // 2]


# The unscaled transform over the last axes, of which there are at most three. A complex array has
# one more axis, for its two parts. The expansion is in `numpy_api/fourier.py`.
FFT = Primitive("fft", _fft_type, _fft)


class MatrixRoutine:
    """A factorisation or a substitution, for which the CPU calls a function of its `name`."""

    name: str

    def result_types(self, *types: Type) -> list[Type]:
        return self.graph(*types).output_types

    def graph(self, *types: Type) -> Graph:
        """The same in loops of simple operations."""
        raise NotImplementedError

    def evaluate(self, *args: Value) -> list[Value]:
        raise NotImplementedError


class DenseRoutine(MatrixRoutine):
    """A routine of LAPACK's, with its options as attributes. `linalg/matrices/` has them."""


CHUNK, PANEL = 4, 8  # the rows that sparse factors store together; the most pivots in one block


class SparseRoutine(MatrixRoutine):
    """A routine of `compiler/cpu/sparse_lu.h`. `linalg/sparse_lu/` has them."""

    table: Constant  # describes the pattern
    room: int  # elements of scratch
    options: list[int]
    work: int


class RefinementLimits(NamedTuple):
    """What both forms of the sparse routines take for small, in a matrix of entries up to 1."""

    epsilon: float  # a smaller pivot is replaced
    stand_in: float  # by this, whose square must still stand out from rounding
    negligible: float  # a solution so small that underflow spoils its residual
    close: int = 32  # epsilons: the backward error that is aimed at
    tolerated: int = 128  # and that which is accepted
    sweeps: int = 12  # each must halve the error


def refinement_limits(dtype: np.dtype) -> RefinementLimits:
    eps, tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
    return RefinementLimits(eps, eps ** (1 / 3), tiny / eps**2)


def _as_loops(*args: Value, routine: MatrixRoutine) -> list[Value]:
    return call(routine.graph(*map(type_of, args)), *args)


# It has no derivative, and so stands only inside a `Rule`.
LAPACK = Primitive(
    "lapack",
    lambda *types, routine: routine.result_types(*types),
    lambda *args, routine: routine.evaluate(*args),
    multiple=True,
)
EXPANSIONS[LAPACK] = _as_loops
