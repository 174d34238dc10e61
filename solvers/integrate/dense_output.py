"""The interpolant of one step."""

from typing import NamedTuple

from neuralode.tracing import tnp
from neuralode.tracing.tracer import Operand, Tracer, lift


def weak(time: Operand) -> Tracer:
    """A float64 time that takes the precision of the state that it multiplies."""
    return Tracer(lift(time).value, weak=True)


class DenseOutput(NamedTuple):
    """The polynomial u + c[0] s + c[1] s² + ... at time t + s h."""

    t: Tracer
    h: Tracer
    u: Tracer
    coefficients: list[Tracer]

    def padded(self, degree: int) -> "DenseOutput":
        zeros = [tnp.zeros_like(self.u)] * (degree - len(self.coefficients))
        return self._replace(coefficients=[*self.coefficients, *zeros])

    def position(self, time: Operand) -> Tracer:
        return weak((time - self.t) / self.h)

    def at_position(self, s: Operand) -> Tracer:
        total = self.coefficients[-1]
        for coefficient in self.coefficients[-2::-1]:
            total = coefficient + s * total
        return self.u + s * total

    def at(self, time: Operand) -> Tracer:
        return self.at_position(self.position(time))

    def velocity(self, time: Operand) -> Tracer:
        first, *rest = [k * c for k, c in enumerate(self.coefficients, 1)]
        in_position = self._replace(u=first, coefficients=rest).at(time) if rest else first
        return in_position / weak(self.h)
