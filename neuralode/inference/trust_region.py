"""SciPy's trust-region solver, kept well scaled and away from points where a solve fails."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from neuralode.inference.residuals import Residuals
from neuralode.problems.failures import SolverError
from neuralode.training.allowance import Allowance, TooCostly
from neuralode.training.kinks import STALLED, look_past_kink
from neuralode.training.objective import NEGLIGIBLE, Evaluation
from neuralode.training.optimizer import Stop

BLOCKED = "Every better point that was tried failed."
_TRIALS_PER_SCALING = 40
# The residuals are at a minimum if their cosine with every column of the Jacobian is below this.
_ORTHOGONAL = 1e-3


class Iterate(NamedTuple):
    x: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    work: int  # of the residuals alone

    @property
    def squares(self) -> float:
        return float(self.residuals @ self.residuals)


class TrustRegion:
    """Minimises the sum of squares of the residuals plus `offset`. `best` is the latest iterate."""

    def __init__(
        self,
        residuals: Residuals,
        start: Iterate,
        maxiters: int,
        ftol: float,
        offset: np.ndarray | float = 0.0,
        callback: Callable[[Iterate, int], bool] | None = None,
    ) -> None:
        self.residuals, self.offset, self.callback = residuals, offset, callback
        self.maxiters, self.ftol = maxiters, ftol
        self.best = start._replace(residuals=start.residuals + offset)
        self.history = [self.best.squares]
        bounds: tuple[np.ndarray | float, np.ndarray | float] = residuals.parameters.bounds or (
            -np.inf,
            np.inf,
        )
        self.lower, self.upper = bounds
        self.failure = ""  # why a trial of the latest round failed
        self.allowance = Allowance()

    def run(self, past_kinks: bool = True) -> tuple[bool, str]:
        """Whether it converged, and why it ended."""
        try:
            self._check_limit()
            while not self._settled() or (past_kinks and self._followed_a_kink()):
                pass
        except Stop as stop:
            return False, stop.message
        if self.failure and not self._stationary():
            return False, f"{BLOCKED} {self.failure}"
        return True, "The sum of squares has stopped falling."

    def _settled(self) -> bool:
        if not self._round(cautious=True):
            return False
        if self._stationary():
            return True
        before = self.best.squares  # caution may have held back a parameter that must grow vastly
        self._round(cautious=False)
        return not self.allowance.held_back and self.best.squares >= before * (
            1 - max(self.ftol, 1e-6)
        )

    def _followed_a_kink(self) -> bool:
        """Whether it had stalled on a kink, and has now gone down along it."""
        before = self.best
        while not (self.failure or self._stationary()) and (lower := self._lower_on_kink()):
            self._accept(lower)
        return self.best is not before

    def _lower_on_kink(self) -> Iterate | None:
        lengths = np.linalg.norm(self.best.jacobian, axis=0)
        modest = np.maximum(abs(self.best.x), 1)
        unit = np.minimum(np.sqrt(self.best.squares) / np.maximum(lengths, 1e-150), modest)
        origin, parameters = self.best.x, self.residuals.parameters

        def scaled(point: Iterate) -> Evaluation:
            gradient = 2 * point.jacobian.T @ point.residuals * unit
            return Evaluation(1 + (point.x - origin) / unit, point.squares, gradient, (point,))

        def probe(z: np.ndarray) -> Evaluation | None:
            x = parameters.clip(origin + (z - 1) * unit)
            try:
                return scaled(self._iterate(x, *self._values(x)))
            except (SolverError, FloatingPointError, TooCostly):
                return None

        lower, undecided = look_past_kink(
            probe, lambda _, direction: parameters.blocked(origin, direction), scaled(self.best)
        )
        if undecided:
            raise Stop(STALLED)
        return None if lower is None else cast(Iterate, lower.extras[0])

    def _stationary(self) -> bool:
        x, residuals, jacobian, _ = self.best
        slope, lengths = jacobian.T @ residuals, np.linalg.norm(jacobian, axis=0)
        room = np.where(slope > 0, x - self.lower, self.upper - x)
        least = _ORTHOGONAL * np.linalg.norm(residuals)
        with np.errstate(invalid="ignore"):
            return not np.any((abs(slope) > least * lengths) & (room * lengths > least))

    def _round(self, cautious: bool) -> bool:
        """Run SciPy's solver for a while, in units taken here. Returns whether it converged."""
        from scipy.optimize import least_squares

        origin, size = self.best.x, np.sqrt(self.best.squares)
        if not np.any(self.best.jacobian.T @ self.best.residuals):
            return True
        # A unit changes the residuals by their own size. Where they hardly respond, as to a
        # saturated neuron, that would be a wild step.
        modest, lengths = np.maximum(abs(origin), 1), np.linalg.norm(self.best.jacobian, axis=0)
        unit = np.divide(size, lengths, out=modest.copy(), where=lengths > 0)
        unit = np.minimum(unit, modest) if cautious else unit
        start = np.full(len(origin), len(origin) ** -0.5)  # its norm is SciPy's first radius
        self.failure, calls = "", iter([self.best.residuals])
        self.allowance.held_back = False

        def scaled(z: np.ndarray) -> np.ndarray:
            known = next(calls, None)
            x = np.clip(origin + (z - start) * unit, self.lower, self.upper)
            return (self._trial(x) if known is None else known) / size

        def slopes(z: np.ndarray) -> np.ndarray:  # asked for only at accepted points
            return self.best.jacobian * (unit / size)

        with np.errstate(all="ignore"):
            result = least_squares(
                scaled,
                start,
                slopes,
                tuple(start + (side - origin) / unit for side in (self.lower, self.upper)),
                ftol=self.ftol,
                xtol=np.sqrt(self.ftol) / 100,
                gtol=1e-15,
                x_scale=1.0,
                max_nfev=_TRIALS_PER_SCALING,
            )
        return result.status > 0 or self.best.x is origin

    def _trial(self, x: np.ndarray) -> np.ndarray:
        """The residuals at `x`, which is accepted if it is better. From NaN, SciPy backs away."""
        try:
            values, work = self._values(x)
            if not values @ values < self.best.squares:
                if values @ values > (1 + NEGLIGIBLE) * self.best.squares:
                    self.allowance.held_back = False
                return values
            better = self._iterate(x, values, work)
        except TooCostly:
            pass
        except (SolverError, FloatingPointError) as error:
            self.failure, self.allowance.held_back = str(error), False
        else:
            self._accept(better)
            return values
        return np.full(len(self.best.residuals), np.nan)

    def _values(self, x: np.ndarray) -> tuple[np.ndarray, int]:
        values, work = self.allowance.attempt(partial(self.residuals.values, x), self.best.work)
        return _finite(values + self.offset, "A residual"), work

    def _iterate(self, x: np.ndarray, values: np.ndarray, work: int) -> Iterate:
        return Iterate(x, values, _finite(self.residuals.jacobian(x), "A derivative"), work)

    def _accept(self, better: Iterate) -> None:
        self.history.append(better.squares)
        self.best = better
        self.allowance.advance()
        if self.callback is not None and self.callback(better, len(self.history) - 1):
            raise Stop("The callback asked to stop.")
        self._check_limit()

    def _check_limit(self) -> None:
        if len(self.history) > self.maxiters:
            raise Stop(f"Reached maxiters={self.maxiters}.")


def _finite(values: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise FloatingPointError(f"{name} is not finite.")
    return values
