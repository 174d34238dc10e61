"""Forward mode over graphs: through loops, branches, calls, maps and refs."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from neuralode.autodiff import rules
from neuralode.autodiff.rules import Derivative
from neuralode.tracing.ir import Graph, Primitive, Type, Value, Var, type_of
from neuralode.tracing.primitives import arrays, control, refs
from neuralode.tracing.primitives.custom import CUSTOM, Rule, primal_graph
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import bind, stage_closed
from neuralode.tracing.trees import T

Pairs = tuple[list[Value], list[Derivative]]  # values, and their tangents
Mask = tuple[bool, ...]


def is_float(value: Value | Type | Tracer) -> bool:
    return bool(value.dtype.kind == "f")


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def mask_of(values: Iterable[object]) -> Mask:
    return tuple(value is not None for value in values)


def spread(mask: Sequence[bool], values: Iterable[T]) -> list[T | None]:
    """The inverse of `present`."""
    supply = iter(values)
    return [next(supply) if here else None for here in mask]


def filled(values: Sequence[Value | Type], tangents: Sequence[Derivative]) -> list[Derivative]:
    """A tangent for every floating value, and `None` for the others."""
    return [
        (arrays.full(x.shape, 0, x.dtype) if t is None else t) if is_float(x) else None
        for x, t in zip(values, tangents)
    ]


def interleave(values: Sequence[T], tangents: Sequence[T | None]) -> list[T]:
    return present([x for pair in zip(values, tangents) for x in pair])


def separate(mask: Sequence[bool], mixed: Sequence[Value]) -> Pairs:
    supply = iter(mixed)
    pairs = [(next(supply), next(supply) if here else None) for here in mask]
    return [x for x, _ in pairs], [t for _, t in pairs]


def push_graph(graph: Graph, args: Sequence[Value], tangents: Sequence[Derivative]) -> Pairs:
    """Apply `graph` and its derivative in the current trace."""
    values, slopes = dict(zip(graph.inputs, args)), dict(zip(graph.inputs, tangents))

    def look_up(operands: Sequence[Value]) -> Pairs:
        return (
            [values[x] if type(x) is Var else x for x in operands],
            [slopes[x] if type(x) is Var else None for x in operands],
        )

    for op in graph.ops:
        outs, out_tangents = push_operation(op.primitive, *look_up(op.args), op.params)
        values.update(zip(op.outs, outs))
        slopes.update(zip(op.outs, out_tangents))
    return look_up(graph.outputs)


@lru_cache(maxsize=256)
def jvp_graph(graph: Graph, active: Mask) -> Graph:
    """The graph in which each `active` input, and each floating output, has its tangent next."""

    def paired(*mixed: Value) -> list[Value]:
        outs, tangents = push_graph(graph, *separate(active, mixed))
        return interleave(outs, filled(outs, tangents))

    types = graph.input_types
    return stage_closed(
        paired, interleave(types, [t if a else None for t, a in zip(types, active)])
    )


def push_operation(
    primitive: Primitive, args: list[Value], tangents: list[Derivative], params: dict[str, Any]
) -> Pairs:
    """Apply one primitive and its derivative."""
    if primitive is refs.NEW_REF:
        ref = bind(primitive, **params)
        return [ref], [bind(primitive, **params | {"fill": 0}) if is_float(ref) else None]
    if not present(tangents) or primitive in (control.REPORT, refs.REF_HOLDS):
        result = bind(primitive, *args, **params)
        outs = result if primitive.multiple else [result]
        return outs, [None] * len(outs)
    if primitive is CUSTOM:
        return _push_custom(params["rule"], args, tangents)
    if primitive in (refs.REF_WRITE, refs.REF_ADD):
        bind(primitive, *args)
        bind(primitive, *present([tangents[0], *filled(args[1:2], tangents[1:2])]), *args[2:])
        return [], []
    if primitive.multiple:
        return _push_structure(primitive, args, tangents, params)
    out = bind(primitive, *args, **params)
    step = rules.Applied(primitive, args, params, out)
    return [out], [rules.push(step, tangents) if is_float(out) else None]


def _push_structure(
    primitive: Primitive, args: list[Value], tangents: list[Derivative], params: dict[str, Any]
) -> Pairs:
    graph = next(param for param in params.values() if isinstance(param, Graph))
    floating = [is_float(t) for t in graph.output_types]
    if primitive is control.WHILE:
        count = len(floating)
        tangents = tangents[:-count] + filled(args[-count:], tangents[-count:])
    active, mixed = mask_of(tangents), interleave(args, tangents)
    if primitive is control.COND:
        split = 1 + len(graph.inputs)
        then, otherwise = params["then"], params["otherwise"]
        new = {
            "then": jvp_graph(then, active[1:split]),
            "otherwise": jvp_graph(otherwise, active[split:]),
        }
        return separate(floating, bind(primitive, *mixed, **new))
    if primitive is control.MAP:
        shared = params["shared"] + sum(active[: params["shared"]])
        summed = params["summed"] + sum(floating[len(floating) - params["summed"] :])
        body = jvp_graph(graph, active)
        return separate(floating, control.bind_map(body, mixed[:shared], mixed[shared:], summed))
    return separate(
        floating, bind(primitive, *mixed, **dict.fromkeys(params, jvp_graph(graph, active)))
    )


def _push_custom(rule: Rule, args: list[Value], tangents: list[Derivative]) -> Pairs:
    if rule.push is not None:
        return rule.push(args, tangents)
    if rule.tangent is None:
        return push_graph(primal_graph(rule, tuple(map(type_of, args))), args, tangents)
    outs = bind(CUSTOM, *args, rule=rule)
    return outs, custom_tangents(rule, args, tangents, outs)


def custom_tangents(
    rule: Rule, args: Sequence[Value], tangents: Sequence[Derivative], outs: Sequence[Value]
) -> list[Derivative]:
    """The tangents of a custom operation, as one more custom operation."""
    if rule.push is not None:
        return rule.push(args, tangents)[1]
    derived = _TangentRule(rule, mask_of(tangents), tuple(map(type_of, outs)))
    results = bind(CUSTOM, *args, *present(tangents), rule=derived)
    return spread([is_float(out) for out in outs], results)


class _TangentRule(Rule):
    def __init__(self, rule: Rule, active: Mask, result_types: tuple[Type, ...]) -> None:
        self.rule, self.active, self.result_types = rule, active, result_types
        self.key, self.eager, self.runner = (rule, active), rule.eager, rule.runner

    def primal(self, *both: Tracer) -> list[Tracer]:
        args = both[: len(self.active)]
        tangents = spread(self.active, both[len(args) :])
        if self.rule.tangent is not None:
            found = [t if t is None else lift(t).value for t in self.rule.tangent(args, tangents)]
        else:
            values = [x.value for x in args]
            graph = primal_graph(self.rule, tuple(map(type_of, values)))
            found = push_graph(graph, values, [t if t is None else t.value for t in tangents])[1]
        return [Tracer(t) for t in present(filled(self.result_types, found))]
