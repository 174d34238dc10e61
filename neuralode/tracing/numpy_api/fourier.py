"""Discrete Fourier transforms, and their expansion in products with small constant matrices."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod

import numpy as np

from neuralode.tracing.ir import Shape, Value
from neuralode.tracing.numpy_api.arithmetic import inexact, padded_parts
from neuralode.tracing.numpy_api.joining import concatenate, pad, roll
from neuralode.tracing.numpy_api.reductions import axes_of
from neuralode.tracing.numpy_api.shapes import moveaxis
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import EXPANSIONS, FFT, spectrum_shape
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Axis, Tracer, implements, lift
from neuralode.tracing.traces import bind

RADIX = 16
MAX_DIRECT_PRIME = 127


@lru_cache(maxsize=64)
def _roots(rows: int, columns: int, n: int, sign: int) -> Tracer:
    """exp(2πi·sign·jk/n) for each row j and column k."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % n / n
    roots = np.exp(2j * np.pi * sign * turns)
    # Exact at quarter turns, so that a real signal's mean has no imaginary part.
    roots = np.where(4 * turns % 1 == 0, roots.round(), roots)
    return Tracer(roots.real.copy(), roots.imag.copy(), weak=True)


def _factor(n: int) -> int:
    """The largest divisor up to the radix, else the smallest prime one."""
    candidates = (*range(RADIX, 1, -1), *range(RADIX + 1, int(n**0.5) + 1))
    return next((k for k in candidates if n % k == 0), n)


def _bluestein(x: Tracer, sign: int) -> Tracer:
    """A transform of prime length, as a convolution whose length is a power of two."""
    n = x.shape[-1]
    size = 1 << (2 * n - 2).bit_length()
    chirp = np.exp(1j * np.pi * sign * (np.arange(n) ** 2 % (2 * n)) / n)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_resized(x * chirp, size), -1) * (np.fft.fft(kernel) / size)
    return _transform(spectrum, 1)[..., :n] * chirp


def _transform(x: Tracer, sign: int) -> Tracer:
    """The unscaled transform along the last axis, by Cooley and Tukey's factorisation."""
    *batch, n = x.shape
    first = _factor(n)
    if first == n:
        return x @ _roots(n, n, n, sign) if n <= MAX_DIRECT_PRIME else _bluestein(x, sign)
    second = n // first
    partial_sums = _transform(x.reshape(*batch, first, second).mT, sign)
    twiddled = partial_sums * _roots(second, first, n, sign)
    return _transform(twiddled.mT, sign).mT.copy().reshape(*batch, n)


def _resized(x: Tracer, n: int, axis: int = -1) -> Tracer:
    """`x` cut or padded to `n` points along an `axis` that counts from the end."""
    missing, behind = n - x.shape[axis], -1 - axis
    if missing <= 0:
        return x[(slice(None),) * (x.ndim + axis) + (slice(n),)]
    return pad(x, [(0, 0)] * (x.ndim + axis) + [(0, missing)] + [(0, 0)] * behind)


def _interleaved(x: Tracer) -> Value:
    parts = padded_parts(x, 2)
    return arrays.concatenate([arrays.reshape(part, (*x.shape, 1)) for part in parts], x.ndim)


def _as_complex(x: Value) -> Tracer:
    return Tracer(Tracer(x)[..., 0].value, Tracer(x)[..., 1].value)


def _factored(value: Value, lengths: Shape, inverse: bool, real: bool) -> Value:
    """The expansion of the primitive."""
    x = Tracer(value) if real and not inverse else _as_complex(value)
    n, sign = lengths[-1], 1 if inverse else -1
    if not inverse:
        x = _transform(x, sign)[..., : n // 2 + 1 if real else n]
    for axis in range(-len(lengths), -1):
        x = moveaxis(_transform(moveaxis(x, axis, -1), sign), -1, axis)
    if inverse and real:
        mirrored = x[..., 1 : (n + 1) // 2][..., ::-1].conj()
        return _transform(concatenate([x, mirrored], -1), sign).real.value
    return _interleaved(_transform(x, sign) if inverse else x)


EXPANSIONS[FFT] = _factored


def _along(
    name: str, a: ArrayLike, sizes: Sequence[int | None], axes: Sequence[int], norm: str | None
) -> Tracer:
    """One transform over distinct axes."""
    inverse, real, last = name.startswith("i"), "r" in name, range(-len(axes), 0)
    x = moveaxis(inexact(a), axes, last)
    found = [*x.shape[-len(axes) : -1], 2 * (x.shape[-1] - 1) if name == "irfft" else x.shape[-1]]
    lengths = tuple(int(own if n is None else n) for n, own in zip(sizes, found))
    powers = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
    if min(lengths) < 1 or norm not in powers:
        raise ValueError(f"np.fft.{name} cannot take {min(lengths)} points with norm={norm!r}.")
    if name == "rfft" and x.is_complex:
        raise TypeError("np.fft.rfft takes real input. Use np.fft.fft for complex arrays.")
    for axis, n in zip(last, spectrum_shape(lengths, name == "irfft")):
        x = _resized(x, n, axis)
    power = 1 - powers[norm] if inverse else powers[norm]
    if power and name == "irfft":  # it copies the spectrum anyway, and its result is then final
        x, power = x * prod(lengths) ** -power, 0
    given = x.value if name == "rfft" else _interleaved(x)
    value = bind(FFT, given, lengths=lengths, inverse=inverse, real=real)
    parts = [value] if name == "irfft" else _as_complex(value).parts
    result = Tracer(*parts, weak=x.weak)
    return moveaxis(result * prod(lengths) ** -power if power else result, last, axes).copy()


def _one_axis(
    name: str, a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tracer:
    return _along(name, a, [n], [axis], norm)


def _many_axes(name: str, default: Sequence[int] | None) -> Callable[..., Tracer]:
    def handler(
        a: ArrayLike,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default,
        norm: str | None = None,
    ) -> Tracer:
        x = lift(a)
        if axes is None:
            axes = range(x.ndim) if s is None else range(-len(s), 0)
        sizes = [None] * len(axes) if s is None else [None if n == -1 else n for n in s]
        *others, last = zip(sizes, axes, strict=True)
        if len({axis % x.ndim for axis in axes}) == len(axes) <= 3:
            return _along(name, x, sizes, axes, norm)
        steps = [(name, last), *[(name.replace("r", ""), pair) for pair in others]]
        for kind, (n, axis) in steps[::-1] if name == "irfft" else steps:
            x = _one_axis(kind, x, n, axis, norm)
        return x

    return handler


for _name in ("fft", "ifft", "rfft", "irfft"):
    HANDLERS[getattr(np.fft, _name)] = partial(_one_axis, _name)
    HANDLERS[getattr(np.fft, _name + "2")] = _many_axes(_name, (-2, -1))
    HANDLERS[getattr(np.fft, _name + "n")] = _many_axes(_name, None)


@implements(np.fft.fftshift)
def _fftshift(x: Tracer, axes: Axis = None) -> Tracer:
    return roll(x, [x.shape[k] // 2 for k in axes_of(x, axes)], axes_of(x, axes))


@implements(np.fft.ifftshift)
def _ifftshift(x: Tracer, axes: Axis = None) -> Tracer:
    return roll(x, [-(x.shape[k] // 2) for k in axes_of(x, axes)], axes_of(x, axes))
