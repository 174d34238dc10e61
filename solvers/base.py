"""What a one-step method owes the loop, and the function that it steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuralode.autodiff.tape import Tape

Array = Any  # a tracer, for which NumPy's annotations would promise an ndarray


class Field:
    """The right-hand side as a solver sees it: `f(u, t)`, on a real array and a float64 time.

    It is not `timed` if it is known to ignore `t`.
    """

    def __init__(
        self,
        function: Callable[[Array, Array], Array],
        timed: bool = True,
        keep: Callable[[Array], Array] = lambda x: x,
    ) -> None:
        self._function, self.timed = function, timed
        # `keep(x)` marks an array of the state's shape that derivatives should not recompute.
        self.keep = keep

    def __call__(self, u: Array, t: Array) -> Array:
        return self._function(u, t)

    def jvp(self, u: Array, t: Array, du: Any, dt: Any = None) -> Array:
        """The derivative of `f(u, t)` in the direction `(du, dt)`. Either may be `None`."""
        with Tape(reverse=False) as tape:
            inputs = [x if d is None else tape.watch(x) for x, d in ((u, du), (t, dt))]
            slope = self(*inputs)
        return tape.push(inputs, [du, dt], slope)


class Step(NamedTuple):
    """The result of one attempt."""

    u: Array
    slope: Array  # f(u, t + h), with which the next step starts
    error: Array | None  # the local error estimate, of the state's shape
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

    def step(self, f: Field, u: Array, slope: Array, t: Array, h: Array) -> Step:
        """Advance by `h` from `u`, where `slope` is `f(u, t)`."""
        raise NotImplementedError

    def dense(self, f: Field, u: Array, step: Step, t: Array, h: Array) -> list[Array]:
        """The coefficients c of the interpolant u + c[0] s + c[1] s² + ... at time t + s h."""
        raise NotImplementedError

    def velocity(self, f: Field, u: Array, t: Array) -> Array:
        """du/dt, which differs from `f` only under a mass matrix."""
        return f(u, t)

    def consistent(self, f: Field, u: Array, t: Array, allowed: Array) -> Any:
        """Whether the start meets the algebraic equations, if `u` may be off by `allowed`."""
        return np.True_

    def anchored(self, f: Field, u: Array, t: Array) -> Array:
        """`u`, with derivatives that keep to the algebraic equations."""
        return u

    def restored(self, f: Field, u: Array, t: Array, tolerance: Any) -> Array:
        """`u` after a jump, with its algebraic part solved for again."""
        return u

    def with_mass_matrix(self, matrix: Any, size: int) -> "Solver":
        """This method for `matrix @ u' = f`, where the flattened state has `size` elements."""
        raise ValueError(f"{self!r} is explicit and cannot use a mass_matrix. Use Rodas5P().")

    def for_problem(
        self, function: Any, theta: Sequence[Array], u: Array, member: bool = False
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
