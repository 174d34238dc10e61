"""Combining values into the places that an index names: the `at` of ufuncs, and `bincount`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from neuralode.errors import NeedsValues
from neuralode.tracing import tnp
from neuralode.tracing.devices import to_host
from neuralode.tracing.ir import INT64
from neuralode.tracing.numpy_api.arithmetic import inexact, where
from neuralode.tracing.numpy_api.foreign import StoredInConstant
from neuralode.tracing.numpy_api.indexing import (
    _checked,
    _is_basic,
    _items,
    _select,
    _storable,
    gather_rows,
)
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.control import for_loop
from neuralode.tracing.primitives.custom import Rule
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Index, Tracer, implements, lift

MAX_COMPARED = 2**12  # pairs of a row and an index; with more, the indices are taken in turn


def _sums(terms: Tracer, rows: Tracer | np.ndarray, count: int) -> Tracer:
    index = lift(rows).value
    return terms.map_parts(lambda v: arrays.scatter_add(v, index, count))


@implements(np.add.at)
def _add_at(x: Tracer | np.ndarray, index: Index, terms: ArrayLike) -> None:
    if type(x) is not Tracer:
        raise StoredInConstant
    items, terms = _items(index), _storable(x, terms)
    if _is_basic(items):
        x[index] += terms
        return
    selection = _select(x, items)
    sums = _sums(selection.as_rows(terms), selection.rows.reshape(-1), selection.table_shape[0])
    selection.replace(selection.table() + sums)


@implements(np.subtract.at)
def _subtract_at(x: Tracer | np.ndarray, index: Index, terms: ArrayLike) -> None:
    _add_at(x, index, -lift(terms))


def _extremes_of_known(kind: str, table: Tracer, rows: np.ndarray, new: Tracer) -> Tracer:
    """Rows with about as many candidates share one reduction, so there are few of those."""
    candidates, owners = tnp.concatenate([table, new]), np.append(np.arange(len(table)), rows)
    order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners)
    starts, widths = np.cumsum(sizes) - sizes, 2 ** np.ceil(np.log2(sizes)).astype(int)
    pieces = []
    for width in np.unique(widths):
        chosen, places = widths == width, np.arange(width)
        is_filled = places < sizes[chosen, None]
        group = gather_rows(candidates, order[starts[chosen, None] + places * is_filled])
        if group.dtype.kind == "f":  # a repeated candidate would take too large a share of a tie
            is_filled = is_filled.reshape(is_filled.shape + (1,) * (table.ndim - 1))
            group = where(is_filled, group, -np.inf if kind == "max" else np.inf)
        pieces.append(getattr(group, kind)(1))
    return gather_rows(tnp.concatenate(pieces), np.argsort(np.argsort(widths, kind="stable")))


class _ScatteredExtreme(Rule):
    """(table, rows, new) → each row's "max" or "min" with the `new` rows that are sent to it."""

    def __init__(self, kind: str) -> None:
        self.key = self.kind = kind
        self.name = f"{kind}imum.at"

    def primal(self, *args: Tracer) -> list[Tracer]:
        table, rows, new = args
        if (known := rows.known()) is not None:
            return [_extremes_of_known(self.kind, table, to_host(known), new)]
        better = tnp.maximum if self.kind == "max" else tnp.minimum
        if len(table) * len(rows) <= MAX_COMPARED:
            hits = np.arange(len(table))[:, None] == rows
            offered = where(hits.reshape(hits.shape + (1,) * (new.ndim - 1)), new, table[:, None])
            return [better(table, getattr(offered, self.kind)(1))]
        best = Ref.new(table.shape, table.dtype)
        best.write(table)

        def offer(k: Tracer, _: None) -> None:
            row = gather_rows(rows, k)
            best.write(better(best.read(row), gather_rows(new, k)), row)

        for_loop(0, len(rows), offer)
        return [best.read()]

    def _winners(self, table: Tracer, rows: Tracer, new: Tracer) -> tuple[Tracer, Tracer, Tracer]:
        """Which elements of `table` and of `new` are the result, and how many tie for each."""
        (best,) = self(table, rows, new)
        stays, enters = table == best, new == gather_rows(best, rows)
        ties = stays.astype(table.dtype) + _sums(enters.astype(table.dtype), rows, len(table))
        return stays, enters, ties

    def forward(
        self, active: Sequence[bool], *args: Tracer
    ) -> tuple[list[Tracer], Sequence[Tracer]]:
        return self(*args), args

    def backward(
        self, active: Sequence[bool], args: Sequence[Tracer], cotangents: Sequence[Tracer]
    ) -> list[Tracer | None]:
        stays, enters, ties = self._winners(*args)
        share = cotangents[0] / ties
        return [where(stays, share, 0), None, where(enters, gather_rows(share, args[1]), 0)]

    def tangent(self, args: Sequence[Tracer], tangents: Sequence[Tracer | None]) -> list[Tracer]:
        (stays, enters, ties), (old, _, new) = self._winners(*args), tangents
        total = tnp.zeros_like(ties) if old is None else where(stays, old, 0)
        if new is not None:
            total = total + _sums(where(enters, new, 0), args[1], len(total))
        return [total / ties]


def _extreme_at(kind: str, x: Tracer | np.ndarray, index: Index, values: ArrayLike) -> None:
    if type(x) is not Tracer:
        raise StoredInConstant
    items, values = _items(index), _storable(x, values)
    if _is_basic(items):
        x[index] = (tnp.maximum if kind == "max" else tnp.minimum)(x[index], values)
        return
    selection = _select(x, items)
    table, rows, new = selection.table(), selection.rows.reshape(-1), selection.as_rows(values)
    if not new.size:
        return
    if isinstance(rows, np.ndarray):
        selection.replace(_extremes_of_known(kind, table, rows, new))
    elif x.dtype == bool:
        flags = _ScatteredExtreme(kind)(table.astype(INT64), rows, new.astype(INT64))[0]
        selection.replace(flags != 0)
    else:
        selection.replace(_ScatteredExtreme(kind)(table, rows, new)[0])


HANDLERS[np.maximum.at] = partial(_extreme_at, "max")
HANDLERS[np.minimum.at] = partial(_extreme_at, "min")


@implements(np.bincount)
def _bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Tracer:
    bins = lift(x)
    if (known := bins.known()) is not None:
        counts = np.bincount(to_host(known), minlength=minlength)
        if weights is None:
            return lift(counts)
        bins, length = bins.astype(INT64), counts.size
    elif bins.ndim != 1 or bins.dtype.kind not in "bi":
        raise TypeError(f"bincount takes a vector of integers, not {bins!r}.")
    elif (length := int(minlength)) > 0:
        bins = bins.astype(INT64)
        bins = _checked(bins, (bins >= 0) & (bins < length)).clip(0, length - 1)
    else:
        raise NeedsValues(
            "The length of numpy.bincount's result depends on traced indices.",
            "Pass a minlength that is above them all.",
        )
    terms = tnp.ones_like(bins) if weights is None else inexact(weights)
    if terms.shape != bins.shape or terms.is_complex:
        raise ValueError(f"bincount needs real weights of shape {bins.shape}, one for each index.")
    return _sums(terms, bins, length)
