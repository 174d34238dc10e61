"""`vmap`, over the rows of arrays, and `tree_map`, over the leaves of trees."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

from neuralode.control import bodies
from neuralode.control.bodies import Launch
from neuralode.parallel.rows import map_graph
from neuralode.tracing import tnp, trees
from neuralode.tracing.packing import is_numeric, pack, unpack
from neuralode.tracing.primitives.control import report
from neuralode.tracing.primitives.custom import Runner
from neuralode.tracing.tracer import Tracer
from neuralode.tracing.trees import Tree, TreeDef, map_leaves

_SHARING = (
    "Give in_axes a None for each argument that the members share. A list is a tree, so make one "
    "array of it."
)


def tree_map(f: Callable[..., Any], *trees: Tree) -> Any:
    """The tree of `f(leaf, ...)`, over the leaves of the first tree and what the others have there.

    Trees are nested dicts, lists, tuples and dataclasses. `None` is a tree with no leaves.
    """
    bodies.require_function("tree_map's f", f)
    if not trees:
        raise TypeError("tree_map needs a function and one or more trees: tree_map(f, tree).")
    return map_leaves(f, *trees)


def _axes(axes: Tree, structure: TreeDef, name: str) -> list[int | None]:
    """One for each leaf. An integer or `None` stands for all the leaves below it."""
    if axes is None or (isinstance(axes, Integral) and not isinstance(axes, bool)):
        return [axes if axes is None else int(axes)] * len(trees.paths(structure))
    try:
        if structure is None or is_numeric(axes):
            raise ValueError
        kind, keys, children, details = structure
        parts = trees.leaves_like((kind, keys, (None,) * len(children), details), axes)
    except ValueError:
        raise ValueError(
            f"{name} has {axes!r} for {trees.describe(structure)}. It needs an integer or None "
            "there, or a tree of those with that structure."
        ) from None
    return [axis for part, child in zip(parts, children) for axis in _axes(part, child, name)]


def _moved(x: Tracer, source: int, target: int, name: str) -> Tracer:
    if not all(-x.ndim <= axis < x.ndim for axis in (source, target)):
        raise ValueError(f"{name} has shape {x.shape}, and so no axis {source or target}.")
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return x.transpose(order).__copy__()


def _not_shared() -> None:
    raise ValueError("out_axes is None for a result that differs between members. Give it an axis.")


def _placed(results: Tree, out_axes: Tree) -> Tree:
    """The results with their members along `out_axes`."""
    leaves, structure = trees.flatten(results)
    names = trees.paths(structure, "The stacked result")

    def place(x: object, axis: int | None, name: str) -> object:
        if type(x) is not Tracer:
            return x
        if axis is not None:
            return _moved(x, 0, axis, name)
        report(tnp.any((x != x[:1]) & ((x == x) | (x[:1] == x[:1]))), _not_shared)
        return bodies.first_rows(x)

    axes = _axes(out_axes, structure, "out_axes")
    return trees.unflatten(structure, map(place, leaves, axes, names))


def vmap(f: Callable[..., Any], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., Any]:
    """The function that applies `f` to each member of a batch, and stacks the results.

    `in_axes` is the axis of members: one for all arguments, or a tuple with an entry for each. An
    entry is an integer, `None` for what the members share, or a tree of those. Keyword arguments
    have their members first. `out_axes` says the same of the results. Members are independent, as
    an ensemble's are: each takes its own branches, turns and steps.
    """
    bodies.require_function("vmap's f", f)

    @functools.wraps(f, updated=())
    def mapped(*args: Tree, **kwargs: Tree) -> Tree:
        listed = in_axes if isinstance(in_axes, (tuple, list)) else [in_axes] * len(args)
        if len(listed) != len(args):
            raise ValueError(
                f"in_axes has {len(listed)} entries, but the call has {len(args)} positional "
                "arguments. It needs one for each, such as (None, 0)."
            )
        bare = [x if axes is None else bodies.as_rows(x) for x, axes in zip(args, listed)]
        given = tuple(bare), bodies.as_rows(kwargs)
        leaves, structure = trees.flatten(given)
        axes = _axes((listed, 0), structure, "in_axes")
        names = [f"{'args' if x[1] == '0' else 'kwargs'}{x[3:]}" for x in trees.paths(structure)]
        places = [k for k, x in enumerate(leaves) if axes[k] is not None and is_numeric(x)]
        rows = [bodies.as_tracers(leaves[k]) for k in places]
        rows = [_moved(x, axes[k] or 0, 0, names[k]) if x.ndim else x for k, x in zip(places, rows)]
        count = bodies.common_length([(names[k], x) for k, x in zip(places, rows)], _SHARING)
        if count is None:
            raise ValueError("vmap needs at least one array whose entry in in_axes is not None.")

        def member(*own: object) -> Tree:
            merged = bodies.copies(leaves)
            for k, x in zip(places, own):
                merged[k] = x
            positional, named = trees.unflatten(structure, merged)
            return bodies.adapted(f)(*positional, **named)

        def trace() -> Launch:
            graph, shared, layout = bodies.trace_body(member, bodies.first_rows(rows), f)

            def launch(runner: Runner) -> Tree:
                results = map_graph(graph, shared, pack(rows)[0], runner)
                return _placed(unpack(layout, results), out_axes)

            return launch

        def loop() -> Tree:
            if not count:
                raise ValueError("A vmap of no members takes its results' shapes from tracing f.")
            members = (bodies.for_python(bodies.rows_at(rows, k)) for k in range(count))
            results = [bodies.as_tracers(member(*own)) for own in members]
            return _placed(bodies.stacked(results, "The result"), out_axes)

        return bodies.compiled_or_looped(given, trace, loop)

    return mapped
