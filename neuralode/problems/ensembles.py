"""An ensemble, as a map over the solve of one member."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from neuralode.compiler.modes import Mode
from neuralode.errors import NeedsValues, TraceError, user_stacklevel
from neuralode.parallel.chunks import spread_rows
from neuralode.parallel.rows import over_rows
from neuralode.problems.definitions import EnsembleProblem, Event, Problem, TimedEvent
from neuralode.problems.driver import Driver
from neuralode.problems.functions.eager import Captures
from neuralode.problems.functions.traced import Prepare
from neuralode.problems.kinds.stochastic import Seed
from neuralode.problems.normalising import Options, normalise
from neuralode.problems.solution import Solution
from neuralode.problems.times import stop_times
from neuralode.problems.tree_states import structure_of
from neuralode.problems.values import is_watched, numbers
from neuralode.tracing import trees
from neuralode.tracing.adapting.reach import Reach
from neuralode.tracing.packing import is_numeric
from neuralode.tracing.tracer import Tracer, lift
from neuralode.tracing.traces import current

_Shared = TypeVar("_Shared", bound=Problem)


class Members(NamedTuple):
    """What differs between members, each array with a row for each. The rest is `None`."""

    u0: trees.Tree
    p: trees.Tree
    tspan: Tracer | None
    saveat: Tracer | None
    tstops: Tracer | None
    events: list[tuple[Tracer, Tracer | None] | None]  # the times and values of each timed event
    seed: Tracer | None
    number: Tracer | None = None  # which sets a member's noise apart, if all have one seed

    @staticmethod
    def of(ensemble: EnsembleProblem, options: Options) -> "Members":
        def rows(given: object, name: str, ndim: int | None = None) -> Tracer | None:
            x = None if given is None else numbers(given, name)
            return x if x is None or ndim in (None, x.ndim) else None

        def timed(event: Event | TimedEvent) -> tuple[Tracer, Tracer | None] | None:
            if isinstance(event, Event) or (times := rows(event.times, "times", 2)) is None:
                return None
            return (times, rows(event.values, "values"))

        members = Members(
            _starts(ensemble.u0, ensemble.problem.u0),
            trees.map_leaves(lambda x: rows(x, "Each leaf of p"), trees.without_labels(ensemble.p)),
            rows(ensemble.tspan, "tspan"),
            rows(options.saveat, "saveat", 2),
            rows(options.tstops, "tstops", 2),
            [timed(event) for event in options.events],
            rows(options.seed and options.seed.value, "seed", 1),
        )
        members._check()
        if options.seed is None or members.seed is not None:
            return members
        count = len(trees.leaves(members)[0])
        return members._replace(number=lift(np.arange(count, dtype=np.int32)))

    def _check(self) -> None:
        leaves, structure = trees.flatten(self)
        if not leaves:
            raise ValueError(
                "An ensemble needs u0, p or tspan with a first axis of members, or for an "
                "SDEProblem a seed for each."
            )
        if len({x.shape[:1] for x in leaves}) > 1 or not all(leaves[0].shape[:1] or [0]):
            shapes = [f"{k[1:]} is {x.shape}" for k, x in zip(trees.paths(structure), leaves)]
            raise ValueError(
                "The first axis of each of an ensemble's arrays lists the members, of which there "
                f"must be one or more, but {', '.join(shapes)}. Shared values go in the ODEProblem."
            )
        if self.tspan is not None and self.tspan.shape[1:] != (2,):
            raise ValueError(f"An ensemble's tspan has shape (members, 2), not {self.tspan.shape}.")

    def problem(self, shared: _Shared) -> _Shared:
        """That of the member whose row this is."""
        u0, p = _overlaid(shared.u0, self.u0), _overlaid(shared.p, self.p)
        tspan = shared.tspan if self.tspan is None else self.tspan
        return cast(_Shared, shared.remake(u0=u0, p=p, tspan=tspan))

    def options(self, shared: Options) -> Options:
        """Those of the member whose row this is."""
        seed = shared.seed if self.seed is None else Seed(self.seed)
        return shared._replace(
            seed=seed if seed is None or self.number is None else Seed(seed.value, self.number),
            saveat=shared.saveat if self.saveat is None else self.saveat,
            tstops=shared.tstops if self.tstops is None else self.tstops,
            events=tuple(
                event
                if own is None or isinstance(event, Event)
                else replace(event, times=own[0], values=own[1])
                for event, own in zip(shared.events, self.events)
            ),
        )


def _starts(own: trees.Tree, shared: trees.Tree) -> trees.Tree:
    """The members' `u0` as tracers, laid out as the shared one is. A dict may lack some keys."""
    if own is None:
        return None
    if isinstance(own, dict) and isinstance(shared, dict):
        if new := [key for key in own if key not in shared]:
            raise ValueError(
                f"The members' u0 has {', '.join(map(repr, new))}, but the problem's has only "
                f"{', '.join(map(repr, shared))}."
            )
        return {key: _starts(own[key], shared[key]) for key in own}
    structure = structure_of(shared) or structure_of(own)
    try:
        leaves = trees.leaves_like(structure, own)
    except ValueError as error:
        raise ValueError(
            f"The members' u0 must be a tree like the problem's, with the members along the first "
            f"axis of each leaf. {error}"
        ) from None
    return trees.unflatten(structure, [numbers(x, "u0") for x in leaves])


