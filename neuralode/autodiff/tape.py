"""The tape: it lists the operations that depend on watched arrays, and sweeps them either way.

Values come from the enclosing trace, so the same tape serves eager code (it then follows any
Python control flow), code that is being staged, and code under another tape.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from neuralode.autodiff import forward, rules
from neuralode.autodiff.forward import Mask, is_float, mask_of, present, spread
from neuralode.autodiff.row_seeds import row_seeds
from neuralode.autodiff.rules import Derivative
from neuralode.errors import TraceError
from neuralode.tracing import trees
from neuralode.tracing.ir import Graph, Primitive, Type, Value, Var, type_of
from neuralode.tracing.packing import pack, unpack
from neuralode.tracing.primitives import control
from neuralode.tracing.primitives.custom import CUSTOM, Rule
from neuralode.tracing.primitives.refs import Ref
from neuralode.tracing.provenance import Site
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import (
    ROOT,
    Stage,
    Trace,
    bind,
    bind_in,
    current,
    escaped,
    interpret,
    running_in,
    stage,
    stage_closed,
)

Tree = trees.Tree
T = TypeVar("T")


class _Irreversible(TraceError):
    """Reverse mode has met the inside of another reverse sweep: a bare loop or a ref."""


class _Taped(NamedTuple):
    primitive: Primitive
    sources: list[Var | None]  # the operands that are on the tape
    args: list[Value]
    params: dict[str, Any]
    outs: list[Value]
    residuals: Sequence[object] | None = None  # a 1-tuple if a custom rule's `forward` has run
    site: Site | None = None  # where it was applied, if NaNs are being followed


class Tape(Trace):
    """Use as a context; `push` and `pull` after leaving it. Set `reverse` only to `pull`."""

    def __init__(self, reverse: bool = True) -> None:
        super().__init__()
        self.reverse = reverse
        self._entries: list[_Taped] = []

    def watch_value(self, value: Value) -> Value:
        return Var(self, type_of(value), value) if is_float(value) else value

    def watch(self, tree: T) -> T:
        """`tree` with its floating leaves on this tape. Pass copies to code that may edit them."""
        values, layout = pack(tree)
        return unpack(layout, map(self.watch_value, values))

    def owns(self, value: Value | None) -> TypeGuard[Var]:
        return type(value) is Var and value.trace is self

    def below(self, value: Value) -> Value:
        return value.value if self.owns(value) and value.value is not None else value

    def values(self, tree: T) -> T:
        """`tree` as the enclosing trace sees it: constant for this tape, and for it alone."""
        values, layout = pack(tree)
        return unpack(layout, map(self.below, values))

    def remember(self, result: Tracer, stored: Tracer) -> Tracer:
        """`result` for derivatives, with an equal `stored` value that spares computing it."""
        if not self.owns(result.value):
            return stored
        alias = self.watch_value(stored.value)
        self._entries.append(_Taped(_ALIAS, [result.value], [stored.value], {}, [alias]))
        return Tracer(alias, weak=result.weak)

    def decide(self, condition: Var) -> bool:
        raise escaped()  # booleans are never on a tape

    def process(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any]) -> Any:
        sources = [x if type(x) is Var and x.trace is self else None for x in args]
        values = [x if s is None or s.value is None else s.value for x, s in zip(args, sources)]
        if not any(sources):
            return bind_in(self.parent, primitive, values, params)
        if primitive.structural and any(type_of(x).ref for x in args):
            raise _Irreversible("A ref cannot be differentiated by a tape while staging.")
        if primitive.name == "seam":  # a derivative jumps where its function has a kink
            return args[0]
        residuals, site = None, self.provenance and self.provenance.site(primitive, args, params)
        if primitive is CUSTOM and self._keeps_residuals(params["rule"]):
            with running_in(self.parent), np.errstate(all="ignore"):
                results, *residuals = params["rule"].forward(mask_of(sources), *map(Tracer, values))
                result: Any = [lift(x).value for x in results]
        else:
            result = bind_in(self.parent, primitive, values, params)
        if primitive.name == "stop_gradient":
            return result
        outs = [self.watch_value(x) for x in (result if primitive.multiple else [result])]
        self._entries.append(_Taped(primitive, sources, values, params, outs, residuals, site))
        return outs if primitive.multiple else outs[0]

    def _keeps_residuals(self, rule: Rule) -> bool:
        """Residuals cannot leave a compiled call, nor be followed by a tape while staging.

        In those cases the reverse sweep runs `forward` itself, inside one pure operation.
        """
        if not self.reverse or rule.forward is None:
            return False
        if rule.keeps_arrays:
            return True
        if self.staging:
            return isinstance(self.parent, Stage) and not rule.eager
        return rule.eager or (rule.runner is None and self.parent is ROOT)

    def push_values(
        self, inputs: Sequence[Value], tangents: Sequence[Derivative], outputs: Sequence[Value]
    ) -> list[Derivative]:
        """The tangents of `outputs`, `None` where zero."""
        known: dict[Var | None, Derivative] = {
            x: t for x, t in zip(inputs, tangents) if self.owns(x)
        }
        with np.errstate(all="ignore"):
            for entry in self._entries:
                given = [known.get(source) for source in entry.sources]
                if present(given):
                    found = _cross(_push_entry, entry, given, [self.below(x) for x in entry.outs])
                    known.update((out, t) for out, t in zip(entry.outs, found) if self.owns(out))
        return [known.get(x) if self.owns(x) else None for x in outputs]

    def pull_values(
        self,
        outputs: Sequence[Value],
        cotangents: Sequence[Derivative],
        inputs: Sequence[Value],
        sinks: dict[Var, Ref] | None = None,
    ) -> list[Derivative]:
        """The cotangents of `inputs`, `None` where zero. Those of `sinks` are added to refs."""
        sinks = sinks or {}
        terms: dict[Var, list[Value | rules.Block]] = {}

        def give(var: Value | None, term: Derivative | rules.Block) -> None:
            if term is not None and self.owns(var):
                if var in sinks and not isinstance(term, rules.Block):
                    if self.provenance:
                        self.provenance.stored(term)
                    sinks[var].add(Tracer(term))
                else:
                    terms.setdefault(var, []).append(term)

        def take(var: Value) -> Derivative:
            return rules.sum_cotangents(terms.pop(var, []), var) if self.owns(var) else None

        with np.errstate(all="ignore"):
            for output, cotangent in zip(outputs, cotangents, strict=True):
                give(output, cotangent)
            for entry in reversed(self._entries):
                seeds = [take(out) for out in entry.outs]
                if present(seeds):
                    outs = [self.below(out) for out in entry.outs]
                    found = _cross(_pull_entry, entry, seeds, outs, sinks)
                    for source, term in zip(entry.sources, found):
                        give(source, term)
            for var in sinks:
                give(var, take(var))
            return [take(x) for x in inputs]

    def push(self, inputs: Tree, tangents: Tree, outputs: T) -> T:
        """The tangents of `outputs`, as a tree like it, given those of watched `inputs`."""
        values, layout = pack(outputs)
        found = self.push_values(*seeded(inputs, tangents), values)
        return unpack(layout, _or_zeros(values, found))

    def pull(
        self, outputs: Tree, cotangents: Tree, inputs: T, into: Sequence[tuple[Tracer, Ref]] = ()
    ) -> T:
        """The cotangents of watched `inputs`, as a tree like it.

        `into` pairs other watched arrays with the refs to which their cotangents are added.
        """
        values, layout = pack(inputs)
        sinks = {x.value: ref for x, ref in into if self.owns(x.value)}
        found = self.pull_values(*seeded(outputs, cotangents), values, sinks)
        return unpack(layout, _or_zeros(values, found))


def is_on_a_tape(value: Value) -> bool:
    """Whether a tape has `value`, or has what the body of a loop or a map computes it from."""
    pending, seen = [value], set()
    while pending:
        x = pending.pop()
        if type(x) is not Var or x in seen or not is_float(x):
            continue
        if isinstance(x.trace, Tape):
            return True
        seen.add(x)
        if x.trace.is_body and x.op is None:
            pending.append(x.trace.origins.get(x))
        elif x.trace.is_body and x.op and x.op.primitive.name != "stop_gradient":
            pending += x.op.args
    return False


_ALIAS = Primitive.registry["reshape"]


def _or_zeros(values: Sequence[Value], found: Sequence[Derivative]) -> list[Value]:
    return [rules.zeros_like(x) if d is None else d for x, d in zip(values, found)]


def seeded(tree: Tree, seeds: Tree) -> tuple[list[Value], list[Derivative]]:
    """The values of `tree`, and the matching values of `seeds` in their dtypes (or `None`)."""
    leaves, structure = trees.flatten(tree)
    values: list[Value] = []
    matched: list[Derivative] = []
    for leaf, seed in zip(leaves, trees.leaves_like(structure, seeds)):
        parts = pack(leaf)[0]
        given = [] if seed is None or not (parts and is_float(parts[0])) else lift(seed).parts
        if given and (given[0].shape != parts[0].shape or len(given) > len(parts)):
            raise ValueError(
                f"A tangent or cotangent of {lift(seed).dtype} and shape {given[0].shape} was "
                f"given for an array of {lift(leaf).dtype} and shape {parts[0].shape}."
            )
        values += parts
        matched += [Tracer(x).astype(parts[0].dtype).value for x in given]
        matched += [None] * (len(parts) - len(given))
    return values, matched


def _cross(sweep: Callable[..., T], entry: _Taped, seeds: list[Derivative], *rest: object) -> T:
    """Apply `_push_entry` or `_pull_entry`, in sight of whoever follows NaNs."""
    if entry.site is None or (provenance := current().provenance) is None:
        return sweep(entry, seeds, *rest)
    run = partial(sweep, entry, seeds, *rest)
    return provenance.differentiating(entry.site, entry.primitive is CUSTOM, seeds, run)


def _push_entry(entry: _Taped, tangents: list[Derivative], outs: list[Value]) -> list[Derivative]:
    primitive, _, args, params, *_ = entry
    if primitive is _ALIAS and not params:
        return tangents
    if primitive is CUSTOM:
        rule = params["rule"]
        if rule.eager and rule.tangent is None:
            with Tape(reverse=False) as tape:
                inputs = [x if t is None else tape.watch_value(x) for x, t in zip(args, tangents)]
                results = rule.on_values(*inputs)
            return tape.push_values(inputs, tangents, results)
        return forward.custom_tangents(rule, args, tangents, outs)
    if primitive.multiple:
        return forward.push_operation(primitive, args, tangents, params)[1]
    if not is_float(outs[0]):
        return [None]
    return [rules.push(rules.Applied(primitive, args, params, outs[0]), tangents)]


def _pull_entry(
    entry: _Taped, seeds: list[Derivative], outs: list[Value], sinks: dict[Var, Ref]
) -> Sequence[Derivative | rules.Block]:
    primitive, sources, args, params, _, residuals, _ = entry
    active = mask_of(sources)
    if not primitive.multiple:
        (seed,) = present(seeds)
        return rules.pull(rules.Applied(primitive, args, params, outs[0]), active, seed)
    if primitive is control.CALL:
        targets = [sinks.get(source) if source else None for source in sources]
        graph = vjp_graph(params["graph"], active, mask_of(seeds), mask_of(targets))
        handles = [ref.handle for ref in present(targets)]
        results = control.call(graph, *args, *present(seeds), *handles)
        return spread([a and ref is None for a, ref in zip(active, targets)], results)
    if primitive is control.MAP:
        return _pull_map(args, active, seeds, outs, **params)
    if primitive is control.COND:
        return _pull_cond(args, active, seeds, **params)
    if primitive is not CUSTOM:
        raise _Irreversible(
            f"Reverse mode cannot pass through a staged `{primitive}`.",
            "Use forward mode, or give the operation a rule of its own.",
        )
    if residuals is not None:
        return _backward(params["rule"], active, residuals[0], seeds)
    derived = _CotangentRule(params["rule"], active, mask_of(seeds))
    return spread(active, bind(CUSTOM, *args, *present(seeds), rule=derived))


def _backward(
    rule: Rule, active: Mask, residuals: object, seeds: Sequence[Derivative]
) -> list[Derivative]:
    found = rule.backward(active, residuals, [x if x is None else Tracer(x) for x in seeds])
    return [
        lift(x).value if a and x is not None else None for x, a in zip(found, active, strict=True)
    ]


@lru_cache(maxsize=256)
def vjp_graph(
    graph: Graph, active: Mask, seeded: Mask, sunk: Mask, seeding: Graph | None = None
) -> Graph:
    """From the inputs, the `seeded` outputs' cotangents and a ref for each `sunk` input, to the
    cotangents of the other `active` inputs. It recomputes what it needs of `graph`.

    A `seeding` makes those cotangents, from what is given in their place and then the outputs.
    The outputs are then returned too, last.
    """
    taken = [t for t, s in zip(graph.output_types, seeded) if s]
    taken = seeding.input_types[: -len(seeded)] if seeding else taken
    count, given = len(active), len(taken)

    def pulled(apply: Callable[[list[Value]], list[Value]], *values: Value) -> list[Value]:
        with Tape() as tape:
            inputs = [tape.watch_value(x) if a else x for x, a in zip(values, active)]
            outputs = apply(inputs)
        seeds, results = list(values[count : count + given]), list(map(tape.below, outputs))
        cotangents = spread(seeded, interpret(seeding, seeds + results) if seeding else seeds)
        handles = spread(sunk, values[count + given :])
        sinks = {x: Ref(h) for x, h in zip(inputs, handles) if h is not None and tape.owns(x)}
        wanted = [x for x, a, s in zip(inputs, active, sunk) if a and not s]
        found = _or_zeros(wanted, tape.pull_values(outputs, cotangents, wanted, sinks))
        return found + results if seeding else found

    types = graph.input_types + taken
    types += [t._replace(ref=True) for t, s in zip(graph.input_types, sunk) if s]
    try:
        return stage_closed(partial(pulled, partial(interpret, graph)), types)
    except _Irreversible:
        if any(t.ref for t in graph.input_types):
            raise
    return stage_closed(partial(pulled, lambda x: bind(CUSTOM, *x, rule=_Forward(graph))), types)


class _Forward(Rule):
    """A graph that has forward mode alone."""

    def __init__(self, graph: Graph) -> None:
        self.graph = self.key = graph

    def primal(self, *args: Tracer) -> list[Tracer]:
        return list(map(Tracer, interpret(self.graph, [x.value for x in args])))


def _pull_cond(
    args: list[Value], active: Mask, seeds: list[Derivative], then: Graph, otherwise: Graph
) -> list[Derivative]:
    """The branch that was taken runs again, and back."""

    def branch(graph: Graph, start: int) -> list[Tracer]:
        own = slice(start, start + len(graph.inputs))
        pulled = vjp_graph(graph, active[own], mask_of(seeds), (False,) * len(graph.inputs))
        found: list[Derivative] = [None] * len(args)
        found[own] = spread(active[own], interpret(pulled, [*args[own], *present(seeds)]))
        return list(map(Tracer, compress(_or_zeros(args, found), active)))

    branches = partial(branch, then, 1), partial(branch, otherwise, 1 + len(then.inputs))
    return spread(active, [x.value for x in control.cond(Tracer(args[0]), *branches)])


def _pull_map(
    args: list[Value],
    active: Mask,
    seeds: list[Derivative],
    outs: list[Value],
    body: Graph,
    shared: int,
    summed: int,
) -> list[Derivative]:
    """Each row runs again, and back, so that no row's residuals outlive it.

    While staging it gives the `outs` too. If each row's seeds need only its own of those, as for a
    mean of squares, the first run is then dropped.
    """
    split, trace = len(seeds) - summed, current()
    common, rows = present(seeds[split:]), present(seeds[:split])
    is_own = all(type(x) is Var and x.trace is trace for x in outs)
    repeats = trace.repeats if isinstance(trace, Stage) and is_own and not summed else None
    seeding, before = None, list[Value]()
    if repeats is not None and isinstance(trace, Stage):
        seeding, before, rows = row_seeds(trace.ops, outs, rows)
    graph = vjp_graph(body, active, mask_of(seeds), (False,) * len(args), seeding)
    count, own = sum(active[:shared]), sum(active[shared:])

    def member(*values: Value) -> list[Value]:
        mine, seed_rows = values[: len(args) - shared], values[len(args) - shared :]
        results = interpret(graph, [*args[:shared], *mine, *before, *seed_rows, *common])
        return results[count:] + results[:count]

    mapped = [*args[shared:], *rows]
    pulled, captured = stage(member, [Type(x.shape[1:], x.dtype) for x in mapped])
    results = control.bind_map(pulled, captured, mapped, count)
    cut = len(results) - count
    if repeats is not None:
        repeats.append((outs, results[own:cut]))
    return spread(active, results[cut:] + results[:own])


class _CotangentRule(Rule):
    """The reverse sweep of a rule as a pure function of its arguments and cotangents."""

    def __init__(self, rule: Rule, active: Mask, seeded: Mask) -> None:
        self.rule, self.active, self.seeded = rule, active, seeded
        self.key, self.eager, self.runner = (rule, active, seeded), rule.eager, rule.runner

    def primal(self, *both: Tracer) -> list[Tracer]:
        args = both[: len(self.active)]
        seeds = spread(self.seeded, [x.value for x in both[len(args) :]])
        wanted = [x.value for x, a in zip(args, self.active) if a]
        if self.rule.backward is None:
            return _by_columns(self.rule, args, self.active, seeds)
        found = _backward(self.rule, self.active, self.rule.forward(self.active, *args)[1], seeds)
        return list(map(Tracer, _or_zeros(wanted, [x for x, a in zip(found, self.active) if a])))


def _by_columns(
    rule: Rule, args: Sequence[Tracer], active: Mask, seeds: list[Derivative]
) -> list[Tracer]:
    """Cotangents from forward mode alone: one tangent for each element of the inputs."""
    with Tape(reverse=False) as tape:
        inputs = [tape.watch(x) if a else x for x, a in zip(args, active)]
        outputs = rule(*inputs)
    watched = [x for x, a in zip(inputs, active) if a]
    starts = np.cumsum([0] + [x.size for x in watched]).tolist()

    def column(index: Tracer) -> tuple[Tracer, None]:
        basis = [
            index == start + np.arange(x.size).reshape(x.shape) for x, start in zip(watched, starts)
        ]
        tangents = tape.push(watched, basis, outputs)
        products = [
            Tracer(bind(rules.SCALE, seed, tangent.value)).sum().astype(np.float64)
            for seed, tangent in zip(seeds, tangents)
            if seed is not None
        ]
        return lift(sum(products)), None

    flat = control.map_rows(column, np.arange(starts[-1]))[0]
    return [
        flat[start : start + x.size].reshape(x.shape).astype(x.dtype)
        for x, start in zip(watched, starts)
    ]


def pushed(
    function: Callable[..., Sequence[Tracer]],
    args: Sequence[Tracer],
    tangents: Sequence[Tracer | None],
) -> tuple[list[Tracer], list[Tracer | None]]:
    """The results of a `function` that may use loops and refs, and their tangents or `None`.

    It takes real arrays, and captures nothing traced.
    """
    values, slopes = [x.value for x in args], [t if t is None else t.value for t in tangents]

    def on_values(*values: Value) -> list[Value]:
        return [lift(x).value for x in function(*map(Tracer, values))]

    if current().staging:
        graph = stage_closed(on_values, [type_of(x) for x in values])
        results, found = forward.push_graph(graph, values, slopes)
    else:
        with Tape(reverse=False) as tape:
            inputs = [x if t is None else tape.watch_value(x) for x, t in zip(values, slopes)]
            outputs = on_values(*inputs)
        results, found = list(map(tape.below, outputs)), tape.push_values(inputs, slopes, outputs)
    return list(map(Tracer, results)), [t if t is None else Tracer(t) for t in found]
