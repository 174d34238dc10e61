"""The corrector of a multistep method, and its derivatives by the implicit function theorem.

With A = M - gamma ∂f/∂u at `base`, three equations for x are solved by iterating on old factors:

    CORRECTION   M (x + given) = gamma f(base + x)
    TANGENT      A x = given
    COTANGENT    Aᵀ x = given

The derivative of any of them is one of the last two, so derivatives of all orders follow.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.forward import Pairs, is_float
from neuralode.autodiff.rules import Derivative
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import stop_gradient
from neuralode.linalg.interface import Structure
from neuralode.solvers.integrate.mass import Mass
from neuralode.solvers.interface import VectorField
from neuralode.solvers.norms import Tolerance, all_finite, rms
from neuralode.solvers.stiff.iteration_matrix import Iterated, IterationMatrix
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph, Value, type_of
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current, interpret, stage

# What a cotangent's residual adds to a gradient is its product with the tangent of the correction,
# which is of the size of a step's error. So this part of that error is all that it costs.
# A DAE's steps may not be short enough for its fastest tangents, whose corrections are then large.
COTANGENT_RESIDUAL, COTANGENT_RESIDUAL_IN_A_DAE = 1e-3, 1e-6
# A time that moves shifts the steps after it, whose tangents grow as the span over their length.
HARMLESS_SHIFT = 1e4  # that ratio, beyond which the residual shrinks with it
TANGENT_ERROR = 0.1  # of the tolerance
LINEAR_ITERATIONS = 8
STUCK = 0.1  # an element of the residual that changes by less than this part is not converging
PASSABLE = 0.3  # of the tolerance: a correction at which rounding in f may stall fresh factors


class Effort(NamedTuple):
    """How hard Newton's iteration tries."""

    error: float  # that it may leave, as a part of the tolerance
    iterations: int
    renewals: int


USUAL = Effort(0.03, 6, 1)
# A step that will be taken again, with other factors, must converge to rounding both times: or the
# solution would drift away from the steps that were chosen for it. The second time it may not fail.
REPEATABLE, REPEATED = Effort(1e-8, 24, 1), Effort(1e-8, 24, 10)


class _Kind(Enum):
    CORRECTION, TANGENT, COTANGENT = range(3)


class _Terms(NamedTuple):
    given: Tracer
    base: Tracer
    gamma: Tracer
    slack: Tracer  # a factor on the residual that a cotangent may leave
    within: Tolerance
    theta: Sequence[Tracer]  # all that f reads beside u
    refs: Sequence[Tracer]  # of the iteration matrix

    def flat(self) -> list[Tracer]:
        numbers = self.gamma, self.slack, *self.within
        return [self.given, self.base, *numbers, *self.theta, *self.refs]


@dataclass(frozen=True)
class _Equation:
    """All of one that is not traced."""

    kind: _Kind
    f: Graph | Callable[[Sequence[Tracer], Tracer], Tracer]  # of theta and u
    count: int  # of theta
    structure: Structure
    mass: Mass | None
    effort: Effort
    matrix: IterationMatrix | None  # if it runs eagerly; in a graph its refs are operands

    def operands(self, args: Sequence[Tracer]) -> _Terms:
        given, base, gamma, slack, rtol, atol, *rest = args
        within = Tolerance(rtol, atol)
        return _Terms(given, base, gamma, slack, within, rest[: self.count], rest[self.count :])

    def slope(self, at: _Terms, u: Tracer) -> Tracer:
        if isinstance(self.f, Graph):
            return Tracer(interpret(self.f, [x.value for x in (*at.theta, u)])[0])
        return self.f(at.theta, u)

    def mass_times(self, x: Tracer, transposed: bool = False) -> Tracer:
        if self.mass is None:
            return x
        return (
            (self.mass.transposed if transposed else self.mass)
            .times(x.reshape(-1))
            .reshape(x.shape)
        )

    def left_side(self, at: _Terms, x: Tracer) -> Tracer:
        """A x or Aᵀ x."""
        with Tape(reverse=self.kind is _Kind.COTANGENT) as tape:
            u = tape.watch(at.base)
            image = self.mass_times(u) - at.gamma * self.slope(at, u)
        return tape.pull(image, x, u) if self.kind is _Kind.COTANGENT else tape.push(u, x, image)

    def residual(self, at: _Terms, x: Tracer) -> Tracer:
        if self.kind is _Kind.CORRECTION:
            return self.mass_times(x + at.given) - at.gamma * self.slope(at, at.base + x)
        return self.left_side(at, x) - at.given

    def point(self, at: _Terms, x: Tracer) -> Tracer:
        """Where A is the Jacobian of the residual, or its transpose."""
        return at.base + x if self.kind is _Kind.CORRECTION else at.base

    def inverted(
        self, at: _Terms, x: Tracer, b: Tracer, transposed: bool, beside: Tracer | None = None
    ) -> Tracer:
        """`b` divided by the Jacobian of the residual. It need only be accurate `beside` that."""
        flips = transposed != (self.kind is _Kind.COTANGENT)
        linear = replace(self, kind=_Kind.COTANGENT if flips else _Kind.TANGENT)
        at = at._replace(given=b, base=self.point(at, x))
        found, _ = linear.iterated(at, tnp.zeros_like(b) if beside is None else beside)
        return _KnownRoot(linear)(found, *at.flat())[0]

    def iterated(self, at: _Terms, beside: Tracer) -> list[Tracer]:
        """x, with no derivatives, and how many iterations it took."""
        beside, fixed = stop_gradient((beside, at._replace(refs=())))
        return _Iteration(self)(beside, *fixed.flat(), *at.refs)


