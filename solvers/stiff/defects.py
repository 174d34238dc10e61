"""The *defect* of a stiff solution: by how much its interpolant misses M u' = f.

At a state that is right to the tolerance, `f` is not the velocity: a fast mode multiplies the error
by its rate. The interpolant's slope has no such fault, so whatever needs the velocity at the end of
a step or at a save adds the defect to `f`.
"""

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import finite_part
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.events import Arrival
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.norms import rms, scattered
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer

EXPLAINED = 3.0  # tolerances in a step: a smaller defect may be the interpolant's own fault
MOST_ERROR = 3.0  # of a state on the interpolant, in tolerances
VERY_STIFF = 1e5


def defect_at(system: System, stretch: Stretch, piece: DenseOutput, u: Tracer, t: Tracer) -> Tracer:
    """That at the point `u` of a piece, or zero if `f` is as good. It has no derivative."""
    system, (stretch, piece, u, t) = system.frozen(), stop_gradient((stretch, piece, u, t))
    slope, velocity = system.field(stretch)(u, t), piece.velocity(t)
    allowed = system.inputs.tolerance.allowed(abs(u))
    if (mass := system.mass) is None:
        defect = velocity - slope
    else:
        flat = mass.times(velocity.reshape(-1)) - slope.reshape(-1)
        defect = (flat - mass.algebraic(flat)).reshape(u.shape)
        allowed = mass.magnitudes.times(allowed.reshape(-1)).reshape(u.shape)
    matters = tnp.any(weak(piece.h) * abs(defect) > EXPLAINED * allowed)
    return tnp.where(matters, finite_part(defect), 0.0)


def stiffness(system: System, u: Tracer, t: Tracer) -> Tracer:
    """A rough rate of the fastest mode at a point, times the span."""
    system, (u, t) = system.frozen(), stop_gradient((u, t))
    f, mass, allowed = system.field_near(t, 1), system.mass, system.inputs.tolerance.allowed(abs(u))
    scale = allowed.reshape(-1) if mass is None else mass.magnitudes.times(allowed.reshape(-1))
    direction = scattered(u, 0)
    for _ in range(2):  # turns of the power method
        response = f.jvp(u, t, allowed * direction).reshape(-1)
        response = response if mass is None else response - mass.algebraic(response)
        rate = rms(direction := finite_part(response / scale).reshape(u.shape))
        direction = finite_part(direction / rate)
    return rate * (system.inputs.t1 - system.inputs.t0)


def setbacks(system: System, arrival: Arrival, t: Tracer) -> list[Tracer]:
    """Bounds on the moves by which fast modes and algebraic equations undo the state's error."""
    (stretch, u, defect), allowed = arrival, system.inputs.tolerance.allowed(abs(arrival.u))
    assert defect is not None
    size = rms(tnp.where(defect == 0, 0.0, defect / allowed))
    # After short steps the defect is small, and the error need not be.
    is_stiff = stiffness(system.during(stretch), u, t) > VERY_STIFF
    anywhere = tnp.where(is_stiff, allowed, 8 * float(np.finfo(u.dtype).eps) * abs(u))
    moves = [defect * (MOST_ERROR / tnp.where(size > 0, size, 1.0)), anywhere * scattered(u, 0)]
    if system.constrained:
        moves.append(system.dae(system.field(stretch)).correction(u, t))
    return moves
