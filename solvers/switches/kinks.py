"""Proving that `f` is continuous where a comparison in it changes."""

from collections.abc import Sequence
from math import isclose
from typing import Any

import numpy as np

from neuralode.solvers.switches.kinds import is_stepped
from neuralode.tracing.ir import Graph, Op, Value, Var
from neuralode.tracing.primitives import arrays


def known_numbers(graph: Graph, scalars: Sequence[np.generic | None]) -> dict[Var, Any]:
    """The variables that hold one known number, given those of the first inputs."""
    numbers = {x: number for x, number in zip(graph.inputs, scalars) if number is not None}
    for op in graph.ops:
        if op.primitive is arrays.BROADCAST and _is_number(_term(op.args[0], numbers)):
            numbers[op.outs[0]] = _term(op.args[0], numbers)
    return numbers


def meets_infinity(op: Op, numbers: dict[Var, Any]) -> bool:
    return any(_is_number(x := _term(arg, numbers)) and np.isinf(x) for arg in op.args)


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


def _tests_a_float(op: Op) -> bool:
    return op.args[0].dtype.kind == "f" and (op.outs[0].dtype.kind == "b" or is_stepped(op))


def is_kink(graph: Graph, comparison: Op, numbers: dict[Var, Any]) -> bool:
    """Whether both outcomes of a comparison provably give one result where its operands are equal.

    This spares `relu` and its kin the cost of being held. It follows one element through the
    elementwise operations, in each of which a *term* is a number or a variable.
    """
    if comparison.primitive.name not in ("less", "less_equal"):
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
            if _tests_a_float(op):  # just beside the threshold, its outcome may be either
                found = [None, None]
            if not agree(op.args):
                found = [object() if term is None else term for term in found]
            if found[0] is not None and found[1] is not None:
                worlds[0][op.outs[0]], worlds[1][op.outs[0]] = found
                touched.add(op.outs[0])
    return agree(graph.outputs)
