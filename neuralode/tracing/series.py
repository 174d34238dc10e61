"""A pandas Series in a tree: one leaf, its values, with the labels kept in the structure.

Traced code gets a real Series, of traced elements, so that labels mean what pandas says.
"""

import sys
from collections.abc import Hashable
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from neuralode.tracing.devices import is_device_array
from neuralode.tracing.ir import Var
from neuralode.tracing.tracer import Tracer

# Beyond this, numbers as labels are taken to list the rows of a table, and the Series is an array.
MOST_NUMBERED = 64


class Labels(NamedTuple):
    """The index and the name of a Series."""

    labels: tuple[Hashable, ...]
    levels: tuple[Hashable, ...]  # the names of the index
    name: Hashable
    are_names: bool

    def attach(self, values: Any) -> object:
        """The Series of `values`, or those alone if they are no vector with one for each label."""
        if getattr(values, "shape", None) != (len(self.labels),):
            return values
        pandas, vector = sys.modules["pandas"], values
        if type(values) is Tracer or is_device_array(values):
            values = np.empty(len(self.labels), object)
            has_ended = any(
                type(x) is Var and not x.trace.active for x in getattr(vector, "_parts", ())
            )
            for k, element in enumerate(() if has_ended else vector):
                values[k] = element
        index = pandas.Index(list(self.labels)).set_names(self.levels)
        series = pandas.Series(values, index, values.dtype, self.name)
        if vector is not values:
            # Stacking the elements again would be an operation, in a trace that may have ended.
            vars(series)["_neuralode_vector"] = vector, list(values)
        return series

    def aligned(self, other: Any) -> object:
        """The values of `other` in the order of these labels, if it is a Series or a dict."""
        theirs = labels_of(other)
        if theirs is None and not isinstance(other, dict):
            return other
        if theirs is not None and theirs.labels == self.labels:
            return labelled_values(other)
        if set(other.keys()) != set(self.labels):
            raise ValueError(f"Expected the labels {self.labels}, but got {tuple(other.keys())}.")
        return np.stack([other[label] for label in self.labels])


def labels_of(value: Any) -> Labels | None:
    """Those of a Series of numbers, unless they only count or date its rows."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) is not getattr(pandas, "Series", None) or value.empty:
        return None
    index = value.index
    are_names = index.dtype.kind not in "iufMm"
    if not are_names and (
        len(index) > MOST_NUMBERED
        or index.dtype.kind not in "iu"
        or index.equals(pandas.RangeIndex(len(index)))
    ):
        return None
    if value.dtype.kind not in "biufc" and any(isinstance(x, str) for x in value):
        return None
    return Labels(tuple(index), tuple(index.names), value.name, are_names)


def labelled_values(series: Any) -> object:
    """The leaf of a Series that has `Labels`."""
    values = series.to_numpy()
    if values.dtype != object:
        return values
    vector, elements = vars(series).get("_neuralode_vector", (None, ()))
    if len(elements) == len(values) and all(map(is_, elements, values)):
        return vector
    return np.stack(list(values))
