"""Constraints on parameters, kept by a change of variables that the loss never sees."""

from dataclasses import dataclass

import numpy as np

from neuralode.nn.activations import sigmoid


class Constraint:
    """A rising map from the free variable that an optimiser moves to a parameter's value."""

    def value(self, free: np.ndarray) -> np.ndarray:
        """The parameter. This is traced: a tracer is typed as the array that it mimics."""
        raise NotImplementedError

    def free(self, value: np.ndarray) -> np.ndarray:
        """The inverse of `value`: not finite where the constraint is broken."""
        raise NotImplementedError

    def slope(self, free: np.ndarray) -> np.ndarray:
        """The derivative of `value`."""
        raise NotImplementedError

    def log_slope(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of `slope`, which turns a density into the free variable's, and its own."""
        raise NotImplementedError


@dataclass(frozen=True)
class Frozen:
    """Keep this part of the tree at its starting value."""


@dataclass(frozen=True)
class Positive(Constraint):
    """Keep values above zero by fitting their logarithms, which also evens out their scales."""

    def value(self, free: np.ndarray) -> np.ndarray:
        return np.exp(free)

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(value)

    def slope(self, free: np.ndarray) -> np.ndarray:
        return np.exp(free)

    def log_slope(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return free, np.ones_like(free)


@dataclass(frozen=True)
class Between(Constraint):
    """Keep values between two finite numbers by fitting their logits."""

    lower: float
    upper: float

    def __post_init__(self) -> None:
        if not -np.inf < self.lower < self.upper < np.inf:
            raise ValueError(
                f"Between needs finite limits with lower < upper, not {self.lower} and "
                f"{self.upper}. For a limit on one side use Positive() or bounds=."
            )

    def value(self, free: np.ndarray) -> np.ndarray:
        return self.lower + (self.upper - self.lower) * sigmoid(free)

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(value - self.lower) - np.log(self.upper - value)

    def slope(self, free: np.ndarray) -> np.ndarray:
        return (self.upper - self.lower) * sigmoid(free) * sigmoid(-free)

    def log_slope(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.log(self.upper - self.lower) + free - 2 * np.logaddexp(0, free), -np.tanh(
            free / 2
        )
