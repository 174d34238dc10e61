"""The operations that choose between branches, and how each is held on one.

Such a *threshold* has a *level*, which is smooth, and a *side*, which is the number of the branch
that the level selects. The side that is held in a step is its *mode*.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neuralode.autodiff.transforms import stop_gradient
from neuralode.tracing import tnp
from neuralode.tracing.ir import Op, Shape
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Operand, Tracer

Region = tuple[Operand, Operand]


class Kind(NamedTuple):
    level: Callable[..., Tracer]  # of the operation, the mode (NaN if there is none) and operands
    side: Callable[[Op, Tracer], Tracer]  # of the level
    region: Callable[[Tracer], Region]  # the least and the greatest level of a side
    held: Callable[..., Tracer]  # the result, from the operation, the side and the operands
    is_kink: bool = False  # whether the branches meet


def _first(op: Op, mode: Tracer, x: Tracer, *_: Tracer) -> Tracer:
    return x


def _second(op: Op, mode: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return y


def _difference(op: Op, mode: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return x - y


def _the_side(op: Op, side: Tracer, *_: Tracer) -> Tracer:
    return side.astype(op.outs[0].dtype)


def _by_sign(side: Tracer) -> Region:
    return tnp.where(side < 0, -np.inf, 0.0), tnp.where(side > 0, np.inf, 0.0)


def _toward_zero(side: Tracer) -> Region:
    return tnp.where(side > 0, side, side - 1), tnp.where(side < 0, side, side + 1)


def _comparison(holds: Callable[[Tracer], Tracer]) -> Kind:
    return Kind(_difference, lambda _, x: holds(x), lambda side: _by_sign(0.5 - side), _the_side)


def _rounding(name: str, region: Callable[[Tracer], Region]) -> Kind:
    return Kind(_first, lambda _, x: getattr(np, name)(x), region, _the_side)


def _signed(
    level: Callable[..., Tracer], held: Callable[..., Tracer], is_kink: bool = False
) -> Kind:
    return Kind(level, lambda _, x: tnp.sign(x), _by_sign, held, is_kink)


def _larger(op: Op, side: Tracer, x: Tracer, y: Tracer) -> Tracer:
    first = side > 0 if op.primitive.name == "maximum" else side < 0
    return tnp.where(first, x, tnp.where(side == 0, 0.5 * x + 0.5 * y, y))


def _remainder(op: Op, side: Tracer, x: Tracer, y: Tracer) -> Tracer:
    exact = tnp.fmod(x, y)  # which x - side * y is not
    return exact + (tnp.rint(stop_gradient((x - exact) / y)) - side) * y


def _with_sign(op: Op, side: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return tnp.copysign(x, tnp.where(side == 0, y, side))


def _angle(op: Op, side: Tracer, y: Tracer, x: Tracer) -> Tracer:
    angle = tnp.arctan2(y, x)
    return tnp.where((x < 0) & (side * angle < 0), angle + 2 * np.pi * side, angle)


def _signed_for(op: Op, x: Tracer) -> Tracer:
    return x if op.params["kind"] == "max" else -x


def _largest_of(op: Op, mode: Tracer, x: Tracer) -> Tracer:
    return tnp.max(tnp.where(mode == 0, -np.inf, x), op.params["axes"], keepdims=True)


def _above_the_held(op: Op, mode: Tracer, x: Tracer) -> Tracer:
    x = _signed_for(op, x)
    return x - _largest_of(op, mode, x)


def _extreme(op: Op, side: Tracer, x: Tracer) -> Tracer:
    return _signed_for(op, _largest_of(op, side, _signed_for(op, x))).reshape(op.outs[0].shape)


_KINDS = {
    "less": _comparison(lambda x: x < 0),
    "less_equal": _comparison(lambda x: x <= 0),
    "sign": _signed(_first, _the_side),
    "floor": _rounding("floor", lambda side: (side, side + 1)),
    "ceil": _rounding("ceil", lambda side: (side - 1, side)),
    "rint": _rounding("rint", lambda side: (side - 0.5, side + 0.5)),
    "trunc": _rounding("trunc", _toward_zero),
    "cast": _rounding("trunc", _toward_zero),
    "fmod": _rounding("trunc", _toward_zero)._replace(
        level=lambda op, mode, x, y: x / y, held=_remainder
    ),
    "copysign": _signed(_second, _with_sign),
    "arctan2": _signed(_first, _angle),
    "absolute": _signed(_first, lambda op, side, x: side * x, is_kink=True),
    "maximum": _signed(_difference, _larger, is_kink=True),
    "minimum": _signed(_difference, _larger, is_kink=True),
    "reduce": Kind(
        _above_the_held,
        lambda op, x: x == tnp.max(x, op.params["axes"], keepdims=True),
        lambda side: _by_sign(side - 1),
        _extreme,
        is_kink=True,
    ),
}


def kind_of(op: Op) -> Kind | None:
    """That of an operation on floats, if it is a threshold."""
    name = op.primitive.name
    if name == "cast" and op.outs[0].dtype.kind != "i":
        return None
    return None if name == "reduce" and op.params["kind"] == "sum" else _KINDS.get(name)


def shape_of_sides(op: Op) -> Shape:
    return op.args[0].shape if op.primitive is arrays.REDUCE else op.outs[0].shape


def is_stepped(op: Op) -> bool:
    """Whether the result stays the same for as long as the side does."""
    kind = kind_of(op)
    return kind is not None and kind.held is _the_side
