"""The continuous adjoint, with the parameters' integral by adaptive Gauss-Kronrod quadrature."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuralode.adjoints.continuous import (
    BackwardStep,
    ContinuousAdjoint,
    Interpolant,
    OverInterpolant,
)
from neuralode.adjoints.sweep import Sweep
from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.entries import Entry
from neuralode.solvers.integrate.system import System
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import for_loop, while_loop
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer, lift


def _mirrored(half: list[float], sign: int = 1) -> np.ndarray:
    return np.array([sign * x for x in half[:0:-1]] + half)


# Kronrod's 7 points, which extend Gauss's 3, moved to [0, 1].
NODES = (1 + _mirrored([0, 0.434243749346802558, 0.6**0.5, 0.960491268708020283], -1)) / 2
_HALF = [0.450916538658474142, 0.401397414775962222, 0.268488089868333440, 0.104656226026467265]
KRONROD = _mirrored(_HALF) / 2
GAUSS = _mirrored([8 / 9, 0, 5 / 9, 0]) / 2
NARROWEST = 2.0**-20  # of a step


@dataclass(frozen=True)
class QuadratureAdjoint(ContinuousAdjoint, name="quadrature"):
    """The parameters' integral has error control of its own, after each step of λ."""

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        return _Quadrature(system, active)


class _Quadrature(OverInterpolant):
    def commit(self, entry: Entry, piece: Interpolant, taken: BackwardStep) -> None:
        if not self.moving_parameters():
            return
        lam, zeros = self.interpolant(taken), self.joined(self.parameter_zeros())
        rtol = tnp.maximum(self.inputs.tolerance.rtol, 50 * float(np.finfo(zeros.dtype).eps))
        sinks = [self.sinks[k].read() for k in self.moving_parameters()]
        so_far = tnp.max(abs(stop_gradient(self.joined(sinks))))

        def integrand(s: Tracer) -> Tracer:
            t = -(lam.t + s * lam.h)
            products = self.products(entry, piece.at(t), t, lam.at_position(weak(s)))
            return weak(lam.h) * self.joined(products[2:])

        def try_panel(state: tuple[Tracer, Tracer, Tracer]) -> tuple[Tracer, Tracer, Tracer]:
            (start, width), total = stop_gradient(state[:2]), state[2]
            width = tnp.minimum(width, 1 - start)

            def add_node(k: Tracer, sums: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
                term = weak(width) * integrand(start + width * row(NODES, k))
                fine, error = sums
                return (
                    fine + weak(row(KRONROD, k)) * term,
                    error + weak(row(KRONROD - GAUSS, k)) * stop_gradient(term),
                )

            fine, error = for_loop(0, len(NODES), add_node, (zeros, zeros))
            size = tnp.maximum(so_far, tnp.max(abs(total) + abs(fine)))
            refine = (tnp.max(abs(error)) > rtol * size) & (width > NARROWEST)
            return (
                tnp.where(refine, start, start + width),
                width * tnp.where(refine, 0.5, 2.0),
                tnp.where(refine, total, total + fine),
            )

        whole = (lift(0.0).astype(np.float64), lift(1.0).astype(np.float64), zeros)
        self.add_to_sinks(while_loop(lambda state: state[0] < 1, try_panel, whole)[2])
