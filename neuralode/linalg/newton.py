"""Newton's iteration, and the derivatives of the root that it finds.

The caller supplies the *correction* J⁻¹ r(x), and with it the residual, the linear solver and how
often the Jacobian is renewed: a correction that keeps one `Factored` gives the chord method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import finite_part
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import current, interpret, stage

Correction = Callable[[Tracer], Tracer]


class NewtonResult(NamedTuple):
    iterations: Tracer
    x: Tracer
    moving: Tracer  # whether the last correction was still larger than is allowed

    def converged(self, correction: Correction) -> Tracer:
        """Whether `x` is a root, and not where the Jacobian is singular. It costs a correction."""
        return ~self.moving & tnp.all(abs(correction(self.x)) < np.inf)


def newton(
    correction: Correction, x: Tracer, allowed: Callable[[Tracer], Operand], max_iterations: int
) -> NewtonResult:
    """Correct `x` until no element changes by more than `allowed(abs(x))`.

    An element whose correction is not finite stays where it is. The result has no derivatives:
    `with_root_derivatives` supplies them.
    """

    def iterate(last: NewtonResult) -> NewtonResult:
        change = finite_part(correction(last.x))
        return NewtonResult(
            last.iterations + 1, last.x - change, tnp.any(abs(change) > allowed(abs(last.x)))
        )

    def solve() -> NewtonResult:
        start = NewtonResult(counter(), x, lift(True))
        return while_loop(lambda s: s.moving & (s.iterations < max_iterations), iterate, start)

    if not current().staging:
        return stop_gradient(solve())
    # A tape cannot follow a loop that is being staged, so all that enters it is held constant.
    graph, captured = stage(lambda: [part.value for part in solve()], [])
    results = interpret(graph, [stop_gradient(Tracer(value)).value for value in captured])
    return NewtonResult(*map(Tracer, results))


def with_root_derivatives(correction: Correction, root: Tracer) -> Tracer:
    """`root`, with its derivatives by the implicit function theorem, given an exact Jacobian."""
    for _ in range(2):  # the second turn is for Hessians
        change = finite_part(correction(root))
        root = root - (change - stop_gradient(change))
    return root
