"""The continuous adjoint, with the parameters' integral by Gauss quadrature in each step."""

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
from neuralode.autodiff.tape import Tape
from neuralode.solvers.integrate.dense_output import weak
from neuralode.solvers.integrate.entries import Entry
from neuralode.solvers.integrate.system import System
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.primitives.stacks import row
from neuralode.tracing.tracer import Tracer


@dataclass(frozen=True)
class GaussAdjoint(ContinuousAdjoint, name="gauss"):
    """Only λ is integrated, so this suits many parameters and implicit solvers."""

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        return GaussSweep(system, active)


class GaussSweep(OverInterpolant):
    def commit(self, entry: Entry, piece: Interpolant, taken: BackwardStep) -> None:
        if not self.moving_parameters():
            return
        lam = self.interpolant(taken)
        nodes, weights = np.polynomial.legendre.leggauss((self.backward_solver.order + 1) // 2)

        def add_node(k: Tracer, _: None) -> None:
            s = weak(row((nodes + 1) / 2, k))
            t = -(lam.t + s * lam.h)
            u, seed = piece.at(t), weak(row(weights / 2, k) * lam.h) * lam.at_position(s)

            def f(_: Tape, system: System, __: None) -> Tracer:
                return system.field(entry.stretch)(u, t)

            self.pull(f, None, seed)

        for_loop(0, len(nodes), add_node)
