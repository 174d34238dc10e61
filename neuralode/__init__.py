"""Neural ODEs and differentiable physics from plain NumPy, compiled to C and CUDA."""

import os as _os

# A checkout without symbolic links has solvers/ and adjoints/ only beside this folder.
if not _os.path.isdir(_os.path.join(__path__[0], "solvers")):
    __path__.append(_os.path.dirname(__path__[0]))

from neuralode import compat, pde, plotting
from neuralode import linalg as _linalg  # noqa: F401  (lets np.linalg be traced)
from neuralode.adjoints.backsolve import BacksolveAdjoint
from neuralode.adjoints.base import FiniteDiffVJP, TapeVJP, VectorizedVJP
from neuralode.adjoints.discrete import DiscreteAdjoint
from neuralode.adjoints.forward import ForwardSensitivity
from neuralode.adjoints.gauss import GaussAdjoint
from neuralode.adjoints.interpolating import InterpolatingAdjoint
from neuralode.adjoints.quadrature import QuadratureAdjoint
from neuralode.autodiff.checking import check_gradient
from neuralode.autodiff.custom_rules import custom_vjp
from neuralode.autodiff.jacobians import hessian, jacobian
from neuralode.autodiff.parameters import cpu, flatten, gpu
from neuralode.autodiff.transforms import grad, jvp, stop_gradient, value_and_grad, vjp
from neuralode.compiler.jit import jit
from neuralode.control.branches import cond
from neuralode.control.loops import scan, while_loop
from neuralode.control.maps import tree_map, vmap
from neuralode.debugging import find_nan
from neuralode.errors import CompileError, EagerWarning, TraceError
from neuralode.inference.comparing import compare_fits, rank_candidates
from neuralode.inference.experiments import Experiment, misfit
from neuralode.inference.formulas import polynomials, sparse_regression
from neuralode.inference.least_squares import LeastSquaresResult, least_squares
from neuralode.inference.profiles import profile_likelihood
from neuralode.inference.replicates import bootstrap, restarts
from neuralode.inference.sampling import sample_posterior
from neuralode.inference.shooting import multiple_shoot
from neuralode.inference.uncertainty import IdentifiabilityWarning
from neuralode.nn.activations import gelu, rbf, relu, sigmoid, silu, softplus
from neuralode.nn.convolutions import Conv1d, Conv2d
from neuralode.nn.layers import MLP, Chain, Dense, Layer, MonotoneMLP
from neuralode.nn.neural_ode import NeuralODE
from neuralode.nn.normalisation import LayerNorm
from neuralode.nn.recurrent import GRU
from neuralode.problems.definitions import (
    DDEProblem,
    EnsembleProblem,
    Event,
    ODEProblem,
    SDEProblem,
    TimedEvent,
)
from neuralode.problems.failures import SolverError
from neuralode.problems.forcing import Interpolated
from neuralode.problems.roots.root import root
from neuralode.problems.roots.steady_state import steady_state
from neuralode.problems.solution import Solution
from neuralode.problems.solve import solve
from neuralode.solvers.methods.auto import Auto
from neuralode.solvers.methods.bdf import BDF
from neuralode.solvers.methods.classical import BS3, DP5, RK4, Euler
from neuralode.solvers.methods.rodas5p import Rodas5P
from neuralode.solvers.methods.rosenbrock23 import Rosenbrock23
from neuralode.solvers.methods.stochastic import EulerMaruyama, Milstein, StochasticHeun
from neuralode.solvers.methods.tsit5 import Tsit5
from neuralode.solvers.methods.vern7 import Vern7
from neuralode.storage import load, save
from neuralode.tables.reading import Table, read_table
from neuralode.training.constraints import Between, Frozen, Positive
from neuralode.training.first_order import Adam, AdamW, CosineDecay, Descent, ExponentialDecay
from neuralode.training.quasi_newton import BFGS, LBFGS
from neuralode.training.results import FitResult, TrainState
from neuralode.training.scipy_methods import SciPy
from neuralode.training.train import sciml_train

__version__ = "0.1.0"
__all__ = [
    "BDF",
    "BFGS",
    "BS3",
    "DP5",
    "GRU",
    "LBFGS",
    "MLP",
    "RK4",
    "Adam",
    "AdamW",
    "Auto",
    "BacksolveAdjoint",
    "Between",
    "Chain",
    "CompileError",
    "Conv1d",
    "Conv2d",
    "CosineDecay",
    "DDEProblem",
    "Dense",
    "Descent",
    "DiscreteAdjoint",
    "EagerWarning",
    "EnsembleProblem",
    "Euler",
    "EulerMaruyama",
    "Event",
    "Experiment",
    "ExponentialDecay",
    "FiniteDiffVJP",
    "FitResult",
    "ForwardSensitivity",
    "Frozen",
    "GaussAdjoint",
    "IdentifiabilityWarning",
    "Interpolated",
    "InterpolatingAdjoint",
    "Layer",
    "LayerNorm",
    "LeastSquaresResult",
    "Milstein",
    "MonotoneMLP",
    "NeuralODE",
    "ODEProblem",
    "Positive",
    "QuadratureAdjoint",
    "Rodas5P",
    "Rosenbrock23",
    "SDEProblem",
    "SciPy",
    "Solution",
    "SolverError",
    "StochasticHeun",
    "Table",
    "TapeVJP",
    "TimedEvent",
    "TraceError",
    "TrainState",
    "Tsit5",
    "VectorizedVJP",
    "Vern7",
    "bootstrap",
    "check_gradient",
    "compare_fits",
    "compat",
    "cond",
    "cpu",
    "custom_vjp",
    "find_nan",
    "flatten",
    "gelu",
    "gpu",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "least_squares",
    "load",
    "misfit",
    "multiple_shoot",
    "pde",
    "plotting",
    "polynomials",
    "profile_likelihood",
    "rank_candidates",
    "rbf",
    "read_table",
    "relu",
    "restarts",
    "root",
    "sample_posterior",
    "save",
    "scan",
    "sciml_train",
    "sigmoid",
    "silu",
    "softplus",
    "solve",
    "sparse_regression",
    "steady_state",
    "stop_gradient",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
