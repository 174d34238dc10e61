"""The *defect* of a stiff solution: by how much its interpolant misses M u' = f.

At a state that is right to the tolerance, `f` is not the velocity: a fast mode multiplies the error
by its rate. The interpolant's slope has no such fault, so whatever needs the velocity at the end of
a step or at a save adds the defect to `f`.
"""

from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import finite_part
from neuralode.solvers.integrate.dense_output import DenseOutput, weak
from neuralode.solvers.integrate.events import Arrival
from neuralode.solvers.integrate.system import Stretch, System
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import rms, scattered
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.tracer import Tracer

EXPLAINED = 3.0  # tolerances in a step: a smaller defect may be the interpolant's own fault
LARGE = 30.0  # tolerances, of a velocity
FAST = 3.0  # rate times step: from there a mode spoils f more than the interpolant
MOST_ERROR = 3.0  # of a state on the interpolant, in tolerances
VERY_STIFF = 1e5


class Defect(NamedTuple):
    value: Tracer  # zero if `f` is as good as the interpolant
    is_large: Tracer  # beside the velocity


def defect_at(system: System, stretch: Stretch, piece: DenseOutput, u: Tracer, t: Tracer) -> Defect:
    """That at the point `u` of a piece. It has no derivative."""
    system, (stretch, piece, u, t) = system.frozen(), stop_gradient((stretch, piece, u, t))
    f, velocity, inputs = system.field(stretch), piece.velocity(t), system.inputs
    slope, allowed = f(u, t), _allowed_in_equations(system, u)
    if (mass := system.mass) is None:
        defect = velocity - slope
    else:
        flat = mass.times(velocity.reshape(-1)) - slope.reshape(-1)
        defect = (flat - mass.algebraic(flat)).reshape(u.shape)
    least = inputs.tolerance.rtol * abs(slope) + allowed / weak(inputs.t1 - inputs.t0)
    is_large = tnp.any(abs(defect) > LARGE * least)
    matters = tnp.any(weak(piece.h) * abs(defect) > EXPLAINED * allowed)

    def is_in_fast_modes() -> Tracer:
        direction = finite_part(defect / allowed)
        return weak(piece.h) * rms(_response(system, f, u, t, direction)) > FAST * rms(direction)

    # In a step far shorter than the tolerance asks, a large defect may pass for the interpolant's.
    matters = cond(is_large & ~matters, is_in_fast_modes, lambda: matters)
    return Defect(tnp.where(matters, finite_part(defect), 0.0), is_large)


@np.errstate(all="ignore")  # it also runs outside the loop, where f may have no mode at all
def stiffness(system: System, u: Tracer, t: Tracer) -> Tracer:
    """A rough rate of the fastest mode at a point, times the span."""
    system, (u, t) = system.frozen(), stop_gradient((u, t))
    f, direction = system.field_near(t, 1), scattered(u, 0)
    for _ in range(2):  # turns of the power method
        rate = rms(direction := _response(system, f, u, t, direction))
        direction = finite_part(direction / rate)
    return rate * (system.inputs.t1 - system.inputs.t0)


def _allowed_in_equations(system: System, u: Tracer) -> Tracer:
    allowed, mass = system.inputs.tolerance.allowed(abs(u)), system.mass
    return allowed if mass is None else mass.magnitudes.times(allowed.reshape(-1)).reshape(u.shape)


def _response(system: System, f: VectorField, u: Tracer, t: Tracer, direction: Tracer) -> Tracer:
    """That of the differential equations to a move of the state, both in tolerances."""
    response = f.jvp(u, t, system.inputs.tolerance.allowed(abs(u)) * direction).reshape(-1)
    if system.mass is not None:
        response = response - system.mass.algebraic(response)
    return finite_part(response.reshape(u.shape) / _allowed_in_equations(system, u))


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
