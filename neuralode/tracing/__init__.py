"""Recording plain NumPy code as a graph. This layer knows nothing of differential equations."""

from neuralode.tracing import numpy_api  # noqa: F401  (fills the tracer's dispatch table)
