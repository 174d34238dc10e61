"""Moving reports out of loops and branches, since compiled code makes them only when it returns.

A handler whose `ends_loops` is true stops the loops around it, which might not end on its NaNs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from neuralode.tracing import tnp
from neuralode.tracing.ir import GROWING, Graph, Op, Primitive, Type, Value
from neuralode.tracing.primitives import arrays, control, refs
from neuralode.tracing.primitives.control import REPORT, Reports, without_reports
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, interpret, rebind, stage, stage_closed


class _ShortStack:
    """The program will run again with more room, and until then its derivatives are wrong."""

    ends_loops = True

    def __call__(self) -> None:
        raise AssertionError("A run whose stacks were too short has no results.")

    def __repr__(self) -> str:
        return "short_stack"


_SHORT_STACK = _ShortStack()


def bind_reporting(
    primitive: Primitive, args: Sequence[Value], params: dict[str, Graph]
) -> list[Value]:
    """Apply a loop or a branch whose graphs have their reports at the top, and make those after."""
    if primitive is control.WHILE:
        body = params["body"]
        return _bind_while(args, _noting_short_stacks(body) if _makes_stacks(body) else body)
    return _bind_cond(args, **params)


def _blanks(types: Sequence[Type]) -> list[Value]:
    return [arrays.full(t.shape, 0, t.dtype) for t in types]


def _count(reports: Reports) -> int:
    return sum(count for _, count in reports)


def _groups(reports: Reports, values: Sequence[Value]) -> Iterator[list[Tracer]]:
    supply = iter(values)
    return ([Tracer(next(supply)) for _ in range(count)] for _, count in reports)


def _bind_while(args: Sequence[Value], given: Graph) -> list[Value]:
    """The loop carries what each report was given in the first turn in which it fired."""
    body, reports = without_reports(given)
    if not reports:
        return bind(control.WHILE, *args, body=body)
    count, size = _count(reports), len(given.outputs)
    fixed, state = args[:-size], [*args[-size:], *_blanks(body.output_types[:count])]

    def turn(*values: Value) -> list[Value]:
        results, kept = interpret(body, [*fixed, *values[:size]]), []
        going = Tracer(results[count])
        groups = zip(reports, _groups(reports, values[size:]), _groups(reports, results))
        for (handler, _), old, new in groups:
            kept += [tnp.where(tnp.any(old[0]), a, b).value for a, b in zip(old, new)]
            if getattr(handler, "ends_loops", False):
                going = going & ~tnp.any(new[0])
        return [going.value, *results[count + 1 :], *kept]

    graph, captured = stage(turn, [Type(x.shape, x.dtype) for x in state])
    results = bind(control.WHILE, *captured, *state, body=graph)
    return control.reported(reports, results[size:] + results[:size])


def _bind_cond(args: Sequence[Value], then: Graph, otherwise: Graph) -> list[Value]:
    (yes, of_yes), (no, of_no) = without_reports(then), without_reports(otherwise)
    if not (of_yes or of_no):
        return bind(control.COND, *args, then=then, otherwise=otherwise)
    split, first, second = 1 + len(then.inputs), _count(of_yes), _count(of_no)

    def if_so() -> list[Tracer]:
        results = interpret(yes, args[1:split])
        results[first:first] = _blanks(no.output_types[:second])
        return list(map(Tracer, results))

    def if_not() -> list[Tracer]:
        return list(map(Tracer, _blanks(yes.output_types[:first]) + interpret(no, args[split:])))

    results = control.cond(Tracer(args[0]), if_so, if_not)
    return control.reported(of_yes + of_no, [x.value for x in results])


def _any_op(test: Callable[[Op], bool], graph: Graph) -> bool:
    return any(test(op) or any(map(partial(_any_op, test), op.subgraphs())) for op in graph.ops)


@lru_cache(maxsize=256)
def _makes_stacks(graph: Graph) -> bool:
    return _any_op(lambda op: op.primitive is refs.NEW_REF and GROWING in op.outs[0].shape, graph)


@lru_cache(maxsize=256)
def _noting_short_stacks(graph: Graph) -> Graph:
    """`graph` with a report of each stack that is too short, for loops that test gradients."""

    def apply(op: Op, args: list[Value]) -> list[Value]:
        if op.primitive is refs.REF_HOLDS:
            (fits,) = rebind(op, args)
            bind(REPORT, (~Tracer(fits)).value, handler=_SHORT_STACK)
            return [fits]
        if not any(_any_op(lambda x: x.primitive is refs.REF_HOLDS, g) for g in op.subgraphs()):
            return rebind(op, args)
        if op.primitive is control.CALL:
            return interpret(op.params["graph"], args, apply)
        if op.primitive is control.COND:
            return _bind_cond(args, *map(_noting_short_stacks, op.subgraphs()))
        body = op.params["body"]  # one that makes its own stacks has been through here
        return _bind_while(args, body if _makes_stacks(body) else _noting_short_stacks(body))

    return stage_closed(lambda *args: interpret(graph, args, apply), graph.input_types)
