"""Minibatches, epoch after epoch, from a position that a checkpoint can hold."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from operator import length_hint
from typing import Any

from neuralode.tracing.trees import without_labels

Batch = tuple[object, ...]
Position = tuple[int, int]  # an epoch, and the number of a batch in it


_LEAST_CLOSING = 100
_ONCE_ONLY = (
    "cannot give its batches again in each epoch. Pass a list of batches, or a function from the "
    "epoch to its batches."
)


class Batches:
    """The user's `data`: an iterable of batches, or a function from the epoch to an iterable.

    One without a length may be endless. An iterator is one epoch, which must last the fit out.
    """

    def __init__(self, data: Any, epochs: int | None, maxiters: int | None) -> None:
        self._is_function = callable(data) and not isinstance(data, Iterable)
        iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        runs_out = isinstance(data, Iterator) and (epochs is not None or length_hint(data, -1) >= 0)
        if not self._is_function and (runs_out or not iterable or isinstance(data, (dict, str))):
            raise TypeError(f"data is a {type(data).__name__}, which {_ONCE_ONLY}")
        self._data, self._epochs = data, epochs
        self._ends = epochs is not None and maxiters is None  # or else the fit would not
        self._stream = _lasting(data) if isinstance(data, Iterator) else None
        self._latest: Batch = ()

    def _source(self, epoch: int) -> Iterable[object]:
        """Past the last epoch, that one is repeated."""
        if self._epochs is not None:
            epoch = max(min(epoch, self._epochs - 1), 0)
        return self._data(epoch) if self._is_function else self._data

    def _batches(self, source: Iterable[object], epoch: int) -> Iterator[Batch]:
        """The arguments for each call of the loss."""
        empty = True
        for batch in source:
            items = tuple(batch) if isinstance(batch, tuple) else (batch,)
            # Row numbers differ from batch to batch, and each set would be a program of its own.
            empty, self._latest = False, without_labels(items, keep_names=True)
            yield self._latest
        if empty:
            raise ValueError(
                f"data gave no batches in epoch {epoch}. If it reads from a generator, make a new "
                "one for each epoch."
            )

    def closing(self, epoch: int, updates: int) -> Iterator[Batch]:
        """Those that judge the result: one more pass, cut short if it might never end."""
        source = self._source(epoch)
        if self._stream is not None:
            source = chain([self._latest], source)
        ends = self._ends or length_hint(source, -1) >= 0
        return islice(self._batches(source, epoch), None if ends else max(updates, _LEAST_CLOSING))

    def following(self, position: Position) -> Iterator[tuple[Position, Batch]]:
        """Every batch from `position` on, without end."""
        first_epoch, skipped = position
        for epoch in count(first_epoch):
            batches = self._batches(self._stream or self._source(epoch), epoch)
            for index, batch in islice(enumerate(batches), skipped, None):
                yield (epoch, index), batch
            skipped = 0


def _lasting(stream: Iterator[object]) -> Iterator[object]:
    """The last batch comes twice: the point after its update is evaluated too."""
    given = 0
    for batch in stream:
        given += 1
        yield batch
    if given:
        yield batch
        raise ValueError(
            f"data ran out after {given} batches, before maxiters updates. It {_ONCE_ONLY}"
        )
