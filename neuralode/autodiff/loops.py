"""Loops over a graph as single operations, with both modes of differentiation.

Reverse mode keeps the carry with which each turn began, and on the way back repeats the turn.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Self

import numpy as np

from neuralode.autodiff import forward, rules
from neuralode.autodiff.forward import Mask, Pairs, is_float, mask_of, present, spread
from neuralode.autodiff.rules import Derivative
from neuralode.autodiff.tape import vjp_graph
from neuralode.tracing import tnp
from neuralode.tracing.ir import Graph, Type, Value, Var
from neuralode.tracing.primitives import arrays, control
from neuralode.tracing.primitives.custom import Rule, Runner
from neuralode.tracing.primitives.elementwise import STOP_GRADIENT
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.primitives.stacks import Stack, counter, row
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.traces import bind, interpret, stage_closed

_Cotangents = Sequence[Tracer | None]


def _values(tracers: Sequence[Tracer]) -> list[Value]:
    return [x.value for x in tracers]


def _tracers(values: Sequence[Value]) -> list[Tracer]:
    return [Tracer(x) for x in values]


def _zeros(like: Value | Type | Tracer) -> Tracer:
    return Tracer(arrays.full(like.shape, 0, like.dtype))


def _moved_outputs(graph: Graph, active: Sequence[bool]) -> list[bool]:
    """Those that may have a derivative in the `active` inputs."""
    moving = set(compress(graph.inputs, active))
    for op in graph.ops:
        operands = [x for x in op.args if type(x) is Var]
        if op.primitive is not STOP_GRADIENT and not moving.isdisjoint(operands):
            moving.update(filter(is_float, [*op.outs, *[x for x in operands if x.type.ref]]))
    return [type(x) is Var and x in moving for x in graph.outputs]


@lru_cache(maxsize=256)
def moving_inputs(body: Graph, active: Mask, fixed: int, carried: int) -> Mask:
    """The `active` inputs of a loop's body, and the carries that they reach in any turn."""
    moved = _moved_outputs(body, active)[:carried]
    carries = [a or b for a, b in zip(active[fixed:], moved)]
    more = (*active[:fixed], *carries, *active[fixed + carried :])
    return active if more == active else moving_inputs(body, more, fixed, carried)


@lru_cache(maxsize=256)
def _reversed_body(body: Graph, moving: Mask, seeded: Mask, fixed: int, carried: int) -> Graph:
    """One turn of the way back. Its inputs are the fixed ones; sums of their cotangents; the
    carry's cotangents; the carry and the rows of that turn; and the cotangents of its rows.

    It gives the new sums, the carry's cotangents, and those of the rows that went in.
    """
    pulled = vjp_graph(body, moving, seeded, (False,) * len(moving))
    types, sums, end = body.input_types, sum(moving[:fixed]), fixed + sum(moving[: fixed + carried])
    given = len(types) - fixed

    def turn(*values: Value) -> list[Value]:
        own, row_seeds = values[end : end + given], values[end + given :]
        found = interpret(pulled, [*values[:fixed], *own, *values[fixed + sums : end], *row_seeds])
        return [*map(rules.add, values[fixed : fixed + sums], found), *found[sums:]]

    running = compress(types[: fixed + carried], moving)
    rows = compress(body.output_types[carried:], seeded[carried:])
    return stage_closed(turn, [*types[:fixed], *running, *types[fixed:], *rows])


class _Repeated(Rule):
    """Its `body` takes `fixed` values and then `carried` ones, which it returns first."""

    def __init__(self, body: Graph, fixed: int, carried: int, runner: Runner) -> None:
        self.body, self.fixed, self.carried, self.runner = body, fixed, carried, runner
        self.end, self.bodies, self.key = fixed + carried, (body,), (body, fixed, carried)

    def over(self, body: Graph, fixed: int, carried: int) -> Self:
        """The same kind of loop, with another body."""
        raise NotImplementedError

    def _moving(self, active: Sequence[bool]) -> Mask:
        return moving_inputs(self.body, tuple(active), self.fixed, self.carried)

    def push(self, args: Sequence[Value], tangents: Sequence[Derivative]) -> Pairs:
        moving = self._moving(mask_of(tangents))
        floating = list(map(is_float, self.body.output_types))
        wanted = [*moving[self.fixed : self.end], *floating[self.carried :]]
        both = forward.jvp_graph(self.body, moving)
        results, slopes = forward.separate(floating, both.outputs)
        outputs = forward.interleave(results, [t if w else None for t, w in zip(slopes, wanted)])
        given = [t if m else None for t, m in zip(forward.filled(args, tangents), moving)]
        loop = self.over(
            Graph(both.inputs, both.ops, outputs),
            self.fixed + sum(moving[: self.fixed]),
            self.carried + sum(wanted[: self.carried]),
        )
        return forward.separate(wanted, _values(loop(*_tracers(forward.interleave(args, given)))))

    def _way_back(
        self, moving: Mask, args: Sequence[Tracer], cotangents: _Cotangents
    ) -> tuple[Graph, list[Tracer]]:
        """The `_reversed_body`, and the first values of what it carries."""
        seeded = (*moving[self.fixed : self.end], *mask_of(cotangents[self.carried :]))
        seeds = zip(args[: self.end], [*[None] * self.fixed, *cotangents], moving)
        first = [_zeros(x) if seed is None else seed for x, seed, moves in seeds if moves]
        return _reversed_body(self.body, moving, seeded, self.fixed, self.carried), first


