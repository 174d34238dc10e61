"""Forward and reverse rules of the array primitives, written with the same primitives.

`None` stands for a zero derivative.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from neuralode.tracing.ir import Primitive, Value
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.composites import own_mirrors
from neuralode.tracing.primitives.elementwise import PARTIALS, SCALE, SELECT
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind

Derivative: TypeAlias = Value | None  # a tangent or a cotangent


class Applied(NamedTuple):
    """An operation with the values it had."""

    primitive: Primitive
    args: Sequence[Value]
    params: dict[str, Any]
    out: Value


class Block(NamedTuple):
    """A cotangent that is zero outside one window, kept apart so that many sum cheaply."""

    window: arrays.Window
    value: Value


def zeros_like(value: Value) -> Value:
    return arrays.full(value.shape, 0, value.dtype)


def add(x: Value, y: Value) -> Value:
    return bind(Primitive.registry["add"], x, y)


def total(terms: Sequence[Derivative]) -> Derivative:
    """The sum of the terms that are not `None`, or `None`."""
    present = [term for term in terms if term is not None]
    return reduce(add, present) if present else None


def _times_partial(step: Applied, position: int, seed: Value) -> Derivative:
    """`seed` times the derivative of an elementwise step in one operand."""
    name, zero = step.primitive.name, seed.dtype.type(0)
    if name == "select":
        return bind(SELECT, step.args[0], *((seed, zero) if position == 1 else (zero, seed)))
    partial = PARTIALS[name][position]
    if partial is None:
        return None
    if isinstance(partial, int):
        return seed if partial == 1 else (-Tracer(seed)).value
    slope = lift(partial(Tracer(step.out), *map(Tracer, step.args))).value
    slope = arrays.cast(slope, seed.dtype)
    is_plain = isinstance(slope, np.generic) and np.isfinite(slope)
    product = (Tracer(seed) * Tracer(slope)).value if is_plain else bind(SCALE, seed, slope)
    if name in ("maximum", "minimum") or (name, position) == ("scale", 1):
        # These choose, like `select`: the operand that lost contributes nothing, even infinity.
        return bind(SELECT, (Tracer(slope) == 0).value, zero, product)
    return product


def _extreme_weights(step: Applied) -> tuple[Value, tuple[int, ...]]:
    """Each element's share in a max or a min, and the result's shape with its axes kept."""
    x, axes = Tracer(step.args[0]), step.params["axes"]
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    hits = (x == Tracer(arrays.reshape(step.out, kept))).astype(x.dtype)
    return (hits / hits.sum(axis=axes, keepdims=True)).value, kept


def _guarded(step: Applied, x: Value, y: Value, order: tuple[int, int, int]) -> Value:
    """A product like that of `step`, with its three terms in another `order`."""
    labels = tuple(step.params["labels"][k] for k in order)
    return bind(step.primitive, x, y, **step.params | {"labels": labels, "guard": True})


def push(step: Applied, tangents: Sequence[Derivative]) -> Derivative:
    """The tangent of a step's result."""
    primitive, args, params, out = step
    name = primitive.name
    if name in ("contract", "convolve"):
        (x, y), (dx, dy) = args, tangents
        if dy is not None and params["guard"]:
            dy = _guarded(step, x, dy, (0, 1, 2))
        elif dy is not None:
            dy = _guarded(step, dy, x, (1, 0, 2))
        return total([None if dx is None else _guarded(step, dx, y, (0, 1, 2)), dy])
    if name == "place":
        pieces = [zeros_like(x) if t is None else t for x, t in zip(args, tangents)]
        return bind(primitive, *pieces, **params)
    if name == "cast" or not primitive.elementwise:  # linear in the first operand
        if (first := tangents[0]) is None:
            return None
        if name == "reduce" and params["kind"] != "sum":
            return arrays.reduce(bind(SCALE, _extreme_weights(step)[0], first), params["axes"])
        return bind(primitive, first, *args[1:], **params)
    terms = [_times_partial(step, k, t) for k, t in enumerate(tangents) if t is not None]
    tangent = total(terms)
    return None if tangent is None else arrays.broadcast(tangent, out.shape)


