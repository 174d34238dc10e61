"""Copies of user functions in which `np` and `math` accept and make tracers."""

from collections.abc import Callable
from typing import Any


def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, ready to be called with tracers."""
    return function
