"""Finding the operations of `f` at which its value may jump."""

from collections.abc import Sequence
from functools import lru_cache
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.tracer import Tracer

_COMPARISONS = ("less", "less_equal")
_EQUALITIES = ("equal", "not_equal")
_STEPS = (*_COMPARISONS, "sign", "floor", "ceil", "rint", "trunc")


class Reading(NamedTuple):
    """Where the operands of a threshold stand."""

    side: Any  # changes where it is crossed
    level: Any  # what the side is judged from


# Operations that are smooth between their jumps. The side is the piece that a result lies on.
_PIECES = {
    "fmod": lambda out, x, y: Reading(np.rint((x - out) / y), x / y),
    "arctan2": lambda out, y, x: Reading(np.copysign(1.0, y), y),
    "copysign": lambda out, x, y: Reading(np.copysign(1.0, y), y),
}


def is_threshold(op: Op) -> bool:
    return _is_step(op) or op.primitive.name in _PIECES


def reading(op: Op, out: Any, *args: Any) -> Reading:
    """That of a threshold, from its result and operands."""
    if op.primitive.name in _PIECES:
        return _PIECES[op.primitive.name](out, *args)
    return Reading(out, args[0] - args[1] if len(args) == 2 else args[0])


def _is_step(op: Op) -> bool:
    truncates = op.primitive.name == "cast" and op.outs[0].dtype.kind == "i"
    return truncates or op.primitive.name in _STEPS or _finds_extreme(op)


def _finds_extreme(op: Op) -> bool:
    """Whether this is `x == np.max(x)`, as in `argmax`, or asks whether a value was clipped.

    Other equalities hold for an instant, and `x != x` only asks for NaN.
    """
    compares = op.primitive.name in _EQUALITIES and op.args[0] is not op.args[1]
    return compares and any(map(_is_extreme, op.args))


def _is_extreme(x: Value) -> bool:
    if type(x) is not Var or x.op is None:
        return False
    if x.op.primitive in (arrays.BROADCAST, arrays.RESHAPE):
        return _is_extreme(x.op.args[0])
    return x.op.primitive is arrays.REDUCE or x.op.primitive.name in ("maximum", "minimum")


@lru_cache(maxsize=256)
def moved_by(graph: Graph, inputs: tuple[int, ...]) -> tuple[int, ...]:
    """The places among the graph's operations of the thresholds that these inputs move."""
    moving, found = {graph.inputs[k] for k in inputs}, []
    for place, op in enumerate(graph.ops):
        if op.primitive.name == "stop_gradient":
            continue
        if any(type(x) is Var and x in moving for x in op.args):
            if is_threshold(op):
                found.append(place)
            if not _is_step(op):
                moving.update(x for x in op.outs if x.dtype.kind == "f")
    return tuple(found)


def find_thresholds(graph: Graph, theta: Sequence[Tracer], timed: bool) -> tuple[int, ...]:
    """The thresholds that a solve may cross, less those where `f` is plainly continuous."""
    places = moved_by(graph, tuple(range(len(theta), len(theta) + 1 + timed)))
    if not places:
        return ()
    scalars = tuple(x.value if isinstance(x.value, np.generic) else None for x in theta)
    return _doubtful(graph, places, scalars)


@lru_cache(maxsize=256)
def _doubtful(graph: Graph, places: tuple[int, ...], scalars: tuple[Any, ...]) -> tuple[int, ...]:
    numbers = {x: number for x, number in zip(graph.inputs, scalars) if number is not None}
    for op in graph.ops:
        if op.primitive is arrays.BROADCAST and _is_number(_term(op.args[0], numbers)):
            numbers[op.outs[0]] = _term(op.args[0], numbers)
    with np.errstate(all="ignore"):
        return tuple(k for k in places if not _is_kink(graph, graph.ops[k], numbers))


def _is_number(term: Any) -> bool:
    return isinstance(term, np.generic)


def _term(x: Value, terms: dict[Var, Any]) -> Any:
    return terms.get(x, x) if type(x) is Var else x


def _same(a: Any, b: Any) -> bool:
    if _is_number(a) and _is_number(b):
        return isclose(float(a), float(b), rel_tol=1e-6)
    return a is b


def _simplified(op: Op, args: list[Any]) -> Any:
    """A number or an operand that equals the result of an elementwise operation, or `None`."""
    name = op.primitive.name
    if name == "select":
        if _is_number(args[0]):
            return args[1] if args[0] else args[2]
        return args[1] if _same(args[1], args[2]) else None
    if name != "checked" and all(map(_is_number, args)):
        return np.asarray(op.primitive.evaluate(*args, **op.params))[()]
    zeroed = name == "multiply" and any(_is_number(x) and x == 0 for x in args)
    if zeroed or (name == "subtract" and args[0] is args[1]):
        return op.outs[0].dtype.type(0)
    return None


def _is_kink(graph: Graph, comparison: Op, numbers: dict[Var, Any]) -> bool:
    """Whether both outcomes of a comparison provably give one result where its operands are equal.

    This spares `relu` and its kin the cost of being watched. It follows one element through the
    elementwise operations, in each of which a *term* is a number or a variable.
    """
    if comparison.primitive.name not in _COMPARISONS:
        return False
    sides = [_term(x, numbers) for x in comparison.args]
    meeting = next(filter(_is_number, sides), sides[0])
    tied = numbers | {x: meeting for x in comparison.args if type(x) is Var}
    worlds = [tied | {comparison.outs[0]: outcome} for outcome in (np.True_, np.False_)]
    touched = {x for x in (*comparison.args, *comparison.outs) if type(x) is Var}

    def agree(values: Sequence[Value]) -> bool:
        return all(_same(*[_term(x, world) for world in worlds]) for x in values)

    for op in graph.ops:
        if not any(type(x) is Var and x in touched for x in op.args) or op is comparison:
            continue
        if not op.primitive.elementwise:
            if not agree(op.args):
                return False
        elif op.outs[0] not in touched:
            found = [_simplified(op, [_term(x, world) for x in op.args]) for world in worlds]
            if not agree(op.args):
                found = [object() if term is None else term for term in found]
            if found[0] is not None and found[1] is not None:
                worlds[0][op.outs[0]], worlds[1][op.outs[0]] = found
                touched.add(op.outs[0])
    return agree(graph.outputs)
