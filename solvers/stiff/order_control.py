"""Choosing the order and the length of a multistep method's steps.

Both are held for a while after a change, which keeps the formulas stable and the factors in use.
"""

from dataclasses import dataclass
from math import log
from typing import NamedTuple

from neuralode.solvers.integrate.step_control import PIController
from neuralode.solvers.interface import Proposal, Step, VectorField
from neuralode.solvers.norms import Tolerance
from neuralode.tracing import tnp
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer

HIGHEST = 5
AIM = log(0.15)  # the level of the next step: a rejection costs the order, and often the factors
WORTH_GROWING, WORTH_SHRINKING = 1.25, 0.85
MOST_GROWTH = 10.0  # over the order: a long run of greater growth magnifies the early errors
# Of orders that all allow this growth the highest is taken, since a derivative may be holding the
# steps back, and the state's errors are then mere noise.
AMPLE = 2.0


@dataclass(frozen=True, kw_only=True)
class VariableOrderStep(Step):
    error_order: Tracer
    lower: Tracer  # the errors that the neighbouring orders would have made
    higher: Tracer
    may_rise: Tracer  # whether the history was long enough for the higher


class Held(NamedTuple):
    order: Tracer
    steps: Tracer  # since the last change; or minus the rejections in a row


class OrderController:
    def __init__(self, within: Tolerance) -> None:
        self.within = within

    def first_step(
        self, f: VectorField, u: Tracer, slope: Tracer, t: Tracer, span: Tracer, within: Tolerance
    ) -> Tracer:
        return PIController(1, 1).first_step(f, u, slope, t, span, within)

    def init(self, dt: Tracer) -> Held:
        return Held(counter(1), counter())

    def level(self, within: Tolerance, u: Tracer, step: Step) -> Tracer:
        return within.level(step.estimate, u, step.u)

    def propose(
        self, last: Proposal[Held], step: Step, h: Tracer, level: Tracer, cut_short: Tracer
    ) -> Proposal[Held]:
        assert isinstance(step, VariableOrderStep)
        k, accepted = step.error_order, level <= 0
        held = tnp.where(k == last.memory.order, last.memory.steps, 0)

        def growth(level: Tracer, order: Tracer) -> Tracer:
            return tnp.exp((AIM - level) / (order + 1).astype(level.dtype))

        below, above = (self.within.level(x, step.u, step.u) for x in (step.lower, step.higher))
        same = growth(level, k)
        lower = tnp.where(k > 1, growth(below, k - 1), 0.0)
        higher = tnp.where(step.may_rise & (k < HIGHEST), 0.95 * growth(above, k + 1), 0.0)

        steps = tnp.maximum(held, 0) + 1
        is_free = steps > k
        rises = is_free & (higher >= tnp.minimum(tnp.maximum(same, lower), AMPLE))
        falls = is_free & ~rises & (lower > same) & (same < AMPLE)
        order = k + counter(rises) - counter(falls)
        best = tnp.where(rises, higher, tnp.where(falls, lower, same))
        best = tnp.minimum(best, MOST_GROWTH / order.astype(level.dtype))
        grows = is_free & (best > WORTH_GROWING)
        factor = tnp.where(grows | (best < WORTH_SHRINKING), best, 1.0)
        onward = Held(order, tnp.where(grows | (order != k), 0, steps))

        # A step far shorter than those in the history gains little from its order.
        is_repeated = held < 0
        drops = (k > 1) & (is_repeated | (lower > same))
        least = tnp.where(k == 1, 0.01, 0.2).astype(level.dtype)
        cut = tnp.minimum(tnp.maximum(same, least), tnp.where(is_repeated, 0.4, 0.9))
        cut = tnp.where(level == level, cut, 0.25)
        dt = h * tnp.where(accepted, factor, cut)
        dt = tnp.where(accepted & cut_short, tnp.maximum(dt, last.dt), dt)
        return Proposal(
            dt.astype(level.dtype),
            Held(
                tnp.where(accepted, onward.order, k - counter(drops)),
                tnp.where(accepted, onward.steps, tnp.minimum(held, 0) - 1),
            ),
        )
