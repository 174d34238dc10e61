"""The methods of `scipy.optimize.minimize`, fed with compiled gradients."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from neuralode.tracing.devices import to_host
from neuralode.training.allowance import TooCostly
from neuralode.training.kinks import STALLED, look_past_kink
from neuralode.training.objective import Evaluation, Objective
from neuralode.training.optimizer import Memory, Optimizer, Stop

_GRADIENT_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")
_HESSIAN_PRODUCTS = ("trust-ncg", "trust-krylov")
_BOUNDED = (*_GRADIENT_FREE, "l-bfgs-b", "tnc", "slsqp", "trust-constr")
_METHODS = (*_BOUNDED, *_HESSIAN_PRODUCTS, "bfgs", "cg", "newton-cg")


class SciPy(Optimizer[Memory]):
    """A method of `scipy.optimize.minimize`, with its `tol` and its `options` as keywords.

    SciPy keeps its state to itself, so a resumed run starts the method afresh at the saved point.
    """

    def __init__(self, method: str = "L-BFGS-B", *, tol: float | None = None, **options: object):
        from scipy import __version__ as version

        if not isinstance(method, str) or method.lower() not in _METHODS:
            raise ValueError(f"method is one of {', '.join(_METHODS)}, not {method!r}.")
        if method.lower() == "cobyqa" and np.lib.NumpyVersion(version) < "1.14.0":
            raise ValueError(
                f"cobyqa came with SciPy 1.14, and this is {version}. Upgrade SciPy, or "
                'use "cobyla".'
            )
        if "maxiter" in options:
            raise TypeError("Give the limit to sciml_train, as maxiters.")
        self.method, self.tol, self.options = method.lower(), tol, options

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"SciPy({self.method!r}, tol={self.tol}{options})"

    def minimize(
        self,
        objective: Objective,
        point: Evaluation,
        memory: Memory,
        accept: Callable[[Evaluation, Memory], None],
    ) -> NoReturn:
        bridge = _Bridge(objective, point, accept)
        ending = self._run(objective, bridge)
        while objective.allowance.held_back:  # SciPy took the refusals for a wall
            ending = self._run(objective, bridge)
        if ending.converged:
            probe = partial(objective.probe, bridge.accepted)
            lower, undecided = look_past_kink(probe, objective.parameters.blocked, bridge.accepted)
            if lower is not None or undecided:
                raise Stop(STALLED)
        raise ending

    def _run(self, objective: Objective, bridge: "_Bridge") -> Stop:
        from scipy.optimize import OptimizeWarning, minimize

        objective.allowance.held_back = False
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Unknown solver options", OptimizeWarning)
            try:
                result = minimize(
                    bridge.value,
                    np.array(to_host(bridge.accepted.x)),
                    callback=bridge.report,
                    **self._arguments(objective, bridge),
                )
            except OptimizeWarning as unknown:
                raise TypeError(f"SciPy's {self.method}: {unknown}.") from None
        if not np.array_equal(result.x, to_host(bridge.accepted.x)):
            bridge.report(result.x)
        return Stop(f"SciPy's {self.method}: {result.message}", bool(result.success))

    def _arguments(self, objective: Objective, bridge: "_Bridge") -> dict[str, object]:
        # The training loop counts the iterations, so SciPy's own limit is put out of the way.
        limit = {"maxfun" if self.method == "tnc" else "maxiter": 1_000_000}
        arguments: dict[str, object] = {"method": self.method, "tol": self.tol}
        arguments["options"] = limit | self.options
        if self.method not in _GRADIENT_FREE:
            arguments["jac"] = bridge.gradient
        if self.method in _HESSIAN_PRODUCTS:
            arguments["hess"] = "2-point"
        if objective.parameters.bounds is not None:
            if self.method not in _BOUNDED:
                raise ValueError(
                    f"SciPy's {self.method} ignores bounds. Use one of {', '.join(_BOUNDED)}."
                )
            arguments["bounds"] = list(zip(*map(to_host, objective.parameters.bounds)))
        return arguments


class _Bridge:
    """The objective as the functions of host vectors that SciPy calls."""

    def __init__(
        self, objective: Objective, start: Evaluation, accept: Callable[[Evaluation, Memory], None]
    ) -> None:
        self._objective, self._accept, self.accepted = objective, accept, start
        self._latest: tuple[bytes, Evaluation | None] = to_host(start.x).tobytes(), start
        # SciPy's line searches give up at infinity or NaN, but back away from a high value.
        self._high = start.value + (abs(start.value) or 1.0)
        self._lowest = start

    def _at(self, x: np.ndarray) -> Evaluation | None:
        if x.tobytes() != self._latest[0]:
            inside = self._objective.parameters.clip(self._objective.place(x.copy()))
            try:
                point = self._objective.trial(inside, self._lowest)
            except TooCostly:
                point = None
            if point is not None and point.value < self._lowest.value:
                self._lowest = point
            self._latest = x.tobytes(), point
        return self._latest[1]

    def value(self, x: np.ndarray) -> float:
        point = self._at(x)
        return self._high if point is None else point.value

    def gradient(self, x: np.ndarray) -> np.ndarray:
        point = self._at(x)
        return np.zeros_like(x) if point is None else np.array(to_host(point.grad))

    def report(self, x: np.ndarray, *_: object) -> None:
        if (point := self._at(x)) is not None:
            self.accepted = point
            self._accept(point, {})
