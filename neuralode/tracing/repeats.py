"""Dropping an operation whose results a later one finds again, as the pullback of a map does."""

from collections.abc import Sequence

from neuralode.tracing.ir import Op, Value, Var, type_of


def without_repeat(
    ops: list[Op], outputs: list[Value], first: Sequence[Value], again: Sequence[Value]
) -> tuple[list[Op], list[Value]]:
    """Put the operation that gives `again` in the place of the one that gives `first`.

    Nothing changes if it needs those results, or a ref, whose uses cannot move.
    """
    places: dict[Value, int] = {x: k for k, op in enumerate(ops) for x in op.outs}
    if first[0] not in places or again[0] not in places:
        return ops, outputs
    start, needed, moved, rest = places[first[0]], set(again), [], []
    for op in reversed(ops[start:]):
        if needed.isdisjoint(op.outs):
            rest.append(op)
        elif op is ops[start] or any(type_of(x).ref for x in (*op.args, *op.outs)):
            return ops, outputs
        else:
            moved.append(op)
            needed.update(x for x in op.args if type(x) is Var)
    same = dict(zip(first, again))

    def renamed(values: Sequence[Value]) -> list[Value]:
        return [same.get(x, x) if type(x) is Var else x for x in values]

    later = [Op(op.primitive, renamed(op.args), op.params, op.outs) for op in reversed(rest[:-1])]
    for op in later:
        for out in op.outs:
            out.op = op
    return [*ops[:start], *moved[::-1], *later], renamed(outputs)
