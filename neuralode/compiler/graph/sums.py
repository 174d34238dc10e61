"""Finding the long sums that a Python loop adds up one term at a time."""

from collections import Counter
from collections.abc import Callable, Sequence

from neuralode.tracing.ir import Op, Primitive, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.traces import without_dead_code

# Of terms of its own type, each with one of `signs`. It lasts only until it is vectorised.
LONG_SUM = Primitive(
    "long_sum",
    lambda first, *_, signs: first,
    lambda *terms, signs: sum(x if sign > 0 else -x for x, sign in zip(terms, signs)),
)
del Primitive.registry[LONG_SUM.name]


def _without_round_trips(ops: Sequence[Op], outputs: Sequence[Value]) -> list[Op]:
    """An element that was stored and read again has been reshaped twice, to no effect."""
    roots: dict[Var, Value] = {}
    result = []
    for op in ops:
        args = [
            root if type(x) is Var and (root := roots.get(x, x)).shape == x.shape else x
            for x in op.args
        ]
        if op.primitive is arrays.RESHAPE:
            x = args[0]
            roots[op.outs[0]] = roots.get(x, x) if type(x) is Var else x
        result.append(Op(op.primitive, args, op.params, op.outs))
    return without_dead_code(result, outputs)[0]


def with_long_sums(
    ops: Sequence[Op], outputs: Sequence[Value], is_long: Callable[[int, int], bool]
) -> list[Op]:
    """`is_long` is given the number of terms of a chain of additions, and the size of one."""
    ops = _without_round_trips(ops, outputs)
    uses = Counter(x for op in ops for x in op.args if type(x) is Var)
    uses.update(x for x in outputs if type(x) is Var)
    lengths: dict[Var, int] = {}
    links: dict[Var, tuple[Op, int]] = {}  # each sum's operation, and the operand that it extends

    def length(x: Value, out: Var) -> int:
        return lengths.get(x, 1) if type(x) is Var and x.type == out.type and uses[x] == 1 else 1

    for op in ops:
        if op.primitive.name in ("add", "subtract") and (out := op.outs[0]).dtype.kind == "f":
            first, second = (length(x, out) for x in op.args)
            side = int(second > first and op.primitive.name == "add")
            lengths[out], links[out] = 1 + (first, second)[side], (op, side)
    result, absorbed = [], set()
    for op in reversed(ops):
        if op in absorbed:
            continue
        if not (op.outs and (out := op.outs[0]) in links and is_long(lengths[out], out.type.size)):
            result.append(op)
            continue
        terms, signs = [], []
        rest: Value = out
        for _ in range(lengths[out] - 1):
            assert type(rest) is Var
            link, side = links[rest]
            absorbed.add(link)
            terms.append(link.args[1 - side])
            signs.append(1 if link.primitive.name == "add" else -1)
            rest = link.args[side]
        terms, spread = [rest, *terms[::-1]], []
        for k, x in enumerate(terms):
            if x.shape != out.shape:
                terms[k] = wide = Var(None, out.type)
                spread.append(Op(arrays.BROADCAST, [x], {"shape": out.shape}, [wide]))
        result += [Op(LONG_SUM, terms, {"signs": (1, *signs[::-1])}, [out]), *spread[::-1]]
    return result[::-1]