class _Chord(NamedTuple):
    found: Iterated
    residual: Tracer
    size: Tracer  # of the last change
    goes_on: Tracer


class _Descent(NamedTuple):
    found: Iterated
    residual: Tracer
    whole: Tracer  # the residual, divided by the old factors
    direction: Tracer
    image: Tracer  # Aᵀ times the direction, of unit norm


class _OfEquation(Rule):
    def __init__(self, equation: _Equation) -> None:
        self.equation, self.eager = equation, equation.matrix is not None
        self.key: Hashable = equation


class _Iteration(_OfEquation):
    """(beside, *operands) → (x, iterations), with no derivatives. A failure makes x NaN."""

    name = "the corrector of BDF"
    iterates = True

    def push(self, args: Sequence[Value], tangents: Sequence[Derivative]) -> Pairs:
        return [x.value for x in self(*map(Tracer, args))], [None, None]

    def primal(self, *args: Tracer) -> list[Tracer]:
        equation, at = self.equation, self.equation.operands(args[1:])
        refs = [Ref(x.value) for x in at.refs]
        matrix = equation.matrix or IterationMatrix(equation.structure, equation.mass, refs)
        is_linear = equation.kind is not _Kind.CORRECTION
        # Neither an unused result nor a failed step is worth new factors.
        is_idle = ~all_finite(at.base) | (tnp.all(at.given == 0) if is_linear else False)

        def iterate(x: Tracer, is_fresh: Tracer) -> Iterated:
            if equation.kind is _Kind.COTANGENT:
                return self._descend(matrix, at, is_fresh)
            return self._correct(matrix, at, args[0], x, is_fresh)

        found = matrix.converge(
            iterate,
            Iterated(tnp.zeros_like(at.base), counter(), is_idle),
            VectorField(lambda u, _: equation.slope(at, u), timed=False),
            lambda x: equation.point(at, x),
            at.gamma,
            1 if is_linear else equation.effort.renewals,
        )
        return [tnp.where(found.converged, found.x, np.nan), found.iterations]

    def _allowed(self, at: _Terms, value: Tracer) -> Tracer:
        """The error in each element of the state, or of its tangent, that has this `value`."""
        if self.equation.kind is _Kind.CORRECTION:
            return at.within.allowed(tnp.maximum(abs(at.base), abs(value)))
        # A tangent has no scale but its own, which is taken with and without the state's units.
        units, size = _units(at), abs(value)
        floor = tnp.minimum(tnp.mean(size), units * tnp.mean(size / units))
        rtol = tnp.where(at.within.rtol > 0, at.within.rtol, tnp.max(at.within.atol))
        return tnp.minimum(rtol, 1e-3) * (size + floor) + float(np.finfo(size.dtype).tiny)

    def _correct(
        self, matrix: IterationMatrix, at: _Terms, beside: Tracer, x: Tracer, is_fresh: Tracer
    ) -> Iterated:
        """The chord method, which stops once its rate of convergence vouches for the result."""
        equation, eps = self.equation, float(np.finfo(x.dtype).eps)
        is_linear = equation.kind is _Kind.TANGENT
        error, most, _ = (TANGENT_ERROR, LINEAR_ITERATIONS, 1) if is_linear else equation.effort

        def turn(last: _Chord) -> _Chord:
            residual = equation.residual(at, last.found.x)
            change = matrix.damping(at.gamma) * matrix.solve(residual)
            x, count = last.found.x - change, last.found.iterations + 1
            allowed = self._allowed(at, beside + x)
            size, rounding = rms(change / allowed), 2 * eps * rms((beside + x) / allowed)
            rate, is_first = size / last.size, count == 1
            target = tnp.maximum(rounding, error)
            left = tnp.where(rate < 1, size * rate / (1 - rate), np.inf)
            # Factors of a Jacobian that was far stiffer make a change tiny whatever the residual.
            is_stuck = abs(residual - last.residual) < STUCK * abs(residual)
            hides = rms(tnp.where(is_stuck, residual / allowed, 0.0)) > 1
            is_small = size <= tnp.maximum(rounding, 0.05 * error)
            is_close = ~is_first & ((left <= target) | is_small) & (is_fresh | ~hides)
            is_close = is_close | (is_first & (size == 0))
            is_close = is_close | (is_fresh & (True if is_linear else size <= target))
            spare = (most - count).astype(size.dtype)
            may_arrive = (count < most) & (left * rate**spare <= target)
            goes_on = tnp.where(is_first, size < np.inf, may_arrive)
            is_close = is_close | (is_fresh & ~goes_on & (size <= PASSABLE))
            return _Chord(Iterated(x, count, is_close), residual, size, goes_on & ~is_close)

        first = Iterated(x, counter(), lift(False))
        start = _Chord(first, tnp.zeros_like(x), tnp.ones_like(at.gamma), lift(True))
        return while_loop(lambda s: s.goes_on, turn, start).found

    def _descend(self, matrix: IterationMatrix, at: _Terms, is_fresh: Tracer) -> Iterated:
        """Orthomin(1). The residual is what reaches a gradient, and must be small. It also joins
        the next step's cotangent, so it must stay small once that step has divided it."""
        units, scale = _units(at), tnp.max(abs(at.given))
        b, zeros = at.given / scale, tnp.zeros_like(at.given)
        first, mass = matrix.solve(b, transposed=True), self.equation.mass
        is_dae = mass is not None and mass.is_singular
        allowed = at.slack * (COTANGENT_RESIDUAL_IN_A_DAE if is_dae else COTANGENT_RESIDUAL)
        # Small beside what survives the step: the cotangent of a fast unknown can be far larger.
        kept = self.equation.mass_times(first, transposed=True)
        # Both norms, since a tangent may or may not be in proportion to the state.
        weights = (units / tnp.max(abs(units * kept))) ** 2
        weights = 1 / tnp.sum(kept * kept) + weights / tnp.sum(weights * kept * kept)

        def dot(x: Tracer, y: Tracer) -> Tracer:
            return tnp.sum(weights * x * y)

        def turn(last: _Descent) -> _Descent:
            image = self.equation.left_side(at, whole := last.whole)
            along = dot(image, last.image)
            image, direction = image - along * last.image, whole - along * last.direction
            norm = tnp.sqrt(dot(image, image))
            image, direction = image / norm, direction / norm
            length = dot(last.residual, image)
            x = tnp.where(is_fresh, whole, last.found.x + length * direction)
            residual = last.residual - length * image
            rest = cond(is_fresh, lambda: zeros, lambda: matrix.solve(residual, transposed=True))
            passed_on = self.equation.mass_times(rest, transposed=True)
            left = tnp.maximum(dot(residual, residual), dot(passed_on, passed_on))
            found = Iterated(x, last.found.iterations + 1, is_fresh | (left <= allowed * allowed))
            return _Descent(found, residual, rest, direction, image)

        found = while_loop(
            lambda s: ~s.found.converged & (s.found.iterations < LINEAR_ITERATIONS),
            turn,
            _Descent(Iterated(zeros, counter(), lift(False)), b, first, zeros, zeros),
        ).found
        return found._replace(x=scale * found.x)


