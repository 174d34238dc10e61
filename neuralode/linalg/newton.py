"""Newton's iteration, and the derivatives of the root that it finds.

The caller supplies the *correction* J⁻¹ r(x), and with it the residual, the linear solver and how
often the Jacobian is renewed: a correction that keeps one `Factored` gives the chord method.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.factored import finite_part
from neuralode.tracing import tnp
from neuralode.tracing.ir import Value
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.primitives.control import while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Operand, Tracer, lift
from neuralode.tracing.traces import current, interpret, stage

Correction = Callable[[Tracer], Tracer]
Allowed = Callable[[Tracer], Operand]  # the error in elements of these sizes
Memory = TypeVar("Memory")

MOST_HALVINGS = 40
LEAST_GAIN = 0.01  # that a whole step must make, unless it is within the tolerance


class NewtonResult(NamedTuple):
    iterations: Tracer
    x: Tracer
    moving: Tracer  # whether the last correction was still larger than is allowed

    def converged(self, correction: Correction) -> Tracer:
        """Whether `x` is a root, and not where the Jacobian is singular. It costs a correction."""
        return ~self.moving & tnp.all(abs(correction(self.x)) < np.inf)


def newton(correction: Correction, x: Tracer, allowed: Allowed, most: Operand) -> NewtonResult:
    """Correct `x` until no element changes by more than `allowed(abs(x))`, at `most` so often.

    An element whose correction is not finite stays where it is. The result has no derivatives:
    `with_root_derivatives` supplies them.
    """
    return newton_with_memory(lambda x, _: (correction(x), None), x, None, allowed, most)[0]


def newton_with_memory(
    correction: Callable[[Tracer, Memory], tuple[Tracer, Memory]],
    x: Tracer,
    memory: Memory,
    allowed: Allowed,
    most: Operand,
) -> tuple[NewtonResult, Memory]:
    """`newton`, for a correction that keeps something from turn to turn, such as a bracket."""

    def iterate(state: tuple[NewtonResult, Memory]) -> tuple[NewtonResult, Memory]:
        last = state[0]
        change, kept = correction(last.x, state[1])
        change = finite_part(change)
        moving = tnp.any(abs(change) > allowed(abs(last.x)))
        return NewtonResult(last.iterations + 1, last.x - change, moving), kept

    def solve() -> tuple[NewtonResult, Memory]:
        start = NewtonResult(counter(), x, lift(True)), memory
        return while_loop(lambda s: s[0].moving & (s[0].iterations < most), iterate, start)

    if not current().staging:
        return stop_gradient(solve())
    layouts = []

    def packed() -> list[Value]:
        values, layout = pack(solve())
        layouts.append(layout)
        return values

    # A tape cannot follow a loop that is being staged, so all that enters it is held constant.
    graph, captured = stage(packed, [])
    return unpack(layouts[0], interpret(graph, [stop_gradient(Tracer(x)).value for x in captured]))


def damped(chord: Correction, x: Tracer, allowed: Allowed, alone: bool = False) -> Tracer:
    """The correction at `x`, halved until the next would be smaller; zero if it never would.

    `chord` corrects any point with the Jacobian at `x`, so the test does not depend on the units of
    the equations (Deuflhard's natural monotonicity). Elements that are `alone` are halved apart.
    """
    change = chord(x)
    scale = allowed(tnp.maximum(abs(x), abs(x - change))) + np.finfo(x.dtype).tiny

    def size(step: Tracer) -> Tracer:
        return abs(step / scale) if alone else tnp.sqrt(tnp.sum((step / scale) ** 2))

    whole = size(change)

    def halve(state: tuple[Tracer, Tracer, Tracer]) -> tuple[Tracer, Tracer, Tracer]:
        part, is_open, taken = state
        following = size(chord(x - part * change))
        is_long = part * whole > 1
        is_better = is_open & (following <= whole * tnp.where(is_long, 1 - LEAST_GAIN * part, 1))
        # Within the tolerance, only a step out of the domain is worth shortening.
        may_help = is_long | (following != following)
        return 0.5 * part, is_open & ~is_better & may_help, tnp.where(is_better, part, taken)

    def goes_on(state: tuple[Tracer, Tracer, Tracer]) -> Tracer:
        return tnp.any(state[1]) & (state[0] > 0.5**MOST_HALVINGS)

    start = Tracer(x.dtype.type(1)), whole > 0, tnp.zeros_like(whole)
    return while_loop(goes_on, halve, start)[2] * change


def with_root_derivatives(correction: Correction, root: Tracer) -> Tracer:
    """`root`, with its derivatives by the implicit function theorem, given an exact Jacobian."""
    for _ in range(2):  # the second turn is for Hessians
        change = finite_part(correction(root))
        root = root - (change - stop_gradient(change))
    return root
