"""Explicit Runge-Kutta methods: the tableau, and the stepper that runs any of them."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from neuralode.solvers.interface import FSALSolver, Step, VectorField
from neuralode.tracing.tracer import Tracer

Row = Sequence[float]


class ButcherTableau:
    """The coefficients of a method whose last stage is the next step's first.

        k[0] = f(u, t)
        k[i] = f(u + h Σ a[i-1][j] k[j], t + c[i-1] h)
        u1   = u + h Σ b[j] k[j],   and one more stage, f(u1, t + h)
        err  = h Σ e[j] k[j]
        u(s) = u + h Σ k[j] (dense[j][0] s + dense[j][1] s² + ...)

    `extra_a` and `extra_c` add stages that only `dense` uses. Without `dense`, the interpolant is
    Hermite's cubic, plus h s²(1 - s)² Σ bubble[j] k[j] if a `bubble` is given.
    """

    def __init__(
        self,
        *,
        order: int,
        c: Row,
        a: Sequence[Row],
        b: Row,
        e: Row | None = None,
        error_order: int | None = None,
        dense: Sequence[Row] | None = None,
        bubble: Row | None = None,
        extra_c: Row = (),
        extra_a: Sequence[Row] = (),
    ) -> None:
        self.order, self.error_order, self.e = order, error_order, e
        self.stages = len(b) + 1
        self.c, self.a, self.b = [0.0, *c, 1.0, *extra_c], [(), *a, b, *extra_a], b
        self.dense = _hermite(b, bubble) if dense is None else np.array(dense, float)
        self._check()

    def stability(self) -> float:
        """How far the stability region reaches along the negative real axis."""
        z = -np.arange(1, 2000) / 100
        values: list[np.ndarray] = []
        for weights in self.a[: self.stages]:
            values.append(1 + z * sum(w * value for w, value in zip(weights, values)))
        return float(-z[np.argmax(abs(values[-1]) > 1 + 1e-12) - 1])

    def _check(self) -> None:
        if [len(row) for row in self.a] != list(range(len(self.c))):
            raise ValueError("Each stage of a tableau needs a weight for each stage before it.")
        if (self.e is None) != (self.error_order is None):
            raise ValueError("A tableau needs both `e` and `error_order`, or neither.")
        b, powers = np.pad(self.b, (0, len(self.c) - len(self.b))), np.arange(self.order)
        conditions: dict[str, tuple[ArrayLike, ArrayLike]] = {
            "each row of a sums to its c": ([sum(row) for row in self.a], self.c),
            "b integrates polynomials": (b @ np.power.outer(self.c, powers), 1 / (powers + 1)),
            "e sums to zero": (sum(self.e or [0.0]), 0),
            "the interpolant ends at u1": (self.dense.sum(axis=1), b),
        }
        for name, (found, expected) in conditions.items():
            if not np.allclose(found, expected, rtol=0, atol=1e-11):
                raise ValueError(f"The tableau fails the condition that {name}.")


def _hermite(b: Row, bubble: Row | None) -> np.ndarray:
    first, *_, last = np.eye(len(b) + 1)
    weights = np.append(b, 0)
    cubic = np.stack([first, 3 * weights - 2 * first - last, first + last - 2 * weights], axis=1)
    if bubble is None:
        return cubic
    return np.pad(cubic, ((0, 0), (0, 1))) + np.outer(bubble, [0, 1, -2, 1])


def combine(weights: Row, stages: Sequence[Tracer]) -> Tracer:
    """Σ weights[j] stages[j], without the terms whose weight is zero."""
    return reduce(add, [k if w == 1 else float(w) * k for w, k in zip(weights, stages) if w])


class ExplicitRungeKutta(FSALSolver):
    """A subclass sets `tableau`, and nothing else."""

    tableau: ButcherTableau
    gives_change = True

    def __init_subclass__(cls) -> None:
        tableau = cls.tableau
        cls.order, cls.error_order = tableau.order, tableau.error_order
        cls.stability = tableau.stability()
        cls.degree = tableau.dense.shape[1]
        cls.evaluations, cls.kept = tableau.stages - 1, tableau.stages - 2
        cls.staged = cls.evaluations
        cls.dense_evaluations = len(tableau.c) - tableau.stages

    def _point(self, u: Tracer, k: list[Tracer], t: Tracer, h: Tracer) -> tuple[Tracer, Tracer]:
        """Where the stage after `k` is evaluated."""
        return u + h * combine(self.tableau.a[len(k)], k), t + self.tableau.c[len(k)] * h

    def step(self, f: VectorField, u: Tracer, state: Tracer, t: Tracer, h: Tracer) -> Step[Tracer]:
        k = [state]
        for _ in range(self.kept):
            k.append(f.keep(f.stage(*self._point(u, k, t, h))))
        change = h * combine(self.tableau.b, k)
        u1 = u + change
        k.append(f.stage(u1, t + self.tableau.c[len(k)] * h))
        error = None if self.tableau.e is None else h * combine(self.tableau.e, k)
        return Step(u1, k[-1], error, k, change)

    def dense(
        self, f: VectorField, u: Tracer, step: Step[Tracer], t: Tracer, h: Tracer
    ) -> list[Tracer]:
        k = list(step.stages)
        for _ in range(self.dense_evaluations):
            k.append(f(*self._point(u, k, t, h)))
        # The weights of s² and beyond are large and sum to zero, so differences round far less.
        changes = [stage - k[0] for stage in k[1:]]
        linear, *higher = self.tableau.dense.T.tolist()
        return [h * combine(linear, k), *[h * combine(w[1:], changes) for w in higher]]
