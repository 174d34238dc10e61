"""NumPy's functions for tracers, each lowered to a few primitives. Importing registers them."""

from neuralode.tracing.numpy_api import calculus, fourier, linalg, products, ufuncs  # noqa: F401
