from neuralode.adjoints.backsolve import BacksolveAdjoint
from neuralode.adjoints.base import FiniteDiffVJP, TapeVJP, VectorizedVJP
from neuralode.adjoints.discrete import DiscreteAdjoint
from neuralode.adjoints.forward import ForwardSensitivity
from neuralode.adjoints.gauss import GaussAdjoint
from neuralode.adjoints.interpolating import InterpolatingAdjoint
from neuralode.adjoints.quadrature import QuadratureAdjoint
from neuralode.solvers.classical import BS3, DP5, RK4, Euler
from neuralode.solvers.tsit5 import Tsit5
from neuralode.solvers.vern7 import Vern7
from neuralode.solving.events import Event, TimedEvent
from neuralode.solving.failures import SolverError
from neuralode.solving.forcing import Interpolated
from neuralode.solving.problems import EnsembleProblem, ODEProblem
from neuralode.solving.solution import Solution
from neuralode.solving.solve import solve

__all__ = [
    "BS3",
    "DP5",
    "RK4",
    "BacksolveAdjoint",
    "DiscreteAdjoint",
    "EnsembleProblem",
    "Euler",
    "Event",
    "FiniteDiffVJP",
    "ForwardSensitivity",
    "GaussAdjoint",
    "Interpolated",
    "InterpolatingAdjoint",
    "ODEProblem",
    "QuadratureAdjoint",
    "Solution",
    "SolverError",
    "TapeVJP",
    "TimedEvent",
    "Tsit5",
    "VectorizedVJP",
    "Vern7",
    "solve",
]
