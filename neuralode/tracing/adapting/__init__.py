"""Code written for SciPy, made traceable without changing it or any module that it uses."""

from neuralode.tracing.adapting.functions import adapt

__all__ = ["adapt"]
