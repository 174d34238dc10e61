"""Minibatches, epoch after epoch, from a position that a checkpoint can hold."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

Batch = tuple[object, ...]
Position = tuple[int, int]  # an epoch, and the number of a batch in it


class Batches:
    """The user's `data`: a re-iterable of batches, or a function from the epoch to an iterable."""

    def __init__(self, data: Any, epochs: int | None) -> None:
        self._is_function = callable(data) and not isinstance(data, Iterable)
        iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not self._is_function and (not iterable or isinstance(data, (Iterator, dict, str))):
            raise TypeError(
                f"data is a {type(data).__name__}, which cannot give its batches again in each "
                "epoch. Pass a list of batches, or a function from the epoch to its batches."
            )
        self._data, self._epochs = data, epochs

    def of_epoch(self, epoch: int) -> Iterator[Batch]:
        """The arguments for each call of the loss. Past the last epoch, that one is repeated."""
        if self._epochs is not None:
            epoch = max(min(epoch, self._epochs - 1), 0)
        empty = True
        for batch in self._data(epoch) if self._is_function else self._data:
            empty = False
            yield tuple(batch) if isinstance(batch, tuple) else (batch,)
        if empty:
            raise ValueError(
                f"data gave no batches in epoch {epoch}. If it reads from a generator, make a new "
                "one for each epoch."
            )

    def following(self, position: Position) -> Iterator[tuple[Position, Batch]]:
        """Every batch from `position` on, without end."""
        first_epoch, skipped = position
        for epoch in count(first_epoch):
            for index, batch in islice(enumerate(self.of_epoch(epoch)), skipped, None):
                yield (epoch, index), batch
            skipped = 0
