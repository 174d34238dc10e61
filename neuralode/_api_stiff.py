from neuralode.solvers.rodas5p import Rodas5P
from neuralode.solvers.rosenbrock23 import Rosenbrock23

__all__ = ["Rodas5P", "Rosenbrock23"]
