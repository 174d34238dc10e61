"""Saving a run as it goes, and finding it again."""

import os
import re
import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from neuralode.storage import load, save
from neuralode.tracing.trees import Tree
from neuralode.training.optimizer import Optimizer

_KIND = "sciml_train checkpoint"
_PATIENCE = 20  # work between two saves, in units of the time that one takes


class Checkpoint:
    """A file that holds the state of a run of these `optimizers`. The `facts` must not change."""

    def __init__(
        self, path: str | os.PathLike[str], optimizers: Sequence[Optimizer], facts: list[str]
    ) -> None:
        self._path = path
        self._description = [" then ".join(opt.describe() for opt in optimizers), *facts]
        self._optimizers = " then ".join(opt.pattern() for opt in optimizers)
        self._due = 0.0

    def read(self) -> dict[str, Any] | None:
        """The saved state, or `None` if there is no file yet."""
        if not os.path.exists(self._path):
            return None
        saved = load(self._path)
        remedy = "Choose another path, or delete the file to start afresh."
        if not isinstance(saved, dict) or str(saved.get("kind")) != _KIND:
            raise ValueError(f"{self._path} is no checkpoint of sciml_train. {remedy}")
        run = list(saved["run"])
        if run and re.fullmatch(self._optimizers, run[0]):
            run[0] = self._description[0]
        for theirs, ours in zip_longest(run, self._description, fillvalue="nothing"):
            if theirs != ours:
                raise ValueError(
                    f"{self._path} belongs to a different fit: it has {theirs} where this one "
                    f"has {ours}. {remedy}"
                )
        return saved["state"]

    @property
    def due(self) -> bool:
        """Whether a save now would keep saving to about 5% of the time."""
        return time.perf_counter() >= self._due

    def write(self, state: dict[str, object], minimizer: Tree) -> None:
        """Replace the file. `minimizer` is there for whoever opens it with `load`."""
        began = time.perf_counter()
        contents = {"kind": _KIND, "run": self._description, "state": state, "p": minimizer}
        save(self._path, contents)
        ended = time.perf_counter()
        self._due = ended + _PATIENCE * (ended - began)
