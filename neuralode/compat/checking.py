"""SciPy checks the arguments of `solve_ivp` itself, so the errors and warnings are its own.

It is given functions that do nothing, and a method that gives up before its first step.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.integrate

from neuralode.compat.scipy_style import NEAREST, WithArgs, as_p, contents
from neuralode.solvers.interface import Solver
from neuralode.tracing import trees
from neuralode.tracing.tracer import holds_arrays, lift

if TYPE_CHECKING:
    from neuralode.compat.ivp import IvpCall

# Those that only some methods take. All but min_step concern the Jacobian, which we find ourselves.
_FURTHER_OPTIONS = {
    "Radau": ("jac", "jac_sparsity"),
    "BDF": ("jac", "jac_sparsity"),
    "LSODA": ("jac", "lband", "uband", "min_step"),
}


class _GivingUp(scipy.integrate.RK23):
    def _step_impl(self) -> tuple[bool, str]:
        return False, ""


def _visible(x: object) -> object:
    """`x` as SciPy can read it, or `None` while it is being staged."""
    return contents(x) if holds_arrays([x]) else x


def _like_event(event: object) -> Callable[..., float]:
    def idle(*_: object) -> float:
        return 1.0

    vars(idle).update(
        (x, getattr(event, x)) for x in ("terminal", "direction") if hasattr(event, x)
    )
    return idle


def check_ivp(call: "IvpCall", options: dict[str, object]) -> None:
    method = call.method
    if isinstance(method, type) and issubclass(method, scipy.integrate.OdeSolver):
        return  # it has options of its own
    is_known = isinstance(method, Solver) or method in NEAREST
    further = _FURTHER_OPTIONS.get(method, ()) if isinstance(method, str) else ()
    span, t_eval, y0 = list(map(_visible, call.t_span)), _visible(call.t_eval), _visible(call.y0)
    if any(t is None and given is not None for t, given in zip(span, call.t_span)):
        span, t_eval = [0.0, np.inf], None
    if y0 is None and call.y0 is not None:
        y0 = np.zeros(lift(call.y0).shape, lift(call.y0).dtype)
    shown = {name: _visible(x) for name, x in options.items() if name not in further}
    shown = {name: x for name, x in shown.items() if x is not None or options[name] is None}
    if shown.get("rtol") is not None:
        shown["rtol"] = np.asarray(shown["rtol"])  # older releases compare a list with a number
    with np.errstate(all="ignore"):
        scipy.integrate.solve_ivp(
            lambda t, y, *_: np.zeros_like(y),
            *(span, y0, _GivingUp if is_known else method, t_eval),
            events=list(map(_like_event, call.listed_events)),
            args=call.args,
            **shown,
        )
    state = np.asarray(y0)
    if state.dtype.kind == "c" and method in ("Radau", "LSODA"):
        raise ValueError(f'{method} takes no complex `y0`. Use "BDF" or an explicit method.')
    if "jac_sparsity" in further and (jac := options.get("jac")) is not None and state.size:
        _check_jacobian(jac, call, span[0], state)


def _check_jacobian(jac: Any, call: "IvpCall", t0: object, y0: np.ndarray) -> None:
    args = () if call.args is None else tuple(call.args)
    if holds_arrays(trees.leaves((call.t_span, call.y0, args))):
        return
    if callable(jac):
        jac = WithArgs(jac, args).unchecked(y0 + 0.0, as_p(args), t0)
    if (shape := np.shape(jac)) != (y0.size, y0.size):
        raise ValueError(f"`jac` must have shape {(y0.size, y0.size)}, but has shape {shape}.")
