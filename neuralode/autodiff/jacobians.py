"""Jacobians and Hessians: one sweep of a tape for each column, or for each row."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from neuralode.autodiff.alarms import check_blocks, check_pulled
from neuralode.autodiff.tape import Tape
from neuralode.autodiff.transforms import (
    Function,
    check_transform,
    naming_unknown,
    only_inexact,
    partial_in,
    record,
    split_aux,
)
from neuralode.tracing import trees
from neuralode.tracing.packing import export
from neuralode.tracing.paths import again_after_new_paths
from neuralode.tracing.primitives.control import map_rows
from neuralode.tracing.tracer import Tracer

REVERSE_COST = 4  # of a row, counted in columns


def _real_parts(leaves: Sequence[Tracer]) -> list[Tracer]:
    return [Tracer(part) for leaf in leaves for part in leaf.parts]


def _sweeps(
    sweep: Callable[[list[Tracer]], list[Tracer]], seeded: list[Tracer]
) -> list[list[Tracer]]:
    """`blocks[i][j]`: result `j` of `sweep`, stacked over the unit seeds of array `i`."""
    starts = [0, *accumulate(x.size for x in seeded)]

    def one(index: Tracer) -> tuple[list[Tracer], None]:
        units = [index == k + np.arange(x.size).reshape(x.shape) for x, k in zip(seeded, starts)]
        return sweep(units), None

    stacks = map_rows(one, np.arange(max(starts[-1], 1)))[0]
    return [
        [stack[k : k + x.size].reshape(x.shape + stack.shape[1:]) for stack in stacks]
        for x, k in zip(seeded, starts)
    ]


def _blocks(tape: Tape, xs: list[Tracer], ys: list[Tracer], forward: bool) -> list[list[Tracer]]:
    """`blocks[i][j]`: the derivative of real array `ys[i]` in real array `xs[j]`."""
    if not (xs and ys):
        return [[] for _ in ys]
    if not forward and REVERSE_COST * sum(y.size for y in ys) < sum(x.size for x in xs):
        return _sweeps(lambda units: tape.pull(ys, units, xs), ys)
    columns = _sweeps(lambda units: tape.push(xs, units, ys), xs)
    return [
        [c[i].transpose(*range(x.ndim, c[i].ndim), *range(x.ndim)) for x, c in zip(xs, columns)]
        for i in range(len(ys))
    ]


def _leaf(rows: list[list[Tracer]], column: int, x: Tracer, holomorphic: bool) -> Tracer:
    """One block, from those of the real and imaginary parts of an output and of the input `x`."""
    if len(rows) == 1:
        parts = rows[0][column : column + len(x.parts)]
    elif x.is_complex and not holomorphic:
        raise TypeError(
            "A complex function of a complex argument has one Jacobian only if it is holomorphic. "
            "Pass holomorphic=True if it is; else take the real and imaginary parts as arguments."
        )
    else:
        parts = [row[column] for row in rows]
    return Tracer(*[part.astype(x.real_dtype).value for part in parts])


def _matrix(
    tape: Tape, inputs: trees.Tree, output: trees.Tree, forward: bool, holomorphic: bool
) -> trees.Tree:
    xs, inner = trees.flatten(only_inexact(inputs))
    ys, outer = trees.flatten(only_inexact(output))
    table = _blocks(tape, _real_parts(xs), _real_parts(ys), forward)
    check_blocks(tape, _real_parts(ys), table)
    blocks = iter(table)
    columns = [0, *accumulate(len(x.parts) for x in xs)]
    found = []
    for y in ys:
        rows = [next(blocks) for _ in y.parts]
        leaves = [_leaf(rows, column, x, holomorphic) for x, column in zip(xs, columns)]
        found.append(trees.unflatten(inner, leaves))
    return trees.unflatten(outer, found)


def _jacobian(
    f: Function, argnums: int | Sequence[int], has_aux: bool, holomorphic: bool, forward: bool
) -> Callable[..., Any]:
    @functools.wraps(f)
    @again_after_new_paths
    def derivative(*args: object, **kwargs: object) -> trees.Tree:
        tape, inputs, result, gpu = record(*partial_in(f, argnums, args, kwargs), reverse=False)
        output, aux = split_aux(result, has_aux)
        chosen = inputs[0] if isinstance(argnums, int) else inputs
        matrix = _matrix(tape, chosen, output, forward, holomorphic)
        return export((matrix, tape.values(aux)) if has_aux else matrix, gpu)

    return derivative


@naming_unknown
def jacobian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The function that gives the Jacobian of `f` in the arguments at `argnums`.

    It is a tree like the result of `f`, with a tree like the argument at each leaf. Each block has
    the axes of its output and then those of its input. Forward mode is used unless there are far
    fewer outputs than inputs.
    """
    check_transform("jacobian", f, argnums)
    return _jacobian(f, argnums, has_aux, holomorphic, forward=False)


@naming_unknown
def hessian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The Jacobian of the Jacobian of `f`: for a scalar function, forward mode over reverse."""
    check_transform("hessian", f, argnums)

    @functools.wraps(f)
    def first(*args: object, **kwargs: object) -> trees.Tree:
        tape, inputs, result, _ = record(*partial_in(f, argnums, args, kwargs), reverse=True)
        output, aux = split_aux(result, has_aux)
        chosen = inputs[0] if isinstance(argnums, int) else inputs
        if type(output) is Tracer and not output.shape and output.dtype.kind == "f":
            slope = only_inexact(tape.pull(output, 1.0, chosen))
            check_pulled(tape, output, 1.0, slope)
        else:
            slope = _matrix(tape, chosen, output, False, holomorphic)
        return (slope, tape.values(aux)) if has_aux else slope

    return _jacobian(first, argnums, has_aux, holomorphic, forward=True)
