"""Sums over the rows or columns of a list of entries, by gathering, which suits a GPU."""

from collections.abc import Callable

import numpy as np

from neuralode.linalg.sparse_lu.supernodes import ranges
from neuralode.linalg.sparse_lu.tiles import NONE, picked
from neuralode.tracing import tnp
from neuralode.tracing.tracer import Tracer


class EntryGroups:
    """Entry k is in the group `owners[k]`. The few long groups have a table of their own."""

    def __init__(self, owners: np.ndarray, count: int) -> None:
        lengths = np.bincount(owners, minlength=count)
        falling = np.sort(lengths)[::-1]
        width = falling[np.argmin(count * falling + np.arange(count) * falling[0])]
        self.is_long = lengths > width
        self.place = np.where(self.is_long, np.cumsum(self.is_long) - 1, NONE)
        self.short = np.full((max(width, 1), count), NONE, np.int32)
        self.long = np.full((self.is_long.sum(), falling[0]), NONE, np.int32)
        entries, (group, k) = np.argsort(owners, kind="stable"), ranges(lengths)
        apart = self.is_long[group]
        self.short[k[~apart], group[~apart]] = entries[~apart]
        self.long[self.place[group[apart]], k[apart]] = entries[apart]

    def sums(self, entries: Tracer) -> Tracer:
        return self._reduced(entries, tnp.sum)

    def sizes(self, entries: Tracer) -> Tracer:
        """The largest magnitude in each group."""
        return self._reduced(abs(entries), tnp.max)

    def _reduced(self, entries: Tracer, reduce: Callable[[Tracer, int], Tracer]) -> Tracer:
        result = reduce(picked(entries, self.short), 0)
        if not len(self.long):
            return result
        return result + picked(reduce(picked(entries, self.long), 1), self.place)
