"""SciPy's two solvers' signatures over ours, and our functions as PyTorch's or JAX's.

Each of those libraries is imported by the first call that needs it.
"""

from neuralode.compat.frameworks import to_jax, to_torch
from neuralode.compat.ivp import solve_ivp
from neuralode.compat.odepack import odeint

__all__ = ["odeint", "solve_ivp", "to_jax", "to_torch"]
