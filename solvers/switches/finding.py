"""Which operations of `f` a solve holds on one branch within a step.

A threshold that the time alone moves is *timed*. Those are all held, kinks too, so that no pulse is
stepped over. One that the state moves is held unless `f` is plainly continuous there.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from neuralode.solvers.switches.holding import IN_PLACE_OF_RULE, Switches
from neuralode.solvers.switches.kinds import is_stepped, kind_of, shape_of_sides
from neuralode.solvers.switches.kinks import is_kink, known_numbers, meets_infinity
from neuralode.tracing.ir import Graph, Op, Shape, Value, Var, type_of
from neuralode.tracing.primitives import arrays
from neuralode.tracing.primitives.custom import CUSTOM, primal_graph
from neuralode.tracing.primitives.elementwise import CAST, SEAM, STOP_GRADIENT
from neuralode.tracing.tracer import Tracer

LARGEST_TIMED = 64  # elements of an array like the state, such as a source that moves along a grid
# A table of pairs has too many crossings to locate, and modes would make it an array in memory.
LEAST_TABLE, TABLE_GAIN = 2**14, 32
_LINEAR = frozenset(
    {"add", "subtract", "negative", "cast", "select", "broadcast", "reshape", "transpose", "slice"}
    | {"place", "gather", "seam", "absolute", "maximum", "minimum", "reduce", "copysign"}
)
_VIEWS = (arrays.BROADCAST, arrays.RESHAPE, arrays.TRANSPOSE, arrays.SLICE, CAST)


def find_switches(
    graph: Graph, theta: Sequence[Tracer], slots: int = 0
) -> tuple[Switches | None, bool]:
    """Those of a graph of (*theta, u) or (*theta, u, t), and whether it may jump elsewhere too.

    The last `slots` of theta stand for past states.
    """
    if any(x.type.ref for op in graph.ops for x in op.outs):  # the inside of an inner adjoint
        return None, False
    is_hiding = _hides_steps(graph, len(theta) - slots)
    if not _has_thresholds(graph, tuple(range(len(theta) - slots, len(graph.inputs)))):
        return None, is_hiding
    scalars = tuple(x.value if isinstance(x.value, np.generic) else None for x in theta)
    with np.errstate(all="ignore"):
        varied = tuple(not x.is_constant for x in theta)
        found, has_tables = _switches(graph, scalars, varied, slots)
    return found, is_hiding or has_tables


@lru_cache(maxsize=256)
def _hides_steps(graph: Graph, parameters: int) -> bool:
    """Whether a jump may lie in a loop or a map."""
    moving = _moved(graph, graph.inputs[parameters:])
    return any(_has_steps(inner) for op in _users(graph, moving) for inner in _bodies(op))


def _bodies(op: Op) -> Iterable[Graph]:
    return op.params["rule"].bodies if op.primitive is CUSTOM else op.subgraphs()


def _has_steps(graph: Graph) -> bool:
    users = _users(graph, _moved(graph, graph.inputs))
    return any(is_stepped(op) or any(map(_has_steps, _bodies(op))) for op in users)


def _variables(values: Iterable[Value]) -> list[Var]:
    return [x for x in values if type(x) is Var]


def _users(graph: Graph, variables: set[Var]) -> list[Op]:
    return [op for op in graph.ops if not variables.isdisjoint(_variables(op.args))]


def _moved(graph: Graph, sources: Iterable[Var], smoothly: bool = True) -> set[Var]:
    """What changes with the `sources`: if `smoothly`, even while every threshold is held."""
    moving = {x for x in sources if x.dtype.kind == "f" or not smoothly}
    for op in graph.ops:
        if op.primitive is STOP_GRADIENT or moving.isdisjoint(_variables(op.args)):
            continue
        if not (smoothly and is_stepped(op)):
            moving.update(x for x in op.outs if x.dtype.kind == "f" or not smoothly)
    return moving


def _inside(op: Op) -> Graph | None:
    """The function to which the user has given the rule that `op` applies."""
    if op.primitive is not CUSTOM or not op.params["rule"].may_jump:
        return None
    return primal_graph(op.params["rule"], tuple(map(type_of, op.args)))


@lru_cache(maxsize=256)
def _has_thresholds(graph: Graph, inputs: tuple[int, ...]) -> bool:
    users = _users(graph, _moved(graph, [graph.inputs[k] for k in inputs]))
    inner = [x for x in map(_inside, users) if x is not None]
    return any(map(kind_of, users)) or any(
        _has_thresholds(x, tuple(range(len(x.inputs)))) for x in inner
    )


def _opened(graph: Graph) -> tuple[Graph, list[int]]:
    """`graph` with the operations inside the user's rules, and where each operation came from."""
    ops: list[Op] = []
    origins: list[int] = []
    for place, op in enumerate(graph.ops):
        inner = _inside(op)
        if inner is None or not _has_thresholds(inner, tuple(range(len(inner.inputs)))):
            ops.append(op)
        else:
            inner = _opened(inner)[0]
            names: dict[Var, Value] = dict(zip(inner.inputs, op.args))
            for own in inner.ops:
                names.update(zip(own.outs, outs := [Var(None, x.type) for x in own.outs]))
                args = [names[x] if type(x) is Var else x for x in own.args]
                ops.append(Op(own.primitive, args, own.params, outs))
            ops.append(
                Op(CUSTOM, op.args, op.params, ruled := [Var(None, x.type) for x in op.outs])
            )
            for x, other, out in zip(inner.outputs, ruled, op.outs):
                own_result = names[x] if type(x) is Var else x
                ops.append(Op(IN_PLACE_OF_RULE, [own_result, other], {}, [out]))
        origins += [place] * (len(ops) - len(origins))
    return Graph(graph.inputs, ops, graph.outputs), origins


