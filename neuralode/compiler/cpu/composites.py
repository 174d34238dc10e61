"""Which composite operations stay whole on the CPU, and how awkward transforms are split."""

from functools import lru_cache
from math import isqrt, prod

import numpy as np

from neuralode.compiler.cpu.fourier import radices
from neuralode.compiler.graph.expanding import expand
from neuralode.tracing.ir import Graph, Op, Shape, Value, type_of
from neuralode.tracing.numpy_api.fourier import _as_complex, _interleaved, _resized, _roots
from neuralode.tracing.numpy_api.joining import concatenate
from neuralode.tracing.numpy_api.shapes import moveaxis
from neuralode.tracing.primitives.composites import FFT, LAPACK
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, interpret, rebind, stage_closed

LEAST_TRANSFORM, LEAST_CONVOLUTION = 64, 256  # elements; smaller ones fuse with their neighbours
LONGEST_LINE = 512  # a block of lines lies on the stack, and should fit the first-level cache
LARGEST_RADIX = 61
FEW_LINES, LONGEST_ALONE = 4, 128


def _is_direct(n: int, lines: int, real: bool = False) -> bool:
    """Whether lines of `n` points are best transformed in one pass."""
    points = n // 2 if real and n % 2 == 0 else n
    longest = LONGEST_LINE if lines >= FEW_LINES else LONGEST_ALONE
    return points <= longest and max(radices(points), default=1) <= LARGEST_RADIX


def _along_last(x: Tracer, sign: int) -> Tracer:
    """The unscaled complex transform."""
    *batch, n = x.shape
    if _is_direct(n, prod(batch)):
        return _as_complex(bind(FFT, _interleaved(x), lengths=(n,), inverse=sign > 0, real=False))
    first = next(k for k in range(isqrt(n), 0, -1) if n % k == 0)
    if max(radices(n)) > LARGEST_RADIX:
        return _by_chirps(x, sign)
    second = n // first
    columns = _along_last(x.reshape(*batch, first, second).mT, sign)
    rows = _along_last((columns * _roots(second, first, n, sign)).mT, sign)
    return rows.mT.copy().reshape(*batch, n)


def _by_chirps(x: Tracer, sign: int) -> Tracer:
    """Bluestein's algorithm: a transform of any length is a convolution, which may be padded."""
    n = x.shape[-1]
    size = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = np.exp(1j * np.pi * sign * (np.arange(n) ** 2 % (2 * n)) / n)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _along_last(_resized(x * _weak(chirp), size), -1) * _weak(np.fft.fft(kernel) / size)
    return _along_last(spectrum, 1)[..., :n] * _weak(chirp)


def _weak(constant: np.ndarray) -> Tracer:
    """A complex constant that takes the precision of what it meets."""
    return Tracer(constant.real.copy(), constant.imag.copy(), weak=True)


def _in_passes(value: Value, lengths: Shape, inverse: bool, real: bool) -> Value:
    """The primitive `fft`, in terms of those whose every axis takes one pass."""
    n, sign, shape = lengths[-1], 1 if inverse else -1, type_of(value).shape
    batch = prod(shape[: -len(lengths) - (inverse or not real)])
    lines = [batch * prod(lengths) // m for m in lengths]
    last_is_direct = _is_direct(n, lines[-1], real)
    if last_is_direct and all(map(_is_direct, lengths[:-1], lines)):
        return bind(FFT, value, lengths=lengths, inverse=inverse, real=real)

    def last_axis(value: Value) -> Value:
        if last_is_direct:
            return bind(FFT, value, lengths=(n,), inverse=inverse, real=real)
        if not real:
            return _interleaved(_along_last(_as_complex(value), sign))
        if not inverse:
            return _interleaved(_along_last(Tracer(value), sign)[..., : n // 2 + 1])
        half = _as_complex(value)
        mirrored = half[..., 1 : (n + 1) // 2][..., ::-1].conj()
        return _along_last(concatenate([half, mirrored], -1), sign).real.value

    value = value if inverse else last_axis(value)
    for axis in range(-len(lengths), -1):
        x = _along_last(moveaxis(_as_complex(value), axis, -1), sign)
        value = _interleaved(moveaxis(x, -1, axis))
    return last_axis(value) if inverse else value


def _is_large(op: Op) -> bool:
    if op.primitive is LAPACK:  # a small one was never made
        return True
    sizes = [type_of(x).size for x in (*op.args, *op.outs)]
    least = LEAST_TRANSFORM if op.primitive is FFT else LEAST_CONVOLUTION
    return max(sizes) >= least and min(sizes) > 1 and op.outs[0].dtype.kind == "f"


def _has_transforms(graph: Graph) -> bool:
    return any(op.primitive is FFT or any(map(_has_transforms, op.subgraphs())) for op in graph.ops)


@lru_cache(maxsize=256)
def _with_passes(graph: Graph) -> Graph:
    if not _has_transforms(graph):
        return graph

    def apply(op: Op, operands: list[Value]) -> list[Value]:
        if op.primitive is FFT:
            return [_in_passes(operands[0], **op.params)]
        graphs = {k: _with_passes(v) for k, v in op.params.items() if type(v) is Graph}
        return rebind(op, operands, **graphs)

    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)


@lru_cache(maxsize=256)
def calls_routines(graph: Graph) -> bool:
    """Whether it has a transform or a factorisation, whose C is written by hand."""
    return any(
        op.primitive in (FFT, LAPACK) or any(map(calls_routines, op.subgraphs()))
        for op in graph.ops
    )


def for_cpu(graph: Graph) -> Graph:
    """`graph` with only those composite operations that `CpuBuilder` lowers."""
    return _with_passes(expand(graph, _is_large, in_maps=True))
