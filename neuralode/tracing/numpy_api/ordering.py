"""Sorting and searching."""

import numpy as np

from neuralode.errors import NeedsValues
from neuralode.tracing.numpy_api.arithmetic import inexact, seam, where
from neuralode.tracing.numpy_api.foreign import require_values
from neuralode.tracing.numpy_api.indexing import gather_rows, take_along_axis
from neuralode.tracing.numpy_api.joining import stack
from neuralode.tracing.numpy_api.reductions import axes_of, keeping, merged_last
from neuralode.tracing.numpy_api.shapes import moveaxis, on_axis
from neuralode.tracing.promotion import promote
from neuralode.tracing.tracer import HANDLERS, ArrayLike, Axis, Tracer, implements, lift

MAX_SORTED = 1024  # a staged sort compares every pair
MAX_SCANNED = 16  # longer tables are searched by bisection


def _precedes(x: Tracer, y: Tracer) -> Tracer:
    """`x < y`, with NaN last."""
    return (x < y) | ((y != y) & (x == x))


@implements(np.argsort, ".argsort")
def _argsort(
    a: ArrayLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tracer:
    x, k = on_axis(a, axis)
    if (contents := x.known()) is not None:
        return lift(np.argsort(contents, k, kind="stable"))
    if x.shape[k] > MAX_SORTED:
        raise NeedsValues(
            f"Sorting more than {MAX_SORTED} elements cannot be compiled.",
            "Sort outside the compiled function.",
        )
    x, order = moveaxis(x, k, -1), np.arange(x.shape[k])
    mine, other = x[..., :, None], x[..., None, :]
    ahead = where(order < order[:, None], ~_precedes(mine, other), _precedes(other, mine))
    ranks = ahead.sum(-1)
    return moveaxis(where(ranks[..., None, :] == order[:, None], order, 0).sum(-1), -1, k)


@implements(np.sort)
def _sort(
    a: ArrayLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tracer:
    x, k = on_axis(a, axis)
    return take_along_axis(x, _argsort(seam(x), k), k)


@implements(".sort")
def _sort_in_place(x: Tracer, axis: int = -1, kind: str | None = None) -> None:
    x[...] = _sort(x, axis)


@implements(np.quantile)
def _quantile(a: ArrayLike, q: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    x, levels = inexact(a), np.asarray(require_values(lift(q), "A quantile's level").tolist())
    if not lift(q).is_constant or levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"Quantiles take constant levels between 0 and 1, not {q}.")
    axes = axes_of(x, axis)
    ordered = _sort(merged_last(x, axes))
    top = ordered[..., -1]

    def at(level: float) -> Tracer:
        below, share = divmod(level * (ordered.shape[-1] - 1), 1)
        value = ordered[..., int(below)]
        if share:
            value = (1 - share) * value + share * ordered[..., int(below) + 1]
        return keeping(where(top != top, top, value), x, axes, keepdims)

    return stack([at(level) for level in levels.tolist()]) if levels.ndim else at(float(levels))


@implements(np.percentile)
def _percentile(a: ArrayLike, q: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return _quantile(a, lift(q) / 100, axis, keepdims=keepdims)


@implements(np.median)
def _median(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return _quantile(a, 0.5, axis, keepdims=keepdims)


@implements(np.searchsorted, ".searchsorted")
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left") -> Tracer:
    table, x = promote(a, v)
    if side not in ("left", "right") or table.ndim != 1:
        raise ValueError('np.searchsorted takes a vector, and side="left" or side="right".')

    def passed(entry: Tracer, x: Tracer) -> Tracer:
        return _precedes(entry, x) if side == "left" else ~_precedes(x, entry)

    if table.size <= MAX_SCANNED:
        return passed(table, x[..., None]).sum(-1)
    count = lift(0)
    for bit in reversed(range(table.size.bit_length())):
        trial = HANDLERS[np.minimum](count + 2**bit, table.size)
        count = where(passed(gather_rows(table, trial - 1), x), trial, count)
    return count


@implements(np.digitize)
def _digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tracer:
    edges = lift(bins)
    rising = searchsorted(edges, x, "left" if right else "right")
    falling = edges.size - searchsorted(edges[::-1], x, "left" if right else "right")
    return where(edges[0] <= edges[-1], rising, falling)
