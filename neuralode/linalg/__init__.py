"""Linear systems behind one interface, dense, banded or sparse, and Newton's iteration."""

from neuralode.linalg import numpy_api  # noqa: F401  (adds np.linalg to the dispatch table)
