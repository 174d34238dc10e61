"""The exponential of a matrix, by scaling, a Taylor polynomial and squaring.

Products alone suit SIMD lanes and the GPU better than the pivoted solve of a Padé approximant.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import factorial, log

import numpy as np

from neuralode.autodiff.tape import pushed
from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.dense_lu import MAX_UNROLLED
from neuralode.linalg.matrices.common import (
    MatrixRule,
    Seeds,
    complex_matrix,
    for_each_matrix,
    real_matrix,
    square,
    unless_constant,
    unless_zero,
)
from neuralode.tracing import tnp
from neuralode.tracing.ir import FLOAT32, FLOAT64, INT32, Graph, Type, type_of
from neuralode.tracing.numpy_api.arithmetic import inexact, where
from neuralode.tracing.primitives.control import call, for_loop
from neuralode.tracing.tracer import ArrayLike, Tracer
from neuralode.tracing.traces import current, stage_closed

TERMS = {FLOAT32: 12, FLOAT64: 20}  # enough for a norm of 1, in groups of four


def _log_norm(a: Tracer) -> Tracer:
    return tnp.log(abs(stop_gradient(a)).sum(0).max()) / log(2)


def _rounded_up(x: Tracer) -> Tracer:
    return -tnp.floor(-x)


@lru_cache(maxsize=64)
def _product_graph(type: Type) -> Graph:
    return stage_closed(lambda x, y: [(Tracer(x) @ Tracer(y)).value], [type, type])


def _product(x: Tracer, y: Tracer) -> Tracer:
    """As a call, so that the eight products and their derivatives are compiled once."""
    if len(x) <= MAX_UNROLLED or not current().staging:
        return x @ y
    return Tracer(*call(_product_graph(type_of(x.value)), x.value, y.value))


def _scale_and_square(a: Tracer) -> list[Tracer]:
    exponents = np.finfo(a.dtype).maxexp
    size = _log_norm(a)
    halvings = where((size > 0) & (size < exponents), _rounded_up(size), 0)
    powers = [a * 0.5**halvings]
    for _ in range(3):
        powers.append(_product(powers[-1], powers[0]))
    # The powers of a matrix far from normal shrink sooner than its norm says, and each needless
    # squaring would double the rounding error.
    slack = -_rounded_up(tnp.maximum(_log_norm(powers[2]) / 3, _log_norm(powers[3]) / 4))
    spared = where(slack > 0, tnp.minimum(slack, tnp.minimum(halvings, exponents // 6)), 0)
    factor = 2**spared
    *low, fourth = [x * factor**k for k, x in enumerate(powers, 1)]
    identity = np.eye(len(a), dtype=bool)

    def group(first: int) -> Tracer:
        terms = [x * (1 / factorial(first + k)) for k, x in enumerate(low, 1)]
        return terms[2] + terms[1] + terms[0] + (identity / factorial(first) if first else 0)

    rest = group(TERMS[a.dtype] - 4)
    for first in range(TERMS[a.dtype] - 8, -1, -4):
        rest = group(first) + _product(rest, fourth)

    def squared(_: Tracer, state: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
        """The matrix is diag(ones) + rest. A slow decay beside a fast one would be lost in a sum
        with 1, so each 1 is kept apart until half of it has gone."""
        ones, rest = state
        joins = where(rest.diagonal() < -0.5, ones, 0)
        ones, rest = ones - joins, rest + where(identity, joins, 0)
        return ones, _product(rest, rest) + (ones[:, None] + ones) * rest

    start = tnp.ones_like(a[0]), rest
    ones, rest = for_loop(0, (halvings - spared).astype(INT32), squared, start)
    return [rest + where(identity, ones, 0)]


class _Exponential(MatrixRule):
    """Forward mode passes through the squarings. Its transpose is itself, at the transpose."""

    name = "linalg.expm"
    keeps_arrays = False  # a tape around it could not follow the loop in its reverse

    def primal(self, *args: Tracer) -> list[Tracer]:
        return _scale_and_square(*args)

    def backward(
        self, active: Sequence[bool], residuals: Sequence[Tracer], cotangents: Sequence[Tracer]
    ) -> Seeds:
        return self.tangent([residuals[0].T], cotangents)

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer]) -> Seeds:
        (slope,) = pushed(_scale_and_square, args, tangents)[1]
        return [None if slope is None else unless_zero(tangents[0], slope)]


@unless_constant("scipy.linalg.expm")
def _expm(A: ArrayLike) -> Tracer:
    a = inexact(A)
    a = square(a.reshape(1, 1) if a.size == 1 and a.ndim < 2 else a)
    if a.shape[-1] <= 1:
        return tnp.exp(a)
    if a.is_complex:
        return complex_matrix(_expm(real_matrix(a)))
    return for_each_matrix(_Exponential(), a)[0]
