"""NumPy's functions for tracers, each lowered to a few primitives. Importing registers them."""

from neuralode.tracing.numpy_api import (  # noqa: F401
    calculus,
    elementary,
    fourier,
    products,
    python_numbers,
    scattering,
    ufuncs,
)
from neuralode.tracing.numpy_api.scipy_objects import interpolants, special  # noqa: F401
