"""Functions of `scipy.special` that take more than a line, or that act along an axis."""

import math

import numpy as np

from neuralode.tracing import tnp
from neuralode.tracing.numpy_api.arithmetic import apply, inexact, seam, where
from neuralode.tracing.numpy_api.elementary import elementary
from neuralode.tracing.numpy_api.foreign import on_constants
from neuralode.tracing.tracer import ArrayLike, Axis, Tracer, implements

# B(2k) / 2k, in digamma's asymptotic series. From 8 on, its next term is below rounding.
_STIRLING = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12, -3617 / 8160)
_SHIFT = 8
# erfcx(x) = (x / π) ∫ exp(-t²) / (x² + t²) dt, for which this rule is exact to rounding from 3 on.
_NODES, _WEIGHTS = (x[16:] for x in np.polynomial.hermite.hermgauss(32))
_FAR = 3.0


@implements("scipy.special.psi")
def _digamma(z: ArrayLike) -> Tracer:
    x = inexact(z)
    if x.is_complex:
        return on_constants("scipy.special.psi", (x,), {}, "digamma of complex numbers")
    is_negative = seam(x) < 0
    right = where(is_negative, 1 - x, x)
    shifted = right + _SHIFT
    inverse = 1 / shifted
    square, series = inverse * inverse, inverse * 0
    for coefficient in reversed(_STIRLING):
        series = (series + coefficient) * square
    steps = (1 / (right[..., None] + np.arange(_SHIFT, dtype=float))).sum(-1)
    # Taking off the whole periods first keeps the digits near a pole.
    left = where(is_negative, x, -0.25)
    fraction = left - tnp.rint(seam(left))
    reflection = where(fraction == 0, math.nan, math.pi / tnp.tan(math.pi * fraction))
    return tnp.log(shifted) - inverse / 2 - series - steps - where(is_negative, reflection, 0)


elementary("lgamma", lambda out, x: _digamma(x), in_scipy="gammaln")


@implements("scipy.special.erfcx")
def _erfcx(z: ArrayLike) -> Tracer:
    x = inexact(z)
    if x.is_complex:
        return on_constants("scipy.special.erfcx", (x,), {}, "erfcx of complex numbers")
    is_far = seam(x) > _FAR
    near, inverse = where(is_far, 0, x), 1 / where(is_far, x, _FAR)
    terms = 2 / math.pi * _WEIGHTS / (1 + _NODES**2 * (inverse * inverse)[..., None])
    return where(is_far, inverse * terms.sum(-1), tnp.exp(near * near) * apply("erfc", near))


def _peak(x: Tracer, axis: Axis) -> Tracer:
    """What to take from `x` so that its exponentials cannot overflow."""
    peak = x.max(axis, keepdims=True)
    return apply("stop_gradient", where(tnp.isfinite(peak), peak, 0))


@implements("scipy.special.logsumexp")
def _logsumexp(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    x = inexact(a)
    peak = _peak(x, axis)
    result = tnp.log(tnp.exp(x - peak).sum(axis, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axis)


@implements("scipy.special.log_softmax")
def _log_softmax(x: ArrayLike, axis: Axis = None) -> Tracer:
    x = inexact(x)
    lowered = x - _peak(x, axis)
    return lowered - tnp.log(tnp.exp(lowered).sum(axis, keepdims=True))


@implements("scipy.special.softmax")
def _softmax(x: ArrayLike, axis: Axis = None) -> Tracer:
    return tnp.exp(_log_softmax(x, axis))