def _units(at: _Terms) -> Tracer:
    """The sizes of the state's elements as the tolerances see them, the largest being 1."""
    allowed = at.within.allowed(abs(at.base))
    return tnp.maximum(allowed / tnp.max(allowed), float(np.finfo(allowed.dtype).tiny) ** 0.25)


_Solved = tuple[Tracer, Sequence[Tracer]]


class _KnownRoot(_OfEquation):
    """Gives a solution its derivatives: (x, *operands) → x."""

    name = "the corrector of BDF"

    def primal(self, *args: Tracer) -> list[Tracer]:
        return [args[0]]

    def _taped(
        self, tape: Tape, x: Tracer, args: Sequence[Tracer], active: Sequence[bool]
    ) -> tuple[list[Tracer], Tracer]:
        watched = [tape.watch(arg) if moves else arg for arg, moves in zip(args, active)]
        residual = self.equation.residual(self.equation.operands(watched), x)
        return [arg for arg, moves in zip(watched, active) if moves], residual

    def forward(self, active: Sequence[bool], *args: Tracer) -> tuple[list[Tracer], _Solved]:
        (x,) = self(*args)
        return [x], (x, args[1:])

    def backward(
        self, active: Sequence[bool], residuals: _Solved, cotangents: Sequence[Tracer]
    ) -> list[Tracer | None]:
        (x, args), equation = residuals, self.equation
        y = equation.inverted(equation.operands(args), x, cotangents[0], transposed=True)
        with Tape() as tape:
            watched, residual = self._taped(tape, x, args, active[1:])
        found = iter(tape.pull(residual, -y, watched))
        return [None, *[next(found) if moves else None for moves in active[1:]]]

    def push(self, args: Sequence[Value], tangents: Sequence[Derivative]) -> Pairs:
        # Forward mode over a graph gives every ref a tangent.
        given = [
            None if t is None or type_of(t).ref or not is_float(t) else Tracer(t) for t in tangents
        ]
        (x,) = self(*map(Tracer, args))
        (slope,) = self._pushed(x, [Tracer(arg) for arg in args[1:]], given[1:])
        return [x.value], [None if slope is None else slope.value]

    def tangent(
        self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        return self._pushed(self(*args)[0], args[1:], tangents[1:])

    def _pushed(
        self, x: Tracer, args: Sequence[Tracer], tangents: Sequence[Tracer | None]
    ) -> list[Tracer | None]:
        equation, moving = self.equation, [t for t in tangents if t is not None]
        if not moving:
            return [None]
        with Tape(reverse=False) as tape:
            watched, residual = self._taped(tape, x, args, [t is not None for t in tangents])
        change = -tape.push(watched, moving, residual)
        beside = tangents[1] if equation.kind is _Kind.CORRECTION else None
        return [equation.inverted(equation.operands(args), x, change, False, beside)]


class Corrector(NamedTuple):
    matrix: IterationMatrix
    within: Tolerance
    effort: Effort

    def __call__(
        self, f: VectorField, t: Tracer, base: Tracer, given: Tracer, gamma: Tracer
    ) -> tuple[Tracer, Tracer]:
        """The correction, which `f` keeps, or NaN; and how often `f` was evaluated for it."""
        matrix, t = self.matrix, stop_gradient(t)
        function: Graph | Callable[[Sequence[Tracer], Tracer], Tracer]
        if staging := current().staging:
            function, captured = stage(lambda u: [f(Tracer(u), t).value], [type_of(base.value)])
            theta: Sequence[Tracer] = list(map(Tracer, captured))
        else:
            theta, field_of = f.opened()

            def function(theta: Sequence[Tracer], u: Tracer) -> Tracer:
                return field_of(theta)(u, t)

        equation = _Equation(
            *(_Kind.CORRECTION, function, len(theta), matrix.structure, matrix.mass, self.effort),
            None if staging else matrix,
        )
        refs = [Tracer(ref.handle) for ref in matrix.refs] if staging else []
        slack = tnp.ones_like(gamma)
        if f.span is not None:
            slack = tnp.minimum(slack, HARMLESS_SHIFT * gamma / f.span.astype(gamma.dtype))
        at = _Terms(given, base, gamma, stop_gradient(slack), self.within, theta, refs)
        x, count = (tnp.zeros_like(base), counter()) if f.replays else equation.iterated(at, base)
        return _KnownRoot(equation)(f.keep(x), *at.flat())[0], count
