"""Choosing between trees by traced values."""

from collections.abc import Callable

from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.trees import T, map_leaves


def choose(flag: Tracer, chosen: T, other: T) -> T:
    return map_leaves(lambda a, b: tnp.where(flag, a, b), chosen, other)


def switch(index: Tracer, branch: Callable[[int], T], count: int, first: int = 0) -> T:
    """`branch(index)`, for a traced index below `count`."""
    if first == count - 1:
        return branch(first)
    return cond(
        index == first, lambda: branch(first), lambda: switch(index, branch, count, first + 1)
    )
