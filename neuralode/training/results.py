"""What a fit reports: to its callback, on the terminal, and at its end."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from neuralode.arguments import called
from neuralode.tracing import trees
from neuralode.tracing.devices import to_host
from neuralode.tracing.tracer import Tracer
from neuralode.training.objective import Evaluation
from neuralode.training.parameters import Parameters, entry_names, inexact_leaf

if TYPE_CHECKING:
    from tqdm import tqdm

MOST_LISTED = 12  # numbers of one array; a larger one gets a single row
MOST_ROWS = 60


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


def short_name(path: str) -> str:
    """`net.w[0]` for `p0['net']['w'][0]`. Without a first key, it starts with `p`."""
    name = re.sub(r"\[(['\"])(.*?)\1\]", r".\2", path.removeprefix("p0"))
    return name[1:] if name.startswith(".") else f"p{name}"


def named_leaves(tree: trees.Tree) -> Iterator[tuple[int, str, Tracer]]:
    """The place, name and value of each floating or complex leaf."""
    leaves, structure = trees.flatten(tree)
    for index, (path, leaf) in enumerate(zip(trees.paths(structure), leaves)):
        if (x := inexact_leaf(leaf)) is not None:
            yield index, short_name(path), x


def table(tree: trees.Tree, errors: Sequence[str] = ()) -> str:
    """A row for each number, with its entry of `errors` if there are any."""
    rows, start = [("parameter", "value", "standard error" * bool(errors))], 0
    for _, name, leaf in named_leaves(tree):
        values = np.concatenate([np.ravel(to_host(part)) for part in leaf.parts])
        own = errors[start : start + len(values)] or [""] * len(values)
        if len(values) > MOST_LISTED:
            rows.append((name, f"{' × '.join(map(str, leaf.shape))} numbers", ""))
        else:
            rows += zip(entry_names(name, leaf), (f"{x:.6g}" for x in values), own)
        start += len(values)
    if len(rows) > MOST_ROWS + 1:
        rows[MOST_ROWS:] = [(f"and {len(rows) - MOST_ROWS} more", "", "")]
    first, second, third = (max(map(len, column)) for column in zip(*rows))
    return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}".rstrip() for a, b, c in rows)
