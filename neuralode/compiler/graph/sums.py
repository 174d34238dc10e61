"""Finding the long sums that a Python loop adds up one term at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from neuralode.tracing.ir import Op, Primitive, Value, Var
from neuralode.tracing.primitives import arrays
from neuralode.tracing.traces import without_dead_code

IsLong = Callable[[int, int], bool]  # of the number of terms, and the size of one
_Chain = list[tuple[Op, int]]  # additions, each with the operand that is the sum before it


def _totals(*terms: np.ndarray, signs: Sequence[int]) -> list[np.ndarray]:
    return list(accumulate(x if sign > 0 else -x for x, sign in zip(terms, signs)))[1:]


# These take terms of their own type, each with one of `signs`, and last until they are vectorised.
LONG_SUM = Primitive(
    "long_sum", lambda x, *_, signs: x, lambda *x, signs: _totals(*x, signs=signs)[-1]
)
RUNNING_SUM = Primitive("running_sum", lambda _, *rest, signs: rest, _totals, multiple=True)
del Primitive.registry[LONG_SUM.name], Primitive.registry[RUNNING_SUM.name]


def with_long_sums(ops: Sequence[Op], outputs: Sequence[Value], is_long: IsLong) -> list[Op]:
    """One operation for each long chain of additions, whether or not its subtotals are used."""
    ops = _without_round_trips(ops, outputs)
    uses = Counter(x for op in ops for x in op.args if type(x) is Var)
    uses.update(x for x in outputs if type(x) is Var)
    replaced: dict[Op, list[Op]] = {}
    for chain in _chains(ops, is_long, lambda x: uses[x] == 1):
        replaced |= {op: [] for op, _ in chain}
        replaced[chain[-1][0]] = _summing(chain, LONG_SUM, chain[-1][0].outs)
    return _with_running_sums([x for op in ops for x in replaced.get(op, [op])], is_long)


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


def _chains(
    ops: Sequence[Op], is_long: IsLong, may_extend: Callable[[Var], bool]
) -> Iterator[_Chain]:
    """The long ones. No addition is in two."""
    lengths: dict[Var, int] = {}
    links: dict[Var, tuple[Op, int]] = {}

    def length(x: Value, out: Var) -> int:
        return lengths.get(x, 0) if type(x) is Var and x.type == out.type and may_extend(x) else 0

    for op in ops:
        if op.primitive.name in ("add", "subtract") and (out := op.outs[0]).dtype.kind == "f":
            before = [length(x, out) for x in op.args]
            side = int(before[1] > before[0] and op.primitive.name == "add")
            lengths[out], links[out] = before[side] + 1, (op, side)
    for out in sorted(lengths, key=lengths.__getitem__, reverse=True):
        chain: _Chain = []
        x: Value = out
        while type(x) is Var and x in links and len(chain) < lengths[out]:
            op, side = links.pop(x)
            chain.append((op, side))
            x = op.args[side]
        if chain and is_long(len(chain) + 1, out.type.size):
            yield chain[::-1]


def _terms(chain: _Chain) -> list[Value]:
    first, side = chain[0]
    return [first.args[side], *(op.args[1 - side] for op, side in chain)]


def _summing(chain: _Chain, primitive: Primitive, outs: list[Var]) -> list[Op]:
    terms, ops = _terms(chain), []
    for k, x in enumerate(terms):
        if x.shape != outs[0].shape:
            terms[k] = wide = Var(None, outs[0].type)
            ops.append(Op(arrays.BROADCAST, [x], {"shape": wide.shape}, [wide]))
    signs = (1, *(1 if op.primitive.name == "add" else -1 for op, _ in chain))
    return [*ops, Op(primitive, terms, {"signs": signs}, outs)]


def _with_running_sums(ops: list[Op], is_long: IsLong) -> list[Op]:
    """All terms must come before the first subtotal is used, so a chain ends at one that cannot."""
    chains = list(_chains(ops, is_long, lambda _: True))
    later = _downstream(ops, chains)
    for chain in chains:
        late = (k for k, x in enumerate(_terms(chain)) if type(x) is Var and x in later)
        del chain[max(next(late, len(chain) + 1) - 1, 0) :]
    chains = [x for x in chains if x and is_long(len(x) + 1, x[0][0].outs[0].type.size)]
    later, absorbed = _downstream(ops, chains), {op for chain in chains for op, _ in chain}
    before, after = list[Op](), list[Op]()
    for op in ops:
        if op not in absorbed:
            (after if any(type(x) is Var and x in later for x in op.args) else before).append(op)
    if any(op.primitive.structural for op in after):  # which must keep their order
        return ops
    for chain in chains:
        before += _summing(chain, RUNNING_SUM, [op.outs[0] for op, _ in chain])
    return before + after


def _downstream(ops: list[Op], chains: list[_Chain]) -> set[Var]:
    found = {op.outs[0] for chain in chains for op, _ in chain}
    for op in ops if found else ():
        if any(type(x) is Var and x in found for x in op.args):
            found.update(op.outs)
    return found