class Scan(_Repeated):
    """Its last arguments have a row for each turn, and so have its last results."""

    name = "scan"
    keeps_arrays = True

    def __init__(
        self, body: Graph, fixed: int, carried: int, runner: Runner, length: int, reverse: bool
    ) -> None:
        super().__init__(body, fixed, carried, runner)
        self.length, self.reverse, self.key = length, reverse, (self.key, length, reverse)

    def over(self, body: Graph, fixed: int, carried: int, turned: bool = False) -> Self:
        assert self.runner is not None
        return type(self)(body, fixed, carried, self.runner, self.length, self.reverse != turned)

    def primal(self, *args: Tracer) -> list[Tracer]:
        fixed, first, rows = args[: self.fixed], args[self.fixed : self.end], args[self.end :]
        stacked = [Type((self.length, *t.shape), t.dtype) for t in self.body.output_types]
        if not self.length:
            return [*first, *map(_zeros, stacked[self.carried :])]
        refs = [Ref.new(t.shape, t.dtype) for t in stacked[self.carried :]]

        def turn(number: Tracer, carry: list[Tracer]) -> list[Tracer]:
            at = self.length - 1 - number if self.reverse else number
            given = [*fixed, *carry, *[row(x, at) for x in rows]]
            results = _tracers(interpret(self.body, _values(given)))
            for ref, result in zip(refs, results[self.carried :]):
                ref.write(result, at)
            return results[: self.carried]

        last = control.for_loop(0, self.length, turn, list(first))
        return last + [ref.read() for ref in refs]

    def forward(self, active: Mask, *args: Tracer) -> tuple[list[Tracer], list[Tracer]]:
        body, count = self.body, len(self.body.outputs)
        keeping = Graph(body.inputs, body.ops, [*body.outputs, *body.inputs[self.fixed : self.end]])
        results = self.over(keeping, self.fixed, self.carried)(*args)
        return results[:count], [*args, *results[count:]]

    def backward(
        self, active: Mask, residuals: list[Tracer], cotangents: _Cotangents
    ) -> list[Tracer | None]:
        args, carries = residuals[: len(active)], residuals[len(active) :]
        moving = self._moving(active)
        body, first = self._way_back(moving, args, cotangents)
        rows = [*carries, *args[self.end :], *present(cotangents[self.carried :])]
        back = self.over(body, self.fixed, len(first), turned=True)
        return spread(moving, back(*args[: self.fixed], *first, *rows))


_Turns = tuple[Sequence[Tracer], Stack[list[Tracer]], Tracer]


class WhileLoop(_Repeated):
    """Its first carry says whether to go on."""

    name = "while_loop"

    def over(self, body: Graph, fixed: int, carried: int) -> Self:
        assert self.runner is not None
        return type(self)(body, fixed, carried, self.runner)

    def primal(self, *args: Tracer) -> list[Tracer]:
        return _tracers(bind(control.WHILE, *_values(args), body=self.body))

    def forward(self, active: Mask, *args: Tracer) -> tuple[list[Tracer], _Turns]:
        fixed, first = args[: self.fixed], list(args[self.fixed :])
        carries = Stack(first[1:])

        def turn(state: tuple[Tracer, list[Tracer]]) -> tuple[Tracer, list[Tracer]]:
            count, carry = state
            carries.write(carry[1:], count)
            return count + 1, _tracers(interpret(self.body, _values([*fixed, *carry])))

        count, last = control.while_loop(lambda state: state[1][0], turn, (counter(), first))
        return last, (args, carries, count)

    def backward(
        self, active: Mask, residuals: _Turns, cotangents: _Cotangents
    ) -> list[Tracer | None]:
        (args, carries, count), moving = residuals, self._moving(active)
        body, first = self._way_back(moving, args, cotangents)
        count = tnp.where(carries.holds(count), count, 0)

        def turn(number: Tracer, running: list[Tracer]) -> list[Tracer]:
            carry = [Tracer(np.True_), *carries.read(count - 1 - number)]
            return _tracers(interpret(body, _values([*args[: self.fixed], *running, *carry])))

        return spread(moving, control.for_loop(0, count, turn, first))