def _overlaid(shared: trees.Tree, own: trees.Tree) -> trees.Tree:
    if isinstance(own, dict) and isinstance(shared, dict):
        return _merged(shared, own)
    return shared if own is None else own


def warn_of_misreadings(ensemble: EnsembleProblem, options: Options) -> None:
    """Warn where the members' `p` does not fit the shared one as its author probably meant."""
    own, shared = ensemble.p, ensemble.problem.p
    if isinstance(own, dict) and isinstance(shared, dict) and (new := _new_keys(shared, own)):
        functions = [x for event in options.events for x in vars(event).values() if callable(x)]
        reach = Reach(ensemble.problem.f, *functions)
        if unread := [key for key in new if not reach.may_read(key)]:
            warnings.warn(
                f"The members' p has {', '.join(map(repr, unread))}, which f does not name. The "
                f"shared p has {', '.join(map(repr, shared))}. If that is no slip, "
                "give the shared p that key too.",
                stacklevel=user_stacklevel(),
            )
    if isinstance(own, (list, tuple)) and is_numeric(shared):
        warnings.warn(
            "The members' p is a list, but the shared p is one array. A list is a tree, so each "
            "member gets one row of every item. For an item to each member, pass np.stack(p).",
            stacklevel=user_stacklevel(),
        )


def _new_keys(shared: dict[object, Any], own: dict[object, Any]) -> list[object]:
    nested = [k for k in own if isinstance(own[k], dict) and isinstance(shared.get(k), dict)]
    inner = [key for k in nested for key in _new_keys(shared[k], own[k])]
    return [k for k in own if shared and k not in shared] + inner


def _merged(shared: dict[object, Any], own: dict[object, Any]) -> dict[object, Any]:
    nested = [k for k in own if isinstance(own[k], dict) and isinstance(shared.get(k), dict)]
    return shared | own | {k: _merged(shared[k], own[k]) for k in nested}


def solve_members(
    shared: Problem,
    members: Members,
    options: Options,
    executor: Executor | None,
    mode: Mode,
    prepare: Prepare,
) -> Solution:
    """The members' solutions, stacked. None of them raises for a failure."""
    moving = [name for name in ("tspan", "saveat") if is_watched(getattr(members, name))]
    if members.tstops is not None:
        stop_times(members.tstops[0])

    def member(own: Members) -> Solution:
        problem = normalise(own.problem(shared), own.options(options), member=True, moving=moving)
        return Driver(problem, mode, prepare).solve(problem.saves())

    def on_worker(own: Members) -> Solution:
        try:
            return member(own)
        except Captures as captures:  # a worker's copy of the value is on no tape of ours
            raise TraceError(
                f"{captures.name} runs eagerly on the executor, and captures a value that is being "
                "differentiated.",
                "Pass that value in p.",
                line="",
            ) from None

    if executor is None or current().provenance is not None:
        solution = over_rows(member, members, mode.backend)
    elif current().staging:
        raise NeedsValues(
            "A solve with an executor cannot be part of compiled code.",
            "Call it outside jit, and give a fit compile=False. The workers still compile it.",
        )
    else:
        solution = spread_rows(on_worker, members, mode.backend, executor)
    return replace(solution, _compiled="yes" if mode.compiled else "no")
