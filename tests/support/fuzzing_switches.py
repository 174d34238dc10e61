"""Switches for random solves: each as a user would write it, and in pieces for SciPy.

Here `s` is the distance along the span, so a term pushes the same way whichever way time runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Timed(NamedTuple):
    term: Callable
    times: Callable  # at which it is not smooth


def _pulse(p, s):
    if s < p["on"]:
        return 0.0
    return 0.1 / p["width"] if s <= p["on"] + p["width"] else 0.2


def _around(p):
    return p["on"] + p["width"] * np.array([-1, 0, 1])


TIMED = {
    "none": Timed(lambda p, s: 0.0, lambda p: []),
    "pulse": Timed(_pulse, _around),
    "window": Timed(lambda p, s: 2.0 * ((s - p["on"]) ** 2 < p["width"] ** 2), _around),
    "spike": Timed(lambda p, s: 3 * np.maximum(0, 1 - abs(s - p["on"]) / p["width"]), _around),
    "table": Timed(lambda p, s: np.interp(s, _around(p), [0, 2, -0.3]), _around),
    "held": Timed(
        lambda p, s: p["table"][int(3 * s + p["on"])], lambda p: (np.arange(9) - p["on"]) / 3
    ),
    "periodic": Timed(
        lambda p, s: np.where((s - p["on"]) % 0.7 < p["width"], 1.0, -0.1),
        lambda p: np.add.outer(p["on"] + 0.7 * np.arange(-2, 4), [0, p["width"]]).ravel(),
    ),
    "wave": Timed(
        lambda p, s: 0.5 * np.sign(np.sin(5 * (s - p["on"]))),
        lambda p: p["on"] + np.pi / 5 * np.arange(-3, 4),
    ),
}


def _event(function, direction, then):
    function.direction, function.then = direction, then
    return function


def _with(k, side):
    return lambda sides: np.where(np.arange(len(sides)) == k, side, sides)


class Surfaces:
    """None at all. A side is 1 or -1, or 0 while it slides."""

    def term(self, u, p, s):
        return 0.0

    def levels(self, u, p, s):
        return np.zeros(0)

    def held(self, sides, slope, p):
        return slope

    def first_sides(self, u, p, s):
        return np.sign(self.levels(u, p, s))

    def unless_let_go(self, sides, slope, p):
        return sides

    def exits(self, sides, smooth, p):
        return [
            _event(lambda s, y, k=k: self.levels(y, p, s)[k], -side, _with(k, -side))
            for k, side in enumerate(sides)
        ]


class Valve(Surfaces):
    def levels(self, u, p, s):
        return np.reshape(s + 0.1 * np.sin(np.mean(u)) - 1 - p["threshold"], 1)

    def term(self, u, p, s):
        if self.levels(u, p, s)[0] > 0:
            return p["rate"]
        return -0.3

    def held(self, sides, slope, p):
        return slope + (p["rate"] if sides[0] > 0 else -0.3)


class Cells(Surfaces):
    """Each element has a threshold, which repels it."""

    def levels(self, u, p, s):
        return np.ravel(u) - 2 * s + 2 + p["threshold"]

    def term(self, u, p, s):
        return np.where(u + p["threshold"] >= 2 * s - 2, 0.2, -0.2)

    def held(self, sides, slope, p):
        return slope + 0.2 * sides.reshape(np.shape(slope))


class Friction(Surfaces):
    """The first element sticks at the threshold while the rest of its slope is weak."""

    def levels(self, u, p, s):
        return np.ravel(u)[:1] - p["threshold"]

    def term(self, u, p, s):
        first = np.arange(np.size(u)).reshape(np.shape(u)) == 0
        return -self.strength(p) * np.sign(self.levels(u, p, s)[0]) * (first + 0.2)

    def strength(self, p):
        return 0.3 + 0.5 * p["rate"]

    def pressure(self, slope, p):
        return np.ravel(slope)[0] / (1.2 * self.strength(p))

    def held(self, sides, slope, p):
        first = np.arange(np.size(slope)).reshape(np.shape(slope)) == 0
        return slope - self.strength(p) * (sides[0] or self.pressure(slope, p)) * (first + 0.2)

    def unless_let_go(self, sides, slope, p):
        pressure = self.pressure(slope, p)
        return np.sign([pressure]) if sides[0] == 0 and abs(pressure) > 1 else sides

    def exits(self, sides, smooth, p):
        if sides[0]:  # it may have just left the surface, so that is set a little way back
            level = lambda s, y: self.levels(y, p, s)[0] + 1e-14 * sides[0]  # noqa: E731
            return [_event(level, -sides[0], _with(0, 0))]
        return [
            _event(lambda s, y, k=k: self.pressure(smooth(s, y), p) - k, k, _with(0, k))
            for k in (1, -1)
        ]


SURFACES = {"none": Surfaces(), "valve": Valve(), "cells": Cells(), "friction": Friction()}
