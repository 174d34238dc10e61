"""NumPy's functions for tracers, each lowered to a few primitives. Importing registers them."""

from neuralode.tracing.numpy_api import indexing, products, reductions, shapes, ufuncs  # noqa: F401
