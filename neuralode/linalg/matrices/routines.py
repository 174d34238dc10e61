"""Each dense routine in its two forms, LAPACK's and the generated one, and the choice between them.

On the GPU, cuSOLVER takes LAPACK's place. None has a derivative. Apply them inside a `Rule`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from neuralode.compiler.cpu.lapack import on_one_thread
from neuralode.compiler.runtime.running import run
from neuralode.linalg import dense_lu, lapack
from neuralode.linalg.matrices import generated
from neuralode.tracing.devices import any_on_device
from neuralode.tracing.ir import Graph, Type, Value, type_of
from neuralode.tracing.numpy_api.indexing import gather_rows
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import LAPACK, DenseRoutine
from neuralode.tracing.primitives.control import call
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, current, interpret, stage_closed


class _TwoForms(DenseRoutine):
    least_size: ClassVar[int] = 9**2  # of a matrix for which a call of LAPACK pays

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        raise NotImplementedError

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def graph(self, *types: Type) -> Graph:
        return _graph(self, *types)

    def evaluate(self, *args: Value) -> list[Value]:
        if any_on_device(args):
            return run(_alone(self, *map(type_of, args)), args)
        with on_one_thread():
            return list(self.on_host(*map(np.asarray, args)))

    def __call__(self, *args: Tracer) -> list[Tracer]:
        values = [x.value for x in args]
        if not current().staging or args[0].size >= self.least_size:
            return list(map(Tracer, bind(LAPACK, *values, routine=self)))
        graph = self.graph(*map(type_of, values))
        is_tiny = len(args[0]) <= dense_lu.MAX_UNROLLED
        return list(map(Tracer, interpret(graph, values) if is_tiny else call(graph, *values)))


@lru_cache(maxsize=256)
def _graph(routine: _TwoForms, *types: Type) -> Graph:
    return stage_closed(lambda *xs: [x.value for x in routine.staged(*map(Tracer, xs))], types)


@lru_cache(maxsize=256)
def _alone(routine: _TwoForms, *types: Type) -> Graph:
    """The whole operation, whose form the compiler chooses."""
    return stage_closed(lambda *xs: bind(LAPACK, *xs, routine=routine), types)


def _failed(like: np.ndarray, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [np.full(shape, np.nan, like.dtype) for shape in shapes]


@dataclass(frozen=True)
class Getrf(_TwoForms):
    """A square matrix → its `dense_lu.Factors`."""

    name = "getrf"

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return dense_lu.factor(*args)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return lapack.factor_dense(*args)


@dataclass(frozen=True)
class Trsm(_TwoForms):
    """A matrix of which one triangle is read, and columns b → the x with triangle @ x = b."""

    name = "trsm"
    lower: bool
    unit: bool = False  # whether the diagonal is taken for ones

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return [dense_lu._substitute(args[0], args[1], self.lower, self.unit)]

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        from scipy.linalg import get_blas_funcs

        return [get_blas_funcs("trsm", args)(1, *args, lower=self.lower, diag=self.unit)]


def substitute(packed: Tracer, order: Tracer, b: Tracer, transposed: bool) -> Tracer:
    """The columns x with `a @ x = b` or `a.T @ x = b`, from the factors of `Getrf`."""
    if not transposed:
        (y,) = Trsm(lower=True, unit=True)(packed, gather_rows(b, order))
        return Trsm(lower=False)(packed, y)[0]
    (y,) = Trsm(lower=True)(packed.T, b)
    (y,) = Trsm(lower=False, unit=True)(packed.T, y)
    return Tracer(arrays.scatter_add(y.value, order.value, len(b)))


@dataclass(frozen=True)
class Potrf(_TwoForms):
    """A symmetric matrix → its lower Cholesky factor, with NaN on the diagonal if there is none."""

    name = "potrf"

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return generated.cholesky(*args)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        factor, info = lapack._routine("potrf", args[0])(*args, lower=True)
        return _failed(factor, factor.shape) if info else [factor]


@dataclass(frozen=True)
class Geqrf(_TwoForms):
    """A matrix that is not wide → that many `columns` of Q, and the square R."""

    name, least_size = "geqrf", 17**2
    columns: int

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return generated.householder(args[0], self.columns)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        from scipy.linalg import qr

        n = args[0].shape[1]
        q, r = qr(args[0], mode="full" if self.columns > n else "economic", check_finite=False)
        return q, r[:n]


@dataclass(frozen=True)
class Syevd(_TwoForms):
    """A symmetric matrix → its ascending eigenvalues, and eigenvectors of any signs; or NaN."""

    name = "syevd"

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return generated.jacobi(*args)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        (a,) = args
        if np.isfinite(a).all():
            *results, info = lapack._routine("syevd", a)(a, lower=True)
            if not info:
                return results
        return _failed(a, a.shape[:1], a.shape)


@dataclass(frozen=True)
class Gesdd(_TwoForms):
    """A matrix that is not wide → U, the descending singular values and Vᵀ; or NaN."""

    name = "gesdd"

    def staged(self, *args: Tracer) -> Sequence[Tracer]:
        return generated.one_sided_jacobi(*args)

    def on_host(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        (a,), n = args, args[0].shape[1]
        if np.isfinite(a).all():
            *results, info = lapack._routine("gesdd", a)(a, full_matrices=False)
            if not info:
                return results
        return _failed(a, a.shape, (n,), (n, n))
