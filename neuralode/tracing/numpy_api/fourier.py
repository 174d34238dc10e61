"""Discrete Fourier transforms, factored into products with small constant matrices."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from neuralode.tracing.numpy_api.arithmetic import astype, inexact
from neuralode.tracing.numpy_api.joining import concatenate, pad, roll
from neuralode.tracing.numpy_api.reductions import axes_of
from neuralode.tracing.numpy_api.shapes import moveaxis
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Axis, Tracer, implements, lift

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


def _resized(x: Tracer, n: int) -> Tracer:
    missing = n - x.shape[-1]
    return x[..., :n] if missing <= 0 else pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])


def _real_forward(x: Tracer, n: int) -> Tracer:
    if x.is_complex:
        raise TypeError("np.fft.rfft takes real input. Use np.fft.fft for complex arrays.")
    return _transform(_resized(x, n), -1)[..., : n // 2 + 1]


def _real_inverse(x: Tracer, n: int) -> Tracer:
    half = _resized(x, n // 2 + 1)
    mirrored = half[..., 1 : (n + 1) // 2][..., ::-1].conj()
    return _transform(concatenate([half, mirrored], -1), 1).real


_KERNELS: dict[str, Callable[[Tracer, int], Tracer]] = {
    "fft": lambda x, n: _transform(_resized(x, n), -1),
    "ifft": lambda x, n: _transform(_resized(x, n), 1),
    "rfft": _real_forward,
    "irfft": _real_inverse,
}


def _one_axis(
    name: str, a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tracer:
    x = moveaxis(inexact(a), axis, -1)
    if n is None:
        n = 2 * (x.shape[-1] - 1) if name == "irfft" else x.shape[-1]
    powers = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
    if n < 1 or norm not in powers:
        raise ValueError(f"np.fft.{name} cannot take {n} points with norm={norm!r}.")
    power = 1 - powers[norm] if name.startswith("i") else powers[norm]
    result = _KERNELS[name](x, int(n))
    if result.real_dtype != x.real_dtype:  # a weak array has met the double-precision constants
        result = astype(result, np.result_type(x.real_dtype, 1j if result.is_complex else 1.0))
    return moveaxis(result * n**-power if power else result, -1, axis).copy()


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
        steps = [(name, last), *[(name.replace("r", ""), pair) for pair in others]]
        for kind, (n, axis) in steps[::-1] if name == "irfft" else steps:
            x = _one_axis(kind, x, n, axis, norm)
        return x

    return handler


for _name in _KERNELS:
    HANDLERS[getattr(np.fft, _name)] = partial(_one_axis, _name)
    HANDLERS[getattr(np.fft, _name + "2")] = _many_axes(_name, (-2, -1))
    HANDLERS[getattr(np.fft, _name + "n")] = _many_axes(_name, None)


@implements(np.fft.fftshift)
def _fftshift(x: Tracer, axes: Axis = None) -> Tracer:
    return roll(x, [x.shape[k] // 2 for k in axes_of(x, axes)], axes_of(x, axes))


@implements(np.fft.ifftshift)
def _ifftshift(x: Tracer, axes: Axis = None) -> Tracer:
    return roll(x, [-(x.shape[k] // 2) for k in axes_of(x, axes)], axes_of(x, axes))
