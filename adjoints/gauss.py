"""The continuous adjoint, with the parameters' integral by Gauss quadrature in each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuralode.adjoints.continuous import ContinuousAdjoint, OverInterpolant, Stretch
from neuralode.adjoints.sweep import Sweep
from neuralode.solvers.base import Array
from neuralode.solvers.dense import Piece, weak
from neuralode.solvers.loop import Entry
from neuralode.solvers.storage import row
from neuralode.solvers.system import System
from neuralode.tracing.control import for_loop


@dataclass(frozen=True)
class GaussAdjoint(ContinuousAdjoint, name="gauss"):
    """Only λ is integrated, so this suits many parameters and implicit solvers."""

    def sweep(self, system: System, active: Sequence[bool]) -> Sweep:
        return GaussSweep(system, active)


class GaussSweep(OverInterpolant):
    def commit(self, entry: Entry, piece: Piece, stretch: Stretch) -> None:
        if not self.moving_parameters():
            return
        lam = self.interpolant(stretch)
        nodes, weights = np.polynomial.legendre.leggauss((self.solver.order + 1) // 2)

        def add_node(k: Array, _: None) -> None:
            s = weak(row((nodes + 1) / 2, k))
            t = -(lam.t + s * lam.h)
            u, seed = piece.at(t), weak(row(weights / 2, k) * lam.h) * lam.at_position(s)

            def f(_: Any, system: System, __: None) -> Array:
                return system.field(entry.stop)(u, t)

            self.pull(f, None, seed)

        for_loop(0, len(nodes), add_node)
