"""A pandas Series in traced code: its values are a tracer, and its labels mean what pandas says."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuralode.tracing.devices import is_device_array
from neuralode.tracing.tracer import HANDLERS, Tracer, dispatch, implements, lift, unsupported

# Beyond this, numbers as labels are taken to list the rows of a table, and the Series is an array.
MOST_NUMBERED = 64
_SKIPPING = {"sum": np.nansum, "mean": np.nanmean, "max": np.nanmax, "min": np.nanmin}
_SKIPPING |= {"var": np.nanvar, "std": np.nanstd}
_SELECTING = ("head", "tail", "drop", "take", "sort_index", "rename", "reset_index")
_ELEMENTWISE = {"abs": np.abs, "pow": np.power, "clip": np.clip, "round": np.round, "copy": np.copy}
_OPERATORS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"pow": np.power, "mod": np.remainder, "floordiv": np.floor_divide, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}


def _is_series(x: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(x) in (TracedSeries, getattr(pandas, "Series", None))


def _bare(x: Any) -> Any:
    return x.values if type(x) is TracedSeries else x.to_numpy() if _is_series(x) else x


@implements("labelled")
def _combined(function: np.ufunc, *operands: Any) -> object:
    """A ufunc, with the Series among its operands aligned."""
    indices = [x.index for x in operands if _is_series(x)]
    if not indices:
        return HANDLERS[function](*operands)
    index, values = indices[0], list(map(_bare, operands))
    if not all(index.equals(other) for other in indices):
        index, *orders = index.join(indices[1], how="outer", return_indexers=True)
        for k, order in enumerate(orders):
            if order is not None:
                values[k] = np.where(order < 0, np.nan, lift(values[k])[order])
    result = HANDLERS[function](*values)
    return TracedSeries(result, index) if getattr(result, "shape", ()) == index.shape else result


class _Indexer:
    """Reads and writes through `.loc`, `.iloc` or plain brackets, at the places pandas picks."""

    def __init__(self, series: "TracedSeries", kind: str = "") -> None:
        self._series, places = series, series.places()
        self._places = getattr(places, kind) if kind else places

    def _find(self, key: Any) -> Any:
        mask = _bare(key)
        if type(mask) is Tracer:
            key = HANDLERS["known"](mask, "Choosing rows of a Series")
        return self._places[key]

    def __getitem__(self, key: object) -> object:
        return self._series.at_places(self._find(key))

    def __setitem__(self, key: object, new: object) -> None:
        places = self._find(key)
        if _is_series(new) and _is_series(places):
            new = new[places.index]  # type: ignore[index]
        self._series.values[_bare(places)] = _bare(new)


class TracedSeries:
    """What of a Series can be traced. Anything else that pandas has is refused by name."""

    __pandas_priority__ = Tracer.__pandas_priority__ + 1
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Tracer, index: Any, name: Hashable = None) -> None:
        vars(self).update(values=values, index=index, name=name)

    values: Tracer
    index: Any
    name: Hashable

    def places(self) -> Any:
        return sys.modules["pandas"].Series(np.arange(len(self.index)), self.index)

    def at_places(self, places: Any) -> object:
        found = self.values[_bare(places)]
        return TracedSeries(found, places.index, self.name) if _is_series(places) else found

    def __getitem__(self, key: object) -> object:
        return _Indexer(self)[key]

    def __setitem__(self, key: object, new: object) -> None:
        _Indexer(self)[key] = new

    def __setattr__(self, name: str, new: object) -> None:
        self[name] = new

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Tracer]:
        return iter(self.values)

    def __contains__(self, label: object) -> bool:
        return label in self.index

    def __bool__(self) -> bool:
        raise ValueError("The truth of a Series is ambiguous. Use .any() or .all().")

    def __repr__(self) -> str:
        return f"Series({self.values!r}, {self.index!r})"

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        return self.values.__array__(*args, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> object:
        if method == "__call__" and not options and ufunc in HANDLERS:
            return _combined(ufunc, *args)
        return self.values.__array_ufunc__(ufunc, method, *map(_bare, args), **options)

    def __array_function__(
        self, function: Any, types: object, args: Sequence[Any], options: dict[str, Any]
    ) -> object:
        name = (
            function.__name__.removeprefix("a")
            if function in (np.amax, np.amin)
            else function.__name__
        )
        if args[0] is self and name in _SKIPPING:  # NumPy calls the method, with its own defaults
            return dispatch(_SKIPPING[name], self.values, *args[1:], **options)
        if args[0] is self and name in ("clip", "round", "cumsum"):
            return getattr(self, name)(*args[1:], **options)
        return dispatch(function, *map(_bare, args), **options)

    def _reduced(self, name: str, skipna: bool = True, **options: object) -> Tracer:
        if name in ("var", "std"):
            options.setdefault("ddof", 1)
        return dispatch(_SKIPPING[name] if skipna else getattr(np, name), self.values, **options)

    def _like(self, values: Tracer) -> "TracedSeries":
        return TracedSeries(values, self.index, self.name)

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Tracer:
        return self.values.copy() if dtype in (None, float) else self.values.astype(dtype)

    def astype(self, dtype: Any) -> "TracedSeries":
        return self._like(self.values.astype(dtype))

    def keys(self) -> Any:
        return self.index

    def items(self) -> Iterator[tuple[Hashable, Tracer]]:
        return zip(self.index, self.values)

    def to_dict(self) -> dict[Hashable, Tracer]:
        return dict(self.items())

    def get(self, label: object, default: object = None) -> object:
        return self[label] if label in self.index else default

    def isna(self) -> Any:
        return self != self

    def notna(self) -> Any:
        return self == self

    def dropna(self) -> object:
        return self[self.notna()]

    def fillna(self, value: Any) -> "TracedSeries":
        return self._like(dispatch(np.where, self.isna().values, value, self.values))

    def cumsum(self) -> "TracedSeries":
        totals = dispatch(np.cumsum, self.fillna(0).values)
        return self._like(dispatch(np.where, self.isna().values, np.nan, totals))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("loc", "iloc", "at", "iat"):
            return _Indexer(self, name)
        if name in _SKIPPING:
            return partial(self._reduced, name)
        if name in _SELECTING:
            return lambda *a, **k: self.at_places(getattr(self.places(), name)(*a, **k))
        if name in _ELEMENTWISE:
            return lambda *a: self._like(dispatch(_ELEMENTWISE[name], self.values, *a))
        if name == "dot":
            return partial(_combined, np.matmul, self)
        if name in ("shape", "size", "ndim", "dtype", "tolist", "any", "all"):
            return getattr(self.values, name)
        if hasattr(sys.modules["pandas"].Series, name):
            unsupported(f"pandas.Series.{name}")
        return self[name] if name in self else getattr(self.values, name)


def _operator(function: np.ufunc, reflected: bool) -> Callable[..., object]:
    return lambda *operands: _combined(function, *operands[:: -1 if reflected else 1])


for _name, _function in _OPERATORS.items():
    setattr(TracedSeries, f"__{_name}__", _operator(_function, False))
    if _function.nin == 2 and not hasattr(object, f"__{_name}__"):
        setattr(TracedSeries, f"__r{_name}__", _operator(_function, True))


class Labels(NamedTuple):
    """The index and the name of a Series in a tree, where its values are one leaf."""

    labels: tuple[Hashable, ...]
    levels: tuple[Hashable, ...]  # the names of the index
    name: Hashable
    are_names: bool

    def attach(self, values: Any) -> object:
        """The Series of `values`, or those alone if they are no vector with one for each label."""
        if getattr(values, "shape", None) != (len(self.labels),):
            return values
        pandas = sys.modules["pandas"]
        index = pandas.Index(list(self.labels)).set_names(self.levels)
        if type(values) is Tracer or is_device_array(values):
            return TracedSeries(values, index, self.name)  # type: ignore[arg-type]
        return pandas.Series(values, index, name=self.name)

    def aligned(self, other: Any) -> object:
        """The values of `other` in the order of these labels, if it is a Series or a dict."""
        if labels_of(other) is None and not isinstance(other, dict):
            return other
        if _is_series(other) and tuple(other.index) == self.labels:
            return _bare(other)
        if set(other.keys()) != set(self.labels):
            raise ValueError(f"Expected the labels {self.labels}, but got {tuple(other.keys())}.")
        return np.stack([other[label] for label in self.labels])


def labels_of(value: Any) -> Labels | None:
    """Those of a Series of numbers, unless they only count or date its rows."""
    if not _is_series(value) or not len(value):
        return None
    index = value.index
    are_names = index.dtype.kind not in "iufMm"
    if not are_names and (
        len(index) > MOST_NUMBERED
        or index.dtype.kind not in "iu"
        or np.array_equal(index, range(len(index)))
    ):
        return None
    if value.dtype.kind not in "biufc" and any(isinstance(x, str) for x in value):
        return None
    return Labels(tuple(index), tuple(index.names), value.name, are_names)


def leaf_of(series: Any) -> object:
    """The values of a Series, as one array."""
    values = _bare(series)
    return np.stack(list(values)) if values.dtype == object else values


implements("series")(_bare)
