"""The factorisations and functions of dense matrices in `np.linalg` and `scipy.linalg`.

`routines.py` computes them, by LAPACK or by the loops of `generated.py`. The other files give them
their derivatives and their public signatures. Importing registers those.
"""

from neuralode.linalg.matrices import exponential, orthogonal, symmetric, systems  # noqa: F401
