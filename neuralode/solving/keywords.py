"""`refusing_unknown`, for the layers above."""

from neuralode.arguments import refusing_unknown

__all__ = ["refusing_unknown"]
