"""The method of MATLAB's ode23s, with its stages rescaled to the form of `RosenbrockTableau`.

L. F. Shampine and M. W. Reichelt, SIAM Journal on Scientific Computing 18(1), 1-22, 1997.
"""

from math import sqrt

from neuralode.solvers.methods.rosenbrock import Rosenbrock, RosenbrockTableau

_D, _E32 = 1 / (2 + sqrt(2)), 6 + sqrt(2)


class Rosenbrock23(Rosenbrock):
    """Order 2 and L-stable, with cheap steps: for stiff problems at loose tolerances."""

    tableau = RosenbrockTableau(
        order=2,
        error_order=2,
        gamma=_D,
        c=[0.5, 1.0],
        d=[_D, 0.0, -_D],
        a=[[0.5 / _D], [1 / _D, 1 / _D]],
        coupling=[[-1 / _D], [-2 / _D, -_E32 / _D]],
        b=[1 / _D, 1 / _D, 0.0],
        e=[1 / (6 * _D), (_E32 - 2) / (6 * _D), 1 / (6 * _D)],
        dense=[[0.0, -1 / (_D * (1 - 2 * _D)), 0.0]],
    )
