"""BFGS and L-BFGS. Within bounds, they work on the variables that no bound holds."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TypedDict

import numpy as np

from neuralode.tracing.devices import on_one_device
from neuralode.training.kinks import STALLED, look_past_kink
from neuralode.training.line_search import wolfe_search
from neuralode.training.objective import NEGLIGIBLE, Evaluation, Objective
from neuralode.training.optimizer import (
    Optimizer,
    Stop,
    Stuck,
    naming_unknown_settings,
    require_number,
)

LARGEST_DENSE = 16_384  # parameters: BFGS's matrix then takes 2 GiB
_FIRST_STEP = 0.1
_MOST_PENDING = 32


class _Estimate(TypedDict, total=False):
    """Of the inverse Hessian: BFGS keeps three matrices, and L-BFGS the `pairs`."""

    scale: float
    matrix: np.ndarray
    left: np.ndarray
    right: np.ndarray
    pairs: list[tuple[np.ndarray, np.ndarray, float]]


@dataclass(frozen=True, kw_only=True)
class _QuasiNewton(Optimizer[_Estimate]):
    initial_stepnorm: float | None = None
    gtol: float | None = None

    def __post_init__(self) -> None:
        if self.initial_stepnorm is not None:
            require_number("initial_stepnorm", self.initial_stepnorm)
        if self.gtol is not None:
            require_number("gtol", self.gtol, zero=True)

    def inverse_hessian_times(self, memory: _Estimate, vector: np.ndarray) -> np.ndarray:
        """The product of the current estimate with `vector`."""
        raise NotImplementedError

    def updated(
        self, memory: _Estimate, s: np.ndarray, y: np.ndarray, curvature: float
    ) -> _Estimate:
        """The estimate after a step `s` changed the gradient by `y`; `curvature` is s·y > 0."""
        raise NotImplementedError

    def step(
        self, objective: Objective, point: Evaluation, memory: _Estimate
    ) -> tuple[Evaluation, _Estimate]:
        downhill = objective.feasible(point.x, -point.grad)
        steepest = float(abs(downhill).max())
        if steepest <= (self.gtol or 0):
            raise Stop(f"The largest entry of the gradient fell to {steepest:.3g}.", converged=True)
        objective.failure, found = "", None
        if memory:
            direction = self.inverse_hessian_times(memory, downhill)
            if objective.parameters.bounds is not None:
                held = objective.parameters.blocked(point.x, -point.grad)
                direction = objective.feasible(point.x, direction * ~held)
            found = wolfe_search(objective, point, direction)
        if found is None:
            unit = downhill / steepest
            cautious = unit * ((self.initial_stepnorm or _FIRST_STEP) / math.sqrt(unit @ unit))
            found = wolfe_search(objective, point, cautious)
            if found is None:
                newton = direction if memory else _secant_step(objective, point, 1e-3 * cautious)
                verdict = self._verdict(objective, point, newton)
                probe = partial(objective.probe, point)
                lower, undecided = look_past_kink(probe, objective.parameters.blocked, point)
                if lower is not None:
                    return lower, {}
                raise Stop(STALLED) if undecided and verdict.converged else verdict
            memory = {}
        s, y = found.x - point.x, found.grad - point.grad
        if objective.parameters.bounds is not None:
            y = y * ~objective.parameters.blocked(point.x, -point.grad)
        curvature = float(s @ y)
        if curvature > 1e-12 * math.sqrt(s @ s) * math.sqrt(y @ y) > 1e-150:
            memory = self.updated(memory, s, y, curvature)
        return found, memory

    def _verdict(
        self, objective: Objective, point: Evaluation, newton_step: np.ndarray | None
    ) -> Stop:
        """Why no step descends from `point`."""
        if newton_step is not None and _is_negligible(point, newton_step):
            if self.gtol is not None:
                return Stop("The loss has too little precision to bring the gradient below gtol.")
            return Stop("The loss is at a minimum, as far as its precision shows.", converged=True)
        if objective.failure:
            return Stuck(f"No step lowers the loss, and longer ones fail. {objective.failure}.")
        return Stop(
            "No step lowers the loss, though the gradient says that one should. The loss has a "
            "kink here, or it is noisy: tighten rtol and atol, or use float64."
        )


def _secant_step(objective: Objective, point: Evaluation, probe: np.ndarray) -> np.ndarray | None:
    """The step to the minimum along `probe`, judged from the gradients; `None` if there is none."""
    other = objective.probe(point, point.x + probe)
    if other is None:
        return None
    s = other.x - point.x
    curvature = float(s @ (other.grad - point.grad))
    return s * (-float(s @ point.grad) / curvature) if curvature > 0 else None


def _is_negligible(point: Evaluation, step: np.ndarray) -> bool:
    short = float(abs(step).max()) <= NEGLIGIBLE * float(abs(point.x).max())
    return short or -float(point.grad @ step) <= NEGLIGIBLE * abs(point.value)


@naming_unknown_settings
@dataclass(frozen=True, kw_only=True)
class BFGS(_QuasiNewton):
    """BFGS with a dense matrix: the fastest to converge, for up to a few thousand parameters.

    `initial_stepnorm` is the length of the first trial step. It stops when no entry of the
    gradient exceeds `gtol`, or when no step lowers the loss; by default only then, so that the
    loss may have any scale.
    """

    def inverse_hessian_times(self, memory: _Estimate, vector: np.ndarray) -> np.ndarray:
        pending = (memory["right"] @ vector) @ memory["left"]
        return memory["scale"] * (memory["matrix"] @ vector + pending)

    def updated(
        self, memory: _Estimate, s: np.ndarray, y: np.ndarray, curvature: float
    ) -> _Estimate:
        # The estimate is scale * (matrix + leftᵀ right). Adding to the matrix costs as much as a
        # small gradient, so updates wait in `left` and `right` and are added many at a time.
        xp, _ = on_one_device((s,))
        if not memory:
            none = xp.zeros((2, s.size))
            scale = curvature / float(y @ y)
            memory = {"scale": scale, "matrix": xp.eye(s.size), "left": none, "right": none}
        scale, matrix = memory["scale"], memory["matrix"]
        image = self.inverse_hessian_times(memory, y) / scale
        height = float(y @ image)
        # BFGS mends an estimate that is too large quickly, and one that is too small slowly.
        # So the whole of it grows whenever a step finds it short (Al-Baali's self-scaling).
        if height > 0:
            scale = max(scale, curvature / height)
        term = (s * ((1 / scale + height / curvature) / 2) - image) / curvature
        left = xp.concatenate([memory["left"], term[None], s[None]])
        right = xp.concatenate([memory["right"], s[None], term[None]])
        if len(left) >= _MOST_PENDING:
            matrix = matrix + left.T @ right
            left = right = xp.zeros((2, s.size))
        return {"scale": scale, "matrix": matrix, "left": left, "right": right}


@naming_unknown_settings
@dataclass(frozen=True, kw_only=True)
class LBFGS(_QuasiNewton):
    """BFGS from the last `memory` steps alone, for any number of parameters. See `BFGS`."""

    memory: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.memory, int) or self.memory < 1:
            raise ValueError(f"memory must be a positive integer, not {self.memory!r}.")

    def inverse_hessian_times(self, memory: _Estimate, vector: np.ndarray) -> np.ndarray:
        weights = []
        for s, y, curvature in reversed(memory["pairs"]):
            weights.append(s @ vector / curvature)
            vector = vector - weights[-1] * y
        vector = memory["scale"] * vector
        for s, y, curvature in memory["pairs"]:
            vector = vector + (weights.pop() - y @ vector / curvature) * s
        return vector

    def updated(
        self, memory: _Estimate, s: np.ndarray, y: np.ndarray, curvature: float
    ) -> _Estimate:
        pairs = [*memory.get("pairs", ()), (s, y, curvature)]
        return {"scale": curvature / float(y @ y), "pairs": pairs[-self.memory :]}