def _pull_product(step: Applied, position: int, cotangent: Value) -> Value:
    return _guarded(step, cotangent, step.args[1 - position], (2, 1 - position, position))


def _pull_fft(step: Applied, position: int, cotangent: Value) -> Value:
    params = step.params | {"inverse": not step.params["inverse"]}
    if not params["real"]:
        return bind(step.primitive, cotangent, **params)
    # Most frequencies of a real signal stand for their negatives too.
    length = step.params["lengths"][-1]
    counts = np.full((length // 2 + 1, 1), 2, cotangent.dtype)
    counts[own_mirrors(length)] = 1
    if params["inverse"]:
        return bind(step.primitive, (Tracer(cotangent) * Tracer(1 / counts)).value, **params)
    return (Tracer(bind(step.primitive, cotangent, **params)) * Tracer(counts)).value


def _pull_reduce(step: Applied, position: int, cotangent: Value) -> Value:
    shape, axes = step.args[0].shape, step.params["axes"]
    if step.params["kind"] == "sum":
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        return arrays.broadcast(arrays.reshape(cotangent, kept), shape)
    weights, kept = _extreme_weights(step)
    product = bind(SCALE, arrays.reshape(cotangent, kept), weights)
    return bind(SELECT, (Tracer(weights) == 0).value, product.dtype.type(0), product)


def _pull_place(step: Applied, wanted: Sequence[bool], cotangent: Value) -> list[Derivative]:
    pieces = list(zip(step.args, step.params["windows"]))
    overwrites = step.params["mode"] == "set"
    covered = np.zeros(cotangent.shape if overwrites else (), bool)
    results = []
    for (piece, window), needed in zip(pieces[::-1], wanted[::-1]):
        part = arrays.block(cotangent, window, piece.shape) if needed else None
        if overwrites:
            index = arrays.as_slices(window, piece.shape)
            if part is not None and (hidden := np.array(covered[index])).any():
                part = None if hidden.all() else bind(SELECT, hidden, part.dtype.type(0), part)
            covered[index] = True
        results.append(part)
    return results[::-1]


_TRANSPOSES: dict[str, Callable[[Applied, int, Value], Derivative | Block]] = {
    "cast": lambda step, _, ct: arrays.cast(ct, step.args[0].dtype),
    "broadcast": lambda step, _, ct: arrays.unbroadcast(ct, step.args[0].shape),
    "reshape": lambda step, _, ct: arrays.reshape(ct, step.args[0].shape),
    "transpose": lambda step, _, ct: arrays.transpose(ct, np.argsort(step.params["axes"]).tolist()),
    "slice": lambda step, _, ct: Block(step.params["window"], ct),
    "gather": lambda step, _, ct: arrays.scatter_add(ct, step.args[1], step.args[0].shape[0]),
    "scatter_add": lambda step, _, ct: arrays.gather(ct, step.args[1]),
    "reduce": _pull_reduce,
    "contract": _pull_product,
    "convolve": _pull_product,
    "fft": _pull_fft,
}


def _pull_elementwise(step: Applied, position: int, cotangent: Value) -> Derivative:
    term = _times_partial(step, position, cotangent)
    return None if term is None else arrays.unbroadcast(term, step.args[position].shape)


def pull(step: Applied, wanted: Sequence[bool], cotangent: Value) -> Sequence[Derivative | Block]:
    """The cotangents of the `wanted` operands of a step."""
    if step.primitive.name == "place":
        return _pull_place(step, wanted, cotangent)
    rule = _TRANSPOSES.get(step.primitive.name, _pull_elementwise)
    return [rule(step, k, cotangent) if needed else None for k, needed in enumerate(wanted)]


def sum_cotangents(terms: Sequence[Value | Block], like: Value) -> Derivative:
    """The sum of values and `Block`s, as a value, or `None` if there are none."""
    blocks = [term for term in terms if type(term) is Block]
    dense = [term for term in terms if not isinstance(term, Block)]
    if blocks:
        windows, pieces = zip(*blocks)
        dense.append(arrays.place(pieces, windows, like.shape, "add"))
    return total(dense)
