"""What a fit reports: to its callback, on the terminal, and at its end."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from neuralode.arguments import called
from neuralode.training.naming import table
from neuralode.training.objective import Evaluation
from neuralode.training.parameters import Parameters

if TYPE_CHECKING:
    from tqdm import tqdm


@dataclass
class FitResult:
    """The end of a fit. `history[i]` is the loss after `i` updates, so it starts with `p0`'s.

    `skipped` counts the batches that `skip_failures` passed over.
    """

    minimizer: Any = field(repr=False)
    minimum: float
    history: np.ndarray = field(repr=False)
    iterations: int
    converged: bool
    message: str
    skipped: int = field(default=0, kw_only=True, repr=False)

    x, fun, nit = called("minimizer"), called("minimum"), called("iterations")

    def __str__(self) -> str:
        return f"{table(self.minimizer)}\n\nloss {self.minimum:.6g}\n{self._ending()}"

    def _ending(self) -> str:
        return f"{self.iterations} iterations. {self.message}"


class TrainState:
    """An iterate, as a callback sees it. It stays valid, and its trees are built on demand."""

    def __init__(self, parameters: Parameters, point: Evaluation, iteration: int) -> None:
        self._parameters, self._point = parameters, point
        self.iteration = iteration

    @cached_property
    def p(self) -> Any:
        """The parameters."""
        return self._parameters.tree(self._point.x)

    @cached_property
    def grad(self) -> Any:
        """The gradient of the loss at `p`, with `None` for each leaf that is not fitted."""
        return self._parameters.gradient_tree(self._point.x, self._point.grad)


def progress_bar(progress: bool | str, total: int | None, done: int) -> "tqdm | None":
    """A tqdm bar, or `None`. With "auto" there is one in terminals and notebooks."""
    if progress == "auto":
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not progress:
        return None
    from tqdm import tqdm

    return tqdm(total=total, initial=done, dynamic_ncols=True)
