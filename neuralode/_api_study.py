from neuralode.inference.comparing import compare_fits, rank_candidates
from neuralode.inference.experiments import Experiment, misfit
from neuralode.inference.formulas import polynomials, sparse_regression
from neuralode.inference.least_squares import LeastSquaresResult, least_squares
from neuralode.inference.replicates import bootstrap, restarts
from neuralode.inference.shooting import multiple_shoot
from neuralode.inference.uncertainty import IdentifiabilityWarning

__all__ = [
    "Experiment",
    "IdentifiabilityWarning",
    "LeastSquaresResult",
    "bootstrap",
    "compare_fits",
    "least_squares",
    "misfit",
    "multiple_shoot",
    "polynomials",
    "rank_candidates",
    "restarts",
    "sparse_regression",
]
