"""Optimisers that take one gradient a step, and schedules for their learning rates."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypedDict

import numpy as np

from neuralode.training.objective import Evaluation, Objective
from neuralode.training.optimizer import (
    Optimizer,
    Stuck,
    naming_unknown_settings,
    require_number,
)

_MOST_HALVINGS = 30


class _Moments(TypedDict, total=False):
    """The number of updates so far, and running means of the gradient and of its square."""

    count: int
    mean: np.ndarray
    square: np.ndarray


@dataclass(frozen=True)
class _FirstOrder(Optimizer[_Moments]):
    takes_minibatches = clips = True

    lr: float | Callable[[int], float] = 0.001

    def __post_init__(self) -> None:
        if not callable(self.lr):
            require_number("lr", self.lr, zero=True)

    def direction(
        self, point: Evaluation, memory: _Moments, count: int
    ) -> tuple[np.ndarray, _Moments]:
        """What update number `count`, from 1, subtracts at a rate of 1, and the new state."""
        raise NotImplementedError

    def step(
        self, objective: Objective, point: Evaluation, memory: _Moments
    ) -> tuple[Evaluation, _Moments]:
        done, rate = memory.get("count", 0), self.lr
        if callable(rate):
            rate = float(rate(done))
            require_number(f"lr({done})", rate, zero=True)
        direction, memory = self.direction(objective.clipped(point), memory, done + 1)
        for halvings in range(_MOST_HALVINGS):
            found = objective.trial(
                objective.parameters.clip(point.x - rate * 0.5**halvings * direction)
            )
            if found is not None:
                return found, memory | {"count": done + 1}
            if halvings == 0 and objective.may_skip and objective.trial(point.x) is None:
                raise Stuck(f"A batch fails, even with no step. {objective.failure}.")
        raise Stuck(f"Even the shortest step fails. {objective.failure}.")


@naming_unknown_settings
@dataclass(frozen=True)
class Descent(_FirstOrder):
    """Gradient descent. `lr` is a number, or a function of the number of updates so far."""

    lr: float | Callable[[int], float] = 0.1

    def direction(
        self, point: Evaluation, memory: _Moments, count: int
    ) -> tuple[np.ndarray, _Moments]:
        return point.grad, {}


@naming_unknown_settings
@dataclass(frozen=True)
class Adam(_FirstOrder):
    """Adam (Kingma and Ba, 2015). `lr` is a number, or a function of the updates so far."""

    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("eps", self.eps)
        if not isinstance(self.betas, (tuple, list)) or len(self.betas) != 2:
            raise ValueError(f"betas is a pair such as (0.9, 0.999), not {self.betas!r}.")
        for beta in self.betas:
            require_number("Each of betas", beta, zero=True, below=1)

    def direction(
        self, point: Evaluation, memory: _Moments, count: int
    ) -> tuple[np.ndarray, _Moments]:
        (beta1, beta2), gradient = self.betas, point.grad
        mean = beta1 * memory.get("mean", 0.0) + (1 - beta1) * gradient
        square = beta2 * memory.get("square", 0.0) + (1 - beta2) * gradient * gradient
        bias1, bias2 = 1 - beta1**count, math.sqrt(1 - beta2**count)
        direction = bias2 / bias1 * mean / (square**0.5 + self.eps * bias2)
        return direction, {"mean": mean, "square": square}


@naming_unknown_settings
@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with weight decay kept apart from the gradient (Loshchilov and Hutter, 2019)."""

    _: KW_ONLY
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("weight_decay", self.weight_decay, zero=True)

    def direction(
        self, point: Evaluation, memory: _Moments, count: int
    ) -> tuple[np.ndarray, _Moments]:
        direction, memory = super().direction(point, memory, count)
        return direction + self.weight_decay * point.x, memory


@naming_unknown_settings
@dataclass(frozen=True)
class ExponentialDecay:
    """A learning rate that starts at `lr` and shrinks smoothly, by `factor` in `every` updates."""

    lr: float
    factor: float
    every: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_number(name, value)

    def __call__(self, iteration: int) -> float:
        return self.lr * self.factor ** (iteration / self.every)


@naming_unknown_settings
@dataclass(frozen=True)
class CosineDecay:
    """A rate that climbs to `lr` over `warmup` updates, then falls to `final` at `steps`."""

    lr: float
    steps: int
    _: KW_ONLY
    final: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        require_number("lr", self.lr)
        require_number("steps", self.steps)
        require_number("final", self.final, zero=True)
        require_number("warmup", self.warmup, zero=True, below=self.steps)

    def __call__(self, iteration: int) -> float:
        if iteration < self.warmup:
            return self.lr * (iteration + 1) / self.warmup
        done = min((iteration - self.warmup) / (self.steps - self.warmup), 1)
        return self.final + (self.lr - self.final) * (1 + math.cos(math.pi * done)) / 2
