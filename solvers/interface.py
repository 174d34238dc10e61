"""What a one-step method owes the loop, and the function that it steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.tape import Tape
from neuralode.tracing.tracer import Tracer


class VectorField:
    """The right-hand side as a solver sees it: `f(u, t)`, on a real array and a float64 time.

    It is not `timed` if it is known to ignore `t`.
    """

    def __init__(
        self,
        function: Callable[[Tracer, Tracer], Tracer],
        timed: bool = True,
        keep: Callable[[Tracer], Tracer] = lambda x: x,
    ) -> None:
        self._function, self.timed = function, timed
        # `keep(x)` marks an array of the state's shape that derivatives should not recompute.
        self.keep = keep

    def __call__(self, u: Tracer, t: Tracer) -> Tracer:
        return self._function(u, t)

    def jvp(self, u: Tracer, t: Tracer, du: Any, dt: Any = None) -> Tracer:
        """The derivative of `f(u, t)` in the direction `(du, dt)`. Either may be `None`."""
        with Tape(reverse=False) as tape:
            inputs = [x if d is None else tape.watch(x) for x, d in ((u, du), (t, dt))]
            slope = self(*inputs)
        return tape.push(inputs, [du, dt], slope)


class Step(NamedTuple):
    """The result of one attempt."""

    u: Tracer
    slope: Tracer  # f(u, t + h), with which the next step starts
    error: Tracer | None  # the local error estimate, of the state's shape
    stages: Any  # whatever `dense` needs


class Solver:
    """A one-step method. Its methods are pure, and written in NumPy over tracers.

    The loop supplies step control, saving and events, and adjoints differentiate `step` and
    `dense` mechanically, so these may use calls, maps and rules but no bare loop or branch.
    Time only increases. `t` is float64; `h` is a weak float64, which takes the precision of the
    array that it multiplies. The repr identifies the method in compiled programs.
    """

    order: int
    error_order: int | None  # the estimate shrinks as h ** (error_order + 1); None: fixed steps
    degree: int  # how many coefficients `dense` returns
    evaluations: int  # of f in a step
    dense_evaluations = 0
    kept: int  # how often `step` calls `f.keep`
    implicit = False
    stability = float("inf")  # the largest h |λ| at which a decaying mode is not amplified
    has_mass_matrix = False
    eager = False  # whether its steps call a library, and so cannot be compiled

    def step(self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, h: Tracer) -> Step:
        """Advance by `h` from `u`, where `slope` is `f(u, t)`."""
        raise NotImplementedError

    def dense(self, f: VectorField, u: Tracer, step: Step, t: Tracer, h: Tracer) -> list[Tracer]:
        """The coefficients c of the interpolant u + c[0] s + c[1] s² + ... at time t + s h."""
        raise NotImplementedError

    def velocity(self, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        """du/dt, which differs from `f` only under a mass matrix."""
        return f(u, t)

    def consistent(self, f: VectorField, u: Tracer, t: Tracer, allowed: Tracer) -> Any:
        """Whether the start meets the algebraic equations, if `u` may be off by `allowed`."""
        return np.True_

    def anchored(self, f: VectorField, u: Tracer, t: Tracer) -> Tracer:
        """`u`, with derivatives that keep to the algebraic equations."""
        return u

    def restored(self, f: VectorField, u: Tracer, t: Tracer, tolerance: Any) -> Tracer:
        """`u` after a jump, with its algebraic part solved for again."""
        return u

    def with_mass_matrix(self, matrix: Any, size: int) -> "Solver":
        """This method for `matrix @ u' = f`, where the flattened state has `size` elements."""
        raise ValueError(f"{self!r} is explicit and cannot use a mass_matrix. Use Rodas5P().")

    def for_problem(
        self, function: Any, theta: Sequence[Tracer], u: Tracer, member: bool = False
    ) -> "Solver":
        """This method, fitted to one right-hand side, which may be that of an ensemble."""
        return self

    def transposed(self) -> "Solver":
        """This method for the adjoint equation, whose Jacobian is the transpose."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)
