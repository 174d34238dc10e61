"""NumPy's functions for tracers, each lowered to a few primitives. Importing registers them."""

from neuralode.tracing.numpy_api import calculus, products, ufuncs  # noqa: F401
