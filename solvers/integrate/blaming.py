"""Finding the operation in `f`, such as a root, whose failure has ended a solve."""

from neuralode.autodiff.transforms import stop_gradient
from neuralode.solvers import status
from neuralode.solvers.integrate.state import LoopState
from neuralode.solvers.integrate.system import System
from neuralode.tracing import tnp
from neuralode.tracing.primitives.control import cond, while_loop
from neuralode.tracing.primitives.stacks import counter
from neuralode.tracing.tracer import Tracer

HALVINGS = 10
REACH = 64.0  # in steps: the one that failed was some times longer than the one that would follow


def blamed(system: System, state: LoopState, code: Tracer) -> Tracer:
    """`code`, marked with the first operation that fails at the last state or just ahead of it.

    Looking for it afterwards, along the slope, keeps the steps themselves free of any cost.
    """
    if (culprit := system.plan.culprit) is None:
        return code
    system = system.frozen()
    inputs, rhs = system.inputs, system.plan.rhs
    u, t, stretch = stop_gradient((state.u, state.t, state.stretch))
    reach = stop_gradient(state.dt(inputs)) * (REACH if system.plan.adaptive else 2.0)

    def at(u: Tracer, t: Tracer) -> Tracer:
        return counter(culprit(system.during(stretch).theta_of(rhs, t), u, inputs.users_time(t)))

    def search() -> Tracer:
        slope = system.field(stretch)(u, t)

        def further(last: tuple[Tracer, Tracer]) -> tuple[Tracer, Tracer]:
            h = tnp.minimum(reach * 0.5 ** last[0], inputs.t1 - t)
            return last[0] - 1, at(u + h.astype(u.dtype) * slope, t + h)

        start = counter(HALVINGS), at(u, t)
        return while_loop(lambda s: (s[0] >= 0) & (s[1] == 0), further, start)[1]

    is_due = status.failed(code) & (code <= status.INCONSISTENT) & (code != status.BAD_STATE)
    return code + status.BLAME * cond(is_due, search, counter)
