"""The user's loss as a compiled function from a vector to a value and a gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from neuralode.arguments import require_signature
from neuralode.autodiff.alarms import disarm
from neuralode.autodiff.transforms import fresh, require_real_scalar, value_and_grad
from neuralode.problems.failures import SolverError
from neuralode.problems.values import is_watched
from neuralode.tracing.adapting import adapt
from neuralode.tracing.devices import is_device_array, to_device, to_host
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.tracer import Tracer
from neuralode.training.allowance import Allowance, TooCostly
from neuralode.training.compiling import CompiledForFit
from neuralode.training.parameters import Frozens, Parameters
from neuralode.work import measured

# Up to this length, an optimiser's arithmetic costs less on the host, with one transfer each
# way, than the dozen kernel launches and the synchronisations that it needs on the GPU.
LONGEST_ON_HOST = 32_768
NEGLIGIBLE = 1e-5  # a relative change that a solve's error or single precision may hide
_BATCHES = (
    "After p it gets the items of one batch. data lists the batches, so a single one is [(x, y)]; "
    "or leave data out, and let the loss capture its arrays."
)


class Evaluation(NamedTuple):
    """A vector of free variables and what the loss gave there. Nobody changes its arrays."""

    x: np.ndarray
    value: float
    grad: np.ndarray
    extras: tuple[object, ...]
    work: int = 0


class Objective:
    """Evaluates the loss on the current `batch`."""

    def __init__(
        self, loss: Callable[..., object], parameters: Parameters, compile: bool | str, extras: bool
    ) -> None:
        self.parameters = parameters
        self.batch: tuple[object, ...] = ()
        self.clip_norm: float | None = None
        self.may_skip = False  # whether a batch that fails can be passed over
        self.failure = ""  # why the latest failed trial failed
        self.allowance = Allowance()
        self.depends_on_p = False  # as far as has been seen
        self._on_device = parameters.gpu and parameters.size > LONGEST_ON_HOST

        def of_vector(
            x: Tracer, frozen: Frozens, *batch: object
        ) -> tuple[Tracer, tuple[object, ...]]:
            values, layout = pack(batch)  # so that an eager loss gets what a compiled one does
            if not self.depends_on_p:  # checked until a call has succeeded
                passed = ["p", *[f"batch[{k}]" for k in range(len(batch))]]
                require_signature(loss, "loss", passed, _BATCHES)
            result = adapt(loss)(parameters.tree(x, frozen), *unpack(layout, values))
            value, *rest = result if isinstance(result, tuple) and result else (result,)
            value = fresh(value)
            require_real_scalar(value, loss, "Return extras as a tuple.", "least_squares")
            self.depends_on_p |= is_watched(value)
            disarm()  # `at` looks at the gradient, and can name the parameter
            return value, tuple(rest) if extras else ()

        def evaluate(
            frozen: Frozens, x: np.ndarray, *batch: object
        ) -> tuple[np.ndarray, tuple[object, ...]]:
            (value, rest), gradient = value_and_grad(of_vector, has_aux=True)(x, frozen, *batch)
            # One array makes one transfer. x - x is zero if x is finite, and otherwise NaN.
            summary = np.stack([value.astype(float), np.sum(gradient - gradient)])
            return np.concatenate([summary, gradient]), rest

        self.program = CompiledForFit(evaluate, parameters, compile)

    def place(self, array: np.ndarray) -> np.ndarray:
        """`array`, where the optimiser keeps its vectors."""
        return to_device(array) if self._on_device else to_host(array)

    def at(self, x: np.ndarray, beside: Evaluation | None = None) -> Evaluation:
        """The point at `x`. Raises `SolverError` or `NotFinite` where there is none, and
        `TooCostly` if it takes far more work than the point `beside`."""
        call = partial(self.program, to_device(x) if self.parameters.gpu else x, *self.batch)
        with np.errstate(all="ignore"):
            (packed, extras), work = (
                measured(call) if beside is None else self.allowance.attempt(call, beside.work)
            )
        self.parameters.gpu = is_device_array(packed)  # the loss may bring device arrays too
        packed = self.place(packed)
        value, check = packed[:2].tolist()
        if not math.isfinite(value):
            raise NotFinite(f"The loss is {value}")
        if check != 0:
            first = np.flatnonzero(~np.isfinite(to_host(packed[2:])))[0]
            raise NotFinite(f"The gradient in {self.parameters.names()[first]} is not finite")
        return Evaluation(x, value, packed[2:], extras, work)

    def trial(self, x: np.ndarray, beside: Evaluation | None = None) -> Evaluation | None:
        """The point at `x`, or `None` if a solve fails there or the loss is not finite."""
        try:
            point = self.at(x, beside)
        except (SolverError, NotFinite) as error:
            self.failure, self.allowance.held_back = str(error).rstrip("."), False
            return None
        if beside is not None and self.allowance.held_back:
            higher = point.value > beside.value + NEGLIGIBLE * abs(beside.value)
            self.allowance.held_back = not higher and float(point.grad @ (x - beside.x)) <= 0
        return point

    def probe(self, beside: Evaluation, x: np.ndarray) -> Evaluation | None:
        """A `trial` within the bounds that is not worth insisting on."""
        try:
            return self.trial(self.parameters.clip(x), beside)
        except TooCostly:
            return None

    def clipped(self, point: Evaluation) -> Evaluation:
        """`point`, with its gradient no longer than `clip_norm`."""
        if self.clip_norm is None or not (largest := float(abs(point.grad).max())):
            return point
        scaled = point.grad / largest  # whose squares cannot overflow
        allowed = self.clip_norm / math.sqrt(float(scaled @ scaled))
        return point if largest <= allowed else point._replace(grad=allowed * scaled)

    def feasible(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """`direction`, less the entries that a bound stops at `x`."""
        if self.parameters.bounds is None:
            return direction
        return direction * ~self.parameters.blocked(x, direction)


class NotFinite(ValueError):
    """The loss or its gradient is NaN or infinite."""
