"""Finding a root by Newton's iteration, which is damped or kept within a bracket."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuralode.linalg.interface import Structure
from neuralode.linalg.newton import damped, newton, newton_with_memory
from neuralode.problems.roots.linearising import Linearisation, Residual
from neuralode.solvers.norms import Tolerance, scattered
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer, lift

ROUNDINGS = 16  # of the largest unknown, by which any unknown of a system may be off


class Method(NamedTuple):
    structure: Structure | None  # None: each element is solved alone
    maxiters: int
    may_couple: bool  # whether elements that are solved alone are not known to be independent


class Start(NamedTuple):
    x: Tracer
    tolerance: Tolerance
    bracket: tuple[Tracer, Tracer] | None


class Found(NamedTuple):
    """The last iterate, the factors of its Jacobian, and the ways in which it may be no root."""

    x: Tracer
    is_coupled: Tracer
    is_unbracketed: Tracer
    is_unsolved: Tracer
    factors: Sequence[Tracer]


class _SignChange(NamedTuple):
    """Two points between which the residual changes sign, and the residuals there."""

    below: Tracer  # where it is negative
    above: Tracer
    at_below: Tracer
    at_above: Tracer
    stride: Tracer  # the length of the last step
    bisects: Tracer  # whether the next step that is not Newton's does

    def narrowed(self, x: Tracer, value: Tracer) -> "_SignChange":
        return self._replace(
            below=tnp.where(value <= 0, x, self.below),
            above=tnp.where(value >= 0, x, self.above),
            at_below=tnp.where(value <= 0, value, self.at_below),
            at_above=tnp.where(value >= 0, value, self.at_above),
        )

    @property
    def width(self) -> Tracer:
        return abs(self.above - self.below)

    def holds(self, x: Tracer) -> Tracer:
        return (x > tnp.minimum(self.below, self.above)) & (x < tnp.maximum(self.below, self.above))

    def false_position(self) -> Tracer:
        """Where the secant is zero, measured from the nearer end so as to keep its digits."""
        slope = (self.above - self.below) / (self.at_above - self.at_below)
        nearer = -self.at_below < self.at_above
        return tnp.where(
            nearer, self.below - self.at_below * slope, self.above - self.at_above * slope
        )


def search(residual: Residual, method: Method, start: Start) -> Found:
    """The iteration aims at `rtol` alone, so that a root far below `atol` keeps its digits."""
    structure, (x, tolerance, ends) = method.structure, start
    if ends is not None:
        return _within(residual, method, start, ends)

    def correction(x: Tracer) -> Tracer:
        near = Linearisation(residual, x, structure)
        return damped(near.chord, x, tolerance.allowed, alone=structure is None)

    x = newton(correction, x, lambda size: tolerance.rtol * size, method.maxiters).x
    near, allowed = Linearisation(residual, x, structure), tolerance.allowed(abs(x))
    if structure is not None:
        allowed = allowed + ROUNDINGS * float(np.finfo(x.dtype).eps) * tnp.max(abs(x))
    is_solved = abs(near.chord(x)) <= allowed
    is_solved &= tnp.isfinite(near.value) & (~near.is_steep | (abs(near.value) <= tolerance.atol))
    if near.factored is None:
        return Found(x, _is_coupled(near, method), lift(False), ~is_solved, [])
    return Found(x, lift(False), lift(False), ~tnp.all(is_solved), near.factored.factors)


def _is_coupled(near: Linearisation, method: Method) -> Tracer:
    if not method.may_couple:
        return lift(False)
    direction = scattered(near.x, 0)
    found, expected = near.times(direction), direction * near.entries
    slack = float(np.finfo(near.x.dtype).eps) ** 0.5 * (abs(found) + abs(expected))
    return tnp.any(abs(found - expected) > slack)


def _within(residual: Residual, method: Method, start: Start, ends: tuple[Tracer, Tracer]) -> Found:
    """Newton's steps while they stay inside and shrink; else false position and bisection in turn.

    Bisection alone would take hundreds of steps to a root that is many orders nearer to one end.
    """
    (a, b), (rtol, atol) = ends, start.tolerance
    at_a, at_b = residual(a), residual(b)
    rises = at_a <= at_b
    sides = [tnp.where(rises, *pair) for pair in ((a, b), (b, a), (at_a, at_b), (at_b, at_a))]
    first = _SignChange._make([*sides, tnp.zeros_like(a) + np.inf, tnp.zeros_like(rises)])
    is_bracketed = (first.at_below <= 0) & (first.at_above >= 0) & tnp.isfinite(first.width)
    x = tnp.minimum(tnp.maximum(start.x, tnp.minimum(a, b)), tnp.maximum(a, b))
    x = tnp.where(at_a == 0, a, tnp.where(at_b == 0, b, x))

    def correction(x: Tracer, last: _SignChange) -> tuple[Tracer, _SignChange]:
        near = Linearisation(residual, x, None)
        bracket, change, least = last.narrowed(x, near.value), near.chord(x), rtol * abs(x)
        is_last = (abs(change) <= least) & ~near.is_steep
        is_newtons = is_last | (bracket.holds(x - change) & (abs(change) <= 0.5 * last.stride))
        secant = bracket.false_position()
        is_secant = ~last.bisects & bracket.holds(secant) & (abs(secant - x) > least)
        other = tnp.where(is_secant, secant, 0.5 * (bracket.below + bracket.above))
        is_open = is_bracketed & (bracket.width > float(np.finfo(x.dtype).eps) * atol)
        change = tnp.where(is_open, tnp.where(is_newtons, change, x - other), 0.0)
        bisects = tnp.where(is_newtons, last.bisects, is_secant)
        return change, bracket._replace(stride=abs(change), bisects=bisects)

    found, last = newton_with_memory(correction, x, first, lambda s: rtol * s, method.maxiters)
    x, near = found.x, Linearisation(residual, found.x, None)
    allowed = start.tolerance.allowed(abs(x))
    is_solved = (abs(near.chord(x)) <= allowed) & (~near.is_steep | (last.width <= 4 * allowed))
    is_no_pole = abs(near.value) <= tnp.maximum(abs(at_a), abs(at_b))
    return Found(x, _is_coupled(near, method), ~is_bracketed, ~(is_solved & is_no_pole), [])