def _is_like(shape: Shape, state: Shape) -> bool:
    return prod(shape) > LARGEST_TIMED and not set(shape).isdisjoint(set(state) - {1})


def _feeding(graph: Graph, ops: Iterable[Op]) -> set[Op]:
    """The operations on whose results those of `ops` depend."""
    needed, found = {x for op in ops for x in _variables(op.args)}, set()
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outs):
            needed.update(_variables(op.args))
            found.add(op)
    return found


def _tested_extremes(graph: Graph, makers: dict[Var, Op]) -> set[Op]:
    """The kinks whose results are tested for equality, as in `argmax` or `np.clip(x, a, b) == b`.

    Other equalities hold for an instant, and `x != x` only asks for NaN.
    """
    tests = [op for op in graph.ops if op.primitive.name in ("equal", "not_equal")]
    pending = [x for op in tests if op.args[0] is not op.args[1] for x in _variables(op.args)]
    found = set()
    while pending:
        op = makers.get(pending.pop())
        if op and (op.primitive in _VIEWS or op.primitive.name in ("maximum", "minimum", "reduce")):
            found.add(op)
            pending += _variables(op.args) if op.primitive is not arrays.REDUCE else []
    return found


def _is_affine(graph: Graph, timed: Sequence[Op], moving: set[Var]) -> bool:
    """Whether the levels of these thresholds are straight lines in time while they are held."""

    def is_linear(op: Op) -> bool:
        moves = [type(x) is Var and x in moving for x in op.args]
        if op.primitive.name in ("divide", "fmod"):
            return not moves[1]
        product = op.primitive.name in ("multiply", "scale", "contract") and sum(moves) == 1
        return product or is_stepped(op) or op.primitive.name in _LINEAR

    return all(map(is_linear, {*timed, *_feeding(graph, timed)} & set(_users(graph, moving))))


@lru_cache(maxsize=256)
def _switches(
    given: Graph, scalars: tuple[np.generic | None, ...], varied: tuple[bool, ...], slots: int
) -> tuple[Switches | None, bool]:
    graph, origins = _opened(given)
    u, *t = graph.inputs[len(scalars) :]
    states = graph.inputs[len(scalars) - slots : len(scalars) + 1]
    moving, by_state = _moved(graph, [*states, *t]), _moved(graph, states, smoothly=False)
    numbers, makers = known_numbers(graph, scalars), {x: op for op in graph.ops for x in op.outs}
    found = [op for op in _users(graph, moving) if kind_of(op) and not meets_infinity(op, numbers)]

    def is_timed(op: Op) -> bool:
        operands = _variables(op.args)
        spread = any(x in moving and _is_like(x.shape, u.shape) for x in operands)
        return by_state.isdisjoint(operands) and not spread

    def is_seam(x: Var) -> bool:
        op = makers.get(x)
        if op is not None and op.primitive in _VIEWS:
            return any(map(is_seam, _variables(op.args)))
        return op is not None and op.primitive is SEAM

    def may_jump(op: Op) -> bool:
        if (kind := kind_of(op)) is None or kind.is_kink or any(map(is_seam, _variables(op.args))):
            return False
        return not is_kink(graph, op, numbers)

    timed, others = list(filter(is_timed, found)), [op for op in found if not is_timed(op)]
    # The level of a jump must be smooth, so the kinks that it is made from are held too.
    jumps = {*filter(may_jump, others), *_tested_extremes(graph, makers).intersection(others)}
    needed = jumps | (feeding := _feeding(graph, jumps))
    most = max(LEAST_TABLE, TABLE_GAIN * u.type.size)
    tables = {op for op in others if op in needed and prod(shape_of_sides(op)) > most}
    others = [op for op in others if op in needed and op not in tables]
    if not (timed or others):
        return None, bool(tables)
    by_theta = _moved(graph, [x for x, moves in zip(graph.inputs, varied) if moves])
    places = {op: k for k, op in enumerate(graph.ops)}
    switches = Switches(
        graph,
        places=tuple(places[op] for op in timed + others),
        timed=len(timed),
        varied=varied,
        is_affine=_is_affine(graph, timed, moving),
        times_move=not set(timed).isdisjoint(_users(graph, by_theta)),
        is_nested=not feeding.isdisjoint(others),
        origins=tuple(origins[places[op]] for op in timed + others),
    )
    return switches, bool(tables)
