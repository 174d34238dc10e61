"""The signs of eigenvectors, which LAPACK changes with the last bit of a matrix, and we fix."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from neuralode.tracing.adapting.sessions import open_sessions
from neuralode.tracing.adapting.stores import ObjectStore
from neuralode.tracing.tracer import Tracer

LEADING = 0.37  # of the largest entry. Not 1: in a symmetric model, two often tie for that.
# Of the columns with these numbers, those to reverse. A sign-free result survives them all.
REVERSALS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda k: k >= 0,
    lambda k: k % 2 == 0,
    lambda k: k % 4 < 2,
)
DEPENDS_ON_SIGNS = (
    "The function's result depends on the signs of eigenvectors. Traced, each vector's first entry "
    f"that reaches {LEADING:.0%} of its largest is positive, so a plain call may give another "
    "result. Fix the signs yourself, as in v * np.sign(v[0])."
)
_Vectors = TypeVar("_Vectors", Tracer, np.ndarray)


def is_reversed(vectors: _Vectors) -> _Vectors:
    """For each column, whether the first entry that is `LEADING` is negative."""
    size, rows = abs(vectors), np.arange(vectors.shape[-2])[:, None]
    is_large = size >= LEADING * np.max(size, -2, keepdims=True, initial=0)
    first = np.min(np.where(is_large, rows, len(rows)), -2, keepdims=True, initial=len(rows))
    return ((rows == first) & (vectors < 0)).any(-2, keepdims=True)


def note_eigenvectors() -> None:
    """Tell the running calls that their check against plain Python must allow for signs."""
    for session in open_sessions():
        session.has_eigenvectors = True


class FixedSigns:
    """Substitutes for the libraries' `eigh`, which give this thread our signs, or a `reversal`."""

    def __init__(self, reversal: Callable[[np.ndarray], np.ndarray] | None) -> None:
        self._reversal, self._thread = reversal, threading.get_ident()
        modules = filter(None, map(sys.modules.get, ("numpy.linalg", "scipy.linalg")))
        self._stores = [ObjectStore(vars(module), ["eigh"]) for module in modules]
        self._originals = [store.contents()["eigh"] for store in self._stores]

    def places(self) -> Iterator[tuple[ObjectStore, Hashable, object]]:
        return ((store, "eigh", self(x)) for store, x in zip(self._stores, self._originals))

    def __call__(self, function: Any) -> object:
        """The substitute for a value, which is itself unless it is one of those functions."""
        if not any(function is original for original in self._originals):
            return function

        def eigh(*args: object, **options: object) -> object:
            result = function(*args, **options)
            if threading.get_ident() == self._thread and isinstance(result, tuple):
                self._fix(result[1])
            return result

        return eigh

    def _fix(self, vectors: np.ndarray) -> None:
        if vectors.dtype.kind == "f":
            flips = is_reversed(vectors)
            if self._reversal is not None:
                flips = flips ^ self._reversal(np.arange(vectors.shape[-1]))
            np.negative(vectors, out=vectors, where=flips)
